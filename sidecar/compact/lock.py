"""Keeps a second run out of a folder or a bucket.

A bucket has no lock that every store supports. So a run stores a lease and then lists the leases. Of two runs, at least
one sees the other, and gives way. Only the store's own clock is used.
"""

import contextlib
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sidecar.archive.commit.lock import locked
from sidecar.archive.commit.paths import LOCK
from sidecar.archive.errors import FolderError, FolderSkipped
from sidecar.state.bucket import BucketError
from sidecar.state.retained.places import Folder, Place
from sidecar.state.retained.segments import MANIFESTS
from sidecar.times import SECOND

LEASES = f"{MANIFESTS}leases/"
_LEASE_SECONDS, _RENEW_SECONDS = 600, 60
_SCRATCH = "sidecar-compact-"


class LeaseLost(Exception):
    """Another run may have taken over, so this one must change nothing more."""


@contextlib.contextmanager
def exclusive(place: Place, scratch: Path) -> Iterator[Callable[[], None]]:
    """Raises FolderSkipped if another run is at work. Call what it yields before each change."""
    if isinstance(place, Folder):
        with locked(place.root / ".compact"):
            place.delete(name for name, *_ in place.files() if name.endswith((".parquet.tmp", ".json.tmp")))
            yield lambda: None
        return
    lease = _Lease(place, scratch)
    try:
        lease.take()
        yield lease.check
    finally:
        lease.release()


class _Lease:
    def __init__(self, place: Place, scratch: Path) -> None:
        self._place, self._key, self._path = place, LEASES + secrets.token_hex(8), scratch / "lease"
        self._renewed = time.time()  # unlike the monotonic clock, this one runs while a machine sleeps
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, daemon=True)

    def take(self) -> None:
        self._path.write_text("sidecar compact is running\n")
        self._place.upload(self._path, self._key)
        others = {each.key: each.modified_ns for each in self._place.objects(LEASES)}
        if (now_ns := others.pop(self._key, None)) is None:
            raise FolderError(f"{self._place.url} does not list an object that it has just stored")
        if any(now_ns - renewed_ns < _LEASE_SECONDS * SECOND for renewed_ns in others.values()):
            raise FolderSkipped(
                f"another run is working on it, or was killed in the last {_LEASE_SECONDS // 60} minutes"
            )
        self._place.delete(others)
        self._renewing.start()

    def check(self) -> None:
        if time.time() - self._renewed > _LEASE_SECONDS / 2:
            raise LeaseLost

    def release(self) -> None:
        self._ended.set()
        if self._renewing.is_alive():
            self._renewing.join()
        with contextlib.suppress(BucketError):
            self._place.delete([self._key])

    def _renew(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            began = time.time()
            with contextlib.suppress(BucketError, OSError, LeaseLost):
                self.check()
                self._place.upload(self._path, self._key)
                self.check()
                self._renewed = began


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. It also deletes those of killed runs, which have records in them."""
    root = Path(tempfile.gettempdir())
    for left in {root / path.name.removesuffix(LOCK) for path in root.glob(f"{_SCRATCH}*")}:
        with contextlib.suppress(FolderSkipped, FolderError), locked(left):
            shutil.rmtree(left, ignore_errors=True)
    with locked(folder := root / f"{_SCRATCH}{secrets.token_hex(8)}"):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
