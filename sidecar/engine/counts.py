"""Keeps the state folder's copy of a pipeline's open counts up to date, step by step.

Each step that changes a count appends an entry to a stream, before its sender is acknowledged. After a crash the counts
are sent as the summaries that they would have become. A checkpoint writes them all again, so that old entries can go.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from sidecar import log
from sidecar.chunk import Chunk, selector
from sidecar.engine.held import stored_item
from sidecar.engine.sequence import Sequence
from sidecar.engine.stage import Stage
from sidecar.kernel.types import DROPPED, HELD, RELEASED
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.stateful import OpenCounts, Rule
from sidecar.state.counts import Counter, Entry, Positions, Replay, Section, dump_entry
from sidecar.state.database import StateError
from sidecar.state.records import dump_records
from sidecar.state.store import Store
from sidecar.state.streams import Stream

_SPARE_BYTES, _GROWTH = 64 << 10, 4  # a checkpoint is due when the stream is this much larger than the last one
_DROPPED, _TAKEN = selector(DROPPED), selector(DROPPED, HELD)


class StoredCounts:
    def __init__(self, store: Store, listener: str, tenant: str, sequence: Sequence) -> None:
        self._store, self._sequence = store, sequence
        self._stream = Stream(listener, tenant)
        self._counters: dict[Stage, tuple[Rule, Counter]] = {}
        self._numbers = itertools.count()  # of counters and of steps
        self._waiting: deque[tuple[Stream, bytes, bool]] = deque()  # entries, each with whether it must be synced
        self._committed: deque[Callable[[], None]] = deque()  # for each of those
        self._checkpoint_bytes = 0
        self._is_stale = False  # the stream has what it should not, or lacks what it should have
        self._replaced: tuple[Stream, int] | None = None  # a checkpoint has replaced its items up to this id
        # Of the step that is under way:
        self._taken: list[Positions] = []
        self._released: list[Chunk] = []

    def follow(self, stages: list[Stage]) -> None:
        """Call it between steps, whenever the stages or their rules have changed."""
        old, self._counters = self._counters, {}
        for index, stage in enumerate(stages):
            if stage.stateful and stage.keeps_counts:
                rule, known = old.get(stage, (None, None))
                if rule is not stage.rule:
                    known = None
                    stage.rule.changed_counts(False)  # from here on it notes its changes
                passed = stages if stage.later_edits.rules else stages[: index + 1]  # no edit may run twice
                item = stored_item("", "", stage, [each.options for each in passed])
                number = known.number if known else next(self._numbers)
                self._counters[stage] = stage.rule, Counter(number, item.label, item.note, *stage.stateful.count_fields)
        self._is_stale |= self._counters != old and self._stream.size_bytes > 0

    def note_outcome(self, stage: Stage, fed: Chunk, outcome: Outcome, context: RuleContext) -> None:
        if context.chunk_key and outcome.verdicts:
            self._taken.append(fed.positions(outcome.verdicts.translate(_TAKEN if stage.holds_counts else _DROPPED)))
        if outcome.carrying:
            self._released.append(stage.later_edits.apply(outcome.carrying))

    def note_output(self, chunk: Chunk) -> None:
        if self._counters and 1 in (released := chunk.flagged(RELEASED)):
            self._released.append(chunk.take(released))

    def end_step(self, chunk: Chunk | None = None, context: RuleContext | None = None) -> bool:
        """Store what has changed. If it returns False, have the rules release all, and then call `start_again`."""
        taken, released, self._taken, self._released = self._taken, self._released, [], []
        entry, must_sync = Entry(next(self._numbers)), False
        try:
            for stage, (rule, _) in self._counters.items():
                if (changed := rule.changed_counts(bool(stage.later_edits.rules)))[1]:
                    entry.sections.append(self._section(stage, changed))
                    must_sync |= stage.holds_counts
            if entry.sections:
                entry.released = [dump_records(each, self._stream.listener) for each in released]
        except Exception as error:
            log.bug("counts could not be stored, and were sent", error, tenant=self._stream.tenant)
            return False
        rest: list[Positions] = []  # what a retry can leave out once the output is safe
        if chunk and context and context.chunk_key:
            is_relay = context.counts is None  # a caller of `Process` may have missed output that counts as safe
            entry.chunk_key, entry.taken = context.chunk_key, taken if is_relay or not released else []
            if is_relay and ((whole := chunk.positions(b"\1" * len(chunk))) not in taken or not entry.sections):
                rest = [whole]
        if entry.sections and not self._write(entry, must_sync):
            log.warning("the state folder is full, so rules send their counts at once", tenant=self._stream.tenant)
            return False
        if rest or entry.released:
            safe = Entry(entry.step, entry.chunk_key, rest, is_safe=True)
            self._sequence.safe.then(partial(self._mark_safe, self._stream, dump_entry(safe)))
        return True

    def start_again(self) -> None:
        """The rules have released all that they could, and the stream is deleted once that is safe."""
        self._taken, self._released = [], []
        for rule, _ in self._counters.values():
            rule.changed_counts(False)
        if (old := self._stream).size_bytes or self._waiting:
            self._stream, self._checkpoint_bytes = Stream(old.listener, old.tenant), 0
            self._sequence.safe.then(partial(self._store.trim, old))
        self._is_stale = self._has_counts()

    def delete(self) -> None:
        """Call it when all output is safe, and nothing that the rules still count is needed."""
        self._store.trim(self._stream)

    def read_back(self, stage: Stage) -> Iterator[Chunk]:
        """What a rule that has failed was counting."""
        replay, stream = Replay(), self._stream
        for item in stream.items:
            try:
                replay.add(self._store.read(item))
            except StateError as error:
                log.error("cannot read counts from the state folder", cause=error)
        replay.add(b"".join([stream.tail, *(data for own, data, _ in self._waiting if own is stream)]))
        number = self._counters[stage][1].number
        return (chunk for counter, chunk in replay.records() if counter.number == number)

    @property
    def is_settled(self) -> bool:
        """Whether `checkpoint` has nothing to do until the next step."""
        if self._is_stale or self._replaced or self._waiting or self._sequence.safe.pending:
            return False
        return not self._stream.size_bytes or self._has_counts()

    def checkpoint(self) -> Iterator[None]:
        """Call it about once a second. If a checkpoint is due, it writes one part in each step."""
        if self._replaced:  # only now, so that the keys of the latest chunks have outlasted their acknowledgements
            self._store.trim(*self._replaced)
            self._replaced = None
        if not self._is_due():
            return
        stream, counters, self._is_stale = self._stream, self._counters, False
        self._store.seal(stream)
        last_id, size_bytes = stream.items[-1].id if stream.items else 0, stream.size_bytes
        self._checkpoint_bytes = size_bytes  # so that no other is due before the old items have gone
        written_bytes = 0
        for stage, (rule, _) in counters.items():
            for part in rule.open_counts():
                if not part[1]:
                    written = 0
                elif not (written := self._write(Entry(next(self._numbers), sections=[self._section(stage, part)]))):
                    self._is_stale = True
                    return
                written_bytes += written
                yield
                if self._stream is not stream or self._counters is not counters:
                    self._is_stale = True
                    return
        self._sequence.safe.then(partial(self._note_replaced, stream, last_id, written_bytes))

    def _note_replaced(self, stream: Stream, last_id: int, checkpoint_bytes: int) -> None:
        if stream is self._stream:
            self._replaced, self._checkpoint_bytes = (stream, last_id), checkpoint_bytes

    def _is_due(self) -> bool:
        size_bytes = self._stream.size_bytes
        if self._is_stale or size_bytes > _GROWTH * self._checkpoint_bytes + _SPARE_BYTES:
            return True
        return size_bytes > 0 and not (self._has_counts() or self._sequence.safe.pending)

    def _has_counts(self) -> bool:
        return any(rule.has_counts for rule, _ in self._counters.values())

    def _section(self, stage: Stage, counts: OpenCounts) -> Section:
        (records, index), (rule, counter) = counts, self._counters[stage]
        stored = dump_records(stage.later_edits.apply(records), self._stream.listener) if records else b""
        return Section(counter, rule.seed, index, stored)

    def _write(self, entry: Entry, must_sync: bool = False) -> int:
        """Returns its size, or 0 if there is no room for it.

        It waits for the copies of held and retained records, since it tells a retry to leave those out.
        """
        data = dump_entry(entry)
        if not self._store.reserve(len(data)):
            return 0
        if self._waiting or self._sequence.copied.pending:
            self._waiting.append((self._stream, data, must_sync))
            self._committed.append(self._sequence.expect_counts())
            self._sequence.copied.then(self._append_oldest)
        elif not self._store.append(self._stream, data, must_sync):
            self._store.then(self._sequence.expect_counts())
        return len(data)

    def _append_oldest(self) -> None:
        committed = self._committed.popleft()
        if self._store.append(*self._waiting.popleft()):
            committed()
        else:
            self._store.then(committed)

    def _mark_safe(self, stream: Stream, data: bytes) -> None:
        """Without this mark, a crash only causes duplicates."""
        if stream is self._stream and self._store.reserve(len(data)):
            self._store.append(stream, data)
