"""The Forward listener."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

from sidecar import kernel, log
from sidecar.config.listeners import ForwardListenerOptions
from sidecar.delivery.backpressure import RECORD_BYTES, SMALL_BYTES, ReadDeadline, Reservation
from sidecar.delivery.recent_chunks import Connection, Progress, RecentChunks
from sidecar.engine.sequence import Waiter
from sidecar.errors import LimitError, PeerError, Unauthenticated
from sidecar.net.inputs.relay import Relay
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.net.transport.threads import THREAD_BYTES, in_thread
from sidecar.wire import handshake
from sidecar.wire.forward import Frame, Values, frames, read_frame

NAME = "forward"
_SCRATCH = memoryview(bytearray(1 << 20))  # every connection reads into it, and copies out at once
_AT_ONCE_BYTES = 32 << 10
_MAX_UNACKNOWLEDGED = 256
_LINGER_SECONDS = 5  # for the last acknowledgements to a sender that has finished


class Listener:
    def __init__(self, runtime: Runtime, relay: Relay) -> None:
        self.runtime, self.relay = runtime, relay
        self.connections: set[asyncio.Task[None]] = set()
        self.warned = False
        self.recent = RecentChunks()
        self.decoding = asyncio.Lock()  # a frame may inflate, so only one at a time is decoded on another thread
        self._server: asyncio.Server | None = None

    @property
    def options(self) -> ForwardListenerOptions:
        return cast(ForwardListenerOptions, self.runtime.config.listen.forward)

    async def start(self) -> None:
        self._server = await sockets.listen(self.options.address, lambda: _Connection(self), lambda: self.options.tls)

    async def stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    async def close(self) -> None:
        await self.stop_accepting()
        for task in self.connections:
            task.cancel()
        await asyncio.gather(*self.connections, return_exceptions=True)


@dataclass(slots=True)
class _Ack:
    reply: bytes
    progress: Progress | None = None
    safe: bool = False
    waiter: Waiter | None = None


class _Connection(asyncio.BufferedProtocol):
    """Forward has no way to refuse a chunk, so we close the connection instead."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._runtime = listener, listener.runtime
        self._reservation = Reservation(self._runtime.backpressure, NAME)
        self._values = Values(self._runtime.config.limits.chunk_size)
        self._unread: deque[bytes] = deque()
        self._acks: deque[_Ack] = deque()
        self._loop = asyncio.get_running_loop()
        self._event: asyncio.Future[None] = self._loop.create_future()
        self._wants_data = self._write_paused = False
        self._is_between_frames = False  # its task is waiting, with nothing left to do
        self._state = Connection()
        self._deadline: ReadDeadline | None = None  # for the frame that is being read
        self._tenant: str | None = None
        self._key = listener.options.shared_key
        self._account: handshake.Account | None = None
        self._checked = self._runtime.config  # the configuration that its credentials are good for

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = sockets.peer_name(transport)
        connections, most = self._listener.connections, self._runtime.config.limits.connections
        if len(connections) >= most:
            self._runtime.refused(NAME, self._peer, LimitError(f"more connections than limits.connections ({most})"))
            self._transport.abort()
            return
        with contextlib.suppress(OSError):  # so that a sender whose machine has gone gives up its place
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        task = self._loop.create_task(self._serve())
        connections.add(task)
        task.add_done_callback(connections.discard)

    def get_buffer(self, sizehint: int) -> memoryview:
        """With no room, an idle connection still reads a little, to show that it has something."""
        return _SCRATCH[: max(self._reservation.allowance, SMALL_BYTES)]

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(_SCRATCH[:nbytes])
        if self._is_between_frames and nbytes <= _AT_ONCE_BYTES and not (data := self._take_at_once(data)):
            return
        self._is_between_frames = False
        self._unread.append(data)
        self._reservation.hold(self._reservation.held_bytes + len(data))
        if not self._wants_data:
            self._transport.pause_reading()
        self._wants_data = False
        self._notify()

    def _take_at_once(self, data: bytes) -> bytes:
        """Process small frames where they are read. Returns what is left for the task, which can wait or refuse."""
        relay, config = self._listener.relay, self._runtime.config
        if config is not self._checked or not self._runtime.backpressure.has_room:
            return data
        if kernel.Splitter().feed(data) < len(data):
            return data
        start = 0
        while start < len(data) and len(self._acks) < _MAX_UNACKNOWLEDGED and not self._write_paused:
            try:
                frame, end = read_frame(data, start, config.limits.bounds)
            except PeerError:
                break
            if not (
                frame and (piece := relay.admit_at_once(frame.chunk, self._tenant, len(self._listener.connections)))
            ):
                break
            ack, on_safe = self._expect_ack(frame)
            ack.waiter = relay.receive_at_once(piece, self._tenant, on_safe, ack.progress)
            start = end
        return data[start:]

    def eof_received(self) -> bool:
        self._state.ended = True
        self._notify()
        return self._transport.get_extra_info("sslcontext") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._state.ended = True
        self._notify()

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._notify()

    async def _serve(self) -> None:
        try:
            try:
                await self._read_frames()
            except PeerError as error:
                self._runtime.refused(NAME, self._peer, error)
            except Exception as error:
                log.bug("a connection failed", error, listener=NAME)
            self._values = Values(0)
            self._unread.clear()
            self._reservation.finish()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while self._acks and not self._transport.is_closing():
                        await self._next_event()
        finally:
            for ack in self._acks:
                if ack.waiter:
                    ack.waiter.cancel()
            if self._write_paused:
                self._transport.abort()
            else:
                self._transport.close()
            self._reservation.finish()

    async def _read_frames(self) -> None:
        greeting = self._start_handshake()
        while data := await self._read(expecting=greeting is not None):
            for values in self._values.feed(data):
                start = 0
                if greeting is not None:
                    start = kernel.skip(values, 0)
                    self._authenticate(greeting, values[:start])
                    greeting = None
                await self._take(frames(values, self._runtime.config.limits.bounds, start), len(values))
                self._reservation.finish(sum(map(len, self._unread)))
                self._deadline = None
                del values
            self._reservation.hold(self._values.buffered + sum(map(len, self._unread)))
            del data
        if self._values.buffered:
            raise PeerError("the connection ended inside a frame")

    async def _read(self, expecting: bool) -> bytes:
        """Empty at the end."""
        limit = self._runtime.config.limits.read_timeout
        while not self._unread and not self._state.ended:
            if expecting or self._values.buffered:
                self._deadline = self._deadline or ReadDeadline(limit.seconds, self._reservation)
            if self._values.buffered:
                await self._reservation.permit()
                if self._unread or self._state.ended:
                    break
            self._wants_data = True
            self._transport.resume_reading()
            if self._deadline is None:
                self._is_between_frames = True
                try:
                    await self._next_event()
                finally:
                    self._is_between_frames = False
                continue
            try:
                async with asyncio.timeout(self._deadline.start_waiting()):
                    while not self._unread and not self._state.ended:
                        await self._next_event()
            except TimeoutError:
                if not self._unread or self._deadline.is_spent:  # data may have come while the event loop was busy
                    raise LimitError(f"a frame took longer than limits.read_timeout ({limit})") from None
            self._deadline.stop_waiting()
        self._runtime.active_ns = self._runtime.now_ns()
        return self._unread.popleft() if self._unread else b""

    def _next_event(self) -> asyncio.Future[None]:
        """It ends when data has arrived, an acknowledgement has gone, or the connection has ended."""
        self._event = self._loop.create_future()
        return self._event

    def _notify(self) -> None:
        if not self._event.done():
            self._event.set_result(None)

    async def _take(self, decoded: Iterator[Frame], size_bytes: int) -> None:
        while True:
            while (len(self._acks) >= _MAX_UNACKNOWLEDGED or self._write_paused) and not self._transport.is_closing():
                self._reservation.stop_exceeding()
                await self._next_event()
            if (frame := await self._decode(decoded, size_bytes)) is None:
                return
            if self._checked is not self._runtime.config:
                self._check_again()
            decoded_bytes = frame.size_bytes + RECORD_BYTES * len(frame.chunk)
            self._reservation.hold(self._reservation.held_bytes + decoded_bytes)
            await self._admit(frame)
            self._reservation.hold(self._reservation.held_bytes - decoded_bytes)
            del frame  # it is no longer counted, and the wait for the next may be long

    async def _decode(self, decoded: Iterator[Frame], size_bytes: int) -> Frame | None:
        await self._runtime.scheduler.turn(self._state)
        await self._reservation.permit()
        if size_bytes <= THREAD_BYTES:
            return next(decoded, None)
        async with self._listener.decoding:
            return await in_thread(lambda: next(decoded, None))

    async def _admit(self, frame: Frame) -> None:
        ack, on_safe = self._expect_ack(frame)
        senders = len(self._listener.connections)
        try:
            ack.waiter = await self._listener.relay.receive(frame.chunk, self._tenant, on_safe, senders, ack.progress)
        except BaseException:
            if on_safe:
                self._acks.pop()
            raise

    def _expect_ack(self, frame: Frame) -> tuple[_Ack, Callable[[], None] | None]:
        """Keep a place for the frame's acknowledgement. Returns it, and what sends it, if the sender wants one."""
        ack = _Ack(frame.ack or b"")
        if frame.ack is None:
            if not self._listener.warned:
                self._listener.warned = True
                log.warning(
                    "a sender asks for no acknowledgements, so a crash here can lose the records on their way; "
                    "in Fluent Bit's output set require_ack_response: true and retry_limit: no_limits, "
                    "and in Fluentd's set require_ack_response true",
                    peer=self._peer,
                )
            return ack, None
        if self._runtime.tracks_retries and frame.chunk:
            ack.progress = self._listener.recent.progress(frame.ack, self._tenant, frame.chunk, self._state)
        self._acks.append(ack)
        return ack, partial(self._on_safe, ack)

    def _on_safe(self, ack: _Ack) -> None:
        ack.safe, ack.waiter = True, None
        if ack.progress:
            ack.progress.mark_acknowledged()
        self._write_acks()

    def _write_acks(self) -> None:
        """In the order of their frames, and each in one piece."""
        while self._acks and self._acks[0].safe and not self._transport.is_closing():
            self._transport.write(self._acks.popleft().reply)
            if self._state.ended or not self._wants_data:
                self._notify()

    def _start_handshake(self) -> handshake.ServerHandshake | None:
        if not self._key:
            return None
        greeting = handshake.ServerHandshake(self._key, wants_user=bool(self._accounts()))
        self._values.max_bytes = handshake.MAX_BYTES
        self._transport.write(greeting.helo)
        return greeting

    def _accounts(self) -> list[handshake.Account]:
        """A user is one of `users`, or a tenant whose password is its token."""
        users, tokens = self._listener.options.users, self._runtime.authenticator.tokens
        accounts = [(name, password.encode()) for name, password in users.items()]
        return accounts + [(name, token) for token, name in tokens if name not in users]

    def _allows_anonymous(self) -> bool:
        options = self._listener.options
        return not options.users and (options.trusted or not self._runtime.authenticator.tokens)

    def _name_tenant(self) -> None:
        user = self._account[0] if self._account else None
        self._tenant = None if user in self._listener.options.users else user

    def _authenticate(self, greeting: handshake.ServerHandshake, ping: bytes) -> None:
        try:
            self._account, pong = greeting.check(ping, self._accounts())
            if self._account is None and not self._allows_anonymous():
                raise handshake.Refused("username/password mismatch")
        except handshake.Refused as refusal:
            self._transport.write(refusal.pong)
            raise Unauthenticated(str(refusal)) from None
        self._name_tenant()
        self._values.max_bytes = self._runtime.config.limits.chunk_size
        self._transport.write(pong)

    def _check_again(self) -> None:
        """After a reload. A withdrawn key or token must not live on in an open connection; the others carry on."""
        known = self._account in self._accounts() if self._account else self._allows_anonymous()
        if not known or self._listener.options.shared_key not in (None, self._key):
            raise Unauthenticated("its credentials have been withdrawn")
        self._name_tenant()
        self._checked = self._runtime.config
