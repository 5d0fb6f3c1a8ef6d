"""The repeats of one pattern since its last summary, and that summary."""

from dataclasses import dataclass, field

import msgpack

from sidecar.kernel.python.condense.hashes import mix
from sidecar.kernel.python.condense.profiles import Variable
from sidecar.kernel.python.condense.scale import bucket_of
from sidecar.kernel.python.condense.words import NUMBER
from sidecar.kernel.types import PLAIN, Record
from sidecar.times import rfc3339

SUMMARY_BYTES = 110  # about what the field adds to a record, without its values
MOST_VALUE_BYTES, LONGEST_VALUE, LONGEST_LABEL = 600, 80, 32
MOST_LISTS, MOST_STRATA = 16, 16
_RECORD_BYTES, _VALUE_BYTES = 300, 200  # what CPython takes
_MORE = "…".encode()


def held_bytes(records: list[Record]) -> int:
    total = 0
    for record in records:
        total += _RECORD_BYTES + record.memory_bytes
    return total


def stratum_of(duration: float | None) -> int:
    return bucket_of(duration or 0) // 2


def listable(variables: list[Variable]) -> list[Variable]:
    """Those that a summary may list: no ids, and nothing that a later rule hides."""
    return [
        each
        for each in variables
        if not (each.token.is_id or each.token.is_hidden or (each.is_open and each.token.quantity is None))
        and len(each.token.text) <= LONGEST_VALUE
    ]


@dataclass(slots=True)
class _Values:
    """What one position has had: the extremes of a quantity, or else the most frequent texts."""

    label: bytes
    extremes: list[tuple[float, bytes]] = field(default_factory=list)
    is_counter: bool = True  # each value has been a larger whole number than the last, so it is an id
    counts: dict[bytes, int] = field(default_factory=dict)
    least_count: int = 1  # of a text that is listed
    has_more: bool = False

    def add(self, variable: Variable, most: int) -> None:
        token = variable.token
        if token.quantity is not None:
            own = token.quantity, token.text
            low, high = self.extremes or (own, own)
            self.is_counter &= token.measure == PLAIN and token.text.isdigit() and (own is high or own[0] > high[0])
            self.extremes = [own if own[0] < low[0] else low, own if own[0] > high[0] else high]
        elif token.text in self.counts or len(self.counts) < 4 * most:
            self.counts[token.text] = self.counts.get(token.text, 0) + 1
            if token.kind == NUMBER or token.text != token.spelling:  # it may be an id, unless it repeats
                self.least_count = 2
        else:
            self.counts = {text: count - 1 for text, count in self.counts.items() if count > 1}
            self.least_count, self.has_more = 2, True

    def listed(self, most: int) -> list[bytes]:
        if self.extremes:
            (low, low_text), (high, high_text) = self.extremes
            return [low_text, _MORE, high_text] if low < high and not self.is_counter else []
        ranked = sorted(self.counts, key=lambda text: -self.counts[text])
        texts = [text for text in ranked if self.counts[text] >= self.least_count][:most]
        if texts and (self.has_more or len(texts) < len(ranked)):
            texts.append(_MORE)
        return texts if len(texts) > 1 else []


@dataclass(slots=True)
class _Stratum:
    count: int
    sample: list[Record]


@dataclass(slots=True)
class Repeats:
    """An event is one record, or the records of one trace.

    It keeps a sample for each range of latency. Successive summaries then draw from the ranges in turn, which is as
    fair as a blind draw, and gives much steadier percentiles.
    """

    count: int = 0
    stored: int = 0  # the count of the last summary that was made for the state folder
    first_ns: int = 0
    last_ns: int = 0
    events_bytes: int = 0
    largest_bytes: int = 0
    originals: list[Record] | None = field(default_factory=list)  # every event, until a summary would be smaller
    strata: dict[int, _Stratum] = field(default_factory=dict)
    values: dict[int, _Values] = field(default_factory=dict)  # by position
    samples_bytes: int = 0
    values_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return held_bytes(self.originals or []) + self.samples_bytes + self.values_bytes

    def add(self, event: list[Record], span_ns: tuple[int, int], stratum: int, seed: int) -> None:
        self.first_ns = min(self.first_ns, span_ns[0]) if self.count else span_ns[0]
        self.last_ns = max(self.last_ns, span_ns[1]) if self.count else span_ns[1]
        self.count += 1
        size_bytes = sum(len(record.body) for record in event)
        self.events_bytes += size_bytes
        self.largest_bytes = max(self.largest_bytes, size_bytes)
        if self.events_bytes - self.largest_bytes >= SUMMARY_BYTES * len(event):
            self.originals = None
        elif self.originals is not None:
            self.originals += event
        if stratum not in self.strata and len(self.strata) >= MOST_STRATA:
            stratum = min(sorted(self.strata), key=lambda other: abs(other - stratum))
        if (own := self.strata.get(stratum)) is None:
            own = self.strata[stratum] = _Stratum(0, [])
        own.count += 1
        if (mix(seed + self.count) >> 32) % own.count == 0:
            self.samples_bytes += held_bytes(event) - held_bytes(own.sample)
            own.sample = event

    def add_values(self, variables: list[Variable], most: int) -> None:
        for variable in variables:
            if variable.position not in self.values and len(self.values) < MOST_LISTS:
                self.values[variable.position] = _Values(variable.token.label[:LONGEST_LABEL])
            if values := self.values.get(variable.position):
                values.add(variable, most)
        self.values_bytes = _VALUE_BYTES * sum([3 + len(each.counts) for each in self.values.values()])

    def sample(self, draw: int) -> list[Record]:
        """`draw` is spread evenly over 64 bits."""
        rank = draw * self.count >> 64
        for _, stratum in sorted(self.strata.items()):
            if rank < stratum.count:
                return stratum.sample
            rank -= stratum.count
        return []

    def summary(self, pattern_id: int, lines: int, most_values: int, weight: int = 1) -> bytes:
        """The `dedup` field of a record that stands for `weight` lines of each event.

        Its values take at most a quarter of what the summary has saved.
        """
        room = min(((self.events_bytes - self.largest_bytes) // lines - SUMMARY_BYTES) // 4, MOST_VALUE_BYTES)
        listed: list[str] = []
        for values in self.values.values():
            if texts := values.listed(most_values):
                text = b" ".join([values.label + b":", *texts] if values.label else texts)
                if len(text) + 3 <= room and (decoded := text.decode(errors="replace")) not in listed:
                    room -= len(text) + 3
                    listed.append(decoded)
        first, last = rfc3339(self.first_ns, "milliseconds"), rfc3339(self.last_ns, "milliseconds")
        fields = {
            "count": self.count * weight,
            "first": first,
            "last": last,
            "id": f"{pattern_id >> 16:012x}",
            "values": listed,
        }
        return bytes(msgpack.packb(fields))
