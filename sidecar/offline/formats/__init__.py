"""Decodes the blocks of a file into chunks, and encodes chunks in the same format."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sidecar import kernel
from sidecar.chunk import Chunk, Record, rewritten
from sidecar.errors import PeerError, SidecarError
from sidecar.kernel.types import EDITED, OPAQUE, Bounds
from sidecar.offline import tap_lines
from sidecar.offline.formats import containers, detect, documents, stream
from sidecar.offline.formats.detect import Format
from sidecar.offline.formats.hidden import HiddenFields, as_json
from sidecar.offline.formats.json_lines import last_seam, read_json_lines
from sidecar.offline.source import Stopped
from sidecar.offline.summaries import as_text
from sidecar.text import as_utf8
from sidecar.wire.forward import Values
from sidecar.wire.lines import write_lines
from sidecar.wire.shapes import is_map, read_chunk, wrapping_array

__all__ = ["Decoder", "Format"]

_NAMED = 5  # bad lines reported by number
_TIME_FIELDS = {"cri": b"time", "docker": b"time", "cloudtrail": b"eventTime"}
_UNMIXABLE = {"msgpack", "otlp"}  # what is written in these cannot hold the records of another format
_DESCRIBED = {
    "cri": ("a container's CRI log", "text"),
    "docker": ("a container's Docker log", "jsonl"),
    "cloudtrail": ('the items of "Records"', "jsonl"),
    "otlp": ("OTLP logs", "jsonl"),
}
_EXPECTED = {"cri": "CRI log lines", "otlp": "OTLP logs"}


@dataclass
class Lines:
    """Counts the lines that have one kind of fault, and names the first few."""

    count: int = 0
    _places: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if self.count <= _NAMED:
            self._places.append(place)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return ", ".join(self._places) + (", ..." if self.count > _NAMED else "")


@dataclass
class Decoder:
    """If no format is given, each file's start decides its own.

    A file of lines from `tap` or `recall` is then read as the records that they hold.
    """

    given: Format | None
    tag: bytes
    bounds: Bounds
    hidden: HiddenFields = field(default_factory=lambda: HiddenFields(()))
    formats: Counter[Format] = field(default_factory=Counter)  # of the files so far
    unparsed: Lines = field(default_factory=Lines)  # they do not fit their file's format
    withheld: Lines = field(default_factory=Lines)  # they were left out, since they may hold a hidden field
    undecoded: Lines = field(default_factory=Lines)  # they are not valid in their file's encoding
    unwrapped: bool = False  # some lines came from `tap` or `recall`
    by_line: bool = True  # so far, each record has been one line
    _line: int = 1  # in its file, of the record at position 0 in the latest chunk
    _expected: dict[str, None] = field(default_factory=dict)
    _hole_bytes: Counter[str] = field(default_factory=Counter)  # by file
    _has_json: str = ""  # a file of text that has lines of JSON too
    _bare: bool = False

    @property
    def format(self) -> Format | None:
        """The format of all the files, if they have just one."""
        return self.given or (next(iter(self.formats)) if len(self.formats) == 1 else None)

    @property
    def has_times(self) -> bool:
        """Whether records come with their times, so that no field needs to hold them."""
        return self.unwrapped or bool(self.formats.keys() - {"jsonl", "text"})

    @property
    def expected(self) -> str:
        """What the unparsed lines are not."""
        return " or ".join(self._expected)

    def notes(self) -> Iterator[str]:
        """What a reader of the results should know about how the files were read."""
        for name in self.formats:
            if name in _DESCRIBED and not self.given:
                what, plain = _DESCRIBED[name]
                yield f"read as {what}, as with --format {name}; to take each line as it is, give --format {plain}"
        if len(self.formats) > 1:
            counts = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
            yield f"the files have different formats: {counts}"
        if self._has_json:
            yield f"{self._has_json} is mostly text, so its JSON lines were read as text too; see --format jsonl"
        if holes := self._hole_bytes:
            files = next(iter(holes)) + (f" and {len(holes) - 1:,} more" if len(holes) > 1 else "")
            yield f"skipped {holes.total():,} NUL bytes in {files}; a crash or copytruncate leaves such a hole"

    def about_unparsed(self) -> str:
        return f"{self.unparsed.count:,} lines are not {self.expected}, and passed: {self.unparsed}"

    def failures(self) -> Iterator[str]:
        if self.withheld:
            yield (
                f"{self.withheld.count:,} lines were left out, because they may hold a field that a rule removes or "
                f"overwrites, and cannot be read as records: {self.withheld}. "
                "Mend them, or give --format text to treat every line as text"
            )
        if self.undecoded:
            yield (
                f"{self.undecoded.count:,} lines cannot be decoded, and were read as bytes: {self.undecoded}. "
                "Convert the file to UTF-8, for example with iconv"
            )

    def chunks(self, name: str, blocks: Iterator[bytes]) -> Iterator[tuple[str | None, Chunk]]:
        """Yields each chunk with its tenant, if the file names one."""
        start, blocks = stream.peek(blocks)
        if start and (self.given == "msgpack" or (not self.given and detect.is_msgpack(name, start))):
            self._count_file(name, "msgpack")
            yield from ((None, chunk) for chunk in self._msgpack(name, blocks))
            return
        start, blocks = stream.peek(_as_utf8(name, blocks))
        detect.check_is_text(name, start, bool(self.given))
        start, blocks = stream.peek(stream.without_holes(blocks, lambda size: self._hole_bytes.update({name: size})))
        file_format = self.given or (detect.recognised(name, start) if start.strip() else "text")
        if not start.strip() and len(start) < stream.START_BYTES and self.format != "text":
            return
        self._count_file(name, file_format)
        if file_format == "text" and not (self.given or self.hidden.needs_json) and detect.has_objects(start):
            self._has_json = self._has_json or name
        if lines := self._document_lines(name, file_format, start, blocks):
            self.by_line = False
            start, blocks = stream.peek(lines)
        is_wrapped = not self.given and file_format == "jsonl" and tap_lines.starts_with_one(start)
        self.unwrapped |= is_wrapped
        is_seamed = file_format in ("jsonl", "docker", "otlp") and not is_wrapped and start.lstrip().startswith(b"{")
        lines = stream.whole_lines(name, blocks, self.bounds.size_bytes, last_seam if is_seamed else None)
        lines = self._checked(name, lines)
        self._line = 1
        if is_wrapped:
            yield from self._tapped(name, lines)
        elif file_format == "otlp":
            yield from ((None, chunk) for chunk in self._otlp(name, lines))
        else:
            yield from ((None, chunk) for chunk in self._lines(name, file_format, lines))

    def encode(self, chunk: Chunk) -> bytes:
        if "msgpack" in self.formats:
            return kernel.pack_entries(chunk, "bare" if self._bare else "entries")[0]
        if "otlp" in self.formats:
            from sidecar.offline.formats.otlp_lines import write_requests

            return write_requests(chunk)
        if "text" in self.formats:
            if self.hidden.needs_json and not self.given:
                chunk = rewritten(chunk, EDITED, as_json)
            chunk = as_text(chunk)
        if "cri" in self.formats:
            chunk = rewritten(chunk, EDITED, containers.as_cri)
        return write_lines(chunk, as_json="text" not in self.formats)

    def _document_lines(
        self, name: str, file_format: Format, start: bytes, blocks: Iterator[bytes]
    ) -> Iterator[bytes] | None:
        """Gives each record a line, if the file is JSON that does not."""
        is_json = file_format == "jsonl" and not self.given
        if file_format == "cloudtrail":
            return documents.as_lines(name, blocks, documents.RECORDS, self.bounds.size_bytes)
        if is_json and detect.is_array(start):
            return documents.as_lines(name, blocks, documents.ARRAY, self.bounds.size_bytes)
        if (is_json or file_format == "otlp") and detect.is_indented(start):
            return documents.as_lines(name, blocks, None, self.bounds.size_bytes)
        return None

    def _checked(self, name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Counts the lines that are not UTF-8."""
        for lines in blocks:
            if not _is_utf8(lines):
                for number, line in enumerate(lines.split(b"\n"), self._line):
                    if not _is_utf8(line):
                        self.undecoded.add(f"{name} line {number}")
            yield lines

    def _count_file(self, name: str, file_format: Format) -> None:
        if (others := self.formats.keys() - {file_format}) and _UNMIXABLE & {file_format, *others}:
            raise SidecarError(
                f"{name}: it is {file_format}, but an earlier file is {min(others)}; give them separately"
            )
        self.formats[file_format] += 1
        self.by_line &= file_format != "msgpack"

    def _shown(self, name: str, file_format: Format, chunk: Chunk, cause: str = "") -> bytes:
        """Counts the lines that do not fit the format. Returns the mask of all but those that must be left out."""
        shown = bytearray(b"\1" * len(chunk))
        opaque = chunk.flagged(OPAQUE)
        if 1 not in opaque or (file_format == "text" and not self.hidden.needs_json):
            return bytes(shown)
        indexes = itertools.compress(itertools.count(), opaque)
        for index, record in zip(indexes, chunk.take(opaque).records(), strict=True):
            place = f"{name} line {self._line + record.position}{cause}"
            if self.hidden.may_be_in(record.source):
                shown[index] = 0
                self.withheld.add(place)
            elif file_format != "text":
                self._expected[_EXPECTED.get(file_format, "JSON objects")] = None
                self.unparsed.add(place)
        return bytes(shown)

    def _tapped(self, name: str, blocks: Iterator[bytes]) -> Iterator[tuple[str | None, Chunk]]:
        for lines in blocks:
            for tenant, chunk in tap_lines.unwrap(lines, self.tag, self.bounds):
                yield tenant, chunk.take(self._shown(name, "jsonl", chunk))
            self._line += lines.count(b"\n")

    def _otlp(self, name: str, blocks: Iterator[bytes]) -> Iterator[Chunk]:
        from sidecar.offline.formats.otlp_lines import read_requests  # protobuf is slow to import

        self.by_line = False
        for line in itertools.chain.from_iterable(lines.removesuffix(b"\n").split(b"\n") for lines in blocks):
            for chunk, cause in read_requests(line, self.tag, self.bounds):
                yield chunk.take(self._shown(name, "otlp", chunk, f" ({cause})"))
            self._line += 1

    def _lines(self, name: str, file_format: Format, blocks: Iterator[bytes]) -> Iterator[Chunk]:
        parts, fault = containers.Parts(self.bounds.size_bytes), None
        try:
            for lines in blocks:
                if file_format == "cri":
                    chunk, partial = containers.read_cri(lines, self.tag)
                elif file_format == "text" and self.hidden.needs_json and not self.given:
                    chunk, is_split = self.hidden.read_mixed(lines, self.tag, self.bounds)
                elif file_format == "text":
                    chunk, is_split = kernel.read_lines(lines, False, self.tag, self.bounds), False
                else:
                    chunk, is_split = read_json_lines(lines, self.tag, self.bounds)
                line_count = _line_count(lines, chunk)
                if 0 in (shown := self._shown(name, file_format, chunk)):
                    chunk = chunk.take(shown)
                    if file_format == "cri":
                        partial = bytes(itertools.compress(partial, shown))
                if file_format != "cri" and is_split:
                    self.by_line = False
                    chunk = Chunk([Record(*record[:4], n, record.flags) for n, record in enumerate(chunk.records())])
                if file_format in _TIME_FIELDS:
                    chunk = chunk.timed((_TIME_FIELDS[file_format],))[0]
                if file_format in ("cri", "docker"):
                    chunk = parts.joined(chunk, partial if file_format == "cri" else containers.docker_partial(chunk))
                yield chunk
                self._line += line_count
        except (SidecarError, Stopped) as error:  # the parts that were read must still come out
            fault = error
        yield from parts.unended()
        if fault:
            raise fault

    def _msgpack(self, name: str, blocks: Iterator[bytes]) -> Iterator[Chunk]:
        values = Values(self.bounds.size_bytes)
        offset, marker = 0, b""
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


def _as_utf8(name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from as_utf8(blocks)
    except UnicodeDecodeError:
        raise SidecarError(f"{name}: its last line cannot be decoded, because its UTF-16 is cut short") from None


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _line_count(lines: bytes, chunk: Chunk) -> int:
    """Uses the last record's position where it can, because counting line ends makes a run a tenth slower."""
    last = chunk.record(len(chunk) - 1) if chunk else None
    return last.position + 1 if last and lines.endswith(b"\n" + last.source) else lines.count(b"\n")
