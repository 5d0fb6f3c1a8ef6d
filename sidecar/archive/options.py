"""The options of one run of `sidecar archive`."""

import hashlib
import os
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from sidecar.options.paths import TargetPath, listed
from sidecar.times import SECOND, TimeReader


class Field:
    """A field of a log record, named by a path as in the rules."""

    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        self._path = TargetPath.parse(text)
        self.steps = [step.decode() if isinstance(step, bytes) else step for step in self._path.steps]

    def __str__(self) -> str:
        return str(self._path)

    def of(self, record: object) -> object:
        """The field's value in a decoded JSON record, or None."""
        for step in self.steps:
            if isinstance(record, dict):
                record = record.get(step)
            elif isinstance(record, list) and isinstance(step, int) and step < len(record):
                record = record[step]
            else:
                return None
        return record


def parse_fields(text: str) -> tuple[Field, ...]:
    return tuple(map(Field, listed(text) or [text]))


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def owns(self, folder: str) -> bool:
        """Only the name decides, so machines agree even when they list the archive at different moments."""
        digest = hashlib.blake2b(os.fsencode(folder), digest_size=8).digest()
        return int.from_bytes(digest) % self.count == self.index


@dataclass(frozen=True)
class LogOptions:
    glob: tuple[str, ...]
    time_field: Field
    fields: tuple[Field, ...] = ()
    time_reader: TimeReader = field(default_factory=TimeReader)


@dataclass(frozen=True)
class Options:
    root: Path
    logs: LogOptions | None = None  # None means the sample layout
    rotate_secs: int = 300
    dry_run: bool = False
    shard: Shard = Shard()
    keep_layout: bool = False
    assume_closed: bool = False
    recent_from: date = field(default_factory=lambda: datetime.now(UTC).date() - timedelta(days=1))

    @property
    def window_ns(self) -> int:
        return max(self.rotate_secs, 1) * SECOND
