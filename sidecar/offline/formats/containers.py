"""The log files of container runtimes: CRI's, and Docker's json-file. Both split a long line into parts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgpack
import msgspec

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, Origin, Record, both, inverted, pack_text, raw, unpack
from sidecar.kernel.types import EDITED, OPAQUE
from sidecar.offline.summaries import noted, split_summary

_CRI = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) (stdout|stderr) ([PF])(?::\S*)?(?: |(?=\r?$))")
_DOCKER_PART_BYTES = 16 << 10
_LOG, _STREAM = (b"log",), (b"stream",)
_compiled = cache(kernel.Pattern)


class _DockerLine(msgspec.Struct, forbid_unknown_fields=True):
    log: str
    stream: str
    time: str
    attrs: dict[str, Any] | None = None


def is_cri(line: bytes) -> bool:
    return bool(_CRI.match(line))


def are_docker(lines: list[bytes]) -> bool:
    """A shipper writes the same fields with no newline in `log`, and those records must not be joined."""
    logs = []
    for line in lines:
        try:
            logs.append(msgspec.json.decode(line, type=_DockerLine).log)
        except (ValueError, RecursionError):
            continue
    ended = sum(log.endswith("\n") for log in logs)
    short_parts = sum(not log.endswith("\n") and len(log.encode()) < _DOCKER_PART_BYTES - 4 for log in logs)
    return bool(logs) and 2 * len(logs) >= len(lines) and short_parts <= 4 * ended


def read_cri(data: bytes, tag: bytes) -> tuple[Chunk, bytes]:
    """Reads each line as `{time, stream, log}`, and also returns the mask of partial lines. Other lines are opaque."""
    records = []
    partial = bytearray()
    origin = Origin(tag)
    packed = msgpack.Packer(use_bin_type=False).pack
    for index, line in enumerate(data.split(b"\n")):
        if head := _CRI.match(line):
            body = packed({"time": head[1], "stream": head[2], "log": line[head.end() :].removesuffix(b"\r")})
            records.append(Record(body, None, line + b"\n", origin, index))
            partial.append(head[3] == b"P")
        elif line.strip():
            records.append(Record(b"", None, line + b"\n", origin, index, OPAQUE))
            partial.append(0)
    return Chunk(records), bytes(partial)


def docker_partial(chunk: Chunk) -> bytes:
    """The mask of the lines whose `log` lacks its newline."""
    is_log = both(chunk.matching(_LOG, _compiled("")), chunk.matching(_STREAM, _compiled("")))
    return both(is_log, inverted(chunk.matching(_LOG, _compiled(r"\n$"))))


def as_cri(record: Record) -> Record:
    """Writes an edited record as the CRI lines that it came from, unless a rule has added or removed a field."""
    if not is_cri(record.source):
        return record
    try:
        members, summary = split_summary(record) or (unpack(record.body), None)
    except UNREADABLE:
        return record
    match members:
        case {"time": str(time), "stream": str(stream), "log": str(log), **others} if not others:
            end = "\r\n" if record.source.endswith(b"\r\n") else "\n"
            log = noted(log, summary) if summary else log
            lines = "".join(f"{time} {stream} F {line}{end}" for line in log.split("\n"))
            return record._replace(source=raw(lines), flags=record.flags & ~EDITED)
    return record


@dataclass
class _OpenLine:
    first: Record
    text: bytearray
    source: bytearray


class Parts:
    """Puts the parts of each stream's line together. The record's source is all of them, so they leave as they came."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._open: dict[bytes, _OpenLine] = {}  # by stream

    def joined(self, chunk: Chunk, partial: bytes) -> Chunk:
        """A line that grows past `max_bytes` becomes several records."""
        if not self._open and 1 not in partial:
            return chunk
        records, is_text = [], chunk.matching(_LOG, _compiled(""))
        columns = chunk.records(), partial, chunk.read(_STREAM), chunk.read(_LOG), is_text
        for record, is_partial, stream, log, has_text in zip(*columns, strict=True):
            if not (has_text and stream and log and (stream in self._open or (is_partial and len(self._open) < 2))):
                records.append(record)
                continue
            line = self._open.get(stream) or self._open.setdefault(stream, _OpenLine(record, bytearray(), bytearray()))
            line.text += msgpack.unpackb(log, raw=True)
            line.source += record.source
            if not is_partial or len(line.source) >= self._max_bytes:
                records.append(_whole(self._open.pop(stream), record.position))
        return Chunk(records)

    def unended(self) -> Iterator[Chunk]:
        """Yields the lines whose last part never came."""
        while self._open:
            yield Chunk([_whole(self._open.pop(next(iter(self._open))), 0)])


def _whole(line: _OpenLine, position: int) -> Record:
    body = Chunk([line.first]).write(_LOG, [pack_text(bytes(line.text))])[0].record(0).body
    return line.first._replace(body=body, source=bytes(line.source), position=position)
