"""Recognising a chunk that its sender tries again, so that summaries count it once and `recall` returns it once."""

import secrets
from dataclasses import dataclass

import xxhash
from cachetools import LRUCache

from sidecar.chunk import Chunk, sources
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.slices import slices

_REMEMBERED = 10_000  # chunks, at about 400 bytes each
_NO_PIPELINES: frozenset[Pipeline] = frozenset()


@dataclass(slots=True, eq=False)
class Connection:
    ended: bool = False


@dataclass(slots=True)
class Progress:
    """What the tries of one chunk have achieved between them."""

    key: bytes = b""  # the same for each try, even one that reaches another server
    processed: int = 0  # its first so many records have been through the rules
    pipelines: frozenset[Pipeline] = _NO_PIPELINES  # those that took them, until their output is known to be safe
    acknowledged: bool = False
    connection: Connection | None = None  # of the latest try

    def mark_acknowledged(self) -> None:
        self.acknowledged, self.pipelines = True, _NO_PIPELINES


class RecentChunks:
    """For Forward, whose chunks have ids."""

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


class RecentRequests:
    """For OTLP and Vector, whose requests have no id.

    Each try that ends without an acknowledgement lets one equal request carry on its work. So however equal requests
    are mixed up, at least as many are counted as are acknowledged.
    """

    def __init__(self) -> None:
        self._unanswered: LRUCache[bytes, tuple[Progress, ...]] = LRUCache(_REMEMBERED)  # by digest

    @staticmethod
    def digest(tenant: str | None, message: bytes) -> bytes:
        digest = xxhash.xxh3_128(repr(tenant).encode())
        digest.update(message)
        return digest.digest()

    def begin(self, digest: bytes, is_unique: bool) -> Progress:
        """`is_unique` means that only a copy of these very events can equal this request.

        Its key can then be its digest, which a later run or another server gives to the retry too.
        """
        unanswered = self._unanswered.get(digest)
        self._unanswered[digest] = unanswered[1:] if unanswered else ()
        if unanswered:
            return unanswered[0]
        return Progress(digest if is_unique and unanswered is None else secrets.token_bytes(16))

    def note_unanswered(self, digest: bytes, progress: Progress) -> None:
        self._unanswered[digest] = (*self._unanswered.get(digest, ()), progress)
