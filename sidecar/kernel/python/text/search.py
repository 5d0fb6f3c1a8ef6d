"""Searches all the values of a record for a pattern."""

import contextlib
import math
from collections.abc import Iterator

from sidecar.errors import PeerError
from sidecar.kernel.python.text.masks import Pattern
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import BIG_INTEGER


def _scalars(body: bytes) -> Iterator[bytes]:
    """Yield each scalar that is not in a key, up to the first that cannot be read."""
    at, pending = 0, [(1, False)]  # how many values are left in each open container, and whether it is a map
    with contextlib.suppress(PeerError):
        while pending:
            left, is_map = pending.pop()
            if left > 1:
                pending.append((left - 1, is_map))
            if is_map:
                at = at + body[at] - 0x9F if b"\xa0" <= body[at : at + 1] <= b"\xbf" else walk.skip(body, at)
            kind, length, start = walk.head(body, at)
            if kind < walk.ARRAY:
                yield body[at : start + length]
                start += length
            elif length:
                pending.append((length, kind == walk.MAP))
            at = start


def _text(value: bytes) -> bytes | None:
    match walk.kind_of(value):
        case walk.STR | walk.BIN:
            return walk.payload(value)
        case walk.BOOL:
            return b"true" if value == b"\xc3" else b"false"
        case walk.INT | walk.FLOAT if math.isfinite(amount := walk.number(value)):
            return repr(amount).encode()
        case walk.EXT if walk.payload(value)[0] == BIG_INTEGER:
            return walk.payload(value)[1:]
    return None


def contains(body: bytes, pattern: Pattern) -> bool:
    return any(text is not None and pattern.found_in(text) for text in map(_text, _scalars(body)))
