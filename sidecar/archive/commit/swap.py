"""Putting staged files in the place of the originals, so that a crash at any step loses nothing.

1. Write a journal that lists the originals and the staged files.
2. Rename the folder to its old name. If it is no longer as listed, or has a writer, rename it back and stop.
3. Rename staging to the folder.
4. Delete the listed originals, the old folder and the journal.

An original is deleted only if the journal lists it as it is and the folder has every staged file. Whatever else is
found under the old name goes back into the folder, except for Hadoop's checksums, which might end up beside another
file of the same name. Step 4 and recovery are the same code.
"""

import filecmp
import itertools
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec

from sidecar.archive.commit.paths import JOURNAL, OLD, STAGING, checksummed_by, sibling
from sidecar.archive.commit.writers import require_no_writer
from sidecar.archive.errors import FolderError, FolderSkipped, errors_about

Listing: TypeAlias = dict[str, tuple[int, int, int]]  # size, modification time and inode, by name


class _Journal(msgspec.Struct, frozen=True):
    originals: dict[bytes, tuple[int, int, int]] = {}
    staged: dict[bytes, tuple[int, int, int]] = {}


def listing(folder: Path) -> Listing:
    with os.scandir(folder) as entries:
        stats = {entry.name: entry.stat(follow_symlinks=False) for entry in entries}
    return {name: (info.st_size, info.st_mtime_ns, info.st_ino) for name, info in sorted(stats.items())}


def require_unchanged(folder: Path, before: Listing) -> None:
    now = listing(folder)
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            event = "appeared" if name not in before else "changed" if name in now else "vanished"
            raise FolderError(f"{name} {event} during the run, so the folder was not swapped")


def was_interrupted(folder: Path) -> bool:
    return any(sibling(folder, suffix).exists() for suffix in (STAGING, OLD, JOURNAL))


def swap(folder: Path, originals: Listing, same_names: bool = False) -> None:
    """Does steps 1 to 3. The caller must call `finish_or_undo` afterwards, even if this fails."""
    staging, old, journal = (sibling(folder, suffix) for suffix in (STAGING, OLD, JOURNAL))
    require_unchanged(folder, originals)
    with errors_about(staging.name):
        _copy_access(folder, staging, same_names)
        _sync(staging)
    staged = listing(staging)
    with errors_about(journal.name), journal.open("xb") as file:
        file.write(msgspec.msgpack.encode(_Journal(_encoded(originals), _encoded(staged))))
        file.flush()
        os.fsync(file.fileno())
    with errors_about(f"renaming {folder.name}"):
        folder.rename(old)
    # Nobody can open an original by its name any more. One that is linked into staging stays the same file.
    require_no_writer(old / name for name, state in listing(old).items() if staged.get(name) != state)
    require_unchanged(old, originals)
    with errors_about(f"renaming {staging.name}"):
        staging.rename(folder)


def finish_or_undo(folder: Path) -> None:
    """Finish or undo whatever a rewrite has begun, and leave nothing beside the folder."""
    staging, old, journal = (sibling(folder, suffix) for suffix in (STAGING, OLD, JOURNAL))
    if not was_interrupted(folder):
        return
    with errors_about(old.name):
        if old.exists():
            _sync(folder.parent)  # The renames must reach the disk before any deletion does.
            if folder.exists():
                _remove_old(old, folder, _read_journal(journal))
            else:
                old.rename(folder)
            _sync(folder.parent)
    with errors_about(staging.name):
        if staging.exists():
            if not folder.exists():
                raise FolderError(
                    f"it is all that is left of {folder.name}, and may be incomplete; rename or delete it"
                )
            shutil.rmtree(staging)
    with errors_about(journal.name):
        journal.unlink(missing_ok=True)


def _remove_old(old: Path, folder: Path, journal: _Journal) -> None:
    swapped = journal.staged.items() <= _encoded(listing(folder)).items()
    for name, state in listing(old).items():
        path, namesake = old / name, folder / name
        replaced = swapped and journal.originals.get(os.fsencode(name)) == state
        if replaced or checksummed_by(name) or (namesake.is_file() and filecmp.cmp(path, namesake, shallow=False)):
            path.unlink()
        else:
            path.rename(_free_name(namesake))
    _sync(folder)
    old.rmdir()


def _free_name(wanted: Path) -> Path:
    others = (wanted.with_name(f"part-{number:04}{''.join(wanted.suffixes)}") for number in itertools.count(1))
    return next(path for path in itertools.chain([wanted], others) if not os.path.lexists(path))


def _read_journal(path: Path) -> _Journal:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Journal)
    except (FileNotFoundError, msgspec.DecodeError):
        return _Journal()


def _encoded(files: Listing) -> dict[bytes, tuple[int, int, int]]:
    return {os.fsencode(name): state for name, state in files.items()}


def require_one_owner(paths: list[Path]) -> None:
    """A file that merges several can have only one owner and one group."""
    for path in paths[1:]:
        if _owner(path.stat()) != _owner(paths[0].stat()):
            raise FolderSkipped(f"{paths[0].name} and {path.name} differ in their owner or group; give --keep-layout")


def _owner(info: os.stat_result) -> tuple[int, int]:
    return info.st_uid, info.st_gid


def _copy_access(folder: Path, staging: Path, same_names: bool) -> None:
    """Give the new folder and files the owner and mode of the old, or the archiver could be locked out of them."""
    model = max((path.stat() for path in folder.iterdir()), key=lambda info: info.st_size)
    files = [(path, (folder / path.name).stat() if same_names else model) for path in staging.iterdir()]
    for path, like in [*files, (staging, folder.stat())]:
        for owner, group in ((-1, like.st_gid), (like.st_uid, -1)):
            with suppress(PermissionError):
                os.chown(path, owner, group)
        if _owner(path.stat()) != _owner(like):
            raise FolderError(
                f"its files must belong to user {like.st_uid} and group {like.st_gid}, as the old ones do; "
                "run as that user, in that group"
            )
        with suppress(PermissionError):
            path.chmod(stat.S_IMODE(like.st_mode))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
