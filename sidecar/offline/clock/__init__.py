"""Gives the records of a file their times.

The kernel reads numbers, and ISO dates at the start of a text. The other forms are searched for here, which is slower.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from sidecar import kernel
from sidecar.chunk import Chunk, both, either, inverted, unpack
from sidecar.kernel import conventions
from sidecar.kernel.types import OPAQUE
from sidecar.offline.clock.dates import Dates
from sidecar.offline.clock.forms import NOT_FOR_THE_KERNEL, Form, given_form, known_forms
from sidecar.options.paths import FieldPath

_SEARCHED_BYTES, _TRIED_RECORDS = 160, 100
_HEADER_BYTES = {**dict.fromkeys(range(0xA0, 0xC0), 1), 0xD9: 2, 0xDA: 3, 0xDB: 5, 0xC4: 2, 0xC5: 3, 0xC6: 5}
_NUMBERS = {*range(0x80), *range(0xCA, 0xD4)}  # first bytes, in msgpack
_LEAD = re.compile(rb"(?:<\d+>(?:1 )?)?[\[(\"]?(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?")  # before a line's date
_LIKE_A_TIME = re.compile(rb"\d(?::\d|[.-]\d\d|\d{5})")  # every known form has this
_BARE_NUMBER = re.compile(rb"\d+(?:\.\d+)?")
_PACKED_DATE = re.compile(rb"20\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d(?:[0-5]\d)?)?")
_DIGIT = re.compile(rb"\d")
_TEXT_FIELDS = [(name.encode(),) for name in conventions.TEXT]
_compiled = cache(kernel.Pattern)


class _Place(NamedTuple):
    form: Form
    at_start: bool


def _text(value: bytes | None) -> bytes:
    """The start of a string, or the digits of a number."""
    if value and (start := _HEADER_BYTES.get(value[0])):
        return value[start : start + _SEARCHED_BYTES]
    return str(unpack(value)).encode() if value and value[0] in _NUMBERS else b""


def _lead(text: bytes) -> int:
    return lead.end() if (lead := _LEAD.match(text)) else 0


def _at_start(form: Form, text: bytes) -> re.Match[bytes] | None:
    return form.pattern.match(text) or form.pattern.match(text, _lead(text))


def _place_in(text: bytes) -> _Place | None:
    """Finds the first date in a text. A weak form in the middle counts only if there is nothing else."""
    if not _LIKE_A_TIME.search(text):
        return None
    found = []
    for rank, form in enumerate(known_forms()):
        if match := form.pattern.search(text):
            at_start = match.start() <= _lead(text)
            # A time of day after other digits probably belongs to a date that no form fits.
            if at_start or not (form.is_weak and "hour" in match.groupdict() and _DIGIT.search(text, 0, match.start())):
                found.append((form.is_weak and not at_start, match.start(), rank, _Place(form, at_start)))
    return min(found)[-1] if found else None


class TimeField:
    """Reads the time at `path`. A record with none, such as a line of a stack trace, gets that of the one before it.

    Unless a layout is given, it searches for the form that most records have. Another counts only at a text's start,
    since a date in the middle of a message is seldom the message's own.
    """

    def __init__(self, path: FieldPath, layout: str | None = None) -> None:
        """`layout` is --time-format."""
        self.path, self.layout = path, layout
        self.dated = 0  # records with a time at `path`
        self.followed = 0  # records that got the time of an earlier one
        self.kept_own = 0  # records that have no time there, but came with one
        self.untimed = 0  # records left with no time
        self._usual = _Place(given_form(layout), False) if layout else None
        self._dates: dict[Form, Dates] = {}
        self._last_ns: int | None = None
        self._packed_date = b""  # one that the kernel takes for a time since 1970

    @property
    def is_convincing(self) -> bool:
        """Whether the field surely holds the records' times, though the user has not said so."""
        others = self.followed + self.untimed
        if self._usual and self._usual.at_start:
            return 20 * self.dated > others
        return self.dated > others and not (self._usual and self._usual.form.is_weak)

    @property
    def is_lacking(self) -> bool:
        """Whether more records lack a time than stack traces would explain."""
        is_text = self.path.steps[-1:] in _TEXT_FIELDS
        return self.followed + self.untimed > (50 if is_text else 1) * self.dated

    def timed(self, chunk: Chunk) -> Chunk:
        if not (self._usual or self.dated):
            self._choose(chunk)
        timed, times = self._read(chunk)
        if times is not None and times.count(None) == len(times) and self._choose(chunk):  # as in the next file
            timed, times = self._read(chunk)
        if times is None:
            self.dated += len(chunk)
            self._last_ns = timed.record(len(chunk) - 1).time_ns if chunk else self._last_ns
            return timed
        self.dated += len(times) - times.count(None)
        own, opaque = chunk.times(), chunk.flagged(OPAQUE)
        last_ns = self._last_ns
        for index, time_ns in enumerate(times):
            if time_ns is None and (time_ns := own[index]) is not None:
                self.kept_own += 1
            elif time_ns is None:
                time_ns = last_ns
                self.untimed += time_ns is None and not opaque[index]
                self.followed += time_ns is not None and not opaque[index]
            times[index] = last_ns = time_ns
        self._last_ns = last_ns
        return chunk.with_times(times)

    def doubts(self) -> Iterator[str]:
        """What the user must hear, because the times may be wrong."""
        if self.is_lacking:
            cause = "that fits --time-format" if self.layout else "in a form that is known; see --time-format"
            yield f'{self.followed + self.untimed:,} records have no time at "{self.path}" {cause}'
        yield from self.guesses()

    def guesses(self) -> Iterator[str]:
        if digits := self._packed_date.decode():
            yield (
                f"numbers such as {digits} were read as times since 1970. "
                f"If they are dates, add --time-format '{'%Y%m%d%H%M'[: len(digits) - 2]}'"
            )
        for dates in self._dates.values():
            yield from dates.doubts()

    def _choose(self, chunk: Chunk) -> bool:
        """Finds the form that most of the records have. Returns whether it is a new one."""
        if self.layout or (self._usual and len(chunk) < 2):
            return False
        texts = list(map(_text, chunk.read(self.path.steps)[:: len(chunk) // _TRIED_RECORDS | 1]))
        if texts and all(map(_PACKED_DATE.fullmatch, texts)):
            self._packed_date = texts[0]
        places = Counter(filter(None, map(_place_in, texts)))
        usual, count = places.most_common(1)[0] if places else (None, 0)
        numbers = sum(bool(_BARE_NUMBER.fullmatch(text)) for text in texts)
        if not usual or usual == self._usual or (self.dated and 2 * count <= len(texts)):
            return False
        if numbers > count and not (usual.at_start and "year" in usual.form.pattern.groupindex):
            return False
        self._usual = usual
        return True

    def _read(self, chunk: Chunk) -> tuple[Chunk, list[int | None] | None]:
        """Returns the chunk with its times if the kernel could read them all. Otherwise it lists the times found."""
        path, times = self.path.steps, list[int | None]()
        if self.layout:
            times = [None] * len(chunk)
        else:
            # Among dates, a small number is the text of a line, and not a time in 1970.
            pattern = NOT_FOR_THE_KERNEL + r"|^\d{1,9}(?:\.\d+)?$" if self._usual else NOT_FOR_THE_KERNEL
            misread = chunk.matching(path, _compiled(pattern))
            timed, untimed = chunk.timed(path)
            if not untimed and 1 not in (misread := either(misread, chunk.flagged(OPAQUE))):
                return timed, None
            times = chunk.with_times([None] * len(chunk)).timed(path)[0].times()
            if 1 in misread:
                times = [None if wrong else time_ns for time_ns, wrong in zip(times, misread, strict=True)]
        wanted = bytes([time_ns is None for time_ns in times])
        if not self.layout:  # most lines of a trace are ruled out here, at the kernel's speed
            like_a_time = chunk.matching(path, _compiled(_LIKE_A_TIME.pattern.decode()))
            wanted = both(wanted, either(like_a_time, inverted(chunk.matching(path, _compiled("")))))
        self._search(
            zip(itertools.compress(range(len(chunk)), wanted), chunk.take(wanted).read(path), strict=True), times
        )
        return chunk, times

    def _search(self, values: Iterable[tuple[int, bytes | None]], times: list[int | None]) -> None:
        """Puts the time in each of these values at its index in `times`."""
        found: dict[int, tuple[Dates, re.Match[bytes]]] = {}
        usual = self._usual and self._dates_of(self._usual.form)
        at_start = self._usual and self._usual.at_start
        for index, value in values:
            if text := _text(value):
                if usual and (match := _at_start(usual.form, text) if at_start else usual.form.pattern.search(text)):
                    found[index] = usual, match
                elif not self.layout and _LIKE_A_TIME.search(text, 0, 48):
                    for form in known_forms():
                        if not (form.is_weak and usual) and (match := _at_start(form, text)):
                            found[index] = self._dates_of(form), match
                            break
        if not found:
            return
        for dates in self._dates.values():
            dates.choose_order(match for its_dates, match in found.values() if its_dates is dates)
        last_ns = self._last_ns
        for index, time_ns in enumerate(times):
            if date := found.get(index):
                times[index] = time_ns = date[0].time_ns(date[1], last_ns)
            last_ns = last_ns if time_ns is None else time_ns

    def _dates_of(self, form: Form) -> Dates:
        return self._dates.get(form) or self._dates.setdefault(form, Dates(form))
