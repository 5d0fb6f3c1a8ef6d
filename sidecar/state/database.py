"""The state folder's one SQLite file: its format, and opening it safely. `docs/state.md` describes the format."""

import fcntl
import sqlite3
import time
from enum import StrEnum
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from sidecar import log
from sidecar.errors import SidecarError

FORMAT_VERSION = 1
FILE_NAME = "state.db"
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


class Unavailable(StateError):
    """A read failed, though what is stored may be sound. It is worth trying again."""


class Kind(StrEnum):
    HELD = "held"  # records; `label` is the rule that held them, or empty if they have left the rules
    QUEUED = "queued"  # output for a next hop, in its protocol; `label` is the tag
    DEAD = "dead"  # output that the next hop refused
    RESEND = "resend"  # a dead letter that was asked for again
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


def select(database: sqlite3.Connection, *kinds: Kind) -> list[Item]:
    marks = ", ".join("?" * len(kinds))
    try:
        rows = database.execute(f"SELECT {_COLUMNS} FROM items WHERE kind IN ({marks}) ORDER BY id", kinds)
        return [Item(*row) for row in rows]
    except sqlite3.Error as error:
        raise StateError(f"{FILE_NAME} cannot be read: {error}") from None


def insert(database: sqlite3.Connection, item: Item, payload: bytes) -> None:
    """It replaces, since a commit that reported a failure may have been written all the same."""
    statement = f"REPLACE INTO items ({_COLUMNS}, checksum, payload) VALUES ({', '.join('?' * (len(item) + 2))})"
    row = (v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in item)  # no surrogates
    database.execute(statement, (*row, xxhash.xxh3_64_digest(payload), payload))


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
        file = (folder / "lock").open("ab")
    except OSError as error:
        raise StateError(f"cannot use the state folder {folder}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise StateError(f"the state folder {folder} is in use by another process") from None
    return file


def connect(folder: Path) -> sqlite3.Connection:
    """Open a file that exists already. Raises sqlite3.Error, or StateError if a later release wrote it."""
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


def prepare(folder: Path) -> sqlite3.Connection:
    """Open the file for a server, making it if there is none and setting it aside if it is damaged."""
    try:
        try:
            return _checked(folder)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as damage:  # the second: SQLite quoting a damaged schema
            if isinstance(damage, sqlite3.OperationalError) and damage.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise  # no room, no permission: the file may be sound
            aside = folder / f"{FILE_NAME}.damaged-{time.time_ns()}"
            for suffix in ("-wal", "-shm", ""):
                if (file := folder / (FILE_NAME + suffix)).exists():
                    file.rename(f"{aside}{suffix}")
            log.error("the state file is damaged; it was set aside and a new one begun", cause=damage, aside=aside)
            return _checked(folder)
    except (sqlite3.Error, OSError) as error:
        raise StateError(f"cannot use {folder / FILE_NAME}: {error}") from None


def _checked(folder: Path) -> sqlite3.Connection:
    (folder / FILE_NAME).touch(mode=0o600)
    database = connect(folder)
    try:
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails its integrity check")
        if not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
            database.execute("PRAGMA page_size = 16384")
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(_SCHEMA)
        elif database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise sqlite3.DatabaseError("another program wrote it")
        database.execute(f"SELECT {_COLUMNS}, checksum, payload FROM items LIMIT 0")
        database.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        database.execute("PRAGMA secure_delete = FAST")
    except BaseException:
        database.close()
        raise
    return database
