"""A batch is the records that one rule took from one chunk, stored as a msgpack map of columns."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from sidecar import kernel
from sidecar.chunk import OURS, Chunk, Origin, Record, map_header
from sidecar.kernel.types import EDITED, REGROUPED, RELEASED
from sidecar.state.envelopes import bare_origin, envelope_for
from sidecar.state.records import Place

_COLUMNS = 6


class PackedBatch(NamedTuple):
    data: bytes
    records: int
    first_ns: int
    last_ns: int


class Batch(msgspec.Struct):
    """A column is decoded only when a query needs it."""

    tenant: str
    listener: str
    chunk: bytes  # the same for each try of one chunk; empty if its protocol gives it no id
    counted: int | None  # under `clock: arrival`, the time that a summary knows these records by
    origins: list[tuple[bytes, bytes, bytes, bytes]]
    origin: msgspec.Raw
    time: msgspec.Raw
    id: msgspec.Raw
    position: msgspec.Raw
    envelope: msgspec.Raw
    record: msgspec.Raw
    continues: bytes = b""  # the mask of records that continue an event; empty if none does
    joined: list[Place | None] = []  # for each record with no position, that of its first line; or empty

    def __len__(self) -> int:
        return _array(self.record)[0]

    def places(self) -> Iterator[Place | None]:
        """They are the same for each try of a chunk."""
        joined = iter(self.joined)
        for position in column(self.position):
            yield next(joined, None) if position is None else (self.chunk, position) if self.chunk else None

    def records(self, mask: bytes | None = None) -> Chunk:
        """The records, in a form that their listener's codec can pack."""
        origins, is_entry = [Origin(*origin) for origin in self.origins], envelope_for(self.listener) == "entry"
        flags = RELEASED if is_entry else RELEASED | EDITED | REGROUPED
        rows = zip(*map(column, (self.origin, self.time, self.envelope)), bodies([self]).read(()), strict=True)
        return Chunk(
            [
                Record(body, time_ns, envelope + body if is_entry else envelope, origins[origin], 0, flags)
                for origin, time_ns, envelope, body in itertools.compress(rows, mask or itertools.repeat(1))
                if body
            ]
        )


_encode = msgspec.msgpack.Encoder().encode
column = msgspec.msgpack.decode
read_batch = msgspec.msgpack.Decoder(Batch).decode
read_batches = msgspec.msgpack.Decoder(list[Batch]).decode


def _array(value: msgspec.Raw) -> tuple[int, memoryview]:
    """The length and the items of a msgpack array."""
    view = memoryview(value)
    start = {0xDC: 3, 0xDD: 5}.get(view[0], 1)
    return view[0] & 15 if start == 1 else int.from_bytes(view[1:start]), view[start:]


def bodies(batches: Sequence[Batch]) -> Chunk:
    """The records of these batches, with no time or origin. This is quick, and enough to search them."""
    return kernel.read_entries(b"".join(_array(batch.record)[1] for batch in batches), 0, None, b"", OURS, True)[0]


def pack_batch(
    chunk: Chunk,
    *,
    tenant: str,
    listener: str,
    chunk_key: bytes,
    digests: bytes,
    mask: bytes,
    now_ns: int,
    by_arrival: bool,
    continues: bytes = b"",
    joined: Sequence[Place | None] = (),
) -> PackedBatch:
    """The records are those that `mask` chose from a larger chunk, and `digests` and `continues` are for all of it."""
    origins, first_ns, last_ns, columns = kernel.pack_columns(chunk, digests, mask, now_ns, envelope_for(listener))
    origins = [bare_origin(origin, listener) for origin in origins]
    if by_arrival:
        first_ns, last_ns = min(first_ns, now_ns), max(last_ns, now_ns)
    counted = now_ns if by_arrival else None
    head: dict[str, object] = {
        "tenant": tenant,
        "listener": listener,
        "chunk": chunk_key,
        "counted": counted,
        "origins": origins,
    }
    if 1 in continues:
        head["continues"] = bytes(itertools.compress(continues, mask))
    if any(joined):
        head["joined"] = joined
    data = b"".join([map_header(len(head) + _COLUMNS), _encode(head)[1:], columns])
    return PackedBatch(data, len(chunk), first_ns, last_ns)
