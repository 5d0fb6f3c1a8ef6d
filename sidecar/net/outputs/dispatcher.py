"""The dispatcher takes frames from a `SendQueue`, gives them to a `Sender`, and retries them with back-off."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine

from sidecar import log
from sidecar.config.listeners import OutputOptions
from sidecar.delivery.fragments import Fault, Frame, TenantQueue
from sidecar.delivery.memory import MemoryBudget
from sidecar.delivery.send_queue import SendQueue
from sidecar.net.outputs.combining import FEWEST_TENANTS, Combiner
from sidecar.net.outputs.sender import Failure, Send, Sender
from sidecar.net.outputs.stdout import StdoutSender

_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_ASKED_DELAY = 0.05, 2.0, 300.0


def _start(send: Send, frame: Frame) -> asyncio.Future[None]:
    """A sender that raises has failed like any other, so that its frame goes back to the queue."""
    try:
        return send(frame.queue.pipeline.tenant, frame.tag, frame.packed)
    except Exception as error:
        failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        failed.set_exception(error)
        return failed


class Dispatcher:
    """Each tenant with output has a task of its own, so that one tenant's stall does not hold up another.

    The exception is many tenants that have a little output at the same moment. One task sends all of that.
    """

    def __init__(
        self, send_queue: SendQueue, memory: MemoryBudget, to: OutputOptions, connect: Callable[[OutputOptions], Sender]
    ) -> None:
        self._send_queue, self._memory, self._connect = send_queue, memory, connect
        self._wakeups: dict[TenantQueue, asyncio.Event] = {}  # for each queue that has a task
        self._ready: dict[TenantQueue, None] = {}  # the queues that have had output in this pass of the event loop
        self._combined: set[TenantQueue] = set()  # those that have a frame in a combined one
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(to.max_connections)
        self._sending_bytes, self._closed = 0, False
        self._use(to)

    def wake(self, queue: TenantQueue) -> None:
        """The queue has something to send."""
        if queue in self._wakeups:
            self._wakeups[queue].set()
        elif not self._closed and queue not in self._combined:
            if not self._ready:
                self._spawn(self._send_ready())
            self._ready[queue] = None

    def reload(self, to: OutputOptions) -> None:
        """If the options have changed, frames on their way through the old sender fail, and are sent again."""
        if to != self._to:
            self._spawn(self._sender.close())
            self._use(to)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._sender.close()

    def _use(self, to: OutputOptions) -> None:
        self._to, self._sender, self._combiner = to, self._connect(to), Combiner(self._send_queue)
        self._send_queue.max_bytes, self._send_queue.spool_after_ns = to.max_size, to.spool_after

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _send_ready(self) -> None:
        ready = [queue for queue in self._ready if queue not in self._wakeups and queue not in self._combined]
        self._ready = {}
        if len(ready) >= FEWEST_TENANTS and not isinstance(self._sender, StdoutSender):  # its lines name their tenant
            for frames in self._combiner.take(ready, self._spare_bytes):
                self._sending_bytes += sum(len(frame.packed.payload) for frame in frames)
                self._combined.update(frame.queue for frame in frames)
                self._spawn(self._send_combined(frames))
        alone = [queue for queue in ready if queue not in self._combined]
        for queue in alone:
            self._wakeups[queue] = asyncio.Event()
        for queue in alone[1:]:
            self._spawn(self._send_until_empty(queue))
        if alone:
            await self._send_until_empty(alone[0])

    async def _send_combined(self, frames: list[Frame]) -> None:
        is_acknowledged = False
        try:
            async with self._slots:
                is_acknowledged = await self._combiner.send(self._sender.link(), frames)
        finally:
            for frame in frames:
                self._sending_bytes -= len(frame.packed.payload)
                if is_acknowledged:
                    self._send_queue.acknowledged(frame)
                else:
                    self._send_queue.failed(frame, Fault.UNREACHABLE, "a combined frame failed")
                self._combined.remove(frame.queue)
                if frame.queue.waiting:
                    self.wake(frame.queue)

    async def _send_until_empty(self, queue: TenantQueue) -> None:
        delay = 0.0
        try:
            while queue.waiting:
                async with self._slots:
                    moved_ns = queue.moved_ns
                    failure = await self._send_on_one_link(queue, one_at_a_time=delay > 0)
                    delay = 0.0 if failure is None or queue.moved_ns != moved_ns else delay
                    if failure is None:
                        continue
                    delay, listener = min(delay * 2 or _FIRST_DELAY, _LONGEST_DELAY), queue.pipeline.listener
                    log.warning("the next hop failed; retrying", listener=listener, to=self._to.address, cause=failure)
                    if not self._send_queue.reachable:  # keep the slot, or a thousand tenants would each try to connect
                        await asyncio.sleep(delay * random.uniform(0.5, 1))
                        continue
                pause = delay * random.uniform(0.5, 1) if failure.back_off else 0
                await asyncio.sleep(max(pause, min(failure.retry_after_seconds, _LONGEST_ASKED_DELAY)))
        finally:
            del self._wakeups[queue]

    async def _send_on_one_link(self, queue: TenantQueue, one_at_a_time: bool) -> Failure | None:
        """Send until the queue is empty, a frame fails, or another tenant needs the slot."""
        in_flight: dict[asyncio.Future[None], tuple[Frame, float]] = {}  # each with the time when it was sent
        wakeup, failure, sent = self._wakeups[queue], None, 0
        try:
            async with self._sender.link() as send:
                self._send_queue.reachable = True
                while True:
                    while (
                        failure is None
                        and self._may_send(len(in_flight), sent, one_at_a_time)
                        and (frame := self._send_queue.take(queue))
                    ):
                        future = _start(send, frame)
                        future.add_done_callback(lambda _: wakeup.set())
                        in_flight[future], sent = (frame, time.monotonic()), sent + 1
                        self._sending_bytes += len(frame.packed.payload)
                    if not in_flight:
                        return failure
                    await wakeup.wait()
                    wakeup.clear()
                    for future in [future for future in in_flight if future.done()]:
                        outcome = self._report(*in_flight.pop(future), future)
                        one_at_a_time = outcome is not None
                        if outcome and (not failure or outcome.retry_after_seconds > failure.retry_after_seconds):
                            failure = outcome
        except Failure as unreachable:
            self._send_queue.reachable = False
            self._send_queue.retries += 1
            return unreachable
        except Exception as error:  # the task must outlive it, or the queue would never move again
            log.bug("a sender failed", error, listener=queue.pipeline.listener)
            return Failure(Fault.UNREACHABLE, type(error).__name__)
        finally:
            for future, (frame, _) in in_flight.items():
                future.cancel()
                self._sending_bytes -= len(frame.packed.payload)
                self._send_queue.failed(frame, Fault.UNREACHABLE, "stopped")

    @property
    def _spare_bytes(self) -> int:
        """Frames in flight are copies of what is queued, so together they get a quarter of the budget."""
        return self._memory.limit_bytes // 4 - self._sending_bytes

    def _may_send(self, in_flight: int, sent: int, one_at_a_time: bool) -> bool:
        if sent >= self._to.max_frames and len(self._tasks) > self._to.max_connections:
            return False
        return in_flight < (1 if one_at_a_time or self._spare_bytes < 0 else self._to.max_frames)

    def _report(self, frame: Frame, sent_at: float, future: asyncio.Future[None]) -> Failure | None:
        """Tell the send queue what became of a frame."""
        self._sending_bytes -= len(frame.packed.payload)
        error = Failure(Fault.UNREACHABLE, "the call was cancelled") if future.cancelled() else future.exception()
        if error is None:
            self._combiner.note_answer(time.monotonic() - sent_at)
            self._send_queue.acknowledged(frame)
            return None
        if not isinstance(error, Failure):
            log.bug("a sender failed", error, listener=frame.queue.pipeline.listener)
            error = Failure(Fault.UNREACHABLE, type(error).__name__)
        error.back_off = self._send_queue.failed(frame, error.fault, str(error))
        return error
