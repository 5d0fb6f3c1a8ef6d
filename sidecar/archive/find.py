"""Lists the folders of an archive, including any that a crash left under a temporary name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sidecar.archive.commit.paths import OLD, STAGING, current_path, owner_of
from sidecar.archive.options import Options
from sidecar.errors import SidecarError

_SAMPLE_GLOB = ("asset*", "*", "ch*")


@dataclass(frozen=True)
class Folder:
    name: str  # relative to the root
    path: Path
    file_pattern: str = "*"
    error: str | None = None  # why it could not be listed


def find_folders(options: Options, unmatched: dict[str, str] | None = None) -> list[Folder]:
    """Returns the folders of this run's shard, in path order.

    `unmatched` is given a reason for each folder that is left out because the glob matches none of its files.
    """
    root, logs = options.root, options.logs
    if not os.path.isdir(current_path(root)):
        raise SidecarError(f"{root} is not a folder, or cannot be reached")
    found: dict[Path, Folder] = {}
    left_out: dict[Path, str] = {}
    for path, pattern, error in _walk(root, logs.glob if logs else _SAMPLE_GLOB, logs is not None, left_out):
        found.setdefault(path, Folder(path.relative_to(root).as_posix(), path, pattern, error))
    if not found and logs:
        raise SidecarError(f"nothing in {root} matches {'/'.join(logs.glob)}")
    if not found:
        raise SidecarError(f"{root} has no asset<NNN>/<date>/ch<NN> folders; for logs, give --glob and --time-field")
    for path in sorted(left_out.keys() - found.keys()):
        if unmatched is not None and options.shard.owns(name := path.relative_to(root).as_posix()):
            unmatched[name] = left_out[path]
    return [found[path] for path in sorted(found) if options.shard.owns(found[path].name)]


def _walk(
    folder: Path, glob: tuple[str, ...], match_files: bool, left_out: dict[Path, str]
) -> Iterator[tuple[Path, str, str | None]]:
    try:
        folders, files = _entries(folder)
    except OSError as error:
        yield folder, "*", f"cannot be listed: {error.strerror}"
        return
    if not glob:
        if files or not folders or not match_files:  # Skip a folder that holds only other folders.
            yield folder, "*", None
        return
    pattern, rest = glob[0], glob[1:]
    if pattern == "**":
        yield from _walk(folder, rest, match_files, left_out)
        for name in _matching(folders, "*"):
            if not (folder / name).is_symlink():
                yield from _walk(folder / name, glob, match_files, left_out)
        return
    if match_files and not rest and _matching(files, pattern):
        yield folder, pattern, None
    elif match_files and not rest and (others := _matching(files, "[!_]*")) and not _matching(folders, pattern):
        more = f" or {len(others) - 1:,} more" if len(others) > 1 else ""
        left_out[folder] = f"{pattern} does not match {min(others)}{more}"
    for name in _matching(folders, pattern):
        yield from _walk(folder / name, rest, match_files, left_out)


def _matching(names: set[str], pattern: str) -> list[str]:
    """As in a shell, a wildcard does not match a leading dot."""
    shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
    return [name for name in shown if name != "lost+found" and fnmatchcase(name, pattern)]


def _entries(folder: Path) -> tuple[set[str], set[str]]:
    """The names of the folders and of the files in `folder`."""
    folders: set[str] = set()
    files: set[str] = set()
    try:
        with os.scandir(current_path(folder)) as entries:
            for entry in entries:
                owner = owner_of(entry.name)
                if owner is None and entry.is_dir():
                    folders.add(entry.name)
                elif owner is None:
                    files.add(entry.name)
                elif entry.name.endswith((OLD, STAGING)):
                    folders.add(owner)
    except FileNotFoundError:
        pass  # Another run is swapping it, or only its staging is left.
    return folders, files
