"""Which servers may have records that never reached the bucket.

A server that has retained anything uploads a segment in each `upload_every`, even an empty one, and marks its last.
The times in each one's name start no later than the one before it ended, so a query that lists one lists the next.
"""

from collections.abc import Iterable

from sidecar.state.retained.segments import HOUR_NS, Segment, stamp, stamp_ns
from sidecar.times import LATEST_NS, SECOND, rfc3339

LOOK_BACK_NS = HOUR_NS  # a server that fell silent longer than this before a query's times is taken to be gone
_MOST_NAMED = 10

Latest = dict[str, tuple[str, bool]]
"""For each start of a server, the stamp up to which it has uploaded everything, and whether it has stopped there."""


def latest(segments: Iterable[Segment]) -> Latest:
    return combined({each.server: (each.closed, each.is_last)} for each in segments if each.closed)


def combined(parts: Iterable[Latest]) -> Latest:
    found: Latest = {}
    for part in parts:
        for server, (closed, has_stopped) in part.items():
            _add(found, server, closed, has_stopped)
    return found


def note(found: Latest, segment: Segment) -> None:
    """Whoever reads a server's journal has all that the server holds."""
    if segment.server:
        _add(found, segment.server, segment.closed or stamp(LATEST_NS), segment.is_last)


def _add(found: Latest, server: str, closed: str, has_stopped: bool) -> None:
    earlier, had_stopped = found.get(server, ("", False))
    found[server] = max(closed, earlier), has_stopped or had_stopped


def described(found: Latest, since_ns: int, until_ns: int, now_ns: int, upload_ns: int) -> tuple[list[str], str]:
    """A sentence for each server whose uploads have broken off, and one about those whose next upload is yet to come.

    `found` must have all the uploads from `LOOK_BACK_NS` before these times to their end.
    """
    patience_ns = 2 * upload_ns + 30 * SECOND
    running = sorted((stamp_ns(closed), server) for server, (closed, stopped) in found.items() if not stopped)
    behind = [(closed_ns, server) for closed_ns, server in running if since_ns - LOOK_BACK_NS <= closed_ns < until_ns]
    silent = [each for each in behind if each[0] < now_ns - patience_ns]
    sentences = [
        f"records may be missing, because {server.rpartition('_')[0]} has uploaded nothing "
        f"since {rfc3339(closed_ns, 'seconds')} and did not say that it was stopping"
        for closed_ns, server in silent[:_MOST_NAMED]
    ]
    if len(silent) > _MOST_NAMED:
        sentences.append(f"the same goes for {len(silent) - _MOST_NAMED:,} more servers")
    recent = min((closed_ns for closed_ns, _ in behind if now_ns - patience_ns <= closed_ns <= now_ns), default=None)
    if recent is None:
        return sentences, ""
    return sentences, f"Records from after {rfc3339(recent, 'seconds')} may not have reached the bucket yet."
