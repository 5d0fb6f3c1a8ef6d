"""Counters. Their number is bounded, and they outlive reloads."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sidecar.chunk import SECOND, Chunk, Record, selector
from sidecar.config.names import is_overflow
from sidecar.engine.breakdown import Breakdown
from sidecar.kernel.types import DIGEST_BYTES, DROPPED, HELD, NO_DIGEST
from sidecar.rules.base import Outcome, RuleOptions

_MERGED = selector(DROPPED, HELD)


def metric(name: str, text: str) -> Any:
    """A field that `/metrics` shows. The end of its name there is `name`, and `text` is its help."""
    return field(default=0, metadata={"name": name, "text": text})


@dataclass(slots=True)
class Traffic:
    """Into and out of a tenant's rules, on one listener."""

    received: int = metric("received_records_total", "Records that came in.")
    received_bytes: int = metric("received_bytes_total", "Bytes that came in, without framing or compression.")
    emitted: int = metric("emitted_records_total", "Records that left the rules.")
    emitted_bytes: int = metric("emitted_bytes_total", "Bytes that left the rules.")
    dry_run_emitted_bytes: int = metric("dry_run_emitted_bytes_total", "Bytes that left while a rule was in a dry run.")
    dry_run_forecast_bytes: int = metric("dry_run_forecast_bytes_total", "What would have left in place of those.")

    @property
    def saved_bytes(self) -> int:
        return self.received_bytes - self.emitted_bytes

    @property
    def forecast_saved_bytes(self) -> int:
        """What would have been saved in all, if the dry runs had been live."""
        return self.saved_bytes + self.dry_run_emitted_bytes - self.dry_run_forecast_bytes


class NameCounts:
    """Traffic by tenant name. Names come from records, so those past a cap share the counters of OTHER."""

    OTHER, _RETIRED_NS = "(other)", 86_400 * SECOND

    def __init__(self) -> None:
        self.traffic: dict[str, Traffic] = {}
        self.breakdowns: dict[str, dict[tuple[str, str], Breakdown]] = {}  # by name, and then by entry and rule
        self._capped: set[str] = set()  # the names that count against the cap
        self._retired: dict[str, int] = {}  # those of them that have no state, and since when; the oldest is first

    def counters(self, name: str, most: int | None) -> Traffic:
        """`most` is the cap, or None for a name that the configuration spells out."""
        self._retired.pop(name, None)
        if most is None:
            self._capped.discard(name)
        elif name == self.OTHER or is_overflow(name) or (len(self._capped) >= most and name not in self.traffic):
            name = self.OTHER
        else:
            self._capped.add(name)
        return self.traffic.setdefault(name, Traffic())

    def breakdown(self, name: str, entry: str, rule: str, options: RuleOptions) -> Breakdown:
        """Call `counters` first, which decides whether the name has a place."""
        of_name = self.breakdowns.setdefault(name if name in self.traffic else self.OTHER, {})
        return of_name.setdefault((entry, rule), Breakdown(entry, rule, options))

    def breakdowns_of(self, name: str) -> list[Breakdown]:
        return [each for each in self.breakdowns.get(name, {}).values() if not each.is_empty]

    def keep_breakdowns(self, is_wanted: Callable[[str, str], bool]) -> None:
        """`is_wanted` takes a name and an entry."""
        for name, of_name in self.breakdowns.items():
            self.breakdowns[name] = {key: each for key, each in of_name.items() if is_wanted(name, key[0])}

    def retire(self, name: str, now_ns: int) -> None:
        if name in self._capped:
            self._retired[name] = now_ns

    def forget_retired(self, now_ns: int, most: int) -> None:
        """Once the cap is reached, the names that have been gone for a day give up their places."""
        if len(self._capped) >= most:
            for name in [name for name, since_ns in self._retired.items() if now_ns - since_ns > self._RETIRED_NS]:
                del self._retired[name], self.traffic[name]
                self._capped.remove(name)
                self.breakdowns.pop(name, None)


class Samples:
    """A few pairs of records that a dry run would have merged. It looks at a few records of each chunk."""

    MOST, _LOOKED_AT, _REMEMBERED = 5, 16, 256

    def __init__(self) -> None:
        self.pairs: dict[bytes, tuple[str, str]] = {}
        self._firsts: dict[bytes, str] = {}

    def note(self, chunk: Chunk, outcome: Outcome, show: Callable[[Record], str]) -> None:
        if len(self.pairs) >= self.MOST or not outcome.digests:
            return
        merged = outcome.verdicts.translate(_MERGED)
        indexes = itertools.islice(itertools.compress(itertools.count(), merged), self._LOOKED_AT)
        for index in sorted({*indexes, *range(min(len(chunk), self._LOOKED_AT))}):
            digest = outcome.digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
            if digest == NO_DIGEST or digest in self.pairs or len(self.pairs) >= self.MOST:
                continue
            earliest = outcome.digests.find(digest) // DIGEST_BYTES
            first = self._firsts.get(digest) or (show(chunk.record(earliest)) if earliest < index else None)
            if first and merged[index]:
                self.pairs[digest] = first, show(chunk.record(index))
            elif len(self._firsts) < self._REMEMBERED:
                self._firsts.setdefault(digest, show(chunk.record(index)))
            elif merged[index]:
                del self._firsts[next(iter(self._firsts))]
                self._firsts[digest] = show(chunk.record(index))


@dataclass(slots=True)
class RuleCounters:
    """One rule's work: received = kept + suppressed + absorbed. In a dry run, what it would have done."""

    dry_run: bool = False
    received: int = metric("received_records_total", "Records that reached the rule: kept + suppressed + absorbed.")
    suppressed: int = metric("suppressed_records_total", "Records that the rule dropped as repeats.")
    absorbed: int = metric("absorbed_records_total", "Records that the rule took in, to release later.")
    released: int = metric("released_records_total", "Aggregates and summaries that the rule made.")
    received_bytes: int = metric("received_bytes_total", "Bytes that reached the rule.")
    suppressed_bytes: int = metric("suppressed_bytes_total", "Bytes that the rule dropped as repeats.")
    absorbed_bytes: int = metric("absorbed_bytes_total", "Bytes that the rule took in, to release later.")
    released_bytes: int = metric("released_bytes_total", "Bytes of the aggregates and summaries that the rule made.")
    removed_bytes: int = metric("removed_bytes_total", "Bytes of the fields that the rule removed.")
    missing: int = metric("missing_fields_total", "Records that passed because they lack a field that the rule needs.")
    errors: int = metric("errors_total", "Values that the rule could not handle.")
    incomplete_requests: int = metric(
        "incomplete_requests_total", "Failed or slow requests that may lack lines, for want of room."
    )
    evictions: int = metric("evictions_total", "Keys forgotten, and batches released early, for want of room.")


@dataclass(slots=True)
class RuleStats(RuleCounters):
    samples: Samples = field(default_factory=Samples)
    sent_bytes: Counter[str] = field(default_factory=Counter)  # by reason, for a `condense` rule

    @property
    def kept(self) -> int:
        return self.received - self.suppressed - self.absorbed

    @property
    def kept_bytes(self) -> int:
        return self.received_bytes - self.suppressed_bytes - self.absorbed_bytes

    @property
    def saved_bytes(self) -> int:
        return self.suppressed_bytes + self.absorbed_bytes + self.removed_bytes - self.released_bytes
