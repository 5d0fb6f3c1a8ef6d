"""Tenants take turns on the event loop, which polls its sockets between any two turns."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable

_TURN_SECONDS = 0.005


class Scheduler:
    """Round robin, in which an owner that has had no turn lately goes first. An owner is usually a tenant's name."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Hashable, deque[asyncio.Future[None]]] = OrderedDict()  # next first
        self._ends: float | None = None  # when the present turn is over; None if there is none

    async def turn(self, owner: Hashable, continuing: bool = False) -> None:
        """Return when `owner` may do one short step. Work that is `continuing` goes before its owner's new work."""
        if self._ends is None:
            self._begin()
        elif time.perf_counter() >= self._ends or (not continuing and self._waiting.get(owner)):
            if owner not in self._waiting:
                self._waiting[owner] = deque()
                self._waiting.move_to_end(owner, last=False)
            woken = asyncio.get_running_loop().create_future()
            self._waiting[owner].appendleft(woken) if continuing else self._waiting[owner].append(woken)
            try:
                await woken
            finally:
                if not woken.cancelled():
                    self._begin()

    async def run(self, steps: Iterable[Hashable]) -> None:
        """Run a generator that yields an owner before each of its steps."""
        for owner in steps:
            await self.turn(owner, continuing=True)

    def _begin(self) -> None:
        self._ends = time.perf_counter() + _TURN_SECONDS
        asyncio.get_running_loop().call_soon(self._wake_next)

    def _wake_next(self) -> None:
        while self._waiting:
            owner, sleepers = next(iter(self._waiting.items()))
            if not sleepers:
                del self._waiting[owner]
            elif not (woken := sleepers.popleft()).cancelled():
                self._waiting.move_to_end(owner)
                self._ends = 0.0  # all others wait until it has begun
                woken.set_result(None)
                return
        self._ends = None
