"""What `condense` keeps for each source: its latest events, its allowances, and a tally of what it has sent on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sidecar.kernel.python.condense.scale import Longest, Scale, is_new_minute
from sidecar.kernel.python.condense.summaries import held_bytes
from sidecar.kernel.python.condense.windows import Event
from sidecar.kernel.python.values import paths, walk
from sidecar.kernel.types import Path, Reason, Record

LONGEST_NAME = 100


def name_of(record: Record, names: Sequence[Path], hidden: Sequence[bytes]) -> bytes:
    for path in names:
        value = None if any(step in hidden for step in path) else paths.read(record, path)
        if value and (name := walk.text(value)):
            return name[:LONGEST_NAME]
    return record.origin.tag[:LONGEST_NAME]


@dataclass(slots=True)
class Source:
    name: bytes | None = None
    received_bytes: int = 0
    sent_bytes: list[int] = field(default_factory=lambda: [0] * len(Reason))
    touched_ns: int = 0
    # One for each writer, the latest last. Each is counted only when it ends, because the next line may continue it.
    events: list[Event] = field(default_factory=list)
    written_ns: int | None = None  # the own time of its latest line
    burst: int = 0  # how many events in a row have begun at about the time of the line before them
    minute: int = 0
    passed: list[int] = field(default_factory=lambda: [0] * len(Reason))  # events in that minute
    durations: Scale = field(default_factory=Scale)  # for patterns that are too new to have their own
    longest: Longest = field(default_factory=Longest)  # of those that are unusual for the source

    @property
    def size_bytes(self) -> int:
        """What CPython takes."""
        total = 1300 + self.durations.size_bytes
        for event in self.events:
            total += held_bytes(event.held) + 400 * len(event.variables) + len(event.writer) + 600
        return total

    def turn_to(self, writer: bytes) -> Event | None:
        """The event that this writer may continue, which becomes the latest. A line may name it only in part."""
        for index in reversed(range(len(self.events))):
            if self.events[index].writer.startswith(writer):
                self.events.append(self.events.pop(index))
                return self.events[-1]
        return None

    def allows(self, reason: Reason, most: int, minute: int) -> bool:
        """Use some of an allowance."""
        if is_new_minute(minute, self.minute):
            self.minute, self.passed = minute, [0] * len(Reason)
        if self.passed[reason] >= most:
            return False
        self.passed[reason] += 1
        return True
