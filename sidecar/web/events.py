"""Prepares an event's JSON lines for the page: one line of text, and the fields behind it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sidecar.kernel import conventions
from sidecar.kernel.types import Path
from sidecar.options.paths import MAX_STEPS, FieldPath
from sidecar.web.results import Results

_READ_BYTES = 512 << 10  # of an event's JSON, in which each line of a trace repeats the shipper's fields
_SHOWN_CHARACTERS = 32 << 10  # of its text, and of its fields
_MOST_FIELDS, _LONGEST_SEARCHED = 200, 200
_WARNING, _ERROR = conventions.SEVERITIES["warn"], conventions.SEVERITIES["error"]


class Field(NamedTuple):
    name: str
    value: str
    search: tuple[str, str] | None = None  # the query parameter that asks for this value


class Event(NamedTuple):
    time_ns: int
    source: str
    level: str
    tone: str  # a CSS class
    lines: list[str]
    fields: list[Field]  # of its first record
    is_cut: bool


def event_at(results: Results, index: int) -> Event:
    data, is_cut = results.event(index, _READ_BYTES)
    *whole, rest = data.split(b"\n")
    if not whole:
        return Event(results.times[index], "", "", "", [rest[:_SHOWN_CHARACTERS].decode(errors="replace")], [], True)
    entries = [json.loads(line) for line in whole]
    first, text = entries[0], "\n".join(_text(entry).rstrip("\r\n") for entry in entries)
    fields, has_all_fields = _fitting(_fields(first))
    is_cut = is_cut or len(text) > _SHOWN_CHARACTERS or not has_all_fields
    source = " / ".join(filter(None, [first["tenant"], _named(first, conventions.SOURCE_NAME)[:100]]))
    level = _named(first, conventions.LEVEL).lower()
    severity = conventions.SEVERITIES.get(level, 0)
    tone = "bad" if severity >= _ERROR else "warn" if severity >= _WARNING else ""
    lines = re.split("\r?\n", text[:_SHOWN_CHARACTERS])
    return Event(results.times[index], source, level if severity else "", tone, lines, fields, is_cut)


def _fitting(fields: Iterable[Field]) -> tuple[list[Field], bool]:
    """Those that the page has room for, and whether that is all of them."""
    shown, room = list[Field](), _SHOWN_CHARACTERS
    for field in fields:
        room -= len(field.name) + len(field.value)
        if room < 0 or len(shown) == _MOST_FIELDS:
            return shown, False
        shown.append(field)
    return shown, True


def pieces(text: str, wanted: Iterable[str]) -> list[str]:
    """Every second piece is one of `wanted`."""
    pattern = "|".join(map(re.escape, wanted))
    return re.split(f"({pattern})", text) if pattern else [text]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(entry: dict[str, Any]) -> str:
    return _named(entry, conventions.TEXT) or entry.get("unreadable") or _json(entry["record"])


def _named(entry: dict[str, Any], names: Iterable[str]) -> str:
    """The first of these fields that has text. A dot stands for a nested field, or is part of a key."""
    texts = {
        ".".join(step.decode() if isinstance(step, bytes) else "" for step in path): value
        for path, value in itertools.islice(_leaves(entry.get("record") or {}, ()), _MOST_FIELDS)
        if isinstance(value, str)
    }
    return next((texts[name] for name in names if name in texts), "")


def _fields(entry: dict[str, Any]) -> Iterator[Field]:
    for path, value in _leaves(entry.get("record") or {}, ()):
        name = str(FieldPath(path))
        yield Field(name, value if isinstance(value, str) else _json(value), _where(name, value))
    yield Field("(tenant)", entry["tenant"], ("tenant", entry["tenant"]))
    if tag := entry.get("tag"):
        yield Field("(tag)", tag, _where("$TAG", tag))
    if summary_id := entry.get("id"):
        yield Field("(summary)", summary_id, ("id", summary_id))


def _where(name: str, value: object) -> tuple[str, str] | None:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w/][\w/.:@-]*", value)
    text = f"{name}={value if is_plain else _json(value)}"
    return None if isinstance(value, dict | list | None) or len(text) > _LONGEST_SEARCHED else ("where", text)


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, dict) and value and len(path) < MAX_STEPS:
        for key, item in value.items():
            yield from _leaves(item, (*path, key.encode(errors="replace")))
    elif isinstance(value, list) and value and len(path) < MAX_STEPS:
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    elif path:
        yield path, value
