"""Fair shares."""

from collections.abc import Iterable


def water_level(sizes: Iterable[int], budget: int) -> int:
    """The highest cap that brings the sum of `sizes` within `budget`. The largest give way; the rest are untouched."""
    ascending = sorted(sizes)
    for index, size in enumerate(ascending):
        share = budget // (len(ascending) - index)
        if size > share:
            return share
        budget -= size
    return budget + (ascending[-1] if ascending else 0)
