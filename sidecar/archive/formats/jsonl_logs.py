"""Log files of JSON Lines, plain or compressed. A kept line is written back as it was read.

Rows are compared by digests, and a window's text waits in a scratch file, so memory does not grow with a line's length.
"""

import decimal
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sidecar.archive.errors import FolderError, errors_about
from sidecar.archive.formats.base import Ints, Piece, Rows
from sidecar.archive.formats.logs import LogFormat, record_rows
from sidecar.archive.formats.time_columns import read_column
from sidecar.archive.options import LogOptions
from sidecar.compressed import Compression, compressing, compression_of, open_text
from sidecar.text import without_bom
from sidecar.times import BadTime

_BATCH_CHARS = 4 << 20
_WRITE_LINES = 4096
_DIGEST_BYTES = 16
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def _exact_number(text: str) -> int | decimal.Decimal:
    """Reads a number exactly: `1.0` equals `1`, and numbers stay different even where a float would round them."""
    number = decimal.Decimal(text).normalize(_EXACT)
    return int(number) if number.adjusted() < 40 and number == number.to_integral_value() else number


_decode_strictly = msgspec.json.Decoder(dict, float_hook=_exact_number).decode
_decode_leniently = json.JSONDecoder(parse_float=_exact_number, parse_constant=msgspec.Raw).decode
_encode = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def _decode(text: str) -> object:
    """Also accepts invalid JSON that loggers write: `NaN`, `Infinity`, and half of a truncated surrogate pair."""
    try:
        return _decode_strictly(text)
    except msgspec.DecodeError:
        with suppress(ValueError):
            if isinstance(record := _decode_leniently(text), dict):
                return record
        raise


def _fault(line: str, error: Exception) -> str:
    if "\0" in line:
        return "it has NUL bytes, as a file does that is UTF-16, or that was truncated while it was being written"
    if "trailing characters" in str(error) and re.search(r"\}\s*\{", line):
        return "objects follow each other with no line end; `jq -c .` gives each a line"
    if line.strip() == "{":
        return "it is indented JSON; `jq -c .` gives each object a line"
    if re.match(r"\s*\[\s*(\{|$)", line):
        return "it is a JSON array; `jq -c '.[]'` gives each object a line"
    return str(error) if line.lstrip().startswith("{") else "it is plain text"


def _canonical(value: object) -> bytes | None:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return None


def _whole_key(record: object, text: str) -> bytes:
    """Returns the record's canonical JSON, or the line itself if the line repeats a field name.

    Decoding keeps only the last value of a repeated name, which shows as fewer quotes in the canonical JSON.
    """
    key = _canonical(record)
    return key if key and key.count(b'"') == text.count('"') + text.count("\\u0022") else text.encode()


@dataclass
class _Batch:
    """Lines with their times and keys. Keeping the decoded records would slow down the garbage collector."""

    numbers: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    times: list[object] = field(default_factory=list)
    keys: list[bytes | None] = field(default_factory=list)


def _write(
    file: BinaryIO, compression: Compression, batches: Iterable[Rows], lines: Callable[[Rows], list[bytes]]
) -> None:
    with compressing(file, compression) as out:
        out.write(b"")  # Without a write, zstd makes no frame, and its tools refuse the file.
        for rows in batches:
            for start in range(0, len(rows), _WRITE_LINES):
                out.write(b"\n".join(lines(rows.slice(start, _WRITE_LINES))) + b"\n")


def _key_digest(time_ns: int, key: bytes | None, text: bytes) -> bytes:
    """It decides what is deleted, so the hash is one that a line's author cannot steer to another line's digest."""
    return hashlib.blake2b(b"%d %d %b" % (time_ns, key is None, key or text), digest_size=_DIGEST_BYTES).digest()


