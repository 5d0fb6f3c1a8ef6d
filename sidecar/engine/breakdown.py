"""What a filter such as `condense` has left of one tenant name's bytes, by reason and by source."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from sidecar.chunk import SECOND, Chunk, Origin, Record, selector
from sidecar.kernel.types import Reason
from sidecar.rules.base import Cause, RuleOptions
from sidecar.rules.edits import Edits
from sidecar.rules.stateful import Filter

REASONS = [reason.name.lower() for reason in Reason]
OTHER, UNNAMED = "(other)", "(unnamed)"

_MOST_SOURCES = 64  # past this, the smaller half become OTHER
_JUDGED_BYTES = 8 << 10  # any source saves little of its first few lines
_FIRST = selector(Reason.FIRST)
_SAMPLE_RECORDS, _SAMPLE_BYTES, _LARGEST_BYTES = 256, 128 << 10, 8 << 10
_DRAW_RECORDS, _DRAW_COST = 96, 3  # the most that one chunk gives, and what a draw costs on top, in records
_SPACING, _TICK_NS = 200, SECOND // 100  # a full sample takes one more record for this many records or ticks
_FEWEST_TRIED, _MOST_TRIED = 12, 48  # records, in a diagnosis
_CAUSE_NS = 60 * SECOND  # how long a diagnosis stands

FindCause = Callable[[RuleOptions, list[Record], bool], Cause]


class SourceBytes(msgspec.Struct, omit_defaults=True):
    """The numbers of several servers add up."""

    received_bytes: int = 0
    sent_bytes: dict[str, int] = {}  # by the names in REASONS
    cause: Cause | None = None

    @property
    def left_bytes(self) -> int:
        return sum(self.sent_bytes.values())

    @property
    def main_reason(self) -> str:
        return max(self.sent_bytes, key=self.sent_bytes.__getitem__, default="")

    @property
    def saves_little(self) -> bool:
        return self.received_bytes >= _JUDGED_BYTES and self.left_bytes > self.received_bytes / 3

    def add(self, received_bytes: int, sent_bytes: Iterable[tuple[str, int]]) -> None:
        self.received_bytes += received_bytes
        for reason, size_bytes in sent_bytes:
            if size_bytes:
                self.sent_bytes[reason] = self.sent_bytes.get(reason, 0) + size_bytes


def summed(parts: Iterable[SourceBytes]) -> SourceBytes:
    total = SourceBytes()
    for part in parts:
        total.add(part.received_bytes, part.sent_bytes.items())
        total.cause = total.cause or part.cause
    return total


class BreakdownReport(msgspec.Struct):
    entry: str  # under `tenants`
    rule: str
    dry_run: bool
    total: SourceBytes
    sources: dict[str, SourceBytes] = {}  # their names and causes come from records


class _Sampled(NamedTuple):
    source: str
    record: Record
    is_edited: bool


def _source_name(name: bytes) -> str:
    return name.decode(errors="replace") or UNNAMED


class Breakdown:
    """It lasts while its entry's rules stay the same, so it has nothing that a newer edit would hide."""

    def __init__(self, entry: str, rule: str, options: RuleOptions) -> None:
        self._entry, self._rule, self._options = entry, rule, options
        self._sources: dict[str, SourceBytes] = {}
        self._sample: deque[_Sampled] = deque()  # of the records that passed as the first of their pattern
        self._sample_bytes = 0
        self._spent = -_SAMPLE_RECORDS * _SPACING  # of the records and ticks that pay for draws
        self._records = 0
        self._causes: dict[str, tuple[Cause, int, int]] = {}  # each with its time, and the size of its sample

    @property
    def is_empty(self) -> bool:
        return not self._sources

    def add(self, name: bytes, received_bytes: int, sent_bytes: list[int]) -> None:
        sources = self._sources
        sources.setdefault(_source_name(name), SourceBytes()).add(received_bytes, zip(REASONS, sent_bytes, strict=True))
        if len(sources) > _MOST_SOURCES:
            smallest = sorted(sources, key=lambda each: sources[each].left_bytes)[: _MOST_SOURCES // 2]
            sources[OTHER] = summed([sources.pop(each) for each in {*smallest, OTHER} if each in sources])
            self._causes = {each: cause for each, cause in self._causes.items() if each in sources}

    def sample(self, fed: Chunk, reasons: bytes, rule: Filter, edits: Edits, now_ns: int) -> None:
        """Call it for a chunk with a first line. It seldom does any work."""
        self._records += len(reasons)
        earned = self._records + now_ns // _TICK_NS
        if earned - self._spent < (_DRAW_COST + 1) * _SPACING:
            return
        self._spent = max(self._spent, earned - _SAMPLE_RECORDS * _SPACING)
        firsts = fed.take(reasons.translate(_FIRST))
        count = min(len(firsts), _DRAW_RECORDS, (earned - self._spent) // _SPACING - _DRAW_COST)
        self._spent += (count + _DRAW_COST) * _SPACING
        # Neighbours, since an even step could keep missing a source that takes turns with others.
        drawn = firsts.slice(len(firsts) - count, len(firsts))
        for name, before, after in zip(
            rule.source_names(drawn), drawn.records(), edits.apply(drawn).records(), strict=True
        ):
            record = Record(after.body, origin=Origin(after.origin.tag, after.origin.context))
            if record.memory_bytes <= _LARGEST_BYTES:
                self._sample.append(_Sampled(_source_name(name), record, after != before))
                self._sample_bytes += record.memory_bytes
        while len(self._sample) > _SAMPLE_RECORDS or self._sample_bytes > _SAMPLE_BYTES:
            self._sample_bytes -= self._sample.popleft().record.memory_bytes

    def diagnose(self, find_cause: FindCause, now_ns: int, has_time: Callable[[], bool] = lambda: True) -> None:
        """Find a cause for each source that saves little because of its first lines, starting with the largest."""
        for name, source in sorted(self._sources.items(), key=lambda item: -item[1].left_bytes):
            if not (source.saves_little and source.main_reason == "first"):
                self._causes.pop(name, None)
                continue
            sample = self._sample_of(name)
            _, found_ns, records = self._causes.get(name, (None, 0, 0))
            is_due = now_ns - found_ns >= _CAUSE_NS or len(sample) >= 2 * records
            if is_due and len(sample) >= _FEWEST_TRIED and has_time():
                were_edited = any(each.is_edited for each in sample)
                cause = find_cause(self._options, [each.record for each in sample], were_edited)
                self._causes[name] = cause, now_ns, len(sample)

    def report(self, with_sources: bool) -> BreakdownReport:
        report = BreakdownReport(self._entry, self._rule, self._options.dry_run, summed(self._sources.values()))
        if with_sources:
            for name, source in self._sources.items():
                cause = self._causes[name][0] if name in self._causes else None
                report.sources[name] = SourceBytes(source.received_bytes, dict(source.sent_bytes), cause)
        return report

    def _sample_of(self, name: str) -> list[_Sampled]:
        """OTHER has the sources that were folded into it, and UNNAMED those that the rule forgot for want of room."""
        if name in (OTHER, UNNAMED):
            found = [each for each in self._sample if each.source == name or each.source not in self._sources]
        else:
            found = [each for each in self._sample if each.source == name]
        return found[-_MOST_TRIED:]
