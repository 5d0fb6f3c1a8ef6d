"""Names, writes and checks the Parquet files of a partition."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidecar.archive.errors import FolderError
from sidecar.compact.sorter import Partition
from sidecar.state.retained import parquet
from sidecar.state.retained.batches import column
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.manifests import File
from sidecar.state.retained.places import Place
from sidecar.state.retained.row_groups import ROW, SCHEMA, with_ids
from sidecar.state.retained.rows import bodies_of, digest
from sidecar.state.retained.segments import HOUR_NS, hour_of
from sidecar.times import LATEST_NS

_FILE_BYTES = 256 << 20
_LONGEST_NAME = 248  # a file system allows 255 bytes, with `tenant=`
_ENCODINGS = {"time": "DELTA_BINARY_PACKED", "_position": "DELTA_BINARY_PACKED", "text": "PLAIN", "_ids": "PLAIN"}
_OPTIONS = {
    "compression": "zstd",
    "compression_level": 7,
    "column_encoding": _ENCODINGS,
    "use_dictionary": [name for name in SCHEMA.names if name not in _ENCODINGS],
    "write_statistics": ["time", "_counted"],
    "write_page_checksum": True,
    "store_schema": False,
}


class Written(NamedTuple):
    file: File
    path: Path
    digest: int  # the sum of those of its records, as the segments had them


def escaped(tenant: str) -> str:
    """Spark reads each %XX as a character and DuckDB as a byte, so only ASCII is escaped."""
    name = re.sub(r"[^\w.\x80-\U0010ffff-]", lambda found: f"%{ord(found[0]):02X}", tenant)
    if name.upper() in ("NULL", "__HIVE_DEFAULT_PARTITION__"):  # engines would read it as no value
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if not 0 < len(name.encode()) <= _LONGEST_NAME:
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', tenant[:64])}.{hashlib.sha256(tenant.encode()).hexdigest()[:32]}"
    return name


def prefix_of(partition: Partition) -> str:
    date, _, hour = hour_of(max(partition.hour * HOUR_NS, -LATEST_NS)).partition("T")
    return f"tenant={escaped(partition.tenant)}/date={date}/hour={hour}"


def write(partition: Partition, tables: Iterator[Any], run: str, folder: Path) -> Iterator[Written]:
    """Each table becomes a row group. The same run on the same rows gives the same keys."""
    number, table = 0, next(tables, None)
    while table is not None:
        name = hashlib.sha256(repr((run, *partition, number)).encode()).hexdigest()[:24] + ".parquet"
        records, total, times = 0, 0, list[int]()
        with (folder / name).open("wb") as file, pq.ParquetWriter(file, SCHEMA, **_OPTIONS) as writer:
            while table is not None and file.tell() < _FILE_BYTES:
                writer.write_table(with_ids(table.select(ROW.names)), row_group_size=len(table))
                records += len(table)
                total += int(table["digest"].to_numpy().sum(dtype=np.uint64))
                times += _extremes_ns(table)
                table = next(tables, None)
        size_bytes = (folder / name).stat().st_size
        described = File(prefix_of(partition) + name, partition.tenant, size_bytes, records, min(times), max(times))
        yield Written(described, folder / name, total % 2**64)
        number += 1


def _extremes_ns(table: Any) -> list[int]:
    own = pc.min_max(table["time"].cast(pa.int64())).as_py()
    counted = [each for each in pc.min_max(table["_counted"]).as_py().values() if each is not None]
    return [max(own["min"] * 1000, -LATEST_NS), min(own["max"] * 1000 + 999, LATEST_NS), *counted]


def verify(place: Place, written: Written) -> None:
    """Reads the stored file as `recall` does, and compares its records with those of the segments."""
    records = total = 0
    try:
        for batch in parquet.batches(place, written.file):
            records += len(batch)
            origins = (batch.origins[index] for index in column(batch.origin))
            ids = column(batch.id) or [None] * len(batch)
            for parts in zip(origins, column(batch.time), ids, column(batch.envelope), bodies_of(batch), strict=True):
                total += digest(batch.listener, *parts)
    except Unreadable as error:
        raise FolderError(f"{written.file.key} {error}") from None
    if (records, total % 2**64) != (written.file.records, written.digest):
        raise FolderError(f"{written.file.key} does not have the records that were written to it")
