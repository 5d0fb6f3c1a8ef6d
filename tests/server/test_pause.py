"""`sidecar pause` and `sidecar resume`."""

import json

import pytest

from tests.support.programs import eventually, free_port
from tests.support.relays import DEDUPLICATE
from tests.support.server import sidecar
from tests.support.valkey import Valkey

REMOVE = {"type": "remove", "fields": ["attributes.password"]}
COUNTING = {"tenants": {"default": {"rules": [DEDUPLICATE | {"summary": True, "window": "1h"}, REMOVE]}}}
STATE = {"state": {"dir": "state"}}


def admin(relay, *arguments, env=None):
    done = sidecar(*arguments, "--address", relay.server.address("admin").replace("0.0.0.0", "127.0.0.1"), env=env)
    return done.returncode, (done.stdout + done.stderr).decode()


def is_suppressing(relay, tenant="t"):
    before = len(relay.received(tenant))
    assert relay.send([{"k": "probe"}] * 3, tenant)
    return len(relay.received(tenant)) - before < 3


def test_open_counts_leave_first_then_that_tenants_records_pass_with_their_edits(start):
    relay = start("forward", COUNTING | {"state": False})
    assert relay.send([{"k": 1}] * 4) and relay.send([{"k": 1}] * 4, "other")
    code, said = admin(relay, "pause", "t", "--for", "30m")
    assert code == 0 and "t is paused until 20" in said and "a restart ends the pause" in said
    assert relay.send([{"k": 1, "password": "x"}] * 2)
    first, summary, *rest = relay.received()
    assert (first, summary["dedup"]["count"], rest) == ({"k": 1}, 3, [{"k": 1}] * 2)
    assert is_suppressing(relay, "other") and relay.server.metric("tenant_paused_seconds", tenant="t") > 0
    assert list(json.loads(relay.server.admin("/status")[1])["paused"]) == ["t"]

    assert admin(relay, "resume", "t") == (0, "No tenant is paused.\n")
    assert is_suppressing(relay) and not relay.server.metric("tenant_paused_seconds")


def test_a_pause_releases_what_aggregate_holds_and_ends_by_itself(start):
    rule = {"type": "aggregate", "fields": ["attributes.k"], "keep": ["attributes"], "count_field": "n", "window": "1h"}
    relay = start("forward", {"tenants": {"default": {"rules": [rule]}}})
    assert relay.send([{"k": 1}] * 4) and not relay.received()
    assert relay.server.admin("/pause?tenant=t&seconds=0.5", "POST")[0] == 200
    eventually(lambda: relay.received() == [{"k": 1, "n": 4}])
    eventually(lambda: relay.server.logged("a pause has ended"))
    assert is_suppressing(relay)


def test_extending_a_pause_does_not_hide_how_long_it_has_lasted(start):
    relay = start("forward", COUNTING)

    def began(*methods):
        for method in methods:
            relay.server.admin("/pause?tenant=t&seconds=3600", method)
        return json.loads(relay.server.admin("/status")[1])["paused"]["t"]["since_ns"]

    assert began("POST") == began("POST") < began("DELETE", "POST")


