"""What the three gRPC listeners share: the server, the caller's tenant, its message, and the status of a fault."""

import asyncio
import contextlib
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sidecar import log
from sidecar.config.listeners import ServerTls
from sidecar.delivery.backpressure import TURN_SECONDS, Reservation, UnsizedMessages
from sidecar.errors import Busy, Forbidden, LimitError, PeerError, SidecarError, Unauthenticated
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.net.transport.threads import inflated
from sidecar.wire.compression import method_of, too_large

Context = grpc.aio.ServicerContext[bytes, bytes]
Method = Callable[[Context], Awaitable[bytes | None]]

# Every shipper retries UNAVAILABLE, and gives up on the others.
_CODES = {
    Busy: grpc.StatusCode.UNAVAILABLE,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
}
ENVELOPE_BYTES = 1 << 20  # what a request may hold beside its chunk


class GrpcServer(grpc.aio.ServerInterceptor):
    """A listener that speaks gRPC is a subclass."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._services: set[str] = set()
        self._calls: set[object] = set()  # the task of each open call
        self._messages = UnsizedMessages(runtime.backpressure)
        self.server = grpc.aio.server(
            interceptors=[self],
            options=[
                # Past its own limit gRPC answers with a code that shippers retry for ever, so ours comes first.
                ("grpc.max_receive_message_length", 2 * runtime.config.limits.chunk_size + ENVELOPE_BYTES),
                ("grpc.per_message_decompression", 0),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),
                # A call that waits for its turn buffers no more than this.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 4 << 10),
                # A connection keeps its read buffer while it is idle, and gRPC would let that grow to megabytes.
                ("grpc.experimental.tcp_max_read_buffer_size", 64 << 10),
                ("grpc.experimental.tcp_max_read_chunk_size", 64 << 10),
                ("grpc.http2.max_frame_size", 1 << 20),
                ("grpc.http2.min_ping_interval_without_data_ms", 5000),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.enable_channelz", 0),
            ],
        )
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)

    @property
    def options(self) -> Any:
        return getattr(self._runtime.config.listen, self._name)

    def add_method(self, service: str, name: str, method: Method, answers_many: bool = False) -> None:
        """A unary method is served as a client stream, which is the same on the wire, so we choose when to read it."""
        handler = grpc.stream_stream_rpc_method_handler if answers_many else grpc.stream_unary_rpc_method_handler
        methods: dict[str, Any] = {name: handler(partial(self.guarded, method))}
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        self._services.add(service)

    async def start(self) -> None:
        address = self.options.address
        sockets.check_free(address)
        try:
            if self.options.tls:
                self.server.add_secure_port(str(address), self._credentials(self.options.tls))
            else:
                self.server.add_insecure_port(str(address))
        except RuntimeError:
            raise SidecarError(f"cannot listen on {address}") from None
        await self.server.start()
        for service in self._services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)

    def _credentials(self, tls: ServerTls) -> grpc.ServerCredentials:
        def configuration() -> Any:
            pairs = [(tls.key.content, tls.cert.content)] if tls.key and tls.cert else []
            return grpc.ssl_server_certificate_configuration(pairs, tls.ca.content if tls.ca else None)

        def if_reloaded() -> Any:
            nonlocal tls
            before, tls = tls, self.options.tls
            return None if tls == before else configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), if_reloaded, bool(tls.ca))

    async def stop_accepting(self) -> None:
        """Calls are still taken, since they carry confirmations and a sender may have nowhere else to go."""
        await self._health.enter_graceful_shutdown()

    async def close(self) -> None:
        await self.server.stop(0.1)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        """Apply `limits.connections`. gRPC's own limit answers RESOURCE_EXHAUSTED, so OTLP senders would drop logs."""
        if len(self._calls) >= self._runtime.config.limits.connections:
            return grpc.stream_unary_rpc_method_handler(partial(self.guarded, self._refuse))
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        return await continuation(handler_call_details)

    async def _refuse(self, _context: Context) -> None:
        raise Busy(f"more calls than limits.connections ({self._runtime.config.limits.connections})")

    async def guarded(self, method: Method, _requests: object, context: Context) -> bytes | None:
        """Run a method, and turn a fault into the status that makes the sender do the right thing."""
        peer = context.peer()  # it is gone once gRPC has ended the call
        try:
            try:
                return await method(context)
            except BaseException as error:  # gRPC keeps it in a cycle, and its frames would keep the request alive
                traceback.clear_frames(error.__traceback__)
                raise
        except PeerError as error:
            refusal = error.with_traceback(None)
        except grpc.aio.AbortError:  # the method has set a status of its own
            raise
        except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the call ended under us
            raise asyncio.CancelledError from None
        except Exception as error:
            log.bug("a call failed", error, listener=self._name)
            refusal = Busy("internal error")
        self._runtime.refused(self._name, peer, refusal)
        with contextlib.suppress(grpc.aio.InternalError):
            await context.abort(_CODES.get(type(refusal), grpc.StatusCode.INVALID_ARGUMENT), str(refusal))
        raise asyncio.CancelledError  # the call ended before we could refuse it

    def tenant(self, context: Context, named: str = "") -> str:
        authenticator = self._runtime.authenticator
        authorization = header(context, "authorization") if authenticator.tokens else ""
        return authenticator.tenant_for(self.options, authorization, named)

    async def read(self, context: Context, reservation: Reservation, extra_bytes: int = 0) -> bytes:
        """The call's one message, inflated. It may be `extra_bytes` larger than a chunk."""
        peer, is_reading = context.peer(), False

        async def receive() -> bytes:
            nonlocal is_reading
            is_reading = True
            if not isinstance(message := await context.read(), bytes):
                raise self._why_no_message(context)
            return message

        try:
            message = await self._messages.read(receive, peer, reservation, self._runtime.config.limits)
        except asyncio.CancelledError:
            if is_reading:
                self._runtime.refused(self._name, peer, self._why_no_message(context))
            raise
        return await self.plain(message, reservation, extra_bytes)

    def _why_no_message(self, context: Context) -> PeerError:
        """gRPC itself ends a call that is too large or whose compression it does not know, and does not say which."""
        seconds = context.time_remaining()
        if seconds is not None and seconds < TURN_SECONDS:
            return Busy("the sender's own timeout passed before its message was read")
        return LimitError(
            "gRPC gave us no message: the sender gave up, or the message is far past limits.chunk_size"
            f" ({self._runtime.config.limits.chunk_size}), or it is compressed with zstd or snappy; over gRPC, use gzip"
        )

    async def plain(self, message: bytes, reservation: Reservation, extra_bytes: int) -> bytes:
        """The message, inflated if it was compressed."""
        max_bytes = self._runtime.config.limits.chunk_size
        if len(message) > max_bytes + extra_bytes:
            raise too_large(max_bytes)
        method = method_of(message)
        return await inflated(message, method, max_bytes + extra_bytes, reservation) if method else message


def is_overdue(context: Context) -> bool:
    return context.time_remaining() == 0


def header(context: Context, name: str) -> str:
    value = next((value for key, value in context.invocation_metadata() or () if key == name), "")
    return value if isinstance(value, str) else ""
