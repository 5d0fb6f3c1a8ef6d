"""A record as `condense` sees it: a list of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sidecar.kernel.python.condense.trace_ids import TraceId, trace_id_of
from sidecar.kernel.python.condense.words import LITERAL, NUMBER, OUTCOME
from sidecar.kernel.types import DURATION, PLAIN, Word

HEAD_WORDS = 24  # of each field; after those only the outcomes count, so lists and optional parts make no patterns


@dataclass(slots=True)
class Token:
    text: bytes
    spelling: bytes  # what counts of it in a pattern
    kind: int
    flags: int
    before: int  # the last delimiter before it
    label: bytes = b""  # its key, or the word before it, or else the name of its field
    quantity: float | None = None  # in milliseconds, if it has a unit of time
    measure: int = PLAIN
    status: int = 0  # it is an HTTP status if the line is about HTTP; -1 if it is sure to be one
    is_key: bool = False
    has_key: bool = False
    is_id: bool = False
    is_code: bool = False  # it is literal because of its key
    is_loose: bool = False  # a word that follows no other word, and so needs more evidence that it varies
    is_hidden: bool = False  # a summary must not list it
    in_tail: bool = False

    def make_code(self, spelling: bytes) -> None:
        self.kind, self.spelling = LITERAL, spelling
        self.is_code, self.quantity = True, None

    @property
    def is_outcome(self) -> bool:
        return self.is_code or (self.kind == LITERAL and bool(self.flags & OUTCOME))


@dataclass(slots=True)
class Line:
    tokens: list[Token] = field(default_factory=list)
    source: int = 0  # a hash of where the record comes from
    message: bytes | None = None
    is_trouble: bool = False  # it has a word such as `timeout`, or a code that is not a success
    is_severe: bool | None = None  # what its severity says
    severity_rank: int = 0
    is_in_data: bool = False  # the field that is being read is neither the record's own level nor its message
    has_failed: bool = False  # it has a failing status
    has_frames: bool = False
    trace_id: TraceId | None = None
    hidden: Sequence[bytes] = ()  # the names of the fields that a later rule may remove or overwrite

    @property
    def is_error(self) -> bool:
        return bool(self.is_severe) or self.has_failed

    def note_severity(self, is_severe: bool, is_field: bool = False) -> None:
        """The record's own outranks one in its data, and then a level that has a key outranks a word in the text."""
        rank = 2 * (not self.is_in_data) + is_field
        if self.is_severe is None or rank + is_field > self.severity_rank:  # the first word, or the last field
            self.is_severe, self.severity_rank = is_severe, rank
        self.is_trouble |= is_severe

    def note_trace_id(self, text: bytes, has_key: bool) -> None:
        """The first that is sure counts, or else the first guess."""
        if not (self.trace_id and self.trace_id.is_sure) and (found := trace_id_of(text, has_key)):
            self.trace_id = found if found.is_sure else self.trace_id or found

    def use_trace_names(self, names: Sequence[bytes]) -> None:
        """An id under one of these keys outranks the others."""
        for token in self.tokens:
            if token.has_key and token.label in names and (found := trace_id_of(token.text, True)):
                self.trace_id = found
                return

    def hide_since(self, first: int, name: bytes) -> None:
        """Mark the tokens of a field, if it is hidden. The name may be one part of a flat key."""
        if self.hidden and any(part in self.hidden for part in name.split(b".")):
            for token in self.tokens[first:]:
                token.is_hidden = True

    def mark_tail(self, first: int, head_words: int = HEAD_WORDS) -> None:
        if len(self.tokens) - first <= head_words:
            return
        words = 0
        for token in self.tokens[first:]:
            token.in_tail |= words >= head_words and not self.has_frames
            words += token.kind < NUMBER

    def read_as_http(self) -> None:
        """In a line about HTTP, the status is the first number that could be one, unless the line names it.

        A bare number with a fraction is the time that the request took. After it, 500 to 504 are an upstream's.
        """
        if not any(token.flags & Word.HTTP for token in self.tokens):
            return
        self.message = self.message or None  # as in Traefik's records, which are no blank lines of a stack trace
        has_status = any(token.status < 0 for token in self.tokens)
        is_after_time = False
        for token in self.tokens:
            is_time = token.quantity is not None and token.measure == PLAIN and b"." in token.text and not token.has_key
            if token.status > 0 and (not has_status or (is_after_time and 500 <= token.status <= 504)):
                token.make_code(token.text)
                self.is_trouble |= token.status >= 400
                self.has_failed |= token.status >= 500 and not has_status
                has_status = True
            elif is_time:
                token.measure = DURATION
            is_after_time = is_time
