"""Compacts the segments of one hour, in steps that survive a kill.

1. Read the segments, and write the Parquet files to a temporary folder.
2. Delete what an unfinished run left, and store a manifest that names the files.
3. Store the files, and read each back.
4. Mark the manifest as written. From here on `recall` reads the files in place of the segments.
5. Delete the segments.

So a run that dies before step 4 is done again, and one that dies later has only step 5 left.
"""

import contextlib
import hashlib
import io
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.archive.errors import FolderError
from sidecar.compact import partitions
from sidecar.compact.copies import Copies
from sidecar.compact.partitions import Written
from sidecar.compact.sorter import Partition, Sorter
from sidecar.state.retained import gaps, manifests
from sidecar.state.retained.batches import read_batches
from sidecar.state.retained.blocks import Unreadable, read_segment
from sidecar.state.retained.manifests import File, Manifest
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import HOUR_NS, Segment, hour_ns, segments_under, stamp

_FETCHERS, _FETCHED_BYTES = 32, 64 << 20


@dataclass
class Outcome:
    segments: int = 0
    segment_bytes: int = 0
    copies: int = 0
    files: list[File] = field(default_factory=list)
    damaged: dict[Segment, str] = field(default_factory=dict)  # they are kept; the text continues the segment's name


class Hour:
    def __init__(self, place: Place, prefix: str, scratch: Path, check_lock: Callable[[], None]) -> None:
        self._place, self._prefix, self._scratch, self._check_lock = place, prefix, scratch, check_lock
        self._finished: list[Manifest] = []  # those that may have any of the hour's records
        self._unfinished: dict[str, Manifest] = {}  # the hour's own
        self.outcome = Outcome()

    def compact(self) -> None:
        listed = sorted(segments_under(self._place, self._prefix), key=lambda each: (each.closed, each.key))
        if not listed:
            return
        self._read_manifests(*self._span(listed))
        new = [each for each in listed if not any(manifest.replaces(each) for manifest in self._finished)]
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder, open(Path(folder, "rows"), "w+b") as spool:
            sorter = Sorter(spool)
            if read := self._read(new, sorter):
                run = hashlib.sha256(" ".join(each.key for each in read).encode()).hexdigest()[:16]
                written = [
                    each for part in sorter.partitions() for each in self._write(sorter, part, run, Path(folder))
                ]
                self._store(read, written, run, Path(folder, "manifest"))
            else:
                self._delete_unfinished(but=[])
        replaced = [each for each in listed if any(manifest.replaces(each) for manifest in self._finished)]
        self._check_lock()
        self._place.delete(each.key for each in replaced)
        self.outcome.segments = len(replaced)
        self.outcome.segment_bytes = sum(each.size_bytes for each in replaced)

    def _span(self, segments: Sequence[Segment]) -> tuple[str, str]:
        """It includes the hour itself, so that a query learns from its manifest which servers were alive."""
        start_ns = hour_ns(self._prefix)
        first = min(stamp(start_ns), *(each.first for each in segments))
        return first, max(stamp(start_ns + HOUR_NS - 1), *(each.last for each in segments))

    def _read_manifests(self, first: str, last: str) -> None:
        for each in manifests.listed(self._place):
            if each.first <= last and first <= each.last:
                try:
                    manifest = manifests.read(self._place, each.stored)
                except Unreadable as error:
                    raise FolderError(f"{each.stored.key} {error}") from None
                if manifest and manifest.state == "written":
                    self._finished.append(manifest)
                elif manifest and each.hour == self._prefix:
                    self._unfinished[each.stored.key] = manifest

    def _read(self, segments: Sequence[Segment], sorter: Sorter) -> list[Segment]:
        """Returns those that it has read whole. The sorter may also have some rows of a damaged one."""
        read, tried = [], set()
        for segment, data in _fetched(self._place, segments):
            if segment.id in tried:  # it was stored again after a lost answer
                continue
            tried.add(segment.id)
            try:
                for block in read_segment(io.BytesIO(data), segment):
                    for batch in read_batches(block.plain()):
                        sorter.add(batch, segment)
                read.append(segment)
            except Unreadable as error:
                self.outcome.damaged[segment] = str(error)
            except msgspec.DecodeError:
                self.outcome.damaged[segment] = "has records in an unknown form"
        return read

    def _write(self, sorter: Sorter, partition: Partition, run: str, folder: Path) -> list[Written]:
        prefix = partitions.prefix_of(partition)
        earlier = [file for manifest in self._finished for file in manifest.contents if file.key.startswith(prefix)]
        with contextlib.ExitStack() as opened:
            copies = Copies(self._place, earlier, opened)
            sound = filter(len, map(self._without_damaged, sorter.tables(partition)))
            written = list(partitions.write(partition, filter(len, map(copies.without, sound)), run, folder))
        self.outcome.copies += copies.count
        return written

    def _without_damaged(self, table: Any) -> Any:
        if not self.outcome.damaged:
            return table
        ids = pc.list_element(pc.split_pattern(table["_batch"], " ", max_splits=1), 0)
        return table.filter(pc.invert(pc.is_in(ids, pa.array([each.id.encode() for each in self.outcome.damaged]))))

    def _store(self, segments: list[Segment], written: list[Written], run: str, draft: Path) -> None:
        files = [each.file for each in written]
        manifest = Manifest(
            "writing", [file.key for file in files], files, manifests.numbers_of(segments), gaps.latest(segments)
        )
        key = manifests.key_for(self._prefix, *self._span(segments), run)
        self._delete_unfinished(but=[key, *manifest.files])
        self._store_manifest(manifest, key, draft)
        for each in written:
            self._check_lock()
            self._place.upload(each.path, each.file.key)
            try:
                partitions.verify(self._place, each)
            except FolderError:  # SQL engines read every file that is there
                self._place.delete([each.file.key])
                raise
        manifest.state = "written"
        self._store_manifest(manifest, key, draft)
        self._finished.append(manifest)
        self.outcome.files = files

    def _delete_unfinished(self, but: list[str]) -> None:
        """Keys that this run also has are overwritten instead, with the same records."""
        for key, manifest in self._unfinished.items():
            self._check_lock()
            self._place.delete(sorted(set(manifest.files) - set(but)))
            if key not in but:
                self._place.delete([key])

    def _store_manifest(self, manifest: Manifest, key: str, draft: Path) -> None:
        draft.write_bytes(msgspec.json.encode(manifest))
        self._check_lock()
        self._place.upload(draft, key)


def _fetched(place: Place, segments: Sequence[Segment]) -> Iterator[tuple[Segment, bytes]]:
    """Yields them in order, while it fetches the next few. One that has expired meanwhile is left out."""

    def fetch(segment: Segment) -> bytes:
        with place.open(segment.key, segment.size_bytes) as file:
            return file.read(segment.size_bytes)

    unasked, asked, asked_bytes = deque(segments), deque[tuple[Segment, Future[bytes]]](), 0
    with ThreadPoolExecutor(_FETCHERS) as pool:
        while unasked or asked:
            while unasked and len(asked) < _FETCHERS and asked_bytes < _FETCHED_BYTES:
                segment = unasked.popleft()
                asked.append((segment, pool.submit(fetch, segment)))
                asked_bytes += segment.size_bytes
            segment, answer = asked.popleft()
            asked_bytes -= segment.size_bytes
            with contextlib.suppress(FileNotFoundError):
                yield segment, answer.result()
