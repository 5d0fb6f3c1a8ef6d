"""Dead letters, as another process sees them. A running server notices the changes."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from sidecar.state import database
from sidecar.state.database import Item, Kind, StateError


class DeadLetters:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def items(self) -> list[Item]:
        return database.select(self._connection, Kind.DEAD, Kind.RESEND)

    def payload(self, item: Item) -> bytes:
        return database.payload_of(self._connection, item.id)

    def resend(self, items: Sequence[Item]) -> None:
        self._change(f"UPDATE items SET kind = '{Kind.RESEND}'", items)

    def delete(self, items: Sequence[Item]) -> None:
        """A dead letter that is being sent again is not deleted, because the server has taken it."""
        self._change("DELETE FROM items", items)

    def _change(self, statement: str, items: Sequence[Item]) -> None:
        with self._connection:
            self._connection.executemany(f"{statement} WHERE id = ? AND kind = ?", [(i.id, Kind.DEAD) for i in items])


@contextlib.contextmanager
def dead_letters(folder: Path) -> Iterator[DeadLetters]:
    if not (folder / database.FILE_NAME).is_file():
        raise StateError(f"{folder} is not a state folder: it has no {database.FILE_NAME}")
    try:
        with contextlib.closing(database.connect(folder)) as connection:
            yield DeadLetters(connection)
    except sqlite3.Error as error:
        raise StateError(f"cannot use {folder / database.FILE_NAME}: {error}") from None
