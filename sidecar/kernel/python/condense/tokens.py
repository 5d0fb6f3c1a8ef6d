"""Splits a record into tokens."""

import math
import re
from collections.abc import Sequence
from operator import itemgetter

import xxhash

from sidecar.errors import PeerError
from sidecar.kernel.python.condense.judge import add_token
from sidecar.kernel.python.condense.line import Line, Token
from sidecar.kernel.python.condense.words import LEVEL_KEYS, LITERAL, NUMBER, Vocabulary
from sidecar.kernel.python.formats.entries import entry_metadata
from sidecar.kernel.python.values import paths, walk
from sidecar.kernel.python.values.json_text import from_json
from sidecar.kernel.types import Path, Record, Word

MAX_RECORD_BYTES, MAX_TOKENS, MAX_DEPTH = 256 << 10, 8192, 16
_DATA_DEPTH = 4  # a `level` this deep is part of some data, and is not the record's
_TAIL_DEPTH = 5  # in a map this deep, as in the tail of a long field, only the outcomes count
_JSON_DEPTH = 2  # JSON in a message is read as if it were this deep
_WITH_METADATA, _SIXTEEN_BYTES = b"\x92\x92\xd7\x00", b"\xc4\x10"  # how such an entry and such a value start

_DELIMITERS = rb"\x00-\x20=,;:|()\[\]{}<>\"'`.\\"
_PATH = rb"/(?:[^\x00-\x20,;|()\[\]{}<>\"'`\\]*[^%b])?" % _DELIMITERS  # with its query
_ADDRESS = rb"(?:[0-9a-fA-F]{1,4}::?(?=[0-9a-fA-F]))*"  # the start of a MAC or IPv6 address
_REST = rb'(?:[^%b]+|\\(?![ntr"])|(?<=[0-9]):(?=[0-9])|(?<!\.)\.(?=[^%b]))+' % (_DELIMITERS, _DELIMITERS)
_USER_AGENT = re.compile(rb"(?!HTTP/)[A-Za-z][A-Za-z-]*/v?[0-9]+\.[0-9]")
_MORE_PRODUCTS = re.compile(rb'(?: \([^()"]{0,200}\)| [A-Z][A-Za-z-]*/[0-9][0-9A-Za-z.]*)*')
_SCANNER = re.compile(rb' *(?:(%b|%b%b)|(\x1b\[[0-9;]*m|\\[ntr"]|.))' % (_PATH, _ADDRESS, _REST), re.DOTALL)
_FRAME = re.compile(rb"\t|\\t|  +(?:at|File) ")
_LINKS = b"=:\"'("
_FULL_WIDTH = re.compile(rb"\xef\xbc[\x81-\xa0]|\xe3\x80[\x80-\x91]")
_IDEOGRAPHS = re.compile(rb"(?:[\xe3-\xef][\x80-\xbf]{2})+")
_DIGIT_AND_LETTER = re.compile(rb"(?<=[0-9])(?=[\xc3-\xe1])|(?<=[\xc3-\xdf][\x80-\xbf])(?=[0-9])")


class Unreadable(Exception):
    """The record is binary, huge or deeply nested, or it is a summary already."""


def _spaced(text: bytes) -> bytes:
    """Give text in other scripts the ASCII punctuation and the spaces by which the scanner finds its words."""

    def plain(found: re.Match[bytes]) -> bytes:
        return bytes([found[0][2] - 0x60]) if found[0][0] == 0xEF else b","

    text = _IDEOGRAPHS.sub(rb" \g<0> ", _FULL_WIDTH.sub(plain, text))
    return _DIGIT_AND_LETTER.sub(b" ", text)


def _text(value: bytes) -> bytes | None:
    """By default, Fluentd sends its lines as binary values."""
    if walk.kind_of(value) != walk.BIN:
        return walk.text(value)
    return raw if (raw := walk.payload(value)).decode(errors="replace").encode() == raw else None


