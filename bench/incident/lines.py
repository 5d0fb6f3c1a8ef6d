"""Replays a recording, and reads from each record what a dashboard's query would."""

import json
import re
from typing import Any, NamedTuple

from bench.incident.recording import Recording
from sidecar.chunk import Chunk, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.kernel.types import Bounds
from sidecar.offline.replay import Replay
from sidecar.wire.forward import frames

# The line that ends a request, in each log of text, and the milliseconds in its unit of latency.
_REQUESTS = {
    "nginx": (re.compile(r'"(?P<route>\w+ /[^ ?]*)[^"]*" (?P<status>\d+) .* rt=(?P<latency>[\d.]+)'), 1000),
    "orders": (re.compile(r"Completed (?P<route>.*) status=(?P<status>\d+) in (?P<latency>\d+)ms"), 1),
    "postgres": (re.compile(r"duration: (?P<latency>[\d.]+) ms  statement: (?P<route>.*) /\*traceparent"), 1),
}
_TRACE = re.compile(r"(?:trace_id=|traceparent='?00-)([0-9a-f]{32})")


class Line(NamedTuple):
    content: str  # the record without `dedup`, which tells it from every other
    source: str
    time_ns: int
    seen_ns: int  # when it reached the rule, or left it
    weight: int
    marked: bool  # it has `dedup`
    size_bytes: int
    error: bool  # it has the severity error, or a 5xx status
    trace: str
    route: str  # in Postgres, the statement
    latency_ms: float | None  # only the line that ends a request has one


def _json(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def _from_text(source: str, text: str) -> dict[str, Any]:
    """The fields that the storefront's JSON has, from a line of text."""
    found: dict[str, Any] = {"level": "error" if " ERROR " in text or " [error] " in text else "info"}
    if trace := _TRACE.search(text):
        found["trace_id"] = trace[1]
    if source in _REQUESTS and (request := _REQUESTS[source][0].search(text)):
        found["route"] = re.sub(r"\d+", ":id", request["route"])
        found["status"] = int(request.groupdict().get("status", 0))
        found["duration_ms"] = float(request["latency"]) * _REQUESTS[source][1]
    return found


def _line(body: bytes, time_ns: int, seen_ns: int) -> Line:
    record = unpack(body)
    whole, dedup = _json(record), record.pop("dedup", None)
    source = record["kubernetes"]["container_name"]
    found = _from_text(source, record["log"]) if "log" in record else record
    return Line(
        content=whole if dedup is None else _json(record),
        source=source,
        time_ns=time_ns,
        seen_ns=seen_ns,
        weight=(dedup or {}).get("count", 1),
        marked=dedup is not None,
        size_bytes=len(whole),
        error=found.get("level") == "error" or found.get("status", 0) >= 500,
        trace=found.get("trace_id", ""),
        route=found.get("route", ""),
        latency_ms=found.get("duration_ms"),
    )


def _lines(chunks: list[Chunk], seen_ns: int) -> list[Line]:
    return [_line(record.body, record.time_ns, seen_ns) for chunk in chunks for record in chunk.records()]


def _chunks(frame: bytes) -> list[Chunk]:
    return [each.chunk for each in frames(frame, Bounds())]


def sent(recording: Recording) -> list[Line]:
    return [line for arrival_ns, frame in recording.frames for line in _lines(_chunks(frame), arrival_ns)]


def kept(recording: Recording, options: dict[str, Any]) -> list[Line]:
    """What `condense` lets out. Each frame arrives when it did, after the timers that are due by then have fired."""
    config = convert({"tenants": {"default": {"rules": [{"type": "condense", **options}]}}}, Config)
    replay, out = Replay(config, recording.frames[0][0]), []
    for arrival_ns, frame in recording.frames:
        out += _lines(replay.advance(arrival_ns), arrival_ns)
        for chunk in _chunks(frame):
            out += _lines(replay.feed(chunk), arrival_ns)
    return out + _lines(replay.finish(), replay.now_ns + 1)
