"""Memory, latency and idleness of a real server."""

import asyncio
import contextlib
import os
import random
import statistics
import string
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import msgpack
import psutil

from bench import programs, traffic
from bench.programs import cpu_seconds, running
from bench.throughput import CONDENSE, PROCESS, RULE, check, encoded, local
from bench.workload import CHUNK_RECORDS, Workload
from sidecar.v1 import processor_pb2 as pb
from tests.support.programs import free_port

MIB = 1 << 20


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_most: float | None = None


def _unique(tenant: str, first: int, chunks: int, padding: int = 280) -> Iterator[bytes]:
    template = b"".join(msgpack.packb({"log": f"{n:04} XXXXXXXX " + "." * padding}) for n in range(CHUNK_RECORDS))
    for number in range(first, first + chunks):
        yield pb.ProcessRequest(
            tenant=tenant, chunk=template.replace(b"XXXXXXXX", b"%08d" % number)
        ).SerializeToString()


def _rss(process: psutil.Process) -> int:
    return int(process.memory_info().rss)


async def idle(scale: float) -> AsyncIterator[Figure]:
    port = free_port()
    for name, more in (("Forward", {}), ("Forward and admin", {"admin": local(free_port())})):
        listen = {"forward": {**local(port), "to": local(free_port())}, **more}
        async with running(programs.sidecar(listen, CONDENSE), port) as process:
            await asyncio.sleep(3 * scale)
            yield Figure(f"idle RSS, {name}", _rss(process) / MIB, "MiB", None if more else 55)
    async with running(programs.sidecar({"grpc": local(port)}, CONDENSE), port) as process:
        await asyncio.sleep(3 * scale)
        yield Figure("idle RSS, gRPC", _rss(process) / MIB, "MiB", 55)
    began = time.perf_counter()
    async with running(programs.sidecar({"grpc": local(port), "admin": local(free_port())}, RULE), port) as process:
        yield Figure("start-up, until it listens", time.perf_counter() - began, "s")
        await asyncio.sleep(3 * scale)
        rss, cpu = _rss(process), cpu_seconds(process)
        yield Figure("idle RSS, gRPC and admin", rss / MIB, "MiB")
        await asyncio.sleep(10 * scale)
        yield Figure("idle CPU", (cpu_seconds(process) - cpu) / (10 * scale) * 100, "% of a core")
        chunk = b"".join(msgpack.packb({"log": f"line {n}"}) for n in range(10))
        await traffic.send_calls(
            port, PROCESS, (pb.ProcessRequest(tenant=f"t{n}", chunk=chunk).SerializeToString() for n in range(1000))
        )
        yield Figure("RSS of 1,000 quiet tenants, ten keys each", (_rss(process) - rss) / MIB, "MiB")


async def per_key(scale: float) -> AsyncIterator[Figure]:
    chunks = int(3000 * scale)
    for padding in (20, 1000):
        port = free_port()
        async with running(
            programs.sidecar({"grpc": local(port)}, {**RULE, "window": "1h"}, max_size="1GiB"), port
        ) as process:
            await traffic.send_calls(port, PROCESS, _unique("t", 0, chunks // 10, padding))
            before = _rss(process)
            await traffic.send_calls(port, PROCESS, _unique("t", chunks, chunks, padding))
            yield Figure(
                f"RSS for a key, records of {padding + 20:,} bytes",
                (_rss(process) - before) / chunks / CHUNK_RECORDS,
                "B",
                56,
            )


async def flood(scale: float) -> AsyncIterator[Figure]:
    """Growth counts from after the same traffic with no new keys, so that what is in flight is left out."""
    for kernel, max_size, chunks in (("native", 64 * MIB, 5000), ("python", 32 * MIB, 300)):
        port, kept = free_port(), list[int]()
        program = programs.sidecar(
            {"grpc": local(port)}, {**RULE, "window": "1h"}, kernel, max_size=int(max_size * scale)
        )
        async with running(program, port) as process:
            quiet = list(_unique("quiet", 0, 1))
            await traffic.send_calls(port, PROCESS, quiet * 20)
            peak = before = _rss(process)

            def watch(_answer: bytes, process: psutil.Process = process) -> None:
                nonlocal peak
                peak = max(peak, _rss(process))

            for turn in range(3):  # one tenant takes all, then must give way to the next
                await traffic.send_calls(port, PROCESS, _unique(f"loud{turn}", 0, int(chunks * scale) // 3), watch)
            await traffic.send_calls(
                port, PROCESS, quiet, lambda a, kept=kept: kept.append(pb.ProcessResponse.FromString(a).counts.kept)
            )
        check(kept == [0] or scale < 1, "the quiet tenant lost keys")
        yield Figure(f"RSS growth in a flood, {kernel} kernel", (peak - before) / max_size / scale, "x max_size", 1.1)


def _never_repeating(chunks: int) -> Iterator[list[str]]:
    """Random letters and spaces. They have no digits, since lines that differ only in a number are one pattern."""
    draw, letters = random.Random(1), ((string.ascii_lowercase + " " * 4) * 9)[:256].encode()
    for _ in range(chunks):
        yield [draw.randbytes(100).translate(letters).decode() for _ in range(CHUNK_RECORDS)]


def _random_words(chunks: int) -> Iterator[list[str]]:
    """From 3 to 16 words out of 5,000, so that the rule meets each word again and has something to learn."""
    draw = random.Random(1)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 10))) for _ in range(5000)]
    for _ in range(chunks):
        yield [" ".join(draw.choices(words, k=draw.randint(3, 16))) for _ in range(CHUNK_RECORDS)]


