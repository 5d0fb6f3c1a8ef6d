"""The dispatcher sends what a `SendQueue` has, once in each pass of the event loop, over long-lived connections.

Tenants share batches and connections. While a tenant has batches in flight it stays on their connection, which keeps
them in order. A batch that has failed, or is overdue, is sent again on a connection of its own. At most half of the
connections are used so, which leaves the rest to the tenants that are well.
"""

import asyncio
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial

from sidecar import log
from sidecar.config.listeners import OtlpOutputOptions, OutputOptions
from sidecar.delivery.batches import Batch
from sidecar.delivery.failure import Failure
from sidecar.delivery.fragments import TenantQueue
from sidecar.delivery.memory import MemoryBudget
from sidecar.delivery.retries import Retries
from sidecar.delivery.send_queue import SendQueue
from sidecar.net.outputs.sender import Link, Sender, as_failure
from sidecar.wire import loki

_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_ASKED_DELAY = 0.05, 2.0, 300.0

Ready = OrderedDict[tuple[bytes, object], OrderedDict[TenantQueue, None]]
"""Queues with something to send, by the tag and the group of their first fragment. Both take turns."""


class _Connection:
    __slots__ = ("batches", "is_apart", "late", "link", "queues")

    def __init__(self, link: Link) -> None:
        self.link = link
        self.batches: list[Batch] = []  # in flight, oldest first
        self.queues: Counter[TenantQueue] = Counter()  # how many of them each has
        self.is_apart = False  # it takes nothing more until these are answered
        self.late: Batch | None = None  # the one that was overdue at the last tick


