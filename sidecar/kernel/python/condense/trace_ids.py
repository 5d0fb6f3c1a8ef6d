"""The forms that a trace id takes."""

import re
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_HEX = re.compile(rb"(?:.*/)?(?:[0-9a-fA-F]{16})?([0-9a-fA-F]{16})", re.DOTALL)  # Google's have a path before them
_WITH_SPAN = re.compile(rb"(?:[0-9a-f]{2}-)?[0-9a-f]{16}([0-9a-f]{16})-[0-9a-f]{16}(?:-[0-9a-f]{2})?")
_BARE = re.compile(rb"[0-9a-f]{16}([0-9a-f]{16})")


class TraceId(NamedTuple):
    bits: int  # its last 64, or a hash of it
    is_sure: bool  # or else it only looks like one


def trace_id_of(text: bytes, has_key: bool) -> TraceId | None:
    """With no key, it takes a `traceparent`, a trace id joined to a span id, and as a guess 32 hex digits."""
    if found := _WITH_SPAN.fullmatch(text) or (_HEX.fullmatch(text) if has_key else None):
        found_id = TraceId(int(found[1], 16), True)
    elif has_key:
        found_id = TraceId(xxh3_64_intdigest(text) if re.search(rb"[1-9]", text) else 0, True)
    else:
        found_id = TraceId(int(found[1], 16) if (found := _BARE.fullmatch(text)) else 0, False)
    return found_id if found_id.bits else None
