"""`condense`: learn the patterns of log lines, pass the first of each, and count the rest."""

import functools
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from sidecar import kernel
from sidecar.chunk import SECOND, Chunk, Record, both, either, inverted, pack
from sidecar.kernel import conventions
from sidecar.kernel.types import ALL_ERRORS, EXEMPT, CondenseSpec, KeySpec, Tally
from sidecar.options.fields import FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Count, Duration, Options, Size, doc
from sidecar.rules import events
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.condense.vocabulary import TOKENIZER
from sidecar.rules.edits import Edits
from sidecar.rules.stateful import PART_BYTES, PART_RECORDS, Filter, OpenCounts, Rule, Stateful, WindowClock

_ALLOWANCE = 100
_IDLE_NS = 5 * SECOND  # how long the next line of a trace may take, since a shipper may send it in its next chunk
_SNAPSHOT_VERSION = b"\2"


class Trace(Options, frozen=True, kw_only=True):
    """How `condense` keeps all the lines of a request, which it finds by their trace id."""

    sample: Annotated[float, doc("The share of traces that are always whole.", ge=0, le=1)] = 0.01
    within: Annotated[Duration, doc("How long dropped lines are kept, in case their request fails.")] = Duration.parse(
        "30s"
    )
    fields: Annotated[
        tuple[TargetPath, ...], doc("More fields, or keys in the text, that identify a request, such as `request_id`.")
    ] = ()


