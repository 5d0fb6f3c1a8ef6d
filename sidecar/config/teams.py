"""The files in `tenants_dir`. Each belongs to one team, and a fault in it affects only that team's tenant."""

import contextlib
import json
import os
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sidecar.config.convert import OptionError, convert, describe_place, unknown
from sidecar.config.documents import SUFFIXES, config_files, is_config_file, parse_document, read_bytes
from sidecar.config.names import UNMATCHED, TenantResolver
from sidecar.config.options import DEFAULT_TENANT, Config, Tenant
from sidecar.errors import ConfigError
from sidecar.options.conditions import Condition
from sidecar.options.values import Size
from sidecar.rules import AnyRule
from sidecar.rules.edits import Editor
from sidecar.text import printable

MAX_FILE_BYTES = 256 << 10
MAX_RULES = 100  # each rule adds metrics, and time to every reload
_PATTERN_BYTES = 32 << 20  # for all the compiled patterns of a file
_ALLOWED = ("rules", "exempt", "retain", "paused", "max_size", "tests")
EDITORS = [kind.__struct_config__.tag for kind in Editor.__subclasses__()]
_PLATFORM = "platform:"


class _Team(NamedTuple):
    options: Tenant
    given: frozenset[str]  # the names of the options that its file has


_NO_FILE = _Team(Tenant(), frozenset())


class _File(NamedTuple):
    version: object
    content: bytes | None
    team: _Team | str  # or what is wrong with it


def versions(folder: Path) -> dict[Path, object]:
    """Each file, with a value that changes when it does. Raises OSError if the folder cannot be listed."""
    return {file: version_of(file) for file in config_files(folder, is_folder=True)}


def version_of(file: Path) -> object:
    try:
        found = file.stat()
    except OSError:
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None


def _parse(file: Path, content: bytes) -> _Team:
    return _converted(file, parse_document(file, content, "rules", MAX_FILE_BYTES))


def _converted(file: Path, document: dict[str, Any], pattern_bytes: int = _PATTERN_BYTES) -> _Team:
    for name in (name for name in document if name not in _ALLOWED):
        if name in Config.__struct_fields__ or name in Tenant.__struct_fields__:
            raise ConfigError(f'{file}: a team\'s file cannot set "{name}"; it may have {", ".join(_ALLOWED)}')
        raise ConfigError(f"{file}: {unknown('option', name, _ALLOWED)}")
    if isinstance(rules := document.get("rules"), list) and len(rules) > MAX_RULES:
        raise ConfigError(f"{file}: a team's file may have at most {MAX_RULES} rules")
    if not document:
        raise ConfigError(f'{file}: it is empty; to apply no rules, write "rules: []"')
    # A variable would let a team read the server's secrets.
    if re.search(r"(?<!\$)\$\{", json.dumps({name: value for name, value in document.items() if name != "tests"})):
        raise ConfigError(f"{file}: a team's file cannot use ${{VAR}}; write $${{ for the text ${{")
    merged: dict[str, Any] = {"tenants": {file.stem: document}}
    try:
        return _Team(convert(merged, Config, pattern_bytes=pattern_bytes).tenants[file.stem], frozenset(document))
    except OptionError as error:
        raise ConfigError(f"{file}: {describe_place(error.place, merged)}: {error}") from None


