"""Cutting a chunk into slices that each take a short time, so that tenants can take turns."""

from collections.abc import Collection, Iterable
from typing import Protocol

from sidecar.chunk import Chunk

MAX_RECORDS, MAX_BYTES = 1024, 512 << 10
FIRST_SCALE = 0.25  # of those limits, until a tenant's rules have been timed
_LEAST_SCALE = 1 / MAX_RECORDS
_TARGET_SECONDS, _LONGEST_SECONDS = 0.01, 0.05
_TENANT_SECONDS = 0.001  # each further tenant has a cost that a smaller slice would only pay more often


class Scaled(Protocol):
    slice_scale: float


def fits(chunk: Chunk, scale: float) -> bool:
    return len(chunk) <= MAX_RECORDS * scale and chunk.size() <= MAX_BYTES * scale


def slice_at(chunk: Chunk, start: int, scale: float = 1) -> Chunk:
    """The records from `start` on that fit `scale` times the limits. It has at least one, if any is left."""
    count = min(max(int(MAX_RECORDS * scale), 1), len(chunk) - start)
    while True:
        piece = chunk if count == len(chunk) else chunk.slice(start, start + count)
        if count <= 1 or (size := piece.size()) <= MAX_BYTES * scale:
            return piece
        count = max(int(count * MAX_BYTES * scale / size), 1)


def slices(chunk: Chunk, scale: float = 1) -> Iterable[Chunk]:
    start = 0
    while start < len(chunk):
        yield (piece := slice_at(chunk, start, scale))
        start += len(piece)


def rescale(owners: Collection[Scaled], piece: Chunk, seconds: float) -> None:
    """Size the next slices of these owners by the time that this one took."""
    scale = max(len(piece) / MAX_RECORDS, piece.size() / MAX_BYTES)
    target = min(_TARGET_SECONDS + _TENANT_SECONDS * (len(owners) - 1), _LONGEST_SECONDS)
    fitting = min(max(scale * target / max(seconds, 1e-9), _LEAST_SCALE), 1)
    is_slow = seconds > target
    for owner in owners:
        if is_slow or fitting > owner.slice_scale:  # a tiny slice is all overhead, and looks slow
            owner.slice_scale = fitting
