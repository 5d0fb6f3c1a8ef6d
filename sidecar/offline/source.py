"""Finds the inputs, and reads a file or a pipe, plain or compressed, in blocks. It never waits for a block to fill."""

import contextlib
import os
import queue
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from sidecar.compressed import DAMAGED_STREAM, compression_in, decompressing
from sidecar.errors import SidecarError

_BLOCK_BYTES = 1 << 18
_IDLE_SECONDS = 0.1


class Stopped(Exception):
    """Raised by `on_wait` to end the reading early."""


class Source:
    def __init__(self, path: str, folder: str | None = None) -> None:
        """`-` is standard input. `folder` is the one that the user named, if the file was found in one."""
        self.path, self.folder = path, folder
        self.name = "stdin" if path == "-" else path
        self.read_bytes = 0  # of the file as it is stored
        try:
            status = os.fstat(0) if path == "-" else os.stat(path)
        except OSError as error:
            raise SidecarError(f"{self.name}: {error.strerror}") from None
        self.size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else None

    def blocks(self, on_wait: Callable[[float], None] = lambda seconds: None) -> Iterator[bytes]:
        """While a pipe is idle, this calls `on_wait` about every tenth of a second with the time spent waiting."""
        return self._read() if self.size_bytes is not None else self._read_pipe(on_wait)

    def _read(self) -> Iterator[bytes]:
        try:
            with open(0 if self.path == "-" else self.path, "rb", closefd=self.path != "-") as file:
                stream = decompressing(file, compression_in(file))
                while block := stream.read1(_BLOCK_BYTES):
                    self.read_bytes = file.tell() if self.size_bytes is not None else 0
                    yield block
        except DAMAGED_STREAM:
            raise SidecarError(f"{self.name}: the compressed data is damaged or cut short") from None
        except OSError as error:
            raise SidecarError(f"{self.name}: {error.strerror}") from None

    def _read_pipe(self, on_wait: Callable[[float], None]) -> Iterator[bytes]:
        blocks: queue.Queue[bytes | SidecarError | None] = queue.Queue(4)

        def read_into_queue() -> None:
            try:
                for block in self._read():
                    blocks.put(block)
                blocks.put(None)
            except SidecarError as error:
                blocks.put(error)

        threading.Thread(target=read_into_queue, daemon=True).start()
        waited = 0.0
        while True:
            began = time.monotonic()
            try:
                block = blocks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                block = b""
            waited += time.monotonic() - began
            if waited >= _IDLE_SECONDS:
                on_wait(waited)
                waited = 0.0
            if block is None:
                return
            if isinstance(block, SidecarError):
                raise block
            if block:
                yield block


def find_sources(paths: Iterable[str]) -> list[Source]:
    """A folder stands for the files in it and below it, in the order of their paths."""
    sources = []
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            sources.append(Source(path))
        elif files := sorted(_files_in(path)):
            sources += [Source(file, path) for file in files]
        else:
            raise SidecarError(f"{path}: the folder has no files")
    return sources


def _files_in(folder: str) -> Iterator[str]:
    """Skips hidden names, links to folders, and what is not a regular file, such as a pipe that would never end."""

    def refuse(error: OSError) -> None:
        raise SidecarError(f"{error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (os.path.join(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if os.path.isfile(path) and not _is_our_output(path))


def _is_our_output(path: str) -> bool:
    """`sidecar run logs > logs/out` must not read what it writes."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False
