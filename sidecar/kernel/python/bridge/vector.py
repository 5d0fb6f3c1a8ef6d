"""Vector's events, to and from flat records."""

from functools import partial

from sidecar.kernel.python.bridge import values
from sidecar.kernel.python.bridge.values import add, field, members, take, varint, within
from sidecar.kernel.python.formats.protobufs import vector_metadata
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import Record
from sidecar.times import SECOND

_LATEST_NS = 0xFFFFFFFD * SECOND  # every protocol has a place for the times from 1970 to this one


class _Values(values.Values):
    def text(self, text: bytes) -> bytes:
        return field(1, text)

    def time(self, time_ns: int) -> bytes:
        return field(2, varint(1, time_ns // SECOND) + varint(2, time_ns % SECOND))


_VALUES = _Values(flag=6, whole=4, real=5, array=8, map=7, binary=1, null=varint(9, 0))


def _if_at(time_ns: int, value: bytes) -> bytes | None:
    return value if values.instant(value) == time_ns else None


def flatten_vector(chunk: Chunk, max_bytes: int) -> Chunk:
    """`timestamp` is the record's time already. The event's metadata, without its secrets, becomes a field."""
    records, size_bytes = [], 0
    for record in chunk.records():
        found = members(record.body)
        if record.time_ns and 0 < record.time_ns <= _LATEST_NS:
            take(found, [b"timestamp"], partial(_if_at, record.time_ns))
        if (metadata := vector_metadata(record.source)) not in (b"\xc0", b"\x80"):
            add(found, b"metadata", metadata)
        records.append(Record(walk.pack_members(found), record.time_ns))
        size_bytes = within(size_bytes + len(records[-1].body), max_bytes)
    return Chunk(records)


def write_vector(chunk: Chunk, now_ns: int, max_bytes: int) -> bytes:
    """A batch. The time and the tag become fields, as they do in Vector's `fluent` source."""
    out = bytearray()
    for record in chunk.records():
        found = members(record.body)
        add(found, b"timestamp", values.pack_instant(now_ns if record.time_ns is None else record.time_ns))
        if record.origin.tag:
            add(found, b"tag", walk.pack_text(record.origin.tag))
        out += field(1, field(1, _VALUES.pairs(1, found)))
        within(len(out), max_bytes)
    return bytes(out)
