"""Reads the records to explain, from arguments or from standard input, as `run` would read a file."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sidecar import kernel
from sidecar.chunk import Record
from sidecar.errors import SidecarError
from sidecar.kernel.types import Bounds
from sidecar.offline.formats import Decoder
from sidecar.offline.source import Source

MOST_RECORDS, MOST_BYTES = 1000, 4 << 20
_TOO_MUCH = f"explain takes at most {MOST_RECORDS:,} records and {MOST_BYTES >> 20} MiB; for more, use sidecar run"
_MISFIT = "it does not fit its format, or passes limits.depth, so it is read as a line of text"


class Given(NamedTuple):
    record: Record
    tenant: str | None  # a line from `tap` or `recall` names one
    warning: str = ""


def read_records(arguments: Sequence[bytes], as_text: bool, tag: bytes, bounds: Bounds) -> list[Given]:
    inputs: dict[str, Iterator[bytes]] = {f"argument {n}": iter([text]) for n, text in enumerate(arguments, 1)}
    if not inputs:
        inputs["stdin"] = Source("-").blocks()
    records, size_bytes = [], 0
    for name, blocks in inputs.items():
        for tenant, chunk in Decoder("text" if as_text else None, tag, bounds).chunks(name, blocks):
            for record in chunk.records():
                if record.body:
                    records.append(Given(record._replace(position=0), tenant))
                elif line := kernel.read_lines(record.source, False, tag, bounds).record(0).body:
                    records.append(Given(Record(line, None, record.source, record.origin), tenant, _MISFIT))
            size_bytes += chunk.size()
            if len(records) > MOST_RECORDS or size_bytes > MOST_BYTES:
                raise SidecarError(_TOO_MUCH)
    if not records:
        raise SidecarError("there is no record to explain; give one as an argument, or on standard input")
    return records
