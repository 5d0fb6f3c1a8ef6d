"""The plain values that cross the kernel's interface. Both kernels take and return these classes."""

from typing import Literal, NamedTuple

Path = tuple[bytes | int | None, ...]
"""Map keys and array indexes. `()` is the whole record, `(None,)` its tag, `(None, 1)` the tag's second part."""

TAG: Path = (None,)

# The bits of `Record.flags`.
EDITED = 1  # a rule changed `body`, so `source` is out of date
REGROUPED = 2  # a rule changed `origin.context`, so `origin.group` is out of date
RELEASED = 4  # a rule held it, or made it from records that it held
OPAQUE = 8  # not a log: it has no body, and no rule sees it

# What `Table.admit` did with a record.
KEPT, DROPPED, OPENED, HELD = 0, 1, 2, 3  # OPENED is kept, as the first of a new entry

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)  # the record lacks a key field

NUMBER_MARK, PATTERN_MARK = 0xF8, 0xF9  # masks replace text with these, which never occur in UTF-8
MAX_MATCHES = 256  # for one pattern in one string, so that the total search time stays linear

BIG_INTEGER = 127  # the ext type that holds the digits of a JSON integer wider than 64 bits

Shape = Literal["entries", "bare", "plain", "auto"]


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


class Bounds(NamedTuple):
    """The limits that a reader enforces."""

    size_bytes: int = 32 << 20
    records: int = 500_000
    depth: int = 64  # a flat record has depth 1
    tag_bytes: int = 1024


class MaskSpec(NamedTuple):
    """The stages of `Masks`, in the order they run."""

    keep: str | None = None
    pattern: str | None = None
    tokens: tuple[tuple[str, int], ...] = ()  # an ASCII pattern that starts and ends on a letter or digit; its mark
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
