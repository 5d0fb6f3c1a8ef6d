"""The stored form of held records."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record, rewritten
from sidecar.kernel.types import REGROUPED
from sidecar.state.envelopes import bare_origin, envelope_for

Place = tuple[bytes, int]
"""The key of the chunk that a record came in, and its index there."""


class _Stored(msgspec.Struct, array_like=True):
    origins: list[tuple[bytes, bytes, bytes, bytes]]
    # For each record: its origin's index, time, flags, source, and body (or its length, if the source ends with it).
    rows: list[msgspec.Raw]
    places: list[Place | None] = []  # for each record, if a later rule retains what is made of them


_DECODER = msgspec.msgpack.Decoder(_Stored)
_ROW_DECODER = msgspec.msgpack.Decoder(tuple[int, int | None, int, bytes, bytes | int])


def dump_records(chunk: Chunk, listener: str, places: Sequence[Place | None] = ()) -> bytes:
    """An edited record is stored without its old values. Its listener's codec packs it the same."""
    chunk = rewritten(chunk, REGROUPED, lambda record: record._replace(origin=bare_origin(record.origin, listener)))
    origins, packed = kernel.pack_rows(chunk, envelope_for(listener))
    rows = msgspec.Raw(packed)
    return msgspec.msgpack.encode((origins, rows, places) if any(places) else (origins, rows))


def load_places(payload: bytes) -> list[Place | None]:
    return _DECODER.decode(payload).places


def load_records(payload: bytes, flags: int = 0) -> Chunk:
    """`flags` are added to each record's own."""
    return Chunk.merge(list(load_slices(payload, flags)))


def load_slices(payload: bytes, flags: int = 0) -> Iterator[Chunk]:
    """As `load_records`, a thousand at a time. The first release stored a whole chunk in one item, however large."""
    stored = _DECODER.decode(payload)
    origins = [Origin(*origin) for origin in stored.origins]
    records = (
        Record(
            source[len(source) - body :] if isinstance(body, int) else body,
            time_ns,
            source,
            origins[origin],
            position,
            own | flags,
        )
        for position, (origin, time_ns, own, source, body) in enumerate(map(_ROW_DECODER.decode, stored.rows))
    )
    while batch := list(itertools.islice(records, 1000)):
        yield Chunk(batch)