async def _condense_flood(chunks: Iterator[list[str]], kernel: str, max_size: int) -> tuple[int, float]:
    """How far a fresh server's RSS rises above idle, and the CPU seconds that it spends."""
    port, sent, kept = free_port(), 0, 0

    def request(lines: list[str]) -> bytes:
        nonlocal sent
        sent += len(lines)
        return pb.ProcessRequest(chunk=b"".join(msgpack.packb({"log": line}) for line in lines)).SerializeToString()

    async with running(programs.sidecar({"grpc": local(port)}, CONDENSE, kernel, max_size=max_size), port) as process:
        await asyncio.sleep(0.5)
        peak = before = _rss(process)
        began = cpu_seconds(process)

        def watch(answer: bytes) -> None:
            nonlocal peak, kept
            peak = max(peak, _rss(process))
            kept += pb.ProcessResponse.FromString(answer).counts.kept

        await traffic.send_calls(port, PROCESS, map(request, chunks), watch)
        seconds = cpu_seconds(process) - began
    check(kept > sent / 2, "most of the flood was condensed, so it did not fill the budget")
    return peak - before, seconds


async def condense_flood(scale: float) -> AsyncIterator[Figure]:
    """A tenfold flood may cost 1 / 0.6 times as much for each record, as ten times the keys may for `deduplicate`."""
    floods: dict[str, Callable[[int], Iterator[list[str]]]] = {
        "lines that never repeat": _never_repeating,
        "random words": _random_words,
    }
    for kernel, budget, count in (("native", 64 * MIB, 200), ("python", 32 * MIB, 20)):
        max_size, chunks = int(budget * scale), max(int(count * scale), 1)
        for name, lines in floods.items():
            _, small = await _condense_flood(lines(chunks), kernel, max_size)
            growth, large = await _condense_flood(lines(10 * chunks), kernel, max_size)
            label = f"condense, {name}, {kernel} kernel"
            yield Figure(f"{label}: RSS above idle", growth / max_size, "x max_size", 1.1)
            yield Figure(f"{label}: CPU for a record at ten times the size", large / small / 10, "x", 1.67)


@contextlib.contextmanager
def _apart(server: psutil.Process) -> Iterator[None]:
    """Give the server a core that the sender and the next hop do not use, or their turns on it would be its latency."""
    *ours, its = cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(server.pid, [its])
    os.sched_setaffinity(0, ours or cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


async def _waits(chunks: list[bytes], rule: dict[str, Any], per_second: float) -> tuple[list[float], float]:
    """The wait for each frame's acknowledgement, and the frames a second. The first tenth warm up, and do not count."""
    port, to, warm = free_port(), free_port(), len(chunks) // 10
    program = programs.sidecar({"forward": {**local(port), "to": local(to)}}, rule, max_size="512MiB")
    async with traffic.forward_sink(to, keep=False), running(program, port) as process:
        with _apart(process):
            await traffic.send_forward(port, chunks[:warm])
            began = time.perf_counter()
            waits = await traffic.send_forward(port, chunks[warm:], per_second)
            return waits, len(waits) / (time.perf_counter() - began)


async def latency(scale: float) -> AsyncIterator[Figure]:
    """From a frame's sending to its acknowledgement, which waits for the next hop's. Medians of five runs."""
    records = max(int(3000 * scale), 10) * CHUNK_RECORDS
    scenes: list[tuple[str, Workload, dict[str, Any]]] = [
        ("steady", Workload(records), RULE),
        ("table growing", Workload(records, 0), RULE),
        ("keys expiring", Workload(records, 0), {**RULE, "window": "200ms", "clock": "arrival"}),
    ]
    for name, workload, rule in scenes:
        chunks, medians, tails = encoded(workload, "forward"), [], []
        for _ in range(5 if scale >= 1 else 1):
            _, full = await _waits(chunks, rule, 0)
            waits, _ = await _waits(chunks, rule, full / 2)
            medians.append(statistics.median(waits))
            tails.append(statistics.quantiles(waits, n=100)[98])
        yield Figure(f"latency at half load, {name}: median", statistics.median(medians) * 1000, "ms")
        yield Figure(f"latency at half load, {name}: p99", statistics.median(tails) * 1000, "ms", 5)
        yield Figure(f"latency at half load, {name}: p99 of the worst run", max(tails) * 1000, "ms")


ALL = {
    "idle": idle,
    "memory per key": per_key,
    "memory in a flood": flood,
    "condense in a flood": condense_flood,
    "latency": latency,
}
