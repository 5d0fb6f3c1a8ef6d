"""The patterns of the built-in masks. Earlier tokens are tried first.

A pattern has no capturing group and matches no line end. Masking takes linear time, because a pattern that fails reads
only a bounded number of words, and can divide a word among its unbounded parts in only one way.

Users store the digests that `fingerprint` makes of masked text, so a change to a pattern or a mark changes their ids.
"""

from sidecar.kernel.types import NUMBER_MARK, Token

_NUMBER = bytes([NUMBER_MARK])  # An id may by chance be all digits, so it leaves the mark that a number does.
_UUID = b"\xfa"
_IP = b"\xfb"
_TIME = b"\xfc"
_DURATION = b"\xfd"
_SIZE = b"\xfe"
_H, _ALNUM = "[0-9A-Fa-f]", "[0-9A-Za-z]"


def _literal(pattern: str, **neighbours: str) -> Token:
    """Text that no later token may mask."""
    return Token(pattern, b"", tail="", **neighbours)


def _with_digit(letters: str, length: int, or_more: bool = False) -> str:
    """A pattern for `length` letters and digits, of which at least one is a digit."""
    more = "," if or_more else ""
    ways = [f"[{letters}]{{{n}}}[0-9][0-9{letters}]{{{length - n - 1}{more}}}" for n in range(length)]
    if or_more:
        ways.append(f"[{letters}]{{{length},}}[0-9][0-9{letters}]*")
    return "(?:" + "|".join(ways) + ")"


# Timestamps

