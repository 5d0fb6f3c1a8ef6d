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


def too_large(max_bytes: int) -> LimitError:
    return LimitError(f"larger than limits.chunk_size ({max_bytes} bytes)")


def method_of(data: bytes) -> str | None:
    """The compression that `data` starts like. No message of the protocols here starts so when it is plain."""
    return next((method for magic, method in _MAGIC.items() if data.startswith(magic)), None)


def inflate(data: bytes, method: str, max_bytes: int) -> bytes:
    """Several gzip members or zstd frames may follow one another."""
    try:
        if method == "deflate":
            inflater = zlib.decompressobj()
            plain = inflater.decompress(data, max_bytes + 1)
            if len(plain) <= max_bytes and not inflater.eof:
                raise EOFError
        else:
            with gzip.open(io.BytesIO(data)) if method == "gzip" else zstd.open(io.BytesIO(data)) as stream:
                plain = stream.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise PeerError(f"the {method} data is damaged or cut short") from None
    if len(plain) > max_bytes:
        raise LimitError(f"it inflates past limits.chunk_size ({max_bytes} bytes)")
    return plain


def deflate(data: bytes, method: str) -> bytes:
    return gzip.compress(data, compresslevel=1, mtime=0) if method == "gzip" else zstd.compress(data, level=1)
