"""`sidecar tap`."""

import json
import socket

import psutil
import pytest

from tests.support.programs import eventually
from tests.support.server import sidecar


def tap(relay, background, *arguments):
    taps = len(relay.server.logged("a tap has started"))
    running = background(sidecar, "tap", "--address", relay.server.address("admin"), *arguments)
    eventually(lambda: len(relay.server.logged("a tap has started")) > taps)
    return running


def test_it_prints_one_tenants_input_as_text_up_to_the_count(start, background):
    relay = start("forward")
    running = tap(relay, background, "shop", "--count", "3", "--for", "5m")
    assert relay.send([{"k": 0}], "other") and relay.send([{"k": "\x1b[2J\x9b2J\u202e"}] * 5, "shop")
    done = running.result(30)
    record = {"attributes": {"ns": "shop", "k": "\x1b[2J\x9b2J\u202e"}}
    line = {"time": "2023-11-14T22:13:20.000Z", "tenant": "shop", "tag": "app", "record": record}
    assert list(map(json.loads, done.stdout.splitlines())) == [line] * 3 and done.stdout.isascii()
    assert (done.returncode, done.stderr) == (0, b"Printed 3 records.\n") and b"\x1b" not in done.stdout


def test_with_no_tenant_it_prints_all_until_its_time_is_up(start, background):
    relay = start("vector")
    running = tap(relay, background, "--for", "2s")
    assert relay.send([{"k": 1}], "shop") and relay.send([{"k": 1}, {"k": "x" * 600_000}], "search")
    done = running.result(30)
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert (
        [line["tenant"] for line in lines] == ["shop", "search"] and lines[0]["time"] and b"skipped 1 " in done.stderr
    )


@pytest.mark.fresh
def test_a_reader_that_reads_nothing_holds_up_no_sender_and_takes_little_memory(start):
    relay = start("forward")
    records = [{"k": 1, "pad": "x" * 10_000}] * 100
    assert relay.send(records)
    before = psutil.Process(relay.server.process.pid).memory_info().rss
    with socket.create_connection(("127.0.0.1", relay.server.port("admin"))) as reader:
        reader.sendall(b"GET /tap?seconds=600&count=100000 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        eventually(lambda: relay.server.logged("a tap has started"))
        assert all(relay.send(records) for _ in range(100))
        assert psutil.Process(relay.server.process.pid).memory_info().rss - before < 30 << 20


def test_its_limits_are_refused_and_a_closed_tap_frees_its_place(start):
    relay = start("forward")
    for flags in (["--for", "11m"], ["--count", "100001"], ["--count", "0"]):
        done = sidecar("tap", "--address", relay.server.address("admin"), *flags)
        assert done.returncode == 1 and b"1 to 100,000 records, for at most 10m" in done.stderr
    readers = [socket.create_connection(("127.0.0.1", relay.server.port("admin"))) for _ in range(4)]
    for reader in readers:
        reader.sendall(b"GET /tap?seconds=600&count=1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reader.recv(12) == b"HTTP/1.1 200"
    assert relay.server.admin("/tap?seconds=0.01&count=1")[0] == 429
    for reader in readers:
        reader.close()
    eventually(lambda: relay.server.admin("/tap?seconds=0.01&count=1")[0] == 200)


def test_a_server_that_dies_during_a_tap_is_an_error(start, background):
    relay = start("forward")
    running = tap(relay, background, "--for", "5m")
    relay.server.kill()
    assert running.result(30).returncode == 1
