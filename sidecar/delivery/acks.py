"""Tracking which output has been acknowledged, and so when a sender may be acknowledged in turn."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sidecar import log
from sidecar.chunk import Chunk
from sidecar.engine.output import Output
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.retention import Settle
from sidecar.state.store import Store


class Ticket:
    __slots__ = ("place",)

    def __init__(self, place: int) -> None:
        self.place = place  # its place in its tracker's order, or 0 once it is complete


class AckTracker:
    """Tells when everything tracked so far is complete, although things complete in any order."""

    __slots__ = ("_count", "_pending", "_waiting")

    def __init__(self) -> None:
        self._count = 0  # tickets and callbacks are numbered in one series
        self._pending: OrderedDict[int, int] = OrderedDict()  # how many tickets are pending in each place
        self._waiting: OrderedDict[int, Callable[[], None]] = OrderedDict()

    @property
    def is_complete(self) -> bool:
        return not self._pending

    def track(self) -> Ticket:
        self._count += 1
        self._pending[self._count] = 1
        return Ticket(self._count)

    def split(self, ticket: Ticket) -> Ticket:
        """Another ticket in the same place as a pending one."""
        self._pending[ticket.place] += 1
        return Ticket(ticket.place)

    def complete(self, ticket: Ticket) -> None:
        """Completing a ticket twice is harmless."""
        place, ticket.place = ticket.place, 0
        if not place:
            return
        self._pending[place] -= 1
        if not self._pending[place]:
            del self._pending[place]
        while self._waiting and next(iter(self._waiting)) < next(iter(self._pending), self._count + 1):
            self._waiting.popitem(last=False)[1]()

    def then(self, callback: Callable[[], None]) -> int:
        """Call back once all the tickets that are pending now are complete. Pass the result to `cancel`."""
        self._count += 1
        waiter = self._count
        if self._pending:
            self._waiting[waiter] = callback
        else:
            callback()
        return waiter

    def cancel(self, waiter: int) -> None:
        self._waiting.pop(waiter, None)


class AckBarrier:
    """Calls back once several trackers are complete. Every relayed chunk is acknowledged through one of these.

    It waits for the output of earlier chunks too, so a retry that was wholly suppressed still waits for its first copy.
    """

    __slots__ = ("_callback", "_left", "_waiters")

    def __init__(self, trackers: Sequence[AckTracker], callback: Callable[[], None]) -> None:
        pending = [tracker for tracker in trackers if not tracker.is_complete]
        self._callback, self._left = callback, len(pending) + 1
        self._waiters = [(tracker, tracker.then(self._one_less)) for tracker in pending]
        self._one_less()

    def _one_less(self) -> None:
        self._left -= 1
        if not self._left:
            self._callback()

    def cancel(self) -> None:
        """The sender has gone. Its output is still delivered."""
        for tracker, waiter in self._waiters:
            tracker.cancel(waiter)


class PipelineAcks:
    """The trackers of one pipeline."""

    __slots__ = ("committed", "delivered", "safe")

    def __init__(self) -> None:
        self.safe = AckTracker()  # for output that is neither delivered nor in the state folder yet
        self.delivered = AckTracker()  # for output that its destination has not yet acknowledged
        self.committed = AckTracker()  # for the stored copies of the records that its rules hold or drop


class PendingAck(NamedTuple):
    """Some output that its destination has not yet acknowledged."""

    acks: PipelineAcks
    safe: Ticket
    delivered: Ticket

    def split(self) -> "PendingAck":
        """Another one in the same place in the order, for a part of this output."""
        return PendingAck(self.acks, self.acks.safe.split(self.safe), self.acks.delivered.split(self.delivered))

    def stored(self) -> None:
        self.acks.safe.complete(self.safe)

    def complete(self) -> None:
        self.acks.safe.complete(self.safe)
        self.acks.delivered.complete(self.delivered)


class TrackedOutput(Output[Pipeline]):
    """An output whose destination acknowledges what it gets."""

    def __init__(self) -> None:
        self._acks: WeakKeyDictionary[Pipeline, PipelineAcks] = WeakKeyDictionary()

    def acks(self, pipeline: Pipeline) -> PipelineAcks:
        return self._acks.get(pipeline) or self._acks.setdefault(pipeline, PipelineAcks())

    def track(self, pipeline: Pipeline) -> PendingAck:
        acks = self.acks(pipeline)
        return PendingAck(acks, acks.safe.track(), acks.delivered.track())

    def block(self, pipeline: Pipeline, error: Exception) -> None:
        """Some records could not be queued, but their keys would suppress a retry. So acknowledge nothing more."""
        log.bug("output could not be queued; its tenant is pushed back until a restart", error, tenant=pipeline.tenant)
        self.track(pipeline)

    def when_safe(self, pipeline: Pipeline, callback: Callable[[], None]) -> None:
        self.acks(pipeline).safe.then(callback)

    def when_delivered(self, pipeline: Pipeline, callback: Callable[[], None]) -> None:
        self.acks(pipeline).delivered.then(callback)

    def wait_for_commit(self, pipeline: Pipeline, store: Store) -> None:
        acks = self.acks(pipeline)
        for tracker in (acks.safe, acks.committed):
            store.then(partial(tracker.complete, tracker.track()))

    def wait_for_retention(self, pipeline: Pipeline) -> Settle:
        return self._until_retained(pipeline, partial(self.write_unretained, pipeline))

    def _until_retained(self, pipeline: Pipeline, write: Callable[[Chunk, PendingAck], None]) -> Settle:
        ack = self.track(pipeline)
        committed = ack.acks.committed.track()

        def settle(unretained: Chunk | None) -> None:
            if unretained:
                write(unretained, ack)
            ack.complete()
            ack.acks.committed.complete(committed)

        return settle

    @abstractmethod
    def write_unretained(self, pipeline: Pipeline, chunk: Chunk, ack: PendingAck) -> None:
        """Send on records that could not be retained. Track them with parts of `ack`, which senders are waiting for."""

    def is_safe(self, pipeline: Pipeline) -> bool:
        return self.acks(pipeline).safe.is_complete

    def is_delivered(self, pipeline: Pipeline) -> bool:
        return self.acks(pipeline).delivered.is_complete
