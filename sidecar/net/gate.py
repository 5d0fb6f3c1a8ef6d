"""Push-back: who may read while `max_in_flight` is taken."""

import asyncio
from collections import Counter

from sidecar.engine.flight import InFlight


class Gate:
    def __init__(self, flight: InFlight) -> None:
        self.flight = flight
        self.starved: Counter[str] = Counter()  # readers waiting for room, by listener
        self.overdrawn: Reader | None = None
        self._sleepers: list[asyncio.Future[None]] = []
        flight.on_change = self.wake

    @property
    def has_room(self) -> bool:
        return self.flight.used_bytes < self.flight.limit_bytes

    def wake(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            if not sleeper.done():
                sleeper.set_result(None)

    async def changed(self) -> None:
        """Sleep until some memory is freed, or the server's next tick."""
        self._sleepers.append(asyncio.get_running_loop().create_future())
        await self._sleepers[-1]


class Reader:
    """The memory that one connection or call holds for input that has not yet been processed."""

    __slots__ = ("_gate", "_listener", "held_bytes")

    def __init__(self, gate: Gate, listener: str) -> None:
        self._gate, self._listener = gate, listener
        self.held_bytes = 0

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    @property
    def may_read(self) -> bool:
        return self._gate.has_room or self._gate.overdrawn is self

    async def permit(self) -> None:
        """Wait for room. Partial frames alone could fill the budget for ever, so one reader at a time may overdraw."""
        gate = self._gate
        while not self.may_read:
            if gate.overdrawn is None and gate.flight.output_bytes < gate.flight.limit_bytes:
                gate.overdrawn = self
                return
            gate.starved[self._listener] += 1
            try:
                await gate.changed()
            finally:
                gate.starved[self._listener] -= 1

    def hold(self, size_bytes: int) -> None:
        """Set what it holds."""
        self._gate.flight.reading_bytes += size_bytes - self.held_bytes
        self.held_bytes = size_bytes

    def yield_overdraft(self) -> None:
        if self._gate.overdrawn is self:
            self._gate.overdrawn = None
        self._gate.wake()

    def finish(self, left_bytes: int = 0) -> None:
        """Its chunk has been processed or refused."""
        self.hold(left_bytes)
        self.yield_overdraft()
