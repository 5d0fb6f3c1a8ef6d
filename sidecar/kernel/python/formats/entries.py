"""Fluent's entries: `[time, record]`, `[[time, metadata], record]`, and the markers around a group of them."""

import re
import struct
from itertools import islice, pairwise

from sidecar.errors import LimitError, PeerError
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.times import entry_time, ext_time
from sidecar.kernel.types import EDITED, GROUP_END, GROUP_START, RELEASED, Bounds, Origin, Record, Shape
from sidecar.times import SECOND

_END_MARKER = b"\x92\x92\xd7" + GROUP_END + b"\xdf\0\0\0\0" * 2  # as Fluent Bit writes it
# How nearly every entry starts: an EventTime, perhaps with empty metadata. A group marker's time starts with 0xff.
_USUAL_HEAD = re.compile(rb"(\x92(\x92)?\xd7\0)[^\xff].{7}((?(2)(?:\x80|\xdf\0{4})))", re.DOTALL)


def check_count(count: int, bounds: Bounds) -> None:
    """Refuse another record if `count` has already reached the limit."""
    if count >= bounds.records:
        raise LimitError(f"more records than limits.chunk_records ({bounds.records})")


def _time(data: bytes, at: int) -> tuple[bytes, int]:
    kind, length, start = walk.head(data, at)
    value = data[at : start + length] if kind < walk.ARRAY else b""
    if kind not in (walk.NIL, walk.INT, walk.FLOAT) and (kind != walk.EXT or ext_time(value) is None):
        raise PeerError(f"offset {at}: expected a time")
    return value, start + length


def _map(data: bytes, at: int, what: str, bounds: Bounds) -> int:
    if walk.head(data, at)[0] != walk.MAP:
        raise PeerError(f"offset {at}: {what} is not a map")
    return walk.skip_within(data, at, bounds.depth)


def _entry_head(data: bytes, at: int, bounds: Bounds) -> tuple[bytes, int]:
    """The entry's time, and where its record starts."""
    kind, length, start = walk.head(data, at)
    if (kind, length) != (walk.ARRAY, 2):
        raise PeerError(f"offset {at}: expected an entry, [time, record]")
    kind, length, inner = walk.head(data, start)
    if (kind, length) != (walk.ARRAY, 2):
        return _time(data, start)
    time, at = _time(data, inner)
    return time, _map(data, at, "the metadata", bounds)


def _read_usual(data: bytes, start: int, count: int | None, tag: bytes, bounds: Bounds) -> tuple[Chunk, int] | None:
    """Read all the entries at once, if they are valid and all start in the same usual way. Otherwise return None."""
    if not (first := _USUAL_HEAD.match(data, start)):
        return None
    edges = [start, *islice(walk.ends(data, start), bounds.records if count is None else min(count, bounds.records))]
    sources = [data[a:b] for a, b in pairwise(edges)]
    end, width = edges[-1], len(first[0])
    heads = b"".join([data[at : at + width + 1] for at in edges[:-1]])
    usual = rb"(?s:%b[^\xff].{7}%b[\x80-\x8f\xde\xdf])*+" % (re.escape(first[1]), re.escape(first[3]))
    depth = bounds.depth + 1  # an entry is one level around its record
    complete = end == len(data) if count is None else len(sources) == count
    if not (complete and re.fullmatch(usual, heads) and walk.is_shallow(data[start:end], len(sources), depth)):
        return None
    origin, times = Origin(tag), struct.iter_unpack(f">{len(first[1])}xII{len(first[3]) + 1}x", heads)
    new = tuple.__new__  # twice as fast as calling Record
    records = [
        new(Record, (source[width:], seconds * SECOND + nanos, source, origin, position, 0))
        for position, (source, (seconds, nanos)) in enumerate(zip(sources, times, strict=True))
    ]
    return Chunk(records), end


