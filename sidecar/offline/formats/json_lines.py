"""Reads what the kernel's strict reader leaves out of JSON lines: NaN and Infinity, and objects with no line end."""

import codecs
import re
from collections.abc import Iterator

from sidecar import kernel
from sidecar.chunk import Chunk, Record
from sidecar.kernel.types import OPAQUE, Bounds

# This never matches inside a string. There the quote would end the string, and one of `,:}]` would have to follow.
_SEAM = re.compile(rb'\}[ \t]*(?=\{[ \t]*"[ \t]*[^\s,:}\]])')
_MENDABLE = re.compile(rb"NaN|Infinity|\}[ \t]*\{|^\xef\xbb\xbf")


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
    from sidecar.kernel.python.values.json_text import from_json  # slow to import

    text = line.source.removeprefix(codecs.BOM_UTF8)  # `cat` puts one in the middle
    if not text.lstrip().startswith(b"{"):
        yield line
        return
    for record in kernel.read_lines(with_line_ends(text), True, line.origin.tag, bounds).records():
        body = record.body or from_json(record.source, bounds.depth, finite=False)
        yield Record(body, None, record.source, line.origin, line.position, 0 if body else OPAQUE)
