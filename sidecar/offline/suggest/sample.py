"""Reads the start of each file, as a sample that is small enough to run many rules over."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sidecar.chunk import UNREADABLE, Chunk, Record, fields, inverted
from sidecar.errors import SidecarError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline.formats import Decoder, Format
from sidecar.offline.source import Source

BYTES_A_RECORD = 320  # a sample of N records is also cut at N times this, or at _LEAST_BYTES
_LEAST_BYTES = 1 << 20
_DECODED, _DECODED_BYTES, _RUN = 4000, 2 << 20, 20
_CHUNK_RECORDS = 1000


@dataclass
class Sample:
    sources: list[Source]
    decoder: Decoder
    chunks: list[Chunk] = field(default_factory=list)
    lines: int = 0  # read from a file of lines, blank ones included
    whole: bool = True  # the files have no more
    tenants: set[str] = field(default_factory=set)  # those that lines from `tap` or `recall` named

    @property
    def name(self) -> str:
        return self.sources[0].name if len(self.sources) == 1 else f"{len(self.sources):,} files"

    def interleave(self) -> None:
        """Puts the records of several files in the order of their times, in which a server would get them."""
        timed, time_ns = [], 0
        for chunk in self.chunks:
            for record in chunk.records():
                time_ns = record.time_ns or time_ns  # A record with no time stays behind the one before it.
                timed.append((time_ns, record))
        self.chunks = as_chunks([record for _, record in sorted(timed, key=lambda pair: pair[0])])

    def unparsed(self) -> int:
        """Counts the lines that do not fit the format. In text, those that no rule sees are only blank."""
        return min(sum(chunk.flagged(OPAQUE).count(1) for chunk in self.chunks), self.decoder.unparsed)

    def logs(self) -> Iterator[Chunk]:
        """Yields the chunks without their unparsed lines, which no rule sees."""
        return (chunk.take(inverted(chunk.flagged(OPAQUE))) for chunk in self.chunks)

    def spread(self) -> tuple[Chunk, list[dict[Any, Any]]]:
        """Returns records from all over the sample, with their decoded fields.

        It takes runs of consecutive records, because taking every Nth could miss a line that recurs regularly.
        """
        chunks = list(self.logs())
        count, size = sum(map(len, chunks)), sum(chunk.size() for chunk in chunks)
        stride = max(count // _DECODED, size // _DECODED_BYTES, 1)
        wanted = itertools.cycle([1] * _RUN + [0] * (_RUN * (stride - 1)))
        records, decoded = [], []
        for chunk in chunks:
            for record in chunk.take(bytes(itertools.islice(wanted, len(chunk)))).records():
                try:
                    decoded.append(fields(record))
                except UNREADABLE:
                    continue
                records.append(record)
        return Chunk(records), decoded


def as_chunks(records: list[Record]) -> list[Chunk]:
    return [
        Chunk([record._replace(position=n) for n, record in enumerate(records[start : start + _CHUNK_RECORDS])])
        for start in range(0, len(records), _CHUNK_RECORDS)
    ]


def read_sample(sources: list[Source], file_format: Format | None, most: int) -> Sample:
    """Reads at most `most` records. Each file gets an equal share of what the earlier ones left."""
    sample = Sample(sources, Decoder(file_format, b"", Bounds()))
    room, room_bytes = most, max(most * BYTES_A_RECORD, _LEAST_BYTES)
    for index, source in enumerate(sources):
        if room <= 0 or room_bytes <= 0:
            sample.whole = False
            break
        left, start = len(sources) - index, len(sample.chunks)
        _read_start(sample, source, max(room // left, 1), room_bytes // left)
        room -= sum(map(len, sample.chunks[start:]))
        room_bytes -= sum(chunk.size() for chunk in sample.chunks[start:])
    if not any(sample.logs()):
        hint = "no line fits its format; try --format text" if sample.decoder.unparsed else "it has no records"
        raise SidecarError(f"{sources[0].folder or sample.name}: {hint}")
    return sample


def _read_start(sample: Sample, source: Source, room: int, room_bytes: int) -> None:
    decoder, lines = sample.decoder, 0
    for tenant, chunk in decoder.chunks(source.name, source.blocks()):
        taken = chunk.slice(0, room * (room_bytes > 0))
        if taken:
            sample.chunks.append(taken)
            sample.tenants.update([tenant] if tenant else [])
            lines = decoder.line + taken.record(len(taken) - 1).position
        room, room_bytes = room - len(taken), room_bytes - taken.size()
        if len(taken) < len(chunk) or (source.size_bytes is None and min(room, room_bytes) <= 0):  # a pipe may idle
            sample.whole = False
            break
    sample.lines += lines
