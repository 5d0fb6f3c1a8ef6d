"""Log files of JSON Lines, plain or gzip. A kept line is written back as it was read."""

import decimal
import gzip
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from sidecar.archive.faults import FolderError
from sidecar.archive.format import Piece, Rows
from sidecar.archive.options import LogOptions
from sidecar.archive.records import Records, record_rows
from sidecar.archive.times import BadTime

_BATCH_CHARS = 4 << 20
_WRITE_LINES = 4096
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def _exact_number(text: str) -> int | decimal.Decimal:
    """One value for all spellings of a number, and two for two numbers that a float could not tell apart."""
    number = decimal.Decimal(text).normalize(_EXACT)
    return int(number) if number.adjusted() < 40 and number == number.to_integral_value() else number


_decode = msgspec.json.Decoder(dict, float_hook=_exact_number).decode
_canonical = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


class _Line(NamedTuple):
    time_ns: int
    key: bytes
    keyless: bool
    text: str


def is_gzip(name: str) -> bool:
    return name.lower().endswith(".gz")


class JsonLines(Records):
    def __init__(self, options: LogOptions, compress: bool) -> None:
        super().__init__(options)
        self._compress = compress

    def group(self, path: Path) -> int:
        return 0

    def survey(self, path: Path) -> list[Piece]:
        batches = (np.array([line.time_ns for line in lines], dtype=np.int64) for lines in self._batches(path))
        piece = Piece.spanning(None, batches)
        return [piece] if piece else []

    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        for lines in filter(None, self._batches(path)):
            times, keys, keyless, texts = zip(*lines, strict=True)
            yield record_rows(
                np.array(times, dtype=np.int64),
                pa.array(keys, pa.large_binary()),
                pa.array(keyless, pa.bool_()),
                pa.array(texts, pa.large_binary()),
            )

    def write(self, file: BinaryIO, group: int, rows: Rows) -> None:
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if self._compress else nullcontext(file) as out:
            for start in range(0, len(rows), _WRITE_LINES):
                out.write(b"\n".join(rows["record"].slice(start, _WRITE_LINES).to_pylist()) + b"\n")

    def content(self, rows: Rows) -> Any:
        return rows["record"]

    def _batches(self, path: Path) -> Iterator[list[_Line]]:
        opener = gzip.open if is_gzip(path.name) else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            lines_read = 0
            while texts := file.readlines(_BATCH_CHARS):
                numbered = enumerate(texts, lines_read + 1)
                yield [self._parse(number, text.removesuffix("\n")) for number, text in numbered if not text.isspace()]
                lines_read += len(texts)

    def _parse(self, number: int, text: str) -> _Line:
        options = self.options
        try:
            record = _decode(text)
            time_ns = options.time_reader.read(options.time_field.of(record))
            if not options.fields:
                return _Line(time_ns, _canonical(record), False, text)
            values = [field.of(record) for field in options.fields]
            if None in values:
                return _Line(time_ns, text.encode(), True, text)
            return _Line(time_ns, _canonical((time_ns, values)), False, text)
        except BadTime as error:
            raise FolderError(f'line {number}: the time field "{options.time_field}" {error}') from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise FolderError(f"line {number} is not one JSON object: {error}") from None
        except ArithmeticError:
            raise FolderError(f"line {number} has a number that is out of range") from None
