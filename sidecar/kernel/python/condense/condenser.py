"""Decides for each record whether it passes, and keeps stack traces whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sidecar.kernel.python.condense import traces
from sidecar.kernel.python.condense.patterns import Learner, literal_hash, mix
from sidecar.kernel.python.condense.tokens import Line, Tokenizer, Unreadable
from sidecar.kernel.python.condense.windows import Output, Windows, held_bytes
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.types import DIGEST_BYTES, DROPPED, KEPT, NO_DIGEST, CondenseSpec, Record

LONGEST_TRACE = 1000  # lines; a longer one always passes
_STREAM_BYTES = 400  # what CPython takes


@dataclass(slots=True)
class _Stream:
    """The latest event of one source. It is counted only when it ends, because the next line may continue it."""

    key: int  # of its pattern; for a trace, of all its lines so far
    id: int
    state: int
    is_error: bool
    time_ns: int  # of its first line
    span_ns: tuple[int, int]  # the earliest and the latest time of its lines
    touched_ns: int
    lines: int = 1
    held: list[Record] = field(default_factory=list)  # its records while they look like a repeat; empty once passed


class Condenser:
    def __init__(self, spec: CondenseSpec, tokenizer: Tokenizer) -> None:
        self._spec = spec
        self._tokenizer, self._learner, self._windows = tokenizer, Learner(spec.slots), Windows(spec)
        self._streams: dict[int, _Stream] = {}  # by source
        self._hidden: Sequence[bytes] = ()
        self._held_bytes = self._holding = 0  # of the streams
        self._sweep_ns: int | None = None  # when idle streams are next ended
        self.evictions = 0  # windows closed early for want of room
        self.errors = 0  # records that could not be read

    def __len__(self) -> int:
        return len(self._windows.by_key)

    @property
    def size_bytes(self) -> int:
        return self._learner.size_bytes + self._windows.size_bytes + self._streams_bytes

    @property
    def held(self) -> int:
        """How many windows and streams have something to release."""
        return self._windows.counting + self._holding

    @property
    def _streams_bytes(self) -> int:
        return len(self._streams) * _STREAM_BYTES + self._held_bytes

    def admit(
        self, chunk: Chunk, view: Chunk, groups: bytes, selected: bytes, now_ns: int, max_bytes: int
    ) -> tuple[Chunk, bytes, bytes]:
        """Returns what goes on, and each record's verdict and the digest of its pattern.

        Patterns are made from `view`, which has the same records with some fields left out. `groups` has a digest
        for each record, to use in place of its source, or is empty. A record that is not `selected` always passes.
        """
        out, verdicts, digests = Output(), bytearray(), []
        for index, (record, seen) in enumerate(zip(chunk.records(), view.records(), strict=True)):
            out.position, pattern_id, is_dropped = record.position, None, False
            try:
                line = self._tokenizer._read(seen, self._spec.fields, self._hidden)
            except Unreadable:
                self.errors += selected[index]
            else:
                group = int.from_bytes(groups[index * DIGEST_BYTES :][:8]) if groups else line.source
                pattern_id, is_dropped = self._admit(record, line, group, bool(selected[index]), now_ns, out)
            if not is_dropped:
                out.records.append(record)
            verdicts.append(DROPPED if is_dropped else KEPT)
            digests.append(NO_DIGEST if pattern_id is None else pattern_id.to_bytes(8) * 2)
            self._make_room(max_bytes, now_ns, out)
        return Chunk(out.records), bytes(verdicts), b"".join(digests)

    def next_due(self) -> int | None:
        window = self._windows.earliest()
        dues = (self._sweep_ns, window.due[0] if window else None)
        return min((due for due in dues if due is not None), default=None)

    def expire(self, now_ns: int, most: int, max_bytes: int) -> Chunk:
        """End idle streams, and up to `most` windows whose time is up. It stops once it has released `max_bytes`."""
        out = Output()
        if self._sweep_ns is not None and self._sweep_ns <= now_ns:
            self._end_streams(now_ns - self._spec.idle_ns, now_ns, out)
            self._sweep_ns = now_ns + self._spec.idle_ns // 4 + 1 if self._streams else None
        for _ in range(most):
            if not (window := self._windows.earliest()) or window.due[0] > now_ns or out.size_bytes >= max_bytes:
                break
            self._windows.roll(window, now_ns, out)
        return Chunk(out.records)

    def shrink(self, max_bytes: int) -> Chunk:
        self._make_room(max_bytes, 0, out := Output())
        return Chunk(out.records)

    def drain(self, most: int, max_bytes: int) -> Chunk:
        """End every stream, and close up to `most` windows. What it has learned stays."""
        self._end_streams(None, 0, out := Output())
        for _ in range(most):
            if not (window := self._windows.earliest()) or out.size_bytes >= max_bytes:
                break
            self._windows.close(window, out)
        return Chunk(out.records)

    def open_counts(self, part: int, parts: int) -> Chunk:
        """One of several parts of what `drain` would release now. Nothing changes."""
        out = Output()
        for source in sorted(source for source in self._streams if source % parts == part):
            out.release(self._streams[source].held if self._spec.summary else [])
        for key in sorted(key for key in self._windows.by_key if key % parts == part):
            self._windows.write(self._windows.by_key[key], out)
        return Chunk(out.records)

    def top(self, count: int) -> list[tuple[int, Record]]:
        """The count in the present window, and a sample, of the most repeated patterns."""
        windows = sorted(self._windows.by_key.values(), key=lambda window: (window.total, window.key), reverse=True)
        return [(each.total, each.repeats.held[0]._replace(position=0)) for each in windows if each.repeats.held][
            :count
        ]

    def hide(self, names: Sequence[bytes]) -> None:
        """Take no examples from fields with these names, at any depth. It forgets the examples that it has."""
        self._hidden = names
        self._windows.forget_values()

    def dump(self) -> bytes:
        return self._learner.dump()

    def load(self, saved: bytes) -> None:
        self._learner.load(saved)

    def _admit(
        self, record: Record, line: Line, group: int, may_drop: bool, now_ns: int, out: Output
    ) -> tuple[int, bool]:
        time_ns = record.time_ns if self._spec.record_clock and record.time_ns is not None else now_ns
        record = record._replace(time_ns=time_ns) if record.time_ns is None else record
        stream = self._streams.get(line.source)
        continues, state = traces.follow(stream.state if stream else traces.PLAIN, line.message, line.is_error)
        may_drop &= not (self._spec.pass_errors and line.is_error)
        if stream and continues:
            # A dump of goroutines is full of small numbers that would look like enumerations.
            part = literal_hash(line) if state == traces.GO else self._learner.pattern_of(line, False).hash
            stream.key, stream.lines = mix(mix(stream.key) + part), stream.lines + 1
            stream.state, stream.touched_ns, stream.is_error = state, now_ns, stream.is_error or line.is_error
            stream.span_ns = min(stream.span_ns[0], time_ns), max(stream.span_ns[1], time_ns)
            is_known = stream.lines <= LONGEST_TRACE and self._learner.has_seen(stream.key)
            if not (is_dropped := is_known and may_drop and bool(stream.held)):
                out.release(self._take_held(stream))
        else:
            if stream:
                self._end_event(stream, now_ns, out)
            pattern, window = self._learner.pattern_of(line, words_may_vary=True), None
            key = mix(mix(group) + pattern.hash)
            if may_drop and not continues:  # a continuation whose start we have not seen must pass
                window = self._windows.observe(key, key, line.is_error, time_ns, now_ns, out)
            if window:
                self._windows.report_surge(window, time_ns, out)
                self._windows.note_values(window, pattern.variables)
            stream = _Stream(key, key, state, line.is_error, time_ns, (time_ns, time_ns), now_ns)
            self._streams[line.source] = stream
            self._sweep_ns = now_ns + self._spec.idle_ns if self._sweep_ns is None else self._sweep_ns
            is_dropped = window is not None
        if is_dropped:
            self._holding += not stream.held
            self._held_bytes += held_bytes([record])
            stream.held.append(record)
        return stream.id, is_dropped

    def _take_held(self, stream: _Stream) -> list[Record]:
        held, stream.held = stream.held, []
        self._holding -= bool(held)
        self._held_bytes -= held_bytes(held)
        return held

    def _end_event(self, stream: _Stream, now_ns: int, out: Output) -> None:
        """Count the stream's event if it is a repeat. If its pattern has no window after all, it leaves."""
        event, windows = self._take_held(stream), self._windows
        if stream.lines == 1:
            window = windows.by_key.get(stream.key) if event else None
        else:
            window = windows.observe(stream.key, stream.id, stream.is_error, stream.time_ns, now_ns, out)
        if window is None or not event:
            out.release(event)
            return
        windows.count(window, event, *stream.span_ns)
        if stream.lines > 1:
            windows.report_surge(window, stream.time_ns, out)

    def _end_streams(self, idle_since_ns: int | None, now_ns: int, out: Output) -> None:
        idle = [(s.touched_ns, source) for source, s in self._streams.items()]
        for touched_ns, source in sorted(idle):
            if idle_since_ns is None or touched_ns <= idle_since_ns:
                self._end_event(self._streams.pop(source), now_ns or touched_ns, out)
        if not self._streams:
            self._streams.clear()
            self._sweep_ns = None

    def _make_room(self, max_bytes: int, now_ns: int, out: Output) -> None:
        """The largest of the three tables gives up some memory, until they all fit."""
        windows = self._windows
        while (is_over := self.size_bytes > max(max_bytes, 0)) or len(self) > (self._spec.max_count or len(self)):
            if is_over and self._learner.size_bytes > max(windows.size_bytes, self._streams_bytes):
                self._learner.forget_older_half()
            elif (not is_over or windows.size_bytes >= self._streams_bytes) and (window := windows.earliest()):
                self.evictions += 1
                windows.close(window, out)
            else:
                self._end_streams(None, now_ns, out)
