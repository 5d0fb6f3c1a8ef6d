"""The ways in which logs write a time, as patterns whose groups name its parts.

A general parser such as dateutil does not serve here. It cannot find a date inside a line, it guesses the order of day
and month anew for each date, and it is many times slower.
"""

import re
from functools import cache
from typing import NamedTuple

MONTHS = b"jan feb mar apr may jun jul aug sep oct nov dec".split()

ZONE_MINUTES = {
    name.encode(): int(hours * 60)
    for hours, names in {
        -10: "HST",
        -9: "AKST",
        -8: "AKDT PST",
        -7: "PDT MST",
        -6: "MDT CST",
        -5: "CDT EST COT",
        -4: "EDT AST",
        -3.5: "NST",
        -3: "ADT ART BRT",
        -2.5: "NDT",
        0: "Z z UTC GMT WET",
        1: "BST WEST CET WAT",
        2: "CEST EET SAST",
        3: "EEST MSK IDT TRT EAT",
        5: "PKT",
        5.5: "IST",
        7: "ICT WIB",
        8: "AWST HKT MYT PHT SGT",
        9: "JST KST",
        9.5: "ACST",
        10: "AEST",
        10.5: "ACDT",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for name in names.split()
}
# Several countries use these names. Each has the zones beside which its offset above is the right one.
SHARED_ZONES = {b"CST": {b"CDT"}, b"AST": {b"ADT"}, b"IST": set()}

_YEAR = r"(?P<year>(?:19|2[01])\d\d)"
_MONTH = r"(?P<month>1[0-2]|0?[1-9])"
_DAY = r"(?P<day>[12]\d|3[01]|0?[1-9])"
_MONTH_NAME = (
    r"(?P<month>(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?))\.?"
)
_HOUR = r"(?P<hour>2[0-3]|[01]?\d)"
_MINUTE = r"(?P<minute>[0-5]?\d)"
_SECOND = r"(?P<second>60|[0-5]?\d)"
_FRACTION = r"(?:[.,](?P<fraction>\d+)|:(?P<millis>\d{1,3}))?(?!\d)"
_SPACE = r"(?:\s|\xc2\xa0|\xe2\x80\xaf)"  # Java and JavaScript put a no-break space before AM
_HALF = r"(?P<half>[AaPp])\.?[Mm]\b\.?"
_OFFSET = r"[+-](?:0\d|1[0-4])(?::?(?:00|30|45))?"
_REGION = r"(?:Africa|America|Asia|Atlantic|Australia|Canada|Europe|Indian|Pacific|US)(?:/[A-Za-z_-]+){1,2}"
_ZONE_NAME = "|".join(name.decode() for name in ZONE_MINUTES)
_ZONE = rf"(?P<zone>(?:UTC|GMT) ?[+-]\d\d?(?::?\d\d)?|{_OFFSET}|{_ZONE_NAME}|{_REGION})(?![\w-])"
_ENDING = rf"(?:{_SPACE}?{_HALF})?(?: ?{_ZONE})?"
_CLOCK = rf"{_HOUR}:{_MINUTE}(?::{_SECOND}{_FRACTION}|(?![\d:])){_ENDING}"
_DOTTED_CLOCK = rf"{_HOUR}[.:-]{_MINUTE}(?:[.:-]{_SECOND}{_FRACTION}|(?<=:\d\d)(?![\d:])){_ENDING}"
_FULL_CLOCK = rf"(?=\d\d?:\d\d:\d\d){_CLOCK}"
_PACKED_CLOCK = rf"(?=\d{{6}}(?!\d)){_HOUR}{_MINUTE}{_SECOND}{_FRACTION}{_ENDING}"
_THEN = r"(?:,?\s+(?:- |at )?|[Tt_:,;|@-]|\] ?\[|\x22,\x22| time=)"
# The lookahead leaves a time unread, and so reported, rather than read without the date that follows it.
_TIME_ALONE = (
    r"(?<![\w:.])(?=\d\d?:)(?!\S+ (?:[A-Za-z]{2,4},? ){0,3}(?:\d\d?[-/.]\d\d?[-/.]\d{4}|\d{4}[-/.]\d\d[-/.]\d\d"
    rf"|(?i:{b'|'.join(MONTHS).decode()})[a-z]* +\d\d?,? \d{{4}}|\d\d? [A-Z][a-z]+ \d{{4}})){_FULL_CLOCK}"
)
_START = r"(?<!\d)(?<!\d[./:-])"
_EPOCH = r"(?P<epoch>(?:1\d|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d+)?)"

# An ISO date with an ending that the kernel would ignore: AM or PM, or the name of a zone.
_NAMED_OFFSETS = "|".join(name.decode() for name in ZONE_MINUTES if name not in (b"Z", b"z", b"UTC"))
NOT_FOR_THE_KERNEL = (
    r"^\[?\d{4}[-/]\d\d[-/]\d\d.\d\d:\d\d:\d\d(?:[.,:]\d+)?"
    rf"(?:[\s\x{{a0}}\x{{202f}}]?[AaPp]\.?[Mm]\b| ?(?:(?:UTC|GMT) ?[+-]\d|(?:{_NAMED_OFFSETS})\b|{_REGION}))"
)


class Form(NamedTuple):
    """The groups `a`, `b` and `c` are the numbers of a date. `orders` says what they may be, most likely first."""

    pattern: re.Pattern[bytes]
    orders: tuple[str, ...] = ()
    is_weak: bool = False  # in the middle of a line, it may well be something else


def _form(pattern: str, orders: str = "", is_weak: bool = False) -> Form:
    return Form(re.compile(pattern.encode()), tuple(orders.split()), is_weak)


@cache
def known_forms() -> list[Form]:
    """If two of them start at the same place in a line, the first wins."""
    return [
        _form(rf"{_START}{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_THEN}{_DOTTED_CLOCK}"),  # ISO 8601, nginx, Gin
        _form(rf"{_START}{_YEAR}[-/ ]{_MONTH_NAME}[-/ ] ?{_DAY}{_THEN}{_CLOCK}"),  # Boost, Cisco
        _form(
            rf"{_START}{_DAY}(?:\.|st|nd|rd|th)?[-/ ]?{_MONTH_NAME}[-/ ,]*(?P<year>(?:19|2[01])?\d\d)"
            rf"{_THEN}{_DOTTED_CLOCK}"
        ),  # Apache
        _form(rf"\b{_MONTH_NAME}[-/ ] ?{_DAY}(?:st|nd|rd|th)?[-/ ,]+{_YEAR}{_THEN}{_CLOCK}"),  # java.util.logging
        _form(rf"\b{_MONTH_NAME}[- ] ?{_DAY},? +{_FULL_CLOCK}(?: {_YEAR}(?![\w.-]))?"),  # syslog, date
        _form(rf"{_START}{_DAY}[-/ ]{_MONTH_NAME} +{_FULL_CLOCK}"),  # ntpd, old Redis
        _form(rf"\b[IWEF](?:{_YEAR})?(?=\d{{4}} ){_MONTH}{_DAY} {_FULL_CLOCK}"),  # glog
        _form(rf"{_START}(?P<a>\d\d?)\. ?(?P<b>\d\d?)\. ?(?P<c>\d{{4}}){_THEN}{_DOTTED_CLOCK}", "dmy"),
        _form(rf"{_START}(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<c>\d{{4}}){_THEN}{_CLOCK}", "mdy dmy"),
        _form(rf"{_START}(?P<a>\d\d?)\.(?P<b>\d\d?)\.(?P<c>\d\d){_THEN}{_FULL_CLOCK}", "dmy ymd mdy"),
        _form(rf"{_START}(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/](?P<c>\d\d){_THEN}{_CLOCK}", "mdy ymd dmy"),  # Spark
        _form(rf"{_START}(?P<a>\d\d?)[-/.](?P<b>\d\d?)\.?[ -]{_FULL_CLOCK}", "md dm"),  # Android
        _form(rf"{_START}(?=\d{{8}}){_YEAR}{_MONTH}{_DAY}(?:[-Tt_]| +){_CLOCK}"),  # FIX
        _form(rf"{_START}(?=\d{{8}}){_YEAR}{_MONTH}{_DAY}[-Tt_ /:]?{_PACKED_CLOCK}"),  # ISO 8601 with no separators
        _form(rf"^\[?(?=\d{{6}} )(?P<year>\d\d){_MONTH}{_DAY} +{_FULL_CLOCK}"),  # old MySQL
        _form(rf"^\[?(?=\d{{6}} )(?P<year>\d\d){_MONTH}{_DAY} {_PACKED_CLOCK}"),  # HDFS
        _form(rf"audit\({_EPOCH}:"),
        _form(rf"(?<![^\s\[(=:|,;\"]){_EPOCH}(?![\w.-])", is_weak=True),  # Squid
        _form(_TIME_ALONE, is_weak=True),  # Logback, with no date
        _form(r"^(?:<\d+>)?\[ *(?P<uptime>\d{1,9}\.\d{6})\]"),  # dmesg
    ]


_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": _MONTH,
    **dict.fromkeys("bBh", _MONTH_NAME),
    **dict.fromkeys("de", f" ?{_DAY}"),
    "j": r"(?P<yearday>\d{1,3})",
    **dict.fromkeys("aA", "[A-Za-z]+"),
    **dict.fromkeys("HIkl", f" ?{_HOUR}"),
    "M": _MINUTE,
    "S": _SECOND,
    **dict.fromkeys("fLN", r"(?P<fraction>\d+)"),
    "p": _HALF,
    **dict.fromkeys("zZ", _ZONE),
    "s": r"(?P<epoch>\d{1,19}(?:\.\d+)??)",
    "%": "%",
}
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%D": "%m/%d/%y", "%R": "%H:%M", "%z %Z": "%z"}


