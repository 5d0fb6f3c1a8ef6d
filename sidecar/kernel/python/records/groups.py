"""Links the records of a chunk that have equal digests, so that a rule can skip some and take others together."""

from collections.abc import Sequence

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.types import DIGEST_BYTES


class Groups:
    """Only `run` uses times and items. A record's time is `now_ns` if it has none, or without `record_clock`."""

    def __init__(
        self,
        chunk: Chunk,
        digests: bytes,
        now_ns: int = 0,
        record_clock: bool = True,
        items: Sequence[bytes | None] | None = None,
    ) -> None:
        count = len(chunk)
        self._items = [b""] * count if items is None else items
        if not count == len(digests) // DIGEST_BYTES == len(self._items):
            raise ValueError(f"expected an item for each of {count} records")
        self._times = [time_ns if record_clock and time_ns is not None else now_ns for time_ns in chunk.times()]
        self._following, self._firsts = [count] * count, bytearray(count)
        latest: dict[bytes, int] = {}
        for index in range(count):
            if (digest := digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]) in latest:
                self._following[latest[digest]] = index
            else:
                self._firsts[index] = 1
            latest[digest] = index

    def firsts(self) -> bytes:
        """The mask of the first record of each group."""
        return bytes(self._firsts)

    def following(self) -> list[int]:
        """For each record, the index of the next one in its group, or the number of records if it is the last."""
        return list(self._following)

    def ahead(self, mask: bytes, within: int) -> bytes:
        """The mask of records for which the next one in their group is in `mask`, and at most `within` places later."""
        pairs = enumerate(self._following)
        return bytes(later - index <= within and later < len(mask) and mask[later] != 0 for index, later in pairs)

    def run(
        self, start: int, stop: int, most: int, max_bytes: int, window: tuple[int, int], timeout: tuple[int, int]
    ) -> list[int]:
        """The indexes of `start` and of the next records in its group, up to the first that would break a limit.

        A run ends before the index `stop`, and before a record whose item is None. It has at most `most` records, and
        their items have at most `max_bytes` together. `window` is a time, and how far from it a record's time may be.
        `timeout` is the same, but its time moves to each record's in turn. A distance of zero is no limit.
        """
        (opened_ns, window_ns), (last_ns, timeout_ns) = window, timeout
        indexes: list[int] = []
        index, max_bytes = start, max(max_bytes, 0)
        while index < min(stop, len(self._following)) and len(indexes) < most:
            item, time_ns = self._items[index], self._times[index]
            if item is None or len(item) > max_bytes:
                break
            if 0 < window_ns < abs(time_ns - opened_ns) or 0 < timeout_ns < abs(time_ns - last_ns):
                break
            indexes.append(index)
            max_bytes -= len(item)
            last_ns, index = time_ns, self._following[index]
        return indexes
