"""The `max_in_flight` budget."""

from collections.abc import Callable

from sidecar.state.store import Store


class MemoryBudget:
    def __init__(self, limit_bytes: int, store: Store | None = None) -> None:
        self.limit_bytes = limit_bytes
        self._store = store
        self.reading_bytes = 0  # frames partly read, or read and waiting for their turn
        self.queued_bytes = 0  # output for next hops
        self.answer_bytes = 0  # answers kept for retries; they give way rather than block
        self.on_change: Callable[[], None] = lambda: None

    @property
    def output_bytes(self) -> int:
        """What frees itself only when a next hop or the disk does its part."""
        return self.queued_bytes + (self._store.pending_bytes if self._store else 0)

    @property
    def used_bytes(self) -> int:
        return self.reading_bytes + self.answer_bytes + self.output_bytes

    def over_share(self, queue_bytes: int) -> bool:
        """A tenant may queue only as much as is still free. One alone gets half, and there is always some left."""
        return queue_bytes >= self.limit_bytes - self.output_bytes
