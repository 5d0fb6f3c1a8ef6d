"""The interface that every file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from sidecar.archive.outcome import FolderCounts

Rows: TypeAlias = Any  # A `pyarrow.Table` whose first column is the time in nanoseconds. The rest is the format's.
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


def times_of(rows: Rows) -> Ints:
    return cast(Ints, rows.column(0).to_numpy())


@dataclass(frozen=True)
class Piece:
    """A part of a file that can be read by itself. It has at least one row."""

    row_groups: range | None
    rows: int
    first_ns: int
    last_ns: int

    @classmethod
    def spanning(cls, row_groups: range | None, batches: Iterable[Ints]) -> "Piece | None":
        spans = [(len(times), int(times.min()), int(times.max())) for times in batches if len(times)]
        if not spans:
            return None
        sizes, firsts, lasts = zip(*spans, strict=True)
        return cls(row_groups, sum(sizes), min(firsts), max(lasts))


class Format(ABC):
    """Reads and writes the files of one folder.

    Files with the same schema and metadata form a *group*. Rows of different groups never share a new file.
    """

    def inspect(self, path: Path) -> None:  # noqa: B027 (most formats need nothing here)
        """Sees each original in order, before any other method is called."""

    @abstractmethod
    def group(self, path: Path) -> int:
        """Returns the number of the file's group. Groups are numbered from 0 as they are first seen."""

    @abstractmethod
    def scan(self, path: Path) -> list[Piece]:
        """Returns the file's pieces in order. It reads every time, because a file's statistics may be wrong."""

    @abstractmethod
    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        """Yields the rows of a piece, or of the whole file, in batches of bounded size."""

    @abstractmethod
    def merge(self, window: dict[int, Rows]) -> tuple[dict[int, Rows], FolderCounts]:
        """Removes the duplicates in one window. Returns each group's remaining rows, sorted, and the counts."""

    @abstractmethod
    def write(self, file: BinaryIO, group: int, rows: Rows) -> None: ...

    @abstractmethod
    def write_like(self, file: BinaryIO, original: Path, batches: Iterable[Rows]) -> None:
        """Writes some rows of `original`, or none, with its schema, footer and compression."""

    @abstractmethod
    def locate(self, rows: Rows, kept: Rows) -> Ints:
        """Returns, for each row, the first position in `kept` that has its key, or -1.

        Verification relies on this, so it must share no logic with `merge`.
        """

    @abstractmethod
    def identical(self, left: Rows, right: Rows) -> Mask:
        """Compares the two row by row, in every bit and not only by key."""

    def light(self, rows: Rows) -> Rows:
        """Returns the rows without what only writing needs, so that a whole window of them fits in memory."""
        return rows

    @contextmanager
    def shelf(self, scratch: Path) -> Iterator[Callable[[Rows], Rows]]:
        """Gives a function like `light`, whose rows can still be passed to `write` once, inside this block."""
        yield self.light

    def searchable(self, rows: Rows) -> Rows:
        """Returns the rows in the order that `locate` needs for its `kept`."""
        return rows

    def supersedes(self, group: int, other: int) -> bool:
        """Whether a row of group `other` may be dropped when `group` has the same row."""
        return False

    def keyless(self, rows: Rows) -> Mask:
        """Marks the rows that lack a key field. Every copy of such a row is kept."""
        return np.zeros(len(rows), dtype=np.bool_)
