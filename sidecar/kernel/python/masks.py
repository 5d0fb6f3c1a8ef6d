"""Masks remove the parts of a string that should not count in a key, such as numbers and ids."""

import itertools
import re
import unicodedata
from collections.abc import Iterator

from sidecar.kernel.syntax import compile_re2
from sidecar.kernel.types import MAX_MATCHES, NUMBER_MARK, PATTERN_MARK, MaskSpec

_NUMBER = bytes([NUMBER_MARK])
_DECIMALS = re.compile(rb"(?<=%b)\.%b" % (_NUMBER, _NUMBER))
_WORD, _SPACE, _PUNCTUATION, _OTHER = range(4)


class Pattern:
    """A user's regular expression, in RE2's syntax. An invalid pattern raises ValueError with the cause."""

    def __init__(self, pattern: str) -> None:
        self._regex = compile_re2(pattern)

    def found_in(self, text: bytes) -> bool:
        return self._regex.search(text) is not None

    def _split(self, text: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
        """Yield (text before a match, the match, True), and finally (the rest, any unsearched text, False)."""
        done = at = 0
        for _ in range(MAX_MATCHES):
            found = self._regex.search(text, at) if at <= len(text) else None
            if found is None:
                yield text[done:], b"", False
                return
            start, end = found.span()
            at = end + (start == end)
            if start < end:
                yield text[done:start], text[start:end], True
                done = end
        yield b"", text[done:], False


def _kind(char: str) -> int:
    category = unicodedata.category(char)[0]
    if category in "LMN" or char == "_" or "\udc80" <= char <= "\udcff":  # a mark or stray byte is part of a word
        return _WORD
    if category == "Z" or char in "\t\n\v\f\r\x85":
        return _SPACE
    return _PUNCTUATION if category == "P" else _OTHER


class Masks:
    def __init__(self, spec: MaskSpec) -> None:
        self._spec = spec
        self._keep = None if spec.keep is None else Pattern(spec.keep)
        self._pattern = None if spec.pattern is None else Pattern(spec.pattern)
        self._words = frozenset(spec.words)
        # A token must not touch an ASCII letter or digit. A number may, and its minus sign is removed with it.
        choices = [rf"(?<![0-9A-Za-z])({pattern})(?![0-9A-Za-z])" for pattern, _ in spec.tokens]
        self._marks = [bytes([mark]) for _, mark in spec.tokens]
        if spec.numbers:
            choices += [r"([0-9]+)", r"(?<![0-9A-Za-z])(-)(?=[0-9])"]
            self._marks += [_NUMBER, b""]
        self._tokens = re.compile("|".join(choices).encode()) if choices else None

    def apply(self, text: bytes) -> bytes:
        if self._keep is None:
            return self._mask(text)
        return b"".join(self._mask(gap) + kept for gap, kept, _ in self._keep._split(text))

    def _mask(self, text: bytes) -> bytes:
        spec = self._spec
        if self._pattern:
            pieces = self._pattern._split(text)
            text = b"".join(gap + (bytes([PATTERN_MARK]) if matched else rest) for gap, rest, matched in pieces)
        if self._tokens:
            text = self._tokens.sub(lambda found: self._marks[(found.lastindex or 0) - 1], text)
        if spec.numbers:
            text = _DECIMALS.sub(b"", text)
        if spec.case or spec.words or spec.punctuation or spec.whitespace:
            text = self._prose(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return text

    def _prose(self, text: str) -> str:
        """Remove listed words and the space after them. Remove punctuation, leaving a space between two words."""
        spec = self._spec
        runs = [(kind, "".join(run)) for kind, run in itertools.groupby(text.casefold() if spec.case else text, _kind)]
        out: list[str] = []
        last_kind, needs_space, dropped_word = _OTHER, False, False
        for kind, run in runs:
            after_dropped_word, dropped_word = dropped_word, kind == _WORD and run.casefold() in self._words
            if dropped_word or (kind == _SPACE and after_dropped_word):
                continue
            if kind == _PUNCTUATION and spec.punctuation:
                needs_space = needs_space or last_kind == _WORD
            elif kind == _SPACE and spec.whitespace:
                needs_space, last_kind = True, _SPACE
            else:
                if out and needs_space and (last_kind == _SPACE or kind == _WORD):
                    out.append(" ")
                out.append(run)
                last_kind, needs_space = kind, False
        return "".join(out)
