"""OTLP logs. The kernel reads them; this writes them back under their resources and scopes."""

import functools
import itertools
import re
from typing import Any

from google.protobuf.message import DecodeError

from sidecar import kernel
from sidecar.chunk import OURS, Chunk, Origin, Packed, Record, jsonable, raw, rewritten, unpack
from sidecar.kernel.types import EDITED, REGROUPED
from sidecar.peers import otlp_pb2 as pb

_ID_DIGITS = {"trace_id": 32, "span_id": 16}
_MILLISECOND = 1_000_000


def _fill(target: pb.Value, value: Any) -> None:
    match value:
        case None:
            target.SetInParent()
        case bool():
            target.bool_value = value
        case int() if -(2**63) <= value < 2**63:
            target.int_value = value
        case int() | float():
            target.double_value = value
        case bytes():
            target.bytes_value = value
        case dict():
            target.kvlist_value.SetInParent()
            _fill_pairs(target.kvlist_value.values, value)
        case list():
            target.array_value.SetInParent()
            for item in value:
                _fill(target.array_value.values.add(), item)
        case _:
            target.string_value = raw(str(jsonable(value)))


def _fill_pairs(pairs: Any, members: object) -> None:
    del pairs[:]
    if isinstance(members, dict):
        for key, value in members.items():
            _fill(pairs.add(key=raw(str(key))).value, value)


def _rebuild_log(record: Record) -> bytes:
    """A field that a log has no place for, such as `dedup` or `fingerprint`, becomes an attribute."""
    log = pb.Log.FromString(pb.ScopeLogs.FromString(record.source).log_records[0])
    old_ids = {"trace_id": log.trace_id.hex(), "span_id": log.span_id.hex()}
    for name in ("body", "severity_text", "severity_number", "trace_id", "span_id", "event_name"):
        log.ClearField(name)
    members = unpack(record.body)
    attributes = members.pop("attributes") if isinstance(members.get("attributes"), dict) else {}
    for name, value in members.items():
        match name, value:
            case "body", _:
                _fill(log.body, value)
            case "severity_text" | "event_name", str():
                setattr(log, name, raw(value))
            case "severity_number", int() if -(2**31) <= value < 2**31:
                log.severity_number = int(value)
            case "trace_id" | "span_id", str() if value == old_ids[name] or re.fullmatch(
                f"[0-9a-fA-F]{{{_ID_DIGITS[name]}}}", value
            ):
                setattr(log, name, bytes.fromhex(value))
            case _:
                attributes[name] = value
    _fill_pairs(log.attributes, attributes)
    return pb.ScopeLogs(log_records=[log.SerializeToString()]).SerializeToString()


def _rebuild_origin(origin: Origin) -> Origin:
    outer, inner = pb.ResourceLogs.FromString(origin.group), pb.ScopeLogs.FromString(origin.subgroup)
    context = unpack(origin.context)
    scope = context["scope"] if isinstance(context.get("scope"), dict) else {}
    _fill_pairs(outer.resource.attributes, context.get("resource"))
    _fill_pairs(inner.scope.attributes, scope.get("attributes"))
    inner.scope.name, inner.scope.version = (raw(str(scope.get(name, ""))) for name in ("name", "version"))
    return origin._replace(group=outer.SerializeToString(), subgroup=inner.SerializeToString())


def _field(number: int, *parts: bytes) -> list[bytes]:
    """Wraps serialised parts in a length-delimited protobuf field, without parsing or copying them."""
    head, length = bytearray([number << 3 | 2]), sum(map(len, parts))
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return [bytes([*head, length]), *parts]


def is_unique(record: Record) -> bool:
    """Whether it has a time finer than a millisecond. Separate events can well share a coarser one."""
    try:
        log = pb.Log.FromString(pb.ScopeLogs.FromString(record.source).log_records[0])
    except DecodeError:
        return False
    return bool(log.time_unix_nano % _MILLISECOND or log.observed_time_unix_nano % _MILLISECOND)


class OtlpCodec:
    def pack(self, chunk: Chunk) -> Packed:
        origin_for = functools.lru_cache(maxsize=64)(_rebuild_origin)
        chunk = rewritten(chunk, EDITED, lambda record: record._replace(source=_rebuild_log(record)))
        chunk = rewritten(chunk, REGROUPED, lambda record: record._replace(origin=origin_for(record.origin)))
        parts: list[bytes] = []
        for group, runs in itertools.groupby(chunk.runs(), lambda run: run[0].group):
            parts += _field(1, group, *(part for origin, logs in runs for part in _field(2, origin.subgroup, logs)))
        return Packed(b"".join(parts), len(chunk))

    def unpack(self, payload: bytes, tag: bytes) -> Chunk:
        return kernel.read_otlp(payload, tag, OURS)
