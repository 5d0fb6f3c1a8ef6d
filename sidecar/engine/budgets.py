"""Keeping the memory of the rules within each tenant's `max_size`, and within the top level's."""

from collections.abc import Iterable, Mapping

from sidecar.engine.pipeline import Pipeline
from sidecar.engine.tenants import TenantState
from sidecar.fair_share import fair_share


class Budgets:
    """When memory runs short, the largest tenants shrink, and within a tenant the largest rules do."""

    def __init__(self, tenants: Mapping[str, TenantState], max_bytes: int) -> None:
        self._tenants, self.max_bytes = tenants, max_bytes
        self.used_bytes = 0

    def enforce(self, changed: Iterable[Pipeline], now_ns: int) -> None:
        for pipeline in changed:
            if pipeline.is_measured:
                continue
            if (tenant := self._tenants.get(pipeline.tenant)) and self.measure(tenant) > tenant.max_bytes:
                self._shrink(tenant, tenant.max_bytes, now_ns)
        if self.used_bytes > self.max_bytes:
            share = fair_share((tenant.size_bytes for tenant in self._tenants.values()), self.max_bytes)
            for tenant in self._tenants.values():
                if tenant.size_bytes > share:
                    self._shrink(tenant, share, now_ns)

    def measure(self, tenant: TenantState) -> int:
        size_bytes = 0
        for pipeline in tenant.pipelines.values():
            pipeline.is_measured = True
            size_bytes += pipeline.size_bytes + pipeline.overhead_bytes + pipeline.backlog_bytes
        self.used_bytes += size_bytes - tenant.size_bytes
        tenant.size_bytes = size_bytes
        return size_bytes

    def _shrink(self, tenant: TenantState, max_bytes: int, now_ns: int) -> None:
        pipelines = tenant.pipelines.values()
        for pipeline in pipelines:
            if pipeline.overhead_bytes > max_bytes // 2:
                pipeline.unpublish()
        while True:  # what one rule releases may make a later one grow
            room = max(max_bytes - sum(each.overhead_bytes + each.backlog_bytes for each in pipelines), 0)
            sizes = [stage.rule.size_bytes for pipeline in pipelines for stage in pipeline.stages]
            if sum(sizes) <= room:
                break
            share = fair_share(sizes, room)
            for pipeline in pipelines:
                pipeline.shrink(share, now_ns)
        self.measure(tenant)
