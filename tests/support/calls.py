"""Senders and next hops for the protocols made of calls: "vector", "otlp-grpc" and "otlp-http".

A Vector record is its fields. An OTLP record is `{"body": ..., "attributes": {...}}`, as rules see it.
"""

import contextlib
import gzip
import http.client
import http.server
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sidecar.peers import vector_pb2
from tests.support.programs import free_port

PROTOCOLS = ["vector", "otlp-grpc", "otlp-http"]
PROTOBUF = "application/x-protobuf"
_METHODS = {
    "vector": ("vector.Vector", "PushEvents"),
    "otlp-grpc": ("opentelemetry.proto.collector.logs.v1.LogsService", "Export"),
}
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_VECTOR_KINDS = {bool: "flag", int: "integer", float: "real", bytes: "text"}
_OTLP_KINDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value", bytes: "bytes_value"}


def set_vector(target, value):
    if isinstance(value, dict):
        target.object.SetInParent()
        for key, item in value.items():
            set_vector(target.object.fields.add(key=key.encode()).value, item)
    elif isinstance(value, list):
        target.list.SetInParent()
        for item in value:
            set_vector(target.list.items.add(), item)
    elif isinstance(value, datetime):
        target.instant.seconds, target.instant.nanos = int(value.timestamp()), value.microsecond * 1000
    elif isinstance(value, str):
        target.text = value.encode(errors="surrogateescape")
    elif value is None:
        target.null = 0
    else:
        setattr(target, _VECTOR_KINDS[type(value)], value)


