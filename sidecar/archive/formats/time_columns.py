"""Converts a whole column of times with Arrow, as a fast path for `TimeReader`."""

from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.archive.formats.base import Ints
from sidecar.times import OUT_OF_RANGE, BadTime, TimeReader

# The spellings that Arrow reads as `TimeReader` does, in years whose nanoseconds cannot overflow.
_LOCAL = r"^(1[7-9]|2[01])\d\d-\d\d-\d\d[T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_FORMS = ((_LOCAL + r"(Z|[+-]([01]\d|2[0-3]):?[0-5]\d)$", "UTC"), (_LOCAL + "$", None))


def read_column(reader: TimeReader, column: Any) -> Ints | None:
    """Returns what `reader.read` would for each value, or None if the values must be read one by one."""
    kind = column.type
    if column.null_count or not len(column):
        return None
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        if (times := _cast(column, getattr(kind, "tz", None))) is None:
            raise BadTime(OUT_OF_RANGE)
        return times
    if pa.types.is_integer(kind) and not reader.pattern:
        return _scale(reader, column)
    if kind in (pa.string(), pa.large_string()) and not reader.pattern:
        for form, zone in _FORMS:
            if pc.all(pc.match_substring_regex(column, form)).as_py():
                return _cast(column, zone)
    return None


def _cast(column: Any, zone: str | None) -> Ints | None:
    try:
        times: Ints = column.cast(pa.timestamp("ns", zone)).view(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return times


def _scale(reader: TimeReader, column: Any) -> Ints | None:
    """If both ends of the column are good times in one unit, so is all that lies between them."""
    ends = [end.as_py() for end in pc.min_max(column).values()]
    try:
        unit_ns = reader.unit_ns(ends[0])
        if any(reader.read(end) != end * unit_ns for end in ends):
            return None
    except BadTime:
        return None
    return cast(Ints, column.to_numpy().astype(np.int64) * unit_ns)
