"""What a `SendQueue` holds: a queue of fragments for each tenant."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from sidecar.chunk import Chunk, Codec, Packed
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.sequence import Write
from sidecar.state.database import Item, Kind

FRAGMENT_BYTES = 700  # CPython's own overhead
_FRAMING_BYTES = 128  # room for what a protocol wraps a payload in, apart from the tag
_MOST_COPIED_BYTES = 32 << 20


class TenantQueue:
    __slots__ = ("backoff_seconds", "fragments", "isolated", "moved_ns", "pipeline", "size_bytes", "stalls", "waiting")

    def __init__(self, pipeline: Pipeline, now_ns: int) -> None:
        self.pipeline = pipeline
        self.moved_ns = now_ns  # when it was last empty, or last had a batch acknowledged
        self.waiting: deque[Fragment] = deque()  # in order
        self.fragments = 0  # waiting, in flight or deferred
        self.isolated = 0  # those of them that are single records on which the next hop keeps failing
        self.size_bytes = 0
        self.backoff_seconds = 0.0  # after its last failure
        self.stalls = 0  # batches of its own that were overdue, since the last that was acknowledged

    @property
    def blocking_bytes(self) -> int:
        """What counts against the tenant's share. Isolated records alone do not, as only new output can judge them."""
        return self.size_bytes if self.fragments > self.isolated else 0


@dataclass(slots=True)
class StoredCopy:
    item: Item
    fragments: int = 1  # the parts of a stored fragment share its copy


class Fragment(Write):
    """One tenant's records under one tag, as they were queued, or a part of those."""

    # These change only when something fails, so a fragment seldom needs its own.
    stored: StoredCopy | None = None
    group: object = None  # it leaves only with fragments of the same group; None is the one that all tenants share
    failures: int = 0
    is_isolated: bool = False
    dead_letter_cause: str = ""  # set if it must not be sent again

    def __init__(
        self, queue: TenantQueue, tag: bytes, packed: Packed, now_ns: int, number: int = 0, is_safe: bool = False
    ) -> None:
        super().__init__(queue.pipeline.sequence, number, is_safe)
        self.queue = queue
        self.tag = tag
        self.packed = packed  # its payload is empty while only the state folder has it
        self.size = len(packed.payload)
        self.queued_ns = now_ns
        self.order: tuple[int, ...] = ()

    def item(self, kind: Kind, note: str = "") -> Item:
        pipeline = self.queue.pipeline
        return Item(kind, pipeline.listener, pipeline.tenant, self.tag, self.packed.records, self.packed.whole, note)


def payload_room(max_bytes: int, tag: bytes) -> int:
    return max(max_bytes - _FRAMING_BYTES - len(tag), 0)


def is_indivisible(chunk: Chunk, room: int) -> bool:
    """One record, or the records of one resource that is too large to copy into each of their parts."""
    if len(chunk) < 2:
        return True
    origin = chunk.record(0).origin
    shared_bytes = max(len(origin.context), len(origin.group) + len(origin.subgroup))
    return shared_bytes > room // 8 and shared_bytes * len(chunk) > _MOST_COPIED_BYTES and len(chunk.runs()) == 1


def pack_within(codec: Codec, chunk: Chunk, room: int) -> Iterator[Packed]:
    """Payloads of at most `room` bytes. Only what is indivisible can make a larger one."""
    packed = codec.pack(chunk)
    if len(packed.payload) <= room or is_indivisible(chunk, room):
        yield packed
        return
    parts = len(packed.payload) // max(room, 1) + 1
    step = -(-len(chunk) // parts)
    del packed
    for start in range(0, len(chunk), step):
        yield from pack_within(codec, chunk.slice(start, start + step), room)
