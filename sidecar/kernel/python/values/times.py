"""Takes times out of msgpack values. `sidecar.times` does the parsing."""

import struct

from sidecar.kernel.python.values.walk import EXT, FLOAT, INT, STR, kind_of, number, payload
from sidecar.times import SECOND, fitting, number_ns, text_ns

_SECONDS = range(-62_135_596_800, 253_402_300_800)  # the years 1 to 9999, which RFC 3339 can write


def ext_time(value: bytes) -> tuple[int, int] | None:
    """Returns the seconds and nanoseconds of a Fluent EventTime or a msgpack timestamp, or None for other values."""
    if kind_of(value) != EXT:
        return None
    kind, raw = payload(value)[0], payload(value)[1:]
    match kind, len(raw):
        case 0, 8:
            return int.from_bytes(raw[:4]), int.from_bytes(raw[4:])
        case 255, 4:
            return int.from_bytes(raw), 0
        case 255, 8:
            return int.from_bytes(raw) % 2**34, int.from_bytes(raw) >> 34
        case 255, 12:
            return struct.unpack(">q", raw[4:])[0], int.from_bytes(raw[:4])
    return None


def moment(value: bytes) -> int | None:
    """A timestamp in nanoseconds. It reaches further than 64 bits, to such values as Go's zero time."""
    parts = ext_time(value)
    return parts[0] * SECOND + parts[1] if parts and parts[0] + parts[1] // SECOND in _SECONDS else None


def entry_time(value: bytes) -> int | None:
    """Reads the time of a Forward entry, in which a number always means seconds."""
    if kind_of(value) in (INT, FLOAT):
        return number_ns(number(value), SECOND)
    parts = ext_time(value)
    return None if parts is None else fitting(parts[0] * SECOND + parts[1])


def field_time(value: bytes) -> int | None:
    """Reads the time in a field of a record, which may also be text or a number in any unit."""
    if kind_of(value) in (INT, FLOAT):
        return number_ns(number(value))
    return text_ns(payload(value)) if kind_of(value) == STR else entry_time(value)
