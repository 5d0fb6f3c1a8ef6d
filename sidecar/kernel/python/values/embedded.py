"""Reads the fields of a JSON object or of logfmt inside a string."""

import re

from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.json_text import from_json

MAX_DEPTH = 64
_QUOTED = rb'[^"\\]*(?:\\.[^"\\]*)*'
# A word, with its value if it has one; or text in quotes, where `a=b` is no field.
_LOGFMT = re.compile(rb'([^\x00-\x20="]+)(?:=(?:"(%b)"?|([^\x00-\x20]*)))?|"%b"?' % (_QUOTED, _QUOTED), re.DOTALL)
_ESCAPE = re.compile(rb'\\["\\nrt]')
_ESCAPED = {b'\\"': b'"', b"\\\\": b"\\", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t"}


def _from_logfmt(text: bytes) -> bytes:
    """Every value is a string. Words with no `=` are left out."""
    members = []
    for found in _LOGFMT.finditer(text):
        key, quoted, bare = found.groups()
        value = bare if quoted is None else _ESCAPE.sub(lambda escape: _ESCAPED[escape[0]], quoted)
        if value is not None:
            members.append((key, walk.pack_text(value)))
    return walk.pack_members(members)


def fields_in(value: bytes | None) -> bytes:
    """Return the fields that a value holds, as a map. A map holds its own, since a shipper may have parsed the text."""
    kind = walk.kind_of(value) if value else None
    if value is None or kind not in (walk.STR, walk.BIN):
        return value if value and kind == walk.MAP else walk.header(walk.MAP, 0)
    text = walk.payload(value)
    return (text.lstrip().startswith(b"{") and from_json(text, MAX_DEPTH)) or _from_logfmt(text)


def merged(own: bytes, fields: bytes) -> bytes:
    """One map with the members of both, where those of `fields` come last and so count. `own` may be empty."""
    if not own:
        return fields
    _, own_length, own_start = walk.head(own, 0)
    _, length, start = walk.head(fields, 0)
    return walk.header(walk.MAP, own_length + length) + own[own_start:] + fields[start:]
