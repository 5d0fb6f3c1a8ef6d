"""Decides for each record whether it passes, and keeps events of several lines whole."""

from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from sidecar.kernel.python.condense import traces
from sidecar.kernel.python.condense.hashes import mix
from sidecar.kernel.python.condense.line import Line
from sidecar.kernel.python.condense.patterns import Learner, literal_hash
from sidecar.kernel.python.condense.profiles import Finding
from sidecar.kernel.python.condense.requests import Requests
from sidecar.kernel.python.condense.sources import Source, name_of
from sidecar.kernel.python.condense.summaries import listable, stratum_of
from sidecar.kernel.python.condense.tokens import Tokenizer, Unreadable
from sidecar.kernel.python.condense.windows import MINUTE_NS, Event, Output, Windows, size_of
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.text.recognizer import Recognizer
from sidecar.kernel.types import (
    ABOUT_TROUBLE,
    ALL_ERRORS,
    BETWEEN_EVENTS,
    COUNT,
    DIGEST_BYTES,
    DROPPED,
    DURATION,
    KEPT,
    NO_DIGEST,
    Action,
    CondenseSpec,
    Reason,
    Record,
    Tally,
)

LONGEST_TRACE = 1000  # lines; a longer one always passes
_FORGOTTEN_NS = 10 * MINUTE_NS  # a source that is silent for this long
_SOURCE, _WINDOW = 1, 2  # the kinds of key in an index of counts


