"""Reads and writes times, which the program keeps as nanoseconds since 1970. A time with no zone is in UTC.

Rules must accept any record, so `number_ns` and `text_ns` take their best guess or return None.
`sidecar archive` deletes rows according to their time, so its `TimeReader` refuses whatever is ambiguous.
The compiled kernel has its own copy of `number_ns` and `text_ns`, in native/src/values/times.rs.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

import msgpack

SECOND = 10**9
UNIT_NS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
LATEST_NS = 2**63 - 1
OUT_OF_RANGE = "is outside the years 1678 to 2261"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_GUESSED_FROM_NS = 10**17  # From March 1973 on, at most one unit makes a number a time before 2262.

_ISO_DATE = re.compile(
    rb"\[?(?P<year>\d{4})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[Tt ](?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
    rb"(?:[.,](?P<fraction>\d+))?"
    rb"(?: ?(?P<sign>[+-])(?P<zone_hours>\d\d)(?::?(?P<zone_minutes>\d\d))?(?!\d))?"
)
_DECIMAL = re.compile(rb"(\d{1,19})(?:\.(\d+))?")
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]+)?")
_FRACTION = re.compile(r"(?:(?<=:[0-9]{2}:[0-9]{2})|(?<=[0-9]{6}))[.,]([0-9]+)")
_NAMED_UTC = re.compile(r" ?(UTC|GMT)$")


def fitting(time_ns: int) -> int | None:
    """Returns None for a time that does not fit in 64 bits."""
    return time_ns if abs(time_ns) <= LATEST_NS else None


def number_ns(amount: int | float, unit_ns: int | None = None) -> int | None:
    """Reads a count of units since 1970. If no unit is given, the size of the number decides it."""
    if not math.isfinite(amount):
        return None
    whole, unit_ns = math.floor(amount), unit_ns or _likely_unit_ns(amount)
    return fitting(whole * unit_ns + math.floor((amount - whole) * unit_ns + 0.5))


def text_ns(text: bytes) -> int | None:
    """Reads a decimal number, or text that starts with an ISO date."""
    if decimal := _DECIMAL.fullmatch(text):
        unit_ns = _likely_unit_ns(int(decimal[1]))
        return fitting(int(decimal[1]) * unit_ns + _fraction_ns(decimal[2]) * unit_ns // SECOND)
    if not (date := _ISO_DATE.match(text)):
        return None
    year, month, day, hour, minute, second = map(int, date.group("year", "month", "day", "hour", "minute", "second"))
    try:
        time_ns = _since_epoch_ns(datetime(year, month, day, hour, minute, second))
    except ValueError:
        return None
    offset_ns = (int(date["zone_hours"] or 0) * 60 + int(date["zone_minutes"] or 0)) * 60 * SECOND
    return fitting(time_ns + _fraction_ns(date["fraction"]) + (offset_ns if date["sign"] == b"-" else -offset_ns))


def instant_ns(value: object) -> int | None:
    """The time in a decoded msgpack timestamp or Fluent EventTime."""
    if isinstance(value, msgpack.Timestamp):
        return int(value.to_unix_nano())
    if isinstance(value, msgpack.ExtType) and value.code == 0 and len(value.data) == 8:
        return int.from_bytes(value.data[:4]) * SECOND + int.from_bytes(value.data[4:])
    return None


class BadTime(ValueError):
    """The message continues "the time field ...". It never quotes the value, because that is part of a record."""


@dataclass(frozen=True)
class TimeReader:
    """Reads a time exactly, or raises BadTime. `unit` and `pattern` come from --time-unit and --time-format."""

    unit: str | None = None
    pattern: str | None = None

    def read(self, value: object) -> int:
        if isinstance(value, str) or (self.pattern and isinstance(value, int)):
            time_ns = self._from_text(str(value).strip())
        elif isinstance(value, int | Decimal) and not isinstance(value, bool):
            time_ns = int(value * self.unit_ns(value))
        elif isinstance(value, float):
            return self.read(Decimal(repr(value)))
        else:
            raise BadTime("is missing" if value is None else "is neither text nor a number")
        if abs(time_ns) > LATEST_NS:
            raise BadTime(OUT_OF_RANGE)
        return time_ns

    def unit_ns(self, number: int | Decimal) -> int:
        if isinstance(number, Decimal) and not (number.is_finite() and number.adjusted() < 20):
            raise BadTime(OUT_OF_RANGE)
        if self.unit:
            return UNIT_NS[self.unit]
        for unit_ns in UNIT_NS.values():
            if _GUESSED_FROM_NS <= number * unit_ns <= LATEST_NS:
                return unit_ns
        raise BadTime("is a number whose unit is not clear; give --time-unit")

    def _from_text(self, text: str) -> int:
        if self.pattern:
            try:
                return _since_epoch_ns(datetime.strptime(text, self.pattern))
            except (ValueError, re.error):
                raise BadTime("does not fit --time-format") from None
        if _NUMBER.fullmatch(text):
            return self.read(Decimal(text))
        # `datetime` keeps only microseconds, so the fraction is read separately.
        if fraction := _FRACTION.search(text):
            whole = text[: fraction.start()] + text[fraction.end() :]
            return _iso_ns(whole) + _fraction_ns(fraction[1].encode())
        return _iso_ns(text)


@lru_cache(maxsize=1024)
def _iso_ns(text: str) -> int:
    text = _NAMED_UTC.sub("", text.upper().replace("/", "-"))
    with suppress(ValueError):
        if "." not in text and "," not in text:  # `datetime` would read 22.15 as 0.15 seconds past 22:00.
            return _since_epoch_ns(datetime.fromisoformat(text))
    raise BadTime("is not an ISO 8601 time; give --time-format")


def _likely_unit_ns(amount: int | float) -> int:
    """Picks the largest unit, from seconds down to nanoseconds, that gives a date before about the year 5000."""
    return next((SECOND // 1000**n for n in range(3) if abs(amount) < 10**11 * 1000**n), 1)


def _fraction_ns(digits: bytes | None) -> int:
    return int((digits or b"")[:9].ljust(9, b"0"))


def _since_epoch_ns(moment: datetime) -> int:
    zoned = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (zoned - _EPOCH) // timedelta(microseconds=1) * 1000


def rfc3339(time_ns: int, timespec: str) -> str:
    return (_EPOCH + timedelta(microseconds=time_ns // 1000)).isoformat(timespec=timespec).replace("+00:00", "Z")


def iso_time(time_ns: int) -> str:
    """As `rfc3339`, with as many decimals as the time needs: 3, 6 or 9."""
    decimals = f"{time_ns % SECOND:09}".removesuffix("000").removesuffix("000")
    return rfc3339(time_ns, "seconds").replace("Z", f".{decimals}Z")
