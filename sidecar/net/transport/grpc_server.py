"""What the three gRPC listeners share: the server, and reading a message within the budget."""

import asyncio
import contextlib
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from cachetools import LRUCache
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sidecar import log
from sidecar.config.listeners import Endpoint, ServerTls
from sidecar.delivery.backpressure import Reservation
from sidecar.errors import Busy, Forbidden, LimitError, PeerError, SidecarError, Unauthenticated
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.net.transport.threads import inflated
from sidecar.wire.compression import method_of, too_large

Context = grpc.aio.ServicerContext[bytes, bytes]

# Every shipper retries UNAVAILABLE, and gives up on the others.
_CODES = {
    Busy: grpc.StatusCode.UNAVAILABLE,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
}
_ENVELOPE_BYTES = 1 << 20  # what a request may hold beside its chunk
# How many messages a listener receives at once: from known peers, from new ones, from peers of small messages while
# large ones fill the budget, and from slow peers.
_READERS, _NEW_READERS, _SMALL_READERS, _SLOW_READERS = 8, 2, 2, 16
_TURN_SECONDS = 0.25  # a message that takes longer is slow
_LONG_TURN_SECONDS = 1  # the same for a message that may be large
_SLOW_SECONDS = 2  # after this long, a slow message may have to make way for another
_RECENT_SECONDS = 5  # for this long after a large message, we expect more like it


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


