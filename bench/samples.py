"""Reads real logs for the benchmarks: public samples, and folders of plain *.log files."""

import csv
import gzip
import itertools
import json
import re
import tarfile
from collections.abc import Iterable, Iterator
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
MAX_LINES = 50_000  # of each log

Records = list[tuple[dict[str, Any], int]]  # each with its time
Logs = Iterator[tuple[str, Records]]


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


def _iso_ns(text: str) -> int:
    """A time with no zone is taken as UTC."""
    time = datetime.fromisoformat(text)
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000) * SECOND // 1000


def loghub_records(folder: Path) -> Logs:
    for name, lines in read_loghub(folder).items():
        yield name, [({"log": line.text}, line.time_ns) for line in lines]


def _mongodb_records(lines: Iterable[bytes]) -> Records:
    records = (json.loads(line) for line in itertools.islice(lines, MAX_LINES) if line.startswith(b"{"))
    return [(record, _iso_ns(record["t"]["$date"])) for record in records]


def hatchet_records(folder: Path) -> Logs:
    """MongoDB's logs. Each line is JSON, which becomes the record."""
    with gzip.open(folder / "logs/sample-mongod.log.gz") as file:
        yield "mongod", _mongodb_records(file)
    with tarfile.open(folder / "logs/replica.tar.gz") as archive:
        for member in archive:
            yield member.name.removesuffix(".log"), _mongodb_records(archive.extractfile(member))


def pgbouncer_records(folder: Path) -> Logs:
    for path in sorted(folder.glob("t/fixtures/pgbouncer*.log.gz")):
        with gzip.open(path, "rt", errors="replace") as file:
            lines = [line.rstrip("\n") for line in itertools.islice(file, MAX_LINES)]
        yield path.name.removesuffix(".log.gz"), [({"log": line}, _iso_ns(line[:23])) for line in lines]


def _nezha_record(row: dict[str, str]) -> dict[str, Any]:
    """Docker's record as Fluent Bit ships it, with a line of JSON merged into it."""
    record = json.loads(row["Log"])
    if record["log"].startswith("{"):
        record |= json.loads(record.pop("log"))
    return record | {
        "kubernetes": {"pod_name": row["PodName"], "container_name": row["Container"], "host": row["Node"]}
    }


def nezha_records(folder: Path) -> Logs:
    """Two minutes of a shop's ten services, as one log."""
    rows = []
    for minute in ("05_19", "05_20"):
        with (folder / f"rca_data/2022-08-22/log/{minute}_log.csv").open(newline="") as file:
            rows += csv.DictReader(file)
    records = [(_nezha_record(row), int(row["TimeUnixNano"])) for row in rows]
    yield "shop", sorted(records, key=lambda pair: pair[1])
