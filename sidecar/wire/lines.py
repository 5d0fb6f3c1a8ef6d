"""Writes records as lines of text or JSON."""

import re

from sidecar.chunk import UNREADABLE, Chunk, Record, fields, raw, rewritten, show, sources, to_json, unpack
from sidecar.kernel.types import EDITED, OPAQUE
from sidecar.times import iso_time

_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # JSON allows these, but a terminal obeys them


def write_lines(chunk: Chunk, as_json: bool) -> bytes:
    """Unedited lines are written as they arrived. A line of text becomes JSON if a rule has added fields to it."""

    def rewrite(record: Record) -> Record:
        members = unpack(record.body)
        is_text = not as_json and list(members) == ["log"] and isinstance(members["log"], str)
        end = b"\r\n" if record.source.endswith(b"\r\n") else b"\n"
        return record._replace(source=(raw(members["log"]) if is_text else to_json(members)) + end)

    return sources(rewritten(chunk, EDITED, rewrite))


def describe(record: Record, tenant: str, summary_id: int | None = None, signal: object = None) -> bytes:
    """Returns one line of JSON with the record, its time, its tenant and its tag. A metric or trace is a `signal`."""
    try:
        time = None if record.time_ns is None else iso_time(record.time_ns)
        line: dict[str, object] = {"time": time, "tenant": tenant, "tag": record.origin.tag.decode(errors="replace")}
        if summary_id is not None:
            line["id"] = f"{summary_id:012x}"
        line["record"] = None if record.flags & OPAQUE else fields(record)
        if signal is not None:
            line["signal"] = signal
        text = to_json(line)
    except UNREADABLE:
        text = to_json({"tenant": tenant, "unreadable": show(record.body, len(record.body))})
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.decode(errors="replace")).encode() + b"\n"
