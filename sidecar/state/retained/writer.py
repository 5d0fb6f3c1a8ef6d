"""Appends batches to the server's journal, in group commits of one write and one sync."""

import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from sidecar.state.bucket import Bucket
from sidecar.state.retained.batches import PackedBatch
from sidecar.state.retained.blocks import blocks_of
from sidecar.state.retained.maintenance import Limits, Maintenance
from sidecar.state.retained.places import Folder, cause_of, make_folder

_BATCH_BYTES = 1000  # CPython's own overhead
_PROBE_BYTES = 64 << 10

Done = Callable[[bool], None]
"""It is told whether a batch was stored."""


class Retainer:
    """Only `write` may run on another thread. A commit is `begin`, `write`, then `finish`; one runs at a time."""

    def __init__(self, root: Path, url: str | None, limits: Limits) -> None:
        self.root = root
        self.maintenance = Maintenance(Folder(root), Bucket(url) if url else None, limits)
        self._next: dict[str, list[tuple[PackedBatch, Done]]] = {}  # by tenant
        self._writing: dict[str, list[tuple[PackedBatch, Done]]] = {}
        self._is_stored = False
        self._probe_bytes: int | None = 0  # the size of the write that last failed
        self.pending_bytes = self.records = 0
        self.on_change: Callable[[], None] = lambda: None

    @property
    def failing(self) -> bool:
        """While this is true, no rule may drop a record that should be retained."""
        return bool(self.maintenance.folder.failure)

    @property
    def dirty(self) -> bool:
        return bool(self._next)

    def add(self, tenant: str, batch: PackedBatch, done: Done) -> None:
        self._next.setdefault(tenant, []).append((batch, done))
        self.pending_bytes += len(batch.data) + _BATCH_BYTES
        self.on_change()

    def begin(self) -> None:
        self._writing, self._next = self._next, {}
        self._is_stored = False

    def write(self) -> str | None:
        """Blocks. Returns the cause if it fails."""
        batches = [(tenant, [batch for batch, _ in waiting]) for tenant, waiting in self._writing.items()]
        data = b"".join([block.packed() for tenant, own in batches for block in blocks_of(tenant, own)])
        try:
            if self._probe_bytes is not None:
                self._try_to_write(self._probe_bytes)
            self._probe_bytes = max(len(data), _PROBE_BYTES)
            if data:
                self.maintenance.append(data)
        except OSError as error:
            return cause_of(error)
        self._is_stored, self._probe_bytes = True, None
        return "retain.max_size is full of segments that wait for the bucket" if self.maintenance.is_full else None

    def finish(self, failure: str | None) -> None:
        """A failure gives up all that waits, even for the next commit. It may be called while `write` hangs."""
        if failure:
            self.maintenance.folder.failed("cannot retain records, so they pass unsuppressed", failure)
        else:
            self.maintenance.folder.worked()
        results = [(waiting, self._is_stored) for waiting in self._writing.values()]
        self._writing = {}
        if failure:
            results += [(waiting, False) for waiting in self._next.values()]
            self._next = {}
        for waiting, is_stored in results:
            for batch, done in waiting:
                self.pending_bytes -= len(batch.data) + _BATCH_BYTES
                if is_stored:
                    self.records += batch.records
                done(is_stored)

    def commit(self) -> None:
        """Commit on this thread."""
        self.begin()
        self.finish(self.write())

    def close(self, seconds: float | None = None) -> None:
        """Finish the journal, and upload what is left. No commit may be running."""
        self.maintenance.stop(seconds)

    def _try_to_write(self, size_bytes: int) -> None:
        """Raises OSError if the disk would not take a write like the one that failed."""
        make_folder(self.root)
        with tempfile.TemporaryFile(dir=self.root) as file:
            file.write(secrets.token_bytes(size_bytes))
            file.flush()
            os.fsync(file.fileno())
