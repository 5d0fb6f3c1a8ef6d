"""Lines of text, and lines of JSON."""

import json
import re
from typing import Any, NoReturn

import msgpack

from sidecar.errors import LimitError
from sidecar.kernel.python import walk
from sidecar.kernel.python.chunk import Chunk
from sidecar.kernel.types import BIG_INTEGER, OPAQUE, Bounds, Origin, Record

_OVERLONG_NUMBER = re.compile(r"-?\d{4301}")  # the compiled kernel's JSON parser refuses numbers this long


def _integer(digits: str) -> Any:
    value = int(digits) if len(digits) <= 20 else 2**64
    return value if -(2**63) <= value < 2**64 else msgpack.ExtType(BIG_INTEGER, _bounded(digits).encode())


def _real(digits: str) -> float:
    return float(_bounded(digits))


def _bounded(digits: str) -> str:
    return _refuse(digits) if _OVERLONG_NUMBER.match(digits) else digits


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


class _RepeatedKeys(dict[str, Any]):
    """An object with a repeated key, which msgpack then packs with all its members."""

    def __init__(self, members: list[tuple[str, Any]]) -> None:
        self._members = members

    def __len__(self) -> int:
        return len(self._members)

    def items(self) -> Any:
        return self._members


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    return unique if len(unique) == len(members) else _RepeatedKeys(members)


_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_real, parse_constant=_refuse, object_pairs_hook=_object)


def from_json(line: bytes, depth: int) -> bytes:
    try:
        body: bytes = msgpack.packb(_DECODER.decode(line.decode()))
        walk.skip_within(body, 0, depth)
    except (ValueError, RecursionError, LimitError):
        return b""
    return body if walk.kind_of(body) == walk.MAP else b""


def read_lines(data: bytes, as_json: bool, tag: bytes, bounds: Bounds) -> Chunk:
    """A record for each line, whose position is the line's index. Its source always ends with a newline.

    Text reads as `{log: line}`, and a blank line is opaque. Under `as_json` a blank line is left out, and one that is
    not a JSON object within `bounds.depth` is opaque.
    """
    records, origin = [], Origin(tag)
    for index, line in enumerate(data.removesuffix(b"\n").split(b"\n") if data else []):
        blank = not line.strip(b" \t\r")
        if as_json and blank:
            continue
        if as_json:
            body = from_json(line, bounds.depth)
        else:
            body = b"" if blank else b"\x81\xa3log" + walk.pack_text(line.removesuffix(b"\r"))
        records.append(Record(body, None, line + b"\n", origin, index, 0 if body else OPAQUE))
    return Chunk(records)
