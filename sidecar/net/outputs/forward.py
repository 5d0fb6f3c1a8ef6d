"""Sending to a next hop that speaks Forward."""

import asyncio
import itertools
import secrets
import ssl
from typing import cast

from sidecar import kernel
from sidecar.chunk import Packed
from sidecar.config.listeners import ForwardOutputOptions
from sidecar.delivery.batches import Part, joined
from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.fragments import payload_room
from sidecar.errors import PeerError
from sidecar.net.outputs.sender import CONNECT_SECONDS, OnAnswer
from sidecar.net.transport import sockets
from sidecar.wire import handshake
from sidecar.wire.forward import (
    LACKS_METADATA,
    READS_METADATA,
    ForwardCodec,
    Values,
    string,
    with_metadata_as_fields,
    write_frame,
    write_probe,
)
from sidecar.wire.shapes import is_map

_IDLE_SECONDS = 20  # past this, something between us may have dropped the connection without a word
_REMEMBER_SECONDS = 600  # that the next hop does not read metadata; Vector logs an error for each probe


def codec(to: ForwardOutputOptions | None) -> ForwardCodec:
    return ForwardCodec(to.entries if to else "keep")


def sender(to: ForwardOutputOptions, _listener: object) -> "ForwardSender":
    return ForwardSender(to)


class ForwardSender:
    def __init__(self, to: ForwardOutputOptions) -> None:
        self._to = to
        self.lacks_metadata_until = 0.0  # on the event loop's clock

    async def connect(self) -> "_Link":
        link = _Link(self._to, self)
        try:
            async with asyncio.timeout(min(self._to.timeout.seconds, CONNECT_SECONDS)):
                await sockets.connect(self._to, link)
                await link.ready.wait()
            if link.closed:
                raise Failure(Fault.UNREACHABLE, link.closed)
        except BaseException as error:
            link.close()
            if isinstance(error, OSError):
                raise Failure(Fault.UNREACHABLE, sockets.cause_of(error)) from None
            raise
        return link

    async def close(self) -> None:
        """It has nothing but its links."""


class _Link(asyncio.Protocol):
    def __init__(self, to: ForwardOutputOptions, sender: ForwardSender) -> None:
        self._to, self._sender = to, sender
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._values = Values(handshake.MAX_BYTES)
        self._greeting: handshake.ClientHandshake | None = None
        self._chunk_ids = itertools.count(secrets.randbits(95))
        self._pending: dict[bytes, tuple[OnAnswer, float]] = {}  # by chunk id, with when it was sent; oldest first
        self._sent_at = self._loop.time()
        # Only a "no" holds for other connections, since they may reach another program behind the same address.
        self._reads_metadata = False if self._sent_at < sender.lacks_metadata_until else None
        self._behind_probe: list[tuple[bytes, Packed, bytes]] = []  # the arguments of `_write`
        self._timer: asyncio.TimerHandle | None = None
        self.ready = asyncio.Event()
        self.closed = ""  # why

    @property
    def is_open(self) -> bool:
        return not self.closed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._check_times()
        if self.closed:  # by a stop, while it was connecting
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
                    if self.ready.is_set():
                        self._on_reply(values[start:at])
                    else:
                        self._on_greeting(values[start:at])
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
        if chunk_id in (READS_METADATA, LACKS_METADATA):
            self._on_probe_answered(chunk_id == READS_METADATA)
            return
        if chunk_id not in self._pending:
            raise PeerError("it could not deliver a frame" if chunk_id is None else "it acknowledged an unknown frame")
        on_answer, _ = self._pending.pop(chunk_id)
        on_answer(None)

    def _on_probe_answered(self, reads_metadata: bool) -> None:
        """The first answer decides."""
        if self._reads_metadata is None:
            self._reads_metadata = reads_metadata
            if not reads_metadata:
                self._sender.lacks_metadata_until = self._loop.time() + _REMEMBER_SECONDS
        frames, self._behind_probe = self._behind_probe, []
        for frame in frames:
            self._write(*frame)

    def send(self, tag: bytes, parts: list[Part], on_answer: OnAnswer) -> None:
        if self._transport is None or self._transport.is_closing():
            self.close()
            raise Failure(Fault.UNREACHABLE, self.closed)
        chunk_id, packed = b"%024x" % next(self._chunk_ids), joined(parts)
        if self._behind_probe:
            self._behind_probe.append((tag, packed, chunk_id))
        elif packed.has_metadata and self._reads_metadata is None:
            self._transport.writelines(write_probe(tag))
            self._behind_probe.append((tag, packed, chunk_id))
        else:
            self._write(tag, packed, chunk_id)
        self._sent_at = self._loop.time()
        self._pending[chunk_id] = on_answer, self._sent_at

    def _write(self, tag: bytes, packed: Packed, chunk_id: bytes) -> None:
        assert self._transport
        try:
            if packed.has_metadata and not self._reads_metadata:
                packed = with_metadata_as_fields(packed, payload_room(self._to.max_size, tag))
        except PeerError as error:
            self._loop.call_soon(self._refuse, chunk_id, Failure(Fault.TOO_LARGE, str(error)))
        else:
            self._transport.writelines(write_frame(tag, packed, chunk_id, self._to.compression))

    def _refuse(self, chunk_id: bytes, failure: Failure) -> None:
        if chunk_id in self._pending:
            on_answer, _ = self._pending.pop(chunk_id)
            on_answer(failure)

    def _check_times(self) -> None:
        now, timeout = self._loop.time(), self._to.timeout
        oldest = next((sent_at for _, sent_at in self._pending.values()), now)
        if now - oldest >= timeout.seconds:
            self.fail(Fault.DROPPED, f"no acknowledgement within to.timeout ({timeout})")
        elif not self._pending and now - self._sent_at >= _IDLE_SECONDS:
            self.close()
        elif not self.closed:
            self._timer = self._loop.call_later(min(timeout.seconds / 10, 1), self._check_times)

    def close(self) -> None:
        self.fail(Fault.UNREACHABLE, "the connection was closed")

    def fail(self, fault: Fault, cause: str) -> None:
        """Only the oldest frame can be to blame."""
        self.closed = self.closed or cause
        self.ready.set()
        if self._timer:
            self._timer.cancel()
        if self._transport:
            self._transport.abort()
        self._behind_probe = []
        pending, self._pending = self._pending, {}
        for on_answer, _ in pending.values():
            on_answer(Failure(fault, cause))
            fault = Fault.UNREACHABLE
