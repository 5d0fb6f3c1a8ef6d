"""Keeping the work on a large body off the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from sidecar import kernel
from sidecar.delivery.backpressure import Reservation
from sidecar.errors import LimitError
from sidecar.wire.compression import inflate

_SMALL_BYTES = 1 << 20  # a few milliseconds of inflating
THREAD_BYTES = (4 << 20) if kernel.NAME == "native" else (64 << 10)  # and of decoding
Result = TypeVar("Result")


async def in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    """A thread cannot be stopped, so a cancelled caller waits for it, and its memory stays counted meanwhile."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        await asyncio.wait([future])
        return future.result()
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise
    finally:
        del future  # it holds the exception, whose traceback holds this frame and so the body


async def in_thread_if_large(work: Callable[..., Result], body: bytes, *arguments: object) -> Result:
    return work(body, *arguments) if len(body) <= THREAD_BYTES else await in_thread(work, body, *arguments)


async def inflated(body: bytes, method: str, max_bytes: int, reservation: Reservation) -> bytes:
    """A small body may inflate to `max_bytes`, so one that proves large waits for room, and reserves that much."""
    if len(body) <= _SMALL_BYTES // 8 and max_bytes > _SMALL_BYTES:
        with contextlib.suppress(LimitError):
            body = inflate(body, method, _SMALL_BYTES)
            reservation.hold(len(body))
            return body
    reservation.hold(len(body))
    await reservation.permit(max_bytes)
    reservation.hold(len(body) + max_bytes)
    body = await in_thread(inflate, body, method, max_bytes)
    reservation.hold(len(body))
    return body
