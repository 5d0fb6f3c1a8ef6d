"""How long a reload of many teams' files takes, and how soon a pause takes effect."""

import asyncio
import json
import signal
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgpack
from aiohttp import ClientSession

from bench import programs, traffic
from bench.footprint import Figure
from bench.programs import running
from bench.throughput import CONDENSE, RULE, check, local
from tests.support.programs import free_port


def _frames(records: list[dict[str, Any]]) -> list[bytes]:
    parts = [records[at : at + 1000] for at in range(0, len(records), 1000)]
    stamp = time.time_ns() % 10**9  # makes each call's chunk ids new
    return [
        traffic.forward_frame(b"".join(msgpack.packb([0, each]) for each in part), len(part), stamp * 1000 + number)
        for number, part in enumerate(parts)
    ]


async def _seconds_until(sink: traffic.Sink, records: int) -> float:
    began = time.perf_counter()
    await sink.wait_for(records)
    return time.perf_counter() - began


async def reload(scale: float) -> AsyncIterator[Figure]:
    """Each team has a file and an entry with a `match` pattern. One changes its rule, which releases a summary."""
    for count in (max(int(1000 * scale), 2), max(int(100 * scale), 2)):
        port, to, names = free_port(), free_port(), [f"team{number}" for number in range(count)]
        records = [{"ns": f"{name}-prod", "log": "x"} for name in names]
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                Path(folder, f"{name}.yaml").write_text(json.dumps({"rules": [{**RULE, "summary": True}]}))
            options = {"tenants_dir": folder, "tenants": {name: {"match": [f"{name}-*"]} for name in names}}
            program = programs.sidecar({"forward": {**local(port), "to": local(to)}}, RULE, tenant_from="ns", **options)
            async with traffic.forward_sink(to) as sink, running(program, port) as process:
                await traffic.send_forward(port, _frames(records * 2))
                await asyncio.sleep(3 * min(scale, 1))  # the server reads its files once more after it starts
                Path(folder, "team0.yaml").write_text("rules: []")
                process.send_signal(signal.SIGHUP)
                seconds = await _seconds_until(sink, count + 1)
                await traffic.send_forward(port, _frames(records))
        check(sink.records == count + 2, "the other tenants' keys")
        yield Figure(f"reload of {count:,} team files and patterns, one changed", seconds, "s", 1)


async def pause(scale: float) -> AsyncIterator[Figure]:
    """The tenant has as many open summaries as its budget holds."""
    port, to, admin = free_port(), free_port(), free_port()
    listen = {"forward": {**local(port), "to": local(to)}, "admin": local(admin)}
    records = [{"pod": f"web-{number // 4}", "log": "x" * 200} for number in range(int(400_000 * scale))]
    async with traffic.forward_sink(to) as sink, running(programs.sidecar(listen, CONDENSE), port):
        await traffic.send_forward(port, _frames(records))
        began = time.perf_counter()
        async with ClientSession() as session, session.post(f"http://127.0.0.1:{admin}/pause?tenant=*&seconds=60"):
            seconds = time.perf_counter() - began
        await traffic.send_forward(port, _frames([{"probe": 1}] * 5))
    check(len(sink.values("probe")) == 5, "the records of a paused tenant")
    yield Figure("until a pause takes effect", seconds, "s", 1)


ALL = {"teams, reload": reload, "teams, pause": pause}
