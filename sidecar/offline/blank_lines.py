"""Makes records of blank lines of text, for the rules that follow stack traces. Their flag exempts them from the rest.

The kernel reads a blank line as opaque, so that it passes every rule. But a Go panic has blank lines inside it.
"""

from sidecar.chunk import Chunk, Record, both, inverted, pack_text, rewritten, unpack
from sidecar.kernel.types import BLANK, EDITED, OPAQUE, RELEASED

SEEN_BY = ("join", "condense")


def _body(line: Record) -> bytes:
    return b"\x81\xa3log" + pack_text(line.source[:-1].removesuffix(b"\r"))


def revealed(chunk: Chunk) -> Chunk:
    """Makes each blank line a record like any other line of text."""
    if 1 not in (opaque := chunk.flagged(OPAQUE)):
        return chunk
    records = [
        record._replace(body=_body(record), flags=BLANK) if record.source.isspace() else record
        for record in chunk.take(opaque).records()
    ]
    return Chunk.merge([chunk.take(inverted(opaque)), Chunk(records)])


def in_order(chunk: Chunk) -> Chunk:
    """A blank line that was held, and then skipped a rule, goes back before the line that released it."""
    if 1 not in both(chunk.flagged(BLANK), chunk.flagged(RELEASED)):
        return chunk
    released = chunk.flagged(RELEASED)
    return Chunk.merge([chunk.take(released), chunk.take(inverted(released))])


def unedited(chunk: Chunk) -> Chunk:
    """A blank line leaves as it came, unless it has become a summary or the start of an event."""

    def restored(record: Record) -> Record:
        members = unpack(record.body)
        if "dedup" in members or members.get("log") != unpack(_body(record))["log"]:
            return record
        return record._replace(body=_body(record), flags=record.flags & ~EDITED)

    return rewritten(chunk, BLANK, restored) if 1 in both(chunk.flagged(BLANK), chunk.flagged(EDITED)) else chunk
