"""Collects the values of each field from records that fit a layout."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from sidecar.errors import PeerError
from sidecar.kernel.python.records.chunk import KIND_INDEXES, Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.times import ext_time
from sidecar.kernel.types import ONLY_LAST
from sidecar.times import SECOND

_MAX_DEPTH = 32
_Place = tuple[bytes, ...]
_Known = dict[tuple[_Place, bytes, bytes], list[tuple[_Place, bytes]]]


class _MisfitError(Exception):
    pass


def _wanted(shape: Any, place: _Place, room: int) -> Iterator[tuple[_Place, int]]:
    if isinstance(shape, dict) and (room or not shape):
        for key, inner in shape.items():
            yield from _wanted(inner, (*place, key), room - 1)
    elif type(shape) is not int:
        raise ValueError("not a layout")
    elif shape:
        yield place, shape


def _is_ordinary(value: bytes, room: int) -> bool:
    """Whether all its keys are strings and all its exts are times, so that it is sure to decode."""
    kind = walk.kind_of(value)
    if kind < walk.ARRAY:
        return kind != walk.EXT or ((time := ext_time(value)) is not None and time[1] < SECOND)
    items = list(walk.items(value))
    has_odd_key = kind == walk.MAP and any(walk.kind_of(key) != walk.STR for key in items[::2])
    return room > 0 and not has_odd_key and all(_is_ordinary(item, room - 1) for item in items)


def _values(value: bytes, shape: Any, place: _Place, known: _Known) -> list[tuple[_Place, bytes]]:
    """The wanted values in this one. Most fields repeat from record to record, so `known` has the earlier results."""
    kind = walk.kind_of(value)
    if isinstance(shape, int):
        if not _is_ordinary(value, _MAX_DEPTH) or (shape and not shape >> KIND_INDEXES[kind] & 1):
            raise _MisfitError
        return [(place, value)] if shape else []
    if kind == walk.NIL:
        return []
    if kind != walk.MAP:
        raise _MisfitError
    found, unseen = [], dict(shape)
    for packed, item in walk.pairs(value):
        if (key := walk.text(packed)) is None or (inner := unseen.pop(key, None)) is None:
            raise _MisfitError
        if (values := known.get((place, key, item))) is None:
            values = known[place, key, item] = _values(item, inner, (*place, key), known)
        found += values
    return found


def gather(chunk: Chunk, indexes: Sequence[int], layout: bytes, max_bytes: int) -> tuple[int, bytes]:
    """Return how many of the first records at `indexes` fit the layout, and the values of each wanted field in them.

    The layout is a msgpack map, at most 32 levels deep, with all the fields that a record may have. Each has the
    layout of a nested map, which a record may also set to null; or 0, if it is not wanted; or a number with a bit for
    each of the `KINDS` that it may have. The values come as a msgpack array with an array for each wanted field.
    If the number also has `ONLY_LAST`, that array has only the last value that is not null.

    A record does not fit if it repeats a field, if it would take the values past `max_bytes`, or if a value in it has
    a key that is no string, an ext that is no time, or more than 32 levels.
    """
    bodies, shape = [chunk.record(index).body for index in indexes], msgpack.unpackb(layout, raw=True)
    wanted = dict(_wanted(shape, (), _MAX_DEPTH))
    columns: dict[_Place, list[bytes]] = {place: [] for place in wanted}
    count, known = 0, _Known()
    max_bytes = max(max_bytes, 0)
    with contextlib.suppress(_MisfitError, PeerError):
        for body in bodies:
            if body == b"\xc0" or walk.skip(body, 0) != len(body):
                break
            values = _values(body, shape, (), known)
            if (max_bytes := max_bytes - sum(len(value) for _, value in values)) < 0:
                break
            for place, value in values:
                columns[place].append(value)
            count += 1
    for place, kinds in wanted.items():
        if kinds & ONLY_LAST:
            columns[place] = [value for value in columns[place] if value != b"\xc0"][-1:]
    arrays = (walk.header(walk.ARRAY, len(column)) + b"".join(column) for column in columns.values())
    return count, walk.header(walk.ARRAY, len(columns)) + b"".join(arrays)
