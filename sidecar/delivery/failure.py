"""Why a next hop did not acknowledge a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from sidecar.chunk import Chunk


class Fault(Enum):
    UNREACHABLE = "unreachable"  # transport, authentication or overload, so the batch is not to blame
    THROTTLED = "throttled"  # a rate limit, which may be one that a batch of this size never fits
    TOO_LARGE = "too large"
    DROPPED = "dropped"  # the next hop failed without saying why, so the batch may be to blame
    REFUSED = "refused"  # it says that the content is wrong
    PARTLY_REFUSED = "partly refused"  # it kept what it could, so nothing is sent again


@dataclass(eq=False)
class Failure(Exception):
    fault: Fault
    cause: str  # it is logged, and kept with a dead letter
    retry_after_seconds: float = 0  # how long the next hop asked us to wait
    refused: Callable[[Chunk], bytes] | None = None  # the mask of the refused records, if the answer tells them apart

    def __str__(self) -> str:
        return self.cause
