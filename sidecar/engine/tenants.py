"""The state of one tenant name."""

from sidecar.config.options import Tenant
from sidecar.engine.pipeline import Pipeline


class TenantState:
    __slots__ = ("label", "max_bytes", "name", "options", "pipelines", "size_bytes")

    def __init__(self, name: str, label: str, options: Tenant) -> None:
        self.name = name
        self.label, self.options = label, options
        self.pipelines: dict[str, Pipeline] = {}
        self.max_bytes = 0
        self.size_bytes = 0  # as last measured

    @property
    def seen_ns(self) -> int:
        return max(pipeline.seen_ns for pipeline in self.pipelines.values())
