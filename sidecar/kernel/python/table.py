"""The table of keys that a `deduplicate` rule has seen."""

import itertools
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgpack

from sidecar.kernel.python.chunk import Chunk
from sidecar.kernel.python.paths import edit
from sidecar.kernel.python.times import SECOND, rfc3339
from sidecar.kernel.types import DIGEST_BYTES, DROPPED, HELD, KEPT, NO_DIGEST, OPENED, RELEASED, Path, Record, TableSpec

_SAVED = struct.Struct("<16sqqQQ")  # digest, opened, last time, records since last seen, copies
_ENTRY_BYTES, _AGE_BYTES, _HELD_BYTES = 440, 140, 300  # what CPython really takes, with its dicts at their emptiest


@dataclass(slots=True)
class _Entry:
    copies: int
    opened: int  # on the rule's clock, as `last_time` is
    born: int  # by arrival, as `touched` is
    last_time: int = 0
    last_position: int = 0
    touched: int = 0
    held: Record | None = None
    held_time: int = 0


def _held_bytes(record: Record) -> int:
    return _HELD_BYTES + len(record.body) + len(record.source) + sum(map(len, record.origin))


def _keyed(chunk: Chunk, digests: bytes) -> Iterator[tuple[Record, bytes]]:
    cut = (digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES))
    return zip(chunk.records(), cut, strict=True)


