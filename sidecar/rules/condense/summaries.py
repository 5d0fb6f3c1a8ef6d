"""The `dedup` field of a summary."""

import contextlib
import functools
import re
from collections.abc import Iterator

from sidecar.chunk import SECOND, UNREADABLE, Chunk, pack, unpack
from sidecar.kernel.types import RELEASED, SUMMARY_BYTES, Path, Summary
from sidecar.times import rfc3339

_MOST_VALUE_BYTES = 600
_VALUES = b"dedup", b"values"
_FIRST_EXAMPLE, _WORD = re.compile(r"(?:\S*: )?(\S*)"), re.compile(r"[^\W_]+")


def _short_id(pattern_id: int) -> str:
    return f"{pattern_id >> 16:012x}"


@functools.lru_cache(maxsize=1024)  # the summaries that leave together have times from the same few minutes
def _second(seconds: int) -> str:
    return rfc3339(seconds * SECOND, "seconds").removesuffix("Z")


def _time(time_ns: int) -> str:
    return f"{_second(time_ns // SECOND)}.{time_ns // 1_000_000 % 1000:03}Z"


def _values(summary: Summary) -> list[str]:
    """Such as `user: 8841 1207 …`. Spaces part the examples, so that a full-text search finds each of them.

    They take no more bytes than the summary has saved.
    """
    room, listed = min(summary.saved_bytes - SUMMARY_BYTES, _MOST_VALUE_BYTES), []
    for label, examples, more in summary.values:
        text = b" ".join([label + b":"] * bool(label) + examples + ["…".encode()] * more)
        if len(text) + 3 <= room and (decoded := text.decode(errors="replace")) not in listed:
            room -= len(text) + 3
            listed.append(decoded)
    return listed


def with_summaries(chunk: Chunk, summaries: list[Summary]) -> Chunk:
    if not summaries:
        return chunk
    fields: list[bytes | None] = [None] * len(chunk)
    for summary in summaries:
        first, last = _time(summary.first_ns), _time(summary.last_ns)
        field = {"count": summary.repeats, "first": first, "last": last, "id": _short_id(summary.id)}
        fields[summary.place] = pack(field | {"values": _values(summary)})
    return chunk.write((b"dedup",), fields)[0]


def _words(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _words(item)
    else:
        yield from _WORD.findall(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def without_examples(chunk: Chunk, path: Path) -> Chunk:
    """Take the examples of one field out of the summaries, before that field is removed.

    The first example in each list is from the summary's own record, and that shows which field the list is about.
    """
    if 1 not in chunk.flagged(RELEASED) or 1 not in chunk.present(_VALUES):
        return chunk
    fields: list[bytes | None] = [None] * len(chunk)
    for index, (value, listed) in enumerate(zip(chunk.read(path), chunk.read(_VALUES), strict=True)):
        with contextlib.suppress(*UNREADABLE):
            if value and listed and isinstance(lists := unpack(listed), list):
                words = f" {' '.join(_words(unpack(value)))} "
                left = [each for each in lists if not _is_from(each, words)]
                fields[index] = pack(left) if len(left) < len(lists) else None
    return chunk.write(_VALUES, fields)[0]


def _is_from(examples: object, words: str) -> bool:
    """An example may be part of a word, as after `\\n` in JSON text. But a short one would be found there by chance."""
    found = _FIRST_EXAMPLE.match(examples) if isinstance(examples, str) else None
    return bool(found and all((word if len(word) > 3 else f" {word} ") in words for word in _words(found[1])))
