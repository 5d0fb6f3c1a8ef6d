"""Lines of text, and lines of JSON."""

import io

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.json_text import from_json
from sidecar.kernel.types import OPAQUE, Bounds, Origin, Record


def read_lines(data: bytes, as_json: bool, tag: bytes, bounds: Bounds) -> Chunk:
    """A record for each line, whose position is the line's index. Its source always ends with a newline.

    Text reads as `{log: line}`, and a blank line is opaque. Under `as_json` a blank line is left out, and one that is
    not a JSON object within `bounds.depth` is opaque.
    """
    records, origin = [], Origin(tag)
    for index, ended in enumerate(io.BytesIO(data)):
        line = ended.removesuffix(b"\n")
        blank = not line.strip(b" \t\r")
        if as_json and blank:
            continue
        if as_json:
            body = from_json(line, bounds.depth)
        else:
            body = b"" if blank else b"\x81\xa3log" + walk.pack_text(line.removesuffix(b"\r"))
        records.append(Record(body, None, line + b"\n", origin, index, 0 if body else OPAQUE))
    return Chunk(records)
