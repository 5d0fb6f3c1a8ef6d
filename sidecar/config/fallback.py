"""What a server runs when it starts with bad rules: its last good ones, or else only the edits.

Listeners, tokens and all other options always come from the present files, so the state folder never has their secrets.
"""

import codecs
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from sidecar import log
from sidecar.config import slips
from sidecar.config.convert import OptionError, convert
from sidecar.config.documents import MAX_FILE_BYTES, config_files, parse_document, read_bytes
from sidecar.config.load import Document, Loaded, load, read
from sidecar.config.options import Config
from sidecar.config.state_folder import state_folder
from sidecar.config.teams import LAST_GOOD_FILE, Teams
from sidecar.errors import ConfigError
from sidecar.files import replace_privately

FILE_NAME = "last-good-rules.json"

_RULE_OPTIONS = ("tenants", "tenants_dir", "tenant_from", "exempt")
_VITAL_OPTIONS = ("listen", "retain")  # a slip in the indentation can hide one of them among the rules
_TOKENS = ("token", "token_file")
_TOP_LEVEL_OPTION = re.compile(rb"(?m)^(?=\w+:)")


class _LastGood(msgspec.Struct):
    rules: dict[str, Any]  # the rule options, as they were written
    with_tokens: list[str]  # the names of those tenants
    vital_options: list[str]


def remember(document: Document, teams: Teams, folder: Path) -> None:
    """Stores the rules of a configuration that has loaded, and each team's last good ones. It blocks."""
    options = document.options
    kept = {name: options[name] for name in _RULE_OPTIONS if name in options}
    left_out = (*_TOKENS, "read_token", "tests")
    kept["tenants"] = {name: _without(each or {}, *left_out) for name, each in options["tenants"].items()}
    last_good = _LastGood(kept, sorted(_tokens(options)), [name for name in _VITAL_OPTIONS if options.get(name)])
    has_secret = any(map(_has_written_secret, kept["tenants"].values()))
    _store(folder / FILE_NAME, {} if has_secret else msgspec.structs.asdict(last_good))
    remember_teams(teams, folder)


def remember_teams(teams: Teams, folder: Path) -> None:
    kept = {name: _without(each, "tests") for name, each in teams.last_good() if not _has_written_secret(each)}
    _store(folder / LAST_GOOD_FILE, kept)


def _store(file: Path, value: dict[str, Any]) -> None:
    content = json.dumps(value).encode()
    try:
        if not value:
            file.unlink(missing_ok=True)
        elif not (file.exists() and file.read_bytes() == content):
            replace_privately(file, content)
    except OSError as error:
        log.warning("cannot store the rules, so a start with bad ones cannot go back to these", cause=error.strerror)


def _has_written_secret(tenant: dict[str, Any]) -> bool:
    """Whether a rule's `key` is spelled out, and not a variable or a prefix length."""
    keys = (str(rule.get("key") or "") for rule in slips.rules_of(tenant))
    return not all(re.fullmatch(r"\$\{[\w:]+\}|\d{0,2}", key) for key in keys)


def fall_back(path: Path) -> tuple[Loaded, str] | None:
    """Returns what to run and a description of it, or None if nothing is safe to run."""
    options, unreadable = _readable_options(path)
    with contextlib.suppress(ConfigError):
        document = Document(_with_last_good_rules(options, unreadable or []), {})
        return load(path, document=document), "its last good rules"
    with contextlib.suppress(ConfigError):
        if unreadable is None:
            config, files, teams = load(path, document=Document(_with_only_edits(options), {}))
            # Teams' files have brought in more rules, which the platform's `exempt` no longer holds back.
            tenants = {name: msgspec.structs.replace(each, rules=each.edits) for name, each in config.tenants.items()}
            return Loaded(msgspec.structs.replace(config, tenants=tenants), files, teams), "only the rules that edit"
    return None


def admin_only(path: Path) -> Config | None:
    """A configuration with nothing but the admin listener that the files name, if that much can be read."""
    listen = _readable_options(path)[0].get("listen")
    if isinstance(listen, dict) and "admin" in listen:
        with contextlib.suppress(OptionError):
            config = convert({"listen": {"admin": listen["admin"]}, "state": False}, Config)
            return config if config.listen.admin else None
    return None


