"""`aggregate`: turn many records into one."""

import heapq
import itertools
import secrets
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from sidecar import kernel
from sidecar.chunk import (
    EMPTY,
    UNREADABLE,
    Chunk,
    Record,
    array_header,
    both,
    pack,
    pack_text,
    selector,
    to_json,
    unpack,
    write_flat,
)
from sidecar.kernel.types import COUNT, DIGEST_BYTES, EDITED, HELD, KEPT, NO_DIGEST, RELEASED, KeySpec, Path
from sidecar.options.conditions import Condition
from sidecar.options.fields import FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Count, Duration, Positive, Size, doc
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.edits import Edits
from sidecar.rules.merge import GROWING, LISTING, MOST_GROWTH, Merged, Strategy
from sidecar.rules.stateful import (
    PART_BYTES,
    PART_RECORDS,
    CountFields,
    Holder,
    Missing,
    OpenCounts,
    Rule,
    Stateful,
    WindowClock,
)

_GROUP_BYTES, _TIMEOUT_BYTES = 800, 150  # CPython's own overhead
_KEPT, _EMPTY_MAP = selector(KEPT), pack({})
_MAX_SEPARATOR = 256  # it is written for every record, and `max_size` does not count it
_MAX_RUN = 256  # records; `merge` may take only the first few, and then the rest were listed for nothing
_RUN_PAUSE = 16  # records that a batch takes one by one after a run that took none


