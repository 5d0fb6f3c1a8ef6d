"""Tests the records of a batch against each condition of a query."""

import re
from collections.abc import Iterator, Sequence

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record, either, pack
from sidecar.offline.recall.query import Query, grep_pattern, trace_pattern
from sidecar.state.retained.batches import Batch, bodies, column
from sidecar.times import LATEST_NS


class Matcher:
    def __init__(self, query: Query) -> None:
        self._query = query
        texts = [*map(grep_pattern, query.greps), *([trace_pattern(query.trace)] if query.trace else [])]
        self._patterns = list(map(kernel.Pattern, texts))
        self._is_timed = (query.since_ns, query.until_ns) != (-LATEST_NS, LATEST_NS)

    def tested(self, batches: Sequence[Batch], is_in_time: bool) -> Iterator[tuple[Batch, bytes, list[bytes]]]:
        """Yields each batch, the mask of its records that have a wanted id, and a mask for each other condition."""
        query, at = self._query, 0
        records = bodies(batches if self._patterns else [])
        matches = [records.containing(pattern) for pattern in self._patterns]
        for batch in batches:
            first, at = at, at + len(batch)
            mask = bytes(each in query.ids for each in column(batch.id)) if query.ids else b"\1" * len(batch)
            if 1 not in mask:
                continue
            pairs = zip(self._patterns, matches, strict=True)
            tests = [_with_contexts(batch, pattern, found[first:at]) for pattern, found in pairs]
            if query.trace:
                tests[-1] = _with_binary_id(batch, query.trace, tests[-1])
            if query.where:
                with_origins = _with_origins(batch)
                tests += (condition.test(with_origins) for condition in query.where)
            if self._is_timed:
                tests.append(b"\1" * len(batch) if is_in_time else self._in_time(batch))
            yield batch, mask, tests

    def _in_time(self, batch: Batch) -> bytes:
        query = self._query
        if batch.counted is not None and query.since_ns <= batch.counted <= query.until_ns:
            return b"\1" * len(batch)
        return bytes(query.since_ns <= time_ns <= query.until_ns for time_ns in column(batch.time))


def _with_origins(batch: Batch) -> Chunk:
    """A condition may test the tag, or a field of a record's context."""
    origins = [Origin(*origin) for origin in batch.origins]
    rows = zip(bodies([batch]).read(()), column(batch.origin), strict=True)
    return Chunk([Record(body or b"\x80", origin=origins[origin]) for body, origin in rows])


def _with_binary_id(batch: Batch, trace: str, mask: bytes) -> bytes:
    """Fluent Bit carries OTLP's id as 16 bytes, in a record's metadata."""
    if not re.fullmatch("[0-9a-fA-F]{32}", trace):
        return mask
    packed = pack(bytes.fromhex(trace))
    if packed not in bytes(batch.envelope) and packed not in bytes(batch.record):
        return mask
    rows = zip(column(batch.envelope), bodies([batch]).read(()), strict=True)
    return either(mask, bytes(packed in envelope + (body or b"") for envelope, body in rows))


def _with_contexts(batch: Batch, pattern: kernel.Pattern, mask: bytes) -> bytes:
    """A record's printed fields include its context, such as an OTLP resource, so `--grep` looks there too."""
    if not any(context for _, context, _, _ in batch.origins):
        return mask
    hits = Chunk([Record(context or b"\x80") for _, context, _, _ in batch.origins]).containing(pattern)
    return either(mask, bytes(hits[origin] for origin in column(batch.origin))) if 1 in hits else mask
