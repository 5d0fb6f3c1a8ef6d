"""Each pair of protocols, with no repeats to drop, so that every record is converted."""

import asyncio
import itertools
from dataclasses import replace
from functools import partial

from bench import programs
from bench.programs import cpu_seconds, running
from bench.throughput import PROTOCOLS, RULE, Case, check, encoded, local
from bench.workload import Workload
from tests.support.programs import free_port

_FORMS = {"forward": "forward", "vector": "vector_requests", "otlp": "otlp_requests"}


def _name(source: str, target: str) -> str:
    return f"every record, {source} to {target}"


async def _relay(workload: Workload, source: str, target: str) -> float:
    port, to, requests = free_port(), free_port(), encoded(workload, _FORMS[source])
    listener = {"http_address": f"127.0.0.1:{port}"} if source == "otlp" else local(port)
    listener_to = {"to": {"type": target, **local(to)} | ({"protocol": "http"} if target == "otlp" else {})}
    rule = {**RULE, "fields": ["body" if source == "otlp" else "log"]}
    program = programs.sidecar({source: {**listener, **listener_to}}, rule, max_size="256MiB")
    async with PROTOCOLS[_FORMS[target]][0](to) as sink, running(program, port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await PROTOCOLS[_FORMS[source]][1](port, requests)
        await sink.wait_for(workload.records)
        seconds = cpu_seconds(process) - began
    lines = sink.values("body") or sink.values("log") or sink.values("message")
    check(sorted(lines) == workload.distinct, "the lines")
    return workload.records / seconds


def cases(workload: Workload) -> list[Case]:
    distinct = replace(workload, lines=0)
    return [Case(_name(*pair), partial(_relay, distinct, *pair)) for pair in itertools.product(_FORMS, repeat=2)]


def slower_path(rates: dict[str, list[float]]) -> list[tuple[str, str, float]]:
    """The targets: each bridge against the slower of its two paths that keep their protocol."""
    pairs = [pair for pair in itertools.permutations(_FORMS, 2) if all(_name(each, each) in rates for each in pair)]
    return [
        (_name(*pair), min((_name(each, each) for each in pair), key=lambda name: sum(rates[name])), 0.5)
        for pair in pairs
    ]
