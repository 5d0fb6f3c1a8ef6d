"""A snapshot of the server, from which both `/metrics` and `/status` are made."""

from collections import defaultdict
from dataclasses import dataclass, field

from sidecar import __version__, kernel
from sidecar.chunk import show
from sidecar.engine.tally import Tally, Traffic
from sidecar.engine.tenants import OVERFLOW, UNMATCHED
from sidecar.net.hub import Hub
from sidecar.net.report import NextHop, Repeat, RuleReport, ServerReport, TenantReport

_TOP = 5
_COUNTERS = ["received", "kept", "suppressed", "absorbed", "released", "received_bytes", "saved_bytes"]
_COUNTERS += ["missing", "errors", "evictions", "dry_run"]
_TRAFFIC = ["received", "received_bytes", "emitted", "emitted_bytes"]


@dataclass
class RuleStatus:
    tally: Tally
    keys: int = 0
    held: int = 0
    size_bytes: int = 0
    top: list[tuple[int, bytes]] = field(default_factory=list)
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


def tenants(hub: Hub, samples: bool = False) -> dict[str, TenantStatus]:
    engine, limit = hub.engine, hub.config.max_size
    result = defaultdict(TenantStatus)
    for label, options in hub.config.tenants.items():
        rules = {name: RuleStatus(engine.tallies[label, name]) for name in options.rule_names}
        for rule in rules.values() if samples else ():
            rule.would_merge = list(rule.tally.samples.pairs.values())
        result[label] = TenantStatus(budget_bytes=int(min(options.max_size or limit, limit)), rules=rules)
    for label in (UNMATCHED, OVERFLOW):  # their counts outlive their names
        if any(label == seen for seen, _ in engine.traffic):
            result.setdefault(label, TenantStatus())
    for account in engine.accounts.values():
        tenant = result[account.label]
        tenant.names += 1
        tenant.size_bytes += account.size_bytes
        tenant.largest_bytes = max(tenant.largest_bytes, account.size_bytes)
        for lane in account.lanes.values():
            queue = hub.relays[lane.listener].ledger.queues.get(lane) if lane.listener in hub.relays else None
            tenant.queued_bytes += queue.size_bytes if queue else lane.parked_bytes
            if queue:
                tenant.stalled_seconds = max(tenant.stalled_seconds, (hub.now_ns() - queue.moved_ns) / 1e9)
            for stage in lane.stages:
                rule = tenant.rules[stage.name]
                rule.keys += stage.rule.keys
                rule.held += stage.rule.held
                rule.size_bytes += stage.rule.size_bytes
                if samples and stage.rule.held:
                    rule.top = sorted(rule.top + stage.rule.top(_TOP), reverse=True)[:_TOP]
    return result


def status(hub: Hub, samples: bool) -> ServerReport:
    """`samples` are of every tenant's records."""
    traffic: dict[str, list[Traffic]] = defaultdict(list)
    for (label, _), counts in hub.engine.traffic.items():
        traffic[label].append(counts)
    return ServerReport(
        version=__version__,
        kernel=kernel.NAME,
        started_ns=hub.started_ns,
        uptime_seconds=(hub.now_ns() - hub.started_ns) / 1e9,
        draining=not hub.engine.surroundings.holding,
        config_ok=hub.config_ok,
        size_bytes=hub.engine.size_bytes,
        max_size_bytes=int(hub.config.max_size),
        in_flight_bytes=hub.flight.used_bytes,
        max_in_flight_bytes=int(hub.flight.limit_bytes),
        dead_letters=hub.store.dead_letters if hub.store else 0,
        next_hops={name: NextHop(relay.reachable, relay.ledger.retries) for name, relay in hub.relays.items()},
        tenants={label: _tenant_report(t, traffic[label]) for label, t in tenants(hub, samples).items()},
    )


def _tenant_report(tenant: TenantStatus, traffic: list[Traffic]) -> TenantReport:
    return TenantReport(
        **{name: value for name, value in vars(tenant).items() if name != "rules"},
        **{name: sum(getattr(counts, name) for counts in traffic) for name in _TRAFFIC},
        rules={name: _rule_report(rule) for name, rule in tenant.rules.items()},
    )


def _rule_report(rule: RuleStatus) -> RuleReport:
    return RuleReport(
        **{counter: getattr(rule.tally, counter) for counter in _COUNTERS},
        keys=rule.keys,
        held=rule.held,
        size_bytes=rule.size_bytes,
        top=[Repeat(count, show(body)) for count, body in rule.top],
        would_merge=rule.would_merge,
    )
