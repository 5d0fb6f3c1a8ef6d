"""Turns the dates that a form finds into times, and settles what a date leaves unsaid from the dates around it."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from functools import lru_cache

from sidecar.offline.clock.forms import MONTHS, SHARED_ZONES, ZONE_MINUTES, Form
from sidecar.times import SECOND, fitting, text_ns

_DAY_SECONDS, _EPOCH_DAY = 86_400, date(1970, 1, 1).toordinal()
_ZONE_SECONDS = 14 * 3600  # a local time can be this far ahead of UTC
_ABSURD_DAYS = 3650  # an order that spreads neighbouring records this much further than another is wrong
_OFFSET = re.compile(rb"([+-])(\d\d?):?(\d\d)?$")
_DIRECTIVES = {"d": "%d", "m": "%m", "y": "%y"}

Numbers = tuple[bytes, ...]


def _day(year: int, month: int, day: int) -> int | None:
    """Counts the days since 1970."""
    try:
        return date(year, month, day).toordinal() - _EPOCH_DAY if 1678 <= year <= 2261 else None
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def _day_near(year: bytes | None, month: bytes, day: bytes, near: int | None) -> int | None:
    """A date with no year gets the one that is nearest to the day `near`, so that January follows December.

    With no such day, it gets the latest year in which it has come.
    """
    month_number = int(month) if month.isdigit() else MONTHS.index(month[:3].lower()) + 1
    if year:
        century = 0 if len(year) > 2 else 1900 if int(year) > 68 else 2000
        return _day(century + int(year), month_number, int(day))
    today = (int(time.time()) + _ZONE_SECONDS) // _DAY_SECONDS
    this_year = date.fromordinal(_EPOCH_DAY + (today if near is None else near)).year
    if near is None:
        days = (_day(this_year - years, month_number, int(day)) for years in range(9))  # enough to find a leap year
        return next((each for each in days if each is not None and each <= today), None)
    days = (_day(this_year + step, month_number, int(day)) for step in (0, 1, -1))
    return min((each for each in days if each is not None), key=lambda each: abs(each - near), default=None)


def _day_in_order(numbers: Numbers, order: str, near: int | None) -> int | None:
    parts = dict(zip(order, numbers, strict=True))
    return None if len(parts.get("y", b"")) == 1 else _day_near(parts.get("y"), parts["m"], parts["d"], near)


@lru_cache(maxsize=1024)
def _offset_seconds(zone: bytes, local_hour: int) -> int:
    """`local_hour` counts from 1970. A region whose rules are not installed counts as UTC."""
    if offset := _OFFSET.search(zone):
        return (int(offset[2]) * 60 + int(offset[3] or 0)) * (-60 if offset[1] == b"-" else 60)
    if zone in ZONE_MINUTES:
        return ZONE_MINUTES[zone] * 60
    from zoneinfo import ZoneInfo  # slow to import

    with contextlib.suppress(LookupError, ValueError, OSError):
        local = datetime(1970, 1, 1, tzinfo=ZoneInfo(zone.decode())) + timedelta(hours=local_hour)
        return (local.utcoffset() or timedelta()) // timedelta(seconds=1)
    return 0


class Dates:
    """Reads the matches of one form, in the order of the file."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self._groups = "abc"[: len(form.orders[0])] if form.orders else ""
        self._possible, self._order = list(form.orders), next(iter(form.orders), "")
        self._used: set[str] = set()  # orders
        self._example: re.Match[bytes] | None = None  # the first date that was read in an order
        self._latest: list[Numbers] = []
        self._zones: set[bytes] = set()

    def choose_order(self, matches: Iterable[re.Match[bytes] | None]) -> None:
        """Rules out the orders in which a date is impossible. Of the rest, takes the one with the smallest gaps."""
        if len(self._possible) < 2:
            return
        dates = [*dict.fromkeys([*self._latest, *(match.group(*self._groups) for match in matches if match)])]
        days: dict[str, list[int]] = {order: [] for order in self._possible}
        for order, valid in days.items():
            for numbers in dates:
                if (day := _day_in_order(numbers, order, valid[-1] if valid else None)) is not None:
                    valid.append(day)
        if most := max(map(len, days.values())):
            spans = {order: max(valid) - min(valid) for order, valid in days.items() if len(valid) == most}
            self._order = min(spans, key=lambda order: (spans[order], order != self._order))
            self._possible = [order for order in spans if spans[order] < spans[self._order] + _ABSURD_DAYS]
            self._latest = dates[-1:]

    def time_ns(self, match: re.Match[bytes], previous_ns: int | None) -> int | None:
        """Returns None for a date that does not exist."""
        part = match.groupdict().get
        if number := part("epoch") or part("uptime"):
            return text_ns(number + b"." + fraction if (fraction := part("fraction")) else number)
        hour = int(part("hour") or 0)
        if half := part("half"):
            hour = hour % 12 + 12 if half in b"Pp" else hour if hour > 12 else hour % 12
        seconds = hour * 3600 + int(part("minute") or 0) * 60 + int(part("second") or 0)
        near = None if previous_ns is None else previous_ns // (_DAY_SECONDS * SECOND)
        if self._groups:
            if (day := _day_in_order(match.group(*self._groups), self._order, near)) is not None:
                self._example = self._example or match
                self._used.add(self._order)
        elif day_of_month := part("day"):
            day = _day_near(part("year"), part("month") or b"1", day_of_month, near)
        elif day_of_year := part("yearday"):
            day = None if (day := _day_near(part("year"), b"1", b"1", near)) is None else day + int(day_of_year) - 1
        elif previous_ns is None:
            day = (int(time.time()) - seconds) // _DAY_SECONDS
        else:  # a time of day follows the one before it by less than half a day
            day = round((previous_ns // SECOND - seconds) / _DAY_SECONDS)
        if day is None:
            return None
        seconds += day * _DAY_SECONDS
        if zone := part("zone"):
            seconds -= _offset_seconds(zone, seconds // 3600)
            if len(self._zones) < len(ZONE_MINUTES):
                self._zones.add(zone)
        if fraction := part("fraction"):
            return fitting(seconds * SECOND + int(fraction[:9].ljust(9, b"0")))
        return fitting(seconds * SECOND + int(part("millis") or 0) * 10**6)

    def doubts(self) -> Iterator[str]:
        """Says what had to be guessed."""
        if (match := self._example) and (len(self._possible) > 1 or len(self._used) > 1):
            shown = match.string[match.start("a") : match.end(self._groups[-1])].decode()
            order = ", ".join({"d": "day", "m": "month", "y": "year"}[part] for part in self._order)
            when = "They were read" if len(self._used) == 1 else "Only the later ones were read"
            yield (
                f"the order of day, month and year is unclear in dates such as {shown}. {when} as {order}. "
                f"To say which it is, add an option such as --time-format '{self._layout(match)}'"
            )
        for zone, partners in SHARED_ZONES.items():
            if zone in self._zones and self._zones - partners - {zone}:
                offset = f"UTC{ZONE_MINUTES[zone] / 60:+g}"
                yield f"several time zones are called {zone.decode()}. It was read as {offset}"

    def _layout(self, match: re.Match[bytes]) -> str:
        """The --time-format that reads `match` in the present order."""
        names = {group: _DIRECTIVES[part] for group, part in zip(self._groups, self._order, strict=True)}
        names |= {"c": "%Y"} if len(match.groupdict().get("c", b"")) == 4 else {}
        names |= {"hour": "%H", "minute": "%M"} | ({"second": "%S"} if match["second"] else {})
        layout, at = "", match.start("a")
        for group, directive in names.items():
            layout, at = layout + match.string[at : match.start(group)].decode() + directive, match.end(group)
        return f"{layout} %p" if match["half"] and not match["second"] else layout
