"""Compares numbers, and strings that hold a number."""

import re

from sidecar.kernel.python.values import walk
from sidecar.kernel.types import ABOVE, BELOW, BIG_INTEGER, EQUAL, UNORDERED

_WHOLE = re.compile(rb"[+-]?[0-9]{1,30}")  # these compare exactly, and longer ones as floats
_DECIMAL = re.compile(rb"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def amount(value: bytes | None) -> int | float | None:
    if not value:
        return None
    kind = walk.kind_of(value)
    if kind in (walk.INT, walk.FLOAT):
        return walk.number(value)
    if kind in (walk.STR, walk.BIN):
        digits = walk.payload(value).strip(b" \t\r\n")
    elif kind == walk.EXT and walk.payload(value)[0] == BIG_INTEGER:
        digits = walk.payload(value)[1:]
    else:
        return None
    return int(digits) if _WHOLE.fullmatch(digits) else float(digits) if _DECIMAL.fullmatch(digits) else None


def order(left: float | None, right: float | None) -> int:
    if left is None or right is None:
        return UNORDERED
    return BELOW if left < right else ABOVE if left > right else EQUAL if left == right else UNORDERED