def vector_value(value):
    """It fails on a value with no member set, which Vector would not take."""
    inner = getattr(value, kind := value.WhichOneof("kind"))
    match kind:
        case "object":
            return {field.key.decode(): vector_value(field.value) for field in inner.fields}
        case "list":
            return [vector_value(item) for item in inner.items]
        case "instant":
            return datetime.fromtimestamp(inner.seconds, UTC).replace(microsecond=inner.nanos // 1000)
        case "text":
            return inner.decode(errors="surrogateescape")
    return None if kind == "null" else inner


def vector_batch(records):
    """A record that is not a dict becomes an event that is not an object."""
    batch = vector_pb2.Batch()
    for record in records:
        event = vector_pb2.Event()
        event.log.SetInParent()
        for key, value in (record if isinstance(record, dict) else {".": None}).items():
            set_vector(event.log.fields.add(key=key.encode()).value, value)
        if not isinstance(record, dict):
            set_vector(event.log.value, record)
        batch.events.append(event.SerializeToString())
    return batch.SerializeToString()


def vector_events(body):
    return [vector_pb2.Event.FromString(event) for event in vector_pb2.Batch.FromString(body).events]


def vector_records(body):
    return [
        vector_value(log.value)
        if log.HasField("value")
        else {f.key.decode(): vector_value(f.value) for f in log.fields}
        for log in (event.log for event in vector_events(body) if event.HasField("log"))
    ]


def set_otlp(target, value):
    if isinstance(value, dict):
        target.kvlist_value.SetInParent()
        set_pairs(target.kvlist_value.values, value)
    elif isinstance(value, list):
        target.array_value.SetInParent()
        for item in value:
            set_otlp(target.array_value.values.add(), item)
    elif value is None:
        target.SetInParent()
    else:
        setattr(target, _OTLP_KINDS[type(value)], value)


def set_pairs(pairs, members):
    for key, value in members.items():
        set_otlp(pairs.add(key=key).value, value)


def otlp_value(value):
    match value.WhichOneof("value"):
        case "kvlist_value":
            return otlp_pairs(value.kvlist_value.values)
        case "array_value":
            return [otlp_value(item) for item in value.array_value.values]
        case kind:
            return kind and getattr(value, kind)


def otlp_pairs(pairs):
    return {pair.key: otlp_value(pair.value) for pair in pairs}


def otlp_export(records, resource=None, seconds=1_700_000_000):
    export = ExportLogsServiceRequest()
    outer = export.resource_logs.add()
    set_pairs(outer.resource.attributes, resource or {})
    logs = outer.scope_logs.add().log_records
    for record in records:
        log = logs.add(time_unix_nano=seconds * 10**9)
        set_pairs(log.attributes, record.get("attributes", {}))
        if "body" in record:
            set_otlp(log.body, record["body"])
    return export.SerializeToString()


def otlp_logs(body):
    """Each log, after its ResourceLogs and its ScopeLogs, in the official classes."""
    resources = ExportLogsServiceRequest.FromString(body).resource_logs
    return [(outer, inner, log) for outer in resources for inner in outer.scope_logs for log in inner.log_records]


def otlp_records(body):
    return [
        ({"body": otlp_value(log.body)} if log.HasField("body") else {})
        | ({"attributes": otlp_pairs(log.attributes)} if log.attributes else {})
        for _, _, log in otlp_logs(body)
    ]


def encode(protocol, records):
    return vector_batch(records) if protocol == "vector" else otlp_export(records)


def encode_as_shipped(protocol, records):
    """With what real shippers add to each event: an id in Vector, and a fine observed time in OTLP."""
    if protocol == "vector":
        events = vector_events(vector_batch(records))
        for event in events:
            event.log.metadata_full.source_event_id = b"0123456789abcdef"
        return vector_pb2.Batch(events=[event.SerializeToString() for event in events]).SerializeToString()
    export = ExportLogsServiceRequest.FromString(otlp_export(records))
    for log in export.resource_logs[0].scope_logs[0].log_records:
        log.observed_time_unix_nano = log.time_unix_nano + 123_456
    return export.SerializeToString()


def decode(protocol, body):
    return vector_records(body) if protocol == "vector" else otlp_records(body)


class CallClient:
    def __init__(self, protocol, address, timeout=30, tls=None, headers=None):
        """`address` is as in a config. `tls` is channel credentials for gRPC, and a context for HTTP."""
        self.protocol, self.address, self.timeout, self._tls = protocol, address, timeout, tls
        self.headers, self.channel = headers or {}, None
        self.answer = ""  # the text of the last refusal over gRPC, or the last body over HTTP
        if protocol in _METHODS:
            options = [*_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 200)]
            options += [("grpc.initial_reconnect_backoff_ms", 100)]
            self.channel = (
                grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)
            )
            self._method = self.channel.unary_unary("/{}/{}".format(*_METHODS[protocol]))

    def call(self, body, headers=None, compression=None, path="/v1/logs"):
        """The name of the gRPC code; or the HTTP status, which is None if no answer came."""
        headers = {name.lower(): value for name, value in (self.headers | (headers or {})).items()}
        if self.channel:
            try:
                self._method(body, timeout=self.timeout, metadata=tuple(headers.items()), compression=compression)
            except grpc.RpcError as error:
                self.answer = error.details()
                return error.code().name
            return "OK"
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = connect(self.address, self.timeout, self._tls)
            with contextlib.suppress(ConnectionError):  # a refusal may come before the body has gone
                connection.request("POST", path, body, {"content-type": PROTOBUF} | headers)
            response = connection.getresponse()
            self.answer = response.read().decode(errors="replace")
            return response.status
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def send(self, records, headers=None):
        """True if they are acknowledged."""
        return self.call(encode(self.protocol, records), headers) in ("OK", 200)

    def close(self):
        if self.channel:
            self.channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def connect(address, timeout=30, tls=None):
    """A socket to `127.0.0.1:PORT` or `unix:PATH`."""
    host, _, rest = address.partition(":")
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(socket.socket(socket.AF_UNIX if host == "unix" else socket.AF_INET))
        opened.settimeout(timeout)
        opened.connect(rest if host == "unix" else (host, int(rest)))
        stack.pop_all()
    return tls.wrap_socket(opened, server_hostname="localhost") if tls else opened


