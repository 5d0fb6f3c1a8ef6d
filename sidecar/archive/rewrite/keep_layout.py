"""The rewrite for `--keep-layout`. Each file keeps its name and its order, and loses only its duplicates."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from sidecar.archive.errors import FolderError, errors_about
from sidecar.archive.formats.base import Format, Mask, Rows
from sidecar.archive.outcome import FolderCounts
from sidecar.archive.rewrite.buckets import buckets_in, split
from sidecar.archive.rewrite.staging import ROW_NUMBER, Job, Original, created, rows_by_window


@dataclass(frozen=True)
class Plan:
    keep: list[Mask]  # for each original, the rows that stay
    windows: set[int]  # those that lose a row
    counts: FolderCounts


def plan(job: Job, scratch: Path) -> Plan:
    """Chooses the same rows as the usual rewrite does, and notes where the first copy of each is."""
    kind = job.format
    counts = job.counts_before()
    windows = set()
    keep = np.zeros(counts.rows_before, dtype=np.bool_)
    for window, rows_by_group in rows_by_window(job, scratch, kind.light, numbered=True):
        merged, dropped = kind.merge(rows_by_group)
        counts += dropped
        if dropped.duplicates or dropped.identity_copies:
            windows.add(window)
        for group, rows in rows_by_group.items():
            if not len(merged[group]):
                continue
            positions, firsts = np.unique(kind.locate(rows, merged[group]), return_index=True)
            stays = kind.keyless(rows).copy()
            stays[firsts[positions >= 0]] = True
            keep[rows[ROW_NUMBER].to_numpy()[stays]] = True
    counts += FolderCounts(files_after=counts.files_before, rows_after=int(np.count_nonzero(keep)))
    if counts.rows_after != counts.rows_before - counts.duplicates - counts.identity_copies:
        raise FolderError("check failed: the rows to keep and the duplicates do not add up")
    ends = np.cumsum([original.rows for original in job.originals])
    return Plan(np.split(keep, ends[:-1]), windows, replace(counts, bytes_after=counts.bytes_before))


def stage(job: Job, chosen: Plan, staging: Path, keep_file: Callable[[Path, Path], None]) -> FolderCounts:
    """Writes every file into `staging`. For one that has no duplicates, it calls `keep_file`: `link` or `copy`."""
    size_bytes = 0
    for original, keep in zip(job.originals, chosen.keep, strict=True):
        path = staging / original.path.name
        with errors_about(f"new file {path.name}"):
            if keep.all():
                keep_file(original.path, path)
            else:
                with created(path) as file:
                    job.format.write_like(file, original.path, _selected(job, original, keep))
            size_bytes += path.stat().st_size
    return replace(chosen.counts, bytes_after=size_bytes)


def link(source: Path, target: Path) -> None:
    """Keeps the file itself where the file system can, since a service may have it open, as it has a new, empty log."""
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def copy(source: Path, target: Path) -> None:
    """Copies a file with its modification time, and makes sure that the copy is on the disk."""
    with source.open("rb") as old, created(target) as new:
        shutil.copyfileobj(old, new)
    info = source.stat()
    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))


def verify(job: Job, chosen: Plan, staging: Path) -> None:
    """Raises FolderError unless each new file has the rows that stay, and some new file has each removed row."""
    kind = job.format
    with buckets_in(staging) as buckets:  # A removed row of group N waits under the number ~N, which is negative.
        for original, keep in zip(job.originals, chosen.keep, strict=True):
            path = staging / original.path.name
            with errors_about(f"check failed: new file {path.name}"):
                if keep.all() and not filecmp.cmp(original.path, path, shallow=False):
                    raise FolderError("it differs from its original")
                if kind.group(path) != original.group:
                    raise FolderError("its schema or footer reads back differently")
                new = job.read(replace(original, path=path))
                if not keep.all():
                    new = _compared(kind, new, _selected(job, original, keep))
                for batch in map(kind.light, new):
                    for window, rows in split(batch, job.window_ns):
                        if window in chosen.windows:
                            buckets.add(window, original.group, rows)
            if keep.all():
                continue
            for batch in map(kind.light, _selected(job, original, ~keep)):
                for window, rows in split(batch, job.window_ns):
                    buckets.add(window, ~original.group, rows)
        for window in buckets.windows():
            if lost := _count_lost(kind, buckets.pop(window)):
                start = window * job.window_ns
                raise FolderError(f"check failed: the new files lack {lost} rows of the window from {start} ns")


def _selected(job: Job, original: Original, wanted: Mask) -> Iterator[Rows]:
    start = 0
    for rows in job.read(original):
        part = wanted[start : start + len(rows)]
        start += len(rows)
        if len(part) == len(rows) and part.any():
            yield rows.filter(part)
    if start != len(wanted):
        raise FolderError(f"{original.path.name} changed during the run")


def _compared(kind: Format, new: Iterator[Rows], expected: Iterator[Rows]) -> Iterator[Rows]:
    """Yields the batches of `new`, and raises if they are not the rows of `expected`, which has other batch sizes."""
    ahead: list[Rows] = []
    for rows in new:
        while sum(map(len, ahead)) < len(rows):
            if (more := next(expected, None)) is None:
                raise FolderError("it has rows that its original does not have")
            ahead.append(more)
        joined = pa.concat_tables(ahead)
        if not kind.identical(rows, joined.slice(0, len(rows))).all():
            raise FolderError("its rows read back differently")
        ahead = [joined.slice(len(rows))] if len(joined) > len(rows) else []
        yield rows
    if ahead or next(expected, None) is not None:
        raise FolderError("it lacks rows of its original")


def _count_lost(kind: Format, window: dict[int, Rows]) -> int:
    kept = {group: kind.searchable(rows) for group, rows in window.items() if group >= 0}
    lost = 0
    for group, removed in ((~number, rows) for number, rows in window.items() if number < 0):
        found = np.zeros(len(removed), dtype=np.bool_)
        for other, rows in kept.items():
            if other == group or kind.supersedes(other, group):
                found |= kind.locate(removed, rows) >= 0
        lost += int(np.count_nonzero(~found | kind.keyless(removed)))
    return lost
