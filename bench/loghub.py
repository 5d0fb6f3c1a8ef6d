"""How many bytes and lines of the loghub samples each rule saves, and whether the masks lose any kind of event.

    python bench/loghub.py FOLDER [SYSTEM...]

FOLDER is a copy of https://github.com/logpai/loghub. Each raw line becomes a container log as Fluent Bit ships it, and
bytes are those of the records as compact JSON. The samples' own CSV files give each line's time and its EventId. An
EventId is lost if the masks, with no expiry, leave no line that carries it.
"""

import argparse
import csv
import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from sidecar.chunk import Chunk, Record, pack, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.offline.replay import Replay
from sidecar.text import table
from sidecar.times import SECOND

DEVELOPMENT = ("Apache", "OpenSSH", "OpenStack", "Spark")
MASKS = ["timestamps", "uuids", "ips", "hex", "numbers"]
# The rule in helm/overlays/fluent-bit.yaml, which the README's figure is for.
STARTER = {"type": "deduplicate", "ignore": ["time"], "window": "60s", "summary": True}
RULES = {
    "starter": STARTER,
    "masks": {**STARTER, "normalize": MASKS},
    "masks, no summary": {**STARTER, "normalize": MASKS, "summary": False},
}
NO_EXPIRY = {"type": "deduplicate", "ignore": ["time"], "normalize": MASKS}
# A row's time, and its format; None for seconds since 1970. Logs with no year are given a leap year.
TIMES = {
    "Android": ("2016-{Date} {Time}", "%Y-%m-%d %H:%M:%S.%f"),
    "Apache": ("{Time}", "%a %b %d %H:%M:%S %Y"),
    "BGL": ("{Timestamp}", None),
    "HDFS": ("{Date:0>6} {Time:0>6}", "%y%m%d %H%M%S"),
    "HPC": ("{Time}", None),
    "Hadoop": ("{Date} {Time}", "%Y-%m-%d %H:%M:%S,%f"),
    "HealthApp": ("{Time}", "%Y%m%d-%H:%M:%S:%f"),
    "Linux": ("2016 {Month} {Date} {Time}", "%Y %b %d %H:%M:%S"),
    "Mac": ("2016 {Month} {Date} {Time}", "%Y %b %d %H:%M:%S"),
    "OpenSSH": ("2016 {Date} {Day} {Time}", "%Y %b %d %H:%M:%S"),
    "OpenStack": ("{Date} {Time}", "%Y-%m-%d %H:%M:%S.%f"),
    "Proxifier": ("2016.{Time}", "%Y.%m.%d %H:%M:%S"),
    "Spark": ("{Date} {Time}", "%y/%m/%d %H:%M:%S"),
    "Thunderbird": ("{Timestamp}", None),
    "Windows": ("{Date} {Time}", "%Y-%m-%d %H:%M:%S"),
    "Zookeeper": ("{Date} {Time}", "%Y-%m-%d %H:%M:%S,%f"),
}


class Volume(NamedTuple):
    lines: int
    size_bytes: int


class Result(NamedTuple):
    before: Volume
    after: list[Volume]  # for each of RULES
    events: int
    lost: list[str]


def time_ns(system: str, row: dict[str, str]) -> int:
    template, form = TIMES[system]
    text = template.format(**row)
    if system == "HealthApp":  # it does not pad its milliseconds
        text = re.sub(r"\d+$", lambda millis: millis[0].zfill(3), text)
    seconds = int(text) if form is None else datetime.strptime(text, form).replace(tzinfo=UTC).timestamp()
    return round(seconds * 1000) * SECOND // 1000


def container_log(system: str, line: bytes, at_ns: int) -> bytes:
    name = system.lower()
    record = {
        "time": datetime.fromtimestamp(at_ns / SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z"),
        "stream": "stdout",
        "logtag": "F",
        "log": line.decode(errors="surrogateescape"),
        "kubernetes": {"namespace_name": "default", "pod_name": f"{name}-0", "container_name": name, "host": "node-1"},
    }
    return pack(record)


def survivors(chunk: Chunk, rule: dict[str, object]) -> list[Record]:
    replay = Replay(convert({"tenants": {"default": {"rules": [rule]}}}, Config))
    return [record for part in replay.feed(chunk) + replay.finish() for record in part.records()]


def volume(records: list[Record]) -> Volume:
    return Volume(len(records), sum(len(json.dumps(unpack(record.body), separators=(",", ":"))) for record in records))


def evaluate(folder: Path, system: str) -> Result:
    lines = (folder / system / f"{system}_2k.log").read_bytes().splitlines()
    with (folder / system / f"{system}_2k.log_structured.csv").open(newline="", errors="replace") as file:
        rows = list(csv.DictReader(file))
    times = [time_ns(system, row) for row in rows]
    records = [
        Record(container_log(system, line, at_ns), at_ns, line, position=index)
        for index, (line, at_ns) in enumerate(zip(lines, times, strict=True))
    ]
    chunk = Chunk(records)
    events = {row["EventId"] for row in rows}
    left = {rows[record.position]["EventId"] for record in survivors(chunk, NO_EXPIRY)}
    after = [volume(survivors(chunk, rule)) for rule in RULES.values()]
    return Result(volume(records), after, len(events), sorted(events - left))


def total(volumes: Iterable[Volume]) -> Volume:
    return Volume(*map(sum, zip(*volumes, strict=True)))


def summed(name: str, results: list[Result]) -> tuple[str, ...]:
    before = total(result.before for result in results)
    after = map(total, zip(*(result.after for result in results), strict=True))
    saved = (f"{1 - kept.size_bytes / before.size_bytes:.1%} ({1 - kept.lines / before.lines:.1%})" for kept in after)
    lost, events = sum(len(result.lost) for result in results), sum(result.events for result in results)
    return name, f"{before.lines:,}", *saved, f"{lost} of {events}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help="By default, all sixteen.")
    arguments = parser.parse_args()
    if unknown := set(arguments.systems) - set(TIMES):
        parser.error(f"unknown system {min(unknown)}; choose from {', '.join(TIMES)}")
    try:
        results = {system: evaluate(arguments.folder, system) for system in arguments.systems or TIMES}
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    groups = {system: [result] for system, result in results.items()}
    groups["development"] = [result for system, result in results.items() if system in DEVELOPMENT]
    groups["held out"] = [result for system, result in results.items() if system not in DEVELOPMENT]
    groups["all"] = list(results.values())
    rows = [summed(name, group) for name, group in groups.items() if group]
    print("\n".join(table([("bytes (lines) saved", "lines", *RULES, "EventIds lost"), *rows], 1)))
    for system, result in results.items():
        if result.lost:
            print(f"{system} lost {', '.join(result.lost)}")


if __name__ == "__main__":
    main()
