"""Appends batches to their tenants' open segments, in group commits."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cachetools import LRUCache

from sidecar.state.retained.batches import PackedBatch
from sidecar.state.retained.blocks import blocks_of
from sidecar.state.retained.maintenance import Maintenance, cause_of
from sidecar.state.retained.segments import OpenSegment, folder_name, is_due, make_folder

_OPEN_SEGMENTS = 50_000  # at about 400 bytes each
_BATCH_BYTES = 1000  # CPython's own overhead
_PROBE_BYTES = 64 << 10

Done = Callable[[bool], None]
"""It is told whether a batch was stored."""


class Retainer:
    """Only `write` may run on another thread. A commit is `begin`, `write`, then `finish`; one runs at a time."""

    def __init__(self, root: Path, url: str | None, max_size: int, max_age_ns: int) -> None:
        self.maintenance = Maintenance(root, url, max_size, max_age_ns)
        self._open: LRUCache[str, OpenSegment] = LRUCache(_OPEN_SEGMENTS)
        self._next: dict[str, list[tuple[PackedBatch, Done]]] = {}  # by tenant
        self._writing: dict[str, list[tuple[PackedBatch, Done]]] = {}
        self._stored: set[str] = set()  # the tenants that this commit has finished with
        self._probe: tuple[Path, int] | None = root, 0  # where the last write failed, and its size
        self.pending_bytes = self.records = 0
        self.on_change: Callable[[], None] = lambda: None

    @property
    def failing(self) -> bool:
        """While this is true, no rule may drop a record that should be retained."""
        return bool(self.maintenance.folder.failure)

    @property
    def dirty(self) -> bool:
        return bool(self._next)

    @property
    def progress(self) -> int:
        """It changes as a commit goes on, and so tells a large commit from a disk that hangs."""
        return len(self._stored)

    def add(self, tenant: str, batch: PackedBatch, done: Done) -> None:
        self._next.setdefault(tenant, []).append((batch, done))
        self.pending_bytes += len(batch.data) + _BATCH_BYTES
        self.on_change()

    def begin(self) -> None:
        self._writing, self._next, self._stored = self._next, {}, set()

    def write(self) -> str | None:
        """Blocks. Returns the cause if it fails."""
        stored = self._stored
        try:
            if self._probe:
                self._try_to_write(*self._probe)
            for tenant, waiting in self._writing.items():
                data = b"".join(block.packed() for block in blocks_of([batch for batch, _ in waiting]))
                self._probe = (folder := self.maintenance.root / folder_name(tenant)), max(len(data), _PROBE_BYTES)
                self._append(tenant, folder, data)
                self.maintenance.wrote(len(data))
                stored.add(tenant)
        except OSError as error:
            return cause_of(error)
        self._probe = None
        return "retain.max_size is full of segments that wait for the bucket" if self.maintenance.is_full else None

    def finish(self, failure: str | None) -> None:
        """A failure gives up all that waits, even for the next commit. It may be called while `write` hangs."""
        if failure:
            self.maintenance.folder.failed("cannot retain records, so they pass unsuppressed", failure)
        else:
            self.maintenance.folder.worked()
        results = [(waiting, tenant in self._stored) for tenant, waiting in self._writing.items()]
        self._writing = {}
        if failure:
            results += [(waiting, False) for waiting in self._next.values()]
            self._next = {}
        for waiting, is_stored in results:
            for batch, done in waiting:
                self.pending_bytes -= len(batch.data) + _BATCH_BYTES
                self.records += batch.records * is_stored
                done(is_stored)

    def commit(self) -> None:
        """Commit on this thread."""
        self.begin()
        self.finish(self.write())

    def close(self, seconds: float | None = None) -> None:
        """Finish this process's segments, and upload them. No commit may be running."""
        self.maintenance.stop({segment.path for segment in self._open.values()}, seconds)

    def _append(self, tenant: str, folder: Path, data: bytes) -> None:
        maintenance, segment = self.maintenance, self._open.get(tenant)
        age_ns = time.time_ns() - segment.opened_ns if segment else 0
        if segment and is_due(segment.size_bytes, age_ns, maintenance.max_size, maintenance.max_age_ns):
            segment = None
        for _ in range(3):  # another process may finish a segment at any moment
            if segment and segment.append(data):
                return
            segment = self._open[tenant] = OpenSegment(folder)
        raise OSError(f"something keeps deleting the files in {folder}")

    @staticmethod
    def _try_to_write(folder: Path, size_bytes: int) -> None:
        """Raises OSError if the disk would not take a write like the one that failed."""
        make_folder(folder)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(secrets.token_bytes(size_bytes))
            file.flush()
            os.fsync(file.fileno())
