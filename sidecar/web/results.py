"""The events that one search found, in order of time, in a temporary file."""

import bisect
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from sidecar.offline.recall.order import Row
from sidecar.options.values import Duration

_MOST_BARS = 60
_STEPS = ["1ms", "10ms", "100ms", "1s", "5s", "15s", "1m", "5m", "15m", "1h", "3h", "12h", "1d", "7d", "30d", "3650d"]
_CHUNK_BYTES = 256 << 10


class Bar(NamedTuple):
    since_ns: int
    until_ns: int  # inclusive
    events: int


class Results:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - a download may outlast its search's place in the cache
        weakref.finalize(self, self._file.close)
        self._starts, self.times = array("q", [0]), array("q")
        self.records = 0

    def __len__(self) -> int:
        return len(self.times)

    @property
    def size_bytes(self) -> int:
        return self._starts[-1]

    def add(self, row: Row) -> None:
        self._starts.append(self.size_bytes + self._file.write(b"".join(row.lines)))
        self.times.append(row.time_ns)
        self.records += len(row.lines)

    def finish(self) -> None:
        self._file.flush()

    def event(self, index: int, most_bytes: int) -> tuple[bytes, bool]:
        """Its JSON lines, and whether they are cut short."""
        start, end = self._starts[index : index + 2]
        return os.pread(self._file.fileno(), min(end - start, most_bytes), start), end - start > most_bytes

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size_bytes, _CHUNK_BYTES):
            yield os.pread(self._file.fileno(), _CHUNK_BYTES, start)

    def histogram(self) -> tuple[str, list[Bar]]:
        """The width of a bar, and the bars. There must be an event."""
        first_ns, last_ns = self.times[0], self.times[-1]
        step = next((each for each in _STEPS if (last_ns - first_ns) // Duration.parse(each) < _MOST_BARS), _STEPS[-1])
        step_ns, bars = Duration.parse(step), []
        for start_ns in range(first_ns - first_ns % step_ns, last_ns + 1, step_ns):
            events = bisect.bisect_left(self.times, start_ns + step_ns) - bisect.bisect_left(self.times, start_ns)
            bars.append(Bar(start_ns, start_ns + step_ns - 1, events))
        return step, bars
