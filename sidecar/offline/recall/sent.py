"""Remembers which records `recall --send` has delivered to a next hop, so that none is sent twice."""

import contextlib
import itertools
import os
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

import msgpack
import xxhash

from sidecar.chunk import UNREADABLE, Chunk, Record, pack, raw
from sidecar.offline.recall.query import Query
from sidecar.state.retained.places import make_folder, private
from sidecar.times import SECOND

FILE = ".sent.db"
_RETRY_NS = 86_400 * SECOND  # after this, `--since 2h` means another incident
_TABLES = """
    CREATE TABLE IF NOT EXISTS sent (digest, copy, sent_ns, PRIMARY KEY (digest, copy)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS unfinished (command PRIMARY KEY, since_ns, until_ns, began_ns);
    CREATE TEMP TABLE found (digest PRIMARY KEY, copies) WITHOUT ROWID;
"""

Key = tuple[bytes, int]
"""A record's digest, and how many equal records came before it. It stays the same when the record is compacted."""


def _values(body: bytes | None) -> bytes | None:
    """msgpack can write a value in several ways, and a compacted record comes back in the shortest."""
    try:
        return bytes(msgpack.packb(msgpack.unpackb(body, raw=True, strict_map_key=False, object_pairs_hook=list)))
    except UNREADABLE:
        return body


class SentRecords:
    def __init__(self, root: Path | None, hops: Iterable[str], max_age_ns: int) -> None:
        self._hops = repr(sorted(hops)).encode()
        self.path = root and root / FILE
        try:
            self._database = self._open(max_age_ns)
        except (OSError, sqlite3.Error):
            self.path = None
            self._database = self._open(max_age_ns)

    def _open(self, max_age_ns: int) -> sqlite3.Connection:
        if self.path:
            make_folder(self.path.parent)
            os.close(private(self.path, os.O_CREAT | os.O_RDWR))
        database = sqlite3.connect(self.path or "", timeout=60)
        database.executescript(_TABLES)
        with database:
            database.execute("DELETE FROM sent WHERE sent_ns < ?", [time.time_ns() - max_age_ns - _RETRY_NS])
            database.execute("DELETE FROM unfinished WHERE began_ns < ?", [time.time_ns() - _RETRY_NS])
        return database

    def close(self) -> None:
        self._database.close()

    def unsent(self, tenant: str, chunk: Chunk) -> tuple[Chunk, list[Key]]:
        records, keys = list[Record](), list[Key]()
        for record in chunk.records():
            digest = xxhash.xxh3_128_digest(
                pack([self._hops, raw(tenant), record.time_ns, *record.origin[:2], _values(record.body)])
            )
            self._database.execute(
                "INSERT INTO found VALUES (?, 0) ON CONFLICT DO UPDATE SET copies = copies + 1", [digest]
            )
            (copy,) = self._database.execute("SELECT copies FROM found WHERE digest = ?", [digest]).fetchone()
            if not self._database.execute(
                "SELECT 1 FROM sent WHERE digest = ? AND copy = ?", [digest, copy]
            ).fetchone():
                records.append(record)
                keys.append((digest, copy))
        self._database.commit()
        return Chunk(records), keys

    def add(self, keys: Iterable[Key]) -> None:
        with self._database:
            rows = zip(keys, itertools.repeat(time.time_ns()))
            self._database.executemany(
                "INSERT OR IGNORE INTO sent VALUES (?, ?, ?)", ((*key, now) for key, now in rows)
            )

    def resumed(self, command: str, query: Query) -> Query:
        """The query, with the times that it had when this command was first tried and did not finish."""
        row = [self._digest(command), query.since_ns, query.until_ns, time.time_ns()]
        with self._database:
            self._database.execute("INSERT OR IGNORE INTO unfinished VALUES (?, ?, ?, ?)", row)
        times = self._database.execute("SELECT since_ns, until_ns FROM unfinished WHERE command = ?", row[:1])
        since_ns, until_ns = times.fetchone()
        return query._replace(since_ns=since_ns, until_ns=until_ns)

    def finished(self, command: str) -> None:
        with contextlib.suppress(sqlite3.Error), self._database:
            self._database.execute("DELETE FROM unfinished WHERE command = ?", [self._digest(command)])

    def _digest(self, command: str) -> bytes:
        return xxhash.xxh3_128_digest(self._hops + raw(command))
