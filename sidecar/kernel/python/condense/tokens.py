"""Splits a record into tokens, and decides which of them may vary between records of one pattern."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import xxhash

from sidecar.kernel.python.values import paths, walk
from sidecar.kernel.python.values.json_text import from_json
from sidecar.kernel.types import Path, Record, Word

LITERAL, WORD, NAME, NUMBER, TIME = range(5)  # a word or a name may be learned to vary; a number or a time always does
MAX_RECORD_BYTES, MAX_TOKENS, MAX_DEPTH = 256 << 10, 8192, 16

_DELIMITERS = rb"\x00-\x20=,;:|()\[\]{}<>\"'`.\\"
_PATH = rb"/(?:[^\x00-\x20,;|()\[\]{}<>\"'`\\]*[^%b])?" % _DELIMITERS  # with its query
_ADDRESS = rb"(?:[0-9a-fA-F]{1,4}::?(?=[0-9a-fA-F]))*"  # the start of a MAC or IPv6 address
_REST = rb'(?:[^%b]|\\(?![ntr"])|(?<=[0-9]):(?=[0-9])|(?<!\.)\.(?=[^%b]))+' % (_DELIMITERS, _DELIMITERS)
_USER_AGENT = re.compile(rb"(?!HTTP/)[A-Za-z][A-Za-z-]*/v?[0-9]+\.[0-9]")
_MORE_PRODUCTS = re.compile(rb'(?: \([^()"]{0,200}\)| [A-Z][A-Za-z-]*/[0-9][0-9A-Za-z.]*)*')
_SCANNER = re.compile(rb'(%b|%b%b)|\x1b\[[0-9;]*m|\\[ntr"]|.' % (_PATH, _ADDRESS, _REST), re.DOTALL)
_SUBWORDS = re.compile(rb"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_FRAME = re.compile(rb"\t|\\t|  +(?:at|File) ")
_AFTER_KEY = re.compile(rb"=|(?:\\?\"|'):")
_RATIO = re.compile(rb"([0-9]{1,5})/([0-9]{1,5})")
_INTEGER = re.compile(rb"-?[0-9]{1,6}")
_CODE = re.compile(
    rb"0x[0-9a-fA-F]{1,8}|[A-Z][0-9A-Z_-]{1,11}|[0-9]{2}[0-9A-Z]{3}|[1-5](?:xx|\.[0-9]\.[0-9])|-[0-9]{7,10}"
)
_COUNTED = re.compile(rb" [a-z]{2,}[a-rtv-z]s(?![a-z=:])")  # after a number, a plural shows that it is no code
_PERCENTAGE = re.compile(rb"[0-9]{1,3}%")
_CISCO = re.compile(rb"%[A-Z][^-]*-[^-]*-")  # such as %LINK-3-UPDOWN, where 3 is the severity
_KLOG = re.compile(rb"[IWEF][0-9]{4} [0-9]")
_DIGITS, _LINKS, _OPENERS = b"0123456789", b"=:\"'(", b"=\"'("
_STATUSES = frozenset(
    [101, *range(200, 207), *range(301, 309), *range(400, 432), 444, 451, 460, *range(494, 512), *range(520, 528)]
)
_KEYS = Word.CODE_KEY | Word.LEVEL_KEY | Word.PRIORITY_KEY | Word.OTLP_LEVEL_KEY | Word.TEXT_KEY | Word.MEASURE_KEY
_LEVELS = Word.LEVEL_KEY | Word.PRIORITY_KEY | Word.OTLP_LEVEL_KEY
_ROLES = Word.IGNORED | Word.SOURCE | Word.OUTER_SOURCE | Word.MESSAGE | Word.SUMMARY


class Unreadable(Exception):
    """The record is binary, huge or deeply nested, or it is a summary already."""


@dataclass(slots=True)
class Token:
    text: bytes
    spelling: bytes  # what counts of it in a pattern
    kind: int
    flags: int
    before: int  # the last delimiter before it
    steady: bool = False  # its values are watched, in case they prove to be an enumeration
    is_key: bool = False
    is_hidden: bool = False  # a summary must not list it
    status: int = 0  # it is an HTTP status if the line is about HTTP


@dataclass(slots=True)
class Line:
    tokens: list[Token] = field(default_factory=list)
    source: int = 0  # a hash of where the record comes from
    message: bytes | None = None
    is_error: bool = False
    hidden: Sequence[bytes] = ()  # the names of the fields that a later rule may remove or overwrite

    def hide_since(self, first: int, name: bytes) -> None:
        """Mark the tokens of a field, if it is hidden. The name may be one part of a flat key."""
        if self.hidden and any(part in self.hidden for part in name.split(b".")):
            for token in self.tokens[first:]:
                token.is_hidden = True


def _text(value: bytes) -> bytes | None:
    """By default, Fluentd sends its lines as binary values."""
    if walk.kind_of(value) != walk.BIN:
        return walk.text(value)
    return raw if (raw := walk.payload(value)).decode(errors="replace").encode() == raw else None


def _names(path: Path) -> list[bytes]:
    return [step for step in path if isinstance(step, bytes)]


def _without_ids(path: bytes) -> bytes:
    return b"/".join(b"0" if re.search(rb"[0-9]", part) else part for part in path.split(b"/"))


def _is_time(piece: bytes) -> bool:
    if piece.count(b":") >= 2:
        return piece[0] in _DIGITS and piece[-1] in _DIGITS + b"Z"
    separators = piece.translate(None, _DIGITS)
    return not separators.strip(b"-/") and (len(separators) >= 2 or (len(piece) >= 10 and piece[0] in _DIGITS))


def _end_of_user_agent(text: bytes, at: int) -> int:
    """A user agent is one value, with its comments in brackets and its further products."""
    found = _MORE_PRODUCTS.match(text, at)
    return found.end() if found else at


def _is_error_code(key: int, piece: bytes) -> bool:
    number = int(piece) if _INTEGER.fullmatch(piece) else None
    if number is None or not key & _LEVELS:
        return number is None or not (number == 0 or 100 <= number < 400)
    if key & Word.PRIORITY_KEY:
        return number <= 3
    return number >= 17 if key & Word.OTLP_LEVEL_KEY else number >= 40 or 1 <= number <= 3


class Tokenizer:
    """It learns nothing, so all tenants can share one. Each word and each stem comes with its `Word` flags."""

    def __init__(self, words: Sequence[tuple[bytes, int]], stems: Sequence[tuple[bytes, int]]) -> None:
        self._words, self._stems = dict(words), stems
        self._cached = functools.lru_cache(maxsize=2048)(self._classify)

    def _class_of(self, piece: bytes) -> tuple[int, int, bytes]:
        return self._cached(piece) if len(piece) <= 64 else self._classify(piece)

    def _read(self, record: Record, fields: Sequence[Path], hidden: Sequence[bytes] = ()) -> Line:
        """Raises Unreadable. With `fields`, it reads only those, and the record's level and source."""
        if not 0 < len(record.body) <= MAX_RECORD_BYTES or walk.kind_of(record.body) != walk.MAP:
            raise Unreadable
        line = Line(source=xxhash.xxh3_64_intdigest(record.origin.context, xxhash.xxh3_64_intdigest(record.origin.tag)))
        line.hidden = hidden
        self._read_map(line, record.body, 0, only_levels=bool(fields))
        for index, path in enumerate(fields):
            line.tokens.append(Token(b"", b"", LITERAL, 0, ord("{")))
            if (value := paths.read(record, path)) is not None:
                first = len(line.tokens)
                self._read_value(line, value, False, 1)
                for name in _names(path):
                    line.hide_since(first, name)
                line.message = line.message if index else _text(value)
        self._find_status(line)
        return line

    def _classify(self, piece: bytes) -> tuple[int, int, bytes]:
        """A piece's kind, its flags and its spelling, whatever stands around it."""
        piece = piece.partition(b"?")[0] if piece.startswith(b"/") else piece
        words, subwords = self._words, [word.lower() for word in _SUBWORDS.findall(piece)]
        has_digit, flags = len(piece.translate(None, _DIGITS)) < len(piece), 0
        for word in (word for word in subwords if len(word) >= 4 or not has_digit):
            flags |= words.get(word, 0) & (Word.PROTECTED | Word.ERROR)
            for stem, stem_flags in self._stems:
                flags |= stem_flags if word.startswith(stem) else 0
        is_foreign = max(piece, default=0) > 0xC2  # a script that we cannot judge; the µ of µs is below this
        if piece.startswith(b"/") and not flags & Word.ERROR:
            return NAME, 0, _without_ids(piece)
        if has_digit:
            flags &= Word.ERROR if b"/" in piece else Word.ERROR | Word.PROTECTED
            if piece.startswith((b"k8s.", b"k8s_")):
                return NUMBER, Word.SOURCE, b""
            if _CISCO.match(piece):
                return LITERAL, flags, piece
            if piece.startswith(b"HTTP/"):
                return LITERAL, Word.CODE_KEY | Word.HTTP, piece
            if flags or is_foreign:
                return LITERAL, flags, piece.translate(None, _DIGITS)
            if ratio := _RATIO.fullmatch(piece):
                return LITERAL, 0, b"0/n" if not int(ratio[1]) else b"n/n" if int(ratio[1]) == int(ratio[2]) else b"m/n"
            if _is_time(piece):
                return TIME, 0, b""
            if subwords and b"/" in piece:
                return NAME, 0, _without_ids(piece)
            return NUMBER, 0, b""
        flags |= words.get(piece, 0) & (Word.DATE | Word.UNIT | Word.HTTP)
        if subwords:
            flags |= words.get(subwords[-1], 0) & _KEYS | words.get(b"".join(subwords), 0) & (_KEYS | _ROLES)
        if flags & Word.DATE:
            return TIME, flags, b""
        is_fixed = flags & (Word.PROTECTED | Word.ERROR) or is_foreign or piece == piece.upper()
        if is_fixed or piece.endswith((b"ed", b"ing")) or (piece[:1].isupper() and piece[1:2] == b"/"):
            return LITERAL, flags, piece
        return WORD if piece.isalpha() else NAME, flags, piece

    def _read_map(self, line: Line, value: bytes, depth: int, only_levels: bool = False) -> None:
        for name, item in sorted(((walk.text(key) or key, item) for key, item in walk.pairs(value)), key=itemgetter(0)):
            flags, kind = self._class_of(name)[1], walk.kind_of(item)
            first = len(line.tokens)
            if flags & Word.SUMMARY and kind == walk.MAP:
                raise Unreadable
            is_peer = name == b"source" and kind == walk.MAP  # in Elastic's schema, the client of a request
            if flags & Word.SOURCE or (flags & Word.OUTER_SOURCE and depth <= 1 and not is_peer):
                line.source = xxhash.xxh3_64_intdigest(item, line.source)
                continue
            if only_levels and not flags & _LEVELS:
                if kind == walk.MAP and depth < 2:
                    self._read_map(line, item, depth + 1, only_levels)
                    line.hide_since(first, name)
                continue
            is_message = bool(not depth and flags & Word.MESSAGE and _text(item) is not None and line.message is None)
            line.message = walk.payload(item) if is_message else line.message
            line.is_error |= bool(flags & Word.ERROR) and item not in (b"\xc0", b"\xa0", b"\xc2", b"\0")
            line.tokens.append(Token(b"" if is_message else name, name, LITERAL, flags, ord("{"), is_key=True))
            if is_message and (text := walk.payload(item)).startswith(b'{"') and (parsed := from_json(text, MAX_DEPTH)):
                self._read_value(line, parsed, False, 2)
            elif not flags & Word.IGNORED or kind >= walk.ARRAY:
                self._read_value(line, item, not is_message, depth + 1)
            line.hide_since(first, name)

    def _read_value(self, line: Line, value: bytes, has_key: bool, depth: int) -> None:
        kind = walk.kind_of(value)
        if (kind == walk.BIN and _text(value) is None) or depth > MAX_DEPTH or len(line.tokens) > MAX_TOKENS:
            raise Unreadable
        if kind == walk.MAP:
            self._read_map(line, value, depth)
        elif kind == walk.ARRAY:
            for index, item in enumerate(walk.items(value)):
                self._read_value(line, item, has_key and not index, depth + 1)
        elif kind != walk.EXT:
            self._read_text(line, walk.payload(value) if kind in (walk.STR, walk.BIN) else _spelled(value), has_key)

    def _read_text(self, line: Line, text: bytes, has_key: bool) -> None:
        if b"\0" in text:
            raise Unreadable
        first, before, linked = len(line.tokens), ord('"') if has_key else 0, has_key
        frame = b"\n" if _FRAME.match(text) else b""  # while in a stack frame: how its line began
        end, later_line = 0, MAX_TOKENS  # where the tokens of this line begin, unless it is the text's first
        while found := _SCANNER.match(text, end):
            piece, end = found[0], found.end()
            if found[1]:
                if len(line.tokens) > MAX_TOKENS:
                    raise Unreadable
                if frame and not piece.startswith((b"0x", b"+0x")):
                    line.tokens.append(Token(piece, piece, LITERAL, 0, before))
                elif before == ord('"') and _USER_AGENT.match(piece) and not self._class_of(piece)[1]:
                    end = _end_of_user_agent(text, end)
                    line.tokens.append(Token(piece, b"", NUMBER, 0, before))
                else:
                    self._add(line, text, found.start(), end, before, linked, len(line.tokens) == first)
                before, linked = ord(" "), True
            elif piece in (b"\n", b"\\n"):
                frame, linked = piece if _FRAME.match(text, end) else b"", False
                for token in line.tokens[later_line:] if frame else ():  # Go names a function above its frame
                    token.kind = LITERAL if token.kind < NUMBER else token.kind
                later_line = len(line.tokens)
            elif piece[-1] > 32 and (len(piece) == 1 or piece == b'\\"'):
                before, linked = piece[-1], linked and piece[-1] in _LINKS
                frame = b"" if piece == b'"' and frame == b"\\n" else frame

    def _add(self, line: Line, text: bytes, start: int, end: int, before: int, linked: bool, is_first: bool) -> None:
        piece, after = text[start:end], text[end : end + 1]
        kind, flags, spelling = self._class_of(piece)
        previous = line.tokens[-1] if linked and line.tokens else Token(b"", b"", TIME, 0, 0)
        key, token = previous.flags, Token(piece, spelling, kind, flags, before)
        line.is_error |= bool(flags & Word.ERROR)
        if flags & Word.UNIT and previous.kind == NUMBER and before == ord(" ") and after != b"=":
            previous.steady, previous.status = False, 0
            return
        if flags & Word.ERROR and previous.kind == NUMBER and previous.text == b"0":
            previous.kind, previous.spelling = LITERAL, b"0"
        if (previous.is_key and key & Word.IGNORED) or (key & Word.DATE and kind == NUMBER):
            token.kind, token.flags = TIME, 0
        elif kind == NUMBER:
            self._judge_number(line, token, key, text[end : end + 24], is_first)
        elif kind != TIME:
            token.is_key = bool(_AFTER_KEY.match(text, end))
            is_plain = b"." not in piece and b"/" not in piece
            if token.is_key or (is_plain and key & (Word.TEXT_KEY | Word.CODE_KEY | _LEVELS)):
                token.kind = LITERAL
            elif kind == WORD and previous.is_key and (after != b" " or before == ord("=")):
                token.kind = NAME  # it is the whole value of a key
            elif kind == WORD and not (before in _OPENERS or (before == ord(" ") and previous.text.isalpha())):
                token.kind = LITERAL
        line.tokens.append(token)

    @staticmethod
    def _judge_number(line: Line, token: Token, key: int, rest: bytes, is_first: bool) -> None:
        """Levels, statuses and codes stay literal."""
        piece, after = token.text, rest[:1]
        is_integer, literal = bool(_INTEGER.fullmatch(piece)), None
        is_count = token.before == ord(" ") and _COUNTED.match(rest)
        if key & (Word.CODE_KEY | _LEVELS) and (is_integer or _CODE.fullmatch(piece)) and not is_count:
            literal, line.is_error = piece, line.is_error or _is_error_code(key, piece)
            token.status = -1 if key & Word.HTTP else 0
        elif key & Word.ERROR and piece == b"0":
            literal = piece
        elif _KLOG.fullmatch(piece + rest[:2]):
            literal, line.is_error = piece[:1], line.is_error or piece[0] in b"EF"
        elif is_first and token.before == ord("<") and after == b">" and is_integer:  # a syslog priority
            literal, line.is_error = piece, line.is_error or int(piece) & 7 <= 3
        if literal:
            token.kind, token.spelling = LITERAL, literal
        elif not key & Word.MEASURE_KEY:
            is_short_name = piece[:1].isalpha() and len(piece) <= 12
            token.steady = (is_integer and len(piece) <= 5) or is_short_name or piece.startswith(b"0x")
            token.steady |= bool(_PERCENTAGE.fullmatch(piece))
            if is_integer and len(piece) == 3 and int(piece) in _STATUSES and token.before != ord("("):
                token.status = int(piece)

    @staticmethod
    def _find_status(line: Line) -> None:
        """In a line about HTTP, 500 to 504 are statuses. If it names none, so is the first number that could be one."""
        if not any(token.flags & Word.HTTP for token in line.tokens):
            return
        has_status = any(token.status < 0 for token in line.tokens)
        for token in (token for token in line.tokens if token.status > 0):
            if not has_status or 500 <= token.status <= 504:
                token.kind, token.spelling, has_status = LITERAL, token.text, True
                line.is_error |= token.status >= 400


def _spelled(value: bytes) -> bytes:
    """A nil, a boolean or a number, as text."""
    if walk.kind_of(value) in (walk.NIL, walk.BOOL):
        return {b"\xc0": b"null", b"\xc2": b"false", b"\xc3": b"true"}[value]
    if not math.isfinite(number := walk.number(value)):
        return b"NAN"
    return b"%d" % number if isinstance(number, int) else (b"%.6f" % number).rstrip(b"0").rstrip(b".")
