"""Many teams on one server: their files, and their counters."""

import json

from sidecar.engine.stats import NameCounts
from sidecar.times import SECOND
from tests.support.forward import frame
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, wrapped

RULES = json.dumps({"rules": [DEDUPLICATE]})


def test_one_teams_typo_blocks_no_start_and_no_reload_and_costs_no_other_team_its_keys(start, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    for name, text in {"shop": RULES, "search": RULES, "bank": "rules: [{type: oops}]"}.items():
        (teams / f"{name}.yaml").write_text(text)
    relay = start("forward", {"tenants_dir": str(teams)})
    server, names = relay.server, ["shop", "search", "bank"]

    def copies():
        assert all(relay.send([{"k": 1}] * 2, name) for name in names)
        return [len(relay.received(name)) for name in names]

    assert copies() == [1, 1, 2] and server.metric("tenant_file_bad", tenant="bank") == 1
    (teams / "bank.yaml").write_text(RULES)
    (teams / "shop.yaml").write_text("match: ['*']")
    eventually(lambda: server.logged("reloaded"))
    assert copies() == [1, 1, 3] and server.metric("config_ok") == 1
    assert server.metric("tenant_file_bad") == server.metric("tenant_file_bad", tenant="shop") == 1
    assert 'cannot set "match"' in json.loads(server.admin("/status")[1])["bad_files"]["shop"]
    assert [event["tenant"] for event in server.logged("a team's file is wrong")] == ["bank", "shop"]


def test_a_tenant_whose_edits_are_unknown_waits_and_a_restart_keeps_its_last_good_file(start, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (file := teams / "bank.yaml").write_text(bad := "rules: [{type: remove, fields: [attributes.card]}")
    relay = start("forward", {"tenants_dir": str(teams)})
    server, record = relay.server, {"k": 1, "card": "4111"}
    assert not relay.send([record], "bank") and relay.send([record], "shop")
    assert server.logged("senders must buffer")[0]["tenant"] == "bank"
    with relay.client() as never_retries:
        never_retries.write(frame(wrapped([record], "bank"), chunk=None))
        assert relay.send([record], "shop") and not relay.received("bank")
        file.write_text(bad + "]")
        eventually(lambda: relay.received("bank"))
    assert relay.send([record], "bank")
    server.kill()
    file.write_text(bad)
    server.start()
    assert relay.send([record], "bank") and server.metric("tenant_file_bad", tenant="bank") == 1
    assert {each.get("card") for each in relay.received("bank")} == {None}


def test_a_teams_file_is_remembered_while_the_platforms_is_wrong(start, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (file := teams / "bank.yaml").write_text("rules: []")
    relay = start("forward", {"tenants_dir": str(teams), "tenants": {"shop": {"rules": [DEDUPLICATE]}}})
    server = relay.server
    for text in ("rules: [{type: remove, fields: [attributes.card]}]", "rules: ["):
        server.kill()
        server.path.write_text(server.path.read_text().replace("deduplicate", "dedupliate"))
        file.write_text(text)
        server.start()
    assert relay.send([{"k": 1, "card": "4111"}], "bank") and server.metric("config_ok") == 0
    assert [each.get("card") for each in relay.received("bank")] == [None]


def test_each_name_has_counters_up_to_the_cap_and_a_configured_one_always_has(start):
    tenants = {"default": {"rules": [DEDUPLICATE | {"summary": True}]}, "late": {}}
    relay = start("forward", {"max_counted_names": 2, "tenants": tenants})
    for count, name in enumerate(['a "b"\n', "b", "c", "d", "late"], 2):
        assert relay.send([{"k": 1}] * count, name)
    names = json.loads(relay.server.admin("/status")[1])["names"]
    counts = {name: (each["received"], each["emitted"]) for name, each in names.items()}
    assert counts == {'a "b"\n': (2, 1), "b": (3, 1), "(other)": (9, 2), "late": (6, 6)}
    assert (
        names["b"]["top"][0]["count"] == 3 and relay.server.metric("name_received_records_total", name='a "b"\n') == 2
    )
    for metric in ("received_records", "received_bytes", "emitted_records", "emitted_bytes"):
        assert relay.server.metric(f"name_{metric}_total") == relay.server.metric(f"{metric}_total") > 0


def test_a_name_that_has_been_gone_for_a_day_gives_up_its_place():
    names, day_ns = NameCounts(), 86_400 * SECOND
    for name in ("gone", "back"):
        names.counters(name, 2)
        names.retire(name, 0)
    names.counters("back", 2)
    names.forget_retired(day_ns, 2)
    assert names.counters("new", 2) is names.traffic["(other)"]
    names.forget_retired(day_ns + 1, 2)
    assert names.counters("new", 2) is names.traffic["new"] and set(names.traffic) == {"back", "(other)", "new"}


def test_the_bytes_that_remove_saves_are_counted(start):
    relay = start("forward", {"tenants": {"default": {"rules": [{"type": "remove", "fields": ["attributes.labels"]}]}}})
    assert relay.send([{"k": 1, "labels": "x" * 1000}, {"k": 2}])
    saved = relay.server.metric("received_bytes_total") - relay.server.metric("emitted_bytes_total")
    assert 1000 < saved == relay.server.metric("rule_removed_bytes_total")
    assert json.loads(relay.server.admin("/status")[1])["tenants"]["default"]["rules"]["remove"]["saved_bytes"] == saved
