"""What a relay knows about its next hop, whichever tenant found it out."""

from sidecar.times import SECOND
from sidecar.wire.bridge import Bridge

_LEAST_BYTES = 1024
_GROWTH = 1.125  # for each large batch that it takes, so a limit that stays costs one try in seven


class NextHop:
    def __init__(self, max_bytes: int, bridge: Bridge | None = None) -> None:
        self.max_bytes = max_bytes  # `to.max_size`
        self.bridge = bridge  # if it speaks another protocol
        self.late_ns: int | None = None  # it may refuse records of this age, without saying which
        self.batch_bytes = max_bytes  # the largest batch that is expected to work
        self.reachable = True  # the last attempt to connect succeeded
        self.acknowledged = 0
        self.retries = 0
        self._latency_ns = SECOND // 2

    @property
    def deadline_ns(self) -> int:
        """A batch that has waited this long is overdue."""
        return max(4 * self._latency_ns, SECOND)

    def tag(self, tag: bytes) -> bytes:
        """The tag of the batch in which records with this tag leave."""
        return self.bridge.tag(tag) if self.bridge else tag

    def took(self, size_bytes: int, latency_ns: int) -> None:
        self.acknowledged += 1
        self.reachable = True
        self._latency_ns += (latency_ns - self._latency_ns) // 4
        if size_bytes > self.batch_bytes // 4:
            self.batch_bytes = min(int(self.batch_bytes * _GROWTH), self.max_bytes)

    def found_too_large(self, size_bytes: int, is_sure: bool) -> None:
        """A rate limit may be about one tenant, whose small batch must not make everyone's small at a stroke."""
        least_bytes = _LEAST_BYTES if is_sure else max(self.batch_bytes // 4, _LEAST_BYTES)
        self.batch_bytes = min(self.batch_bytes, max(size_bytes // 2, least_bytes))
