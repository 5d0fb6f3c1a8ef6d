"""What a server runs when it starts with bad rules: its last good ones, or else only the edits.

Listeners, tokens and all other options always come from the present files, so the state folder never has their secrets.
"""

import codecs
import contextlib
import difflib
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from sidecar import log, rules
from sidecar.config.convert import OptionError, convert
from sidecar.config.documents import MAX_FILE_BYTES, config_files, parse_document, read_bytes
from sidecar.config.load import Document, Loaded, load, read
from sidecar.config.options import Config
from sidecar.config.state_folder import state_folder
from sidecar.config.teams import EDITORS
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


def remember(document: Document, folder: Path) -> None:
    """Stores the rules of a configuration that has loaded. It blocks."""
    options = document.options
    kept = {name: options[name] for name in _RULE_OPTIONS if name in options}
    left_out = (*_TOKENS, "read_token", "tests")
    kept["tenants"] = {name: _without(each or {}, *left_out) for name, each in options["tenants"].items()}
    last_good = _LastGood(kept, sorted(_tokens(options)), [name for name in _VITAL_OPTIONS if options.get(name)])
    content = json.dumps(msgspec.structs.asdict(last_good)).encode()
    file = folder / FILE_NAME
    try:
        if _has_written_secret(options):
            file.unlink(missing_ok=True)
        elif not (file.exists() and file.read_bytes() == content):
            replace_privately(file, content)
    except OSError as error:
        log.warning("cannot store the rules, so a start with bad ones cannot go back to these", cause=error.strerror)


def _has_written_secret(options: dict[str, Any]) -> bool:
    """Whether a rule's `key` is spelled out, and not a variable or a prefix length."""
    keys = (str(rule.get("key") or "") for tenant in options["tenants"].values() for rule in _rules_of(tenant or {}))
    return not all(re.fullmatch(r"\$\{[\w:]+\}|\d{0,2}", key) for key in keys)


def fall_back(path: Path) -> tuple[Loaded, str] | None:
    """Returns what to run and a description of it, or None if nothing is safe to run."""
    options, is_whole = _readable_options(path)
    with contextlib.suppress(ConfigError):
        return load(path, document=Document(_with_last_good_rules(options), {})), "its last good rules"
    with contextlib.suppress(ConfigError):
        if is_whole:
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


def _readable_options(path: Path) -> tuple[dict[str, Any], bool]:
    """Also returns whether that is all of them. If not, each top-level option was read by itself.

    One that cannot be read gets a value that no option takes, since its default may not be safe.
    """
    with contextlib.suppress(ConfigError):
        return read(path).options, True
    options: dict[str, Any] = {}
    try:
        contents = {file: read_bytes(file, MAX_FILE_BYTES) for file in config_files(path)}
    except (OSError, ConfigError):
        return {}, False
    for file, content in contents.items():
        try:
            options |= parse_document(file, content)
        except ConfigError:
            for block in _TOP_LEVEL_OPTION.split(content.removeprefix(codecs.BOM_UTF8)):
                try:
                    options |= parse_document(file, block)
                except ConfigError:
                    options[block.partition(b":")[0].decode(errors="replace")] = [[]]
    return options, False


def _with_last_good_rules(options: dict[str, Any]) -> dict[str, Any]:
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
    if _has_new_edits(options, last_good.rules | {"tenants": tenants}):
        raise ConfigError("the last good rules would relay what a newer edit hides")
    others = {name: value for name, value in options.items() if name in Config.__struct_fields__}
    tenants = {name: tenant | tokens.get(name, {}) for name, tenant in tenants.items()}
    return _without(others, *_RULE_OPTIONS) | last_good.rules | {"tenants": tenants}


def _has_new_edits(options: dict[str, Any], last_good: dict[str, Any]) -> bool:
    """Rules are compared by their values, so a slip in a type or in an option's name does not make an edit new."""
    tenants = options.get("tenants")
    for name, tenant in tenants.items() if isinstance(tenants, dict) else ():
        old = last_good["tenants"].get(name, {})
        for rule in filter(_may_edit, _rules_in(tenant)):
            is_edit = _nearest_type(rule) in EDITORS
            known = [_values(each) for each in _rules_of(old) if _may_edit(each) or not is_edit]
            if _values(rule) not in known:
                return True
            if (tenant.get("match"), options.get("tenant_from")) != (old.get("match"), last_good.get("tenant_from")):
                return True
    return False


def _rules_in(tenant: object) -> list[Any]:
    """Its rules, and what a slip has put under another of its options."""
    if not isinstance(tenant, dict):
        return []
    astray = [value for value in _without(tenant, "rules", "tests", "match").values() if _names_an_edit(value)]
    return [*_rules_of(tenant), *(rule for value in astray for rule in _rules_of({"rules": value}))]


def _values(given: object) -> set[str]:
    if isinstance(given, dict):
        given = list(_without(given, "type").values())
    return set[str]().union(*map(_values, given)) if isinstance(given, list) else {str(given)}


def _with_only_edits(options: dict[str, Any]) -> dict[str, Any]:
    """Takes out only what is sure to hide nothing. A fault in the rest still fails the load."""
    tenants = {}
    for name, tenant in options["tenants"].items():
        if isinstance(tenant, dict):
            edits = list(filter(_may_edit, _rules_of(tenant)))
            tenant = _without_harmless(tenant, "exempt", "max_size", "tests") | {"rules": edits}
        tenants[name] = tenant
    return _without_harmless(options, "exempt") | {"tenants": tenants}


def _without_harmless(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """A slip in the indentation can put the rules inside the option before them."""
    return _without(options, *(name for name in names if not _names_an_edit(options.get(name))))


def _rules_of(tenant: dict[str, Any]) -> list[Any]:
    given = tenant.get("rules")
    return given if isinstance(given, list) else [] if given is None else [given]


def _may_edit(rule: object) -> bool:
    """A mistyped type counts as the nearest one. A slip in the indentation can put an edit inside another rule."""
    return _nearest_type(rule) in (None, *EDITORS) or _names_an_edit(rule)


def _nearest_type(rule: object) -> str | None:
    kind = str(rule.get("type", "")).lower()[:100] if isinstance(rule, dict) else ""
    return next(iter(difflib.get_close_matches(kind, rules.NAMES, n=1, cutoff=0.75)), None)


def _names_an_edit(given: object) -> bool:
    text = json.dumps(given).lower()
    return any(f'"{name}"' in text for name in EDITORS)


def _tokens(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tenants = options.get("tenants")
    return {
        name: {key: tenant[key] for key in _TOKENS if key in tenant}
        for name, tenant in (tenants.items() if isinstance(tenants, dict) else ())
        if isinstance(tenant, dict) and any(map(tenant.get, _TOKENS))
    }


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
