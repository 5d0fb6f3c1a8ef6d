"""Tenants take turns on the event loop, which polls its sockets between any two turns."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, islice, takewhile, zip_longest

_TURN_SECONDS = 0.005
_SMALL_SECONDS = 0.025
_MOST_WOKEN = 32  # about as many small chunks as fit in a turn
_NOT_BEGUN = 0.0


@dataclass(slots=True, eq=False)
class _Waiter:
    woken: asyncio.Future[None]
    continuing: bool


class Scheduler:
    """Round robin, in which an owner that has had no turn lately goes first. An owner is usually a tenant's name.

    New work is usually short, so several waiters are woken for one turn, and those that find it over keep their
    places. A needless waking costs CPU, so it wakes at most twice as many as the last such turn served.
    Continuing work is woken alone, since it would delay the output and the acknowledgements of the others.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[Hashable, deque[_Waiter]] = OrderedDict()  # next first
        self._ends: float | None = None  # when the present turn is over; None if there is none
        self._small_ends: float | None = None
        self._served = 0  # waiters with new work, in the present turn
        self._most_woken = _MOST_WOKEN

    def has_time(self) -> bool:
        """Whether a small chunk may be processed where it is read. Those share some time in each pass of the loop."""
        if self._small_ends is None:
            self._small_ends = time.perf_counter() + _SMALL_SECONDS
            asyncio.get_running_loop().call_soon(self._end_pass)
            return True
        return time.perf_counter() < self._small_ends

    def _end_pass(self) -> None:
        self._small_ends = None

    def try_turn(self) -> bool:
        """Whether anybody may do one short step now, because nobody is waiting."""
        if self._ends is None:
            self._begin()
            return True
        return not self._waiting and not self._is_over()

    async def turn(self, owner: Hashable, continuing: bool = False) -> None:
        """Return when `owner` may do one short step. Work that is `continuing` goes before its owner's new work."""
        if self._ends is None:
            self._begin()
        elif self._is_over() or (not continuing and self._waiting.get(owner)):
            await self._wait(owner, continuing)

    async def run(self, steps: Iterable[Hashable]) -> None:
        """Run a generator that yields an owner before each of its steps."""
        for owner in steps:
            await self.turn(owner, continuing=True)

    def _is_over(self) -> bool:
        return self._ends is not None and time.perf_counter() >= self._ends

    async def _wait(self, owner: Hashable, continuing: bool) -> None:
        if owner not in self._waiting:
            self._waiting[owner] = deque()
            self._waiting.move_to_end(owner, last=False)
        loop, queue = asyncio.get_running_loop(), self._waiting[owner]
        waiter = _Waiter(loop.create_future(), continuing)
        if continuing:
            queue.appendleft(waiter)
        else:
            queue.append(waiter)
        try:
            await waiter.woken
            while self._ends != _NOT_BEGUN and self._is_over():
                waiter.woken = loop.create_future()
                await waiter.woken
            self._waiting.move_to_end(owner)
            self._served += not continuing
        finally:
            queue.remove(waiter)
            if self._ends == _NOT_BEGUN:  # also when it was cancelled, or nobody might wake the others
                self._begin()

    def _begin(self) -> None:
        self._ends = time.perf_counter() + _TURN_SECONDS
        asyncio.get_running_loop().call_soon(self._wake_next)

    def _wake_next(self) -> None:
        if self._served:
            self._most_woken, self._served = min(2 * self._served, _MOST_WOKEN), 0
        while self._waiting and not next(iter(self._waiting.values())):
            self._waiting.popitem(last=False)
        if not self._waiting:
            self._ends = None
            return
        self._ends = _NOT_BEGUN  # new arrivals wait until a woken one has begun
        queues = islice(filter(None, self._waiting.values()), self._most_woken)
        in_order = list(islice(filter(None, chain.from_iterable(zip_longest(*queues))), self._most_woken))
        for waiter in list(takewhile(lambda each: not each.continuing, in_order)) or in_order[:1]:
            if not waiter.woken.done():
                waiter.woken.set_result(None)
