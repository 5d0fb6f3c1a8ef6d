"""Counts the repeats of each pattern, and decides when a summary leaves."""

import heapq
import itertools
from dataclasses import dataclass, field

from sidecar.kernel.python.condense.hashes import GOLDEN, MASK, mix
from sidecar.kernel.python.condense.profiles import Variable
from sidecar.kernel.python.condense.summaries import SUMMARY_BYTES, Repeats
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.paths import edit, read
from sidecar.kernel.types import BETWEEN_EVENTS, BLANK, EDITED, RELEASED, CondenseSpec, Reason, Record
from sidecar.times import SECOND

MINUTE_NS = 60 * SECOND
BUSY_REPEATS = 10  # a pattern with so many sends its summary when the clock minute ends
LATENESS_NS = 2 * SECOND  # or this much later, if no record of the next minute comes
SURGE_FACTOR = 3  # a count of 10, 100, 1,000 and so on is a surge if it is this many times the last window's
BLOCK, BLOCK_FACTOR = 30, 4  # and so are this many records, if they come this many times faster than ever before
TICK_NS = SECOND  # or than the last block, even if each time was rounded to this
_NEVER = 2**64 - 1
_WINDOW_BYTES = 1200  # what CPython takes


def size_of(record: Record) -> int:
    return len(record.body if record.flags & EDITED else record.source)


@dataclass(slots=True)
class Output:
    """What one call passes and releases."""

    records: list[Record] = field(default_factory=list)
    position: int = 0
    size_bytes: int = 0  # of what it has released
    released: list[tuple[int, int, int]] = field(default_factory=list)  # sources, each with a reason and some bytes

    def release(self, records: list[Record], source: int, reason: int, dedup: bytes | None = None) -> None:
        for held in records:
            record = held._replace(position=self.position, flags=held.flags | RELEASED)
            self.records.append(record := (edit(record, (b"dedup",), dedup) if dedup else None) or record)
            self.released.append((source, reason, size_of(record)))
            self.size_bytes += len(held.body)


@dataclass(slots=True)
class Event:
    """One record, or the records of one trace or other event of several lines."""

    key: int  # of its pattern; for a trace, of all its lines so far
    id: int
    source: int
    is_trouble: bool
    time_ns: int  # of its first line
    span_ns: tuple[int, int]  # the earliest and the latest time of its lines
    is_familiar: bool = False  # its pattern has had many lines, so its windows need not start short
    trace: int = 0  # the bits of its trace id
    stratum: int = 0
    variables: list[Variable] = field(default_factory=list)
    held: list[Record] = field(default_factory=list)  # its records while they look like a repeat; empty once passed
    reason: int = Reason.SUMMARY  # why it passes
    lines: int = 1
    writer: bytes = b""
    state: int = BETWEEN_EVENTS
    touched_ns: int = 0  # when its latest line arrived
    written_ns: int | None = None  # that line's own time
    doubtful: int = 0  # how many of its latest lines may not be part of it
    is_severe: bool | None = None  # as its first line says
    is_blank: bool = False  # its first line has no text
    is_error: bool = False
    is_unfinished: bool = False  # its latest record is a part of a line, which the next one continues
    is_split: bool = False  # one of its records is


@dataclass(slots=True)
class Window:
    key: int
    id: int
    source: int
    is_trouble: bool
    opened_ns: int  # on the rule's clock
    length_ns: int
    block_began_ns: int
    draw: int  # each summary moves it on by the golden ratio, which spreads any run of draws evenly
    ends_ns: int = 0  # on the server's clock
    due: tuple[int, int] = (0, 0)  # the end of the window or of a busy minute, and a serial number
    total: int = 1  # events in this window, with the one that passed
    has_repeated: bool = False
    has_passed: bool = False  # a whole copy of its event has left in this window
    is_split: bool = False
    expected: int = 0  # the last window's total, scaled to this one's length
    surge_began: int | None = None  # the total at that time
    # The time that the quickest block took: in the last window, in this one but for the latest block, and the latest.
    quickest_ns: tuple[int, int, int] = (_NEVER, _NEVER, _NEVER)
    minute: int = 0  # of its latest repeat
    minute_count: int = 0  # how many of its repeats are from that minute
    repeats: Repeats = field(default_factory=Repeats)


