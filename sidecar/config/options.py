"""The whole configuration: budgets, limits, state and tenants. Listeners are in `listeners`, rules in their files."""

import os
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sidecar.config.listeners import Listen
from sidecar.kernel.types import Bounds
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration, File, Options, Positive, Size, Text, doc
from sidecar.rules import AnyRule

DEFAULT_TENANT = "default"


class Limits(Options, frozen=True, kw_only=True):
    """Input past a limit is refused, naming the limit."""

    chunk_size: Annotated[Size, doc("The largest chunk, also after decompression.")] = Size(32 << 20)
    chunk_records: Annotated[Positive, doc("The most records in a chunk.")] = 500_000
    depth: Annotated[int, doc("The deepest nesting in a record.", ge=1, le=128)] = 64
    connections: Annotated[Positive, doc("The most open connections, or gRPC calls, for each listener.")] = 512
    tenant_length: Annotated[Positive, doc("The longest tenant name or chunk id, in bytes.")] = 256
    tag_length: Annotated[Positive, doc("The longest tag, in bytes.")] = 1024
    read_timeout: Annotated[Duration, doc("How long a sender may take over one chunk.")] = Duration.parse("30s")

    def __post_init__(self) -> None:
        if not 1024 <= self.chunk_size <= 512 << 20:
            raise ValueError('"chunk_size" must be between 1KiB and 512MiB')

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(int(self.chunk_size), self.chunk_records, self.depth, self.tag_length)


class State(Options, frozen=True, kw_only=True):
    """What outlives the process."""

    dir: Annotated[str | None, doc("The state folder: held records, spooled output, dead letters and keys.")] = None
    max_size: Annotated[Size, doc("The most that the folder stores.")] = Size(1 << 30)
    shared: Annotated[
        str | None,
        doc(
            "The Valkey or Redis that rules with `shared: true` use: `redis://[user:password@]host:port[/db]`, "
            "or `rediss://` for TLS. A cluster is recognised from any one of its nodes."
        ),
    ] = None
    shared_ca: Annotated[File | None, doc("The authorities that sign the shared store's certificate.")] = None
    shared_timeout: Annotated[Duration, doc("How long a chunk waits for the shared store.")] = Duration.parse("100ms")

    def __post_init__(self) -> None:
        if self.shared is not None and not self.shared.startswith(("redis://", "rediss://", "valkey://", "valkeys://")):
            raise ValueError('"shared" must start with redis:// or rediss://')
        if self.dir == "":
            raise ValueError('"dir" is empty')

    @property
    def folder(self) -> Path | None:
        return Path(os.path.expanduser(self.dir)) if self.dir else None


class Step(Options, frozen=True, kw_only=True):
    """One record of a test's input."""

    record: Annotated[dict[str, Any], doc("The record.")]
    t: Annotated[
        Annotated[float, msgspec.Meta(ge=0, le=4e9)] | None,
        doc("When it arrives, in seconds. By default, with the one before it."),
    ] = None
    tag: Annotated[str, doc("Its tag.")] = ""


class Case(Options, frozen=True, kw_only=True):
    """A test of a tenant's rules, run by `sidecar test`."""

    name: Annotated[str, doc("What it shows.")]
    input: Annotated[tuple[Step, ...], doc("The records fed, in order. All that is held is released at the end.")]
    output: Annotated[tuple[dict[str, Any], ...], doc("Every record that must come out, in order.")]


class Tenant(Options, frozen=True, kw_only=True):
    """Rules, and the tenant names that get them. Each name has its own state and its own budget."""

    match: Annotated[tuple[str, ...], doc("More names for these rules, with `*` and `?` as wildcards.")] = ()
    max_size: Annotated[Size | None, doc("The most memory that the rules take for one name.")] = None
    token: Annotated[Text | None, doc("What a sender shows to be this tenant. Use `${VAR}`.")] = None
    token_file: Annotated[File | None, doc("A file of tokens, one on each line, so that two can overlap.")] = None
    rules: Annotated[tuple[AnyRule, ...], doc("Applied in order.")] = ()
    tests: Annotated[tuple[Case, ...], doc("Cases for `sidecar test`.")] = ()

    def __post_init__(self) -> None:
        if self.token_file and not self.token_file.content.split():
            raise ValueError(f'"token_file" {self.token_file} is empty')
        if repeated := next((name for name in self.rule_names if self.rule_names.count(name) > 1), None):
            raise ValueError(f'two rules are named "{repeated}"')

    @cached_property
    def tokens(self) -> list[bytes]:
        lines = self.token_file.content.decode("utf-8-sig", errors="replace").splitlines() if self.token_file else []
        return [token.strip().encode() for token in [self.token or "", *lines] if token.strip()]

    @cached_property
    def rule_names(self) -> list[str]:
        """A rule with no name is called by its type, and by its place too if another has that type."""
        kinds = [rule.kind for rule in self.rules if rule.name is None]
        return [
            rule.name or (rule.kind if kinds.count(rule.kind) == 1 else f"{rule.kind}-{place}")
            for place, rule in enumerate(self.rules, 1)
        ]


class Config(Options, frozen=True, kw_only=True):
    """The top level of a configuration file."""

    listen: Annotated[Listen, doc("Where to listen. With none: `grpc` and `admin`, on loopback.")] = msgspec.field(
        default_factory=Listen.usual
    )
    state: Annotated[State, doc("The state folder and the shared store.")] = State()
    limits: Annotated[Limits, doc("Limits on input.")] = Limits()
    max_size: Annotated[Size, doc("The most memory that all rules take together.")] = Size(64 << 20)
    max_in_flight: Annotated[Size, doc("The most memory for chunks being read, queued or remembered.")] = Size(32 << 20)
    max_tenants: Annotated[Positive, doc("The most tenant names with state. Past it, new ones pass untouched.")] = 1000
    retry_window: Annotated[Duration, doc("How long `Process` keeps an answer for a retry.")] = Duration.parse("5m")
    grace: Annotated[Duration, doc("How long SIGTERM may take.")] = Duration.parse("20s")
    tenant_from: Annotated[FieldPath | None, doc("Where a record names its tenant, if its sender does not.")] = None
    tenants: Annotated[dict[str, Tenant], doc("Rules by tenant name. `default` serves every other name.")] = {}

    def __post_init__(self) -> None:
        if self.max_in_flight < 64 << 10:
            raise ValueError('"max_in_flight" must be at least 64KiB')

    @cached_property
    def counts(self) -> bool:
        """Whether any rule counts records."""
        return any(rule.counts for tenant in self.tenants.values() for rule in tenant.rules)
