"""The pipelines that have a timer, in the order in which they fall due."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

NEVER = 2**63
T = TypeVar("T")


class Timers(Generic[T]):
    """A timer only ever moves earlier, so it may fire early. Its owner then sets it again."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, T]] = []
        self._due_ns: dict[T, int] = {}
        self._numbers = itertools.count()

    def __contains__(self, owner: T) -> bool:
        return owner in self._due_ns

    def __iter__(self) -> Iterator[T]:
        return iter(self._due_ns)

    @property
    def next_ns(self) -> int:
        while self._heap and self._due_ns.get(self._heap[0][2]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else NEVER

    def set(self, owner: T, due_ns: int) -> None:
        if due_ns < self._due_ns.get(owner, NEVER):
            self._due_ns[owner] = due_ns
            heapq.heappush(self._heap, (due_ns, next(self._numbers), owner))
            if len(self._heap) > 2 * len(self._due_ns) + 100:
                self._heap = sorted(entry for entry in self._heap if self._due_ns.get(entry[2]) == entry[0])

    def cancel(self, owner: T) -> None:
        self._due_ns.pop(owner, None)

    def pop_due(self, now_ns: int) -> list[T]:
        due = []
        while self.next_ns <= now_ns:
            owner = heapq.heappop(self._heap)[2]
            del self._due_ns[owner]
            due.append(owner)
        return due
