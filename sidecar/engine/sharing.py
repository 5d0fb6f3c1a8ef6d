"""Telling other replicas about new keys, but only once the records that they stand for have been delivered."""

from collections.abc import Callable, Sequence
from functools import partial

from sidecar.engine.stage import Stage
from sidecar.rules.base import NewKeys

_BATCH_BYTES, _KEY_BYTES = 1000, 160  # CPython's own overhead
Publish = Callable[[str, int, list[tuple[bytes, int]]], None]


class UnpublishedKeys:
    """One pipeline's keys whose records are still on their way."""

    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._batches: dict[object, NewKeys] = {}
        self.size_bytes = 0

    def add(
        self, new: NewKeys, stages: Sequence[Stage], when_delivered: Callable[[Callable[[], None]], None], now_ns: int
    ) -> None:
        """`stages` are the rule that made the keys and the rules after it, each of which may hold the records."""
        self._batches[batch := object()] = new
        self.size_bytes += _BATCH_BYTES + _KEY_BYTES * len(new.keys)

        def publish() -> None:
            if taken := self._take(batch):
                self._publish(*taken)

        def wait(stages: Sequence[Stage], now_ns: int) -> None:
            if batch in self._batches and stages:
                stages[0].after_release.append((now_ns, partial(wait, stages[1:])))
            elif batch in self._batches:
                when_delivered(publish)

        wait(stages, now_ns)

    def clear(self) -> None:
        self._batches.clear()
        self.size_bytes = 0

    def _take(self, batch: object) -> NewKeys | None:
        if new := self._batches.pop(batch, None):
            self.size_bytes -= _BATCH_BYTES + _KEY_BYTES * len(new.keys)
        return new
