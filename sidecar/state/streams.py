"""A stream is a series of items that grows a little at a time. Its newest bytes wait in a log, until a commit.

The log is written and never synced. That takes microseconds, and what is written survives the death of the process.
"""

import os
import secrets
import struct
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import xxhash

from sidecar import log
from sidecar.state.database import LOG_NAMES, Item, Kind

_FRAME = struct.Struct("<IIQ")  # the sizes of a head and of the data after it, and the checksum of both
_HEAD = msgspec.msgpack.Decoder(tuple[int, str, bytes, bytes])  # the item's id, listener, tenant and label


@dataclass(slots=True, eq=False)
class Stream:
    listener: str
    tenant: str
    label: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    items: list[Item] = field(default_factory=list)  # oldest first
    tail: bytearray = field(default_factory=bytearray)  # what is not yet in an item
    tail_id: int = 0  # of the item that it will be
    head: bytes = b""  # of the tail's frames in the log
    size_bytes: int = 0  # of its items and its tail
    unlogged: int = 0  # appends that the log lacks, and that are not yet committed

    def begin_tail(self, item_id: int) -> None:
        tenant = self.tenant.encode(errors="backslashreplace")
        self.tail_id, self.head = item_id, msgspec.msgpack.encode((item_id, self.listener, tenant, self.label))

    def note_committed(self) -> None:
        self.unlogged -= 1


class Log:
    """Each item's frames are all in one file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._files: list[Path] = []

    def append(self, head: bytes, data: bytes) -> bool:
        """After a failure, call `end_file`, since nothing after a torn frame is read."""
        body = head + data
        frame = _FRAME.pack(len(head), len(data), xxhash.xxh3_64_intdigest(body)) + body
        try:
            if self._descriptor is None:
                path = self._folder / LOG_NAMES.replace("*", secrets.token_hex(8))
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                self._files.append(path)
            return os.write(self._descriptor, frame) == len(frame)
        except OSError:
            return False

    def end_file(self) -> list[Path]:
        """Returns what may be deleted once all that was appended is committed."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
        files, self._files = self._files, []
        return files

    def read_left(self) -> dict[Item, bytearray]:
        """The items in the files of an earlier run. The next `end_file` returns those files."""
        self._files = list(self._folder.glob(LOG_NAMES))
        found: dict[Item, bytearray] = {}
        for path in self._files:
            content, at = memoryview(path.read_bytes()), 0
            while at + _FRAME.size <= len(content):
                head_bytes, data_bytes, checksum = _FRAME.unpack_from(content, at)
                body = content[at + _FRAME.size :][: head_bytes + data_bytes]
                if xxhash.xxh3_64_intdigest(body) != checksum:
                    break
                item_id, listener, tenant, label = _HEAD.decode(body[:head_bytes])
                item = Item(Kind.COUNTS, listener, tenant.decode(), label, id=item_id)
                found.setdefault(item, bytearray()).extend(body[head_bytes:])
                at += _FRAME.size + len(body)
            if lost := len(content) - at:
                log.warning("a log of counts is damaged or cut short, and its end is skipped", file=path, bytes=lost)
        return found
