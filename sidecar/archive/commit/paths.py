"""The names that a rewrite uses beside its folder."""

import os
from pathlib import Path

STAGING, OLD, JOURNAL, LOCK = SUFFIXES = (".dedupe-tmp", ".dedupe-old", ".dedupe-journal", ".dedupe-lock")


def sibling(folder: Path, suffix: str) -> Path:
    return Path(f"{folder}{suffix}")


def owner_of(name: str) -> str | None:
    """The name of the folder that `name` stands beside, if it is one of these names."""
    owner, dot, ending = name.rpartition(".")
    return owner if owner and dot + ending in SUFFIXES else None


def current_path(folder: Path) -> Path:
    """Where the folder's files are: under the old name, if a run died between its two renames."""
    old = sibling(folder, OLD)
    return old if not os.path.exists(folder) and os.path.exists(old) else folder
