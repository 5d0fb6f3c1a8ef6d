"""Reads the records to explain, from arguments or from standard input."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from sidecar.chunk import Origin, Record, pack_text
from sidecar.errors import SidecarError
from sidecar.kernel.types import Bounds
from sidecar.offline import tap_lines
from sidecar.offline.formats import Decoder, detect, stream
from sidecar.offline.formats.json_lines import read_json_lines
from sidecar.offline.source import Source

MOST_RECORDS, MOST_BYTES = 1000, 4 << 20
_TOO_MUCH = f"explain takes at most {MOST_RECORDS:,} records and {MOST_BYTES >> 20} MiB; for more, use sidecar run"


class Given(NamedTuple):
    record: Record
    tenant: str | None  # a line from `tap` or `recall` names one
    warning: str = ""


def _object(text: bytes, bounds: Bounds) -> bytes:
    """The body of a JSON object, which may be indented over several lines. It is empty if the text is anything else."""
    chunk, _ = read_json_lines(text.replace(b"\n", b"\r"), b"", bounds)  # both are only white space to JSON
    return chunk.record(0).body if len(chunk) == 1 else b""


def _objects(text: bytes, bounds: Bounds) -> list[bytes]:
    """The objects of a JSON array, or indented ones that follow each other as from `jq`. Other text has none."""
    try:
        parts = list(map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw])))
    except (ValueError, RecursionError):
        parts = re.split(rb"(?m)(?<=^})\s+", text.strip())
    return parts if all(_object(part, bounds) for part in parts) else []


def _standard_input() -> bytes:
    data = b""
    for block in Source("-").blocks():
        if len(data := data + block) > MOST_BYTES:
            raise SidecarError(_TOO_MUCH)
    return data


def _as_run_reads(data: bytes, tag: bytes, bounds: Bounds) -> list[Given]:
    """The records of an input that is not simply a record on each line, such as a container's log. Others have none."""
    decoder = Decoder(None, tag, bounds)
    try:
        records = [record for _, chunk in decoder.chunks("stdin", iter([data])) for record in chunk.records()]
    except SidecarError:  # an array and indented JSON are fine here
        return []
    if decoder.format in ("jsonl", "text") and decoder.by_line:
        return []
    if len(records) > MOST_RECORDS:
        raise SidecarError(_TOO_MUCH)
    warning = "it does not fit the format of the other lines, so it is read as a line of text"
    return [
        Given(record._replace(position=0), None)
        if record.body
        else Given(_text_record(record.source.removesuffix(b"\n"), tag), None, warning)
        for record in records
    ]


def _text_record(text: bytes, tag: bytes) -> Record:
    return Record(b"\x81\xa3log" + pack_text(text.removesuffix(b"\r")), None, text, Origin(tag))


def _as_lines(data: bytes, as_text: bool, bounds: Bounds) -> bytes:
    detect.check_is_text("stdin", data[: stream.START_BYTES], as_text)
    blocks = stream.without_holes(stream.without_bom(iter([data])), lambda size: None)
    return b"".join(stream.whole_lines("stdin", blocks, bounds.size_bytes))


def read_records(arguments: Sequence[bytes], as_text: bool, tag: bytes, bounds: Bounds) -> Iterator[Given]:
    data = b"" if arguments else _standard_input()
    if not as_text and (records := _as_run_reads(data, tag, bounds)):
        yield from records
        return
    texts: list[bytes] = []
    for given in arguments or [_as_lines(data, as_text, bounds)]:
        objects = [] if as_text else _objects(given, bounds)
        texts += filter(bytes.strip, objects or ([given] if arguments else given.split(b"\n")))
    if not texts:
        raise SidecarError("there is no record to explain; give one as an argument, or on standard input")
    if len(texts) > MOST_RECORDS:
        raise SidecarError(_TOO_MUCH)
    for text in texts:
        body = b"" if as_text else _object(text, bounds)
        if body and tap_lines.starts_with_one(line := text.replace(b"\n", b" ")):
            yield from (Given(chunk.record(0), name) for name, chunk in tap_lines.unwrap(line, tag, bounds))
            continue
        is_broken = not body and not as_text and text.lstrip().startswith(b"{")
        warning = "it is not a JSON object within limits.depth, so it is read as a line of text" * is_broken
        yield Given(Record(body, None, text, Origin(tag)) if body else _text_record(text, tag), None, warning)
