"""Decides for each record whether it passes, and keeps stack traces whole."""

from collections.abc import Iterator, Sequence

from sidecar.kernel.python.condense import traces
from sidecar.kernel.python.condense.hashes import mix
from sidecar.kernel.python.condense.line import Line
from sidecar.kernel.python.condense.patterns import Learner, literal_hash
from sidecar.kernel.python.condense.requests import Requests
from sidecar.kernel.python.condense.sources import Source, name_of
from sidecar.kernel.python.condense.summaries import listable, stratum_of
from sidecar.kernel.python.condense.tokens import Tokenizer, Unreadable
from sidecar.kernel.python.condense.windows import MINUTE_NS, Event, Output, Windows, size_of
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.types import (
    ALL_ERRORS,
    DIGEST_BYTES,
    DROPPED,
    DURATION,
    KEPT,
    NO_DIGEST,
    CondenseSpec,
    Reason,
    Record,
    Tally,
)

LONGEST_TRACE = 1000  # lines; a longer one always passes
_FORGOTTEN_NS = 10 * MINUTE_NS  # a source that is silent for this long


class Condenser:
    def __init__(self, spec: CondenseSpec, tokenizer: Tokenizer) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self._learner, self._windows = Learner(spec.slots), Windows(spec)
        self._requests = Requests(spec)
        self._sources: dict[int, Source] = {}
        self._others = Source()  # the tally of those that are unknown or forgotten
        self._hidden: Sequence[bytes] = ()
        self._sources_bytes = 0
        self._holding = 0  # sources whose latest event is held
        self._sweep_ns: int | None = None  # when idle events are next ended
        self.evictions = 0  # windows closed early for want of room
        self.errors = 0  # records that could not be read

    def __len__(self) -> int:
        return len(self._windows.by_key)

    @property
    def size_bytes(self) -> int:
        return self._learner.size_bytes + self._windows.size_bytes + self._sources_bytes + self._requests.size_bytes

    @property
    def incomplete_requests(self) -> int:
        return self._requests.incomplete

    @property
    def held(self) -> int:
        """How many windows and sources have something to release."""
        return self._windows.counting + self._holding

    def admit(
        self, chunk: Chunk, view: Chunk, groups: bytes, selected: bytes, now_ns: int, max_bytes: int
    ) -> tuple[Chunk, bytes, bytes, bytes, bytes]:
        """What goes on, and each record's verdict, pattern's digest, `Reason`, and whether it continues an event.

        Patterns are made from `view`, which has the same records with some fields left out. `groups` is empty, or has
        a digest for each record, across which none merge. A record that is not `selected` always passes.
        """
        out = Output()
        digests, reasons, continues = [], bytearray(), bytearray()
        self._requests.expire(now_ns)
        for record, line, group, may_drop in zip(chunk.records(), *self._read(view, groups), selected, strict=True):
            out.position = record.position
            if line:
                source = self._take_source(line.source, record, now_ns)
                pattern_id = self._admit(source, record, line, group, bool(may_drop), now_ns, out)
                self._put_source(source)
                reason = source.reason
                digests.append(pattern_id.to_bytes(8) * 2)
            else:
                self.errors += may_drop
                source, reason = self._others, Reason.UNREADABLE if may_drop else Reason.EXEMPT
                digests.append(NO_DIGEST)
            source.received_bytes += size_of(record)
            reasons.append(reason)
            continues.append(source.lines > 1)
            if reason != Reason.SUMMARY:
                source.sent_bytes[reason] += size_of(record)
                out.records.append(record)
            self._make_room(max_bytes, now_ns, out)
        verdicts = bytes(DROPPED if reason == Reason.SUMMARY else KEPT for reason in reasons)
        return self._finish(out), verdicts, b"".join(digests), bytes(reasons), bytes(continues)

    def forget(self, view: Chunk, groups: bytes) -> Chunk:
        """Close the windows of these records, so that the next of each pattern passes."""
        out = Output()
        for record, line, group in zip(view.records(), *self._read(view, groups), strict=True):
            if line:
                pattern = self._learner.read(line, (record.time_ns or 0) // MINUTE_NS).pattern
                if window := self._windows.by_key.get(_key(line, group, pattern)):
                    self._windows.close(window, out)
        return self._finish(out)

    def next_due(self) -> int | None:
        window = self._windows.earliest()
        dues = (self._sweep_ns, self._requests.next_due(), window.due[0] if window else None)
        return min((due for due in dues if due is not None), default=None)

    def expire(self, now_ns: int, most: int, max_bytes: int) -> Chunk:
        """End idle events, and up to `most` windows whose time is up. It stops once it has released `max_bytes`."""
        out = Output()
        self._requests.expire(now_ns)
        if self._sweep_ns is not None and self._sweep_ns <= now_ns:
            self._end_events(now_ns - self._spec.idle_ns, now_ns, out)
            self._forget_sources(now_ns - _FORGOTTEN_NS)
        for _ in range(most):
            if not (window := self._windows.earliest()) or window.due[0] > now_ns or out.size_bytes >= max_bytes:
                break
            self._windows.expire(window, now_ns, out)
        return self._finish(out)

    def shrink(self, max_bytes: int) -> Chunk:
        self._make_room(max_bytes, 0, out := Output())
        return self._finish(out)

    def drain(self, most: int, max_bytes: int) -> Chunk:
        """End every event, and close up to `most` windows. What it has learned stays."""
        self._end_events(None, 0, out := Output())
        for _ in range(most):
            if not (window := self._windows.earliest()) or out.size_bytes >= max_bytes:
                break
            self._windows.close(window, out)
        return self._finish(out)

    def open_counts(self, part: int, parts: int) -> Chunk:
        """One of several parts of what `drain` would release now. Nothing changes."""
        out = Output()
        for key in sorted(key for key in self._sources if key % parts == part):
            if self._spec.summary and (event := self._sources[key].event):
                out.release(event.held, key, Reason.SUMMARY)
        for key in sorted(key for key in self._windows.by_key if key % parts == part):
            self._windows.write(self._windows.by_key[key], out)
        return Chunk(out.records)

    def top(self, count: int) -> list[tuple[int, Record]]:
        """The count in the present window, and a sample, of the most repeated patterns."""
        windows = [window for window in self._windows.by_key.values() if window.repeats.count]
        windows.sort(key=lambda window: (window.total, window.key), reverse=True)
        return [(each.total, each.repeats.sample(each.draw)[0]._replace(position=0)) for each in windows[:count]]

    def take_tallies(self) -> list[Tally]:
        """What has come and gone since the last call."""
        tallies = []
        for source in (*self._sources.values(), self._others):
            if source.received_bytes or any(source.sent_bytes):
                tallies.append((source.name or b"", source.received_bytes, source.sent_bytes))
                source.received_bytes, source.sent_bytes = 0, [0] * len(Reason)
        return sorted(tallies)

    def source_names(self, chunk: Chunk) -> list[bytes]:
        return [name_of(record, self._spec.source_names, self._hidden) for record in chunk.records()]

    def hide(self, names: Sequence[bytes]) -> None:
        """Take no examples from fields with these names, at any depth. It forgets the examples that it has."""
        self._hidden = names
        self._windows.forget_values()
        for source in self._sources.values():
            source.name = None  # its next record names it again
            if source.event:
                self._sources_bytes -= source.size_bytes
                source.event.variables = []
                self._sources_bytes += source.size_bytes

    def dump(self) -> bytes:
        return self._learner.dump()

    def load(self, saved: bytes) -> None:
        self._learner.load(saved)

    def _read(self, view: Chunk, groups: bytes) -> tuple[Iterator[Line | None], Iterator[int]]:
        def line_of(record: Record) -> Line | None:
            try:
                return self._tokenizer._read(record, self._spec.fields, self._hidden)
            except Unreadable:
                return None

        starts = range(0, len(view) * DIGEST_BYTES, DIGEST_BYTES)
        return map(line_of, view.records()), (int.from_bytes(groups[start : start + 8]) for start in starts)

    def _admit(
        self, source: Source, record: Record, line: Line, group: int, may_drop: bool, now_ns: int, out: Output
    ) -> int:
        """Sets the source's `reason`, and returns the id of the record's pattern."""
        time_ns = record.time_ns if self._spec.record_clock and record.time_ns is not None else now_ns
        state = source.state if source.event else traces.PLAIN
        continues, source.state = traces.follow(state, line.message, line.is_trouble)
        if (event := source.event) and continues:
            self._continue(source, event, line, time_ns, may_drop, out)
        else:
            self._end_event(source, now_ns, out)
            event = source.event = self._begin(source, line, group, time_ns, may_drop, now_ns, out)
            if continues and source.reason == Reason.SUMMARY:  # its start is unknown
                source.reason = Reason.FIRST
            self._sweep_ns = now_ns + self._spec.idle_ns if self._sweep_ns is None else self._sweep_ns
        if self._spec.within_ns:
            self._follow_request(source, event, line, time_ns // MINUTE_NS, now_ns, out)
        if source.reason == Reason.SUMMARY:
            event.held.append(record._replace(time_ns=time_ns) if record.time_ns is None else record)
        return event.id

    def _follow_request(self, source: Source, event: Event, line: Line, minute: int, now_ns: int, out: Output) -> None:
        """A line of a kept request passes. An error or an outlier that passes has its request kept."""
        if self._spec.trace_names:
            line.use_trace_names(self._spec.trace_names)
        if line.trace_id and not event.trace:
            event.trace = line.trace_id.bits
            if (reason := self._requests.note(line.trace_id, now_ns)) and source.reason == Reason.SUMMARY:
                source.reason = reason
                out.release(event.held, event.source, reason)
                event.held = []
        has_failed = source.reason in (Reason.ERROR, Reason.OUTLIER) or (
            line.is_error and source.reason != Reason.SUMMARY
        )
        most = self._spec.errors + self._spec.outliers or 100
        if has_failed and self._requests.may_keep(event.trace) and source.allows(Reason.REQUEST, most, minute):
            self._requests.keep(event.trace, out)

    def _begin(
        self, source: Source, line: Line, group: int, time_ns: int, may_drop: bool, now_ns: int, out: Output
    ) -> Event:
        spec, minute = self._spec, time_ns // MINUTE_NS
        finding = self._learner.read(line, minute)
        is_unusual = finding.is_unusual
        if finding.duration is not None:
            is_slow = source.durations.is_unusual(finding.duration, DURATION, minute)
            is_unusual |= is_slow and not finding.is_duration_judged
        is_unusual &= spec.outliers > 0
        key = _key(line, group, finding.pattern + is_unusual)  # past the allowance, unusual lines are counted apart
        event = Event(key, key, line.source, line.is_trouble or line.is_error, time_ns, (time_ns, time_ns))
        event.is_familiar = finding.is_familiar and not (finding.is_rare or is_unusual)
        source.lines = 1
        if not may_drop:
            source.reason = Reason.EXEMPT
            return event
        is_repeat = self._windows.observe(event, now_ns, out)
        if self._passes_as_error(source, line, minute):
            source.reason = Reason.ERROR
        elif is_unusual and not line.is_error and source.allows(Reason.OUTLIER, spec.outliers, minute):
            source.reason = Reason.OUTLIER
        elif finding.is_rare:
            source.reason = Reason.RARE
        elif not is_repeat:
            source.reason = Reason.FIRST
        else:
            source.reason = Reason.SUMMARY
            event.stratum = stratum_of(finding.duration)
            event.variables = listable(finding.variables) if spec.summary and spec.values else []
        return event

    def _passes_as_error(self, source: Source, line: Line, minute: int) -> bool:
        if self._spec.errors == ALL_ERRORS:
            return line.is_error or line.is_trouble
        return line.is_error and source.allows(Reason.ERROR, self._spec.errors, minute)

    def _continue(self, source: Source, event: Event, line: Line, time_ns: int, may_drop: bool, out: Output) -> None:
        if source.state == traces.GO:  # a dump of goroutines is full of small numbers that look like enumerations
            part = literal_hash(line)
        else:
            part = self._learner.read(line, time_ns // MINUTE_NS, words_may_vary=False).pattern
        source.lines += 1
        event.key = mix(mix(event.key) + part)
        event.is_trouble |= line.is_trouble
        event.span_ns = min(event.span_ns[0], time_ns), max(event.span_ns[1], time_ns)
        event.variables = []
        is_known = source.lines <= LONGEST_TRACE and self._learner.has_seen(event.key)
        if source.reason != Reason.SUMMARY:
            return
        if not may_drop:
            source.reason = Reason.EXEMPT
        elif self._spec.errors == ALL_ERRORS and line.is_trouble:
            source.reason = Reason.ERROR
        elif not is_known:
            source.reason = Reason.FIRST
        if source.reason != Reason.SUMMARY:
            out.release(event.held, event.source, source.reason)
            event.held = []

    def _end_event(self, source: Source, now_ns: int, out: Output) -> None:
        event, source.event = source.event, None
        if event and source.lines > 1 and not self._windows.observe(event, now_ns, out):
            out.release(event.held, event.source, Reason.FIRST)
        elif event and event.held and (reason := self._requests.drop(event, now_ns)):
            out.release(event.held, event.source, reason)
        elif event and event.held:
            self._windows.count(event, now_ns, out)

    def _take_source(self, key: int, record: Record, now_ns: int) -> Source:
        """Call `_put_source` once it has been changed."""
        if source := self._sources.get(key):
            self._put_source(source, -1)
        else:
            source = self._sources[key] = Source()
        if source.name is None:
            source.name = name_of(record, self._spec.source_names, self._hidden)
        source.touched_ns = now_ns
        return source

    def _put_source(self, source: Source, sign: int = 1) -> None:
        self._sources_bytes += sign * source.size_bytes
        if source.event and source.event.held:
            self._holding += sign

    def _end_events(self, idle_since_ns: int | None, now_ns: int, out: Output) -> None:
        busy = sorted((source.touched_ns, key) for key, source in self._sources.items() if source.event)
        self._sweep_ns = None
        for touched_ns, key in busy:
            if idle_since_ns is not None and touched_ns > idle_since_ns:
                self._sweep_ns = now_ns + self._spec.idle_ns // 4 + 1
                break
            self._put_source(source := self._sources[key], -1)
            self._end_event(source, touched_ns, out)
            self._put_source(source)

    def _forget_sources(self, idle_since_ns: int | None) -> None:
        for key, source in list(self._sources.items()):
            if not source.event and (idle_since_ns is None or source.touched_ns <= idle_since_ns):
                self._put_source(self._sources.pop(key), -1)
                self._others.received_bytes += source.received_bytes
                for reason, size_bytes in enumerate(source.sent_bytes):
                    self._others.sent_bytes[reason] += size_bytes
        if not self._sources:  # an emptied dict keeps its memory until it is cleared
            self._sources.clear()

    def _make_room(self, max_bytes: int, now_ns: int, out: Output) -> None:
        """The lines that are kept for requests go first, down to a quarter. Then the largest table gives way."""
        windows = self._windows
        while (is_over := self.size_bytes > max(max_bytes, 0)) or len(self) > (self._spec.max_count or len(self)):
            if is_over and 4 * self._requests.size_bytes > self.size_bytes:
                self._requests.forget_oldest()
            elif is_over and self._learner.size_bytes > max(windows.size_bytes, self._sources_bytes):
                self._learner.forget_older_half()
            elif (not is_over or windows.size_bytes >= self._sources_bytes) and (window := windows.earliest()):
                self.evictions += 1
                windows.close(window, out)
            else:
                self._end_events(None, now_ns, out)
                self._forget_sources(None)

    def _finish(self, out: Output) -> Chunk:
        for key, reason, size_bytes in out.released:
            self._sources.get(key, self._others).sent_bytes[reason] += size_bytes
        return Chunk(out.records)


def _key(line: Line, group: int, pattern: int) -> int:
    return mix(mix(line.source + group) + pattern)
