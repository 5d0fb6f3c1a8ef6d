"""The state folder's one SQLite file: its format (see `docs/contributing/formats.md`), and opening it safely."""

import contextlib
import fcntl
import re
import sqlite3
import time
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from sidecar import log
from sidecar.errors import SidecarError
from sidecar.files import make_private, sync

FORMAT_VERSION = 1
FILE_NAME = "state.db"
LOCK_NAME = "lock"
FILE_NAMES = (f"{FILE_NAME}-wal", f"{FILE_NAME}-shm", FILE_NAME)
LOG_NAMES = "counts-*.log"
_OUR_FILES = (f"{FILE_NAME}*", LOCK_NAME, LOG_NAMES, "pauses.json", "last-good-*.json", "stale-keys", "owner")
_OLDEST_SQLITE = (3, 37)  # an older one takes a STRICT table for damage
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)
_NEW_FILE_BYTES = 128 << 10  # enough for an empty file, its log and its index
_READ_FAILED = re.compile(r"error code=(?!11\b)|failed to get page")  # how the integrity check reports an I/O error
_APPLICATION_ID = int.from_bytes(b"DdSc")
_SCHEMA = f"""
BEGIN;
CREATE TABLE items (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    listener TEXT NOT NULL,
    tenant TEXT NOT NULL,
    label BLOB NOT NULL,
    records INTEGER NOT NULL,
    whole INTEGER NOT NULL,
    note TEXT NOT NULL,
    stored_at INTEGER NOT NULL,
    size INTEGER NOT NULL,
    checksum BLOB NOT NULL,
    payload BLOB NOT NULL
) STRICT;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StateError(SidecarError):
    """The state folder cannot be opened, read or written."""


class FolderInUse(StateError):
    """Another server has the folder."""


class Unavailable(StateError):
    """A read failed, though what is stored may be sound. It is worth trying again."""


class _Damaged(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class Kind(StrEnum):
    HELD = "held"  # records; `label` is the rule that held them, or empty if they have left the rules
    QUEUED = "queued"  # output for a next hop, in its protocol; `label` is the tag
    DEAD = "dead"  # output that the next hop refused
    RESEND = "resend"  # a dead letter that was asked for again
    COUNTS = "counts"  # a part of a stream of changes to open counts; `label` is the stream
    KEYS = "keys"  # a page of a rule's table; `label` is the rule
    IDS = "ids"  # a page of the chunk ids that `Process` has answered


class Item(NamedTuple):
    """A row, without its payload."""

    kind: str
    listener: str
    tenant: str = ""
    label: bytes = b""
    records: int = 0
    whole: bool = False  # it is a frame of metrics or traces, not to be joined with others or split
    note: str = ""
    stored_at: int = 0  # seconds since 1970
    size: int = 0
    id: int = 0


_COLUMNS = ", ".join(Item._fields)
_INSERT = f"REPLACE INTO items ({_COLUMNS}, checksum, payload) VALUES ({', '.join('?' * (len(Item._fields) + 2))})"


def select(database: sqlite3.Connection, *kinds: Kind) -> list[Item]:
    marks = ", ".join("?" * len(kinds))
    try:
        rows = database.execute(f"SELECT {_COLUMNS} FROM items WHERE kind IN ({marks}) ORDER BY id", kinds)
        return [Item(*row) for row in rows]
    except sqlite3.Error as error:
        raise StateError(f"{FILE_NAME} cannot be read: {error}") from None


def insert(database: sqlite3.Connection, item: Item, payload: bytes) -> None:
    """It replaces a row with the same id, since a commit that reported a failure may have been written all the same."""
    if not (item.tenant + item.note).isascii():  # SQLite takes no surrogates
        tenant, note = (text.encode(errors="backslashreplace").decode() for text in (item.tenant, item.note))
        item = item._replace(tenant=tenant, note=note)
    database.execute(_INSERT, (*item, xxhash.xxh3_64_digest(payload), payload))


def update(database: sqlite3.Connection, item: Item, payload: bytes) -> None:
    """It does nothing if the item has been deleted."""
    statement = "UPDATE items SET records = ?, size = ?, checksum = ?, payload = ? WHERE id = ?"
    database.execute(statement, (item.records, item.size, xxhash.xxh3_64_digest(payload), payload, item.id))


def payload_of(database: sqlite3.Connection, item_id: int) -> bytes:
    try:
        row = database.execute("SELECT checksum, payload FROM items WHERE id = ?", (item_id,)).fetchone()
    except sqlite3.Error as error:
        kind = Unavailable if isinstance(error, sqlite3.OperationalError) else StateError
        raise kind(f"item {item_id} cannot be read: {error}") from None
    if row is None or not isinstance(row[1], bytes) or row[0] != xxhash.xxh3_64_digest(row[1]):
        raise StateError(f"item {item_id} is damaged")
    return row[1]


def lock(folder: Path) -> IO[bytes]:
    """Make the folder, and hold it against other servers until the result is closed or the process ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / LOCK_NAME).open("ab")
    except OSError as error:
        raise StateError(f"cannot use the state folder {folder}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise FolderInUse(f"the state folder {folder} is in use by another process") from None
        raise StateError(f"cannot lock the state folder {folder}: {error.strerror}") from None
    for pattern in _OUR_FILES:
        for path in folder.glob(pattern):
            make_private(path)
    return file


def connect(folder: Path) -> sqlite3.Connection:
    """Open a file that exists already. Raises sqlite3.Error, or StateError if it is too new to be read."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StateError(
            f"the state folder needs SQLite 3.37 or later, but this Python has {sqlite3.sqlite_version}; "
            f"upgrade SQLite or use the container image ({folder / FILE_NAME} was not changed)"
        )
    database = sqlite3.connect(f"{(folder / FILE_NAME).resolve().as_uri()}?mode=rw", uri=True, check_same_thread=False)
    database.text_factory = lambda text: text.decode(errors="replace")
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (application,) = database.execute("PRAGMA application_id").fetchone()
        if application == _APPLICATION_ID and version > FORMAT_VERSION:
            raise StateError(
                f"{folder / FILE_NAME} has format {version}, from a later release; this one reads {FORMAT_VERSION}"
            )
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA cache_size = -1024")
    except BaseException:
        database.close()
        raise
    return database


def stored_records(folder: Path) -> int:
    """At least how many records another server's folder holds. One that cannot be read counts as empty."""
    try:
        with contextlib.closing(connect(folder)) as database:
            records = sum(item.records for item in select(database, Kind.HELD, Kind.QUEUED, Kind.DEAD, Kind.RESEND))
            return records or int(bool(select(database, Kind.COUNTS) or any(folder.glob(LOG_NAMES))))
    except (sqlite3.Error, StateError):
        return 0


def prepare(folder: Path) -> sqlite3.Connection:
    """Open the file for a server, making it if there is none and setting it aside if it is damaged."""
    try:
        try:
            return _checked(folder)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # the second: SQLite quoting a damaged schema
            code = sqlite3.SQLITE_CORRUPT if isinstance(error, ValueError) else getattr(error, "sqlite_errorcode", 0)
            if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                aside = _set_aside(folder, FILE_NAMES, "damaged")
                log.error("the state file is damaged; it was set aside and a new one begun", cause=error, aside=aside)
            elif code not in _NO_ROOM:
                raise  # the file may be sound
            elif not remove_if_only_keys(folder):
                raise StateError(f"cannot use {folder / FILE_NAME}: {error}; check that its disk has room") from None
            return _checked(folder)
    except (sqlite3.Error, OSError) as error:
        raise StateError(f"cannot use {folder / FILE_NAME}: {error}") from None


def remove_if_only_keys(folder: Path) -> bool:
    """Make room on a full disk, if the file is large enough for that to help. No connection may be open."""
    files = [folder / name for name in reversed(FILE_NAMES) if (folder / name).exists()]
    if sum(file.stat().st_size for file in files) < _NEW_FILE_BYTES:
        return False
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # this needs no room for a -shm file
        if (
            database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,)
            or database.execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,)
            or database.execute("SELECT 1 FROM items WHERE kind NOT IN (?, ?)", (Kind.KEYS, Kind.IDS)).fetchone()
        ):
            return False
    for file in files:
        file.unlink(missing_ok=True)
    log.warning("the disk is full and the state file held only keys, so a new one was begun", dir=folder)
    return True


