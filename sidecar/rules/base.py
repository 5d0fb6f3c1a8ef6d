"""What all rules share. A rule touches no socket, file or clock: the time is always an argument.

There are three kinds. An `Editor` is in edits.py, and a `Filter` and a `Holder` are in stateful.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import msgspec
import xxhash

from sidecar.chunk import Chunk, both, inverted
from sidecar.options.conditions import Condition
from sidecar.options.fields import FieldUse
from sidecar.options.values import Options, Text, doc


@dataclass(slots=True)
class Counts:
    """What became of one chunk's own records."""

    received: int = 0
    suppressed: int = 0
    absorbed: int = 0

    @property
    def kept(self) -> int:
        return self.received - self.suppressed - self.absorbed


class RuleContext(msgspec.Struct):
    """What the rules need while they handle one chunk."""

    now_ns: int
    max_bytes: int = 2**62  # the tenant's budget
    remote_keys: Mapping[bytes, int] | None = None  # keys that other replicas delivered, with their times
    selected: bytes | None = None  # for a rule that `sees_unselected`: the mask of the records that it applies to
    chunk_key: bytes = b""  # the same for each try of one chunk; empty if its protocol gives it no id
    counts: Counts | None = None
    is_retry: bool = False  # its sender sent it before, and that output may be gone, so nothing is suppressed
    is_repeated: bool = False  # its sender sent it before, and that output is on its way, so nothing counts it again
    is_plain: bool = False  # all its records are logs, and none is exempt or a summary


class NewKeys(NamedTuple):
    """Keys to publish to other replicas."""

    prefix: str  # names the tenant, the listener and the rule
    window_ns: int
    keys: list[tuple[bytes, int]]  # each with the time of its record


class Outcome(msgspec.Struct):
    chunk: Chunk  # what goes on now
    verdicts: bytes = b""  # KEPT, DROPPED, OPENED or HELD for each record fed; empty if all were kept
    digests: bytes = b""  # their keys, if it has any
    missing: int = 0
    errors: int = 0
    removed_bytes: int = 0  # of the fields that it took out of records that it kept
    new_keys: NewKeys | None = None
    carrying: Chunk | None = None  # the kept records that carry a count of dropped ones
    finished: bytes = b""  # the mask of HELD records that have left again, along with all of their group
    incomplete: int = 0  # failed requests that may lack lines, for want of room
    reasons: bytes = b""  # a `Reason` for each record fed, if the rule gives any
    continues: bytes = b""  # if the rule follows events, 1 for each record fed that continues one of its source


class Cause(msgspec.Struct, omit_defaults=True):
    """Why so many of a source's lines pass as the first of their pattern.

    `fields`, `by` (the rule's option names the fields), `tag` and `word` say what differs. With `seldom` nothing does,
    so the lines' windows had ended. With `edited` nothing does after the later rules' edits. `varied` is all the rest.
    """

    kind: Literal["fields", "by", "tag", "word", "seldom", "edited", "varied"]
    fields: list[str] = []  # for `word`, the one that has the text
    word: str = ""  # the one before the place that differs; empty if there is none
    pattern: str = ""  # it matches from that word to the end of the place


class RuleOptions(Options, frozen=True, kw_only=True, tag_field="type"):
    """Options that every rule takes."""

    name: Annotated[Text | None, doc("The rule's name in reports and metrics. By default, its type.")] = None
    when: Annotated[Condition | None, doc("Apply the rule only to records that meet this condition.")] = None
    unless: Annotated[Condition | None, doc("Skip the rule for records that meet this condition.")] = None
    dry_run: Annotated[bool, doc("Report what the rule would do, but change nothing.")] = False

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @cached_property
    def identity(self) -> str:
        """A hash of the options. A rule with the same hash takes over the state after a reload or a restart."""
        options = msgspec.to_builtins(self, enc_hook=str, order="sorted")
        options.pop("name", None)
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(options))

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
