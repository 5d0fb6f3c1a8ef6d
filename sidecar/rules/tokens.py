"""The patterns of the built-in masks for timestamps, UUIDs, addresses and hexadecimal ids.

Each pattern matches a whole token, starts and ends on a letter or digit, and has no capturing group. Only a plain run
of hex digits is unbounded, so any regex engine matches them in linear time. Earlier patterns are tried first.
"""

from sidecar.kernel.types import NUMBER_MARK

_H = "[0-9A-Fa-f]"
_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?"
    "|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = "(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?"
_YEAR = "(?:19|20)[0-9]{2}"
_ZONE = "(?:Z| ?[+-][0-9]{2}:?[0-9]{2}| (?:UTC|GMT|CES?T|[ECMP][SD]T))?"
_CLOCK = f"[0-9]{{1,2}}:[0-9]{{1,2}}:[0-9]{{1,2}}(?:[.,][0-9]{{1,9}})?{_ZONE}"
_NUMERIC_DATE = f"{_YEAR}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2,4}}"
_DAY_FIRST = f"{_WEEKDAY}[0-9]{{1,2}}[ /-]{_MONTH}[ /-]{_YEAR}"
_MONTH_FIRST = f"{_WEEKDAY}{_MONTH}  ?[0-9]{{1,2}}(?:,? {_YEAR})?(?: {_CLOCK}(?: {_YEAR})?)?"
_GROUPS = f"{_H}{{1,4}}(?::{_H}{{1,4}}){{0,6}}"
_MIXED = "(?:[0-9][A-Fa-f]|[A-Fa-f][0-9])"  # a short word is an id only if it mixes digits with letters

TOKENS: dict[str, tuple[str, int]] = {
    "uuids": (f"{_H}{{8}}(?:-{_H}{{4}}){{3}}-{_H}{{12}}", 0xFA),
    "ips": (f"[0-9]{{1,3}}(?:[.][0-9]{{1,3}}){{3}}|{_H}{{1,4}}(?::{_H}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}", 0xFB),
    "macs": (f"{_H}{{2}}(?::{_H}{{2}}){{5,31}}", NUMBER_MARK),
    "timestamps": (f"(?:{_NUMERIC_DATE}|{_DAY_FIRST})(?:[T :_-]{_CLOCK})?|{_MONTH_FIRST}|{_CLOCK}", 0xFC),
    # A hex id may by chance be all digits, so it leaves the mark that a number does.
    "hex": (
        f"0[xX]{_H}+|{_H}{{8,}}|{_MIXED}{_H}{{2,5}}|{_H}{_MIXED}{_H}{{1,4}}|{_H}{{2,5}}{_MIXED}{_H}{{0,3}}",
        NUMBER_MARK,
    ),
}
