"""A thread for one kind of blocking work. It saves the locks and the second future of an executor."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Worker(Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._loop = work, asyncio.get_running_loop()
        self._asked: queue.SimpleQueue[asyncio.Future[Result] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def run(self) -> asyncio.Future[Result]:
        self._asked.put(future := self._loop.create_future())
        return future

    def close(self) -> None:
        self._asked.put(None)

    def _serve(self) -> None:
        while future := self._asked.get():
            try:
                outcome: Result | Exception = self._work()
            except Exception as error:
                outcome = error
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_settle, future, outcome)


def _settle(future: asyncio.Future[Result], outcome: Result | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
