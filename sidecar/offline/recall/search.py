"""Finds the retained records that meet a query, one block at a time."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import msgspec
from cachetools import LRUCache

from sidecar.chunk import raw
from sidecar.config.names import TenantResolver
from sidecar.config.options import DEFAULT_TENANT, DEFAULT_UPLOAD_EVERY, Config
from sidecar.errors import PeerError
from sidecar.offline.recall.events import Candidate, Found, whole_events
from sidecar.offline.recall.matching import Matcher
from sidecar.offline.recall.query import Query, needed_patterns
from sidecar.offline.recall.sources import Listing, Sources, Stored
from sidecar.state.retained import gaps, parquet
from sidecar.state.retained.batches import Batch, read_batches
from sidecar.state.retained.blocks import Block, Entry, Unreadable, read_segment
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import folder_name, stamp
from sidecar.times import LATEST_NS, SECOND

_RETURNED_BYTES, _CHUNK_BYTES = 16 << 20, 400  # for recognising a chunk's second try; and CPython's own overhead
_EVENT_NS = 10 * SECOND  # how far outside a query's times the other lines of an event are looked for
_MOVES = 4  # a journal is finished, uploaded, compacted and deleted


class Search:
    def __init__(
        self,
        sources: Sources,
        query: Query,
        on_problem: Callable[[str], None],
        config: Config | None = None,
        may_see: Callable[[str], bool] = lambda name: True,
    ) -> None:
        """With `config`, a tenant in the query also stands for every name that its entry matches."""
        config, self._may_see = config or Config(), may_see
        self._resolver, self._matcher = TenantResolver(config), Matcher(query)
        self._sources, self._query, self._on_problem = sources, query, on_problem
        self._returned: LRUCache[bytes, bytearray] = LRUCache(_RETURNED_BYTES, lambda seen: _CHUNK_BYTES + len(seen))
        self._since_ns = max(query.since_ns - _EVENT_NS, -LATEST_NS)
        self._until_ns = min(query.until_ns + _EVENT_NS, LATEST_NS)
        entries = (name for name in query.tenants if name in config.tenants)
        self._has_more_names = any(name == DEFAULT_TENANT or config.tenants[name].match for name in entries)
        self._listing = listing = self._list()
        self.total_bytes = sum(file.size_bytes for _, file in listing.files)
        self.total_bytes += sum(segment.size_bytes for _, segment in listing.segments)
        self._done_bytes = 0
        self.has_tenant = bool(listing.files)  # whether the query's tenants have any records in its times
        upload_ns = config.retain.upload_every if config.retain else DEFAULT_UPLOAD_EVERY
        self.gaps, self.recent = gaps.described(
            listing.servers, query.since_ns, query.until_ns, time.time_ns(), upload_ns
        )

    @property
    def held(self) -> tuple[str, str] | None:
        """The stamps of about the earliest and the latest record of any tenant, once `found` has ended."""
        return self._listing.held

    def found(self, on_progress: Callable[[int], None]) -> Iterator[Found]:
        for found in whole_events(self._candidates(on_progress)):
            if 1 in (mask := self._not_yet_returned(found.batch, found.mask)):
                yield found._replace(mask=mask)

    def _list(self) -> Listing:
        return self._sources.listing(self._since_ns, self._until_ns, self._is_wanted, self._is_wanted_folder)

    def _is_wanted(self, name: str) -> bool:
        tenants = self._query.tenants
        return self._may_see(name) and (not tenants or name in tenants or self._resolver.look_up(name)[0] in tenants)

    def _is_wanted_folder(self, folder: str) -> bool:
        """In format 1, a folder that is named by a hash has to be read to learn whose it is."""
        if folder_name(folder) == folder or not self._query.tenants:
            return self._is_wanted(folder)
        return self._has_more_names or folder in map(folder_name, self._query.tenants)

    def _is_needed(self, block: Block | Entry) -> bool:
        is_in_time = block.first_ns <= self._until_ns and self._since_ns <= block.last_ns
        return is_in_time and (not block.tenant or self._is_wanted(block.tenant))

    def _candidates(self, on_progress: Callable[[int], None]) -> Iterator[Candidate]:
        """If a segment has gone when its turn comes, it is in a later place now, or has expired."""
        listing, read_segments, read_files = self._listing, set[str](), set[str]()
        for _ in range(_MOVES):
            for place, file in listing.files:
                if file.key not in read_files and self._sources.is_answering(place):
                    read_files.add(file.key)
                    with self._sources.reading(place):
                        yield from self._in_file(place, file, read_segments, on_progress)
                    self._done_bytes += file.size_bytes
            has_moved = False
            unread = [each for each in listing.segments if each.segment.id not in read_segments]
            for stored, opening in self._sources.opened(unread):
                if isinstance(opening.exception(), FileNotFoundError):
                    has_moved = True
                    continue
                read_segments.add(stored.segment.id)
                with self._sources.reading(stored.place), opening.result() as opened:
                    yield from self._in_segment(stored, opened, on_progress)
                self._done_bytes += stored.segment.size_bytes
                on_progress(self._done_bytes)
            if not has_moved:
                return
            listing = self._list()

    def _in_file(
        self, place: Place, file: parquet.File, read_segments: set[str], on_progress: Callable[[int], None]
    ) -> Iterator[Candidate]:
        query = self._query
        wanted = query.since_ns, query.until_ns, query.ids, needed_patterns(query), query.trace
        on_progress(self._done_bytes)
        try:
            for batch in parquet.batches(place, file, *wanted, read_segments):
                yield from self._in_batches([batch], False, len(batch.record) + len(batch.envelope))
                on_progress(self._done_bytes)
        except Unreadable as error:
            self._on_problem(f"{place.url}/{file.key} {error}")
        except FileNotFoundError:  # it has expired
            return

    def _in_segment(self, stored: Stored, file: IO[bytes], on_progress: Callable[[int], None]) -> Iterator[Candidate]:
        name, query = f"{stored.place.url}/{stored.segment.key}", self._query
        try:
            for block in read_segment(file, stored.segment, self._is_needed):
                if not stored.segment.is_finished:
                    self._listing.note_held(stamp(block.first_ns), stamp(block.last_ns))
                if self._is_needed(block):
                    is_in_time = query.since_ns <= block.first_ns and block.last_ns <= query.until_ns
                    try:
                        yield from self._in_batches(read_batches(block.plain()), is_in_time, block.plain_bytes)
                    except Unreadable as error:
                        self._on_problem(f"{name} {error}")
                    except (msgspec.DecodeError, PeerError):
                        self._on_problem(f"{name} has a block of {block.records:,} records in an unknown form")
                on_progress(self._done_bytes + file.tell())
        except Unreadable as error:
            self._on_problem(f"{name} {error}")

    def _in_batches(self, batches: Sequence[Batch], is_in_time: bool, kept_bytes: int) -> Iterable[Candidate]:
        """Any one batch keeps all of `kept_bytes` in memory."""
        if wanted := [batch for batch in batches if self._is_wanted(batch.tenant)]:
            self.has_tenant = True
        for batch, mask, tests in self._matcher.tested(wanted, is_in_time):
            yield Candidate(batch, mask, list(map(bytearray, tests)), kept_bytes)
            kept_bytes = 0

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
