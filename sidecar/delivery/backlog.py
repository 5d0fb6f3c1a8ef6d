"""Records that rules have released, and that wait for a caller of `Process` to collect and confirm them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from sidecar import kernel
from sidecar.chunk import Chunk, json_line
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.sequence import Write
from sidecar.engine.slices import FIRST_SCALE, slices
from sidecar.kernel.types import TAG
from sidecar.state.database import Item, Kind
from sidecar.state.records import dump_records
from sidecar.state.store import Store

ACK_BYTES, _RECORD_BYTES = 400, 100  # CPython's own overhead
FRAMING_BYTES = 24  # in a response, around each tag's released records, or at most around one bare record
_GROWING_CALLS = 4  # a tenant past its budget is pushed back after this many calls have grown its backlog

Released = tuple[str, bytes, bytes]  # a tenant, a tag, and entries or lines of JSON
ResponseId = tuple[str, str]  # the tenant that the caller named, and the chunk id


def packed(pipeline: Pipeline, chunk: Chunk, as_json: bool) -> list[Released]:
    if as_json:
        return [(pipeline.tenant, tag, b"".join(map(json_line, part.records()))) for tag, part in chunk.split(TAG)]
    return [(pipeline.tenant, tag, kernel.pack_entries(part, "entries")[0]) for tag, part in chunk.split(TAG)]


def wire_bytes(released: Iterable[Released]) -> int:
    return sum(4 * len(tenant) + len(tag) + len(entries) + FRAMING_BYTES for tenant, tag, entries in released)


def _memory_of(chunk: Chunk) -> int:
    return 2 * chunk.size() + _RECORD_BYTES * len(chunk) + ACK_BYTES


@dataclass(slots=True, eq=False)
class Piece:
    """Released records, which no caller can send again. They are safe once they are confirmed or spooled."""

    chunk: Chunk
    write: Write
    item: Item | None = None  # their copy in the state folder


@dataclass(slots=True, eq=False)
class Unconfirmed:
    """Some of a pipeline's output that no caller has confirmed."""

    writes: list[Write] = field(default_factory=list)  # for the records that its caller had just sent
    pieces: list[Piece] = field(default_factory=list)
    size_bytes: int = 0
    came_from: ResponseId | None = None  # the evicted response that had carried it

    def extend(self, other: "Unconfirmed") -> None:
        self.writes += other.writes
        self.pieces += other.pieces
        self.size_bytes += other.size_bytes

    def split(self, count: int) -> "Unconfirmed":
        """Take out the first pieces."""
        first = Unconfirmed(pieces=self.pieces[:count])
        first.size_bytes = sum(_memory_of(piece.chunk) for piece in first.pieces)
        del self.pieces[:count]
        self.size_bytes -= first.size_bytes
        return first


@dataclass(slots=True)
class _Usage:
    unconfirmed_bytes: int = 0  # what waits, and also what callers have collected and not yet confirmed
    # While the backlog is past the tenant's budget: its size and the time at the last call that was let in, and how
    # many calls have been let in since it last fell.
    admitted: tuple[int, int, int] | None = None


