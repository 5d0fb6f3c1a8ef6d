"""A record's envelope: what its protocol sent with it, apart from its body."""

from collections.abc import Sequence

from sidecar.errors import PeerError
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import Envelope

_MAX_NESTING = 100  # as deep as protobuf's own libraries read
_MALFORMED = "not valid protobuf, or nested past its limit"
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value % 2**64, at + index + 1
    raise PeerError(_MALFORMED)


def pack_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + pack_varint(value >> 7)


def _content(message: bytes, at: int, wire_type: int) -> tuple[int, int]:
    """Return where the content of a field starts and ends. Its tag ends at `at`."""
    if wire_type == _BYTES:
        length, at = _varint(message, at)
    elif wire_type == _VARINT:
        length = _varint(message, at)[1] - at
    else:
        length = {_FIXED64: 8, _FIXED32: 4}.get(wire_type, -1)
    if not 0 <= length <= len(message) - at:
        raise PeerError(_MALFORMED)
    return at, at + length


def _without(message: bytes, paths: Sequence[tuple[int, ...]], nesting: int) -> bytes:
    out, at = list[bytes](), 0
    if nesting > _MAX_NESTING:
        raise PeerError(_MALFORMED)
    while at < len(message):
        tag, tag_end = _varint(message, at)
        if not 8 <= tag < 2**32:
            raise PeerError(_MALFORMED)
        start, end = _content(message, tag_end, tag & 7)
        below = [path[1:] for path in paths if path[:1] == (tag >> 3,)]
        if () in below:
            pass
        elif below and tag & 7 == _BYTES:
            inner = _without(message[start:end], below, nesting + 1)
            out += message[at:tag_end], pack_varint(len(inner)), inner
        else:
            out.append(message[at:end])
        at = end
    return b"".join(out)


def _before_record(entry: bytes) -> bytes:
    try:
        kind, length, first = walk.head(entry, 0)
        return entry[: walk.skip(entry, first)] if (kind, length) == (walk.ARRAY, 2) else b""
    except PeerError:
        return b""


def envelope_of(source: bytes, envelope: Envelope) -> bytes:
    """For a protobuf, the path `(2, 5)` drops field 5 inside each field 2.

    An enclosing field stays even if it becomes empty. A message that cannot be read raises PeerError.
    """
    if not isinstance(envelope, str):
        return _without(source, envelope, 0)
    return _before_record(source) if envelope == "entry" else b""
