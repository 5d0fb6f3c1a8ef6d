"""Remembers where the lines that `join` holds came from, so that `recall` knows a retried chunk's events again."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from sidecar.chunk import Chunk, Record
from sidecar.kernel.types import RELEASED
from sidecar.state.records import Place

_MOST_LINES = 4096  # past this the oldest is forgotten, and its event may be recalled twice


class Places:
    """A line is known by its original bytes, which a joined record keeps from its first line.

    Equal lines may swap places, but each place is given out once, so no record is taken for the copy of another.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._hashes: OrderedDict[int, int] = OrderedDict()  # by number, oldest first
        self._places: dict[int, dict[int, Place]] = {}  # by hash, and then by number

    def __len__(self) -> int:
        return len(self._hashes)

    def of(self, chunk: Chunk, chunk_key: bytes) -> list[Place | None]:
        """Each record's place. That of a released record is taken from those that were added."""
        return [
            self._take(record) if record.flags & RELEASED else (chunk_key, record.position) if chunk_key else None
            for record in chunk.records()
        ]

    def add(self, held: Chunk, places: Iterable[Place | None]) -> list[int]:
        """Returns the numbers to `forget` once these lines have been released."""
        numbers = []
        for record, place in zip(held.records(), places, strict=True):
            if place:
                numbers.append(number := next(self._numbers))
                self._hashes[number] = key = _hash(record)
                self._places.setdefault(key, {})[number] = place
        self.forget(list(itertools.islice(self._hashes, max(len(self) - _MOST_LINES, 0))))
        return numbers

    def _take(self, record: Record) -> Place | None:
        if not (places := self._places.get(_hash(record))):
            return None
        number, place = next(iter(places.items()))
        self.forget([number])
        return place

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (key := self._hashes.pop(number, None)) is not None:
                del self._places[key][number]
                if not self._places[key]:
                    del self._places[key]


def _hash(record: Record) -> int:
    return hash((record.source, record.origin.tag))
