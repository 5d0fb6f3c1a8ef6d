"""A journal is the segment that a server is appending to. Its server holds a lock on it, which a crash gives up."""

import contextlib
import fcntl
import os
import time
from array import array
from collections.abc import Iterator
from typing import IO

from sidecar.files import sync
from sidecar.state.retained.blocks import Block, Unreadable, merged, read_blocks, spanning, write_segment
from sidecar.state.retained.places import Folder, make_folder, private
from sidecar.state.retained.segments import DAMAGED, Segment, stamp
from sidecar.times import LATEST_NS


class Journal:
    def __init__(self, folder: Folder, segment_id: str, file: IO[bytes]) -> None:
        self._folder, self._file = folder, file
        self._id = segment_id
        self._path = folder.root / f"{segment_id}.journal"
        self._status = os.fstat(file.fileno())
        self.size_bytes = 0
        self.opened = time.monotonic()

    @classmethod
    def create(cls, folder: Folder, segment_id: str) -> "Journal":
        """It is locked before it has its name, so that nobody takes it for one that a crash has left."""
        make_folder(folder.root)
        draft = folder.root / f".{segment_id}.tmp"
        journal = cls(folder, segment_id, open(draft, "w+b", opener=private))  # noqa: SIM115
        try:
            fcntl.flock(journal._file, fcntl.LOCK_EX)
            draft.rename(journal._path)
            sync(folder.root)
        except OSError:
            journal.close()
            raise
        return journal

    @classmethod
    def adopt(cls, folder: Folder, segment: Segment) -> "Journal | None":
        """None if its server is still running, or another has finished it."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as stack:
            journal = cls(folder, segment.id, stack.enter_context((folder.root / segment.key).open("r+b")))
            fcntl.flock(journal._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if journal.is_in_place:
                stack.pop_all()
                return journal
        return None

    @property
    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._status, self._path.stat())
        except FileNotFoundError:
            return False

    def append(self, data: bytes) -> None:
        """Returns once the data is on the disk."""
        descriptor, left = self._file.fileno(), memoryview(data)
        try:
            while left:
                left = left[os.pwrite(descriptor, left, self.size_bytes + len(data) - len(left)) :]
            os.fsync(descriptor)
        except OSError:
            os.ftruncate(descriptor, self.size_bytes)
            raise
        self.size_bytes += len(data)

    def finish(self, closed_ns: int, is_last: bool, keeps_empty: bool, since_ns: int = LATEST_NS) -> bool:
        """Make a segment of it, in which each tenant's blocks are together. A torn end is cut off.

        The times in its name start by `since_ns`. Returns False if it was empty, and is not kept.
        """
        segment = Segment(id=self._id, closed=stamp(closed_ns), is_last=is_last)
        is_kept = True
        try:
            offsets, span = self._survey()
        except Unreadable:  # it is kept as it is, and every query that could miss something reports it
            self._folder.upload(self._path, segment._replace(first=DAMAGED[0], last=DAMAGED[1]).key_at(closed_ns))
        else:
            span = span or Block(0, closed_ns, closed_ns)
            key = segment._replace(first=stamp(min(span.first_ns, since_ns)), last=stamp(span.last_ns)).key_at(
                closed_ns
            )
            if is_kept := bool(offsets) or keeps_empty:
                with self._folder.writing(key, closed_ns) as file:
                    write_segment(file, (block for own in offsets.values() for block in merged(self._blocks_at(own))))
        self._path.unlink(missing_ok=True)
        return is_kept

    def close(self) -> None:
        self._file.close()

    def _survey(self) -> tuple[dict[str, "array[int]"], Block | None]:
        """Where each tenant's blocks are, and the times that they span."""
        offsets: dict[str, array[int]] = {}
        span = None
        at = self._file.seek(0)
        for block in read_blocks(self._file, is_finished=False):
            offsets.setdefault(block.tenant, array("Q")).append(at)
            span = spanning([span, block] if span else [block])
            at = self._file.tell()
        return offsets, span

    def _blocks_at(self, offsets: "array[int]") -> Iterator[Block]:
        for at in offsets:
            self._file.seek(at)
            yield next(read_blocks(self._file, is_finished=False))
