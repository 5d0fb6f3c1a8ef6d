"""The admin listener, the log, and the commands that call them: `top` and `drain`."""

import contextlib
import copy
import io
import json
import os
import pty
import select
import signal
import subprocess
from unittest import mock

import msgspec
import pytest
import trustme
from aiohttp.test_utils import make_mocked_request
from rich.console import Console

from sidecar import kernel, log
from sidecar.cli.top_view import View
from sidecar.config.options import Config
from sidecar.config.teams import Teams
from sidecar.net.runtime import Runtime
from sidecar.server.admin import AdminListener
from sidecar.server.status_schema import ServerReport
from sidecar.server.wiring import Components
from tests.support.forward import ForwardClient, packb
from tests.support.programs import eventually, free_port
from tests.support.server import SIDECAR, Server, local, sidecar

SUMMARIZE = {"type": "deduplicate", "fields": ["log"], "window": "1h", "summary": True}
COUNT = {"type": "aggregate", "fields": ["log"], "keep": ["log"], "count_field": "n", "window": "1h"}
A, B = {"log": "a"}, {"log": "b"}
MARKUP = "[red]x[/blue] :smile:"
HOSTILE = f"{MARKUP} \x1b]0;title\x07 \x9b31m \u202e"


def relay(to, *rules, **more):
    return {"listen": {"forward": {"to": to}}, "tenants": {"default": {"rules": list(rules)}}, **more}


def send(server, records):
    with ForwardClient(server.port("forward")) as client:
        assert client.send(records)


