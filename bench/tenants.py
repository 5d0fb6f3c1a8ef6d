"""Many tenants on one relay: behind a slow next hop, beside stalled ones, and idle."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import psutil

from bench.footprint import Figure
from bench.programs import cpu_seconds
from tests.support.forward import ForwardClient, frame
from tests.support.programs import eventually
from tests.support.server import Server

RULE = {"type": "deduplicate", "fields": ["n"], "window": "1h"}


class _Hop(asyncio.Protocol):
    """It acknowledges each frame after a delay. One with a stalled tenant's record blocks its connection for good."""

    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self._frames = msgpack.Unpacker(strict_map_key=False)
        self._is_blocked = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._frames.feed(data)
        for _, entries, options in self._frames:
            self._is_blocked |= any(record["ns"].startswith("stalled") for _, record in entries)
            if not self._is_blocked:
                asyncio.get_running_loop().call_later(self._delay_seconds, self._acknowledge, options["chunk"])

    def _acknowledge(self, chunk_id: str) -> None:
        if not self._transport.is_closing():
            self._transport.write(msgpack.packb({"ack": chunk_id}))


@contextlib.contextmanager
def _serving(port: int) -> Iterator[Server]:
    config = {
        "listen": {"forward": {"to": {"address": f"127.0.0.1:{port}"}}},
        "tenant_from": "ns",
        "max_tenants": 10_000,
        "tenants": {"default": {"rules": [RULE]}},
    }
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), config)
        try:
            yield server.start()
        finally:
            server.kill()


def _seconds_to_send(server: Server, names: Iterable[str], number: int = 0) -> float:
    """Until a chunk with one record for each of these tenants is acknowledged."""
    with ForwardClient(server.port("forward"), 120) as client:
        began = time.perf_counter()
        if not client.send([{"ns": name, "n": number} for name in names]):
            raise RuntimeError(f"a chunk was refused: {server.stderr}")
        return time.perf_counter() - began


def _slow_hop(port: int) -> Figure:
    with _serving(port) as server:
        seconds = _seconds_to_send(server, (f"t{number}" for number in range(1000)))
    return Figure("a chunk of 1,000 tenants, with a next hop that takes 1 s", seconds, "s", 3)


def _beside_stalled(port: int) -> Figure:
    waits = []
    with _serving(port) as server, contextlib.ExitStack() as stack:
        for number in range(32):
            client = stack.enter_context(ForwardClient(server.port("forward")))
            client.write(frame([{"ns": f"stalled{number}", "n": 0}]))
        eventually(lambda: server.metric("received_records_total") == 32)
        end = time.monotonic() + 10
        while time.monotonic() < end:
            waits.append(_seconds_to_send(server, ["healthy"], len(waits)))
            time.sleep(0.1)
    return Figure("a healthy tenant's longest wait in the 10 s after 32 others stall", max(waits), "s", 3)


def _idle(port: int) -> Figure:
    seconds = 20  # as long as the time between two searches for tenants to remove
    with _serving(port) as server:
        _seconds_to_send(server, (f"t{number}" for number in range(10_000)))
        time.sleep(2)
        process = psutil.Process(server.process.pid)
        before = cpu_seconds(process)
        time.sleep(seconds)
        return Figure("CPU of 10,000 idle tenants", (cpu_seconds(process) - before) / seconds * 100, "% of a core")


async def many_tenants(scale: float) -> AsyncIterator[Figure]:
    loop = asyncio.get_running_loop()
    async with (
        await loop.create_server(lambda: _Hop(1), "127.0.0.1", 0) as slow,
        await loop.create_server(lambda: _Hop(0), "127.0.0.1", 0) as prompt,
    ):
        for measure, hop in ((_slow_hop, slow), (_beside_stalled, prompt), (_idle, prompt)):
            yield await asyncio.to_thread(measure, hop.sockets[0].getsockname()[1])


ALL = {"many tenants": many_tenants}
