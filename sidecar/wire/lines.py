"""Records as lines, for people and for files."""

from sidecar.chunk import UNREADABLE, Chunk, Record, fields, iso_time, raw, rewritten, show, sources, to_json, unpack
from sidecar.kernel.types import EDITED, OPAQUE


def write_lines(chunk: Chunk, as_json: bool) -> bytes:
    """A line that no rule edited is as it came. An edited line of text is JSON if it has gained other fields."""

    def rewrite(record: Record) -> Record:
        members = unpack(record.body)
        is_text = not as_json and list(members) == ["log"] and isinstance(members["log"], str)
        end = b"\r\n" if record.source.endswith(b"\r\n") else b"\n"
        return record._replace(source=(raw(members["log"]) if is_text else to_json(members)) + end)

    return sources(rewritten(chunk, EDITED, rewrite))


def describe(record: Record, tenant: str) -> bytes:
    """One line of valid JSON with the record and all that is known about it."""
    try:
        members = None if record.flags & OPAQUE else fields(record)
        time = None if record.time_ns is None else iso_time(record.time_ns)
        tag = record.origin.tag.decode(errors="replace")
        line = to_json({"time": time, "tenant": tenant, "tag": tag, "record": members})
    except UNREADABLE:
        line = to_json({"tenant": tenant, "unreadable": show(record.body, len(record.body))})
    return line.decode(errors="replace").encode() + b"\n"