def _only_edits(file: Path, content: bytes | None) -> _Team | None:
    """What a bad file still gives: each edit that is right by itself, so that a slip elsewhere reveals nothing."""
    with contextlib.suppress(ConfigError):
        given = parse_document(file, content or b"", "rules", MAX_FILE_BYTES).get("rules")
        rules = given[:MAX_RULES] if isinstance(given, list) else [given]
        candidates, edits = [rule for rule in rules if isinstance(rule, dict) and rule.get("type") in EDITORS], []
        for rule in candidates:
            with contextlib.suppress(ConfigError):
                _converted(file, {"rules": [rule]}, _PATTERN_BYTES // len(candidates))
                edits.append(rule | {"name": None})  # its name may be the fault
        return _converted(file, {"rules": edits})
    return None


def _read(file: Path, version: object, earlier: _File | None) -> _File:
    """Only a file whose content has changed is parsed. Kubernetes replaces all of them when one changes."""
    if earlier and earlier.version == version and earlier.content is not None:
        return earlier
    content = None
    try:
        if version is None:
            raise ConfigError(f"{file}: {'it is not a file' if os.path.exists(file) else 'there is no such file'}")
        if not is_config_file(file):
            raise ConfigError(f"{file}: the server skips a file that is hidden or not one of {', '.join(SUFFIXES)}")
        content = read_bytes(file, MAX_FILE_BYTES)
        return _File(
            version, content, earlier.team if earlier and earlier.content == content else _parse(file, content)
        )
    except ConfigError as error:
        return _File(version, content, str(error))


def _refusal(name: str, config: Config, resolver: TenantResolver) -> str | None:
    """Why no team may have a file of this name."""
    if name == DEFAULT_TENANT:
        return 'the tenant "default" has the logs of every other team, so only the platform can give it rules'
    if len(name.encode(errors="replace")) > config.limits.tenant_length or not re.fullmatch(r"[^*?(][^*?]*", name):
        return "the file's name must be a tenant's name, with no wildcards"
    if not name.isprintable() or name != name.strip():
        return "the file's name must be printable, with no space at either end"
    return f'the name belongs to the tenant "{owner}"' if (owner := resolver.exact.get(name, name)) != name else None


def _cap(platform: Tenant, config: Config) -> Size:
    return min(platform.max_size or config.max_size, config.max_size)


def _fault(team: _Team, platform: Tenant, config: Config, can_share: bool) -> str | None:
    if any(name.startswith(_PLATFORM) for name in team.options.rule_names):
        return f'the name of a rule cannot start with "{_PLATFORM}"'
    if (team.options.max_size or 0) > _cap(platform, config):
        return f'"max_size" may be at most {_cap(platform, config)}'
    if not can_share and any(rule.shares for rule in team.options.stateful):
        return 'a rule has "shared: true", but the server has no shared store'
    may_hold = config.state_options.has_folder or config.accept_loss
    if not may_hold and any(rule.holds and not rule.dry_run for rule in team.options.stateful):
        return 'a rule holds records, but the server has neither a state folder nor "accept_loss: true"'
    return None


def _platform_edits(platform: Tenant) -> list[AnyRule]:
    """They get names that a team cannot use, so that its own rules keep theirs."""
    named = zip(platform.rules, platform.rule_names, strict=True)
    return [msgspec.structs.replace(rule, name=_PLATFORM + name) for rule, name in named if isinstance(rule, Editor)]


def _combined(team: _Team | None, platform: Tenant, is_own_entry: bool, config: Config) -> Tenant:
    """A team can add to the platform's edits, `exempt` and `paused`, not cancel them. None has no rules."""
    own: dict[str, Any] = {name: getattr(team.options, name) for name in team.given} if team else {"rules": ()}
    if "rules" in own:
        own["rules"] = (*_platform_edits(platform), *own["rules"])
    own["retain"] = platform.retain and own.get("retain", True)
    if platform.exempt:
        own["exempt"] = Condition(any=(platform.exempt, own["exempt"])) if own.get("exempt") else platform.exempt
    if not own.get("max_size") or own["max_size"] > _cap(platform, config):
        own["max_size"] = platform.max_size
    own["paused"] = platform.paused or own.get("paused", False)
    if "rules" in own or not is_own_entry:
        own.setdefault("tests", ())
    if not is_own_entry:
        own |= {"match": (), "token": None, "token_file": None}
        if platform is config.tenants.get(DEFAULT_TENANT):  # any other entry's readers keep the names that it matches
            own["read_token"] = None
    return msgspec.structs.replace(platform, **own)


class Teams:
    """It remembers each file, so that a reload reads only what has changed, and each tenant's last good options."""

    def __init__(self) -> None:
        self._files: dict[Path, _File] = {}
        self._last_good: dict[str, _Team | None] | None = None  # by tenant; None before the first load
        # These two are replaced whole, so another thread may read them.
        self.problems: dict[str, str] = {}  # by tenant
        self.matched: dict[str, str] = {}  # for a tenant with a file, the other entry whose `match` has its name

    def merge(self, config: Config, files: dict[Path, object], can_share: bool) -> Config:
        """Each file changes the entry that its tenant would otherwise get. `files` is what `versions` returned."""
        self._files = {file: _read(file, version, self._files.get(file)) for file, version in files.items()}
        by_name: dict[str, list[Path]] = {}
        for file in files:
            by_name.setdefault(file.stem, []).append(file)
        resolver, tenants, problems, matched = TenantResolver(config), dict(config.tenants), {}, {}
        last_good: dict[str, _Team | None] = {}
        for name, (file, *others) in by_name.items():
            if refusal := _refusal(name, config, resolver):
                problems[name] = f"{file}: {refusal}"
                continue
            (label, platform), team = resolver.look_up(name), self._files[file].team
            if others:
                team = f"{file}: {others[0].name} is for the same tenant"
            elif isinstance(team, _Team) and (fault := _fault(team, platform, config, can_share)):
                team = f"{file}: {fault}"
            if isinstance(team, str):
                problems[name] = team
                # If a team's first file is wrong, a running server goes on as it did with no file.
                if self._last_good is None:
                    last_good[name] = _only_edits(file, self._files[file].content)
                else:
                    last_good[name] = self._last_good.get(name, _NO_FILE)
            else:
                last_good[name] = team
            tenants[name] = _combined(last_good[name], platform, label == name, config)
            if label not in (name, DEFAULT_TENANT, UNMATCHED):
                matched[name] = label
        self.problems = {printable(name): printable(cause) for name, cause in problems.items()}
        self._last_good, self.matched = last_good, matched
        return msgspec.structs.replace(config, tenants=tenants)
