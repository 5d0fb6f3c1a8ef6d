"""The options for budgets, limits, state and tenants. Those of listeners and rules have their own files."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sidecar.config.listeners import Listen
from sidecar.config.web import Web
from sidecar.kernel.types import Bounds
from sidecar.options.conditions import Condition
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration, File, Options, Positive, Size, Text, doc
from sidecar.rules import AnyRule
from sidecar.rules.edits import Editor, Edits
from sidecar.rules.stateful import Stateful
from sidecar.text import decode

DEFAULT_TENANT = "default"
DEFAULT_MAX_AGE, DEFAULT_UPLOAD_EVERY = Duration.parse("7d"), Duration.parse("30s")  # of `retain`


class Limits(Options, frozen=True, kw_only=True):
    """The sidecar refuses input that exceeds one of these limits, and its error names the limit."""

    chunk_size: Annotated[Size, doc("The largest chunk, both before and after decompression.")] = Size(32 << 20)
    chunk_records: Annotated[Positive, doc("The most records in a chunk.")] = 500_000
    depth: Annotated[int, doc("The deepest nesting in a record.", ge=1, le=128)] = 64
    connections: Annotated[Positive, doc("The most open connections, or gRPC calls, for each listener.")] = 512
    tenant_length: Annotated[Positive, doc("The longest tenant name or chunk id, in bytes.")] = 256
    tag_length: Annotated[Positive, doc("The longest tag, in bytes.")] = 1024
    read_timeout: Annotated[Duration, doc("How long a sender may take to send one chunk.")] = Duration.parse("30s")

    def __post_init__(self) -> None:
        if not 1024 <= self.chunk_size <= 512 << 20:
            raise ValueError('"chunk_size" must be between 1KiB and 512MiB')

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(int(self.chunk_size), self.chunk_records, self.depth, self.tag_length)


class State(Options, frozen=True, kw_only=True):
    """These options say where the sidecar keeps data that must survive a restart."""

    dir: Annotated[
        Any,
        doc(
            "The folder that stores held records, counts, spooled output, dead letters and remembered keys, or `false` "
            "for none. By default, a folder named after the listeners' addresses, in the user's state directory.",
            extra_json_schema={"type": ["string", "integer", "boolean", "null"]},
        ),
    ] = None
    max_size: Annotated[Size, doc("The most data to store in `dir`.")] = Size(1 << 30)
    shared: Annotated[
        str | None,
        doc(
            "The Valkey or Redis server for rules with `shared: true`, as `redis://[user:password@]host:port[/db]`. "
            "Use `rediss://` for TLS. For a cluster, name any one of its nodes."
        ),
    ] = None
    shared_ca: Annotated[
        File | None, doc("The PEM file with the certificate authorities to trust for the shared store.")
    ] = None
    shared_timeout: Annotated[Duration, doc("How long a chunk waits for the shared store.")] = Duration.parse("100ms")

    def __post_init__(self) -> None:
        if self.shared is not None and not self.shared.startswith(("redis://", "rediss://", "valkey://", "valkeys://")):
            raise ValueError('"shared" must start with redis:// or rediss://')
        if self.dir == "":
            raise ValueError('"dir" is empty')
        if self.dir is True or not isinstance(self.dir, str | int | None):
            raise ValueError('"dir" must be the path of a folder, or false')

    @property
    def has_folder(self) -> bool:
        return str(self.dir).lower() not in ("false", "no", "off")


class Retain(Options, frozen=True, kw_only=True):
    """The sidecar keeps every record that a rule drops or folds, so that `sidecar recall` can bring it back."""

    dir: Annotated[Text, doc("The folder that stores the records.")]
    max_age: Annotated[Duration, doc("How long to keep a record after it was stored.")] = DEFAULT_MAX_AGE
    max_size: Annotated[
        Size, doc("The most data to keep in `dir`. Past it, the largest tenants lose their oldest records.")
    ] = Size(20 << 30)
    url: Annotated[
        str | None,
        doc(
            "The bucket that finished segments move to, as `s3://bucket/prefix`. Its credentials and endpoint come "
            "from the usual `AWS_` variables."
        ),
    ] = None
    upload_every: Annotated[Duration, doc("How often each server puts its new records in the bucket.")] = (
        DEFAULT_UPLOAD_EVERY
    )

    def __post_init__(self) -> None:
        if self.max_size < 64 << 10:
            raise ValueError('"max_size" must be at least 64KiB')
        if self.url is not None and not re.fullmatch(r"s3://[A-Za-z0-9._-]+(/[^\0-\x1f?#]*)?", self.url):
            raise ValueError('"url" must look like s3://bucket/prefix; credentials go in AWS_ variables')

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.dir))


class Step(Options, frozen=True, kw_only=True):
    """Each item is one record that the test sends to the rules."""

    record: Annotated[dict[str, Any], doc("The record.")]
    t: Annotated[
        Annotated[float, msgspec.Meta(ge=0, le=4e9)] | None,
        doc("When the record arrives, in seconds. By default, at the same time as the one before."),
    ] = None
    tag: Annotated[str, doc("The record's tag.")] = ""


class Case(Options, frozen=True, kw_only=True):
    """`sidecar test` runs each test case against the tenant's rules."""

    name: Annotated[str, doc("The name of the test case.")]
    input: Annotated[
        tuple[Step, ...], doc("The records to send, in order. After the last one, rules release all that they hold.")
    ]
    output: Annotated[tuple[dict[str, Any], ...], doc("Every record that must come out, in order.")]