def _otlp_metadata(source: bytes) -> bytes | None:
    """Fluent Bit keeps the severity and the trace id of an OTLP log beside the record."""
    try:
        otlp = paths.member(entry_metadata(source), b"otlp") if source.startswith(_WITH_METADATA) else None
    except PeerError:  # a line of a file may start with any bytes
        return None
    return otlp if otlp and walk.kind_of(otlp) == walk.MAP else None


def _names(path: Path) -> list[bytes]:
    return [step for step in path if isinstance(step, bytes)]


def _end_of_user_agent(text: bytes, at: int) -> int:
    """A user agent is one value, with its comments in brackets and its further products."""
    found = _MORE_PRODUCTS.match(text, at)
    return found.end() if found else at


class Tokenizer:
    """It learns nothing, so all tenants can share one.

    Each word and each stem comes with its `Word` flags, and each unit with what it measures and its factor.
    """

    def __init__(
        self,
        words: Sequence[tuple[bytes, int]],
        stems: Sequence[tuple[bytes, int]],
        units: Sequence[tuple[bytes, int, float]],
    ) -> None:
        self._vocabulary = Vocabulary(words, stems, units)

    def _read(self, record: Record, fields: Sequence[Path], hidden: Sequence[bytes] = ()) -> Line:
        """Raises Unreadable. With `fields`, it reads only those, and the record's level and source."""
        if not 0 < len(record.body) <= MAX_RECORD_BYTES or walk.kind_of(record.body) != walk.MAP:
            raise Unreadable
        line = Line(source=xxhash.xxh3_64_intdigest(record.origin.context, xxhash.xxh3_64_intdigest(record.origin.tag)))
        line.hidden = hidden
        self._read_map(line, record.body, 0, only_levels=bool(fields), is_top=True)
        for index, path in enumerate(fields):
            line.tokens.append(Token(b"", b"", LITERAL, 0, ord("{")))
            if (value := paths.read(record, path)) is not None:
                first, names = len(line.tokens), _names(path)
                self._read_value(line, value, names[-1] if names else b"", False, 1)
                for name in names:
                    line.hide_since(first, name)
                line.message = line.message if index else _text(value)
        if otlp := _otlp_metadata(record.source):
            if (trace_id := paths.member(otlp, b"trace_id")) and trace_id.startswith(_SIXTEEN_BYTES):
                line.note_trace_id(walk.payload(trace_id).hex().encode(), True)
            self._read_map(line, otlp, 0, only_levels=True)
        if len(line.tokens) > MAX_TOKENS:
            raise Unreadable
        line.read_as_http()
        return line

    def _read_map(self, line: Line, value: bytes, depth: int, only_levels: bool = False, is_top: bool = False) -> None:
        is_in_data, start = line.is_in_data, len(line.tokens)
        for name, item in sorted(((walk.text(key) or key, item) for key, item in walk.pairs(value)), key=itemgetter(0)):
            flags, kind = self._vocabulary.classify(name).flags, walk.kind_of(item)
            if depth >= _DATA_DEPTH:
                flags &= ~LEVEL_KEYS
            line.is_in_data = is_in_data or not flags & (Word.MESSAGE | Word.OWN_LEVEL)
            first = len(line.tokens)
            if flags & Word.SUMMARY and kind == walk.MAP:
                raise Unreadable
            is_peer = name == b"source" and kind == walk.MAP  # in Elastic's schema, the client of a request
            if flags & Word.SOURCE or (flags & Word.OUTER_SOURCE and depth <= 1 and not is_peer):
                line.source = xxhash.xxh3_64_intdigest(item, line.source)
                continue
            if flags & Word.TRACE_KEY and (trace_id := _text(item)):
                line.note_trace_id(trace_id, True)
            if only_levels and not flags & LEVEL_KEYS:
                if kind == walk.MAP and depth < 2:
                    self._read_map(line, item, depth + 1, only_levels)
                    line.hide_since(first, name)
                continue
            text = _text(item) if not depth and flags & Word.MESSAGE and not line.message else None
            line.message = line.message if text is None else text
            line.is_trouble |= bool(flags & Word.TROUBLE) and item not in (b"\xc0", b"\xa0", b"\xc2", b"\0")
            is_prose = text is not None
            line.tokens.append(Token(b"" if is_prose else name, name, LITERAL, flags, ord("{"), is_key=True))
            if text and text.startswith(b'{"') and (parsed := from_json(text, MAX_DEPTH)):
                self._read_map(line, parsed, _JSON_DEPTH, is_top=True)
            elif not flags & Word.IGNORED or kind >= walk.ARRAY:
                self._read_value(line, item, name, not is_prose, depth + 1)
                if is_top:
                    line.mark_tail(first + 1)
            line.hide_since(first, name)
        line.is_in_data = is_in_data
        if depth >= _TAIL_DEPTH:
            line.mark_tail(start, head_words=0)

    def _read_value(self, line: Line, value: bytes, name: bytes, has_key: bool, depth: int) -> None:
        kind = walk.kind_of(value)
        if (kind == walk.BIN and _text(value) is None) or depth > MAX_DEPTH:
            raise Unreadable
        if kind == walk.MAP:
            self._read_map(line, value, depth)
        elif kind == walk.ARRAY:
            for index, item in enumerate(walk.items(value)):
                self._read_value(line, item, name, has_key and not index, depth + 1)
        elif kind != walk.EXT:
            text = walk.payload(value) if kind in (walk.STR, walk.BIN) else _spelled(value)
            self._read_text(line, text if text.isascii() else _spaced(text), name, has_key)

    def _read_text(self, line: Line, text: bytes, name: bytes, has_key: bool) -> None:
        if b"\0" in text:
            raise Unreadable
        first = len(line.tokens)
        before, linked = ord('"') if has_key else 0, has_key
        frame = b"\n" if _FRAME.match(text) else b""  # while in a stack frame: how its line began
        end, later_line = 0, MAX_TOKENS  # where the tokens of this line begin, unless it is the text's first
        piece_end = 0
        while found := _SCANNER.match(text, end):
            piece, end = found[1] or found[2], found.end()
            if found[1]:
                if len(line.tokens) > MAX_TOKENS:
                    raise Unreadable
                if frame and not piece.startswith((b"0x", b"+0x")):
                    line.tokens.append(Token(piece, piece, LITERAL, 0, before))
                    line.has_frames = True
                elif before == ord('"') and _USER_AGENT.match(piece) and not self._vocabulary.classify(piece).flags:
                    end = _end_of_user_agent(text, end)
                    line.tokens.append(Token(piece, b"", NUMBER, 0, before, is_id=True))
                else:
                    kind, flags, spelling = self._vocabulary.classify(piece)
                    token = Token(piece, spelling, kind, flags, before, name)
                    gap, rest = text[piece_end : found.start(1)], text[end : end + 24]
                    add_token(self._vocabulary, line, token, gap, rest, linked, len(line.tokens) - first)
                before, linked = ord(" "), True
                piece_end = end
            elif piece in (b"\n", b"\\n"):
                frame, linked = piece if _FRAME.match(text, end) else b"", False
                if frame:  # Go names a function above its frame
                    for token in line.tokens[later_line:]:
                        token.kind = LITERAL if token.kind < NUMBER else token.kind
                later_line = len(line.tokens)
            elif piece[-1] > 32 and (len(piece) == 1 or piece == b'\\"'):
                before, linked = piece[-1], linked and piece[-1] in _LINKS
                frame = b"" if piece == b'"' and frame == b"\\n" else frame


def _spelled(value: bytes) -> bytes:
    """A nil, a boolean or a number, as text."""
    if walk.kind_of(value) in (walk.NIL, walk.BOOL):
        return {b"\xc0": b"null", b"\xc2": b"false", b"\xc3": b"true"}[value]
    if not math.isfinite(number := walk.number(value)):
        return b"NAN"
    return b"%d" % number if isinstance(number, int) else (b"%.6f" % number).rstrip(b"0").rstrip(b".")
