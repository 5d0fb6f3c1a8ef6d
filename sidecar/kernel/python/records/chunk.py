"""A batch of records, and the operations on a whole batch. A mask is `bytes`, one per record, 0 or 1."""

import itertools
from collections.abc import Sequence

from sidecar.errors import LimitError
from sidecar.kernel.python.text.canonical import canonical
from sidecar.kernel.python.text.masks import Pattern
from sidecar.kernel.python.text.search import contains
from sidecar.kernel.python.values import numbers, paths, walk
from sidecar.kernel.python.values.embedded import fields_in, merged
from sidecar.kernel.python.values.times import field_time
from sidecar.kernel.types import EDITED, RELEASED, Bounds, Origin, Path, Record

KIND_INDEXES = (1, 2, 3, 3, 4, 5, 6, 7, 8)  # for each of `walk`'s kinds, its index in `KINDS`


def _name(value: bytes | None) -> bytes:
    if value and walk.kind_of(value) == walk.INT:
        return str(walk.number(value)).encode()
    return walk.text(value) or b""


def _fits(record: Record, path: Path, value: bytes, bounds: Bounds) -> bool:
    try:
        walk.skip_within(value, 0, max(bounds.depth - len(path), 0))
    except LimitError:
        return False
    return len(record.body) + len(record.origin.context) + len(value) <= bounds.size_bytes


