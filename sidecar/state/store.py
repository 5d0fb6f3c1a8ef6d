"""A server's view of the state folder. Changes gather in memory, and are committed in groups."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sidecar import log
from sidecar.files import sync
from sidecar.state import database
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.streams import Log, Stream

_ROW_BYTES = 256
_TAILS_BYTES = 1 << 20  # the most that waits in the tails of streams
_STALE_KEYS = "stale-keys"  # an empty file, which even a full disk takes: the stored keys and ids must not be loaded


def _version_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns


@dataclass
class Batch:
    puts: dict[int, tuple[Item, bytes]] = field(default_factory=dict)
    deletes: list[int] = field(default_factory=list)
    shortened: dict[int, tuple[Item, bytes]] = field(default_factory=dict)
    logs: list[Path] = field(default_factory=list)  # files that it makes needless
    then: list[Callable[[], None]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.puts or self.deletes or self.shortened or self.logs or self.then)


class Store:
    """Only `write` may run on another thread. A commit is `begin`, `write`, then `finish`; one runs at a time."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        with contextlib.ExitStack() as on_failure:
            self._lock = on_failure.enter_context(database.lock(folder))
            try:
                self._reader = self._open()
                on_failure.callback(self._writer.close)
                on_failure.callback(self._reader.close)
                self._last_id: int = self._reader.execute("SELECT ifnull(max(id), 0) FROM items").fetchone()[0]
                self.used_bytes: int = self._reader.execute(
                    "SELECT ifnull(sum(size + ?), 0) FROM items WHERE kind NOT IN (?, ?)",
                    (_ROW_BYTES, Kind.DEAD, Kind.RESEND),
                ).fetchone()[0]
                self.keys_are_stale = (folder / _STALE_KEYS).exists()
                self._log = Log(folder)
                left = {item: tail for item, tail in self._log.read_left().items() if not self._has(item.id)}
            except (sqlite3.Error, OSError) as error:
                raise StateError(f"cannot use the state folder {folder}: {error}") from None
            on_failure.pop_all()
        self._new_reader: sqlite3.Connection | None = None  # made by `write`, for `finish` to put in place
        self._copy: tuple[int, int] | None = None
        self._next, self._writing = Batch(), Batch()
        self._dead: dict[int, int] = {}  # the size of each dead letter, as `sidecar dead-letters` may delete them
        self._keys_discarded = False
        self.pending_bytes = 0  # not yet committed, and so still in memory
        self.failing = False
        self.on_change: Callable[[], None] = lambda: None  # it is not told of deletions that can wait a moment
        self._tails: set[Stream] = set()
        self._tails_bytes = 0
        for item, tail in left.items():
            self._last_id = max(self._last_id, item.id)
            self.used_bytes += self._add(item, bytes(tail)).size + _ROW_BYTES
        self._next.logs += self._log.end_file()

    def _has(self, item_id: int) -> bool:
        return bool(self._reader.execute("SELECT 1 FROM items WHERE id = ?", (item_id,)).fetchone())

    def _open(self) -> sqlite3.Connection:
        """Connect the writer, and return a reader. Nothing changes if it fails."""
        with contextlib.ExitStack() as on_failure:
            writer = on_failure.enter_context(contextlib.closing(database.prepare(self.folder)))
            reader = on_failure.enter_context(contextlib.closing(database.connect(self.folder)))
            reader.execute("SELECT 1 FROM items LIMIT 1").fetchall()  # from here on it has all three files open
            self._files = {name: (self.folder / name).stat() for name in database.FILE_NAMES}
            on_failure.pop_all()
        self._writer, self._version = writer, -1
        return reader

    def _displaced(self) -> list[str]:
        """The names in the folder that no longer lead to the files that are open. SQLite does not notice this."""

        def is_in_place(name: str, opened: os.stat_result) -> bool:
            try:
                return os.path.samestat(os.stat(f"{self.folder}/{name}"), opened)
            except (FileNotFoundError, NotADirectoryError):
                return False

        files = {database.LOCK_NAME: os.fstat(self._lock.fileno())} | self._files
        return [name for name, opened in files.items() if not is_in_place(name, opened)]

    def _recover(self) -> None:
        """Put back what was deleted or replaced, from the files that are still open."""
        if database.LOCK_NAME in self._displaced():
            lost, self._lock = self._lock, database.lock(self.folder)
            lost.close()
        if displaced := self._displaced():
            if self.keys_are_stale:
                self._mark_keys_stale()
            lost_writer, file = self._writer, self.folder / database.FILE_NAME
            if not (file.exists() and self._copy == _version_of(file)):  # or else only opening the copy had failed
                database.write_again(lost_writer, self.folder, displaced)
                self._copy = _version_of(file)
            self._new_reader = self._open()
            self._copy = None
            lost_writer.close()  # SQLite sees that its file has moved, and leaves the new one's log alone
            log.info("the state file was written again, with all that it held", dir=self.folder)

    def _mark_keys_stale(self) -> None:
        (self.folder / _STALE_KEYS).touch(mode=0o600)
        sync(self.folder)
        self.keys_are_stale = True

    def discard_keys(self) -> None:
        """Make sure, even on a full disk, that no later start loads the stored keys and ids. Call it before any put."""
        for item in self.items(Kind.KEYS, Kind.IDS):
            self.delete(item)
        self._keys_discarded = True
        if self.commit() is None:
            return
        try:
            self._mark_keys_stale()
            self._reader.close()
            self._writer.close()
            database.remove_if_only_keys(self.folder)
            self._reader = self._open()
        except (sqlite3.Error, OSError) as error:
            raise StateError(f"cannot write to the state folder {self.folder}: {error}") from None
        self.commit()  # if it fails again, the server runs as it does when the disk fills later

    def has_room(self, size_bytes: int) -> bool:
        return not self.failing and self.used_bytes + size_bytes + _ROW_BYTES <= self.max_bytes

    def has_room_for_letter(self, size_bytes: int) -> bool:
        """One dead letter may pass the limit: what fills the folder may be waiting, to be deleted, for that letter."""
        return self.has_room(size_bytes) or not (self.failing or self._dead or size_bytes > self.max_bytes)

    @property
    def dirty(self) -> bool:
        return bool(self._next)

    @property
    def dead_letters(self) -> int:
        return len(self._dead)

    def items(self, *kinds: Kind) -> list[Item]:
        """Those that are committed."""
        return database.select(self._reader, *kinds)

    def streams(self) -> list[list[Item]]:
        """At a start, the items of each stream, whether or not those from the log could be committed."""
        logged = (item for item, _ in self._next.puts.values() if item.kind == Kind.COUNTS)
        streams: dict[bytes, list[Item]] = {}
        for _, item in sorted({item.id: item for item in (*self.items(Kind.COUNTS), *logged)}.items()):
            streams.setdefault(item.label, []).append(item)
        return list(streams.values())

    def read(self, item: Item) -> bytes:
        """Raises StateError if the item is damaged."""
        pending = self._next.puts.get(item.id) or self._writing.puts.get(item.id)
        return pending[1] if pending else database.payload_of(self._reader, item.id)

    def read_unless_damaged(self, item: Item) -> bytes | None:
        """A damaged item is logged, and stays in the file for a person to look at."""
        try:
            return self.read(item)
        except Unavailable:
            raise
        except StateError as error:
            log.error("a stored item is skipped", cause=error, kind=item.kind, records=item.records)
            return None

    def put_pages(self, item: Item, pages: Iterable[bytes]) -> bool:
        """Store an item for each page, committing on this thread as it goes. Returns False if some did not fit."""
        for page in pages:
            if not self.has_room(len(page)):
                return False
            self.put(item, page)
            if self.pending_bytes > 4 << 20 and self.commit():
                return False
        return True

    def put(self, item: Item, payload: bytes) -> Item:
        self._last_id += 1
        item = self._add(item._replace(id=self._last_id), payload)
        self.used_bytes += item.size + _ROW_BYTES
        if item.kind == Kind.DEAD:
            self._dead[item.id] = item.size + _ROW_BYTES
        return item

    def _add(self, item: Item, payload: bytes) -> Item:
        item = item._replace(size=len(payload), stored_at=int(time.time()))
        self._next.puts[item.id] = item, payload
        self.pending_bytes += item.size
        self.on_change()
        return item

    def reserve(self, size_bytes: int) -> bool:
        """Take the room for one `append`, if there is any."""
        if has_room := self.has_room(size_bytes):
            self.used_bytes += size_bytes + _ROW_BYTES
        return has_room

    def append(self, stream: Stream, data: bytes, must_sync: bool = False) -> bool:
        """True if the data would now survive a kill. Otherwise it will once it is committed, as `then` tells."""
        if stream.tail:
            self.used_bytes -= _ROW_BYTES
        else:
            self._last_id += 1
            stream.begin_tail(self._last_id)
            stream.size_bytes += _ROW_BYTES
            self._tails.add(stream)
        stream.tail += data
        stream.size_bytes += len(data)
        self._tails_bytes += len(data)
        is_disk_behind = self.pending_bytes > 2 * _TAILS_BYTES
        if must_sync or is_disk_behind or stream.unlogged:  # the log may have no gap
            self.seal(stream)
        elif self._log.append(stream.head, data):
            if self._tails_bytes > _TAILS_BYTES:
                self.seal_all()
            return True
        else:
            self.seal_all()
        stream.unlogged += 1
        self.then(stream.note_committed)
        return False

    def seal(self, stream: Stream) -> None:
        """Make an item of its tail, for the next commit."""
        if stream.tail:
            item = Item(Kind.COUNTS, stream.listener, stream.tenant, stream.label, id=stream.tail_id)
            stream.items.append(self._add(item, bytes(stream.tail)))
            self._tails.remove(stream)
            self._tails_bytes -= len(stream.tail)
            stream.tail = bytearray()

    def seal_all(self) -> None:
        """Until the commit after this, the tails do not survive a failure of the machine."""
        for stream in list(self._tails):
            self.seal(stream)
        self._next.logs += self._log.end_file()

    def trim(self, stream: Stream, last_id: int | None = None) -> None:
        """Delete its items up to this one, or else all of it."""
        self.seal_all()  # what replaces them must be committed no later, and no log may bring them back
        count = sum(last_id is None or item.id <= last_id for item in stream.items)
        for item in stream.items[:count]:
            stream.size_bytes -= item.size + _ROW_BYTES
            self.delete(item)
        del stream.items[:count]

    def shorten(self, item: Item, records: int, payload: bytes) -> Item:
        """Replace an item's records with some of them. Until a commit succeeds, a read gives them all."""
        shorter = item._replace(records=records, size=len(payload))
        self._next.shortened[item.id] = shorter, payload
        self.used_bytes -= item.size - shorter.size
        self.on_change()
        return shorter

    def delete(self, item: Item) -> None:
        self.used_bytes -= self._dead.pop(item.id, 0) if item.kind == Kind.RESEND else item.size + _ROW_BYTES
        if withdrawn := self._next.puts.pop(item.id, None):
            self.pending_bytes -= withdrawn[0].size
        if self.failing or not withdrawn:  # a commit that reported a failure may have been written all the same
            self._next.deletes.append(item.id)
            if item.kind not in (Kind.HELD, Kind.COUNTS):  # the next chunk is likely to need a commit anyway
                self.on_change()

    def then(self, callback: Callable[[], None]) -> None:
        """Call back once all that has been put is committed."""
        batch = self._next if self._next.puts else self._writing if self._writing.puts else None
        if batch is None:
            callback()
        else:
            batch.then.append(callback)

    def begin(self) -> None:
        self._writing, self._next = self._next, Batch()

    def write(self) -> str | None:
        """Blocks. Returns the cause if it fails."""
        batch = self._writing
        try:
            if self.failing:
                self._recover()
            # An item is deleted only when nothing depends on it, so on a full disk the deletions can go first, alone.
            with self._writer:
                self._writer.executemany("DELETE FROM items WHERE id = ?", [(i,) for i in batch.deletes])
                if self.failing:
                    self._writer.commit()
                for item, payload in batch.puts.values():
                    database.insert(self._writer, item, payload)
                for item, payload in batch.shortened.values():
                    database.update(self._writer, item, payload)
            if displaced := self._displaced():  # after the commit, so that no acknowledgement rests on a lost file
                return f"{self.folder / displaced[-1]} was deleted or replaced while the server was using it"
            for file in batch.logs:
                file.unlink(missing_ok=True)
            if self.keys_are_stale and self._keys_discarded:
                (self.folder / _STALE_KEYS).unlink(missing_ok=True)
                self.keys_are_stale = False
        except (sqlite3.Error, OSError, StateError) as error:
            with contextlib.suppress(sqlite3.Error):  # on a full disk, this lets the next try reuse the log's space
                self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)")
            return str(error)
        return None

    def finish(self, failure: str | None) -> None:
        """A batch that failed joins the next one, and those who wait for it go on waiting."""
        batch, self._writing, self.failing = self._writing, Batch(), failure is not None
        if self._new_reader:
            self._reader.close()
            self._reader, self._new_reader = self._new_reader, None
        if self.failing:
            later, self._next = self._next, batch
            batch.puts |= later.puts
            batch.shortened |= later.shortened
            batch.logs += later.logs
            batch.then += later.then
            for item_id in later.deletes:
                if withdrawn := batch.puts.pop(item_id, None):
                    self.pending_bytes -= withdrawn[0].size
                batch.deletes.append(item_id)
            return
        self.pending_bytes -= sum(item.size for item, _ in batch.puts.values())
        for callback in batch.then:
            callback()

    def commit(self) -> str | None:
        """Commit, on this thread, until nothing is left or a commit fails. It also puts back a deleted file."""
        with contextlib.suppress(OSError):  # `write` will report it
            self.failing |= bool(self._displaced())
        while True:
            self.begin()
            self.finish(failure := self.write())
            if failure or not self.dirty:
                return failure

    def resends(self) -> list[Item]:
        """If another process has changed the file: recount the dead letters, and list those to be sent again.

        Call it between commits.
        """
        try:
            (version,) = self._writer.execute("PRAGMA data_version").fetchone()
            if version == self._version:
                return []
            stored = self.items(Kind.DEAD, Kind.RESEND)
        except (sqlite3.Error, StateError) as error:
            log.error("cannot read the state folder", cause=error)
            return []
        self._version, gone = version, {*self._next.deletes, *self._next.puts}
        items = [item for item in stored if item.id not in gone]
        items += [item for item, _ in self._next.puts.values() if item.kind == Kind.DEAD]
        self.used_bytes -= sum(self._dead.values())
        self._dead = {item.id: item.size + _ROW_BYTES for item in items}
        self.used_bytes += sum(self._dead.values())
        return [item for item in items if item.kind == Kind.RESEND]

    def close(self) -> None:
        """What was neither committed nor logged is dropped, as in a crash."""
        self._log.end_file()
        if self._new_reader:
            self._new_reader.close()
        self._reader.close()
        self._writer.close()
        self._lock.close()
