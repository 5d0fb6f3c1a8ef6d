"""Looks for the rules that edit in a file that has a mistake. When in doubt, it takes a rule for an edit."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any

from sidecar import rules
from sidecar.rules.base import RuleOptions
from sidecar.rules.edits import Editor

EDITORS = [str(kind.__struct_config__.tag) for kind in Editor.__subclasses__()]

_EDIT_OPTIONS = {name for kind in Editor.__subclasses__() for name in kind.__struct_encode_fields__}
_OWN_EDIT_OPTIONS = _EDIT_OPTIONS.difference(RuleOptions.__struct_encode_fields__)
# An item lasts until another rule or option begins, so it keeps any of its lines that have the wrong indentation.
_NEXT = rf""" *(?:-\s*(?:\{{|\w+:)|(?!(?:{"|".join(_EDIT_OPTIONS)}):)[\w"'][^\n:]*:)"""
_ITEM_OR_LINE = re.compile(rf"(?m)^( *)- .*(?:\n(?:\1[ \t]|(?!{_NEXT})).*)*|^.+")
_TYPE = re.compile(r"""\btype["']?: *["']?(\w+)""")
_COMMENT = re.compile(r"(?<!\S)#.*")


def rules_of(tenant: dict[str, Any]) -> list[Any]:
    given = tenant.get("rules")
    return given if isinstance(given, list) else [] if given is None else [given]


def rules_in(tenant: object) -> list[Any]:
    """Its rules, and what a slip has put under another of its options."""
    if not isinstance(tenant, dict):
        return []
    astray = [each for name, each in tenant.items() if name not in ("rules", "tests", "match") and names_an_edit(each)]
    return [*rules_of(tenant), *(rule for value in astray for rule in rules_of({"rules": value}))]


def edits_in(tenant: dict[str, Any]) -> list[Any]:
    """Its rules that look like edits, and what a slip may have cut off from one of them."""
    given = rules_in(tenant)
    edits = list(filter(looks_like_an_edit, given))
    pieces = [rule for rule in given if not isinstance(rule, dict) or _EDIT_OPTIONS.issuperset(rule)]
    return [*edits, *pieces, *_EDIT_OPTIONS.intersection(tenant)] if edits else []


def may_edit(rule: object) -> bool:
    return nearest_type(rule) is None or looks_like_an_edit(rule)


def looks_like_an_edit(rule: object) -> bool:
    """A mistyped type counts as the nearest one. A slip in the indentation can put an edit inside another rule."""
    if kind := nearest_type(rule):
        return kind in EDITORS or not _types_in(json.dumps(rule)).isdisjoint(EDITORS)
    return names_an_edit(rule) or (isinstance(rule, dict) and not _OWN_EDIT_OPTIONS.isdisjoint(rule))


def nearest_type(rule: object) -> str | None:
    return _nearest(str(rule.get("type", ""))) if isinstance(rule, dict) else None


def _nearest(given: str) -> str | None:
    kind = given[:100].lower()
    near = difflib.get_close_matches(kind, rules.NAMES, n=1, cutoff=0.75)
    return next(iter(near or [name for name in rules.NAMES if kind.startswith(name[:5])]), None)


def _types_in(text: str) -> set[str | None]:
    return set(map(_nearest, set(_TYPE.findall(text.lower()))))


def names_an_edit(given: object) -> bool:
    text = json.dumps(given).lower()
    return any(re.search(rf'[":] ?{name}[" ]', text) for name in EDITORS)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def edits_in_text(content: bytes) -> Iterator[str]:
    """Of a file that cannot be parsed, each item of a list that names an edit, and each other line that does."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    for found in _ITEM_OR_LINE.finditer(text):
        types = _types_in(item := uncommented(found[0]))
        if None in types:
            is_edit = not words(item).isdisjoint([*EDITORS, *_OWN_EDIT_OPTIONS])
        else:  # where there is a type, a field that is called `fingerprint` makes it no edit
            is_edit = not (types or words(item)).isdisjoint(EDITORS)
        if is_edit:
            yield found[0]


def uncommented(text: str) -> str:
    return _COMMENT.sub("", text)
