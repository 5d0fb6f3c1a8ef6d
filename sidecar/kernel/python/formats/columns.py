"""Packs records column by column, so that retained ones compress well, or row by row, as held ones are stored."""

import itertools

import msgpack

from sidecar.kernel.python.formats.envelopes import envelope_of
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import DIGEST_BYTES, EDITED, ID_BYTES, RELEASED, Envelope, Origin


def pack_columns(
    chunk: Chunk, digests: bytes, mask: bytes, now_ns: int, envelope: Envelope
) -> tuple[list[Origin], int, int, bytes]:
    """Return the distinct origins, the earliest and the latest time, and six msgpack pairs with no map header.

    The keys are origin, time, id, position, envelope and record, and each value has an item for each record.
    `digests` has a digest for each byte of `mask`, whose 1s are the chunk's records. If `digests` is empty, so is id.
    An envelope never has any of the body, because a rule may have removed a secret that is still in `source`.
    """
    records, origins = chunk.records(), dict[Origin, int]()
    if isinstance(envelope, str) and envelope not in ("entry", "none"):
        raise ValueError(f'"{envelope}" is not one of ["entry", "none"]')
    if digests and (len(digests) != DIGEST_BYTES * len(mask) or len(mask) - mask.count(0) != len(records)):
        raise ValueError("the mask must have a byte for each digest, and a 1 for each record")
    times = [now_ns if record.time_ns is None else record.time_ns for record in records]
    starts = itertools.compress(range(0, len(digests), DIGEST_BYTES), mask)
    columns = {
        "origin": [origins.setdefault(record.origin, len(origins)) for record in records],
        "time": times,
        "id": [int.from_bytes(digests[start : start + ID_BYTES]) for start in starts],
        "position": [None if record.flags & RELEASED else record.position for record in records],
        "envelope": [envelope_of(record.source, envelope) for record in records],
    }
    packed = [msgpack.packb(each) for pair in columns.items() for each in pair]
    packed += walk.pack_text(b"record"), walk.header(walk.ARRAY, len(records))
    packed += (record.body or b"\xc0" for record in records)
    return list(origins), min(times, default=now_ns), max(times, default=now_ns), b"".join(packed)


def pack_rows(chunk: Chunk, envelope: Envelope) -> tuple[list[Origin], bytes]:
    """Return the distinct origins, and a msgpack array with a row for each record.

    A row has the origin's index, the time, the flags, the source, and the body, or its length if it ends the source.
    An edited record's source has none of its old fields, since a rule may have removed a secret.
    """
    origins, rows = dict[Origin, int](), []
    for body, time_ns, source, origin, _, flags in chunk.records():
        if flags & EDITED:
            source = envelope_of(source, envelope) + (body if envelope == "entry" else b"")
        index = origins.setdefault(origin, len(origins))
        rows.append((index, time_ns, flags, source, len(body) if source.endswith(body) else body))
    return list(origins), msgpack.packb(rows)
