"""Deciding whether a folder needs rewriting, and writing its new files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from sidecar.archive.errors import FolderError, errors_about
from sidecar.archive.formats.base import Format, Piece, Rows
from sidecar.archive.outcome import FolderCounts
from sidecar.archive.rewrite.buckets import buckets_in, split

ROW_NUMBER = "row"


@dataclass(frozen=True)
class Original:
    path: Path
    size_bytes: int
    group: int
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


@dataclass(frozen=True)
class Staged:
    path: Path
    window: int
    group: int
    rows: int


@dataclass(frozen=True)
class Job:
    """One folder's files, and how to treat them."""

    format: Format
    originals: list[Original]
    window_ns: int
    on_read: Callable[[str, int], None]  # called with a file's name and the number of original rows read

    def read(self, original: Original, row_groups: range | None = None) -> Iterator[Rows]:
        self.on_read(original.path.name, 0)
        with errors_about(original.path.name):
            for rows in filter(len, self.format.read(original.path, row_groups)):
                self.on_read(original.path.name, len(rows))
                yield rows

    def read_light(self, original: Original) -> Iterator[Rows]:
        return map(self.format.light, self.read(original))

    def counts_before(self) -> FolderCounts:
        return FolderCounts(
            files_before=len(self.originals),
            rows_before=sum(original.rows for original in self.originals),
            bytes_before=sum(original.size_bytes for original in self.originals),
        )


def scan(kind: Format, path: Path) -> Original:
    with errors_about(path.name):
        return Original(path, path.stat().st_size, kind.group(path), kind.scan(path))


def count_if_clean(job: Job) -> FolderCounts | None:
    """Returns the folder's counts if a rewrite would change nothing, and None otherwise."""
    files: dict[int, dict[int, Original]] = {}
    for original in job.originals:
        windows = {time // job.window_ns for piece in original.pieces for time in (piece.first_ns, piece.last_ns)}
        if len(windows) != 1 or files.setdefault(windows.pop(), {}).setdefault(original.group, original) != original:
            return None
    counts = job.counts_before()
    for window in files.values():
        rows = {group: pa.concat_tables(job.read_light(original)) for group, original in window.items()}
        counts += job.format.merge(rows)[1]
        if counts.duplicates or counts.identity_copies:
            return None
    return counts + FolderCounts(
        files_after=counts.files_before, rows_after=counts.rows_before, bytes_after=counts.bytes_before
    )


def stage(job: Job, staging: Path, name_of: Callable[[int], str]) -> tuple[list[Staged], FolderCounts]:
    """Write a file for each window and group into `staging`, and read each back."""
    staged: list[Staged] = []
    counts = job.counts_before()
    with job.format.shelf(staging) as shelve:
        for window, rows_by_group in rows_by_window(job, staging, shelve):
            kept, dropped = job.format.merge(rows_by_group)
            del rows_by_group  # to make room for reading back
            counts += dropped
            for group, rows in kept.items():
                if len(rows):
                    staged.append(Staged(staging / name_of(len(staged) + 1), window, group, len(rows)))
                    counts += _write_and_read_back(job, staged[-1], rows)
    return staged, counts


def read_staged(kind: Format, file: Staged) -> Rows:
    if kind.group(file.path) != file.group:
        raise FolderError("its schema or footer reads back differently")
    batches = list(map(kind.light, kind.read(file.path)))
    if (rows := sum(map(len, batches))) != file.rows:
        raise FolderError(f"{file.rows} rows were written, but {rows} read back")
    return pa.concat_tables(batches).combine_chunks()


def rows_by_window(
    job: Job, scratch: Path, lighten: Callable[[Rows], Rows], numbered: bool = False
) -> Iterator[tuple[int, dict[int, Rows]]]:
    """Yields each window's rows, earliest first, as soon as no unread piece can add to that window.

    With `numbered`, the rows get a last column, `ROW_NUMBER`, that counts from 0 through all the originals.
    """
    pieces = [(original, piece) for original in job.originals for piece in original.pieces]
    starts = np.cumsum([0, *(piece.rows for _, piece in pieces)])
    with buckets_in(scratch) as buckets:
        for rank, (original, piece) in sorted(enumerate(pieces), key=lambda ranked: ranked[1][1].first_ns):
            for window in buckets.windows():
                if window >= piece.first_ns // job.window_ns:
                    break
                yield window, buckets.pop(window, lighten)
            start = starts[rank]
            for batch in job.read(original, piece.row_groups):
                if numbered:
                    if (end := start + len(batch)) > starts[rank + 1]:
                        raise FolderError(f"{original.path.name} changed during the run")
                    batch, start = batch.append_column(ROW_NUMBER, pa.array(np.arange(start, end))), end
                for window, rows in split(batch, job.window_ns):
                    buckets.add(window, original.group, rows, rank)
        for window in buckets.windows():
            yield window, buckets.pop(window, lighten)


def _write_and_read_back(job: Job, staged: Staged, rows: Rows) -> FolderCounts:
    job.on_read(f"new file {staged.path.name}", 0)
    with errors_about(f"new file {staged.path.name}"):
        _write(job.format, staged, rows)
        if not job.format.identical(read_staged(job.format, staged), rows).all():
            raise FolderError("its rows read back differently")
        return FolderCounts(files_after=1, rows_after=len(rows), bytes_after=staged.path.stat().st_size)


def _write(kind: Format, staged: Staged, rows: Rows) -> None:
    with created(staged.path) as file:
        kind.write(file, staged.group, rows)


@contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """Opens a new file, and makes sure that what was written is on the disk."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # Have the read-back come from the disk, and not from the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