class Aggregate(Stateful, frozen=True, kw_only=True, tag="aggregate"):
    """Holds records in groups, and emits one for each batch: joined text, an array, a count or a merged record."""

    fields: Annotated[tuple[FieldPath, ...], doc("The fields to group by. Each tag has its own groups.")] = ()
    missing: Missing = "pass"
    value: Annotated[FieldPath | None, doc("The field to collect. By default, the whole record.")] = None
    target: Annotated[TargetPath | None, doc("The field for the collected items.")] = None
    separator: Annotated[str | None, doc("Join the items with this text. By default, they form an array.")] = None
    count_field: Annotated[TargetPath | None, doc("The field for the number of items.")] = None
    keep: Annotated[tuple[TargetPath, ...], doc("The fields to copy from the batch's first record.")] = ()
    merge: Annotated[
        dict[str, Strategy] | Literal["last"] | None,
        doc(
            "Merge the batch into one record, with these strategies by field. `{}` uses the default strategies. "
            "`last` sends the batch's last record whole."
        ),
    ] = None
    merge_default: Annotated[
        Strategy | None,
        doc("The strategy for the fields that `merge` does not name. By default, they keep their first value."),
    ] = None
    wrong_type: Annotated[
        Literal["skip", "pass"],
        doc("If `merge` cannot combine a value, `skip` leaves the value out, and `pass` lets its record through."),
    ] = "skip"
    window: Annotated[
        Duration | None,
        doc("Send a batch this long after its first item. The default is 10s, unless `timeout` is set."),
    ] = None
    timeout: Annotated[Duration | None, doc("Send a batch this long after its latest item.")] = None
    clock: WindowClock = "record"
    max_count: Annotated[
        Count, doc("The most items in a batch. 0 means 1,000 if `target` is set, and otherwise no limit.")
    ] = 0
    max_size: Annotated[Size | None, doc("The most bytes in a batch. By default 10KB, or 1MB with `merge`.")] = None
    max_groups: Annotated[Positive, doc("The most open groups. Beyond it, the oldest batch is sent early.")] = 10_000

    def __post_init__(self) -> None:
        if self.merge is not None and (self.target or self.value or self.keep):
            raise ValueError('"merge" makes the whole record, so it does not go with target, value or keep')
        if self.merge_default and self.by_field is None:
            raise ValueError('"merge_default" needs "merge" to be a map of strategies, which may be {}')
        if self.merge is None and not (self.target or self.count_field):
            raise ValueError('give "target", "count_field" or "merge"')
        if self.by_field is None and self.wrong_type == "pass":
            raise ValueError('"wrong_type" needs "merge" to be a map of strategies')
        if self.separator is not None and not self.target:
            raise ValueError('"separator" needs "target"')
        if len(self.separator or "") > _MAX_SEPARATOR:
            raise ValueError(f'"separator" may have at most {_MAX_SEPARATOR} characters')
        made = [path for path in (self.target, self.count_field) if path]
        for path in [*made, *self.keep]:
            if any(isinstance(step, int) for step in path.steps):
                raise ValueError(f'"{path}" has an index, but the output is a new record with no arrays to index')
            if other := next((other for other in made if other is not path and other.overlaps(path)), None):
                raise ValueError(f'"{path}" and "{other}" would overwrite each other')
        merged = [TargetPath.parse(path) for path in self.by_field or ()]
        for path, other in itertools.combinations([*merged, *made], 2):
            if path.overlaps(other):
                raise ValueError(f'"{path}" and "{other}" would overwrite each other')
        _ = self.strategies

    @property
    def holds(self) -> bool:
        return True

    @property
    def keeps_counts(self) -> bool:
        return self.holds_counts

    @cached_property
    def holds_counts(self) -> bool:
        """A batch that grows with each record would be stored again and again."""
        return not self.target and GROWING.isdisjoint([self.merge_default, *self.strategies.values()])

    @property
    def count_fields(self) -> CountFields:
        return CountFields(self.count_field.steps if self.count_field else None, None, None)

    @cached_property
    def stands_for_others(self) -> Condition | None:
        return Condition(field=self.count_field, gt=1) if self.count_field else None

    @property
    def window_clock(self) -> WindowClock:
        return self.clock

    @cached_property
    def by_field(self) -> dict[str, Strategy] | None:
        """`merge`, if it combines the records field by field."""
        return self.merge if isinstance(self.merge, dict) else None

    @cached_property
    def strategies(self) -> dict[Path, str]:
        """The fields that make a group are the same in all its records, so they are never summed."""
        chosen = {TargetPath.parse(path).steps: strategy for path, strategy in (self.by_field or {}).items()}
        if any(isinstance(step, int) for path in chosen for step in path):
            raise ValueError('"merge" takes an array whole, so its paths have no index')
        return {**{path.steps: "discard" for path in self.fields}, **chosen}

    @cached_property
    def keyer(self) -> kernel.Keyer:
        # With no fields there is still a key to take: the tag, which is part of the origin anyway.
        fields = tuple(path.steps for path in self.fields) or ((None,),)
        return kernel.Keyer(KeySpec(fields, missing="pass" if self.missing == "error" else self.missing, origin=True))

    def hidden_by(self, later: Edits) -> Edits:
        """A value that is collected under another name is not hidden, as one that is copied is not."""
        if self.value and self.target and not later.takes(self.target.steps):
            return later.sparing(self.value.steps)
        return later

    def lists(self, path: Path) -> bool:
        """Whether `merge` may move this named field into an array, where its path no longer finds it."""
        if not isinstance(path[-1], bytes):
            return False
        if self.merge_default in LISTING and any(isinstance(step, int) for step in path):
            return True
        return any(self.strategies.get(path[:length]) in LISTING for length in range(1, len(path)))

    def uses(self) -> Iterator[FieldUse]:
        yield from key_uses("fields", self.fields)
        yield from key_uses("value", [self.value])

    def start(self, owner: str) -> Rule:
        return _Aggregator(self)


@dataclass(slots=True)
class _Batch:
    first: Record  # with `merge: last`, the latest
    rank: int  # when its group was first seen
    opened: int  # on the rule's clock, as `last` is
    last: int
    born: int  # by arrival, as `touched` is
    touched: int
    items: bytearray
    merged: Merged | None
    count: int = 0
    item_bytes: int = 0
    memory_bytes: int = 0
    paused_until: int = 0  # it tries no run before it has this many items
    is_stored: bool = False  # `changed_counts` has given its record


