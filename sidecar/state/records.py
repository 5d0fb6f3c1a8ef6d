"""The stored form of held records."""

import msgspec

from sidecar.chunk import Chunk, Origin, Record

# The origins, then for each record: its origin's index, time, flags, source, and body. The body is given as its length
# if the source ends with it.
_Stored = tuple[list[tuple[bytes, bytes, bytes, bytes]], list[tuple[int, int | None, int, bytes, bytes | int]]]
_DECODER = msgspec.msgpack.Decoder(_Stored)


def dump_records(chunk: Chunk) -> bytes:
    origins: dict[Origin, int] = {}
    rows = [
        (origins.setdefault(origin, len(origins)), time_ns, flags, source, len(body) if source.endswith(body) else body)
        for body, time_ns, source, origin, _, flags in chunk.records()
    ]
    return msgspec.msgpack.encode((list(origins), rows))


def load_records(payload: bytes, flags: int = 0) -> Chunk:
    """`flags` are added to each record's own."""
    stored, rows = _DECODER.decode(payload)
    origins = [Origin(*origin) for origin in stored]
    return Chunk(
        [
            Record(
                source[len(source) - body :] if isinstance(body, int) else body,
                time_ns,
                source,
                origins[origin],
                position,
                own | flags,
            )
            for position, (origin, time_ns, own, source, body) in enumerate(rows)
        ]
    )
