"""Reads a time as a person types it for --since and --until. A time with no zone is in the machine's zone."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone

from dateutil import parser

from sidecar.options.values import Duration
from sidecar.times import LATEST_NS, OUT_OF_RANGE, SECOND, text_ns

_EXAMPLES = '2h, "yesterday 14:00", 2026-03-02 or 2026-03-02T09:00:00Z'
_UNREADABLE = "is neither a duration nor a date"
_EPOCH = re.compile(r"@?(\d{10}(?:\d{3}){0,3})(?:\.(\d{1,9}))?", re.ASCII)
_AGO = re.compile(r"(?:now ?- ?|-)?([\d.].*?[^\d.])(?: ago)?")
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)(?:t(\d\d)(\d\d)(\d\d)?|$)")
_CLOCK = re.compile(
    r"(?:(?<=\d)t|(?<=\d{4}):|\b)(?P<hour>\d\d?)(?=:\d| ?[ap]\.?m\b)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r"(?: ?(?P<utc>z|utc|gmt|ut)\b)?"
    r"(?: ?(?P<sign>[+-])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>[0-5]\d))?(?: \(?[a-z]{3,4}\)?$)?)?"
    r"(?= |$)(?: (?P<zone_name>[a-z][a-z/_]+)(?=$| \d{4}$))?"
)
_DAYS_AGO = {"today": 0, "yesterday": 1}


def parse_moment(text: str, now_ns: int) -> tuple[int, int]:
    """Returns the first and the last nanosecond of what `text` names, or raises ValueError.

    `2026-03-02` is that whole day, `09:30` is the latest such minute, and `2h` is one instant, two hours ago.
    """
    try:
        first_ns, length_ns = _span(" ".join(text.lower().split()), now_ns)
        if abs(first_ns) + length_ns > LATEST_NS:
            raise OverflowError
    except (ValueError, OverflowError) as error:
        cause = OUT_OF_RANGE if isinstance(error, OverflowError) else error
        raise ValueError(f"{text!r} {cause}. Forms that work are {_EXAMPLES}") from None
    return first_ns, first_ns + length_ns - 1


def _span(text: str, now_ns: int) -> tuple[int, int]:
    """Returns the first nanosecond and the length. An error's message continues the text that was typed."""
    if text == "now":
        return now_ns, 1
    if epoch := _EPOCH.fullmatch(text):
        if (first_ns := text_ns(text.lstrip("@").encode())) is None:
            raise OverflowError
        return first_ns, 10 ** max(19 - len(epoch[1]) - len(epoch[2] or ""), 0)
    text = _COMPACT.sub(lambda at: f"{at[1]}-{at[2]}-{at[3]} {':'.join(filter(None, at.groups()[3:]))}".strip(), text)
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        raise ValueError("is a number whose unit is not clear")
    if ago := _AGO.fullmatch(text):
        try:
            return now_ns - Duration.parse(ago[1]), 1
        except ValueError as error:
            if "ten years" in str(error):
                raise ValueError("must be more than zero and at most ten years") from None
    if clock := _CLOCK.search(text):
        return _clock_span(clock, now_ns)
    text, named_utc = re.subn(r"(?<=\d)z$| (utc|gmt)$", "", text)
    zone = UTC if named_utc else None
    midnight = datetime.combine(_day(text, datetime.fromtimestamp(now_ns // SECOND, zone), time()), time(), zone)
    return _ns(midnight), _ns(midnight + timedelta(days=1)) - _ns(midnight)


def _clock_span(clock: re.Match[str], now_ns: int) -> tuple[int, int]:
    name = clock["zone_name"]
    if name and name not in _DAYS_AGO:
        raise ValueError(f"ends in {name.upper()}, which is not a known zone; give UTC or an offset such as -06:00")
    hour, minute, second, zone_hours, zone_minutes = (
        int(part or 0) for part in clock.group("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    if hour > (12 if clock["half"] else 23) or minute > 59 or second > 59 or zone_hours > 23:
        raise ValueError("has an hour, minute, second or zone that is out of range")
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    at = time(hour, minute, second)
    offset = timedelta(hours=zone_hours, minutes=zone_minutes) * (-1 if clock["sign"] == "-" else 1)
    zone = timezone(offset) if clock["utc"] or clock["sign"] else None
    now = datetime.fromtimestamp(now_ns // SECOND, zone)
    rest = re.sub(r"@|\bat\b", "", f"{clock.string[: clock.start()]} {name or ''} {clock.string[clock.end() :]}")
    moment = datetime.combine(
        _day(rest.strip(" ,") or ("today" if at <= now.time() else "yesterday"), now, at), at, zone
    )
    if _ns(moment) != _ns(moment.replace(fold=1)):
        raise ValueError("is skipped or repeated when the clocks change here; add an offset such as +01:00")
    decimals = clock["fraction"] or ""
    length_ns = 10 ** (9 - len(decimals)) if clock["second"] else (60 if clock["minute"] else 3600) * SECOND
    return _ns(moment) + int(decimals.ljust(9, "0")), length_ns


def _day(text: str, now: datetime, at: time) -> date:
    """A date with no year is the latest one on which the time `at` has come."""
    if text in _DAYS_AGO:
        return now.date() - timedelta(days=_DAYS_AGO[text])
    # dateutil would guess the order of the numbers, and would fill in whatever is missing.
    if numbers := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
        readings = [(numbers[1], numbers[2], numbers[3])]
    elif numbers := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", text):
        readings = [(numbers[3], numbers[2], numbers[1]), (numbers[3], numbers[1], numbers[2])]
    elif re.fullmatch(r"\d\d?[-/.]\d\d?([-/.]\d\d)?", text):
        raise ValueError("is ambiguous without a year of four digits")
    else:
        return _named_day(text, now, at)
    days = set()
    for reading in readings:
        with suppress(ValueError):
            days.add(date(*map(int, reading)))
    if len(days) > 1:
        raise ValueError(f"is ambiguous; write {min(days)} or {max(days)}")
    if not days:
        raise ValueError("names a day that does not exist")
    return days.pop()


def _named_day(text: str, now: datetime, at: time) -> date:
    """Reads a date that has a month's name, a day and perhaps a year."""
    names, words = parser.parserinfo(), re.findall(r"[^\W\d]+", text)
    months = [word for word in words if not names.jump(word) and names.weekday(word) is None]
    month = names.month(months[0]) if len(months) == 1 else None
    numbers = sorted(re.findall(r"\d+", text), key=len)
    if month is None or [max(len(number), 2) for number in numbers] not in ([2], [2, 4]):
        raise ValueError("needs one day, and four digits for a year" if month else _UNREADABLE)
    years = [int(numbers[1])] if numbers[1:] else range(now.year, now.year - 9, -1)  # back to a leap year
    for year in years:
        with suppress(ValueError):
            day = date(year, month, int(numbers[0]))
            if numbers[1:] or (day, at) <= (now.date(), now.time()):
                return day
    raise ValueError("names a day that does not exist")


def _ns(moment: datetime) -> int:
    if not 1677 <= moment.year <= 2262:
        raise OverflowError
    return int(moment.timestamp()) * SECOND
