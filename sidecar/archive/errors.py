"""The two ways in which work on one folder can end early. The run goes on with the next folder."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager

from pyarrow import ArrowException

from sidecar.archive.outcome import Status
from sidecar.compressed import DAMAGED_STREAM
from sidecar.errors import SidecarError


class FolderError(SidecarError):
    """The folder cannot be rewritten, and that counts as a failure."""


class FolderSkipped(Exception):
    """The folder is not ready to be rewritten, which is no failure."""

    def __init__(self, reason: str, status: Status = Status.SKIPPED) -> None:
        super().__init__(reason)
        self.status = status


@contextmanager
def errors_about(subject: str | None) -> Iterator[None]:
    """Turns a disk error or a damaged file into a FolderError that names `subject`, or else the file concerned."""
    try:
        yield
    except (FolderError, OSError, MemoryError, UnicodeDecodeError, ArrowException, *DAMAGED_STREAM) as error:
        subject = subject or os.path.basename(str(getattr(error, "filename", None) or ""))
        raise FolderError(f"{subject}: {_cause(error)}" if subject else _cause(error)) from error


def _cause(error: Exception) -> str:
    if isinstance(error, FolderError):
        return str(error)
    if isinstance(error, UnicodeDecodeError):
        return "it holds text that is not UTF-8"
    if isinstance(error, gzip.BadGzipFile):  # Its own message quotes the file.
        return "it is damaged, or not gzip"
    if isinstance(error, MemoryError):
        return "out of memory; lower --jobs or, for logs, --rotate-secs"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return " ".join(str(error).split())
