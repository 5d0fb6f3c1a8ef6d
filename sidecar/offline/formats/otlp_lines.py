"""The files of the OpenTelemetry Collector's file exporter, which have one OTLP request in JSON on each line."""

import base64
import itertools
import math
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record, sources, to_json
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline.formats.json_lines import with_line_ends
from sidecar.peers import otlp_pb2 as pb
from sidecar.wire.otlp import OtlpCodec
from sidecar.wire.otlp_json import json_to_protobuf


def read_requests(line: bytes, tag: bytes, bounds: Bounds) -> Iterator[tuple[Chunk, str]]:
    """Yields the logs of each request in a line. One that has none is an opaque record, and comes with the cause."""
    for text in filter(bytes.strip, with_line_ends(line).split(b"\n")):
        try:
            chunk, cause = kernel.read_otlp(json_to_protobuf(text), tag, bounds), "it has no logs"
        except PeerError as error:
            chunk, cause = Chunk(), str(error)
        yield (chunk, "") if chunk else (Chunk([Record(b"", None, text + b"\n", Origin(tag), 0, OPAQUE)]), cause)


def write_requests(chunk: Chunk) -> bytes:
    lines, at = [], 0
    for is_opaque, run in itertools.groupby(chunk.flagged(OPAQUE)):
        part = chunk.slice(at, at := at + len(list(run)))
        request = None if is_opaque else pb.Export.FromString(OtlpCodec().pack(part).payload)
        lines.append(sources(part) if request is None else to_json(_members(request)) + b"\n")
    return b"".join(lines)


def _members(message: Message) -> dict[str, Any]:
    listed: list[tuple[Any, Any]] = list(message.ListFields())
    return {
        field.camelcase_name: [_value(field, item) for item in value] if field.is_repeated else _value(field, value)
        for field, value in listed
    }


def _value(field: FieldDescriptor, value: Any) -> object:
    if field.name == "log_records":
        return _members(pb.Log.FromString(value))
    if field.message_type:
        return _members(value)
    if field.name in ("trace_id", "span_id"):
        return value.hex()
    if field.name == "bytes_value":
        return base64.b64encode(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")
    return str(value) if field.type in (field.TYPE_INT64, field.TYPE_FIXED64) else value
