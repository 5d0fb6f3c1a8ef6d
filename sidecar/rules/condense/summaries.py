"""The `dedup` field of a summary."""

from sidecar.chunk import Chunk, pack
from sidecar.kernel.types import SUMMARY_BYTES, Summary
from sidecar.times import rfc3339

_MOST_VALUE_BYTES = 600


def short_id(pattern_id: int) -> str:
    return f"{pattern_id >> 16:012x}"


def _values(summary: Summary) -> list[str]:
    """Such as `user: 8841 1207 …`. Spaces part the examples, so that a full-text search finds each of them.

    They take no more bytes than the summary has saved.
    """
    room, listed = min(summary.saved_bytes - SUMMARY_BYTES, _MOST_VALUE_BYTES), []
    for label, examples, more in summary.values:
        text = b" ".join([label + b":"] * bool(label) + examples + ["…".encode()] * more)
        if len(text) + 3 <= room and text.decode(errors="replace") not in listed:
            room -= len(text) + 3
            listed.append(text.decode(errors="replace"))
    return listed


def with_summaries(chunk: Chunk, summaries: list[Summary]) -> Chunk:
    fields: list[bytes | None] = [None] * len(chunk)
    for summary in summaries:
        first, last = (rfc3339(time_ns, "milliseconds") for time_ns in (summary.first_ns, summary.last_ns))
        field = {"count": summary.repeats, "first": first, "last": last, "id": short_id(summary.id)}
        fields[summary.place] = pack(field | {"values": _values(summary)})
    return chunk.write((b"dedup",), fields)[0] if summaries else chunk
