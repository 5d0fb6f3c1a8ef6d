"""Adds up each tenant's counters in Prometheus, over replicas and across restarts.

A counter only grows while its process lives, so it is enough to read it at the end of each day and at the process's
last scrape. `increase` would read every sample, and would miss a restart after which the counter is soon as high as
before. A server drops a name's counters only after an idle day, so one reading in each day finds their final values.
"""

import dataclasses
import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from sidecar.cli.prometheus import Prometheus, Series
from sidecar.engine.stats import Traffic
from sidecar.errors import SidecarError
from sidecar.server.savings import COUNTS
from sidecar.server.status_schema import NameReport

_METRICS = {f"sidecar_name_{field.metadata['name']}": field.name for field in dataclasses.fields(Traffic)}
_ANY_GAUGE, _STARTED = "sidecar_build_info", "process_start_time_seconds"
_HOUR_MS, _DAY_MS = 3_600_000, 86_400_000

_Growth = Iterator[tuple[tuple[str, str], float]]  # by name and metric


def history(prometheus: Prometheus, selector: str, since_ms: int, until_ms: int) -> dict[str, NameReport]:
    """`selector` is label matchers in PromQL, without their braces."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for from_ms in range(since_ms, until_ms, _DAY_MS):
        earliest_ms = max(from_ms - _DAY_MS, since_ms - _HOUR_MS)
        day = _Day(prometheus, selector, earliest_ms, from_ms, min(from_ms + _DAY_MS, until_ms))
        for (name, metric), growth in day.growth():
            totals[name][_METRICS[metric]] += round(growth) if math.isfinite(growth) else 0
    if not totals:
        raise SidecarError(f"{prometheus.url} has no sidecar_name_ counters for that period, or no {_STARTED}")
    if not prometheus.query(f"count(last_over_time({_ANY_GAUGE}{{{selector}}}[{_HOUR_MS}ms]))", since_ms):
        prometheus.warnings.add("it has no scrape from the start of the period, so the report covers less")
    return {name: NameReport(**{key: each[key] for key in COUNTS}, top=[], left=[]) for name, each in totals.items()}


@dataclasses.dataclass(frozen=True)
class _Day:
    prometheus: Prometheus
    selector: str
    earliest_ms: int  # how far back to look for a process's last scrape before the day
    from_ms: int
    to_ms: int

    def growth(self) -> _Growth:
        """Prometheus adds up the servers that ran all day. The others are read one by one."""
        length, started = f"{self.to_ms - self.from_ms}ms", f"{_STARTED}{{{self.selector}}}"
        ours = f"and on (job, instance) last_over_time({_ANY_GAUGE}{{{self.selector}}}[{length}])"
        # Behind a load balancer, the start time goes up and down.
        for series in self._query(f"resets({started}[{length}]) > 1 {ours}"):
            address = series.metric.get("instance", "one address")
            raise SidecarError(f"several servers answer at {address}; have Prometheus scrape each replica")
        steady = f"({started} == {started} offset {length})"
        for metric in _METRICS:
            now = f"{metric}{{{self.selector}}}"
            grown = f"({now} - {now} offset {length} >= 0 or {now}) and ignoring (name, exported_name) {steady}"
            for series in self._query(f"sum by (name, exported_name) ({grown})"):
                yield (_name_of(series), metric), series.value[1]
        for series in self._query(f"(last_over_time({started}[{length}]) unless {steady}) {ours}"):
            yield from self._growth_at(_matchers(series))

    def _growth_at(self, target: str) -> _Growth:
        found = self._query(f"{_STARTED}{{{target}}}[{self.to_ms - self.earliest_ms}ms]")
        for started, scrapes in itertools.groupby(found[0].values if found else [], key=lambda scrape: scrape[1]):
            times_ms = [round(seconds * 1000) for seconds, _ in scrapes]
            if times_ms[-1] <= self.from_ms:
                continue
            earlier_ms = [time_ms for time_ms in times_ms if time_ms <= self.from_ms]
            before = {}
            if earlier_ms:
                before = self._counters(target, earlier_ms[-1])
            elif started * 1000 < self.earliest_ms:  # it may have counted for months before Prometheus first saw it
                before = self._counters(target, times_ms[0])
            for key, value in self._counters(target, times_ms[-1]).items():
                growth = value - before.get(key, 0)
                yield key, growth if growth >= 0 else value  # the name was dropped, and has come back

    def _counters(self, target: str, scrape_ms: int) -> dict[tuple[str, str], float]:
        found = self.prometheus.query(f'{{__name__=~"{"|".join(_METRICS)}", {target}}}[1ms]', scrape_ms)
        return {(_name_of(series), series.metric["__name__"]): series.values[-1][1] for series in found}

    def _query(self, expression: str) -> list[Series]:
        return self.prometheus.query(expression, self.to_ms)


def _name_of(series: Series) -> str:
    """Prometheus renames our label if the target has a label `name` too."""
    return series.metric.get("exported_name") or series.metric.get("name", "")


def _matchers(series: Series) -> str:
    """Only Prometheus 3 allows a label's name that needs quotes, and only it reads them."""
    matchers = []
    for label, value in series.metric.items():
        if label != "__name__":
            name = label if re.fullmatch(r"[A-Za-z0-9_]+", label) else json.dumps(label)
            matchers.append(f"{name}={json.dumps(value, ensure_ascii=False)}")
    return ", ".join(matchers)