class JsonLines(LogFormat):
    def __init__(self, options: LogOptions, compression: Compression) -> None:
        super().__init__(options)
        self._compression = compression
        self._shelf: IO[bytes]

    def group(self, path: Path) -> int:
        return 0

    def scan(self, path: Path) -> list[Piece]:
        piece = Piece.spanning(None, map(self._times, self._batches(path, key_of=lambda *_: None)))
        return [piece] if piece else []

    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        for batch in self._batches(path, self._key_of if self.options.fields else _whole_key):
            times, texts = self._times(batch), [text.encode() for text in batch.texts]
            keys = pa.array(map(_key_digest, times.tolist(), batch.keys, texts), pa.binary(_DIGEST_BYTES))
            keyless = pa.array([key is None for key in batch.keys])
            digests = pa.array(map(xxhash.xxh3_128_digest, texts), pa.binary(_DIGEST_BYTES))
            yield record_rows(times, keys, keyless, pa.array(texts, pa.large_binary())).append_column("digest", digests)

    def light(self, rows: Rows) -> Rows:
        return rows.drop_columns("record")

    @contextmanager
    def shelf(self, scratch: Path) -> Iterator[Callable[[Rows], Rows]]:
        with tempfile.TemporaryFile(dir=scratch) as self._shelf:
            yield self._shelve

    def _shelve(self, rows: Rows) -> Rows:
        lengths = pc.binary_length(rows["record"]).to_numpy()
        starts = self._shelf.tell() + np.cumsum(lengths) - lengths
        with errors_about("scratch file"):
            self._shelf.write(b"".join(rows["record"].to_pylist()))
            self._shelf.flush()
        return self.light(rows).append_column("start", pa.array(starts)).append_column("length", pa.array(lengths))

    def _shelved(self, rows: Rows) -> list[bytes]:
        places = zip(rows["length"].to_pylist(), rows["start"].to_pylist(), strict=True)
        return [os.pread(self._shelf.fileno(), length, start) for length, start in places]

    def write(self, file: BinaryIO, group: int, rows: Rows) -> None:
        _write(file, self._compression, [rows], self._shelved)
        self._shelf.truncate(self._shelf.seek(0))  # There is one group, so that was the whole window.

    def write_like(self, file: BinaryIO, original: Path, batches: Iterable[Rows]) -> None:
        _write(file, compression_of(original), batches, lambda rows: rows["record"].to_pylist())

    def content(self, rows: Rows) -> Any:
        return rows["digest"]

    def _key_of(self, record: object, _text: str) -> bytes | None:
        values = [wanted.of(record) for wanted in self.options.fields]
        return None if None in values else _canonical(values)

    def _batches(self, path: Path, key_of: Callable[[object, str], bytes | None]) -> Iterator[_Batch]:
        time_of = self.options.time_field.of
        with open_text(path) as file:
            number = 0
            while lines := file.readlines(_BATCH_CHARS):
                batch = _Batch()
                for line in lines:
                    number += 1
                    text = without_bom(line).removesuffix("\n")  # Concatenated files may each have a BOM.
                    if not text or text.isspace():
                        continue
                    try:
                        record = _decode(text)
                        batch.keys.append(key_of(record, text))
                    except (msgspec.DecodeError, RecursionError) as error:
                        raise FolderError(f"line {number} is not one JSON object: {_fault(text, error)}") from None
                    except ArithmeticError:
                        raise FolderError(f"line {number} has a number that is out of range") from None
                    batch.numbers.append(number)
                    batch.texts.append(text)
                    batch.times.append(time_of(record))
                if batch.texts:
                    yield batch

    def _times(self, batch: _Batch) -> Ints:
        reader = self.options.time_reader
        if set(map(type, batch.times)) in ({str}, {int}):
            with suppress(OverflowError, UnicodeEncodeError):
                if (times := read_column(reader, pa.array(batch.times))) is not None:
                    return times
        times = np.empty(len(batch.times), dtype=np.int64)
        for position, value in enumerate(batch.times):
            try:
                times[position] = reader.read(value)
            except BadTime as error:
                line = batch.numbers[position]
                raise FolderError(f'line {line}: the time field "{self.options.time_field}" {error}') from None
        return times
