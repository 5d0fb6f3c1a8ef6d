"""The usual values of one quantity, such as a route's latency, and whether a new one is far from them."""

import heapq
import struct
from collections import Counter

from sidecar.kernel.types import DURATION, PERCENTAGE

ENOUGH_VALUES, FEW_VALUES = 50, 8
FAR, FAR_FROM_MEDIAN = 4, 16  # times the 98th percentile; and for a duration above that, times the median
MOST_VALUES = 1 << 16  # then the counts are halved, so that old values fade
PATIENT_MINUTES, YOUNG_MINUTES = 60, 15  # for this long, a run of unusual values does not become the usual
MOST_LONGEST, LONGEST_MINUTES = 10, 10


def is_new_minute(minute: int, present: int) -> bool:
    """A record that is a little late counts in the present minute."""
    return not present - 2 <= minute <= present


def bucket_of(value: float) -> int:
    """There are four buckets for each power of two: a float's exponent, and two bits of its fraction."""
    return int.from_bytes(struct.pack(">d", value)) >> 50 if value > 0 else 0


def _top_of(bucket: int) -> float:
    return float(struct.unpack(">d", (bucket + 1 << 50).to_bytes(8))[0]) if bucket else 0.0


class Longest:
    """The longest durations of the present period."""

    def __init__(self) -> None:
        self._durations = [0.0] * MOST_LONGEST  # a heap
        self._period = 0

    def admits(self, duration: float, minute: int) -> bool:
        if not self._period - 1 <= (period := minute // LONGEST_MINUTES) <= self._period:
            self._durations, self._period = [0.0] * MOST_LONGEST, period
        return heapq.heappushpop(self._durations, duration) < duration


class Scale:
    def __init__(self) -> None:
        self.counts = Counter[int]()  # by bucket
        self.total = 0
        self._zeros = self._negatives = 0
        self._median = self._high = self._last = 0.0
        self._rises = 0  # values that were above the one before, as nearly all of a counter's are
        self._doubted = Counter[int]()  # this minute's high values, which are learned if it proves to be a calm one
        self._minute = self._lines = self._unusual = 0
        self._calm_minutes = self._bad_minutes = 0
        self._was_bad = False

    @property
    def size_bytes(self) -> int:
        return 700 + 100 * (len(self.counts) + len(self._doubted))  # what CPython takes

    def is_unusual(self, value: float, measure: int, minute: int) -> bool:
        """It also learns the value."""
        if is_new_minute(minute, self._minute):
            self._end_minute()
            self._minute = minute
        self._lines += 1
        last, self._last = self._last, value
        if self.total < ENOUGH_VALUES:
            is_unusual = measure == DURATION and self.total >= FEW_VALUES and value > FAR_FROM_MEDIAN * self._high > 0
        elif value <= 0:
            is_unusual = measure != DURATION and 1000 * (self._negatives if value else self._zeros) <= self.total
        elif 4 * self._rises > 3 * self.total and measure != PERCENTAGE and value <= FAR * last:
            is_unusual = False
        else:
            is_unusual = self._is_high(value, measure)
            self._unusual += is_unusual
            if is_unusual or (value > self._high and (self._was_bad or self._unusual >= 3)):
                self._doubted[bucket_of(value)] += 1
                return is_unusual
        self._rises += value > last
        self._zeros += value == 0
        self._negatives += value < 0
        self.counts[bucket_of(value)] += 1
        self.total += 1
        if self.total <= ENOUGH_VALUES or self.total % 16 == 0:
            self._update()
        return is_unusual

    def _is_high(self, value: float, measure: int) -> bool:
        if measure == PERCENTAGE and value >= 90 and self._high <= 80:
            return True
        if measure == DURATION and value > self._high and value >= FAR_FROM_MEDIAN * self._median > 0:
            return True
        return value > FAR * (self._high or 1)

    def _end_minute(self) -> None:
        self._was_bad = 20 * self._unusual >= self._lines > 0
        if self._was_bad:
            self._bad_minutes += 1
        else:
            self._calm_minutes += 1
            self._bad_minutes = max(self._bad_minutes - 1, 0)
        patience = PATIENT_MINUTES if self._calm_minutes >= 5 else YOUNG_MINUTES
        if self._doubted and (not self._was_bad or self._bad_minutes > patience):
            self.counts += self._doubted
            self.total += self._doubted.total()
            self._update()
        self._doubted = Counter()
        self._lines = self._unusual = 0

    def _update(self) -> None:
        if self.total >= MOST_VALUES:
            self.counts = Counter({bucket: count // 2 for bucket, count in self.counts.items() if count > 1})
            self.total = self.counts.total()
            self._rises //= 2
            self._zeros //= 2
            self._negatives //= 2
        above = 0
        for bucket in sorted(self.counts, reverse=True):
            if 50 * above <= self.total:
                self._high = _top_of(bucket)
            if 2 * above > self.total:
                break
            self._median = _top_of(bucket)
            above += self.counts[bucket]

    def dump(self) -> list[int]:
        return [
            self._zeros,
            self._negatives,
            len(self.counts),
            *(n for pair in sorted(self.counts.items()) for n in pair),
        ]

    def load(self, zeros: int, negatives: int, counts: list[tuple[int, int]]) -> None:
        self._zeros, self._negatives = zeros, negatives
        self.counts = Counter({bucket % 8000: min(count, MOST_VALUES) for bucket, count in counts})
        self.total = self.counts.total()
        self._update()
