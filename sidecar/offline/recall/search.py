"""Finds the retained records that meet a query, one block at a time."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from sidecar import kernel
from sidecar.chunk import Chunk, Record, either, pack, raw
from sidecar.config.names import TenantResolver
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.errors import PeerError
from sidecar.offline.recall.events import Candidate, Found, whole_events
from sidecar.offline.recall.sources import Opened, Sources
from sidecar.state.bucket import BucketError
from sidecar.state.retained.batches import Batch, bodies, column, read_batches
from sidecar.state.retained.blocks import Block, Unreadable, read_blocks
from sidecar.state.retained.segments import DAMAGED, Segment, folder_name, stamp
from sidecar.times import LATEST_NS, SECOND

_RETURNED_BYTES, _CHUNK_BYTES = 16 << 20, 400  # for recognising a chunk's second try; and CPython's own overhead
_EVENT_NS = 10 * SECOND  # how far outside a query's times the other lines of an event are looked for


class Query(NamedTuple):
    tenants: tuple[str, ...] = ()  # any of these names or entries; all, if there are none
    since_ns: int = -LATEST_NS
    until_ns: int = LATEST_NS  # inclusive
    ids: tuple[int, ...] = ()  # any of them
    greps: tuple[str, ...] = ()  # all of them
    trace: str = ""  # a request's id


def _escaped(text: str) -> str:
    return re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text)


def pattern_for(text: str) -> kernel.Pattern:
    """It finds the text itself, so that `[db]` needs no escaping, and also what the text matches as a pattern."""
    literal = _escaped(text)
    try:
        kernel.Pattern(text)
        return kernel.Pattern(literal if literal == text else f"{literal}|(?:{text})")
    except ValueError:
        return kernel.Pattern(literal)


def _trace_pattern(trace: str) -> kernel.Pattern:
    """It finds the id in either case, but not as part of a longer one. Some tracers pad a 64-bit id with zeros."""
    if re.fullmatch("[0-9a-fA-F]{16,}", trace):
        return kernel.Pattern(f"(?i)(?:^|[^0-9a-f])(?:0{{16}})?{trace.removeprefix('0' * 16) or trace}(?:$|[^0-9a-f])")
    return kernel.Pattern(f"(?i)(?:^|[^0-9a-z]){_escaped(trace)}(?:$|[^0-9a-z])")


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


class Search:
    def __init__(
        self, sources: Sources, query: Query, on_problem: Callable[[str], None], config: Config | None = None
    ) -> None:
        """With `config`, a tenant in the query also stands for every name that its entry matches."""
        config = config or Config()
        self._resolver = TenantResolver(config)
        self._sources, self._query, self._on_problem = sources, query, on_problem
        self._patterns = [pattern_for(text) for text in query.greps if text]
        self._patterns += [_trace_pattern(query.trace)] if query.trace else []
        self._returned: LRUCache[bytes, bytearray] = LRUCache(_RETURNED_BYTES, lambda seen: _CHUNK_BYTES + len(seen))
        self.held: tuple[str, str] | None = None  # the stamps of the earliest and the latest record, once `found` ends
        self._since_ns = max(query.since_ns - _EVENT_NS, -LATEST_NS)
        self._until_ns = min(query.until_ns + _EVENT_NS, LATEST_NS)
        self._since, self._until = stamp(self._since_ns), stamp(self._until_ns)
        self._folders = set(map(folder_name, query.tenants))
        entries = (name for name in query.tenants if name in config.tenants)
        self._has_more_names = any(name == DEFAULT_TENANT or config.tenants[name].match for name in entries)
        only = None if self._has_more_names or len(self._folders) != 1 else next(iter(self._folders))
        wanted = sources.segments(only, self._on_listed)
        self._segments = sorted(wanted, key=lambda each: (each.folder, each.first or each.opened, each.id))
        self.total_bytes, self._done_bytes = sum(segment.size_bytes for segment in self._segments), 0

    def _is_wanted(self, name: str) -> bool:
        tenants = self._query.tenants
        return not tenants or name in tenants or self._resolver.look_up(name)[0] in tenants

    def _may_be_wanted(self, folder: str) -> bool:
        """A folder that is named by a hash has to be read to learn whose it is."""
        if folder_name(folder) == folder or not self._folders:
            return self._is_wanted(folder)
        return self._has_more_names or folder in self._folders

    def _on_listed(self, segment: Segment) -> bool:
        """Whether the query needs it. The others are not remembered, since there may be millions."""
        if not self._may_be_wanted(segment.folder):
            return False
        if segment.is_finished and (segment.first, segment.last) != DAMAGED:
            self._note_held(segment.first, segment.last)
        return not segment.is_finished or (segment.first <= self._until and self._since <= segment.last)

    def found(self, on_progress: Callable[[int], None]) -> Iterator[Found]:
        for found in whole_events(self._candidates(on_progress)):
            if 1 in (mask := self._not_yet_returned(found.batch, found.mask)):
                yield found._replace(mask=mask)

    def _candidates(self, on_progress: Callable[[int], None]) -> Iterator[Candidate]:
        for segment in self._segments:
            try:
                if opened := self._sources.open(segment):
                    with opened.file:
                        yield from self._in_segment(segment, opened, on_progress)
            except OSError as error:
                self._on_problem(f"cannot read {segment.key}: {error.strerror}")
            except BucketError as error:
                self._on_problem(f"cannot read {segment.key}: {error}")
            self._done_bytes += segment.size_bytes

    def _in_segment(self, segment: Segment, opened: Opened, on_progress: Callable[[int], None]) -> Iterator[Candidate]:
        start = 0
        try:
            for block in read_blocks(opened.file, opened.is_finished):
                if not segment.is_finished:
                    self._note_held(stamp(block.first_ns), stamp(block.last_ns))
                if block.first_ns <= self._until_ns and self._since_ns <= block.last_ns:
                    try:
                        yield from self._in_block(segment, block, start)
                    except Unreadable as error:
                        self._on_problem(f"{opened.place} {error}")
                    except (msgspec.DecodeError, PeerError):
                        self._on_problem(f"{opened.place} has a block of {block.records:,} records in an unknown form")
                start += block.records
                on_progress(self._done_bytes + opened.file.tell())
        except Unreadable as error:
            self._on_problem(f"{opened.place} {error}")

    def _in_block(self, segment: Segment, block: Block, start: int) -> Iterator[Candidate]:
        query, batches, at = self._query, read_batches(block.plain()), 0
        matches = [bodies(batches).containing(pattern) for pattern in self._patterns]
        is_inside = query.since_ns <= block.first_ns and block.last_ns <= query.until_ns
        kept_bytes = block.plain_bytes  # any one batch keeps the whole block in memory
        for batch in batches:
            first, at = at, at + len(batch)
            if not self._is_wanted(batch.tenant):
                continue
            mask = b"\1" * len(batch)
            if query.ids:
                mask = bytes(each in query.ids for each in column(batch.id))
            if 1 not in mask:
                continue
            pairs = zip(self._patterns, matches, strict=True)
            tests = [_with_contexts(batch, pattern, found[first:at]) for pattern, found in pairs]
            if query.trace:
                tests[-1] = _with_binary_id(batch, query.trace, tests[-1])
            if (query.since_ns, query.until_ns) != (-LATEST_NS, LATEST_NS):
                tests.append(b"\1" * len(batch) if is_inside else self._in_time(batch))
            yield Candidate(Found(batch, mask, segment.id, start + at), list(map(bytearray, tests)), kept_bytes)
            kept_bytes = 0

    def _in_time(self, batch: Batch) -> bytes:
        query = self._query
        if batch.counted is not None and query.since_ns <= batch.counted <= query.until_ns:
            return b"\1" * len(batch)
        return bytes(query.since_ns <= time_ns <= query.until_ns for time_ns in column(batch.time))

    def _not_yet_returned(self, batch: Batch, mask: bytes) -> bytes:
        """A chunk that is tried again after a crash, or at another replica, is stored twice but returned once."""
        if not (batch.chunk or batch.joined) or 1 not in mask:
            return mask
        left, tenant = bytearray(mask), raw(batch.tenant)
        chunks: dict[bytes, bytearray] = {}
        for index, place in itertools.compress(enumerate(batch.places()), mask):
            if place:
                chunk, position = place
                if (returned := chunks.get(chunk)) is None:
                    returned = chunks[chunk] = self._returned.pop(chunk + tenant, bytearray())
                if position >= len(returned):
                    returned += bytes(position + 1 - len(returned))
                left[index], returned[position] = not returned[position], 1
        for chunk, returned in chunks.items():
            if len(returned) < _RETURNED_BYTES // 2:
                self._returned[chunk + tenant] = returned
        return bytes(left)

    def _note_held(self, first: str, last: str) -> None:
        earliest, latest = self.held or (first, last)
        self.held = min(earliest, first), max(latest, last)
