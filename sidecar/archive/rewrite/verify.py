"""Checks the staged files before any original is deleted.

It reads each original again and looks up every row in the staged files. It does not reuse the rewrite's reading order,
sorting or choice of rows, so that a bug in those cannot hide itself.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sidecar.archive.errors import FolderError, errors_about
from sidecar.archive.formats.base import Mask, Rows, times_of
from sidecar.archive.rewrite.buckets import buckets_in, split
from sidecar.archive.rewrite.staging import Job, Staged, read_staged

# Loading a window to look up a few rows, again and again, would take quadratic time on a shuffled folder. Rows that
# are fewer than this share of their window wait, and are looked up together at the end.
_WORTH_LOADING = 1 / 8


def verify(job: Job, staged: list[Staged], scratch: Path) -> None:
    """Raises FolderError unless `staged` has every original row, or a duplicate of it, and nothing else."""
    check = _Check(job, staged)
    with buckets_in(scratch) as waiting:
        for original in job.originals:
            for batch in job.read_light(original):
                for window, rows in split(batch, job.window_ns):
                    if len(rows) >= check.window_rows[window] * _WORTH_LOADING:
                        check.look_up(window, original.group, rows, original.path.name)
                    else:
                        waiting.add(window, original.group, rows)
        for window in waiting.windows():
            for group, rows in waiting.pop(window).items():
                check.look_up(window, group, rows, f"the window from {window * job.window_ns} ns")
    check.finish()


class _Check:
    def __init__(self, job: Job, staged: list[Staged]) -> None:
        self._job = job
        self._files: dict[int, list[Staged]] = defaultdict(list)
        self.window_rows: Counter[int] = Counter()
        for file in staged:
            self._files[file.window].append(file)
            self.window_rows[file.window] += file.rows
        # For each file, the rows that no original has matched so far, a bit each. None until it is first loaded.
        self._unmatched: dict[Staged, NDArray[np.uint8] | None] = dict.fromkeys(staged)
        self._rows_checked = 0
        self._keyless_missing = 0
        self._load = lru_cache(maxsize=2)(self._read)

    def look_up(self, window: int, group: int, rows: Rows, source: str) -> None:
        kind = self._job.format
        found = np.zeros(len(rows), dtype=np.bool_)
        for file in self._files[window]:
            if file.group == group or kind.supersedes(file.group, group):
                kept = self._load(file)
                positions = kind.locate(rows, kept)
                found |= positions >= 0
                if file.group == group and (packed := self._unmatched.get(file)) is not None:
                    unmatched = np.unpackbits(packed, count=file.rows).view(np.bool_)
                    exact = (positions >= 0) & kind.identical(rows, kept.take(np.maximum(positions, 0)))
                    unmatched[positions[exact]] = False
                    self._remember(file, unmatched)
        if not found.all():
            raise FolderError(f"check failed: the new files lack {np.count_nonzero(~found)} rows of {source}")
        self._rows_checked += len(rows)
        self._keyless_missing += int(np.count_nonzero(kind.keyless(rows)))

    def finish(self) -> None:
        if self._rows_checked != (expected := self._job.counts_before().rows_before):
            raise FolderError(f"check failed: {self._rows_checked} rows were checked, but the folder has {expected}")
        for file in self._unmatched:
            raise FolderError(f"check failed: new file {file.path.name}: it has rows that no original has")
        if self._keyless_missing:
            raise FolderError("check failed: the new files have a different number of records without a key")

    def _read(self, file: Staged) -> Rows:
        kind = self._job.format
        self._job.on_read(f"new file {file.path.name}", 0)
        with errors_about(f"check failed: new file {file.path.name}"):
            kept = read_staged(kind, file)
            times = times_of(kept)
            if {int(time) // self._job.window_ns for time in (times.min(), times.max())} != {file.window}:
                raise FolderError("it has rows outside its window")
            if file in self._unmatched and self._unmatched[file] is None:
                firsts, keyless = kind.locate(kept, kept) == np.arange(len(kept)), kind.keyless(kept)
                if not (firsts | keyless).all():
                    raise FolderError("its rows are repeated or out of order")
                self._keyless_missing -= int(np.count_nonzero(keyless))
                self._remember(file, firsts)
        return kept

    def _remember(self, file: Staged, unmatched: Mask) -> None:
        if unmatched.any():
            self._unmatched[file] = np.packbits(unmatched)
        else:
            del self._unmatched[file]
