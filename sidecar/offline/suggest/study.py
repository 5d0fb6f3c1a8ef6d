"""From a sample to the candidates that are worth a look."""

from typing import Any, NamedTuple

from sidecar.config.paths import FieldPath
from sidecar.errors import SidecarError
from sidecar.offline.suggest.candidates import candidates
from sidecar.offline.suggest.measure import Measurement, measure
from sidecar.offline.suggest.profile import Field, profile, time_field
from sidecar.offline.suggest.sample import Sample

_WORTHWHILE = 0.01  # of the records: what a candidate must drop beyond the one before it


class Suggestion(NamedTuple):
    name: str
    rule: dict[str, Any]
    ignored: list[Field]
    result: Measurement


class Study(NamedTuple):
    sample: Sample
    fields: list[Field]
    time_field: FieldPath | None
    records: int
    untimed: int
    span_ns: int  # from the earliest record to the latest
    suggestions: list[Suggestion]


def study(sample: Sample, clock: FieldPath | None, window: str, summary: bool, now_ns: int) -> Study:
    """`clock` is where records have their time, if the user has said."""
    spread, decoded = sample.spread()
    fields = profile(decoded)
    if clock and spread.timed(clock.steps)[1] == len(spread):
        raise SidecarError(f'--time-field: no record has an ISO 8601 date, or a number since 1970, at "{clock}"')
    if clock is None and None in spread.times():
        clock = time_field(fields, spread)
    if clock:
        sample.chunks = [chunk.timed(clock.steps)[0] for chunk in sample.chunks]
    times = [time_ns for chunk in sample.logs() for time_ns in chunk.times()]
    known = [time_ns for time_ns in times if time_ns is not None]
    suggestions: list[Suggestion] = []
    tried = None
    for candidate in candidates(fields):
        if (rule := candidate.rule(window, summary)) == tried:
            continue
        tried, before = rule, suggestions[-1].result if suggestions else None
        result = measure(rule, sample.chunks, now_ns, before)
        if result.suppressed - (before.suppressed if before else 0) >= _WORTHWHILE * len(times):
            suggestions.append(Suggestion(candidate.name, rule, candidate.ignore, result))
    span_ns = max(known, default=0) - min(known, default=0)
    return Study(sample, fields, clock, len(times), len(times) - len(known), span_ns, suggestions)
