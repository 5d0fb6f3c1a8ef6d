"""Keeps a field that a rule removes or overwrites from leaving in a line where the rule cannot see it."""

import json
import re
from collections.abc import Iterable, Iterator

from sidecar import kernel
from sidecar.chunk import Chunk, Record, to_json, unpack
from sidecar.kernel.types import EDITED, OPAQUE, Bounds, Path
from sidecar.offline.formats.json_lines import read_json_lines
from sidecar.options.paths import FieldPath
from sidecar.rules.base import RuleOptions
from sidecar.rules.copy import Copy
from sidecar.rules.fingerprint import Fingerprint
from sidecar.rules.remove import Remove
from sidecar.text import without_bom

_OBJECT = re.compile(rb'\s*\{\s*"')
_LOG = (b"log",)  # the whole of a line of text


def _hidden_paths(rule: RuleOptions) -> Iterator[FieldPath]:
    if isinstance(rule, Remove):
        yield from rule.fields
    elif isinstance(rule, Copy):
        yield rule.to
    elif isinstance(rule, Fingerprint) and rule.target.steps in [path.steps for path in rule.fields]:
        yield rule.target


def _last_name(path: Path) -> bytes:
    return next((step for step in reversed(path) if isinstance(step, bytes)), b"")


def _as_key(name: bytes) -> bytes:
    """A pattern for the name as a key in JSON, as the end of a flat key, or as the name of an OTLP attribute."""
    escaped = json.dumps(name.decode(errors="replace"))[1:-1].encode()
    spelled = b"(?:%b|%b)" % (re.escape(name), re.escape(escaped))
    return rb'[".]%b\\?"\s*(?::|,\s*"value")' % spelled


class HiddenFields:
    def __init__(self, rules: Iterable[RuleOptions]) -> None:
        paths = {path.steps for rule in rules if not rule.dry_run for path in _hidden_paths(rule)}
        self._has_log = _LOG in paths
        names = {_last_name(path) for path in paths - {_LOG}}
        self._key = re.compile(b"|".join(map(_as_key, names))) if names else None
        self.needs_json = bool(names)  # in a line that is read as text, a rule would miss them

    def may_be_in(self, unreadable: bytes) -> bool:
        """Whether a line that no rule will see may hold a hidden value."""
        return (self._has_log and not unreadable.isspace()) or self._has_key(unreadable)

    def read_mixed(self, lines: bytes, tag: bytes, bounds: Bounds) -> tuple[Chunk, bool]:
        """Reads a file of text, and returns what `read_json_lines` does.

        A JSON object is a record with fields, and any other line that has a hidden field's key is opaque.
        """
        chunk = kernel.read_lines(lines, False, tag, bounds)
        if b'"' not in lines:
            return chunk, False
        records: list[Record] = []
        for line in chunk.records():
            if _OBJECT.match(without_bom(line.source)):
                objects = read_json_lines(line.source, tag, bounds)[0].records()
                records += (record._replace(position=line.position) for record in objects)
            elif self._has_key(line.source):
                records.append(line._replace(body=b"", flags=OPAQUE))
            else:
                records.append(line)
        return Chunk(records), len(records) > len(chunk)

    def _has_key(self, line: bytes) -> bool:
        return bool(self._key and self._key.search(line))


def as_json(edited: Record) -> Record:
    """Keeps an object among lines of text an object, even if `log` is the only field that it has left."""
    if not _OBJECT.match(without_bom(edited.source)):
        return edited
    end = b"\r\n" if edited.source.endswith(b"\r\n") else b"\n"
    return edited._replace(source=to_json(unpack(edited.body)) + end, flags=edited.flags & ~EDITED)
