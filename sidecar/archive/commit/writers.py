"""Finds out whether a file is still being written. What its writer adds after a swap would go to a deleted file."""

import fcntl
import os
import signal
import sys
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from pathlib import Path

from sidecar.archive.errors import FolderSkipped
from sidecar.archive.outcome import Status

# On any other, such as NFS, the writer may be on another machine.
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def require_no_writer(paths: Iterable[Path], recent_from: date | None = None) -> None:
    """Where the system cannot tell, a file that has changed since `recent_from` counts as having a writer."""
    local = _local_devices()
    for path in paths:
        info = path.stat()
        is_open = _is_open_for_writing(path)
        if is_open and info.st_dev in local:
            raise FolderSkipped(f"{path.name} is open for writing", Status.RECENT)
        is_unknown = is_open is None or info.st_dev not in local
        if is_unknown and recent_from and info.st_mtime >= datetime.combine(recent_from, time(), UTC).timestamp():
            raise FolderSkipped(f"{path.name} changed yesterday (UTC) or later, and may still be open", Status.RECENT)


def _local_devices() -> set[int]:
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    numbers = (line.split()[2] for line in mounts if line.partition(" - ")[2].split(" ")[0] in _LOCAL_FILE_SYSTEMS)
    return {os.makedev(*map(int, each.split(":"))) for each in numbers}


def _is_open_for_writing(path: Path) -> bool | None:
    """Linux refuses a read lease on a file that a process in any container can write to. None means unknown."""
    if sys.platform != "linux":
        return None
    with path.open("rb") as file:  # Closing it ends the lease.
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # A writer's arrival would otherwise kill us with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError:  # Only the file's owner may ask.
            return None
    return False
