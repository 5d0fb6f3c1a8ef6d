"""The plain values that cross the kernel's interface. Both kernels take and return these classes."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

Path = tuple[bytes | int | None, ...]
"""Map keys and array indexes. `()` is the whole record, `(None,)` its tag, `(None, 1)` the tag's second part."""

TAG: Path = (None,)

# The bits of `Record.flags`.
EDITED = 1  # a rule changed `body`, so `source` is out of date
REGROUPED = 2  # a rule changed `origin.context`, so `origin.group` is out of date
RELEASED = 4  # a rule held it, or made it from records that it held
OPAQUE = 8  # not a log: it has no body, and no rule sees it
EXEMPT = 16  # no rule may drop, hold or merge it
RETAINED = 32  # it comes back from the state folder, and `retain` has a copy already
BLANK = 128  # a blank line of a text file, which only the rules that follow stack traces see

# What `Table.admit` did with a record.
KEPT, DROPPED, OPENED, HELD = 0, 1, 2, 3  # OPENED is kept, as the first of a new entry

# What `Chunk.compare` says about a value. One that is absent or is no number is UNORDERED.
UNORDERED, BELOW, EQUAL, ABOVE = range(4)

# What `Chunk.kinds` says about a value: its index here.
KINDS = ("absent", "null", "a boolean", "a number", "a string", "binary", "a special value", "a list", "a map")
ONLY_LAST = 1  # in a layout for `gather`, it takes the bit of "absent"

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)  # the record lacks a key field
ID_BYTES = 6  # a summary's id is this much of the start of a digest

COUNT = struct.Struct("<16sQqqI")
"""An entry in the index of a rule's open counts: a key, its count, its first and last time, and a number of records.

A chunk goes with the index, and has that many records for each entry in turn. They are what the rule would release for
the key. If there are none, the key's earlier records stand, with the new count and times. A count of 0 ends the key.
"""

NUMBER_MARK, PATTERN_MARK = 0xF8, 0xF9  # masks replace text with these, which never occur in UTF-8
MAX_MATCHES = 256  # for one pattern in one string, so that the total search time stays linear

BIG_INTEGER = 127  # the ext type that holds the digits of a JSON integer wider than 64 bits

Shape = Literal["entries", "bare", "plain", "auto"]

Envelope = Literal["entry", "none"] | Sequence[tuple[int, ...]]
"""What to keep of a source: a Fluent entry up to its record, nothing, or a protobuf without these paths of fields."""


class Origin(NamedTuple):
    """Where a record came from. Neighbouring records usually share one origin."""

    tag: bytes = b""
    context: bytes = b""  # empty, or a msgpack map that paths search when the record lacks a field
    group: bytes = b""  # for the codec: a Fluent group marker without its map, or an OTLP resource
    subgroup: bytes = b""  # for the codec: an OTLP scope


class Record(NamedTuple):
    body: bytes  # a msgpack map: the record as rules see it
    time_ns: int | None = None  # fits 64 bits, signed
    source: bytes = b""  # the record as it arrived, in its protocol
    origin: Origin = Origin()
    position: int = 0  # its index in the input; a released record takes the index of the one that released it
    flags: int = 0

    @property
    def memory_bytes(self) -> int:
        """The bytes that holding it keeps alive, without CPython's own overhead."""
        return len(self.body) + len(self.source) + sum(map(len, self.origin))


class Bounds(NamedTuple):
    """The limits that a reader enforces."""

    size_bytes: int = 32 << 20
    records: int = 500_000
    depth: int = 64  # a flat record has depth 1
    tag_bytes: int = 1024


class Token(NamedTuple):
    """Text that a mask replaces. The patterns match bytes, and the start and end of a string count as line ends.

    A token may follow a letter or a digit only if it starts with neither.
    """

    pattern: str
    mark: bytes
    tail: str | None = None  # replace only the longest end that matches this; if none does, the word is no token
    after: str = "[^0-9A-Za-z]"  # a class for the byte that it follows
    before: str = "[^0-9A-Za-z]"  # a class for the byte that follows it


class MaskSpec(NamedTuple):
    """The stages of `Masks`, in the order they run."""

    severity_fields: tuple[str, ...] = ()  # in lower case; a key never masks a short number in a field of such a name
    remove: str | None = None  # a pattern of bytes
    keep: str | None = None
    pattern: str | None = None
    tokens: tuple[Token, ...] = ()
    numbers: bool = False
    case: bool = False
    words: tuple[str, ...] = ()  # case-folded
    punctuation: bool = False
    whitespace: bool = False


class KeySpec(NamedTuple):
    fields: tuple[Path, ...] = ()  # if empty, the key is the whole record and its context
    ignore: tuple[Path, ...] = ()
    missing: Literal["pass", "null", "distinct"] = "pass"
    origin: bool = False  # whether the tag and the context are part of every key
    endpoint_fields: int = 0  # `fields` ends with two groups of this many, whose order does not matter


class FingerprintSpec(NamedTuple):
    fields: tuple[Path, ...]  # if empty, every field of the record and its context
    names: tuple[bytes, ...]  # one for each field; if empty, the digest is of the last field that is present
    target: Path
    method: str  # a name from `hashlib`, or "murmur3" or "murmur3_128"
    key: bytes | None = None
    base64: bool = False


