"""Decides from names alone whether a folder may be rewritten, what its format is, and how to name its new files."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from sidecar.archive.errors import FolderError, FolderSkipped
from sidecar.archive.find import Folder
from sidecar.archive.formats.base import Format
from sidecar.archive.formats.jsonl_logs import JsonLines, is_gzip
from sidecar.archive.formats.parquet_logs import ParquetLogs
from sidecar.archive.formats.samples import Samples
from sidecar.archive.options import LogOptions, Options
from sidecar.archive.outcome import Status

_SAMPLE_FILE = re.compile(r"part-[0-9]+\.parquet")
_LOG_FILE = re.compile(
    r"(?P<stem>[^._].*?)(-part-[0-9]+)?"
    r"(?P<suffix>(?P<parquet>\.parquet|\.pq)|\.(jsonl|ndjson|json|log)(\.gz)?|\.gz)",
    re.IGNORECASE | re.DOTALL,
)
_DAY_IN_PATH = re.compile(r"(?<![0-9])([0-9]{4})[-/_]?(?:month=)?([0-9]{2})[-/_]?(?:day=)?([0-9]{2})(?![0-9])")
_MARKERS = ("_SUCCESS",)
_TABLE_INDEXES = ("_delta_log", "_spark_metadata", ".hoodie", "metadata/*.metadata.json")


@dataclass(frozen=True)
class Layout:
    format: Format
    files: list[str]
    markers: list[str]  # copied into the new folder as they are
    prefix: str = "part-"
    suffix: str = ".parquet"

    def name_of(self, number: int) -> str:
        return f"{self.prefix}{number:04}{self.suffix}"


def require_eligible(folder: Folder, options: Options) -> None:
    """Raises if the folder's date or location rules out a rewrite."""
    day = _day_in(folder.name) if options.logs else _sample_day(folder.path.parent.name)
    if day and day >= options.recent_from:
        raise FolderSkipped("dated yesterday (UTC) or later", Status.RECENT)
    if folder.path.is_symlink():
        raise FolderSkipped("it is a symbolic link")
    for parent in (folder.path, *folder.path.parents) if options.logs else ():
        for index in (found for pattern in _TABLE_INDEXES for found in parent.glob(pattern)):
            raise FolderSkipped(f"it belongs to a table that lists its files in {index.relative_to(parent).parts[0]}")


def layout_of(folder: Folder, source: Path, names: Iterable[str], logs: LogOptions | None) -> Layout:
    """Works out the layout from `names`, the entries of `source`, which is where the folder is now."""
    names = sorted(names)
    for name in names:
        if (source / name).is_symlink() or not (source / name).is_file():
            raise FolderSkipped(f"{name} is not a regular file")
    markers = [name for name in names if logs and name in _MARKERS]
    files = [name for name in names if name not in markers]
    if not files:
        raise FolderSkipped("it has no files")
    if logs:
        return _log_layout(files, markers, folder.file_pattern, logs)
    for name in files:
        if not _SAMPLE_FILE.fullmatch(name):
            raise FolderSkipped(f"unfinished: {name} is not named part-<digits>.parquet")
    return Layout(Samples(), files, markers)


def _log_layout(files: list[str], markers: list[str], pattern: str, logs: LogOptions) -> Layout:
    matches = []
    for name in files:
        if not (match := _LOG_FILE.fullmatch(name)):
            raise FolderSkipped(f"unfinished: {name} is not named like a file of Parquet or JSON Lines")
        if not fnmatchcase(name, pattern):
            raise FolderSkipped(f"{name} does not match {pattern}, and a folder is only rewritten whole")
        matches.append(match)
    if len({bool(match["parquet"]) for match in matches}) > 1:
        raise FolderSkipped("it mixes Parquet and JSON Lines")
    model = max(matches, key=lambda match: is_gzip(match.string))
    kind = ParquetLogs(logs) if model["parquet"] else JsonLines(logs, compress=is_gzip(model.string))
    # Whoever finds the old files by this pattern must find the new ones too.
    for prefix in ("part-", f"{model['stem']}-part-"):
        layout = Layout(kind, files, markers, prefix, model["suffix"])
        if all(fnmatchcase(layout.name_of(number), pattern) for number in (1, 98765)):
            return layout
    raise FolderError(f"new files, named like part-0001{model['suffix']}, would not match {pattern}; widen --glob")


def _sample_day(name: str) -> date:
    with suppress(ValueError):
        if (day := date.fromisoformat(name)).isoformat() == name:
            return day
    raise FolderSkipped(f"{name} is not a date written YYYY-MM-DD")


def _day_in(path: str) -> date | None:
    for match in reversed(list(_DAY_IN_PATH.finditer(path))):
        with suppress(ValueError):
            if (day := date(*map(int, match.groups()))).year < 2100:  # Eight digits may as well be an id.
                return day
    return None
