"""Sorts an hour's rows by partition and time, through a temporary file.

Rows are sorted a few at a time, and stored in small slices. Segments come roughly in order of time, so few slices
overlap, and only those are in memory together.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sidecar.state.retained.batches import Batch
from sidecar.state.retained.row_groups import ROW
from sidecar.state.retained.rows import rows_of
from sidecar.state.retained.segments import Segment

HELD_BYTES = 32 << 20
_SLICE_BYTES, _ROW_BYTES = 256 << 10, 400  # the second is CPython's own overhead
_HOUR_US, _EVENT_US = 3600 * 10**6, 10 * 10**6  # a line that is further from its event's first is sorted alone
_EVENTS = 100_000
# Rows are sorted by the time of their event's first line, then by that line's number, and then by their own.
_ORDER = ["start", "event", "number"]
_SCHEMA = pa.schema([*ROW, *(pa.field(name, pa.int64()) for name in _ORDER), pa.field("digest", pa.uint64())])
_COMPRESSED = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)


class Partition(NamedTuple):
    tenant: str
    hour: int  # since 1970


class _Slice(NamedTuple):
    start: int  # of its first row
    event: int
    offset: int
    size_bytes: int


class Sorter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._held: defaultdict[tuple[str, int], list[tuple[Any, ...]]] = defaultdict(list)
        self._held_bytes = self._number = 0
        self._slices: defaultdict[Partition, list[_Slice]] = defaultdict(list)
        # The latest event of each server, tenant and id. The older half is forgotten when there are too many.
        self._events: dict[tuple[str, str, str | None], tuple[int, int]] = {}
        self._older_events = self._events.copy()

    def add(self, batch: Batch, segment: Segment) -> None:
        for row, digest in rows_of(batch, segment.id):
            self._number += 1
            key = segment.server, batch.tenant, row.summary_id
            event = (self._events.get(key) or self._older_events.get(key)) if row.continues else None
            if event is None or abs(row.time - event[0]) > _EVENT_US:
                event = self._events[key] = row.time, self._number
            self._held[batch.tenant, row.time // _HOUR_US].append((*row, *event, self._number, digest))
            self._held_bytes += _ROW_BYTES + len(row.record) + len(row.form)
            if self._held_bytes >= HELD_BYTES:
                self._spill()
        self._held_bytes += len(batch.record) + len(batch.envelope)
        if len(self._events) > _EVENTS:
            self._events, self._older_events = {}, self._events

    def partitions(self) -> list[Partition]:
        self._spill()
        return sorted(self._slices)

    def tables(self, partition: Partition) -> Iterator[Any]:
        """Yields the partition's rows in order, with the column `digest`. No event is split between tables."""
        held: list[Any] = []
        added_bytes, least_bytes = 0, HELD_BYTES
        for each in sorted(self._slices.pop(partition)):
            if added_bytes >= least_bytes:
                table = _sorted(pa.concat_tables(held))
                start, event = pc.field("start"), pc.field("event")
                ready = len(table.filter((start < each.start) | ((start == each.start) & (event < each.event))))
                yield from _split(table.slice(0, ready))
                held, added_bytes = [table.slice(ready)], 0
                least_bytes = max(HELD_BYTES, held[0].nbytes)
            self._file.seek(each.offset)
            held.append(pa.ipc.open_stream(self._file.read(each.size_bytes)).read_all())
            added_bytes += held[-1].nbytes
        yield from _split(_sorted(pa.concat_tables(held)))

    def _spill(self) -> None:
        for partition, rows in self._held.items():
            table = _sorted(pa.table(list(map(list, zip(*rows, strict=True))), schema=_SCHEMA))
            for part in table.to_batches(max(len(table) * _SLICE_BYTES // table.nbytes, 1)):
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, _SCHEMA, options=_COMPRESSED) as stream:
                    stream.write(part)
                place = self._file.tell(), self._file.write(sink.getvalue())
                self._slices[Partition(*partition)].append(
                    _Slice(part["start"][0].as_py(), part["event"][0].as_py(), *place)
                )
        self._held.clear()
        self._held_bytes = 0


def _sorted(table: Any) -> Any:
    return table.sort_by([(name, "ascending") for name in _ORDER])


def _split(table: Any) -> Iterator[Any]:
    """Cuts it between events, into parts of about `HELD_BYTES`."""
    events, start = table["event"].to_numpy(), 0
    rows = len(table) // max(round(table.nbytes / HELD_BYTES), 1) + 1
    while start < len(table):
        stop = start + rows
        while stop < len(table) and events[stop] == events[stop - 1]:
            stop += 1
        yield table.slice(start, stop - start)
        start = stop
