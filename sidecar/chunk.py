"""`Chunk`, the batch of records that every layer passes on, and helpers for masks and single values."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgpack

from sidecar.kernel import Chunk, conventions
from sidecar.kernel.types import BIG_INTEGER, Bounds, Origin, Path, Record
from sidecar.times import SECOND, instant_ns, iso_time

__all__ = ["SECOND", "Chunk", "Origin", "Record", "instant_ns"]

EMPTY = Chunk()
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)  # raised by decoding an unusual value

OURS = Bounds(size_bytes=2**40, records=2**31, depth=192)  # limits for data that the sidecar itself wrote

_FLIP = bytes.maketrans(b"\0\1", b"\1\0")


class Packed(NamedTuple):
    """Records in a protocol's own form. Payloads with the same tag can be concatenated, unless one is `whole`."""

    payload: bytes
    records: int
    whole: bool = False
    has_metadata: bool = False  # Fluent Bit's, which must become fields for a next hop that does not read it


class Codec(Protocol):
    """How a relay's output is packed. It reuses the original bytes of records that no rule has edited."""

    def pack(self, chunk: Chunk) -> Packed: ...

    def unpack(self, payload: bytes, tag: bytes) -> Chunk: ...


def rewritten(chunk: Chunk, flags: int, rewrite: Callable[[Record], Record]) -> Chunk:
    """Pass the records with any of these flags through `rewrite`."""
    if 1 not in chunk.flagged(flags):
        return chunk
    return Chunk([rewrite(record) if record.flags & flags else record for record in chunk.records()])


def write_flat(chunk: Chunk, path: Path, values: Sequence[bytes | None], like: Chunk) -> Chunk:
    """As `Chunk.write`, but where `path` finds a flat key in a record of `like`, its value goes to that key."""
    for flat, mask in like.flat_paths(path):
        chunk, _ = chunk.write(flat, [value if is_flat else None for value, is_flat in zip(values, mask, strict=True)])
        values = [None if is_flat else value for value, is_flat in zip(values, mask, strict=True)]
    return chunk.write(path, values)[0]


def sources(chunk: Chunk) -> bytes:
    return b"".join(run for _, run in chunk.runs())


def inverted(mask: bytes) -> bytes:
    return mask.translate(_FLIP)


def both(left: bytes, right: bytes) -> bytes:
    return (int.from_bytes(left) & int.from_bytes(right)).to_bytes(len(left))


def either(left: bytes, right: bytes) -> bytes:
    return (int.from_bytes(left) | int.from_bytes(right)).to_bytes(len(left))


def selector(*verdicts: int) -> bytes:
    """Return a `bytes.translate` table that maps these verdicts to 1, and all others to 0."""
    return bytes(code in verdicts for code in range(256))


def unpack(value: bytes) -> Any:
    """Decode msgpack. Invalid UTF-8 becomes surrogates, which `pack` turns back into the same bytes."""
    return msgpack.unpackb(value, strict_map_key=False, unicode_errors="surrogateescape")


def pack(value: object) -> bytes:
    """The buffer grows as needed. By default it would start at 256 KiB, which takes longer than the packing."""
    return bytes(msgpack.Packer(unicode_errors="surrogateescape", buf_size=256).pack(value))


def raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def pack_text(text: bytes) -> bytes:
    if len(text) < 32:  # making a packer would take longer than all else that an acknowledgement needs
        return bytes([0xA0 | len(text)]) + text
    return bytes(msgpack.Packer(use_bin_type=False, buf_size=len(text) + 16).pack(text))


def array_header(length: int) -> bytes:
    return bytes(msgpack.Packer(buf_size=16).pack_array_header(length))


def map_header(length: int) -> bytes:
    if length < 16:
        return bytes([0x80 | length])
    return bytes(msgpack.Packer(buf_size=16).pack_map_header(length))


def fields(record: Record) -> dict[Any, Any]:
    """Return every field that a path can reach. A field in the body hides one of the same name in the context."""
    return {**(unpack(record.origin.context) if record.origin.context else {}), **unpack(record.body)}


def jsonable(value: Any) -> Any:
    """Convert a decoded value for JSON. Bytes and times become strings. NaN and infinity become null."""
    match value:
        case dict():  # most keys and values are text, and a call for each would take most of the time
            return {
                key if type(key) is str else str(jsonable(key)): item if type(item) is str else jsonable(item)
                for key, item in value.items()
            }
        case list():
            return [jsonable(item) for item in value]
        case float() if not math.isfinite(value):
            return None
        case bytes():
            return value.decode(errors="surrogateescape")
        case msgpack.Timestamp() | msgpack.ExtType():
            if (time_ns := instant_ns(value)) is not None:
                return iso_time(time_ns)
            return int(value.data) if value.code == BIG_INTEGER else jsonable(value.data)
    return value


_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def to_json(value: object) -> bytes:
    """Encode as compact JSON. Invalid UTF-8 in the value is written unchanged."""
    return raw(_COMPACT.encode(jsonable(value)))


def json_line(record: Record) -> bytes:
    """Return the record's fields as a line of JSON, in valid UTF-8."""
    try:
        text = to_json(fields(record))
    except UNREADABLE:
        text = to_json({"unreadable": show(record.body, len(record.body))})
    return text.decode(errors="replace").encode() + b"\n"


def message_first(members: dict[Any, Any]) -> dict[Any, Any]:
    """Only the start of a record fits on a line, and a shipper's metadata could fill that."""
    return {name: members[name] for name in conventions.TEXT if name in members} | members


def show_sample(body: bytes) -> str:
    """Format a record for a list of samples."""
    try:
        return show(pack(message_first(unpack(body))))
    except UNREADABLE:
        return show(body)


def show(body: bytes, most: int = 400) -> str:
    """Format a record for display, in at most `most` characters."""
    try:
        text = to_json(unpack(body)).decode(errors="replace")
    except UNREADABLE:
        text = body.decode(errors="replace")
    return text if len(text) <= most else text[: most - 1] + "…"