def _readable_options(path: Path) -> tuple[dict[str, Any], list[bytes] | None]:
    """Also returns the text that cannot be read, or None if the files could be read whole.

    If not, each top-level option is read by itself. One that cannot be gets a value that no option takes, since its
    default may not be safe.
    """
    with contextlib.suppress(ConfigError):
        return read(path).options, None
    options: dict[str, Any] = {}
    unreadable = []
    try:
        contents = {file: read_bytes(file, MAX_FILE_BYTES) for file in config_files(path)}
    except (OSError, ConfigError):
        return {}, []
    for file, content in contents.items():
        try:
            options |= parse_document(file, content)
        except ConfigError:
            for block in _TOP_LEVEL_OPTION.split(content.removeprefix(codecs.BOM_UTF8)):
                try:
                    options |= parse_document(file, block)
                except ConfigError:
                    options[block.partition(b":")[0].decode(errors="replace")] = [[]]
                    unreadable.append(block)
    return options, unreadable


def _with_last_good_rules(options: dict[str, Any], unreadable: list[bytes]) -> dict[str, Any]:
    try:
        folder = state_folder(convert({name: options[name] for name in ("listen", "state") if name in options}, Config))
        if folder is None:
            raise ConfigError("there is no state folder")
        last_good = msgspec.convert(json.loads((folder / FILE_NAME).read_bytes()), _LastGood)
        tenants = msgspec.convert(last_good.rules.get("tenants"), dict[str, dict[str, Any]])
    except (OSError, ValueError, RecursionError):
        raise ConfigError("there are no last good rules") from None
    tokens = _tokens(options)
    if sorted(tokens) != last_good.with_tokens or not all(map(options.get, last_good.vital_options)):
        raise ConfigError("the last good rules had other options around them")
    if _has_new_edits(options, last_good.rules | {"tenants": tenants}) or _has_new_words(unreadable, tenants):
        raise ConfigError("the last good rules would relay what a newer edit hides")
    others = {name: value for name, value in options.items() if name in Config.__struct_fields__}
    tenants = {name: tenant | tokens.get(name, {}) for name, tenant in tenants.items()}
    return _without(others, *_RULE_OPTIONS) | last_good.rules | {"tenants": tenants}


def _has_new_edits(options: dict[str, Any], last_good: dict[str, Any]) -> bool:
    """Rules are compared by their values, so a slip in a type or in an option's name does not make an edit new."""
    if options.get("tenants_dir") and not last_good.get("tenants_dir"):
        return True
    tenants = options.get("tenants")
    for name, tenant in tenants.items() if isinstance(tenants, dict) else ():
        old = last_good["tenants"].get(name, {})
        for rule in filter(slips.may_edit, slips.rules_in(tenant)):
            is_edit = slips.nearest_type(rule) in slips.EDITORS
            known = [_values(each) for each in slips.rules_of(old) if slips.may_edit(each) or not is_edit]
            if _values(rule) not in known:
                return True
            if (tenant.get("match"), options.get("tenant_from")) != (old.get("match"), last_good.get("tenant_from")):
                return True
    return False


def _has_new_words(unreadable: list[bytes], last_good: dict[str, dict[str, Any]]) -> bool:
    """Whether text that is not YAML has more edits than the last good tenants, or one with a word that theirs lack."""
    old = [rule for tenant in last_good.values() for rule in slips.rules_of(tenant) if slips.looks_like_an_edit(rule)]
    known = slips.words(json.dumps([old, *last_good, "tenants", "rules"], ensure_ascii=False))
    new = [slips.uncommented(text) for content in unreadable for text in slips.edits_in_text(content)]
    return len(new) > len(old) or not known.issuperset(slips.words(" ".join(new)))


def _values(given: object) -> set[str]:
    if isinstance(given, dict):
        given = list(_without(given, "type").values())
    return set[str]().union(*map(_values, given)) if isinstance(given, list) else {str(given)}


def _with_only_edits(options: dict[str, Any]) -> dict[str, Any]:
    """Takes out only what is sure to hide nothing. A fault in the rest still fails the load."""
    tenants = {}
    for name, tenant in options["tenants"].items():
        if isinstance(tenant, dict):
            edits = list(filter(slips.may_edit, slips.rules_of(tenant)))
            tenant = _without_harmless(tenant, "exempt", "max_size", "tests") | {"rules": edits}
        tenants[name] = tenant
    return _without_harmless(options, "exempt") | {"tenants": tenants}


def _without_harmless(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """A slip in the indentation can put the rules inside the option before them."""
    return _without(options, *(name for name in names if not slips.names_an_edit(options.get(name))))


def _tokens(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tenants = options.get("tenants")
    return {
        name: {key: tenant[key] for key in _TOKENS if key in tenant}
        for name, tenant in (tenants.items() if isinstance(tenants, dict) else ())
        if isinstance(tenant, dict) and any(map(tenant.get, _TOKENS))
    }


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
