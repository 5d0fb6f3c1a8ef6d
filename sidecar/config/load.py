"""Loading a file, or a folder of files, as one configuration."""

import contextlib
import errno
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from sidecar.config.convert import OptionError, Place, convert, describe_place
from sidecar.config.documents import config_files, read_document
from sidecar.config.listeners import ForwardListenerOptions, ListenerOptions, RelayOptions, VectorListenerOptions
from sidecar.config.options import Config
from sidecar.config.state_folder import state_folder
from sidecar.config.teams import Teams, version_of, versions
from sidecar.errors import ConfigError, MachineError
from sidecar.options.values import File, is_host
from sidecar.rules.stateful import Stateful

_WRONG_PATH = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.EINVAL)


class Loaded(NamedTuple):
    config: Config
    named_files: list[Path]  # certificates and tokens
    teams: Teams


class Document(NamedTuple):
    options: dict[str, Any]  # of all the files, as they were written
    sources: dict[Place, Path]  # the file that each tenant and top-level option came from


def read(path: Path) -> Document:
    with _machine_faults(path):
        return _merge(path)


def load(
    path: Path,
    *,
    rules_only: bool = False,
    with_retain: bool = False,
    refuse_empty: bool = False,
    teams: Teams | None = None,
    document: Document | None = None,
) -> Loaded:
    """`rules_only` leaves out listeners, state and tokens, so that rules can be tried where the secrets are not.

    It leaves out `retain` too, unless `with_retain` is set. A reload passes the `teams` that it was given before.
    A `document` takes the place of the files' content.
    """
    with _machine_faults(path):
        config, named_files = _load(path, document or _merge(path), rules_only, with_retain, refuse_empty)
        teams = teams or Teams(None if rules_only else _last_good_folder(config))
        can_share = rules_only or bool(config.state_options.shared)
        return Loaded(teams.merge(config, _team_files(path, config), can_share), named_files, teams)


def _last_good_folder(config: Config) -> Path | None:
    with contextlib.suppress(ConfigError):  # only a server needs a home
        return state_folder(config)
    return None


@contextlib.contextmanager
def _machine_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if fault := _machine_fault(error):
            raise MachineError(f"cannot read {fault.filename or path}: {fault.strerror}") from None
        raise


def _machine_fault(error: BaseException | None) -> OSError | None:
    """Returns the OSError that caused `error` if the machine is at fault, and None if the configuration is.

    A file that is missing, forbidden, a folder or not a certificate raises a subclass of OSError.
    """
    if not isinstance(error, OSError):
        return _machine_fault(error.__context__) if error else None
    return error if type(error) in (OSError, TimeoutError) and error.errno not in _WRONG_PATH else None


def _load(
    path: Path, document: Document, rules_only: bool, with_retain: bool, refuse_empty: bool = False
) -> tuple[Config, list[Path]]:
    merged, sources = document
    if refuse_empty and not sources:
        raise ConfigError(f"{path}: it is empty, so a server would apply no rules")
    if rules_only:
        left_out = ("listen", "state", "web") if with_retain else ("listen", "state", "web", "retain")
        merged = {key: value for key, value in merged.items() if key not in left_out}
        for tenant in merged["tenants"].values():
            for key in ("token", "token_file", "read_token") if isinstance(tenant, dict) else ():
                tenant.pop(key, None)
    files: list[File] = []
    try:
        config = convert(merged, Config, files)
        _check_names(config)
        if not rules_only:
            _check_serving(config)
    except OptionError as error:
        file = sources.get(error.place[:2]) or sources.get(error.place[:1], path)
        raise ConfigError(
            ": ".join(filter(None, [str(file), describe_place(error.place, merged), str(error)]))
        ) from None
    return config, [file.path for file in files]


def _team_files(path: Path, config: Config) -> dict[Path, object]:
    try:
        return versions(config.team_folder) if config.team_folder else {}
    except OSError as error:
        raise ConfigError(f'{path}: option "tenants_dir": {config.tenants_dir}: {error.strerror}') from None


def load_team(file: Path, platform: Path | None) -> Config:
    """One team's file, as the only tenant. With the platform's configuration, its cap and its exemptions apply."""
    config, teams = (
        _load(platform, _merge(platform), rules_only=True, with_retain=False)[0] if platform else Config(),
        Teams(),
    )
    state = _merge(platform)[0].get("state") if platform else None  # unconverted, since its secrets may be absent
    can_share = not platform or (isinstance(state, dict) and bool(state.get("shared")))
    config = msgspec.structs.replace(config, state=_has_folder(state))
    config = teams.merge(config, {file: version_of(file)}, can_share)
    if teams.problems:
        raise ConfigError(*teams.problems.values())
    return msgspec.structs.replace(config, tenants={file.stem: config.tenants[file.stem]}, tenant_from=None)


def _has_folder(state: object) -> bool:
    """Whether an unconverted `state` option gives a folder. It reads only `dir`, whose variables may be absent."""
    given = {"dir": state.get("dir")} if isinstance(state, dict) else state
    try:
        return convert({"state": given}, Config).state_options.has_folder
    except OptionError:
        return True


