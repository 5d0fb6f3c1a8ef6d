"""Decodes the blocks of a file into chunks, and encodes chunks in the same format."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sidecar import kernel
from sidecar.chunk import Chunk
from sidecar.errors import PeerError, SidecarError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline import tap_lines
from sidecar.offline.source import whole_lines
from sidecar.offline.summaries import as_text
from sidecar.wire.forward import Values
from sidecar.wire.lines import write_lines
from sidecar.wire.shapes import is_map, read_chunk, wrapping_array

Format = Literal["jsonl", "text", "msgpack"]
_NAMED = 5  # bad lines reported by number


@dataclass
class Decoder:
    """If `format` is None, the first input decides it.

    The file's name shows whether it is msgpack. Otherwise it is jsonl if a line near its start is a JSON object.
    A file of lines from `tap` or `recall` is read as the records that they hold, unless a format was given.
    """

    format: Format | None
    tag: bytes
    bounds: Bounds
    not_json: int = 0
    not_json_places: list[tuple[str, int]] = field(default_factory=list)  # file and line
    unwrapped: bool = False  # some lines came from `tap` or `recall`
    _bare: bool = False

    def __post_init__(self) -> None:
        self._detects = self.format is None

    @property
    def has_times(self) -> bool:
        """Whether records come with their times, so that no field needs to hold them."""
        return self.format == "msgpack" or self.unwrapped

    def chunks(self, name: str, blocks: Iterator[bytes]) -> Iterator[tuple[str | None, Chunk]]:
        """Yields each chunk with its tenant, if the file names one."""
        if self.format == "msgpack" or (self.format is None and re.search(r"\.(msgpack|mpk|mp)(\.gz)?$", name)):
            self.format = "msgpack"
            yield from ((None, chunk) for chunk in self._msgpack(name, blocks))
            return
        line, wrapped = 1, None
        for lines in whole_lines(name, blocks, self.bounds.size_bytes):
            if wrapped is None and lines.strip():
                self.format = self.format or _recognised(name, lines[:16384])
                wrapped = self._detects and self.format == "jsonl" and tap_lines.starts_with_one(lines)
                self.unwrapped |= wrapped
            if wrapped:
                for tenant, chunk in tap_lines.unwrap(lines, self.tag, self.bounds):
                    self._count_not_json(name, line, chunk)
                    yield tenant, chunk
                line += lines.count(b"\n")
            else:
                chunk = kernel.read_lines(lines, self.format != "text", self.tag, self.bounds)
                self._count_not_json(name, line, chunk)
                line += _line_count(lines, chunk)
                yield None, chunk

    def _count_not_json(self, name: str, first_line: int, chunk: Chunk) -> None:
        if self.format == "jsonl" and 1 in (bad := chunk.flagged(OPAQUE)):
            self.not_json += bad.count(1)
            first = chunk.take(bad).slice(0, _NAMED - len(self.not_json_places))
            self.not_json_places += [(name, first_line + record.position) for record in first.records()]

    def encode(self, chunk: Chunk) -> bytes:
        if self.format == "msgpack":
            return kernel.pack_entries(chunk, "bare" if self._bare else "entries")[0]
        return write_lines(as_text(chunk), as_json=False) if self.format == "text" else write_lines(chunk, as_json=True)

    def _msgpack(self, name: str, blocks: Iterator[bytes]) -> Iterator[Chunk]:
        values, offset, marker = Values(self.bounds.size_bytes), 0, b""
        try:
            for data in itertools.chain.from_iterable(map(values.feed, blocks)):
                if not offset and wrapping_array(data):
                    chunk, form = read_chunk(data, self.tag, self.bounds)
                    self._bare = form.shape == "bare"
                    yield chunk
                else:
                    self._bare = self._bare if offset else is_map(data, 0)
                    # An empty record at the end shows which group is still open, to be opened again in the next block.
                    chunk, _ = kernel.read_entries(marker + data + b"\x80", 0, None, self.tag, self.bounds, True)
                    origin = chunk.record(len(chunk) - 1).origin
                    marker = origin.group + origin.context
                    yield chunk.slice(0, len(chunk) - 1)
                offset += len(data)
            if values.buffered:
                raise PeerError("the data ends inside a value")
        except PeerError as error:
            raise SidecarError(f"{name}: not msgpack records, in the block at byte {offset}: {error}") from None


def _line_count(lines: bytes, chunk: Chunk) -> int:
    """Uses the last record's position where it can, because counting line ends makes a run a tenth slower."""
    last = chunk.record(len(chunk) - 1) if chunk else None
    return last.position + 1 if last and lines.endswith(b"\n" + last.source) else lines.count(b"\n")


def _recognised(name: str, start: bytes) -> Format:
    # Read as text, it would lose its repeated closing braces.
    if re.match(rb'\s*(\[\s*\{\s*"|\{[ \t]*\r?\n\s*")', start):
        way_out = "convert it with jq -c '.[]', or give --format"
        raise SidecarError(f"{name}: it is a JSON array or indented JSON, not an object on each line; {way_out}")
    return "jsonl" if re.search(rb'(?m)^[ \t]*\{[ \t]*["}]', start) else "text"
