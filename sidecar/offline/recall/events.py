"""Widens a search's matches to whole events, such as stack traces, whose lines may lie in several batches.

The lines of an event share an id, which also stands for their source. So a line that continues an event belongs with
the nearest earlier record that has its id.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sidecar.chunk import both
from sidecar.state.retained.batches import Batch, column

_WAITING_BYTES = 32 << 20  # an event's first line is found if at most this much lies between it and a line that matches
_BATCH_BYTES, _RECORD_BYTES = 2000, 100  # CPython's own overhead

_Key = tuple[str, str, int]  # a tenant, a listener and an id


class Found(NamedTuple):
    batch: Batch
    mask: bytes  # the records that meet the query
    segment: str  # its id
    end: int  # how many of the segment's records come before the next batch


@dataclass(slots=True)
class Candidate:
    found: Found  # its mask has the records that are eligible at all
    tests: list[bytearray]  # for each condition of the query, the records that meet it
    block_bytes: int  # the size of its block, if it is the first candidate from there

    @property
    def size_bytes(self) -> int:
        return self.block_bytes + _BATCH_BYTES + _RECORD_BYTES * len(self.found.mask)

    def result(self) -> Found:
        return self.found._replace(mask=functools.reduce(both, map(bytes, self.tests), self.found.mask))


_Line = tuple[Candidate, int]


def whole_events(candidates: Iterable[Candidate]) -> Iterator[Found]:
    """An event meets a condition if any of its lines does. The batches keep their order."""
    events = _Events()
    for candidate in candidates:
        events.add(candidate)
        yield from events.release(_WAITING_BYTES if candidate.tests else 0)
    yield from events.release(0)


class _Events:
    def __init__(self) -> None:
        self._waiting: deque[Candidate] = deque()
        self._size_bytes = 0
        self._unread: deque[Candidate] = deque()  # the latest of those; they matter only if a later batch has an event
        self._latest: dict[_Key, list[_Line]] = {}  # the lines of each id's latest event

    def add(self, candidate: Candidate) -> None:
        self._waiting.append(candidate)
        self._size_bytes += candidate.size_bytes
        self._unread.append(candidate)
        if candidate.tests and candidate.found.batch.continues:
            while self._unread:
                self._read(self._unread.popleft())

    def release(self, max_bytes: int) -> Iterator[Found]:
        while self._size_bytes > max_bytes:
            candidate = self._waiting.popleft()
            self._size_bytes -= candidate.size_bytes
            if self._unread and self._unread[0] is candidate:
                self._unread.popleft()
            else:
                self._forget(candidate)
            yield candidate.result()

    def _read(self, candidate: Candidate) -> None:
        batch, eligible = candidate.found.batch, candidate.found.mask
        ids = column(batch.id)
        if not batch.continues and 0 not in eligible:  # only the last record of each id can be continued
            rows: Iterable[tuple[int, int]] = dict(zip(ids, range(len(ids)), strict=True)).items()
        else:
            rows = ((each, index) for index, each in enumerate(ids) if eligible[index])
        for each, index in rows:
            key = batch.tenant, batch.listener, each
            if batch.continues and batch.continues[index] and (lines := self._latest.get(key)):
                _append(lines, candidate, index)
            else:
                self._latest[key] = [(candidate, index)]

    def _forget(self, candidate: Candidate) -> None:
        batch = candidate.found.batch
        for each in set(column(batch.id)):
            key = batch.tenant, batch.listener, each
            if left := [line for line in self._latest.pop(key, ()) if line[0] is not candidate]:
                self._latest[key] = left


def _append(lines: list[_Line], candidate: Candidate, index: int) -> None:
    """All the lines of an event agree on each condition."""
    previous, at = lines[-1]
    for number, test in enumerate(candidate.tests):
        if previous.tests[number][at]:
            test[index] = 1
        elif test[index]:
            for earlier, row in lines:
                earlier.tests[number][row] = 1
    lines.append((candidate, index))
