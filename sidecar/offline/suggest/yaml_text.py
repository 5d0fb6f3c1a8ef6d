"""Writes the parts of a YAML file, so that whatever came from a log stays text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from sidecar.text import printable


def comments(lines: Iterable[str], indent: str = "") -> Iterator[str]:
    return (f"{indent}# {printable(line)}".rstrip() for line in lines)


def scalar(value: object) -> str:
    """Text is quoted unless every YAML reader would take it for text."""
    if not isinstance(value, str):
        return json.dumps(value)
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*|[0-9]+[a-z]{1,2}", value, re.ASCII)
    reserved = value.lower() in ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
    return value if plain and not reserved else "'" + value.replace("'", "''") + "'"


def rule_item(rule: dict[str, Any], indent: str) -> Iterator[str]:
    """Writes a rule as an item of a list."""
    return (f"{indent}{' ' if index else '-'} {line}" for index, line in enumerate(_options(rule)))


def _options(rule: dict[str, Any]) -> Iterator[str]:
    for name, value in rule.items():
        if not isinstance(value, list):
            yield f"{name}: {scalar(value)}"
        elif all(isinstance(item, str) for item in value):
            yield f"{name}: [{', '.join(map(scalar, value))}]"
        else:
            yield f"{name}:"
            for item in value:
                own = [f"{kind}: {scalar(text)}" for kind, text in item.items()] if isinstance(item, dict) else []
                yield f"  - {own[0] if own else item}"
