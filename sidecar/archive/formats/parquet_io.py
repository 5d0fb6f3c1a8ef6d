"""Reading and writing Parquet files, whatever their schema."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from sidecar.archive.errors import FolderError
from sidecar.archive.formats.base import Ints, Piece

Footer: TypeAlias = tuple[tuple[bytes, bytes], ...]

ROW_GROUP_ROWS = 1_048_576
_ROW_GROUP_BYTES = 64 << 20
# pyarrow has no name for the deprecated LZ4 codec of Hadoop, and cannot write it. Its "lz4" is the successor, LZ4_RAW.
_CODEC_NAMES = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4", "UNKNOWN": "lz4"}


@contextmanager
def opened(path: Path, **options: Any) -> Iterator[Any]:
    with pa.OSFile(os.fsencode(path)) as file:
        yield pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True, **options)


def footer_of(path: Path, file: Any) -> Footer:
    """Returns the footer's key-value pairs in stored order. pyarrow loses that order, so this searches the bytes."""
    pairs = (file.metadata.metadata or {}).items()
    if len(pairs) < 2:
        return tuple(pairs)
    with path.open("rb") as raw:
        raw.seek(-8 - file.metadata.serialized_size, os.SEEK_END)
        stored = raw.read()
    return tuple(sorted(pairs, key=lambda pair: (stored.rfind(_as_first_thrift_field(pair[0])), pair)))


def _as_first_thrift_field(text: bytes) -> bytes:
    header, size = bytearray(b"\x18"), len(text)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + text


def compression_option(file: Any, by_column: bool = True) -> dict[str, Any]:
    """Returns the writer's option for the codec of each column, or else of the first. An empty file may show none.

    pyarrow aborts on a column whose metadata is damaged, so ask by column only once the file has been read.
    """
    if not file.metadata.num_row_groups or not file.metadata.num_columns:
        return {}
    chunks = map(file.metadata.row_group(0).column, range(file.metadata.num_columns if by_column else 1))
    codecs = {chunk.path_in_schema: _CODEC_NAMES.get(chunk.compression, chunk.compression.lower()) for chunk in chunks}
    return {"compression": codecs if len(set(codecs.values())) > 1 else codecs.popitem()[1]}


def write(file: BinaryIO, schema: Any, tables: Iterable[Any], footer: Footer, **options: Any) -> None:
    """Writes `tables` with exactly the key-value pairs of `footer`. By default pyarrow adds one or drops them all."""
    with pq.ParquetWriter(file, schema, store_schema=False, write_page_checksum=True, **options) as writer:
        for table in _gathered(schema, tables):
            writer.write_table(table, row_group_size=ROW_GROUP_ROWS)
        if footer:
            writer.add_key_value_metadata(dict(footer))


def _gathered(schema: Any, tables: Iterable[Any]) -> Iterator[Any]:
    """Joins small tables, because each one that is written starts a row group. No tables give one empty table."""
    held: list[Any] = []
    size_bytes = 0
    for table in tables:
        if size_bytes >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size_bytes = [], 0
        held.append(table)
        size_bytes += table.get_total_buffer_size()
    yield pa.concat_tables(held) if held else pa.Table.from_batches([], schema=schema)


def _read_metadata(path: Path) -> Any:
    with opened(path) as file:
        return file.metadata


class Reader:
    """Reads the files of one folder, `batch_rows` at a time and on the calling thread."""

    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self.int96_unit = "ns"
        # A large file of small row groups has a footer too long to parse anew for every piece.
        self._metadata = lru_cache(maxsize=4)(_read_metadata)

    def batches(
        self, path: Path, row_groups: range | None, columns: list[str] | None = None, int96_unit: str | None = None
    ) -> Iterator[Any]:
        metadata = None if row_groups is None else self._metadata(path)
        with opened(path, metadata=metadata, coerce_int96_timestamp_unit=int96_unit or self.int96_unit) as file:
            runs: list[Sequence[int]] = list(self._runs(file.metadata)) if row_groups is None else [row_groups]
            # Unlike a single row group, several cannot be read at once when nested columns hold dictionaries.
            if any(field.type.num_fields for field in file.schema_arrow):
                runs = [[number] for run in runs for number in run]
            for numbers in runs:
                unread = sum(file.metadata.row_group(number).num_rows for number in numbers)
                for batch in file.iter_batches(self._batch_rows, numbers, columns, use_threads=False):
                    unread -= len(batch)
                    yield batch
                if unread:
                    raise FolderError("a row group does not have the rows that the footer counts")

    def scan(self, path: Path, time_column: str, read_times: Callable[[Any], Ints]) -> list[Piece]:
        metadata = self._metadata(path)
        spans = (
            Piece.spanning(run, map(read_times, self.batches(path, run, [time_column]))) for run in self._runs(metadata)
        )
        pieces = [piece for piece in spans if piece]
        if (rows := sum(piece.rows for piece in pieces)) != metadata.num_rows:
            raise FolderError(f"the footer counts {metadata.num_rows} rows, but {rows} can be read")
        return pieces

    def _runs(self, metadata: Any) -> Iterator[range]:
        """Yields ranges of consecutive row groups, each with enough rows to fill a batch."""
        start = rows = 0
        for number in range(metadata.num_row_groups):
            rows += metadata.row_group(number).num_rows
            if rows >= self._batch_rows or number + 1 == metadata.num_row_groups:
                yield range(start, number + 1)
                start, rows = number + 1, 0