class Table:
    """Under `summary` it holds each key's first dropped copy, under `interval` its first copy, until the entry ends.

    Every method that can end entries returns the records they held, stamped with their counts.
    """

    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        self._holds = spec.summary or spec.interval_ns > 0
        self._live: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently seen first
        self._owing: OrderedDict[bytes, _Entry] = OrderedDict()  # expired, but with a count for the next copy to carry
        self._by_age: OrderedDict[bytes, _Entry] = OrderedDict()  # only if it holds records
        self._position = 0
        self._held_bytes = self._released_bytes = 0
        self.held = 0  # records held now
        self.evictions = 0  # keys ever forgotten for want of room
        self.errors = 0  # counts or times that could never be written into their record

    def __len__(self) -> int:
        return len(self._live) + len(self._owing)

    @property
    def size_bytes(self) -> int:
        """The memory it really takes, which differs between the kernels. Zero when empty."""
        return len(self) * _ENTRY_BYTES + len(self._by_age) * _AGE_BYTES + self._held_bytes

    def admit(
        self, chunk: Chunk, digests: bytes, now_ns: int, max_bytes: int, known: Mapping[bytes, int] | None = None
    ) -> tuple[Chunk, bytes]:
        """What goes on, and a verdict for each record. `known` has the times of copies that others have delivered."""
        spec = self._spec
        out: list[Record] = []
        verdicts = bytearray()
        for record, digest in _keyed(chunk, digests):
            if digest == NO_DIGEST:
                out.append(record)
                verdicts.append(KEPT)
                continue
            self._position += 1
            while spec.distance and self._live and self._too_far(next(iter(self._live.values()))):
                self._retire(out, record.position)
            time_ns, owed = self._clock(record, now_ns), 0
            entry = self._live.get(digest) or self._owing.get(digest)
            if entry and (digest in self._owing or self._expired(entry, time_ns)):
                owed, entry = max(entry.copies - spec.limit, 0), None
                self._end(digest, out, record.position)
            if entry is None:
                other = known.get(digest) if known else None
                covered = other is not None and abs(time_ns - other) <= spec.window_ns
                entry = _Entry(spec.limit, other or 0, now_ns) if covered else _Entry(0, time_ns, now_ns)
                self._insert(digest, entry)
                entry.copies += owed if covered else 0
            self._live.move_to_end(digest)
            entry.copies += 1
            entry.last_time, entry.last_position, entry.touched = time_ns, self._position, now_ns
            verdicts.append(self._judge(entry, record, owed, out))
            while len(self) > (spec.max_count or len(self)) or self.size_bytes > max(max_bytes, 0):
                self._evict(out, record.position)
        return Chunk(out), bytes(verdicts)

    def unknown(self, chunk: Chunk, digests: bytes, now_ns: int) -> list[bytes]:
        """The digests, each once, that have no entry whose window covers their record."""
        return list(
            dict.fromkeys(
                digest
                for record, digest in _keyed(chunk, digests)
                if digest != NO_DIGEST
                and (digest not in self._live or self._expired(self._live[digest], self._clock(record, now_ns)))
            )
        )

    def next_due(self) -> int | None:
        """The earliest arrival time at which `expire` has work."""
        return min((due for due in (self._due_by_age(), self._due_by_rest()) if due is not None), default=None)

    def expire(self, now_ns: int, most: int, max_bytes: int = sys.maxsize) -> Chunk:
        """End up to `most` entries whose time is up by arrival. It stops once it has released `max_bytes`."""
        out: list[Record] = []
        stop = self._released_bytes + max_bytes
        for _ in range(most):
            if self._released_bytes >= stop:
                break
            if (due := self._due_by_age()) is not None and due <= now_ns:
                self._end(next(iter(self._by_age)), out)
            elif (due := self._due_by_rest()) is not None and due <= now_ns:
                self._retire(out)
            else:
                break
        return Chunk(out)

    def shrink(self, max_bytes: int) -> Chunk:
        out: list[Record] = []
        while self.size_bytes > max(max_bytes, 0):
            self._evict(out)
        return Chunk(out)

    def drain(self, most: int, max_bytes: int = sys.maxsize) -> Chunk:
        """End up to `most` of the entries that hold a record, oldest first, until it has released `max_bytes`."""
        out: list[Record] = []
        stop = self._released_bytes + max_bytes
        for digest in list(itertools.islice((digest for digest, entry in self._by_age.items() if entry.held), most)):
            if self._released_bytes >= stop:
                break
            self._end(digest, out)
        return Chunk(out)

    def oldest(self) -> int | None:
        """When the oldest entry arrived, in a table that holds records."""
        return next((entry.born for entry in self._by_age.values()), None)

    def top(self, count: int) -> list[tuple[int, bytes]]:
        """The copies seen, and the body held, of the most repeated keys. Of equals, the older comes first."""
        held = [(entry.copies, entry.held.body) for entry in self._by_age.values() if entry.held]
        return sorted(held, key=lambda pair: -pair[0])[:count]

    def dump(self, most: int) -> bytes:
        """Take out up to `most` keys, least recently seen first, for `load`. Call `drain` first."""
        saved = bytearray()
        for _ in range(min(most, len(self))):
            digest, entry = next(iter((self._owing or self._live).items()))
            last_time = entry.last_time if self._spec.timeout_ns else entry.opened
            gap = self._position - entry.last_position if self._spec.distance else 0
            saved += _SAVED.pack(digest, entry.opened, last_time, gap, entry.copies)
            self._end(digest, [])
        return bytes(saved)

    def load(self, saved: bytes, now_ns: int) -> None:
        if len(saved) % _SAVED.size:
            raise ValueError("the saved keys are cut short")
        for digest, opened, last_time, gap, copies in _SAVED.iter_unpack(saved):
            if digest not in self._live and digest not in self._owing and not self._spec.interval_ns:
                self._insert(digest, _Entry(copies, opened, now_ns, last_time, self._position - gap, now_ns))

    def _clock(self, record: Record, now_ns: int) -> int:
        return record.time_ns if self._spec.record_clock and record.time_ns is not None else now_ns

    def _too_far(self, entry: _Entry) -> bool:
        return self._position - entry.last_position > self._spec.distance

    def _expired(self, entry: _Entry, time_ns: int) -> bool:
        spec = self._spec
        return (
            0 < spec.window_ns < abs(time_ns - entry.opened)
            or 0 < spec.timeout_ns < abs(time_ns - entry.last_time)
            or (spec.interval_ns > 0 and time_ns // spec.interval_ns != entry.opened // spec.interval_ns)
        )

    def _judge(self, entry: _Entry, record: Record, owed: int, out: list[Record]) -> int:
        spec = self._spec
        if not spec.interval_ns and entry.copies <= spec.limit:
            out.append(self._stamp(record, spec.count_path, owed))
            return OPENED if entry.copies == 1 else KEPT
        if self._holds and entry.held is None:
            entry.held, entry.held_time = record, entry.last_time
            self.held += 1
            self._held_bytes += _held_bytes(record)
        return HELD if entry.copies == 1 else DROPPED

    def _due_by_age(self) -> int | None:
        spec, born = self._spec, self.oldest()
        if born is not None and spec.interval_ns:
            return (born // spec.interval_ns + 1) * spec.interval_ns
        return born + spec.window_ns + 1 if born is not None and spec.window_ns else None

    def _due_by_rest(self) -> int | None:
        spec, entry = self._spec, next(iter(self._live.values()), None)
        if entry and self._holds:
            return entry.touched + spec.timeout_ns + 1 if spec.timeout_ns else None
        return (entry.touched // SECOND + 1) * SECOND + spec.retain_ns if entry and spec.retain_ns else None

    def _insert(self, digest: bytes, entry: _Entry) -> None:
        self._live[digest] = entry
        if self._holds:
            self._by_age[digest] = entry

    def _retire(self, out: list[Record], position: int = 0) -> None:
        """The least recently seen live entry has expired."""
        digest, entry = next(iter(self._live.items()))
        if self._spec.count_path is not None and not self._holds and entry.copies > self._spec.limit:
            self._owing[digest] = self._live.pop(digest)
        else:
            self._end(digest, out, position)

    def _evict(self, out: list[Record], position: int = 0) -> None:
        self.evictions += 1
        self._end(next(iter(self._owing or self._live)), out, position)

    def _end(self, digest: bytes, out: list[Record], position: int = 0) -> None:
        spec, entry = self._spec, self._live.pop(digest, None) or self._owing.pop(digest)
        self._by_age.pop(digest, None)
        if not len(self):  # an emptied dict keeps its slots until it is cleared
            self._live.clear()
            self._owing.clear()
            self._by_age.clear()
        if (record := entry.held) is None:
            return
        self.held -= 1
        self._held_bytes -= _held_bytes(record)
        self._released_bytes += len(record.body) + len(record.source)
        first, last = (
            rfc3339(t, "milliseconds" if spec.summary else "seconds") for t in (entry.held_time, entry.last_time)
        )
        if spec.summary:
            record = self._stamp(
                record, (b"dedup",), {"count": entry.copies - spec.limit, "first": first, "last": last}
            )
        else:
            for path, value in ((spec.count_path, entry.copies), (spec.first_path, first), (spec.last_path, last)):
                record = self._stamp(record, path, value)
        time_ns = entry.held_time if record.time_ns is None else record.time_ns
        out.append(record._replace(time_ns=time_ns, position=position, flags=record.flags | RELEASED))

    def _stamp(self, record: Record, path: Path | None, value: object) -> Record:
        stamped = record if path is None else edit(record, path, msgpack.packb(value))
        self.errors += stamped is None
        return stamped or record
