"""Sending to a next hop that speaks Forward."""

import asyncio
import base64
import contextlib
import secrets
import ssl
import time
from collections.abc import AsyncIterator
from typing import cast

from sidecar import kernel
from sidecar.chunk import Packed
from sidecar.config.listeners import ForwardOutputOptions
from sidecar.delivery.fragments import Fault
from sidecar.errors import PeerError
from sidecar.net.outputs.sender import CONNECT_SECONDS, Failure, Send
from sidecar.net.transport import sockets
from sidecar.wire import handshake
from sidecar.wire.forward import ForwardCodec, Values, string, write_frame
from sidecar.wire.shapes import is_map

_IDLE_SECONDS = 20  # past this, something between us may have dropped the connection without a word


def codec(to: ForwardOutputOptions | None) -> ForwardCodec:
    return ForwardCodec(to.entries if to else "keep")


def sender(to: ForwardOutputOptions, _listener: object) -> "ForwardSender":
    return ForwardSender(to)


class ForwardSender:
    """A tenant has a connection to itself while it has frames in flight, since a close cannot say whose fault it is."""

    def __init__(self, to: ForwardOutputOptions) -> None:
        self._to = to
        self._idle: list[tuple[float, _Link]] = []
        self._links: set[_Link] = set()

    @contextlib.asynccontextmanager
    async def link(self) -> AsyncIterator[Send]:
        link = self._reuse() or await self._connect()
        try:
            yield link.send
        finally:
            if link.pending or link.closed:
                self._discard(link)
            else:
                self._idle.append((time.monotonic(), link))

    def _reuse(self) -> "_Link | None":
        while self._idle:
            since, link = self._idle.pop()
            if not link.closed and time.monotonic() - since < _IDLE_SECONDS:
                return link
            self._discard(link)
        return None

    def _discard(self, link: "_Link") -> None:
        link.fail(Fault.UNREACHABLE, "the connection was closed")
        self._links.discard(link)

    async def _connect(self) -> "_Link":
        link = _Link(self._to)
        self._links.add(link)
        try:
            async with asyncio.timeout(min(self._to.timeout.seconds, CONNECT_SECONDS)):
                await sockets.connect(self._to, link)
                await link.ready.wait()
            if link.closed:
                raise Failure(Fault.UNREACHABLE, link.closed)
        except BaseException as error:
            self._discard(link)
            if isinstance(error, OSError):
                raise Failure(Fault.UNREACHABLE, sockets.cause_of(error)) from None
            raise
        return link

    async def close(self) -> None:
        for link in list(self._links):
            self._discard(link)


class _Link(asyncio.Protocol):
    def __init__(self, to: ForwardOutputOptions) -> None:
        self._to = to
        self._transport: asyncio.Transport | None = None
        self._values = Values(handshake.MAX_BYTES)
        self._greeting: handshake.ClientHandshake | None = None
        self.pending: dict[bytes, tuple[asyncio.Future[None], asyncio.TimerHandle]] = {}  # by chunk id, oldest first
        self.ready = asyncio.Event()
        self.closed = ""  # why

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed:  # by a reload, while it was connecting
            self._transport.abort()
        elif not self._to.shared_key:
            self.ready.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ssl.SSLError):
            self.fail(Fault.UNREACHABLE, sockets.cause_of(exc))
        self.fail(Fault.DROPPED, "it closed the connection without acknowledging")

    def data_received(self, data: bytes) -> None:
        try:
            for values in self._values.feed(data):
                at = 0
                while at < len(values):
                    start, at = at, kernel.skip(values, at)
                    self._on_reply(values[start:at]) if self.ready.is_set() else self._on_greeting(values[start:at])
        except PeerError as error:
            self.fail(Fault.UNREACHABLE, str(error))

    def _on_greeting(self, message: bytes) -> None:
        to = self._to
        if self._greeting:
            self._greeting.check(message)
            self.ready.set()
        elif self._transport:
            self._greeting = handshake.ClientHandshake(message, to.shared_key or "", to.username, to.password)
            self._transport.write(self._greeting.ping)

    def _on_reply(self, message: bytes) -> None:
        if not is_map(message, 0):
            raise PeerError("its answer is not an acknowledgement; it may want a shared_key, or TLS")
        chunk_id = string(kernel.member(message, b"ack"))
        if chunk_id not in self.pending:
            raise PeerError("it could not deliver a frame" if chunk_id is None else "it acknowledged an unknown frame")
        future, timer = self.pending.pop(chunk_id)
        timer.cancel()
        if not future.done():
            future.set_result(None)

    def send(self, tenant: str, tag: bytes, packed: Packed) -> asyncio.Future[None]:
        loop, chunk_id = asyncio.get_running_loop(), base64.b64encode(secrets.token_bytes(16))
        future: asyncio.Future[None] = loop.create_future()
        if self.closed or self._transport is None or self._transport.is_closing():
            future.set_exception(Failure(Fault.UNREACHABLE, self.closed or "the connection was closed"))
            return future
        self._transport.writelines(write_frame(tag, packed, chunk_id, self._to.compression))
        self.pending[chunk_id] = future, loop.call_later(self._to.timeout.seconds, self._time_out)
        return future

    def _time_out(self) -> None:
        self.fail(Fault.DROPPED, f"no acknowledgement within to.timeout ({self._to.timeout})")

    def fail(self, fault: Fault, cause: str) -> None:
        """Only the oldest frame can be to blame."""
        self.closed = self.closed or cause
        for future, timer in self.pending.values():
            timer.cancel()
            if not future.done():
                future.set_exception(Failure(fault, cause))
            fault = Fault.UNREACHABLE
        self.pending.clear()
        self.ready.set()
        if self._transport:
            self._transport.abort()
