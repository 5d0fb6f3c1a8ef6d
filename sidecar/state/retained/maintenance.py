"""Finishes journals, moves segments to the bucket, and deletes the oldest. It has two threads, so that a slow expiry
never holds up an upload.

It learns what there is from the folder each time, so it needs no recovery.
"""

import contextlib
import itertools
import random
import re
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from sidecar import log
from sidecar.fair_share import fair_share
from sidecar.files import make_private
from sidecar.state.bucket import Bucket, BucketError
from sidecar.state.retained import manifests, segments
from sidecar.state.retained.blocks import Unreadable, read_index, read_segment, write_segment
from sidecar.state.retained.expiry import expire
from sidecar.state.retained.journal import Journal
from sidecar.state.retained.places import Folder, cause_of
from sidecar.state.retained.segments import HOUR_NS, Segment
from sidecar.times import LATEST_NS, SECOND

_PAGE_BYTES = 4096  # a file takes whole pages of the disk
_LARGEST_JOURNAL_BYTES = 128 << 20
_LOCAL_JOURNAL_NS = 300 * SECOND  # with no bucket, nothing waits for a segment
_CPU_SHARE = 50  # it rests this many times as long as it took to list the folder
_RETRY_SECONDS = 5


class Limits(Protocol):
    """The options of `retain` that a reload may change. The times are in nanoseconds."""

    @property
    def max_size(self) -> int: ...

    @property
    def max_age(self) -> int: ...

    @property
    def upload_every(self) -> int: ...


@dataclass(slots=True)
class Health:
    """What is known about the folder or the bucket."""

    name: str
    size_bytes: int = 0
    oldest_ns: int | None = None  # when its oldest segment was stored
    failure: str = ""  # why it is failing now
    last_failure: str = ""  # it stays when the place works again
    failures: int = 0

    def failed(self, message: str, cause: str) -> None:
        if not self.failure:
            log.error(message, place=self.name, cause=cause)
        self.failure = self.last_failure = cause
        self.failures += 1

    def worked(self) -> None:
        if self.failure:
            log.info("retaining works again", place=self.name)
        self.failure = ""


