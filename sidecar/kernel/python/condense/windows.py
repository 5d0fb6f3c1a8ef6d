"""Counts the repeats of each pattern, and decides when a summary leaves."""

import heapq
import itertools
from dataclasses import dataclass, field

from sidecar.kernel.python.condense.summaries import SUMMARY_BYTES, Summary, Variable
from sidecar.kernel.python.values.paths import edit
from sidecar.kernel.types import RELEASED, CondenseSpec, Record

SURGE_FACTOR = 3  # a count of 10, 100, 1,000 and so on is a surge if it is this many times the last window's
BLOCK, BLOCK_FACTOR = 30, 4  # and so are this many records, if they come this many times faster than ever before
TICK_NS = 1_000_000_000  # or than the last block, even if each time was rounded to this
LONGEST_VALUE = 80
_NEVER = 2**64 - 1
_WINDOW_BYTES, _RECORD_BYTES, _VALUE_BYTES = 900, 300, 150  # what CPython takes


def held_bytes(records: list[Record]) -> int:
    return sum(_RECORD_BYTES + record.memory_bytes for record in records)


@dataclass(slots=True)
class Output:
    """What one call passes and releases."""

    records: list[Record] = field(default_factory=list)
    position: int = 0
    size_bytes: int = 0  # of what it has released

    def release(self, records: list[Record], summary: bytes | None = None) -> None:
        """Each record gets `summary` as its `dedup` field."""
        for held in records:
            record = held._replace(position=self.position, flags=held.flags | RELEASED)
            self.records.append((edit(record, (b"dedup",), summary) if summary else None) or record)
        self.size_bytes += sum(len(record.body) for record in records)


@dataclass(slots=True)
class Repeats:
    """The events that were dropped since the last summary. An event is one record, or the records of one trace."""

    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    lines: int = 0  # in each event
    held: list[Record] = field(default_factory=list)  # every event, until a summary would be smaller; then the first
    saved_bytes: int = 0
    variables: list[Variable] = field(default_factory=list)
    size_bytes: int = 0


@dataclass(slots=True)
class Window:
    key: int
    id: int
    is_error: bool
    opened_ns: int  # on the rule's clock
    length_ns: int
    block_began_ns: int
    due: tuple[int, int] = (0, 0)  # when it ends on the server's clock, and a serial number
    total: int = 1  # events in this window, with the one that passed
    has_repeated: bool = False
    expected: int = 0  # the last window's total, scaled to this one's length
    surge_began: int | None = None  # the total at that time
    # The time that the quickest block took: in the last window, in this one but for the latest block, and the latest.
    quickest_ns: tuple[int, int, int] = (_NEVER, _NEVER, _NEVER)
    repeats: Repeats = field(default_factory=Repeats)