class Backlog:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._unspooled: OrderedDict[Piece, Pipeline] = OrderedDict()  # oldest first, whether collected or not
        self._waiting: dict[Pipeline, dict[Unconfirmed, None]] = {}  # each is an ordered set
        self._returned: dict[ResponseId, dict[Pipeline, Unconfirmed]] = {}
        self._usage: WeakKeyDictionary[Pipeline, _Usage] = WeakKeyDictionary()
        self.on_waiting: Callable[[str], None] = lambda tenant: None

    def __contains__(self, pipeline: Pipeline) -> bool:
        return pipeline in self._waiting

    def __iter__(self) -> Iterator[tuple[Pipeline, Unconfirmed]]:
        return ((pipeline, each) for pipeline, waiting in self._waiting.items() for each in waiting)

    def pipelines(self) -> Iterable[Pipeline]:
        return self._waiting.keys()

    def keep(self, pipeline: Pipeline, unconfirmed: Unconfirmed, chunk: Chunk, number: int = 0) -> None:
        """Add copies of released records to `unconfirmed`, in pieces that are small enough to fill pages evenly."""
        usage = self._usage.setdefault(pipeline, _Usage())
        for part in slices(chunk, FIRST_SCALE):
            copy = Chunk(part.records())  # it does not keep a larger buffer alive
            piece = Piece(copy, Write(pipeline.sequence, number))
            unconfirmed.pieces.append(piece)
            self._unspooled[piece] = pipeline
            unconfirmed.size_bytes += _memory_of(part)
            usage.unconfirmed_bytes += _memory_of(part)

    def spool(self) -> bool:
        """Put the oldest piece that is only in memory in the state folder. False if there is none, or no room.

        Until then, no stored count or held copy that came after it can be deleted.
        """
        if not (self._store and self._unspooled):
            return False
        piece, pipeline = next(iter(self._unspooled.items()))
        if not self._store.has_room(len(payload := dump_records(piece.chunk, pipeline.listener))):
            return False
        del self._unspooled[piece]
        piece.item = self._store.put(
            Item(Kind.HELD, pipeline.listener, pipeline.tenant, b"", len(piece.chunk)), payload
        )
        self._store.then(piece.write.mark_safe)
        return True

    def confirm(self, pipeline: Pipeline, unconfirmed: Unconfirmed) -> None:
        if unconfirmed.size_bytes:
            usage = self._usage[pipeline]
            usage.unconfirmed_bytes -= unconfirmed.size_bytes
            if usage.admitted and usage.unconfirmed_bytes < usage.admitted[0]:
                usage.admitted = None
        for piece in unconfirmed.pieces:
            self._unspooled.pop(piece, None)
            if self._store and piece.item:
                self._store.delete(piece.item)
            piece.write.mark_delivered()
        for write in unconfirmed.writes:
            write.mark_delivered()

    def add(self, pipeline: Pipeline, unconfirmed: Unconfirmed, came_from: ResponseId | None = None) -> None:
        if came_from:
            unconfirmed.came_from = came_from
            self._returned.setdefault(came_from, {})[pipeline] = unconfirmed
        self._waiting.setdefault(pipeline, {})[unconfirmed] = None
        pipeline.backlog_bytes += unconfirmed.size_bytes
        pipeline.is_measured = False
        self.on_waiting(pipeline.tenant)

    def confirm_late(self, response_id: ResponseId) -> None:
        """A caller has confirmed a response that was evicted, so its records need not go out again."""
        for pipeline, unconfirmed in self._returned.pop(response_id, {}).items():
            self._remove(pipeline, unconfirmed)
            self.confirm(pipeline, unconfirmed)

    def forget_id(self, response_id: ResponseId) -> None:
        self._returned.pop(response_id, None)

    def take(self, pipeline: Pipeline, room: int, page_bytes: int, as_json: bool) -> tuple[Unconfirmed, list[Released]]:
        """The oldest records that fit in `room`. A first piece that is larger than `page_bytes` is taken anyway."""
        taken, released = Unconfirmed(), list[Released]()
        for unconfirmed in list(self._waiting[pipeline]):
            count = 0
            for piece in unconfirmed.pieces:
                size_bytes = wire_bytes(entries := packed(pipeline, piece.chunk, as_json))
                if size_bytes > room and (released or not size_bytes > page_bytes > 0):
                    break
                count, room = count + 1, room - size_bytes
                released += entries
            if count == len(unconfirmed.pieces):
                self._remove(pipeline, unconfirmed)
                taken.extend(unconfirmed)
                continue
            if count:
                taken.extend(first := unconfirmed.split(count))
                pipeline.backlog_bytes -= first.size_bytes
                pipeline.is_measured = False
            break
        return taken, released

    def admits(self, pipeline: Pipeline, interval_ns: int, now_ns: int) -> bool:
        """For a backlog that is past its budget: False if call after call has made it larger.

        A call is still let in now and then, at doubling intervals, so that a caller that has been fixed can catch up.
        """
        usage = self._usage[pipeline]
        _, admitted_ns, calls = usage.admitted or (0, now_ns, 0)
        if calls >= _GROWING_CALLS and now_ns < admitted_ns + (interval_ns << calls - _GROWING_CALLS):
            return False
        usage.admitted = usage.unconfirmed_bytes, now_ns, calls + 1
        return True

    def _remove(self, pipeline: Pipeline, unconfirmed: Unconfirmed) -> None:
        del self._waiting[pipeline][unconfirmed]
        if not self._waiting[pipeline]:
            del self._waiting[pipeline]
        pipeline.backlog_bytes -= unconfirmed.size_bytes
        pipeline.is_measured = False
        if unconfirmed.came_from:
            self.forget_id(unconfirmed.came_from)
