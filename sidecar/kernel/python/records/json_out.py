"""Writes msgpack values as compact JSON, for the values that have one obvious spelling."""

import json
import math
from typing import Any

import msgpack

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import paths
from sidecar.kernel.types import Path

_MAX_DEPTH = 32
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def _jsonable(value: Any, room: int) -> Any:
    """Maps come as tuples of pairs. Raises ValueError for a value that `read_texts` leaves out."""
    if type(value) is str:
        return value
    if isinstance(value, msgpack.ExtType | msgpack.Timestamp) or (isinstance(value, list | tuple) and not room):
        raise ValueError
    if isinstance(value, tuple):
        members = {key: _jsonable(item, room - 1) for key, item in value if type(key) is str}
        if len(members) < len(value):
            raise ValueError
        return members
    if isinstance(value, list):
        return [_jsonable(item, room - 1) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: bytes) -> bytes | None:
    try:
        decoded = msgpack.unpackb(
            value, object_pairs_hook=tuple, strict_map_key=False, unicode_errors="surrogateescape"
        )
        jsonable = _jsonable(decoded, _MAX_DEPTH)
    except ValueError:
        return None
    return (jsonable if isinstance(jsonable, str) else _COMPACT.encode(jsonable)).encode(errors="surrogateescape")


def read_texts(chunk: Chunk, path: Path) -> list[bytes | None]:
    """Each record's value at `path` as text: the bytes of a string or a binary, or else compact JSON.

    It is None where there is no value, and for one that has an ext, a key that is repeated or is no string, or more
    than 32 levels. NaN and infinity become null.
    """
    records = chunk.records()
    strings = zip(records, paths.decode_texts(records, path) if path else [b""] * len(records), strict=True)
    return [string or _text(paths.read(record, path) or b"") for record, string in strings]
