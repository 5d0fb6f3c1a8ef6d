"""Reads what the kernel's strict reader leaves out of JSON lines: NaN and Infinity, and objects with no line end."""

import json
import re
from collections.abc import Iterator

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, Record, pack
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.text import without_bom

# This never matches inside a string. There the quote would end the string, and one of `,:}]` would have to follow.
_SEAM = re.compile(rb'\}[ \t]*(?=\{[ \t]*"[ \t]*[^\s,:}\]])')
_NOT_FINITE = re.compile(rb"NaN|Infinity")
_MENDABLE = re.compile(rb"NaN|Infinity|\}[ \t]*\{|^[\x80-\xff]")  # the last may be a byte order mark


def last_seam(block: bytes) -> int:
    """Returns where the last object starts that directly follows another, or 0."""
    return max((seam.end() for seam in _SEAM.finditer(block)), default=0)


def with_line_ends(line: bytes) -> bytes:
    return _SEAM.sub(b"}\n", line)


def read_json_lines(data: bytes, tag: bytes, bounds: Bounds) -> tuple[Chunk, bool]:
    """As `kernel.read_lines`. It also returns whether a line had several objects, which then share their position."""
    chunk = kernel.read_lines(data, True, tag, bounds)
    opaque = chunk.flagged(OPAQUE)
    if 1 not in opaque or not any(_MENDABLE.search(record.source) for record in chunk.take(opaque).records()):
        return chunk, False
    records: list[Record] = []
    for record in chunk.records():
        records += _mended(record, bounds) if record.flags & OPAQUE else [record]
    return Chunk(records), len(records) > len(chunk)


def _mended(line: Record, bounds: Bounds) -> Iterator[Record]:
    text = without_bom(line.source)
    if not text.lstrip().startswith(b"{"):
        yield line
        return
    for record in kernel.read_lines(with_line_ends(text), True, line.origin.tag, bounds).records():
        body = record.body or _with_nan(record.source, bounds)
        yield Record(body, None, record.source, line.origin, line.position, 0 if body else OPAQUE)


def _with_nan(line: bytes, bounds: Bounds) -> bytes:
    """Returns the body of an object whose only fault is NaN or Infinity, and otherwise nothing."""
    if 1 in kernel.read_lines(_NOT_FINITE.sub(b"0", line), True, b"", bounds).flagged(OPAQUE):
        return b""
    try:
        return pack(json.loads(line))
    except UNREADABLE:
        return b""
