"""Judges a token by what stands around it: whether it may vary, what it measures, and whether it shows an error."""

import re

from sidecar.kernel.python.condense.line import Line, Token
from sidecar.kernel.python.condense.words import (
    LEVEL_KEYS,
    LITERAL,
    NAME,
    NUMBER,
    OUTCOME,
    TIME,
    WORD,
    Vocabulary,
    is_alphabetic,
)
from sidecar.kernel.types import DURATION, PERCENTAGE, PLAIN, SIZE, Word

_AFTER_KEY = re.compile(rb"=|(?:\\?\"|'):")
_INTEGER = re.compile(rb"-?[0-9]{1,6}")
_CODE = re.compile(
    rb"0x[0-9a-fA-F]{1,8}|[A-Z][0-9A-Z_-]{1,11}|[0-9]{2}[0-9A-Z]{3}|[1-5](?:xx|\.[0-9]\.[0-9])|-[0-9]{7,10}"
)
_COUNTED = re.compile(rb" [a-z]{2,}[a-rtv-z]s(?![a-z=:])")  # after a number, a plural shows that it is no code
_KLOG = re.compile(rb"[IWEF][0-9]{4} [0-9]")
_CAPITAL = re.compile(rb"[A-Z]|\xc3[\x80-\x9e]|\xce[\x91-\xa9]|\xd0[\x80-\xaf]")  # Latin, Greek and Cyrillic
_STATUSES = frozenset(
    [101, *range(200, 207), *range(301, 309), *range(400, 432), 444, 451, 460, *range(494, 512), *range(520, 528)]
)
_HEADER_TOKENS = 12  # a severity in text is among a line's first tokens
_LONGEST_NAME = 8  # such as eth0 or web-12
_SPACE, _QUOTE = ord(" "), ord('"')
_NOTHING = Token(b"", b"", TIME, 0, 0)


def add_token(
    vocabulary: Vocabulary, line: Line, token: Token, gap: bytes, rest: bytes, is_linked: bool, index: int
) -> None:
    """`gap` comes before it and `rest` after it, and `index` counts the tokens of its text.

    It `is_linked` to the token before it if only spaces, quotes, `=`, `:` or `(` part them.
    """
    previous = line.tokens[-1] if is_linked and line.tokens else _NOTHING
    key, is_fraction = previous.flags, token.before == ord(",") and index > 0 and b":" in line.tokens[-1].text
    line.is_trouble |= bool(token.flags & Word.TROUBLE)
    if token.flags & Word.UNIT and previous.kind == NUMBER and token.before == _SPACE and rest[:1] != b"=":
        if previous.quantity is not None and previous.text[-1:].isdigit():
            previous.measure, factor = vocabulary.units[token.text]
            previous.quantity *= factor
            previous.text += gap + token.text
            previous.is_id = False
        previous.status = 0
        return
    if token.flags & Word.TROUBLE and previous.kind == NUMBER and previous.text == b"0":
        previous.make_code(b"0")
    token.has_key = previous.is_key or (token.before == ord(":") and previous.kind < NUMBER)
    if previous.kind < NUMBER and (previous.is_key or is_alphabetic(previous.text)) and previous.text:
        token.label = previous.text
    if key & Word.TRACE_KEY or len(token.text) >= 32:
        line.note_trace_id(token.text, bool(key & Word.TRACE_KEY))
    is_duration = key & Word.DURATION_KEY and not key & Word.TIME_KEY and token.text.isdigit()
    if (previous.is_key and key & Word.IGNORED) or (token.kind == NUMBER and (key & Word.DATE or is_fraction)):
        token.kind, token.flags = TIME, 0
    elif token.kind == NUMBER or (token.kind == TIME and is_duration):
        token.kind = NUMBER
        _judge_number(vocabulary, line, token, key, rest, index == 0)
    elif token.kind != TIME:
        _judge_word(line, token, previous, rest, index)
    is_small = token.quantity is not None and token.quantity < 1e9
    if previous.is_key and key & Word.TIME_KEY and not (is_small or token.flags & OUTCOME):
        token.kind, token.flags = TIME, 0
        token.quantity = None
    line.tokens.append(token)


