"""Vector's native protocol. The kernel reads it; this writes back the logs that rules have edited."""

import math
import struct
from typing import Any

from google.protobuf.message import DecodeError

from sidecar import kernel
from sidecar.chunk import OURS, Chunk, Packed, Record, jsonable, raw, rewritten, sources, unpack
from sidecar.kernel.types import EDITED, RELEASED
from sidecar.peers import vector_pb2 as pb
from sidecar.times import SECOND, instant_ns
from sidecar.wire.shapes import array_at, is_map

_INSTANT = b"\xc7\x0c\xff"  # how the kernel starts a timestamp


def _read(value: bytes) -> Any:
    """As `unpack`, but it also takes a leap second, which Vector writes with nanoseconds that msgpack refuses."""
    try:
        return unpack(value)
    except ValueError:
        if value.startswith(_INSTANT):
            nanos, seconds = struct.unpack(">iq", value[len(_INSTANT) :])
            return pb.Instant(seconds=seconds, nanos=nanos)
        if not (is_map(value, 0) or array_at(value, 0)):
            raise
    at = {0xDC: 3, 0xDD: 5, 0xDE: 3, 0xDF: 5}.get(value[0], 1)  # the size of an array's or a map's header
    items = []
    while at < len(value):
        start, at = at, kernel.skip(value, at)
        items.append(_read(value[start:at]))
    return dict(zip(items[::2], items[1::2], strict=True)) if is_map(value, 0) else items


def _fill(target: pb.Value, value: Any) -> None:
    """Always sets a member, even for zero or empty, because Vector drops a container that holds an unset value."""
    match value:
        case bool():
            target.flag = value
        case int() if -(2**63) <= value < 2**63:
            target.integer = value
        case int() | float() if not math.isnan(value):  # NaN would crash Vector's decoder
            target.real = value
        case None | float():
            target.null = 0
        case dict():
            target.object.SetInParent()
            _fill_fields(target.object.fields, value)
        case list():
            target.list.SetInParent()
            for item in value:
                _fill(target.list.items.add(), item)
        case pb.Instant():
            target.instant.CopyFrom(value)
        case _ if (time_ns := instant_ns(value)) is not None:
            target.instant.seconds, target.instant.nanos = divmod(time_ns, SECOND)
        case _:
            target.text = raw(str(jsonable(value)))


def _fill_fields(fields: Any, members: dict[Any, Any]) -> None:
    for key, value in members.items():
        _fill(fields.add(key=str(key).encode(errors="replace")).value, value)


def _rebuild(record: Record) -> Record:
    """Encodes an edited record into its original event, keeping the metadata and an aggregate's first `timestamp`."""
    event = pb.Event.FromString(pb.Batch.FromString(record.source).events[0])
    log, members = event.log, _read(record.body)
    if log.HasField("value") and not log.value.HasField("object") and list(members) == ["message"]:
        log.value.Clear()
        _fill(log.value, members["message"])
    else:
        stamps = [pb.Field.FromString(f.SerializeToString()) for f in log.fields if f.key == b"timestamp"]
        log.ClearField("value")
        log.ClearField("fields")
        _fill_fields(log.fields, members)
        if record.flags & RELEASED and "timestamp" not in members:
            log.fields.extend(stamp for stamp in stamps if stamp.value.HasField("instant"))
    return record._replace(source=pb.Batch(events=[event.SerializeToString()]).SerializeToString())


def is_unique(record: Record) -> bool:
    """Whether it has the UUID that Vector gives each event at its source."""
    try:
        event = pb.Event.FromString(pb.Batch.FromString(record.source).events[0])
    except DecodeError:
        return False
    return bool(event.log.metadata_full.source_event_id)


class VectorCodec:
    def pack(self, chunk: Chunk) -> Packed:
        return Packed(sources(rewritten(chunk, EDITED, _rebuild)), len(chunk))

    def unpack(self, payload: bytes, tag: bytes) -> Chunk:
        return kernel.read_vector(payload, OURS)
