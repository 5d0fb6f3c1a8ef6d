"""What a `SendQueue` holds, and the rule by which it tells a bad record from an overloaded next hop."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple
from weakref import WeakValueDictionary

from sidecar.chunk import Packed
from sidecar.delivery.acks import PendingAck
from sidecar.engine.pipeline import Pipeline
from sidecar.state.database import Item
from sidecar.times import SECOND

_FREE_SPLITS, _SPLIT_EVERY_NS = 32, 10 * SECOND


class Fault(Enum):
    """Why a frame was not acknowledged."""

    UNREACHABLE = "unreachable"  # transport, authentication or overload, so the frame is not to blame
    DROPPED = "dropped"  # the next hop failed without saying why, so the frame may be to blame
    REFUSED = "refused"  # it says that the content is wrong
    PARTLY_REFUSED = "partly refused"  # it kept some records and refused others, without saying which


@dataclass(slots=True, eq=False)
class QueuedPayload:
    """One payload as it was queued. It is complete when all the fragments that it was split into are."""

    ack: PendingAck
    fragments: int = 1
    item: Item | None = None  # its copy in the state folder


@dataclass(eq=False)
class TagHistory:
    """What the next hop has done with one tenant's tag since it began to fail on it.

    Other tags prove nothing, since a next hop may route each tag to a buffer of its own.
    """

    accepted_ns: int
    accepted_bytes: int = 0
    splits: int = 0  # since it last accepted something

    def may_split(self, now_ns: int) -> bool:
        """While nothing succeeds, splits are rationed, so that an outage does not cut the queue into single records."""
        return self.splits < _FREE_SPLITS + (now_ns - self.accepted_ns) // _SPLIT_EVERY_NS


@dataclass(slots=True, eq=False)
class Fragment:
    """A queued payload, or a part of one that was split off to find a bad record."""

    order: tuple[int, ...]
    queued: QueuedPayload
    tag: bytes
    packed: Packed  # its payload is empty while only the state folder has it
    size: int
    queued_ns: int
    failures: int = 0
    failed_alone: bool = False  # a frame with nothing else in it has failed
    history: TagHistory | None = None
    isolated: bool = False  # it is a single record that keeps failing
    isolated_failures: int = 0  # each came after the next hop had accepted other records with its tag
    accepted_before: int = 0  # the history's `accepted_bytes` at the last of those
    dead_letter_cause: str = ""  # set if it must not be sent again
    done: bool = False

    def __lt__(self, other: "Fragment") -> bool:
        return self.order < other.order

    @property
    def is_ordinary(self) -> bool:
        """Whether it is logs, in memory, that have never been blamed for a failure."""
        return bool(self.packed.payload) and not (self.packed.whole or self.failures)

    def count_isolated_failure(self, history: TagHistory, hop_is_erratic: bool) -> None:
        """A failure counts against the record only if the hop has had room for one of its size since the last."""
        if hop_is_erratic or history.accepted_bytes - self.accepted_before >= self.size:
            self.isolated_failures = 0 if hop_is_erratic else self.isolated_failures + 1
            self.accepted_before = history.accepted_bytes


@dataclass(slots=True, eq=False)
class TenantQueue:
    pipeline: Pipeline
    moved_ns: int  # when it was last empty, or last had a frame acknowledged
    waiting: list[Fragment] = field(default_factory=list)  # a heap
    fragments: int = 0  # waiting, in flight or deferred
    isolated: int = 0
    size_bytes: int = 0
    histories: WeakValueDictionary[bytes, TagHistory] | None = None  # by tag; each lives as long as its fragments

    @property
    def blocking_bytes(self) -> int:
        """What counts against the tenant's share. Isolated records alone do not, as only new output can judge them."""
        return self.size_bytes if self.fragments > self.isolated else 0

    def history_of(self, tag: bytes, now_ns: int) -> TagHistory:
        if self.histories is None:
            self.histories = WeakValueDictionary()
        return self.histories.setdefault(tag, TagHistory(now_ns))


class Frame(NamedTuple):
    """One message to the next hop."""

    queue: TenantQueue
    tag: bytes
    packed: Packed
    fragments: list[Fragment]
