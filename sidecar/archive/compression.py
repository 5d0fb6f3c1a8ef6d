"""Opens a file of lines that is plain, gzip or zstd."""

import gzip
import io
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Compression: TypeAlias = Literal["gzip", "zstd"] | None
ZstdError = zstd.ZstdError

_BY_SUFFIX: dict[str, Compression] = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame of data, or one to skip


def named_compression(path: Path) -> Compression:
    return _BY_SUFFIX.get(path.suffix.lower())


def compression_of(path: Path) -> Compression:
    """Goes by the file's name, or by its first bytes if the name does not say."""
    if named := named_compression(path):
        return named
    with path.open("rb") as file:
        start = file.read(4)
    return "gzip" if start.startswith(b"\x1f\x8b") else "zstd" if _ZSTD_START.match(start) else None


def open_text(path: Path) -> io.TextIOWrapper:
    method = compression_of(path) if path.stat().st_size else None
    file = gzip.GzipFile(path) if method == "gzip" else zstd.ZstdFile(path) if method else path.open("rb")
    return io.TextIOWrapper(file, encoding="utf-8")


def compressing(file: BinaryIO, method: Compression) -> AbstractContextManager[BinaryIO | io.BufferedIOBase]:
    if method == "zstd":
        return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return gzip.GzipFile("", "wb", 6, file, mtime=0) if method else nullcontext(file)
