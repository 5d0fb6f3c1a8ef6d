"""The base classes of rules. A rule touches no socket, file or clock: the time is always an argument."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
import xxhash

from sidecar import kernel
from sidecar.chunk import EMPTY, Chunk, Record, both, inverted
from sidecar.kernel.types import BLANK, EXEMPT, Path
from sidecar.options.conditions import Condition
from sidecar.options.fields import FieldUse
from sidecar.options.values import Options, Text, doc

if TYPE_CHECKING:
    from sidecar.rules.edits import Edits

PART_RECORDS, PART_BYTES = 500, 512 << 10  # about how much of a large release is made at a time

Clock = Annotated[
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


class RuleContext(NamedTuple):
    """What a rule needs while it handles one chunk."""

    now_ns: int
    max_bytes: int = 2**62  # the tenant's budget
    remote_keys: Mapping[bytes, int] | None = None  # keys that other replicas delivered, with their times
    selected: bytes | None = None  # for a rule that `sees_unselected`: the mask of the records that it applies to
    chunk_key: bytes = b""  # the same for each try of one chunk; empty if its protocol gives it no id


class NewKeys(NamedTuple):
    """Keys to publish to other replicas."""

    prefix: str  # names the tenant, the listener and the rule
    window_ns: int
    keys: list[tuple[bytes, int]]  # each with the time of its record


class Outcome(NamedTuple):
    chunk: Chunk  # what goes on now
    verdicts: bytes = b""  # KEPT, DROPPED, OPENED or HELD for each record fed; empty if all were kept
    digests: bytes = b""  # their keys, if it has any
    missing: int = 0
    errors: int = 0
    new_keys: NewKeys | None = None


class Rule:
    """One tenant's running rule. The defaults suit a rule with no state."""

    suppresses = False  # it drops records, so it must not see a retry of a chunk that it has seen
    sees_unselected = False  # it is also given the records that it does not apply to, and must pass them
    exempt_flags = EXEMPT | BLANK  # a record with one of these must pass
    edits = False  # it has no state, and only changes fields; it implements `edit` in place of `apply`
    removes = False  # its edits make records smaller, which counts as a saving

    @property
    def size_bytes(self) -> int:
        return 0

    @property
    def keys(self) -> int:
        return 0

    @property
    def held(self) -> int:
        return 0

    @property
    def evictions(self) -> int:
        """How often it has forgotten a key, or released early, for want of room."""
        return 0

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        return self.edit(chunk)

    def edit(self, chunk: Chunk) -> Outcome:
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

    def held_since(self) -> int | None:
        """Every record judged HELD before this arrival time has left. None if they all have."""
        return None

    def still_held(self, chunk: Chunk, arrived_ns: int) -> bytes | None:
        """Of these records, which it judged HELD at that time, the mask of those that may not have left yet."""
        return None

    def snapshot(self) -> Iterable[bytes]:
        """At a clean stop, after `drain`: what it has learned, in pages for `restore`. It may forget it meanwhile."""
        return ()

    def restore(self, page: bytes, now_ns: int) -> None:
        pass

    def shared_keys(self, chunk: Chunk, now_ns: int) -> tuple[str, list[bytes]] | None:
        """Its prefix in the shared store, and the keys of these records to look up there. It must change no state."""
        return None

    def open_counts(self) -> Iterable[Chunk]:
        """The summaries that `drain` would release now, in parts, for a checkpoint. It must change no state."""
        return ()

    def use_ids(self, wanted: bool) -> None:
        """Whether its summaries should have an id, because their records are retained."""

    def hide(self, edits: "Edits") -> None:
        """These edits come after it. It must keep what they hide out of any place that their paths do not reach."""

    def top(self, count: int) -> list[tuple[int, Record]]:
        """The count and a sample of the most repeated keys, if it holds samples."""
        return []


class RuleOptions(Options, frozen=True, kw_only=True, tag_field="type"):
    """Options that every rule takes."""

    name: Annotated[Text | None, doc("The rule's name in reports and metrics. By default, its type.")] = None
    when: Annotated[Condition | None, doc("Apply the rule only to records that meet this condition.")] = None
    unless: Annotated[Condition | None, doc("Skip the rule for records that meet this condition.")] = None
    dry_run: Annotated[bool, doc("Report what the rule would do, but change nothing.")] = False

    def start(self, owner: str) -> Rule:
        """A fresh rule. `owner` names its tenant and listener."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def overwrites(self) -> tuple[Path, ...]:
        """For a rule that edits, the paths whose old values it may remove or replace."""
        return ()

    @cached_property
    def editor(self) -> Rule:
        """A rule that edits has no state, so this one serves all tenants."""
        return self.start("")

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
    def timed(self) -> bool:
        """Whether the times of records change its result."""
        return False

    @cached_property
    def identity(self) -> str:
        """A hash of the options. A rule with the same hash takes over the state after a reload or a restart."""
        options = msgspec.to_builtins(self, enc_hook=str, order="sorted")
        options.pop("name", None)
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(options))

    def hidden_by(self, later: "Edits") -> "Edits":
        """Of the edits that come after it, those that its copies of records must have."""
        return later

    def uses(self) -> Iterator[FieldUse]:
        """The fields that it reads from the records that it applies to, such as those of its key."""
        return iter(())

    def selector_uses(self) -> Iterator[FieldUse]:
        for option, condition in (("when", self.when), ("unless", self.unless)):
            yield from condition.uses(option) if condition else ()

    def selects(self, chunk: Chunk) -> bytes | None:
        """The mask of records that the rule applies to; None for all."""
        exempt = inverted(self.unless.test(chunk)) if self.unless else None
        if self.when is None:
            return exempt
        return self.when.test(chunk) if exempt is None else both(self.when.test(chunk), exempt)
