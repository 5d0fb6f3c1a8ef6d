"""The engine routes chunks to their tenants' pipelines, fires the rules' timers, and applies reloads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from sidecar import log
from sidecar.chunk import SECOND, Chunk
from sidecar.config.names import TenantResolver
from sidecar.config.options import DEFAULT_TENANT, Config, Tenant
from sidecar.engine.budgets import Budgets
from sidecar.engine.field_watch import FieldWatches
from sidecar.engine.pipeline import Output, Pipeline, PipelineServices
from sidecar.engine.stage import Stage
from sidecar.engine.stats import NameCounts, RuleStats, Samples, Traffic
from sidecar.engine.tenants import TenantState
from sidecar.rules.base import RuleContext, RuleOptions
from sidecar.rules.edits import Edits
from sidecar.state.pauses import ALL

Parts = dict[Pipeline, Chunk]
"""A chunk's records, by the pipeline of their tenant."""

Clock = Callable[[], int]
Steps = Iterator[str]
"""Long work, as a generator that yields a tenant's name between short steps, so that tenants can take turns."""

_IDLE_NS = 60 * SECOND  # a tenant unseen for this long is removed if it has no keys, or if another needs its place
_SWEEP_NS = 20 * SECOND  # how often to look for those


def _unchanged(pipeline: Pipeline, rules: Sequence[RuleOptions]) -> Iterator[Stage | None]:
    """For each rule, the stage of the pipeline that already runs it."""
    spare = list(pipeline.stages)
    for rule in rules:
        if stage := next((stage for stage in spare if stage.options.identity == rule.identity), None):
            spare.remove(stage)
        yield stage


def _identities(tenant: Tenant) -> list[tuple[str, str]]:
    return [(name, rule.identity) for name, rule in zip(tenant.rule_names, tenant.rules, strict=True)]


