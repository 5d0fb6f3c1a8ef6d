"""`to: stdout` prints all that it acknowledges."""

import json

import grpc

from sidecar.peers import vector_pb2 as pb
from tests.support import calls, captures
from tests.support.forward import packb, unpack_all


def printed(server):
    return list(map(json.loads, (server.folder / "stdout").read_bytes().splitlines()))


def test_fluent_bits_metrics_and_traces_are_printed(serve):
    server = serve({"listen": {"forward": {"to": "stdout"}}})
    metrics = unpack_all(captures.capture("fwd_metrics"))[0]
    traces = ["traces", [[5, [{"span": 1}]]], {"fluent_signal": 2, "chunk": "id"}]
    with calls.connect(server.address("forward")) as connection:
        for frame in (metrics, traces):
            connection.sendall(packb(frame))
            assert connection.recv(100) == packb({"ack": frame[2]["chunk"]})
    first, second = printed(server)
    assert first["tag"] == "acme.otlp" and first["signal"][0]["metrics"]
    assert second == {"time": None, "tenant": "default", "tag": "traces", "record": None, "signal": traces[1]}


def test_vectors_metrics_and_traces_are_printed_without_their_metadata(serve):
    server = serve({"listen": {"vector": {"to": "stdout"}}})
    with_secret = pb.Event(metric=b"\x0a\x02up" + b"\xaa\x01\x07hunter2").SerializeToString()  # in field 21
    with grpc.insecure_channel(server.address("vector"), [("grpc.enable_http_proxy", 0)]) as channel:
        batch = captures.capture("vector_metric") + pb.Batch(events=[with_secret]).SerializeToString()
        channel.unary_unary("/vector.Vector/PushEvents")(batch, timeout=30)
    metric, log, trace, last = printed(server)
    assert metric["signal"] == {"name": "requests", "tags": {"path": "/cart"}, "counter": {"value": 3.0}}
    assert log["record"]["message"] == "between" and "signal" not in log
    assert trace["signal"] == {"span": "checkout"}
    assert last["signal"] == {"name": "up"}
