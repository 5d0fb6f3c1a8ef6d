"""Back-pressure: which connections and calls may read more input, given the `max_in_flight` budget."""

import asyncio
import sys
import time
from collections import Counter

from sidecar.delivery.memory import MemoryBudget

SMALL_BYTES = 4096
RECORD_BYTES = 96  # the kernel's note of where a record is in its chunk
_CROWD = 8  # readers that wait for room


class Backpressure:
    def __init__(self, memory: MemoryBudget) -> None:
        self.memory = memory
        self.waiting: Counter[str] = Counter()  # readers waiting for room, by listener
        self.exceeding: Reservation | None = None  # the one reader that may exceed the budget
        self.reserved_bytes = 0  # held by readers of small chunks that were let past a full budget
        self._sleepers: list[asyncio.Future[None]] = []

    @property
    def has_room(self) -> bool:
        """Cached responses count for at most half, so that they alone keep no reader out."""
        memory = self.memory
        response_bytes = min(memory.response_bytes, memory.limit_bytes // 2)
        return memory.reading_bytes + memory.output_bytes + response_bytes < memory.limit_bytes

    @property
    def small_bytes(self) -> int:
        """The most that a reader may hold while there is no room.

        A quarter of the budget, on top of it, keeps small chunks moving while large ones are read and processed.
        """
        free_bytes = self.memory.limit_bytes // 4 - self.reserved_bytes
        is_blocked = self.memory.output_bytes >= self.memory.limit_bytes
        return 0 if is_blocked or free_bytes <= 0 else max(free_bytes // 16, SMALL_BYTES)

    def wake(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            if not sleeper.done():
                sleeper.set_result(None)

    async def changed(self) -> None:
        """Sleep until some memory is freed, or the server's next tick."""
        self._sleepers.append(asyncio.get_running_loop().create_future())
        await self._sleepers[-1]


class Reservation:
    """The memory that one connection or call holds for input that has not yet been processed."""

    __slots__ = ("_backpressure", "_listener", "_on_reserve", "held_bytes")

    def __init__(self, backpressure: Backpressure, listener: str) -> None:
        self._backpressure, self._listener = backpressure, listener
        self.held_bytes = 0
        self._on_reserve = False

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    @property
    def allowance(self) -> int:
        """How many more bytes it may read now."""
        backpressure = self._backpressure
        return (
            sys.maxsize
            if backpressure.has_room or backpressure.exceeding is self
            else backpressure.small_bytes - self.held_bytes
        )

    @property
    def blocks_crowd(self) -> bool:
        """Whether it is the one reader that may exceed the budget, and many others wait for it."""
        return self._backpressure.exceeding is self and self._backpressure.waiting.total() > _CROWD

    async def permit(self, expected_bytes: int = 1) -> None:
        """Wait for room. One reader at a time may exceed the budget, or partial frames could fill it for ever."""
        backpressure = self._backpressure
        while (allowance := self.allowance) < expected_bytes:
            if backpressure.exceeding is None and backpressure.memory.output_bytes < backpressure.memory.limit_bytes:
                backpressure.exceeding = self
                continue
            backpressure.waiting[self._listener] += 1
            try:
                await backpressure.changed()
            finally:
                backpressure.waiting[self._listener] -= 1
        self._use_reserve(allowance < sys.maxsize)

    def _use_reserve(self, on_reserve: bool) -> None:
        self._backpressure.reserved_bytes += self.held_bytes * (on_reserve - self._on_reserve)
        self._on_reserve = on_reserve

    def hold(self, size_bytes: int) -> None:
        """Set how much it holds."""
        self._backpressure.memory.reading_bytes += size_bytes - self.held_bytes
        self._backpressure.reserved_bytes += (size_bytes - self.held_bytes) * self._on_reserve
        self.held_bytes = size_bytes

    def stop_exceeding(self) -> None:
        if self._backpressure.exceeding is self:
            self._backpressure.exceeding = None
        self._backpressure.wake()

    def finish(self, left_bytes: int = 0) -> None:
        """Its chunk has been processed or refused."""
        self._use_reserve(False)
        self.hold(left_bytes)
        self.stop_exceeding()


class ReadDeadline:
    """How long a sender may still take over one chunk, under `limits.read_timeout`.

    Time in which we do not read is not the sender's fault. But a sender that has had the whole limit since its chunk
    began must answer promptly once we do read, or else senders that have stopped would time out one after another.
    """

    def __init__(self, limit_seconds: float, reservation: Reservation) -> None:
        self._reservation = reservation
        self._limit, self._began = limit_seconds, time.monotonic()
        self._used = self._since = 0.0

    @property
    def is_spent(self) -> bool:
        """Whether the earlier waits have taken the whole limit."""
        return self._used >= self._limit

    def start_waiting(self) -> float:
        """Returns how many seconds this wait may last."""
        self._since = time.monotonic()
        shortest = self._limit / (100 if self._reservation.blocks_crowd else 20)
        return min(self._limit - self._used, max(self._began + self._limit - self._since, shortest))

    def stop_waiting(self) -> None:
        self._used += time.monotonic() - self._since
