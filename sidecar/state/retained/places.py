"""Where retained records are: a folder or a bucket, which have the same keys."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Protocol

from sidecar.files import sync
from sidecar.state.bucket import StoredObject


class Place(Protocol):
    """A prefix is empty, or ends with a slash. A folder raises OSError, and a bucket BucketError."""

    url: str

    def objects(self, prefix: str = "") -> Iterator[StoredObject]:
        """All that are under a prefix, at any depth, in the order of their keys."""

    def folders(self, prefix: str = "") -> list[str]:
        """The prefixes that are straight under this one, in order."""

    def files(self) -> list[StoredObject]:
        """Those at the top, which is where journals are."""

    def open(self, key: str, size: int) -> IO[bytes]:
        """It, or a read from it, raises FileNotFoundError if the object has gone."""

    def upload(self, path: Path, key: str) -> None:
        """Returns once the object is stored whole."""

    def delete(self, keys: Iterable[str]) -> None:
        """An object that is already gone is no error."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root, self.url = root, str(root)

    def objects(self, prefix: str = "") -> Iterator[StoredObject]:
        for name in self._names(prefix):
            yield from self.objects(prefix + name) if name.endswith("/") else self._stored(prefix + name)

    def folders(self, prefix: str = "") -> list[str]:
        return [prefix + name for name in self._names(prefix) if name.endswith("/")]

    def files(self) -> list[StoredObject]:
        return [stored for name in self._names("") if not name.endswith("/") for stored in self._stored(name)]

    def open(self, key: str, size: int) -> IO[bytes]:
        return (self.root / key).open("rb")

    def upload(self, path: Path, key: str) -> None:
        with self.writing(key) as new, path.open("rb") as old:
            shutil.copyfileobj(old, new)

    @contextlib.contextmanager
    def writing(self, key: str, modified_ns: int | None = None) -> Iterator[IO[bytes]]:
        """The file appears whole or not at all."""
        path, draft = self.root / key, self.root / f".{key.rpartition('/')[2]}.tmp"
        make_folder(self.root)
        try:
            with open(draft, "wb", opener=private) as file:
                yield file
                file.flush()
                if modified_ns is not None:
                    os.utime(draft, ns=(modified_ns, modified_ns))
                os.fsync(file.fileno())
            make_folder(path.parent)
            draft.rename(path)
            sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, keys: Iterable[str]) -> None:
        """A folder goes with its last file."""
        for key in keys:
            (self.root / key).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in Path(key).parents[:-1]:
                    (self.root / parent).rmdir()

    def _stored(self, key: str) -> Iterator[StoredObject]:
        with contextlib.suppress(FileNotFoundError):
            status = (self.root / key).stat()
            yield StoredObject(key, status.st_size, status.st_mtime_ns)

    def _names(self, prefix: str) -> list[str]:
        try:
            with os.scandir(self.root / prefix) as entries:
                return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)
        except (FileNotFoundError, NotADirectoryError):
            return []


def private(path: str | Path, flags: int) -> int:
    """An opener for `open`, for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync(folder.parent)


def cause_of(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
