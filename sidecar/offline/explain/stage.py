"""A stage that also says what its rule did with each record."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sidecar.chunk import EMPTY, Chunk, show
from sidecar.engine.stage import Stage
from sidecar.kernel.types import (
    DIGEST_BYTES,
    DROPPED,
    EXEMPT,
    HELD,
    ID_BYTES,
    KEPT,
    NO_DIGEST,
    OPENED,
    RELEASED,
    Reason,
)
from sidecar.offline.explain.conditions import labelled
from sidecar.offline.explain.keys import key_lines
from sidecar.rules.aggregate import Aggregate
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.condense import Condense
from sidecar.rules.deduplicate import Deduplicate
from sidecar.rules.join import Join


@dataclass(slots=True)
class Notes:
    """What the stages have said since the latest record came in."""

    number: int = 0  # of that record
    lines: list[str] = field(default_factory=list)
    is_paused: bool = False  # whether that record's tenant is paused
    fate: str = ""  # it is empty unless a rule dropped or held that record


class ExplainedStage(Stage):
    def __init__(self, stage: Stage, notes: Notes) -> None:
        super().__init__(stage.options, stage.owner, stage.name, stage.stats)
        self.watches, self._notes = stage.watches, notes
        self.set_later_edits(stage.later_edits)
        self._firsts: dict[bytes, str] = {}  # for each digest, the record that later ones are repeats of
        self._outcome = Outcome(EMPTY)

    def _run(self, fed: Chunk, context: RuleContext) -> Outcome:
        self._outcome = super()._run(fed, context)
        return self._outcome

    def apply(self, chunk: Chunk, context: RuleContext, is_plain: bool = False) -> tuple[Chunk, Chunk, Outcome]:
        """The rule gets one record at a time, so that all of an outcome is about that record."""
        out = []
        for index in range(len(chunk)):
            one, self._outcome = chunk.slice(index, index + 1), Outcome(EMPTY, errors=1)  # unless the rule returns
            out += super().apply(one, context)[0].records()
            record = one.record(0)
            released = f", on the released record {show(record.body)}" if record.flags & RELEASED else ""
            self._notes.lines.append(f'rule "{self.name}"{released}')
            self._notes.lines += (f"  {line}" for line in self._explained(one))
        return Chunk(out), EMPTY, Outcome(EMPTY)  # the rest is for retaining and storing, which explain never does

    def _explained(self, one: Chunk) -> Iterator[str]:
        options, record = self.options, one.record(0)
        if self.stateful and not record.flags & EXEMPT and 1 in self.exempt(one):
            yield "skipped, because it is a summary, or has a field that a summary would overwrite"
            return
        if record.flags & EXEMPT and self.stateful:
            yield f"skipped, because the {'tenant is paused' if self._notes.is_paused else 'record is exempt'}"
            return
        yield from labelled("when", options.when, one)
        yield from labelled("unless", options.unless, one)
        if options.selects(one) == b"\0":
            cause = "when is false" if options.when and 0 in options.when.test(one) else "unless is true"
            yield f"skipped, because {cause}"
            return
        if isinstance(options, Join):
            yield from labelled("starts_when", options.starts_when, one)
            yield from labelled("ends_when", options.ends_when, one)
        yield from key_lines(options, one)
        verdict = self._outcome.verdicts[0] if self._outcome.verdicts else KEPT
        digest = self._outcome.digests[:DIGEST_BYTES]
        if isinstance(options, Condense) and digest not in (b"", NO_DIGEST):
            yield f"pattern {digest[:ID_BYTES].hex()}"
        said = self._verdict(one, verdict, digest) if self.stateful else self._edit(one)
        yield f"dry run, so nothing changes; otherwise: {said}" if options.dry_run else said
        if verdict in (DROPPED, HELD) and not (options.dry_run or record.flags & RELEASED):
            self._notes.fate = f'{"dropped" if verdict == DROPPED else "held"} by rule "{self.name}"'

    def _edit(self, one: Chunk) -> str:
        if self._outcome.errors:
            return "unchanged, because the rule cannot handle its values"
        body = self._outcome.chunk.record(0).body
        return "unchanged" if body == one.record(0).body else f"changed to {show(body)}"

    def _verdict(self, one: Chunk, verdict: int, digest: bytes) -> str:
        options, outcome = self.options, self._outcome
        first = self._firsts.get(digest)
        this = "a released record" if one.record(0).flags & RELEASED else f"record {self._notes.number}"
        if verdict == DROPPED:
            why = ""
            if isinstance(options, Deduplicate) and (options.limit_bytes or options.every):
                why = f"; {_allowance(options)}"
            fate = "dropped and counted" if self.counts else "dropped"
            return f"{fate}, as a repeat of {first or 'an earlier record'}{why}"
        if verdict == HELD:
            self._firsts[digest] = this
            if isinstance(options, Aggregate) and options.merge == "last":
                return "held, to leave when its batch ends, unless a later record with its key replaces it"
            return _HELD.get(options.kind, "held, until its interval ends")
        if outcome.missing:
            return "kept, because it lacks a field that the rule needs"
        if outcome.errors:
            return "kept, because the rule cannot read it, or it is a summary already"
        if isinstance(options, Join):
            return "kept, because it is not part of a multi-line event"
        if digest in (b"", NO_DIGEST):
            return "kept"
        if isinstance(options, Deduplicate) and verdict != OPENED:
            return f"kept, because {_allowance(options)}"
        self._firsts[digest] = this
        if isinstance(options, Condense):
            if (reason := outcome.reasons[0]) in _REASONS:
                return f"kept, {_REASONS[reason]}"
            return f"kept, although it has the pattern of {first}" if first else "kept, as the first of its pattern"
        if first:
            return f"kept, because the key of {first} has expired or was forgotten"
        return "kept, as the first record of its key"


def _allowance(options: Deduplicate) -> str:
    amount = f"{options.limit} records" if options.limit > 1 else "1 record"
    if options.limit_bytes:
        amount = f"{amount} or {options.limit_bytes}" if options.limit > 1 else str(options.limit_bytes)
    later = f", and then one in {options.every}" if options.every else ""
    return f"the limit lets {amount} of each key pass{later}"


_REASONS: dict[int, str] = {
    Reason.ERROR: "as an error that `errors` lets pass",
    Reason.OUTLIER: "as an outlier: one of its numbers is unusual",
    Reason.RARE: "because it has a rare value, in a place where values normally repeat",
    Reason.EXEMPT: "because it is part of an event that the rule may not drop",
    Reason.REQUEST: "as a line of a failed request",
    Reason.SAMPLED: "as a line of a sampled trace",
}

_HELD = {
    "aggregate": "held, to leave in the batch for its key",
    "join": "held, to leave as part of a multi-line event, or unchanged if no line joins it",
}