class Tenant(Options, frozen=True, kw_only=True):
    """A tenant is a set of rules. Every name that it matches has its own state and memory budget."""

    match: Annotated[tuple[str, ...], doc("Other tenant names that get these rules. `*` and `?` are wildcards.")] = ()
    max_size: Annotated[Size | None, doc("The most memory that the rules may use for one tenant name.")] = None
    token: Annotated[Text | None, doc("The token that a sender needs to write to this tenant. Use `${VAR}`.")] = None
    token_file: Annotated[
        File | None, doc("A file with one token on each line. To rotate a token, list both for a while.")
    ] = None
    read_token: Annotated[
        Text | None, doc("The token that lets a reader see this tenant in `sidecar web`. Use `${VAR}`.")
    ] = None
    exempt: Annotated[
        Condition | None, doc("No rule of this tenant drops, holds or merges a record that meets this.")
    ] = None
    retain: Annotated[bool, doc("With `false`, the top level's `retain` keeps none of this tenant's records.")] = True
    paused: Annotated[
        bool, doc("With `true`, no rule drops, holds or merges this tenant's records, as after `sidecar pause`.")
    ] = False
    rules: Annotated[tuple[AnyRule, ...], doc("The rules, which apply in this order.")] = ()
    tests: Annotated[tuple[Case, ...], doc("The test cases that `sidecar test` runs.")] = ()

    def __post_init__(self) -> None:
        if self.token_file and not self.token_file.content.split():
            raise ValueError(f'"token_file" {self.token_file} is empty')
        if repeated := next((name for name in self.rule_names if self.rule_names.count(name) > 1), None):
            raise ValueError(f'two rules are named "{repeated}"')

    @cached_property
    def tokens(self) -> list[bytes]:
        lines = decode(self.token_file.content).splitlines() if self.token_file else []
        return [token.strip().encode() for token in [self.token or "", *lines] if token.strip()]

    @cached_property
    def edits(self) -> tuple[AnyRule, ...]:
        """The rules that only edit."""
        return tuple(rule for rule in self.rules if isinstance(rule, Editor))

    @cached_property
    def stateful(self) -> list[Stateful]:
        return [rule for rule in self.rules if isinstance(rule, Stateful)]

    @cached_property
    def later_edits(self) -> list[Edits]:
        """For each rule, the edits that come after it."""
        later = [(rule, Edits(self.rules[index + 1 :])) for index, rule in enumerate(self.rules)]
        return [rule.hidden_by(edits) if isinstance(rule, Stateful) else edits for rule, edits in later]

    @cached_property
    def rule_names(self) -> list[str]:
        """An unnamed rule is named after its type. If two such rules share a type, each name ends in its position."""
        kinds = [rule.kind for rule in self.rules if rule.name is None]
        return [
            rule.name or (rule.kind if kinds.count(rule.kind) == 1 else f"{rule.kind}-{place}")
            for place, rule in enumerate(self.rules, 1)
        ]


class Config(Options, frozen=True, kw_only=True):
    """These options go at the top level of a configuration file."""

    listen: Annotated[Listen, doc("The listeners. By default, `grpc` and `admin` listen on loopback.")] = msgspec.field(
        default_factory=Listen.usual
    )
    state: Annotated[
        State | bool | None, doc("The state folder and the shared store. With `false`, the server has neither.")
    ] = None
    accept_loss: Annotated[
        bool,
        doc(
            "With no state folder, allow rules that hold records, which a crash then loses, and discard the records "
            "that a next hop refuses."
        ),
    ] = False
    retain: Annotated[Retain | None, doc("Where to keep the records that rules drop. By default, nowhere.")] = None
    web: Annotated[Web, doc("The options of `sidecar web`.")] = Web()
    limits: Annotated[Limits, doc("Limits on input.")] = Limits()
    max_size: Annotated[Size, doc("The most memory that the rules of all tenants may use together.")] = Size(64 << 20)
    max_in_flight: Annotated[
        Size, doc("The most memory for chunks that are being read or sent, and for cached responses.")
    ] = Size(32 << 20)
    max_tenants: Annotated[
        Positive, doc("The most tenant names to keep state for. Records of any further name are only edited.")
    ] = 1000
    max_counted_names: Annotated[
        Positive, doc("The most tenant names, beyond those in `tenants` and `tenants_dir`, to keep counters for.")
    ] = 200
    retry_window: Annotated[Duration, doc("How long `Process` caches a response, in case the client retries.")] = (
        Duration.parse("5m")
    )
    grace: Annotated[Duration, doc("How long the sidecar may take to shut down after SIGTERM.")] = Duration.parse("20s")
    tenant_from: Annotated[
        FieldPath | None, doc("The field that names a record's tenant, if the sender names none.")
    ] = None
    exempt: Annotated[
        Condition | None, doc("No rule drops, holds or merges a record that meets this. A tenant cannot cancel it.")
    ] = None
    paused: Annotated[
        bool, doc("With `true`, no rule of any tenant drops, holds or merges a record, as after `sidecar pause --all`.")
    ] = False
    tenants: Annotated[
        dict[str, Tenant],
        doc("The tenants, by name. The tenant `default` handles every name that no other tenant matches."),
    ] = {}
    tenants_dir: Annotated[
        Text | None, doc("A folder with a file for each team, such as `shop.yaml`, which holds that tenant's rules.")
    ] = None

    def __post_init__(self) -> None:
        if self.max_in_flight < 64 << 10:
            raise ValueError('"max_in_flight" must be at least 64KiB')

    @property
    def state_options(self) -> State:
        if isinstance(self.state, State):
            return self.state
        return State(dir=False) if self.state is False else State()

    @property
    def team_folder(self) -> Path | None:
        return Path(os.path.expanduser(self.tenants_dir)) if self.tenants_dir else None

    @cached_property
    def counts(self) -> bool:
        """Whether any rule counts records."""
        return any(rule.counts for tenant in self.tenants.values() for rule in tenant.stateful)
