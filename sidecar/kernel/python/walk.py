"""Finding the way through msgpack without decoding it, so that odd widths, repeated keys and stray bytes survive."""

import struct
from collections.abc import Iterator

from sidecar.errors import LimitError, PeerError

NIL, BOOL, INT, FLOAT, STR, BIN, EXT, ARRAY, MAP = range(9)

# First byte -> kind, width of the length that follows it, and what to add to that length.
_HEADS: dict[int, tuple[int, int, int]] = {
    **dict.fromkeys([*range(0x80), *range(0xE0, 0x100)], (INT, 0, 0)),
    **{0x80 + n: (MAP, 0, n) for n in range(16)},
    **{0x90 + n: (ARRAY, 0, n) for n in range(16)},
    **{0xA0 + n: (STR, 0, n) for n in range(32)},
    0xC0: (NIL, 0, 0),
    0xC2: (BOOL, 0, 0),
    0xC3: (BOOL, 0, 0),
    0xCA: (FLOAT, 0, 4),
    0xCB: (FLOAT, 0, 8),
    **{0xC4 + n: (BIN, 1 << n, 0) for n in range(3)},
    **{0xC7 + n: (EXT, 1 << n, 1) for n in range(3)},
    **{0xCC + n: (INT, 0, 1 << n % 4) for n in range(8)},
    **{0xD4 + n: (EXT, 0, 1 + (1 << n)) for n in range(5)},
    **{0xD9 + n: (STR, 1 << n, 0) for n in range(3)},
    **{0xDC + n: (ARRAY, 2 << n, 0) for n in range(2)},
    **{0xDE + n: (MAP, 2 << n, 0) for n in range(2)},
}


def _cut_short(offset: int) -> PeerError:
    return PeerError(f"offset {offset}: the data ends inside a value")


def _unused_byte(offset: int) -> PeerError:
    return PeerError(f"offset {offset}: byte 0xc1 is not msgpack")


def head(data: bytes, at: int) -> tuple[int, int, int]:
    """The kind of the value at `at`, its length in items (containers) or bytes (the rest), and where those start."""
    if at >= len(data):
        raise _cut_short(at)
    if data[at] == 0xC1:
        raise _unused_byte(at)
    kind, width, length = _HEADS[data[at]]
    start = at + 1 + width
    if width:
        length += int.from_bytes(data[at + 1 : start])
    if start + (length if kind < ARRAY else 0) > len(data):
        raise _cut_short(at)
    return kind, length, start


def skip(data: bytes, at: int) -> int:
    """Where the value at `at` ends."""
    pending = 1
    while pending:
        kind, length, at = head(data, at)
        pending -= 1
        if kind < ARRAY:
            at += length
        else:
            pending += length * 2 if kind == MAP else length
    return at


def skip_within(data: bytes, at: int, depth: int) -> int:
    """As `skip`, refusing containers nested more than `depth` deep."""
    pending, outer = 1, list[int]()
    while pending or outer:
        if not pending:
            pending = outer.pop()
            continue
        kind, length, start = head(data, at)
        pending -= 1
        if kind < ARRAY:
            at = start + length
        elif len(outer) >= depth:
            raise LimitError(f"offset {at}: nested deeper than limits.depth ({depth})")
        else:
            outer.append(pending)
            at, pending = start, length * 2 if kind == MAP else length
    return at


def items(value: bytes) -> Iterator[bytes]:
    """The elements of an array, or the keys and values of a map in turn."""
    kind, length, at = head(value, 0)
    for _ in range(length * 2 if kind == MAP else length):
        start, at = at, skip(value, at)
        yield value[start:at]


def pairs(value: bytes) -> list[tuple[bytes, bytes]]:
    flat = items(value)
    return list(zip(flat, flat, strict=True))


def kind_of(value: bytes) -> int:
    return _HEADS[value[0]][0]


def payload(value: bytes) -> bytes:
    """The bytes of a str or bin; for an ext, its type and then its bytes."""
    return value[head(value, 0)[2] :]


def text(value: bytes | None) -> bytes | None:
    return payload(value) if value and kind_of(value) == STR else None


def number(value: bytes) -> int | float:
    if kind_of(value) == FLOAT:
        return float(struct.unpack(">f" if len(value) == 5 else ">d", value[1:])[0])
    return int.from_bytes(value[1:] or value, signed=not 0xCC <= value[0] <= 0xCF)


def header(kind: int, length: int) -> bytes:
    """The shortest header for a str, an array or a map."""
    small, fix, wide = {STR: (32, 0xA0, 0xDA), ARRAY: (16, 0x90, 0xDC), MAP: (16, 0x80, 0xDE)}[kind]
    if length < small:
        return bytes([fix + length])
    if kind == STR and length < 256:
        return bytes([0xD9, length])
    return struct.pack(">BH", wide, length) if length < 65536 else struct.pack(">BI", wide + 1, length)


def pack_text(raw: bytes) -> bytes:
    return header(STR, len(raw)) + raw


class Splitter:
    """Finds where values end in a stream. It reads each byte once, however the stream is cut."""

    def __init__(self) -> None:
        self._pending = 0  # values still owed to the open top-level value
        self._skipping = 0  # bytes still owed to a scalar
        self._head = b""  # a header that the last piece cut
        self.broken = False  # it met a byte that is not msgpack, and reads no further

    def feed(self, data: bytes) -> int:
        """How many bytes of `data` lead up to the end of the last top-level value that it completes; 0 if none."""
        carried = len(self._head)
        data, self._head = self._head + data, b""
        at, complete = self._skipping, 0
        if at and at <= len(data) and not self._pending:
            complete = at
        while at < len(data) and not self.broken:
            if data[at] == 0xC1:
                self.broken = True
                break
            kind, width, length = _HEADS[data[at]]
            if at + 1 + width > len(data):
                self._head, at = data[at:], len(data)
                break
            length += int.from_bytes(data[at + 1 : at + 1 + width])
            at += 1 + width + (length if kind < ARRAY else 0)
            self._pending = max(self._pending - 1, 0) + (0 if kind < ARRAY else length * 2 if kind == MAP else length)
            if not self._pending and at <= len(data):
                complete = at - carried
        self._skipping = max(at - len(data), 0)
        return complete

    @property
    def owed(self) -> int:
        """The fewest bytes that could complete the open value, so that an oversized one is refused at its header."""
        return self._skipping + self._pending
