"""The Vector and OTLP relays, through a real server."""

import gzip
import http.server
import json
import socket
import threading
import zlib

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import log_exporter as http_exporter
from opentelemetry.logs import LogRecord
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource

from tests.support import calls, captures
from tests.support.calls import PROTOBUF, encode, otlp_export, otlp_logs, otlp_pairs
from tests.support.forward import zstd
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, Relay, wrapped

OTLP = ["otlp-grpc", "otlp-http"]
OK = ("OK", 200)
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def relays(tmp_path_factory):
    """Records with no tenant pass untouched. Each test uses tenant names of its own."""
    config = {
        "limits": {"chunk_size": "1MiB", "chunk_records": 1000},
        "state": {"dir": "state"},
        "tenants": {"named": {"match": ["t-*"], "rules": [DEDUPLICATE]}},
    }
    to = {"headers": {"X-Extra": "onward"}}
    started = {name: Relay(tmp_path_factory.mktemp("relay"), name, config, to=to).start() for name in calls.PROTOCOLS}
    yield started
    for each in started.values():
        each.stop()


@pytest.fixture
def relay(relays, protocol):
    relays[protocol].sink.calls.clear()
    yield relays[protocol]
    relays[protocol].sink.release()


@pytest.fixture
def client(relay):
    with relay.client() as opened:
        yield opened


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
@pytest.mark.parametrize("name", captures.VECTOR)
@pytest.mark.parametrize("protocol", ["vector"])
def test_a_vector_capture_is_relayed_byte_for_byte(relay, client, name, compression):
    assert client.call(captures.capture(name), compression=compression) == "OK"
    ((headers, body),) = relay.sink.calls
    assert (body, headers["x-extra"]) == (captures.capture(name), "onward")


@pytest.mark.parametrize("protocol", ["vector"])
def test_vector_health_checks(client):
    assert client.channel.unary_unary("/vector.Vector/HealthCheck")(b"", timeout=30) == b""
    answer = health_pb2_grpc.HealthStub(client.channel).Check(health_pb2.HealthCheckRequest(service="vector.Vector"))
    assert answer.status == answer.SERVING


@pytest.mark.parametrize("name", captures.OTLP)
@pytest.mark.parametrize("protocol", OTLP)
def test_an_otlp_capture_is_relayed_with_the_same_content(relay, client, protocol, name):
    message, method = captures.otlp_message(name), name.rpartition("_")[2]
    if protocol == "otlp-http" and method in ("gzip", "zstd"):
        assert client.call(captures.capture(name), {"Content-Encoding": method}) == 200
    else:
        assert client.call(message, compression=grpc.Compression.Gzip if method == "gzip" else None) in OK
    ((_, body),) = relay.sink.calls
    if name == "otlp_http_invalid_utf8":
        assert b"caf\xe9 latin-1" in body and len(body) == len(message)
    else:
        assert otlp_logs(body) == otlp_logs(message)


@pytest.mark.parametrize("protocol", OTLP)
def test_the_header_names_the_tenant_over_the_records_and_goes_onward(relay, client):
    for tenant in ("t-one", "t-two", "t-one"):
        assert client.send(wrapped([{"k": 1}], "t-claimed"), {"X-Scope-OrgID": tenant})
    assert client.send(wrapped([{"k": 1}], "t-claimed"))
    assert [headers.get("x-scope-orgid") for headers, _ in relay.sink.calls] == ["t-one", "t-two", None]
    assert relay.received("t-claimed") == [{"k": 1}] * 3
    assert client.call(b"", {"X-Scope-OrgID": "t" * 300}) in ("INVALID_ARGUMENT", 413)


@pytest.mark.parametrize("encoding", ["identity", "gzip", "zstd", "deflate"])
@pytest.mark.parametrize("protocol", ["otlp-http"])
def test_json_goes_on_as_protobuf_and_is_answered_in_json(relay, client, encoding):
    log = {"body": {"stringValue": "hello"}, "attributes": [{"key": "k", "value": {"intValue": "1"}}]}
    body = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [log] * 2}]}]}).encode()
    body = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}[encoding](body)
    headers = {"Content-Type": "application/json; charset=utf-8", "Content-Encoding": encoding}
    assert client.call(body, headers | {"X-Scope-OrgID": f"t-{encoding}"}) == 200
    assert (client.answer, relay.sink.records) == ("{}", [{"body": "hello", "attributes": {"k": 1}}])


