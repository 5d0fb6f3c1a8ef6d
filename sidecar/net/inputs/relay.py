"""What the Forward, Vector and OTLP listeners do with a chunk: wait for room, run the rules, and acknowledge it."""

import asyncio
from collections.abc import Awaitable, Callable

from sidecar.chunk import SECOND, Chunk
from sidecar.delivery.acks import AckBarrier
from sidecar.delivery.backpressure import RECORD_BYTES, Reservation
from sidecar.delivery.recent_chunks import Progress
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine.pipeline import Pipeline
from sidecar.errors import Busy
from sidecar.net.runtime import Runtime, Slice

_STALLED_NS = 2 * SECOND


class Relay:
    def __init__(self, runtime: Runtime, name: str, send_queue: SendQueue) -> None:
        self._runtime, self._name, self._send_queue = runtime, name, send_queue
        self.calls = 0  # the listener's open calls

    async def receive(
        self,
        chunk: Chunk,
        tenant: str | None,
        on_safe: Callable[[], None] | None,
        senders: int,
        progress: Progress | None = None,
    ) -> AckBarrier | None:
        """Process a chunk, and call `on_safe` when it may be acknowledged.

        A sender that asks for no acknowledgement has no `on_safe`. It would not retry, so it is never refused, and its
        output is spooled. `senders` is the number of the listener's open connections or calls.
        """
        touched: dict[Pipeline, None] = {}
        async for piece in self._runtime.slices(self._name, chunk, tenant):
            while not await self._has_room(piece, senders, may_refuse=on_safe is not None):
                await piece.wait_for_turn()
            if on_safe is None:
                self._send_queue.sole_copies.update(piece.pipelines)
            with piece:
                touched |= dict.fromkeys(self._process(piece, tenant, progress))
        return AckBarrier([self._send_queue.acks(each).safe for each in touched], on_safe) if on_safe else None

    async def receive_call(self, read: Callable[[Reservation], Awaitable[Chunk]], tenant: str | None) -> None:
        """For a protocol of calls. It returns when the call may be answered, and frees the input before that wait."""
        safe, barrier = asyncio.Event(), None
        self.calls += 1
        try:
            with Reservation(self._runtime.backpressure, self._name) as reservation:
                chunk = await read(reservation)
                # The chunk has the message, and a msgpack view of it.
                reservation.hold(2 * reservation.held_bytes + RECORD_BYTES * len(chunk))
                barrier = await self.receive(chunk, tenant, safe.set, self.calls)
                del chunk
            await safe.wait()
        finally:
            self.calls -= 1
            if barrier:
                barrier.cancel()

    def _process(self, piece: Slice, tenant: str | None, progress: Progress | None) -> list[Pipeline]:
        """Records that an earlier try of the chunk has put through the rules are not counted again."""
        engine, now_ns, parts, pipelines = self._runtime.engine, self._runtime.active_ns, piece.parts, []
        if progress:
            if progress.config is not engine.config:  # its records might now go to other tenants
                progress.config, progress.processed = engine.config, 0
            records, repeated = piece.records, progress.processed - piece.start
            if repeated > 0:
                old = engine.route(records.slice(0, repeated), tenant)
                pipelines = engine.process(self._name, old, now_ns, repeated=True)
                for name in engine.resolver.overflows.keys() & engine.tenants.keys():  # its first output may wait there
                    pipelines.append(engine.pipeline(self._name, name, now_ns))
                parts = engine.route(records.slice(repeated, len(records)), tenant) if repeated < len(records) else []
            if repeated >= 0:
                progress.processed = max(progress.processed, piece.start + len(records))
        key = progress.key if progress else b""
        return pipelines + engine.process(self._name, parts, now_ns, remote_keys=piece.remote_keys, chunk_key=key)

    async def _has_room(self, piece: Slice, senders: int, may_refuse: bool) -> bool:
        """Wait until the tenants' queues have room. Returns False if it had to wait.

        A tenant whose output has stalled is refused when it is in the way of others, so that its sender lets go.
        """
        runtime, send_queue, at_once = self._runtime, self._send_queue, True
        crowded = may_refuse and senders > max(runtime.config.limits.connections * 3 // 4, 1)
        if crowded and any(self._is_stalled(each) and not send_queue.is_safe(each) for each in piece.pipelines):
            raise Busy("its tenant's output is blocked, and others need the rest of limits.connections")
        while runtime.memory.output_bytes >= runtime.memory.limit_bytes // 2:
            if not (full := [pipeline for pipeline in piece.pipelines if not send_queue.has_room(pipeline)]):
                break
            if may_refuse and any(map(self._is_stalled, full)) and self._others_wait():
                raise Busy("its tenant's output is blocked, and others need the room")
            at_once = False
            await runtime.backpressure.changed()
        return at_once

    def _is_stalled(self, pipeline: Pipeline) -> bool:
        queue = self._send_queue.queues.get(pipeline)
        return queue is not None and self._runtime.now_ns() - queue.moved_ns >= _STALLED_NS

    def _others_wait(self) -> bool:
        """Whether senders are waiting for room whose records could be delivered."""
        waiting = self._runtime.backpressure.waiting
        return any(count and (self._send_queue.reachable or name != self._name) for name, count in waiting.items())
