"""The canonical encoding by which keys are compared. It must not change: stored and shared digests depend on it."""

import math
import struct
from collections.abc import Sequence

from sidecar.kernel.python.text.masks import Masks
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import Path

ABSENT, NULL = b"a", b"n"
_SIZED = struct.Struct("<cI")


def sized(mark: bytes, raw: bytes) -> bytes:
    return _SIZED.pack(mark, len(raw)) + raw


def _below(ignore: Sequence[Path], step: bytes | int | None) -> list[Path]:
    return [path[1:] for path in ignore if path[0] == step and step is not None]


def masks_of_field(masks: Masks | None, name: object, value: bytes) -> Masks | None:
    is_severity = masks and isinstance(name, bytes) and masks.is_severity(name, walk.text(value) or b"")
    return None if is_severity else masks


def canonical(value: bytes, ignore: Sequence[Path] = (), masks: Masks | None = None) -> bytes:
    """Encode equal values alike: widths and key order are ignored, 1 equals 1.0, and a repeated key's last use wins."""
    match walk.kind_of(value):
        case walk.STR:
            return sized(b"s", masks.apply(walk.payload(value)) if masks else walk.payload(value))
        case walk.NIL:
            return NULL
        case walk.BOOL:
            return b"t" if value == b"\xc3" else b"f"
        case walk.INT | walk.FLOAT:
            amount = walk.number(value)
            if -(2**63) <= amount < 2**64 and amount == int(amount):
                return b"i" + int(amount).to_bytes(16, "little", signed=True)
            return b"?" if math.isnan(amount) else b"d" + struct.pack("<d", amount)
        case walk.BIN:
            return sized(b"b", walk.payload(value))
        case walk.EXT:
            return sized(b"e", walk.payload(value))
        case walk.ARRAY:
            parts = [
                ABSENT if () in (below := _below(ignore, index)) else canonical(item, below, masks)
                for index, item in enumerate(walk.items(value))
            ]
            return b"[" + b"".join(parts) + b"]"
    members = {
        canonical(key): canonical(item, below, masks and masks_of_field(masks, name, item))
        for key, name, item in ((key, walk.text(key), item) for key, item in walk.pairs(value))
        if () not in (below := _below(ignore, name))
    }
    return b"{" + b"".join(key + members[key] for key in sorted(members)) + b"}"
