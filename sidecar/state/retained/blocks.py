"""A segment is a series of blocks. Each is a header, in a frame that zstd tools skip, and a zstd frame of batches.

A block has one tenant's records, and a finished segment ends with an index of its blocks.
"""

import io
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import msgspec
import xxhash

from sidecar.errors import SidecarError
from sidecar.state.retained.batches import PackedBatch
from sidecar.state.retained.segments import Segment

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 2
_MAGIC, _INDEX_MAGIC = 0x184D2A50, 0x184D2A51
_FIELDS, _CHECKSUM = struct.Struct("<IIIIIQqq"), struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
_PAIR = struct.Struct("<II")
_LONGEST_TENANT = 1 << 20
_ARRAY = struct.Struct(">BI")
_BLOCK_BYTES = 1 << 20  # before compression
_SMALL_BYTES = _BLOCK_BYTES // 8  # a smaller block waits in the journal uncompressed, until it is joined to others
_RAW_FRAME = struct.Struct("<IBI")
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: 1}


class Unreadable(SidecarError):
    """Part of a segment cannot be read. The message continues the segment's name."""


class Block(NamedTuple):
    records: int
    first_ns: int
    last_ns: int
    plain_bytes: int = 0
    data: bytes = b""
    tenant: str = ""  # format 1 does not say

    def packed(self) -> bytes:
        tenant = self.tenant.encode()
        fields = _FIELDS.pack(
            _MAGIC, _HEADER_BYTES - 8 + len(tenant), FORMAT, len(self.data), self.plain_bytes, *self[:3]
        )
        return b"".join([fields, _CHECKSUM.pack(zlib.crc32(fields + tenant)), tenant, self.data])

    def plain(self) -> bytes:
        """A msgpack array of batches."""
        try:
            return zstd.decompress(self.data)
        except zstd.ZstdError:
            raise Unreadable(f"has a damaged block of {self.records:,} records") from None


class Entry(NamedTuple):
    """A block, as the index describes it."""

    tenant: str
    offset: int
    size_bytes: int
    records: int
    first_ns: int
    last_ns: int


def spanning(parts: Sequence[Block | PackedBatch]) -> Block:
    records, first_ns, last_ns = 0, parts[0].first_ns, parts[0].last_ns
    for part in parts:
        records, first_ns, last_ns = records + part.records, min(first_ns, part.first_ns), max(last_ns, part.last_ns)
    return Block(records, first_ns, last_ns)


def _raw_frame(plain: bytes) -> bytes:
    """A zstd frame of one uncompressed block, with its size and a checksum, as RFC 8878 lays it out."""
    head = _RAW_FRAME.pack(0xFD2FB528, 0b1010_0100, len(plain)) + (len(plain) << 3 | 1).to_bytes(3, "little")
    return b"".join([head, plain, _CHECKSUM.pack(xxhash.xxh64_intdigest(plain) & 0xFFFFFFFF)])


def blocks_of(tenant: str, batches: Sequence[PackedBatch]) -> Iterator[Block]:
    start = size_bytes = 0
    for stop, batch in enumerate(batches, 1):
        size_bytes += len(batch.data)
        if size_bytes >= _BLOCK_BYTES or stop == len(batches):
            plain = b"".join([_ARRAY.pack(0xDD, stop - start), *(each.data for each in batches[start:stop])])
            data = _raw_frame(plain) if len(plain) < _SMALL_BYTES else zstd.compress(plain, options=_OPTIONS)
            yield Block(*spanning(batches[start:stop])[:3], len(plain), data, tenant)
            start, size_bytes = stop, 0


