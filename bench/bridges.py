"""Each pair of protocols, with no repeats to drop, so that every record is converted."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bench import programs
from bench.programs import Program, cpu_seconds, running
from bench.throughput import PROTOCOLS, RULE, Case, check, encoded, local
from bench.workload import Workload
from tests.support.programs import free_port

_FORMS = {"forward": "forward", "vector": "vector_requests", "otlp": "otlp_requests"}
_PLUGINS = {"forward": "forward", "otlp": "opentelemetry"}  # Fluent Bit does not speak Vector's protocol
_SHARED_PAIRS = list(itertools.permutations(_PLUGINS))


def _name(source: str, target: str) -> str:
    return f"every record, {source} to {target}"


def _ours(source: str, target: str, port: int, to: int) -> Program:
    listener = {"http_address": f"127.0.0.1:{port}"} if source == "otlp" else local(port)
    listener_to = {"to": {"type": target, **local(to)} | ({"protocol": "http"} if target == "otlp" else {})}
    rule = {**RULE, "fields": ["body" if source == "otlp" else "log"]}
    return programs.sidecar({source: {**listener, **listener_to}}, rule, max_size="256MiB")


def _fluent_bit(source: str, target: str, port: int, to: int) -> Program:
    return programs.fluent_bit(_PLUGINS[source], port, to, acknowledged=False, output=_PLUGINS[target])


async def _relay(workload: Workload, make: Callable[[str, str, int, int], Program], source: str, target: str) -> float:
    port, to, requests = free_port(), free_port(), encoded(workload, _FORMS[source])
    program = make(source, target, port, to)
    async with PROTOCOLS[_FORMS[target]][0](to) as sink, running(program, port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await PROTOCOLS[_FORMS[source]][1](port, requests)
        await sink.wait_for(workload.records)
        seconds = cpu_seconds(process) - began
    lines = sink.values("body", "log") or sink.values("body") or sink.values("log") or sink.values("message")
    check(sorted(lines) == workload.distinct, "the lines")
    return workload.records / seconds


def cases(workload: Workload) -> list[Case]:
    distinct = replace(workload, lines=0)
    found = []
    for pair in itertools.product(_FORMS, repeat=2):
        found.append(Case(_name(*pair), partial(_relay, distinct, _ours, *pair)))
        if pair in _SHARED_PAIRS:
            found.append(
                Case(f"Fluent Bit, {_name(*pair)}", partial(_relay, distinct, _fluent_bit, *pair), "fluent-bit")
            )
    return found


TARGETS = [(_name(*pair), f"Fluent Bit, {_name(*pair)}", 1.0) for pair in _SHARED_PAIRS]


def slower_path(rates: dict[str, list[float]]) -> list[tuple[str, str, float]]:
    """The targets: each bridge against the slower of its two paths that keep their protocol."""
    pairs = [pair for pair in itertools.permutations(_FORMS, 2) if all(_name(each, each) in rates for each in pair)]
    return [
        (_name(*pair), min((_name(each, each) for each in pair), key=lambda name: sum(rates[name])), 0.5)
        for pair in pairs
    ]
