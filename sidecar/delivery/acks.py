"""Knowing when everything up to some point is done, though things finish in any order."""

from collections import OrderedDict
from collections.abc import Callable


class Ticket:
    __slots__ = ("place",)

    def __init__(self, place: int) -> None:
        self.place = place  # 0 once closed


class AckTracker:
    __slots__ = ("_count", "_open", "_waiting")

    def __init__(self) -> None:
        self._count = 0  # debts and waiters are numbered in one series
        self._open: OrderedDict[int, int] = OrderedDict()  # tickets open, by place
        self._waiting: OrderedDict[int, Callable[[], None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(self) -> Ticket:
        self._count += 1
        self._open[self._count] = 1
        return Ticket(self._count)

    def share(self, ticket: Ticket) -> Ticket:
        """Another ticket in the place of one that is open."""
        self._open[ticket.place] += 1
        return Ticket(ticket.place)

    def close(self, ticket: Ticket) -> None:
        """Closing twice is harmless."""
        place, ticket.place = ticket.place, 0
        if not place:
            return
        self._open[place] -= 1
        if not self._open[place]:
            del self._open[place]
        while self._waiting and next(iter(self._waiting)) < next(iter(self._open), self._count + 1):
            self._waiting.popitem(last=False)[1]()

    def then(self, callback: Callable[[], None]) -> int:
        """Call back once all the debts now open are closed. The result is for `cancel`."""
        self._count += 1
        waiter = self._count
        if self._open:
            self._waiting[waiter] = callback
        else:
            callback()
        return waiter

    def cancel(self, waiter: int) -> None:
        self._waiting.pop(waiter, None)
