"""Vector's native protocol. The kernel reads it; this writes back the logs that rules have edited."""

import math
from typing import Any

from sidecar import kernel
from sidecar.chunk import OURS, SECOND, Chunk, Packed, Record, instant_ns, jsonable, raw, rewritten, sources, unpack
from sidecar.kernel.types import EDITED, RELEASED
from sidecar.peers import vector_pb2 as pb


def _fill(target: pb.Value, value: Any) -> None:
    """Every value sets a member, even zero or empty: Vector drops a container with an unset value in it."""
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
        case _ if (time_ns := instant_ns(value)) is not None:
            target.instant.seconds, target.instant.nanos = divmod(time_ns, SECOND)
        case _:
            target.text = raw(str(jsonable(value)))


def _fill_fields(fields: Any, members: dict[Any, Any]) -> None:
    for key, value in members.items():
        _fill(fields.add(key=str(key).encode(errors="replace")).value, value)


def _rebuild(record: Record) -> Record:
    """The event keeps its metadata. An aggregate keeps its first item's `timestamp`, as it keeps its time anywhere."""
    event = pb.Event.FromString(pb.Batch.FromString(record.source).events[0])
    log, members = event.log, unpack(record.body)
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


class VectorCodec:
    def pack(self, chunk: Chunk) -> Packed:
        return Packed(sources(rewritten(chunk, EDITED, _rebuild)), len(chunk))

    def unpack(self, payload: bytes, tag: bytes) -> Chunk:
        return kernel.read_vector(payload, OURS)
