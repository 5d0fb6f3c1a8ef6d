"""What the Forward, Vector and OTLP listeners do with a chunk: wait for room, run the rules, and acknowledge it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from sidecar.chunk import SECOND, Chunk, Record
from sidecar.delivery.backpressure import RECORD_BYTES, Reservation
from sidecar.delivery.recent_chunks import Progress, RecentRequests
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.sequence import Waiter
from sidecar.errors import Busy
from sidecar.kernel.types import Bounds
from sidecar.net.runtime import Runtime, Slice
from sidecar.net.transport.threads import in_thread_if_large
from sidecar.rules.base import RuleContext

_STALLED_NS = 2 * SECOND


class Relay:
    def __init__(self, runtime: Runtime, name: str, send_queue: SendQueue) -> None:
        self._runtime, self._send_queue = runtime, send_queue
        self._name = name
        self.calls = 0  # the listener's open calls
        self._recent = RecentRequests()

    def admit_at_once(self, chunk: Chunk, tenant: str | None, senders: int) -> Slice | None:
        """The whole chunk, if it need not wait for anything. Give it to `receive_at_once`."""
        memory = self._runtime.memory
        if self._is_crowded(senders) or memory.output_bytes >= memory.limit_bytes // 2:
            return None
        return self._runtime.whole_slice(self._name, chunk, tenant)

    def receive_at_once(
        self, piece: Slice, tenant: str | None, on_safe: Callable[[], None] | None, progress: Progress | None
    ) -> Waiter | None:
        pipelines = self._process(piece, tenant, progress, is_sole_copy=on_safe is None)
        self._runtime.chunk_seconds_of(self._name).observe(time.perf_counter() - piece.began)
        return Waiter([each.sequence.safe for each in pipelines], on_safe) if on_safe else None

    async def receive(
        self,
        chunk: Chunk,
        tenant: str | None,
        on_safe: Callable[[], None] | None,
        senders: int,
        progress: Progress | None = None,
    ) -> Waiter | None:
        """Process a chunk, and call `on_safe` when it may be acknowledged.

        A sender that asks for no acknowledgement has no `on_safe`. It would not retry, so it is never refused, and its
        output is spooled. `senders` is the number of the listener's open connections or calls.
        """
        while on_safe is None and self._runtime.holds_back(chunk, tenant):
            await asyncio.sleep(1)
        touched: set[Pipeline] = set()
        async for piece in self._runtime.slices(self._name, chunk, tenant):
            while not await self._has_room(piece, senders, may_refuse=on_safe is not None):
                await self._runtime.wait_for_turn(piece, tenant)
            touched.update(self._process(piece, tenant, progress, is_sole_copy=on_safe is None))
        return Waiter([each.sequence.safe for each in touched], on_safe) if on_safe else None

    async def receive_call(
        self,
        read: Callable[[Reservation], Awaitable[bytes]],
        decode: Callable[[bytes, Bounds], Chunk],
        tenant: str | None,
        is_unique: Callable[[Record], bool] = lambda record: False,
        has_left: Callable[[], bool] = lambda: False,
    ) -> None:
        """For a protocol of calls. It returns when the call may be answered, and frees the input before that wait.

        `is_unique` says whether a record has something, such as an id, that no other event can share.
        `has_left` says whether the sender has given up, which a busy event loop may not have noticed yet.
        """
        runtime, safe = self._runtime, asyncio.Event()
        waiter = progress = None
        self.calls += 1
        try:
            with Reservation(runtime.backpressure, self._name) as reservation:
                message = await read(reservation)
                chunk = await in_thread_if_large(decode, message, runtime.config.limits.bounds)
                if runtime.tracks_retries and chunk:
                    digest = self._recent.digest(tenant, message)
                    progress = self._recent.begin(digest, _has_unique_end(chunk, is_unique))
                del message
                # The chunk has the message, and a msgpack view of it.
                reservation.hold(2 * reservation.held_bytes + RECORD_BYTES * len(chunk))
                waiter = await self.receive(chunk, tenant, safe.set, self.calls, progress)
                del chunk
            await safe.wait()
            if progress and has_left():
                raise Busy("the sender gave up before its answer")
        except BaseException:
            if progress:
                self._recent.note_unanswered(digest, progress)
            raise
        finally:
            self.calls -= 1
            if waiter:
                waiter.cancel()

    def _process(
        self, piece: Slice, tenant: str | None, progress: Progress | None, is_sole_copy: bool
    ) -> Iterable[Pipeline]:
        """Returns the pipelines whose output its sender waits for."""
        if is_sole_copy:
            self._send_queue.sole_copies.update(piece.parts)
        with piece:
            if progress:
                return self._process_once(piece, tenant, progress)
            self._runtime.engine.process(piece.parts, piece.context)
            return piece.parts

    def _process_once(self, piece: Slice, tenant: str | None, progress: Progress) -> Iterable[Pipeline]:
        """Records that an earlier try of the chunk has put through the rules are not counted again.

        They may now belong to other pipelines, after a reload, so the sender also waits for those of earlier tries.
        """
        engine, now_ns = self._runtime.engine, piece.context.now_ns
        progress.pipelines = progress.pipelines.union(piece.parts)
        records, repeated = piece.records, progress.processed - piece.start
        if repeated >= 0:
            progress.processed = max(progress.processed, piece.start + len(records))
        piece.context.chunk_key = progress.key
        if repeated <= 0:
            engine.process(piece.parts, piece.context)
            return piece.parts
        old = engine.by_pipeline(self._name, records.slice(0, repeated), tenant, now_ns)
        engine.process(old, RuleContext(now_ns, is_repeated=True))
        if new := records.slice(repeated, len(records)):
            engine.process(engine.by_pipeline(self._name, new, tenant, now_ns), piece.context)
        return progress.pipelines.union(old)

    async def _has_room(self, piece: Slice, senders: int, may_refuse: bool) -> bool:
        """Wait until the tenants' queues have room. Returns False if it had to wait.

        A tenant whose output has stalled is refused when it is in the way of others, so that its sender lets go.
        """
        runtime, send_queue = self._runtime, self._send_queue
        at_once = True
        is_crowded = may_refuse and self._is_crowded(senders)
        if is_crowded and any(self._is_stalled(each) and each.sequence.safe.pending for each in piece.parts):
            raise Busy("its tenant's output is blocked, and others need the rest of limits.connections")
        while runtime.memory.output_bytes >= runtime.memory.limit_bytes // 2:
            if not (full := [pipeline for pipeline in piece.parts if not send_queue.has_room(pipeline)]):
                break
            if may_refuse and any(map(self._is_stalled, full)) and self._others_wait():
                raise Busy("its tenant's output is blocked, and others need the room")
            at_once = False
            await runtime.backpressure.changed()
        return at_once

    def _is_crowded(self, senders: int) -> bool:
        return senders > max(self._runtime.config.limits.connections * 3 // 4, 1)

    def _is_stalled(self, pipeline: Pipeline) -> bool:
        queue = self._send_queue.queues.get(pipeline)
        return queue is not None and self._runtime.now_ns() - queue.moved_ns >= _STALLED_NS

    def _others_wait(self) -> bool:
        """Whether senders are waiting for room whose records could be delivered."""
        waiting = self._runtime.backpressure.waiting
        return any(count and (self._send_queue.hop.reachable or name != self._name) for name, count in waiting.items())


def _has_unique_end(chunk: Chunk, is_unique: Callable[[Record], bool]) -> bool:
    """One such record is enough. A fine clock shows a round time now and then, so it tries two."""
    return is_unique(chunk.record(0)) or is_unique(chunk.record(len(chunk) - 1))
