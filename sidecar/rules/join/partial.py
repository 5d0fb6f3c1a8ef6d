"""The marks by which shippers say that a line is only a part of a longer one."""

import functools
import itertools

from sidecar.chunk import Chunk, Record, both, either, pack, pack_text, write_flat
from sidecar.kernel.types import Path

_MAX_PART_BYTES = len(pack_text(bytes(16 << 10)))  # containerd splits lines at 16 KiB; this is that text as msgpack

# How shippers mark a partial line: the field, its value, and its value on a whole line (None if it is absent there).
_PARTIAL_MARKS: tuple[tuple[Path, bytes, bytes | None], ...] = (
    ((b"_p",), pack("P"), pack("F")),
    ((b"logtag",), pack("P"), pack("F")),
    ((b"attributes", b"logtag"), pack("P"), pack("F")),
    ((b"_partial",), pack(True), None),
)


def partial_lines(chunk: Chunk) -> bytes:
    """The mask of partial lines.

    Fluent Bit's own `cri` parser leaves `_p: P` on a line that it has put together. Such a line is longer than a part.
    """
    fluent_bit, *others = (chunk.among(path, [partial]) for path, partial, _ in _PARTIAL_MARKS)
    if 1 in fluent_bit:
        fluent_bit = both(fluent_bit, bytes(len(value or b"") <= _MAX_PART_BYTES for value in chunk.read((b"log",))))
    return functools.reduce(either, others, fluent_bit)


def mark_whole(records: list[Record], indexes: list[int]) -> None:
    """Take the partial mark off these records, or a later stage would join the next line to them."""
    for path, partial, whole in _PARTIAL_MARKS:
        mask = (chunk := Chunk([records[at] for at in indexes])).among(path, [partial])
        marked = chunk.take(mask)
        marked = marked.remove(path) if whole is None else write_flat(marked, path, [whole] * len(marked), marked)
        for at, record in zip(itertools.compress(indexes, mask), marked.records(), strict=True):
            records[at] = record
