"""What `/status` answers. The server fills these in, and `sidecar top` reads them."""

import msgspec


class Repeat(msgspec.Struct):
    count: int
    sample: str


class RuleReport(msgspec.Struct, kw_only=True):
    dry_run: bool
    received: int
    kept: int
    suppressed: int
    absorbed: int
    released: int
    received_bytes: int
    saved_bytes: int
    missing: int
    errors: int
    evictions: int
    keys: int
    held: int
    size_bytes: int
    top: list[Repeat]
    would_merge: list[tuple[str, str]]

    @property
    def emitted(self) -> int:
        return self.kept + self.released


class TenantReport(msgspec.Struct, kw_only=True):
    names: int
    size_bytes: int
    largest_bytes: int
    budget_bytes: int
    queued_bytes: int
    stalled_seconds: float = 0
    received: int
    received_bytes: int
    emitted: int
    emitted_bytes: int
    rules: dict[str, RuleReport]

    @property
    def saved_bytes(self) -> int:
        return self.received_bytes - self.emitted_bytes


class NameReport(msgspec.Struct, kw_only=True):
    """The records of one tenant name, whichever entry under `tenants` it has."""

    received: int
    received_bytes: int
    emitted: int
    emitted_bytes: int
    top: list[Repeat]

    @property
    def saved_bytes(self) -> int:
        return self.received_bytes - self.emitted_bytes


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