class Dispatcher:
    def __init__(
        self, send_queue: SendQueue, memory: MemoryBudget, to: OutputOptions, connect: Callable[[OutputOptions], Sender]
    ) -> None:
        self._send_queue, self._hop = send_queue, send_queue.hop
        self._memory, self._make_sender = memory, connect
        self._retries = Retries(send_queue)
        self._loop = asyncio.get_running_loop()
        self._connections: list[_Connection] = []
        self._connection_of: dict[TenantQueue, _Connection] = {}
        self._shared: Ready = OrderedDict()
        self._apart: Ready = OrderedDict()
        self._resting: set[TenantQueue] = set()  # they are backing off
        self._paused_until: dict[bytes, float] = {}  # by tag, as the next hop has asked
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending_bytes = 0
        self._connect_delay = 0.0
        self._is_connecting = self._will_flush = self._is_closed = False
        self._use(to)
        send_queue.on_work = self.wake

    def wake(self, queue: TenantQueue) -> None:
        """The queue may have something to send."""
        if not queue.waiting or queue in self._resting:
            return
        first = queue.waiting[0]
        ready = self._shared if first.group is None else self._apart
        key = self._hop.tag(first.tag), first.group
        if key not in ready:
            ready[key] = OrderedDict()
            if ready is self._apart and not queue.stalls:
                ready.move_to_end(key, last=False)
        ready[key][queue] = None
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._will_flush = False  # first, so that neither a fault nor work that this pass makes is left waiting
        for ready in (self._shared, self._apart):
            while ready and not self._is_closed and self._send_next(ready):
                pass

    def _send_next(self, ready: Ready) -> bool:
        """Returns False if it must wait for a connection."""
        key, queues = next(iter(ready.items()))
        tag, group = key
        first = next(iter(queues))
        connection = self._connection_of.get(first)
        taken: list[TenantQueue] = []
        if self._paused_until and (seconds := self._paused_until.get(tag, 0) - self._loop.time()) > 0:
            self._rest(list(queues), seconds)
            queues.clear()
        elif first in self._resting or (connection and not self._may_follow(first, group, connection)):
            del queues[first]  # the end of its rest, or an answer, wakes it again
        elif connection := connection or self._find_connection(first, is_apart=group is not None):
            batch = Batch(tag, group)
            batch.fill(self._send_queue, self._take_turns(queues, group, connection, taken))
            if batch.parts:
                self._send(batch, connection)
            for queue in taken:
                del queues[queue]
        else:
            return False
        if queues:
            ready.move_to_end(key)
        else:
            del ready[key]
        for queue in taken:
            self.wake(queue)
        return True

    def _take_turns(
        self, queues: Iterable[TenantQueue], group: object, connection: _Connection, taken: list[TenantQueue]
    ) -> Iterator[TenantQueue]:
        for queue in list(queues):
            own = self._connection_of.get(queue)
            if queue not in self._resting and (not own or (own is connection and self._may_follow(queue, group, own))):
                taken.append(queue)
                yield queue

    def _may_follow(self, queue: TenantQueue, group: object, connection: _Connection) -> bool:
        """Whether it may send while it has a batch in flight. After a failure it sends one at a time."""
        return group is None and not queue.backoff_seconds and self._has_room(connection)

    def _has_room(self, connection: _Connection) -> bool:
        """Batches in flight are copies of what is queued, so together they get a quarter of the budget."""
        most = self._to.max_frames if self._sending_bytes <= self._memory.limit_bytes // 4 else 1
        return len(connection.batches) < most and not connection.is_apart and connection.link.is_open

    def _send(self, batch: Batch, connection: _Connection) -> None:
        batch.sent_ns = self._send_queue.clock()
        connection.batches.append(batch)
        connection.is_apart = batch.group is not None
        for queue in batch.queues:
            connection.queues[queue] += 1
            self._connection_of[queue] = connection
        self._sending_bytes += batch.size_bytes
        parts, batch.parts = batch.parts, []
        try:
            connection.link.send(batch.tag, parts, partial(self._on_answer, batch, connection))
        except Exception as error:
            self._loop.call_soon(self._on_answer, batch, connection, as_failure(error))

    def _on_answer(self, batch: Batch, connection: _Connection, failure: Failure | None) -> None:
        self._sending_bytes -= batch.size_bytes
        connection.batches.remove(batch)
        if not connection.batches:
            connection.is_apart = False
        if not batch.is_abandoned:
            self._let_go(batch, connection)
        if failure is None:
            self._retries.acknowledged(batch)
        else:
            self._on_failure(batch, failure)
        for queue in batch.queues:
            self.wake(queue)
        if self._shared or self._apart:
            self._flush_soon()

    def _let_go(self, batch: Batch, connection: _Connection) -> None:
        for queue in batch.queues:
            if (count := connection.queues.pop(queue)) > 1:
                connection.queues[queue] = count - 1
            else:
                del self._connection_of[queue]

    def _on_failure(self, batch: Batch, failure: Failure) -> None:
        if not self._is_closed:
            listener = batch.queues[0].pipeline.listener
            log.warning("the next hop did not take a batch", listener=listener, to=self._to.address, cause=failure)
        if failure.retry_after_seconds:
            until = self._loop.time() + min(failure.retry_after_seconds, _LONGEST_ASKED_DELAY)
            self._paused_until[batch.tag] = max(until, self._paused_until.get(batch.tag, 0))
        if self._retries.failed(batch, failure):
            queues = [queue for queue in batch.queues if queue not in self._resting]
            delay = _doubled(min((queue.backoff_seconds for queue in queues), default=0))
            for queue in queues:
                queue.backoff_seconds = delay
            self._rest(queues, delay * random.uniform(0.5, 1))

    def _rest(self, queues: list[TenantQueue], seconds: float) -> None:
        def end() -> None:
            self._resting.difference_update(queues)
            for queue in queues:
                self.wake(queue)

        self._resting.update(queues)
        self._loop.call_later(seconds, end)

    def tick(self) -> None:
        self._send_queue.tick()
        self._retries.tick()
        self._paused_until = {tag: until for tag, until in self._paused_until.items() if until > self._loop.time()}
        overdue_ns = self._send_queue.clock() - self._hop.deadline_ns
        for connection in self._connections:
            if connection.batches and connection.batches[0].sent_ns < overdue_ns and self._to.max_connections > 1:
                # Wait for one more tick, since the answer may have come while the event loop was busy.
                if connection.late is connection.batches[0]:
                    self._set_apart(connection)
                connection.late = connection.batches[0]
        if self._shared or self._apart:
            self._flush_soon()

    def _set_apart(self, connection: _Connection) -> None:
        """A tenant that is alone on an overdue connection goes on waiting. Several may be holding each other up."""
        connection.is_apart = True
        if len(connection.queues) > 1:
            for batch in connection.batches:
                self._abandon(batch, connection)

    def _abandon(self, batch: Batch, connection: _Connection) -> None:
        if not batch.is_abandoned:
            self._let_go(batch, connection)
            self._retries.abandon(batch)
            for queue in batch.queues:
                self.wake(queue)

    def _find_connection(self, queue: TenantQueue, is_apart: bool) -> _Connection | None:
        """If there is none, it starts to open one, or to free one."""
        if is_apart:
            in_use = [each for each in self._connections if each.is_apart and each.queues]
            if len(in_use) >= max(self._to.max_connections // 2, 1) and not self._cut_off(in_use, queue):
                return None
        for connection in self._connections:
            if self._has_room(connection) and not (is_apart and connection.batches):
                return connection
        self._connections = [each for each in self._connections if each.batches or each.link.is_open]
        has_place = len(self._connections) < self._to.max_connections
        if not self._is_connecting and (has_place or self._cut_off(self._connections, queue)):
            self._is_connecting = True
            self._spawn(self._connect(self._sender))
        return None

    def _cut_off(self, connections: list[_Connection], queue: TenantQueue) -> bool:
        """Close the connection that has been overdue for longest, so that this queue gets a turn.

        Each time that a queue is cut off itself, it waits twice as long. So a hop that is only slow gets to answer.
        """
        late = [each for each in connections if each.batches and each.late is each.batches[0]]
        oldest = min(late, key=lambda each: each.batches[0].sent_ns, default=None)
        if not oldest or self._send_queue.clock() - oldest.batches[0].sent_ns < self._hop.deadline_ns << queue.stalls:
            return False
        for stalled in oldest.queues:
            stalled.stalls += 1
        for batch in oldest.batches:
            self._abandon(batch, oldest)
        self._connections.remove(oldest)
        oldest.link.close()
        return True

    async def _connect(self, sender: Sender) -> None:
        try:
            link = await sender.connect()
        except Exception as error:
            self._hop.reachable = False
            self._hop.retries += 1
            log.warning("the next hop failed; retrying", to=self._to.address, cause=as_failure(error))
            self._connect_delay = _doubled(self._connect_delay)
            await asyncio.sleep(self._connect_delay * random.uniform(0.5, 1))
        else:
            self._hop.reachable, self._connect_delay = True, 0
            if sender is self._sender:
                self._connections.append(_Connection(link))
            else:
                link.close()
        self._is_connecting = False
        self._flush_soon()

    def reload(self, to: OutputOptions) -> None:
        """If the options have changed, batches on their way through the old sender fail, and are sent again."""
        if to != self._to:
            self._disconnect()
            self._spawn(self._sender.close())
            self._use(to)

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._disconnect()
        await self._sender.close()

    def _use(self, to: OutputOptions) -> None:
        self._to, self._sender = to, self._make_sender(to)
        self._hop.max_bytes = self._hop.batch_bytes = to.max_size
        self._send_queue.spool_after_ns = to.spool_after
        is_loki = isinstance(to, OtlpOutputOptions) and to.protocol == "http" and to.path.endswith(loki.PATH)
        self._hop.late_ns = loki.LATE_NS if is_loki else None

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.pop().link.close()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _doubled(delay: float) -> float:
    return min(2 * delay or _FIRST_DELAY, _LONGEST_DELAY)
