"""Dividing a budget so that the largest users give way first."""

from collections.abc import Iterable


def fair_share(sizes: Iterable[int], budget: int) -> int:
    """The highest cap that brings the sum of `sizes` within `budget`. For 1, 5 and 20 within 12, it is 6."""
    ascending = sorted(sizes)
    for index, size in enumerate(ascending):
        share = budget // (len(ascending) - index)
        if size > share:
            return share
        budget -= size
    return budget + (ascending[-1] if ascending else 0)
