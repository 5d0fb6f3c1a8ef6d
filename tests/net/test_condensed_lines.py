"""`condense` in a server: on every protocol, and through a retry, a crash, a reload, a stop and a full budget."""

import io

import grpc
import msgpack
import pytest

from sidecar.chunk import pack
from sidecar.client import Client
from sidecar.v1 import processor_pb2, processor_pb2_grpc
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS
from tests.support.state import relay, send

CONDENSE = {"type": "condense", "window": "1h"}
NAMES = ["".join(letters) for letters in zip("bcdfghklmnprstvz", "aeiou" * 4, "x" * 16, strict=False)]


def requests(count, status=200, field="log"):
    return [{field: f'10.0.0.{n} - - "GET /orders/{n} HTTP/1.1" {status} {n * 37}'} for n in range(count)]


def total(records):
    return sum(
        record.get("attributes", record).get("dedup", record.get("dedup", {})).get("count", 1) for record in records
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_error_passes_and_counts_add_up(start, protocol):
    started = start(protocol, {"tenants": {"t": {"rules": [CONDENSE]}}})
    field = {"forward": "log", "vector": "message"}.get(protocol, "body")
    records = requests(200, 200, field) + requests(1, 500, field)
    with started.client() as client:
        assert client.send([record | {"attributes": {"ns": "t"}} for record in records])
    eventually(lambda: records[-1][field] in [record[field] for record in started.received("t")])
    assert started.server.stop() == 0
    assert total(started.received("t")) == 201 and len(started.received("t")) <= 6


def test_a_retried_call_is_not_counted_twice(serve):
    server = serve({"tenants": {"default": {"rules": [CONDENSE]}}})
    request = processor_pb2.ProcessRequest(chunk=b"".join(map(pack, requests(200))), chunk_id="one", will_confirm=True)
    with grpc.insecure_channel(server.address("grpc")) as channel:
        first, again = (processor_pb2_grpc.ProcessorStub(channel).Process(request) for _ in range(2))
    with Client(server.address("grpc")) as client:
        rest = [record.fields for answer in client.flush() for record in answer.records]
    assert first == again
    assert total([*msgpack.Unpacker(io.BytesIO(first.chunk)), *rest]) == 200


def test_a_stop_leaves_no_count_to_be_counted_again(serve, sink):
    server = serve(relay(sink, CONDENSE))
    assert send(server, requests(200))
    assert server.stop() == 0 and server.start().stop() == 0
    assert total(sink.records) == 200


def test_a_restart_keeps_what_was_learned(serve, sink):
    sessions = [{"log": f"session opened for user {name} by root"} for name in NAMES]
    server = serve(relay(sink, CONDENSE | {"summary": False}))
    assert send(server, sessions[:8]) and server.stop() == 0
    assert sink.records == sessions[:4]
    assert send(server.start(), sessions[8:]) and server.stop() == 0
    assert sink.records[4:] == sessions[8:9]


def test_counts_add_up_through_a_reload_and_a_full_budget(serve, sink):
    config = relay(sink, CONDENSE)
    config["tenants"]["default"]["max_size"] = "100KB"
    server = serve(config)
    assert send(server, [record | {"host": host} for host in range(300) for record in requests(1) * 8])
    server.config["tenants"]["default"]["rules"][0] = CONDENSE | {"window": "2h"}
    server.reload()
    eventually(lambda: total(sink.records) == 2400)
    assert len(sink.records) < 1200
