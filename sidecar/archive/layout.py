"""Decides whether a folder may be rewritten, what its format is, and how to name its new files."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from sidecar.archive.commit.paths import checksummed_by
from sidecar.archive.errors import FolderError, FolderSkipped
from sidecar.archive.find import Folder
from sidecar.archive.formats.base import Format
from sidecar.archive.formats.jsonl_logs import JsonLines
from sidecar.archive.formats.parquet_logs import ParquetLogs
from sidecar.archive.formats.samples import Samples
from sidecar.archive.options import LogOptions, Options
from sidecar.archive.outcome import Status
from sidecar.compressed import DAMAGED_STREAM, compression_of, named_compression, open_text
from sidecar.text import without_bom

_SAMPLE_FILE = re.compile(r"part-[0-9]+\.parquet")
_LOG_FILE = re.compile(
    r"(?P<stem>[^._].*?)(-part-[0-9]+)?"
    r"(?P<kind>\.(parquet|pq|jsonl|ndjson|json|log))?"
    r"(?(kind)([.-][0-9][-_.0-9]*)?)"  # Rotation makes app.log.1 and app.log-20240102.
    r"(?P<compression>\.(gz|gzip|zst|zstd))?",
    re.IGNORECASE | re.DOTALL,
)
# Any other extension, or a known one with more after it, as on a file that is being written or copied.
_EXTENSION = re.compile(r"\.[a-z_]\w*$|~$|\.(parquet|jsonl?|ndjson|log|gz|zst|te?mp|inprogress|part)\b", re.IGNORECASE)
_OTHER_COMPRESSION = (".bz2", ".xz", ".lz4", ".snappy", ".sz", ".br", ".lzo", ".deflate", ".zip")
_DAY_IN_PATH = re.compile(r"(?<![0-9])([0-9]{4})[-/_]?(?:month=)?([0-9]{2})[-/_]?(?:day=)?([0-9]{2})(?![0-9])")
_MARKERS = ("_SUCCESS",)
_TABLE_INDEXES = ("_delta_log", "_spark_metadata", ".hoodie", "metadata/*.metadata.json")


@dataclass(frozen=True)
class Layout:
    format: Format
    files: list[str]
    markers: list[str]  # copied into the new folder as they are
    checksums: dict[str, str]  # Hadoop's, by the file that each describes; kept only if that file stays as it is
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
    if not options.logs:
        return
    for parent in (folder.path, *folder.path.parents):
        for index in (found for pattern in _TABLE_INDEXES for found in parent.glob(pattern)):
            raise FolderSkipped(f"it belongs to a table that lists its files in {index.relative_to(parent).parts[0]}")


def layout_of(folder: Folder, source: Path, names: Iterable[str], options: Options) -> Layout:
    """Works out the layout from `names`, the entries of `source`, which is where the folder is now."""
    names, logs = sorted(names), options.logs
    for name in names:
        if (source / name).is_symlink() or not (source / name).is_file():
            what = "a subfolder" if (source / name).is_dir() else "not a regular file"
            raise FolderSkipped(f"{name} is {what}, and a folder is only rewritten whole")
    markers = [name for name in names if logs and name in _MARKERS]
    checksums = {file: name for name in names if (file := checksummed_by(name))}
    files = [name for name in names if name not in markers and not checksummed_by(name)]
    if not files:
        raise FolderSkipped("it has no files")
    if logs:
        kind, model = _log_format(source, files, folder.file_pattern, logs)
        layout = Layout(kind, files, markers, checksums)
        return layout if options.keep_layout else _named_like(model, layout, folder.file_pattern)
    for name in files:
        if not _SAMPLE_FILE.fullmatch(name):
            raise FolderSkipped(f"unfinished: {name} is not named part-<digits>.parquet")
    return Layout(Samples(), files, markers, checksums)


def _log_format(source: Path, files: list[str], pattern: str, logs: LogOptions) -> tuple[Format, re.Match[str]]:
    """Returns the files' format, and the parts of the name that new files take after."""
    matches = []
    parquet = set()
    refusals = []
    for name in files:
        try:
            matches.append(_parse_name(name))
            if not fnmatchcase(name, pattern):
                raise FolderSkipped(f"{name} does not match {pattern}, and a folder is only rewritten whole")
            parquet.add(_is_parquet(source / name, (matches[-1]["kind"] or "").lower()))
        except FolderSkipped as reason:
            refusals.append(str(reason))
    if refusals:
        more = [f"and {len(refusals) - 3:,} more"] if len(refusals) > 3 else []
        raise FolderSkipped("; ".join(refusals[:3] + more))
    if len(parquet) > 1:
        raise FolderSkipped("it mixes Parquet and JSON Lines")
    if parquet.pop():
        return ParquetLogs(logs), matches[0]
    model = max(matches, key=lambda match: (bool(match["compression"]), bool(compression_of(source / match.string))))
    return JsonLines(logs, compression_of(source / model.string)), model


def _parse_name(name: str) -> re.Match[str]:
    if name.lower().endswith(_OTHER_COMPRESSION):
        raise FolderSkipped(f"{name} is compressed in a way that this command does not read (use gzip or zstd)")
    match = _LOG_FILE.fullmatch(name)
    if not match or (not match["kind"] and not match["compression"] and _EXTENSION.search(name)):
        raise FolderSkipped(f"{name} is unfinished, or is not named like a file of Parquet or JSON Lines")
    return match


def _is_parquet(path: Path, kind: str) -> bool:
    """Tells Parquet from JSON Lines, by content if the name does not say. Raises if the file is neither."""
    if kind not in ("", ".log") and not (kind in (".parquet", ".pq") and named_compression(path)):
        return kind in (".parquet", ".pq")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return True
    try:
        with open_text(path, errors="replace") as text:
            start = without_bom(text.read(4096)).lstrip(" \t\n")
    except DAMAGED_STREAM:
        return False  # The reader fails the folder, and says what the damage is.
    if start.startswith("{") and "\0" not in start[:2]:
        return False
    if start.startswith("\0" * 4):
        raise FolderSkipped(f"{path.name} starts with NUL bytes, as a log does that was truncated while it was open")
    if "\0" in start:
        raise FolderSkipped(f"{path.name} holds neither plain Parquet nor JSON Lines in UTF-8")
    if re.match(r'\[\s*\{\s*"', start):
        raise FolderSkipped(f"{path.name} holds a JSON array, not JSON Lines")
    if start:
        raise FolderSkipped(f"{path.name} holds plain text, not JSON Lines (`sidecar run` removes repeats from text)")
    if not kind and not compression_of(path):  # A rewrite would delete it, and it may be a lock or a marker.
        raise FolderSkipped(f"{path.name} is empty, and its name does not say that it is a log")
    return False


def _named_like(model: re.Match[str], layout: Layout, pattern: str) -> Layout:
    """Whoever finds the old files by `pattern` must find the new ones too."""
    suffix = (model["kind"] or "") + (model["compression"] or "")
    for prefix in ("part-", f"{model['stem']}-part-"):
        layout = replace(layout, prefix=prefix, suffix=suffix)
        if all(fnmatchcase(layout.name_of(number), pattern) for number in (1, 98765)):
            return layout
    raise FolderError(
        f"new files, named like part-0001{suffix}, would not match {pattern}; widen --glob, or give --keep-layout"
    )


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
