"""Times, as records spell them."""

import math
import re
import struct
from datetime import UTC, datetime, timedelta

from sidecar.kernel.python.walk import EXT, FLOAT, INT, STR, kind_of, number, payload

SECOND = 10**9
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE = re.compile(
    rb"\[?(\d{4})[-/](\d\d)[-/](\d\d)[Tt ](\d\d):(\d\d):(\d\d)(?:[.,](\d+))?(?: ?([+-])(\d\d)(?::?(\d\d))?(?!\d))?"
)
_DECIMAL = re.compile(rb"(\d{1,19})(?:\.(\d+))?")


def fitting(time_ns: int) -> int | None:
    """A time past what 64 bits hold counts as no time."""
    return time_ns if -(2**63) < time_ns < 2**63 else None


def _scaled(amount: int | float, unit_ns: int) -> int | None:
    if not math.isfinite(amount):
        return None
    whole = math.floor(amount)
    return fitting(whole * unit_ns + math.floor((amount - whole) * unit_ns + 0.5))


def _unit_ns(amount: int | float) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds: whichever gives a date before the year 5000."""
    return next((SECOND // 1000**n for n in range(3) if abs(amount) < 10**11 * 1000**n), 1)


def _nanos(fraction: bytes | None) -> int:
    return int((fraction or b"")[:9].ljust(9, b"0"))


def ext_time(value: bytes) -> tuple[int, int] | None:
    """The seconds and nanoseconds of Fluent's EventTime or msgpack's timestamp; None for any other value."""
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


def entry_time(value: bytes) -> int | None:
    """The time of an entry, where a number is always seconds."""
    if kind_of(value) in (INT, FLOAT):
        return _scaled(number(value), SECOND)
    parts = ext_time(value)
    return None if parts is None else fitting(parts[0] * SECOND + parts[1])


def field_time(value: bytes) -> int | None:
    """The time in a field: a number since 1970, or text that starts with an ISO date, in UTC unless it says not."""
    if kind_of(value) in (INT, FLOAT):
        return _scaled(number(value), _unit_ns(number(value)))
    if kind_of(value) != STR:
        return entry_time(value)
    if decimal := _DECIMAL.fullmatch(payload(value)):
        unit_ns = _unit_ns(int(decimal[1]))
        return fitting(int(decimal[1]) * unit_ns + _nanos(decimal[2]) * unit_ns // SECOND)
    if not (date := _DATE.match(payload(value))):
        return None
    year, month, day, hour, minute, second = map(int, date.groups()[:6])
    try:
        moment = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    offset = (int(date[9]) * 3600 + int(date[10] or 0) * 60) * (-1 if date[8] == b"-" else 1) if date[8] else 0
    return fitting(((moment - _EPOCH) // timedelta(seconds=1) - offset) * SECOND + _nanos(date[7]))


def rfc3339(time_ns: int, timespec: str) -> str:
    return (_EPOCH + timedelta(microseconds=time_ns // 1000)).isoformat(timespec=timespec).replace("+00:00", "Z")