class Windows:
    def __init__(self, spec: CondenseSpec) -> None:
        self._spec = spec
        self._minute_ns = max(spec.window_ns, MINUTE_NS)  # whoever asks for a longer window wants fewer summaries
        self.by_key: dict[int, Window] = {}
        self._dues: list[tuple[tuple[int, int], int]] = []  # a heap; entries of windows that have moved on are skipped
        self._serials = itertools.count()
        self._repeats_bytes = 0
        self.counting = 0  # windows that have a count to report
        self.changed: set[int] | None = None  # the keys of the counts that have changed, if anyone asks

    @property
    def size_bytes(self) -> int:
        return len(self.by_key) * _WINDOW_BYTES + self._repeats_bytes

    def observe(self, event: Event, now_ns: int, out: Output) -> bool:
        """Note an event. Returns False if it is the first of its pattern."""
        key, time_ns = event.key, event.time_ns
        while (window := self.by_key.get(key)) and time_ns - window.opened_ns > window.length_ns:
            self._roll(window, now_ns, out)
        if window and window.opened_ns - time_ns > self._spec.max_window_ns:  # the clock has jumped back
            self.close(window, out)
        elif window:
            window.total, window.has_repeated = window.total + 1, True
            if time_ns // self._minute_ns > window.minute and window.repeats.count >= BUSY_REPEATS:
                self._flush(window, out)
            self._report_surge(window, time_ns, out)
            return True
        length_ns = self._spec.max_window_ns if event.is_familiar and not event.is_trouble else self._spec.window_ns
        window = Window(key, event.id, event.source, event.is_trouble, time_ns, length_ns, time_ns, mix(key + time_ns))
        window.is_split = event.is_split
        self.by_key[key] = window
        self._start(window, now_ns)
        return False

    def count(self, event: Event, now_ns: int, out: Output) -> None:
        """Count the held records of a repeat. If its pattern has no window after all, they leave."""
        if (window := self.by_key.get(event.key)) is None:
            out.release(event.held, event.source, Reason.SUMMARY)
            return
        if not self._spec.summary:
            return
        repeats, minute = window.repeats, event.time_ns // self._minute_ns
        if minute > window.minute or not repeats.count:
            window.minute, window.minute_count = minute, 0
        window.minute_count += 1
        self.counting += not repeats.count
        self._note_changed(window)
        self._repeats_bytes -= repeats.size_bytes
        repeats.add(event.held, event.span_ns, event.stratum, window.draw)
        repeats.add_values(event.variables, self._spec.values)
        self._repeats_bytes += repeats.size_bytes
        if window.minute_count == BUSY_REPEATS < repeats.count:  # a busy minute is not mixed with earlier ones
            self._flush(window, out)
        elif repeats.count == BUSY_REPEATS:
            due_ns = now_ns + self._minute_ns - event.time_ns % self._minute_ns + LATENESS_NS
            self._schedule(window, min(due_ns, window.ends_ns))

    def forget_values(self) -> None:
        for window in self.by_key.values():
            self._repeats_bytes -= window.repeats.size_bytes
            window.repeats.values, window.repeats.values_bytes = {}, 0
            self._repeats_bytes += window.repeats.size_bytes

    def _report_surge(self, window: Window, time_ns: int, out: Output) -> None:
        """Send a summary early if the event that was just observed shows a surge. A new pattern must be trouble."""
        since = window.total - (window.surge_began or 0)
        is_more = (window.is_trouble or window.expected > 0) and since > SURGE_FACTOR * window.expected
        is_surge = _is_power_of_ten(since) and (window.surge_began is not None or is_more)
        if window.total % BLOCK == 0:
            is_surge |= window.surge_began is not None and since == 2 * BLOCK  # still within its first 100 records
            took_ns, (last_window, earlier, latest) = abs(time_ns - window.block_began_ns), window.quickest_ns
            usual_ns = min(last_window, earlier)
            is_faster = (
                took_ns * BLOCK_FACTOR < usual_ns < _NEVER or (took_ns + TICK_NS) * BLOCK_FACTOR < latest < _NEVER
            )
            if window.surge_began is None and is_faster:
                is_surge, window.surge_began = True, window.total - BLOCK
            window.block_began_ns, window.quickest_ns = time_ns, (last_window, min(earlier, latest), took_ns)
        if is_surge:
            self._flush(window, out)

    def earliest(self) -> Window | None:
        while self._dues:
            due, key = self._dues[0]
            if (window := self.by_key.get(key)) and window.due == due:
                return window
            heapq.heappop(self._dues)
        return None

    def expire(self, window: Window, now_ns: int, out: Output) -> None:
        """Its time is up, or its minute is."""
        if window.due[0] >= window.ends_ns:
            self._roll(window, now_ns, out)
            return
        if window.repeats.count >= BUSY_REPEATS:
            self._flush(window, out)
        self._schedule(window, window.ends_ns)

    def _roll(self, window: Window, now_ns: int, out: Output) -> None:
        """End a window. A pattern that has repeated gets another, twice as long unless it is trouble."""
        if not window.has_repeated:
            self.close(window, out)
            return
        ended_ns = window.opened_ns + window.length_ns
        left_ns = (window.minute + 1) * self._minute_ns - ended_ns
        waits = window.repeats.count >= BUSY_REPEATS and window.length_ns >= self._minute_ns and left_ns > 0
        if not waits:
            self._flush(window, out)
        length_ns = window.length_ns if window.is_trouble else min(2 * window.length_ns, self._spec.max_window_ns)
        window.expected = window.total * length_ns // window.length_ns
        window.quickest_ns = min(*window.quickest_ns[1:], BLOCK * window.length_ns // window.total), _NEVER, _NEVER
        window.opened_ns = window.block_began_ns = ended_ns
        window.length_ns, window.total = length_ns, 0
        window.has_repeated, window.has_passed, window.surge_began = False, False, None
        self._start(window, now_ns)
        if waits:
            self._schedule(window, min(now_ns + left_ns + LATENESS_NS, window.ends_ns))

    def close(self, window: Window, out: Output) -> None:
        self._flush(window, out)
        del self.by_key[window.key]
        if not self.by_key:  # an emptied dict keeps its memory until it is cleared
            self.by_key.clear()
            self._dues.clear()

    def store(self, key: int, is_whole: bool, out: Output) -> tuple[int, int, int]:
        """Returns a window's count and its span. It also puts out its summary, unless the last one will still do."""
        if not ((window := self.by_key.get(key)) and (repeats := window.repeats).count):
            return 0, 0, 0
        if is_whole or repeats.count >= 2 * repeats.stored:
            self._write(window, out)
            repeats.stored = repeats.count if repeats.originals is None else 0
        return repeats.count, repeats.first_ns, repeats.last_ns

    def _note_changed(self, window: Window) -> None:
        if self.changed is not None:
            self.changed.add(window.key)

    def _write(self, window: Window, out: Output) -> None:
        """Put out the repeats so far: as they came if that is smaller, and otherwise as a summary."""
        repeats, most_values = window.repeats, self._spec.values
        sample = repeats.sample(window.draw)
        if note := self._note_for(window, sample):
            for record, weight in ((sample[0], 1), (note, len(sample) - 1)):
                dedup = repeats.summary(window.id, len(sample), most_values, weight)
                out.release([record], window.source, Reason.SUMMARY, dedup)
        elif repeats.originals is not None:
            out.release(repeats.originals, window.source, Reason.SUMMARY)
        else:
            out.release(sample, window.source, Reason.SUMMARY, repeats.summary(window.id, len(sample), most_values))

    def _note_for(self, window: Window, sample: list[Record]) -> Record | None:
        """A record to stand for all but the first line of an event that has passed whole, if that is smaller."""
        if not window.has_passed or window.is_split or len(sample) <= 2:
            return None
        last = sample[-1]._replace(flags=sample[-1].flags & ~BLANK)
        if window.repeats.events_bytes <= len(sample[0].body) + len(last.body) + 2 * SUMMARY_BYTES:
            return None
        for path in self._spec.text_fields:
            if (value := read(last, path)) and walk.kind_of(value) in (walk.STR, walk.BIN):
                return edit(last, path, walk.pack_text(b"[%d more lines left out]" % (len(sample) - 1)))
        return None

    def note_passed(self, event: Event) -> None:
        if window := self.by_key.get(event.key):
            window.has_passed = True

    def _flush(self, window: Window, out: Output) -> None:
        if window.repeats.count:
            self._write(window, out)
            window.has_passed = True
            self.counting -= 1
            self._note_changed(window)
            self._repeats_bytes -= window.repeats.size_bytes
            window.repeats, window.draw = Repeats(), window.draw + GOLDEN & MASK

    def _start(self, window: Window, now_ns: int) -> None:
        window.ends_ns = now_ns + window.length_ns + 1
        self._schedule(window, window.ends_ns)

    def _schedule(self, window: Window, due_ns: int) -> None:
        window.due = due_ns, next(self._serials)
        heapq.heappush(self._dues, (window.due, window.key))
        if len(self._dues) > 2 * len(self.by_key) + 16:
            self._dues = sorted((each.due, each.key) for each in self.by_key.values())


def _is_power_of_ten(number: int) -> bool:
    return number >= 10 and str(number).rstrip("0") == "1"
