"""Adds up each tenant's counters in Prometheus, over replicas and across restarts.

Prometheus does the sums, for one day in each query, so that no query times out on a large fleet.
"""

import dataclasses
import math
from collections import defaultdict

from sidecar.cli.prometheus import Prometheus
from sidecar.engine.stats import Traffic
from sidecar.errors import SidecarError
from sidecar.server.savings import COUNTS
from sidecar.server.status_schema import NameReport

_METRICS = {f"sidecar_name_{field.metadata['name']}": field.name for field in dataclasses.fields(Traffic)}
_ANY_COUNTER, _STARTED = next(iter(_METRICS)), "process_start_time_seconds"
_DAY_MS = 86_400_000
_LOOKBACK_MS = 3_600_000  # a series with no sample in this long before a day is new


def history(prometheus: Prometheus, selector: str, since_ms: int, until_ms: int) -> dict[str, NameReport]:
    """`selector` is label matchers in PromQL, without their braces."""
    totals: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(COUNTS, 0.0))
    for from_ms in range(since_ms, until_ms, _DAY_MS):
        day = _Day(selector, from_ms, to_ms := min(from_ms + _DAY_MS, until_ms))
        for metric, count in _METRICS.items():
            found = prometheus.query(day.growth(metric), to_ms)
            if metric == _ANY_COUNTER and not found:
                break
            for series in found:
                if math.isfinite(series.value[1]):
                    # Prometheus renames our label if the target has a label `name` too.
                    name = series.metric.get("exported_name") or series.metric.get("name", "")
                    totals[name][count] += series.value[1]
        else:
            for series in prometheus.query(day.shared_addresses(), to_ms):
                address = series.metric.get("instance", "one address")
                raise SidecarError(f"several servers answer at {address}; have Prometheus scrape each replica")
    if not totals:
        raise SidecarError(f"{prometheus.url} has no sidecar_name_ counters for that period")
    if not prometheus.query(f"count(last_over_time({_ANY_COUNTER}{{{selector}}}[{_LOOKBACK_MS}ms]))", since_ms):
        prometheus.warnings.add("it has no scrape from the start of the period, so the report covers less")
    return {
        name: NameReport(**{count: round(value) for count, value in counts.items()}, top=[], left=[])
        for name, counts in totals.items()
    }


@dataclasses.dataclass(frozen=True)
class _Day:
    """Writes queries, which must be evaluated at `to_ms`."""

    selector: str
    from_ms: int
    to_ms: int

    def growth(self, metric: str) -> str:
        """`increase` misses what a new series had counted by its first scrape, so that is added.

        It is not added for a process that was old when Prometheus first saw it, since it may have counted for months.
        """
        is_young = f"min_over_time({self._during(_STARTED)}) >= {(self.from_ms - _LOOKBACK_MS) // 1000}"
        first = (
            f"(min_over_time({self._during(metric)}) unless {self._before(metric)}) "
            f"and on (job, instance) ({self._before(_STARTED)} or {is_young})"
        )
        later = f"increase({self._during(metric)})"
        # The label keeps the two parts apart, or `or` would drop one of them.
        return f'sum by (name, exported_name) ({later} or label_replace({first}, "sidecar_part", "first", "", ""))'

    def shared_addresses(self) -> str:
        """Behind a load balancer, the start time goes up and down, and each fall would look like a restart."""
        ours = f"last_over_time({self._during(_ANY_COUNTER)})"
        return f"resets({self._during(_STARTED)}) > 1 and on (job, instance) {ours}"

    def _during(self, metric: str) -> str:
        return f"{metric}{{{self.selector}}}[{self.to_ms - self.from_ms}ms]"

    def _before(self, metric: str) -> str:
        return f"last_over_time({metric}{{{self.selector}}}[{_LOOKBACK_MS}ms] offset {self.to_ms - self.from_ms}ms)"
