"""The files in `tenants_dir`. Each belongs to one team, and a fault in it affects only that team's tenant."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sidecar.config import slips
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

LAST_GOOD_FILE = "last-good-teams.json"  # in the state folder
MAX_FILE_BYTES = 256 << 10
MAX_RULES = 100  # each rule adds metrics, and time to every reload
_PATTERN_BYTES = 32 << 20  # for all the compiled patterns of a file
_ALLOWED = ("rules", "exempt", "retain", "paused", "max_size", "tests")
_PLATFORM = "platform:"


class _Team(NamedTuple):
    options: Tenant
    given: dict[str, Any]  # the options that its file has, as they were written


_NO_FILE = _Team(Tenant(), {})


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
        return _Team(convert(merged, Config, pattern_bytes=pattern_bytes).tenants[file.stem], document)
    except OptionError as error:
        raise ConfigError(f"{file}: {describe_place(error.place, merged)}: {error}") from None


def _only_edits(file: Path, contents: list[bytes | None]) -> _Team | None:
    """The edits in a tenant's bad files, or None if there is no telling what they are."""
    if None in contents:
        return None
    try:
        edits = [rule for content in contents for rule in _possible_edits(file, content or b"")]
        if all(isinstance(rule, dict) and rule.get("type") in slips.EDITORS for rule in edits):
            return _converted(file, {"rules": [rule | {"name": None} for rule in edits]})  # a name may be the fault
    except ConfigError:
        pass
    return None


def _possible_edits(file: Path, content: bytes) -> Iterator[Any]:
    """If the file is not YAML, each rule that names an edit is parsed by itself. Raises ConfigError if one fails."""
    try:
        documents = [parse_document(file, content, "rules", MAX_FILE_BYTES)]
    except ConfigError:
        texts = list(slips.edits_in_text(content))
        if len(texts) > MAX_RULES or not all(text.lstrip().startswith("- ") for text in texts):
            raise
        documents = [parse_document(file, f"rules:\n{text}".encode(), "rules", 1 << 14) for text in texts]
    for document in documents:
        yield from slips.edits_in(document)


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

    def __init__(self, state_folder: Path | None = None) -> None:
        self._state_folder = state_folder
        self._files: dict[Path, _File] = {}
        self._good: dict[str, _Team] = {}  # by tenant, the last good file
        self._running: dict[str, _Team | None] | None = None  # by tenant; None before the first load
        # These three are replaced whole, so another thread may read them.
        self.held_back: frozenset[str] = frozenset()  # the tenants whose edits are unknown
        self.problems: dict[str, str] = {}  # by tenant
        self.matched: dict[str, str] = {}  # for a tenant with a file, the other entry whose `match` has its name

    def merge(self, config: Config, files: dict[Path, object], can_share: bool) -> Config:
        """Each file changes the entry that its tenant would otherwise get. `files` is what `versions` returned."""
        self._files = {file: _read(file, version, self._files.get(file)) for file, version in files.items()}
        by_name: dict[str, list[Path]] = {}
        for file in files:
            by_name.setdefault(file.stem, []).append(file)
        resolver, tenants, problems, matched = TenantResolver(config), dict(config.tenants), {}, {}
        good: dict[str, _Team] = {}
        running: dict[str, _Team | None] = {}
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
                team = self._good.get(name) or self._stored(file, platform, config, can_share) or team
            if isinstance(team, _Team):
                running[name] = good[name] = team
            else:
                running[name] = self._stand_in(name, [file, *others])
            tenants[name] = _combined(running[name], platform, label == name, config)
            if label not in (name, DEFAULT_TENANT, UNMATCHED):
                matched[name] = label
        self.problems = {printable(name): printable(cause) for name, cause in problems.items()}
        self._good, self._running, self.matched = good, running, matched
        self.held_back = frozenset(name for name, team in running.items() if team is None)
        return msgspec.structs.replace(config, tenants=tenants)

    def last_good(self) -> list[tuple[str, dict[str, Any]]]:
        """Each tenant's name, and its last good file's options as they were written."""
        return [(name, team.given) for name, team in self._good.items()]

    def _stand_in(self, name: str, files: list[Path]) -> _Team | None:
        """For a tenant that has had no good file. A running server goes on as it did, unless the file has edits."""
        edits = _only_edits(files[0], [self._files[file].content for file in files])
        earlier = None if self._running is None else self._running.get(name, _NO_FILE)
        return edits if earlier is None or (edits and edits.options.rules) else earlier

    def _stored(self, file: Path, platform: Tenant, config: Config, can_share: bool) -> _Team | None:
        """At a start, the last good file that the server had before, if the platform still allows it."""
        if self._running is None and (document := self._stored_documents.get(file.stem)):
            with contextlib.suppress(ConfigError):
                if not _fault(team := _converted(file, document), platform, config, can_share):
                    return team
        return None

    @cached_property
    def _stored_documents(self) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if self._state_folder:
                stored = json.loads((self._state_folder / LAST_GOOD_FILE).read_bytes())
                return msgspec.convert(stored, dict[str, dict[str, Any]])
        return {}
