"""A snapshot of the server, from which both `/metrics` and `/status` are made."""

from collections import defaultdict
from dataclasses import dataclass, field

from sidecar import __version__, kernel
from sidecar.config.names import OVERFLOW, UNMATCHED
from sidecar.engine.stats import RuleStats, Traffic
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
_COUNTERS = ["received", "kept", "suppressed", "absorbed", "released", "received_bytes", "saved_bytes"]
_COUNTERS += ["missing", "errors", "evictions", "dry_run"]
_TRAFFIC = ["received", "received_bytes", "emitted", "emitted_bytes"]


@dataclass
class RuleStatus:
    stats: RuleStats
    keys: int = 0
    held: int = 0
    size_bytes: int = 0
    top: list[tuple[int, str]] = field(default_factory=list)
    would_merge: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class TenantStatus:
    """All the names that share one configured tenant's rules."""

    names: int = 0
    size_bytes: int = 0
    largest_bytes: int = 0
    budget_bytes: int = 0  # for each name
    queued_bytes: int = 0
    stalled_seconds: float = 0
    rules: dict[str, RuleStatus] = field(default_factory=dict)


def tenants(parts: Components, samples: bool = False) -> dict[str, TenantStatus]:
    runtime = parts.runtime
    engine, limit = runtime.engine, runtime.config.max_size
    result = defaultdict(TenantStatus)
    for label, options in runtime.config.tenants.items():
        rules = {name: RuleStatus(engine.rule_stats[label, name]) for name in options.rule_names}
        for rule in rules.values() if samples else ():
            rule.would_merge = list(rule.stats.samples.pairs.values())
        result[label] = TenantStatus(budget_bytes=int(min(options.max_size or limit, limit)), rules=rules)
    for label in (UNMATCHED, OVERFLOW):  # their counts outlive their names
        if any(label == seen for seen, _ in engine.traffic):
            result.setdefault(label, TenantStatus())
    for state in engine.tenants.values():
        tenant = result[state.label]
        tenant.names += 1
        tenant.size_bytes += state.size_bytes
        tenant.largest_bytes = max(tenant.largest_bytes, state.size_bytes)
        for pipeline in state.pipelines.values():
            queue = parts.queue_of(pipeline)
            tenant.queued_bytes += queue.size_bytes if queue else pipeline.output.backlog_bytes(pipeline)
            if queue:
                tenant.stalled_seconds = max(tenant.stalled_seconds, (runtime.now_ns() - queue.moved_ns) / 1e9)
            for stage in pipeline.stages:
                rule = tenant.rules.setdefault(stage.name, RuleStatus(stage.stats))
                rule.keys += stage.rule.keys
                rule.held += stage.rule.held
                rule.size_bytes += stage.rule.size_bytes
                if samples and stage.rule.held:
                    rule.top = sorted(rule.top + stage.top(_TOP), reverse=True)[:_TOP]
    return result


def status(parts: Components, samples: bool) -> ServerReport:
    """With `samples`, the report includes some of every tenant's records."""
    runtime = parts.runtime
    traffic: dict[str, list[Traffic]] = defaultdict(list)
    for (label, _), counts in runtime.engine.traffic.items():
        traffic[label].append(counts)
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
        next_hops={name: NextHop(queue.reachable, queue.retries) for name, queue in parts.send_queues.items()},
        tenants={label: _tenant_report(t, traffic[label]) for label, t in tenants(parts, samples).items()},
        names={name: _name_report(parts, name, each, samples) for name, each in runtime.engine.names.traffic.items()},
        paused=pauses(parts),
        bad_files=parts.bad_files,
    )


def pauses(parts: Components) -> dict[str, PauseReport]:
    active, since = parts.pausing.pauses.active(parts.runtime.now_ns()), parts.pausing.since
    found = {name: PauseReport(since.get(name, each.set_ns), each.until_ns) for name, each in active.items()}
    return found | {name: PauseReport(since_ns, None) for name, since_ns in parts.pausing.configured.items()}


def _name_report(parts: Components, name: str, counts: Traffic, samples: bool) -> NameReport:
    state = parts.runtime.engine.tenants.get(name) if samples else None
    stages = [stage for pipeline in (state.pipelines.values() if state else ()) for stage in pipeline.stages]
    top = sorted((each for stage in stages if stage.rule.held for each in stage.top(_TOP)), reverse=True)[:_TOP]
    return NameReport(**{each: getattr(counts, each) for each in _TRAFFIC}, top=[Repeat(*each) for each in top])


def _tenant_report(tenant: TenantStatus, traffic: list[Traffic]) -> TenantReport:
    return TenantReport(
        **{name: value for name, value in vars(tenant).items() if name != "rules"},
        **{name: sum(getattr(counts, name) for counts in traffic) for name in _TRAFFIC},
        rules={name: _rule_report(rule) for name, rule in tenant.rules.items()},
    )


def _rule_report(rule: RuleStatus) -> RuleReport:
    return RuleReport(
        **{counter: getattr(rule.stats, counter) for counter in _COUNTERS},
        keys=rule.keys,
        held=rule.held,
        size_bytes=rule.size_bytes,
        top=[Repeat(*each) for each in rule.top],
        would_merge=rule.would_merge,
    )
