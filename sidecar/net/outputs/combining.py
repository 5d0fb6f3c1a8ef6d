"""Sending the small frames of many tenants as one, which costs both us and the next hop far less.

The next hop could stall on one tenant's records, and so hold up the others in the frame. So a combined frame gets only
a second. If it is not acknowledged by then, each tenant sends its own part again, and nobody's record is blamed.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager

from sidecar import log
from sidecar.chunk import Packed
from sidecar.delivery.fragments import Frame, TenantQueue
from sidecar.delivery.send_queue import SendQueue, payload_room
from sidecar.net.outputs.sender import Send

FEWEST_TENANTS = 8  # fewer would save little
_MOST_BYTES = 64 << 10  # of one tenant's queue
_WAITS_SECONDS = (1, 0.1)  # the second wait is for an answer that came while the event loop was busy
_SLOW_SECONDS, _APART_SECONDS = 0.5, 60


class Combiner:
    """It combines frames only for a next hop that has been prompt, since a slow one would get them all twice."""

    def __init__(self, send_queue: SendQueue) -> None:
        self._send_queue = send_queue
        self._apart_until = math.inf  # until the first acknowledgement

    def note_answer(self, seconds: float) -> None:
        """The next hop has acknowledged a frame after this long."""
        if seconds > _SLOW_SECONDS:
            self._apart_until = time.monotonic() + _APART_SECONDS
        elif self._apart_until == math.inf:
            self._apart_until = 0

    def take(self, queues: Iterable[TenantQueue], spare_bytes: int) -> Iterator[list[Frame]]:
        """Take the next frames of queues that can be combined, until they fill `spare_bytes`. A list fits one frame."""
        by_tag: dict[bytes, list[TenantQueue]] = {}
        for queue in queues if time.monotonic() >= self._apart_until else ():
            if queue.waiting and queue.size_bytes <= _MOST_BYTES and (first := queue.waiting[0]).is_ordinary:
                by_tag.setdefault(self._send_queue.next_hop_tag(first.tag), []).append(queue)
        for tag, alike in by_tag.items():
            frames: list[Frame] = []
            room = most_bytes = payload_room(self._send_queue.max_bytes, tag)
            for queue in alike if len(alike) >= FEWEST_TENANTS else ():
                if spare_bytes <= 0 or not (frame := self._frame_of(queue)):
                    continue
                spare_bytes -= len(frame.packed.payload)
                if frame.tag != tag or frame.packed.whole:  # its queue's first fragment became a dead letter
                    yield [frame]
                    continue
                if frames and len(frame.packed.payload) > room:
                    yield frames
                    frames, room = [], most_bytes
                frames.append(frame)
                room -= len(frame.packed.payload)
            if frames:
                yield frames

    def _frame_of(self, queue: TenantQueue) -> Frame | None:
        try:
            return self._send_queue.take(queue)
        except Exception as error:  # the other tenants' frames must still leave
            log.bug("a frame could not be made", error, tenant=queue.pipeline.tenant)
            return None

    async def send(self, link: AbstractAsyncContextManager[Send], frames: list[Frame]) -> bool:
        """Returns whether the next hop acknowledged them in time."""
        payload = b"".join([frame.packed.payload for frame in frames])
        packed = Packed(payload, sum(frame.packed.records for frame in frames), frames[0].packed.whole)
        seconds = math.inf
        try:
            async with link as send:
                began, answer = time.monotonic(), send("", frames[0].tag, packed)
                try:
                    for wait in _WAITS_SECONDS:
                        if not answer.done():
                            await asyncio.wait([answer], timeout=wait)
                finally:
                    answer.cancel()
                if answer.done() and not answer.cancelled() and not answer.exception():
                    seconds = time.monotonic() - began
        except Exception:  # each tenant's own try will meet it again, and report it
            pass
        self.note_answer(seconds)
        return seconds < math.inf
