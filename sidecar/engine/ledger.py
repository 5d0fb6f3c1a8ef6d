"""A relay's output, from the rules to the next hop's acknowledgement: a queue for each tenant."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from sidecar import log
from sidecar.chunk import SECOND, Chunk, Codec, Packed
from sidecar.engine.flight import InFlight
from sidecar.engine.lane import Debt, Lane
from sidecar.errors import PeerError
from sidecar.kernel.types import TAG
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.store import Store

_PARCEL_BYTES = 700  # CPython's own overhead
_FRAME_BYTES = 128  # room for what a protocol wraps a payload in, apart from the tag
_SUSPECT = 3  # failures before a parcel is split
_CONVICTED = 5  # failures of one record, each after the next hop took others with its tag, before it is a dead letter
_ERRATIC_NS = 60 * SECOND  # no record is blamed for this long after the next hop took what it had failed on
_FREE_SPLITS, _SPLIT_EVERY_NS = 32, 10 * SECOND  # while nothing succeeds, so that an outage does not shred the queue
_SIT_OUT_NS, _LONGEST_SIT_OUT_NS = SECOND, 10 * SECOND


class Fault(Enum):
    UNREACHABLE = "unreachable"  # transport, authentication or overload: not the frame's fault
    DROPPED = "dropped"  # it took the frame and closed, or never answered: perhaps the frame's fault
    REFUSED = "refused"  # it says that the content is wrong
    PARTLY_REFUSED = "partly refused"  # it kept some records and refused others, without saying which


@dataclass(slots=True, eq=False)
class _Shipment:
    """One payload as it was queued. It is done when all the parcels that it was split into are."""

    debt: Debt
    parcels: int = 1
    item: Item | None = None  # its copy in the state folder


@dataclass(eq=False)
class _TagHistory:
    """What the next hop has done with one tenant's tag since it began to fail on it.

    Other tags prove nothing, since a next hop may route each to a buffer of its own.
    """

    accepted_ns: int
    accepted_bytes: int = 0
    splits: int = 0  # since it last accepted something


@dataclass(slots=True, order=True)
class _Parcel:
    order: tuple[int, ...]
    shipment: _Shipment = field(compare=False)
    tag: bytes = field(compare=False)
    packed: Packed = field(compare=False)  # its payload is empty while only the state folder has it
    size: int = field(compare=False)
    queued_ns: int = field(compare=False)
    strikes: int = field(default=0, compare=False)
    convictions: int = field(default=0, compare=False)
    history: _TagHistory | None = field(default=None, compare=False)
    accepted_before: int = field(default=0, compare=False)  # the history's bytes at its last conviction
    failed_alone: bool = field(default=False, compare=False)  # a frame of nothing else has failed
    isolated: bool = field(default=False, compare=False)  # it is a single record that keeps failing
    verdict: str = field(default="", compare=False)  # why it is a dead letter, if it must not be sent again
    done: bool = field(default=False, compare=False)


@dataclass(slots=True, eq=False)
class Queue:
    lane: Lane
    waiting: list[_Parcel] = field(default_factory=list)  # a heap
    parcels: int = 0  # waiting, in flight or sitting out
    size_bytes: int = 0
    moved_ns: int = 0  # when it was last empty or acknowledged
    histories: WeakValueDictionary[bytes, _TagHistory] | None = None  # by tag; each lives as long as its parcels
    isolated: int = 0  # of its parcels

    @property
    def blocking_bytes(self) -> int:
        """What counts against its tenant's share. Isolated records alone do not: only new output can judge them."""
        return self.size_bytes if self.parcels > self.isolated else 0


class Frame(NamedTuple):
    queue: Queue
    tag: bytes
    packed: Packed
    parcels: list[_Parcel]


