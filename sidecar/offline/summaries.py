"""Shows the summaries of `condense` to a person: as lines of text, and as the top patterns of a run."""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sidecar.chunk import UNREADABLE, Chunk, Record, both, message_first, raw, rewritten, to_json, unpack
from sidecar.kernel.types import EDITED, RELEASED
from sidecar.times import text_ns

_REMEMBERED, _SAMPLE_LENGTH = 10_000, 400


def split_summary(record: Record) -> tuple[dict[Any, Any], dict[str, Any]] | None:
    """Returns the record's own fields and its `dedup` field, if it is a summary from `condense`."""
    try:
        members = unpack(record.body)
    except UNREADABLE:
        return None
    match members.pop("dedup", None):
        case {"count": int(), "id": str(), "values": list()} as summary:
            return members, summary
    return None


def _text(members: dict[Any, Any]) -> str | None:
    return members["log"] if list(members) == ["log"] and isinstance(members["log"], str) else None


def noted(line: str, summary: dict[str, Any]) -> str:
    note = "; ".join([f"repeated {summary['count']} times", *map(str, summary["values"])])
    return f"{line}  [{note}]" if line.strip() else f"[blank line {note}]"


def as_text(chunk: Chunk) -> Chunk:
    """Writes each summary of a line of text as `LINE  [repeated 299 times; user: 8841 1207 …]`."""

    def rewrite(record: Record) -> Record:
        if not (found := split_summary(record)) or (text := _text(found[0])) is None:
            return record
        end = b"\r\n" if record.source.endswith(b"\r\n") else b"\n"
        return record._replace(source=raw(noted(text, found[1])) + end, flags=record.flags & ~EDITED)

    return rewritten(chunk, EDITED, rewrite)


class TopPatterns:
    """Adds up the counts in each pattern's summaries. An endless input makes it forget the smallest ones."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._samples: dict[str, str] = {}

    def note(self, chunk: Chunk) -> None:
        made = both(chunk.flagged(RELEASED), chunk.flagged(EDITED))
        for members, summary in filter(None, map(split_summary, chunk.take(made).records())):
            self._counts[summary["id"]] += summary["count"]
            if summary["id"] not in self._samples:
                self._samples[summary["id"]] = _sample(members)[:_SAMPLE_LENGTH]
        if len(self._counts) > 2 * _REMEMBERED:
            self._counts = Counter(dict(self._counts.most_common(_REMEMBERED)))
            self._samples = {pattern: self._samples[pattern] for pattern in self._counts}

    def largest(self, most: int) -> Iterator[tuple[int, str]]:
        for pattern in heapq.nlargest(most, self._counts, key=self._counts.__getitem__):
            yield self._counts[pattern], self._samples[pattern]


def _is_time(name: object, value: object) -> bool:
    is_date = isinstance(value, str) and 19 <= len(value) <= 35 and text_ns(raw(value)) is not None
    return is_date or name in ("time", "timestamp", "ts")


def _sample(members: dict[Any, Any]) -> str:
    """A structured record starts with its message and has no times, since only the start of it fits on a line."""
    if (text := _text(members)) is not None:
        return text if text.strip() else "(blank line)"
    rest = {name: value for name, value in members.items() if not _is_time(name, value)}
    try:
        return to_json(message_first(rest)).decode(errors="replace")
    except UNREADABLE:
        return "(a record that JSON cannot show)"
