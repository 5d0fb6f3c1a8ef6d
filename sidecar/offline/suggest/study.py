"""Measures each candidate on a sample, and keeps those that save enough."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sidecar.chunk import Chunk
from sidecar.offline.clock import TimeField
from sidecar.offline.suggest.candidates import CONDENSE, LEVELS, candidates, condense_rule
from sidecar.offline.suggest.measure import Measurement, measure
from sidecar.offline.suggest.metadata import Removal, find_removal
from sidecar.offline.suggest.outcomes import Outcomes
from sidecar.offline.suggest.profile import Field, Role, profile, time_field
from sidecar.offline.suggest.sample import Sample
from sidecar.options.paths import FieldPath

_WORTHWHILE = 0.01  # A candidate must save this share of the records more than the one before it.


class Suggestion(NamedTuple):
    name: str
    rule: dict[str, Any]
    ignored: list[Field]
    result: Measurement


class Study(NamedTuple):
    sample: Sample
    fields: list[Field]
    clock: TimeField | None  # what read the times, unless the records came with them
    records: int
    untimed: int
    span_ns: int  # from the earliest record to the latest
    suggestions: list[Suggestion]
    unprofitable: list[Suggestion]  # worthwhile only without their summaries
    unsafe: list[Suggestion]  # they merge records of different severities or statuses
    removal: Removal | None

    @property
    def time_field(self) -> FieldPath | None:
        return self.clock.path if self.clock else None


def study(
    sample: Sample,
    given: TimeField | None,
    window: str,
    summary: bool,
    now_ns: int,
    only: Collection[str] = (CONDENSE, *LEVELS),
    tenant_from: FieldPath | None = None,
) -> Study:
    """`given` says where and how records have their time, if the user has. `only` names the candidates to measure."""
    spread, decoded = sample.spread()
    fields = profile(decoded)
    clock = _set_times(sample, spread, fields, given)
    if len(sample.sources) > 1:
        sample.interleave()
    times = [time_ns for chunk in sample.logs() for time_ns in chunk.times()]
    known = [time_ns for time_ns in times if time_ns is not None]
    suggestions: list[Suggestion] = []
    unprofitable: list[Suggestion] = []
    unsafe: list[Suggestion] = []
    levels = [each for each in candidates(fields) if each.name in only] if LEVELS.keys() & only else []
    outcomes = Outcomes(list(sample.logs())) if levels else None
    tried, least = None, _WORTHWHILE * len(times)
    for candidate in levels:
        if (rule := candidate.rule(window, summary)) == tried:
            continue
        tried, before = rule, suggestions[-1].result if suggestions else None
        result = measure(rule, sample.chunks, now_ns, before, outcomes)
        suggestion, traffic = Suggestion(candidate.name, rule, candidate.ignore, result), result.traffic
        saved = (before.traffic.emitted if before else traffic.received) - traffic.emitted
        if result.hidden:
            unsafe.append(suggestion)
        elif saved >= least and traffic.emitted_bytes < traffic.received_bytes:
            suggestions.append(suggestion)
        elif not suggestions and result.suppressed >= least:
            unprofitable.append(suggestion)
    if CONDENSE in only:
        rule = condense_rule(window, summary)
        result = measure(rule, sample.chunks, now_ns, None, None)  # its own patterns are what the others are judged by
        if result.traffic.received - result.traffic.emitted >= least:
            suggestions.insert(0, Suggestion(CONDENSE, rule, [], result))
    span_ns = max(known, default=0) - min(known, default=0)
    untimed = len(times) - len(known)
    removal = find_removal(sample.chunks, decoded, tenant_from)
    return Study(sample, fields, clock, len(times), untimed, span_ns, suggestions, unprofitable, unsafe, removal)


def _set_times(sample: Sample, spread: Chunk, fields: list[Field], given: TimeField | None) -> TimeField | None:
    """Gives the sample's records their times, and returns the clock that read them."""
    if given is None and None not in spread.times():
        return None
    roles = Role.TIME, Role.TEXT, Role.LABEL
    dated = [field.path for role in roles for field in fields if field.role == role and field.strings]
    for path in [given.path] if given else filter(None, [time_field(fields, spread), *dated]):
        if not given:
            (trial := TimeField(path)).timed(spread)
            if not trial.is_convincing:
                continue
        clock = TimeField(path, given.layout if given else None)
        sample.chunks = list(map(clock.timed, sample.chunks))
        return clock if clock.dated else None
    return None
