"""Sends recalled records to their listeners' next hops, with no rules in between."""

import asyncio
import contextlib
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sidecar.chunk import Chunk, Codec, Packed, pack
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.config.options import DEFAULT_MAX_AGE, Config
from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.fragments import pack_within, payload_room
from sidecar.errors import PeerError, SidecarError
from sidecar.kernel.types import TAG
from sidecar.net import outputs
from sidecar.net.outputs.sender import Sender, send_once
from sidecar.offline.recall.events import Found
from sidecar.offline.recall.sent import Key, SentRecords
from sidecar.wire.bridge import Bridge

_ROUND_BYTES = 8 << 20  # after a failure, at most about this much is sent a second time
_PAUSES = (0.2, 0.5, 1, 2, 4)
_LONGEST_PAUSE = 60
_WEIGHT = b"dedup", b"count"
_TOO_OLD = re.compile("too far behind|too old|out of order")  # as Loki says it

_Chunks = dict[tuple[str, str], list[Chunk]]  # by listener and tenant
_Keys = dict[int | None, list[Key]]  # by their records' times

Proxy = Callable[[str, str], Sender]
"""Gives a way to a next hop on the servers' loopback. It takes the listener's name, and the records' protocol."""


class _Route(NamedTuple):
    to: OutputOptions
    codec: Codec
    bridge: Bridge | None
    sender: Sender
    slots: asyncio.Semaphore


@dataclass
class Sent:
    sent: int = 0
    already: int = 0  # an earlier command had sent these
    refused: int = 0  # where the next hop does not say which it refused, all that went with them
    too_old: int = 0  # a part of `refused`
    failure: str = ""  # why it stopped early

    def refusal(self) -> str:
        if not self.refused:
            return ""
        why = ", as too old; you can still read them without sending them" if self.too_old else ""
        return f"the next hop refused {self.refused:,} records, or some of them{why}"


def _relays(config: Config) -> dict[str, RelayOptions]:
    relays = {name: each for name, each in config.listen.enabled().items() if isinstance(each, RelayOptions)}
    if not relays:
        raise SidecarError("--send needs a next hop, but no listener in the configuration has `to`")
    return relays


def sent_records(config: Config, root: Path | None = None) -> SentRecords:
    """What has been sent is noted in `root`, or else in `retain.dir`."""
    hops = [str(outputs.next_hop(each).address) for each in _relays(config).values()]
    max_age_ns = config.retain.max_age if config.retain else DEFAULT_MAX_AGE
    return SentRecords(root or (config.retain.folder if config.retain else None), hops, max_age_ns)


def send(found: Iterable[Found], config: Config, records: SentRecords, proxy: Proxy | None = None) -> Sent:
    """Each record gets a weight of 0, since a summary has counted it."""
    backfill = _Backfill(config, proxy)
    try:
        asyncio.run(backfill.send(found, records))
    except Failure as failure:
        backfill.outcome.failure = f"the next hop keeps failing: {failure}"
    except sqlite3.Error as error:
        backfill.outcome.failure = f"cannot note what was sent in {records.path}: {error}"
    except KeyboardInterrupt:
        backfill.outcome.failure = "interrupted"
    return backfill.outcome


class _Backfill:
    def __init__(self, config: Config, proxy: Proxy | None) -> None:
        self._relays, self._proxy = _relays(config), proxy
        self._routes: dict[str, _Route] = {}  # by the protocol that records arrived in
        self._refused = Counter[int | None]()  # the times of this round's records that are known to be refused
        self.outcome = Sent()

    async def send(self, found: Iterable[Found], records: SentRecords) -> None:
        """Raises Failure if a next hop keeps failing."""
        try:
            for chunks, keys in self._rounds(found, records):
                sending = [
                    self._send_part(self._route_for(listener), tenant, tag, part)
                    for (listener, tenant), parts in chunks.items()
                    for tag, part in Chunk.merge(parts).split(TAG)
                ]
                await asyncio.gather(*sending)
                # A refused record may be tried again, unless it shares its time with one that was taken.
                records.add(key for time_ns, own in keys.items() if self._refused[time_ns] < len(own) for key in own)
                self._refused.clear()
        finally:
            for route in self._routes.values():
                await route.sender.close()

    def _rounds(self, found: Iterable[Found], records: SentRecords) -> Iterator[tuple[_Chunks, _Keys]]:
        chunks: _Chunks = {}
        keys: _Keys = {}
        size_bytes = 0
        for batch, mask, *_ in found:
            chunk, unsent = records.unsent(batch.tenant, batch.records(mask))
            self.outcome.already += mask.count(1) - len(unsent)
            if unsent:
                for record, key in zip(chunk.records(), unsent, strict=True):
                    keys.setdefault(record.time_ns, []).append(key)
                chunk, _ = chunk.write(_WEIGHT, [pack(0)] * len(chunk))
                chunks.setdefault((batch.listener, batch.tenant), []).append(chunk)
                size_bytes += chunk.size() + 200 * len(chunk)
            if size_bytes >= _ROUND_BYTES:
                yield chunks, keys
                chunks, keys, size_bytes = {}, {}, 0
        yield chunks, keys

    def _route_for(self, listener: str) -> _Route:
        """Records whose listener has no next hop, such as those of `sidecar run`, go to the first one that there is."""
        name = listener if listener in ("vector", "otlp") else "forward"
        if name not in self._routes:
            owner = name if name in self._relays else next(iter(self._relays))
            to = outputs.next_hop(relay := self._relays[owner])
            if self._proxy and relay.to != "stdout" and to.address.is_local:
                sender, slots = self._proxy(owner, name), asyncio.Semaphore(1)
            else:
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
            self.outcome.sent += len(chunk)
        elif failure.fault is Fault.PARTLY_REFUSED or len(chunk) == 1:
            refused_part = chunk.take(failure.refused(chunk)) if failure.refused else chunk
            if failure.refused or len(chunk) == 1:
                self._refused.update(record.time_ns for record in refused_part.records())
            refused = len(refused_part)
            self.outcome.sent += len(chunk) - refused
            self.outcome.refused += refused
            self.outcome.too_old += refused if _TOO_OLD.search(failure.cause) else 0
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
