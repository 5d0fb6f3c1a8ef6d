"""A stage is one rule of a pipeline, with its conditions, its dry run and its counters."""

from collections import deque
from collections.abc import Callable

from sidecar import log
from sidecar.chunk import EMPTY, Chunk, both, either, inverted, selector
from sidecar.engine.field_watch import FieldWatch
from sidecar.engine.stats import Counts, RuleStats
from sidecar.kernel.types import DROPPED, HELD, RELEASED
from sidecar.rules.base import Outcome, RuleContext, RuleOptions
from sidecar.rules.edits import Edits

_DROPPED, HELD_MASK = selector(DROPPED), selector(HELD)
_DEDUP_FIELDS = ((b"dedup",), (b"attributes", b"dedup"))  # OTLP carries it as an attribute


class Stage:
    __slots__ = (
        "_evictions",
        "after_release",
        "changes",
        "is_retained",
        "later_edits",
        "name",
        "options",
        "owner",
        "rule",
        "stats",
        "watches",
    )

    def __init__(self, options: RuleOptions, owner: str, name: str, stats: RuleStats) -> None:
        self.options, self.owner, self.name, self.stats = options, owner, name, stats
        self.rule = options.start(owner)
        # Each callback runs once the rule has released all that it held by that time. The oldest is first.
        self.after_release: deque[tuple[int, Callable[[int], None]]] = deque()
        self._evictions = 0
        self.changes = 0  # it grows whenever the rule's counts may have changed
        self.is_retained = False  # the records that the rule drops or holds are retained
        self.later_edits = Edits()
        self.watches: tuple[FieldWatch, FieldWatch] | None = None  # as from `FieldWatches.of_rule`

    def set_retained(self, tenant_retains: bool) -> None:
        self.is_retained = tenant_retains and self.options.is_lossy and not (self.rule.edits or self.options.dry_run)
        self.rule.use_ids(self.is_retained)

    def set_later_edits(self, edits: Edits) -> None:
        self.later_edits = edits
        self.rule.hide(edits)

    def restart(self) -> None:
        self.rule, self._evictions = self.options.start(self.owner), 0
        self.rule.hide(self.later_edits)
        self.rule.use_ids(self.is_retained)

    def apply(
        self, chunk: Chunk, context: RuleContext, counts: Counts | None, repeated: bool = False
    ) -> tuple[Chunk, Chunk, Outcome]:
        """Returns what goes on, the records that the rule was given, and what the rule did with them.

        `repeated` records have been through the rules before, so a rule that counts drops them unseen.
        """
        stats = self.stats
        stats.received += len(chunk)
        stats.received_bytes += chunk.size()
        mask, is_counted = self.options.selects(chunk), repeated and self.options.counts
        if not self.rule.edits and 1 in (exempt := self.exempt(chunk)):
            mask = inverted(exempt) if mask is None else both(mask, inverted(exempt))
        if self.watches:
            reaching, selected = self.watches
            if reaching.doubts:
                reaching.note(chunk, context.now_ns)
            if selected.doubts:
                selected.note(chunk if mask is None else chunk.take(mask), context.now_ns)
        if mask is not None and self.rule.sees_unselected and not is_counted:
            context, mask = context._replace(selected=mask), None
        fed = chunk if mask is None else chunk.take(mask)
        try:
            outcome = Outcome(EMPTY, bytes([DROPPED]) * len(fed)) if is_counted else self._run(fed, context)
            suppressed, absorbed = outcome.verdicts.count(DROPPED), outcome.verdicts.count(HELD)
            if len(outcome.chunk) + suppressed + absorbed < len(fed):
                raise AssertionError("records are gone that have no verdict")
        except Exception as error:  # a fault of ours must cost no record
            log.bug("a rule failed, and its records passed", error, owner=self.owner, rule=self.name)
            outcome, suppressed, absorbed = Outcome(fed, errors=len(fed)), 0, 0
        self._count(fed, outcome, suppressed, absorbed, None if self.options.dry_run else counts)
        if self.options.dry_run:
            stats.samples.note(fed, outcome, self.later_edits.show)
            return chunk, EMPTY, Outcome(EMPTY)
        return outcome.chunk if mask is None else Chunk.merge([outcome.chunk, chunk.take(inverted(mask))]), fed, outcome

    def _run(self, fed: Chunk, context: RuleContext) -> Outcome:
        return self.rule.apply(fed, context)

    def exempt(self, chunk: Chunk) -> bytes:
        """The mask of records that must pass. A summary must, and so must a `dedup` field that one would overwrite."""
        mask = chunk.flagged(self.rule.exempt_flags)
        for path in _DEDUP_FIELDS:
            if 1 in (found := chunk.present(path)):
                mask = either(mask, found if self.options.has_ids else chunk.present((*path, b"count")))
        return mask

    def top(self, count: int) -> list[tuple[int, str]]:
        """The count and a sample of the most repeated keys."""
        return [(total, self.later_edits.show(record)) for total, record in self.rule.top(count)]

    def run_callbacks(self, now_ns: int) -> None:
        while self.after_release and ((since := self.rule.held_since()) is None or since > self.after_release[0][0]):
            self.after_release.popleft()[1](now_ns)

    def released(self, chunk: Chunk) -> Chunk:
        """Count what the rule released outside `apply`, and return what goes on."""
        self.changes += len(chunk)
        self.stats.released += len(chunk)
        self.stats.released_bytes += chunk.size()
        self._count_evictions()
        return EMPTY if self.options.dry_run else chunk

    def _count(self, fed: Chunk, outcome: Outcome, suppressed: int, absorbed: int, counts: Counts | None) -> None:
        stats, verdicts = self.stats, outcome.verdicts
        suppressed_bytes = fed.size(verdicts.translate(_DROPPED)) if suppressed else 0
        absorbed_bytes = fed.size(verdicts.translate(HELD_MASK)) if absorbed else 0
        self.changes += len(fed)
        stats.suppressed += suppressed
        stats.suppressed_bytes += suppressed_bytes
        stats.absorbed += absorbed
        stats.absorbed_bytes += absorbed_bytes
        if released := len(outcome.chunk) - (len(fed) - suppressed - absorbed):
            stats.released += released
            stats.released_bytes += max(outcome.chunk.size() - (fed.size() - suppressed_bytes - absorbed_bytes), 0)
        if self.rule.removes:
            stats.removed_bytes += max(fed.size() - outcome.chunk.size(), 0)
        if counts is not None and (suppressed or absorbed):
            if 1 in (earlier := fed.flagged(RELEASED)):  # those came in another chunk, and were counted with it
                suppressed -= both(earlier, verdicts.translate(_DROPPED)).count(1)
                absorbed -= both(earlier, verdicts.translate(HELD_MASK)).count(1)
            counts.suppressed += suppressed
            counts.absorbed += absorbed
        if outcome.missing:
            stats.missing += outcome.missing
            log.warning("records lack a field that a rule needs, and passed", owner=self.owner, rule=self.name)
        if outcome.errors:
            stats.errors += outcome.errors
            log.warning("a rule could not handle some values", owner=self.owner, rule=self.name)
        self._count_evictions()

    def _count_evictions(self) -> None:
        evictions = self.rule.evictions
        self.stats.evictions += evictions - self._evictions
        self._evictions = evictions
