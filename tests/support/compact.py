"""Storing segments of any hour, and reading a place as `recall` must."""

import collections
import itertools
import tempfile
from pathlib import Path

from sidecar.chunk import Chunk, Origin, Record, pack, unpack
from sidecar.compact.run import compact
from sidecar.state.retained import parquet
from sidecar.state.retained.batches import column, pack_batch, read_batches
from sidecar.state.retained.blocks import blocks_of, merged, read_segment, spanning, write_segment
from sidecar.state.retained.segments import Segment, segments_near, stamp
from sidecar.times import LATEST_NS, SECOND

NOON_NS = 1_772_452_800 * SECOND  # 2026-03-02T12:00:00Z
_NUMBERS = itertools.count()


def batch_of(records, tenant="shop", at_ns=NOON_NS, chunk_key=b"", ids=(), listener="run", arrived_ns=None, **more):
    """A record is a `Record`, or else a map, or its msgpack. Those are a second apart."""
    rows = [
        each
        if isinstance(each, Record)
        else Record(each if isinstance(each, bytes) else pack(each), at_ns + at * SECOND, b"", Origin(b"app"), at)
        for at, each in enumerate(records)
    ]
    return tenant, pack_batch(
        Chunk(rows),
        tenant=tenant,
        listener=listener,
        chunk_key=chunk_key,
        digests=b"".join(each.to_bytes(6) + bytes(10) for each in ids),
        mask=b"\1" * len(rows),
        now_ns=arrived_ns or 0,
        by_arrival=arrived_ns is not None,
        **more,
    )


def upload(place, *batches, at_ns=NOON_NS, server="node-a_0000000a", number=None, is_last=False):
    """Stores a segment as a server does at this time, and returns its key."""
    by_tenant = collections.defaultdict(list)
    for tenant, batch in batches:
        by_tenant[tenant].append(batch)
    blocks = [block for tenant, own in by_tenant.items() for block in merged(blocks_of(tenant, own))]
    times = spanning(blocks)[1:3] if blocks else (at_ns, at_ns)
    segment_id = f"{server}-{next(_NUMBERS) if number is None else number}"
    first, last = map(stamp, times)
    key = Segment(id=segment_id, first=first, last=last, closed=stamp(at_ns), is_last=is_last).key_at(at_ns)
    with tempfile.NamedTemporaryFile() as file:
        write_segment(file, blocks)
        file.flush()
        place.upload(Path(file.name), key)
    return key


def run_compact(place):
    """Returns what it says, and its complaints."""
    said, complaints = [], []
    compact(place, False, said.append, complaints.append)
    return said, complaints


def stored_batches(place, since_ns=-LATEST_NS, until_ns=LATEST_NS, **query):
    segments = list(segments_near(place, place.folders(), since_ns, until_ns))
    compacted = parquet.files(place, lambda name: True, since_ns, until_ns)
    for file in compacted.files:
        yield from parquet.batches(place, file, since_ns, until_ns, **query)
    for segment in itertools.filterfalse(compacted.replaces, segments):
        with place.open(segment.key, segment.size_bytes) as file:
            for block in read_segment(file, segment):
                yield from read_batches(block.plain())


def everything(place):
    """All that is stored about each record, in the order in which it is read."""
    return [
        (batch.tenant, batch.listener, batch.counted, record.time_ns, record.origin, repr(unpack(record.body)), *rest)
        for batch in stored_batches(place)
        for record, *rest in zip(
            batch.records().records(),
            column(batch.envelope),
            column(batch.id) or [None] * len(batch),
            batch.places(),
            batch.continues or bytes(len(batch)),
            strict=True,
        )
    ]


def logs(place, **query):
    bodies = (unpack(each.body) for batch in stored_batches(place, **query) for each in batch.records().records())
    return [body.get("log") for body in bodies]
