"""The two kinds of rule that have state: a `Filter` drops records, and a `Holder` keeps them for later."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from sidecar import kernel
from sidecar.chunk import EMPTY, Chunk, Record
from sidecar.kernel.types import BLANK, EXEMPT, Path, Tally
from sidecar.options.conditions import Condition
from sidecar.options.values import doc
from sidecar.rules.base import Outcome, RuleContext, RuleOptions
from sidecar.rules.edits import Edits

PART_RECORDS, PART_BYTES = 500, 512 << 10  # about how much of a large release is made at a time

WindowClock = Annotated[
    Literal["record", "arrival"],
    doc("`record` measures windows by each record's own time, if it has one. `arrival` uses the time of arrival."),
]

Missing = Annotated[
    Literal["pass", "null", "distinct", "error"],
    doc(
        "What to do with a record that lacks one of `fields`. `pass` lets it through, `error` also counts an "
        "error, `null` treats the field as null, and `distinct` treats its absence as a value of its own."
    ),
]


OpenCounts = tuple[Chunk, bytes]
"""Records, and their index of `COUNT` entries."""


class CountFields(NamedTuple):
    """Where a rule writes a count and its times, and how exactly."""

    count_path: Path | None = (b"dedup", b"count")
    first_path: Path | None = (b"dedup", b"first")
    last_path: Path | None = (b"dedup", b"last")
    timespec: str = "milliseconds"


class Rule:
    """One tenant's running rule: its memory, and what it releases when time or room runs out."""

    exempt_flags = EXEMPT | BLANK  # a record with one of these must pass
    sees_unselected = False  # it is also given the records that it does not apply to, and must pass them
    seed = 0  # for `restore_count`

    @property
    def size_bytes(self) -> int:
        return 0

    @property
    def keys(self) -> int:
        return 0

    @property
    def held(self) -> int:
        """How many records, or summaries, it would release now."""
        return 0

    @property
    def evictions(self) -> int:
        """How often it has forgotten a key, or released early, for want of room."""
        return 0

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        raise NotImplementedError

    def next_due(self) -> int | None:
        """When `expire` next has work, on the server's clock."""
        return None

    def expire(self, now_ns: int) -> Chunk:
        """Release what is due, or a bounded part of it."""
        return EMPTY

    def shrink(self, max_bytes: int) -> Chunk:
        """Free memory, by forgetting keys or by releasing records early."""
        return EMPTY

    def drain(self) -> Iterable[Chunk]:
        """Release all that is held, a part at a time, so that it is never all in memory twice.

        The rule may be given more records between two parts. It need not release those.
        """
        return ()

    @property
    def has_counts(self) -> bool:
        """Whether `open_counts` may have any."""
        return self.held > 0

    def open_counts(self) -> Iterable[OpenCounts]:
        """The counts that it has not reported, in parts. The rule may be given more records between two parts."""
        return ()

    def changed_counts(self, is_whole: bool) -> OpenCounts:
        """Those that have changed since the last call. With `is_whole`, none relies on records that it gave before."""
        return EMPTY, b""

    def restore_count(self, seed: int, key: bytes, count: int, now_ns: int) -> None:
        """After a crash, take back an open count that has no records."""

    def hide(self, edits: Edits) -> None:
        """These edits come after it. It must keep what they hide out of any place that their paths do not reach."""

    def top(self, count: int) -> list[tuple[int, Record]]:
        """The count and a sample of the most repeated keys, if it holds samples."""
        return []


class Filter(Rule):
    """It judges records DROPPED because of others that it has passed, so it must not see a retry of those."""

    def forget(self, chunk: Chunk) -> Chunk:
        """Forget the keys of these records, which it passed. It may forget others too."""
        return self.shrink(0)

    def take_tallies(self) -> list[Tally]:
        """What each source has sent since the last call, and what was left of it, if the rule gives reasons."""
        return []

    def source_names(self, chunk: Chunk) -> list[bytes]:
        """For each record, the name by which its source is tallied."""
        return [b""] * len(chunk)

    def use_ids(self, wanted: bool) -> None:
        """Whether its summaries should have an id, because their records are retained."""

    def snapshot(self) -> Iterable[bytes]:
        """At a clean stop, after `drain`: what it has learned, in pages for `restore`. It may forget it meanwhile."""
        return ()

    def restore(self, page: bytes, now_ns: int) -> None:
        pass

    def shared_keys(self, chunk: Chunk, now_ns: int) -> tuple[str, list[bytes]] | None:
        """Its prefix in the shared store, and the keys of these records to look up there. It must change no state."""
        return None


class Holder(Rule):
    """It judges records HELD, and the state folder keeps a copy of them, or their counts, until they have left."""

    def held_since(self) -> int | None:
        """Every record judged HELD before this arrival time has left. None if they all have."""
        raise NotImplementedError

    def still_held(self, chunk: Chunk, arrived_ns: int) -> bytes | None:
        """Of these records, which it judged HELD at that time, the mask of those that may not have left yet."""
        return None


class Stateful(RuleOptions, frozen=True, kw_only=True):
    """The options of a filter or a holder."""

    def start(self, owner: str) -> Rule:
        """A fresh rule. `owner` names its tenant and listener."""
        raise NotImplementedError

    @cached_property
    def keyer(self) -> kernel.Keyer | None:
        """What it tells records apart by."""
        return None

    @property
    def holds(self) -> bool:
        """Whether a crash with no state folder could lose records that it has taken."""
        return False

    @property
    def counts(self) -> bool:
        """Whether its output says how many records it took, or what they were, so that it must not take one twice."""
        return self.holds

    @property
    def keeps_counts(self) -> bool:
        """Whether it has open counts for the state folder."""
        return self.counts

    @property
    def holds_counts(self) -> bool:
        """Whether those stand for the records that it holds, which then need no copies."""
        return False

    @property
    def count_fields(self) -> CountFields:
        return CountFields()

    @property
    def stands_for_others(self) -> Condition | None:
        """Finds the output whose `count_field` counts other records. Later filters pass it, as they do a summary."""
        return None

    @property
    def is_lossy(self) -> bool:
        """Whether the records that it drops or holds cannot be read from its output, so that `retain` keeps them."""
        return True

    @property
    def has_ids(self) -> bool:
        """Whether the digests in its `Outcome` start with the ids of its summaries."""
        return False

    @property
    def shares(self) -> bool:
        """Whether it shares keys with other replicas."""
        return False

    @property
    def window_clock(self) -> WindowClock | None:
        """What it measures windows by, if it has any."""
        return None

    def hidden_by(self, later: Edits) -> Edits:
        """Of the edits that come after it, those that its copies of records must have."""
        return later
