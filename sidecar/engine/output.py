"""The interface between a pipeline and whatever takes its records."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from sidecar.chunk import Chunk
from sidecar.engine.retention import Settle
from sidecar.state.store import Store

P = TypeVar("P")  # always `Pipeline`, which cannot be imported here because it imports this


class Output(ABC, Generic[P]):
    """Each listener has one: a `SendQueue` for a relay, the `ResponseCache` for `Process`, or a list for `sidecar run`.

    Records are *delivered* once their destination has acknowledged them. They are *safe* once they are delivered, or
    committed to the state folder. The defaults here suit an output that delivers at once.
    """

    @abstractmethod
    def write(self, pipeline: P, chunk: Chunk) -> None:
        """Take what the rules made of the chunk that is being processed."""

    def write_released(self, pipeline: P, chunk: Chunk) -> None:
        """Take records that a rule released for another reason, such as a timer or a full budget."""
        self.write(pipeline, chunk)

    def when_safe(self, pipeline: P, callback: Callable[[], None]) -> None:
        """Call back once all that the pipeline has written so far is safe."""
        callback()

    def when_delivered(self, pipeline: P, callback: Callable[[], None]) -> None:
        callback()

    def wait_for_commit(self, pipeline: P, store: Store) -> None:
        """Acknowledge nothing more for this pipeline until what it has just put in the store is committed."""
        return None

    def wait_for_retention(self, pipeline: P) -> Settle:
        """Acknowledge nothing more until the result is called. If it is given records, send those on instead."""
        return lambda chunk: self.write_released(pipeline, chunk) if chunk else None

    def is_safe(self, pipeline: P) -> bool:
        return True

    def is_delivered(self, pipeline: P) -> bool:
        return True

    def has_room(self, pipeline: P) -> bool:
        return True

    def backlog_bytes(self, pipeline: P) -> int:
        """The memory of waiting records that counts against the tenant's own budget."""
        return 0

    def accepts_restored(self, pipeline: P, tenant: str) -> bool:
        """Whether records that an earlier run stored for `tenant` may go through this pipeline."""
        return True

    def load(self, store: Store, now_ns: int) -> bool:
        """Take back what `save` stored. Returns False if it is not safe to load the rules' keys as well."""
        return True

    def save(self, store: Store, now_ns: int) -> bool:
        """At a stop, store what is not yet delivered. Returns False if it is not safe to save the rules' keys too."""
        return True