def read_entries(
    data: bytes, start: int, count: int | None, tag: bytes, bounds: Bounds, bare: bool = False
) -> tuple[Chunk, int]:
    """Read `count` entries, or all of them, and return where they end. `bare` also accepts a map with no time.

    Without `bare`, an entry whose record is nil is skipped, as Fluentd skips it.
    """
    if usual := _read_usual(data, start, count, tag, bounds):
        return usual
    records: list[Record] = []
    origin = ungrouped = Origin(tag)
    at, seen = start, 0
    while at < len(data) if count is None else seen < count:
        check_count(seen, bounds)
        seen += 1
        entry = at
        time, body = (b"\xc0", at) if bare and walk.head(data, at)[0] == walk.MAP else _entry_head(data, at, bounds)
        marker = walk.payload(time) if walk.kind_of(time) == walk.EXT else b""
        if not bare and data[body : body + 1] == b"\xc0" and marker not in (GROUP_START, GROUP_END):
            at = body + 1
            continue
        at = _map(data, body, "the record", bounds)
        if marker == GROUP_START:
            origin = Origin(tag, data[body:at], data[entry:body])
        elif marker == GROUP_END:
            origin = ungrouped
        else:
            records.append(Record(data[body:at], entry_time(time), data[entry:at], origin, len(records)))
    return Chunk(records), at


def read_messages(data: bytes, start: int, bounds: Bounds) -> tuple[Chunk, int]:
    """Read `[tag, time, record]` frames up to the first other or invalid frame, and return where they end."""
    records: list[Record] = []
    while data[start : start + 1] == b"\x93" and len(records) < bounds.records:
        try:
            kind, length, tag = walk.head(data, start + 1)
            if kind != walk.STR or length > bounds.tag_bytes:
                break
            time, body = _time(data, tag + length)
            end = _map(data, body, "the record", bounds)
        except PeerError:
            break
        if end - start > bounds.size_bytes or time.endswith((GROUP_START, GROUP_END)):
            break
        source, origin = b"\x92" + data[tag + length : end], Origin(data[tag : tag + length])
        records.append(Record(data[body:end], entry_time(time), source, origin, len(records)))
        start = end
    return Chunk(records), start


def event_time(time_ns: int | None) -> bytes:
    seconds, nanos = divmod(time_ns or 0, SECOND)
    return struct.pack(">BBII", 0xD7, 0, min(max(seconds, 0), 0xFFFFFFFD), nanos)


def entry_metadata(source: bytes) -> bytes:
    """The map in `[[time, metadata], record]`, or nothing."""
    if not source or walk.kind_of(source) != walk.ARRAY:
        return b""
    kind, _, time = walk.head(source, walk.head(source, 0)[2])
    return source[(start := walk.skip(source, time)) : walk.skip(source, start)] if kind == walk.ARRAY else b""


def _has_metadata(source: bytes) -> bool:
    return bool(metadata := entry_metadata(source)) and walk.head(metadata, 0)[1] > 0


def has_metadata(chunk: Chunk) -> bool:
    """Whether any record has metadata or a group, which `[time, record]` has no place for."""
    return any(record.origin.group or _has_metadata(record.source) for record in chunk.records())


def _entry(record: Record, shape: Shape) -> bytes:
    source, released = record.source, record.flags & RELEASED
    if shape == "auto":
        shape = "entries" if _has_metadata(source) else "plain"
    if not source or walk.kind_of(source) == walk.MAP:
        timed = shape == "plain" or (shape == "entries" and released)
        return b"\x92" + event_time(record.time_ns) + record.body if timed else record.body
    if shape == "bare" and released:
        return record.body
    first = walk.head(source, 0)[2]
    if shape == "plain":
        kind, _, inner = walk.head(source, first)
        at = inner if kind == walk.ARRAY else first
        time = source[at : walk.skip(source, at)]
        return (
            b"\x92" + (time if walk.kind_of(time) in (walk.INT, walk.EXT) else event_time(record.time_ns)) + record.body
        )
    return source[: walk.skip(source, first)] + record.body if record.flags & EDITED else source


def pack_entries(chunk: Chunk, shape: Shape) -> tuple[bytes, int]:
    """Return the packed records and the number of values, including group markers.

    Under "entries" and "bare" a record keeps the shape it came in, but a released one takes the shape named.
    "plain" writes `[time, record]` with a time that is never a float. "auto" is "entries" for a record with
    metadata, and "plain" for the others. Only "entries" and "auto" write groups.
    """
    out: list[bytes] = []
    opened, grouped = b"", shape in ("entries", "auto")
    for record in chunk.records():
        marker = record.origin.group + record.origin.context if grouped and record.origin.group else b""
        if marker != opened:
            out += filter(None, [opened and _END_MARKER, marker])
            opened = marker
        out.append(_entry(record, shape))
    if opened:
        out.append(_END_MARKER)
    return b"".join(out), len(out)
