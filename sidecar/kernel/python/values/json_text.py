"""Converts a JSON object to msgpack."""

import json
import re
from typing import Any, NoReturn

import msgpack

from sidecar.errors import LimitError
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import BIG_INTEGER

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
