"""What holds alike on every protocol."""

import hashlib
import json

import pytest

from tests.support import calls
from tests.support.forward import packb
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, PROTOCOLS, Relay, sink_for

K, V, N = "attributes.k", "attributes.v", "attributes.n"
GROUPS = {"type": "aggregate", "fields": [K], "keep": ["attributes.ns", K]}
SOON = {"window": "200ms"}
INPUT = [{"k": "a", "v": 1}, {"k": "a", "v": 2}, {"k": "b", "v": 3}, {"k": "a", "v": 4}]
A1, A2, B3, A4 = INPUT
TIME = "2023-11-14T22:13:20.000Z"
CASES = {
    "deduplicate": ([DEDUPLICATE], [A1, B3]),
    "whole-record": ([{"type": "deduplicate", "ignore": [V], "limit": 2}], [A1, A2, B3]),
    "condition": ([{**DEDUPLICATE, "unless": {"field": V, "equals": 4}}], [A1, B3, A4]),
    "dry-run": ([{**DEDUPLICATE, "dry_run": True}], INPUT),
    "interval": ([{**DEDUPLICATE, "interval": "200ms", "count_field": N}], [A1 | {"n": 3}, B3 | {"n": 1}]),
    "collect": ([{**GROUPS, **SOON, "value": V, "target": V}], [{"k": "a", "v": [1, 2, 4]}, {"k": "b", "v": [3]}]),
    "count": ([{**GROUPS, "count_field": N, "max_count": 3, "window": "1h"}], [{"k": "a", "n": 3}]),
    "merge": ([{"type": "aggregate", "fields": [K], "merge": {V: "sum"}, **SOON}], [{"k": "a", "v": 7}, B3]),
    "fingerprint": (
        [{"type": "fingerprint", "fields": [K]}],
        [record | {"fingerprint": hashlib.sha256(record["k"].encode()).hexdigest()} for record in INPUT],
    ),
    "copy": ([{"type": "copy", "from": V, "to": N}], [record | {"n": record["v"]} for record in INPUT]),
    "remove": ([{"type": "remove", "fields": [V]}], [{"k": record["k"]} for record in INPUT]),
    "after-release": (
        [{**GROUPS, **SOON, "count_field": N}, {"type": "remove", "fields": [K]}],
        [{"n": 3}, {"n": 1}],
    ),
}
MAX_SIZE = 20_000


@pytest.fixture(scope="module", params=PROTOCOLS)
def shared(request, tmp_path_factory):
    tenants = {name: {"rules": rules} for name, (rules, _) in CASES.items()}
    tenants["summary"] = {"rules": [{**DEDUPLICATE, **SOON, "summary": True}]}
    tenants["default"] = {"rules": [DEDUPLICATE]}
    config = {"tenants": tenants, "state": {"dir": "state"}}
    to = {"max_size": MAX_SIZE, "max_frames": 3}
    relay = Relay(tmp_path_factory.mktemp("relay"), request.param, config, to=to).start()
    yield relay
    relay.stop()


@pytest.fixture
def relay(shared):
    """Each test uses tenant names of its own."""
    yield shared
    shared.sink.release()


@pytest.mark.parametrize("case", CASES)
def test_a_rule_works_alike(relay, case):
    assert relay.send(INPUT, case)
    eventually(lambda: len(relay.received(case)) >= len(CASES[case][1]))
    assert relay.received(case) == CASES[case][1]


def test_a_summary_is_released_with_no_further_input(relay):
    assert relay.send(INPUT, "summary")
    eventually(lambda: len(relay.received("summary")) == 3)
    *kept, summary = relay.received("summary")
    assert (kept, summary["v"], summary["dedup"]["count"]) == ([A1, B3], 2, 2)


def test_a_suppressed_retry_is_not_acknowledged_before_its_first_copy(relay, background):
    relay.decide(lambda records: "hold")
    before = relay.server.metric("received_records_total")
    sends = [background(relay.send, [A1], "retry") for _ in range(2)]
    eventually(lambda: relay.server.metric("received_records_total") == before + 2)
    with pytest.raises(TimeoutError):
        sends[1].result(0.2)
    assert not sends[0].done()
    relay.sink.release()
    assert [send.result() for send in sends] == [True, True]
    assert relay.received("retry") == [A1]


def test_a_next_hop_that_dies_gets_all_once_it_is_back(relay, background):
    relay.decide(lambda records: "hold")
    seen = relay.sink.seen
    sending = background(relay.send, INPUT, "dies")
    eventually(lambda: relay.sink.seen > seen)
    relay.sink.stop()
    eventually(lambda: relay.server.metric("next_hop_up") == 0)
    assert not sending.done()
    relay.sink.release()
    relay.sink.start()
    assert sending.result()
    assert relay.received("dies") == [A1, B3]
    assert relay.server.metric("next_hop_up") == 1


def test_output_is_split_to_fit_with_several_frames_in_flight(relay, background):
    records = [{"k": number, "pad": "x" * 1000} for number in range(200)]
    relay.decide(lambda records: "hold")
    seen = relay.sink.seen
    sending = background(relay.send, records, "split")
    eventually(lambda: relay.sink.seen >= seen + 3)
    with pytest.raises(TimeoutError):
        sending.result(0.2)
    assert relay.sink.seen == seen + 3
    relay.sink.release()
    assert sending.result()
    is_forward = relay.protocol == "forward"
    received = relay.received("split")
    assert (received if is_forward else sorted(received, key=lambda record: record["k"])) == records
    assert max(len(each[-1]) for each in (relay.sink.frames if is_forward else relay.sink.calls)) <= MAX_SIZE


def test_an_empty_chunk_is_acknowledged(relay):
    assert relay.send([])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_unix_sockets_in_and_out_with_compression(start, protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    listen = {"http_address" if protocol == "otlp-http" else "address": f"unix:{folder}/in"}
    relay = start(protocol, listen=listen, to={"compression": "gzip"}, sink=sink_for(protocol, path=folder / "out"))
    assert relay.send(INPUT)
    relay.server.kill()
    relay.server.start()  # over the socket that the last one left
    assert relay.send([{"k": "c"}])
    assert relay.received() == [A1, B3, {"k": "c"}]


def test_stdout_prints_json_lines(serve):
    server = serve({"listen": {name: {"to": "stdout"} for name in ("forward", "vector", "otlp")}})
    with calls.connect(server.address("forward")) as connection:
        connection.sendall(packb(["app", 1_700_000_000, {"log": "caf\udce9"}, {"chunk": "id"}]))
        assert connection.recv(100) == packb({"ack": "id"})
    for protocol, listener in (("vector", "vector"), ("otlp-grpc", "otlp")):
        with calls.CallClient(protocol, server.address(listener)) as client:
            assert client.send([{"body": listener}])
    assert list(map(json.loads, (server.folder / "stdout").read_bytes().splitlines())) == [
        {"time": TIME, "tenant": "default", "tag": "app", "record": {"log": "caf\ufffd"}},
        {"time": None, "tenant": "default", "tag": "", "record": {"body": "vector"}},
        {"time": TIME, "tenant": "default", "tag": "", "record": {"resource": {}, "scope": {}, "body": "otlp"}},
    ]
