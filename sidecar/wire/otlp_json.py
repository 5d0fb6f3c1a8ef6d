"""OTLP's JSON form, turned into its protobuf form.

Protobuf's own JSON reader does not fit: here ids are hex, and text may be invalid UTF-8.
"""

import base64
import json
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sidecar.chunk import raw
from sidecar.errors import LimitError, PeerError
from sidecar.peers import otlp_pb2 as pb
from sidecar.text import decode

_MAX_NESTING = 110  # of messages; the kernel then applies the exact limits
# Each of `{`, `[` and `,` can take 100 bytes and a microsecond to parse, and no budget covers that.
_MAX_MARKS = 1_000_000
_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_SEVERITIES = {"SEVERITY_NUMBER_UNSPECIFIED": 0} | {
    f"SEVERITY_NUMBER_{level}{step}": 1 + 4 * index + offset
    for index, level in enumerate(_LEVELS)
    for offset, step in enumerate(("", "2", "3", "4"))
}


def json_to_protobuf(data: bytes) -> bytes:
    if sum(map(data.count, b"{[,")) > _MAX_MARKS:
        raise LimitError(f"JSON with more than {_MAX_MARKS} objects, arrays and commas; send less at once, or protobuf")
    export = pb.Export()
    try:
        # The parser keeps the GIL until it calls Python code, so the hook is what lets the event loop run meanwhile.
        _fill(export, json.loads(decode(data, "surrogateescape"), object_hook=lambda o: o), 0)
    except json.JSONDecodeError as error:
        raise PeerError(f"offset {error.pos}: not JSON: {error.msg}") from None
    except RecursionError:
        raise LimitError("nested deeper than limits.depth") from None
    except ValueError:
        raise PeerError("a number in it is too long") from None
    return export.SerializeToString()


def _fill(message: Message, members: object, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise RecursionError
    if not isinstance(members, dict):
        raise PeerError(f"expected an object for {message.DESCRIPTOR.name}")
    message.SetInParent()
    described: Any = message.DESCRIPTOR
    for name, value in members.items():
        field = name.isascii() and (described.fields_by_camelcase_name.get(name) or described.fields_by_name.get(name))
        if not field or value is None:  # the protocol says to ignore what is unknown
            continue
        if field.is_repeated and not isinstance(value, list):
            raise PeerError(f"expected an array for {name}")
        if field.name == "log_records":
            for item in value:
                _fill(log := pb.Log(), item, depth + 1)
                getattr(message, field.name).append(log.SerializeToString())
        elif field.is_repeated:
            for item in value:
                _fill(getattr(message, field.name).add(), item, depth + 1)
        elif field.message_type:
            _fill(getattr(message, field.name), value, depth + 1)
        else:
            try:
                setattr(message, field.name, _scalar(field, value))
            except (ValueError, TypeError, AttributeError, OverflowError):
                raise PeerError(f"{name} has a value that it cannot take") from None


def _scalar(field: FieldDescriptor, value: Any) -> object:
    if field.name in ("trace_id", "span_id"):
        return bytes.fromhex(value)
    if field.name == "bytes_value":
        return base64.b64decode(value + "=" * (-len(value) % 4), b"-_", validate=True)
    if field.type == field.TYPE_BYTES:
        try:
            return raw(value)
        except UnicodeEncodeError:  # half of a surrogate pair, as a JSON escape
            return value.encode(errors="surrogatepass")
    if field.type == field.TYPE_BOOL:
        return value
    if field.type == field.TYPE_DOUBLE:
        return float(value)
    if isinstance(value, float) and not value.is_integer():
        raise ValueError
    return int(_SEVERITIES.get(value, value))
