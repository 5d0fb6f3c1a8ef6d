"""Finds what keeps a source's lines apart, by trying a fresh `condense` rule on a sample with parts left out."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from sidecar.chunk import UNREADABLE, Chunk, Record, fields, pack, raw
from sidecar.kernel import conventions
from sidecar.kernel.types import TAG, Path, Reason
from sidecar.options.paths import FieldPath
from sidecar.rules.base import Cause, RuleContext, RuleOptions
from sidecar.rules.condense import Condense

_MOST_SUSPECTS, _DEEPEST, _LONGEST_NAME = 8, 4, 64
_MOST_WORDS, _FARTHEST = 100, 9  # that are read in a line, and from a word back to the word that names it
_GAP, _PIECE = r'[\s=:,"]', r'[^\s=:,"]'  # Python and RE2 read these alike
_PIECES = re.compile(f"{_PIECE}+", re.ASCII)
_TEXT_PATHS = [(name.encode(),) for name in conventions.TEXT]

Suspect = TypeVar("Suspect")


class _Place(NamedTuple):
    """A place in a line, such as the second piece after `user`."""

    word: str
    distance: int

    @property
    def pattern(self) -> str:
        if self.word:
            step = f"{_GAP}+{_PIECE}+"
            return self.word + (step if self.distance == 1 else f"({step}){{{self.distance}}}")
        return f"^{_GAP}*{_PIECE}+" + (f"({_GAP}+{_PIECE}+){{{self.distance - 1}}}" if self.distance > 1 else "")


def find_cause(rule: RuleOptions, records: Sequence[Record], were_edited: bool) -> Cause:
    """`records` passed the rule as the first of their patterns. Only `condense` gives that reason."""
    options = msgspec.structs.replace(cast(Condense, rule), errors="count", outliers=False, max_count=0, max_size=None)
    chunk, goal = Chunk(list(records)), len(records) // 2

    def merges(trial: Chunk) -> bool:
        return options.start("diagnosis").apply(trial, RuleContext(0)).reasons.count(Reason.FIRST) <= goal

    if merges(chunk):
        return Cause("edited" if were_edited else "seldom")
    try:
        suspects = _varying_fields(records)
        texts = [path for path in suspects if _is_text(chunk, path)]
        suspects.sort(key=texts.__contains__)  # the last is the first to be cleared
        paths = _needed(suspects, lambda some: merges(_without_fields(chunk, some)))
        if others := [path for path in paths if path not in texts]:
            return _of_fields(options, others)
        for path in paths:
            rest = _without_fields(chunk, [each for each in paths if each != path])
            if place := _place_that_differs(rest, path, merges):
                return Cause("word", [str(FieldPath(path))], place.word, place.pattern)
    except UNREADABLE:
        pass
    return Cause("varied")


def _needed(suspects: list[Suspect], mends: Callable[[list[Suspect]], bool]) -> list[Suspect]:
    """The suspects that must all be left out. It is empty if leaving out every one does not help."""
    if not suspects or not mends(suspects):
        return []
    needed = suspects
    for suspect in reversed(suspects):
        rest = [each for each in needed if each != suspect]
        if rest and mends(rest):
            needed = rest
    return needed


def _most_varied(values: dict[Suspect, set[str]], records: int) -> list[Suspect]:
    varied = [suspect for suspect, seen in values.items() if len(seen) >= records // 4]
    return sorted(varied, key=lambda suspect: -len(values[suspect]))[:_MOST_SUSPECTS]


def _is_number(text: str) -> bool:
    """The rule merges across numbers and times by itself, unless they name a source."""
    return not any(char.isalpha() for char in text.replace("T", "").replace("Z", ""))


def _leaves(members: dict[Any, Any], parent: Path) -> Iterator[tuple[Path, object]]:
    """A map counts too, by its keys, since those may be what differs."""
    for name, value in members.items():
        if isinstance(name, str) and len(name) <= _LONGEST_NAME:
            path = (*parent, raw(name))
            if isinstance(value, dict) and len(path) < _DEEPEST:
                yield path, list(value)
                yield from _leaves(value, path)
            else:
                yield path, value


def _varying_fields(records: Sequence[Record]) -> list[Path]:
    values: defaultdict[Path, set[str]] = defaultdict(set)
    for record in records:
        values[TAG].add(repr(record.origin.tag))
        for path, value in _leaves(fields(record), ()):
            values[path].add(repr(value))
    numbers = {path: values.pop(path) for path in list(values) if all(map(_is_number, values[path]))}
    return _most_varied(values, len(records)) + _most_varied(numbers, len(records))


def _is_text(chunk: Chunk, path: Path) -> bool:
    """Ignoring a message would merge anything, so it is no way out."""
    texts = (chunk.text(index, path) or b"" for index in range(len(chunk)))
    return path in _TEXT_PATHS or sum(text.count(b" ") >= 3 for text in texts) > len(chunk) // 2


def _without_fields(chunk: Chunk, paths: list[Path]) -> Chunk:
    for path in paths:
        if path == TAG:
            chunk = Chunk([record._replace(origin=record.origin._replace(tag=b"")) for record in chunk.records()])
        else:
            chunk = chunk.remove(path)
    return chunk


def _of_fields(options: Condense, paths: list[Path]) -> Cause:
    if TAG in paths:
        return Cause("tag")
    found = list(map(FieldPath, paths))
    if in_by := [str(path) for path in options.by if any(map(path.overlaps, found))]:
        return Cause("by", in_by)
    return Cause("fields", list(map(str, found)))


def _pieces(text: str) -> list[re.Match[str]]:
    return list(itertools.islice(_PIECES.finditer(text), _MOST_WORDS))


def _places(text: str, usual_words: set[str]) -> Iterator[tuple[_Place, re.Match[str]]]:
    word, distance = "", 0
    for piece in _pieces(text):
        distance += 1
        if piece[0] in usual_words:
            word, distance = piece[0], 0
        elif distance <= _FARTHEST:
            yield _Place(word, distance), piece


def _place_that_differs(chunk: Chunk, path: Path, merges: Callable[[Chunk], bool]) -> _Place | None:
    texts = [(chunk.text(index, path) or b"").decode(errors="replace") for index in range(len(chunk))]
    lines_with: defaultdict[str, int] = defaultdict(int)
    for text in texts:
        for word in {piece[0] for piece in _pieces(text)}:
            lines_with[word] += 1
    usual_words = {word for word, lines in lines_with.items() if lines >= len(texts) // 4 and _is_word(word)}
    places = [list(_places(text, usual_words)) for text in texts]
    values: defaultdict[_Place, set[str]] = defaultdict(set)
    for place, piece in itertools.chain.from_iterable(places):
        if not _is_number(piece[0]):
            values[place].add(piece[0])

    def mends(some: list[_Place]) -> bool:
        blanked = []
        for text, found in zip(texts, places, strict=True):
            for place, piece in reversed(found):
                if place in some:
                    text = f"{text[: piece.start()]}x{text[piece.end() :]}"
            blanked.append(pack(text))
        return merges(chunk.write(path, blanked)[0])

    needed = _needed(_most_varied(values, len(texts)), mends)
    return needed[0] if len(needed) == 1 else None


def _is_word(text: str) -> bool:
    """It must also stand for itself in a pattern."""
    return len(text) <= _LONGEST_NAME and text.replace("_", "").replace("-", "").isalpha()
