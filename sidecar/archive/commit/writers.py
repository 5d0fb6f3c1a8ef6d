"""Finds out whether a file is still being written. What its writer adds after a swap would go to a deleted file."""

import fcntl
import re
import signal
import sys
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from pathlib import Path

from sidecar.archive.errors import FolderSkipped
from sidecar.archive.outcome import Status
from sidecar.compressed import compression_of

# On any other, such as NFS, the writer may be on another machine.
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def require_no_writer(paths: Iterable[Path], recent_from: date | None = None) -> None:
    """Give `recent_from` for logs that may be live. Where the system cannot tell, they must be compressed and old.

    A plain log may be open however long it has been silent, but a compressed one can be read only once it is finished.
    """
    local = _local_mounts()
    for path in paths:
        if is_open := _is_open_for_writing(path, local):
            raise FolderSkipped(f"{path.name} is open for writing", Status.RECENT)
        if is_open is not None or recent_from is None:
            continue
        if path.stat().st_mtime >= datetime.combine(recent_from, time(), UTC).timestamp():
            raise FolderSkipped(f"{path.name} changed yesterday (UTC) or later, and may still be open", Status.RECENT)
        if not compression_of(path):
            raise FolderSkipped(f"there is no telling whether {path.name} is still open; if not, give --assume-closed")


def _local_mounts() -> set[str]:
    """Their ids. A file's device would not do, since on btrfs and overlayfs it is not that of its mount."""
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {line.split()[0] for line in mounts if line.partition(" - ")[2].split(" ")[0] in _LOCAL_FILE_SYSTEMS}


def _is_open_for_writing(path: Path, local_mounts: set[str]) -> bool | None:
    """Linux refuses a read lease on a file that a process in any container can write to. None means unknown."""
    if sys.platform != "linux" or not local_mounts:
        return None
    with path.open("rb") as file:  # Closing it ends the lease.
        mount = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{file.fileno()}").read_text())
        if not (mount and mount[1] in local_mounts):
            return None
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # A writer's arrival would otherwise kill us with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError:  # Only the file's owner may ask.
            return None
    return False