class Ledger:
    def __init__(
        self, codec: Codec, flight: InFlight, store: Store | None, clock: Callable[[], int], max_bytes: int
    ) -> None:
        self.codec, self._flight, self._store, self._clock = codec, flight, store, clock
        self.max_bytes = max_bytes
        self.spool_after_ns: int | None = None
        self.queues: dict[Lane, Queue] = {}
        self.on_work: Callable[[Queue], None] = lambda queue: None
        self.balance: Callable[[list[Lane], int], None] = lambda lanes, now_ns: None  # the engine's
        self.successes = self.retries = self.dead_records = self.spooled = 0
        self._erratic_until_ns = 0
        self._orders = itertools.count()
        self._unspooled: deque[tuple[Queue, _Parcel]] = deque()  # oldest first; only when there is a store
        self._sitting_out: list[tuple[int, int, Queue, _Parcel]] = []  # a heap, by when each is tried again

    @property
    def isolated_records(self) -> int:
        return sum(queue.isolated for queue in self.queues.values())

    def put(self, lane: Lane, chunk: Chunk) -> None:
        """The lane's outlet."""
        for tag, part in chunk.split(TAG):
            for packed in self._fitted(part, self.max_bytes - _FRAME_BYTES - len(tag)):
                self._enqueue(lane, _Shipment(lane.owe()), tag, packed, len(packed.payload))

    def restore(self, lane: Lane, item: Item) -> None:
        """Queue output that the state folder has."""
        shipment = _Shipment(lane.owe(), item=item)
        lane.safe.close(shipment.debt.safe)
        self._enqueue(lane, shipment, item.label, Packed(b"", item.records, item.whole), item.size)

    def take(self, queue: Queue) -> Frame | None:
        """The queue's next frame. Adjacent output with one tag leaves as one, unless it has been failing."""
        parcels: list[_Parcel] = []
        payloads: list[bytes] = []
        room = 0
        while queue.waiting:
            parcel = queue.waiting[0]
            alone = parcel.packed.whole or parcel.strikes > 1
            if parcels and (alone or parcel.tag != parcels[0].tag or parcel.size > room):
                break
            heapq.heappop(queue.waiting)
            room = room if parcels else self.max_bytes - _FRAME_BYTES - len(parcel.tag)
            if not (payload := self._payload(queue, parcel)):
                continue
            if parcel.size > room:
                self._split_or_bury(queue, parcel, f"larger than to.max_size ({self.max_bytes})")
                continue
            parcels.append(parcel)
            payloads.append(payload)
            room -= parcel.size
            if alone:
                break
        if not parcels:
            return None
        count = sum(parcel.packed.records for parcel in parcels)
        return Frame(queue, parcels[0].tag, Packed(b"".join(payloads), count, parcels[0].packed.whole), parcels)

    def acknowledged(self, frame: Frame) -> None:
        self.successes += 1
        queue = frame.queue
        queue.moved_ns = now_ns = self._clock()
        if any(parcel.failed_alone for parcel in frame.parcels):
            self._erratic_until_ns = now_ns + _ERRATIC_NS
        if queue.histories and (history := queue.histories.get(frame.tag)):
            history.accepted_ns = now_ns
            history.accepted_bytes += len(frame.packed.payload)
            history.splits = history.splits if now_ns < self._erratic_until_ns else 0
        for parcel in frame.parcels:
            self._finish(queue, parcel)

    def failed(self, frame: Frame, fault: Fault, cause: str) -> bool:
        """Halving a frame that keeps failing finds the one record to blame, and lets the rest through.

        Returns True if the queue should back off, and False if its next frame may well succeed.
        """
        self.retries += 1
        queue, alone, back_off = frame.queue, len(frame.parcels) == 1, fault is not Fault.REFUSED
        for parcel in frame.parcels:
            if fault is not Fault.UNREACHABLE:
                parcel.strikes += _SUSPECT if fault is Fault.REFUSED else 1
                parcel.failed_alone |= alone and fault is Fault.DROPPED
            if fault is Fault.PARTLY_REFUSED:
                parcel.verdict = cause
                self._bury(queue, parcel, cause)
            elif fault is Fault.UNREACHABLE or not alone or parcel.strikes < _SUSPECT:
                self._retry(queue, parcel)
            elif fault is Fault.REFUSED:
                self._split_or_bury(queue, parcel, cause)
            else:
                back_off = not self._isolate(queue, parcel, cause)
        return back_off

    def _retry(self, queue: Queue, parcel: _Parcel, last: bool = False) -> None:
        if last:
            parcel.order = (next(self._orders),)
        heapq.heappush(queue.waiting, parcel)

    def _isolate(self, queue: Queue, parcel: _Parcel, cause: str) -> bool:
        """The next hop keeps failing on this parcel without saying why. It may hold a bad record, or the hop be full.

        A single record that fails goes to the state folder, so that its senders need not wait, and is tried again
        every few seconds. It becomes a dead letter only if it goes on failing while the hop reliably takes others.
        Returns False if the hop looks more like being overloaded.
        """
        now_ns = self._clock()
        if queue.histories is None:
            queue.histories = WeakValueDictionary()
        history = parcel.history = queue.histories.setdefault(parcel.tag, _TagHistory(now_ns))
        if not parcel.isolated:
            if history.splits >= _FREE_SPLITS + (now_ns - history.accepted_ns) // _SPLIT_EVERY_NS:
                self._retry(queue, parcel, last=True)
                return False
            history.splits += 1
            if self._split(queue, parcel):
                return now_ns >= self._erratic_until_ns
            parcel.isolated, parcel.accepted_before = True, history.accepted_bytes
            queue.isolated += 1
            log.warning(
                "the next hop keeps failing on one record; it is retried apart from the others",
                tenant=queue.lane.tenant,
                cause=cause,
            )
        if now_ns < self._erratic_until_ns:
            parcel.convictions, parcel.accepted_before = 0, history.accepted_bytes
        elif history.accepted_bytes - parcel.accepted_before >= parcel.size:
            parcel.convictions, parcel.accepted_before = parcel.convictions + 1, history.accepted_bytes
        if parcel.convictions >= _CONVICTED:
            self._bury(queue, parcel, f"{cause}, again and again while other output succeeded")
        else:
            self._spool(queue, parcel)
            self._sit_out(queue, parcel, min(max(now_ns - history.accepted_ns, _SIT_OUT_NS), _LONGEST_SIT_OUT_NS))
        return True

    def tick(self) -> None:
        now_ns = self._clock()
        while self._sitting_out and self._sitting_out[0][0] <= now_ns:
            *_, queue, parcel = heapq.heappop(self._sitting_out)
            if parcel.verdict:
                self._bury(queue, parcel, parcel.verdict)
            else:
                self._retry(queue, parcel, last=parcel.isolated)
                self.on_work(queue)
        if self.spool_after_ns is not None:
            self.spool(now_ns - self.spool_after_ns)

    def spool(self, queued_by_ns: int) -> None:
        """Put what was queued by then in the state folder, as far as there is room. It stays queued."""
        while self._store and self._unspooled and self._unspooled[0][1].queued_ns <= queued_by_ns:
            if not self._spool(*self._unspooled[0]):
                log.warning("the state folder is full, so output is not spooled and senders are pushed back")
                return
            self._unspooled.popleft()

    def _spool(self, queue: Queue, parcel: _Parcel) -> bool:
        """False if there is no room for it."""
        shipment = parcel.shipment
        if parcel.done or shipment.item:
            return True
        if not (self._store and self._store.has_room(parcel.size)):
            return False
        shipment.item = self._store.put(self._item(Kind.QUEUED, queue, parcel), parcel.packed.payload)
        self._store.then(partial(queue.lane.safe.close, shipment.debt.safe))
        self._charge(queue, -parcel.size)
        parcel.packed = parcel.packed._replace(payload=b"")
        self.spooled += 1
        return True

    def unstored_records(self) -> int:
        """Of the output that is not in flight, what only memory has."""
        parcels = [parcel for queue in self.queues.values() for parcel in queue.waiting]
        parcels += [parcel for *_, parcel in self._sitting_out]
        return sum(parcel.packed.records for parcel in parcels if parcel.shipment.debt.safe.place)

    def _fitted(self, chunk: Chunk, max_bytes: int) -> Iterator[Packed]:
        packed = self.codec.pack(chunk)
        if len(packed.payload) <= max_bytes or len(chunk) == 1:
            yield packed
            return
        step = -(-len(chunk) // (len(packed.payload) // max(max_bytes, 1) + 1))
        del packed
        for start in range(0, len(chunk), step):
            yield from self._fitted(chunk.slice(start, start + step), max_bytes)

    def _enqueue(self, lane: Lane, shipment: _Shipment, tag: bytes, packed: Packed, size: int) -> None:
        now_ns = self._clock()
        queue = self.queues.get(lane) or self.queues.setdefault(lane, Queue(lane, moved_ns=now_ns))
        self._add(queue, _Parcel((next(self._orders),), shipment, tag, packed, size, now_ns))
        self.on_work(queue)

    def _add(self, queue: Queue, parcel: _Parcel) -> None:
        heapq.heappush(queue.waiting, parcel)
        queue.parcels += 1
        self._charge(queue, _PARCEL_BYTES + len(parcel.packed.payload))
        if self._store and parcel.shipment.item is None:
            self._unspooled.append((queue, parcel))

    def _charge(self, queue: Queue, size_bytes: int) -> None:
        queue.size_bytes += size_bytes
        self._flight.queued_bytes += size_bytes
        if size_bytes < 0:
            self._flight.on_change()

    def _payload(self, queue: Queue, parcel: _Parcel) -> bytes:
        """Empty if the stored copy cannot be read. The parcel then sits out or, if the copy is damaged, is given up.

        A damaged copy stays in the folder, for a person to look at.
        """
        item = parcel.shipment.item
        if parcel.packed.payload or not (self._store and item):
            return parcel.packed.payload
        try:
            return self._repacked(parcel, self._store.read(item))
        except Unavailable as error:
            log.error("cannot read the state folder; trying again", cause=error)
            self._sit_out(queue, parcel)
            return b""
        except StateError as error:
            log.error("spooled output is lost", cause=error, tenant=queue.lane.tenant, records=item.records)
            parcel.shipment.item = None
            self._forget(queue.lane)
            self._finish(queue, parcel)
            return b""

    def _repacked(self, parcel: _Parcel, payload: bytes) -> bytes:
        """Stored output may have been packed under other options, such as another `to.entries`."""
        if parcel.packed.whole:
            return payload
        try:
            packed = self.codec.pack(self.codec.unpack(payload, parcel.tag))
        except PeerError:  # a rule made it deeper than any reader takes
            return payload
        parcel.packed = parcel.packed._replace(records=packed.records)
        return packed.payload

    def _forget(self, lane: Lane) -> None:
        lane.forget(now_ns := self._clock())
        self.balance([lane], now_ns)  # the summaries that it let go may have made a later rule grow

    def _finish(self, queue: Queue, parcel: _Parcel) -> None:
        shipment, parcel.done, parcel.history = parcel.shipment, True, None
        queue.isolated -= parcel.isolated
        self._charge(queue, -_PARCEL_BYTES - len(parcel.packed.payload))
        parcel.packed = parcel.packed._replace(payload=b"")
        while self._unspooled and self._unspooled[0][1].done:
            self._unspooled.popleft()
        if len(self._unspooled) > 1000 + 2 * self._flight.queued_bytes // _PARCEL_BYTES:  # a blocked one is in front
            self._unspooled = deque(pair for pair in self._unspooled if not pair[1].done)
        queue.parcels -= 1
        if not queue.parcels:
            del self.queues[queue.lane]
        shipment.parcels -= 1
        if not shipment.parcels:
            if self._store and shipment.item:
                self._store.delete(shipment.item)
            queue.lane.pay(shipment.debt)

    def _split(self, queue: Queue, parcel: _Parcel) -> bool:
        """False if it is a single record."""
        if parcel.packed.whole:
            return False
        if not (payload := self._payload(queue, parcel)):
            return True
        try:
            chunk = self.codec.unpack(payload, parcel.tag)
        except PeerError:  # a rule made it deeper than any reader takes
            return False
        if len(chunk) < 2:
            return False
        halves = [
            self.codec.pack(half)
            for half in (chunk.slice(0, len(chunk) // 2), chunk.slice(len(chunk) // 2, len(chunk)))
        ]
        # Halves of stored output share its stored copy. Others get their own, each owed in the original's place.
        parent = parcel.shipment
        for index, packed in enumerate(halves):
            half = _Parcel((*parcel.order, index), parent, parcel.tag, packed, len(packed.payload), parcel.queued_ns)
            half.strikes, half.history = min(parcel.strikes, _SUSPECT - 1), parcel.history
            half.accepted_before = parcel.history.accepted_bytes if parcel.history else 0
            if parent.item:
                parent.parcels += 1
            else:
                half.shipment = _Shipment(queue.lane.share(parent.debt))
            self._add(queue, half)
        self._finish(queue, parcel)
        return True

    def _split_or_bury(self, queue: Queue, parcel: _Parcel, cause: str) -> None:
        if not self._split(queue, parcel):
            self._bury(queue, parcel, cause)

    def _sit_out(self, queue: Queue, parcel: _Parcel, delay_ns: int = _SIT_OUT_NS) -> None:
        """Later output goes ahead, though its senders still wait for this."""
        heapq.heappush(self._sitting_out, (self._clock() + delay_ns, next(self._orders), queue, parcel))

    def _bury(self, queue: Queue, parcel: _Parcel, cause: str) -> None:
        """With no room for it, it sits out and is tried again: the next hop or the folder may have been mended."""
        lane = queue.lane
        if not (self._store and self._store.has_room_for_letter(parcel.size)):
            way_out = "raise state.max_size or clear dead letters" if self._store else "set state.dir"
            log.error(
                "a dead letter cannot be stored, so its tenant is pushed back",
                tenant=lane.tenant,
                cause=cause,
                way_out=way_out,
            )
            self._sit_out(queue, parcel)
        elif payload := self._payload(queue, parcel):
            log.error("output became a dead letter", tenant=lane.tenant, listener=lane.listener, cause=cause)
            self.dead_records += parcel.packed.records
            self._store.put(self._item(Kind.DEAD, queue, parcel, cause), payload)
            self._forget(lane)
            self._store.then(partial(self._finish, queue, parcel))

    @staticmethod
    def _item(kind: Kind, queue: Queue, parcel: _Parcel, note: str = "") -> Item:
        lane, packed = queue.lane, parcel.packed
        return Item(kind, lane.listener, lane.tenant, parcel.tag, packed.records, packed.whole, note)
