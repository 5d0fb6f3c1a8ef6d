"""Measures each candidate on a sample, and keeps those that save enough.

The findings may go into git, and any value in the sample may be a secret. So only `examples` quotes the records.
"""

from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import NamedTuple

from sidecar.chunk import SECOND, Chunk
from sidecar.offline.clock import TimeField
from sidecar.offline.suggest import measure
from sidecar.offline.suggest.fields import bulky_fields, time_field
from sidecar.offline.suggest.sample import Sample
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration
from sidecar.rules.condense import Condense
from sidecar.text import human_size, table

_WORTHWHILE = 0.01  # the share of the records that a rule must drop, or of the bytes that a field must take
_SEARCHED_RECORDS = 1000
_MEANINGS = {
    "condense": "Drops records of one pattern, which it learns as it runs. It keeps severities and statuses apart.",
    "exact": "Drops records that are equal in every field.",
}


class Candidate(NamedTuple):
    rule: measure.Rule
    findings: list[str]
    examples: list[tuple[str, str]]


class Study:
    """`given` says where and how the records have their time, if the user has."""

    def __init__(self, sample: Sample, given: TimeField | None) -> None:
        self.sample = sample
        self.candidates: dict[str, Candidate] = {}
        logs = sample.logs()
        share = max(_SEARCHED_RECORDS // len(logs), 1)
        self._searched = Chunk([record for chunk in logs for record in chunk.slice(0, share).records()])
        self.clock = self._set_times(given)
        if len(sample.sources) > 1:
            sample.interleave()
        times = [time_ns for chunk in sample.logs() for time_ns in chunk.times()]
        known = [time_ns for time_ns in times if time_ns is not None]
        self.records = len(times)
        self.untimed = len(times) - len(known)
        self._span = timedelta(seconds=(max(known, default=0) - min(known, default=0)) // SECOND)

    def try_candidates(self, names: Collection[str], window: Duration, summary: bool, needed: FieldPath | None) -> None:
        """`needed` is a field that must not be removed."""
        if "condense" in names:
            rule: measure.Rule = {"type": "condense"}
            if window != Condense().window:
                rule["window"] = str(window)
            if not summary:
                rule["summary"] = False
            self._try_dropping("condense", rule)
        if "exact" in names:
            self._try_dropping("exact", {"type": "deduplicate", "window": str(window), "summary": summary})
        if "metadata" in names:
            self._try_removing(needed)

    def saved(self, names: Collection[str]) -> float:
        """Returns the share of the bytes that these candidates save together."""
        rules = [candidate.rule for name, candidate in self.candidates.items() if name in names]
        return measure.saved_share(rules, self.sample.chunks) if rules else 0

    def about(self) -> Iterator[str]:
        sample = self.sample
        part = "all" if sample.whole else "the first"
        size = human_size(sum(chunk.size() for chunk in sample.chunks))
        form = "lines from tap or recall" if sample.decoder.unwrapped else sample.decoder.format
        read_as = f", read as {form}" if len(sample.sources) == 1 else ""
        yield f"Measured on {part} {self.records:,} records ({size}) of {sample.name}{read_as}."
        if self.untimed == self.records:
            yield "No time was found in the records (see --time-field), so the whole sample counts as one window."
            yield "These savings are therefore UPPER BOUNDS, unless it really arrived within one window."
            return
        where = f'"{self.clock.path}"' if self.clock else "the records"
        yield f"Their times are in {where} and span {self._span}."
        if self.untimed:
            yield f"{self.untimed:,} records have no time, and count as one window, which flatters the saving."

    def _set_times(self, given: TimeField | None) -> TimeField | None:
        """Gives the sample's records their times, and returns what read them, unless they came with them."""
        if given:
            clock = TimeField(given.path, given.layout)  # each tenant's dates have their own order
        elif None in self._searched.times() and (path := time_field(self._searched)):
            clock = TimeField(path)
        else:
            return None
        self.sample.chunks = list(map(clock.timed, self.sample.chunks))
        return clock if clock.dated else None

    def _try_dropping(self, name: str, rule: measure.Rule) -> None:
        traffic = measure.traffic(rule, self.sample.chunks)
        saved = (traffic.received - traffic.emitted) / traffic.received
        saved_bytes = (traffic.received_bytes - traffic.emitted_bytes) / traffic.received_bytes
        if saved < _WORTHWHILE or saved_bytes <= 0:
            return
        trial = measure.dry_run(rule, self.sample.chunks)
        findings = [
            _MEANINGS[name],
            f"{traffic.emitted:,} records go out, which saves {saved:.1%} of them and {saved_bytes:.1%} of the bytes.",
            f"It takes up to {human_size(trial.memory_bytes)} of memory for this sample.",
        ]
        if trial.evicted:
            findings.append("It filled the default max_size and forgot keys; more memory would save more.")
        self.candidates[name] = Candidate(rule, findings, trial.pairs)

    def _try_removing(self, needed: FieldPath | None) -> None:
        paths = [path for path in bulky_fields(self._searched) if not (needed and path.overlaps(needed))]
        shares = measure.field_shares(paths, self.sample.chunks)
        paths = sorted((path for path in paths if shares[path] >= _WORTHWHILE), key=lambda path: -shares[path])
        if not paths:
            return
        rule = {"type": "remove", "fields": list(map(str, paths))}
        saved = measure.saved_share([rule], self.sample.chunks)
        findings = [
            f"Metadata that the shipper adds to each record. It is {saved:.1%} of the bytes, as compact JSON:",
            *table([(f"  {path}", f"{shares[path]:.1%}") for path in paths], 1),
            "A REMOVED FIELD CANNOT BE RECALLED, even with `retain`. Keep any that a search, an alert or a route uses.",
        ]
        self.candidates["metadata"] = Candidate(rule, findings, [])
