"""OTLP metrics and traces: requests, a sender that shows the whole answer, and a next hop that gives any answer."""

import gzip
import http.client
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from google.protobuf import any_pb2, duration_pb2
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.calls import PROTOBUF, connect
from tests.support.programs import free_port

TRANSPORTS = ["grpc", "http"]
DETAILS = "grpc-status-details-bin"
_SERVICES = {
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
}
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def export(signal, name="checkout"):
    if signal == "metrics":
        request = ExportMetricsServiceRequest()
        metric = request.resource_metrics.add().scope_metrics.add().metrics.add(name=name)
        metric.gauge.data_points.add(time_unix_nano=1_700_000_000 * 10**9, as_int=7)
    else:
        request = ExportTraceServiceRequest()
        request.resource_spans.add().scope_spans.add().spans.add(name=name, trace_id=b"t" * 16, span_id=b"s" * 8)
    return request.SerializeToString()


def status(message, code=0, wait_seconds=None):
    made = status_pb2.Status(code=code, message=message)
    if wait_seconds is not None:
        detail = any_pb2.Any()
        detail.Pack(error_details_pb2.RetryInfo(retry_delay=duration_pb2.Duration(seconds=wait_seconds)))
        made.details.append(detail)
    return made.SerializeToString()


class Reply(NamedTuple):
    """`code` is a gRPC code's name or an HTTP status. Over gRPC, the body of a refusal is its Status."""

    code: str | int
    body: bytes = b""
    message: str = ""
    retry_after: str | None = None
    content_type: str = PROTOBUF

    @property
    def ok(self):
        return self.code in ("OK", 200)

    @property
    def why(self):
        return self.message or (
            status_pb2.Status.FromString(self.body).message if self.content_type == PROTOBUF else self.body.decode()
        )

    @property
    def wait_seconds(self):
        if isinstance(self.code, int):
            return self.retry_after and int(self.retry_after)
        details = status_pb2.Status.FromString(self.body).details
        return error_details_pb2.RetryInfo.FromString(details[0].value).retry_delay.seconds if details else None


def send(server, transport, signal, body, headers=None, *, gzipped=False, tls=None, timeout=30):
    headers = headers or {}
    if transport == "grpc":
        address, options = server.address("otlp"), [*_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
        with grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options) as channel:
            method = channel.unary_unary(f"/{_SERVICES[signal]}/Export")
            compression = grpc.Compression.Gzip if gzipped else None
            try:
                return Reply("OK", method(body, timeout, tuple(headers.items()), compression=compression))
            except grpc.RpcError as error:
                return Reply(error.code().name, dict(error.trailing_metadata()).get(DETAILS, b""), error.details())
    headers = {"content-type": PROTOBUF} | ({"content-encoding": "gzip"} if gzipped else {}) | headers
    connection = http.client.HTTPConnection("localhost")
    connection.sock = connect(server.address("otlp", "http_address"), timeout, tls)
    try:
        connection.request("POST", f"/v1/{signal}", gzip.compress(body) if gzipped else body, headers)
        answer = connection.getresponse()
        return Reply(
            answer.status, answer.read(), "", answer.getheader("Retry-After"), answer.getheader("Content-Type")
        )
    finally:
        connection.close()


class Seen(NamedTuple):
    signal: str
    headers: dict  # with `:path` over HTTP, and `:peer` over gRPC
    body: bytes


class NextHop:
    """It answers with `reply`, or else accepts. It keeps the signals in `held` waiting until `release`."""

    def __init__(self, transport, tls=None):
        self.transport, self._tls, self.port = transport, tls, free_port()
        self.to = {"address": f"127.0.0.1:{self.port}", "protocol": transport}
        self.seen, self.reply, self.held, self._released = [], None, set(), threading.Event()
        self._server = self._start_grpc() if transport == "grpc" else self._start_http()

    def release(self):
        self._released.set()

    def stop(self):
        self.release()
        if self.transport == "grpc":
            self._server.stop(None).wait()
        else:
            self._server.shutdown()
            self._server.server_close()

    def _take(self, signal, headers, body):
        self.seen.append(Seen(signal, headers, body))
        if signal in self.held:
            self._released.wait(60)
        return self.reply or Reply("OK" if self.transport == "grpc" else 200)

    def _start_grpc(self):
        def handler(signal):
            def handle(body, context):
                reply = self._take(signal, dict(context.invocation_metadata()) | {":peer": context.peer()}, body)
                if not reply.ok:
                    context.set_trailing_metadata([(DETAILS, reply.body)] if reply.body else [])
                    context.abort(grpc.StatusCode[reply.code], reply.message)
                return reply.body

            methods = {"Export": grpc.unary_unary_rpc_method_handler(handle)}
            return grpc.method_handlers_generic_handler(_SERVICES[signal], methods)

        server, address = grpc.server(ThreadPoolExecutor(64), list(map(handler, _SERVICES)), options=_OPTIONS), self.to
        if self._tls:
            server.add_secure_port(address["address"], self._tls)
        else:
            server.add_insecure_port(address["address"])
        server.start()
        return server

    def _start_http(self):
        hop = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()} | {":path": self.path}
                body = self.rfile.read(int(headers["content-length"]))
                signal = self.path.partition("?")[0].rpartition("/")[2]
                reply = hop._take(signal, headers, gzip.decompress(body) if "content-encoding" in headers else body)
                head = f"HTTP/1.0 {reply.code} -\r\nContent-Type: {reply.content_type}\r\n"
                head += f"Retry-After: {reply.retry_after}\r\n" if reply.retry_after else ""
                self.wfile.write(f"{head}Content-Length: {len(reply.body)}\r\n\r\n".encode() + reply.body)

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, request, client_address):
                """Tests break connections on purpose."""

        server = Server(("127.0.0.1", self.port), Handler)
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server
