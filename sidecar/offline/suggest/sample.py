"""Reads the start of a file, as a sample that is small enough to run many rules over."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sidecar.chunk import UNREADABLE, Chunk, fields, inverted
from sidecar.errors import SidecarError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline.formats import Decoder, Format
from sidecar.offline.source import Source

BYTES_A_RECORD = 320  # a sample of N records is also cut at N times this, or at _LEAST_BYTES
_LEAST_BYTES = 1 << 20
_DECODED, _DECODED_BYTES, _RUN = 4000, 2 << 20, 20


@dataclass
class Sample:
    source: Source
    decoder: Decoder
    chunks: list[Chunk] = field(default_factory=list)
    lines: int = 0  # read from a file of lines, blank ones included
    whole: bool = True  # the file has no more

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


def read_sample(source: Source, file_format: Format | None, most: int) -> Sample:
    """Reads at most `most` lines or msgpack records."""
    sample = Sample(source, Decoder(file_format, b"", Bounds()))
    room_bytes = max(most * BYTES_A_RECORD, _LEAST_BYTES)
    blocks, room = _first_lines(sample, most, room_bytes), most
    for _, chunk in sample.decoder.chunks(source.name, blocks):
        if sample.decoder.format == "msgpack" and (len(chunk) > room or (chunk and room_bytes <= 0)):
            sample.chunks.append(chunk.slice(0, room * (room_bytes > 0)))
            sample.whole = False
            break
        sample.chunks.append(chunk)
        room, room_bytes = room - len(chunk), room_bytes - chunk.size()
    if not any(sample.logs()):
        hint = "no line is a JSON object; try --format text" if sample.decoder.not_json else "it has no records"
        raise SidecarError(f"{source.name}: {hint}")
    return sample


def _first_lines(sample: Sample, most: int, room_bytes: int) -> Iterator[bytes]:
    blocks = sample.source.blocks()
    for block in blocks:
        if sample.decoder.format == "msgpack":
            yield block
            continue
        room_bytes -= len(block)
        ends = block.count(b"\n")
        if ends and (room_bytes <= 0 or sample.lines + ends >= most):
            ends = min(ends, most - sample.lines)
            rest = block.split(b"\n", ends)[-1]
            sample.lines += ends
            sample.whole = not rest and sample.source.size_bytes is not None and not next(blocks, b"")
            yield block[: len(block) - len(rest)]
            return
        sample.lines += ends
        yield block