class _Input(NamedTuple):
    """A chunk, with an item for each of its records in each list."""

    chunk: Chunk
    groups: kernel.Groups
    following: list[int]  # as from `groups`, and one more, so that the end follows itself
    texts: list[bytes | None]  # a string's bytes, or else compact JSON; None if the value is missing or unreadable
    items: list[bytes | None]  # the same with `separator`, and otherwise msgpack


def _picked(items: list[Any], indexes: list[int]) -> list[bytes]:
    return [items[index] for index in indexes]


def _json(value: bytes | None) -> bytes | None:
    try:
        return None if value is None else to_json(unpack(value))
    except UNREADABLE:
        return None


def _read(options: Aggregate, chunk: Chunk, digests: bytes, now_ns: int, edits: Edits) -> _Input:
    """Without `target`, nothing is collected, and so each text and item is empty."""
    path = options.value.steps if options.value else ()
    shown = edits.hide(chunk)
    texts: list[bytes | None] = [b""] * len(chunk)
    if options.target:
        texts = kernel.read_texts(shown, path)
        if None in texts:
            texts = [_json(value) if t is None else t for t, value in zip(texts, shown.read(path), strict=True)]
    elif options.value:
        texts = [b"" if is_present else None for is_present in chunk.present(path)]
    items = shown.read(path) if options.target and options.separator is None else texts
    groups = kernel.Groups(chunk, digests, now_ns, options.clock == "record", texts if options.target or path else None)
    return _Input(chunk if options.by_field is None else shown, groups, [*groups.following(), len(chunk)], texts, items)