@pytest.mark.parametrize("protocol", OTLP)
def test_the_opentelemetry_sdk(relay, protocol):
    if protocol == "otlp-grpc":
        exporter = grpc_exporter.OTLPLogExporter(f"http://{relay.address}", headers={"x-scope-orgid": "t-sdk"})
    else:
        exporter = http_exporter.OTLPLogExporter(f"http://{relay.address}/v1/logs", headers={"x-scope-orgid": "t-sdk"})
    provider = LoggerProvider(Resource({"service.name": "cart"}), shutdown_on_exit=False)
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    for number in (1, 2, 1, 1):
        provider.get_logger("scope").emit(LogRecord(body="declined", attributes={"k": number}))
    provider.shutdown()
    assert relay.sink.records == [{"body": "declined", "attributes": {"k": number}} for number in (1, 2)]
    outer, inner, _ = otlp_logs(relay.sink.calls[0][1])[0]
    assert (otlp_pairs(outer.resource.attributes), inner.scope.name) == ({"service.name": "cart"}, "scope")


@pytest.mark.parametrize("fault", ["cut", "large", "inflates", "records"])
@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_a_bad_request_gets_a_code_that_is_not_retried_and_changes_no_state(relay, client, protocol, fault):
    good = wrapped([{"k": 1}], f"t-{fault}")
    body, status, cause = {
        "cut": (encode(protocol, good * 2)[:-1], 400, "not valid protobuf"),
        "large": (encode(protocol, [*good, {"body": "x" * (1 << 20)}]), 413, "larger than limits.chunk_size"),
        "inflates": (encode(protocol, [*good, {"body": "x" * (9 << 20)}]), 413, "inflates past limits.chunk_size"),
        "records": (encode(protocol, good * 1001), 413, "limits.chunk_records"),
    }[fault]
    if fault != "inflates":
        answer = client.call(body)
    elif protocol == "otlp-http":
        answer = client.call(gzip.compress(body), {"Content-Encoding": "gzip"})
    else:
        answer = client.call(body, compression=grpc.Compression.Gzip)
    assert answer == (status if protocol == "otlp-http" else "INVALID_ARGUMENT")
    assert cause in client.answer
    assert client.send(good)
    assert relay.sink.records == good


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"path": "/v1/profiles"}, 404),
        ({"headers": {"Content-Type": "text/plain"}}, 415),
        ({"headers": {"Content-Encoding": "br"}}, 415),
        ({"headers": {"Content-Encoding": "gzip"}}, 400),
        ({"headers": JSON}, 400),
    ],
)
@pytest.mark.parametrize("protocol", ["otlp-http"])
def test_a_post_that_is_no_export_of_logs_is_refused_and_counted(relay, client, options, status):
    before = relay.refusals("malformed")
    assert client.call(otlp_export([{"body": "x"}]), **options) == status
    assert (relay.refusals("malformed"), relay.sink.calls) == (before + 1, [])


