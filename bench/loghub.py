"""How many lines and bytes of real logs `condense` keeps, and whether it loses any kind of event, beside drain3.

    python -m bench.loghub LOGHUB [FOLDER...]

LOGHUB is a copy of https://github.com/logpai/loghub. Its CSV files give each line's time and its kind of event. A kind
is lost if no line of that kind is left. Each sample gets a fresh rule, and bytes are those of the records as compact
JSON, summaries included. The rule was developed on four samples, so the other twelve appear only in totals.

Each FOLDER holds *.log files with one raw line on each line. The figure for present-day services came from the first
2,000 lines, at most, of these programs, which ran on loopback under a small generated load: Caddy and Traefik (JSON
access logs), nginx and HAProxy (their usual access logs), etcd (zap, at debug level), kube-apiserver (-v=3),
kube-controller-manager and kube-scheduler (-v=2), Prometheus (logfmt, at debug level), Postgres (every connection and
statement), Kafka (INFO) and Valkey (verbose). The load had failed requests, bad statements and pods that fit no node.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bench import drain
from bench.samples import Line, container_log, read_folder, read_loghub
from sidecar import kernel
from sidecar.chunk import Chunk, Record, pack, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.offline.replay import Replay
from sidecar.text import table

DEVELOPMENT = ("Apache", "OpenSSH", "OpenStack", "Spark")
DENSE = ("Android", "Hadoop", "OpenStack", "Spark", "Thunderbird")  # each spans 15 minutes or less
CONDENSE = {"type": "condense"}
NO_EXPIRY = {**CONDENSE, "errors": "count", "window": "3650d", "summary": False}
EXACT = {"type": "deduplicate", "ignore": ["time"], "window": "60s", "summary": True}
MASKED = {**EXACT, "normalize": ["timestamps", "uuids", "ips", "hex", "numbers"]}

Samples = dict[str, list[Line]]
Rows = list[tuple[str, ...]]


class Learned(NamedTuple):
    """What is left of a sample when nothing expires."""

    lines: int
    kept: int
    kinds: int
    lost: int
    cpu_seconds: float


class Volume(NamedTuple):
    lines: int
    kept: int
    size_bytes: int
    kept_bytes: int


def _replay(rule: dict[str, Any]) -> Replay:
    return Replay(convert({"tenants": {"default": {"rules": [rule]}}}, Config))


def _chunk(records: Iterable[tuple[dict[str, Any], int]]) -> Chunk:
    bodies = ((pack(record), time_ns) for record, time_ns in records)
    return Chunk([Record(body, time_ns, body, position=place) for place, (body, time_ns) in enumerate(bodies)])


def _decoded(chunks: list[Chunk]) -> list[Any]:
    return [unpack(record.body) for chunk in chunks for record in chunk.records()]


def _condensed(lines: list[Line]) -> tuple[list[str], float]:
    replay, chunk = _replay(NO_EXPIRY), _chunk(({"log": line.text}, line.time_ns) for line in lines)
    began = time.process_time()
    out = replay.feed(chunk) + replay.finish()
    seconds = time.process_time() - began
    return [record["log"] for record in _decoded(out)], seconds


def _clustered(lines: list[Line]) -> tuple[list[str], float]:
    return drain.first_of_each_cluster([line.text for line in lines])


def learned(lines: list[Line], method: Callable[[list[Line]], tuple[list[str], float]] = _condensed) -> Learned:
    kept, seconds = method(lines)
    kind_of = {line.text: line.kind for line in lines}
    kinds = {line.kind for line in lines if line.kind}
    return Learned(len(lines), len(kept), len(kinds), len(kinds - {kind_of[text] for text in kept}), seconds)


def volume(rule: dict[str, Any], records: list[tuple[dict[str, Any], int]]) -> Volume:
    """Each record arrives at its own time, after the timers that are due by then have fired."""
    replay, chunks = _replay(rule), []
    for time_ns, together in itertools.groupby(records, lambda pair: pair[1]):
        chunks += replay.advance(time_ns) + replay.feed(_chunk(together))
    out = _decoded(chunks + replay.finish())
    if (counted := sum(record["dedup"]["count"] if "dedup" in record else 1 for record in out)) != len(records):
        raise RuntimeError(f"wrong output: {rule} accounts for {counted} of {len(records)} records")
    return Volume(len(records), len(out), _size(record for record, _ in records), _size(out))


def _size(records: Iterable[Any]) -> int:
    return sum(len(json.dumps(record, separators=(",", ":"))) for record in records)


def _sums(results: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return [sum(column) for column in zip(*(results[name] for name in names), strict=True)]


def _without_expiry(samples: Samples, groups: dict[str, Iterable[str]]) -> Rows:
    methods = {"condense": _condensed} | ({"drain3": _clustered} if drain.INSTALLED else {})
    results = {
        label: {name: learned(lines, method) for name, lines in samples.items()} for label, method in methods.items()
    }
    rows: Rows = [("", "", "lines", "lines kept", "kinds lost", "lines per CPU second")]
    for (group, names), label in itertools.product(groups.items(), methods):
        total = Learned(*_sums(results[label], names))
        lost = f"{total.lost} of {total.kinds:,}" if total.kinds else "no labels"
        rate = f"{total.lines / total.cpu_seconds:,.0f}"
        rows.append((group, label, f"{total.lines:,}", f"{total.kept / total.lines:.2%}", lost, rate))
    return rows


def _with_windows(
    samples: Samples,
    groups: dict[str, Iterable[str]],
    rules: dict[str, dict[str, Any]],
    record_of: Callable[[str, Line], dict[str, Any]],
) -> Rows:
    records = {name: [(record_of(name, line), line.time_ns) for line in lines] for name, lines in samples.items()}
    rows: Rows = [("", "", "lines kept", "bytes kept")]
    for label, rule in rules.items():
        results = {name: volume(rule, pairs) for name, pairs in records.items()}
        for group, names in groups.items():
            total = Volume(*_sums(results, names))
            rows.append((group, label, f"{total.kept / total.lines:.2%}", f"{total.kept_bytes / total.size_bytes:.2%}"))
    return rows


def _show(title: str, rows: Rows) -> None:
    print(f"\n{title}", *table(rows, 2), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loghub", type=Path, metavar="LOGHUB")
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    try:
        samples, folders = read_loghub(arguments.loghub), {path: read_folder(path) for path in arguments.folders}
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    if empty := [path for path, logs in folders.items() if not logs]:
        parser.error(f"{empty[0]} has no *.log file with a line in it")
    print(f"The sidecar uses the {kernel.NAME} kernel. Rates are with no network.")
    if not drain.INSTALLED:
        print("drain3 is not installed. To compare with it, run: pip install --no-deps drain3 jsonpickle")

    others = [name for name in samples if name not in DEVELOPMENT]
    groups: dict[str, Iterable[str]] = {name: [name] for name in DEVELOPMENT}
    groups |= {"4 development samples": DEVELOPMENT, "12 other samples": others, "all 16": samples}
    _show(
        "Loghub, no expiry, no summaries. The target for all 16 is at most 7.5% of lines kept and 2 kinds lost.",
        _without_expiry(samples, groups),
    )
    for path, logs in folders.items():
        _show(
            f"{path}, no expiry, no summaries. The target for present-day services is at most 7% of lines kept.",
            _without_expiry(logs, {**{name: [name] for name in logs}, f"all {len(logs)}": logs}),
        )
    groups["5 dense samples"] = DENSE
    _show(
        "Loghub as {log: LINE}, default windows and summaries. The targets are at most 17% of lines and 27% of bytes\n"
        "for the dense samples, and 41% and 49% for all 16.",
        _with_windows(samples, groups, {"condense": CONDENSE}, lambda _, line: {"log": line.text}),
    )
    rules = {"condense": CONDENSE, "deduplicate": EXACT, "deduplicate with five masks": MASKED}
    totals = {group: names for group, names in groups.items() if group not in DEVELOPMENT}
    _show("Loghub as container logs, with summaries.", _with_windows(samples, totals, rules, container_log))


if __name__ == "__main__":
    main()
