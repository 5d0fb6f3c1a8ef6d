"""The files of segments: their names, and how an open one is appended to and finished.

Several processes may share a folder. Only the one that made an open segment appends to it, but any may finish it.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple, Self

from sidecar.chunk import raw
from sidecar.state.database import sync
from sidecar.state.retained.blocks import Block, Unreadable, merged, read_blocks, spanning
from sidecar.times import LATEST_NS, SECOND, rfc3339

_STAMP, _ID = r"\d{8}T\d{6}Z", r"\d{8}T\d{6}Z-[0-9a-f]{16}"
_NAME = re.compile(rf"({_STAMP})_({_STAMP})_({_ID})\.zst|({_ID})\.open")
_FOLDER = re.compile(r"[a-z0-9_-]{1,64}(\.[0-9a-f]{32})?")
_LARGEST_BYTES, _WORTH_A_FILE_BYTES = 16 << 20, 128 << 10
_MINUTE_NS = 60 * SECOND


def stamp(time_ns: int) -> str:
    """Such as 20260302T090000Z. Stamps sort as their times do."""
    return rfc3339(min(max(time_ns, -LATEST_NS), LATEST_NS), "seconds").replace("-", "").replace(":", "")


DAMAGED = stamp(-LATEST_NS), stamp(LATEST_NS)  # the times in the name of a segment whose own are not known


def stamp_ns(text: str) -> int:
    return int(datetime.fromisoformat(text).astimezone(UTC).timestamp()) * SECOND


def folder_name(tenant: str) -> str:
    """`shop` is its own folder's name. Any name that a file system might read in its own way gets a hash."""
    safe = re.sub(r"[^a-z0-9_-]", "_", tenant.lower())[:64] or "_"
    return safe if safe == tenant else f"{safe}.{hashlib.sha256(raw(tenant)).hexdigest()[:32]}"


class Segment(NamedTuple):
    folder: str  # its tenant's
    name: str
    id: str  # starts with the stamp of when it was opened, and stays the same when it is finished
    first: str  # the stamps of its earliest and latest record; empty while it is open
    last: str
    size_bytes: int
    written_ns: int  # when it was last written

    @classmethod
    def named(cls, folder: str, name: str, size_bytes: int, written_ns: int) -> Self | None:
        """Returns None for a file that is not ours."""
        if not ((found := _NAME.fullmatch(name)) and _FOLDER.fullmatch(folder)):
            return None
        return cls(folder, name, found[3] or found[4], found[1] or "", found[2] or "", size_bytes, written_ns)

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def is_finished(self) -> bool:
        return bool(self.first)

    @property
    def opened(self) -> str:
        return self.id.partition("-")[0]


def tenant_folders(root: Path) -> list[str]:
    with os.scandir(root) as entries:
        return [entry.name for entry in entries if _FOLDER.fullmatch(entry.name) and entry.is_dir()]


def segments_in(root: Path, folder: str) -> Iterator[Segment]:
    with contextlib.suppress(FileNotFoundError), os.scandir(root / folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                if segment := Segment.named(folder, entry.name, status.st_size, status.st_mtime_ns):
                    yield segment


def is_due(size_bytes: int, age_ns: int, max_size: int, max_age_ns: int) -> bool:
    """A busy tenant gets a segment for each minute, so that a query reads little. A quiet one gets one an hour."""
    longest_ns = _MINUTE_NS if size_bytes >= _WORTH_A_FILE_BYTES else 60 * _MINUTE_NS
    return size_bytes >= min(_LARGEST_BYTES, max_size // 16) or age_ns >= min(longest_ns, max_age_ns // 4)


def private(path: str | Path, flags: int) -> int:
    """An opener for `open`, for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync(folder.parent)


def _is_in_place(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Raises BlockingIOError or FileNotFoundError if another process is using the file, or has finished it."""
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_in_place(file, path):
            raise FileNotFoundError
        yield file


class OpenSegment:
    """It keeps no file open between commits, so that the number of tenants does not matter."""

    __slots__ = ("_inode", "opened_ns", "path", "size_bytes")

    def __init__(self, folder: Path) -> None:
        self.opened_ns, self.size_bytes = time.time_ns(), 0
        self.path = str(folder / f"{stamp(self.opened_ns)}-{secrets.token_hex(8)}.open")
        make_folder(folder)
        with open(self.path, "xb", opener=private) as file:
            self._inode = os.fstat(file.fileno()).st_ino
        sync(folder)

    def append(self, data: bytes) -> bool:
        """Returns once the data is on the disk, or returns False if the segment has been finished or deleted."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError), _locked(path := Path(self.path)) as file:
            status, left = os.fstat(descriptor := file.fileno()), memoryview(data)
            if (status.st_ino, status.st_size) != (self._inode, self.size_bytes):
                return False
            try:
                while left:
                    left = left[os.pwrite(descriptor, left, self.size_bytes + len(data) - len(left)) :]
                os.fsync(descriptor)
            except OSError:
                os.ftruncate(descriptor, self.size_bytes)
                raise
            self.size_bytes += len(data)
            return _is_in_place(file, path)
        return False


def finish(path: Path) -> None:
    """Give an open segment its last block, and a name that says which times it holds. A torn tail is cut off.

    The new content first replaces the old under the old name, so that a crash never leaves two copies.
    """
    with contextlib.suppress(BlockingIOError, FileNotFoundError), _locked(path) as old:
        draft, written, spans = path.with_suffix(".tmp"), os.fstat(old.fileno()), list[Block]()
        try:
            with open(draft, "wb", opener=private) as new:
                fcntl.flock(new, fcntl.LOCK_EX)
                for block in merged(read_blocks(old, is_finished=False)):
                    new.write(block.packed())
                    spans.append(block._replace(data=b""))
                if not spans:
                    path.unlink()
                    return
                new.write((whole := spanning(spans)).packed())
                new.flush()
                os.utime(draft, ns=(written.st_atime_ns, written.st_mtime_ns))
                os.fsync(new.fileno())
                draft.rename(path)
                _rename(path, stamp(whole.first_ns), stamp(whole.last_ns))
        except Unreadable:  # it is kept as it is, and every query that could miss something reports it
            _rename(path, *DAMAGED)
        finally:
            draft.unlink(missing_ok=True)


def _rename(path: Path, first: str, last: str) -> None:
    path.rename(path.with_name(f"{first}_{last}_{path.stem}.zst"))
