"""Finishes segments, moves them to the bucket, and deletes the oldest. It runs on a thread of its own.

It learns everything from the folder each time, so it needs no recovery, and its memory does not grow with the folder.
"""

import contextlib
import math
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from sidecar import log
from sidecar.errors import SidecarError
from sidecar.fair_share import fair_share
from sidecar.state.bucket import Bucket, BucketError
from sidecar.state.retained import segments
from sidecar.state.retained.segments import Segment
from sidecar.times import SECOND

_PAGE_BYTES = 4096  # a file takes whole pages of the disk
_CPU_SHARE = 50  # it rests this many times as long as it took to list the folder
_RETRY_SECONDS = 5
_UNUSED_NS = 3600 * SECOND


@dataclass(slots=True)
class Place:
    """What is known about the folder or the bucket."""

    name: str
    size_bytes: int = 0
    oldest: str = ""  # the stamp of when its oldest segment was opened
    failure: str = ""  # why it is failing now
    last_failure: str = ""  # it stays when the place works again
    failures: int = 0

    def add(self, segment: Segment, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.oldest = min(self.oldest or segment.opened, segment.opened)

    def failed(self, message: str, cause: str) -> None:
        if not self.failure:
            log.error(message, place=self.name, cause=cause)
        self.failure = self.last_failure = cause
        self.failures += 1

    def worked(self) -> None:
        if self.failure:
            log.info("retaining works again", place=self.name)
        self.failure = ""


def cause_of(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)


def stored_segments(bucket: Bucket, folder: str = "") -> Iterator[Segment]:
    for key, size_bytes, written_ns in bucket.objects(folder and f"{folder}/"):
        if segment := Segment.named(*key.partition("/")[::2], size_bytes, written_ns):
            yield segment


def _disk_bytes(segment: Segment) -> int:
    return -(-segment.size_bytes // _PAGE_BYTES) * _PAGE_BYTES


class Maintenance:
    def __init__(self, root: Path, url: str | None, max_size: int, max_age_ns: int) -> None:
        self.root, self.max_size, self.max_age_ns = root, max_size, max_age_ns
        self._bucket = Bucket(url) if url else None
        self.folder, self.bucket = Place(str(root)), Place(url) if url else None
        self.written_bytes = 0  # all that the writer has appended; only the writer changes it
        self._listed_bytes = 0  # how much of that the last listing included
        self._bucket_due, self._bucket_listed = 0.0, -math.inf
        self._last_call: Collection[str] | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def used_bytes(self) -> int:
        return self.folder.size_bytes + self.written_bytes - self._listed_bytes

    @property
    def is_full(self) -> bool:
        """With a bucket, no segment is deleted to make room, since the bucket does not have it yet."""
        return bool(self._bucket) and self.used_bytes >= self.max_size

    def start(self) -> None:
        self._thread.start()

    def wrote(self, size_bytes: int) -> None:
        self.written_bytes += size_bytes
        if self.used_bytes > self.max_size // (2 if self._bucket else 1):
            self._wake.set()

    def stop(self, open_paths: Collection[str], seconds: float | None) -> None:
        """Finish these segments and upload all, for as long as there is time. A later run does what is left."""
        self._last_call = open_paths
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        while True:
            self._wake.clear()
            last_call, listing_seconds = self._last_call, 0.0
            try:
                listing_seconds = self.run_once(last_call or ())
            except FileNotFoundError:  # the next commit makes the folder again
                self.folder.size_bytes, self.folder.oldest, self._listed_bytes = 0, "", self.written_bytes
            except OSError as error:
                self._report(error)
            except Exception as error:
                log.bug("retained records could not be tidied", error)
            if last_call is not None:
                return
            self._wake.wait(max(_CPU_SHARE * listing_seconds, 1))

    def run_once(self, to_finish: Collection[str] = ()) -> float:
        """Returns the CPU seconds that it spent on listing the folder."""
        written_bytes, found, sizes, seconds = self.written_bytes, Place(""), dict[str, int](), 0.0
        is_crowded = bool(self._bucket) and self.used_bytes > self.max_size // 2
        self._bucket_due = 0 if to_finish else self._bucket_due
        for folder in segments.tenant_folders(self.root):
            try:
                began = time.thread_time()
                listed = list(segments.segments_in(self.root, folder))
                seconds += time.thread_time() - began
                before = found.size_bytes
                for segment in self._tidied(folder, listed, to_finish, is_crowded):
                    found.add(segment, _disk_bytes(segment))
                sizes[folder] = found.size_bytes - before
            except OSError as error:
                self._report(error)
        if not self._bucket and found.size_bytes > self.max_size:
            found = self._shrunk(sizes)
        self.folder.size_bytes, self.folder.oldest, self._listed_bytes = found.size_bytes, found.oldest, written_bytes
        self._expire_in_bucket()
        return seconds

    def _tidied(
        self, folder: str, listed: list[Segment], to_finish: Collection[str], finish_all: bool
    ) -> Iterator[Segment]:
        """Yields the segments that are left in one tenant's folder."""
        now_ns = time.time_ns()
        if not listed and now_ns - (self.root / folder).stat().st_mtime_ns > _UNUSED_NS:
            with contextlib.suppress(OSError):
                (self.root / folder).rmdir()
        finish_all &= self._may_use_bucket()
        due = [
            self.root / segment.key
            for segment in listed
            if not segment.is_finished
            and (finish_all or str(self.root / segment.key) in to_finish or self._is_due(segment, now_ns))
        ]
        for path in due:
            try:
                segments.finish(path)
            except OSError as error:  # such as a full disk, on which the deletions below must still happen
                self._report(error)
        for segment in segments.segments_in(self.root, folder) if due else listed:
            if now_ns - segment.written_ns > self.max_age_ns or (segment.is_finished and self._upload(segment)):
                self._delete(segment)
            else:
                yield segment

    def _is_due(self, segment: Segment, now_ns: int) -> bool:
        age_ns = now_ns - segments.stamp_ns(segment.opened) - SECOND  # a stamp is rounded down
        return segments.is_due(segment.size_bytes, age_ns, self.max_size, self.max_age_ns)

    def _shrunk(self, sizes: dict[str, int]) -> Place:
        """The largest tenants lose their oldest segments. It frees a tenth more, so that it need not run often."""
        share, left = fair_share(sizes.values(), self.max_size * 9 // 10), Place("")
        for folder, size_bytes in sizes.items():
            for segment in sorted(segments.segments_in(self.root, folder), key=lambda each: each.written_ns):
                if size_bytes > share:
                    size_bytes -= _disk_bytes(segment)
                    self._delete(segment)
                else:
                    left.add(segment, _disk_bytes(segment))
        return left

    def _delete(self, segment: Segment) -> None:
        (self.root / segment.key).unlink(missing_ok=True)
        (self.root / segment.folder / f"{segment.id}.tmp").unlink(missing_ok=True)  # left by a crash in `finish`

    def _report(self, error: OSError) -> None:
        if not self.folder.failure:  # or else the writer has said so
            self.folder.failures += 1
            log.warning("cannot finish or delete retained segments", cause=cause_of(error))

    def _may_use_bucket(self) -> bool:
        return time.monotonic() >= self._bucket_due

    def _upload(self, segment: Segment) -> bool:
        if not (self._bucket and self.bucket and self._may_use_bucket()):
            return False
        try:
            self._bucket.upload(self.root / segment.key, segment.key)
        except FileNotFoundError:  # another process has moved it
            return True
        except BucketError as error:
            self._bucket_failed(self.bucket, error)
            return False
        self.bucket.add(segment, segment.size_bytes)
        self.bucket.worked()
        return True

    def _expire_in_bucket(self) -> None:
        """A listing of a large bucket costs money, so there are only about two dozen in each `max_age`."""
        is_due = time.monotonic() - self._bucket_listed >= self.max_age_ns / SECOND / 24
        if not (self._bucket and self.bucket and self._may_use_bucket() and is_due):
            return
        found, oldest_ns = Place(""), time.time_ns() - self.max_age_ns
        try:
            for segment in stored_segments(self._bucket):
                if segment.written_ns < oldest_ns:
                    self._bucket.delete(segment.key)
                else:
                    found.add(segment, segment.size_bytes)
        except BucketError as error:
            self._bucket_failed(self.bucket, error)
            return
        self._bucket_listed = time.monotonic()
        self.bucket.size_bytes, self.bucket.oldest = found.size_bytes, found.oldest
        self.bucket.worked()

    def _bucket_failed(self, bucket: Place, error: SidecarError) -> None:
        self._bucket_due = time.monotonic() + _RETRY_SECONDS
        bucket.failed("cannot use the bucket; retained segments wait in the folder", str(error))
