"""The loads that a cluster sends, each beside Fluent Bit relaying the same frames at its cheapest.

That is PackedForward with plain entries, one chunk in flight on each connection, no filter, and no acknowledgements on
Fluent Bit's output. The sidecar always waits for its next hop's.
"""

import asyncio
import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import ClientSession

from bench import programs, traffic
from bench.programs import cpu_seconds, running
from bench.text import TextWorkload
from bench.throughput import CONDENSE, RULE, Case, check, local
from bench.traffic import Sink
from bench.workload import CHUNK_RECORDS, Workload
from sidecar import kernel
from sidecar.chunk import OURS, sources
from tests.support.programs import free_port

_POD = ["kubernetes.pod_name"]


@dataclass(frozen=True)
class Frames:
    name: str
    workload: Workload | TextWorkload
    chunk_records: int = CHUNK_RECORDS
    connections: int = 1


@dataclass
class Load:
    name: str
    frames: Frames
    rule: dict[str, Any]
    is_right: Callable[[Sink], bool]
    target: float = 1
    options: dict[str, Any] = field(default_factory=dict)


@functools.lru_cache(maxsize=1)
def _encoded(frames: Frames) -> list[bytes]:
    chunks = (kernel.read_entries(each, 0, None, b"", OURS)[0] for each in frames.workload.entries(b"\x92", b""))
    size = frames.chunk_records
    parts = (sources(chunk.slice(at, at + size)) for chunk in chunks for at in range(0, len(chunk), size))
    return [traffic.forward_frame(part, None, number) for number, part in enumerate(parts)]


async def _send(port: int, frames: Frames) -> None:
    requests, count = _encoded(frames), frames.connections
    await asyncio.gather(*(traffic.send_forward(port, requests[at::count], in_flight=1) for at in range(count)))


async def _ours(load: Load) -> float:
    """The cost of releasing what the rule holds at the end counts too."""
    port, to, admin = free_port(), free_port(), free_port()
    listen = {"forward": {**local(port), "to": local(to)}, "admin": local(admin)}
    program = programs.sidecar(listen, load.rule, max_size="256MiB", **load.options)
    _encoded(load.frames)
    async with traffic.forward_sink(to) as sink, running(program, port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await _send(port, load.frames)
        async with ClientSession() as session, session.post(f"http://127.0.0.1:{admin}/drain?wait=60") as response:
            check((await response.json())["safe"], "the drain")
        seconds = cpu_seconds(process) - began
    check(load.is_right(sink), load.name)
    return load.frames.workload.records / seconds


async def _fluent_bit(frames: Frames, lua: bool = False) -> float:
    port, to, workload = free_port(), free_port(), frames.workload
    wanted = len(workload.distinct) if lua and isinstance(workload, Workload) else workload.records
    program = programs.fluent_bit("forward", port, to, lua, acknowledged=False)
    _encoded(frames)
    async with traffic.forward_sink(to) as sink, running(program, port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await _send(port, frames)
        with contextlib.suppress(TimeoutError):
            await sink.wait_for(wanted)
        seconds = cpu_seconds(process) - began
    check(sink.records == wanted, "the number of records")
    return workload.records / seconds


def loads(base: Workload) -> list[Load]:
    fifth = Workload(max(base.records // 5 // CHUNK_RECORDS, 1) * CHUNK_RECORDS, max(base.lines // 5, 1000))
    text = TextWorkload(base.records, os.environ.get("LOGHUB", ""))
    large, logs = Frames("chunks of 1,000", base), Frames("log text", text)
    by_namespace = {"tenant_from": "kubernetes.namespace_name"}
    pods = Counter(base.sources[number % len(base.sources)]["kubernetes"]["pod_name"] for number in base.numbers)

    def deduplicated(frames: Frames, target: float, **options: Any) -> Load:
        distinct = frames.workload.distinct if isinstance(frames.workload, Workload) else []
        name = f"deduplicate, {frames.name}"
        return Load(name, frames, RULE, lambda sink: sorted(sink.values("log")) == distinct, target, options)

    def by_pod(count: Callable[[Sink], list[int]]) -> Callable[[Sink], bool]:
        def is_right(sink: Sink) -> bool:
            totals = Counter[str]()
            for pod, records in zip(sink.values("kubernetes", "pod_name"), count(sink), strict=True):
                totals[pod] += records
            return totals == pods

        return is_right

    def has_no_labels(sink: Sink) -> bool:
        return sink.records == base.records and not sink.values("kubernetes", "labels")

    def adds_up(sink: Sink) -> bool:
        counts = [summary["count"] for summary in sink.values("dedup")]
        return bool(counts) and sink.records - len(counts) + sum(counts) == text.records

    counted = by_pod(lambda sink: sink.values("n"))
    joined = by_pod(lambda sink: [each.count("\n") + 1 for each in sink.values("log")])
    grouping = {"type": "aggregate", "fields": _POD, "count_field": "n", "window": "60s"}
    remove = {"type": "remove", "fields": ["kubernetes.labels"]}
    return [
        deduplicated(large, 1.7),
        Load("aggregate, counting by pod", large, {**grouping, "keep": _POD}, counted),
        Load("aggregate, merging by pod", large, {**grouping, "merge": {"log": "retain"}}, counted),
        Load("join, by pod", large, {"type": "join", "starts_when": {"field": "log", "matches": "0 status"}}, joined),
        Load(
            "fingerprint",
            large,
            {"type": "fingerprint", "fields": ["log"]},
            lambda sink: sink.records == base.records and len(set(sink.values("fingerprint"))) == len(base.distinct),
        ),
        Load("remove", large, remove, has_no_labels),
        Load(
            "remove, under a condition", large, {**remove, "when": {"field": "level", "in": ["error"]}}, has_no_labels
        ),
        deduplicated(Frames("chunks of 10", fifth, 10), 0.25),
        deduplicated(Frames("chunks of 10 on 100 connections", fifth, 10, 100), 0.5),
        deduplicated(Frames("50 tenants in each chunk", replace(base, tenants=50)), 0.8, **by_namespace),
        deduplicated(Frames("1,000 tenants in each chunk", replace(fifth, tenants=1000)), 0.15, **by_namespace),
        Load("condense, log text", logs, CONDENSE, adds_up, 0.75),
        Load(
            "condense, log text, with retain and state.dir",
            logs,
            CONDENSE,
            adds_up,
            options={"retain": {"dir": "retained"}, "state": {"dir": "state"}},
        ),
    ]


def _peer(frames: Frames) -> str:
    return f"load: Fluent Bit, {frames.name}"


def cases(workload: Workload) -> list[Case]:
    found = []
    for frames, group in itertools.groupby(all_loads := loads(workload), lambda load: load.frames):
        found.append(Case(_peer(frames), functools.partial(_fluent_bit, frames), "fluent-bit"))
        if frames is all_loads[0].frames:
            found.append(Case(f"{_peer(frames)}, Lua", functools.partial(_fluent_bit, frames, True), "fluent-bit"))
        found += [Case(f"load: {load.name}", functools.partial(_ours, load)) for load in group]
    return found


def targets(workload: Workload) -> list[tuple[str, str, float]]:
    found = [(f"load: {load.name}", _peer(load.frames), load.target) for load in loads(workload)]
    return [(found[0][0], f"{found[0][1]}, Lua", 12), *found]
