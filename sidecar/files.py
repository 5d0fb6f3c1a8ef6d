"""Writing small files so that a crash leaves either the old content or the new."""

import contextlib
import os
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(file: Path) -> None:
    """Kubernetes' `fsGroup` opens every file to the group when it mounts a volume."""
    with contextlib.suppress(OSError):  # only its owner may
        if (mode := file.stat().st_mode) & 0o077 and file.is_file():
            file.chmod(mode & 0o700)


def replace_privately(path: Path, content: bytes) -> None:
    """Only our own user may read the file."""
    draft = path.with_suffix(".tmp")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    sync(draft)
    draft.rename(path)
    sync(path.parent)
