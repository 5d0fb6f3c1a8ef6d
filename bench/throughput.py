"""Records per CPU second of the program under test. Each run checks what came out.

The cases on log text read the copy of https://github.com/logpai/loghub that LOGHUB names. Without it, the lines are
generated.
"""

import asyncio
import functools
import io
import json
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import msgpack
from aiohttp import ClientSession

from bench import drain, programs, traffic
from bench.programs import Program, cpu_seconds, running
from bench.text import TextWorkload
from bench.traffic import Sink
from bench.workload import CHUNK_RECORDS, Workload
from sidecar import kernel
from sidecar.chunk import OURS
from sidecar.kernel import python
from sidecar.kernel.types import Bounds, KeySpec, TableSpec
from sidecar.times import SECOND
from sidecar.v1 import processor_pb2 as pb
from tests.support.programs import free_port

RULE = {"type": "deduplicate", "fields": ["log"], "window": "60s"}
CONDENSE = {"type": "condense"}
RETAIN = {"dir": "retained"}
MASKS = ["timestamps", "uuids", "ips", "hex", "numbers"]
_TEXT = "loghub text" if os.environ.get("LOGHUB") else "generated text"
PROCESS = "/sidecar.v1.Processor/Process"


class Case(NamedTuple):
    name: str
    run: Callable[[], Awaitable[float]]
    needs: str = ""  # a program on PATH, or drain3

    @property
    def can_run(self) -> bool:
        return drain.INSTALLED if self.needs == "drain3" else not self.needs or bool(shutil.which(self.needs))


def local(port: int) -> dict[str, str]:
    return {"address": f"127.0.0.1:{port}"}


