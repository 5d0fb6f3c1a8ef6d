"""How far a server's memory rises above idle when a load fills one of its budgets."""

import asyncio
import contextlib
import gzip
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import msgpack

from bench import programs, traffic
from bench.footprint import MIB, Figure
from bench.programs import running
from bench.throughput import RULE, check, local
from tests.support.programs import free_port

_KEYS = {**RULE, "window": "1h"}
_SENDERS = 16


def _entries(number: int, count: int, padding: int, tenants: int = 1, copies: int = 1) -> bytes:
    """Each `number` gives other lines, which are the next tenant's."""
    records = ({"ns": f"t{number % tenants}", "log": f"{number} {n} " + "." * padding} for n in range(count))
    return b"".join(msgpack.packb([1, record]) * copies for record in records)


def _frames(chunks: int, first: int = 0, **shape: int) -> Iterator[bytes]:
    return (traffic.forward_frame(_entries(n, **shape), None, n) for n in range(first, first + chunks))


async def _rise(
    send: Callable[[int], Awaitable[object]], rule: dict[str, Any], reachable: bool = True, **options: Any
) -> float:
    """In bytes."""
    port, to = free_port(), free_port()
    program = programs.sidecar({"forward": {**local(port), "to": local(to)}}, rule, tenant_from="ns", **options)
    async with traffic.forward_sink(to if reachable else free_port(), keep=False), running(program, port) as process:
        await asyncio.sleep(0.5)
        idle = programs.peak_mib(process.pid)
        await send(port)
        return (programs.peak_mib(process.pid) - idle) * MIB


async def budgets(scale: float) -> AsyncIterator[Figure]:
    size = int(64 * MIB * min(scale, 1))

    async def many_tenants(port: int) -> None:
        await traffic.send_forward(port, list(_frames(size // 40_000 + 1, count=1000, padding=0, tenants=1000)), 0, 1)

    async def summaries(port: int) -> None:
        await traffic.send_forward(port, list(_frames(size // 200_000 + 1, count=20, padding=20_000, copies=2)), 0, 1)

    async def compressed(port: int) -> None:
        payload = gzip.compress(_entries(0, 100, 300) * (size // 8 // 32_000 + 1))
        frame = msgpack.packb(["app", payload, {"chunk": "0" * 24, "compressed": "gzip"}])
        await asyncio.gather(*(traffic.send_forward(port, [frame] * 4) for _ in range(_SENDERS)))

    async def stalled(port: int) -> None:
        """Together the senders offer four times the budget, and none is acknowledged."""
        chunks = size // 4 // 320_000 + 1
        loads = [list(_frames(chunks, n * chunks, count=1000, padding=300, tenants=4)) for n in range(_SENDERS)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5 * min(scale, 1) + 0.5):
                sending = (traffic.send_forward(port, frames, 0, chunks) for frames in loads)
                ends = await asyncio.gather(*sending, return_exceptions=True)
                check(all(isinstance(end, Exception) for end in ends), "an acknowledgement with no next hop")

    for name, budget, rise in (
        ("1,000 tenants with new keys", "max_size", _rise(many_tenants, _KEYS, max_size=size)),
        ("summaries of 20 KB records", "max_size", _rise(summaries, {**_KEYS, "summary": True}, max_size=size)),
        ("16 senders of gzip chunks", "max_in_flight", _rise(compressed, _KEYS, max_in_flight=size)),
        (
            "a next hop that is down",
            "max_in_flight",
            _rise(stalled, {**_KEYS, "max_count": 1}, False, max_in_flight=size),
        ),
    ):
        yield Figure(f"RSS above idle, {name}", await rise / size, f"x {budget}", 1.15 if "tenants" in name else 1.1)


ALL = {"full budgets": budgets}
