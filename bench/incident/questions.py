"""Asks the same questions of a recording and of what `condense` keeps of it."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from bench.incident import lines
from bench.incident.lines import Line
from bench.incident.recording import Recording
from sidecar.times import SECOND

MINUTE = 60 * SECOND
IN_FLIGHT = 4 * SECOND  # requests that began in the incident end within this time of it


class Answer(NamedTuple):
    source: str
    question: str
    truth: str
    answer: str
    target: str
    met: bool


def _grouped(some: Iterable[Line], key: Callable[[Line], Hashable]) -> dict[Any, list[Line]]:
    groups = defaultdict(list)
    for line in some:
        groups[key(line)].append(line)
    return groups


def _weights(some: Iterable[Line], key: Callable[[Line], Hashable]) -> Counter[Any]:
    return Counter({name: sum(line.weight for line in group) for name, group in _grouped(some, key).items()})


def _minute(line: Line) -> int:
    return line.time_ns // MINUTE


def _requests(some: list[Line]) -> list[Line]:
    return [line for line in some if line.latency_ms is not None]


def percentile(requests: list[Line], percent: int) -> float:
    """The lowest latency that has this share of the weight at or below it."""
    ordered = sorted(requests, key=lambda line: line.latency_ms)
    totals = list(itertools.accumulate(line.weight for line in ordered))
    reached = (line for line, total in zip(ordered, totals, strict=True) if total * 100 >= totals[-1] * percent)
    return next((line.latency_ms for line in reached), 0)


def _near(source: str, question: str, truth: float, answer: float, tolerance: float) -> Answer:
    error = answer / truth - 1
    shown = f"{answer:,.0f} ({error:+.1%})"
    return Answer(source, question, f"{truth:,.0f}", shown, f"within {tolerance:.0%}", abs(error) <= tolerance)


def _most(source: str, question: str, found: list[bool], share: float) -> Answer:
    target = "all" if share == 1 else f"at least {share:.0%}"
    met = bool(found) and sum(found) >= share * len(found)
    return Answer(source, question, f"{len(found):,}", f"{sum(found):,}", target, met)


def _at_once(out: list[Line]) -> set[tuple[str, int]]:
    return {(line.content, line.seen_ns) for line in out if not line.marked}


def _errors(source: str, sent: list[Line], out: list[Line]) -> Iterator[Answer]:
    minutes, passed = _grouped((line for line in sent if line.error), _minute), _at_once(out)
    found = [(line.content, line.seen_ns) in passed for errors in minutes.values() for line in errors[:100]]
    if found:
        yield _most(source, "each minute's first 100 errors, at once", found, 1)


def _worst(names: list[Any], truth: Counter[Any], answer: Counter[Any]) -> Any:
    return max(names, key=lambda name: abs(answer[name] / truth[name] - 1))


def _counts(source: str, requests: list[Line], out: list[Line]) -> Iterator[Answer]:
    truth, answer = (_weights(each, lambda line: line.route) for each in (requests, out))
    busy = [route for route, count in truth.items() if count * 10 >= len(requests)]
    route = _worst(busy, truth, answer)
    yield _near(source, f"worst of {len(busy)} busy routes: {route[:24]}", truth[route], answer[route], 0.05)

    truth, answer = _weights(requests, _minute), _weights(out, _minute)
    if whole := sorted(truth)[1:-1]:
        minute = _worst(whole, truth, answer)
        question = f"requests in the worst of {len(whole)} minutes: number {whole.index(minute) + 1}"
        yield _near(source, question, truth[minute], answer[minute], 0.1)


def _latencies(source: str, requests: list[Line], out: list[Line]) -> Iterator[Answer]:
    for percent in (50, 95, 99):
        yield _near(source, f"p{percent} latency, ms", percentile(requests, percent), percentile(out, percent), 0.25)


def _slow(source: str, requests: list[Line], out: list[Line], incident: range) -> Iterator[Answer]:
    """Usual is the route's median outside the incident. Failures pass as errors, so the rest are also asked alone."""
    steady = _grouped((line for line in requests if line.time_ns not in incident), lambda line: line.route)
    usual = {route: statistics.median(line.latency_ms for line in group) for route, group in steady.items()}
    slow = [line for line in requests if line.route in usual and line.latency_ms >= 20 * usual[line.route]]
    served, arrived, passed = [line for line in slow if not line.error], {line.content for line in out}, _at_once(out)
    yield _most(source, "requests 20 times slower than usual", [line.content in arrived for line in slow], 0.75)
    if len(served) < len(slow):
        yield _most(source, "those of them that did not fail", [line.content in arrived for line in served], 0.75)
    first = [(line.content, line.seen_ns) in passed for line in served if line.time_ns in incident][:1]
    yield _most(source, "the incident's first of those, at once", first, 1)


def _whole_requests(sent: list[Line], out: list[Line]) -> Answer:
    """A line with no trace id belongs to the error that it follows: it is part of a stack trace."""
    requests, arrived = defaultdict(list), {line.content for line in out}
    for source in _grouped(sent, lambda line: line.source).values():
        failing = ""
        for line in source:
            requests[line.trace or failing].append(line)
            if line.trace:
                failing = line.trace if line.error and line.latency_ms is None else ""
    failed = [request for trace, request in requests.items() if trace and any(line.error for line in request)]
    whole = [all(line.content in arrived for line in request) for request in failed]
    return _most("all", "failed requests that have all their lines", whole, 0.95)


def _size(some: Iterable[Line]) -> int:
    return sum(line.size_bytes for line in some)


def _bytes(question: str, sent_bytes: int, kept_bytes: int, limit: float) -> Answer:
    share = kept_bytes / sent_bytes
    return Answer("all", question, f"{sent_bytes:,}", f"{share:.2%}", f"at most {limit:.0%}", share <= limit)


def ask(recording: Recording, options: dict[str, Any]) -> Iterator[Answer]:
    sent, out = lines.sent(recording), lines.kept(recording, options)
    incident = range(recording.incident_ns[0], recording.incident_ns[1] + IN_FLIGHT)
    outputs = _grouped(out, lambda line: line.source)
    for source, own in sorted(_grouped(sent, lambda line: line.source).items()):
        requests, kept_requests = _requests(own), _requests(outputs[source])
        yield from _errors(source, own, outputs[source])
        yield from _counts(source, requests, kept_requests)
        yield from _latencies(source, requests, kept_requests)
        yield from _slow(source, requests, kept_requests, incident)

    yield _near("all", "lines, weighted", len(sent), sum(line.weight for line in out), 0)
    yield _whole_requests(sent, out)
    yield _bytes("bytes kept", _size(sent), _size(out), 0.16)
    steady = (_size(line for line in each if line.time_ns not in incident) for each in (sent, out))
    yield _bytes("bytes kept outside the incident", *steady, 0.05)
    untraced = lines.kept(recording, options | {"trace": False})
    yield _bytes("bytes that `trace: false` would save", _size(sent), _size(out) - _size(untraced), 0.03)
