"""From a sample to the candidates that are worth a look."""

from typing import Any, NamedTuple

from sidecar.chunk import Chunk
from sidecar.config.paths import FieldPath
from sidecar.errors import SidecarError
from sidecar.offline.suggest.candidates import candidates
from sidecar.offline.suggest.clock import likely_paths, text_clock
from sidecar.offline.suggest.measure import Measurement, measure
from sidecar.offline.suggest.profile import Field, profile, time_field
from sidecar.offline.suggest.sample import Sample

_WORTHWHILE = 0.01  # of the records: what a candidate must save beyond the one before it


class Suggestion(NamedTuple):
    name: str
    rule: dict[str, Any]
    ignored: list[Field]
    result: Measurement


class Study(NamedTuple):
    sample: Sample
    fields: list[Field]
    time_field: FieldPath | None
    from_text: bool  # its times are in a form that `sidecar run` does not read
    records: int
    untimed: int
    span_ns: int  # from the earliest record to the latest
    suggestions: list[Suggestion]
    unprofitable: list[Suggestion]  # worthwhile only without their summaries


def study(sample: Sample, clock: FieldPath | None, window: str, summary: bool, now_ns: int) -> Study:
    """`clock` is where records have their time, if the user has said."""
    spread, decoded = sample.spread()
    fields = profile(decoded)
    clock, from_text = _set_times(sample, spread, fields, clock)
    times = [time_ns for chunk in sample.logs() for time_ns in chunk.times()]
    known = [time_ns for time_ns in times if time_ns is not None]
    suggestions: list[Suggestion] = []
    unprofitable: list[Suggestion] = []
    tried, least = None, _WORTHWHILE * len(times)
    for candidate in candidates(fields):
        if (rule := candidate.rule(window, summary)) == tried:
            continue
        tried, before = rule, suggestions[-1].result if suggestions else None
        result = measure(rule, sample.chunks, now_ns, before)
        suggestion, traffic = Suggestion(candidate.name, rule, candidate.ignore, result), result.traffic
        saved = (before.traffic.emitted if before else traffic.received) - traffic.emitted
        if saved >= least and traffic.emitted_bytes < traffic.received_bytes:
            suggestions.append(suggestion)
        elif not suggestions and result.suppressed >= least:
            unprofitable.append(suggestion)
    span_ns = max(known, default=0) - min(known, default=0)
    untimed = len(times) - len(known)
    return Study(sample, fields, clock, from_text, len(times), untimed, span_ns, suggestions, unprofitable)


def _set_times(
    sample: Sample, spread: Chunk, fields: list[Field], given: FieldPath | None
) -> tuple[FieldPath | None, bool]:
    """Returns where the times were, and whether it took a `TextClock` to read them."""
    if given is None and None not in spread.times():
        return None, False
    path = given or time_field(fields, spread)
    if path and spread.timed(path.steps)[1] < len(spread):
        sample.chunks = [chunk.timed(path.steps)[0] for chunk in sample.chunks]
        return path, False
    if clock := text_clock([given] if given else likely_paths(fields), spread):
        sample.chunks = list(clock.timed(sample.chunks))
        return clock.path, True
    if given:
        raise SidecarError(f'--time-field: no record has a date, or a number since 1970, at "{given}"')
    return None, False
