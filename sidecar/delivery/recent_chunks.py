"""Recognising a Forward chunk that its sender tries again, so that summaries and aggregates count it once."""

from dataclasses import dataclass

import xxhash
from cachetools import LRUCache

from sidecar.chunk import Chunk, sources
from sidecar.engine.slices import slices

_REMEMBERED = 10_000  # chunks, at about 400 bytes each


@dataclass(slots=True, eq=False)
class Connection:
    ended: bool = False


@dataclass(slots=True)
class Progress:
    """What the tries of one chunk have achieved between them."""

    key: bytes = b""  # the same for each try, even one that reaches another server
    processed: int = 0  # its first so many records have been through the rules
    config: object = None  # the configuration that they went through
    acknowledged: bool = False
    connection: Connection | None = None  # of the latest try


class RecentChunks:
    def __init__(self) -> None:
        self._progress: LRUCache[bytes, Progress] = LRUCache(_REMEMBERED)

    def progress(self, chunk_id: bytes, tenant: str | None, chunk: Chunk, connection: Connection) -> Progress:
        """A chunk with the id, the tenant, the tag and the records of an earlier one is another try of it.

        Fluent Bit's id is only a hash of the records, so it may send two such chunks that are both new. It closes a
        connection before it tries a chunk again, which tells the two cases apart.
        """
        digest = xxhash.xxh3_128(repr((chunk_id, tenant, chunk.record(0).origin.tag)).encode())
        for piece in slices(chunk):
            digest.update(sources(piece))
        earlier = self._progress.get(key := digest.digest())
        if earlier is None or (chunk_id.endswith(b"==") and _is_finished(earlier, connection)):
            earlier = self._progress[key] = Progress(xxhash.xxh3_128_digest(earlier.key) if earlier else key)
        earlier.connection = connection
        return earlier


def _is_finished(earlier: Progress, connection: Connection) -> bool:
    before = earlier.connection
    return before is connection or (before is not None and earlier.acknowledged and not before.ended)
