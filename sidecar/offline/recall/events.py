"""Widens a search's matches to whole events, such as stack traces, whose lines may lie in several batches.

The lines of an event share an id, which also stands for their source. So a line that continues an event belongs with
the nearest earlier event that has its id and its writer, such as one backend of Postgres.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sidecar.chunk import Chunk, both
from sidecar.kernel import conventions
from sidecar.rules.events import for_condense
from sidecar.state.retained.batches import Batch, bodies, column

_WAITING_BYTES = 32 << 20  # an event's first line is found if at most this much lies between it and a line that matches
_BATCH_BYTES, _RECORD_BYTES = 2000, 100  # CPython's own overhead
_MOST_WRITERS = 16  # as in `condense`
_TEXT_FIELDS = [tuple(name.encode().split(b".")) for name in conventions.TEXT]

_Key = tuple[str, str, int]  # a tenant, a listener and an id


class Found(NamedTuple):
    batch: Batch
    mask: bytes  # the records that meet the query
    serial: int  # of its first record, among all that the search has read
    firsts: dict[int, tuple[int, int]]  # for each record that continues an event, the time and serial of its first line


@dataclass(eq=False)
class Candidate:
    batch: Batch
    mask: bytes  # the records that are eligible at all
    tests: list[bytearray]  # for each condition of the query, the records that meet it
    block_bytes: int  # the size of its block, if it is the first candidate from there
    serial: int = 0
    firsts: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return self.block_bytes + _BATCH_BYTES + _RECORD_BYTES * len(self.mask)

    @functools.cached_property
    def distinct_ids(self) -> set[int]:
        return set(column(self.batch.id))

    @functools.cached_property
    def times(self) -> list[int]:
        return list(column(self.batch.time))

    @functools.cached_property
    def _bodies(self) -> Chunk:
        return bodies([self.batch])

    def writer(self, index: int) -> bytes:
        texts = (self._bodies.text(index, path) for path in _TEXT_FIELDS)
        return for_condense().split(next(filter(None, texts), b""))[0]

    def result(self) -> Found:
        return Found(self.batch, functools.reduce(both, map(bytes, self.tests), self.mask), self.serial, self.firsts)


_Line = tuple[Candidate, int]


def whole_events(candidates: Iterable[Candidate]) -> Iterator[Found]:
    """An event meets a condition if any of its lines does. The batches keep their order."""
    events = _Events()
    for candidate in candidates:
        events.add(candidate)
        yield from events.release(_WAITING_BYTES)
    yield from events.release(0)


class _Events:
    def __init__(self) -> None:
        self._waiting: deque[Candidate] = deque()
        self._size_bytes = self._records = 0
        self._followed: set[int] = set()  # the ids that have had an event of several lines; most never do
        self._latest: dict[_Key, deque[list[_Line]]] = {}  # the lines of each id's latest events, newest first

    def add(self, candidate: Candidate) -> None:
        batch = candidate.batch
        candidate.serial, self._records = self._records, self._records + len(batch)
        if batch.continues or self._followed:
            if new := set(itertools.compress(column(batch.id), batch.continues)) - self._followed:
                self._followed |= new
                for earlier in self._waiting:
                    self._read(earlier, new)
            self._read(candidate, self._followed)
        self._waiting.append(candidate)
        self._size_bytes += candidate.size_bytes

    def release(self, max_bytes: int) -> Iterator[Found]:
        while self._size_bytes > max_bytes:
            candidate = self._waiting.popleft()
            self._size_bytes -= candidate.size_bytes
            if self._latest:
                self._forget(candidate)
            yield candidate.result()

    def _read(self, candidate: Candidate, wanted: set[int]) -> None:
        batch = candidate.batch
        if wanted.isdisjoint(candidate.distinct_ids):
            return
        ids = column(batch.id)
        for index, each in itertools.compress(enumerate(ids), map(wanted.__contains__, ids)):
            key = batch.tenant, batch.listener, each
            if (events := self._latest.get(key)) is None:
                events = self._latest[key] = deque(maxlen=_MOST_WRITERS)
            if batch.continues and batch.continues[index] and (lines := _written_by(events, candidate.writer(index))):
                events.remove(lines)
                _append(lines, candidate, index)
            else:
                lines = [(candidate, index)]
            events.appendleft(lines)

    def _forget(self, candidate: Candidate) -> None:
        batch = candidate.batch
        for each in candidate.distinct_ids & self._followed:
            key = batch.tenant, batch.listener, each
            events = ([line for line in lines if line[0] is not candidate] for lines in self._latest.pop(key, ()))
            if left := deque(filter(None, events), _MOST_WRITERS):
                self._latest[key] = left


def _written_by(events: Iterable[list[_Line]], writer: bytes) -> list[_Line] | None:
    """A line may name only part of its writer, or none."""
    for lines in events:
        candidate, index = lines[0]
        if not writer or candidate.writer(index).startswith(writer):
            return lines
    return None


def _append(lines: list[_Line], candidate: Candidate, index: int) -> None:
    """All the lines of an event agree on each condition."""
    previous, at = lines[-1]
    candidate.firsts[index] = previous.firsts.get(at) or (previous.times[at], previous.serial + at)
    for number, test in enumerate(candidate.tests):
        if previous.tests[number][at]:
            test[index] = 1
        elif test[index]:
            for earlier, row in lines:
                earlier.tests[number][row] = 1
    lines.append((candidate, index))
