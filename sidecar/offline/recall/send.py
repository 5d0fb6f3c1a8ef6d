"""Sends recalled records to their listeners' next hops, with no rules in between."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from sidecar.chunk import Chunk, Codec, Packed
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.config.options import Config
from sidecar.delivery.fragments import Fault
from sidecar.delivery.send_queue import pack_within
from sidecar.errors import SidecarError
from sidecar.kernel.types import TAG
from sidecar.net import outputs
from sidecar.net.outputs.sender import Failure, Sender
from sidecar.offline.recall.search import Found

_ROUND_BYTES = 8 << 20  # after a failure, at most about this much is sent a second time
_PAUSES = (0.2, 0.5, 1, 2, 4)
_LONGEST_PAUSE = 60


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
        self._hops: dict[str, tuple[OutputOptions, Sender, asyncio.Semaphore]] = {}
        self.sent = self.refused = 0

    async def send(self, found: Iterable[Found], on_delivered: Callable[[list[Found]], None]) -> None:
        """Raises Failure if a next hop keeps failing."""
        try:
            for gathered in _rounds(found):
                chunks: dict[tuple[str, str], list[Chunk]] = {}
                for each, chunk in gathered:
                    chunks.setdefault((each.batch.listener, each.batch.tenant), []).append(chunk)
                sending = [
                    self._send_part(self._relay_for(listener), tenant, tag, part)
                    for (listener, tenant), parts in chunks.items()
                    for tag, part in Chunk.merge(parts).split(TAG)
                ]
                await asyncio.gather(*sending)
                on_delivered([each for each, _ in gathered])
        finally:
            for _, sender, _ in self._hops.values():
                await sender.close()

    def _relay_for(self, listener: str) -> str:
        """The records of `Process` and of `sidecar run` have no next hop of their own."""
        name = listener if listener in ("vector", "otlp") else "forward"
        if name not in self._relays:
            raise SidecarError(f"some records can only be sent to listen.{name}.to, which is not configured")
        if name not in self._hops:
            to = outputs.next_hop(relay := self._relays[name])
            self._hops[name] = to, outputs.connect(name, to, lambda: relay), asyncio.Semaphore(to.max_connections)
        return name

    async def _send_part(self, relay: str, tenant: str, tag: bytes, chunk: Chunk) -> None:
        to, _, slots = self._hops[relay]
        codec = outputs.codec(relay, to)
        async with slots:
            for packed in pack_within(codec, chunk, to.max_size, tag):
                await self._send_frame(relay, codec, tenant, tag, packed)

    async def _send_frame(self, relay: str, codec: Codec, tenant: str, tag: bytes, packed: Packed) -> None:
        """A frame that is refused is halved, so that one bad record does not keep the others out."""
        chunk = codec.unpack(packed.payload, tag)
        failure = await self._try(self._hops[relay][1], tenant, tag, packed)
        if failure is None:
            self.sent += len(chunk)
        elif failure.fault is Fault.PARTLY_REFUSED or len(chunk) == 1:
            self.refused += len(chunk)
        else:
            for half in (chunk.slice(0, len(chunk) // 2), chunk.slice(len(chunk) // 2, len(chunk))):
                await self._send_frame(relay, codec, tenant, tag, codec.pack(half))

    @staticmethod
    async def _try(sender: Sender, tenant: str, tag: bytes, packed: Packed) -> Failure | None:
        """Returns a refusal, which is not worth another try."""
        pauses = iter(_PAUSES)
        while True:
            try:
                async with sender.link() as send:
                    await send(tenant, tag, packed)
                return None
            except Failure as failure:
                if failure.fault in (Fault.REFUSED, Fault.PARTLY_REFUSED):
                    return failure
                if (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(max(pause, min(failure.retry_after_seconds, _LONGEST_PAUSE)))
