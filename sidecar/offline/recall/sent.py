"""Remembers how far a `recall --send` got, so that the same command goes on from there after a failure."""

import contextlib
import time
from pathlib import Path

import msgspec
import xxhash

from sidecar.offline.recall.events import Found
from sidecar.offline.recall.search import Query
from sidecar.state.retained.segments import make_folder, private

_KEPT_SECONDS = 86_400  # after this, `--since 2h` means another incident


class _Saved(msgspec.Struct):
    query: Query  # with the times that `2h` meant at the first try
    sent: dict[str, int]  # by segment: how many of its records have been dealt with


class SentRecords:
    def __init__(self, root: Path | None, command: object, query: Query) -> None:
        """`command` is what the user typed. The progress is kept in `root`, if there is one."""
        self._path = root and root / f".send-{xxhash.xxh3_128_hexdigest(repr(command).encode())}"
        self._saved = fresh = _Saved(query, {})
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if self._path and time.time() - self._path.stat().st_mtime < _KEPT_SECONDS:
                self._saved = msgspec.msgpack.decode(self._path.read_bytes(), type=_Saved)
        self.query, self.is_resumed = self._saved.query, self._saved is not fresh
        self.is_saved = True

    def lacks(self, found: Found) -> bool:
        return found.end > self._saved.sent.get(found.segment, 0)

    def add(self, delivered: list[Found]) -> None:
        self._saved.sent |= {found.segment: found.end for found in delivered}
        self.is_saved = False
        if self._path:
            with contextlib.suppress(OSError):
                make_folder(self._path.parent)
                with open(draft := self._path.with_suffix(".tmp"), "wb", opener=private) as file:
                    file.write(msgspec.msgpack.encode(self._saved))
                draft.rename(self._path)
                self.is_saved = True

    def discard(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()
