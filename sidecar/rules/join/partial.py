"""The marks by which shippers say that a line is only a part of a longer one."""

import itertools

from sidecar.chunk import Chunk, Record, either, pack, write_flat
from sidecar.kernel import conventions

# Fluent Bit's `_p` comes from the parser that joins parts, which leaves `P` on the whole line, however long it is.
_MARKS = [(conventions.path_of(mark.field), mark) for mark in conventions.PART_MARKS if mark.field != "_p"]


def partial_lines(chunk: Chunk) -> bytes:
    """The mask of the lines that another part follows."""
    partial = bytes(len(chunk))
    for path, mark in _MARKS:
        partial = either(partial, chunk.among(path, [pack(mark.value)]))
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
