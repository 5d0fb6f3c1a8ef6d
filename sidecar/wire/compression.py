"""Compression, with a bound on what it may inflate to."""

import gzip
import io
import sys
import zlib

from sidecar.errors import LimitError, PeerError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x78": "deflate"}
METHODS = tuple(_MAGIC.values())
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_STEP_BYTES = 8192  # what follows a member's end is copied, so a long step would make many members quadratic


def too_large(max_bytes: int) -> LimitError:
    return LimitError(f"larger than limits.chunk_size ({max_bytes} bytes)")


def method_of(data: bytes) -> str | None:
    """The compression that `data` starts like. No message of the protocols here starts so when it is plain."""
    return next((method for magic, method in _MAGIC.items() if data.startswith(magic)), None)


def inflate(data: bytes, method: str, max_bytes: int) -> bytes:
    """Several gzip members or zstd frames may follow one another."""
    plain, view, at = io.BytesIO(), memoryview(data), 0
    try:
        while at < len(data):
            inflater = zstd.ZstdDecompressor() if method == "zstd" else zlib.decompressobj(_WINDOW_BITS[method])
            while not inflater.eof:
                if not (step := view[at : at + _STEP_BYTES]):
                    raise EOFError
                plain.write(inflater.decompress(step, max_bytes + 1 - plain.tell()))
                if plain.tell() > max_bytes:
                    raise LimitError(f"it inflates past limits.chunk_size ({max_bytes} bytes)")
                at += len(step) - len(inflater.unused_data)
    except (EOFError, zlib.error, zstd.ZstdError):
        raise PeerError(f"the {method} data is damaged or cut short") from None
    return plain.getvalue()


def deflate(data: bytes, method: str) -> bytes:
    return gzip.compress(data, compresslevel=1, mtime=0) if method == "gzip" else zstd.compress(data, level=1)
