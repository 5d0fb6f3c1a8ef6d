"""What `condense` goes by, besides a line's text, to tell whether it continues an event."""

from sidecar.kernel.conventions import PART_BYTES
from sidecar.kernel.python.condense.line import Line
from sidecar.kernel.python.condense.windows import Event
from sidecar.kernel.python.values import paths
from sidecar.kernel.types import Action, CondenseSpec, Record
from sidecar.times import SECOND

MOST_WRITERS = 16  # of one source, whose lines interleave
MOST_DOUBTFUL = 50  # lines in a row
_AT_ONCE_NS, _SOON_NS = 2 * SECOND // 1000, SECOND // 4
_LONGEST_BURST = 8  # when more events than this have about the same time, times say nothing


def is_at_once(earlier_ns: int | None, written_ns: int | None) -> bool:
    return earlier_ns is not None and written_ns is not None and abs(written_ns - earlier_ns) <= _AT_ONCE_NS


def is_blank_of(event: Event, line: Line) -> bool:
    """Whether a line with no text may be part of the event. Some loggers say everything in other fields."""
    has_text = not event.is_blank or event.lines > 1
    return has_text and line.is_severe in (None, event.is_severe) and not line.has_failed


def may_guess(action: int, event: Event, line: Line, written_ns: int | None, burst: int) -> bool:
    """Whether the time and the severity of a line, whose text could be anything, let it be part of the event."""
    is_coarse = written_ns is not None and written_ns % SECOND == 0
    if action == Action.NEAR:
        times_tell = not is_coarse and burst < _LONGEST_BURST
        return line.is_severe is None and times_tell and is_at_once(event.written_ns, written_ns)
    gap_ns = 0 if event.written_ns is None or written_ns is None else abs(written_ns - event.written_ns)
    return line.is_severe in (None, event.is_severe) and gap_ns <= (SECOND if is_coarse else _SOON_NS)


def is_unfinished(spec: CondenseSpec, record: Record, message: bytes, text: bytes) -> bool:
    """Whether the next record has more of this line. `text` is the message without its prefix.

    Docker's own files mark a part only by its size, and CRI's by the end of its prefix.
    """
    if len(message) == PART_BYTES and not message.endswith(b"\n"):
        return True
    return message.rstrip(b"\r\n").removesuffix(text).endswith(b" P ") or any(
        paths.read(record, path) == value and not 0 < longest < len(message) for path, value, longest in spec.part_marks
    )
