"""Tells whether two records of a sample differ in severity or status, by the words and codes that `condense` protects.

Records of one `condense` pattern never do. So the kernel finds each record's pattern, and only one record of each
pattern goes through the slow tokenizer that can say which words those are.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record
from sidecar.kernel.python.condense.tokens import LITERAL, Tokenizer, Unreadable
from sidecar.kernel.types import DIGEST_BYTES, Word
from sidecar.rules.condense import Condense, vocabulary

_TOKENIZER = Tokenizer(vocabulary.WORDS, vocabulary.STEMS)
_KEYS = Word.CODE_KEY | Word.LEVEL_KEY | Word.PRIORITY_KEY | Word.OTLP_LEVEL_KEY
_UNLIMITED = 2**62


class _Outcome(NamedTuple):
    protected: list[tuple[bytes, bytes]]  # what counts of each token that tells an outcome, and its text
    statuses: dict[int, int]  # by position, the numbers that could be an HTTP status though nothing says so


class Outcomes:
    """Records are known by their place in the sample."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self._patterns = list(_patterns(chunks))
        self._by_pattern: dict[bytes, _Outcome] = {}

    def differ(self, left: tuple[int, Chunk, int], right: tuple[int, Chunk, int]) -> bool:
        """Each record is given as its place, its chunk and its index in that chunk."""
        if self._patterns[left[0]] == self._patterns[right[0]]:
            return False
        first, second = self._of_pattern(*left), self._of_pattern(*right)
        if [word for word, _ in first.protected] != [word for word, _ in second.protected]:
            return True
        # A pattern does not fix all of its numbers, so these are read from the records themselves.
        return bool(
            _opposite_statuses(first, second)
            and _opposite_statuses(*(_outcome(chunk.record(index)) for _, chunk, index in (left, right)))
        )

    def _of_pattern(self, place: int, chunk: Chunk, index: int) -> _Outcome:
        if (pattern := self._patterns[place]) not in self._by_pattern:
            self._by_pattern[pattern] = _outcome(chunk.record(index))
        return self._by_pattern[pattern]


def contrast(kept: Record, merged: Record) -> tuple[str, str]:
    """Returns the words or codes in which two records' outcomes differ, such as `200` and `500`."""
    ours, theirs = _outcome(kept), _outcome(merged)
    left, right = ours.protected, theirs.protected
    while left and right and left[0][0] == right[0][0]:
        del left[0], right[0]
    while left and right and left[-1][0] == right[-1][0]:
        del left[-1], right[-1]
    if not left and not right and (statuses := _opposite_statuses(ours, theirs)):
        return statuses
    first, second = (b" ".join(text for _, text in side).decode(errors="replace") for side in (left, right))
    return first or "(nothing)", second or "(nothing)"


def _opposite_statuses(left: _Outcome, right: _Outcome) -> tuple[str, str] | None:
    pairs = ((status, right.statuses.get(position, status)) for position, status in left.statuses.items())
    return next(((str(ours), str(theirs)) for ours, theirs in pairs if ours // 100 != theirs // 100), None)


def _patterns(chunks: list[Chunk]) -> Iterator[bytes]:
    """Each record gets a tag of its own, or an indented line would take the pattern of the line before it."""
    condenser = kernel.Condenser(Condense(summary=False).spec, vocabulary.TOKENIZER)
    for chunk in chunks:
        records = enumerate(chunk.records())
        apart = Chunk([Record(r.body, origin=Origin(b"%d" % index, r.origin.context)) for index, r in records])
        one_group, none_dropped = b"\1" * (DIGEST_BYTES * len(apart)), bytes(len(apart))
        _, _, digests = condenser.admit(apart, apart, one_group, none_dropped, 0, _UNLIMITED)
        condenser.drain(0, _UNLIMITED)
        yield from (digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES))


def _outcome(record: Record) -> _Outcome:
    outcome, key = _Outcome([], {}), 0
    try:
        tokens = _TOKENIZER._read(record, ()).tokens
    except Unreadable:
        return outcome
    for position, token in enumerate(tokens):
        is_word = token.flags & (Word.PROTECTED | Word.ERROR)
        # A ratio or a klog level is spelled differently from its text. A syslog priority follows `<`.
        is_code = token.status or token.spelling != token.text or token.text == b"0" or token.before == ord("<")
        if token.kind == LITERAL and not token.is_key and (is_word or is_code or key & _KEYS):
            outcome.protected.append((token.spelling.lower(), token.text))
        elif token.status > 0:
            outcome.statuses[position] = token.status
        key = token.flags
    return outcome
