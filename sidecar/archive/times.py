"""Reading a log record's time as nanoseconds since the Unix epoch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

NS_PER_SECOND = 10**9
UNIT_NS = {"s": NS_PER_SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
LATEST_NS = 2**63 - 1
OUT_OF_RANGE = "is outside the years 1678 to 2261"

# From March 1973 on, a number is a time before 2262 in at most one unit.
_GUESSED_FROM_NS = 10**17
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]+)?")
_FRACTION = re.compile(r"(?:(?<=:[0-9]{2}:[0-9]{2})|(?<=[0-9]{6}))[.,]([0-9]+)")
_NAMED_UTC = re.compile(r" ?(UTC|GMT)$")


class BadTime(ValueError):
    """Completes a sentence about the time field. It never quotes the value, which is part of a record."""


@dataclass(frozen=True)
class TimeReader:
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
        # `datetime` stops at microseconds, which would make one time of two that differ further down.
        if fraction := _FRACTION.search(text):
            whole = text[: fraction.start()] + text[fraction.end() :]
            return _iso_ns(whole) + int(fraction[1][:9].ljust(9, "0"))
        return _iso_ns(text)


@lru_cache(maxsize=1024)
def _iso_ns(text: str) -> int:
    text = _NAMED_UTC.sub("", text.upper().replace("/", "-"))
    with suppress(ValueError):
        if "." not in text and "," not in text:  # `datetime` would read 22.15 as 0.15 seconds past 22:00.
            return _since_epoch_ns(datetime.fromisoformat(text))
    raise BadTime("is not an ISO 8601 time; give --time-format")


def _since_epoch_ns(moment: datetime) -> int:
    zoned = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (zoned - _EPOCH) // timedelta(microseconds=1) * 1000
