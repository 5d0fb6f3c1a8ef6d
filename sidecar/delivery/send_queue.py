"""The output of a relay. It keeps each tenant's records until the next hop has them, or they are dead letters."""

import bisect
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from weakref import WeakSet

from sidecar import log
from sidecar.chunk import Chunk, Codec, Packed, inverted
from sidecar.delivery.fragments import (
    FRAGMENT_BYTES,
    Fragment,
    StoredCopy,
    TenantQueue,
    is_indivisible,
    pack_within,
    payload_room,
)
from sidecar.delivery.memory import MemoryBudget
from sidecar.delivery.next_hop import NextHop
from sidecar.delivery.spool import Spool
from sidecar.engine.engine import Clock, Engine
from sidecar.engine.pipeline import Output, Pipeline
from sidecar.engine.timers import Timers
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE, TAG
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.store import Store
from sidecar.times import SECOND

_PROMPT_NS = SECOND // 20  # a next hop that answers within this makes spooling needless
_APART_NS = 600 * SECOND
_FINISHED = Packed(b"", 0)


class SendQueue(Output):
    def __init__(
        self, listener: str, codec: Codec, hop: NextHop, engine: Engine, memory: MemoryBudget, clock: Clock
    ) -> None:
        self._listener, self._codec = listener, codec
        self._engine, self._memory = engine, memory
        self._store = engine.services.store
        self.hop, self.clock = hop, clock
        self.spool = Spool(self._store, codec, memory) if self._store else None
        self.spool_after_ns: int | None = None
        self.queues: dict[Pipeline, TenantQueue] = {}
        self.on_work: Callable[[TenantQueue], None] = lambda queue: None
        self.sole_copies: WeakSet[Pipeline] = WeakSet()  # those with a sender that asks for no acknowledgements
        self.dead_records = 0
        self.deferred: Timers[Fragment] = Timers()
        self._apart: Timers[Pipeline] = Timers()
        self._orders = itertools.count()
        self._resending: set[int] = set()  # the ids of dead letters that are queued again

    def write(self, pipeline: Pipeline, chunk: Chunk, number: int = 0) -> None:
        for tag, part in chunk.split(TAG):
            if self.hop.bridge and 1 in (others := part.flagged(OPAQUE)):  # they become one dead letter
                self._enqueue(pipeline, tag, self._codec.pack(part.take(others))._replace(whole=True), number)
                part = part.take(inverted(others))
            room = payload_room(self.hop.max_bytes, tag)
            if self.hop.late_ns and 1 in (late := _older(part, self.clock() - self.hop.late_ns)):
                for packed in pack_within(self._codec, part.take(late), room):
                    self._enqueue(pipeline, tag, packed, number, is_late=True)
                part = part.take(inverted(late))
            if part:
                for packed in pack_within(self._codec, part, room):
                    self._enqueue(pipeline, tag, packed, number)

    def _enqueue(
        self,
        pipeline: Pipeline,
        tag: bytes,
        packed: Packed,
        number: int,
        item: Item | None = None,
        is_late: bool = False,
    ) -> None:
        """Late records leave only with their tenant's other late ones, so a refusal of them costs no other record."""
        now_ns = self.clock()
        if (queue := self.queues.get(pipeline)) is None:
            queue = self.queues[pipeline] = TenantQueue(pipeline, now_ns)
        all_spooled = queue.size_bytes == queue.fragments * FRAGMENT_BYTES
        fragment = Fragment(queue, tag, packed, now_ns, number, is_safe=item is not None)
        fragment.order = (next(self._orders),)
        if is_late:
            fragment.group = pipeline
        elif pipeline in self._apart:
            fragment.group = queue
        if item:
            fragment.stored, fragment.size = StoredCopy(item), item.size
        self._charge(fragment)
        queue.waiting.append(fragment)
        if not self.hop.reachable and self.spool and all_spooled and pipeline in self.sole_copies:
            self.spool.store(fragment)  # it must not overtake an earlier one in the folder
        self.on_work(queue)

    def _charge(self, fragment: Fragment) -> None:
        size_bytes = FRAGMENT_BYTES + len(fragment.packed.payload)
        fragment.queue.fragments += 1
        fragment.queue.size_bytes += size_bytes
        self._memory.queued_bytes += size_bytes
        if self.spool and not fragment.stored:
            self.spool.unstored[fragment] = None

    def finish(self, fragment: Fragment) -> None:
        """It is delivered, or something else has taken its place."""
        if fragment.is_delivered:
            return
        queue, size_bytes = fragment.queue, FRAGMENT_BYTES + len(fragment.packed.payload)
        fragment.packed = _FINISHED
        queue.isolated -= fragment.is_isolated
        queue.fragments -= 1
        queue.size_bytes -= size_bytes
        self._memory.queued_bytes -= size_bytes
        self._memory.on_freed()
        if not queue.fragments:
            del self.queues[queue.pipeline]
        if self.spool:
            self.spool.release(fragment)
        fragment.mark_delivered()

    def has_room(self, pipeline: Pipeline) -> bool:
        queue = self.queues.get(pipeline)
        return not self._memory.over_share(queue.blocking_bytes if queue else 0)

    def keep_apart(self, pipeline: Pipeline) -> None:
        """For a while its output shares no batch, so that a refusal cannot be laid at other tenants' doors."""
        self._apart.set(pipeline, self.clock() + _APART_NS)

    # What can be done with a fragment that has been taken from its queue.

    def put_back(self, fragment: Fragment) -> None:
        bisect.insort(fragment.queue.waiting, fragment, key=attrgetter("order"))

    def defer(self, fragment: Fragment, delay_ns: int = SECOND) -> None:
        """Try it again later, and send other output meanwhile."""
        self.deferred.set(fragment, self.clock() + delay_ns)

    def payload(self, fragment: Fragment) -> bytes:
        """Empty if the stored copy cannot be read. It is then deferred, or given up if the copy is damaged."""
        if fragment.packed.payload or not (self.spool and fragment.stored):
            return fragment.packed.payload
        try:
            return self.spool.read(fragment, fragment.stored)
        except Unavailable as error:
            log.error("cannot read the state folder; trying again", cause=error)
            self.defer(fragment)
        except StateError as error:
            pipeline = fragment.queue.pipeline
            log.error("spooled output is lost", cause=error, tenant=pipeline.tenant, records=fragment.packed.records)
            fragment.stored = None  # the damaged copy stays in the folder, for a person to look at
            self._engine.forget(pipeline, None, self.clock())
            self.finish(fragment)
        return b""

    def records(self, fragment: Fragment, payload: bytes) -> Chunk | None:
        """None if they are not logs, or if a rule made them deeper than any reader takes."""
        try:
            return None if fragment.packed.whole else self._codec.unpack(payload, fragment.tag)
        except PeerError:
            return None

    def split(self, fragment: Fragment, middle: int = 0) -> list[Fragment] | None:
        """Queue its halves in its place. None if it is indivisible, and no halves if it cannot be read now."""
        if not (payload := self.payload(fragment)):
            return []
        chunk = self.records(fragment, payload)
        if chunk is None or is_indivisible(chunk, payload_room(self.hop.max_bytes, fragment.tag)):
            return None
        middle = middle if 0 < middle < len(chunk) else len(chunk) // 2
        halves = self.replace(fragment, [chunk.slice(0, middle), chunk.slice(middle, len(chunk))])
        for half in halves:
            self.put_back(half)
        return halves

    def replace(self, fragment: Fragment, chunks: Iterable[Chunk]) -> list[Fragment]:
        """Make fragments of some of its records. They take its place in every order, but are not yet waiting."""
        parts = []
        for index, chunk in enumerate(chunks):
            packed = self._codec.pack(chunk)
            part = Fragment(fragment.queue, fragment.tag, packed, fragment.queued_ns, fragment.number, fragment.is_safe)
            part.order = (*fragment.order, index)
            part.group, part.failures = fragment.group, fragment.failures
            self._charge(part)
            if self.spool:
                self.spool.share(fragment, part)
            parts.append(part)
        self.finish(fragment)
        return parts

    def dead_letter(self, fragment: Fragment, cause: str) -> None:
        """If the state folder has no room for it, it is tried again later, since something may have been fixed."""
        pipeline, store = fragment.queue.pipeline, self._store
        discards = not store and self._engine.config.accept_loss
        if not (discards or (store and store.has_room_for_letter(fragment.size))):
            way_out = "raise state.max_size or clear dead letters" if store else "set state.dir or accept_loss"
            message = "a dead letter cannot be stored, so its tenant is pushed back"
            log.error(message, tenant=pipeline.tenant, cause=cause, way_out=way_out)
            self.defer(fragment)
            return
        if not (payload := self.payload(fragment)):
            return
        self.dead_records += fragment.packed.records
        self._engine.forget(pipeline, self.records(fragment, payload), self.clock())
        if store:
            log.error("output became a dead letter", tenant=pipeline.tenant, listener=pipeline.listener, cause=cause)
            store.put(fragment.item(Kind.DEAD, cause), payload)
            store.then(partial(self.finish, fragment))
        else:
            log.error("refused output was discarded, as accept_loss allows", tenant=pipeline.tenant, cause=cause)
            self.finish(fragment)

    def tick(self) -> None:
        now_ns = self.clock()
        self._apart.pop_due(now_ns)
        for fragment in self.deferred.pop_due(now_ns):
            if fragment.is_delivered:  # by a late acknowledgement
                continue
            if fragment.dead_letter_cause:
                self.dead_letter(fragment, fragment.dead_letter_cause)
                continue
            if fragment.is_isolated:
                fragment.order = (next(self._orders),)
            self.put_back(fragment)
            self.on_work(fragment.queue)
        if self.spool and self.spool_after_ns is not None:
            self.spool.store_older(now_ns - self.spool_after_ns)
        if self.spool and any(each in self.sole_copies and each.sequence.safe.pending for each in self.queues):
            self.spool.store_older(now_ns - _PROMPT_NS, only=self.sole_copies)

    # Starting and stopping.

    def load(self, store: Store, now_ns: int) -> bool:
        self._enqueue_stored(store.items(Kind.QUEUED))
        return True

    def resend(self, asked: list[Item]) -> None:
        """`asked` are all the dead letters that are marked to be sent again, including those already queued."""
        if asked:
            self._enqueue_stored(item for item in asked if item.id not in self._resending)
            self._resending = {item.id for item in asked}

    def _enqueue_stored(self, items: Iterable[Item]) -> None:
        for item in items:
            if item.listener == self._listener:
                pipeline = self._engine.pipeline(item.listener, item.tenant, self.clock())
                packed, may_be_late = Packed(b"", item.records, item.whole), self.hop.late_ns is not None
                self._enqueue(pipeline, item.label, packed, 0, item, may_be_late)

    def save(self, store: Store, now_ns: int) -> bool:
        if self.spool:
            self.spool.store_older(now_ns)
        return True

    def unsafe_records(self, now_ns: int) -> int:
        waiting = [fragment for queue in self.queues.values() for fragment in queue.waiting]
        return sum(fragment.packed.records for fragment in [*waiting, *self.deferred] if not fragment.is_safe)


def _older(chunk: Chunk, oldest_ns: int) -> bytes:
    """The mask of records from before that time."""
    return bytes([time_ns is not None and time_ns < oldest_ns for time_ns in chunk.times()])
