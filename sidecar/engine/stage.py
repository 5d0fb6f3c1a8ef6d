"""A stage is one rule of a pipeline, with its conditions, its dry run and its counters."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import cast

import msgspec

from sidecar import log
from sidecar.chunk import EMPTY, Chunk, both, either, inverted, selector
from sidecar.engine.breakdown import REASONS, Breakdown
from sidecar.engine.field_watch import FieldWatch
from sidecar.engine.stats import RuleStats
from sidecar.kernel.types import BLANK, DROPPED, EXEMPT, HELD, OPAQUE, RELEASED, Reason
from sidecar.options.conditions import Condition
from sidecar.rules.base import Counts, Outcome, RuleContext, RuleOptions
from sidecar.rules.edits import Editor, Edits
from sidecar.rules.stateful import Filter, Holder, Rule, Stateful

_DROPPED, HELD_MASK = selector(DROPPED), selector(HELD)
_FIRST = int(Reason.FIRST)
_DEDUP_FIELDS = ((b"dedup",), (b"attributes", b"dedup"))  # OTLP carries it as an attribute


def is_plain(chunk: Chunk) -> bool:
    """Asking this once of a whole chunk saves asking it of each tenant's part."""
    return 1 not in chunk.flagged(OPAQUE | EXEMPT | BLANK) and not chunk.mentions(b"dedup")


class _Editing(Rule):
    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        return self._editor.edit(chunk)


