"""What `/status` answers. The server fills these in, and `/metrics` and `sidecar top` read them."""

from dataclasses import dataclass, field

import msgspec

from sidecar.engine.breakdown import BreakdownReport
from sidecar.engine.stats import RuleCounters, Traffic, metric


class Repeat(msgspec.Struct, order=True):
    count: int
    sample: str


@dataclass
class RuleReport(RuleCounters):
    kept: int = metric("kept_records_total", "Records that the rule passed on.")
    kept_bytes: int = metric("kept_bytes_total", "Bytes that the rule passed on.")
    saved_bytes: int = 0
    keys: int = metric("keys", "Keys or groups that the rule has now.")
    held: int = metric("held_records", "Records that the rule holds now.")
    size_bytes: int = metric("state_bytes", "Memory that the rule takes.")
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by reason, for a `condense` rule
    top: list[Repeat] = field(default_factory=list)
    would_merge: list[tuple[str, str]] = field(default_factory=list)

    @property
    def emitted(self) -> int:
        return self.kept + self.released


@dataclass
class TenantState:
    """All the names that share one configured tenant's rules."""

    names: int = metric("names", "Names that have state under this tenant's rules.")
    size_bytes: int = metric("state_bytes", "Memory that its rules take, over all its names.")
    largest_bytes: int = metric("largest_state_bytes", "Memory that its rules take for its largest name.")
    budget_bytes: int = metric("budget_bytes", "The memory allowed to each of its names.")
    queued_bytes: int = metric("queued_bytes", "Output in memory that waits for a next hop or a caller.")
    stalled_seconds: float = metric("stalled_seconds", "How long its output has waited with none of it acknowledged.")


@dataclass
class TenantReport(TenantState, Traffic):
    rules: dict[str, RuleReport] = field(default_factory=dict)


@dataclass
class NameReport(Traffic):
    """The records of one tenant name, whichever entry under `tenants` it has."""

    top: list[Repeat] = field(default_factory=list)
    left: list[BreakdownReport] = field(default_factory=list)  # one for each `condense` rule


class PauseReport(msgspec.Struct):
    since_ns: int
    until_ns: int | None  # None if the configuration says `paused: true`


class NextHop(msgspec.Struct):
    up: bool
    retries: int


class ServerReport(msgspec.Struct, kw_only=True):
    version: str
    kernel: str
    started_ns: int
    uptime_seconds: float
    draining: bool
    config_ok: bool
    size_bytes: int
    max_size_bytes: int
    in_flight_bytes: int
    max_in_flight_bytes: int
    dead_letters: int
    next_hops: dict[str, NextHop]
    tenants: dict[str, TenantReport]
    names: dict[str, NameReport] = {}
    paused: dict[str, PauseReport] = {}  # `*` is every tenant
    bad_files: dict[str, str] = {}  # what is wrong with the files in tenants_dir, by tenant
