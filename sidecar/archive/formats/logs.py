"""The part that all log formats share: which records are duplicates, and which copy is kept."""

from abc import abstractmethod
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.archive.formats.base import Format, Ints, Mask, Rows, times_of
from sidecar.archive.options import LogOptions
from sidecar.archive.outcome import Counts


def record_rows(times: Ints, keys: Any, keyless: Any, records: Any) -> Rows:
    """Each key holds the full time and key fields. If a record lacks a key field, its key holds the whole record."""
    return pa.table({"time": times, "key": keys, "keyless": keyless, "record": records})


class LogFormat(Format):
    def __init__(self, options: LogOptions) -> None:
        self.options = options

    @abstractmethod
    def content(self, rows: Rows) -> Any:
        """Returns a value for each record that changes if any part of the record does."""

    def merge(self, window: dict[int, Rows]) -> tuple[dict[int, Rows], Counts]:
        kept, counts = {}, Counts()
        for group, rows in window.items():
            codes = rows["key"].combine_chunks().dictionary_encode().indices.to_numpy()
            keep = self.keyless(rows).copy()
            counts += Counts(keyless=int(np.count_nonzero(keep)))
            keep[np.unique(codes, return_index=True)[1]] = True
            positions = np.flatnonzero(keep)
            kept[group] = rows.take(positions[np.argsort(times_of(rows)[positions], kind="stable")])
            counts += Counts(duplicates=len(rows) - len(positions))
        return kept, counts

    def locate(self, rows: Rows, kept: Rows) -> Ints:
        return cast(Ints, pc.index_in(rows["key"], kept["key"]).fill_null(-1).to_numpy().astype(np.int64))

    def identical(self, left: Rows, right: Rows) -> Mask:
        return cast(Mask, pc.equal(self.content(left), self.content(right)).to_numpy(zero_copy_only=False))

    def keyless(self, rows: Rows) -> Mask:
        return cast(Mask, rows["keyless"].to_numpy())
