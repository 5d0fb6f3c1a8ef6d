"""Adds up the status of several servers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from sidecar.engine.breakdown import BreakdownReport, summed
from sidecar.server.status_schema import (
    NameReport,
    NextHop,
    PauseReport,
    Repeat,
    RuleReport,
    ServerReport,
    TenantReport,
)

K = TypeVar("K")
T = TypeVar("T")

_NOT_SUMS = ("largest_bytes", "budget_bytes", "stalled_seconds", "dry_run")  # the fleet has the greatest of these
_SERVER_SUMS = ("size_bytes", "max_size_bytes", "in_flight_bytes", "max_in_flight_bytes", "dead_letters")


def total(reports: Sequence[ServerReport]) -> ServerReport:
    """Its times are those of the oldest server."""
    return msgspec.structs.replace(
        min(reports, key=lambda each: each.started_ns),
        version=", ".join(sorted({each.version for each in reports})),
        kernel=", ".join(sorted({each.kernel for each in reports})),
        draining=any(each.draining for each in reports),
        config_ok=all(each.config_ok for each in reports),
        next_hops=_by_key((each.next_hops for each in reports), _next_hop),
        tenants=_by_key((each.tenants for each in reports), _tenant),
        names=_by_key((each.names for each in reports), _name),
        paused=_by_key((each.paused for each in reports), _first_to_end),
        bad_files=_by_key((each.bad_files for each in reports), min),
        **{name: sum(getattr(each, name) for each in reports) for name in _SERVER_SUMS},
    )


def _by_key(maps: Iterable[Mapping[K, T]], combine: Callable[[list[T]], T]) -> dict[K, T]:
    groups: dict[K, list[T]] = {}
    for each in maps:
        for key, value in each.items():
            groups.setdefault(key, []).append(value)
    return {key: combine(group) if len(group) > 1 else group[0] for key, group in groups.items()}


def _numbers(parts: Sequence[Any]) -> dict[str, Any]:
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in dataclasses.fields(parts[0])}
    numbers = {name: values for name, values in columns.items() if isinstance(values[0], int | float)}
    return {name: max(values) if name in _NOT_SUMS else sum(values) for name, values in numbers.items()}


def _next_hop(parts: list[NextHop]) -> NextHop:
    return NextHop(all(part.up for part in parts), sum(part.retries for part in parts))


def _first_to_end(parts: list[PauseReport]) -> PauseReport:
    return min(parts, key=lambda part: part.until_ns or float("inf"))


def _tenant(parts: list[TenantReport]) -> TenantReport:
    numbers = _numbers(parts) | {"names": max(part.names for part in parts)}  # servers see the same names
    return TenantReport(**numbers, rules=_by_key((part.rules for part in parts), _rule))


def _rule(parts: list[RuleReport]) -> RuleReport:
    return RuleReport(
        **_numbers(parts),
        sent_bytes=_by_key((part.sent_bytes for part in parts), sum),
        top=_top(parts),
        would_merge=max((part.would_merge for part in parts), key=len),
    )


def _name(parts: list[NameReport]) -> NameReport:
    left = ({(each.entry, each.rule, each.dry_run): each for each in part.left} for part in parts)
    return NameReport(**_numbers(parts), top=_top(parts), left=list(_by_key(left, _breakdown).values()))


def _breakdown(parts: list[BreakdownReport]) -> BreakdownReport:
    sources = _by_key((part.sources for part in parts), summed)
    return msgspec.structs.replace(parts[0], total=summed(part.total for part in parts), sources=sources)


def _top(parts: Sequence[RuleReport | NameReport]) -> list[Repeat]:
    counts: Counter[str] = Counter()
    for part in parts:
        for repeat in part.top:
            counts[repeat.sample] += repeat.count
    return [Repeat(count, sample) for sample, count in counts.most_common()]
