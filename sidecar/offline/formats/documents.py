"""Turns a stream of JSON documents, indented or not, into JSON lines. It holds only one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from sidecar.errors import SidecarError

_OBJECT = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*)?(?=\{)")
_INDENT = re.compile(rb"[\r\n][ \t\r\n]*")  # a string cannot hold a line end
_RETRIED_BYTES = 1 << 20  # a longer object is parsed again only when twice as much of it has come
_skip = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len).raw_decode


class Wrapper(NamedTuple):
    """The text around the records of a document."""

    opening: re.Pattern[str]
    closing: re.Pattern[str]
    name: str


ARRAY = Wrapper(re.compile(r"\s*\[", re.ASCII), re.compile(r"\s*\]", re.ASCII), "[...]")
RECORDS = Wrapper(
    re.compile(r'\s*\{\s*"Records"\s*:\s*\[', re.ASCII), re.compile(r"\s*\]\s*\}", re.ASCII), '{"Records": [...]}'
)


def as_lines(name: str, blocks: Iterator[bytes], wrapper: Wrapper | None, max_bytes: int) -> Iterator[bytes]:
    """Yields a line for each item inside the wrapper. If there is none, each document is a record."""
    text, offset = "", 0  # as Latin-1, a character is a byte
    is_open, needed = False, 0
    while True:
        block = next(blocks, None)
        text += (block or b"").decode("latin-1")
        if block is not None and len(text) < needed:
            continue
        at, lines = 0, []
        while True:
            if wrapper and (edge := (wrapper.closing if is_open else wrapper.opening).match(text, at)):
                at, is_open = edge.end(), not is_open
            elif (is_open or not wrapper) and (start := _OBJECT.match(text, at)) and (end := _end(text, start.end())):
                lines.append(_INDENT.sub(b"", text[start.end() : end].encode("latin-1")) + b"\n")
                at = end
            else:
                break
        if lines:
            yield b"".join(lines)
        rest = text[at:].lstrip(" \t\r\n")
        text, offset = rest, offset + len(text) - len(rest)
        needed = min(2 * len(text), max_bytes) if len(text) > _RETRIED_BYTES else 0
        if len(text) > max_bytes or (block is None and (text or is_open)):
            what = f"an object in {wrapper.name}" if wrapper else "a JSON object"
            causes = "The file is damaged, " + ("a record passes limits.chunk_size" if block else "it is cut short")
            raise SidecarError(f"{name}: expected {what} at byte {offset}. {causes}, or it needs another --format")
        if block is None:
            return


def _end(text: str, start: int) -> int:
    """Returns 0 if the object is not whole."""
    try:
        return _skip(text, start)[1]
    except (ValueError, RecursionError):
        return 0
