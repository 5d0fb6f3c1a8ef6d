"""Reads real logs for the benchmarks: the loghub samples, and folders of plain *.log files."""

import csv
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from sidecar.times import SECOND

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


class Line(NamedTuple):
    text: str
    time_ns: int = 0
    kind: str = ""  # loghub's EventId


def _time_ns(system: str, row: dict[str, str]) -> int:
    template, form = TIMES[system]
    text = template.format(**row)
    if system == "HealthApp":  # it does not pad its milliseconds
        text = re.sub(r"\d+$", lambda millis: millis[0].zfill(3), text)
    seconds = int(text) if form is None else datetime.strptime(text, form).replace(tzinfo=UTC).timestamp()
    return round(seconds * 1000) * SECOND // 1000


def _texts(path: Path) -> list[str]:
    return [line.decode(errors="replace") for line in path.read_bytes().splitlines()]


def read_loghub(folder: Path) -> dict[str, list[Line]]:
    """Each sample's raw lines, with the time and the EventId that its CSV file gives."""
    samples = {}
    for system in TIMES:
        texts = _texts(folder / system / f"{system}_2k.log")
        with (folder / system / f"{system}_2k.log_structured.csv").open(newline="", errors="replace") as file:
            rows = zip(texts, csv.DictReader(file), strict=True)
            samples[system] = [Line(text, _time_ns(system, row), row["EventId"]) for text, row in rows]
    return samples


def read_folder(folder: Path) -> dict[str, list[Line]]:
    """The lines of each *.log file. They have no times and no labels."""
    samples = {path.stem: [Line(text) for text in _texts(path)] for path in sorted(folder.glob("*.log"))}
    return {name: lines for name, lines in samples.items() if lines}


def container_log(name: str, line: Line) -> dict[str, Any]:
    """The line as Fluent Bit ships it from a container."""
    name = name.lower()
    return {
        "time": datetime.fromtimestamp(line.time_ns / SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z"),
        "stream": "stdout",
        "logtag": "F",
        "log": line.text,
        "kubernetes": {"namespace_name": "default", "pod_name": f"{name}-0", "container_name": name, "host": "node-1"},
    }