_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?"
    "|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = "(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?"
_YEAR = "(?:19|20)[0-9]{2}"
_MM, _DD = "(?:0[1-9]|1[0-2])", "[0-3][0-9]"
_ZONE = "(?:Z| ?[+-][0-9]{2}:?[0-9]{2}| (?:UTC|GMT|CES?T|[ECMP][SD]T))?"
_SECONDS = "[0-9]{1,2}:[0-9]{1,2}:[0-9]{1,2}(?:[.,][0-9]{1,9})?"
_NUMERIC_DATE = f"{_YEAR}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2,4}}"
_DAY_FIRST = f"{_WEEKDAY}[0-9]{{1,2}}[ /-]{_MONTH}[ /-]{_YEAR}"
_CLOCK = f"{_SECONDS}(?: ?[AaPp][Mm])?(?:{_ZONE.removesuffix('?')}|[+-][01][0-9])?"
_MONTH_FIRST = f"{_WEEKDAY}{_MONTH}  ?[0-9]{{1,2}}(?:,? {_YEAR})?(?: {_CLOCK}(?: {_YEAR})?)?"
_TIMESTAMPS = f"(?:{_NUMERIC_DATE}|{_DAY_FIRST})(?:[T :_-]{_CLOCK})?|{_MONTH_FIRST}|{_CLOCK}"
_KLOG_DATE = f"(?:{_YEAR}|[23][0-9])?{_MM}{_DD}"  # it follows a letter for the severity
_MORE_TIMESTAMPS = (
    f"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day,? )(?:{_MONTH} [0-9]{{1,2}},?|[0-9]{{1,2}} {_MONTH}) {_YEAR}"
    f"(?: {_CLOCK})?|(?:{_DD}-(?i:{_MONTH})-(?:{_YEAR}|[0-9]{{2}})|{_YEAR}-(?i:{_MONTH})-{_DD})(?: {_CLOCK})?|"
    f"(?:(?:[0-9]{{2}}-)?{_MM}-{_DD}|{_YEAR}{_MM}{_DD})[T -]{_CLOCK}"
    f"|(?:{_DD}[.]{_MM}[.]|{_DD}-{_DD}-){_YEAR}(?:[T ]{_CLOCK})?"
    f"|{_YEAR}{_MM}{_DD}T[0-9]{{6}}(?:[.][0-9]{{1,9}})?{_ZONE}"
)

# Addresses

_V4 = "[0-9]{1,3}(?:[.][0-9]{1,3}){3}"
_GROUPS = f"{_H}{{1,4}}(?::{_H}{{1,4}}){{0,6}}"
_PLAIN_V6 = f"{_H}{{1,4}}(?::{_H}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}"
_INTERFACE = "(?:%(?:[a-z][0-9a-z]{1,14}|[0-9]{1,3}))?"
_V6 = f"(?:(?:{_GROUPS}::(?:[Ff]{{4}}:)?|(?:0{{1,4}}:){{5}}(?:0{{1,4}}|[Ff]{{4}}):){_V4}|{_PLAIN_V6}){_INTERFACE}"
# These two ask for a digit or a usual prefix, because C++ writes names such as `::add` and `db::~Pool`.
_V6_END = f"::(?:(?:[Ff]{{4}}:)?{_V4}|(?:[A-Fa-f]{{0,3}}[0-9]{_H}{{0,3}}|[Ff]{{4}})(?::{_H}{{1,4}}){{0,6}}){_INTERFACE}"
_V6_START = f"(?:[0-9]{_H}{{1,3}}|[Ff][C-Fc-f]{_H}{{2}})(?::{_H}{{1,4}}){{0,6}}::"
_MAC = f"{_H}{{2}}(?::{_H}{{2}}){{5,31}}"

# Ids

_ANY_UUID = f"{_H}{{8}}(?:[-_]{_H}{{4}}){{3}}[-_]{_H}{{12}}"  # systemd writes a pod's with underscores
_MIXED = "(?:[0-9][A-Fa-f]|[A-Fa-f][0-9])"  # a short word is an id only if it mixes digits with letters
_HEX = f"0[xX]{_H}+|{_H}{{8,}}|{_MIXED}{_H}{{2,5}}|{_H}{_MIXED}{_H}{{1,4}}|{_H}{{2,5}}{_MIXED}{_H}{{0,3}}"
_JOINED_HEX = "|".join(_with_digit(letters, 7, or_more=True) for letters in ("a-f", "A-F"))
_K8S = "[bcdfghjklmnpqrstvwxz24-9]"  # Kubernetes draws the end of a name from these
_POD_HASH = f"(?:{_K8S}{{8,10}}|[4-9bcdf]{{6,7}}|[0-9a-f]{{8,10}})"
_NOT_SUFFIXES = "(?:http|smtp|dhcp|snmp|rtmp|rtsp|grpc|sftp|tftp|pkcs|nfsv|tlsv)[sd2-9]|[pm][gs]sql|xhtml|psql[2-9]"

# Amounts

_AMOUNT = "[0-9]+(?:,[0-9]{3}){0,4}(?:[.,][0-9]+)?(?:[eE][-+][0-9]{1,2})?"
_TIME_UNIT = (
    r"(?:m| ?(?:h|(?:[num]|\xc2\xb5|\xce\xbc)?s(?:ecs?)?|MS|[Mm]illis|(?:[Mm]illi|[Mm]icro|[Nn]ano)?[Ss]econds?"
    "|mins?|[Mm]inutes?|hrs?|[Hh]ours?|[Dd]ays?|[Ww]eeks?|[Mm]onths?|[Yy]ears?))"
)
_DAYS = "[0-9]{1,3}(?:[.][0-9]+)?[dw]"  # with more digits, it would more often be a hex id
_LARGER_UNITS = f"(?:(?:[0-9]+{_TIME_UNIT}|[0-9]{{1,3}}[dw])(?:,? )?)*"
_ISO_DURATION = "P(?:[0-9]+D)?T(?:[0-9]+(?:[.][0-9]+)?[HMS]){1,3}"
_SIZE_UNIT = (
    "(?:[kKmMgGT]| ?(?:[kKMGTPE]i?B|[kmgt]i?b|[KMGT]i?b|[KMGTP]i|B|[kKMGT]?[Bb]ytes?|(?:kilo|mega|giga|tera)bytes?"
    "|[kKMGT]bits?|[kKMGT]?[Bb]ps))"
)

# Severities

# Users store the digests that `fingerprint` makes with these masks, so this list does not follow `conventions.LEVEL`.
SEVERITY_FIELDS = (
    *("level", "lvl", "levelno", "level_value", "loglevel", "log_level", "log-level", "pri", "priority", "sev"),
    *("severity", "severitynumber", "severity_number", "syslog_severity", "syslog_severity_code", "syslog_pri"),
)
_LEVEL = "-?(?:1?[0-9]|2[0-5]|[3-9]0|[1-9][05]0|1000|[1-5]0000)"  # those of syslog, OpenTelemetry and common loggers
_NAMED_LEVEL = rf"""(?i:(?:{"|".join(SEVERITY_FIELDS)})\\?["']? ?[:=>] *\\?["']?|severity |level ){_LEVEL}[.]?"""
_PRIORITY = "<(?:1[0-9]{2}|[0-9]{1,2})>"

# Each pair is the name of a mask and one of its tokens.

TOKENS = (
    ("numbers", _literal(_NAMED_LEVEL, after="[^0-9A-Za-z_]", before="[^0-9A-Za-z.]")),
    ("numbers", _literal(_PRIORITY, after=r'[\n"]', before=r"[\x00-\xff]")),
    ("numbers", _literal(_PRIORITY, after=" ", before=r"[0-9A-Za-z\[]")),
    ("numbers", _literal("(?:[A-Z][0-9A-Z_]*-){1,2}[0-7]|[0-7]", after="%", before="[-|]")),  # Cisco, librdkafka
    ("numbers", _literal(r"CEF:[01](?:[|][^|\n]*){5}[|][0-9]{1,2}", before="[|]")),  # its header ends with a severity
    ("numbers", Token("[0-9]{1,3},[0-9]+,[0-9]+,[-c+]", b"," + _NUMBER, ",[0-9,]+[-c+]", r"\n", "[;,]")),  # /dev/kmsg
    ("ips", Token(_V6_END, _IP, after=r"[^0-9A-Za-z_:>)]")),
    ("ips", Token(rf"\[(?:{_V4}|{_V6}|{_V6_END}|{_V6_START}|::)\]:|:::", _IP + b":", before="[0-9]")),
    ("ips", Token("::", _IP, after=r"[\[=]", before=r"[\]/]")),
    ("ids", _literal(f"-(?:{_NOT_SUFFIXES})", after=_ALNUM)),
    ("ids", Token(f"-(?:{_POD_HASH}-)?{_K8S}{{5}}", b"-" + _NUMBER, after=_ALNUM)),
    ("ids", Token(f"-[4-9bcdf]{{8,10}}-{_with_digit('a-z', 5)}", b"-" + _NUMBER, after=_ALNUM)),
    ("ids", Token("-[4-9bcdf]{8,10}", b"-" + _NUMBER, after=_ALNUM, before="[^-0-9A-Za-z_]")),
    ("numbers", _literal("(?:TRACE|DEBUG|INFO|WARN|ERROR|FATAL|SEV|trace|debug)[0-8]")),
    ("uuids", Token(_ANY_UUID, _UUID)),
    ("ips", Token(f"{_V4}|{_V6}", _IP)),
    ("ips", Token(_V6_START, _IP, before="[^0-9A-Za-z_:~]")),
    ("hex", Token(f"{_MAC}|{_H}{{2}}(?:-{_H}{{2}}){{5,7}}", _NUMBER)),
    ("timestamps", Token(f"[A-Z]{_KLOG_DATE} {_CLOCK}", _TIME, tail=f"{_KLOG_DATE} {_CLOCK}")),
    ("timestamps", Token(f"{_YEAR}-{_MM}-{_DD}[T ][0-9]{{2}}:[0-9]{{2}}{_ZONE}", _TIME, before="[^0-9A-Za-z:]")),
    ("timestamps", Token(f"{_MORE_TIMESTAMPS}|{_TIMESTAMPS}", _TIME)),
    ("uuids", Token(f"{_ALNUM}+{_ANY_UUID}", _UUID, tail=_ANY_UUID)),
    ("durations", Token(f"{_LARGER_UNITS}(?:{_AMOUNT}{_TIME_UNIT}|{_DAYS})|{_ISO_DURATION}", _DURATION)),
    ("sizes", Token(f"{_AMOUNT}{_SIZE_UNIT}|[0-9]{{1,4}}b", _SIZE)),
    ("numbers", Token("[0-9]+[eE][-+]?[0-9]{1,3}", _NUMBER)),
    ("hex", Token(f"[C-F]{_KLOG_DATE}|[EF][0-9]{{3,4}}", _NUMBER, tail="[0-9]+")),  # the letter is a severity
    ("hex", Token(f"{_H}{{4}}(?:[.]{_H}{{4}}){{2}}|{_HEX}", _NUMBER)),
    ("ids", Token(f"[0-7][0-9A-Za-z]{{25,26}}|{_H}{{12,}}", _NUMBER)),  # a ULID or a KSUID
    ("ids", Token(f"[A-Za-z]*[G-Zg-z](?:{_JOINED_HEX})", _NUMBER, tail=f"{_H}+")),
    # A name seldom has a letter after a digit three times, and a random word usually does.
    ("ids", Token(f"{_ALNUM}{{12,}}", _NUMBER, tail="^[A-Za-z]*(?:[0-9]+[A-Za-z]+){3,}[0-9]*")),
)

# Colours and other control sequences, also where JSON, syslog or a shell has spelled out the escape character.
ANSI = r"(?:\x1b|\\(?:u001[bB]|x1[bB]|033|e)|#033|\^\[)(?:\[[0-9;:?]*[A-Za-z]|\(B)|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"
