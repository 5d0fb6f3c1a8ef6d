"""Loki stores what it can of a request, and then answers 400 with a text about the rest."""

import re
from collections.abc import Callable

from sidecar.chunk import Chunk
from sidecar.times import SECOND, text_ns

PATH = "/otlp/v1/logs"
LATE_NS = 45 * 60 * SECOND  # it refuses a record an hour behind its stream, which may be ten minutes ahead of the clock
_STORED_THE_REST = re.compile(
    rb"total ignored: \d+ out of|entry too far behind|entry out of order|has timestamp too (old|new)"
    rb"|[Mm]ax entry size '\d+' bytes exceeded|label names; limit \d|has label (name|value) too long"
    rb"|has duplicate label name|structured metadata|error parsing labels|missing required labels"
)
_TOTAL = re.compile(rb"total ignored: (\d{1,12}) out of (\d{1,12})")
_OLDEST = re.compile(rb"oldest acceptable timestamp is: ([\d:TZ+-]+)")
_TOO_NEW = re.compile(rb"has timestamp too new: ([\d:TZ+-]+)")
_TOO_LONG = re.compile(rb"[Mm]ax entry size '(\d{1,12})' bytes exceeded")
_MOST_ESCAPED = 6  # Loki writes a body that is a map as JSON, which may take this many bytes for one


def stored_the_rest(explanation: bytes) -> bool:
    return bool(_STORED_THE_REST.search(explanation))


def refused_records(explanation: bytes, records: int) -> Callable[[Chunk], bytes] | None:
    """A function that finds all the refused records, and perhaps a few more. None if the text is not enough for that.

    Loki's first check lists every complaint. Its second lists ten, of one stream, and hides those of the first.
    """
    if total := _TOTAL.search(explanation):
        is_complete = int(total[2]) == records and int(total[1]) == len(_OLDEST.findall(explanation))
    else:
        known = (_OLDEST, _TOO_NEW, _TOO_LONG)
        is_complete = all(any(each.search(complaint) for each in known) for complaint in explanation.split(b"; "))
    oldest = [text_ns(text) for text in _OLDEST.findall(explanation)]
    too_new = [text_ns(text) for text in _TOO_NEW.findall(explanation)]
    if not is_complete or None in oldest + too_new:
        return None
    earliest_ns = max(filter(None, oldest), default=-(2**63)) + SECOND  # the text has whole seconds
    latest_ns = min(filter(None, too_new), default=2**63)
    longest = min(map(int, _TOO_LONG.findall(explanation)), default=2**63) // _MOST_ESCAPED

    def refused(chunk: Chunk) -> bytes:
        return bytes(
            record.time_ns is None or not earliest_ns <= record.time_ns < latest_ns or len(record.body) > longest
            for record in chunk.records()
        )

    return refused
