"""The half of a relay that every protocol shares: admitting chunks, and pumping the ledger to a next hop."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sidecar import log
from sidecar.chunk import SECOND, Chunk, Codec
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.delivery.backpressure import Reservation
from sidecar.delivery.barrier import AckBarrier
from sidecar.delivery.retries import Progress
from sidecar.delivery.send_queue import Fault, Frame, SendQueue, TenantQueue
from sidecar.engine.engine import Parts
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.tenants import OVERFLOW
from sidecar.net.outputs.sender import Failure, Send, Sender
from sidecar.net.outputs.stdout import StdoutSender
from sidecar.net.runtime import Busy, Runtime, Slice
from sidecar.options.values import Address

_STALLED_NS = 2 * SECOND
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_ASKED_DELAY = 0.05, 2.0, 300.0
_TO_STDOUT = OutputOptions(address=Address("stdout", None), max_frames=1, max_connections=1)


def _started(send: Send, frame: Frame) -> asyncio.Future[None]:
    """A sender that raises has failed like any other, so that its frame goes back to the queue."""
    try:
        return send(frame.queue.pipeline.tenant, frame.tag, frame.packed)
    except Exception as error:
        failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        failed.set_exception(error)
        return failed


class Relay:
    def __init__(self, runtime: Runtime, name: str, codec: Codec, sender_for: Callable[[Any], Sender]) -> None:
        """`sender_for` makes a sender from the listener's `to`, and is called again when a reload changes that."""
        self._runtime, self._name, self._sender_for = runtime, name, sender_for
        self.send_queue = SendQueue(codec, runtime.memory, runtime.store, runtime.now_ns, 0)
        self.send_queue.on_work, self.send_queue.balance = self._on_work, runtime.engine.balance
        runtime.engine.outlets[name], runtime.relays[name] = self.send_queue.put, self
        self.reachable = True
        self._seconds = runtime.chunk_seconds.labels(name)
        self._pumps: dict[TenantQueue, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending_bytes = self._calls = 0
        self._closed = False
        self._to, self._sender = self._connect()
        self._slots = asyncio.Semaphore(self._to.max_connections)

    def _connect(self) -> tuple[OutputOptions, Sender]:
        options: RelayOptions = getattr(self._runtime.config.listen, self._name)
        to = _TO_STDOUT if options.to == "stdout" else options.to
        self.send_queue.max_bytes, self.send_queue.spool_after_ns = to.max_size, to.spool_after
        return to, StdoutSender(self.send_queue.codec) if to is _TO_STDOUT else self._sender_for(to)

    def reload(self) -> None:
        """Frames on their way through the old sender fail, and are sent again."""
        if getattr(self._runtime.config.listen, self._name).to not in (self._to, "stdout"):
            self._spawn(self._sender.close())
            self._to, self._sender = self._connect()

    async def admit(
        self,
        chunk: Chunk,
        tenant: str | None,
        on_safe: Callable[[], None] | None,
        senders: int,
        progress: Progress | None = None,
    ) -> AckBarrier | None:
        """Process a chunk as its tenants' queues have room. With no `on_safe` its sender would never try again.

        `senders` are the listener's open connections or calls. A blocked tenant cannot take the last quarter of them.
        """
        runtime, began = self._runtime, 0.0
        pipelines: dict[Pipeline, None] = {}
        crowded = senders > max(runtime.config.limits.connections * 3 // 4, 1)

        async def admit(parts: Parts) -> bool:
            if on_safe and crowded and any(q and q.pipeline.safe and self._stalled(q) for q in self._queues(parts)):
                raise Busy("its tenant's output is blocked, and others need the rest of limits.connections")
            at_once = True
            while runtime.memory.output_bytes >= runtime.memory.limit_bytes // 2 and (full := self._full(parts)):
                if on_safe and any(map(self._in_the_way, full)):
                    raise Busy("its tenant's output is blocked, and others need the room")
                at_once = False
                await runtime.backpressure.changed()
            return at_once

        def feed(piece: Slice) -> None:
            nonlocal began
            began = began or time.perf_counter()
            pipelines.update(dict.fromkeys(self._process(piece, tenant, progress)))

        await runtime.process(self._name, chunk, tenant, admit, feed)
        self._seconds.observe(time.perf_counter() - began)
        return AckBarrier(list(pipelines), on_safe) if on_safe else None

    def _process(self, piece: Slice, tenant: str | None, progress: Progress | None) -> list[Pipeline]:
        engine, now_ns, parts, pipelines = self._runtime.engine, self._runtime.active_ns, piece.parts, []
        if progress:
            if progress.config is not engine.config:  # its records might now go to other tenants
                progress.config, progress.processed = engine.config, 0
            records, repeated = piece.records, progress.processed - piece.start
            if repeated > 0:
                pipelines = engine.process(
                    self._name, engine.route(records.slice(0, repeated), tenant), now_ns, repeated=True
                )
                if OVERFLOW in engine.tenant_states:  # the first try's output may be waiting there
                    pipelines.append(engine.pipeline(self._name, OVERFLOW, now_ns))
                parts = engine.route(records.slice(repeated, len(records)), tenant) if repeated < len(records) else []
            if repeated >= 0:
                progress.processed = max(progress.processed, piece.start + len(records))
        return pipelines + engine.process(self._name, parts, now_ns, remote_keys=piece.remote_keys)

    async def deliver(self, read: Callable[[Reservation], Awaitable[Chunk]], tenant: str | None) -> None:
        """For a protocol of calls: return when the call may be answered. The input is let go before that wait."""
        safe, barrier = asyncio.Event(), None
        self._calls += 1
        try:
            with Reservation(self._runtime.backpressure, self._name) as reservation:
                chunk = await read(reservation)
                reservation.hold(2 * reservation.held_bytes)  # the message, and the chunk's msgpack view of it
                barrier = await self.admit(chunk, tenant, safe.set, self._calls)
                del chunk
            await safe.wait()
        finally:
            self._calls -= 1
            if barrier:
                barrier.cancel()

    def _queues(self, parts: Parts) -> list[TenantQueue | None]:
        now_ns = self._runtime.now_ns()
        return [
            self.send_queue.queues.get(self._runtime.engine.pipeline(self._name, name, now_ns)) for name, _ in parts
        ]

    def _full(self, parts: Parts) -> list[TenantQueue | None]:
        """Of these tenants, the queues of those that may queue no more."""
        return [
            queue
            for queue in self._queues(parts)
            if self._runtime.memory.over_share(queue.blocking_bytes if queue else 0)
        ]

    def _stalled(self, queue: TenantQueue) -> bool:
        return self._runtime.now_ns() - queue.moved_ns >= _STALLED_NS

    def _in_the_way(self, queue: TenantQueue | None) -> bool:
        """Whether a chunk that waits for this queue keeps out readers that could be served."""
        if queue is None or not self._stalled(queue):
            return False
        return any(
            count and (self.reachable or name != self._name)
            for name, count in self._runtime.backpressure.starved.items()
        )

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_work(self, queue: TenantQueue) -> None:
        if queue in self._pumps:
            self._pumps[queue].set()
        elif not self._closed:
            self._pumps[queue] = asyncio.Event()
            self._spawn(self._pump(queue))

    async def _pump(self, queue: TenantQueue) -> None:
        delay = 0.0
        try:
            while queue.waiting:
                async with self._slots:
                    moved_ns = queue.moved_ns
                    failure = await self._burst(queue, cautious=delay > 0)
                    delay = 0.0 if failure is None or queue.moved_ns != moved_ns else delay
                    if failure is None:
                        continue
                    delay = min(delay * 2 or _FIRST_DELAY, _LONGEST_DELAY)
                    log.warning(
                        "the next hop failed; retrying", listener=self._name, to=self._to.address, cause=failure
                    )
                    if not self.reachable:  # keep the slot, so that a thousand tenants do not each keep knocking
                        await asyncio.sleep(delay * random.uniform(0.5, 1))
                        continue
                pause = 0 if failure.fault is Fault.REFUSED else delay * random.uniform(0.5, 1)
                await asyncio.sleep(max(pause, min(failure.retry_after_seconds, _LONGEST_ASKED_DELAY)))
        finally:
            del self._pumps[queue]

    async def _burst(self, queue: TenantQueue, cautious: bool) -> Failure | None:
        """Send until the queue is empty, a frame fails, or another tenant needs the slot."""
        flying: dict[asyncio.Future[None], Frame] = {}
        wake, failure, sent = self._pumps[queue], None, 0
        try:
            async with self._sender.link() as send:
                self.reachable = True
                while True:
                    while (
                        failure is None
                        and self._may_send(len(flying), sent, cautious)
                        and (frame := self.send_queue.take(queue))
                    ):
                        future = _started(send, frame)
                        future.add_done_callback(lambda _: wake.set())
                        flying[future], sent = frame, sent + 1
                        self._sending_bytes += len(frame.packed.payload)
                    if not flying:
                        return failure
                    await wake.wait()
                    wake.clear()
                    for future in [future for future in flying if future.done()]:
                        outcome = self._land(flying.pop(future), future)
                        cautious = outcome is not None
                        if outcome and (not failure or outcome.retry_after_seconds > failure.retry_after_seconds):
                            failure = outcome
        except Failure as unreachable:
            self.reachable = False
            self.send_queue.retries += 1
            return unreachable
        except Exception as error:  # the pump must outlive it, or the queue would never move again
            log.bug("a sender failed", error, listener=self._name)
            return Failure(Fault.UNREACHABLE, type(error).__name__)
        finally:
            for future, frame in flying.items():
                future.cancel()
                self._sending_bytes -= len(frame.packed.payload)
                self.send_queue.failed(frame, Fault.UNREACHABLE, "stopped")

    def _may_send(self, flying: int, sent: int, cautious: bool) -> bool:
        if sent >= self._to.max_frames and len(self._pumps) > self._to.max_connections:
            return False
        crowded = self._sending_bytes > self._runtime.memory.limit_bytes // 4
        return flying < (1 if cautious or crowded else self._to.max_frames)

    def _land(self, frame: Frame, future: asyncio.Future[None]) -> Failure | None:
        self._sending_bytes -= len(frame.packed.payload)
        error = Failure(Fault.UNREACHABLE, "the call was cancelled") if future.cancelled() else future.exception()
        if error is None:
            self.send_queue.acknowledged(frame)
            return None
        if not isinstance(error, Failure):
            log.bug("a sender failed", error, listener=self._name)
            error = Failure(Fault.UNREACHABLE, type(error).__name__)
        if self.send_queue.failed(frame, error.fault, str(error)):
            return error
        return Failure(Fault.REFUSED, str(error), error.retry_after_seconds)  # which does not delay the next frame

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._sender.close()
