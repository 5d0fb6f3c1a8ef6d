"""Reads the chunks of `Process`. They hold entries or bare maps, either concatenated or in one array."""

from typing import NamedTuple

from sidecar import kernel
from sidecar.chunk import Chunk, array_header
from sidecar.errors import LimitError, PeerError
from sidecar.kernel.types import Bounds, Shape
from sidecar.wire.compression import too_large


def array_at(data: bytes, at: int) -> tuple[int, int] | None:
    """If a msgpack array starts at `at`, returns its length and the offset of its first element."""
    first = data[at] if at < len(data) else 0
    if first >> 4 == 9:
        return first & 15, at + 1
    start = at + {0xDC: 3, 0xDD: 5}.get(first, len(data) + 1)
    return (int.from_bytes(data[at + 1 : start]), start) if start <= len(data) else None


def is_map(data: bytes, at: int) -> bool:
    return at < len(data) and (data[at] >> 4 == 8 or data[at] in (0xDE, 0xDF))


def check_tag(tag: bytes, bounds: Bounds) -> bytes:
    if len(tag) > bounds.tag_bytes:
        raise LimitError(f"the tag is longer than limits.tag_length ({bounds.tag_bytes} bytes)")
    return tag


class Form(NamedTuple):
    shape: Shape
    in_array: bool

    def wrap(self, entries: bytes, count: int) -> bytes:
        return array_header(count) + entries if self.in_array else entries


def wrapping_array(data: bytes) -> tuple[int, int] | None:
    """Like `array_at`, but returns None if the first value is one `[time, record]` entry and not a list of records."""
    array = array_at(data, 0)
    if array is None or array[0] != 2 or is_map(data, array[1]):
        return array
    return array if array_at(data, array[1]) and not is_map(data, kernel.skip(data, array[1])) else None


def read_chunk(data: bytes, tag: bytes, bounds: Bounds) -> tuple[Chunk, Form]:
    if len(data) > bounds.size_bytes:
        raise too_large(bounds.size_bytes)
    count, start = wrapping_array(data) or (None, 0)
    chunk, end = kernel.read_entries(data, start, count, check_tag(tag, bounds), bounds, True)
    if end < len(data):
        raise PeerError(f"offset {end}: more data follows the array of records")
    return chunk, Form("bare" if is_map(data, start) else "entries", count is not None)
