"""A run of records, and what can be done to all of them at once. A mask is `bytes`, one per record, 0 or 1."""

import itertools
from collections.abc import Sequence

from sidecar.kernel.python import paths, walk
from sidecar.kernel.python.canonical import canonical
from sidecar.kernel.python.masks import Pattern
from sidecar.kernel.python.times import field_time
from sidecar.kernel.types import EDITED, Origin, Path, Record


def _name(value: bytes | None) -> bytes:
    if value and walk.kind_of(value) == walk.INT:
        return str(walk.number(value)).encode()
    return walk.text(value) or b""


class Chunk:
    """Immutable. It may keep the whole of the buffer it was read from alive; `records()` are copies."""

    def __init__(self, records: Sequence[Record] = ()) -> None:
        self._records = list(records)

    def __len__(self) -> int:
        return len(self._records)

    @staticmethod
    def merge(chunks: Sequence["Chunk"]) -> "Chunk":
        """All their records, by position. Equal positions stay in the order given."""
        return Chunk(sorted((r for chunk in chunks for r in chunk._records), key=lambda record: record.position))

    def records(self) -> list[Record]:
        return list(self._records)

    def record(self, index: int) -> Record:
        return self._records[index]

    def times(self) -> list[int | None]:
        return [record.time_ns for record in self._records]

    def size(self, mask: bytes | None = None) -> int:
        """The bytes that the records took on arrival; for an edited one, the bytes of its body."""
        records = self._records if mask is None else self.take(mask)._records
        return sum(len(record.body if record.flags & EDITED else record.source) for record in records)

    def take(self, mask: bytes) -> "Chunk":
        return Chunk([record for record, wanted in zip(self._records, mask, strict=True) if wanted])

    def slice(self, start: int, stop: int) -> "Chunk":
        return Chunk(self._records[start:stop])

    def split(self, path: Path) -> list[tuple[bytes, "Chunk"]]:
        """The records by the string or integer at `path`, in the order first seen. Any other value is named b""."""
        parts: dict[bytes, list[Record]] = {}
        for record in self._records:
            parts.setdefault(_name(paths.read(record, path)), []).append(record)
        return [(name, Chunk(records)) for name, records in parts.items()]

    def runs(self) -> list[tuple[Origin, bytes]]:
        """For each run of records with equal origins, their sources end to end."""
        runs = itertools.groupby(self._records, lambda record: record.origin)
        return [(origin, b"".join(record.source for record in run)) for origin, run in runs]

    def flagged(self, flags: int) -> bytes:
        """The mask of records with any of these flags."""
        return bytes(bool(record.flags & flags) for record in self._records)

    def present(self, path: Path) -> bytes:
        return bytes(value is not None for value in self.read(path))

    def among(self, path: Path, values: Sequence[bytes]) -> bytes:
        """The mask of records whose value equals one of these, as keys are equal."""
        wanted = set(map(canonical, values))
        return bytes(value is not None and canonical(value) in wanted for value in self.read(path))

    def matching(self, path: Path, pattern: Pattern) -> bytes:
        """The mask of records whose value is a string in which the pattern is found."""
        return bytes((text := walk.text(value)) is not None and pattern.found_in(text) for value in self.read(path))

    def read(self, path: Path) -> list[bytes | None]:
        """Each record's value at `path`, as msgpack; None where it has none."""
        return [paths.read(record, path) for record in self._records]

    def write(self, path: Path, values: Sequence[bytes | None]) -> tuple["Chunk", int]:
        """Set `path` in each record whose value is not None. Also counts those left as they were for want of a way."""
        pairs = zip(self._records, values, strict=True)
        edited = [record if value is None else paths.edit(record, path, value) for record, value in pairs]
        return Chunk([new or old for new, old in zip(edited, self._records, strict=True)]), edited.count(None)

    def remove(self, path: Path) -> "Chunk":
        return Chunk([paths.edit(record, path, None) or record for record in self._records])

    def timed(self, path: Path) -> tuple["Chunk", int]:
        """Take each record's time from `path`. Also counts the logs that keep their old time for want of one."""
        records, untimed = [], 0
        for record, value in zip(self._records, self.read(path), strict=True):
            time_ns = None if value is None else field_time(value)
            untimed += time_ns is None and bool(record.body)
            records.append(record if time_ns is None else record._replace(time_ns=time_ns))
        return Chunk(records), untimed
