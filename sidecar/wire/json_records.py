"""Reads the JSON of `Process`: an object on each line, one array of objects, or one object over several lines."""

import re
from itertools import islice

import msgspec

from sidecar import kernel
from sidecar.chunk import Chunk, pack
from sidecar.errors import LimitError, PeerError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.text import without_bom
from sidecar.wire.compression import too_large
from sidecar.wire.shapes import array_at, check_tag

_FILLED_LINE = re.compile(rb"(?m)^[ \t\r]*+[^\n]")
_ARRAY = re.compile(rb"[ \t\r\n]*+\[")
_LINE_BREAKS = b"\r\n"
_SLICE_RECORDS = 4096


def read_json(data: bytes, tag: bytes, bounds: Bounds) -> tuple[Chunk, Chunk]:
    """The records twice: as bare maps for the rules, and with the lines that they came as."""
    if len(data) > bounds.size_bytes:
        raise too_large(bounds.size_bytes)
    check_tag(tag, bounds)
    data = without_bom(data)
    if is_array := bool(_ARRAY.match(data)):
        data = _array_as_lines(data, bounds)
    elif data.count(b"\n") >= bounds.records:  # the kernel would read them all first
        _check_count(sum(1 for _ in islice(_FILLED_LINE.finditer(data), bounds.records + 1)), bounds)
    lines = kernel.read_lines(data, True, tag, bounds)
    if (bad := lines.flagged(OPAQUE).find(1)) >= 0:
        record = lines.record(bad)
        cause = None if is_array else _syntax_error(data)
        if cause and record.source.strip() == b"{" and not bad:  # it is indented, so its first line is not the fault
            raise _not_json("`json`", cause)
        lines = Chunk() if is_array or cause else _as_one_line(data, tag, bounds)
        if not lines or 1 in lines.flagged(OPAQUE):
            place = f"{'item' if is_array else 'line'} {record.position + 1}"
            raise _fault(place, lines.record(0).source if lines else record.source, bounds)
    # A slice at a time, because a Python object for every record would take several times the chunk's memory.
    pieces = (lines.slice(at, min(at + _SLICE_RECORDS, len(lines))) for at in range(0, len(lines), _SLICE_RECORDS))
    maps = b"".join(b"".join(filter(None, piece.read(()))) for piece in pieces)
    return kernel.read_entries(maps, 0, None, tag, bounds, True)[0], lines


def _as_one_line(data: bytes, tag: bytes, bounds: Bounds) -> Chunk:
    return kernel.read_lines(data.translate(None, _LINE_BREAKS), True, tag, bounds)


def _check_count(count: int, bounds: Bounds) -> None:
    if count > bounds.records:
        raise LimitError(f"more records than limits.chunk_records ({bounds.records})")


def _syntax_error(data: bytes) -> str | None:
    """The reader's words, which quote none of the data."""
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        return str(error).removeprefix("JSON is malformed: ").replace("Input data was truncated", "it ends too soon")
    except RecursionError:
        return "it is nested deeper than limits.depth"
    return None


def _array_as_lines(data: bytes, bounds: Bounds) -> bytes:
    if cause := _syntax_error(data):
        raise PeerError(f"`json` starts as an array, but is not one JSON array: {cause}")
    data = data.translate(None, _LINE_BREAKS)  # in valid JSON they are only spacing
    if data.count(b",") >= bounds.records:  # count the items before making an object for each
        whole = kernel.read_lines(b'{"":%b}' % data, True, b"", bounds._replace(depth=bounds.depth + 2))
        if not (array := array_at(whole.record(0).body, len(pack({"": None})) - 1)):
            raise _fault("an item", data, bounds)
        _check_count(array[0], bounds)
    lines = bytearray()
    for item in msgspec.json.decode(data, type=list[msgspec.Raw]):
        lines += item
        lines += b"\n"
    return bytes(lines)


def _not_json(what: str, cause: str) -> PeerError:
    return PeerError(f"{what} is not JSON: {cause}; send an object on each line, or one array of them")


def _fault(place: str, text: bytes, bounds: Bounds) -> PeerError:
    if cause := _syntax_error(text):
        return _not_json(f"{place} of `json`", cause)
    if place != "an item" and not text.lstrip().startswith(b"{"):
        return PeerError(f"{place} of `json` is not an object")
    return LimitError(
        f"{place} of `json` is nested deeper than limits.depth ({bounds.depth}), or has a number of over 4,300 digits"
    )
