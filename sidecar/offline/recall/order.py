"""Puts what a search finds in order of time. SQLite does the sorting, so a large result spills to a temporary file."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sidecar.errors import SidecarError
from sidecar.offline.recall.events import Found
from sidecar.state.retained.batches import column
from sidecar.wire.lines import describe

_CACHE_KIB = 32 << 10


class Row(NamedTuple):
    """An event, such as a stack trace, has the time of its first line."""

    time_ns: int
    lines: list[bytes]  # a line of JSON for each record


def _lines(found: Found) -> Iterator[tuple[int, int, int, bytes]]:
    batch, ids = found.batch, column(found.batch.id)
    indexes = itertools.compress(itertools.count(), found.mask)
    for index, record in zip(indexes, batch.records(found.mask).records(), strict=False):
        serial = found.serial + index
        time_ns, event = found.firsts.get(index) or (record.time_ns or 0, serial)
        yield time_ns, event, serial, describe(record, batch.tenant, ids[index] if ids else None)


def in_order(found: Iterable[Found]) -> Iterator[Row]:
    """It reads all of `found` before it yields anything."""
    try:
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            database.execute("CREATE TABLE lines (time_ns, event, serial, line)")
            for each in found:
                database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?)", _lines(each))
            rows = database.execute("SELECT time_ns, event, line FROM lines ORDER BY time_ns, event, serial")
            for (time_ns, _), event in itertools.groupby(rows, lambda row: row[:2]):
                yield Row(time_ns, [line for _, _, line in event])
    except sqlite3.OperationalError as error:
        raise SidecarError(f"cannot sort the results: {error}; narrow the search, or set TMPDIR") from None
