"""How many lines of the loghub samples survive the masks, and whether any kind of event is lost.

    python bench/loghub.py FOLDER [SYSTEM...]

FOLDER is a copy of https://github.com/logpai/loghub. Rules see each raw line as {log: LINE}. The samples' own CSV files
give each line's time and its EventId, which is lost if no line that carries it survives.
"""

import argparse
import csv
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from sidecar.chunk import SECOND, Chunk, Record, pack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.kernel.types import RELEASED
from sidecar.offline.replay import Replay
from sidecar.text import table

DEVELOPMENT = ("Apache", "OpenSSH", "OpenStack", "Spark")
MASKS = ["timestamps", "uuids", "ips", "hex", "numbers"]
RULES = {
    "exact": {},
    "masks": {"normalize": MASKS},
    "masks, 60s": {"normalize": MASKS, "window": "60s"},
    "masks, 60s, summary": {"normalize": MASKS, "window": "60s", "summary": True},
}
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


class Result(NamedTuple):
    lines: int
    events: int
    survivors: list[int]  # for each of RULES
    lost: list[str]  # under the masks with no expiry


def time_ns(system: str, row: dict[str, str]) -> int:
    template, form = TIMES[system]
    text = template.format(**row)
    if system == "HealthApp":  # it does not pad its milliseconds
        text = re.sub(r"\d+$", lambda millis: millis[0].zfill(3), text)
    seconds = int(text) if form is None else datetime.strptime(text, form).replace(tzinfo=UTC).timestamp()
    return round(seconds * 1000) * SECOND // 1000


def survivors(chunk: Chunk, rule: dict[str, object]) -> list[Record]:
    replay = Replay(convert({"tenants": {"default": {"rules": [{"type": "deduplicate", **rule}]}}}, Config))
    return [record for part in replay.feed(chunk) + replay.finish() for record in part.records()]


def evaluate(folder: Path, system: str) -> Result:
    lines = (folder / system / f"{system}_2k.log").read_bytes().splitlines()
    with (folder / system / f"{system}_2k.log_structured.csv").open(newline="", errors="replace") as file:
        rows = list(csv.DictReader(file))
    chunk = Chunk(
        [
            Record(pack({"log": line.decode(errors="surrogateescape")}), time_ns(system, row), line, position=index)
            for index, (line, row) in enumerate(zip(lines, rows, strict=True))
        ]
    )
    outputs = {name: survivors(chunk, rule) for name, rule in RULES.items()}
    events = {row["EventId"] for row in rows}
    left = {rows[record.position]["EventId"] for record in outputs["masks"] if not record.flags & RELEASED}
    return Result(len(lines), len(events), [len(output) for output in outputs.values()], sorted(events - left))


def summed(name: str, results: list[Result]) -> tuple[str, ...]:
    lines = sum(result.lines for result in results)
    shares = (f"{sum(counts) / lines:.2%}" for counts in zip(*(result.survivors for result in results), strict=True))
    lost, events = sum(len(result.lost) for result in results), sum(result.events for result in results)
    return name, f"{lines:,}", *shares, f"{lost} of {events}"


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
    print("\n".join(table([("surviving", "lines", *RULES, "EventIds lost"), *rows], 1)))
    for system, result in results.items():
        if result.lost:
            print(f"{system} lost {', '.join(result.lost)}")


if __name__ == "__main__":
    main()
