"""Log files of Parquet with any schema."""

import io
from collections.abc import Iterator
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
from sidecar.archive.formats.logs import LogFormat, record_rows
from sidecar.archive.formats.time_columns import read_column
from sidecar.archive.formats.value_bytes import joined, value_bytes
from sidecar.archive.options import Field, LogOptions
from sidecar.times import OUT_OF_RANGE, BadTime

# These footer keys repeat the schema, with details such as a data frame's length that differ between files.
_BOOKKEEPING = (b"ARROW:schema", b"pandas")
_IMPLIED_TYPES = ("Int(bitWidth=32, isSigned=true)", "Int(bitWidth=64, isSigned=true)")
_CODEC_NAMES = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4"}


@dataclass
class _Group:
    schema: Any
    column_types: list[str]
    pairs: parquet_io.Footer
    footer: parquet_io.Footer = field(compare=False)
    writer_options: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, path: Path, file: Any) -> "_Group":
        footer = parquet_io.footer_of(path, file)
        pairs = tuple(pair for pair in footer if pair[0] not in _BOOKKEEPING)
        return cls(
            _plain_schema(file.schema_arrow), list(map(_column_type, file.schema)), pairs, footer, _writer_options(file)
        )


class ParquetLogs(LogFormat):
    def __init__(self, options: LogOptions) -> None:
        super().__init__(options)
        self._reader = parquet_io.Reader(batch_rows=16_384)
        self._groups: list[_Group] = []
        self._has_int96 = False

    def group(self, path: Path) -> int:
        with parquet_io.opened(path) as file:
            group = _Group.of(path, file)
            if group not in self._groups:
                no_rows = pa.RecordBatch.from_pylist([], schema=group.schema)
                for wanted in (self.options.time_field, *self.options.fields):
                    _column(no_rows, wanted)
                _require_writable(group, [column.path for column in file.schema])
                self._groups.append(group)
                self._has_int96 |= group.writer_options["use_deprecated_int96_timestamps"]
            known = self._groups[self._groups.index(group)]
            known.writer_options = group.writer_options | known.writer_options  # An empty file shows no codec.
        return self._groups.index(group)

    def scan(self, path: Path) -> list[Piece]:
        if self._has_int96:
            self._require_int96_in_range(path)
        time_column = str(self.options.time_field.steps[0])
        return self._reader.scan(path, time_column, lambda batch: self._times(_plain(batch)))

    def read(self, path: Path, row_groups: range | None = None) -> Iterator[Rows]:
        for batch in map(_plain, self._reader.batches(path, row_groups)):
            times, records = self._times(batch), batch.to_struct_array()
            columns = [_column(batch, wanted) for wanted in self.options.fields]
            keyless = np.zeros(len(batch), dtype=np.bool_)
            for column in columns:
                keyless |= column.is_null().to_numpy(zero_copy_only=False)
            keys = joined(*map(value_bytes, [pa.array(keyless), pa.array(times), *(columns or [records])]))
            if keyless.any():
                keys = pc.if_else(keyless, joined(keys, value_bytes(records)), keys)
            yield record_rows(times, keys, keyless, records)

    def write(self, file: BinaryIO, group: int, rows: Rows) -> None:
        like = self._groups[group]
        table = pa.Table.from_arrays(rows["record"].flatten(), schema=like.schema)
        parquet_io.write(file, table, like.footer, **like.writer_options)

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

    def _require_int96_in_range(self, path: Path) -> None:
        """pyarrow silently overflows on a distant INT96 date, and would then write the wrong date back."""
        exact = self._reader.batches(path, None)
        coarse = self._reader.batches(path, None, coerce_int96_timestamp_unit="ms")
        for in_ns, in_ms in zip(exact, coarse, strict=True):
            for name, fine, rough in zip(in_ns.schema.names, in_ns.columns, in_ms.columns, strict=True):
                if not _same_instants(fine, rough):
                    raise FolderError(f'an INT96 time in column "{name}" {OUT_OF_RANGE}')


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


def _same_instants(in_ns: Any, in_ms: Any) -> bool:
    if in_ns.type == in_ms.type:
        return True
    if pa.types.is_timestamp(in_ns.type):
        fine, rough = (times.drop_null().view(pa.int64()).to_numpy() for times in (in_ns, in_ms))
        return bool((fine // 10**6 == rough).all())
    if pa.types.is_struct(in_ns.type):
        return all(map(_same_instants, in_ns.flatten(), in_ms.flatten()))
    return _same_instants(in_ns.values, in_ms.values)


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
    if not file.metadata.num_row_groups or not columns:
        return options
    codec = file.metadata.row_group(0).column(0).compression
    return {**options, "compression": _CODEC_NAMES.get(codec, codec.lower())}


def _require_writable(group: _Group, paths: list[str]) -> None:
    """Refuse, before any work is done, a column that would come back from a rewrite as another type."""
    trial = io.BytesIO()
    no_rows = pa.Table.from_batches([], schema=group.schema)
    parquet_io.write(trial, no_rows, group.footer, **group.writer_options)
    written = map(_column_type, pq.ParquetFile(trial).schema)
    for path, before, after in zip(paths, group.column_types, written, strict=True):
        if before != after:
            raise FolderError(f'unexpected schema: column "{path}" is {before}, and a rewrite would make it {after}')
