"""Stops two runs from working on the same folder.

The lock is on a file beside the folder, because NFS shares only file locks between machines. The operating system
releases it when its holder dies, so a lock file that a killed run leaves behind blocks nobody.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sidecar.archive.commit.paths import LOCK, sibling
from sidecar.archive.errors import FolderSkipped, errors_about


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = sibling(folder, LOCK)
    with errors_about(path.name):
        descriptor = _acquire(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def require_unlocked(folder: Path) -> None:
    """Checks the lock without taking it, because a dry run must not create any file."""
    path = sibling(folder, LOCK)
    with errors_about(path.name), suppress(FileNotFoundError), path.open("rb") as file:
        _try_lock(file.fileno(), fcntl.LOCK_SH)


def _acquire(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _try_lock(descriptor, fcntl.LOCK_EX)
            # The last holder may have unlinked this file since it was opened, and then the lock guards nothing.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _try_lock(descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FolderSkipped("another run is working on it") from None
