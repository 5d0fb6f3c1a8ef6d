"""Leaves out the copies that retries made. A copy has the same chunk and position as its original.

`join` may have made a longer event of a later try's lines. That is no copy, since it has lines that the first lacks.
"""

import contextlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sidecar.state.retained import row_groups
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.manifests import File
from sidecar.state.retained.places import Place
from sidecar.times import SECOND

_REMEMBERED_BYTES, _CHUNK_BYTES = 64 << 20, 250  # the second is CPython's own overhead
_COLUMNS = ["_batch", "_position", "text"]
_RETRY_NS = 60 * SECOND  # a record with no time of its own gets a later one at each try


class Copies:
    """It takes one partition's rows in order of time, so it need remember only the latest chunks."""

    def __init__(self, place: Place, earlier: Iterable[File], opened: contextlib.ExitStack) -> None:
        """`earlier` are the partition's files from other runs, since a retry may come in a later hour."""
        self.count = self._size_bytes = 0
        # For each chunk and position, one more than the length of the longest text so far.
        self._seen: OrderedDict[bytes, array[int]] = OrderedDict()
        self._earlier: list[tuple[tuple[int, int], row_groups.Group]] = []
        for file in earlier:
            # If it has expired or is damaged, the copy may be all that is left.
            with contextlib.suppress(FileNotFoundError, Unreadable):
                groups = row_groups.groups(opened.enter_context(place.open(file.key, file.size_bytes)))
                self._earlier += [(span, group) for group in groups if (span := group.span_ns())]
        self._earlier.sort(key=lambda pair: pair[0], reverse=True)

    def without(self, table: Any) -> Any:
        first_us, last_us = (each.value for each in pc.min_max(table["time"]).values())
        while self._earlier and self._earlier[-1][0][0] <= last_us * 1000 + _RETRY_NS:
            (_, last_ns), group = self._earlier.pop()
            if last_ns >= first_us * 1000 - _RETRY_NS:
                with contextlib.suppress(pa.ArrowException, OSError):
                    self._note(*map(group.column, _COLUMNS))
        is_new = self._note(*table.select(_COLUMNS).columns)
        self.count += is_new.count(False)
        return table if all(is_new) else table.filter(pa.array(is_new))

    def _note(self, batches: Any, positions: Any, texts: Any) -> list[bool]:
        """Returns whether each row is new."""
        while self._size_bytes > _REMEMBERED_BYTES:
            _, oldest = self._seen.popitem(last=False)
            self._size_bytes -= _CHUNK_BYTES + len(oldest) * oldest.itemsize
        is_new, lengths = [], pc.binary_length(texts).fill_null(0)
        for batch, position, length in zip(*(each.to_pylist() for each in (batches, positions, lengths)), strict=True):
            if position is None:
                is_new.append(True)
                continue
            if (seen := self._seen.get(chunk := batch.partition(b" ")[2])) is None:
                seen = self._seen[chunk] = array("I")
                self._size_bytes += _CHUNK_BYTES
            if (missing := position + 1 - len(seen)) > 0:
                seen.frombytes(bytes(missing * seen.itemsize))
                self._size_bytes += missing * seen.itemsize
            is_new.append(length >= seen[position])
            seen[position] = max(seen[position], length + 1)
        return is_new
