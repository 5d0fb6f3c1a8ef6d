"""The marks by which shippers say that a line is only a part of a longer one."""

import itertools

from sidecar.chunk import Chunk, Record, both, either, pack, pack_text, write_flat
from sidecar.kernel import conventions

_MARKS = [(conventions.path_of(mark.field), mark) for mark in conventions.PART_MARKS]


def partial_lines(chunk: Chunk) -> bytes:
    """The mask of the lines that another part follows."""
    partial = bytes(len(chunk))
    for path, mark in _MARKS:
        if 1 in (marked := chunk.among(path, [pack(mark.value)])):
            if mark.longest:
                most_bytes = len(pack_text(bytes(mark.longest)))
                marked = both(marked, bytes(len(value or b"") <= most_bytes for value in chunk.read((b"log",))))
            partial = either(partial, marked)
    return partial


def mark_whole(records: list[Record], indexes: list[int]) -> None:
    """Take the partial mark off these records, or a later stage would join the next line to them."""
    for path, mark in _MARKS:
        mask = (chunk := Chunk([records[at] for at in indexes])).among(path, [pack(mark.value)])
        marked = chunk.take(mask)
        if mark.whole:
            marked = write_flat(marked, path, [pack(mark.whole)] * len(marked), marked)
        else:
            for name in (mark.field, *mark.others):
                marked = marked.remove(conventions.path_of(name))
        for at, record in zip(itertools.compress(indexes, mask), marked.records(), strict=True):
            records[at] = record