class Condense(Stateful, frozen=True, kw_only=True, tag="condense"):
    """Learns the patterns of log lines, passes the first record of each, and sends a summary of the rest."""

    fields: Annotated[
        tuple[TargetPath, ...], doc("The fields to learn from. By default, the message and the rest of the record.")
    ] = ()
    ignore: Annotated[tuple[TargetPath, ...], doc("Fields that never keep two records apart.")] = ()
    by: Annotated[
        tuple[FieldPath, ...],
        doc("More fields that records never merge across, besides their source."),
    ] = ()
    window: Annotated[Duration, doc("The length of a pattern's first window.")] = Duration.parse("60s")
    max_window: Annotated[
        Duration | None, doc("A pattern that keeps repeating doubles its window up to this. By default, 5 minutes.")
    ] = None
    errors: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=10**9)] | Literal["count", "pass"],
        doc("How many errors pass unchanged, for each source in each minute. `pass` is all, and `count` is none."),
    ] = _ALLOWANCE
    outliers: Annotated[
        bool, doc("Pass lines that have an unusual number. They get an allowance as large as that of `errors`, or 100.")
    ] = True
    trace: Annotated[
        Trace | bool, doc("Keep failed and slow requests whole, and a sample of the rest. `false` turns it off.")
    ] = True
    values: Annotated[int, doc("How many words a summary lists for each part that varied.", ge=0, le=100)] = 5
    summary: Annotated[bool, doc("Send a summary of the records that were dropped.")] = True
    clock: WindowClock = "record"
    max_count: Annotated[Count, doc("The most patterns with an open window. 0 is no limit.")] = 0
    max_size: Annotated[Size | None, doc("The most memory that the rule takes.")] = None

    def __post_init__(self) -> None:
        if self.max_window and self.max_window < self.window:
            raise ValueError(f'"max_window" ({self.max_window}) is shorter than "window" ({self.window})')

    @property
    def counts(self) -> bool:
        return self.summary

    @property
    def has_ids(self) -> bool:
        return self.summary

    @property
    def window_clock(self) -> WindowClock:
        return self.clock

    @cached_property
    def keyer(self) -> kernel.Keyer | None:
        return kernel.Keyer(KeySpec(tuple(path.steps for path in self.by), missing="distinct")) if self.by else None

    @cached_property
    def spec(self) -> CondenseSpec:
        errors = self.errors if isinstance(self.errors, int) else {"count": 0, "pass": ALL_ERRORS}[self.errors]
        trace = self.trace if isinstance(self.trace, Trace) else Trace()
        return CondenseSpec(
            fields=tuple(path.steps for path in self.fields),
            source_names=tuple(map(conventions.path_of, conventions.SOURCE_NAME)),
            text_fields=(self.fields[0].steps,) if self.fields else tuple(map(conventions.path_of, conventions.TEXT)),
            part_marks=tuple(
                (conventions.path_of(mark.field), pack(mark.value), mark.longest) for mark in conventions.PART_MARKS
            ),
            window_ns=int(self.window),
            max_window_ns=int(self.max_window or max(self.window, 300 * SECOND)),
            idle_ns=min(_IDLE_NS, self.window // 2),
            record_clock=self.clock == "record",
            errors=errors,
            outliers=(errors if 0 < errors < ALL_ERRORS else _ALLOWANCE) if self.outliers else 0,
            within_ns=0 if self.trace is False else int(trace.within),
            sample_threshold=2**56 - round(trace.sample * 2**56),
            trace_names=tuple(step for path in trace.fields for step in path.steps[-1:] if isinstance(step, bytes)),
            values=self.values,
            summary=self.summary,
            max_count=self.max_count,
        )

    def uses(self) -> Iterator[FieldUse]:
        yield from key_uses("fields", self.fields)
        yield from key_uses("by", self.by)

    def start(self, owner: str) -> Rule:
        return _Condenser(self)


class _Condenser(Filter):
    exempt_flags = EXEMPT  # a blank line may be part of a stack trace
    sees_unselected = True  # an exempt line may start a stack trace, whose other lines must then pass with it

    def __init__(self, options: Condense) -> None:
        self._options, self._condenser = options, kernel.Condenser(options.spec, TOKENIZER, events.for_condense())
        self._hidden: set[bytes] = set()

    @property
    def size_bytes(self) -> int:
        return self._condenser.size_bytes

    @property
    def keys(self) -> int:
        return len(self._condenser)

    @property
    def held(self) -> int:
        return self._condenser.held

    @property
    def evictions(self) -> int:
        return self._condenser.evictions

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        options, condenser = self._options, self._condenser
        selected = context.selected or b"\1" * len(chunk)
        missing = 0
        errors, incomplete = condenser.errors, condenser.incomplete_requests
        if options.fields:
            absent = inverted(functools.reduce(either, (chunk.present(path.steps) for path in options.fields)))
            missing, selected = both(selected, absent).count(1), both(selected, inverted(absent))
        max_bytes = min(options.max_size or context.max_bytes, context.max_bytes)
        out, verdicts, digests, reasons, continues = condenser.admit(
            chunk, *self._view(chunk), selected, context.now_ns, max_bytes
        )
        incomplete = condenser.incomplete_requests - incomplete
        return Outcome(
            out,
            verdicts,
            digests,
            missing,
            condenser.errors - errors,
            reasons=reasons,
            continues=continues,
            incomplete=incomplete,
        )

    def _view(self, chunk: Chunk) -> tuple[Chunk, bytes]:
        """The records without the fields of `ignore`, and their digests under `by`."""
        groups = self._options.keyer.digest(chunk, 0)[0] if self._options.keyer else b""
        for path in self._options.ignore:
            chunk = chunk.remove(path.steps)
        return chunk, groups

    def forget(self, chunk: Chunk) -> Chunk:
        return self._condenser.forget(*self._view(chunk))

    def take_tallies(self) -> list[Tally]:
        return self._condenser.take_tallies()

    def source_names(self, chunk: Chunk) -> list[bytes]:
        return self._condenser.source_names(self._view(chunk)[0])

    def next_due(self) -> int | None:
        return self._condenser.next_due()

    def expire(self, now_ns: int) -> Chunk:
        return self._condenser.expire(now_ns, PART_RECORDS, PART_BYTES)

    def shrink(self, max_bytes: int) -> Chunk:
        return self._condenser.shrink(max(max_bytes, 0))

    def drain(self) -> Iterator[Chunk]:
        left = self.keys + self.held
        while self.held and left > 0:
            before = self.keys
            yield self._condenser.drain(PART_RECORDS, PART_BYTES)
            left -= max(before - self.keys, 1)

    def open_counts(self) -> Iterator[OpenCounts]:
        parts = self.size_bytes // PART_BYTES + 1
        return (self._condenser.open_counts(part, parts) for part in range(parts))

    def changed_counts(self, is_whole: bool) -> OpenCounts:
        return self._condenser.changed_counts(is_whole)

    def hide(self, edits: Edits) -> None:
        """The last name in a path is enough to find its field, however a record nests it or spells it flat."""
        keys = ([step for step in path if isinstance(step, bytes)] for path in edits.paths)
        names = {each[-1].rpartition(b".")[2] for each in keys}
        if names != self._hidden:
            self._hidden = names
            self._condenser.hide(list(names))

    def top(self, count: int) -> list[tuple[int, Record]]:
        return self._condenser.top(count)

    def snapshot(self) -> Iterator[bytes]:
        if learned := self._condenser.dump():
            yield _SNAPSHOT_VERSION + learned

    def restore(self, page: bytes, now_ns: int) -> None:
        if page.startswith(_SNAPSHOT_VERSION):
            self._condenser.load(page[1:])