class Chunk:
    """A chunk is immutable, and may keep its whole input buffer in memory. `records()` returns copies."""

    def __init__(self, records: Sequence[Record] = ()) -> None:
        self._records, self._sizes = list(records), list[int]()

    def __len__(self) -> int:
        return len(self._records)

    @staticmethod
    def merge(chunks: Sequence["Chunk"]) -> "Chunk":
        """Combine the chunks, sorted by position. Records with equal positions keep their order."""
        return Chunk(sorted((r for chunk in chunks for r in chunk._records), key=lambda record: record.position))

    def records(self) -> list[Record]:
        return list(self._records)

    def record(self, index: int) -> Record:
        return self._records[index]

    def text(self, index: int, path: Path) -> bytes | None:
        """The bytes of one record's string or binary at `path`; None if it has neither there."""
        value = paths.read(self._records[index], path)
        return walk.payload(value) if value and walk.kind_of(value) in (walk.STR, walk.BIN) else None

    def times(self) -> list[int | None]:
        return [record.time_ns for record in self._records]

    def size(self, mask: bytes | None = None) -> int:
        """Return the records' size as they arrived. An edited record counts as the size of its body."""
        self._sizes = self._sizes or [len(r.body if r.flags & EDITED else r.source) for r in self._records]
        if mask is not None and len(mask) != len(self):
            raise ValueError("the mask must have one byte for each record")
        return sum(self._sizes if mask is None else itertools.compress(self._sizes, mask))

    def take(self, mask: bytes) -> "Chunk":
        return Chunk([record for record, wanted in zip(self._records, mask, strict=True) if wanted])

    def take_with(self, mask: bytes, released: Sequence[tuple["Chunk", Sequence[int]]]) -> "Chunk":
        """As `take`, and put each record of the `released` chunks before the record at its index.

        It is flagged RELEASED, and takes that record's position, or 0 if there is none. Positions alone cannot give
        this order, because the records that an earlier rule released share theirs.
        """
        placed = []
        for chunk, indexes in released:
            for record, index in zip(chunk._records, indexes, strict=True):
                position = self._records[index].position if index < len(self) else 0
                placed.append((index, record._replace(position=position, flags=record.flags | RELEASED)))
        placed += (pair for pair, wanted in zip(enumerate(self._records), mask, strict=True) if wanted)
        return Chunk([record for _, record in sorted(placed, key=lambda pair: pair[0])])

    def largest(self) -> tuple[int, int]:
        """The size of the largest body, and the most `memory_bytes` that any one record has."""
        body_bytes = max((len(record.body) for record in self._records), default=0)
        return body_bytes, max((record.memory_bytes for record in self._records), default=0)

    def slice(self, start: int, stop: int) -> "Chunk":
        return Chunk(self._records[start:stop])

    def split(self, path: Path) -> list[tuple[bytes, "Chunk"]]:
        """Group the records by the string or integer at `path`, in order of appearance. Others get an empty name."""
        parts: dict[bytes, list[Record]] = {}
        for record, text in zip(self._records, paths.decode_texts(self._records, path), strict=True):
            parts.setdefault(text or _name(paths.read(record, path)), []).append(record)
        return [(name, Chunk(records)) for name, records in parts.items()]

    def runs(self) -> list[tuple[Origin, bytes]]:
        """For each run of records with equal origins, their sources end to end."""
        runs = itertools.groupby(self._records, lambda record: record.origin)
        return [(origin, b"".join(record.source for record in run)) for origin, run in runs]

    def flagged(self, flags: int) -> bytes:
        """The mask of records with any of these flags."""
        return bytes([record.flags & flags != 0 for record in self._records])

    def positions(self, mask: bytes) -> tuple[int, bytes]:
        """The positions in the mask, but not of released records: the least, and a bit for each from there."""
        own = [record.position for record in self.take(mask).records() if not record.flags & RELEASED]
        least = min(own, default=0)
        bits = bytearray((max(own) - least) // 8 + 1 if own else 0)
        for position in own:
            bits[(position - least) // 8] |= 1 << (position - least) % 8
        return least, bytes(bits)

    def flag(self, mask: bytes, flags: int) -> "Chunk":
        """Add these flags to the records in the mask."""
        pairs = zip(self._records, mask, strict=True)
        return Chunk([record._replace(flags=record.flags | flags) if wanted else record for record, wanted in pairs])

    def mentions(self, text: bytes) -> bool:
        """Whether these bytes are anywhere in a body or a context. If not, no field has them in its name."""
        return any(text in record.body or text in record.origin.context for record in self.records())

    def present(self, path: Path) -> bytes:
        return bytes(value is not None for value in self.read(path))

    def among(self, path: Path, values: Sequence[bytes]) -> bytes:
        """Return the mask of records whose value equals one of these. Values are compared as keys are."""
        wanted = set(map(canonical, values))
        return bytes(value is not None and canonical(value) in wanted for value in self.read(path))

    def matching(self, path: Path, pattern: Pattern) -> bytes:
        """The mask of records whose value is a string in which the pattern is found."""
        found = zip(self._records, paths.decode_texts(self._records, path), strict=True)
        texts = (text or walk.text(paths.read(record, path)) for record, text in found)
        return bytes(text is not None and pattern.found_in(text) for text in texts)

    def compare(self, path: Path, bound: bytes) -> bytes:
        """For each record, whether its number, or the one in its string, is BELOW, EQUAL to or ABOVE `bound`."""
        right = numbers.amount(bound)
        return bytes(numbers.order(numbers.amount(value), right) for value in self.read(path))

    def kinds(self, path: Path) -> bytes:
        """For each record, the index in `KINDS` of its value's type."""
        return bytes(KIND_INDEXES[walk.kind_of(value)] if value else 0 for value in self.read(path))

    def inside(self, path: Path, with_own: bool = False) -> "Chunk":
        """For each record, one with only its tag and the fields of the JSON object or the logfmt at `path`.

        With `with_own`, it also has the record's own fields, unless one of those hides them.
        """
        views = []
        for record, value in zip(self._records, self.read(path), strict=True):
            body = merged(record.body, fields_in(value)) if with_own else fields_in(value)
            views.append(Record(body, origin=Origin(record.origin.tag)))
        return Chunk(views)

    def containing(self, pattern: Pattern) -> bytes:
        """The mask of records in whose body the pattern is found in any one value, at any depth. Keys do not count.

        Strings and binary are searched as they are, and numbers and booleans as JSON prints them. Nil, NaN, infinity
        and typed timestamps never match.
        """
        return bytes(contains(record.body, pattern) for record in self._records)

    def read(self, path: Path) -> list[bytes | None]:
        """Each record's value at `path`, as msgpack; None where it has none."""
        return [paths.read(record, path) for record in self._records]

    def flat_paths(self, path: Path) -> list[tuple[Path, bytes]]:
        """Each spelling of `path` with flat keys that it finds, and the mask of the records in which it does."""
        found = [paths.locate(record, path) for record in self._records]
        return [(flat, bytes(each == flat for each in found)) for flat in dict.fromkeys(found) if flat != path]

    def write(self, path: Path, values: Sequence[bytes | None]) -> tuple["Chunk", int]:
        """Set `path` in each record whose value is not None. Also count the records where it could not be set."""
        pairs = zip(self._records, values, strict=True)
        edited = [record if value is None else paths.edit(record, path, value) for record, value in pairs]
        return Chunk([new or old for new, old in zip(edited, self._records, strict=True)]), edited.count(None)

    def copy(self, source: Path, target: Path, bounds: Bounds) -> tuple["Chunk", int]:
        """Set `target` in each record that has `source`. Also count those where it could not be set within bounds.

        In those, an old value becomes nil, since it was meant to be hidden.
        """
        records, failed = [], 0
        for record, value in zip(self._records, self.read(source), strict=True):
            edited = None
            if value is not None and _fits(record, target, value, bounds):
                edited = paths.edit(record, target, value)
            if value is not None and edited is None:
                failed += 1
                if paths.read(record, target) is not None:
                    edited = paths.edit(record, target, b"\xc0")
            records.append(edited or record)
        return Chunk(records), failed

    def remove(self, path: Path) -> "Chunk":
        return Chunk([paths.edit(record, path, None) or record for record in self._records])

    def with_times(self, times: Sequence[int | None]) -> "Chunk":
        return Chunk([record._replace(time_ns=time_ns) for record, time_ns in zip(self._records, times, strict=True)])

    def timed(self, path: Path) -> tuple["Chunk", int]:
        """Take each record's time from `path`. Also count the logs with no time there, which keep their own."""
        records, untimed = [], 0
        for record, value in zip(self._records, self.read(path), strict=True):
            time_ns = None if value is None else field_time(value)
            untimed += time_ns is None and bool(record.body)
            records.append(record if time_ns is None else record._replace(time_ns=time_ns))
        return Chunk(records), untimed
