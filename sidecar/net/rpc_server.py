"""What the three gRPC listeners share: the server, and reading a message within the budget."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sidecar import log
from sidecar.config.listeners import Endpoint, ServerTls
from sidecar.errors import LimitError, PeerError, SidecarError
from sidecar.net import sockets
from sidecar.net.gate import Reader
from sidecar.net.hub import Busy, Forbidden, Hub, Unauthenticated
from sidecar.wire.compression import inflate, method_of, too_large

Context = grpc.aio.ServicerContext[bytes, bytes]

# Both shippers retry UNAVAILABLE, and give up on the others.
_CODES = {
    Busy: grpc.StatusCode.UNAVAILABLE,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
}
_ENVELOPE_BYTES = 1 << 20  # what a request may hold beside its chunk
_READERS = 8


def _credentials(current: Callable[[], ServerTls | None], first: ServerTls) -> grpc.ServerCredentials:
    def configuration(tls: ServerTls) -> Any:
        pairs = [(tls.key.content, tls.cert.content)] if tls.key and tls.cert else []
        return grpc.ssl_server_certificate_configuration(pairs, tls.ca.content if tls.ca else None)

    loaded = [first]

    def fetch() -> Any:
        tls = current()
        if tls is None or tls == loaded[0]:
            return None
        loaded[0] = tls
        return configuration(tls)

    return grpc.dynamic_ssl_server_credentials(
        configuration(first), fetch, require_client_authentication=bool(first.ca)
    )


class RpcServer:
    """A listener that speaks only gRPC is a subclass.

    Unary methods are served as client streams, which is the same on the wire: a call is read only when it may be.
    """

    def __init__(
        self, hub: Hub, name: str, service: str, methods: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]
    ) -> None:
        self._hub, self._name, self._service = hub, name, service
        limits = hub.config.limits
        self.server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(service, dict(methods))],
            maximum_concurrent_rpcs=limits.connections,
            options=[
                # Past its own limit gRPC answers with a code that shippers retry for ever, so ours comes first.
                ("grpc.max_receive_message_length", 2 * limits.chunk_size + _ENVELOPE_BYTES),
                ("grpc.per_message_decompression", 0),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),
                # A call that waits for its turn buffers no more than this.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 64 << 10),
                ("grpc.http2.max_frame_size", 1 << 20),
                ("grpc.http2.min_ping_interval_without_data_ms", 5000),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.enable_channelz", 0),
            ],
        )
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)

    async def start(self) -> None:
        def options() -> Endpoint:
            return self._hub.config.listen.enabled()[self._name]

        address = options().address
        sockets.check_free(address)
        try:
            if tls := options().tls:
                self.server.add_secure_port(str(address), _credentials(lambda: options().tls, tls))
            else:
                self.server.add_insecure_port(str(address))
        except RuntimeError:
            raise SidecarError(f"cannot listen on {address}") from None
        await self.server.start()
        await self._health.set(self._service, health_pb2.HealthCheckResponse.SERVING)

    async def stop_accepting(self) -> None:
        """Calls are still taken, since they carry confirmations and a sender may have nowhere else to go."""
        await self._health.enter_graceful_shutdown()

    async def close(self) -> None:
        await self.server.stop(0.1)

    @contextlib.asynccontextmanager
    async def guarded(self, context: Context) -> AsyncIterator[None]:
        """Turn a fault into the status that makes the sender do the right thing."""
        peer = context.peer()  # it is gone once gRPC has ended the call
        try:
            try:
                yield
            except BaseException as error:  # gRPC keeps it in a cycle, and its frames would keep the request alive
                traceback.clear_frames(error.__traceback__)
                raise
        except PeerError as error:
            self._hub.refused(self._name, peer, error)
            await context.abort(_CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT), str(error))
        except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the call ended under us
            raise asyncio.CancelledError from None
        except Exception as error:
            log.bug("a call failed", error, listener=self._name)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "internal error")

    async def read(self, context: Context, reader: Reader, envelope: bool = False) -> bytes:
        """The call's one message. Its size is unknown until it is whole, so room is reserved for it meanwhile.

        A slow sender loses the reservation after a second, so that it keeps nobody else out.
        """
        limits = self._hub.config.limits
        await reader.permit()
        reader.hold(self._hub.flight.limit_bytes // _READERS)
        lapse = asyncio.get_running_loop().call_later(1, reader.finish)
        try:
            async with asyncio.timeout(limits.read_timeout.seconds):
                message = await context.read()
        except TimeoutError:
            raise Busy(f"the message took longer than limits.read_timeout ({limits.read_timeout})") from None
        except asyncio.CancelledError:  # gRPC itself ends a call whose encoding it does not know, without telling us
            cause = PeerError("the call ended inside its message, or it uses zstd, which gRPC does not take; use gzip")
            self._hub.refused(self._name, context.peer(), cause)
            raise
        finally:
            lapse.cancel()
        if not isinstance(message, bytes):
            raise LimitError(f"no message came, or one far past limits.chunk_size ({limits.chunk_size})")
        message = self.plain(message, envelope)
        reader.hold(len(message))
        return message

    def plain(self, message: bytes, envelope: bool) -> bytes:
        max_bytes = self._hub.config.limits.chunk_size
        room = max_bytes + _ENVELOPE_BYTES * envelope
        if len(message) > room:
            raise too_large(max_bytes)
        return inflate(message, method, room) if (method := method_of(message)) else message


def header(context: Context, name: str) -> str:
    value = next((value for key, value in context.invocation_metadata() or () if key == name), "")
    return value if isinstance(value, str) else ""
