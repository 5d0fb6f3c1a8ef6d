"""What a piece of text is, whatever stands around it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from sidecar.kernel.types import DURATION, PLAIN, Word

LITERAL, WORD, NAME, NUMBER, TIME = range(5)  # a word or a name may be learned to vary; a number or a time always does

DIGITS = b"0123456789"
LEVEL_KEYS = Word.LEVEL_KEY | Word.PRIORITY_KEY | Word.OTLP_LEVEL_KEY
OUTCOME = Word.PROTECTED | Word.TROUBLE
_KEYS = LEVEL_KEYS | Word.CODE_KEY | Word.STATUS_KEY | Word.EXIT_KEY | Word.TEXT_KEY | Word.ID_KEY | Word.TIME_KEY
_KEYS |= Word.SIZE_KEY | Word.DURATION_KEY | Word.PERCENTAGE_KEY
_ROLES = Word.TRACE_KEY | Word.IGNORED | Word.SOURCE | Word.OUTER_SOURCE | Word.MESSAGE | Word.SUMMARY
_ROLES |= Word.SEVERE | Word.MILD | Word.OWN_LEVEL
_LONGEST_IDEOGRAPHIC_NAME = 12  # bytes, which are four characters; a longer run is a phrase

_SUBWORDS = re.compile(rb"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RATIO = re.compile(rb"([0-9]{1,5})/([0-9]{1,5})")
_CISCO = re.compile(rb"%[A-Z][^-]*-[^-]*-")  # such as %LINK-3-UPDOWN, where 3 is the severity
_CACHE_STATUS = re.compile(rb"[A-Z_]+/[1-5][0-9][0-9]")  # such as TCP_MISS/503
_LETTERS = re.compile(rb"[A-Za-z\x80-\xff]+")
_AMOUNT = re.compile(rb"(0|[1-9][0-9]*)(?:\.([0-9]+))?([^0-9]*)")
_MOST_DIGITS = 15  # so that a float holds them exactly


class Piece(NamedTuple):
    kind: int
    flags: int
    spelling: bytes  # what counts of it in a pattern


_A_NUMBER, _A_TIME = Piece(NUMBER, 0, b""), Piece(TIME, 0, b"")


def is_alphabetic(piece: bytes) -> bool:
    return piece.isalpha() or bool(_LETTERS.fullmatch(piece))


def _without_ids(path: bytes) -> bytes:
    return b"/".join(b"0" if re.search(rb"[0-9]", part) else part for part in path.split(b"/"))


def _is_time(piece: bytes) -> bool:
    if piece.count(b":") >= 2:
        return piece[0] in DIGITS and piece[-1] in DIGITS + b"Z"
    separators = piece.translate(None, DIGITS)
    return not separators.strip(b"-/") and (len(separators) >= 2 or (len(piece) >= 10 and piece[0] in DIGITS))


class Vocabulary:
    def __init__(
        self,
        words: Sequence[tuple[bytes, int]],
        stems: Sequence[tuple[bytes, int]],
        units: Sequence[tuple[bytes, int, float]],
    ) -> None:
        self._words, self._stems = dict(words), stems
        self._any_stem = tuple(stem for stem, _ in stems)
        self.units = {name: (measure, factor) for name, measure, factor in units}
        self._cached = functools.lru_cache(maxsize=2048)(self._classify)

    def classify(self, piece: bytes) -> Piece:
        if piece.isdigit():  # it would only push words out of the cache
            return _A_TIME if len(piece) >= 10 else _A_NUMBER
        return self._cached(piece) if len(piece) <= 64 else self._classify(piece)

    def quantity(self, piece: bytes) -> tuple[float, int] | None:
        """The value and the measure of `-3`, `0.25`, `30ms` or `1m30s`. None for any other piece."""
        if piece.isdigit() and len(piece) <= _MOST_DIGITS and not piece.startswith(b"0"):
            return float(piece), PLAIN
        at = int(piece.startswith(b"-"))
        total, measure = 0.0, None
        while at < len(piece):
            if not (found := _AMOUNT.match(piece, at)):
                return None
            whole, unit = found[1], found[3]
            fraction = (found[2] or b"")[: max(_MOST_DIGITS - len(whole), 0)]
            own, factor = self.units.get(unit, (None, 0.0)) if unit else (PLAIN, 1.0)
            if own is None or len(whole) > _MOST_DIGITS or (measure is not None and own != DURATION):
                return None
            total += int(whole + fraction) / 10 ** len(fraction) * factor
            measure, at = own, found.end()
            if own != DURATION and at < len(piece):
                return None
        return None if measure is None else (-total if piece.startswith(b"-") else total, measure)

    def _classify(self, piece: bytes) -> Piece:
        piece = piece.partition(b"?")[0] if piece.startswith(b"/") else piece
        subwords = [word.lower() for word in _SUBWORDS.findall(piece)]
        has_digit = len(piece.translate(None, DIGITS)) < len(piece)
        flags = 0
        for word in subwords:
            if len(word) >= 4 or not has_digit:
                flags |= self._words.get(word, 0) & OUTCOME
                for stem, stem_flags in self._stems if word.startswith(self._any_stem) else ():
                    flags |= stem_flags if word.startswith(stem) else 0
        if piece.startswith(b"/") and not flags & Word.TROUBLE:
            return Piece(NAME, 0, _without_ids(piece))
        if has_digit:
            return _with_digits(piece, flags & Word.TROUBLE if b"/" in piece else flags, bool(subwords))
        flags |= self._words.get(piece, 0) & (Word.DATE | Word.UNIT | Word.HTTP)
        highest = max(piece, default=0)
        if subwords and highest < 0x80:
            flags |= self._words.get(subwords[-1], 0) & _KEYS | self._words.get(b"".join(subwords), 0) & (
                _KEYS | _ROLES
            )
        if flags & Word.DATE:
            return Piece(TIME, flags, b"")
        is_phrase = highest >= 0xE3 and len(piece) > _LONGEST_IDEOGRAPHIC_NAME
        is_capitals = highest <= 0xC2 and piece == piece.upper()
        is_drive = piece[:1].isupper() and piece[1:2] == b"/"
        if flags & OUTCOME or is_phrase or is_capitals or is_drive or piece.endswith((b"ed", b"ing")):
            return Piece(LITERAL, flags, piece)
        return Piece(WORD if is_alphabetic(piece) else NAME, flags, piece)


def _with_digits(piece: bytes, flags: int, has_letters: bool) -> Piece:
    if piece.startswith((b"k8s.", b"k8s_")):
        return Piece(NUMBER, Word.SOURCE, b"")
    if _CISCO.match(piece):
        return Piece(LITERAL, flags, piece)
    if piece.startswith(b"HTTP/"):
        return Piece(LITERAL, Word.CODE_KEY | Word.STATUS_KEY | Word.HTTP, piece)
    if _CACHE_STATUS.fullmatch(piece):
        return Piece(LITERAL, flags | Word.HTTP | Word.STATUS_KEY, piece)
    if flags or max(piece) > 0xC2:  # the µ of µs is below this
        return Piece(LITERAL, flags, piece.translate(None, DIGITS))
    if ratio := _RATIO.fullmatch(piece):
        part, whole = int(ratio[1]), int(ratio[2])
        return Piece(LITERAL, 0, b"0/n" if not part else b"n/n" if part == whole else b"m/n")
    if _is_time(piece):
        return _A_TIME
    if has_letters and b"/" in piece:
        return Piece(NAME, 0, _without_ids(piece))
    return _A_NUMBER
