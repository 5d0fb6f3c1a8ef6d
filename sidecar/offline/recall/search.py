"""Finds the retained records that meet a query, one block at a time."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from sidecar import kernel
from sidecar.chunk import Chunk, Record, both, either, raw
from sidecar.config.names import TenantResolver
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.errors import PeerError
from sidecar.offline.recall.sources import Opened, Sources
from sidecar.state.bucket import BucketError
from sidecar.state.retained.batches import Batch, bodies, column, read_batches
from sidecar.state.retained.blocks import Block, Unreadable, read_blocks
from sidecar.state.retained.segments import DAMAGED, Segment, folder_name, stamp
from sidecar.times import LATEST_NS

_RETURNED_BYTES, _CHUNK_BYTES = 16 << 20, 400  # for recognising a chunk's second try; and CPython's own overhead


class Query(NamedTuple):
    tenants: tuple[str, ...] = ()  # any of these names or entries; all, if there are none
    since_ns: int = -LATEST_NS
    until_ns: int = LATEST_NS  # inclusive
    ids: tuple[int, ...] = ()  # any of them
    greps: tuple[str, ...] = ()  # all of them


class Found(NamedTuple):
    batch: Batch
    mask: bytes  # the records that meet the query
    segment: str  # its id
    end: int  # how many of the segment's records come before the next batch


def pattern_for(text: str) -> kernel.Pattern:
    """It finds the text itself, so that `[db]` needs no escaping, and also what the text matches as a pattern."""
    literal = re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text)
    try:
        kernel.Pattern(text)
        return kernel.Pattern(literal if literal == text else f"{literal}|(?:{text})")
    except ValueError:
        return kernel.Pattern(literal)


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
        self._returned: LRUCache[bytes, bytearray] = LRUCache(_RETURNED_BYTES, lambda seen: _CHUNK_BYTES + len(seen))
        self.held: tuple[str, str] | None = None  # the stamps of the earliest and the latest record, once `found` ends
        self._since, self._until = stamp(query.since_ns), stamp(query.until_ns)
        self._folders = set(map(folder_name, query.tenants))
        entries = (name for name in query.tenants if name in config.tenants)
        self._has_more_names = any(name == DEFAULT_TENANT or config.tenants[name].match for name in entries)
        only = None if self._has_more_names or len(self._folders) != 1 else next(iter(self._folders))
        wanted = sources.segments(only, self._on_listed)
        self._segments = sorted(wanted, key=lambda each: (each.first or each.opened, each.id))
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

    def _in_segment(self, segment: Segment, opened: Opened, on_progress: Callable[[int], None]) -> Iterator[Found]:
        query, start = self._query, 0
        try:
            for block in read_blocks(opened.file, opened.is_finished):
                if not segment.is_finished:
                    self._note_held(stamp(block.first_ns), stamp(block.last_ns))
                if block.first_ns <= query.until_ns and query.since_ns <= block.last_ns:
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

    def _in_block(self, segment: Segment, block: Block, start: int) -> Iterator[Found]:
        query, batches, at = self._query, read_batches(block.plain()), 0
        matches = [bodies(batches).containing(pattern) for pattern in self._patterns]
        is_inside = query.since_ns <= block.first_ns and block.last_ns <= query.until_ns
        for batch in batches:
            mask = b"\1" * len(batch)
            for pattern, found in zip(self._patterns, matches, strict=True):
                mask = both(mask, _with_contexts(batch, pattern, found[at : at + len(batch)]))
            at += len(batch)
            if 1 in mask and self._is_wanted(batch.tenant):
                mask = self._not_yet_returned(batch, self._narrowed(batch, mask, is_inside))
                if 1 in mask:
                    yield Found(batch, mask, segment.id, start + at)

    def _narrowed(self, batch: Batch, mask: bytes, is_inside: bool) -> bytes:
        query = self._query
        if query.ids:
            mask = both(mask, bytes(each in query.ids for each in column(batch.id)) or bytes(len(mask)))
        if is_inside or (batch.counted is not None and query.since_ns <= batch.counted <= query.until_ns):
            return mask
        return both(mask, bytes(query.since_ns <= time_ns <= query.until_ns for time_ns in column(batch.time)))

    def _not_yet_returned(self, batch: Batch, mask: bytes) -> bytes:
        """A chunk that is tried again after a crash, or at another replica, is stored twice but returned once."""
        if not batch.chunk or 1 not in mask:
            return mask
        key, left = batch.chunk + raw(batch.tenant), bytearray(mask)
        returned = self._returned.pop(key, bytearray())
        for index, position in itertools.compress(enumerate(column(batch.position)), mask):
            if position is not None:
                if position >= len(returned):
                    returned += bytes(position + 1 - len(returned))
                left[index], returned[position] = not returned[position], 1
        if len(returned) < _RETURNED_BYTES // 2:
            self._returned[key] = returned
        return bytes(left)

    def _note_held(self, first: str, last: str) -> None:
        earliest, latest = self.held or (first, last)
        self.held = min(earliest, first), max(latest, last)
