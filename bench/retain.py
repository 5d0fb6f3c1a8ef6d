"""What `retain` costs in disk, memory and files, and how quickly `recall` searches. Its CPU cost is in `throughput`."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import struct
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import psutil

from bench import programs, traffic
from bench.footprint import MIB, Figure
from bench.samples import Line, container_log, read_loghub
from bench.text import TextWorkload
from bench.throughput import CONDENSE, RULE, check, local
from bench.workload import CHUNK_RECORDS, START_SECONDS
from sidecar import kernel
from sidecar.chunk import OURS, Chunk
from sidecar.state.retained.batches import pack_batch
from sidecar.state.retained.blocks import blocks_of
from sidecar.state.retained.journal import Journal
from sidecar.state.retained.places import Folder
from sidecar.times import SECOND
from tests.support.programs import free_port
from tests.support.recall import recall

_LOGHUB = os.environ.get("LOGHUB", "")


class _Query(NamedTuple):
    records: float
    segments: float
    cpu_seconds: float
    peak_kib: float


def _count(folder: Path, *arguments: str) -> _Query:
    command = [*programs.WATCHED, "recall", "--count", "--dir", str(folder), *arguments]
    return _Query(*map(float, subprocess.run(command, check=True, capture_output=True).stdout.split()))


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def _entries(records: Iterable[tuple[dict[str, Any], int]]) -> bytes:
    """As Fluent Bit sends them."""
    return b"".join(
        b"\x92\x92\xd7\0" + struct.pack(">II", *divmod(time_ns, SECOND)) + b"\x80" + msgpack.packb(record)
        for record, time_ns in records
    )


@contextlib.asynccontextmanager
async def _relay(rule: dict[str, Any], **options: Any) -> AsyncIterator[tuple[int, psutil.Process]]:
    port, to = free_port(), free_port()
    program = programs.sidecar({"forward": {**local(port), "to": local(to)}}, rule, **options)
    async with traffic.forward_sink(to, keep=False), programs.running(program, port) as process:
        yield port, process


def _as_a_runtime_stamps(name: str, line: Line, draw: random.Random) -> tuple[dict[str, Any], int]:
    """A container runtime's times have nine digits, and the last six do not compress."""
    record, nanos = container_log(name, line), draw.randrange(10**6)
    return record | {"time": f"{record['time'][:-7]}{nanos:06}Z"}, line.time_ns + nanos


async def size(_scale: float) -> AsyncIterator[Figure]:
    """Each line is sent once, since a second copy would compress to nothing."""
    if _LOGHUB:
        samples = read_loghub(Path(_LOGHUB))
    else:
        generated = TextWorkload(0).containers.items()
        samples = {name: [Line(text, START_SECONDS * SECOND) for text in texts] for name, texts in generated}
    draw, lines = random.Random(1), [(name, line) for name, lines in samples.items() for line in lines]
    for label, records, target in (
        ("its own times", [(container_log(name, line), line.time_ns) for name, line in lines], 10),
        ("times to the nanosecond", [_as_a_runtime_stamps(name, line, draw) for name, line in lines], None),
    ):
        parts = [records[start : start + 100] for start in range(0, len(records), 100)]
        frames = [traffic.forward_frame(_entries(part), len(part), number) for number, part in enumerate(parts)]
        with _folder() as folder:
            async with _relay(CONDENSE | {"clock": "arrival"}, retain={"dir": str(folder)}) as (port, process):
                await traffic.send_forward(port, frames)
                process.terminate()
                await asyncio.to_thread(process.wait)
            dropped = [json.dumps(line["record"], separators=(",", ":")) for line in recall("--dir", folder)]
            check(len(dropped) > len(records) / 2, "the number of retained records")
            share = sum(path.stat().st_size for path in folder.rglob("*.zst")) / sum(map(len, dropped))
        yield Figure(
            f"retained size, {'loghub' if _LOGHUB else 'generated text'}, {label}", share * 100, "% of JSON", target
        )


def _write_segment(folder: Path, chunks: Iterable[Chunk]) -> None:
    """As the server does, for chunks that have an id and of which every record was dropped."""
    journal = Journal.create(Folder(folder), f"bench_{os.urandom(4).hex()}-1")
    names = {"tenant": "shop", "listener": "forward"}
    for chunk in chunks:
        digests, mask = bytes(16 * len(chunk)), b"\1" * len(chunk)
        batch = pack_batch(
            chunk, **names, chunk_key=os.urandom(16), digests=digests, mask=mask, now_ns=0, by_arrival=False
        )
        journal.append(b"".join(block.packed() for block in blocks_of("shop", [batch])))
    journal.finish(batch.last_ns, is_last=True, keeps_empty=False)
    journal.close()


def _read(entries: bytes) -> Chunk:
    return kernel.read_entries(entries, 0, None, b"app", OURS)[0]


