"""Sorting rows into their windows in bounded memory."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from sidecar.archive.errors import errors_about
from sidecar.archive.formats.base import Rows, times_of

MAX_HELD_BYTES = 64 << 20
_TABLE_OVERHEAD_BYTES = 2048
_SPILL_FILE = "scratch file"


def split(rows: Rows, window_ns: int) -> Iterator[tuple[int, Rows]]:
    """Yields the rows of each window in their original order. No part shares memory with another."""
    times = times_of(rows)
    first = int(times.min()) // window_ns
    if (span := int(times.max()) // window_ns - first) == 0:
        yield first, rows
        return
    windows = times // window_ns
    order = np.argsort((windows - first).astype(np.min_scalar_type(span)), kind="stable")  # Small types sort by radix.
    for positions in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
        yield int(windows[positions[0]]), rows.take(positions)


@dataclass(slots=True)
class _Part:
    rank: int
    group: int
    rows: Rows | None  # None once spilled
    offset: int = 0
    size_bytes: int = 0


class Buckets:
    """Holds rows until their window is processed. Beyond `MAX_HELD_BYTES`, it moves them to a temporary file."""

    def __init__(self, spill: IO[bytes]) -> None:
        self._spill_file = spill
        self._parts: dict[int, list[_Part]] = defaultdict(list)
        self._held_bytes = 0

    def add(self, window: int, group: int, rows: Rows, rank: int = 0) -> None:
        self._parts[window].append(_Part(rank, group, rows))
        self._held_bytes += _size_bytes(rows)
        if self._held_bytes > MAX_HELD_BYTES:
            self._spill()

    def windows(self) -> list[int]:
        return sorted(self._parts)

    def pop(self, window: int, change: Callable[[Rows], Rows] = lambda rows: rows) -> dict[int, Rows]:
        """Removes and returns a window's rows by group, ordered by rank and then by arrival.

        Each part goes through `change` before the next is loaded.
        """
        tables = defaultdict(list)
        for part in sorted(self._parts.pop(window), key=lambda part: (part.group, part.rank)):
            if part.rows is None:
                tables[part.group].append(change(self._load(part)))
            else:
                tables[part.group].append(change(part.rows))
                self._held_bytes -= _size_bytes(part.rows)
        return {group: pa.concat_tables(parts) for group, parts in tables.items()}

    def _spill(self) -> None:
        with errors_about(_SPILL_FILE):
            self._spill_file.seek(0, 2)
            for part in (part for parts in self._parts.values() for part in parts if part.rows is not None):
                part.offset = self._spill_file.tell()
                _write_stream(self._spill_file, part.rows)
                part.rows, part.size_bytes = None, self._spill_file.tell() - part.offset
            self._spill_file.flush()
        self._held_bytes = 0

    def _load(self, part: _Part) -> Rows:
        with errors_about(_SPILL_FILE):
            self._spill_file.seek(part.offset)
            options = pa.ipc.IpcReadOptions(use_threads=False)
            return pa.ipc.open_stream(self._spill_file.read(part.size_bytes), options=options).read_all()


@contextmanager
def buckets_in(scratch: Path) -> Iterator[Buckets]:
    """The temporary file in `scratch` has no name, so even a killed process leaves nothing behind."""
    with tempfile.TemporaryFile(dir=scratch, buffering=0) as spill:
        yield Buckets(spill)


def _size_bytes(rows: Rows) -> int:
    return int(rows.get_total_buffer_size()) + _TABLE_OVERHEAD_BYTES


def _write_stream(file: IO[bytes], rows: Rows) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    ) as out:
        out.write_table(rows)
    unwritten = memoryview(sink.getvalue())
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]
