"""Reads the lines that `tap` and `recall` print, each of which holds a record with its time, tenant and tag."""

import itertools
from collections.abc import Iterator

import msgspec

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record
from sidecar.kernel.types import Bounds
from sidecar.times import text_ns

_TRIED_LINES = 20


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    """A log that only has some of these fields, or has others too, is an ordinary record."""

    time: str | None
    tenant: str
    tag: str
    record: msgspec.Raw
    id: str = ""


_DECODER = msgspec.json.Decoder(_Line)


def _decoded(text: bytes) -> _Line | None:
    try:
        line = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return line if memoryview(line.record)[0] == ord("{") else None


def starts_with_one(lines: bytes) -> bool:
    return any(map(_decoded, lines.lstrip().split(b"\n", _TRIED_LINES)[:_TRIED_LINES]))


def unwrap(data: bytes, tag: bytes, bounds: Bounds) -> Iterator[tuple[str | None, Chunk]]:
    """Yields each run of one tenant's records. A record's size and source leave out the line around it.

    Any other line is read as `kernel.read_lines` reads it, and has no tenant. A `tag` replaces the lines' own.
    """
    texts = data.split(b"\n")
    lines = list(map(_decoded, texts))
    inner = b"\n".join(line.record if line else text for line, text in zip(lines, texts, strict=True))

    def tenant(record: Record) -> str | None:
        return line.tenant if (line := lines[record.position]) else None

    def completed(record: Record) -> Record:
        if not (line := lines[record.position]):
            return record
        time_ns = text_ns(line.time.encode()) if line.time else None
        return Record(record.body, time_ns, record.source, Origin(tag or line.tag.encode()), *record[4:])

    for name, records in itertools.groupby(kernel.read_lines(inner, True, tag, bounds).records(), tenant):
        yield name, Chunk(list(map(completed, records)))