class Windows:
    def __init__(self, spec: CondenseSpec) -> None:
        self._spec = spec
        self.by_key: dict[int, Window] = {}
        self._dues: list[tuple[tuple[int, int], int]] = []  # a heap; entries of windows that have moved on are skipped
        self._serials = itertools.count()
        self._repeats_bytes = 0
        self.counting = 0  # windows that have a count to report

    @property
    def size_bytes(self) -> int:
        return len(self.by_key) * _WINDOW_BYTES + self._repeats_bytes

    def observe(
        self, key: int, pattern_id: int, is_error: bool, time_ns: int, now_ns: int, out: Output
    ) -> Window | None:
        """Note an event. Returns its window if it is a repeat, and None if it is the first of its pattern."""
        while (window := self.by_key.get(key)) and time_ns - window.opened_ns > window.length_ns:
            self.roll(window, now_ns, out)
        if window and window.opened_ns - time_ns > self._spec.max_window_ns:  # the clock has jumped back
            self.close(window, out)
        elif window:
            window.total, window.has_repeated = window.total + 1, True
            return window
        self.by_key[key] = window = Window(key, pattern_id, is_error, time_ns, self._spec.window_ns, time_ns)
        self._schedule(window, now_ns)
        return None

    def note_values(self, window: Window, variables: list[tuple[bytes, bytes]]) -> None:
        repeats, grown = window.repeats, 0
        for index, (label, text) in enumerate(variables if self._spec.summary and self._spec.values else ()):
            if index == len(repeats.variables):
                repeats.variables.append(Variable(label))
                grown += 2 * _VALUE_BYTES
            if not (variable := repeats.variables[index]).more and text not in variable.examples:
                variable.more = len(variable.examples) == self._spec.values or len(text) > LONGEST_VALUE
                if not variable.more:
                    variable.examples.append(text)
                    grown += _VALUE_BYTES
        self._grow(repeats, grown)

    def forget_values(self) -> None:
        for window in self.by_key.values():
            window.repeats.variables = []

    def count(self, window: Window, event: list[Record], first_ns: int, last_ns: int) -> None:
        if not self._spec.summary:
            return
        repeats = window.repeats
        before = held_bytes(repeats.held)
        if repeats.count:
            repeats.saved_bytes += sum(len(record.body) for record in event)
            repeats.first_ns, repeats.last_ns = min(repeats.first_ns, first_ns), max(repeats.last_ns, last_ns)
        else:
            repeats.first_ns, repeats.last_ns, repeats.lines = first_ns, last_ns, len(event)
            self.counting += 1
        repeats.count += 1
        repeats.held += event
        if repeats.saved_bytes >= SUMMARY_BYTES * repeats.lines:
            del repeats.held[repeats.lines :]
        self._grow(repeats, held_bytes(repeats.held) - before)

    def report_surge(self, window: Window, time_ns: int, out: Output) -> None:
        """Send a summary early if the event that was just observed shows a surge."""
        since = window.total - (window.surge_began or 0)
        is_surge = _is_power_of_ten(since) and (
            window.surge_began is not None or since > SURGE_FACTOR * window.expected
        )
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

    def roll(self, window: Window, now_ns: int, out: Output) -> None:
        """End a window. A pattern that has repeated gets another, twice as long unless it is an error."""
        if not window.has_repeated:
            self.close(window, out)
            return
        self._flush(window, out)
        length_ns = window.length_ns if window.is_error else min(2 * window.length_ns, self._spec.max_window_ns)
        window.expected = window.total * length_ns // window.length_ns
        window.quickest_ns = min(*window.quickest_ns[1:], BLOCK * window.length_ns // window.total), _NEVER, _NEVER
        window.opened_ns = window.block_began_ns = window.opened_ns + window.length_ns
        window.length_ns, window.total, window.has_repeated, window.surge_began = length_ns, 0, False, None
        self._schedule(window, now_ns)

    def close(self, window: Window, out: Output) -> None:
        self._flush(window, out)
        del self.by_key[window.key]
        if not self.by_key:  # an emptied dict keeps its memory until it is cleared
            self.by_key.clear()
            self._dues.clear()

    def write(self, window: Window, out: Output) -> None:
        """Put out the repeats so far: as they came if that is smaller, and otherwise as a summary."""
        repeats, summary = window.repeats, None
        if len(repeats.held) < repeats.count * repeats.lines:
            counts = repeats.count, repeats.first_ns, repeats.last_ns, window.id, repeats.saved_bytes // repeats.lines
            summary = Summary(*counts, repeats.variables).packed()
        out.release(repeats.held, summary)

    def _flush(self, window: Window, out: Output) -> None:
        self.write(window, out)
        self.counting -= window.repeats.count > 0
        self._repeats_bytes -= window.repeats.size_bytes
        window.repeats = Repeats()

    def _grow(self, repeats: Repeats, size_bytes: int) -> None:
        repeats.size_bytes += size_bytes
        self._repeats_bytes += size_bytes

    def _schedule(self, window: Window, now_ns: int) -> None:
        window.due = now_ns + window.length_ns + 1, next(self._serials)
        heapq.heappush(self._dues, (window.due, window.key))
        if len(self._dues) > 2 * len(self.by_key) + 16:
            self._dues = sorted((each.due, each.key) for each in self.by_key.values())


def _is_power_of_ten(number: int) -> bool:
    return number >= 10 and str(number).rstrip("0") == "1"