def test_an_entrys_name_pauses_all_its_names_and_all_pauses_even_new_ones(start, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (teams / "shop-us.yaml").write_text("max_size: 1MiB")
    tenants = {"shop": {"match": "shop-*", "rules": [DEDUPLICATE]}, **COUNTING["tenants"]}
    relay = start("forward", {"tenants": tenants, "tenants_dir": str(teams)})
    admin(relay, "pause", "shop")
    assert [is_suppressing(relay, name) for name in ("shop-eu", "shop-us", "t")] == [False, False, True]
    admin(relay, "pause", "--all")
    said = admin(relay, "resume", "t")[1]
    assert "Every tenant is paused until" in said and "no pause of its own" in said
    assert not is_suppressing(relay) and not is_suppressing(relay, "new")
    admin(relay, "resume", "--all")
    assert all(is_suppressing(relay, name) for name in ("shop-eu", "shop-us", "t"))


def test_a_pause_survives_a_crash_and_a_reload_and_a_damaged_file_stops_nothing(start):
    relay = start("forward", COUNTING | STATE)
    assert "check the spelling" in admin(relay, "pause", "t")[1]
    relay.server.kill()
    relay.server.start().config["max_size"] = "32MiB"
    relay.server.reload()
    assert not is_suppressing(relay)
    relay.server.kill()
    (relay.server.folder / "state/pauses.json").write_text("[[")
    assert relay.server.start().logged("cannot read the stored pauses") and is_suppressing(relay)


def test_paused_in_the_configuration_does_the_same(start):
    relay = start("forward", {"tenants": {"t": dict(COUNTING["tenants"]["default"])}})
    assert relay.send([{"k": 1}] * 4)
    relay.server.config["tenants"]["t"]["paused"] = True
    relay.server.reload()
    eventually(lambda: len(relay.received()) == 2)
    assert "t is paused by its configuration" in admin(relay, "resume", "--all")[1] and not is_suppressing(relay)


def test_a_pause_reaches_every_replica_even_after_the_store_has_lost_it(start, tmp_path):
    store = Valkey(tmp_path / "valkey").start()
    try:
        first, second = (start("forward", COUNTING | {"state": {"shared": store.url}}) for _ in range(2))
        eventually(lambda: first.server.metric("shared_up"))
        store.ask("sadd", "dedup:pauses", "not ours")
        assert "warning: the" not in admin(first, "pause", "t")[1]
        eventually(lambda: not is_suppressing(second))
        store.kill()
        assert "other replicas learn of this later" in admin(second, "resume", "t")[1]
        assert not is_suppressing(first)
        store.start()
        eventually(lambda: is_suppressing(first))
        eventually(lambda: store.ask("scard", "dedup:pauses") == "1")
        assert is_suppressing(second)
    finally:
        store.kill()


@pytest.mark.parametrize("command", [["pause", "t"], ["resume", "t"], ["tap", "--for", "0.01s"]])
def test_the_admin_token_is_needed_beyond_loopback_and_where_tenants_have_tokens(start, command):
    relay = start("otlp-http")
    admin_options = relay.server.config["listen"]["admin"]
    assert admin(relay, *command)[0] == 0

    relay.server.config["tenants"]["shop"] = {"token": "theirs"}
    relay.server.reload()
    code, said = admin(relay, *command, env={"SIDECAR_ADMIN_TOKEN": "theirs"})
    assert code == 1 and "because tenants have tokens" in said

    admin_options["token"] = "ours"
    relay.server.reload()
    assert "put it in SIDECAR_ADMIN_TOKEN" in admin(relay, *command, env={"SIDECAR_ADMIN_TOKEN": "our"})[1]
    assert admin(relay, *command, env={"SIDECAR_ADMIN_TOKEN": "ours\n"})[0] == 0


def test_a_listener_on_every_interface_takes_no_pause_without_a_token(serve):
    server = serve({"listen": {"admin": {"address": f"0.0.0.0:{free_port()}"}}})
    status, text = server.admin("/pause?tenant=t&seconds=5", "POST")
    assert status == 403 and "not only on loopback" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one tenant"),
        (["t", "--all"], "name one tenant"),
        (["t", "--for", "8d"], "at most 7d"),
        (["a\x1bb"], "not a"),
    ],
)
def test_mistakes_get_a_message(start, arguments, message):
    code, said = admin(start("forward"), "pause", *arguments)
    assert code and message in said


def test_paused_at_the_top_level_pauses_every_tenant_until_it_is_removed(start):
    relay = start("forward", COUNTING)
    assert relay.send([{"k": 1}] * 4)
    relay.server.config["paused"] = True
    relay.server.reload()
    eventually(lambda: len(relay.received()) == 2)
    assert not is_suppressing(relay) and not is_suppressing(relay, "new")
    assert admin(relay, "resume", "--all") == (0, "Every tenant is paused by its configuration.\n")
    relay.server.config["paused"] = False
    relay.server.reload()
    assert is_suppressing(relay)
