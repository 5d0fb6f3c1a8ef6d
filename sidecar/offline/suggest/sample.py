"""Reads the start of each file, as a sample that is small enough to run several rules over."""

from dataclasses import dataclass, field

from sidecar.chunk import Chunk, Record, inverted
from sidecar.errors import SidecarError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline.formats import Decoder, Format
from sidecar.offline.source import Source

_BYTES_A_RECORD = 320  # a sample of N records is also cut at N times this, or at _LEAST_BYTES
_LEAST_BYTES = 1 << 20
_CHUNK_RECORDS = 1000


@dataclass
class Sample:
    sources: list[Source]
    decoder: Decoder
    chunks: list[Chunk] = field(default_factory=list)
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

    def logs(self) -> list[Chunk]:
        """Returns the chunks without their unparsed lines, which no rule sees."""
        return [chunk.take(inverted(chunk.flagged(OPAQUE))) for chunk in self.chunks]


def as_chunks(records: list[Record]) -> list[Chunk]:
    return [
        Chunk([record._replace(position=n) for n, record in enumerate(records[start : start + _CHUNK_RECORDS])])
        for start in range(0, len(records), _CHUNK_RECORDS)
    ]


def read_sample(sources: list[Source], file_format: Format | None, most: int) -> Sample:
    """Reads at most `most` records. Each file gets an equal share of what the earlier ones left."""
    sample = Sample(sources, Decoder(file_format, b"", Bounds()))
    room, room_bytes = most, max(most * _BYTES_A_RECORD, _LEAST_BYTES)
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
    for tenant, chunk in sample.decoder.chunks(source.name, source.blocks()):
        if taken := chunk.slice(0, room if room_bytes > 0 else 0):
            sample.chunks.append(taken)
            if tenant:
                sample.tenants.add(tenant)
        room, room_bytes = room - len(taken), room_bytes - taken.size()
        if len(taken) < len(chunk) or (source.size_bytes is None and min(room, room_bytes) <= 0):  # a pipe may idle
            sample.whole = False
            return
