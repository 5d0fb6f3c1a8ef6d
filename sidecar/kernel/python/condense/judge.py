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
_TIMERS = re.compile(rb"-?[0-9]{1,9}(?:/-?[0-9]{1,9}){3,}")
_CLOCK = re.compile(rb"([0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9})(?:\.([0-9]{1,9}))?")
_KLOG = re.compile(rb"[IWEF][0-9]{4} [0-9]")
_CAPITAL = re.compile(rb"[A-Z]|\xc3[\x80-\x9e]|\xce[\x91-\xa9]|\xd0[\x80-\xaf]")  # Latin, Greek and Cyrillic
_STATUSES = frozenset(
    [101, *range(200, 207), *range(301, 309), *range(400, 432), 444, 451, 460, *range(494, 512), *range(520, 528)]
)
_JOINED_SEVERITY = re.compile(
    rb"(?:ERROR|CRITICAL)/.*|.*\.(?:ERROR|CRITICAL)|E!|ERR!"
)  # as Celery and Monolog write it
_SHORT_LEVEL_KEYS = (b"at", b"s")  # Heroku's and MongoDB's, which mean other things elsewhere
_REASON_PHRASES = (b" Internal Server", b" Not Implemented", b" Bad Gateway", b" Service Unavail", b" Gateway Time")
_GRPC_FAILURES = b"2 4 12 13 14 15 unknown unimplemented internal dataloss data_loss".split()  # the server's faults
_HEADER_TOKENS, _LONG_HEADER_TOKENS = 12, 48  # a severity in text is among a line's first tokens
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
    token.has_key = previous.is_key or (token.before in b":=" and previous.kind < NUMBER)
    if previous.kind < NUMBER and (token.has_key or is_alphabetic(previous.text)) and previous.text:
        token.label = previous.text
    if key & Word.TRACE_KEY or len(token.text) >= 32:
        line.note_trace_id(token.text, bool(key & Word.TRACE_KEY))
    is_duration = key & Word.DURATION_KEY and not key & Word.TIME_KEY and token.text.isdigit()
    if (previous.is_key and key & Word.IGNORED) or (token.kind == NUMBER and (key & Word.DATE or is_fraction)):
        token.kind, token.flags = TIME, 0
    elif token.kind == TIME and (duration := _duration_in(token.text, key)) is not None:
        token.kind, token.quantity, token.measure = NUMBER, duration, DURATION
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


def _duration_in(piece: bytes, key: int) -> float | None:
    """What looks like a time may be a proxy's timers, of which the longest counts, or `elapsed=0:01:30.5`."""
    if _TIMERS.fullmatch(piece):
        return float(max(map(int, piece.split(b"/"))))
    if key & Word.DURATION_KEY and not key & Word.TIME_KEY and (found := _CLOCK.fullmatch(piece)):
        seconds = (int(found[1]) * 60 + int(found[2])) * 60 + int(found[3])
        return float(seconds * 1000 + int((found[4] or b"").ljust(3, b"0")[:3]))
    return None


def _judge_word(line: Line, token: Token, previous: Token, rest: bytes, index: int) -> None:
    key, before = previous.flags, token.before
    token.is_key = bool(_AFTER_KEY.match(rest))
    if not token.is_key:
        _note_severity(line, token, previous, rest, index)
        if token.has_key and key & Word.STATUS_KEY:
            line.has_failed |= bool(token.flags & Word.TROUBLE) and token.text.lower() not in (b"no_error", b"noerror")
            line.has_failed |= _is_grpc_failure(token)
    if token.flags & Word.HTTP and not token.flags & Word.CODE_KEY and token.text[-1:].isdigit():
        token.status = -1
        _judge_code(line, token, Word.STATUS_KEY, int(token.text[-3:]))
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


