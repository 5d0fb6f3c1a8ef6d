"""Writing small files so that a crash leaves either the old content or the new."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_privately(path: Path, content: bytes) -> None:
    """Only our own user may read the file."""
    draft = path.with_suffix(".tmp")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    sync(draft)
    draft.rename(path)
    sync(path.parent)
