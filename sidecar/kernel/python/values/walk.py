"""Finds where msgpack values start and end. Values stay as bytes, so odd widths and invalid UTF-8 are preserved."""

import contextlib
import io
import struct
from collections.abc import Iterable, Iterator

import msgpack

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
_CONTAINERS = bytes(byte in _HEADS and _HEADS[byte][0] >= ARRAY for byte in range(256))
_LARGEST_EXT = b"\xc9\xff\xff\xff\xff"  # msgpack's Unpacker overflows on this header, and reads the value as empty


def head(data: bytes, at: int) -> tuple[int, int, int]:
    """Return the value's kind, its length (in items for a container, else in bytes), and where its content starts."""
    if at < len(data):
        if data[at] == 0xC1:
            raise PeerError(f"offset {at}: byte 0xc1 is not msgpack")
        kind, width, length = _HEADS[data[at]]
        start = at + 1 + width
        if width:
            length += int.from_bytes(data[at + 1 : start])
        if start + (length if kind < ARRAY else 0) <= len(data):
            return kind, length, start
    raise PeerError(f"offset {at}: the data ends inside a value")


def ends(data: bytes, at: int) -> Iterator[int]:
    """Yield where each value from `at` onwards ends. Stop at the first one that msgpack cannot skip."""
    stream = io.BytesIO(data)
    stream.seek(at)
    unpacker = msgpack.Unpacker(stream, read_size=4096)
    with contextlib.suppress(msgpack.UnpackException):
        while True:
            unpacker.skip()
            yield at + unpacker.tell()


def is_shallow(values: bytes, count: int, depth: int) -> bool:
    """Check quickly that `count` values are valid and nest at most `depth` deep. They may be even if this fails.

    msgpack refuses to nest past 1,024 levels, so wrapping the values in arrays leaves them only `depth` levels.
    """
    return _LARGEST_EXT not in values and any(ends(b"\x91" * (1024 - depth) + header(ARRAY, count) + values, 0))


def skip(data: bytes, at: int) -> int:
    """Return where the value at `at` ends."""
    end = next(ends(data, at), 0)
    return end if end and data.find(_LARGEST_EXT, at, end) < 0 else _skip_slowly(data, at, None)


def skip_within(data: bytes, at: int, depth: int) -> int:
    """Like `skip`, but raise LimitError if containers nest more than `depth` deep."""
    end = next(ends(data, at), 0)
    value = data[at:end]  # It cannot nest deeper than its number of bytes that look like a container's header.
    shallow = value.translate(_CONTAINERS).count(1) <= depth and _LARGEST_EXT not in value
    return end if end and (shallow or is_shallow(value, 1, depth)) else _skip_slowly(data, at, depth)


def _values_inside(kind: int, length: int) -> int:
    if kind == MAP:
        return 2 * length
    return length if kind == ARRAY else 0


def _skip_slowly(data: bytes, at: int, depth: int | None) -> int:
    """Read one header at a time, because msgpack reports neither a value's depth nor the offset of an error."""
    pending = [1]  # how many values are left in each open container
    while pending:
        kind, length, start = head(data, at)
        pending[-1] -= 1
        if kind >= ARRAY and depth is not None:
            if len(pending) > depth:
                raise LimitError(f"offset {at}: nested deeper than limits.depth ({depth})")
            pending.append(0)
        pending[-1] += _values_inside(kind, length)
        at = start + length if kind < ARRAY else start
        while pending and not pending[-1]:
            pending.pop()
    return at


def items(value: bytes) -> Iterator[bytes]:
    """Yield the elements of an array, or the keys and values of a map in turn."""
    kind, length, at = head(value, 0)
    found = ends(value, at)
    for _ in range(_values_inside(kind, length)):
        start, at = at, next(found, 0) or skip(value, at)
        yield value[start:at]


def pairs(value: bytes) -> list[tuple[bytes, bytes]]:
    flat = items(value)
    return list(zip(flat, flat, strict=True))


def kind_of(value: bytes) -> int:
    return _HEADS[value[0]][0]


def payload(value: bytes) -> bytes:
    """Return the bytes of a str or a bin. For an ext, the first byte is its type."""
    return value[1 + _HEADS[value[0]][1] :]


def text(value: bytes | None) -> bytes | None:
    if not value:
        return None
    kind, width, _ = _HEADS[value[0]]
    return value[1 + width :] if kind == STR else None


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


def pack_members(members: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Make a map of names, and of values that are msgpack already."""
    packed = [pack_text(name) + value for name, value in members]
    return header(MAP, len(packed)) + b"".join(packed)


class Splitter:
    """Finds where values end in a stream. It reads each byte once, however the stream is cut."""

    def __init__(self) -> None:
        self._pending = 0  # how many more values the unfinished top-level value needs
        self._skipping = 0  # how many more bytes an unfinished scalar needs
        self._head = b""  # the start of a header that was split between two pieces
        self.broken = False  # set at a byte that is not msgpack; nothing after that byte is read

    def feed(self, data: bytes) -> int:
        """Return the offset in `data` where the last complete top-level value ends, or 0 if none ends there."""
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
            self._pending = max(self._pending - 1, 0) + _values_inside(kind, length)
            if not self._pending and at <= len(data):
                complete = at - carried
        self._skipping = max(at - len(data), 0)
        return complete

    @property
    def missing_bytes(self) -> int:
        """The fewest bytes that could complete the open value, so that an oversized one is refused at its header."""
        return self._skipping + self._pending
