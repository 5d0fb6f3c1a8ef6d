"""The part that all log formats share: which records are duplicates, and which copy is kept."""

from abc import abstractmethod
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.archive.formats.base import Format, Ints, Mask, Rows, times_of
from sidecar.archive.options import LogOptions
from sidecar.archive.outcome import FolderCounts

FILE_NUMBER = "file"


def record_rows(times: Ints, keys: Any, keyless: Any, records: Any) -> Rows:
    """Each key stands for the time and the key fields or, if a record lacks a key field, for the whole record."""
    return pa.table({"time": times, "key": keys, "keyless": keyless, "record": records})


def _column(tables: list[Rows], name: str) -> Any:
    return pa.concat_tables(rows.select([name]) for rows in tables)[name].combine_chunks()


def _first_copies(tables: list[Rows]) -> list[Mask]:
    """Marks the first row with each key. If there are several tables, their column `FILE_NUMBER` gives the order."""
    codes = _column(tables, "key").dictionary_encode().indices.to_numpy()
    order = np.arange(len(codes))
    if len(tables) > 1:
        order = np.argsort(_column(tables, FILE_NUMBER).to_numpy(), kind="stable")
    firsts = np.zeros(len(codes), dtype=np.bool_)
    firsts[order[np.unique(codes[order], return_index=True)[1]]] = True
    return np.split(firsts, np.cumsum([len(rows) for rows in tables[:-1]], dtype=np.int64))


class LogFormat(Format):
    def __init__(self, options: LogOptions) -> None:
        self.options = options

    @abstractmethod
    def content(self, rows: Rows) -> Any:
        """Returns a value for each record that changes if any part of the record does."""

    def merge(self, window: dict[int, Rows]) -> tuple[dict[int, Rows], FolderCounts]:
        families: dict[int, list[int]] = {}
        for group in window:
            first = next((other for other in families if self.supersedes(other, group)), group)
            families.setdefault(first, []).append(group)
        kept, counts = {}, FolderCounts()
        for groups in families.values():
            for group, firsts in zip(groups, _first_copies([window[group] for group in groups]), strict=True):
                rows, keyless = window[group], self.keyless(window[group])
                positions = np.flatnonzero(firsts | keyless)
                kept[group] = rows.take(positions[np.argsort(times_of(rows)[positions], kind="stable")])
                counts += FolderCounts(duplicates=len(rows) - len(positions), keyless=int(np.count_nonzero(keyless)))
        if len(families) > 1:
            keys = _column([rows.filter(~self.keyless(rows)) for rows in kept.values()], "key")
            counts += FolderCounts(copies_kept=len(keys) - len(keys.unique()))
        return kept, counts

    def locate(self, rows: Rows, kept: Rows) -> Ints:
        return cast(Ints, pc.index_in(rows["key"], kept["key"]).fill_null(-1).to_numpy().astype(np.int64))

    def identical(self, left: Rows, right: Rows) -> Mask:
        return cast(Mask, pc.equal(self.content(left), self.content(right)).to_numpy(zero_copy_only=False))

    def keyless(self, rows: Rows) -> Mask:
        return cast(Mask, rows["keyless"].to_numpy())
