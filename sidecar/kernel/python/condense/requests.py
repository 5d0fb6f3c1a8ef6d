"""Whole requests. It keeps the lines that were lately dropped, by trace id, in case their request fails."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from sidecar.kernel.python.condense.summaries import held_bytes
from sidecar.kernel.python.condense.trace_ids import TraceId
from sidecar.kernel.python.condense.windows import Event, Output
from sidecar.kernel.types import CondenseSpec, Reason, Record
from sidecar.times import SECOND

# An id that has had more lines than this, with no pause, is something else, such as a session's or a user's.
MOST_LINES, MOST_GUESSED_LINES = 1000, 20
_RANDOM_BITS = 2**56 - 1  # OpenTelemetry's consistent sampling compares the last 56 bits of an id with a threshold
_TRACE_BYTES, _VISIT_BYTES, _EVENT_BYTES = 350, 130, 200  # what CPython takes


class _Dropped(NamedTuple):
    records: list[Record]
    pattern_id: int
    source: int


@dataclass(slots=True)
class _Trace:
    reason: Reason | None = None  # why its lines pass
    is_sure: bool = False
    has_lost: bool = False
    lines: int = 0
    visits: int = 0
    dropped: list[_Dropped] = field(default_factory=list)

    @property
    def is_request(self) -> bool:
        return self.lines <= (MOST_LINES if self.is_sure else MOST_GUESSED_LINES)


class Requests:
    def __init__(self, spec: CondenseSpec) -> None:
        self._spec = spec
        self._traces: dict[int, _Trace] = {}
        self._visits: deque[tuple[int, int, bool]] = deque()  # a time, an id, and whether an event was dropped then
        self._short_until_ns = 0  # until then, it lacks lines that it should have had
        self.size_bytes = 0
        self.incomplete = 0  # failed requests that may have lost lines for want of room

    def note(self, trace_id: TraceId, now_ns: int) -> Reason | None:
        """A line has this id. Returns why it passes, if it does."""
        if (trace := self._traces.get(trace_id.bits)) is None:
            is_sampled = trace_id.bits & _RANDOM_BITS >= self._spec.sample_threshold
            trace = self._traces[trace_id.bits] = _Trace(Reason.SAMPLED if is_sampled else None)
            trace.has_lost = now_ns < self._short_until_ns
            self.size_bytes += _TRACE_BYTES
        trace.lines += 1
        trace.is_sure |= trace_id.is_sure
        self._visit(trace_id.bits, now_ns, False)
        return trace.reason if trace.is_request else None

    def may_keep(self, bits: int) -> bool:
        trace = self._traces.get(bits)
        return trace is not None and trace.is_request and trace.reason is None

    def keep(self, bits: int, out: Output) -> None:
        """Send the request's dropped lines, and pass its later ones. A summary counts the first, so they weigh 0."""
        trace = self._traces[bits]
        trace.reason = Reason.REQUEST
        self.incomplete += trace.has_lost
        while trace.dropped:
            records, pattern_id, source = self._take(trace)
            dedup = b"\x82\xa5count\x00\xa2id\xac%012x" % (pattern_id >> 16) if self._spec.summary else None
            out.release(records, source, Reason.REQUEST, dedup)

    def drop(self, event: Event, now_ns: int) -> Reason | None:
        """An event is about to be counted. Returns why it must leave instead, if its request has failed meanwhile."""
        trace = self._traces.get(event.trace)
        if trace is None or not trace.is_request:
            return None
        if trace.reason is None:
            trace.dropped.append(_Dropped(event.held, event.id, event.source))
            self.size_bytes += _EVENT_BYTES + held_bytes(event.held)
            self._visit(event.trace, now_ns, True)
        return trace.reason

    def next_due(self) -> int | None:
        return self._visits[0][0] + self._spec.within_ns + SECOND if self._visits else None

    def expire(self, now_ns: int) -> None:
        while self._visits and self._visits[0][0] + self._spec.within_ns < now_ns:
            self.forget_oldest(is_early=False)

    def forget_oldest(self, is_early: bool = True) -> None:
        time_ns, bits, has_event = self._visits.popleft()
        trace = self._traces[bits]
        self.size_bytes -= _VISIT_BYTES
        if has_event and trace.dropped:
            self._take(trace)
            if is_early:
                trace.has_lost = True
                self._short_until_ns = time_ns + self._spec.within_ns
        trace.visits -= 1
        if not trace.visits:
            del self._traces[bits]
            self.size_bytes -= _TRACE_BYTES
        if not self._traces:  # an emptied dict keeps its memory until it is cleared
            self._traces.clear()

    def _visit(self, bits: int, now_ns: int, has_event: bool) -> None:
        self._traces[bits].visits += 1
        self._visits.append((now_ns, bits, has_event))
        self.size_bytes += _VISIT_BYTES

    def _take(self, trace: _Trace) -> _Dropped:
        dropped = trace.dropped.pop(0)
        self.size_bytes -= _EVENT_BYTES + held_bytes(dropped.records)
        return dropped
