"""The engine: chunks go to their tenants' rules, within the budgets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from sidecar import log
from sidecar.chunk import SECOND, Chunk, inverted
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.budgets import water_level
from sidecar.engine.pipeline import Outlet, Pipeline, PipelineServices
from sidecar.engine.stage import Stage
from sidecar.engine.stats import Counts, RuleStats, Traffic
from sidecar.engine.tenants import OVERFLOW, TenantResolver, TenantState
from sidecar.kernel.types import OPAQUE
from sidecar.rules.base import RuleContext, RuleOptions
from sidecar.rules.deduplicate import Deduplicator

Parts = list[tuple[str, Chunk]]
"""A chunk's records by tenant name."""

_IDLE_NS = 60 * SECOND  # a tenant unseen for this long goes if it has no keys, or if another needs its place


def _unchanged(pipeline: Pipeline, rules: Sequence[RuleOptions]) -> Iterator[Stage | None]:
    """For each rule, the stage of the lane that already runs it."""
    spare = list(pipeline.stages)
    for rule in rules:
        if stage := next((stage for stage in spare if stage.options.identity == rule.identity), None):
            spare.remove(stage)
        yield stage


class Engine:
    def __init__(self, config: Config, services: PipelineServices | None = None) -> None:
        self.config, self.resolver = config, TenantResolver(config)
        self.services = services or PipelineServices()
        self.outlets: dict[str, Outlet] = {}  # by listener
        self.tenant_states: dict[str, TenantState] = {}
        self.rule_stats: defaultdict[tuple[str, str], RuleStats] = defaultdict(RuleStats)  # by tenant label and rule
        self.traffic: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)  # by tenant label and listener
        self.size_bytes = 0
        self._crowded = False  # a new name found no place
        self._swept_ns = 0
        self._declare_rule_stats()

    def route(self, chunk: Chunk, tenant: str | None) -> Parts:
        """`tenant` is the one that the sender named, or its token did."""
        if tenant or self.config.tenant_from is None or not chunk:
            return [(tenant or DEFAULT_TENANT, chunk)]
        longest = self.config.limits.tenant_length
        return [
            (OVERFLOW if len(name) > longest else name.decode(errors="backslashreplace") or DEFAULT_TENANT, part)
            for name, part in chunk.split(self.config.tenant_from.steps)
        ]

    def pipeline(self, listener: str, name: str, now_ns: int) -> Pipeline:
        tenant_state = self.tenant_states.get(name) or self._open_tenant_state(name, now_ns)
        tenant_state.seen_ns = now_ns
        pipeline = tenant_state.pipelines.get(listener)
        if pipeline is None:
            pipeline = tenant_state.pipelines[listener] = Pipeline(
                listener, tenant_state.name, self.outlets[listener], self.services
            )
            self._fit(tenant_state, pipeline, now_ns)
        return pipeline

    def by_pipeline(self, listener: str, parts: Parts, now_ns: int) -> dict[Pipeline, Chunk]:
        """Names past `max_tenants` share a lane, so their records make one part."""
        chunks: dict[Pipeline, list[Chunk]] = {}
        for name, chunk in parts:
            chunks.setdefault(self.pipeline(listener, name, now_ns), []).append(chunk)
        return {pipeline: each[0] if len(each) == 1 else Chunk.merge(each) for pipeline, each in chunks.items()}

    def pipelines(self) -> Iterator[Pipeline]:
        return (
            pipeline
            for tenant_state in list(self.tenant_states.values())
            for pipeline in list(tenant_state.pipelines.values())
        )

    def process(
        self,
        listener: str,
        parts: Parts,
        now_ns: int,
        *,
        outlet: Outlet | None = None,
        counts: Counts | None = None,
        retry: bool = False,
        repeated: bool = False,
        remote_keys: Mapping[bytes, int] | None = None,
    ) -> list[Pipeline]:
        """Returns the lanes that the chunk touched. It may be acknowledged when all that they now owe is safe.

        Its own output goes to `outlet`, if given. Under `retry` nothing is suppressed, since the chunk's first
        output may be gone. Under `repeated` no rule counts the records, since their first output is on its way.
        """
        pipelines = []
        for name, chunk in parts:
            pipeline = self.pipeline(listener, name, now_ns)
            pipeline.traffic.received += len(chunk)
            pipeline.traffic.received_bytes += chunk.size()
            context = RuleContext(now_ns, pipeline.max_bytes, remote_keys)
            stages = [stage for stage in pipeline.stages if not stage.rule.suppresses] if retry else pipeline.stages
            if 1 in (opaque := chunk.flagged(OPAQUE)):
                logs = pipeline.feed(chunk.take(inverted(opaque)), stages, context, counts, repeated)
                pipeline.emit(Chunk.merge([logs, chunk.take(opaque)]), outlet)
            else:
                pipeline.emit(pipeline.feed(chunk, stages, context, counts, repeated), outlet)
            pipeline.settle(now_ns)
            pipelines.append(pipeline)
        self.balance(pipelines, now_ns)
        return pipelines

    def shared_lookups(self, listener: str, parts: Parts, now_ns: int) -> Iterator[tuple[str, list[bytes]]]:
        """The prefixes and digests to ask the shared store for before `process`. Nothing is counted or remembered."""
        for name, chunk in parts:
            stages = self.pipeline(listener, name, now_ns).stages
            shared = [i for i, s in enumerate(stages) if isinstance(s.rule, Deduplicator) and s.rule.options.shared]
            for stage in stages[: shared[-1] + 1 if shared else 0]:
                if isinstance(stage.rule, Deduplicator):
                    if stage.rule.options.shared:
                        yield stage.rule.prefix, stage.rule.unknown(chunk, now_ns)
                elif not stage.options.holds and not stage.options.dry_run:  # an edit, which may make the key
                    mask = stage.options.selects(chunk) or b"\1" * len(chunk)
                    edited = stage.rule.apply(chunk.take(mask), RuleContext(now_ns)).chunk
                    chunk = Chunk.merge([edited, chunk.take(inverted(mask))])

    def tick(self, now_ns: int) -> None:
        """Fire the timers that are due. Each rule releases only a part of what is due, so more may be left."""
        for _ in self.tick_steps(lambda: now_ns):
            pass

    def tick_steps(self, clock: Callable[[], int]) -> Iterator[str]:
        """As `tick`. Like the other `_steps` methods, it yields a tenant's name before each short step."""
        now_ns = clock()
        due = [pipeline for pipeline in self.pipelines() if pipeline.due_ns <= now_ns]
        for pipeline in due:
            yield pipeline.tenant
            pipeline.expire(clock())
        if now_ns - self._swept_ns >= SECOND:
            self._sweep(now_ns)
        self.balance(due, clock())

    def compact_steps(self) -> Iterator[str]:
        """Take records that their rules have released out of the state folder."""
        for pipeline in self.pipelines():
            if pipeline.copies and pipeline.copies.is_wasteful():
                yield from (pipeline.tenant for _ in pipeline.copies.compact())

    def drain(self, now_ns: int) -> None:
        """Release all that is held. On a live server, run `drain_steps` first, so that little is left for this."""
        for pipeline in self.pipelines():
            pipeline.drain(now_ns)
        self.balance(list(self.pipelines()), now_ns)

    def drain_steps(self, pipelines: Iterable[Pipeline], clock: Callable[[], int]) -> Iterator[str]:
        for pipeline in list(pipelines):
            yield from self._drain_steps(pipeline, pipeline.stages, clock)

    def reload_steps(self, config: Config, clock: Callable[[], int]) -> Iterator[str]:
        """Release most of what a `reload` with this configuration would have to release at once."""
        resolver = TenantResolver(config)
        for pipeline in list(self.pipelines()):
            if any(stage.rule.held for stage in pipeline.stages):
                staying = list(filter(None, _unchanged(pipeline, resolver.look_up(pipeline.tenant)[1].rules)))
                yield from self._drain_steps(pipeline, pipeline.departing(staying), clock)

    def _drain_steps(self, pipeline: Pipeline, stages: Sequence[Stage], clock: Callable[[], int]) -> Iterator[str]:
        for _ in pipeline.drain_steps(stages, clock):
            self.balance([pipeline], clock())
            yield pipeline.tenant

    def reload(self, config: Config, now_ns: int) -> None:
        """Rules that have not changed keep their state."""
        self.config, self.resolver = config, TenantResolver(config)
        self._declare_rule_stats()
        for tenant_state in self.tenant_states.values():
            tenant_state.label, tenant_state.options = self.resolver.look_up(tenant_state.name)
            for pipeline in tenant_state.pipelines.values():
                self._fit(tenant_state, pipeline, now_ns)
        self.balance(list(self.pipelines()), now_ns)

    def balance(self, changed: list[Pipeline], now_ns: int) -> None:
        """Bring the tenants of these lanes within their budgets, and the process within its own."""
        for pipeline in changed:
            if (tenant_state := self.tenant_states.get(pipeline.tenant)) and self._weigh(
                tenant_state
            ) > tenant_state.max_bytes:
                self._shrink(tenant_state, tenant_state.max_bytes, now_ns)
        if self.size_bytes > self.config.max_size:
            level = water_level(
                (tenant_state.size_bytes for tenant_state in self.tenant_states.values()), self.config.max_size
            )
            for tenant_state in self.tenant_states.values():
                if tenant_state.size_bytes > level:
                    self._shrink(tenant_state, level, now_ns)

    def _weigh(self, tenant_state: TenantState) -> int:
        size_bytes = 0
        for pipeline in tenant_state.pipelines.values():
            size_bytes += pipeline.size_bytes + pipeline.waiting_bytes + pipeline.noted_bytes
        self.size_bytes += size_bytes - tenant_state.size_bytes
        tenant_state.size_bytes = size_bytes
        return size_bytes

    def _shrink(self, tenant_state: TenantState, max_bytes: int, now_ns: int) -> None:
        """Within a tenant, too, the largest rule gives way."""
        pipelines = tenant_state.pipelines.values()
        for pipeline in pipelines:
            if pipeline.noted_bytes > max_bytes // 2:
                pipeline.unshare()
        while True:  # what one rule lets go may make a later one grow
            room = max(max_bytes - sum(pipeline.waiting_bytes + pipeline.noted_bytes for pipeline in pipelines), 0)
            sizes = [stage.rule.size_bytes for pipeline in pipelines for stage in pipeline.stages]
            if sum(sizes) <= room:
                break
            level = water_level(sizes, room)
            for pipeline in pipelines:
                pipeline.shrink(level, now_ns)
        self._weigh(tenant_state)

    def _open_tenant_state(self, name: str, now_ns: int) -> TenantState:
        """A name that the configuration spells out always gets a place, so that a flood of names cannot take it."""
        if len(self.tenant_states) >= self.config.max_tenants and name not in self.resolver.exact and name != OVERFLOW:
            self._crowded = True
            log.warning("more tenants than max_tenants; the records of new ones pass untouched")
            return self.tenant_states.get(OVERFLOW) or self._open_tenant_state(OVERFLOW, now_ns)
        tenant_state = self.tenant_states[name] = TenantState(name, *self.resolver.look_up(name), now_ns)
        return tenant_state

    def _fit(self, tenant_state: TenantState, pipeline: Pipeline, now_ns: int) -> None:
        """Give a lane the rules of its account's options."""
        options, limit = tenant_state.options, self.config.max_size
        tenant_state.max_bytes = pipeline.max_bytes = (
            limit if options.max_size is None else min(options.max_size, limit)
        )
        pipeline.traffic = self.traffic[tenant_state.label, pipeline.listener]
        stages = []
        for rule, name, stage in zip(
            options.rules, options.rule_names, _unchanged(pipeline, options.rules), strict=True
        ):
            stats = self.rule_stats[tenant_state.label, name]
            if stage:
                stage.name, stage.stats = name, stats
            stages.append(stage or Stage(rule, f"{tenant_state.name}:{pipeline.listener}", name, stats))
        if stages != pipeline.stages:
            pipeline.replace(stages, now_ns)

    def _declare_rule_stats(self) -> None:
        """Every configured rule is reported from the start, and a rule that is gone no longer is."""
        old, self.rule_stats = self.rule_stats, defaultdict(RuleStats)
        for label, tenant in self.config.tenants.items():
            for rule, name in zip(tenant.rules, tenant.rule_names, strict=True):
                stats = old.get((label, name))
                self.rule_stats[label, name] = (
                    stats if stats and stats.dry_run == rule.dry_run else RuleStats(rule.dry_run)
                )

    def _sweep(self, now_ns: int) -> None:
        crowded, self._crowded, self._swept_ns = self._crowded, False, now_ns
        for tenant_state in self.tenant_states.values():
            self._weigh(tenant_state)  # a lane forgets its keys without telling
        idle = [
            tenant_state for tenant_state in self.tenant_states.values() if now_ns - tenant_state.seen_ns > _IDLE_NS
        ]
        places = max(len(self.tenant_states) // 10, 2) if crowded else 0
        for tenant_state in sorted(idle, key=lambda tenant_state: tenant_state.seen_ns):
            if any(pipeline.busy for pipeline in tenant_state.pipelines.values()):
                continue
            if not tenant_state.size_bytes or (places > 0 and tenant_state.name not in self.resolver.exact):
                places -= 1
                self.size_bytes -= tenant_state.size_bytes
                del self.tenant_states[tenant_state.name]
