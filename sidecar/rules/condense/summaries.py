"""The `dedup` field of a summary."""

import functools

from sidecar.chunk import SECOND, Chunk, pack
from sidecar.kernel.types import SUMMARY_BYTES, Summary
from sidecar.times import rfc3339

_MOST_VALUE_BYTES = 600


def _short_id(pattern_id: int) -> str:
    return f"{pattern_id >> 16:012x}"


@functools.lru_cache(maxsize=1024)  # the summaries that leave together have times from the same few minutes
def _second(seconds: int) -> str:
    return rfc3339(seconds * SECOND, "seconds").removesuffix("Z")


def _time(time_ns: int) -> str:
    return f"{_second(time_ns // SECOND)}.{time_ns // 1_000_000 % 1000:03}Z"


def _values(summary: Summary) -> list[str]:
    """Such as `user: 8841 1207 …`. Spaces part the examples, so that a full-text search finds each of them.

    They take no more bytes than the summary has saved.
    """
    room, listed = min(summary.saved_bytes - SUMMARY_BYTES, _MOST_VALUE_BYTES), []
    for label, examples, more in summary.values:
        text = b" ".join([label + b":"] * bool(label) + examples + ["…".encode()] * more)
        if len(text) + 3 <= room and (decoded := text.decode(errors="replace")) not in listed:
            room -= len(text) + 3
            listed.append(decoded)
    return listed


def with_summaries(chunk: Chunk, summaries: list[Summary]) -> Chunk:
    if not summaries:
        return chunk
    fields: list[bytes | None] = [None] * len(chunk)
    for summary in summaries:
        first, last = _time(summary.first_ns), _time(summary.last_ns)
        field = {"count": summary.repeats, "first": first, "last": last, "id": _short_id(summary.id)}
        fields[summary.place] = pack(field | {"values": _values(summary)})
    return chunk.write((b"dedup",), fields)[0]
