"""Lists and opens what folders and a bucket hold, while servers finish, move and compact it."""

import contextlib
import io
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from sidecar.errors import SidecarError
from sidecar.extras import NEEDS_PYARROW, has_pyarrow
from sidecar.state.bucket import Bucket, BucketError, Unreachable
from sidecar.state.retained import gaps, manifests, parquet, segments
from sidecar.state.retained.places import Folder, Place, cause_of
from sidecar.state.retained.segments import DAMAGED, HOUR_NS, Segment, stamp

_OPENED_AHEAD = 16


class Stored(NamedTuple):
    place: Place
    segment: Segment


@dataclass
class Listing:
    segments: list[Stored] = field(default_factory=list)  # in the order in which they were written
    files: list[tuple[Place, parquet.File]] = field(default_factory=list)
    servers: gaps.Latest = field(default_factory=dict)  # empty without a bucket
    held: tuple[str, str] | None = None  # the stamps of about the earliest and the latest record

    def note_held(self, first: str, last: str) -> None:
        if (first, last) != DAMAGED:
            earliest, latest = self.held or (first, last)
            self.held = min(earliest, first), max(latest, last)


def places_for(root: Path | None, url: str | None) -> list[Place]:
    if root and not url:
        _check_folder(root)
    return [*([Folder(root)] if root else []), *([Bucket(url)] if url else [])]


def _check_folder(root: Path) -> None:
    try:
        if not root.is_dir():
            raise SidecarError(f"{root} is not a folder; run this where the server's retain.dir is")
        if any(name.endswith((".zst", ".open")) and name[:8].isdigit() for name in os.listdir(root)):
            raise SidecarError(f"{root} is only a part of what is retained; give the folder above it")
    except OSError as error:
        raise SidecarError(f"cannot read {cause_of(error)}") from None


def _written_order(stored: Stored) -> tuple[object, ...]:
    segment = stored.segment
    if segment.tenant_folder:
        return 0, segment.tenant_folder, not segment.is_finished, segment.first, segment.id
    return 1, not segment.is_finished, segment.closed, segment.written_ns, manifests.number_of(segment)


class Sources:
    """Each place comes after the one that its segments come from. `on_problem` is told what may be missing."""

    def __init__(
        self, places: Sequence[Place], on_problem: Callable[[str], None], on_step: Callable[[], None] = lambda: None
    ) -> None:
        """`on_step` is called often during a listing, and may raise to end it."""
        self._places, self._on_problem, self._on_step = list(places), on_problem, on_step
        self.has_bucket = any(isinstance(place, Bucket) for place in places)

    def listing(
        self, since_ns: int, until_ns: int, is_wanted: Callable[[str], bool], is_wanted_folder: Callable[[str], bool]
    ) -> Listing:
        listing, found = Listing(), dict[str, Stored]()
        since, until = stamp(since_ns), stamp(until_ns)
        from_ns = since_ns - gaps.LOOK_BACK_NS if self.has_bucket else since_ns
        for place in list(self._places):
            self._on_step()
            with self.reading(place):
                # A journal that is finished meanwhile moves into a folder, so the folders are listed after it.
                journals, prefixes = list(segments.journals(place)), place.folders()
                near = segments.segments_near(place, prefixes, from_ns, until_ns, is_wanted_folder, self._on_step)
                for segment in itertools.chain(journals, near):
                    self._on_step()
                    if segment.is_finished:
                        listing.note_held(segment.first, segment.last)
                    if self.has_bucket:
                        gaps.note(listing.servers, segment)
                    earlier = found.get(segment.id)
                    if segment.may_hold(since, until) and not (earlier and earlier.segment.is_finished):
                        found[segment.id] = Stored(place, segment)
                for start_ns in map(segments.hour_ns, filter(segments.is_hour, prefixes)):
                    if not segments.is_near(start_ns, from_ns, until_ns):
                        listing.note_held(stamp(start_ns), stamp(start_ns + HOUR_NS))
                self._on_step()
                compacted = parquet.files(place, is_wanted, from_ns, until_ns)
                compacted.files = [file for file in compacted.files if since_ns <= file.last_ns]
                found = {key: each for key, each in found.items() if not compacted.replaces(each.segment)}
                self._note_compacted(listing, place, compacted)
        listing.segments = sorted(found.values(), key=_written_order)
        return listing

    def _note_compacted(self, listing: Listing, place: Place, compacted: parquet.Compacted) -> None:
        if compacted.files and not has_pyarrow():
            self._on_problem(
                f"the compacted hours in {place.url} are left out. Search through sidecar web, since reading them here "
                + NEEDS_PYARROW
            )
        else:
            listing.files += ((place, file) for file in compacted.files)
        if self.has_bucket:
            listing.servers = gaps.combined([listing.servers, compacted.servers])
        for each in compacted.listed:
            listing.note_held(each.first, each.last)
        for key in compacted.damaged:
            self._on_problem(f"{place.url}/{key} is damaged")

    def opened(self, wanted: Iterable[Stored]) -> Iterator[tuple[Stored, "Future[IO[bytes]]"]]:
        """It opens some ahead, since a bucket takes long to answer. It skips a place that has stopped answering."""
        left = (each for each in wanted if self.is_answering(each.place))
        ahead: deque[tuple[Stored, Future[IO[bytes]]]] = deque()
        with ThreadPoolExecutor(_OPENED_AHEAD) as pool:
            try:
                while True:
                    more = itertools.islice(left, _OPENED_AHEAD - len(ahead))
                    ahead += [(each, pool.submit(_open, each)) for each in more]
                    if not ahead:
                        return
                    yield ahead.popleft()
            finally:
                for _, opening in ahead:
                    if not opening.exception():
                        opening.result().close()

    def is_answering(self, place: Place) -> bool:
        return place in self._places

    @contextlib.contextmanager
    def reading(self, place: Place) -> Iterator[None]:
        """Reports a failure of the place, and goes on."""
        try:
            yield
        except Unreachable as error:  # each of thousands of segments would wait for the same timeout
            if self.is_answering(place):
                self._places.remove(place)
                self._on_problem(str(error))
        except BucketError as error:
            self._on_problem(str(error))
        except OSError as error:
            self._on_problem(f"cannot read {cause_of(error)}")


def _open(stored: Stored) -> IO[bytes]:
    place, segment = stored
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(place.open(segment.key, segment.size_bytes))
        file.seek(max(file.seek(0, io.SEEK_END) - 1, 0))
        file.read(1)  # a bucket now fetches the end, which has the index, and is all of a small segment
        file.seek(0)
        stack.pop_all()
        return file
