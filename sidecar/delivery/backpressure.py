"""Back-pressure: which connections and calls may read more input, given the `max_in_flight` budget."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from cachetools import LRUCache

from sidecar.config.options import Limits
from sidecar.delivery.memory import MemoryBudget
from sidecar.errors import Busy

SMALL_BYTES = 4096
RECORD_BYTES = 96  # the kernel's note of where a record is in its chunk
_CROWD = 8  # readers that wait for room
_READERS = 8  # how many messages of known senders a gRPC listener reads at once
_SLOW_READERS = 16
TURN_SECONDS = 0.25  # a gRPC message that takes longer is slow
_LONG_TURN_SECONDS = 1  # the same for one that may be large
_SLOW_SECONDS = 2  # after this long, a slow message may have to make way for another
_RECENT_SECONDS = 5  # for this long after a large message, we expect more like it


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
        if self._backpressure.has_room or self._backpressure.exceeding is self:
            return sys.maxsize
        return self._backpressure.small_bytes - self.held_bytes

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
        if on_reserve != self._on_reserve:
            self._backpressure.reserved_bytes += self.held_bytes if on_reserve else -self.held_bytes
        self._on_reserve = on_reserve

    def hold(self, size_bytes: int) -> None:
        """Set how much it holds."""
        self._backpressure.memory.reading_bytes += size_bytes - self.held_bytes
        if self._on_reserve:
            self._backpressure.reserved_bytes += size_bytes - self.held_bytes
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


class _Turns:
    """A few readers have a turn at once. A free turn goes to the newest and to the oldest waiter alternately.

    So a new call need not wait behind a crowd of stalled ones, and no call waits for ever.
    """

    def __init__(self, count: int) -> None:
        self._count, self._newest_next = count, False
        self._reading: set[Reservation] = set()
        self._waiting: dict[Reservation, asyncio.Event] = {}

    async def take(self, reader: Reservation) -> None:
        if len(self._reading) < self._count:
            self._reading.add(reader)
        else:
            self._waiting[reader] = asyncio.Event()
            await self._waiting[reader].wait()

    def leave(self, reader: Reservation) -> None:
        """Give up its turn or its place in the queue, if it has either."""
        self._waiting.pop(reader, None)
        self._reading.discard(reader)
        if self._waiting and len(self._reading) < self._count:
            self._newest_next = not self._newest_next
            chosen = next(reversed(self._waiting) if self._newest_next else iter(self._waiting))
            self._reading.add(chosen)
            self._waiting.pop(chosen).set()


class UnsizedMessages:
    """gRPC hides a message's size until it is whole, so a listener reads only a few at once, each with a guess held.

    A slow one gives up its turn and its reservation, so that it keeps nobody out.
    """

    def __init__(self, backpressure: Backpressure) -> None:
        self._backpressure = backpressure
        self._known_turns = _Turns(_READERS)
        self._new_turns = _Turns(2)  # for senders whose sizes we cannot guess
        self._small_turns = _Turns(2)  # for senders of small messages, while large ones fill the budget
        self._slow: dict[asyncio.Timeout, float] = {}  # since when each has been slow, the oldest first
        self._next_slow = 0.0  # when one more may count as slow
        self._last_bytes: LRUCache[str, int] = LRUCache(1024)  # by peer
        self._recent_bytes, self._recent_until = 0, 0.0  # about the size of the largest recent message

    async def read(
        self, receive: Callable[[], Awaitable[bytes]], peer: str, reservation: Reservation, limits: Limits
    ) -> bytes:
        loop, last_bytes = asyncio.get_running_loop(), self._last_bytes.get(peer, 0)
        turns, timeout = self._turns_for(last_bytes), asyncio.timeout(None)
        timer: asyncio.TimerHandle | None = None

        def end_turn() -> None:
            nonlocal timer
            if self._admit_slow(timeout, limits.chunk_size):
                turns.leave(reservation)
                reservation.finish()
            else:
                timer = loop.call_later(TURN_SECONDS / 5, end_turn)

        try:
            await turns.take(reservation)
            budget_bytes, guess_bytes = self._backpressure.memory.limit_bytes, last_bytes
            if turns is not self._small_turns:
                guess_bytes = max(last_bytes, self._recent_bytes, budget_bytes // (2 * _READERS))
            is_large = self._is_large(guess_bytes)
            # A large message does not fit the reserve, and a new peer gets little of it.
            await reservation.permit(guess_bytes if is_large else last_bytes or budget_bytes // 96)
            reservation.hold(self._room_for(guess_bytes))
            timer = loop.call_later(_LONG_TURN_SECONDS if is_large or not last_bytes else TURN_SECONDS, end_turn)
            async with timeout:
                timeout.reschedule(deadline := loop.time() + limits.read_timeout.seconds)
                message = await receive()
        except TimeoutError:
            if timeout.when() != deadline:
                raise Busy("the message is arriving slowly, and other slow senders need its place") from None
            raise Busy(f"the message took longer than limits.read_timeout ({limits.read_timeout})") from None
        finally:
            if timer:
                timer.cancel()
            self._slow.pop(timeout, None)
            turns.leave(reservation)
        self._last_bytes[peer] = len(message)
        if 2 * len(message) >= self._recent_bytes or loop.time() > self._recent_until:
            self._recent_bytes, self._recent_until = len(message), loop.time() + _RECENT_SECONDS
        reservation.hold(self._room_for(len(message)))
        return message

    def _is_large(self, size_bytes: int) -> bool:
        return size_bytes > self._backpressure.memory.limit_bytes // 4

    def _room_for(self, size_bytes: int) -> int:
        """gRPC's own copy of a large message is counted too."""
        return 2 * size_bytes if self._is_large(size_bytes) else size_bytes

    def _turns_for(self, last_bytes: int) -> _Turns:
        if not last_bytes:
            return self._new_turns
        is_crowded = not self._backpressure.has_room or self._is_large(self._recent_bytes)
        return self._small_turns if is_crowded and last_bytes <= self._backpressure.small_bytes else self._known_turns

    def _admit_slow(self, timeout: asyncio.Timeout, max_bytes: int) -> bool:
        """Admit one in each turn's time, because a burst of large messages looks slow until the first is whole.

        No budget counts slow messages, so the larger recent messages were, the fewer places there are. If none is
        free, old ones expire. The oldest half never do, or a crowd of slow senders might all fail.
        """
        now = asyncio.get_running_loop().time()
        if now < self._next_slow:
            return False
        places = min(max(2 * max_bytes // max(self._recent_bytes, 1), 2), _SLOW_READERS)
        for other, began in list(self._slow.items())[places // 2 :]:
            if len(self._slow) >= places and now >= began + _SLOW_SECONDS:
                del self._slow[other]
                if not other.expired():
                    other.reschedule(now)
        if len(self._slow) >= places:
            return False
        self._slow[timeout], self._next_slow = now, now + TURN_SECONDS
        return True