def _disk_bytes(segment: Segment) -> int:
    return -(-segment.size_bytes // _PAGE_BYTES) * _PAGE_BYTES


class Maintenance:
    def __init__(self, folder: Folder, bucket: Bucket | None, limits: Limits) -> None:
        self._folder, self._bucket = folder, bucket
        self.limits = limits
        self.folder, self.bucket = Health(folder.url), Health(bucket.url) if bucket else None
        host = re.sub(r"[^a-z0-9.-]", "-", socket.gethostname().lower())[:63] or "server"
        self._server = server = f"{host}_{secrets.token_hex(4)}"
        self._ids = (f"{server}-{number}" for number in itertools.count(1))
        self._journal: Journal | None = None
        self._closed_ns = LATEST_NS  # with a bucket, when it finished its latest segment
        self._appending = threading.Lock()
        self._written_bytes = 0  # all that has been appended; only `append` changes it
        self._listed_bytes = 0  # how much of that the last listing included
        self._uploaded_bytes = Counter[int]()  # by hour
        self._waiting = 0  # segments that the bucket does not have
        self._bucket_due = 0.0
        self._is_stopping = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def used_bytes(self) -> int:
        return self.folder.size_bytes + self._written_bytes - self._listed_bytes

    @property
    def is_full(self) -> bool:
        """With a bucket, no segment is deleted to make room, since the bucket does not have it yet."""
        return bool(self._bucket) and self.used_bytes >= self.limits.max_size

    def start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._keep_expiring, daemon=True).start()

    def append(self, data: bytes) -> None:
        """Returns once the data is on the disk. If someone has deleted the folder, it is made again."""
        with self._appending:
            if self._journal and not self._journal.is_in_place:
                self._journal.close()
                self._journal = None
            self._journal = journal = self._journal or Journal.create(self._folder, next(self._ids))
            journal.append(data)
            self._written_bytes += len(data)
            if not journal.is_in_place:
                raise OSError(f"something keeps deleting the files in {self._folder.url}")
        if self._is_due(journal) or (not self._bucket and self.used_bytes > self.limits.max_size):
            self._wake.set()

    def stop(self, seconds: float | None) -> None:
        """Finish the journal and upload all, for as long as there is time. A later run does what is left."""
        self._is_stopping = True
        self._wake.set()
        self._thread.join(seconds)
        if self.bucket and (self._thread.is_alive() or self._waiting):
            log.error(
                "some retained records are not in the bucket; the next start with this folder uploads them",
                bytes=self.used_bytes,
                dir=self._folder.url,
                cause=self.bucket.failure or ("there was no time" if self._thread.is_alive() else "the disk failed"),
            )

    def _run(self) -> None:
        with self._reporting():
            for segment in self._listed():
                make_private(self._folder.root / segment.key)
        while True:
            self._wake.clear()
            is_stopping, listing_seconds = self._is_stopping, 0.0
            with self._reporting():
                listing_seconds = self.run_once(is_stopping)
            if is_stopping:
                return
            rest = max(_CPU_SHARE * listing_seconds, 1)
            self._wake.wait(min(rest, self.limits.upload_every / SECOND / 10) if self._bucket else rest)

    def run_once(self, is_stopping: bool = False) -> float:
        """Returns the CPU seconds that it spent on listing the folder."""
        with self._reporting():  # such as a full disk, on which the deletions below must still happen
            self._finish_journals(is_stopping)
        written_bytes, began = self._written_bytes, time.thread_time()
        found = sorted(self._listed(), key=lambda segment: (segment.written_ns, segment.is_last))
        compacted = [] if self._bucket else list(self._compacted())
        seconds = time.thread_time() - began
        if is_stopping:
            self._bucket_due = 0
        left = [segment for segment in found if not self._is_gone(segment)]
        if not self._bucket and sum(map(_disk_bytes, [*compacted, *left])) > self.limits.max_size:
            self._shrink([*compacted, *left])
            compacted, left = list(self._compacted()), list(self._listed())
        journals = [segment for segment in left if segment.key.endswith(".journal")]
        unfinished = [segment for segment in journals if is_stopping and segment.server == self._server]
        self._waiting = len(left) - len(journals) + len(unfinished)
        left += compacted
        self.folder.size_bytes, self._listed_bytes = sum(map(_disk_bytes, left)), written_bytes
        self.folder.oldest_ns = min((segment.written_ns for segment in left), default=None)
        return seconds

    def _listed(self) -> Iterator[Segment]:
        yield from segments.journals(self._folder)
        for prefix in self._folder.folders():
            if segments.is_hour(prefix) or segments.is_tenant_folder(prefix):
                yield from segments.segments_under(self._folder, prefix)

    def _compacted(self) -> Iterator[Segment]:
        """The Parquet files, oldest first. Like a segment of format 1, each has one tenant's records."""
        for each in manifests.listed(self._folder):
            with contextlib.suppress(Unreadable):
                manifest, stored_ns = manifests.read(self._folder, each.stored), segments.hour_ns(each.hour)
                for file in manifest.contents if manifest and manifest.state == "written" else ():
                    if (self._folder.root / file.key).exists():
                        yield Segment(file.key, file.size_bytes, stored_ns, tenant_folder=file.tenant)

    def _is_due(self, journal: Journal) -> bool:
        limits = self.limits
        longest_ns = min(limits.upload_every if self._bucket else _LOCAL_JOURNAL_NS, limits.max_age // 4)
        is_large = journal.size_bytes >= min(_LARGEST_JOURNAL_BYTES, limits.max_size // 16)
        return is_large or time.monotonic() - journal.opened >= longest_ns / SECOND

    def _finish_journals(self, is_stopping: bool) -> None:
        """With a bucket, the next journal is opened at once. Even an empty one shows that nothing is missing."""
        with self._appending, contextlib.suppress(OSError):
            if self._bucket and self._written_bytes and not self._journal:  # the disk has failed, and may work now
                self._journal = Journal.create(self._folder, next(self._ids))
        if (journal := self._journal) and (is_stopping or self._is_due(journal)):
            with contextlib.closing(journal):
                with self._appending:
                    closed_ns, self._journal = time.time_ns(), None
                    if self._bucket and not is_stopping:
                        self._journal = Journal.create(self._folder, next(self._ids))
                keeps_empty = bool(self._bucket) and (is_stopping or not self._waiting)  # or they would pile up
                if journal.finish(closed_ns, is_stopping, keeps_empty, self._closed_ns) and self._bucket:
                    self._closed_ns = closed_ns
        for segment in segments.journals(self._folder):
            if abandoned := Journal.adopt(self._folder, segment):
                with contextlib.closing(abandoned):
                    is_last = segment.server != self._server  # its own is left over from a failure of the disk
                    abandoned.finish(segment.written_ns, is_last, keeps_empty=bool(self._bucket))
        for name, _, modified_ns in self._folder.files():
            if name.startswith(".") and name.endswith(".tmp") and time.time_ns() - modified_ns > HOUR_NS:
                self._folder.delete([name])  # a crash left it

    def _is_gone(self, segment: Segment) -> bool:
        """Delete it if it has expired, or once the bucket has it."""
        age_ns = time.time_ns() - segment.written_ns
        if segment.key.endswith(".journal"):
            return False
        is_complete = segment.is_finished or age_ns > 60 * SECOND  # nobody finishes the open segments of format 1
        if age_ns > self.limits.max_age or (is_complete and self._upload(segment)):
            self._folder.delete([segment.key])
            return True
        return False

    def _upload(self, segment: Segment) -> bool:
        if not (self._bucket and self.bucket and time.monotonic() >= self._bucket_due):
            return False
        try:
            self._bucket.upload(self._folder.root / segment.key, segment.key_at(now_ns := time.time_ns()))
        except FileNotFoundError:  # another process has moved it
            return True
        except BucketError as error:
            self._bucket_due = time.monotonic() + _RETRY_SECONDS
            self.bucket.failed("cannot use the bucket; retained segments wait in the folder", str(error))
            return False
        self._uploaded_bytes[now_ns // HOUR_NS] += segment.size_bytes
        while (oldest := min(self._uploaded_bytes)) < (now_ns - self.limits.max_age) // HOUR_NS:
            del self._uploaded_bytes[oldest]
        self.bucket.size_bytes = self._uploaded_bytes.total()
        self.bucket.worked()
        return True

    def _shrink(self, found: list[Segment]) -> None:
        """The largest tenants lose their oldest blocks. It frees a tenth more, so that it need not run often."""
        finished = [segment for segment in found if not segment.key.endswith(".journal")]
        sizes = Counter[str]()
        for segment in finished:
            sizes.update(self._sizes_in(segment))
        overhead_bytes = sum(map(_disk_bytes, found)) - sizes.total()
        share = fair_share(
            sizes.values(), max(self.limits.max_size * 9 // 10 - overhead_bytes, self.limits.max_size // 2)
        )
        for segment in finished:
            own = self._sizes_in(segment)
            if not (leaving := {tenant for tenant in own if sizes[tenant] > share}):
                continue
            sizes.subtract({tenant: own[tenant] for tenant in leaving})
            if leaving == own.keys():
                self._folder.delete([segment.key])
            else:
                self._rewrite(segment, leaving)

    def _sizes_in(self, segment: Segment) -> Counter[str]:
        """Each tenant's share of what the file takes on the disk."""
        sizes = Counter[str]()
        if not segment.tenant_folder:
            with contextlib.suppress(FileNotFoundError, Unreadable), self._folder.open(segment.key, 0) as file:
                for entry in read_index(file):
                    sizes[entry.tenant] += entry.size_bytes
        total = sizes.total()
        shares = {tenant: size_bytes * _disk_bytes(segment) // total for tenant, size_bytes in sizes.items()}
        return Counter(shares or {segment.tenant_folder: _disk_bytes(segment)})

    def _rewrite(self, segment: Segment, leaving: set[str]) -> None:
        with (
            contextlib.suppress(FileNotFoundError, Unreadable),
            self._folder.open(segment.key, 0) as old,
            self._folder.writing(segment.key, segment.written_ns) as new,
        ):
            write_segment(new, read_segment(old, segment, lambda entry: entry.tenant not in leaving))

    def _keep_expiring(self) -> None:
        """Servers come at random times, so that the first does the work. After a failure it also waits its turn."""
        last, share = time.monotonic(), random.random()
        while not self._is_stopping:
            period = min(self.limits.max_age // 24, HOUR_NS) / SECOND
            if time.monotonic() - last >= period * share:
                self.expire_once()
                last, share = time.monotonic(), random.uniform(0.5, 1)
            time.sleep(1)

    def expire_once(self) -> None:
        with self._reporting():
            expire(self._folder, time.time_ns(), self.limits.max_age)
        if self._bucket and self.bucket:
            try:
                oldest = expire(self._bucket, time.time_ns(), self.limits.max_age)
                self.bucket.oldest_ns = segments.hour_ns(oldest) if oldest else None
            except BucketError as error:
                self.bucket.failures += 1
                log.warning("cannot delete old records from the bucket; trying again later", cause=error)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.folder.failure:  # or else the writer has said so
                self.folder.failures += 1
                log.warning("cannot finish or delete retained segments", cause=cause_of(error))
        except Exception as error:
            log.bug("retained records could not be tidied", error)