class Stage:
    def __init__(self, options: RuleOptions, owner: str, name: str, stats: RuleStats) -> None:
        self.options, self.owner = options, owner
        self.name, self.stats = name, stats
        self.stateful = options if isinstance(options, Stateful) else None
        self.counts = bool(self.stateful and self.stateful.counts)
        self.keeps_counts = bool(self.stateful and self.stateful.keeps_counts and not options.dry_run)
        self.holds_counts = bool(self.stateful and self.stateful.holds_counts and not options.dry_run)
        self.rule = _Editing(options) if isinstance(options, Editor) else cast(Stateful, options).start(owner)
        # Each callback runs once the rule has released all that it held by that time. The oldest is first.
        self.after_release: deque[tuple[int, Callable[[int], None]]] = deque()
        self._evictions = 0
        self.changes = 0  # it grows whenever the rule's counts may have changed
        self.saved_bytes = 0  # for the pipeline's forecast, since `stats` is shared with other names
        self.is_retained = False  # the records that the rule drops or holds are retained
        self.later_edits = Edits()
        self.breakdown: Breakdown | None = None  # for a filter
        self._collected = 0  # what `changes` was at the last `collect`
        self._counted: list[Condition] = []  # they find the records in which earlier rules have written counts
        self.watches: tuple[FieldWatch, FieldWatch] | None = None  # as from `FieldWatches.of_rule`

    @property
    def filter(self) -> Filter | None:
        return self.rule if isinstance(self.rule, Filter) else None

    def held_since(self) -> int | None:
        return self.rule.held_since() if isinstance(self.rule, Holder) else None

    def set_retained(self, tenant_retains: bool) -> None:
        self.is_retained = bool(
            tenant_retains and self.stateful and self.stateful.is_lossy and not self.options.dry_run
        )
        if self.filter:
            self.filter.use_ids(self.is_retained)

    def set_later_edits(self, edits: Edits) -> None:
        self.later_edits = edits
        self.rule.hide(edits)

    def set_earlier(self, stages: list["Stage"]) -> None:
        rules = [each.stateful for each in stages if self.filter and each.stateful and not each.options.dry_run]
        self._counted = [rule.stands_for_others for rule in rules if rule.stands_for_others]

    def collect(self) -> None:
        """Take the rule's tallies. It costs time for each source."""
        if self.breakdown and self.filter and self._collected != self.changes:
            self._collected = self.changes
            for name, received_bytes, sent_bytes in self.filter.take_tallies():
                self.breakdown.add(name, received_bytes, sent_bytes)
                self.stats.sent_bytes.update(dict(zip(REASONS, sent_bytes, strict=True)))

    def restart(self) -> None:
        if self.stateful:
            with contextlib.suppress(Exception):  # the rule has failed already
                self.collect()
            self.rule, self._evictions = self.stateful.start(self.owner), 0
            self.set_later_edits(self.later_edits)
            self.set_retained(self.is_retained)

    def apply(self, chunk: Chunk, context: RuleContext, is_plain: bool = False) -> tuple[Chunk, Chunk, Outcome]:
        """Returns what goes on, the records that the rule was given, and what the rule did with them."""
        options = self.options
        mask = options.selects(chunk) if options.when or options.unless else None
        if self.stateful and not is_plain and 1 in (exempt := self.exempt(chunk)):
            mask = inverted(exempt) if mask is None else both(mask, inverted(exempt))
        if self.watches:
            self._watch(self.watches, chunk, mask, context.now_ns)
        is_counted = context.is_repeated and self.counts  # by the first try, so now they are dropped unseen
        if mask is not None and self.rule.sees_unselected and not is_counted:
            context, mask = msgspec.structs.replace(context, selected=mask), None
        fed = chunk if mask is None else chunk.take(mask)
        try:
            outcome = Outcome(EMPTY, bytes([DROPPED]) * len(fed)) if is_counted else self._run(fed, context)
            self._count(fed, outcome, None if options.dry_run else context.counts)
        except Exception as error:  # a fault of ours must cost no record
            log.bug("a rule failed, and its records passed", error, owner=self.owner, rule=self.name)
            self._count(fed, outcome := Outcome(fed, errors=len(fed)), None)
        if _FIRST in outcome.reasons:
            self._sample(fed, outcome.reasons, context.now_ns)
        passed = outcome.chunk
        if mask is not None:
            skipped = chunk.take(inverted(mask))
            self.stats.received += len(skipped)
            self.stats.received_bytes += skipped.size()
            passed = Chunk.merge([passed, skipped])
        if options.dry_run:
            self.stats.samples.note(fed, outcome, self.later_edits.show)
            return chunk, EMPTY, Outcome(EMPTY)
        return passed, fed, outcome

    def _sample(self, fed: Chunk, reasons: bytes, now_ns: int) -> None:
        try:
            if self.breakdown:
                self.breakdown.sample(fed, reasons, cast(Filter, self.rule), self.later_edits, now_ns)
        except Exception as error:  # the records' fate is decided, and must not depend on this
            log.bug("records could not be sampled", error, owner=self.owner, rule=self.name)

    def _watch(self, watches: tuple[FieldWatch, FieldWatch], chunk: Chunk, mask: bytes | None, now_ns: int) -> None:
        reaching, selected = watches
        if reaching.doubts:
            reaching.note(chunk, now_ns)
        if selected.doubts:
            selected.note(chunk if mask is None else chunk.take(mask), now_ns)
        elif not reaching.doubts:
            self.watches = None

    def _run(self, fed: Chunk, context: RuleContext) -> Outcome:
        return self.rule.apply(fed, context)

    def exempt(self, chunk: Chunk) -> bytes:
        """The mask of records that must pass. A summary must, and so must a `dedup` field that one would overwrite."""
        has_ids = self.stateful and self.stateful.has_ids
        mask = chunk.flagged(self.rule.exempt_flags)
        for path in _DEDUP_FIELDS:
            if 1 in (found := chunk.present(path)):
                mask = either(mask, found if has_ids else chunk.present((*path, b"count")))
        for condition in self._counted:
            mask = either(mask, condition.test(chunk))
        return mask

    def top(self, count: int) -> list[tuple[int, str]]:
        """The count and a sample of the most repeated keys."""
        return [(total, self.later_edits.show(record)) for total, record in self.rule.top(count)]

    def run_callbacks(self, now_ns: int) -> None:
        while self.after_release and ((since := self.held_since()) is None or since > self.after_release[0][0]):
            self.after_release.popleft()[1](now_ns)

    def released(self, chunk: Chunk) -> Chunk:
        """Count what the rule released outside `apply`, and return what goes on."""
        self.changes += len(chunk)
        self.stats.released += len(chunk)
        size_bytes = chunk.size()
        self.stats.released_bytes += size_bytes
        self.saved_bytes -= size_bytes
        self._count_evictions()
        return EMPTY if self.options.dry_run else chunk

    def _count(self, fed: Chunk, outcome: Outcome, counts: Counts | None) -> None:
        stats, verdicts = self.stats, outcome.verdicts
        records, size_bytes = len(fed), fed.size()
        suppressed, absorbed = verdicts.count(DROPPED), verdicts.count(HELD)
        released = len(outcome.chunk) + suppressed + absorbed - records
        if released < 0:
            raise AssertionError("records are gone that have no verdict")
        self.changes += records
        stats.received += records
        stats.received_bytes += size_bytes
        if suppressed:
            suppressed_bytes = size_bytes if suppressed == records else fed.size(verdicts.translate(_DROPPED))
            stats.suppressed += suppressed
            stats.suppressed_bytes += suppressed_bytes
            self.saved_bytes += suppressed_bytes
            size_bytes -= suppressed_bytes
        if absorbed:
            absorbed_bytes = fed.size(verdicts.translate(HELD_MASK))
            stats.absorbed += absorbed
            stats.absorbed_bytes += absorbed_bytes
            self.saved_bytes += absorbed_bytes
            size_bytes -= absorbed_bytes
        if released:
            released_bytes = max(outcome.chunk.size() - size_bytes, 0)
            stats.released += released
            stats.released_bytes += released_bytes
            self.saved_bytes -= released_bytes
        if outcome.removed_bytes:
            stats.removed_bytes += outcome.removed_bytes
            self.saved_bytes += outcome.removed_bytes
        if counts is not None and (suppressed or absorbed):
            if 1 in (earlier := fed.flagged(RELEASED)):  # those came in another chunk, and were counted with it
                suppressed -= both(earlier, verdicts.translate(_DROPPED)).count(1)
                absorbed -= both(earlier, verdicts.translate(HELD_MASK)).count(1)
            counts.suppressed += suppressed
            counts.absorbed += absorbed
        if outcome.incomplete:
            stats.incomplete_requests += outcome.incomplete
        if outcome.missing:
            stats.missing += outcome.missing
            log.warning("records lack a field that a rule needs, and passed", owner=self.owner, rule=self.name)
        if outcome.errors:
            stats.errors += outcome.errors
            log.warning("a rule could not handle some values", owner=self.owner, rule=self.name)
        if suppressed < records or released:
            self._count_evictions()

    def _count_evictions(self) -> None:
        evictions = self.rule.evictions
        self.stats.evictions += evictions - self._evictions
        self._evictions = evictions