def merged(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join one tenant's small blocks, since each commit writes one, and a few records alone compress badly."""
    small: list[Block] = []
    size_bytes = 0
    for block in blocks:
        is_small = block.plain_bytes < _SMALL_BYTES
        if small and (not is_small or size_bytes >= _BLOCK_BYTES):
            yield from _joined(small)
            small, size_bytes = [], 0
        if is_small:
            small.append(block)
            size_bytes += block.plain_bytes
        else:
            yield block
    if small:
        yield from _joined(small)


def _joined(blocks: list[Block]) -> list[Block]:
    try:
        plains = [block.plain() for block in blocks]
    except Unreadable:  # they stay as they are, and a query reports the damaged one
        return blocks
    count = sum(_ARRAY.unpack_from(plain)[1] for plain in plains)
    plain = b"".join([_ARRAY.pack(0xDD, count), *(memoryview(each)[_ARRAY.size :] for each in plains)])
    return [Block(*spanning(blocks)[:3], len(plain), zstd.compress(plain, options=_OPTIONS), blocks[0].tenant)]


def write_segment(file: IO[bytes], blocks: Iterable[Block]) -> None:
    entries = []
    for block in blocks:
        offset = file.tell()
        entries.append(Entry(block.tenant, offset, file.write(block.packed()), *block[:3]))
    index = msgspec.msgpack.encode(entries)
    file.write(_PAIR.pack(_INDEX_MAGIC, len(index) + _PAIR.size) + index + _PAIR.pack(len(index), zlib.crc32(index)))


def read_index(file: IO[bytes]) -> list[Entry]:
    end = file.seek(0, io.SEEK_END) - _PAIR.size
    if end > 0:
        file.seek(end)
        size_bytes, checksum = _PAIR.unpack(file.read(_PAIR.size))
        if 0 < size_bytes <= end:
            file.seek(end - size_bytes)
            if zlib.crc32(index := file.read(size_bytes)) == checksum:
                return msgspec.msgpack.decode(index, type=list[Entry])
    raise Unreadable("has no index, so it is damaged or cut short")


def read_segment(
    file: IO[bytes], segment: Segment, wanted: Callable[[Entry], bool] = lambda entry: True
) -> Iterator[Block]:
    """Yields all that it can read before it raises Unreadable. Where there is no index, `wanted` is not asked."""
    if segment.tenant_folder or not segment.is_finished:
        yield from read_blocks(file, segment.is_finished)
        return
    try:
        entries = read_index(file)
    except Unreadable:
        file.seek(0)
        yield from read_blocks(file, is_finished=False)
        raise
    damage = None
    for entry in filter(wanted, entries):
        file.seek(entry.offset)
        try:
            yield next(read_blocks(io.BytesIO(file.read(entry.size_bytes)), is_finished=True))
        except Unreadable:
            damage = Unreadable(f"has a damaged block of {entry.records:,} records")
    if damage:
        raise damage


def read_blocks(file: IO[bytes], is_finished: bool) -> Iterator[Block]:
    """An open segment may end in the middle of a block, or in zeros. Nobody was told that such a block was stored.

    In format 1, a finished segment ends with a block that has no data, and that counts all its records.
    """
    records = 0
    while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
        at = file.tell() - _HEADER_BYTES
        magic, length, version, size_bytes, plain_bytes, count, first_ns, last_ns = _FIELDS.unpack_from(header)
        tenant_bytes = min(max(length + 8 - _HEADER_BYTES, 0), _LONGEST_TENANT) if magic == _MAGIC else 0
        if len(tenant := file.read(tenant_bytes)) < tenant_bytes and not is_finished:
            return
        checksum = zlib.crc32(header[: _FIELDS.size] + tenant)
        if magic != _MAGIC or checksum != _CHECKSUM.unpack_from(header, _FIELDS.size)[0]:
            if is_finished or ((header + tenant)[-1:] + file.read()).strip(b"\0"):
                raise Unreadable(f"is damaged from byte {at:,} on")
            return
        if version > FORMAT:
            raise Unreadable(f"has format {version}, which needs a newer release")
        if not size_bytes:
            if count != records:
                raise Unreadable(f"has {records:,} of its {count:,} records")
            return
        if len(data := file.read(size_bytes)) < size_bytes:
            break
        if not is_finished and data.endswith(bytes(8)) and not file.read().strip(b"\0"):
            return
        records += count
        yield Block(count, first_ns, last_ns, plain_bytes, data, tenant.decode())
    if is_finished:
        raise Unreadable(f"is cut short at byte {file.tell():,}")
