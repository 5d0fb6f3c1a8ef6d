"""Each section of the guide to operating, typed against a server that is in the state that the section is about."""

import json
import re
import threading
import time

import pytest

from tests.manual.pages import blocks, sections
from tests.support.forward import ForwardClient
from tests.support.programs import eventually
from tests.support.server import local

PAGE = "docs/guides/operating.md"
CONDENSE = {"rules": [{"type": "condense", "window": "1h", "max_window": "1h"}]}
ORDERS = [{"team": "shop", "log": f"refund issued for order {number}"} for number in range(1295, 1300)]


@pytest.fixture
def server(serve, sink, shell):
    """Starts a server, and gives the shell the variables that the chart's container has."""

    def start(tenants, to=None, **more):
        admin = {"address": local(shell.ports[9464]), "token": "t0ken"}
        listen = {"forward": {"to": sink.to | (to or {})}, "admin": admin}
        folders = {name: {"dir": str(shell.folder / name)} for name in ("state", "retain")}
        started = serve({"listen": listen, "tenant_from": "team", "tenants": tenants, **folders, **more})
        shell.type(f"export SIDECAR_CONFIG={started.path} SIDECAR_ADMIN_TOKEN=t0ken")
        return started

    return start


@pytest.fixture
def keep_sending(background):
    stop = threading.Event()

    def send_until_stopped(running):
        while not stop.wait(0.05):
            send(running, ORDERS[:1])

    yield lambda running: background(send_until_stopped, running)
    stop.set()


def send(running, records):
    with ForwardClient(running.port("forward")) as client:
        assert client.send(records, seconds=int(time.time()))


def assert_shown(section, output, *texts):
    """The page tells its reader to look for these words."""
    for text in texts:
        assert text in " ".join(output.split()) and f"`{text}" in " ".join(sections(PAGE)[section].split()), output


def row(output, name):
    return next(line for line in output.splitlines() if re.match(rf" *{name}  ", line)).split()


def test_logs_are_missing(server, shell, sink, keep_sending):
    running = server({"shop": CONDENSE}, to={"max_size": "64KiB"})
    send(running, [{"team": "bank", "log": "x" * 100_000}])
    send(running, ORDERS)
    assert sink.records == ORDERS[:1]
    keep_sending(running)
    (commands,) = blocks(PAGE, "sh", "Logs are missing")
    tap, top, recall, dead_letters = map(shell.type, commands.splitlines())
    assert tap.count("refund issued") == 5
    assert_shown("Logs are missing", top, "share", "Most repeated now")
    assert json.loads(recall.splitlines()[0])["record"] == ORDERS[2]
    assert "bank" in dead_letters and "larger than to.max_size" in dead_letters


def test_logs_are_late(server, shell, sink, background):
    count = {"type": "aggregate", "fields": ["team"], "count_field": "n", "window": "1h"}
    running = server({"search": {"rules": [count]}, "shop": CONDENSE})
    look, release = blocks(PAGE, "sh", "Logs are late")
    send(running, [{"team": "search"}] * 3)
    sink.policy = lambda tag, entries: "hold"
    waiting = background(send, running, ORDERS[:1])
    eventually(lambda: running.metric("tenant_stalled_seconds", tenant="shop") > 4)
    assert_shown("Logs are late", shell.type(look), "The next hop has taken no output of shop", "held", "in flight")

    sink.stop()
    eventually(lambda: running.metric("next_hop_up") == 0)
    assert_shown("Logs are late", shell.type(look), "The next hop of forward is down")

    sink.release()
    sink.start()
    waiting.result(60)
    assert sink.records == ORDERS[:1] and running.metric("tenant_stalled_seconds") == 0
    shell.type(release)
    assert sink.records[-1]["n"] == 3 and running.metric("draining") == 0


def test_memory_is_high(server, shell, sink):
    running = server({"shop": {"max_size": "256KiB", "rules": [{"type": "deduplicate", "window": "1h"}]}})
    send(running, [{"team": "shop", "log": number} for number in range(20_000)])
    (look,) = blocks(PAGE, "sh", "Memory is high")
    shown = shell.type(look)
    assert_shown("Memory is high", shown, "rules", "in flight", "memory", "budget", "evictions")
    assert int(row(shown, "shop")[-1].removesuffix("%")) > 50 and len(sink.records) == 20_000

    running.config["tenants"]["shop"]["max_size"] = "64KiB"
    running.reload()
    eventually(lambda: running.metric("tenant_state_bytes") <= 64 << 10)


def test_switch_it_off(server, shell, sink, keep_sending):
    running = server({"default": CONDENSE, "bank": {"paused": True}})
    pause, resume = blocks(PAGE, "sh", "Switch it off")
    send(running, ORDERS)
    keep_sending(running)
    shown = shell.type(pause)
    assert_shown("Switch it off", shown, "shop is paused until", "is paused by its configuration", "in/s", "out/s")
    assert shown.count("shop is paused until") == 2 and row(shown, "shop")[1] == row(shown, "shop")[2] != "0"
    send(running, ORDERS[-1:] * 3)
    assert sink.records.count(ORDERS[-1]) == 3

    shell.type(resume)
    send(running, ORDERS[-1:] * 3)
    assert sink.records.count(ORDERS[-1]) <= 4


def test_get_lines_back(server, shell, sink):
    send(server({"shop": CONDENSE}), ORDERS)
    (commands,) = blocks(PAGE, "sh", "Get lines back")
    count, found, _ = map(shell.type, commands.splitlines())
    assert count.split()[0] == "4" and json.loads(found.splitlines()[0])["record"] == ORDERS[2]
    assert sink.records == [ORDERS[0], ORDERS[2] | {"dedup": {"count": 0}}]


def test_a_rule_does_not_apply(server, shell):
    (teams := shell.folder / "teams").mkdir()
    (teams / "shop.yaml").write_text("rules: [{type: condence}]")
    running = server({"bank": {"rules": [{"type": "deduplicate", "fields": ["lgo"]}]}}, tenants_dir=str(teams))
    send(running, [{"team": "bank", "log": "a"}])
    running.config["limits"] = {"connections": 9}
    running.reload()
    check, top = blocks(PAGE, "sh", "A rule does not apply")[0].splitlines()
    assert "condence" in shell.type(f"! {check}")
    expected = "The file of shop is wrong", "The configuration files are wrong", "records lack a field"
    assert_shown("A rule does not apply", shell.type(top), *expected)