class TableSpec(NamedTuple):
    """Zero turns a setting off."""

    limit: int = 1
    distance: int = 0
    window_ns: int = 0
    timeout_ns: int = 0
    interval_ns: int = 0
    retain_ns: int = 0  # a table that holds no records frees a key unseen for this long, by arrival
    record_clock: bool = True
    max_count: int = 0
    summary: bool = False
    count_path: Path | None = None
    first_path: Path | None = None
    last_path: Path | None = None
    limit_bytes: int = 0  # a key reaches its limit early, at the record after its first that would exceed this
    every: int = 0  # past the limit, one record in this many passes
    max_delay_ns: int = 0  # a summary leaves early once it has waited this long, or a copy is this much later than it


class Word:
    """Flags for what `condense` knows about a word."""

    PROTECTED = 1 << 0  # it never becomes a wildcard
    TROUBLE = 1 << 1  # the same, and its pattern's window stays short
    CODE_KEY = 1 << 2  # the number or word after it is a code, which stays literal
    LEVEL_KEY = 1 << 3  # the same for a level, which as a number is an error from 1 to 3, or 50 or 60
    PRIORITY_KEY = 1 << 4  # the same for a syslog priority, which is an error up to 3
    OTLP_LEVEL_KEY = 1 << 5  # the same for OTLP's severity number, which is an error from 17 on
    TEXT_KEY = 1 << 6  # the word after it stays literal
    SIZE_KEY = 1 << 7  # the number after it is an amount, and never an enumeration
    IGNORED = 1 << 8  # as a key, its value never counts
    SOURCE = 1 << 9  # as a field, it says where the record comes from
    MESSAGE = 1 << 10  # as a field at the top level, it holds the line
    SUMMARY = 1 << 11  # as a field, it shows that the record is a summary
    DATE = 1 << 12  # a month or a day of the week
    UNIT = 1 << 13  # after a number, it is part of that number
    HTTP = 1 << 14  # its line is about an HTTP request
    OUTER_SOURCE = 1 << 15  # as SOURCE, but not in the message or deep in the record, where it may mean anything
    SEVERE = 1 << 16  # the name of a severity of error or above
    MILD = 1 << 17  # the name of a lower one
    STATUS_KEY = 1 << 18  # the code after it has failed if it is from 500 to 599, or a word for trouble
    EXIT_KEY = 1 << 19  # a code soon after it has failed if it is one that a process exits with, other than 0
    DURATION_KEY = 1 << 20
    PERCENTAGE_KEY = 1 << 21
    ID_KEY = 1 << 22  # the number after it names something, so it is never unusual
    TIME_KEY = 1 << 23  # as a key, its value is a time of day unless it is a small number or an outcome
    TRACE_KEY = 1 << 24  # its value is a trace id
    OWN_LEVEL = 1 << 25  # as a field, it has the record's own severity, unlike `risk_level`


class Action(IntEnum):
    """What a line does to the multi-line event before it."""

    CLOSE = 0  # it is no part of it
    OPEN = 1  # the same, and it starts the next
    JOIN = 2  # it is part of it, and so are any pending lines
    FRAME = 3  # the same, and it is a stack frame. What its pattern matched tells it from other frames
    DUMP = 4  # the same as JOIN, but its numbers mean nothing
    PEND = 5  # it is part of it if a later line joins. `condense` does not wait to see, and takes it as DUMP
    GUESS = 6  # the same, but it could be any line, so `condense` takes it only if it is unfamiliar and comes soon
    NEAR = 7  # the same, in a format that is unknown, so it must come at once


# The states that a `Recognizer` starts in. `condense` reads the first line of an event in the second if it is trouble.
BETWEEN_EVENTS, ABOUT_TROUBLE = 0, 1


class Reason(IntEnum):
    """Why `condense` sent some bytes on."""

    FIRST = 0  # of its pattern
    ERROR = 1
    OUTLIER = 2
    RARE = 3
    SUMMARY = 4  # or repeats that were smaller than their summary
    EXEMPT = 5
    UNREADABLE = 6
    REQUEST = 7  # a line of a failed or slow request
    SAMPLED = 8  # a line of a sampled trace


Tally = tuple[bytes, int, list[int]]
"""A source's name, the bytes that came from it, and the bytes that were sent on for each `Reason`."""

PLAIN, SIZE, DURATION, PERCENTAGE = range(4)  # what a quantity measures
ALL_ERRORS = 2**32 - 1


class CondenseSpec(NamedTuple):
    fields: tuple[Path, ...] = ()  # if empty, the whole record
    source_names: tuple[Path, ...] = ()  # the first of these that a record has, or else its tag, names its source
    text_fields: tuple[Path, ...] = ((b"log",),)  # the first of these that a record has holds its line
    part_marks: tuple[tuple[Path, bytes, int], ...] = ()  # a field, its value and the longest text, as in `PartMark`
    slots: int = 65_536
    window_ns: int = 60 * 10**9
    max_window_ns: int = 300 * 10**9
    idle_ns: int = 5 * 10**9  # a source that is silent for this long has ended its event
    record_clock: bool = True
    errors: int = 100  # events that pass, for each source in each minute; ALL_ERRORS also passes all trouble
    outliers: int = 100
    within_ns: int = 30 * 10**9  # how long dropped lines are kept for a request that may fail; 0 ignores trace ids
    sample_threshold: int = 2**56  # a trace is whole if its id's last 56 bits are at least this
    trace_names: tuple[bytes, ...] = ()  # more keys whose values are trace ids
    values: int = 5
    summary: bool = True
    max_count: int = 0


# The ext type and payload of the times that mark Fluent Bit's groups.
GROUP_START, GROUP_END = b"\x00\xff\xff\xff\xff\0\0\0\0", b"\x00\xff\xff\xff\xfe\0\0\0\0"