def check(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong output: {what}")


@functools.lru_cache(maxsize=1)
def encoded(workload: Workload | TextWorkload, form: str) -> list[bytes]:
    match form:
        case "forward":  # `[[time, {}], record]`, as Fluent Bit sends
            chunks = workload.entries(b"\x92\x92", b"\x80")
            return [traffic.forward_frame(entries, CHUNK_RECORDS, n) for n, entries in enumerate(chunks)]
        case "packed":
            return [traffic.forward_frame(entries, None, n) for n, entries in enumerate(workload.entries())]
        case "messages":
            return workload.entries(b"\x93\xa3app")
    return list(getattr(workload, form)())


def _check_records(values: Callable[[str], list[Any]], workload: Workload, deduplicates: bool = True) -> None:
    """`values` gives one field of every record that came out."""
    lines = values("log")
    check(len(lines) == (len(workload.distinct) if deduplicates else workload.records), "the number of records")
    check(sorted(set(lines)) == workload.distinct, "the distinct lines")
    sources = list(map(workload.source_of, lines))
    for field in workload.sources[0]:
        check(values(field) == [source[field] for source in sources], f"the field {field}")


def _field_of(records: list[dict[str, Any]], field: str) -> list[Any]:
    return [record.get(field) for record in records]


def _field_of_otlp(sink: Sink, field: str) -> list[Any]:
    return sink.values("body") if field == "log" else sink.values("attributes", field)


async def _loop(workload: Workload) -> float:
    """What one would write first: no network, and the usual libraries."""
    chunks, out = encoded(workload, "entries"), []
    seen: cachetools.TTLCache[str, bool] = cachetools.TTLCache(maxsize=10**7, ttl=600)
    began = time.process_time()
    for chunk in chunks:
        kept = []
        for entry in msgpack.Unpacker(io.BytesIO(chunk)):
            if entry[1]["log"] not in seen:
                seen[entry[1]["log"]] = True
                kept.append(msgpack.packb(entry))
        out.append(b"".join(kept))
    seconds = time.process_time() - began
    records = [record for _, record in msgpack.Unpacker(io.BytesIO(b"".join(out)))]
    _check_records(functools.partial(_field_of, records), workload)
    return workload.records / seconds


async def _python_kernel(workload: Workload) -> float:
    """The job of `_loop`, done by the Python kernel: read, key, deduplicate and pack, with no network."""
    chunks, out = encoded(workload, "entries"), []
    keyer, table = python.Keyer(KeySpec(fields=((b"log",),))), python.Table(TableSpec(window_ns=60 * SECOND))
    began = time.process_time()
    for data in chunks:
        chunk, _ = python.read_entries(data, 0, None, b"app", Bounds())
        kept, _ = table.admit(chunk, keyer.digest(chunk, 0)[0], 0, 1 << 30)
        out.append(python.pack_entries(kept, "entries")[0])
    seconds = time.process_time() - began
    records = [record for _, record in msgpack.Unpacker(io.BytesIO(b"".join(out)))]
    _check_records(functools.partial(_field_of, records), workload)
    return workload.records / seconds


async def _process(workload: Workload, kernel_name: str = "native", stream: bool = False) -> float:
    port, sink, answered = free_port(), Sink(), list[str]()

    def request(number: int, chunk: bytes) -> bytes:
        delivered, answered[:] = list(answered), []
        return pb.ProcessRequest(
            chunk=chunk, chunk_id=str(number), will_confirm=True, delivered=delivered
        ).SerializeToString()

    def on_answer(answer: bytes) -> None:
        response = pb.ProcessResponse.FromString(answer)
        answered.append(response.chunk_id)
        sink.add(kernel.read_entries(response.chunk, 0, None, b"", OURS)[0])

    chunks = encoded(workload, "entries")
    async with running(programs.sidecar({"grpc": local(port)}, RULE, kernel_name), port) as process:
        began = cpu_seconds(process)
        send, method = (traffic.send_stream, f"{PROCESS}Stream") if stream else (traffic.send_calls, PROCESS)
        await send(port, method, (request(*pair) for pair in enumerate(chunks)), on_answer)
        seconds = cpu_seconds(process) - began
    _check_records(sink.values, workload)
    return workload.records / seconds


PROTOCOLS: dict[str, tuple[Any, Callable[[int, list[bytes]], Awaitable[object]]]] = {
    "forward": (traffic.forward_sink, traffic.send_forward),
    "packed": (traffic.forward_sink, traffic.send_forward),
    "messages": (traffic.forward_sink, traffic.send_unacknowledged),
    "vector_requests": (traffic.vector_sink, lambda port, x: traffic.send_calls(port, traffic.VECTOR, x)),
    "otlp_requests": (traffic.otlp_sink, traffic.send_posts),
}


async def _relay(
    workload: Workload, form: str, program: Callable[[int, int], Program], deduplicates: bool = True
) -> float:
    (sink_at, send), port, to = PROTOCOLS[form], free_port(), free_port()
    requests = encoded(workload, form)
    async with sink_at(to) as sink, running(program(port, to), port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await send(port, requests)
        await sink.wait_for(len(workload.distinct) if deduplicates else workload.records)
        seconds = cpu_seconds(process) - began
        await asyncio.sleep(0.5)  # for what should not come
    values = functools.partial(_field_of_otlp, sink) if form == "otlp_requests" else sink.values
    _check_records(values, workload, deduplicates)
    return workload.records / seconds


async def _drained(
    workload: Workload | TextWorkload, rule: dict[str, Any], right: Callable[[Sink], bool], **options: Any
) -> float:
    """Over Forward, with the cost of releasing what the rule holds."""
    port, to, admin = free_port(), free_port(), free_port()
    listen = {"forward": {**local(port), "to": local(to)}, "admin": local(admin)}
    requests = encoded(workload, "forward")
    async with traffic.forward_sink(to) as sink, running(programs.sidecar(listen, rule, **options), port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await traffic.send_forward(port, requests)
        async with ClientSession() as session, session.post(f"http://127.0.0.1:{admin}/drain?wait=60") as response:
            check((await response.json())["safe"], "the drain")
        seconds = cpu_seconds(process) - began
        if "retain" in options:
            async with ClientSession() as session, session.get(f"http://127.0.0.1:{admin}/metrics") as response:
                (retained,) = re.findall(r"(?m)^sidecar_retained_records_total (.+)", await response.text())
            check(float(retained) + sink.records >= workload.records, "the number of retained records")
    check(right(sink), "the counts")
    return workload.records / seconds


async def _condense(text: TextWorkload, **options: Any) -> float:
    def adds_up(sink: Sink) -> bool:
        counts = [summary["count"] for summary in sink.values("dedup")]
        return bool(counts) and sink.records - len(counts) + sum(counts) == text.records

    return await _drained(text, CONDENSE, adds_up, **options)


async def _logdedup(workload: Workload) -> float:
    """It sends nothing until it stops, so its clock is read when the last record has arrived."""
    port, to, requests = free_port(), free_port(), encoded(workload, "otlp_requests")
    async with traffic.otlp_sink(to) as sink, running(programs.collector(port, to), port) as process:
        await asyncio.sleep(0.3)
        began = cpu_seconds(process)
        await traffic.send_posts(port, requests)
        process.terminate()
        await sink.wait_for(len(workload.distinct))
        seconds = cpu_seconds(process) - began
    check(sorted(sink.values("body")) == workload.distinct, "the distinct lines")
    check(sum(sink.values("attributes", "log_count")) == workload.records, "the counts")
    return workload.records / seconds


async def _drain3(text: TextWorkload) -> float:
    """With no network, and one miner for each container. It is slow, so it gets at most the first 200,000 lines."""
    sources: dict[str, list[str]] = {}
    for name, lines in replace(text, records=min(text.records, 200_000)).chunks():
        sources.setdefault(name, []).extend(lines)
    results = [drain.first_of_each_cluster(lines) for lines in sources.values()]
    check(all(kept for kept, _ in results), "the clusters")
    return sum(map(len, sources.values())) / sum(seconds for _, seconds in results)


async def _files(workload: Workload, command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "in.jsonl").open("wb") as file:
            file.writelines(encoded(workload, "json_lines"))
        seconds = programs.cpu_seconds_of(command, output := Path(folder, "out.jsonl"), {"SIDECAR_KERNEL": "native"})
        records = list(map(json.loads, output.read_bytes().splitlines()))
    _check_records(functools.partial(_field_of, records), workload)
    return workload.records / seconds


def _ours(listener: str, rule: dict[str, Any] = RULE, **options: Any) -> Callable[[int, int], Program]:
    def program(port: int, to: int) -> Program:
        over_http = {"http_address": f"127.0.0.1:{port}", "to": {**local(to), "protocol": "http"}}
        return programs.sidecar(
            {listener: over_http if listener == "otlp" else {**local(port), "to": local(to)}}, rule, **options
        )

    return program


def cases(workload: Workload) -> list[Case]:
    """In an order that builds each form of the workload once."""
    call, base = functools.partial, workload
    tenfold = Workload(base.records * 10, base.lines * 10)
    text = TextWorkload(base.records, os.environ.get("LOGHUB", ""))
    mixed, by_namespace = replace(text, tenants=50), {"tenant_from": "kubernetes.namespace_name"}
    whole = {"type": "deduplicate", "ignore": ["time"], "window": "60s"}
    by_pod = ["kubernetes.pod_name"]
    counting = {"type": "aggregate", "fields": by_pod, "keep": by_pod, "count_field": "n", "window": "60s"}

    def summed(sink: Sink) -> bool:
        counts = [summary["count"] for summary in sink.values("dedup")]
        return sum(counts) + len(base.distinct) == base.records and sink.records == len(base.distinct) + len(counts)

    def counted(sink: Sink) -> bool:
        totals = Counter[str]()
        for pod, count in zip(sink.values("kubernetes", "pod_name"), sink.values("n"), strict=True):
            totals[pod] += count
        pods = [source["kubernetes"]["pod_name"] for source in base.sources]
        return totals == Counter(pods[number % len(pods)] for number in base.numbers)

    def distinct(sink: Sink) -> bool:
        return sorted(sink.values("log")) == base.distinct

    def masked(sink: Sink) -> bool:
        return sink.records == len({line.split("/")[3] for line in base.distinct})  # what is left differs by path

    def forward(name: str, form: str) -> list[Case]:
        """Fluent Bit's output is measured with and without acknowledgements, which are most of its cost."""
        acknowledged, cheap = (call(programs.fluent_bit, "forward", acknowledged=each) for each in (True, False))
        return [
            Case(name, call(_relay, base, form, _ours("forward"))),
            Case(f"Fluent Bit, {name}, acknowledged", call(_relay, base, form, acknowledged, False), "fluent-bit"),
            Case(f"Fluent Bit, {name}, unacknowledged", call(_relay, base, form, cheap, False), "fluent-bit"),
        ]

    roomy = _ours("forward", max_size="256MiB")
    run = [*programs.SIDECAR, "run", "--fields", "log", "--window", "60s", "--time-field", "time", "in.jsonl"]
    pipeline = (
        'from_file "in.jsonl" { read_ndjson } | deduplicate log, create_timeout=10min | to_stdout { write_ndjson }'
    )
    return [
        Case("msgpack and cachetools", call(_loop, base)),
        Case("Python kernel alone", call(_python_kernel, base)),
        Case("Process", call(_process, base)),
        Case("ProcessStream", call(_process, base, stream=True)),
        Case("Process, Python kernel", call(_process, base, "python")),
        *forward("PackedForward", "packed"),
        *reversed(forward("Forward", "forward")),
        Case("Forward, retain", call(_drained, base, RULE, distinct, retain=RETAIN)),
        Case("Forward, five masks", call(_drained, base, {**RULE, "normalize": MASKS}, masked)),
        Case("Forward, summary", call(_drained, base, {**RULE, "summary": True}, summed, max_size="256MiB")),
        Case("Forward, whole-record keys", call(_relay, base, "forward", _ours("forward", whole))),
        Case("Forward, aggregate, state folder on", call(_drained, base, counting, counted, state={"dir": "state"})),
        Case("Forward, no duplicates", call(_relay, replace(base, lines=0), "forward", roomy)),
        Case("Forward, ten times the keys", call(_relay, tenfold, "forward", roomy)),
        Case(f"Forward, condense, {_TEXT}", call(_condense, text)),
        Case(f"Forward, condense, retain, {_TEXT}", call(_condense, text, retain=RETAIN)),
        Case(f"Forward, condense, 50 tenants, {_TEXT}", call(_condense, mixed, **by_namespace)),
        Case(f"Forward, condense, 50 tenants, retain, {_TEXT}", call(_condense, mixed, retain=RETAIN, **by_namespace)),
        Case(f"drain3, {_TEXT}", call(_drain3, text), "drain3"),
        Case("Forward, Message mode", call(_relay, base, "messages", _ours("forward"))),
        Case("Vector protocol", call(_relay, base, "vector_requests", _ours("vector"))),
        Case(
            "Vector, dedupe",
            call(_relay, base, "vector_requests", call(programs.vector, keys=2 * base.lines)),
            "vector",
        ),
        Case("OTLP", call(_relay, base, "otlp_requests", _ours("otlp", {**RULE, "fields": ["body"]}))),
        Case(
            "Fluent Bit, OTLP, no filter",
            call(_relay, base, "otlp_requests", call(programs.fluent_bit, "opentelemetry"), False),
            "fluent-bit",
        ),
        Case("Collector, logdedup", call(_logdedup, base), "otelcol-contrib"),
        Case("sidecar run", call(_files, base, run)),
        Case("Tenzir deduplicate", call(_files, base, ["tenzir", "--bare-mode", pipeline]), "tenzir"),
    ]


TARGETS = [
    ("Process", "msgpack and cachetools", 5),
    ("ProcessStream", "msgpack and cachetools", 5),
    # All three get the same records. The loop and the kernel alone have no network; Process is the whole server.
    ("Python kernel alone", "msgpack and cachetools", 0.8),
    ("Process, Python kernel", "msgpack and cachetools", 0.8),
    ("Forward", "Fluent Bit, Forward, acknowledged", 1.5),
    ("Forward", "Fluent Bit, Forward, unacknowledged", 1),
    ("PackedForward", "Fluent Bit, PackedForward, acknowledged", 1.5),
    ("PackedForward", "Fluent Bit, PackedForward, unacknowledged", 1),
    (f"Forward, condense, {_TEXT}", f"drain3, {_TEXT}", 10),
    ("Vector protocol", "Vector, dedupe", 2),
    ("OTLP", "Fluent Bit, OTLP, no filter", 1),
    ("OTLP", "Collector, logdedup", 1),
    ("sidecar run", "Tenzir deduplicate", 4),
    ("Forward, five masks", "Forward", 1 / 3),
    ("Forward, summary", "Forward", 0.5),
    ("Forward, retain", "Forward", 0.4),
    (f"Forward, condense, retain, {_TEXT}", f"Forward, condense, {_TEXT}", 0.75),
    (f"Forward, condense, 50 tenants, retain, {_TEXT}", f"Forward, condense, 50 tenants, {_TEXT}", 0.6),
    ("Forward, ten times the keys", "Forward", 0.6),
]
