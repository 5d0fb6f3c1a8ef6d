"""The output of a relay. It keeps each tenant's records until the next hop acknowledges them.

It also decides what is retried, what is spooled to the state folder, and what becomes a dead letter.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakSet

from sidecar import log
from sidecar.chunk import Chunk, Codec, Packed, inverted
from sidecar.delivery.acks import PendingAck, TrackedOutput
from sidecar.delivery.fragments import Fault, Fragment, Frame, QueuedPayload, TenantQueue
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.engine import Clock, Engine
from sidecar.engine.pipeline import Pipeline
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE, TAG
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.store import Store
from sidecar.times import SECOND
from sidecar.wire.bridge import Bridge

_FRAGMENT_BYTES = 700  # CPython's own overhead
_FRAME_BYTES = 128  # room for what a protocol wraps a payload in, apart from the tag
_MOST_COPIED_BYTES = 32 << 20
_FAILURES_TO_SPLIT, _ISOLATED_FAILURES_TO_GIVE_UP = 3, 5
_ERRATIC_NS = 60 * SECOND  # no record is blamed for this long after the next hop took something that it had failed on
_FINISHED = Packed(b"", 0)
_DEFER_NS, _LONGEST_DEFER_NS = SECOND, 10 * SECOND
_PROMPT_NS = SECOND // 20  # a next hop that answers within this makes spooling needless


def payload_room(max_bytes: int, tag: bytes) -> int:
    return max(max_bytes - _FRAME_BYTES - len(tag), 0)


def _is_indivisible(chunk: Chunk, room: int) -> bool:
    """One record, or the records of one resource that is too large to copy into each of their parts."""
    if len(chunk) < 2:
        return True
    origin = chunk.record(0).origin
    shared_bytes = max(len(origin.context), len(origin.group) + len(origin.subgroup))
    return shared_bytes > room // 8 and shared_bytes * len(chunk) > _MOST_COPIED_BYTES and len(chunk.runs()) == 1


def pack_within(codec: Codec, chunk: Chunk, max_bytes: int, tag: bytes) -> Iterator[Packed]:
    """Payloads for frames of at most `max_bytes`. Only what is indivisible can make a larger one."""
    packed, room = codec.pack(chunk), payload_room(max_bytes, tag)
    if len(packed.payload) <= room or _is_indivisible(chunk, room):
        yield packed
        return
    step = -(-len(chunk) // (len(packed.payload) // max(room, 1) + 1))
    del packed
    for start in range(0, len(chunk), step):
        yield from pack_within(codec, chunk.slice(start, start + step), max_bytes, tag)


class SendQueue(TrackedOutput):
    def __init__(self, listener: str, codec: Codec, engine: Engine, memory: MemoryBudget, clock: Clock) -> None:
        super().__init__()
        self._listener, self._codec, self._engine, self._memory, self._clock = listener, codec, engine, memory, clock
        self._store = engine.services.store
        self.max_bytes = 0  # of a frame
        self.bridge: Bridge | None = None  # if the next hop speaks another protocol
        self.spool_after_ns: int | None = None
        self.queues: dict[Pipeline, TenantQueue] = {}
        self.on_work: Callable[[TenantQueue], None] = lambda queue: None
        self.sole_copies: WeakSet[Pipeline] = WeakSet()  # those with a sender that asks for no acknowledgements
        self.reachable = True  # the last attempt reached the next hop
        self.successes = self.retries = self.dead_records = self.spooled = 0
        self._erratic_until_ns = 0
        self._orders = itertools.count()
        self._unspooled: deque[tuple[TenantQueue, Fragment]] = deque()  # oldest first; only when there is a store
        self._deferred: list[tuple[int, int, TenantQueue, Fragment]] = []  # a heap, by when each is tried again
        self._resending: set[int] = set()  # the ids of dead letters that are queued again

    @property
    def isolated_records(self) -> int:
        return sum(queue.isolated for queue in self.queues.values())

    def write(self, pipeline: Pipeline, chunk: Chunk) -> None:
        self._write(pipeline, chunk, None)

    def write_unretained(self, pipeline: Pipeline, chunk: Chunk, ack: PendingAck) -> None:
        self._write(pipeline, chunk, ack)

    def _write(self, pipeline: Pipeline, chunk: Chunk, ack: PendingAck | None) -> None:
        try:
            for tag, part in chunk.split(TAG):
                for packed in self._pack(part, tag):
                    queued = QueuedPayload(ack.split() if ack else self.track(pipeline))
                    self._enqueue(pipeline, queued, tag, packed, len(packed.payload))
        except Exception as error:
            self.block(pipeline, error)
            if ack:
                ack.split()

    def _pack(self, chunk: Chunk, tag: bytes) -> Iterator[Packed]:
        if self.bridge and 1 in (others := chunk.flagged(OPAQUE)):  # they become one dead letter, apart from the logs
            yield self._codec.pack(chunk.take(others))._replace(whole=True)
            chunk = chunk.take(inverted(others))
        if chunk:
            yield from pack_within(self._codec, chunk, self.max_bytes, tag)

    def has_room(self, pipeline: Pipeline) -> bool:
        queue = self.queues.get(pipeline)
        return not self._memory.over_share(queue.blocking_bytes if queue else 0)

    def load(self, store: Store, now_ns: int) -> bool:
        self._enqueue_stored(store.items(Kind.QUEUED))
        return True

    def save(self, store: Store, now_ns: int) -> bool:
        self.spool(now_ns)
        return True

    def resend(self, asked: list[Item]) -> None:
        """`asked` are all the dead letters that are marked to be sent again, including those already queued."""
        if asked:
            self._enqueue_stored(item for item in asked if item.id not in self._resending)
            self._resending = {item.id for item in asked}

    def _enqueue_stored(self, items: Iterable[Item]) -> None:
        for item in (item for item in items if item.listener == self._listener):
            pipeline = self._engine.pipeline(item.listener, item.tenant, self._clock())
            queued = QueuedPayload(self.track(pipeline), item=item)
            queued.ack.stored()
            self._enqueue(pipeline, queued, item.label, Packed(b"", item.records, item.whole), item.size)

    def next_hop_tag(self, tag: bytes) -> bytes:
        return self.bridge.tag(tag) if self.bridge else tag

    def take(self, queue: TenantQueue) -> Frame | None:
        """The queue's next frame. Adjacent output with one tag leaves as one, unless it has been failing."""
        fragments: list[Fragment] = []
        parts: list[Packed] = []
        tag, room = b"", 0
        while queue.waiting:
            fragment = queue.waiting[0]
            alone = fragment.packed.whole or fragment.failures > 1
            own_tag = self.next_hop_tag(fragment.tag)
            if fragments and (alone or own_tag != tag or fragment.size > room):
                break
            heapq.heappop(queue.waiting)
            tag, room = own_tag, room if fragments else payload_room(self.max_bytes, own_tag)
            if not (payload := self._payload(queue, fragment)):
                continue
            try:
                parts.append(self._for_next_hop(fragment, payload, room))
            except PeerError as error:
                if fragments:  # it may fit a frame of its own
                    self._retry(queue, fragment)
                    break
                self._split_or_dead_letter(queue, fragment, str(error))
                continue
            fragments.append(fragment)
            room -= len(parts[-1].payload)
            if alone:
                break
        if len(fragments) < 2:
            return Frame(queue, tag, parts[0], fragments) if fragments else None
        packed = Packed(b"".join(part.payload for part in parts), sum(part.records for part in parts), parts[0].whole)
        return Frame(queue, tag, packed, fragments)

    def _for_next_hop(self, fragment: Fragment, payload: bytes, room: int) -> Packed:
        packed = Packed(payload, fragment.packed.records, fragment.packed.whole)
        if self.bridge:
            return self.bridge.convert(packed, fragment.tag, fragment.queued_ns, room)
        if fragment.size > room:
            raise PeerError(f"larger than to.max_size ({self.max_bytes})")
        return packed

    def acknowledged(self, frame: Frame) -> None:
        self.successes += 1
        queue = frame.queue
        queue.moved_ns = now_ns = self._clock()
        for fragment in frame.fragments:
            if fragment.failed_alone:
                self._erratic_until_ns = now_ns + _ERRATIC_NS
        for fragment in frame.fragments:
            if queue.histories and (history := queue.histories.get(fragment.tag)):
                history.accepted_ns = now_ns
                history.accepted_bytes += fragment.size
                history.splits = history.splits if now_ns < self._erratic_until_ns else 0
            self._finish(queue, fragment)

    def failed(self, frame: Frame, fault: Fault, cause: str) -> bool:
        """Halving a frame that keeps failing finds the one record to blame, and lets the rest through.

        Returns True if the queue should back off, and False if its next frame may well succeed.
        """
        self.retries += 1
        queue, alone, back_off = frame.queue, len(frame.fragments) == 1, fault is not Fault.REFUSED
        for fragment in frame.fragments:
            if fault is not Fault.UNREACHABLE:
                fragment.failures += _FAILURES_TO_SPLIT if fault is Fault.REFUSED else 1
                fragment.failed_alone |= alone and fault is Fault.DROPPED
            if fault is Fault.PARTLY_REFUSED:
                fragment.dead_letter_cause = cause
                self._dead_letter(queue, fragment, cause)
            elif fault is Fault.UNREACHABLE or not alone or fragment.failures < _FAILURES_TO_SPLIT:
                self._retry(queue, fragment)
            elif fault is Fault.REFUSED:
                self._split_or_dead_letter(queue, fragment, cause)
            else:
                back_off = not self._isolate(queue, fragment, cause)
        return back_off

    def _retry(self, queue: TenantQueue, fragment: Fragment, last: bool = False) -> None:
        if last:
            fragment.order = (next(self._orders),)
        heapq.heappush(queue.waiting, fragment)

    def _isolate(self, queue: TenantQueue, fragment: Fragment, cause: str) -> bool:
        """The next hop keeps failing on this fragment without saying why. Either a record is bad, or the hop is full.

        A single record that fails goes to the state folder, so that its senders need not wait, and is tried again
        every few seconds. It becomes a dead letter only if it goes on failing while the hop reliably takes others.
        Returns False if the hop looks more like being overloaded.
        """
        now_ns = self._clock()
        history = fragment.history = queue.history_of(fragment.tag, now_ns)
        if not fragment.isolated:
            if not history.may_split(now_ns):
                self._retry(queue, fragment, last=True)
                return False
            history.splits += 1
            if self._split(queue, fragment):
                return now_ns >= self._erratic_until_ns
            fragment.isolated, fragment.accepted_before = True, history.accepted_bytes
            queue.isolated += 1
            log.warning(
                "the next hop keeps failing on one record; it is retried apart from the others",
                tenant=queue.pipeline.tenant,
                cause=cause,
            )
        fragment.count_isolated_failure(history, now_ns < self._erratic_until_ns)
        if fragment.isolated_failures >= _ISOLATED_FAILURES_TO_GIVE_UP:
            self._dead_letter(queue, fragment, f"{cause}, again and again while other output succeeded")
        else:
            self._spool(queue, fragment)
            self._defer(queue, fragment, min(max(now_ns - history.accepted_ns, _DEFER_NS), _LONGEST_DEFER_NS))
        return True

    def tick(self) -> None:
        now_ns = self._clock()
        while self._deferred and self._deferred[0][0] <= now_ns:
            *_, queue, fragment = heapq.heappop(self._deferred)
            if fragment.dead_letter_cause:
                self._dead_letter(queue, fragment, fragment.dead_letter_cause)
            else:
                self._retry(queue, fragment, last=fragment.isolated)
                self.on_work(queue)
        if self.spool_after_ns is not None:
            self.spool(now_ns - self.spool_after_ns)
        if not all(map(self.is_safe, self.sole_copies)):
            self._spool_sole_copies(now_ns - _PROMPT_NS)

    def _spool_sole_copies(self, queued_by_ns: int) -> None:
        for queue, fragment in self._unspooled:
            if fragment.queued.item or fragment.queued_ns > queued_by_ns or queue.pipeline not in self.sole_copies:
                continue
            if not self._spool(queue, fragment):
                log.warning("the state folder is full, so a crash would lose records that no sender will send again")
                return

    def spool(self, queued_by_ns: int) -> None:
        """Put what was queued by then in the state folder, as far as there is room. It stays queued."""
        while self._store and self._unspooled and self._unspooled[0][1].queued_ns <= queued_by_ns:
            if not self._spool(*self._unspooled[0]):
                log.warning("the state folder is full, so output is not spooled and senders are pushed back")
                return
            self._unspooled.popleft()

    def _spool(self, queue: TenantQueue, fragment: Fragment) -> bool:
        """False if there is no room for it."""
        queued = fragment.queued
        if fragment.done or queued.item:
            return True
        if not (self._store and self._store.has_room(fragment.size)):
            return False
        queued.item = self._store.put(self._item(Kind.QUEUED, queue, fragment), fragment.packed.payload)
        self._store.then(queued.ack.stored)
        self._charge(queue, -fragment.size)
        fragment.packed = fragment.packed._replace(payload=b"")
        self.spooled += 1
        return True

    def unstored_records(self) -> int:
        """How many of the records that are not in flight are only in memory."""
        fragments = [fragment for queue in self.queues.values() for fragment in queue.waiting]
        fragments += [fragment for *_, fragment in self._deferred]
        return sum(fragment.packed.records for fragment in fragments if fragment.queued.ack.safe.place)

    def _enqueue(self, pipeline: Pipeline, queued: QueuedPayload, tag: bytes, packed: Packed, size: int) -> None:
        now_ns = self._clock()
        queue = self.queues.get(pipeline) or self.queues.setdefault(pipeline, TenantQueue(pipeline, now_ns))
        is_next = queue.size_bytes == queue.fragments * _FRAGMENT_BYTES  # all before it are spooled, so order is kept
        self._add(queue, fragment := Fragment((next(self._orders),), queued, tag, packed, size, now_ns))
        if is_next and not self.reachable and pipeline in self.sole_copies:
            self._spool(queue, fragment)
        self.on_work(queue)

    def _add(self, queue: TenantQueue, fragment: Fragment) -> None:
        heapq.heappush(queue.waiting, fragment)
        queue.fragments += 1
        self._charge(queue, _FRAGMENT_BYTES + len(fragment.packed.payload))
        if self._store and fragment.queued.item is None:
            self._unspooled.append((queue, fragment))

    def _charge(self, queue: TenantQueue, size_bytes: int) -> None:
        queue.size_bytes += size_bytes
        self._memory.queued_bytes += size_bytes
        if size_bytes < 0:
            self._memory.on_freed()

    def _payload(self, queue: TenantQueue, fragment: Fragment) -> bytes:
        """Empty if the stored copy cannot be read. The fragment is then deferred, or given up if the copy is damaged.

        A damaged copy stays in the folder, for a person to look at.
        """
        item = fragment.queued.item
        if fragment.packed.payload or not (self._store and item):
            return fragment.packed.payload
        try:
            return self._repacked(fragment, self._store.read(item))
        except Unavailable as error:
            log.error("cannot read the state folder; trying again", cause=error)
            self._defer(queue, fragment)
            return b""
        except StateError as error:
            log.error("spooled output is lost", cause=error, tenant=queue.pipeline.tenant, records=item.records)
            fragment.queued.item = None
            self._forget(queue.pipeline)
            self._finish(queue, fragment)
            return b""

    def _repacked(self, fragment: Fragment, payload: bytes) -> bytes:
        """Stored output may have been packed under other options, such as another `to.entries`."""
        if fragment.packed.whole:
            return payload
        try:
            packed = self._codec.pack(self._codec.unpack(payload, fragment.tag))
        except PeerError:  # a rule made it deeper than any reader takes
            return payload
        fragment.packed = fragment.packed._replace(records=packed.records)
        return packed.payload

    def _forget(self, pipeline: Pipeline) -> None:
        pipeline.forget(now_ns := self._clock())
        self._engine.budgets.enforce([pipeline], now_ns)  # the summaries that it released may have made a rule grow

    def _finish(self, queue: TenantQueue, fragment: Fragment) -> None:
        queued, fragment.done, fragment.history = fragment.queued, True, None
        queue.isolated -= fragment.isolated
        self._charge(queue, -_FRAGMENT_BYTES - len(fragment.packed.payload))
        fragment.packed = _FINISHED
        while self._unspooled and self._unspooled[0][1].done:
            self._unspooled.popleft()
        if len(self._unspooled) > 1000 + 2 * self._memory.queued_bytes // _FRAGMENT_BYTES:  # a blocked one is in front
            self._unspooled = deque(pair for pair in self._unspooled if not pair[1].done)
        queue.fragments -= 1
        if not queue.fragments:
            del self.queues[queue.pipeline]
        queued.fragments -= 1
        if not queued.fragments:
            if self._store and queued.item:
                self._store.delete(queued.item)
            queued.ack.complete()

    def _split(self, queue: TenantQueue, fragment: Fragment) -> bool:
        """False if it is indivisible."""
        if fragment.packed.whole:
            return False
        if not (payload := self._payload(queue, fragment)):
            return True
        try:
            chunk = self._codec.unpack(payload, fragment.tag)
        except PeerError:  # a rule made it deeper than any reader takes
            return False
        if _is_indivisible(chunk, payload_room(self.max_bytes, fragment.tag)):
            return False
        halves = [
            self._codec.pack(half)
            for half in (chunk.slice(0, len(chunk) // 2), chunk.slice(len(chunk) // 2, len(chunk)))
        ]
        # Halves of stored output share its stored copy. Others get their own, each tracked in the original's place.
        parent = fragment.queued
        for index, packed in enumerate(halves):
            half = Fragment(
                (*fragment.order, index), parent, fragment.tag, packed, len(packed.payload), fragment.queued_ns
            )
            half.failures, half.history = min(fragment.failures, _FAILURES_TO_SPLIT - 1), fragment.history
            half.accepted_before = fragment.history.accepted_bytes if fragment.history else 0
            if parent.item:
                parent.fragments += 1
            else:
                half.queued = QueuedPayload(parent.ack.split())
            self._add(queue, half)
        self._finish(queue, fragment)
        return True

    def _split_or_dead_letter(self, queue: TenantQueue, fragment: Fragment, cause: str) -> None:
        if not self._split(queue, fragment):
            self._dead_letter(queue, fragment, cause)

    def _defer(self, queue: TenantQueue, fragment: Fragment, delay_ns: int = _DEFER_NS) -> None:
        """Try it again later, and send other output meanwhile."""
        heapq.heappush(self._deferred, (self._clock() + delay_ns, next(self._orders), queue, fragment))

    def _dead_letter(self, queue: TenantQueue, fragment: Fragment, cause: str) -> None:
        """If the state folder has no room for it, it is tried again later, since something may have been fixed."""
        pipeline = queue.pipeline
        if not self._store and self._engine.config.accept_loss:
            log.error("refused output was discarded, as accept_loss allows", tenant=pipeline.tenant, cause=cause)
            self.dead_records += fragment.packed.records
            self._forget(pipeline)
            self._finish(queue, fragment)
        elif not (self._store and self._store.has_room_for_letter(fragment.size)):
            way_out = "raise state.max_size or clear dead letters" if self._store else "set state.dir or accept_loss"
            log.error(
                "a dead letter cannot be stored, so its tenant is pushed back",
                tenant=pipeline.tenant,
                cause=cause,
                way_out=way_out,
            )
            self._defer(queue, fragment)
        elif payload := self._payload(queue, fragment):
            log.error("output became a dead letter", tenant=pipeline.tenant, listener=pipeline.listener, cause=cause)
            self.dead_records += fragment.packed.records
            self._store.put(self._item(Kind.DEAD, queue, fragment, cause), payload)
            self._forget(pipeline)
            self._store.then(partial(self._finish, queue, fragment))

    @staticmethod
    def _item(kind: Kind, queue: TenantQueue, fragment: Fragment, note: str = "") -> Item:
        pipeline, packed = queue.pipeline, fragment.packed
        return Item(kind, pipeline.listener, pipeline.tenant, fragment.tag, packed.records, packed.whole, note)
