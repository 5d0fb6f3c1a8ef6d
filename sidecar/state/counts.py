"""The stored form of open counts: a stream of entries, each with what one step of a pipeline changed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from sidecar.chunk import Chunk, Record, pack
from sidecar.kernel.types import COUNT, RELEASED, Path
from sidecar.state.records import load_records
from sidecar.times import rfc3339

Positions = tuple[int, bytes]
"""As from `Chunk.positions`."""

_LENGTH_BYTES = 4
_VALUES = (b"dedup", b"values")


class Counter(msgspec.Struct, array_like=True, frozen=True):
    """A running rule, and where its records have their count and their times."""

    number: int  # no other rule of the stream has it
    label: bytes  # as for held records
    note: str
    count: Path | None
    first: Path | None
    last: Path | None
    timespec: str


class Section(msgspec.Struct, array_like=True):
    counter: Counter
    seed: int  # of its keys, if its counts go back into it
    index: bytes  # of `COUNT` entries
    records: bytes  # as held records are stored


class Entry(msgspec.Struct, array_like=True):
    step: int
    chunk_key: bytes = b""
    taken: list[Positions] = []  # the records of that chunk that a retry must leave out
    sections: list[Section] = []
    released: list[bytes] = []  # records whose counts have left the rules, and are not yet safe
    is_safe: bool = False  # so are those of all steps up to this one


_ENCODE, _DECODE = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Entry).decode


def dump_entry(entry: Entry) -> bytes:
    data = _ENCODE(entry)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _entries(payload: bytes) -> Iterator[Entry]:
    view, at = memoryview(payload), 0
    while at < len(view):
        start = at + _LENGTH_BYTES
        at = start + int.from_bytes(view[at:start])
        yield _DECODE(view[start:at])


@dataclass(slots=True)
class _Open:
    """A key's latest records, which stand for `written` of its `count`."""

    section: Section
    start: int
    stop: int
    written: int
    count: int
    span_ns: tuple[int, int]

    def recounted(self, records: list[Record]) -> list[Record]:
        if self.count == self.written:
            return records
        chunk, counter = Chunk(records), self.section.counter
        if counter.count:
            counts = (msgspec.msgpack.decode(value) if value else None for value in chunk.read(counter.count))
            scaled = [pack(each // self.written * self.count) if type(each) is int else None for each in counts]
            chunk, _ = chunk.write(counter.count, scaled)
        for path, time_ns in zip((counter.first, counter.last), self.span_ns, strict=True):
            chunk = _replaced(chunk, path, rfc3339(time_ns, counter.timespec)) if path else chunk
        return _replaced(chunk, _VALUES, []).records()  # they would tell of only some of what it counts


def _replaced(chunk: Chunk, path: Path, value: object) -> Chunk:
    return chunk.write(path, [pack(value) if is_present else None for is_present in chunk.present(path)])[0]


class Replay:
    """What a stream's entries add up to."""

    def __init__(self) -> None:
        self.taken: dict[bytes, int] = {}  # by chunk key, a bit for each position
        self._open: dict[tuple[int, bytes], _Open] = {}  # by the counter's number and the key
        self._released: list[tuple[int, bytes]] = []  # each with its step

    def add(self, payload: bytes) -> None:
        for entry in _entries(payload):
            for first, bits in entry.taken:
                taken = int.from_bytes(bits, "little") << first
                self.taken[entry.chunk_key] = self.taken.get(entry.chunk_key, 0) | taken
            if entry.is_safe:
                self._released = [each for each in self._released if each[0] > entry.step]
            self._released += ((entry.step, records) for records in entry.released)
            for section in entry.sections:
                self._add_section(section)

    def _add_section(self, section: Section) -> None:
        start = 0
        for key, count, first_ns, last_ns, records in COUNT.iter_unpack(section.index):
            name = section.counter.number, key
            if not count:
                self._open.pop(name, None)
            elif records or name not in self._open:
                self._open[name] = _Open(section, start, start + records, count, count, (first_ns, last_ns))
            else:
                self._open[name].count, self._open[name].span_ns = count, (first_ns, last_ns)
            start += records

    def released(self) -> list[bytes]:
        """Stored records that have been through all the rules."""
        return [records for _, records in self._released]

    def records(self) -> Iterator[tuple[Counter, Chunk]]:
        """What the rules would have released."""
        by_section: dict[int, list[_Open]] = {}
        for each in self._open.values():
            if each.stop > each.start:
                by_section.setdefault(id(each.section), []).append(each)
        for own in by_section.values():
            stored = load_records(own[0].section.records, RELEASED).records()
            recounted = (each.recounted(stored[each.start : each.stop]) for each in own)
            yield own[0].section.counter, Chunk(list(itertools.chain.from_iterable(recounted)))

    def carried(self) -> Iterator[tuple[Section, bytes, int]]:
        """The keys and counts that have no record, since they wait for the key's next one."""
        return ((each.section, key, each.count) for (_, key), each in self._open.items() if each.stop == each.start)
