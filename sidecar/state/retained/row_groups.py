"""The row groups of a compacted file: their columns, and how to find the rows that a query may need.

A row group has whole events. A search skips it by its times or its ids, and otherwise searches many rows at a time.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidecar import kernel
from sidecar.options.patterns import escaped
from sidecar.state.retained import hex_ids
from sidecar.state.retained.batches import Batch
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.rows import Row, batches_of
from sidecar.times import LATEST_NS

ROW = pa.schema(  # in the order of the fields of `Row`
    {
        "time": pa.timestamp("us", "UTC"),
        **dict.fromkeys(["tag", "summary_id", "source", "severity", "trace_id", "text", "record"], pa.string()),
        "_hidden": pa.string(),
        "_nanos": pa.int16(),
        "_counted": pa.int64(),
        "_continues": pa.bool_(),
        "_batch": pa.binary(),
        "_position": pa.int32(),
        **dict.fromkeys(["_form", "_envelope", "_exact"], pa.binary()),
    }
)
SCHEMA = ROW.append(pa.field("_ids", pa.binary()))  # a row group's first row has its `hex_ids` filter

_TEXTS = ["trace_id", "text", "record", "_hidden"]
_BATCH_ROWS, _SEARCHED_ROWS = 4096, 256
_PATTERN_PART = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|[$^]", re.DOTALL
)
_ASSERTIONS = "^", "$", r"\A", r"\z", r"\b", r"\B"
_MATCHES_NO_ESCAPE = re.compile(r'(?:[^.\[\\"\0-\x1f]|\\[^\w\\"\0-\x1f]|\\[dw])*')


class _Text:
    """Finds at least the rows in one of whose values a pattern is found."""

    def __init__(self, pattern: str) -> None:
        # A value's ends cannot be seen in JSON, or where rows are searched together.
        loose = _PATTERN_PART.sub(lambda part: "(?:)" if part[0] in _ASSERTIONS else part[0], pattern)
        self._pattern = kernel.Pattern(loose)
        self._escapes = None if _MATCHES_NO_ESCAPE.fullmatch(loose) else kernel.Pattern(r"\\")

    def rows(self, group: "Group") -> Any:
        group.load([*_TEXTS, "_exact", "_continues"])
        found = group.column("_exact").is_valid().to_numpy(zero_copy_only=False)
        for name in _TEXTS:
            found |= _containing(group.column(name), self._pattern)
        if self._escapes:
            found |= _containing(group.column("record"), self._escapes)
            found |= _containing(group.column("_hidden"), self._escapes)
        return found


def _flat(values: Any) -> tuple[Any, Any]:
    """The bytes of an array of strings, end to end, and the offsets between them."""
    _, offsets, data = values.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
    return memoryview(data or b"")[offsets[0] : offsets[-1]], offsets - offsets[0]


def _containing(values: Any, pattern: kernel.Pattern) -> Any:
    (data, offsets), found = _flat(values), np.zeros(len(values), np.bool_)
    for first in range(0, len(values), _SEARCHED_ROWS):
        edges = offsets[first : first + _SEARCHED_ROWS + 1]
        if pattern.found_in(text := bytes(data[edges[0] : edges[-1]])):
            spans = itertools.pairwise((edges - edges[0]).tolist())
            found[first : first + _SEARCHED_ROWS] = [pattern.found_in(text[start:stop]) for start, stop in spans]
    return found


def with_ids(table: Any) -> Any:
    """Makes a row group of a table with the columns of `ROW`."""
    ids = []
    for values in itertools.chain.from_iterable(table[name].chunks for name in _TEXTS):
        data, offsets = _flat(values)
        ids.append(hex_ids.in_texts(bytes(data), offsets))
    for values in (*table["_envelope"].chunks, *table["_exact"].chunks):
        ids.append(hex_ids.in_msgpack(bytes(_flat(values)[0])))
    filters = [pa.array([hex_ids.filter_of(ids)]), pa.nulls(len(table) - 1, pa.binary())]
    return table.append_column("_ids", pa.chunked_array(filters))


class Group:
    """It reads a column only when that is needed."""

    def __init__(self, file: Any, number: int) -> None:
        self._file, self._number, self._columns = file, number, dict[str, Any]()
        self._metadata = file.metadata.row_group(number)
        self.rows: int = self._metadata.num_rows

    def load(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self._columns]:
            table = self._file.read_row_group(self._number, missing, use_threads=False)
            for name, values in zip(table.column_names, table.columns, strict=True):
                self._columns[name] = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def column(self, name: str) -> Any:
        self.load([name])
        return self._columns[name]

    def span_ns(self, name: str = "time") -> tuple[int, int] | None:
        """The earliest and latest time in `time` or `_counted`, if there is any."""
        statistics = self._metadata.column(SCHEMA.get_field_index(name)).statistics
        if not statistics.has_min_max:
            return None
        if name == "time":
            return statistics.min_raw * 1000, statistics.max_raw * 1000 + 999
        return statistics.min_raw, statistics.max_raw

    def whole_events(self, found: Any) -> Any:
        if not found.any() or not (continues := self.column("_continues")).true_count:
            return found
        events = np.cumsum(~continues.to_numpy(zero_copy_only=False))
        return np.isin(events, events[found])


class Filter:
    def __init__(
        self,
        since_ns: int = -LATEST_NS,
        until_ns: int = LATEST_NS,
        ids: Collection[int] = (),
        patterns: Sequence[str] = (),
        trace_id: str = "",
    ) -> None:
        self._since_ns, self._until_ns = since_ns, until_ns
        self._ids = pa.array([f"{each:012x}" for each in ids], pa.string())
        self._texts = list(map(_Text, patterns))
        self._hex_id = hex_ids.id_of(trace_id)
        self._trace = None
        if trace_id:  # some tracers pad a 64-bit id with zeros
            digits = self._hex_id.hex() if self._hex_id else trace_id.removeprefix("0" * 16)
            self._trace = _Text("(?i)" + escaped(digits))

    def rows(self, group: Group) -> Any:
        found = np.ones(group.rows, np.bool_)
        for condition in self._conditions(group):
            found &= group.whole_events(condition)
            if not found.any():
                break
        return found

    def _conditions(self, group: Group) -> Iterator[Any]:
        """Yields the rows that meet each, and the cheapest first."""
        own, counted = group.span_ns(), group.span_ns("_counted")
        is_near = any(span and span[0] <= self._until_ns and self._since_ns <= span[1] for span in (own, counted))
        if not is_near or (self._hex_id and not hex_ids.may_have(group.column("_ids")[0].as_py(), self._hex_id)):
            yield np.zeros(group.rows, np.bool_)
        if own and not self._since_ns <= own[0] <= own[1] <= self._until_ns:
            yield self._in_time(group, has_counted=counted is not None)
        if len(self._ids):
            yield pc.is_in(group.column("summary_id"), self._ids).to_numpy(zero_copy_only=False)
        if self._trace:
            yield self._trace.rows(group) | self._with_binary_id(group)
        for text in self._texts:
            yield text.rows(group)

    def _in_time(self, group: Group, has_counted: bool) -> Any:
        times = group.column("time").view(pa.int64()).to_numpy()
        found = (self._since_ns // 1000 <= times) & (times <= self._until_ns // 1000)
        if has_counted:
            counted = group.column("_counted").fill_null(-LATEST_NS - 1).to_numpy()
            found |= (self._since_ns <= counted) & (counted <= self._until_ns)
        return found

    def _with_binary_id(self, group: Group) -> Any:
        """Fluent Bit carries OTLP's id as bytes, in a record's metadata."""
        if not self._hex_id:
            return False
        return pc.match_substring(group.column("_envelope"), self._hex_id).to_numpy(zero_copy_only=False)


def groups(opened: IO[bytes]) -> list[Group]:
    try:
        # With `pre_buffer`, pyarrow's own threads would hold Python objects, which is unsafe as the process exits.
        file = pq.ParquetFile(opened, pre_buffer=False, page_checksum_verification=True)
        is_ours = set(SCHEMA.names) <= set(file.schema_arrow.names)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        _raise_unless_damage(error)
        is_ours = False
    if not is_ours:
        raise Unreadable("is damaged or cut short")
    return [Group(file, number) for number in range(file.num_row_groups)]


def read(opened: IO[bytes], tenant: str, wanted: Filter, skip_segments: Collection[str] = ()) -> Iterator[Batch]:
    unread, lost = groups(opened)[::-1], 0
    while unread:
        group = unread.pop()
        try:
            if (found := wanted.rows(group)).any():
                group.load(ROW.names)
                table = pa.table([group.column(name) for name in ROW.names], schema=ROW).filter(found)
                table = table.set_column(0, "time", table["time"].cast(pa.int64()))
                for part in table.to_batches(_BATCH_ROWS):
                    rows = map(Row._make, zip(*(values.to_pylist() for values in part.columns), strict=True))
                    yield from batches_of(rows, tenant, skip_segments)
        except (pa.ArrowException, OSError, ValueError) as error:
            _raise_unless_damage(error)
            lost += group.rows
    if lost:
        raise Unreadable(f"has damaged row groups of {lost:,} records")


def _raise_unless_damage(error: Exception) -> None:
    """pyarrow reports damage as an OSError with no number."""
    if isinstance(error, FileNotFoundError | MemoryError) or getattr(error, "errno", None):
        raise error
