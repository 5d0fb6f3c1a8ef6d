"""Tells a file's format from its first bytes, and refuses a file that would be misread."""

import re
from typing import Literal

import msgpack
import msgspec

from sidecar.errors import SidecarError
from sidecar.offline.formats import containers

Format = Literal["jsonl", "text", "msgpack", "cri", "docker", "cloudtrail", "otlp"]

_PIPE_IT = "compressed, and not by gzip or zstd; pipe it in from "
_EXPORT_IT = "; export its rows as JSON lines"
_REFUSED = {
    rb"\xfd7zXZ": _PIPE_IT + "xzcat",
    rb"BZh\d1AY&": _PIPE_IT + "bzcat",
    rb"PK\x03\x04": _PIPE_IT + "unzip -p",
    rb"\x04\x22\x4d\x18": _PIPE_IT + "lz4cat",
    rb"7z\xbc\xaf": _PIPE_IT + "7z x -so",
    rb"\xff\x06\0\0sNaPpY": _PIPE_IT + "snzip -dc",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd": "compressed twice; decompress it once, and pipe it in",
    rb".{257}ustar(?:\0|  \0)": "a tar archive; unpack it, and give the folder",
    rb"PAR1[\0-\x08\x15\x19]": "Parquet" + _EXPORT_IT + ", or deduplicate it with sidecar archive",
    rb"Obj\x01": "Avro" + _EXPORT_IT,
    rb"ARROW1\0": "Arrow" + _EXPORT_IT,
    rb"SQLite format 3\0": "an SQLite database" + _EXPORT_IT,
    rb"LPKSHHRH": "a systemd journal; pipe it in from journalctl -o json --file",
    rb"ElfFile\0": "a Windows event log" + _EXPORT_IT,
}
# Logs have colours, bells and backspaces, and FIX and Hive put \x01 between fields. Text has none of these.
_CONTROLS = bytes([*range(0x02, 0x07), *range(0x0E, 0x1B)])
# Any arrays with their times, then a map and the start of its first key.
_MSGPACK_KEY = re.compile(rb"(?s)(?:[\x91-\x9f\xdc\xdd].{0,32}?)?(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[!-~]")
_OBJECT = re.compile(rb'[ \t]*\{[ \t]*["}]')
_CLOUDTRAIL = re.compile(rb'\s*\{\s*"Records"\s*:\s*\[\s*(?:[{\]]|$)')
_OTLP = re.compile(rb'\s*\{\s*"resource(Logs|_logs|Metrics|Spans)"\s*:\s*\[')


def is_indented(start: bytes) -> bool:
    return bool(re.match(rb'\s*\{[ \t]*\r?\n\s*"', start))


def is_msgpack(name: str, start: bytes) -> bool:
    """Whether the name says so, or the first value is a record, or an array that ends with one at some depth."""
    if re.search(r"\.(msgpack|mpk|mp)(\.gz|\.zst)?$", name):
        return True
    values = msgpack.Unpacker(strict_map_key=False, unicode_errors="surrogateescape")
    values.feed(start)
    try:
        first = values.unpack()
    except msgpack.OutOfData:  # the value is longer than `start`, or the file is cut short
        return bool(_MSGPACK_KEY.match(start))
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    while isinstance(first, list) and first:
        first = first[-1]
    return isinstance(first, dict) and bool(first) and all(isinstance(key, str) for key in first)


def check_is_text(name: str, start: bytes, is_given: bool) -> None:
    """`is_given` says that the user named a format of lines, so that control characters alone prove nothing."""
    for magic, what in _REFUSED.items():
        if re.match(magic, start, re.DOTALL):
            raise SidecarError(f"{name}: it is {what}")
    start = re.sub(rb"\0{4,}", b"", start)  # holes
    if 3 * start.count(0) > max(len(start), 3):
        raise SidecarError(f"{name}: it is binary, or is not UTF-8 or UTF-16 with a byte order mark; see iconv")
    controls = len(start) - len(start.translate(None, _CONTROLS))
    if not is_given and 50 * controls > max(len(start), 100):
        way_out = "if it is msgpack, give --format msgpack, and to read it as lines, give --format text"
        raise SidecarError(f"{name}: it is binary, not text; {way_out}")


def is_array(start: bytes) -> bool:
    """A line of text may also start with an array, as in `[{"a":1}] was sent`."""
    return bool(re.match(rb'\s*\[\s*\{\s*"', start)) and not re.match(rb"\s*.*\}\][ \t]*[^\s\"\[\]},]", start)


def recognised(name: str, start: bytes) -> Format:
    """Most of the lines decide. Indented ones have no say, since one stack trace has many."""
    lines = [line for line in start.split(b"\n") if line.strip()]
    whole = lines if start.endswith(b"\n") else lines[:-1] or lines
    if _CLOUDTRAIL.match(start) and (is_indented(start) or all(map(_is_only_records, whole))):
        return "cloudtrail"
    if _OTLP.match(start) or 2 * sum(bool(_OTLP.match(line)) for line in lines) >= len(lines):
        return "otlp"
    if is_array(start) or is_indented(start):
        return "jsonl"
    if 2 * sum(map(containers.is_cri, lines)) >= len(lines):
        return "cri"
    objects = sum(bool(_OBJECT.match(line)) for line in lines)
    texts = sum(not (_OBJECT.match(line) or re.match(rb"\s|\[[^\]]*\]\s*$", line)) for line in lines)
    if not objects or objects < texts:
        return "text"
    return "docker" if containers.are_docker(whole) else "jsonl"


def has_objects(start: bytes) -> bool:
    return any(map(_OBJECT.match, start.split(b"\n")))


def _is_only_records(line: bytes) -> bool:
    """A Lambda function's event also starts with `Records`, but is an ordinary record if it has other fields too."""
    if not _CLOUDTRAIL.match(line):
        return False
    try:
        return len(msgspec.json.decode(line, type=dict[str, msgspec.Raw])) == 1
    except (ValueError, RecursionError):  # it is only the start of a long line
        return True
