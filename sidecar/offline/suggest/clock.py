"""Times in the forms that shippers parse and `--time-field` does not: syslog's, Apache's, glog's, or one in mid-line.

Without them a sample would count as one window, and its saving would be far too high. Only gaps matter, so zones are
not read.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from sidecar.chunk import SECOND, Chunk
from sidecar.config.paths import FieldPath
from sidecar.offline.suggest.profile import Field, Role

_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_NAMED = rb"(?P<month>%b)" % b"|".join(_MONTHS)
_CLOCK = rb"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_FORMS = [
    re.compile(form)
    for form in (
        rb"(?<!\d)(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T ]%b" % _CLOCK,
        rb"(?<!\d)(?P<day>\d\d?)[ /-]%b[ /-](?P<year>20\d\d)[: ]%b" % (_NAMED, _CLOCK),
        rb"%b  ?(?P<day>\d\d?) %b(?: (?P<year>20\d\d)\])?" % (_NAMED, _CLOCK),
        rb"[IWEF](?P<month>\d\d)(?P<day>\d\d) %b" % _CLOCK,
        rb"(?<![\d/])\d\d/(?P<month>\d\d)/(?P<day>\d\d) %b" % _CLOCK,
    )
]
_SEARCHED_BYTES = 160
_LEAP_YEAR, _YEAR_NS, _MOST_YEARS = 2000, 366 * 86_400 * SECOND, 100  # for dates that name no year


class TextClock:
    """Reads one form of date from one field."""

    def __init__(self, path: FieldPath, form: re.Pattern[bytes]) -> None:
        self.path, self._form = path, form

    def timed(self, chunks: list[Chunk]) -> Iterator[Chunk]:
        """A line with no date, as in a stack trace, has the time of the line before it."""
        last_ns = None
        for chunk in chunks:
            records = []
            for record, date in zip(chunk.records(), self.dates(chunk), strict=True):
                last_ns = (date and _time_ns(date, last_ns)) or last_ns
                records.append(record._replace(time_ns=last_ns))
            yield Chunk(records)

    def dates(self, chunk: Chunk) -> Iterator[re.Match[bytes] | None]:
        return (self._form.search(value or b"", 0, _SEARCHED_BYTES) for value in chunk.read(self.path.steps))


def text_clock(paths: list[FieldPath], chunk: Chunk) -> TextClock | None:
    """The first of these fields in which most records have a date of one form."""
    clocks = (TextClock(path, form) for path in paths for form in _FORMS)
    for clock in clocks:
        if 2 * sum(bool(date and _time_ns(date, None)) for date in clock.dates(chunk)) > len(chunk):
            return clock
    return None


def likely_paths(fields: list[Field]) -> list[FieldPath]:
    return [field.path for role in (Role.TIME, Role.TEXT) for field in fields if field.role == role and field.strings]


def _time_ns(date: re.Match[bytes], last_ns: int | None) -> int | None:
    """A date with no year is in the one that brings it nearest to the last, so that January follows December."""
    year = date.groupdict().get("year")
    month = _MONTHS.index(date["month"]) + 1 if date["month"] in _MONTHS else int(date["month"])
    day, hour, minute, second = map(int, date.group("day", "hour", "minute", "second"))
    try:
        moment = datetime(int(year or _LEAP_YEAR), month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    time_ns = int(moment.timestamp()) * SECOND
    years = 0 if year or last_ns is None else round((last_ns - time_ns) / _YEAR_NS)
    return time_ns + min(max(years, 0), _MOST_YEARS) * _YEAR_NS
