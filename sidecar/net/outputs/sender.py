"""The interface between the dispatcher and the code that talks to a next hop."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from sidecar.chunk import Packed
from sidecar.delivery.fragments import Fault

CONNECT_SECONDS = 10


class Failure(Exception):
    """A frame was not acknowledged. The cause is logged, so it must hold nothing that the next hop wrote."""

    def __init__(self, fault: Fault, cause: str, retry_after_seconds: float = 0) -> None:
        """`retry_after_seconds` is how long the next hop asked us to wait."""
        super().__init__(cause)
        self.fault, self.retry_after_seconds = fault, retry_after_seconds
        self.back_off = True  # whether to pause before the tenant's next frame


Send = Callable[[str, bytes, Packed], asyncio.Future[None]]
"""Sends a tenant's frame under a tag. The future ends with its acknowledgement, or with a Failure."""


class Sender(Protocol):
    def link(self) -> AbstractAsyncContextManager[Send]:
        """A connection to the next hop that no other tenant's frames can block. Raises Failure if there is none."""

    async def close(self) -> None: ...
