"""The `max_in_flight` budget: the memory of chunks that are being read, queued or cached."""

from collections.abc import Callable

from sidecar.state.retained.writer import Retainer
from sidecar.state.store import Store


class MemoryBudget:
    def __init__(self, limit_bytes: int, store: Store | None = None, retainer: Retainer | None = None) -> None:
        self.limit_bytes = limit_bytes
        self._store, self._retainer = store, retainer
        self.reading_bytes = 0  # frames partly read, or read and waiting for their turn
        self.queued_bytes = 0  # output for next hops
        self.response_bytes = 0  # responses that are cached for retries; these are evicted when room is short
        self.on_freed: Callable[[], None] = lambda: None

    @property
    def output_bytes(self) -> int:
        """The memory that only a next hop or the disk can free."""
        retaining_bytes = self._retainer.pending_bytes if self._retainer else 0
        return self.queued_bytes + retaining_bytes + (self._store.pending_bytes if self._store else 0)

    @property
    def used_bytes(self) -> int:
        return self.reading_bytes + self.response_bytes + self.output_bytes

    def over_share(self, queue_bytes: int) -> bool:
        """A tenant may queue only as much as is still free. A lone tenant gets half, which leaves room for others."""
        return queue_bytes >= self.limit_bytes - self.output_bytes
