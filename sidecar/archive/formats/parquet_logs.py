"""Log files of Parquet with any schema."""

import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidecar.archive.errors import FolderError
from sidecar.archive.formats import parquet_io
from sidecar.archive.formats.base import Ints, Piece, Rows
from sidecar.archive.formats.logs import FILE_NUMBER, LogFormat, record_rows
from sidecar.archive.formats.time_columns import read_column
from sidecar.archive.formats.value_bytes import joined, value_bytes
from sidecar.archive.options import Field, LogOptions
from sidecar.times import BadTime

# These footer keys repeat the schema, with details such as a data frame's length that differ between files.
_BOOKKEEPING = (b"ARROW:schema", b"pandas")
_IMPLIED_TYPES = ("Int(bitWidth=32, isSigned=true)", "Int(bitWidth=64, isSigned=true)")
# These name the writer or repeat the schema in its terms. They stay with their rows, but do not change their meaning.
_ABOUT_THE_WRITER = (
    b"org.apache.spark.version",
    b"org.apache.spark.sql.parquet.row.metadata",
    b"parquet.avro.schema",
    b"avro.schema",
    b"writer.model.name",
)


@dataclass
class _Group:
    schema: Any
    column_types: list[str]
    pairs: parquet_io.Footer
    footer: parquet_io.Footer = field(compare=False)
    writer_options: dict[str, Any] = field(compare=False)
    meaning: object = field(compare=False)  # equal for groups whose records can be compared

    @classmethod
    def of(cls, path: Path, file: Any) -> "_Group":
        footer = parquet_io.footer_of(path, file)
        pairs = tuple(pair for pair in footer if pair[0] not in _BOOKKEEPING)
        schema = _plain_schema(file.schema_arrow)
        meaning = _shape(pa.struct(schema)), {pair for pair in pairs if pair[0] not in _ABOUT_THE_WRITER}
        return cls(schema, list(map(_column_type, file.schema)), pairs, footer, _writer_options(file), meaning)

    def write(self, file: BinaryIO, batches: Iterable[Rows]) -> None:
        tables = (pa.Table.from_arrays(rows["record"].flatten(), schema=self.schema) for rows in batches)
        parquet_io.write(file, self.schema, tables, self.footer, **self.writer_options)