async def grep(scale: float) -> AsyncIterator[Figure]:
    """The command's start-up counts."""
    text = TextWorkload(32 * CHUNK_RECORDS, _LOGHUB)
    chunks, turns = list(map(_read, text.entries(b"\x92\x92", b"\x80"))), max(round(32 * scale), 1)
    lines = [line for _, lines in text.chunks() for line in lines]
    searches = {
        "rare text": ("blk_-6952295868487656571", sum("blk_-6952295868487656571" in line for line in lines)),
        "a common word in any case": ("(?i)failed", sum("failed" in line.lower() for line in lines)),
    }
    with _folder() as folder:
        _write_segment(folder, chunks * turns)
        small = {name: _count(folder, "--grep", pattern) for name, (pattern, _) in searches.items()}
        for _ in range(9):
            _write_segment(folder, chunks * turns)
        for name, (pattern, matches) in searches.items():
            large = _count(folder, "--grep", pattern)
            check(large.records == 10 * turns * matches, "the number of matches")
            yield Figure(
                f"recall --grep, {name}: CPU", large.cpu_seconds / (10 * turns * len(lines)) * 1e6, "s a million", 1
            )
            ratio = large.cpu_seconds / small[name].cpu_seconds / 10
            yield Figure(f"recall --grep, {name}: CPU for a record at ten times the size", ratio, "x", 1.67)
            yield Figure(f"recall --grep, {name}: peak RSS", small[name].peak_kib / 1024, "MiB")
            yield Figure(f"recall --grep, {name}: peak RSS at ten times the size", large.peak_kib / 1024, "MiB")


async def week(scale: float) -> AsyncIterator[Figure]:
    """A busy tenant has a segment for each minute. These are small, and do not start on the minute."""
    minutes = int(7 * 24 * 60 * scale)
    with _folder() as folder:
        for start in range(START_SECONDS + 20, START_SECONDS + 60 * minutes, 60):
            _write_segment(folder, [_read(_entries(({"log": "tick"}, (start + n) * SECOND) for n in range(60)))])
        since, began = START_SECONDS + minutes // 2 * 60, time.perf_counter()
        query = _count(folder, "--since", str(since), "--until", str(since + 59))
        seconds = time.perf_counter() - began
    check(query.records == 60, "the minute's records")
    yield Figure(f"recall of one minute in {minutes:,} segments: opened", query.segments, "segments", 2)
    yield Figure(f"recall of one minute in {minutes:,} segments: CPU", query.cpu_seconds, "s")
    yield Figure(f"recall of one minute in {minutes:,} segments: time", seconds, "s")


async def _peaks(port: int, process: psutil.Process, frames: list[bytes]) -> tuple[float, int]:
    """The most MiB and open files that the server is seen to have while it takes the frames."""
    sending, rss, files = asyncio.ensure_future(traffic.send_forward(port, frames)), 0, 0
    while not sending.done():
        rss, files = max(rss, process.memory_info().rss), max(files, process.num_fds())
        await asyncio.sleep(0.005)
    await sending
    return rss / MIB, files


async def tenants(scale: float) -> AsyncIterator[Figure]:
    """In each round, every tenant sends the same record once more, in chunks of a hundred tenants."""
    count, rounds = int(100 * scale) * 100, 3
    records = [({"ns": f"t{number}", "log": "probe ok"}, START_SECONDS * SECOND) for number in range(count)]
    parts, numbers = [_entries(records[start : start + 100]) for start in range(0, count, 100)], itertools.count()
    options: dict[str, Any] = {"tenant_from": "ns", "max_tenants": count}
    for label in ("off", "on"):
        with _folder() as folder:
            options |= {"retain": {"dir": str(folder)}} if label == "on" else {}
            name = f"{count:,} tenants, retain {label}"
            async with _relay(RULE | {"window": "1h"}, **options) as (port, process):
                for stage, repeats in (("first repeat", 2), (f"{rounds} repeats", rounds - 1)):
                    frames = [traffic.forward_frame(part, 100, next(numbers)) for part in parts * repeats]
                    began = programs.cpu_seconds(process)
                    rss, files = await _peaks(port, process, frames)
                    seconds = programs.cpu_seconds(process) - began
                    yield Figure(f"{name}, {stage}: peak RSS", rss, "MiB")
            yield Figure(f"{name}: open files", files, "files")
            yield Figure(f"{name}: CPU for a tenant in a chunk", seconds / count / repeats * 1000, "ms")
            if label == "on":
                check(_count(folder).records == rounds * count, "the number of retained records")
                yield Figure(f"{name}: files made", len(list(folder.rglob("*.*"))), "files")


ALL = {"retain, size": size, "retain, grep": grep, "retain, week": week, "retain, tenants": tenants}
