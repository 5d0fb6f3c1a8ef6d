"""Adds up each tenant's counters in Prometheus, over replicas and across restarts.

PromQL's `increase` would not be exact. It extrapolates, it misses what a new series counted before its first scrape,
and it misses a restart if the new count has already passed the old one. So this finds each process by its start time,
and takes that process's last counts, less those that it had when the period began.
"""

import dataclasses
import itertools
import json
import math
from collections import Counter

from sidecar.cli.prometheus import Prometheus, Series
from sidecar.cli.report_view import COUNTS
from sidecar.engine.stats import Traffic
from sidecar.errors import SidecarError
from sidecar.server.status_schema import NameReport

_METRICS = {f"sidecar_name_{field.metadata['name']}": field.name for field in dataclasses.fields(Traffic)}
_COUNTERS, _STARTED = "|".join(_METRICS), "process_start_time_seconds"
_LOOKBACK_MS = 3_600_000  # how far before the period to look for the counts that it began with

Target = frozenset[tuple[str, str]]
"""The labels that Prometheus gives to all that it scrapes from one address."""

Counts = Counter[tuple[str, str]]
"""By tenant name and by one of `COUNTS`."""


class History:
    def __init__(self, prometheus: Prometheus, selector: str, since_ms: int, until_ms: int) -> None:
        """`selector` is label matchers in PromQL, without their braces."""
        self._prometheus, self._selector = prometheus, selector
        self._since_ms, self._until_ms, self._before_ms = since_ms, until_ms, since_ms - _LOOKBACK_MS

    def names(self) -> dict[str, NameReport]:
        """Takes six queries, and a few more for each restart."""
        latest = self._counts("", self._since_ms, self._until_ms)
        if not latest:
            raise SidecarError(f"{self._prometheus.url} has no sidecar_name_ counters for that period")
        earlier = self._counts("", self._before_ms, self._since_ms)
        jobs = "|".join(sorted({_literal(dict(target).get("job", "")) for target in latest}))
        of_jobs = f"job=~{_quoted(jobs)}"
        oldest = self._starts("min_over_time", of_jobs, self._until_ms)
        newest = self._starts("max_over_time", of_jobs, self._until_ms)
        seen_before = self._starts("min_over_time", of_jobs, self._since_ms)
        if not seen_before:
            self._prometheus.warnings.add("it has no scrape from the start of the period, so the report covers less")
        with_resets = self._with_resets("", self._before_ms, self._until_ms)
        total = Counts()
        for target, counts in latest.items():
            if target not in oldest:
                raise SidecarError(f"Prometheus has no {_STARTED} for {_named(target)}, so restarts cannot be found")
            is_steady = oldest[target] == newest.get(target) and target not in with_resets
            if is_steady and (target in seen_before or self._is_new(oldest[target])):
                total.update(counts - earlier.get(target, Counts()))
            else:
                total.update(self._by_process(target))
        names = dict.fromkeys(name for name, _ in total)
        return {name: NameReport(**{count: total[name, count] for count in COUNTS}, top=[], left=[]) for name in names}

    def _by_process(self, target: Target) -> Counts:
        """Each process is bounded by the times of its own scrapes, so the machines' clocks need not agree."""
        own = ",".join(f"{label}={_quoted(value)}" for label, value in sorted(target) if label in ("job", "instance"))
        found = self._prometheus.query(self._range(_STARTED, own, self._before_ms, self._until_ms), self._until_ms)
        scrapes = [scrape for series in found if _target(series) == target for scrape in series.values]
        total, starts = Counts(), set[float]()
        for started, group in itertools.groupby(scrapes, lambda scrape: scrape[1]):
            times_ms = [round(seconds * 1000) for seconds, _ in group]
            if started in starts:
                raise SidecarError(f"several servers answer at {_named(target)}; have Prometheus scrape each replica")
            first_ms, last_ms = times_ms[0], times_ms[-1]
            if first_ms <= self._since_ms:
                baseline_ms: int | None = self._since_ms
            else:  # Nothing says when a process that was old at its first scrape had counted what it showed then.
                baseline_ms = None if starts or self._is_new(started) else first_ms
            starts.add(started)
            if last_ms > self._since_ms:
                counts = self._counts(own, first_ms - 1, last_ms).get(target, Counts())
                counts.update(self._forgotten(target, own, first_ms - 1, last_ms))
                if baseline_ms is not None:
                    counts -= self._counts(own, first_ms - 1, baseline_ms).get(target, Counts())
                total.update(counts)
        return total

    def _forgotten(self, target: Target, own: str, from_ms: int, to_ms: int) -> Counts:
        """At `max_counted_names`, a process forgets idle names, and one that comes back starts from 0 again."""
        lost = Counts()
        for label, name in self._with_resets(own, from_ms, to_ms).get(target, ()):
            matchers = ",".join(filter(None, [own, f"{label}={_quoted(name)}"]))
            for series in self._prometheus.query(self._range(_COUNTERS, matchers, from_ms, to_ms), to_ms):
                _pop_name(series)
                if _target(series) == target:
                    pairs = itertools.pairwise(series.values)
                    drops = (old for (_, old), (at, new) in pairs if new < old and at * 1000 > self._since_ms)
                    lost[name, _METRICS[series.metric["__name__"]]] += round(sum(drops))
        return lost

    def _with_resets(self, matchers: str, from_ms: int, to_ms: int) -> dict[Target, list[tuple[str, str]]]:
        found: dict[Target, list[tuple[str, str]]] = {}
        query = f"resets({self._range('sidecar_name_received_bytes_total', matchers, from_ms, to_ms)}) > 0"
        for series in self._prometheus.query(query, to_ms):
            name = _pop_name(series)
            found.setdefault(_target(series), []).append(name)
        return found

    def _is_new(self, started_seconds: float) -> bool:
        return started_seconds * 1000 >= self._before_ms

    def _counts(self, matchers: str, from_ms: int, to_ms: int) -> dict[Target, Counts]:
        """Returns the last value of each counter within these times."""
        found: dict[Target, Counts] = {}
        query = f"last_over_time({self._range(_COUNTERS, matchers, from_ms, to_ms)})"
        for series in self._prometheus.query(query, to_ms):
            _, name = _pop_name(series)
            if (count := _METRICS.get(series.metric.get("__name__", ""))) and math.isfinite(series.value[1]):
                found.setdefault(_target(series), Counts())[name, count] = round(series.value[1])
        return found

    def _starts(self, function: str, matchers: str, to_ms: int) -> dict[Target, float]:
        query = f"{function}({self._range(_STARTED, matchers, self._before_ms, to_ms)})"
        return {_target(series): series.value[1] for series in self._prometheus.query(query, to_ms)}

    def _range(self, metrics: str, matchers: str, from_ms: int, to_ms: int) -> str:
        labels = ",".join(filter(None, [f'__name__=~"{metrics}"', matchers, self._selector]))
        return f"{{{labels}}}[{to_ms - from_ms}ms]"


def _pop_name(series: Series) -> tuple[str, str]:
    """Takes out the label with the tenant's name. Prometheus renames it if the target has a label `name` too."""
    label = "exported_name" if "exported_name" in series.metric else "name"
    return label, series.metric.pop(label, "")


def _target(series: Series) -> Target:
    return frozenset(item for item in series.metric.items() if item[0] != "__name__")


def _named(target: Target) -> str:
    return dict(target).get("instance", "a replica")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> str:
    """Returns a pattern for RE2 that matches only this text."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