class ParquetLogs(LogFormat):
    def __init__(self, options: LogOptions) -> None:
        super().__init__(options)
        self._reader = parquet_io.Reader(batch_rows=16_384)
        self._groups: list[_Group] = []
        self._file_numbers: dict[str, int] = {}
        self._int96_units = ["ns", "us"]  # those that hold every INT96 time so far

    def inspect(self, path: Path) -> None:
        """Chooses the unit for INT96 times. pyarrow silently overflows or rounds a time that its unit cannot hold."""
        self._file_numbers[path.name] = len(self._file_numbers)
        with parquet_io.opened(path) as file:
            if not any(column.physical_type == "INT96" for column in file.schema):
                return
        for batches in zip(*(self._reader.batches(path, None, None, unit) for unit in ("ns", "us", "ms")), strict=True):
            for name, *columns in zip(batches[0].schema.names, *(batch.columns for batch in batches), strict=True):
                for ns, us, ms in _int96_times(*columns):
                    exact = {"ns": ns // 10**6 == ms, "us": (us // 1000 == ms) & (us * 1000 == ns)}
                    self._int96_units = [unit for unit in self._int96_units if exact[unit].all()]
                if not self._int96_units:
                    raise FolderError(
                        f'the INT96 times in column "{name}" cannot be written back exactly: the folder has a time'
                        " outside the years 1678 to 2261, and a time that is damaged or finer than a microsecond"
                    )
        self._reader.int96_unit = self._int96_units[0]

    def group(self, path: Path) -> int:
        with parquet_io.opened(path, coerce_int96_timestamp_unit=self._reader.int96_unit) as file:
            group = _Group.of(path, file)
            if group not in self._groups:
                no_rows = pa.RecordBatch.from_pylist([], schema=group.schema)
                for wanted in (self.options.time_field, *self.options.fields):
                    _column(no_rows, wanted)
                _require_writable(group, [column.path for column in file.schema])
                self._groups.append(group)
            known = self._groups[self._groups.index(group)]
            known.writer_options = group.writer_options | known.writer_options  # An empty file shows no codec.
        return self._groups.index(group)

    def scan(self, path: Path) -> list[Piece]:
        time_column = str(self.options.time_field.steps[0])
        return self._reader.scan(path, time_column, lambda batch: self._times(_plain(batch)))

    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        for batch in map(_plain, self._reader.batches(path, row_groups)):
            times, records = self._times(batch), batch.to_struct_array()
            columns = [_column(batch, wanted) for wanted in self.options.fields]
            keyless = np.zeros(len(batch), dtype=np.bool_)
            for column in columns:
                keyless |= column.is_null().to_numpy(zero_copy_only=False)
            if not columns:  # Equal values under other column names are another record.
                names = zlib.crc32(repr(sorted(batch.schema.names)).encode())
                columns = [pa.repeat(pa.scalar(names, pa.uint32()), len(batch)), records]
            keys = joined(*map(value_bytes, [pa.array(keyless), pa.array(times), *columns]))
            if keyless.any():
                keys = pc.if_else(keyless, joined(keys, value_bytes(records)), keys)
            file_number = np.full(len(batch), self._file_numbers.get(path.name, 0), dtype=np.int32)
            yield record_rows(times, keys, keyless, records).append_column(FILE_NUMBER, pa.array(file_number))

    def write(self, file: BinaryIO, group: int, rows: Rows) -> None:
        self._groups[group].write(file, [rows])

    def write_like(self, file: BinaryIO, original: Path, batches: Iterable[Rows]) -> None:
        with parquet_io.opened(original, coerce_int96_timestamp_unit=self._reader.int96_unit) as old:
            like = _Group.of(original, old)
            like.writer_options |= parquet_io.compression_option(old)
        like.write(file, batches)

    def supersedes(self, group: int, other: int) -> bool:
        return self._groups[group].meaning == self._groups[other].meaning

    def content(self, rows: Rows) -> Any:
        return value_bytes(rows["record"])

    def _times(self, batch: Any) -> Ints:
        column, reader = _column(batch, self.options.time_field), self.options.time_reader
        try:
            if column.null_count:
                raise BadTime("is null in some rows")
            if (times := read_column(reader, column)) is not None:
                return times
            if pa.types.is_nested(column.type) or pa.types.is_temporal(column.type):
                raise BadTime(f"has the type {column.type}, which is not that of a point in time")
            return np.array([reader.read(value) for value in column.to_pylist()], dtype=np.int64)
        except BadTime as error:
            raise FolderError(f'the time field "{self.options.time_field}" {error}') from None


def _plain(batch: Any) -> Any:
    schema = _plain_schema(batch.schema)
    return batch if schema == batch.schema else batch.cast(schema)


def _plain_schema(schema: Any) -> Any:
    """Replaces string views, which Arrow's `take` does not support. Parquet stores them like any other string."""
    return pa.schema(map(_plain_field, schema))


def _plain_field(column: Any) -> Any:
    kind = column.type
    children = [_plain_field(kind.field(position)) for position in range(kind.num_fields)]
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(children)
    elif pa.types.is_map(kind):
        kind = pa.map_(*children[0].type, keys_sorted=kind.keys_sorted)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(*children)
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(*children, getattr(kind, "list_size", -1))
    return column.with_type(kind)


def _shape(kind: Any) -> object:
    """Returns a type without the order of its fields, whether they may be null, and how Arrow holds it in memory."""
    if pa.types.is_dictionary(kind):
        return _shape(kind.value_type)
    if pa.types.is_struct(kind):
        return [(child.name, _shape(child.type)) for child in sorted(kind, key=lambda child: child.name)]
    if pa.types.is_map(kind):
        return "map", _shape(kind.key_type), _shape(kind.item_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return "list", _shape(kind.value_type)
    return str(kind).removeprefix("large_")


def _int96_times(*readings: Any) -> Iterator[list[Ints]]:
    """Takes one column as read in several units, and yields the numbers of each INT96 field that it has."""
    kind = readings[0].type
    if kind == readings[-1].type:
        return
    if pa.types.is_timestamp(kind):
        yield [times.drop_null().view(pa.int64()).to_numpy() for times in readings]
    elif pa.types.is_struct(kind):
        for children in zip(*(column.flatten() for column in readings), strict=True):
            yield from _int96_times(*children)
    else:
        yield from _int96_times(*(column.values for column in readings))


def _column(batch: Any, wanted: Field) -> Any:
    values = batch.to_struct_array()
    for step in wanted.steps:
        kind, named = values.type, isinstance(step, str)
        if not named and isinstance(kind, pa.ListType | pa.LargeListType) and not pa.types.is_map(kind):
            long_enough = pc.greater(pc.list_value_length(values), step)
            values = values.values.take(pc.if_else(long_enough, pc.add(values.offsets[:-1], step), None))
        elif named and pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string()):
            values = pc.map_lookup(values, pa.scalar(step, kind.key_type), "last")
        elif named and pa.types.is_struct(kind) and (position := kind.get_field_index(step)) >= 0:
            values = pc.struct_field(values, [position])
        else:
            raise FolderError(f'unexpected schema: no field "{wanted}" among {", ".join(batch.schema.names)}')
    return values


def _column_type(column: Any) -> str:
    """Returns a column's Parquet type, leaving out differences between writers that do not affect readers."""
    logical = str(column.logical_type).split(", is_from_converted_type")[0]
    if column.logical_type.type == "DECIMAL":
        return logical
    return column.physical_type if logical in ("None", *_IMPLIED_TYPES) else f"{column.physical_type} {logical}"


def _writer_options(file: Any) -> dict[str, Any]:
    columns = list(file.schema)
    options = {
        "use_deprecated_int96_timestamps": any(column.physical_type == "INT96" for column in columns),
        "use_compliant_nested_type": not any(".list.item" in column.path for column in columns),
        "store_decimal_as_integer": any(
            column.logical_type.type == "DECIMAL" and column.physical_type.startswith("INT") for column in columns
        ),
    }
    if any("Time(isAdjustedToUTC=true" in str(column.logical_type) for column in columns):
        options["write_time_adjusted_to_utc"] = True
    return options | parquet_io.compression_option(file, by_column=False)


def _require_writable(group: _Group, paths: list[str]) -> None:
    """Refuse, before any work is done, a column that would come back from a rewrite as another type."""
    trial = io.BytesIO()
    group.write(trial, [])
    written = map(_column_type, pq.ParquetFile(trial).schema)
    for path, before, after in zip(paths, group.column_types, written, strict=True):
        if before != after:
            raise FolderError(f'unexpected schema: column "{path}" is {before}, and a rewrite would make it {after}')
