"""Masks remove the parts of a string that should not count in a key, such as numbers and ids."""

import itertools
import re
import unicodedata
from collections.abc import Iterator

from sidecar.kernel.syntax import compile_re2, pattern_size
from sidecar.kernel.types import MAX_MATCHES, NUMBER_MARK, PATTERN_MARK, MaskSpec, Token

_NUMBER = bytes([NUMBER_MARK])
_DIGITS = re.compile(b"[0-9]+")
_LATER_DIGITS = re.compile(b"(?<=%b)[.,]%b" % (_NUMBER, _NUMBER))  # they belong to the number before them
_SEVERITY_DIGITS = 5
_WORD, _SPACE, _PUNCTUATION, _OTHER = range(4)


class Pattern:
    """A user's regular expression, in RE2's syntax. An invalid pattern raises ValueError with the cause."""

    def __init__(self, pattern: str) -> None:
        self._regex = compile_re2(pattern, pattern_size(pattern))

    def found_in(self, text: bytes) -> bool:
        return self._regex.search(text) is not None

    def _end_in(self, text: bytes) -> int | None:
        """Where the first match ends."""
        found = self._regex.search(text)
        return found.end() if found else None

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


def _any_token(tokens: list[Token]) -> re.Pattern[bytes]:
    """Return a pattern with an empty group after each token. A group around the token would make it slower."""
    choices = (
        f"(?<={after})(?:" + "|".join(f"(?:{token.pattern})(?={token.before})()" for token in run) + ")"
        for after, run in itertools.groupby(tokens, lambda token: token.after)
    )
    return re.compile(f"(?!(?<=[0-9A-Za-z])[A-Za-z])(?:{'|'.join(choices)})".encode())  # none starts inside a word


class Masks:
    def __init__(self, spec: MaskSpec) -> None:
        self._spec = spec
        self._severity_fields = frozenset(name.encode() for name in spec.severity_fields)
        self._remove = None if spec.remove is None else re.compile(spec.remove.encode())
        self._keep = None if spec.keep is None else Pattern(spec.keep)
        self._pattern = None if spec.pattern is None else Pattern(spec.pattern)
        self._words = frozenset(spec.words)
        tokens = list(spec.tokens)
        if spec.numbers:  # unlike a token, a number may touch a letter
            tokens += [Token("[-+]", b"", before="[0-9]"), Token("[0-9]+", _NUMBER, after="", before="")]
        self._tokens = _any_token(tokens) if tokens else None
        self._marks = [token.mark for token in tokens]
        self._tails = [None if t.tail is None else re.compile(rf"(?:{t.tail})\Z".encode()) for t in tokens]

    def apply(self, text: bytes) -> bytes:
        if self._remove:
            text = self._remove.sub(b"", text)
        if self._keep is None:
            return self._mask(text)
        return b"".join(self._mask(gap) + kept for gap, kept, _ in self._keep._split(text))

    def is_severity(self, name: bytes, text: bytes) -> bool:
        """Whether this field holds a severity as digits. Of a flat key such as `log.level`, the last part counts."""
        is_number = len(text) <= _SEVERITY_DIGITS and text.isdigit()
        return is_number and name.rpartition(b".")[2].lower() in self._severity_fields

    def _replacement(self, found: re.Match[bytes]) -> bytes:
        index = (found.lastindex or 0) - 1
        if (tail := self._tails[index]) is None:
            return self._marks[index]
        if masked := tail.search(word := found[0]):
            return word[: masked.start()] + self._marks[index]
        return _DIGITS.sub(_NUMBER, word) if self._spec.numbers else word

    def _mask(self, text: bytes) -> bytes:
        spec = self._spec
        if self._pattern:
            pieces = self._pattern._split(text)
            text = b"".join(gap + (bytes([PATTERN_MARK]) if matched else rest) for gap, rest, matched in pieces)
        if self._tokens:
            text = self._tokens.sub(self._replacement, b"\n%b\n" % text)[1:-1]
        if spec.numbers:
            text = _LATER_DIGITS.sub(b"", text)
        if spec.case or spec.words or spec.punctuation or spec.whitespace:
            text = self._prose(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return text

    def _prose(self, text: str) -> str:
        """Remove listed words and the space after them. Remove punctuation, leaving a space between two words."""
        spec = self._spec
        runs = [(kind, "".join(run)) for kind, run in itertools.groupby(text.casefold() if spec.case else text, _kind)]
        out: list[str] = []
        last_kind = _OTHER
        needs_space = dropped_word = False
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
