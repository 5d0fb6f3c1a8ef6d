"""A segment is a series of blocks. Each is a header, in a frame that zstd tools skip, and a zstd frame of batches."""

import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from sidecar.errors import SidecarError
from sidecar.state.retained.batches import PackedBatch

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1
_MAGIC = 0x184D2A50
_FIELDS, _CHECKSUM = struct.Struct("<IIIIIQqq"), struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
_ARRAY = struct.Struct(">BI")
_BLOCK_BYTES = 1 << 20  # before compression
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: 1}


class Unreadable(SidecarError):
    """Part of a segment cannot be read. The message continues the segment's name."""


class Block(NamedTuple):
    """A finished segment ends with a block that has no data, and that describes the whole segment."""

    records: int
    first_ns: int
    last_ns: int
    plain_bytes: int = 0
    data: bytes = b""

    def packed(self) -> bytes:
        sizes = len(self.data), self.plain_bytes
        fields = _FIELDS.pack(_MAGIC, _HEADER_BYTES - 8, FORMAT, *sizes, self.records, self.first_ns, self.last_ns)
        return b"".join([fields, _CHECKSUM.pack(zlib.crc32(fields)), self.data])

    def plain(self) -> bytes:
        """A msgpack array of batches."""
        try:
            return zstd.decompress(self.data)
        except zstd.ZstdError:
            raise Unreadable(f"has a damaged block of {self.records:,} records") from None


def spanning(parts: Sequence[Block | PackedBatch]) -> Block:
    first_ns, last_ns = min(part.first_ns for part in parts), max(part.last_ns for part in parts)
    return Block(sum(part.records for part in parts), first_ns, last_ns)


def _block(parts: Sequence[Block | PackedBatch], batches: int, items: Iterable[bytes]) -> Block:
    plain = b"".join([_ARRAY.pack(0xDD, batches), *items])
    return spanning(parts)._replace(plain_bytes=len(plain), data=zstd.compress(plain, options=_OPTIONS))


def blocks_of(batches: Sequence[PackedBatch]) -> Iterator[Block]:
    start = size_bytes = 0
    for stop, batch in enumerate(batches, 1):
        size_bytes += len(batch.data)
        if size_bytes >= _BLOCK_BYTES or stop == len(batches):
            yield _block(batches[start:stop], stop - start, (each.data for each in batches[start:stop]))
            start, size_bytes = stop, 0


def merged(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small blocks, since each commit writes one, and a few records alone compress badly."""
    small: list[Block] = []
    size_bytes = 0
    for block in blocks:
        is_small = block.plain_bytes < _BLOCK_BYTES // 8
        if small and (not is_small or size_bytes >= _BLOCK_BYTES):
            yield _joined(small)
            small, size_bytes = [], 0
        if is_small:
            small.append(block)
            size_bytes += block.plain_bytes
        else:
            yield block
    if small:
        yield _joined(small)


def _joined(blocks: list[Block]) -> Block:
    plains = [block.plain() for block in blocks]
    batches = sum(_ARRAY.unpack_from(plain)[1] for plain in plains)
    return _block(blocks, batches, (plain[_ARRAY.size :] for plain in plains))


def read_blocks(file: IO[bytes], is_finished: bool) -> Iterator[Block]:
    """An open segment may end in the middle of a block, or in zeros. Nobody was told that such a block was stored."""
    at = records = 0
    while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
        magic, _, version, size_bytes, plain_bytes, count, first_ns, last_ns = _FIELDS.unpack_from(header)
        if magic != _MAGIC or zlib.crc32(header[: _FIELDS.size]) != _CHECKSUM.unpack_from(header, _FIELDS.size)[0]:
            if is_finished or (header + file.read()).strip(b"\0"):
                raise Unreadable(f"is damaged from byte {at:,} on")
            return
        if version != FORMAT:
            raise Unreadable(f"has format {version}, which needs a newer release")
        if not size_bytes:
            if count != records:
                raise Unreadable(f"has {records:,} of its {count:,} records")
            return
        if len(data := file.read(size_bytes)) < size_bytes:
            break
        if not is_finished and data.endswith(bytes(8)) and not file.read().strip(b"\0"):
            return
        at, records = at + _HEADER_BYTES + size_bytes, records + count
        yield Block(count, first_ns, last_ns, plain_bytes, data)
    if is_finished:
        raise Unreadable(f"is cut short at byte {at:,}")
