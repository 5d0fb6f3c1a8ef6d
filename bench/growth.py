"""How a command's CPU time and peak memory grow when its input is ten times as large. Start-up is left out of the time.

`bench/retain.py` does the same for `recall`, and `bench/teams.py` for a reload.
"""

import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import msgpack

from bench import programs, traffic
from bench.footprint import Figure
from bench.programs import cpu_seconds, running
from bench.throughput import RULE, check, encoded, local
from bench.workload import CHUNK_RECORDS, Workload
from tests.support.programs import free_port

_LINEAR = 1.67  # how much more a record may cost at ten times the size, since large tables miss the processor's cache
_COMMANDS = {
    "run": ["run", "logs/in.jsonl"],
    "suggest": ["suggest", "logs/in.jsonl"],
    "archive": ["archive", "logs", "--glob", "*.jsonl", "--time-field", "time", "--fields", "log"],
}
Cost = tuple[float, float]  # CPU seconds, and peak MiB


def _command_cost(arguments: list[str], workload: Workload) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "logs").mkdir()
        with (path := Path(folder, "logs", "in.jsonl")).open("wb") as file:
            file.writelines(encoded(workload, "json_lines"))
        os.utime(path, (0, 0))  # `archive` leaves recent files alone
        done = subprocess.run([*programs.WATCHED, *arguments], cwd=folder, check=True, capture_output=True)
        *_, seconds, peak_kib = done.stdout.split()
        if arguments[0] == "archive":
            lines = [json.loads(line)["log"] for each in path.parent.rglob("*.jsonl") for line in each.open("rb")]
            check(len(lines) < workload.records and sorted(set(lines)) == workload.distinct, "the archive's lines")
    return float(seconds), float(peak_kib) / 1024


async def _restart_cost(keys: int) -> Cost:
    """The server saves its keys as it stops. This is the cost of the next start, which loads them."""
    port, to = free_port(), free_port()
    entries = b"".join(msgpack.packb([1, {"log": f"{n} XXXXXXXX"}]) for n in range(CHUNK_RECORDS))
    chunks = range(keys // CHUNK_RECORDS)
    frames = [traffic.forward_frame(entries.replace(b"XXXXXXXX", b"%08d" % n), None, n) for n in chunks]
    with tempfile.TemporaryDirectory() as folder:
        listen, rule = {"forward": {**local(port), "to": local(to)}}, {**RULE, "window": "1h"}
        program = programs.sidecar(listen, rule, max_size="1GiB", state={"dir": folder})
        async with traffic.forward_sink(to) as sink:
            async with running(program, port) as process:
                await traffic.send_forward(port, frames)
                process.terminate()
                await asyncio.to_thread(process.wait)
            async with running(program, port) as process:
                cost = cpu_seconds(process), programs.peak_mib(process.pid)
                await traffic.send_forward(port, frames[-1:])
    check(sink.records == keys, "the keys after a restart")
    return cost


def _figures(name: str, sizes: list[int], costs: list[Cost]) -> list[Figure]:
    (start_up, _), (small, small_mib), (large, large_mib) = costs
    ratio = (large - start_up) / (sizes[2] - sizes[0]) / (max(small - start_up, 0.01) / (sizes[1] - sizes[0]))
    return [
        Figure(f"{name}: CPU for a record at ten times the size", ratio, "x", _LINEAR),
        Figure(f"{name}: peak RSS with {sizes[1]:,} records", small_mib, "MiB"),
        Figure(f"{name}: peak RSS with {sizes[2]:,} records", large_mib, "MiB"),
    ]


def _sizes(records: float) -> list[int]:
    """The first is so small that it shows the cost of starting."""
    chunks = max(int(records / CHUNK_RECORDS), 2)
    return [CHUNK_RECORDS, chunks * CHUNK_RECORDS, 10 * chunks * CHUNK_RECORDS]


def _of_command(name: str) -> Callable[[float], AsyncIterator[Figure]]:
    async def measure(scale: float) -> AsyncIterator[Figure]:
        sizes = _sizes(100_000 * scale)
        costs = [_command_cost(_COMMANDS[name], Workload(size, size // 10)) for size in sizes]
        for figure in _figures(f"sidecar {name}", sizes, costs):
            yield figure

    return measure


async def restart(scale: float) -> AsyncIterator[Figure]:
    sizes = _sizes(500_000 * scale)
    for figure in _figures("a restart", sizes, [await _restart_cost(size) for size in sizes]):
        yield figure


ALL = {f"growth of {name}": _of_command(name) for name in _COMMANDS} | {"growth of a restart": restart}
