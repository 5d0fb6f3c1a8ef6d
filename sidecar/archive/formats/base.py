"""What the rewrite and its check need to know about a kind of file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sidecar.archive.outcome import Counts

Rows: TypeAlias = Any  # A `pyarrow.Table` whose first column is the time in nanoseconds. The rest is the format's.
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


def times_of(rows: Rows) -> Ints:
    times: Ints = rows.column(0).to_numpy()
    return times


@dataclass(frozen=True)
class Piece:
    """A stretch of a file that can be read by itself. It has at least one row."""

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
    """An instance serves one folder. Only rows of one *group* may share a file."""

    @abstractmethod
    def group(self, path: Path) -> int:
        """The number of the file's group, counted from 0 in the order that groups are met."""

    @abstractmethod
    def scan(self, path: Path) -> list[Piece]:
        """The file's pieces, in order. Their spans come from the times themselves, since statistics may be wrong."""

    @abstractmethod
    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        """The rows of a piece, or of the whole file, in batches of bounded size."""

    @abstractmethod
    def merge(self, window: dict[int, Rows]) -> tuple[dict[int, Rows], Counts]:
        """The rows to keep of each group in one window, sorted, with counts of duplicates and the like."""

    @abstractmethod
    def write(self, file: BinaryIO, group: int, rows: Rows) -> None: ...

    @abstractmethod
    def locate(self, rows: Rows, kept: Rows) -> Ints:
        """For each row, the first position in `kept` that has its key, or -1. It shares no logic with `merge`."""

    @abstractmethod
    def identical(self, left: Rows, right: Rows) -> Mask:
        """Row by row, whether the two are the same in every bit, and not just in their keys."""

    def supersedes(self, group: int, other: int) -> bool:
        """Whether a row in `group` makes its copy in `other` needless."""
        return False

    def keyless(self, rows: Rows) -> Mask:
        """Which rows are kept however often they occur."""
        return np.zeros(len(rows), dtype=np.bool_)
