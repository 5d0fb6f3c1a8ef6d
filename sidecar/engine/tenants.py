"""Which rules a tenant name gets."""

import fnmatch

from sidecar.config.options import DEFAULT_TENANT, Config, Tenant
from sidecar.engine.pipeline import Pipeline

UNMATCHED, OVERFLOW = "(unmatched)", "(overflow)"  # labels for names with no rules, and with no room
_NO_RULES = Tenant()


class TenantResolver:
    def __init__(self, config: Config) -> None:
        self._tenants = config.tenants
        matches = [(pattern, label) for label, tenant in config.tenants.items() for pattern in tenant.match]
        self._patterns = sorted(((p, label) for p, label in matches if "*" in p or "?" in p), key=lambda m: -len(m[0]))
        self.exact = {p: label for p, label in matches if not ("*" in p or "?" in p)} | {n: n for n in config.tenants}

    def look_up(self, name: str) -> tuple[str, Tenant]:
        """The label and options for a name: an exact name wins, then the longest pattern, then `default`."""
        matching = (
            label for pattern, label in self._patterns if fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
        )
        label = OVERFLOW if name == OVERFLOW else self.exact.get(name) or next(matching, DEFAULT_TENANT)
        if label in self._tenants:
            return label, self._tenants[label]
        return OVERFLOW if name == OVERFLOW else UNMATCHED, _NO_RULES


class TenantState:
    """The state of one tenant name."""

    __slots__ = ("label", "max_bytes", "name", "options", "pipelines", "seen_ns", "size_bytes")

    def __init__(self, name: str, label: str, options: Tenant, now_ns: int) -> None:
        self.name, self.label, self.options, self.seen_ns = name, label, options, now_ns
        self.pipelines: dict[str, Pipeline] = {}
        self.max_bytes = 0
        self.size_bytes = 0  # as last measured
