"""The progress and the result of the work on one folder."""

from dataclasses import astuple, dataclass, field
from enum import StrEnum


class Status(StrEnum):
    REWRITTEN = "rewritten"
    CLEAN = "clean"
    RECENT = "recent"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class FolderCounts:
    """`rows_before = rows_after + duplicates + identity_copies`. The last three count rows that are kept."""

    files_before: int = 0
    files_after: int = 0
    rows_before: int = 0
    rows_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    duplicates: int = 0
    identity_copies: int = 0
    conflicts: int = 0
    keyless: int = 0
    copies_kept: int = 0  # log records that repeat one in a file with another schema or footer

    def __add__(self, other: "FolderCounts") -> "FolderCounts":
        return FolderCounts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Outcome:
    folder: str
    status: Status
    reason: str | None = None
    counts: FolderCounts = field(default_factory=FolderCounts)
    interrupted_before: bool = False


@dataclass(frozen=True)
class Progress:
    folder: str
    share: float  # how much of the folder's work is done, from 0 to 1
    file: str  # the file that was opened last
