"""Sends recalled records to their listeners' next hops, with no rules in between."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sidecar.chunk import Chunk, Codec, Packed
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.config.options import Config
from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.fragments import pack_within, payload_room
from sidecar.errors import PeerError, SidecarError
from sidecar.kernel.types import TAG
from sidecar.net import outputs
from sidecar.net.outputs.sender import Sender, send_once
from sidecar.offline.recall.events import Found
from sidecar.wire.bridge import Bridge

_ROUND_BYTES = 8 << 20  # after a failure, at most about this much is sent a second time
_PAUSES = (0.2, 0.5, 1, 2, 4)
_LONGEST_PAUSE = 60


class _Route(NamedTuple):
    to: OutputOptions
    codec: Codec
    bridge: Bridge | None
    sender: Sender
    slots: asyncio.Semaphore


def _rounds(found: Iterable[Found]) -> Iterator[list[tuple[Found, Chunk]]]:
    gathered, size_bytes = [], 0
    for each in found:
        gathered.append((each, chunk := each.batch.records(each.mask)))
        size_bytes += chunk.size() + 100 * len(chunk) + len(each.batch.record)
        if size_bytes >= _ROUND_BYTES:
            yield gathered
            gathered, size_bytes = [], 0
    if gathered:
        yield gathered


class Backfill:
    def __init__(self, config: Config) -> None:
        self._relays = {name: each for name, each in config.listen.enabled().items() if isinstance(each, RelayOptions)}
        if not self._relays:
            raise SidecarError("--send needs a next hop, but no listener in the configuration has `to`")
        self._routes: dict[str, _Route] = {}  # by the protocol that records arrived in
        self.sent = self.refused = 0

    async def send(self, found: Iterable[Found], on_delivered: Callable[[list[Found]], None]) -> None:
        """Raises Failure if a next hop keeps failing."""
        try:
            for gathered in _rounds(found):
                chunks: dict[tuple[str, str], list[Chunk]] = {}
                for each, chunk in gathered:
                    chunks.setdefault((each.batch.listener, each.batch.tenant), []).append(chunk)
                sending = [
                    self._send_part(self._route_for(listener), tenant, tag, part)
                    for (listener, tenant), parts in chunks.items()
                    for tag, part in Chunk.merge(parts).split(TAG)
                ]
                await asyncio.gather(*sending)
                on_delivered([each for each, _ in gathered])
        finally:
            for route in self._routes.values():
                await route.sender.close()

    def _route_for(self, listener: str) -> _Route:
        """Records whose listener has no next hop, such as those of `sidecar run`, go to the first one that there is."""
        name = listener if listener in ("vector", "otlp") else "forward"
        if name not in self._routes:
            to = outputs.next_hop(relay := self._relays.get(name) or next(iter(self._relays.values())))
            sender, slots = outputs.connect(name, to, lambda: relay), asyncio.Semaphore(to.max_connections)
            self._routes[name] = _Route(to, outputs.codec(name, to), outputs.bridge(name, to), sender, slots)
        return self._routes[name]

    async def _send_part(self, route: _Route, tenant: str, tag: bytes, chunk: Chunk) -> None:
        async with route.slots:
            for packed in pack_within(route.codec, chunk, payload_room(route.to.max_size, tag)):
                await self._send_frame(route, tenant, tag, packed)

    async def _send_frame(self, route: _Route, tenant: str, tag: bytes, packed: Packed) -> None:
        """A frame that is refused is halved, so that one bad record does not keep the others out."""
        chunk, frame_tag = route.codec.unpack(packed.payload, tag), route.bridge.tag(tag) if route.bridge else tag
        try:
            if route.bridge:
                packed = route.bridge.convert(packed, tag, time.time_ns(), payload_room(route.to.max_size, frame_tag))
        except PeerError as error:
            failure: Failure | None = Failure(Fault.REFUSED, str(error))
        else:
            failure = await self._try(route.sender, tenant, frame_tag, packed)
        if failure is None:
            self.sent += len(chunk)
        elif failure.fault is Fault.PARTLY_REFUSED or len(chunk) == 1:
            self.refused += len(chunk)
        else:
            for half in (chunk.slice(0, len(chunk) // 2), chunk.slice(len(chunk) // 2, len(chunk))):
                await self._send_frame(route, tenant, tag, route.codec.pack(half))

    @staticmethod
    async def _try(sender: Sender, tenant: str, tag: bytes, packed: Packed) -> Failure | None:
        """Returns a refusal, which is not worth another try."""
        pauses = iter(_PAUSES)
        while True:
            try:
                with contextlib.closing(await sender.connect()) as link:
                    if answer := await send_once(link, tag, [(tenant, packed)]):
                        raise answer
                return None
            except Failure as failure:
                if failure.fault in (Fault.REFUSED, Fault.TOO_LARGE, Fault.PARTLY_REFUSED):
                    return failure
                if (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(max(pause, min(failure.retry_after_seconds, _LONGEST_PAUSE)))