class _Aggregator(Holder):
    """`_add` takes one record, and defines the behaviour. `_add_run` is a short cut with the same result."""

    def __init__(self, options: Aggregate) -> None:
        self._options = options
        self._seed = secrets.randbits(64)
        self._window_ns = int(options.window or (0 if options.timeout else Duration.parse("10s")))
        self._timeout_ns = int(options.timeout or 0)
        self._max_count = options.max_count or (1000 if options.target else 2**62)
        self._max_size = int(options.max_size or (10_000 if options.merge is None else 1_000_000))
        self._separator = None if options.separator is None else options.separator.encode()
        steps = options.target.steps if options.target else ()
        self._way = b"".join(b"\x81" + pack_text(step) for step in steps if isinstance(step, bytes))  # to `target`
        self._by_age: OrderedDict[bytes, _Batch] = OrderedDict()
        self._by_last_item: OrderedDict[bytes, _Batch] = OrderedDict()  # only under `timeout`
        self._ranks = itertools.count()
        self._done: list[tuple[_Batch, int]] = []  # closed, each with the position it leaves at
        self._size_bytes = self._held = self._evictions = 0
        self._errors = 0  # in the chunk at hand
        self._edits = Edits()  # for the items
        self._changed: set[bytes] | None = None  # it notes no keys until it is first asked for them

    @property
    def size_bytes(self) -> int:
        return self._size_bytes

    @property
    def keys(self) -> int:
        return len(self._by_age)

    @property
    def held(self) -> int:
        return self._held

    @property
    def evictions(self) -> int:
        return self._evictions

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        options = self._options
        self._errors = 0
        digests, missing = options.keyer.digest(chunk, self._seed)
        verdicts = self._add_all(_read(options, chunk, digests, context.now_ns, self._edits), digests, context)
        if KEPT not in verdicts:
            return Outcome(Chunk.merge([self._emit()]), verdicts, digests, 0, self._errors)
        passed = chunk.take(verdicts.translate(_KEPT))
        errors = self._errors + missing if options.missing == "error" else self._errors
        if options.value:
            starts = itertools.compress(range(0, len(digests), DIGEST_BYTES), verdicts.translate(_KEPT))
            has_key = bytes(digests[at : at + DIGEST_BYTES] != NO_DIGEST for at in starts)
            missing = both(has_key, passed.present(options.value.steps)).count(0)
        errors += len(passed) - missing
        return Outcome(Chunk.merge([self._emit(), passed]), verdicts, digests, missing, errors)

    def hide(self, edits: Edits) -> None:
        """A path that names a field of each item would not find it in the batch."""
        if self._options.target:
            self._edits = edits.sparing(self._options.value.steps if self._options.value else ())
        else:
            self._edits = edits.only(self._options.lists)

    def _add_all(self, given: _Input, digests: bytes, context: RuleContext) -> bytes:
        """Returns the verdicts. Records go in order, but a group may run ahead while its batch only grows."""
        chunk, groups, following, texts, items = given
        todo = bytearray(groups.firsts() + b"\0")  # the next record of each group
        size, count = len(chunk), todo.count(1)
        most_growth, index = 0, -1
        record = chunk.records().__getitem__ if count * 3 > size else chunk.record  # quicker if most are taken alone
        verdicts, latest = bytearray([HELD]) * size, dict[bytes, int]()
        stop = 0  # no record before this index evicts a batch
        while 0 <= (index := todo.find(1, index + 1)) < size:
            key = digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
            third = following[following[index]]  # a shorter run saves no time
            if stop <= index and third < size:
                most_growth = most_growth or self._most_growth(chunk)
                stop = min(index + self._safe_records(count, most_growth, context.max_bytes), size)
            if third < stop and (run := self._add_run(key, given, index, stop, context.now_ns)):
                latest[key], todo[following[run[-1]]] = run[-1], 1
                continue
            if key != NO_DIGEST and self._add(key, record(index), texts[index], items[index], context):
                latest[key] = index
            else:
                verdicts[index] = KEPT
            todo[following[index]] = 1
        if self._changed is not None:
            self._changed.update(latest)
        if self._timeout_ns:
            for key in sorted((key for key in latest if key in self._by_last_item), key=latest.__getitem__):
                self._by_last_item.move_to_end(key)
        return bytes(verdicts)

    def _most_growth(self, chunk: Chunk) -> int:
        """No record of this chunk adds more to the rule's size."""
        body_bytes, memory_bytes = chunk.largest()
        item_bytes = 0 if self._options.by_field is None else MOST_GROWTH * body_bytes
        if self._options.target:  # JSON may take six times the bytes of msgpack
            item_bytes = 8 * memory_bytes + 2 * len(self._separator or b"")
        return _GROUP_BYTES + _TIMEOUT_BYTES + memory_bytes + item_bytes

    def _safe_records(self, groups: int, most_growth: int, max_bytes: int) -> int:
        """How many more records, of so many groups, surely evict no batch. Among them, groups may go in any order."""
        records, spare = (max_bytes - self._size_bytes) // most_growth, self._options.max_groups - len(self._by_age)
        return records if groups <= spare else min(records, spare)

    def _add_run(self, key: bytes, given: _Input, start: int, stop: int, now_ns: int) -> list[int]:
        """Takes a group's next records, up to one that would open, fill or close a batch. Returns their indexes."""
        if not (batch := self._by_age.get(key)) or batch.count < batch.paused_until:
            return []
        most, max_bytes = min(self._max_count - batch.count - 1, _MAX_RUN), self._max_size - batch.item_bytes - 1
        window, timeout = (batch.opened, self._window_ns), (batch.last, self._timeout_ns)
        run = given.groups.run(start, stop, most, max_bytes, window, timeout)
        size = grown = 0
        if run and (merged := batch.merged):
            before = merged.memory_bytes
            run = run[: merged.add_fitting(given.chunk, run, max_bytes)]
            size, grown = merged.data_bytes - batch.item_bytes, merged.memory_bytes - before
        if not run:
            batch.paused_until = batch.count + _RUN_PAUSE
            return run
        last = given.chunk.record(run[-1])
        if self._options.merge == "last":
            grown, batch.first = last.memory_bytes - batch.first.memory_bytes, last
        elif self._options.target:
            separator, items = self._separator or b"", _picked(given.items, run)
            batch.items += separator.join([b"", *items])
            size = sum(map(len, items if given.items is given.texts else _picked(given.texts, run)))
            gap = len(separator)
            grown = sum([(gap + each) * 9 >> 3 for each in map(len, items)])  # as in `_add`
        self._grow(batch, len(run), size, grown, self._time_of(last, now_ns), now_ns)
        if given.following[run[-1]] < stop and len(run) < _MAX_RUN:  # the next record is the one that ended the run
            batch.paused_until = batch.count + 1
        return run

    def _add(self, key: bytes, record: Record, text: bytes | None, item: bytes | None, context: RuleContext) -> bool:
        """False if the record must pass."""
        options, now_ns = self._options, context.now_ns
        if text is None or item is None:
            return False
        try:
            fields = {} if options.by_field is None else unpack(record.body)
        except UNREADABLE:
            return False
        time_ns, size = self._time_of(record, now_ns), len(text)
        batch = self._by_age.get(key)
        rank = batch.rank if batch else next(self._ranks)
        if batch and (
            batch.item_bytes + size > self._max_size
            or 0 < self._window_ns < abs(time_ns - batch.opened)
            or 0 < self._timeout_ns < abs(time_ns - batch.last)
        ):
            self._close(key, record.position)
            batch = None
        merged = batch.merged if batch else None
        if batch is None and options.by_field is not None:
            merged = Merged(options.strategies, options.merge_default)
        if merged and options.wrong_type == "pass" and not merged.takes(fields):
            return False
        batch = batch or self._open(key, _Batch(record, rank, time_ns, time_ns, now_ns, now_ns, bytearray(), merged))
        if batch.merged is not None:
            before = batch.merged.memory_bytes
            if not batch.merged.add(fields):
                self._errors += 1
            size, grown = batch.merged.data_bytes - batch.item_bytes, batch.merged.memory_bytes - before
        elif options.merge == "last":
            grown, batch.first = record.memory_bytes - batch.first.memory_bytes, record
        else:
            item = self._separator + item if self._separator and batch.count else item
            batch.items += item
            grown = len(item) * 9 >> 3  # a bytearray grows by an eighth to spare
        self._grow(batch, 1, size, grown, time_ns, now_ns)
        if batch.count >= self._max_count or batch.item_bytes >= self._max_size:
            self._close(key, record.position)
        while len(self._by_age) > options.max_groups or self._size_bytes > context.max_bytes:
            self._evict(record.position)
        return True

    def _time_of(self, record: Record, now_ns: int) -> int:
        return record.time_ns if self._options.clock == "record" and record.time_ns is not None else now_ns

    def _grow(self, batch: _Batch, count: int, item_bytes: int, memory_bytes: int, time_ns: int, now_ns: int) -> None:
        batch.count += count
        batch.item_bytes += item_bytes
        batch.memory_bytes += memory_bytes
        batch.last, batch.touched = time_ns, now_ns
        self._size_bytes += memory_bytes
        self._held += count

    def _open(self, key: bytes, batch: _Batch) -> _Batch:
        self._by_age[key] = batch
        batch.memory_bytes = _GROUP_BYTES + batch.first.memory_bytes
        if self._timeout_ns:
            self._by_last_item[key] = batch
            batch.memory_bytes += _TIMEOUT_BYTES
        self._size_bytes += batch.memory_bytes
        return batch

    def _close(self, key: bytes, position: int = 0) -> None:
        batch = self._by_age.pop(key)
        self._by_last_item.pop(key, None)
        if self._changed is not None:
            self._changed.add(key)
        if not self._by_age:  # an emptied dict keeps its slots until it is cleared
            self._by_age.clear()
            self._by_last_item.clear()
        self._size_bytes -= batch.memory_bytes
        self._held -= batch.count
        self._done.append((batch, position))

    def _evict(self, position: int = 0) -> None:
        self._evictions += 1
        self._close(next(iter(self._by_age)), position)

    def _emit(self) -> Chunk:
        done, self._done = self._done, []
        return self._as_records(done)

    def _as_records(self, done: list[tuple[_Batch, int]]) -> Chunk:
        """Each has the time and envelope of the record that its batch kept."""
        options = self._options
        if not done:
            return EMPTY
        flags = RELEASED if options.merge == "last" else RELEASED | EDITED
        records = []
        for batch, position in done:
            first = batch.first
            time_ns = batch.opened if first.time_ns is None else first.time_ns
            body = self._body(batch)
            records.append(Record(body, time_ns, first.source, first.origin, position, first.flags | flags))
        chunk = Chunk(records)
        if options.keep:
            firsts = Chunk([batch.first for batch, _ in done])
            for path in options.keep:
                chunk = write_flat(chunk, path.steps, firsts.read(path.steps), firsts)
        if options.count_field:
            chunk, _ = chunk.write(options.count_field.steps, [pack(batch.count) for batch, _ in done])
        return chunk

    def _body(self, batch: _Batch) -> bytes:
        if batch.merged is not None:
            return batch.merged.packed()
        if self._options.merge == "last":
            return batch.first.body
        if self._options.target is None:
            return _EMPTY_MAP
        items = bytes(batch.items)
        return self._way + (array_header(batch.count) + items if self._separator is None else pack_text(items))

    def _earliest(self) -> tuple[int, bytes] | None:
        dues = []
        if self._window_ns and self._by_age:
            key, batch = next(iter(self._by_age.items()))
            dues.append((batch.born + self._window_ns + 1, key))
        if self._by_last_item:
            key, batch = next(iter(self._by_last_item.items()))
            dues.append((batch.touched + self._timeout_ns + 1, key))
        return min(dues, key=lambda due: due[0], default=None)

    def next_due(self) -> int | None:
        earliest = self._earliest()
        return earliest[0] if earliest else None

    def expire(self, now_ns: int) -> Chunk:
        level = self._size_bytes - PART_BYTES
        while not self._part_is_full(level) and (earliest := self._earliest()) and earliest[0] <= now_ns:
            self._close(earliest[1])
        return self._emit()

    def shrink(self, max_bytes: int) -> Chunk:
        while self._size_bytes > max_bytes:
            self._evict()
        return self._emit()

    def drain(self) -> Iterator[Chunk]:
        keys = deque(sorted(self._by_age, key=lambda key: self._by_age[key].rank))
        while keys:
            level = self._size_bytes - PART_BYTES
            while keys and not self._part_is_full(level):
                if (key := keys.popleft()) in self._by_age:
                    self._close(key)
            yield self._emit()

    def _part_is_full(self, level: int) -> bool:
        return len(self._done) >= PART_RECORDS or self._size_bytes <= level

    def open_counts(self) -> Iterator[OpenCounts]:
        keys = list(self._by_age)
        size = min(PART_RECORDS, len(keys) * PART_BYTES // max(self._size_bytes, 1)) or 1
        return (self._counts_of(keys[start : start + size], is_whole=True) for start in range(0, len(keys), size))

    def changed_counts(self, is_whole: bool) -> OpenCounts:
        keys, self._changed = self._changed or (), set()
        return self._counts_of(keys, is_whole or self._options.merge is not None)

    def _counts_of(self, keys: Iterable[bytes], is_whole: bool) -> OpenCounts:
        batches, index = [], []
        for key in keys:
            if batch := self._by_age.get(key):
                if has_record := is_whole or not batch.is_stored:
                    batch.is_stored = True
                    batches.append((batch, 0))
                index.append(COUNT.pack(key, batch.count, 0, 0, has_record))
            else:
                index.append(COUNT.pack(key, 0, 0, 0, 0))
        return self._as_records(batches), b"".join(index)

    def held_since(self) -> int | None:
        return next((batch.born for batch in self._by_age.values()), None)

    def still_held(self, chunk: Chunk, arrived_ns: int) -> bytes:
        digests, _ = self._options.keyer.digest(chunk, self._seed)
        batches = (self._by_age.get(digests[at : at + DIGEST_BYTES]) for at in range(0, len(digests), DIGEST_BYTES))
        return bytes(batch is not None and batch.born <= arrived_ns for batch in batches)

    def top(self, count: int) -> list[tuple[int, Record]]:
        largest = heapq.nlargest(count, self._by_age.values(), key=lambda batch: batch.count)
        return [(batch.count, batch.first) for batch in largest]
