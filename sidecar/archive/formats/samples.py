"""Files of sensor samples. Each row is a timestamp and a value, and the footer holds the calibration."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.archive.errors import FolderError
from sidecar.archive.formats import parquet_io
from sidecar.archive.formats.base import Format, Ints, Mask, Piece, Rows, times_of
from sidecar.archive.outcome import FolderCounts

Bits = NDArray[np.uint64]

_TIME, _VALUE = "timestamp_unix_ns", "value"
_SCHEMA = pa.schema([pa.field(_TIME, pa.int64(), nullable=False), pa.field(_VALUE, pa.float64(), nullable=False)])
_ENCODINGS = {"use_dictionary": [_VALUE], "column_encoding": {_TIME: "DELTA_BINARY_PACKED"}}


class Samples(Format):
    def __init__(self) -> None:
        self._reader = parquet_io.Reader(batch_rows=262_144)
        self._groups: dict[parquet_io.Footer, int] = {}
        self._footers: list[parquet_io.Footer] = []
        self._calibrated: list[bool] = []

    def group(self, path: Path) -> int:
        with parquet_io.opened(path) as file:
            if not file.schema_arrow.equals(_SCHEMA):
                raise FolderError(f"unexpected schema ({_describe(file.schema_arrow)}); expected {_describe(_SCHEMA)}")
            footer = parquet_io.footer_of(path, file)
        if footer not in self._groups:
            self._groups[footer] = len(self._footers)
            self._footers.append(footer)
            self._calibrated.append(_is_calibrated(footer))
        return self._groups[footer]

    def scan(self, path: Path) -> list[Piece]:
        return self._reader.scan(path, _TIME, times_of)

    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        for batch in self._reader.batches(path, row_groups):
            yield pa.table(batch.columns, schema=_SCHEMA)

    def merge(self, window: dict[int, Rows]) -> tuple[dict[int, Rows], FolderCounts]:
        distinct = {group: _distinct(times_of(rows), _bits_of(rows)) for group, rows in window.items()}
        calibrated = [columns for group, columns in distinct.items() if self._calibrated[group]]
        kept, counts = {}, FolderCounts()
        for group, (times, bits) in distinct.items():
            unique = len(times)
            if calibrated and not self._calibrated[group]:
                times, bits = _without(times, bits, calibrated)
            kept[group] = pa.table([times, bits.view(np.float64)], schema=_SCHEMA)
            counts += FolderCounts(
                duplicates=len(window[group]) - unique,
                identity_copies=unique - len(times),
                conflicts=int(np.count_nonzero(times[1:] == times[:-1])),
            )
        return kept, counts

    def write(self, file: BinaryIO, group: int, rows: Rows) -> None:
        parquet_io.write(file, _SCHEMA, [rows], self._footers[group], compression="zstd", **_ENCODINGS)

    def write_like(self, file: BinaryIO, original: Path, batches: Iterable[Rows]) -> None:
        with parquet_io.opened(original) as old:
            footer, compression = parquet_io.footer_of(original, old), parquet_io.compression_option(old)
        parquet_io.write(file, _SCHEMA, batches, footer, **compression, **_ENCODINGS)

    def locate(self, rows: Rows, kept: Rows) -> Ints:
        times, bits = times_of(rows), _bits_of(rows)
        kept_times, kept_bits = times_of(kept), _bits_of(kept)
        last = len(kept) - 1
        at = np.minimum(_search(kept_times, times), last)
        # Where a timestamp has several values, bisect among them, for all such rows at once.
        tied = np.flatnonzero(kept_bits[at] != bits)
        low, high = at[tied], np.searchsorted(kept_times, times[tied], side="right")
        while (searching := low < high).any():
            middle = np.minimum((low + high) // 2, last)
            above = searching & (kept_bits[middle] < bits[tied])
            low, high = np.where(above, middle + 1, low), np.where(searching & ~above, middle, high)
        at[tied] = np.minimum(low, last)
        return np.where((kept_times[at] == times) & (kept_bits[at] == bits), at, -1)

    def identical(self, left: Rows, right: Rows) -> Mask:
        return cast(Mask, (times_of(left) == times_of(right)) & (_bits_of(left) == _bits_of(right)))

    def searchable(self, rows: Rows) -> Rows:
        return rows.take(np.lexsort((_bits_of(rows), times_of(rows))))

    def supersedes(self, group: int, other: int) -> bool:
        return self._calibrated[group] and not self._calibrated[other]


def _describe(schema: Any) -> str:
    return ", ".join(f"{field.name}: {'optional' if field.nullable else 'required'} {field.type}" for field in schema)


def _is_calibrated(footer: parquet_io.Footer) -> bool:
    """Anything but a plain identity counts as calibrated. That is the safe side, as calibrated rows take priority."""
    text = dict(footer).get(b"calibration")
    if text is None:
        return False
    try:
        calibration = json.loads(text)
    except (ValueError, RecursionError):
        return True
    return not (isinstance(calibration, dict) and calibration.get("type") == "identity")


def _bits_of(rows: Rows) -> Bits:
    return cast(Bits, rows.column(1).to_numpy().view(np.uint64))


def _search(ordered: Ints, times: Ints) -> Ints:
    """Does what `np.searchsorted` does, but faster. It needs no search if `times` is a slice of `ordered`."""
    start = int(np.searchsorted(ordered, times[0]))
    if np.array_equal(ordered[start : start + len(times)], times) and (times[1:] > times[:-1]).all():
        return np.arange(start, start + len(times), dtype=np.int64)
    order, positions = np.argsort(times), np.empty(len(times), dtype=np.int64)
    positions[order] = np.searchsorted(ordered, times[order])
    return positions


def _starts(times: Ints, bits: Bits) -> Mask:
    """Marks the rows that differ from the row before."""
    return np.concatenate(([True], (times[1:] != times[:-1]) | (bits[1:] != bits[:-1])))


def _distinct(times: Ints, bits: Bits) -> tuple[Ints, Bits]:
    """Returns each distinct row once, ordered by time and then by the bits of its value."""
    # The stable sort is faster on long runs that are already in order, as replayed data is.
    in_runs = np.count_nonzero(times[1:] < times[:-1]) <= len(times) // 100
    order = np.argsort(times, kind="stable" if in_runs else "quicksort")
    times, bits = times[order], bits[order]
    starts = np.flatnonzero(_starts(times, bits))
    times, bits = times[starts], bits[starts]
    repeats = np.flatnonzero(times[1:] == times[:-1])
    if not len(repeats):
        return times, bits
    tied = np.union1d(repeats, repeats + 1)
    bits[tied] = bits[tied][np.lexsort((bits[tied], times[tied]))]
    starts = np.flatnonzero(_starts(times, bits))
    return times[starts], bits[starts]


def _without(times: Ints, bits: Bits, others: list[tuple[Ints, Bits]]) -> tuple[Ints, Bits]:
    """Returns the rows that appear in none of `others`. The rows must be distinct."""
    all_times = np.concatenate([*(other_times for other_times, _ in others), times])
    all_bits = np.concatenate([*(other_bits for _, other_bits in others), bits])
    # The sort is stable, so one of our rows comes first among equal rows only if `others` lack it.
    order = np.lexsort((all_bits, all_times))
    firsts = order[_starts(all_times[order], all_bits[order])]
    alone = firsts[firsts >= len(all_times) - len(times)]
    return all_times[alone], all_bits[alone]
