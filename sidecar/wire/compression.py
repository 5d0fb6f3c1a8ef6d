"""Compresses and decompresses data, with a limit on the decompressed size."""

import gzip
import io
import mmap
import sys
import zlib
from collections.abc import Callable
from typing import Any

import cramjam

from sidecar.errors import LimitError, PeerError
from sidecar.options.values import Size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x78": "deflate"}
METHODS = ("gzip", "zstd", "deflate", "zlib", "snappy", "x-snappy-framed", "lz4")  # as Content-Encoding names them
_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
# The bytes after a gzip member are copied, so large steps would take quadratic time on many members.
_STEP_BYTES = 8192


def too_large(max_bytes: int) -> LimitError:
    return LimitError(f"larger than limits.chunk_size ({Size(max_bytes)})")


def _inflates_too_far(max_bytes: int) -> LimitError:
    return LimitError(f"it inflates past limits.chunk_size ({Size(max_bytes)})")


def method_of(data: bytes) -> str | None:
    """Recognises compressed data by its first bytes. No uncompressed message of our protocols starts with them."""
    return next((method for magic, method in _MAGIC.items() if data.startswith(magic)), None)


def inflate(data: bytes, method: str, max_bytes: int) -> bytes:
    """Several members or frames may follow one another.

    The Collector's `snappy` is one bare block, but its older versions sent a framed stream under that name.
    """
    if not data:
        return b""
    try:
        if method == "snappy" and not data.startswith(_SNAPPY_STREAM):
            if cramjam.snappy.decompress_raw_len(data) > max_bytes:
                raise _inflates_too_far(max_bytes)
            return _inflate_into(cramjam.snappy.decompress_raw_into, data, max_bytes)
        if method in ("snappy", "x-snappy-framed"):
            return _inflate_into(cramjam.snappy.decompress_into, data, max_bytes)
        if method == "lz4":
            return _inflate_into(cramjam.lz4.decompress_into, data, max_bytes)
        return _inflate_in_steps(data, method, max_bytes)
    except (EOFError, zlib.error, zstd.ZstdError, cramjam.DecompressionError):
        raise PeerError(f"the {method} data is damaged or cut short") from None


def _inflate_in_steps(data: bytes, method: str, max_bytes: int) -> bytes:
    plain, unread = io.BytesIO(), memoryview(data)
    while unread:
        inflater = zstd.ZstdDecompressor() if method == "zstd" else zlib.decompressobj(_WINDOW_BITS[method])
        while not inflater.eof:
            if not (step := unread[:_STEP_BYTES]):
                raise EOFError
            plain.write(inflater.decompress(step, max_bytes + 1 - plain.tell()))
            if plain.tell() > max_bytes:
                raise _inflates_too_far(max_bytes)
            unread = unread[len(step) - len(inflater.unused_data) :]
    return plain.getvalue()


def _inflate_into(decompress: Callable[[Any, Any], int], data: bytes, max_bytes: int) -> bytes:
    """Decompresses into a buffer of `max_bytes`, which enforces the limit. Only the written pages use memory."""
    with mmap.mmap(-1, max_bytes, flags=mmap.MAP_PRIVATE) as buffer:
        try:
            return buffer[: decompress(data, buffer)]
        except cramjam.DecompressionError as error:
            if "failed to write whole buffer" in str(error):
                raise _inflates_too_far(max_bytes) from None
            raise


def deflate(data: bytes, method: str) -> bytes:
    return gzip.compress(data, compresslevel=1, mtime=0) if method == "gzip" else zstd.compress(data, level=1)