def write_again(database: sqlite3.Connection, folder: Path, displaced: list[str]) -> None:
    """Copy an open database back into the folder, after its file was deleted or replaced.

    `displaced` names the files that were deleted or replaced. A replacement may hold records, so it is set aside.
    """
    draft = folder / f"{FILE_NAME}.new"
    try:
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        with contextlib.closing(sqlite3.connect(draft)) as copy:
            copy.execute("PRAGMA journal_mode = OFF")
            database.backup(copy)
        sync(draft)
        if FILE_NAME not in displaced:  # its log is about to go, and a crash may follow
            database.execute("PRAGMA wal_checkpoint(FULL)")
        elif (folder / FILE_NAME).exists():
            aside = _set_aside(folder, displaced, "replaced")
            log.warning("another file had taken the place of the state file; it was set aside", aside=aside)
        for name in FILE_NAMES[:-1]:
            (folder / name).unlink(missing_ok=True)
        draft.replace(folder / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)
    sync(folder)
    with contextlib.suppress(PermissionError):
        sync(folder.parent)


def _set_aside(folder: Path, names: Iterable[str], reason: str) -> Path:
    aside = f"{FILE_NAME}.{reason}-{time.time_ns()}"
    for name in names:
        if (folder / name).exists():
            (folder / name).rename(folder / name.replace(FILE_NAME, aside))
    return folder / aside


def _checked(folder: Path) -> sqlite3.Connection:
    if not (folder / FILE_NAME).exists():
        (folder / FILE_NAME).touch(mode=0o600)
    database = connect(folder)
    try:
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if _READ_FAILED.search(verdict):
            raise sqlite3.OperationalError("the disk failed to read a part of it")
        if verdict != "ok":
            raise _Damaged("it fails its integrity check")
        if not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
            database.execute("PRAGMA page_size = 16384")
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(_SCHEMA)
        elif database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise sqlite3.DatabaseError("another program wrote it; move it away, or choose another state.dir")
        database.execute(f"SELECT {_COLUMNS}, checksum, payload FROM items LIMIT 0")
        database.execute("PRAGMA journal_mode = WAL")  # a file that was restored from a backup may have another mode
        database.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        database.execute("PRAGMA secure_delete = FAST")
    except BaseException:
        database.close()
        raise
    return database
