"""When a relayed chunk may be acknowledged. Every protocol decides it here."""

from collections.abc import Callable

from sidecar.engine.pipeline import Pipeline


class AckBarrier:
    """Calls back once all that these lanes owe now is safe.

    That includes the output of earlier chunks, so a retry that was wholly suppressed still waits for its first copy.
    """

    __slots__ = ("_callback", "_left", "_waiters")

    def __init__(self, pipelines: list[Pipeline], callback: Callable[[], None]) -> None:
        self._callback, self._left = callback, len(pipelines) + 1
        self._waiters = [(pipeline, pipeline.safe.then(self._one_less)) for pipeline in pipelines]
        self._one_less()

    def _one_less(self) -> None:
        self._left -= 1
        if not self._left:
            self._callback()

    def cancel(self) -> None:
        """The sender has gone. Its output is delivered all the same."""
        for pipeline, waiter in self._waiters:
            pipeline.safe.cancel(waiter)
