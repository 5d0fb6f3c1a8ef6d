"""Reading the times of a file's records.

The kernel reads ISO dates and numbers. The dates of syslog, Apache and glog, and one in mid-line, are read here, and
far more slowly. Only gaps matter, so their zones are not read.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from sidecar.chunk import SECOND, Chunk
from sidecar.kernel.types import OPAQUE
from sidecar.options.paths import FieldPath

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
_SEARCHED_BYTES, _TRIED_RECORDS = 160, 200
_LEAP_YEAR, _YEAR_NS, _MOST_YEARS = 2000, 366 * 86_400 * SECOND, 100  # for dates that name no year


class Clock:
    """The first chunk that has times decides their form."""

    def __init__(self, path: FieldPath) -> None:
        self.path = path
        self.found = False
        self.untimed = 0  # records left with no time
        self._form: re.Pattern[bytes] | None = None
        self._last_ns: int | None = None

    def timed(self, chunk: Chunk) -> Chunk:
        if self._form is None:
            timed, untimed = chunk.timed(self.path.steps)
            self.found = self.found or untimed < chunk.flagged(OPAQUE).count(0)
            self._form = None if self.found else self._usual_form(chunk.slice(0, _TRIED_RECORDS))
            if self._form is None:
                self.untimed += untimed
                return timed
        self.found, records = True, []
        for record, date in zip(chunk.records(), self._dates(chunk, self._form), strict=True):
            self._last_ns = (date and _time_ns(date, self._last_ns)) or self._last_ns  # a stack trace has no dates
            self.untimed += self._last_ns is None and not record.flags & OPAQUE
            records.append(record._replace(time_ns=self._last_ns))
        return Chunk(records)

    def _dates(self, chunk: Chunk, form: re.Pattern[bytes]) -> Iterator[re.Match[bytes] | None]:
        return (form.search(value or b"", 0, _SEARCHED_BYTES) for value in chunk.read(self.path.steps))

    def _usual_form(self, chunk: Chunk) -> re.Pattern[bytes] | None:
        """The one that most records have."""
        for form in _FORMS:
            if 2 * sum(bool(date and _time_ns(date, None)) for date in self._dates(chunk, form)) > len(chunk):
                return form
        return None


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
