"""The state of one tenant name."""

from sidecar.config.options import Tenant
from sidecar.engine.pipeline import Pipeline


class TenantState:
    __slots__ = ("label", "max_bytes", "name", "options", "pipelines", "seen_ns", "size_bytes")

    def __init__(self, name: str, label: str, options: Tenant, now_ns: int) -> None:
        self.name, self.label, self.options, self.seen_ns = name, label, options, now_ns
        self.pipelines: dict[str, Pipeline] = {}
        self.max_bytes = 0
        self.size_bytes = 0  # as last measured
