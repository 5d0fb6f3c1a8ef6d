"""A snapshot of the server, from which both `/metrics` and `/status` are made."""

import time
from collections import defaultdict
from dataclasses import asdict, fields

from sidecar import __version__, kernel
from sidecar.config.names import OVERFLOW, UNMATCHED
from sidecar.engine.breakdown import REASONS
from sidecar.engine.stats import RuleCounters, RuleStats, Traffic
from sidecar.rules.condense import Condense
from sidecar.rules.diagnosis import find_cause
from sidecar.server.status_schema import (
    NameReport,
    NextHop,
    PauseReport,
    Repeat,
    RuleReport,
    ServerReport,
    TenantReport,
)
from sidecar.server.wiring import Components

_TOP = 5
_DIAGNOSIS_SECONDS = 0.1  # no record moves meanwhile, so the other sources wait for the next reading


def tenants(parts: Components, samples: bool = False) -> dict[str, TenantReport]:
    runtime = parts.runtime
    engine, limit = runtime.engine, runtime.config.max_size
    engine.collect()
    result = defaultdict(TenantReport)
    for label, options in runtime.config.tenants.items():
        rules = {name: _rule_report(engine.rule_stats[label, name], samples) for name in options.rule_names}
        for name, each in zip(options.rule_names, options.rules, strict=True):
            if isinstance(each, Condense):
                rules[name].sent_bytes = {
                    reason: engine.rule_stats[label, name].sent_bytes[reason] for reason in REASONS
                }
        result[label] = TenantReport(budget_bytes=int(min(options.max_size or limit, limit)), rules=rules)
    for state in engine.tenants.values():
        tenant = result[state.label]
        tenant.names += 1
        tenant.size_bytes += state.size_bytes
        tenant.largest_bytes = max(tenant.largest_bytes, state.size_bytes)
        for pipeline in state.pipelines.values():
            queue = parts.queue_of(pipeline)
            tenant.queued_bytes += queue.size_bytes if queue else pipeline.backlog_bytes
            if queue:
                tenant.stalled_seconds = max(tenant.stalled_seconds, (runtime.now_ns() - queue.moved_ns) / 1e9)
            for stage in pipeline.stages:
                if stage.name not in tenant.rules:
                    tenant.rules[stage.name] = _rule_report(stage.stats, samples=False)
                rule = tenant.rules[stage.name]
                rule.keys += stage.rule.keys
                rule.held += stage.rule.held
                rule.size_bytes += stage.rule.size_bytes
                if samples and stage.rule.held:
                    rule.top = _top(rule.top, stage.top(_TOP))
    for (label, _), traffic in engine.traffic.items():
        if label in result or label in (UNMATCHED, OVERFLOW):  # the counts of these two outlive their names
            for name, count in asdict(traffic).items():
                setattr(result[label], name, getattr(result[label], name) + count)
    return result


def status(parts: Components, samples: bool) -> ServerReport:
    """With `samples`, the report includes some of every tenant's records."""
    runtime = parts.runtime
    by_label = dict(tenants(parts, samples))  # first, as it also brings the names' counters up to date
    if samples:
        _diagnose(parts)
    return ServerReport(
        version=__version__,
        kernel=kernel.NAME,
        started_ns=runtime.started_ns,
        uptime_seconds=(runtime.now_ns() - runtime.started_ns) / 1e9,
        draining=not runtime.engine.services.holding,
        config_ok=parts.config_ok,
        size_bytes=runtime.engine.budgets.used_bytes,
        max_size_bytes=int(runtime.config.max_size),
        in_flight_bytes=runtime.memory.used_bytes,
        max_in_flight_bytes=int(runtime.memory.limit_bytes),
        dead_letters=runtime.store.dead_letters if runtime.store else 0,
        next_hops={name: NextHop(queue.hop.reachable, queue.hop.retries) for name, queue in parts.send_queues.items()},
        tenants=by_label,
        names={name: _name_report(parts, name, each, samples) for name, each in runtime.engine.names.traffic.items()},
        paused=pauses(parts),
        bad_files=parts.bad_files,
    )


def pauses(parts: Components) -> dict[str, PauseReport]:
    active, since = parts.pausing.pauses.active(parts.runtime.now_ns()), parts.pausing.since
    found = {name: PauseReport(since.get(name, each.set_ns), each.until_ns) for name, each in active.items()}
    return found | {name: PauseReport(since_ns, None) for name, since_ns in parts.pausing.configured.items()}


def _diagnose(parts: Components) -> None:
    names, deadline = parts.runtime.engine.names, time.monotonic() + _DIAGNOSIS_SECONDS
    for name in sorted(names.breakdowns, key=lambda name: -names.traffic[name].emitted_bytes):
        for breakdown in names.breakdowns_of(name):
            breakdown.diagnose(find_cause, parts.runtime.now_ns(), lambda: time.monotonic() < deadline)


def _top(so_far: list[Repeat], more: list[tuple[int, str]]) -> list[Repeat]:
    return sorted(so_far + [Repeat(*each) for each in more], reverse=True)[:_TOP]


def _name_report(parts: Components, name: str, counts: Traffic, samples: bool) -> NameReport:
    breakdowns = parts.runtime.engine.names.breakdowns_of(name)
    report = NameReport(**asdict(counts), left=[each.report(samples) for each in breakdowns])
    if samples and (state := parts.runtime.engine.tenants.get(name)):
        for pipeline in state.pipelines.values():
            for stage in pipeline.stages:
                if stage.rule.held:
                    report.top = _top(report.top, stage.top(_TOP))
    return report


def _rule_report(stats: RuleStats, samples: bool) -> RuleReport:
    counters = {each.name: getattr(stats, each.name) for each in fields(RuleCounters)}
    report = RuleReport(**counters, kept=stats.kept, kept_bytes=stats.kept_bytes, saved_bytes=stats.saved_bytes)
    if samples:
        report.would_merge = list(stats.samples.pairs.values())
    return report
