"""Opens a file of lines that is plain, gzip or zstd."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Compression: TypeAlias = Literal["gzip", "zstd"] | None
DAMAGED_STREAM = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)

_BY_SUFFIX: dict[str, Compression] = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame of data, or one to skip


def named_compression(path: Path) -> Compression:
    return _BY_SUFFIX.get(path.suffix.lower())


def compression_in(file: io.BufferedReader) -> Compression:
    """Goes by the file's first bytes, of which a pipe may have only one so far."""
    start = file.peek(4)
    if start[:2] in (b"\x1f\x8b", b"\x1f"):
        return "gzip"
    return "zstd" if _ZSTD_START.match(start) else None


def compression_of(path: Path) -> Compression:
    """Goes by the file's name, or by its first bytes if the name does not say."""
    with path.open("rb") as file:
        return named_compression(path) or compression_in(file)


def decompressing(file: io.BufferedReader, method: Compression) -> io.BufferedIOBase:
    if method == "zstd":
        return zstd.ZstdFile(_UnbufferedReader(file))
    return gzip.GzipFile(fileobj=_UnbufferedReader(file)) if method else file


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    method = compression_of(path) if path.stat().st_size else None
    with path.open("rb") as file:
        yield io.TextIOWrapper(cast(BinaryIO, decompressing(file, method)), "utf-8", errors)


def compressing(file: BinaryIO, method: Compression) -> AbstractContextManager[BinaryIO | io.BufferedIOBase]:
    if method == "zstd":
        return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return gzip.GzipFile("", "wb", 6, file, mtime=0) if method else nullcontext(file)


class _UnbufferedReader(io.RawIOBase):
    """Gives a decompressor what a pipe has now, where a buffered file would wait for more."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        return self._file.read1(size)