class CallSink:
    """A next hop. `policy(headers, body)` says what to do with a call.

    That is "ack", "hold" (until `release`), bytes to answer with, or a refusal: a gRPC code's name or an HTTP status.
    Over HTTP it may also be a whole answer: a status, headers and a body.
    """

    def __init__(self, protocol, tls=None, path=None):
        """`tls` is server credentials for gRPC, and a context for HTTP. `path` is that of a Unix socket."""
        self.protocol, self.port, self._tls, self._path = protocol, free_port(), tls, path
        self.address = f"unix:{path}" if path else f"127.0.0.1:{self.port}"
        self.policy = lambda headers, body: "ack"
        self.calls = []  # acknowledged: headers and body
        self.seen = 0  # calls, whatever became of them
        self._changed, self._server, self._releases = threading.Condition(), None, 0
        self._sockets = []

    @property
    def to(self):
        """The `to` of a listener that sends here."""
        return {"address": self.address} | ({"protocol": "http"} if self.protocol == "otlp-http" else {})

    @property
    def records(self):
        return [record for _, body in list(self.calls) for record in decode(self.protocol, body)]

    def start(self):
        self._server = self._start_grpc() if self.protocol in _METHODS else self._start_http()
        return self

    def stop(self):
        """Like a crash: what it has not acknowledged is gone."""
        with self._changed:
            server, self._server = self._server, None
            self._changed.notify_all()
        if server and self.protocol in _METHODS:
            server.stop(None).wait()
        elif server:
            server.shutdown()
            server.server_close()
            while self._sockets:
                with contextlib.suppress(OSError):
                    self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def release(self):
        """Acknowledge what is held, and all that follows."""
        with self._changed:
            self.policy = lambda headers, body: "ack"
            self._releases += 1
            self._changed.notify_all()

    def _take(self, headers, body):
        """The answer's bytes, a refusal, or None if it has stopped."""
        with self._changed:
            self.seen += 1
            if self._server is None:
                return None
            server, releases, verdict = self._server, self._releases, self.policy(headers, body)
            if verdict == "hold":
                self._changed.wait_for(lambda: self._releases != releases or self._server is not server)
            if self._server is not server:
                return None
            if verdict in ("ack", "hold") or isinstance(verdict, bytes):
                self.calls.append((headers, body))
            return b"" if verdict in ("ack", "hold") else verdict

    def _start_grpc(self):
        def handle(body, context):
            verdict = self._take(dict(context.invocation_metadata()), body)
            if not isinstance(verdict, bytes):
                context.abort(grpc.StatusCode[verdict or "UNAVAILABLE"], "refused")
            return verdict

        service, method = _METHODS[self.protocol]
        handler = grpc.method_handlers_generic_handler(service, {method: grpc.unary_unary_rpc_method_handler(handle)})
        server = grpc.server(ThreadPoolExecutor(256), [handler], options=_OPTIONS)
        server.add_secure_port(self.address, self._tls) if self._tls else server.add_insecure_port(self.address)
        server.start()
        return server

    def _start_http(self):
        sink = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def setup(self):
                self.request = sink._tls.wrap_socket(self.request, True) if sink._tls else self.request
                sink._sockets.append(self.request)
                super().setup()

            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()} | {":path": self.path}
                body = self.rfile.read(int(headers["content-length"]))
                if len(body) < int(headers["content-length"]):
                    raise ConnectionError
                verdict = sink._take(headers, gzip.decompress(body) if "content-encoding" in headers else body)
                if not isinstance(verdict, tuple):
                    verdict = (200, {}, verdict) if isinstance(verdict, bytes) else (verdict or 503, {}, b"")
                status, more_headers, answer = verdict
                fields = {"Content-Type": PROTOBUF, "Content-Length": len(answer), **more_headers}
                head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
                self.wfile.write(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + answer)

        class Server(socketserver.ThreadingTCPServer):
            address_family = socket.AF_UNIX if sink._path else socket.AF_INET
            allow_reuse_address = daemon_threads = True
            request_queue_size = 512

            def handle_error(self, request, client_address):
                """Tests break connections on purpose."""

        server = Server(str(self._path) if self._path else ("127.0.0.1", self.port), Handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server
