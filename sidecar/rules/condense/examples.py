"""Keeps a removed field's values out of the examples that summaries list."""

import contextlib
import re
from collections.abc import Iterator

from sidecar.chunk import UNREADABLE, Chunk, pack, unpack
from sidecar.kernel.types import RELEASED, Path

_VALUES = b"dedup", b"values"
_FIRST_EXAMPLE, _WORD = re.compile(r"(?:\S*: )?(\S*)"), re.compile(r"[^\W_]+")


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
