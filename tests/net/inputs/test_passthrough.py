"""OTLP metrics and traces, through a real server."""

import json
import socket

import pytest
from google.rpc import status_pb2
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from sidecar.net.outputs.signals import sibling_path
from tests.support.calls import otlp_export
from tests.support.programs import eventually, free_port
from tests.support.relays import Authority
from tests.support.server import Server
from tests.support.signals import TRANSPORTS, NextHop, Reply, export, send, status

SIGNALS = ["metrics", "traces"]
JSON = {"content-type": "application/json"}
METRICS = export("metrics")
BUSY, UNSUPPORTED = {"grpc": "UNAVAILABLE", "http": 503}, {"grpc": "UNIMPLEMENTED", "http": 404}
RULES = {"default": {"rules": [{"type": "deduplicate"}]}}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A server and its next hop, for each transport to the next hop."""
    pairs = {}
    for transport in TRANSPORTS:
        hop = NextHop(transport)
        to = hop.to | {"headers": {"X-Key": "k"}, "path": "/otlp/v1/logs", "compression": "gzip"}
        config = {"listen": {"otlp": {"to": to}}, "limits": {"chunk_size": "1MiB"}, "tenants": RULES}
        pairs[transport] = Server(tmp_path_factory.mktemp("server"), config).start(), hop
    yield pairs
    for server, hop in pairs.values():
        server.kill()
        hop.stop()
        assert "Traceback" not in server.stderr and '"exception"' not in server.stderr, server.stderr


@pytest.fixture
def through(shared):
    for _, hop in shared.values():
        hop.seen, hop.reply = [], None
    return shared


@pytest.fixture
def next_hop():
    hops = []
    yield lambda *arguments: hops.append(NextHop(*arguments)) or hops[-1]
    for hop in hops:
        hop.stop()


def passed(server, result, **labels):
    return server.metric("passthrough_requests_total", result=result, **labels)


@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize("outgoing", TRANSPORTS)
@pytest.mark.parametrize("incoming", TRANSPORTS)
def test_requests_and_partial_successes_keep_their_bytes(through, incoming, outgoing, signal):
    server, hop = through[outgoing]
    partial = {
        "metrics": ExportMetricsServiceResponse(partial_success={"rejected_data_points": 2, "error_message": "old"}),
        "traces": ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "long"}),
    }[signal].SerializeToString()
    hop.reply, before = Reply("OK" if outgoing == "grpc" else 200, partial), passed(server, "accepted", signal=signal)
    unknown_field = b"\xfa\x07\x02\xff\xfe"
    bodies = [export(signal) + unknown_field] * 2 + [export(signal, "n" * 600_000), b""]
    for number, body in enumerate(bodies):
        reply = send(
            server, incoming, signal, body, {"x-scope-orgid": "shop", "x-other": "1"}, gzipped=number in (1, 2)
        )
        assert reply.ok and reply.body == partial
    assert [(seen.signal, seen.body) for seen in hop.seen] == [(signal, body) for body in bodies]
    headers = hop.seen[0].headers
    assert (headers["x-scope-orgid"], headers["x-key"], "x-other" in headers) == ("shop", "k", False)
    assert outgoing == "grpc" or headers[":path"] == f"/otlp/v1/{signal}"
    assert passed(server, "accepted", signal=signal) == before + len(bodies)
    assert server.metric("in_flight_bytes") == server.metric("received_records_total") == 0


def test_json_goes_to_an_http_next_hop_as_it_is_and_is_refused_for_a_grpc_one(through):
    server, hop = through["http"]
    body, answer = b'{ "resourceSpans": [] }\r\n', b'{"partialSuccess": {"rejectedSpans": "1"}}'
    hop.reply = Reply(200, answer, content_type="application/json")
    assert send(server, "http", "traces", body, JSON, gzipped=True) == hop.reply
    assert [(seen.headers["content-type"], seen.body) for seen in hop.seen] == [("application/json", body)]
    server, hop = through["grpc"]
    reply = send(server, "http", "traces", body, JSON)
    assert (reply.code, hop.seen) == (415, [])
    assert "send protobuf, or set listen.otlp.to.protocol to http" in json.loads(reply.body)["message"]


@pytest.mark.parametrize(
    ("content_type", "body", "rejected"),
    [
        ("application/json", b'{"partialSuccess": {"rejectedDataPoints": "4", "errorMessage": "old"}}', 4),
        ("application/json", b'{"partialSuccess": [1]}', 0),
        ("text/plain", b"OK", 0),
        ("application/x-protobuf", b"\xff", 0),
    ],
)
def test_a_grpc_sender_can_read_any_success(through, content_type, body, rejected):
    server, hop = through["http"]
    hop.reply = Reply(202, body, content_type=content_type)
    reply = send(server, "grpc", "metrics", METRICS)
    assert reply.ok
    assert ExportMetricsServiceResponse.FromString(reply.body).partial_success.rejected_data_points == rejected


@pytest.mark.parametrize(
    ("code", "wait_seconds", "http", "result"),
    [
        *((code, None, 503, "failed") for code in ("UNAVAILABLE", "CANCELLED", "ABORTED", "OUT_OF_RANGE", "DATA_LOSS")),
        ("UNAVAILABLE", 7, 503, "failed"),
        ("DEADLINE_EXCEEDED", None, 504, "failed"),
        ("RESOURCE_EXHAUSTED", 7, 429, "failed"),
        ("RESOURCE_EXHAUSTED", 0, 429, "failed"),
        ("RESOURCE_EXHAUSTED", None, 500, "rejected"),
        ("INVALID_ARGUMENT", None, 400, "rejected"),
        ("FAILED_PRECONDITION", None, 400, "rejected"),
        ("ALREADY_EXISTS", None, 409, "rejected"),
        ("UNAUTHENTICATED", None, 401, "rejected"),
        ("PERMISSION_DENIED", None, 403, "rejected"),
        ("INTERNAL", None, 500, "rejected"),
        ("UNKNOWN", None, 500, "rejected"),
    ],
)
def test_a_grpc_next_hops_refusal_reaches_the_sender(through, code, wait_seconds, http, result):
    server, hop = through["grpc"]
    before = passed(server, result)
    hop.reply = Reply(code, b"" if wait_seconds is None else status("nö", 8, wait_seconds), "nö")
    assert send(server, "grpc", "metrics", METRICS) == hop.reply
    reply = send(server, "http", "metrics", METRICS)
    assert (reply.code, reply.why, reply.wait_seconds) == (http, "nö", wait_seconds)
    assert (len(hop.seen), passed(server, result)) == (2, before + 2)


@pytest.mark.parametrize(
    ("http", "wait_seconds", "code", "number"),
    [
        (429, 7, "RESOURCE_EXHAUSTED", 8),
        (429, None, "UNAVAILABLE", 14),  # with no RetryInfo, RESOURCE_EXHAUSTED is not retried
        (502, None, "UNAVAILABLE", 14),
        (503, 7, "UNAVAILABLE", 14),
        (504, None, "DEADLINE_EXCEEDED", 4),
        (400, None, "INVALID_ARGUMENT", 3),
        (413, None, "INVALID_ARGUMENT", 3),
        (401, None, "UNAUTHENTICATED", 16),
        (403, None, "PERMISSION_DENIED", 7),
        (500, None, "INTERNAL", 13),
        (418, None, "UNKNOWN", 2),
    ],
)
def test_an_http_next_hops_refusal_reaches_the_sender(through, http, wait_seconds, code, number):
    server, hop = through["http"]
    hop.reply = Reply(http, status("nö"), retry_after=wait_seconds and str(wait_seconds))
    assert send(server, "http", "metrics", METRICS) == hop.reply
    reply = send(server, "grpc", "metrics", METRICS)
    assert (reply.code, reply.message, reply.wait_seconds) == (code, "nö", wait_seconds)
    assert (status_pb2.Status.FromString(reply.body).code, len(hop.seen)) == (number, 2)


def test_a_proxys_long_page_and_a_size_limit_keep_their_meaning(through):
    server, hop = through["http"]
    hop.reply = Reply(400, "<p>é".encode() * 10_000, content_type="text/html")
    reply = send(server, "grpc", "metrics", METRICS)
    assert (reply.code, reply.message[:4]) == ("INVALID_ARGUMENT", "<p>é")
    server, hop = through["grpc"]
    hop.reply = Reply("RESOURCE_EXHAUSTED", message="grpc: received message larger than max (5 vs. 4)")
    assert send(server, "http", "metrics", METRICS).code == 413


@pytest.mark.parametrize("incoming", TRANSPORTS)
@pytest.mark.parametrize("code", ["UNIMPLEMENTED", 404, 501, 308])
def test_a_next_hop_that_does_not_take_the_signal_is_named(through, incoming, code):
    server, hop = through["grpc" if code == "UNIMPLEMENTED" else "http"]
    hop.reply, before = Reply(code, status("only logs here"), "only logs here"), passed(server, "unsupported")
    reply = send(server, incoming, "traces", export("traces"))
    assert reply.code == UNSUPPORTED[incoming]
    assert "next hop does not take traces" in reply.why and f"{code}: only logs here" in reply.why
    assert passed(server, "unsupported") == before + 1
    assert server.logged("cannot be passed on") and "only logs here" not in server.stderr


@pytest.mark.parametrize(
    ("to", "why"),
    [
        ("stdout", "listen.otlp.to is stdout"),
        ({"type": "forward"}, "OTLP"),
        ({"type": "vector"}, "OTLP"),
        ({"protocol": "http", "path": "/ingest"}, "does not end in /v1/logs"),
    ],
)
def test_a_next_hop_that_cannot_take_the_signal_is_named(serve, to, why):
    to = to if to == "stdout" else to | {"address": f"127.0.0.1:{free_port()}"}
    server = serve({"listen": {"otlp": {"to": to}}})
    for incoming in TRANSPORTS:
        reply = send(server, incoming, "metrics", METRICS)
        assert reply.code == UNSUPPORTED[incoming] and why in reply.why
    assert why in server.logged("cannot be passed on")[0]["cause"]


@pytest.mark.parametrize(
    ("logs", "traces"),
    [
        ("/v1/logs", "/v1/traces"),
        ("/v1/logs/otlp/v1/logs/", "/v1/logs/otlp/v1/traces/"),
        ("/v1/logs?from=/v1/logs", "/v1/traces?from=/v1/logs"),
        ("/ingest?from=/v1/logs", None),
        ("/v1/logs2", None),
    ],
)
def test_paths(logs, traces):
    assert sibling_path(logs, "traces") == traces


@pytest.mark.parametrize("incoming", TRANSPORTS)
@pytest.mark.parametrize("gzipped", [False, True])
def test_chunk_size_applies(through, incoming, gzipped):
    server, hop = through["grpc"]
    reply = send(server, incoming, "metrics", export("metrics", "n" * (1 << 20)), gzipped=gzipped)
    assert reply.code in ("INVALID_ARGUMENT", 413) and "limits.chunk_size" in reply.why
    assert hop.seen == []


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tokens_and_tls_apply(serve, next_hop, tmp_path, transport):
    authority, protocol = Authority(), f"otlp-{transport}"
    hop = next_hop(transport, authority.for_server(protocol, authority))
    files = authority.files(tmp_path, "ca", "cert", "key")
    listener = {"tls": files, "tenant_header": "X-Tenant", "to": hop.to | {"tls": files}}
    server = serve({"listen": {"otlp": listener}, "tenants": {"shop": {"token": "s" * 20, "rules": []}}})
    token, tls = {"authorization": "Bearer " + "s" * 20}, authority.for_client(protocol, authority)
    assert send(server, transport, "metrics", METRICS, tls=tls).code in ("UNAUTHENTICATED", 401)
    other = token | {"x-tenant": "bank"}
    assert send(server, transport, "metrics", METRICS, other, tls=tls).code in ("PERMISSION_DENIED", 403)
    assert send(server, transport, "metrics", METRICS, token, tls=tls).ok
    assert [(seen.headers["x-tenant"], "authorization" in seen.headers) for seen in hop.seen] == [("shop", False)]


@pytest.mark.parametrize("outgoing", TRANSPORTS)
def test_a_dead_or_silent_next_hop_is_the_senders_to_retry_and_a_reload_replaces_it(serve, next_hop, outgoing):
    to = {"address": f"127.0.0.1:{(port := free_port())}", "protocol": outgoing, "timeout": "300ms"}
    server = serve({"listen": {"otlp": {"to": to}}})
    for incoming in TRANSPORTS:
        reply = send(server, incoming, "metrics", METRICS)
        assert reply.code == BUSY[incoming] and "next hop failed" in reply.why
    assert passed(server, "failed") == 2
    with socket.create_server(("127.0.0.1", port)):
        assert send(server, "http", "metrics", METRICS).code == 503
    hop = next_hop(outgoing)
    hop.held = {"traces"}
    to |= hop.to
    server.reload()
    assert send(server, "grpc", "metrics", METRICS).ok
    assert send(server, "grpc", "traces", export("traces")).code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
    assert server.metric("in_flight_bytes") == 0


@pytest.mark.parametrize("outgoing", TRANSPORTS)
def test_a_request_gets_its_answer_across_a_reload_and_frees_its_memory_if_its_sender_leaves(
    serve, next_hop, background, outgoing
):
    old, new = next_hop(outgoing), next_hop(outgoing)
    old.held = {"metrics"}
    server = serve({"listen": {"otlp": {"to": old.to}}})
    assert send(server, "grpc", "metrics", METRICS, timeout=0.5).code == "DEADLINE_EXCEEDED"
    with pytest.raises(TimeoutError):
        send(server, "http", "metrics", METRICS, timeout=0.5)
    eventually(lambda: server.metric("in_flight_bytes") == 0, 10)
    waiting = background(send, server, "grpc", "metrics", export("metrics", "waits"))
    eventually(lambda: any(b"waits" in seen.body for seen in old.seen))
    server.config["listen"]["otlp"]["to"] = new.to
    server.reload()
    assert send(server, "grpc", "metrics", METRICS).ok and len(new.seen) == 1
    old.release()
    assert waiting.result().ok


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("config", "size", "limit"),
    [({"max_in_flight": "4MiB"}, 200_000, "max_in_flight"), ({"limits": {"connections": 16}}, 1, "limits.connections")],
)
def test_metrics_that_hang_leave_room_for_logs_traces_and_other_tenants(
    serve, next_hop, background, transport, config, size, limit
):
    hop = next_hop(transport)
    hop.held = {"metrics"}
    server = serve({"listen": {"otlp": {"to": hop.to}}, **config})
    body, calls = export("metrics", "n" * size), []
    while not any(call.done() for call in calls):
        calls.append(background(send, server, transport, "metrics", body))
        eventually(lambda: calls[-1].done() or len(hop.seen) == len(calls))
    refusal = calls.pop().result()
    assert refusal.code == BUSY[transport] and limit in refusal.why
    assert len(calls) == (3 if limit == "max_in_flight" else 4)  # a quarter of each
    assert server.metric("in_flight_bytes") >= len(calls) * len(body)
    assert send(server, transport, "logs", otlp_export([{"body": "x" * 900_000}])).ok
    assert send(server, transport, "traces", export("traces", "n" * size)).ok
    calls.append(background(send, server, transport, "metrics", METRICS, {"x-scope-orgid": "other"}))
    eventually(lambda: hop.seen[-1].headers.get("x-scope-orgid") == "other")
    hop.release()
    assert all(call.result().ok for call in calls)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_one_request_that_hangs_and_is_larger_than_the_budget_does_not_stop_logs(
    serve, next_hop, background, transport
):
    hop = next_hop(transport)
    hop.held = {"metrics"}
    server = serve({"listen": {"otlp": {"to": hop.to}}, "max_in_flight": "1MiB"})
    waiting = background(send, server, transport, "metrics", export("metrics", "n" * 2_000_000))
    eventually(lambda: hop.seen)
    for size in (10, 300_000):
        assert send(server, transport, "logs", otlp_export([{"body": "x" * size}]), timeout=10).ok
    hop.release()
    assert waiting.result().ok


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_burst_to_a_healthy_next_hop_waits_for_room(serve, next_hop, background, transport):
    server = serve({"listen": {"otlp": {"to": next_hop(transport).to}}, "max_in_flight": "4MiB"})
    body = export("metrics", "n" * 200_000)
    assert send(server, transport, "metrics", body).ok
    assert all(call.result().ok for call in [background(send, server, transport, "metrics", body) for _ in range(10)])


def test_a_silent_connection_is_replaced_even_if_every_sender_gives_up_first(serve, next_hop):
    hop = next_hop("grpc")
    hop.held = {"metrics"}
    server = serve({"listen": {"otlp": {"to": hop.to | {"timeout": "1s"}}}})
    for _ in range(6):
        assert send(server, "grpc", "metrics", METRICS, timeout=0.3).code == "DEADLINE_EXCEEDED"
    assert len({seen.headers[":peer"] for seen in hop.seen}) > 1
