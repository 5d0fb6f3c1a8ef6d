"""Fluent's entries, to and from flat records."""

from sidecar.kernel.python.bridge import values
from sidecar.kernel.python.bridge.values import Members, add, content, members, take, take_map, within
from sidecar.kernel.python.formats.entries import entry_metadata, event_time
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.times import moment
from sidecar.kernel.types import Origin, Record


def _unchanged(value: bytes) -> bytes:
    return value


def _hex(value: bytes) -> bytes:
    return walk.pack_text(walk.payload(value).hex().encode()) if walk.kind_of(value) == walk.BIN else value


def _instant(value: bytes) -> bytes:
    time_ns = values.integer(value)
    return values.pack_instant(time_ns) if time_ns is not None and 0 <= time_ns < 2**63 else value


# What Fluent Bit keeps of an OTLP log under `otlp` in an entry's metadata.
_FROM_OTLP = {
    b"attributes": _unchanged,
    b"severity_text": _unchanged,
    b"severity_number": _unchanged,
    b"trace_id": _hex,
    b"span_id": _hex,
    b"trace_flags": _unchanged,
    b"observed_timestamp": _instant,
    b"dropped_attributes_count": _unchanged,
    b"event_name": _unchanged,
}


def _fields(record: Record) -> Members:
    found = members(record.body)
    metadata = members(entry_metadata(record.source))
    group = members(record.origin.context)
    otlp, resource = members(take_map(metadata, b"otlp")), members(take_map(group, b"resource"))
    for name, convert in _FROM_OTLP.items():
        # In OTLP a zero means that the field is not set, and Fluent Bit writes `trace_flags` for every log.
        if (value := take(otlp, [name], _unchanged)) is not None and values.integer(value) != 0:
            add(found, name, convert(value))
    take(otlp, [b"timestamp"], lambda value: values.integer(value) in (0, record.time_ns or 0) or None)
    for name, value in (b"resources", take_map(resource, b"attributes")), (b"scope", take_map(group, b"scope")):
        if members(value):
            add(found, name, value)
    if url := take(resource, [b"schema_url"], content):
        add(found, b"resource_schema_url", walk.pack_text(url))
    if rest := metadata + otlp + group + resource:
        add(found, b"metadata", walk.pack_members(rest))
    return found


def flatten_entries(chunk: Chunk, max_bytes: int) -> Chunk:
    """Fluent Bit's metadata and groups become fields."""
    records, size_bytes = [], 0
    for record in chunk.records():
        is_flat = not (record.origin.context or members(entry_metadata(record.source)))
        body = record.body if is_flat else walk.pack_members(_fields(record))
        size_bytes = within(size_bytes + len(body), max_bytes)
        records.append(Record(body, record.time_ns, b"", Origin(record.origin.tag)))
    return Chunk(records)


def write_entries(chunk: Chunk, now_ns: int, max_bytes: int) -> bytes:
    """`[time, record]` entries. A timestamp in a record becomes text, the only form that all receivers read."""
    out = bytearray()
    for body, time_ns, *_ in chunk.records():
        out += b"\x92" + event_time(now_ns if time_ns is None else time_ns)
        at = 0
        while at < len(body):
            kind, length, start = walk.head(body, at)
            end = start + length if kind < walk.ARRAY else start
            token, at = body[at:end], end
            instant_ns = moment(token)
            out += token if instant_ns is None else walk.pack_text(values.time_text(instant_ns))
        within(len(out), max_bytes)
    return bytes(out)
