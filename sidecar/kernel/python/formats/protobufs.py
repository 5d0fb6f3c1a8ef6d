"""Vector's events and OTLP's logs, read as records. A record's source is its whole field: tag, length and message."""

import struct
from collections.abc import Iterable
from typing import Any

import msgpack
from google.protobuf.message import DecodeError

from sidecar.errors import LimitError, PeerError
from sidecar.kernel.python.formats.entries import check_count
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import OPAQUE, Bounds, Origin, Record
from sidecar.peers import otlp_pb2, vector_pb2
from sidecar.times import SECOND, fitting


def _value(value: Any) -> bytes:
    """A Value of either protocol, as msgpack."""
    kind = value.WhichOneof("kind")
    if kind in (None, "null"):
        return b"\xc0"
    inner = getattr(value, kind)
    match kind:
        case "text" | "string_value":
            return walk.pack_text(inner)
        case "instant":
            return struct.pack(">BBbiq", 0xC7, 12, -1, inner.nanos, inner.seconds)
        case "object" | "kvlist_value":
            return _object(inner.fields if kind == "object" else inner.values)
        case "list" | "array_value":
            items = inner.items if kind == "list" else inner.values
            return walk.header(walk.ARRAY, len(items)) + b"".join(map(_value, items))
    return bytes(msgpack.packb(inner))


def _object(pairs: Iterable[Any]) -> bytes:
    return walk.pack_members((pair.key, _value(pair.value)) for pair in pairs)


def _checked(body: bytes, bounds: Bounds) -> bytes:
    try:
        walk.skip_within(body, 0, bounds.depth)
    except LimitError:
        raise LimitError(f"nested deeper than limits.depth ({bounds.depth})") from None
    return body


def _member(fields: Iterable[vector_pb2.Field], key: bytes) -> vector_pb2.Value:
    return next((field.value for field in reversed(list(fields)) if field.key == key), vector_pb2.Value())


def _vector_time(log: vector_pb2.Log) -> int | None:
    """The `timestamp` field, or else the time at which Vector took the event in."""
    ingested = _member(_member(log.metadata_full.value.object.fields, b"vector").object.fields, b"ingest_timestamp")
    for value in (_member(log.value.object.fields if log.HasField("value") else log.fields, b"timestamp"), ingested):
        if value.HasField("instant"):
            return fitting(value.instant.seconds * SECOND + value.instant.nanos)
    return None


def vector_metadata(source: bytes) -> bytes:
    """The metadata of a log that has been read, as msgpack."""
    return _value(vector_pb2.Event.FromString(vector_pb2.Batch.FromString(source).events[0]).log.metadata_full.value)


def read_vector(data: bytes, bounds: Bounds) -> Chunk:
    """A log reads as its fields or, if it is not an object, as `{message: value}`. Metrics and traces are opaque."""
    records: list[Record] = []
    try:
        for raw in vector_pb2.Batch.FromString(data).events:
            check_count(len(records), bounds)
            event, source = vector_pb2.Event.FromString(raw), vector_pb2.Batch(events=[raw]).SerializeToString()
            if event.WhichOneof("kind") is None:
                raise PeerError(f"event {len(records)} is empty")
            if not event.HasField("log"):
                records.append(Record(b"", None, source, Origin(), len(records), OPAQUE))
                continue
            body = _value(event.log.value) if event.log.HasField("value") else _object(event.log.fields)
            if walk.kind_of(body) != walk.MAP:
                body = walk.pack_members([(b"message", body)])
            records.append(Record(_checked(body, bounds), _vector_time(event.log), source, Origin(), len(records)))
    except DecodeError:
        raise PeerError(f"not valid protobuf, or nested past its limit, at or after event {len(records)}") from None
    return Chunk(records)


def _otlp_body(log: otlp_pb2.Log) -> bytes:
    members = {
        b"body": log.HasField("body") and _value(log.body),
        b"attributes": log.attributes and _object(log.attributes),
        b"severity_text": log.severity_text and walk.pack_text(log.severity_text),
        b"severity_number": log.severity_number and msgpack.packb(log.severity_number),
        b"trace_id": log.trace_id and walk.pack_text(log.trace_id.hex().encode()),
        b"span_id": log.span_id and walk.pack_text(log.span_id.hex().encode()),
        b"event_name": log.event_name and walk.pack_text(log.event_name),
    }
    return walk.pack_members((key, value) for key, value in members.items() if value and isinstance(value, bytes))


def _otlp_context(resource: otlp_pb2.Resource, scope: otlp_pb2.Scope) -> bytes:
    members = [
        (key, walk.pack_text(text)) for key, text in ((b"name", scope.name), (b"version", scope.version)) if text
    ]
    if scope.attributes:
        members.append((b"attributes", _object(scope.attributes)))
    return walk.pack_members([(b"resource", _object(resource.attributes)), (b"scope", walk.pack_members(members))])


def read_otlp(data: bytes, tag: bytes, bounds: Bounds) -> Chunk:
    """Each origin's `group` is the ResourceLogs without its scopes, and `subgroup` the ScopeLogs without its logs."""
    records: list[Record] = []
    origin_bytes = 0
    try:
        for outer in otlp_pb2.Export.FromString(data).resource_logs:
            scopes = [otlp_pb2.ScopeLogs.FromString(inner.SerializeToString()) for inner in outer.scope_logs]
            outer.ClearField("scope_logs")
            group = outer.SerializeToString()
            for inner in filter(lambda scope: scope.log_records, scopes):
                logs = list(inner.log_records)
                inner.ClearField("log_records")
                origin_bytes += len(group)
                if origin_bytes > bounds.size_bytes:
                    raise LimitError(
                        f"its resources, once for each scope, pass limits.chunk_size ({bounds.size_bytes})"
                    )
                context = _checked(_otlp_context(outer.resource, inner.scope), bounds)
                origin = Origin(tag, context, group, inner.SerializeToString())
                for raw in logs:
                    check_count(len(records), bounds)
                    log = otlp_pb2.Log.FromString(raw)
                    source = otlp_pb2.ScopeLogs(log_records=[raw]).SerializeToString()
                    time_ns = fitting(log.time_unix_nano or log.observed_time_unix_nano) or None
                    records.append(Record(_checked(_otlp_body(log), bounds), time_ns, source, origin, len(records)))
    except DecodeError:
        raise PeerError(f"not valid protobuf, or nested past its limit, at or after log {len(records)}") from None
    return Chunk(records)
