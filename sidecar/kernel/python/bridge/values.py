"""The members of flat records, and their values in protobuf."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from sidecar.errors import LimitError
from sidecar.kernel.python.formats.envelopes import pack_varint
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.times import entry_time, moment
from sidecar.kernel.types import BIG_INTEGER
from sidecar.times import SECOND

T = TypeVar("T")
Members = list[tuple[bytes, bytes]]  # names, and their values as msgpack

MAX_LEVELS = 28  # protobuf libraries read 100 nested messages, and each map takes three


def is_map(value: bytes) -> bool:
    return bool(value) and walk.kind_of(value) == walk.MAP


def content(value: bytes) -> bytes | None:
    """Fluentd sends text as a bin if it does not know the encoding, so a bin counts as text."""
    return walk.payload(value) if walk.kind_of(value) in (walk.STR, walk.BIN) else None


def integer(value: bytes) -> int | None:
    return int(walk.number(value)) if walk.kind_of(value) == walk.INT else None


def instant(value: bytes) -> int | None:
    return entry_time(value) if walk.kind_of(value) == walk.EXT else None


def pack_instant(time_ns: int) -> bytes:
    return struct.pack(">BBbiq", 0xC7, 12, -1, time_ns % SECOND, time_ns // SECOND)


def time_text(time_ns: int) -> bytes:
    second = datetime(1970, 1, 1) + timedelta(seconds=time_ns // SECOND)
    return b"%b.%09dZ" % (second.isoformat().encode(), time_ns % SECOND)


def _name(key: bytes) -> bytes:
    """Every protocol but Forward demands names in UTF-8."""
    if (text := content(key)) is not None:
        return text.decode(errors="replace").encode()
    return key.hex().encode() if (whole := integer(key)) is None else b"%d" % whole


def members(value: bytes) -> Members:
    """It is empty for anything but a map."""
    return [(_name(key), item) for key, item in walk.pairs(value)] if is_map(value) else []


def _distinct(found: Members) -> Iterator[tuple[bytes, bytes]]:
    """Receivers keep one value for each name, so a second `name` becomes `name_2`, and so on."""
    numbers: dict[bytes, int] = {}  # each name, with the last number that it was given
    for name, value in found:
        free, number = name, numbers.get(name, 1)
        while free in numbers:
            number += 1
            free = b"%b_%d" % (name, number)
        numbers[name], numbers[free] = number, 1
        yield free, value


def add(found: Members, name: bytes, value: bytes) -> None:
    """If the name is taken, it gets enough underscores before it to be free."""
    taken = [len(each) - len(name) for each, _ in found if each.lstrip(b"_") == name]
    found.append((b"_" * (max(taken) + 1 if 0 in taken else 0) + name, value))


def take(found: Members, names: Iterable[bytes], read: Callable[[bytes], T | None]) -> T | None:
    """Remove the first member that has the first of these names, and that `read` accepts."""
    for name in names:
        for index, (each, value) in enumerate(found):
            if each == name and (result := read(value)) is not None:
                del found[index]
                return result
    return None


def take_map(found: Members, name: bytes) -> bytes:
    return take(found, [name], lambda value: value if is_map(value) else None) or b""


def within(size_bytes: int, max_bytes: int) -> int:
    if size_bytes > max_bytes:
        raise LimitError("larger than to.max_size in the next hop's protocol")
    return size_bytes


def field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + pack_varint(len(data)) + data


def varint(number: int, value: int) -> bytes:
    return bytes([number << 3]) + pack_varint(value % 2**64)


def is_utf8(text: bytes) -> bool:
    return text.decode(errors="replace").encode() == text


@dataclass
class Values:
    """The field numbers of a protocol's Value message, and how it writes what the protocols do not share."""

    flag: int
    whole: int
    real: int
    array: int
    map: int
    binary: int
    null: bytes

    def text(self, text: bytes) -> bytes:
        raise NotImplementedError

    def time(self, time_ns: int) -> bytes:
        raise NotImplementedError

    def pairs(self, number: int, found: Members, levels: int = MAX_LEVELS) -> bytes:
        pairs = (field(1, name) + field(2, self.value(item, levels)) for name, item in _distinct(found))
        return b"".join(field(number, pair) for pair in pairs)

    def value(self, value: bytes, levels: int = MAX_LEVELS) -> bytes:
        """What nests more than `levels` deep stays msgpack, as bytes."""
        match walk.kind_of(value):
            case walk.NIL:
                return self.null
            case walk.BOOL:
                return varint(self.flag, value[0] & 1)
            case walk.INT:
                whole = int(walk.number(value))
                return varint(self.whole, whole) if whole < 2**63 else self.text(b"%d" % whole)
            case walk.FLOAT:
                real = walk.number(value)  # NaN would crash Vector's decoder
                return struct.pack("<Bd", self.real << 3 | 1, real) if real == real else self.text(b"NaN")
            case walk.STR | walk.BIN:
                return self.text(walk.payload(value))
            case walk.EXT if (time_ns := moment(value)) is not None:
                return self.time(time_ns)
            case walk.EXT if walk.payload(value)[0] == BIG_INTEGER:
                return self.text(walk.payload(value)[1:])
            case walk.MAP if levels:
                return field(self.map, self.pairs(1, members(value), levels - 1))
            case walk.ARRAY if levels:
                return field(self.array, b"".join(field(1, self.value(each, levels - 1)) for each in walk.items(value)))
        return field(self.binary, value)
