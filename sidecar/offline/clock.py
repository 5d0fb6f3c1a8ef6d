"""Gives the records of a file their times.

The kernel reads ISO dates and numbers. If it finds none, this module searches each line for one of `LOG_DATES`, which
is much slower. Windows depend only on the gaps between records, so the zones of those dates are ignored.
"""

import re
from collections.abc import Iterator

from sidecar.chunk import Chunk
from sidecar.kernel.types import OPAQUE
from sidecar.options.paths import FieldPath
from sidecar.times import LOG_DATES, log_date_ns

_SEARCHED_BYTES, _TRIED_RECORDS = 160, 200


class Clock:
    """Reads the time at `path`. The first chunk that has times decides which date format is used."""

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
            # A line with no date, such as one of a stack trace, gets the time of the line before it.
            self._last_ns = (date and log_date_ns(date, self._last_ns)) or self._last_ns
            self.untimed += self._last_ns is None and not record.flags & OPAQUE
            records.append(record._replace(time_ns=self._last_ns))
        return Chunk(records)

    def _dates(self, chunk: Chunk, form: re.Pattern[bytes]) -> Iterator[re.Match[bytes] | None]:
        return (form.search(value or b"", 0, _SEARCHED_BYTES) for value in chunk.read(self.path.steps))

    def _usual_form(self, chunk: Chunk) -> re.Pattern[bytes] | None:
        """Returns the date format that more than half of the records have, if there is one."""
        for form in LOG_DATES:
            if 2 * sum(bool(date and log_date_ns(date)) for date in self._dates(chunk, form)) > len(chunk):
                return form
        return None
