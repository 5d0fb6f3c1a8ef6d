"""Looks for the rules that edit in a file that has a mistake. When in doubt, it takes a rule for an edit."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any

from sidecar import rules
from sidecar.rules.edits import Editor

EDITORS = [str(kind.__struct_config__.tag) for kind in Editor.__subclasses__()]

_ITEM_OR_LINE = re.compile(r"(?m)^( *)- .*(?:\n(?:\1[ \t].*|[ \t\r]*(?:#.*)?$))*|^.+")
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


def may_edit(rule: object) -> bool:
    return nearest_type(rule) is None or looks_like_an_edit(rule)


def looks_like_an_edit(rule: object) -> bool:
    """A mistyped type counts as the nearest one. A slip in the indentation can put an edit inside another rule."""
    return nearest_type(rule) in EDITORS or names_an_edit(rule)


def nearest_type(rule: object) -> str | None:
    kind = str(rule.get("type", "")).lower()[:100] if isinstance(rule, dict) else ""
    return next(iter(difflib.get_close_matches(kind, rules.NAMES, n=1, cutoff=0.75)), None)


def names_an_edit(given: object) -> bool:
    text = json.dumps(given).lower()
    return any(re.search(rf'[":] ?{name}[" ]', text) for name in EDITORS)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def edits_in_text(content: bytes) -> Iterator[str]:
    """Of a file that cannot be parsed, each item of a list that names an edit, and each other line that does."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    for found in _ITEM_OR_LINE.finditer(text):
        if not words(uncommented(found[0])).isdisjoint(EDITORS):
            yield found[0]


def uncommented(text: str) -> str:
    return _COMMENT.sub("", text)
