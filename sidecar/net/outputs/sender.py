"""The interface between the dispatcher and the code that talks to a next hop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from sidecar import log
from sidecar.delivery.batches import Part
from sidecar.delivery.failure import Failure, Fault
from sidecar.text import printable

CONNECT_SECONDS = 10
_EXPLANATION_LENGTH = 500

OnAnswer = Callable[[Failure | None], None]
"""It is called once for each batch, with None for an acknowledgement."""


class Link(Protocol):
    """A connection to the next hop, whose batches cannot block those of another."""

    @property
    def is_open(self) -> bool: ...

    def send(self, tag: bytes, parts: list[Part], on_answer: OnAnswer) -> None: ...

    def close(self) -> None:
        """The batches on their way fail, before this returns."""


class Sender(Protocol):
    async def connect(self) -> Link:
        """Raises Failure."""

    async def close(self) -> None: ...


class CallLink:
    """The link for a protocol of calls. `call` returns when the batch is acknowledged, or raises Failure."""

    def __init__(self, call: Callable[[bytes, list[Part]], Awaitable[None]]) -> None:
        self._call = call
        self._calls: dict[asyncio.Future[None], OnAnswer] = {}
        self.is_open = True

    def send(self, tag: bytes, parts: list[Part], on_answer: OnAnswer) -> None:
        call = asyncio.ensure_future(self._call(tag, parts))
        self._calls[call] = on_answer
        call.add_done_callback(self._ended)

    def _ended(self, call: asyncio.Future[None]) -> None:
        error = Failure(Fault.UNREACHABLE, "the call was cancelled") if call.cancelled() else call.exception()
        failure = as_failure(error) if error else None
        if failure and failure.fault is Fault.UNREACHABLE:
            self.is_open = False  # connecting again shows whether the next hop is down
        if on_answer := self._calls.pop(call, None):
            on_answer(failure)

    def close(self) -> None:
        self.is_open = False
        calls, self._calls = self._calls, {}
        for call, on_answer in calls.items():
            call.cancel()
            on_answer(Failure(Fault.UNREACHABLE, "the call was given up"))


def explained(cause: str, explanation: str) -> str:
    """Add the start of what the next hop said."""
    return f"{cause}: {printable(explanation[:_EXPLANATION_LENGTH])}" if explanation else cause


def as_failure(error: BaseException) -> Failure:
    """A sender that raises something else has failed like any other, so that its batch goes back to the queue."""
    if isinstance(error, Failure):
        return error
    log.bug("a sender failed", error)
    return Failure(Fault.UNREACHABLE, type(error).__name__)


async def send_once(link: Link, tag: bytes, parts: list[Part]) -> Failure | None:
    answer: asyncio.Queue[Failure | None] = asyncio.Queue()
    link.send(tag, parts, answer.put_nowait)
    return await answer.get()