def _judge_word(line: Line, token: Token, previous: Token, rest: bytes, index: int) -> None:
    key, before = previous.flags, token.before
    token.is_key = bool(_AFTER_KEY.match(rest))
    if not token.is_key:
        _note_severity(line, token, key if token.has_key else 0, rest, index)
        line.has_failed |= bool(token.has_key and key & Word.STATUS_KEY and token.flags & Word.TROUBLE)
    if token.flags & Word.HTTP and not token.flags & Word.CODE_KEY and token.text[-1:].isdigit():
        token.status = -1
        _judge_code(line, Word.STATUS_KEY, token.text, int(token.text[-3:]))
    is_plain = b"." not in token.text and b"/" not in token.text
    if token.is_key:
        token.kind = LITERAL
    elif is_plain and key & (Word.TEXT_KEY | Word.CODE_KEY | LEVEL_KEYS):
        token.make_code(token.spelling)
    elif token.kind == WORD and previous.is_key and (rest[:1] != b" " or before == ord("=")):
        token.kind = NAME  # it is the whole value of a key
    elif token.kind == WORD and before == _SPACE and is_alphabetic(previous.text):
        fills_quotes = previous.before == _QUOTE and previous.has_key and rest[:1] in (b"", b'"')
        are_capitalized = _CAPITAL.match(previous.text) and _CAPITAL.match(token.text)
        if previous.kind in (WORD, NAME) and (fills_quotes or are_capitalized):  # a name of several words
            previous.kind = token.kind = NAME
    elif token.kind == WORD:
        token.is_loose = before not in b"=\"'("


def _note_severity(line: Line, token: Token, key: int, rest: bytes, index: int) -> None:
    """With no key, it must stand out, as in `ERROR`, `[error]`, a leading `error:`, or the `E` of some formats."""
    text, is_letter = token.text, len(token.text) == 1 and token.text in b"DEFITVW"
    if not (is_letter or token.flags & (Word.SEVERE | Word.MILD)):
        return
    is_severe = text in b"EF" if is_letter else bool(token.flags & Word.SEVERE)
    if key & LEVEL_KEYS:
        line.note_severity(is_severe, is_field=True)
    elif is_letter:
        if 1 < index < _HEADER_TOKENS and rest[:1] == b" " and line.tokens[-1].kind >= NUMBER:
            line.note_severity(is_severe)
    elif index < _HEADER_TOKENS and not key and is_alphabetic(text):
        is_first_word = all(each.kind >= NUMBER for each in line.tokens[len(line.tokens) - index :])
        if text.isupper() or rest[:1] == b"]" or (is_first_word and not token.has_key and rest[:1] in (b":", b"\t")):
            line.note_severity(is_severe)


def _judge_number(vocabulary: Vocabulary, line: Line, token: Token, key: int, rest: bytes, is_first: bool) -> None:
    """Levels, statuses and codes stay literal."""
    piece = token.text
    number = int(piece) if _INTEGER.fullmatch(piece) else None
    is_count = token.before == _SPACE and _COUNTED.match(rest)
    if key & (Word.CODE_KEY | LEVEL_KEYS) and (number is not None or _CODE.fullmatch(piece)) and not is_count:
        token.make_code(piece)
        token.status = -1 if key & Word.STATUS_KEY else 0
        _judge_code(line, key, piece, number)
    elif key & Word.TROUBLE and piece == b"0":
        token.make_code(piece)
    elif _KLOG.fullmatch(piece + rest[:2]):
        token.make_code(piece[:1])
        line.note_severity(piece[0] in b"EF")
    elif is_first and token.before == ord("<") and rest[:1] == b">" and number is not None:  # a syslog priority
        token.make_code(piece)
        line.note_severity(number & 7 <= 3)
    else:
        token.is_id = bool(key & Word.ID_KEY)
        if found := vocabulary.quantity(piece):
            token.quantity, token.measure = found
            token.measure = token.measure or _measure_of(key)
            token.is_id = token.measure == PLAIN and (token.is_id or (piece.isdigit() and len(piece) > 6))
        elif len(piece) > _LONGEST_NAME and b"." not in piece and b":" not in piece:  # it is no address either
            token.is_id = True
        if number in _STATUSES and len(piece) == 3 and token.measure == PLAIN and token.before != ord("("):
            token.status = 0 if token.is_id else int(piece)


def _measure_of(key: int) -> int:
    if key & Word.DURATION_KEY:
        return DURATION
    if key & Word.PERCENTAGE_KEY:
        return PERCENTAGE
    return SIZE if key & Word.SIZE_KEY else PLAIN


def _judge_code(line: Line, key: int, piece: bytes, number: int | None) -> None:
    if number is None:
        line.is_trouble = True
        line.has_failed |= bool(key & Word.STATUS_KEY) and piece == b"5xx"
    elif key & Word.PRIORITY_KEY:
        line.note_severity(number <= 3, is_field=True)
    elif key & Word.OTLP_LEVEL_KEY:
        line.note_severity(number >= 17, is_field=True)
    elif key & Word.LEVEL_KEY:
        line.note_severity(1 <= number <= 3 or number >= 50, is_field=True)
        line.is_trouble |= number >= 40
    else:
        line.is_trouble |= not (number == 0 or 100 <= number < 400)
        line.has_failed |= bool(key & Word.STATUS_KEY) and 500 <= number < 600
        line.has_failed |= bool(key & Word.EXIT_KEY) and (0 < number < 100 or 125 <= number < 160 or number == 255)