class _CallLimit(grpc.aio.ServerInterceptor):
    """Applies `limits.connections`. gRPC's own limit answers RESOURCE_EXHAUSTED, which makes OTLP senders drop logs."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._calls = 0

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if self._calls >= self._runtime.config.limits.connections:
            return grpc.stream_unary_rpc_method_handler(self._refuse)
        if task := asyncio.current_task():  # it lasts as long as the call
            self._calls += 1
            task.add_done_callback(self._ended)
        return await continuation(handler_call_details)

    def _ended(self, _task: object) -> None:
        self._calls -= 1

    async def _refuse(self, _requests: object, context: Context) -> None:
        cause = Busy(f"more calls than limits.connections ({self._runtime.config.limits.connections})")
        self._runtime.refused(self._name, context.peer(), cause)
        with contextlib.suppress(grpc.aio.InternalError):  # the call ended under us
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(cause))


class _FairSemaphore:
    """A semaphore that serves its newest and its oldest waiter in turn.

    So a new call need not wait behind a crowd of stalled ones, and no call waits for ever.
    """

    def __init__(self, free: int) -> None:
        self._free, self._newest_next = free, False
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def acquire(self) -> None:
        if self._free:
            self._free -= 1
            return
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    def release(self) -> None:
        self._newest_next = not self._newest_next
        while self._waiters:
            waiter = self._waiters.pop() if self._newest_next else self._waiters.popleft()
            if not waiter.done():
                return waiter.set_result(None)
        self._free += 1


class _SlowReaders:
    """The calls that have given up their turn and their room, and whose messages no budget counts."""

    def __init__(self) -> None:
        self._began: dict[asyncio.Timeout, float] = {}  # oldest first
        self._admitted = 0.0

    def admit(self, timeout: asyncio.Timeout, places: int) -> bool:
        """Admit one call in each turn's time, because a burst of large messages looks slow until the first is whole.

        If no place is free, old calls expire. The oldest half never do, or a crowd of slow senders might all fail.
        """
        now = asyncio.get_running_loop().time()
        if now < self._admitted + _TURN_SECONDS:
            return False
        for other, began in list(self._began.items())[places // 2 :]:
            if len(self._began) >= places and now >= began + _SLOW_SECONDS:
                del self._began[other]
                if not other.expired():
                    other.reschedule(now)
        if len(self._began) >= places:
            return False
        self._began[timeout] = self._admitted = now
        return True

    def remove(self, timeout: asyncio.Timeout) -> bool:
        """Returns False if it had lost its place."""
        return self._began.pop(timeout, None) is not None


class GrpcServer:
    """A listener that speaks only gRPC is a subclass.

    Unary methods are served as client streams, which is the same on the wire: a call is read only when it may be.
    """

    def __init__(
        self, runtime: Runtime, name: str, service: str, methods: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]
    ) -> None:
        self._runtime, self._name, self._services = runtime, name, list[str]()
        self._turns, self._new_turns = _FairSemaphore(_READERS), _FairSemaphore(_NEW_READERS)
        self._small_turns, self._slow = _FairSemaphore(_SMALL_READERS), _SlowReaders()
        self._last_bytes: LRUCache[str, int] = LRUCache(1024)  # by peer
        self._recent_bytes, self._recent_until = 0, 0.0  # about the size of the largest recent message
        limits = runtime.config.limits
        self.server = grpc.aio.server(
            interceptors=[_CallLimit(runtime, name)],
            options=[
                # Past its own limit gRPC answers with a code that shippers retry for ever, so ours comes first.
                ("grpc.max_receive_message_length", 2 * limits.chunk_size + _ENVELOPE_BYTES),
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
        self.add_service(service, methods)

    def add_service(self, service: str, methods: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]) -> None:
        self._services.append(service)
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, dict(methods))])

    async def start(self) -> None:
        def options() -> Endpoint:
            return self._runtime.config.listen.enabled()[self._name]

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
        for service in self._services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)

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
            self._runtime.refused(self._name, peer, error)
            await context.abort(_CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT), str(error))
        except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the call ended under us
            raise asyncio.CancelledError from None
        except Exception as error:
            log.bug("a call failed", error, listener=self._name)
            self._runtime.refused(self._name, peer, Busy("internal error"))
            await context.abort(grpc.StatusCode.UNAVAILABLE, "internal error")

    async def read(self, context: Context, reservation: Reservation, envelope: bool = False) -> bytes:
        """The call's one message, inflated."""
        message = await self._receive(context, reservation)
        reservation.hold(self._room_for(len(message)))
        return await self.plain(message, reservation, envelope)

    def _is_large(self, size_bytes: int) -> bool:
        return size_bytes > self._runtime.backpressure.memory.limit_bytes // 4

    def _room_for(self, size_bytes: int) -> int:
        """gRPC's own copy of a large message is counted too."""
        return 2 * size_bytes if self._is_large(size_bytes) else size_bytes

    async def _receive(self, context: Context, reservation: Reservation) -> bytes:
        """gRPC hides a message's size until it is whole, so only a few are received at once, each with room reserved.

        A slow one gives up its turn and its room, so that it keeps nobody out. The larger recent messages were, the
        fewer may do that.
        """
        limits, loop, peer = self._runtime.config.limits, asyncio.get_running_loop(), context.peer()
        backpressure, last_bytes = self._runtime.backpressure, self._last_bytes.get(peer, 0)
        budget_bytes = backpressure.memory.limit_bytes
        is_crowded = not backpressure.has_room or self._is_large(self._recent_bytes)
        is_small = is_crowded and 0 < last_bytes <= backpressure.small_bytes
        turns = self._small_turns if is_small else self._turns if last_bytes else self._new_turns
        is_slow = False
        turn: asyncio.TimerHandle

        def end_turn(timeout: asyncio.Timeout) -> None:
            nonlocal is_slow, turn
            places = min(max(2 * limits.chunk_size // max(self._recent_bytes, 1), 2), _SLOW_READERS)
            if is_slow := self._slow.admit(timeout, places):
                turns.release()
                reservation.finish()
            else:
                turn = loop.call_later(_TURN_SECONDS / 5, end_turn, timeout)

        await turns.acquire()
        try:
            expected_bytes = max(last_bytes, 0 if is_small else max(budget_bytes // (2 * _READERS), self._recent_bytes))
            is_large = self._is_large(expected_bytes)
            # A large message does not fit the reserve, and a new peer gets little of it.
            await reservation.permit(expected_bytes if is_large else last_bytes or budget_bytes // 96)
            reservation.hold(self._room_for(expected_bytes))
            timeout = asyncio.timeout(limits.read_timeout.seconds)
            turn = loop.call_later(
                _LONG_TURN_SECONDS if is_large or not last_bytes else _TURN_SECONDS, end_turn, timeout
            )
            try:
                async with timeout:
                    message = await context.read()
            except TimeoutError:
                if is_slow and not self._slow.remove(timeout):
                    raise Busy("the message is arriving slowly, and other slow senders need its place") from None
                raise Busy(f"the message took longer than limits.read_timeout ({limits.read_timeout})") from None
            except asyncio.CancelledError:
                self._runtime.refused(self._name, peer, self._why_no_message(context))
                raise
            finally:
                turn.cancel()
                self._slow.remove(timeout)
        finally:
            if not is_slow:
                turns.release()
        if not isinstance(message, bytes):
            raise self._why_no_message(context)
        self._last_bytes[peer] = len(message)
        if 2 * len(message) >= self._recent_bytes or loop.time() > self._recent_until:
            self._recent_bytes, self._recent_until = len(message), loop.time() + _RECENT_SECONDS
        return message

    def _why_no_message(self, context: Context) -> PeerError:
        """gRPC itself ends a call that is too large or whose compression it does not know, and does not say which."""
        seconds = context.time_remaining()
        if seconds is not None and seconds < _TURN_SECONDS:
            return Busy("the sender's own timeout passed before its message was read")
        return LimitError(
            "gRPC gave us no message: the sender gave up, or the message is far past limits.chunk_size"
            f" ({self._runtime.config.limits.chunk_size}), or it is compressed with zstd or snappy; over gRPC, use gzip"
        )

    async def plain(self, message: bytes, reservation: Reservation, envelope: bool) -> bytes:
        """The message, inflated if it was compressed."""
        max_bytes = self._runtime.config.limits.chunk_size
        room = max_bytes + _ENVELOPE_BYTES * envelope
        if len(message) > room:
            raise too_large(max_bytes)
        if method := method_of(message):
            message = await inflated(message, method, room, reservation)
            reservation.hold(len(message))
        return message


def header(context: Context, name: str) -> str:
    value = next((value for key, value in context.invocation_metadata() or () if key == name), "")
    return value if isinstance(value, str) else ""
