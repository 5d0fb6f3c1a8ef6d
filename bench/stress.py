"""The worst that senders can do within the default limits: the server's peak memory, and how long others wait."""

import asyncio
import contextlib
import statistics
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgpack

from bench.footprint import Figure
from bench.programs import peak_mib
from tests.support.forward import ForwardClient
from tests.support.programs import eventually
from tests.support.server import Server

MERGE = {"type": "aggregate", "fields": ["pod"], "merge": {}, "window": "1h"}
COLLECT = {"type": "aggregate", "value": "n", "target": "all", "window": "1h", "max_count": 10**7, "max_size": "64MB"}
FINGERPRINT = {"type": "fingerprint"}
HOLD = {"type": "deduplicate", "fields": ["n"], "interval": "24h"}
Make = Callable[[int], dict[str, Any]]


def _ordinary(n: int) -> dict[str, Any]:
    labels = {"app": "cart", "team": "shop", "pod-template-hash": "7d9f8c6b5"}
    return {"log": f"GET /orders/{n} 200 " + "." * 160, "pod": f"cart-{n % 50}", "stream": "stdout", "labels": labels}


def _short(n: int) -> dict[str, Any]:
    return {"pod": n % 50, "n": n, "log": "a short line of a log"}


def _frame(make: Make, count: int, first: int = 0) -> bytes:
    entries = b"".join(msgpack.packb([1, make(n)]) for n in range(first, first + count))
    return bytes(msgpack.packb(["app", entries, {"chunk": str(first)}]))


class _Hop(asyncio.Protocol):
    """It acknowledges without decoding the records, so that it takes little of the machine."""

    def connection_made(self, transport: Any) -> None:
        self._transport, self._tail = transport, b""

    def data_received(self, data: bytes) -> None:
        *done, rest = (self._tail + data).split(b"\xa4size")
        self._tail = rest[-64:]
        for before in done:
            self._transport.write(b"\x81\xa3ack" + before[-25:])


def _send(server: Server, data: bytes) -> None:
    with ForwardClient(server.port("forward"), 600) as client:
        client.write(data)
        if not client.read():
            raise RuntimeError(f"a chunk was refused: {server.stderr}")


def _waits(server: Server, work: Callable[[], object]) -> list[float]:
    """In milliseconds, of a quiet tenant's chunks and of /healthz in turn, for as long as the work lasts."""
    quiet = _frame(lambda n: {"ns": "quiet", "n": n}, 10)
    probes = [
        partial(_send, server, quiet),
        partial(urllib.request.urlopen, f"http://{server.address('admin')}/healthz"),
    ]
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not (waits and working.done()):
            for probe in probes:
                began = time.perf_counter()
                probe()
                waits.append((time.perf_counter() - began) * 1000)
            time.sleep(0.02)
        working.result()
    return waits


def _flood(server: Server, frames: list[bytes]) -> None:
    with ThreadPoolExecutor(len(frames)) as pool:
        list(pool.map(partial(_send, server), frames))


def _cases(port: int, scale: float) -> Iterator[Figure]:
    @contextlib.contextmanager
    def serving(rule: dict[str, Any], **options: Any) -> Iterator[Server]:
        listen = {"forward": {"to": {"address": f"127.0.0.1:{port}"}}}
        tenants = {"quiet": {}, "default": {"rules": [rule]}}
        with tempfile.TemporaryDirectory() as folder:
            server = Server(Path(folder), {"listen": listen, "tenant_from": "ns", "tenants": tenants, **options})
            try:
                yield server.start()
            finally:
                server.kill()

    def figures(name: str, server: Server, work: Callable[[], object], promised_mib: int = 320) -> list[Figure]:
        waits = _waits(server, work)
        p99 = statistics.quantiles(waits, n=100, method="inclusive")[98]
        return [
            Figure(f"{name}: p99 of others' waits", p99, "ms", 100),
            Figure(f"{name}: longest wait of others", max(waits), "ms", 250),
            Figure(f"{name}: peak RSS", peak_mib(server.process.pid), "MiB", promised_mib),
        ]

    scale = min(scale, 1)
    floods: list[tuple[str, dict[str, Any], Make, int, int]] = [
        ("one chunk of 95,000 ordinary records, merged", MERGE, _ordinary, 95_000, 1),
        ("one chunk of 500,000 short records, merged", MERGE, _short, 500_000, 1),
        ("the same, fingerprinted", FINGERPRINT, _short, 500_000, 1),
        ("the same, each of a tenant of its own", HOLD, lambda n: _short(n) | {"ns": str(n)}, 500_000, 1),
        ("4 senders of 95,000 ordinary records, condensed", {"type": "condense"}, _ordinary, 95_000, 4),
        ("16 senders of 2 MB chunks, merged", MERGE, _ordinary, 7000, 16),
    ]
    for name, rule, make, count, senders in floods:
        frames = [_frame(make, int(count * scale), number * count) for number in range(senders)]
        with serving(rule, state={"dir": "state"}) as server:
            yield from figures(name, server, partial(_flood, server, frames))

    with serving(COLLECT, state={"dir": "state"}) as server:
        count = int(500_000 * scale)
        _flood(server, [_frame(_short, count)])
        _flood(server, [_frame(_short, count, count)])
        server.kill()
        restored = partial(eventually, lambda: server.metric("rule_held_records") >= 2 * count, 600)
        yield from figures("restoring a million held records", server.start(), restored)

    with serving(HOLD, max_size="200MiB") as server:
        for first in range(0, int(1900 * scale), 20):
            _send(server, _frame(lambda n: {"n": n, "log": "." * 100_000}, 20, first))
        drain = partial(server.admin, "/drain", "POST")
        yield from figures("releasing 200 MiB of 100 KB records", server, drain, 320 + 170)


async def stress(scale: float) -> AsyncIterator[Figure]:
    async with await asyncio.get_running_loop().create_server(_Hop, "127.0.0.1", 0) as hop:
        cases = _cases(hop.sockets[0].getsockname()[1], scale)
        while figure := await asyncio.to_thread(next, cases, None):
            yield figure


ALL = {"stress": stress}
