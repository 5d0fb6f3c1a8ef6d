"""Reads the records to explain, from arguments or from standard input."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from sidecar import kernel
from sidecar.chunk import Origin, Record, pack_text
from sidecar.errors import SidecarError
from sidecar.kernel.types import Bounds
from sidecar.offline import tap_lines
from sidecar.offline.source import Source, whole_lines

MOST_RECORDS, MOST_BYTES = 1000, 4 << 20
_TOO_MUCH = f"explain takes at most {MOST_RECORDS:,} records and {MOST_BYTES >> 20} MiB; for more, use sidecar run"


class Given(NamedTuple):
    record: Record
    tenant: str | None  # a line from `tap` or `recall` names one
    warning: str = ""


def _object(text: bytes, bounds: Bounds) -> bytes:
    """The body of a JSON object, which may be indented over several lines. It is empty if the text is anything else."""
    chunk = kernel.read_lines(text.replace(b"\n", b"\r"), True, b"", bounds)  # both are only white space to JSON
    return chunk.record(0).body if chunk else b""


def _objects(text: bytes, bounds: Bounds) -> list[bytes]:
    """The objects of a JSON array, or indented ones that follow each other as from `jq`. Other text has none."""
    try:
        parts = list(map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw])))
    except (ValueError, RecursionError):
        parts = re.split(rb"(?m)(?<=^})\s+", text.strip())
    return parts if all(_object(part, bounds) for part in parts) else []


def _standard_input(bounds: Bounds) -> bytes:
    data = b""
    for lines in whole_lines("stdin", Source("-").blocks(), bounds.size_bytes):
        if len(data := data + lines) > MOST_BYTES:
            raise SidecarError(_TOO_MUCH)
    return data


def read_records(arguments: Sequence[bytes], as_text: bool, tag: bytes, bounds: Bounds) -> Iterator[Given]:
    texts: list[bytes] = []
    for given in arguments or [_standard_input(bounds)]:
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
        body = body or b"\x81\xa3log" + pack_text(text.removesuffix(b"\r"))
        yield Given(Record(body, None, text, Origin(tag)), None, warning)