class Condenser:
    def __init__(self, spec: CondenseSpec, tokenizer: Tokenizer, recognizer: Recognizer) -> None:
        self._spec, self._tokenizer, self._recognizer = spec, tokenizer, recognizer
        self._learner, self._windows = Learner(spec.slots), Windows(spec)
        self._requests = Requests(spec)
        self._sources: dict[int, Source] = {}
        self._changed_sources: set[int] | None = None  # it notes none until it is first asked for them
        self._others = Source()  # the tally of those that are unknown or forgotten
        self._hidden: Sequence[bytes] = ()
        self._sources_bytes = 0
        self._holding = 0  # sources that have a held event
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
                event = self._admit(source, record, line, group, bool(may_drop), now_ns, out)
                self._put_source(source)
                reason = event.reason
                digests.append(event.id.to_bytes(8) * 2)
                continues.append(event.lines > 1)
            else:
                self.errors += may_drop
                source, reason = self._others, Reason.UNREADABLE if may_drop else Reason.EXEMPT
                digests.append(NO_DIGEST)
                continues.append(False)
            source.received_bytes += size_of(record)
            reasons.append(reason)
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

    def open_counts(self, part: int, parts: int) -> tuple[Chunk, bytes]:
        """One of several parts of what `drain` would release now, with an index of `COUNT` entries."""
        holding = (key for key, source in self._sources.items() if any(event.held for event in source.events))
        counting = (key for key, window in self._windows.by_key.items() if window.repeats.count)
        sources, windows = ({key for key in keys if key % parts == part} for keys in (holding, counting))
        return self._counts_of(sources, windows, is_whole=True)

    def changed_counts(self, is_whole: bool) -> tuple[Chunk, bytes]:
        """As `open_counts`, for what has changed since the last call. With `is_whole`, each count has its records."""
        sources, self._changed_sources = self._changed_sources, set()
        windows, self._windows.changed = self._windows.changed, set()
        return self._counts_of(sources or set(), windows or set(), is_whole)

    def _counts_of(self, sources: set[int], windows: set[int], is_whole: bool) -> tuple[Chunk, bytes]:
        out, index = Output(), []
        for key in sorted(sources) if self._spec.summary else ():
            before = len(out.records)
            for event in self._sources[key].events if key in self._sources else ():
                out.release(event.held, key, Reason.SUMMARY)
            records = len(out.records) - before
            index.append(COUNT.pack((_SOURCE << 64 | key).to_bytes(DIGEST_BYTES), records, 0, 0, records))
        for key in sorted(windows):
            before, count = len(out.records), self._windows.store(key, is_whole, out)
            index.append(COUNT.pack((_WINDOW << 64 | key).to_bytes(DIGEST_BYTES), *count, len(out.records) - before))
        return Chunk(out.records), b"".join(index)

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
            self._sources_bytes -= source.size_bytes
            for event in source.events:
                event.variables = []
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
    ) -> Event:
        """Returns the record's event, which has its reason and the id of its pattern."""
        time_ns = record.time_ns if self._spec.record_clock and record.time_ns is not None else now_ns
        minute, message = time_ns // MINUTE_NS, line.message or b""
        writer, text = self._recognizer.split(message)
        event = source.turn_to(writer)
        if not event and len(source.events) >= traces.MOST_WRITERS:
            self._end_event(source.events.pop(0), now_ns, out)
        action, state, end, finding = self._step(source, event, line, text, group, record.time_ns, minute)
        if event and action != Action.OPEN:
            if action == Action.FRAME:
                part = xxh3_64_intdigest(text[:end])
            elif action in (Action.DUMP, Action.PEND):
                part = literal_hash(line)
            else:
                finding = finding or self._learner.read(line, minute, words_may_vary=False)
                part = finding.pattern
            event.doubtful = event.doubtful + 1 if action >= Action.PEND else 0
            is_known = self._extend(event, line, part, time_ns)
            reason = self._later_reason(source, event, line, action == Action.FRAME, finding, may_drop, minute)
            if reason == Reason.SUMMARY and not is_known:
                reason = Reason.FIRST
            self._pass(event, reason, out)
        else:
            if event:
                self._end_event(source.events.pop(), now_ns, out)
            finding = finding or self._learner.read(line, minute)
            source.events.append(event := self._begin(source, line, finding, group, time_ns, may_drop, now_ns, out))
            if action != Action.OPEN and event.reason == Reason.SUMMARY:  # its start is unknown
                event.reason = Reason.FIRST
            event.writer = writer
            source.burst = source.burst + 1 if traces.is_at_once(source.written_ns, record.time_ns) else 0
            self._sweep_ns = now_ns + self._spec.idle_ns if self._sweep_ns is None else self._sweep_ns
        event.state, event.touched_ns = state, now_ns
        event.written_ns = source.written_ns = record.time_ns
        event.is_unfinished = traces.is_unfinished(self._spec, record, message, text)
        event.is_split |= event.is_unfinished
        if self._spec.within_ns:
            self._follow_request(source, event, line, minute, now_ns, out)
        if event.reason == Reason.SUMMARY:
            event.held.append(record._replace(time_ns=time_ns) if record.time_ns is None else record)
        return event

    def _step(
        self,
        source: Source,
        event: Event | None,
        line: Line,
        text: bytes,
        group: int,
        written_ns: int | None,
        minute: int,
    ) -> tuple[int, int, int, Finding | None]:
        """The recognizer's step, with any guess checked, and what the learner found if that took a look at the line."""
        if line.message is None:
            return Action.OPEN, BETWEEN_EVENTS, 0, None
        if event and event.is_unfinished:
            return Action.JOIN, event.state, 0, None
        action, state, end = self._recognizer.step(event.state if event else BETWEEN_EVENTS, text)
        finding, is_blank = None, not text.strip(b" \t")
        if event and is_blank and action == Action.JOIN:
            action = Action.PEND
        if event and action >= Action.PEND:
            is_part = event.doubtful < traces.MOST_DOUBTFUL and (not is_blank or traces.is_blank_of(event, line))
            if action >= Action.GUESS and (
                is_part := is_part and traces.may_guess(action, event, line, written_ns, source.burst)
            ):
                finding = self._learner.read(line, minute)
                is_part = _key(line, group, finding.pattern) not in self._windows.by_key  # it lately came on its own
            if not is_part:
                action, state, end = self._recognizer.step(BETWEEN_EVENTS, text)
        if action == Action.OPEN and line.is_trouble:
            _, state, _ = self._recognizer.step(ABOUT_TROUBLE, text)
        if state != BETWEEN_EVENTS and b"\n" in text:  # something has joined this event already
            state = BETWEEN_EVENTS
        return action, state, end, finding

    def _follow_request(self, source: Source, event: Event, line: Line, minute: int, now_ns: int, out: Output) -> None:
        """A line of a kept request passes. An error or an outlier that passes has its request kept."""
        if self._spec.trace_names:
            line.use_trace_names(self._spec.trace_names)
        if line.trace_id and not event.trace:
            event.trace = line.trace_id.bits
            if (reason := self._requests.note(line.trace_id, now_ns)) and event.reason == Reason.SUMMARY:
                self._pass(event, reason, out)
        has_failed = event.reason in (Reason.ERROR, Reason.OUTLIER) or (
            line.is_error and event.reason != Reason.SUMMARY
        )
        most = self._spec.errors + self._spec.outliers or 100
        if has_failed and self._requests.may_keep(event.trace) and source.allows(Reason.REQUEST, most, minute):
            self._requests.keep(event.trace, out)

    def _begin(
        self,
        source: Source,
        line: Line,
        finding: Finding,
        group: int,
        time_ns: int,
        may_drop: bool,
        now_ns: int,
        out: Output,
    ) -> Event:
        spec, minute = self._spec, time_ns // MINUTE_NS
        is_unusual, is_longest = finding.is_unusual, False
        if finding.duration is not None:
            is_slow = source.durations.is_unusual(finding.duration, DURATION, minute)
            is_unusual |= is_slow and not finding.is_duration_judged
            is_longest = is_slow and source.longest.admits(finding.duration, minute)
        is_unusual &= spec.outliers > 0
        key = _key(line, group, finding.pattern + is_unusual)  # past the allowance, unusual lines are counted apart
        event = Event(key, key, line.source, line.is_trouble or line.is_error, time_ns, (time_ns, time_ns))
        event.is_familiar = finding.is_familiar and not (finding.is_rare or is_unusual)
        event.is_severe, event.is_error = line.is_severe, line.is_error or (line.has_frames and line.is_trouble)
        event.is_blank = not line.message
        if not may_drop:
            event.reason = Reason.EXEMPT
            return event
        is_repeat = self._windows.observe(event, now_ns, out)
        most_outliers = spec.outliers * (2 if is_longest else is_unusual)  # the longest pass beyond the allowance
        if self._passes_as_error(source, event.is_error, line.is_trouble, minute):
            event.reason = Reason.ERROR
        elif most_outliers and not event.is_error and source.allows(Reason.OUTLIER, most_outliers, minute):
            event.reason = Reason.OUTLIER
        elif finding.is_rare:
            event.reason = Reason.RARE
        elif not is_repeat:
            event.reason = Reason.FIRST
        else:
            event.reason = Reason.SUMMARY
            event.stratum = stratum_of(finding.duration)
            event.variables = listable(finding.variables) if spec.summary and spec.values else []
        return event

    def _passes_as_error(self, source: Source, is_error: bool, is_trouble: bool, minute: int) -> bool:
        if self._spec.errors == ALL_ERRORS:
            return is_error or is_trouble
        return is_error and source.allows(Reason.ERROR, self._spec.errors, minute)

    def _extend(self, event: Event, line: Line, part: int, time_ns: int) -> bool:
        """Add a line whose pattern is `part`. Returns whether an earlier event has started with the same lines."""
        event.lines += 1
        event.key = mix(mix(event.key) + part)
        event.is_trouble |= line.is_trouble
        event.span_ns = min(event.span_ns[0], time_ns), max(event.span_ns[1], time_ns)
        event.variables = []
        return event.lines <= LONGEST_TRACE and self._learner.has_seen(event.key)

    def _later_reason(
        self,
        source: Source,
        event: Event,
        line: Line,
        is_frame: bool,
        finding: Finding | None,
        may_drop: bool,
        minute: int,
    ) -> int:
        """Why an event passes, now that it has this line too. It uses the allowance for errors only once."""
        turns_error = (is_frame or line.is_error) and not event.is_error
        event.is_error |= turns_error
        event.is_trouble |= turns_error
        if event.reason == Reason.EXEMPT or (event.reason == Reason.SUMMARY and not may_drop):
            return Reason.EXEMPT
        if self._passes_as_error(source, turns_error, line.is_trouble, minute):
            return Reason.ERROR
        if event.reason != Reason.SUMMARY or not finding:
            return event.reason
        if finding.is_unusual and not event.is_error and source.allows(Reason.OUTLIER, self._spec.outliers, minute):
            return Reason.OUTLIER
        return Reason.RARE if finding.is_rare else Reason.SUMMARY

    def _pass(self, event: Event, reason: int, out: Output) -> None:
        """Unless the reason is SUMMARY, the lines that were held leave."""
        event.reason = reason
        if reason != Reason.SUMMARY:
            out.release(event.held, event.source, reason)
            event.held = []

    def _end_event(self, event: Event, now_ns: int, out: Output) -> None:
        if event.lines > 1 and not self._windows.observe(event, now_ns, out):
            self._pass(event, Reason.FIRST, out)
        elif event.held and (reason := self._requests.drop(event, now_ns)):
            self._pass(event, reason, out)
        if event.held:
            self._windows.count(event, now_ns, out)
        elif event.lines > 1:
            self._windows.note_passed(event)

    def _take_source(self, key: int, record: Record, now_ns: int) -> Source:
        """Call `_put_source` once it has been changed."""
        if source := self._sources.get(key):
            self._put_source(source, -1)
        else:
            source = self._sources[key] = Source()
        if source.name is None:
            source.name = name_of(record, self._spec.source_names, self._hidden)
        source.touched_ns = now_ns
        self._note_changed(key)
        return source

    def _note_changed(self, key: int) -> None:
        if self._changed_sources is not None:
            self._changed_sources.add(key)

    def _put_source(self, source: Source, sign: int = 1) -> None:
        self._sources_bytes += sign * source.size_bytes
        if any(event.held for event in source.events):
            self._holding += sign

    def _end_events(self, idle_since_ns: int | None, now_ns: int, out: Output) -> None:
        busy = sorted((source.touched_ns, key) for key, source in self._sources.items() if source.events)
        self._sweep_ns = None
        for _, key in busy:
            self._put_source(source := self._sources[key], -1)
            while source.events and (idle_since_ns is None or source.events[0].touched_ns <= idle_since_ns):
                event = source.events.pop(0)
                self._end_event(event, event.touched_ns, out)
                self._note_changed(key)
            self._put_source(source)
            if source.events:
                self._sweep_ns = now_ns + self._spec.idle_ns // 4 + 1

    def _forget_sources(self, idle_since_ns: int | None) -> None:
        for key, source in list(self._sources.items()):
            if not source.events and (idle_since_ns is None or source.touched_ns <= idle_since_ns):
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
