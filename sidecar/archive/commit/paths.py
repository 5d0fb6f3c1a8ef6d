"""The temporary files and folders that a rewrite creates beside its folder."""

import os
from pathlib import Path

STAGING = ".dedupe-tmp"
OLD = ".dedupe-old"
JOURNAL = ".dedupe-journal"
LOCK = ".dedupe-lock"


def sibling(folder: Path, suffix: str) -> Path:
    return Path(f"{folder}{suffix}")


def owner_of(name: str) -> str | None:
    """Returns `ch01` for a temporary name such as `ch01.dedupe-old`, and None for any other name."""
    owner, dot, ending = name.rpartition(".")
    return owner if owner and dot + ending in (STAGING, OLD, JOURNAL, LOCK) else None


def checksummed_by(name: str) -> str | None:
    """Returns `a.parquet` for `.a.parquet.crc`, which is where Hadoop keeps its checksums, and None for other names."""
    return name[1:-4] or None if name.startswith(".") and name.endswith(".crc") else None


def current_path(folder: Path) -> Path:
    """Returns where the folder's files are now. If a run died between its two renames, they have the old name."""
    old = sibling(folder, OLD)
    return old if not os.path.exists(folder) and os.path.exists(old) else folder
