"""`deduplicate`: drop the repeats of a key."""

import itertools
import secrets
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated

import msgspec
import xxhash

from sidecar import kernel
from sidecar.chunk import SECOND, Chunk, Record, selector
from sidecar.kernel.types import DIGEST_BYTES, OPENED, KeySpec, TableSpec
from sidecar.options.conditions import Condition
from sidecar.options.fields import FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Count, Duration, Positive, Size, doc
from sidecar.rules.base import NewKeys, Outcome, RuleContext
from sidecar.rules.normalize import Normalize, masks_for
from sidecar.rules.stateful import (
    PART_BYTES,
    PART_RECORDS,
    CountFields,
    Filter,
    Holder,
    Missing,
    OpenCounts,
    Rule,
    Stateful,
    WindowClock,
)

_LATENESS_NS = 30 * SECOND  # how long past its window a key stays, for records that shippers have buffered
_EXPIRED_AT_ONCE = 2000  # keys that hold no record
_KEYS_PER_PART = 32_000
_MAX_DELAY_NS = 15 * 60 * SECOND  # a summary has its first copy's time, and log stores refuse old records
_NO_LIMIT = 2**62
_OPENED = selector(OPENED)
_SAVED_AT_ONCE = 20_000


class Deduplicate(Stateful, frozen=True, kw_only=True, tag="deduplicate"):
    """Keeps the first `limit` records of each key and drops the rest, until the key's entry expires."""

    fields: Annotated[tuple[FieldPath, ...], doc("The fields to compare. By default, the whole record.")] = ()
    ignore: Annotated[tuple[TargetPath, ...], doc("The fields to leave out when comparing whole records.")] = ()
    endpoints: Annotated[
        tuple[tuple[FieldPath, ...], ...],
        doc(
            "Two fields, or two lists of fields, to compare in either order, so that A to B repeats B to A. They are "
            "part of the key, along with any `fields`."
        ),
    ] = ()
    normalize: Normalize = ()
    missing: Missing = "pass"
    limit: Annotated[Positive, doc("How many records of each key to keep, counting the first.")] = 1
    limit_bytes: Annotated[
        Size | None,
        doc("How many bytes of each key to keep. Its first record always passes, and a `limit` of 1 does not apply."),
    ] = None
    every: Annotated[
        Annotated[int, msgspec.Meta(ge=2, le=2**31 - 1)] | None,
        doc("Once a key has reached its limit, keep one record in this many."),
    ] = None
    window: Annotated[Duration | None, doc("A key expires this long after its first record.")] = None
    timeout: Annotated[Duration | None, doc("A key expires this long after its latest record.")] = None
    distance: Annotated[
        Count, doc("A key expires once its latest record is more than this many records back. 0 is no limit.")
    ] = 0
    clock: WindowClock = "record"
    max_count: Annotated[Count, doc("The most keys to remember. 0 is no limit.")] = 0
    max_size: Annotated[Size | None, doc("The most memory that the rule may use.")] = None
    summary: Annotated[
        bool, doc("When a key expires, send its first dropped copy with `dedup: {count, first, last}`.")
    ] = False
    count_field: Annotated[
        TargetPath | None,
        doc(
            "The field for the number of copies dropped since the key last passed. With `interval`, it counts all "
            "copies."
        ),
    ] = None
    interval: Annotated[Duration | None, doc("Hold each key's first record, and send it when the interval ends.")] = (
        None
    )
    first_field: Annotated[TargetPath | None, doc("With `interval`, the field for the first copy's time.")] = None
    last_field: Annotated[TargetPath | None, doc("With `interval`, the field for the last copy's time.")] = None
    shared: Annotated[bool, doc("Share keys with other replicas, through `state.shared`.")] = False

    def __post_init__(self) -> None:
        if self.fields and self.ignore:
            raise ValueError('give "fields" or "ignore", not both')
        if self.endpoints and self.ignore:
            raise ValueError('give "endpoints" or "ignore", not both')
        if self.endpoints and not (len(self.endpoints) == 2 and len(self.endpoints[0]) == len(self.endpoints[1]) > 0):
            raise ValueError(
                '"endpoints" takes two fields, as in [src, dst], or two lists of the same length, as in '
                "[[src, src_port], [dst, dst_port]]"
            )
        if both := next((path for end in self.endpoints for path in end if path in self.fields), None):
            raise ValueError(
                f'"{both}" is in "endpoints", so leave it out of "fields", where its direction would count'
            )
        if self.limit_bytes == 0:
            raise ValueError('"limit_bytes" must be more than 0')
        if (self.limit_bytes or self.every) and (self.interval or self.shared):
            raise ValueError('"limit_bytes" and "every" do not go with interval or shared')
        if self.summary and self.count_field:
            raise ValueError('"summary" and "count_field" would report the same copies twice; choose one')
        if self.interval and (self.window or self.timeout or self.distance or self.summary or self.limit > 1):
            raise ValueError('"interval" does not go with window, timeout, distance, limit or summary')
        if (self.first_field or self.last_field) and not self.interval:
            raise ValueError('"first_field" and "last_field" need "interval"')
        if self.shared and (self.limit > 1 or not self.window or self.timeout or self.distance):
            raise ValueError('"shared" needs a "window" and "limit" 1, with no timeout or distance')
        _ = self.keyer

    @property
    def holds(self) -> bool:
        return self.interval is not None

    @property
    def counts(self) -> bool:
        return bool(self.summary or self.count_field or self.interval)

    @property
    def carries_counts(self) -> bool:
        """Whether a key's count waits for its next record that passes."""
        return bool(self.count_field and not self.interval)

    @property
    def count_fields(self) -> CountFields:
        if self.summary:
            return CountFields()
        spec = self.table_spec
        return CountFields(spec.count_path, spec.first_path, spec.last_path, "seconds")

    @cached_property
    def stands_for_others(self) -> Condition | None:
        return Condition(field=self.count_field, gt=1 if self.interval else 0) if self.count_field else None

    @property
    def has_ids(self) -> bool:
        return self.summary

    @property
    def shares(self) -> bool:
        return self.shared

    @property
    def window_clock(self) -> WindowClock | None:
        return self.clock if self.window or self.timeout or self.interval else None

    @cached_property
    def keyer(self) -> kernel.Keyer:
        ends = tuple(itertools.chain(*self.endpoints))
        fields, ignore = (tuple(path.steps for path in paths) for paths in (self.fields + ends, self.ignore))
        missing = "pass" if self.missing == "error" else self.missing
        spec = KeySpec(fields, ignore, missing, endpoint_fields=len(ends) // 2)
        return kernel.Keyer(spec, masks_for(self.normalize))

    @cached_property
    def table_spec(self) -> TableSpec:
        life_ns = min((life for life in (self.window, self.timeout) if life), default=0)
        if life_ns and self.clock == "record":
            life_ns += _LATENESS_NS
        return TableSpec(
            limit=_NO_LIMIT if self.limit_bytes and self.limit == 1 else self.limit,
            limit_bytes=int(self.limit_bytes or 0),
            every=self.every or 0,
            distance=self.distance,
            window_ns=int(self.window or 0),
            timeout_ns=int(self.timeout or 0),
            interval_ns=int(self.interval or 0),
            retain_ns=life_ns,
            max_delay_ns=_MAX_DELAY_NS,
            record_clock=self.clock == "record",
            max_count=self.max_count,
            summary=self.summary,
            count_path=self.count_field.steps if self.count_field else None,
            first_path=self.first_field.steps if self.first_field else None,
            last_path=self.last_field.steps if self.last_field else None,
        )

    def uses(self) -> Iterator[FieldUse]:
        yield from key_uses("fields", self.fields)
        yield from key_uses("endpoints", itertools.chain(*self.endpoints))

    def start(self, owner: str) -> Rule:
        return _Deduplicator(self, owner)


class _Deduplicator(Filter, Holder):
    """It holds records only with `interval`."""

    def __init__(self, options: Deduplicate, owner: str) -> None:
        self.options = options
        self._prefix = f"{owner}:{options.identity}"  # of its keys in the shared store
        self.seed = xxhash.xxh3_64_intdigest(self._prefix.encode()) if options.shared else secrets.randbits(64)
        self._table = kernel.Table(options.table_spec)
        self._errors = 0

    @property
    def size_bytes(self) -> int:
        return self._table.size_bytes

    @property
    def keys(self) -> int:
        return len(self._table)

    @property
    def held(self) -> int:
        return self._table.held

    @property
    def evictions(self) -> int:
        return self._table.evictions

    def use_ids(self, wanted: bool) -> None:
        self._table.with_ids = wanted

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        options, table = self.options, self._table
        digests, missing = options.keyer.digest(chunk, self.seed)
        max_bytes = min(options.max_size or context.max_bytes, context.max_bytes)
        kept, verdicts = table.admit(
            chunk, digests, context.now_ns, max_bytes, context.remote_keys if options.shared else None
        )
        errors, self._errors = table.errors - self._errors, table.errors
        if options.missing == "error":
            errors += missing
        new_keys = self._new_keys(chunk, digests, verdicts, context.now_ns) if options.shared else None
        condition = options.stands_for_others if options.carries_counts else None
        carrying = kept.take(condition.test(kept)) if condition else None
        return Outcome(kept, verdicts, digests, missing, errors, new_keys=new_keys, carrying=carrying)

    def _new_keys(self, chunk: Chunk, digests: bytes, verdicts: bytes, now_ns: int) -> NewKeys | None:
        by_record = self.options.clock == "record"
        keys = [
            (
                digests[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES],
                time_ns if by_record and time_ns is not None else now_ns,
            )
            for at, time_ns in itertools.compress(enumerate(chunk.times()), verdicts.translate(_OPENED))
        ]
        return NewKeys(self._prefix, self.options.window or 0, keys) if keys else None

    def forget(self, chunk: Chunk) -> Chunk:
        """The records may have our `count_field`, and maps made to hold it, which were no part of their keys."""
        path = self.options.count_field.steps if self.options.count_field else ()
        views = [chunk, *(chunk.remove(path[:depth]) for depth in range(len(path), 0, -1))]
        return self._table.forget(b"".join(self.options.keyer.digest(view, self.seed)[0] for view in views))

    def next_due(self) -> int | None:
        return self._table.next_due()

    def expire(self, now_ns: int) -> Chunk:
        return self._table.expire(now_ns, PART_RECORDS if self.held else _EXPIRED_AT_ONCE, PART_BYTES)

    def shrink(self, max_bytes: int) -> Chunk:
        return self._table.shrink(max_bytes)

    def drain(self) -> Iterator[Chunk]:
        # Each call passes over the keys that hold nothing, so with many of them the parts are larger.
        left, scale = self.held, max((self.keys - self.held) // _KEYS_PER_PART, 1)
        while left > 0 and self.held:
            part = self._table.drain(PART_RECORDS * scale, PART_BYTES * scale)
            yield part
            left -= len(part)

    def held_since(self) -> int | None:
        return self._table.oldest() if self.options.interval else None

    @property
    def has_counts(self) -> bool:
        return bool(self.keys if self.options.carries_counts else self.held)

    def open_counts(self) -> Iterator[OpenCounts]:
        parts = min(self.size_bytes // PART_BYTES + 1, 256)
        return (self._table.open_counts(part, parts) for part in range(parts))

    def changed_counts(self, is_whole: bool) -> OpenCounts:
        return self._table.changed_counts(is_whole)

    def restore_count(self, seed: int, key: bytes, count: int, now_ns: int) -> None:
        if not self.keys:
            self.seed = seed
        if self.seed == seed:
            self._table.load_count(key, count, now_ns)

    def top(self, count: int) -> list[tuple[int, Record]]:
        return self._table.top(count)

    def shared_keys(self, chunk: Chunk, now_ns: int) -> tuple[str, list[bytes]] | None:
        if not self.options.shared:
            return None
        return self._prefix, self._table.unknown(chunk, self.options.keyer.digest(chunk, self.seed)[0], now_ns)

    def snapshot(self) -> Iterator[bytes]:
        while page := self._table.dump(_SAVED_AT_ONCE):
            yield self.seed.to_bytes(8) + page

    def restore(self, page: bytes, now_ns: int) -> None:
        self.seed = int.from_bytes(page[:8])
        self._table.load(page[8:], now_ns)