@pytest.mark.parametrize("sent", [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03\x01\x02\x00\x01\x00"])
@pytest.mark.parametrize("protocol", ["otlp-http"])
def test_what_is_not_http_is_refused_and_counted(relay, sent):
    before = relay.refusals("malformed")
    with calls.connect(relay.address) as connection:
        connection.sendall(sent)
        assert b" 400 " in connection.recv(100)
    assert relay.refusals("malformed") == before + 1


def test_a_little_gzip_cannot_take_much_memory_as_json(start):
    relay = start("otlp-http")
    body = gzip.compress(b'{"x":[' + b'{"a":{}},' * 400_000 + b"{}]}")
    with relay.client() as client:
        assert client.call(body, JSON | {"Content-Encoding": "gzip"}) == 413
        assert "send less at once" in client.answer


def test_a_400_that_asks_for_tls_makes_no_dead_letter(serve):
    class AsGoAnswers(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n")

    with http.server.HTTPServer(("127.0.0.1", 0), AsGoAnswers) as hop:
        to = {"address": f"127.0.0.1:{hop.server_port}", "protocol": "http"}
        server = serve({"listen": {"otlp": {"to": to}}, "state": {"dir": "state"}})
        with calls.CallClient("otlp-http", server.address("otlp", "http_address"), timeout=1) as client:
            assert not client.send([{"body": "x"}])
        hop.timeout = 30
        hop.handle_request()
        assert "to.tls" in eventually(lambda: server.logged("the next hop did not take"))[0]["cause"]
        assert server.metric("dead_letter_records_total") == 0


@pytest.mark.parametrize("protocol", ["otlp-grpc"])
def test_what_grpc_itself_refuses(relay, client):
    assert client.call(otlp_export([{"body": "x" * (4 << 20)}])) == "RESOURCE_EXHAUSTED"
    with pytest.raises(grpc.RpcError) as caught:
        client.channel.unary_unary("/opentelemetry.proto.collector.profiles.v1.ProfilesService/Export")(b"")
    assert (caught.value.code().name, relay.sink.calls) == ("UNIMPLEMENTED", [])


def test_a_request_that_stalls_or_is_cut_short_is_logged_and_never_acknowledged(start):
    relay = start("otlp-http", {"limits": {"read_timeout": "2s"}})
    body = otlp_export(wrapped([{"k": 1}]))
    head = f"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Type: {PROTOBUF}\r\nContent-Length: {len(body) + 1}\r\n\r\n"
    done = threading.Event()
    with (
        calls.connect(relay.address) as in_head,
        calls.connect(relay.address) as in_body,
        calls.connect(relay.address) as cut,
        grpc.insecure_channel(relay.options["address"]) as channel,
    ):
        in_head.sendall(head.encode()[:30])
        in_body.sendall(head.encode() + body)
        cut.sendall(head.encode() + body)
        eventually(lambda: relay.server.metric("in_flight_bytes") >= 2 * len(body) or relay.refusals("busy"))
        cut.shutdown(socket.SHUT_WR)
        export = channel.stream_unary("/opentelemetry.proto.collector.logs.v1.LogsService/Export")
        assert export.future(iter(done.wait, True)).code() == grpc.StatusCode.UNAVAILABLE
        done.set()
        assert (in_head.recv(100), in_body.recv(100)[:12]) == (b"", b"HTTP/1.1 503")
        assert b" 200 " not in cut.recv(100)
    events = relay.server.logged("refused a sender")
    assert len(events) == 4 and all("127.0.0.1:" in event["peer"] for event in events)
    assert relay.sink.calls == []


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        *(("vector", code) for code in ("UNAVAILABLE", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAUTHENTICATED")),
        *(("otlp-grpc", code) for code in ("UNAVAILABLE", "PERMISSION_DENIED", "UNIMPLEMENTED")),
        *(("otlp-grpc", code) for code in ("DATA_LOSS", "OUT_OF_RANGE")),
        *(("otlp-http", status) for status in (301, 401, 404, 429, 500, 503)),
    ],
)
def test_a_refusal_that_is_not_about_content_is_retried(relay, answer):
    answers, dead = [answer] * 3, relay.server.metric("dead_letter_records_total")
    relay.decide(lambda records: answers.pop() if answers else "ack")
    assert relay.send([{"k": 1}, {"k": 2}], f"t-{answer}")
    assert sorted(record["k"] for record in relay.received(f"t-{answer}")) == [1, 2]
    assert len(relay.sink.calls) == 1 or answer in ("INTERNAL", "DATA_LOSS", "OUT_OF_RANGE", 500)  # these may halve it
    assert relay.server.metric("dead_letter_records_total") == dead


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [("vector", "DATA_LOSS"), ("vector", "OUT_OF_RANGE"), ("otlp-grpc", "INVALID_ARGUMENT")]
    + [("otlp-http", status) for status in (400, 413)],
)
def test_a_refusal_of_content_makes_a_dead_letter_of_the_one_record_to_blame(relay, answer):
    dead = relay.server.metric("dead_letter_records_total")
    relay.decide(lambda records: answer if any(record["k"] == 5 for record in records) else "ack")
    assert relay.send([{"k": number} for number in range(8)], f"t-{answer}")
    assert sorted(record["k"] for record in relay.received(f"t-{answer}")) == [0, 1, 2, 3, 4, 6, 7]
    assert relay.server.metric("dead_letter_records_total") == dead + 1


@pytest.mark.parametrize("protocol", OTLP)
def test_a_partly_rejected_request_is_not_sent_again_but_kept_as_a_dead_letter(relay):
    dead = relay.server.metric("dead_letter_records_total")
    partial = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1}).SerializeToString()
    relay.decide(lambda records: partial)
    assert relay.send([{"k": 1}, {"k": 2}], "t-partial")
    assert (len(relay.sink.calls), relay.server.metric("dead_letter_records_total")) == (1, dead + 2)