class Engine:
    def __init__(self, config: Config, services: PipelineServices | None = None) -> None:
        self.config, self.resolver = config, TenantResolver(config)
        self.services = services or PipelineServices()
        self.outputs: dict[str, Output] = {}  # by listener
        self.tenants: dict[str, TenantState] = {}
        self.budgets = Budgets(self.tenants, config.max_size)
        self.rule_stats: defaultdict[tuple[str, str], RuleStats] = defaultdict(RuleStats)  # by tenant label and rule
        self.traffic: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)  # by tenant label and listener
        self.names = NameCounts()
        self.paused: frozenset[str] = frozenset()  # by `sidecar pause`: names, labels or ALL
        self.taps: list[Callable[[str, str, Chunk, int], None]] = []  # each takes a name, its label, records and a time
        self._by_value: defaultdict[str, dict[bytes, Pipeline]] = defaultdict(dict)  # a cache, for each listener
        self._crowded = False  # a new name found no place under max_tenants
        self._swept_ns = 0
        self.watches = FieldWatches()
        self._declare_rule_stats()

    def route(self, chunk: Chunk, tenant: str | None) -> list[tuple[str, Chunk]]:
        """`tenant` is the one that the sender or its token named. Without one, each record names its own."""
        if tenant or self.config.tenant_from is None or not chunk:
            return [(tenant or DEFAULT_TENANT, chunk)]
        return [(self._tenant_name(value), part) for value, part in chunk.split(self.config.tenant_from.steps)]

    def _tenant_name(self, value: bytes) -> str:
        name = value.decode("utf-8", "backslashreplace") or DEFAULT_TENANT
        return self.resolver.overflow_name(name) if len(value) > self.config.limits.tenant_length else name

    def pipeline(self, listener: str, name: str, now_ns: int) -> Pipeline:
        tenant = self.tenants.get(name) or self._add_tenant(name)
        if (pipeline := tenant.pipelines.get(listener)) is None:
            pipeline = Pipeline(listener, tenant.name, self.outputs[listener], self.services)
            tenant.pipelines[listener] = pipeline
            self._configure(tenant, pipeline, now_ns)
        pipeline.seen_ns = now_ns
        return pipeline

    def by_pipeline(self, listener: str, chunk: Chunk, tenant: str | None, now_ns: int) -> Parts:
        """Names past `max_tenants` share a pipeline, so their records make one part."""
        if tenant or self.config.tenant_from is None or not chunk:
            return {self.pipeline(listener, tenant or DEFAULT_TENANT, now_ns): chunk}
        known = self._by_value[listener]
        parts: Parts = {}
        shared: defaultdict[Pipeline, list[Chunk]] = defaultdict(list)
        for value, part in chunk.split(self.config.tenant_from.steps):
            if (pipeline := known.get(value)) is None:
                pipeline = self.pipeline(listener, self._tenant_name(value), now_ns)
                if pipeline.tenant.encode() == value:
                    known[value] = pipeline
            pipeline.seen_ns = now_ns
            if parts.setdefault(pipeline, part) is not part:
                shared[pipeline].append(part)
        for pipeline, others in shared.items():
            parts[pipeline] = Chunk.merge([parts[pipeline], *others])
        return parts

    def pipelines(self) -> list[Pipeline]:
        return [pipeline for tenant in self.tenants.values() for pipeline in tenant.pipelines.values()]

    def collect(self) -> None:
        """Call it before reading the counters."""
        for pipeline in self.pipelines():
            pipeline.collect()

    def process(self, parts: Parts, context: RuleContext) -> None:
        """Run the rules. The sender may be acknowledged when the output of these pipelines is safe."""
        if self.taps and not (context.is_retry or context.is_repeated):
            for tap in self.taps:
                for pipeline, chunk in parts.items():
                    tap(pipeline.tenant, self.tenants[pipeline.tenant].label, chunk, context.now_ns)
        for pipeline, chunk in parts.items():
            context.max_bytes = pipeline.max_bytes
            pipeline.process(chunk, context)
        self.budgets.enforce(parts, context.now_ns)

    def forget(self, pipeline: Pipeline, refused: Chunk | None, now_ns: int) -> None:
        pipeline.forget(refused, now_ns)
        self.budgets.enforce([pipeline], now_ns)  # the summaries that it released may have made a rule grow

    def shared_lookups(self, parts: Parts, now_ns: int) -> Iterator[tuple[str, list[bytes]]]:
        """The prefixes and keys to look up in the shared store before `process`. No rule's state changes."""
        for pipeline, chunk in parts.items():
            sharing = [index for index, stage in enumerate(pipeline.stages) if stage.stateful and stage.stateful.shares]
            for stage in pipeline.stages[: max(sharing, default=-1) + 1]:
                if stage.filter and (lookup := stage.filter.shared_keys(chunk, now_ns)):
                    yield lookup
                chunk = Edits([stage.options]).apply(chunk)

    def tick(self, now_ns: int) -> None:
        """Fire the timers that are due. Each rule releases only a part of what is due, so more may be left."""
        for _ in self.tick_steps(lambda: now_ns):
            pass

    def tick_steps(self, clock: Clock) -> Steps:
        now_ns = clock()
        due = self.services.timers.pop_due(now_ns)
        for pipeline in due:
            yield pipeline.tenant
            pipeline.expire(clock())
        if now_ns - self._swept_ns >= (SECOND if self._crowded else _SWEEP_NS):
            self._remove_idle_tenants(now_ns)
        self.budgets.enforce(due, clock())

    def compact_steps(self) -> Steps:
        """Take records that their rules have released out of the state folder."""
        for pipeline in list(self.services.unsaved):
            if pipeline.copies and pipeline.copies.is_wasteful():
                yield from (pipeline.tenant for _ in pipeline.copies.compact(pipeline.when_safe))

    def checkpoint_steps(self) -> Steps:
        """Have the latest counts committed, and replace the streams of counts that have grown."""
        for pipeline in list(self.services.unsaved):
            if pipeline.copies and pipeline.counts:
                yield from (pipeline.tenant for _ in pipeline.counts.checkpoint())
                if pipeline.counts.is_settled and not pipeline.copies.is_wasteful():
                    self.services.unsaved.pop(pipeline, None)
        if self.services.store:
            self.services.store.seal_all()

    def drain(self, now_ns: int) -> None:
        """Release all that is held. A live server runs `drain_steps` first, so that little is left for this."""
        for pipeline in self.pipelines():
            pipeline.drain(now_ns)
        self.budgets.enforce(self.pipelines(), now_ns)

    def drain_steps(self, pipelines: Iterable[Pipeline], clock: Clock) -> Steps:
        for pipeline in pipelines:
            yield from self._drain_steps(pipeline, pipeline.stages, clock)

    def _is_paused(self, tenant: TenantState, paused: frozenset[str]) -> bool:
        return self.config.paused or tenant.options.paused or not paused.isdisjoint((ALL, tenant.name, tenant.label))

    def pausing(self, paused: frozenset[str]) -> list[Pipeline]:
        """The pipelines that these pauses would stop, and whose open counts should leave before that."""
        tenants = (tenant for tenant in self.tenants.values() if self._is_paused(tenant, paused))
        return [pipeline for tenant in tenants for pipeline in tenant.pipelines.values() if not pipeline.paused]

    def pause(self, paused: frozenset[str]) -> None:
        self.paused = paused
        for tenant in self.tenants.values():
            for pipeline in tenant.pipelines.values():
                pipeline.paused = self._is_paused(tenant, paused)

    def reload_steps(self, config: Config, clock: Clock) -> Steps:
        """Release most of what a `reload` with this configuration would have to release at once."""
        resolver = TenantResolver(config)
        for pipeline in self.pipelines():
            if pipeline.is_holding:
                options = resolver.look_up(pipeline.tenant)[1]
                is_paused = config.paused or options.paused
                staying = [] if is_paused else list(filter(None, _unchanged(pipeline, options.rules)))
                yield from self._drain_steps(pipeline, pipeline.departing(staying), clock)

    def reload(self, config: Config, now_ns: int) -> None:
        """Rules that have not changed keep their state."""
        self.collect()
        old = self.config
        self.config, self.resolver, self.budgets.max_bytes = config, TenantResolver(config), config.max_size
        self._forget_changed_breakdowns(old)
        self._declare_rule_stats()
        self._by_value.clear()
        for tenant in self.tenants.values():
            tenant.label, tenant.options = self.resolver.look_up(tenant.name)
            for pipeline in tenant.pipelines.values():
                self._configure(tenant, pipeline, now_ns)
        self.budgets.enforce(self.pipelines(), now_ns)

    def _drain_steps(self, pipeline: Pipeline, stages: list[Stage], clock: Clock) -> Steps:
        for _ in pipeline.drain_steps(stages, clock):
            self.budgets.enforce([pipeline], clock())
            yield pipeline.tenant

    def _add_tenant(self, name: str) -> TenantState:
        """A name that the configuration spells out always gets a place, so that a flood of names cannot take it."""
        if (
            len(self.tenants) >= self.config.max_tenants
            and name not in self.resolver.exact
            and name not in self.resolver.overflows
        ):
            self._crowded = True
            log.warning("more tenants than max_tenants; the records of new ones are only edited")
            name = self.resolver.overflow_name(name)
            return self.tenants.get(name) or self._add_tenant(name)
        tenant = self.tenants[name] = TenantState(name, *self.resolver.look_up(name))
        return tenant

    def _configure(self, tenant: TenantState, pipeline: Pipeline, now_ns: int) -> None:
        options, limit = tenant.options, self.config.max_size
        pipeline.is_measured = False  # its budget may have changed
        tenant.max_bytes = pipeline.max_bytes = limit if options.max_size is None else min(options.max_size, limit)
        most_names = None if tenant.name in self.resolver.exact else self.config.max_counted_names
        of_name = self.names.counters(tenant.name, most_names)
        pipeline.set_counters([self.traffic[tenant.label, pipeline.listener], of_name])
        pipeline.paused = self._is_paused(tenant, self.paused)
        pipeline.exempt = [condition for condition in (self.config.exempt, options.exempt) if condition]
        stages = []
        running = _unchanged(pipeline, options.rules)
        for rule, name, stage in zip(options.rules, options.rule_names, running, strict=True):
            stats = self.rule_stats[tenant.label, name]
            if stage:
                stage.name, stage.stats = name, stats
            stages.append(stage or Stage(rule, f"{tenant.name}:{pipeline.listener}", name, stats))
        if stages != pipeline.stages:
            pipeline.replace(stages, now_ns)
        pipeline.set_retained(options.retain)
        pipeline.exempt_watch = self.watches.of_exempt(tenant.label, self.config, options)
        for index, (stage, edits) in enumerate(zip(stages, options.later_edits, strict=True)):
            stage.set_earlier(stages[:index])
            stage.set_later_edits(edits)
            if stage.filter:
                stage.breakdown = self.names.breakdown(tenant.name, tenant.label, stage.name, stage.options)
            stage.watches = self.watches.of_rule(tenant.label, stage.name, stage.options)
        pipeline.follow_counts()

    def _forget_changed_breakdowns(self, old: Config) -> None:
        """New rules may hide what a breakdown shows, or mend what it found."""
        unchanged = {
            label
            for label, tenant in self.config.tenants.items()
            if label in old.tenants and _identities(tenant) == _identities(old.tenants[label])
        }
        self.names.keep_breakdowns(
            lambda name, label: (
                label in unchanged and (name == NameCounts.OTHER or self.resolver.look_up(name)[0] == label)
            )
        )

    def _declare_rule_stats(self) -> None:
        """Report every configured rule from the start, and stop reporting the rules that are gone."""
        old, self.rule_stats = self.rule_stats, defaultdict(RuleStats)
        for label, tenant in self.config.tenants.items():
            for rule, name in zip(tenant.rules, tenant.rule_names, strict=True):
                kept = old.get((label, name))
                self.rule_stats[label, name] = (
                    kept if kept and kept.dry_run == rule.dry_run else RuleStats(rule.dry_run)
                )
                self.rule_stats[label, name].samples = Samples()  # a new edit may hide what they show
        self.watches.keep_only(self.rule_stats)

    def _remove_idle_tenants(self, now_ns: int) -> None:
        places = max(len(self.tenants) // 10, 2) if self._crowded else 0
        self._crowded, self._swept_ns = False, now_ns
        self.collect()
        idle = [tenant for tenant in self.tenants.values() if now_ns - tenant.seen_ns > _IDLE_NS]
        for tenant in sorted(idle, key=lambda tenant: tenant.seen_ns):
            if any(pipeline.busy for pipeline in tenant.pipelines.values()):
                continue
            if not self.budgets.measure(tenant) or (places > 0 and tenant.name not in self.resolver.exact):
                places -= 1
                self.budgets.used_bytes -= tenant.size_bytes
                del self.tenants[tenant.name]
                self._by_value.clear()
                for pipeline in tenant.pipelines.values():
                    self.services.timers.cancel(pipeline)
                    self.services.unsaved.pop(pipeline, None)
                    if pipeline.counts:
                        pipeline.counts.delete()
                self.names.retire(tenant.name, now_ns)
        self.names.forget_retired(now_ns, self.config.max_counted_names)