def given_form(layout: str) -> Form:
    """Reads --time-format, or raises ValueError. `strptime` itself could not search a line, or read nanoseconds."""
    text = re.sub("%%|" + "|".join(_SHORTHANDS), lambda found: _SHORTHANDS.get(found[0], found[0]), layout)
    pattern, used = "", set()
    for directive, spaces, literal in re.findall(r"(?s)%-?(.?)|(\s+)|([^%\s]+)", text):
        if spaces or literal:
            pattern += f"{_SPACE}+" if spaces else re.escape(literal)
        elif directive in _DIRECTIVES:
            pattern += _DIRECTIVES[directive]
            used.add(directive)
        else:
            raise ValueError(f"%{directive} is not one of " + " ".join(f"%{name}" for name in [*_DIRECTIVES, *"FTDR"]))
    if not used & set("sjdeHIkl"):
        raise ValueError("it has no day and no hour; write it as for strptime, as in '%d/%m/%y %H:%M:%S'")
    if used & set("Il") and "p" not in used:
        raise ValueError("a 12-hour clock needs %p; for a 24-hour clock, use %H")
    if text.endswith("%S") and not used & set("fLNpzZ"):  # what follows the seconds need not be spelled out
        pattern += _FRACTION + _ENDING
    try:
        return Form(re.compile(rf"(?<!\d){pattern}(?!\.?\d)".encode(errors="surrogateescape")))
    except re.error:
        raise ValueError("it names a part of the time twice") from None