def call(command, server, *arguments):
    done = sidecar(command, "--address", server.address("admin"), *arguments)
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A server with some history, which no test changes."""
    tenants = {
        "shop": {"match": ["shop-*"], "max_size": "1MiB", "rules": [SUMMARIZE]},
        MARKUP: {"rules": [{**COUNT, "name": "[bold]"}]},
        "trial": {"rules": [{"type": "deduplicate", "fields": ["log"], "dry_run": True}]},
    }
    config = {"listen": {"forward": {"to": "stdout"}}, "tenant_from": "team", "tenants": tenants}
    server = Server(tmp_path_factory.mktemp("busy"), config).start()
    try:
        send(server, [{"team": "shop-eu", "log": HOSTILE}] * 7 + [{"team": "shop-us", "log": "b"}, {"team": "shop"}])
        send(server, [{"team": MARKUP, "log": "counted"}] * 3)
        send(server, [{"team": "trial", "log": "twice", "n": n} for n in (1, 2)])
        send(server, [{"team": f"stranger-{n}"} for n in range(50)])
        yield server
    finally:
        server.kill()


def test_the_counts_add_up(busy):
    fates = ("received", "kept", "suppressed", "absorbed")
    for tenant, counts in {"shop": [9, 3, 6, 0], MARKUP: [3, 0, 0, 3], "trial": [2, 1, 1, 0]}.items():
        assert [busy.metric(f"rule_{fate}_records_total", tenant=tenant) for fate in fates] == counts
        received, *parts = (busy.metric(f"rule_{fate}_bytes_total", tenant=tenant) for fate in fates)
        assert received == sum(parts) == busy.metric("received_bytes_total", tenant=tenant)
    saved = busy.metric("received_bytes_total", tenant="shop") - busy.metric("emitted_bytes_total", tenant="shop")
    assert saved == busy.metric("rule_suppressed_bytes_total", tenant="shop")
    assert saved >= 6 * len(packb({"team": "shop-eu", "log": HOSTILE}))
    assert busy.metric("emitted_records_total", tenant="trial") == 2
    assert busy.metric("rule_suppressed_records_total", dry_run="true") == 1
    assert busy.metric("chunk_duration_seconds_count", listener="forward") == 4


def test_gauges_show_keys_held_records_and_memory(busy):
    shop = {name: busy.metric(name, tenant="shop") for name in ("rule_keys", "tenant_names", "tenant_budget_bytes")}
    assert shop == {"rule_keys": 2, "tenant_names": 3, "tenant_budget_bytes": 1 << 20}
    assert busy.metric("rule_held_records", tenant=MARKUP) == 3
    assert busy.metric("rule_missing_fields_total", tenant="shop") == 1
    assert 0 < busy.metric("tenant_largest_state_bytes", tenant="shop") < busy.metric("rule_state_bytes", tenant="shop")
    assert busy.metric("state_bytes") == busy.metric("tenant_state_bytes")
    assert busy.metric("build_info", kernel=kernel.NAME) == 1


def test_only_the_counters_by_name_have_a_records_text(busy):
    metrics = busy.admin("/metrics")[1]
    named = [line for line in metrics.splitlines() if "stranger" in line or "shop-eu" in line]
    assert named and all(line.startswith("sidecar_name_") for line in named)
    assert busy.metric("received_records_total", tenant="(unmatched)") == 50
    assert "title" not in metrics + busy.stderr
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in busy.stderr.splitlines())


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("GET", "/healthz", {}, 200),
        ("HEAD", "/readyz", {"Host": "10.1.2.3:9464"}, 200),
        ("GET", "/", {}, 404),
        ("GET", "/drain", {}, 405),
        ("POST", "/metrics", {}, 405),
        ("POST", "/drain?wait=-1", {}, 400),
        ("POST", "/drain", {"Origin": "http://example.org"}, 403),
        ("GET", "/status", {"Host": "example.org"}, 403),
    ],
)
def test_requests(busy, method, path, headers, status):
    assert busy.admin(path, method, headers)[0] == status
    assert busy.metric("draining") == 0


@pytest.mark.parametrize(("peer", "status"), [("127.0.0.1", 200), ("::ffff:127.0.0.1", 200), ("10.1.2.3", 403)])
async def test_samples_and_drain_are_for_loopback_only(peer, status):
    listener = AdminListener(Components(Runtime(Config(), None, None), Teams()))
    transport = mock.Mock(get_extra_info={"peername": (peer, 1)}.get)

    async def answer(method, path):
        return (
            await listener._handle(make_mocked_request(method, path, {"Host": "localhost"}, transport=transport))
        ).status

    assert [await answer("GET", "/status"), await answer("POST", "/drain")] == [status, status]
    assert [await answer("GET", "/metrics"), await answer("GET", "/readyz")] == [200, 503]


def test_a_token_that_is_set_guards_status_and_drain_even_from_loopback(serve):
    server = serve({"listen": {"grpc": {}, "admin": {"token": "ours"}}})
    for call in [("/status", "GET"), ("/drain", "POST"), ("/drain", "DELETE")]:
        assert server.admin(*call)[0] == server.admin(*call, {"Authorization": "Bearer theirs"})[0] == 403
    assert server.metric("draining") == 0 and server.admin("/readyz")[0] == 200
    for command in [("top", "--once", "--interval", "1ms"), ("report",), ("drain",)]:
        arguments = (*command, "--address", server.address("admin"))
        refused = sidecar(*arguments, env={"SIDECAR_ADMIN_TOKEN": ""})
        assert refused.returncode == 1 and b"put it in SIDECAR_ADMIN_TOKEN\n" in refused.stderr
        assert sidecar(*arguments, env={"SIDECAR_ADMIN_TOKEN": "ours"}).returncode == 0
    assert b"which now has another" in sidecar(*arguments, env={"SIDECAR_ADMIN_TOKEN": "theirs"}).stderr


def test_evictions_refusals_and_reloads_are_counted(serve):
    server = serve(relay("stdout", {"type": "deduplicate", "max_count": 2}))
    assert 'sidecar_refusals_total{listener="forward",reason="malformed"} 0' in server.admin("/metrics")[1]
    send(server, [{"n": n} for n in range(5)])
    assert server.metric("rule_evictions_total") == 3
    with ForwardClient(server.port("forward")) as client:
        client.write(b"\xc1")
        assert client.read() is None
    assert server.metric("refusals_total", reason="malformed") == 1

    server.config["max_size"] = "lots"
    server.reload()
    assert (server.metric("config_ok"), server.metric("reloads_total", result="success")) == (0, 0)
    assert "configuration files are wrong" in call("top", server, "--interval", "1ms")[1]
    server.config["max_size"] = "1MiB"
    server.reload()
    eventually(lambda: server.metric("state_budget_bytes") == 1 << 20)
    assert (server.metric("config_ok"), server.metric("rule_evictions_total")) == (1, 3)


def test_drain_releases_what_is_held_and_holds_no_more_until_resumed(serve, sink):
    server = serve(relay({"address": sink.address}, COUNT))
    send(server, [A, A, A])
    assert call("drain", server, "--wait", "60s") == (0, "released 3 held records; all output is safe\n")
    assert sink.records == [{"log": "a", "n": 3}]
    send(server, [B])
    assert sink.records[1:] == [{"log": "b", "n": 1}]
    assert (server.metric("draining"), server.admin("/readyz")[0]) == (1, 200)
    assert call("drain", server, "--resume")[0] == 0
    send(server, [B])
    assert (server.metric("draining"), server.metric("rule_held_records")) == (0, 1)


def test_drain_fails_and_metrics_say_why_while_the_next_hop_is_down(serve, sink):
    server = serve(relay({"address": sink.address}, COUNT))
    sink.stop()
    send(server, [A])
    code, text = call("drain", server, "--wait", "100ms")
    assert code == 1 and "neither delivered nor stored" in text
    eventually(lambda: server.metric("retries_total"))
    assert (server.metric("next_hop_up"), server.metric("queue_depth")) == (0, 1)
    assert "The next hop of forward is down" in call("top", server, "--interval", "1ms")[1]
    sink.start()
    assert call("drain", server, "--wait", "60s")[0] == 0
    assert (server.metric("next_hop_up"), server.metric("queue_depth")) == (1, 0)


def test_commands_reach_an_admin_listener_with_tls_on_a_unix_socket(serve, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca")
    authority.issue_cert("sidecar.example").private_key_and_cert_chain_pem.write_to_path(pem := folder / "pem")
    tls = {"cert": str(pem), "key": str(pem), "ca": str(ca)}
    server = serve({"listen": {"admin": {"address": f"unix:{folder}/s", "tls": tls}}})
    assert call("drain", server, "--ca", ca, "--cert", pem)[0] == 0
    assert call("drain", server, "--ca", ca)[0] == 1
    assert call("drain", server, "--cert", pem) == (1, "Error: --cert needs --ca, and --key needs --cert\n")


def test_top_shows_tenants_rules_and_samples_as_plain_text(busy):
    code, text = call("top", busy, "--once", "--interval", "10ms")
    assert code == 0 and text.replace("\n", "").isprintable()
    for part in (
        "shop (3 names)",
        "deduplicate (dry run)",
        f"3  {MARKUP} / [bold]  ",
        f'shop / deduplicate  {{"log":"{MARKUP} \\u001b',
        "shop / deduplicate: 1 records lack a field",
        "trial / deduplicate would merge",
    ):
        assert part in text
    narrowed = call("top", busy, "--interval", "1ms", "--tenant", "shop", "--no-samples")[1]
    assert "shop" in narrowed and "trial" not in narrowed and "shop-eu" not in narrowed


@pytest.mark.parametrize("has_token", [False, True])
def test_top_and_status_show_the_top_patterns_unless_tenants_have_tokens(serve, has_token):
    config = relay("stdout", {"type": "condense", "window": "1h"})
    config["tenants"] |= {"bank": {"token": "a-token-of-sufficient-length", "rules": []}} if has_token else {}
    config["listen"]["forward"]["trusted"] = True
    server = serve(config)
    send(server, [{"log": f"{HOSTILE} order {n} shipped"} for n in range(25)] + [{"log": "cache is warm"}] * 6)
    status = json.loads(server.admin("/status")[1])["tenants"]["default"]["rules"]["condense"]
    code, text = call("top", server, "--once", "--interval", "10ms")
    assert code == 0 and text.replace("\n", "").isprintable() and status["suppressed"] == 29
    assert [repeat["count"] for repeat in status["top"]] == ([] if has_token else [25, 6])
    assert ('6  default / condense  {"log":"cache is warm"}' in text, "shipped" in text) == (not has_token,) * 2


def test_top_says_what_it_cannot_find(busy):
    code, text = call("top", busy, "--tenant", "shops")
    assert code == 1 and f'no tenant "shops"; it has {MARKUP}, shop, ' in text
    done = sidecar("top", "--address", local(free_port()))
    assert done.returncode == 1 and b"cannot reach a server" in done.stderr


def drawn(*statuses, width=120, height=None):
    view, console = View(), Console(file=io.StringIO(), width=width)
    for status in statuses:
        view.update([msgspec.convert(status, ServerReport)])
    lines = console.render_lines(view, console.options.update(height=height))
    return ["".join(segment.text for segment in line) for line in lines]


def test_rates_are_differences_over_the_servers_own_time(busy):
    before = json.loads(busy.admin("/status")[1])
    after = copy.deepcopy(before) | {"uptime_seconds": before["uptime_seconds"] + 2}
    for name, more in {"received": 5000, "emitted": 3, "received_bytes": 4096}.items():
        after["tenants"]["trial"][name] += more

    def rates(*statuses):
        return next(line for line in drawn(*statuses) if line.split()[:1] == ["trial"]).split()[1:5]

    assert rates(before, after) == ["2.5k", "1.5", "2.0", "KiB"]
    assert rates(before, after | {"started_ns": 1})[:3] == ["-"] * 3


def test_a_small_screen_cuts_names_and_rows_but_no_figure(busy):
    status = json.loads(busy.admin("/status")[1])
    status["tenants"] = {f"{n}-{'long' * 20}": status["tenants"]["shop"] for n in range(40)}
    lines = drawn(status, width=80, height=24)
    text = "\n".join(lines)
    assert "more rows; choose some with --tenant" in text and "Most repeated" in text
    assert next(line for line in lines if "0-long" in line).count("…") == 1
    assert "tenant / rule" in text and "memory" in text


def test_top_stays_up_on_a_terminal_through_a_restart(serve):
    server, seen = serve(relay("stdout", SUMMARIZE)), bytearray()
    ours, theirs = pty.openpty()
    command = [*SIDECAR, "top", "--address", server.address("admin"), "--interval", "100ms"]
    top = subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"})

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    with contextlib.ExitStack() as stack:
        for cleanup in (top.wait, top.kill, lambda: os.close(ours), lambda: os.close(theirs)):
            stack.callback(cleanup)
        eventually(lambda: shows(b"deduplicate"))
        server.kill()
        eventually(lambda: shows(b"trying again"))
        send(server.start(), [{"log": "after the restart"}] * 2)
        eventually(lambda: shows(b"after the restart"))
        top.send_signal(signal.SIGINT)
        eventually(lambda: shows(b"\x1b[?1049l"))  # the screen is given back
        assert top.wait(60) == 0


@pytest.fixture
def clock(monkeypatch):
    """The log's own, starting with no history."""
    fake = mock.Mock(monotonic=mock.Mock(return_value=0), time_ns=mock.Mock(return_value=0))
    for name, value in {"time": fake, "_recent": {}, "silent": False}.items():
        monkeypatch.setattr(log, name, value)
    return fake.monotonic


def test_a_flood_of_one_message_is_limited_and_counted(clock, capsys):
    for n in range(100):
        log.warning("flood", n=n)
    log.error("another")
    clock.return_value = 31
    log.warning("flood", n=100)
    events = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [event.get("n") for event in events] == [0, 1, 2, 3, 4, None, 100]
    assert events[-1]["skipped"] == 95


@pytest.mark.parametrize("terminal", [False, True])
def test_a_field_cannot_forge_a_log_line(terminal, clock, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    log.warning("refused", peer=f"{HOSTILE}\n\udc80", cause="x" * 100_000)
    log.bug("failed", KeyError("a record's text"))
    first, second = capsys.readouterr().err.splitlines()
    assert first.isprintable() and first.startswith("{") != terminal and len(first) < 3000
    assert "KeyError" in second and "record's text" not in second