def _note_severity(line: Line, token: Token, previous: Token, rest: bytes, index: int) -> None:
    """With no key, it must stand out, as in `ERROR`, `[error]`, a leading `error:`, or the `E` of some formats."""
    text, is_letter = token.text, len(token.text) == 1 and token.text in b"DEFITVW"
    key = previous.flags if token.has_key else 0
    if index < _HEADER_TOKENS and _JOINED_SEVERITY.fullmatch(text):
        line.note_severity(True)
    if not (is_letter or token.flags & (Word.SEVERE | Word.MILD)):
        return
    is_severe = text in b"EF" if is_letter else bool(token.flags & Word.SEVERE)
    if key & LEVEL_KEYS or (previous.is_key and previous.text in _SHORT_LEVEL_KEYS):
        line.note_severity(is_severe, is_field=bool(key & LEVEL_KEYS))
    elif is_letter:
        if 1 < index < _HEADER_TOKENS and rest[:1] == b" " and line.tokens[-1].kind >= NUMBER:
            line.note_severity(is_severe)
    elif index < _LONG_HEADER_TOKENS and text.isupper() and rest.startswith(b":  "):  # as Postgres writes it
        line.note_severity(is_severe)
    elif index < _HEADER_TOKENS and not key and is_alphabetic(text):
        is_first_word = not token.has_key and all(
            each.kind >= NUMBER for each in line.tokens[len(line.tokens) - index :]
        )
        is_bracketed = rest[:1] == b"]" or (token.before in b"[<" and rest.startswith((b">", b"  ")))
        is_after_prefix = (token.before == ord(":") and previous is _NOTHING) or previous.flags & Word.SEVERE
        if (
            text.isupper()
            or is_bracketed
            or (rest[:1] in (b":", b"\t") and (is_first_word or is_after_prefix))
            or (is_first_word and index > 0 and line.tokens[-1].kind == TIME and text.islower())
        ):
            line.note_severity(is_severe)


def _judge_number(vocabulary: Vocabulary, line: Line, token: Token, key: int, rest: bytes, is_first: bool) -> None:
    """Levels, statuses and codes stay literal."""
    piece = token.text
    number = int(piece) if _INTEGER.fullmatch(piece) else None
    is_count = token.before == _SPACE and _COUNTED.match(rest)
    if key & (Word.CODE_KEY | LEVEL_KEYS) and (number is not None or _CODE.fullmatch(piece)) and not is_count:
        token.make_code(piece)
        token.status = -1 if key & Word.STATUS_KEY else 0
        _judge_code(line, token, key, number)
    elif number is not None and 500 <= number <= 504 and rest.startswith(_REASON_PHRASES):
        token.make_code(piece)
        token.status = -1
        _judge_code(line, token, Word.STATUS_KEY, number)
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


def _is_grpc_failure(token: Token) -> bool:
    return token.label[:4].lower() == b"grpc" and token.text.lower() in _GRPC_FAILURES


def _judge_code(line: Line, token: Token, key: int, number: int | None) -> None:
    if number is None:
        line.is_trouble = True
        line.has_failed |= bool(key & Word.STATUS_KEY) and token.text == b"5xx"
    elif key & LEVEL_KEYS:
        _judge_level(line, token, key, number)
    else:
        is_exit = any(each.flags & Word.EXIT_KEY for each in line.tokens[-3:])  # as in `exited with code 1`
        line.is_trouble |= not (number == 0 or 100 <= number < 400)
        line.has_failed |= bool(key & Word.STATUS_KEY) and (500 <= number < 600 or _is_grpc_failure(token))
        line.has_failed |= is_exit and (0 < number < 100 or 125 <= number < 160 or number == 255)


def _judge_level(line: Line, token: Token, key: int, number: int) -> None:
    """A mild priority says nothing, since journald and Docker give the same one to all that a program prints."""
    if key & Word.PRIORITY_KEY:
        is_severe = number & 7 <= 3 and token.label != b"priority"  # which is as often that of a job
    elif key & Word.OTLP_LEVEL_KEY:
        is_severe = number >= 17
    else:
        is_severe = number in (1, 2, 3, 50, 60)
        line.is_trouble |= number >= 40
    if is_severe and token.has_key:
        line.note_severity(True, is_field=token.before == _QUOTE)
    elif key & Word.LEVEL_KEY and token.before == _QUOTE and number in (10, 20, 30, 40):
        line.note_severity(False, is_field=True)