def fingerprint(path: Path, named_files: list[Path], team_folder: Path | None) -> int:
    """Returns a number that changes whenever the content of any of the files does."""
    digest = xxhash.xxh3_128()
    try:
        files = config_files(path)
    except OSError:
        files = []
    for file in [*files, *named_files]:
        try:
            digest.update(repr((file, xxhash.xxh3_128_digest(file.read_bytes()))).encode())
        except OSError:
            digest.update(b"unreadable")
    with contextlib.suppress(OSError):
        digest.update(repr(versions(team_folder) if team_folder else None).encode(errors="replace"))
    return digest.intdigest()


def _merge(path: Path) -> Document:
    merged: dict[str, Any] = {"tenants": {}}
    sources: dict[Place, Path] = {}
    try:
        files = config_files(path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if not files:
        raise ConfigError(f"{path}: the folder has no .yaml, .yml or .json file")
    for file in files:
        document = read_document(file)
        if "rules" in document:
            raise ConfigError(
                f'{file}: "rules" goes under a tenant, as in tenants: {{default: {{rules: [...]}}}}. '
                "If this is a team's file, put it in tenants_dir, or name it with --team"
            )
        if "tenants" in document:
            sources.setdefault(("tenants",), file)
        tenants = document.pop("tenants", None) or {}
        if not isinstance(tenants, dict):
            raise ConfigError(f'{file}: "tenants" must be a map from names to their options')
        places: list[Place] = [*((key,) for key in document), *(("tenants", name) for name in tenants)]
        for place in places:
            if sources.setdefault(place, file) != file:
                raise ConfigError(f"{file}: {describe_place(place, {})} is also given in {sources[place]}")
        merged |= document
        merged["tenants"] |= tenants
    if unknown := next((key for key in merged if key not in Config.__struct_fields__), None):
        sources[()] = sources[(unknown,)]  # an unknown option is reported as a fault of the top level
    return Document(merged, sources)


def _check_names(config: Config) -> None:
    owners = {name: name for name in config.tenants}
    for name, tenant in config.tenants.items():
        if not 0 < len(name.encode(errors="replace")) <= config.limits.tenant_length or not name.isprintable():
            raise OptionError(("tenants", name), "a name must be printable, and within limits.tenant_length")
        if "*" in name:
            raise OptionError(("tenants", name), 'a name is not a pattern; give the tenant a name and use "match"')
        for pattern in tenant.match:
            if owners.setdefault(pattern, name) != name:
                raise OptionError(("tenants", name, "match"), f'"{pattern}" already belongs to "{owners[pattern]}"')


def _check_serving(config: Config) -> None:
    state = config.state_options
    tokens: dict[bytes, str] = {}
    for name, tenant in config.tenants.items():
        if (tenant.token or tenant.token_file) and not tenant.tokens:
            raise OptionError(("tenants", name), "its token is blank")
        for token in tenant.tokens:
            if tokens.setdefault(token, name) != name:
                raise OptionError(("tenants", name), f'it has the same token as "{tokens[token]}"')
        for index, rule in enumerate(tenant.rules):
            if isinstance(rule, Stateful) and rule.shares and not state.shared:
                raise OptionError(("tenants", name, "rules", index, "shared"), 'it needs "state.shared"')
            if (
                isinstance(rule, Stateful)
                and rule.holds
                and not (rule.dry_run or state.has_folder or config.accept_loss)
            ):
                raise OptionError(
                    ("tenants", name, "rules", index),
                    "it holds records, and with no state folder a crash would lose them; "
                    'set "state.dir", or "accept_loss: true" at the top level',
                )
    for name, tenant in config.tenants.items():
        read_token = (tenant.read_token or "").strip()
        is_taken = read_token == config.listen.admin_token or tokens.get(read_token.encode(), name) != name
        if tenant.read_token and (is_taken or not read_token):
            raise OptionError(("tenants", name, "read_token"), "it is blank, the admin token or another tenant's token")
    if not config.listen.enabled():
        raise OptionError(("listen",), "it names no listener")
    taken = [(name, address) for name, options in config.listen.enabled().items() for address in options.addresses]
    for (first, one), (second, other) in itertools.combinations(taken, 2):
        if one.covers(other) or other.covers(one):
            raise OptionError(("listen", second), f'{other} is taken by "{first}"')
    for name, options in config.listen.enabled().items():
        if isinstance(options, RelayOptions) and not isinstance(options.to, str):
            if options.to.spool_after and not state.has_folder:
                raise OptionError(("listen", name, "to", "spool_after"), 'it needs "state.dir"')
            if options.to.tls and options.to.tls.server_name and not is_host(options.to.tls.server_name):
                raise OptionError(("listen", name, "to", "tls", "server_name"), "it is not a host name")
            if any(address.covers(options.to.address) for address in options.addresses):
                raise OptionError(("listen", name, "to", "address"), "the next hop is this very listener")
        if not tokens or not isinstance(options, ListenerOptions) or options.trusted:
            continue
        if isinstance(options, VectorListenerOptions):
            raise OptionError(("listen", name), 'tenants have tokens, but Vector cannot send one; set "trusted: true"')
        if isinstance(options, ForwardListenerOptions) and not options.shared_key:
            raise OptionError(
                ("listen", name), 'tenants have tokens; set "shared_key" to take them, or "trusted: true"'
            )
