"""The table of keys that a `deduplicate` rule has seen."""

import itertools
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgpack

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values.paths import edit
from sidecar.kernel.types import (
    COUNT,
    DIGEST_BYTES,
    DROPPED,
    EDITED,
    HELD,
    ID_BYTES,
    KEPT,
    NO_DIGEST,
    OPENED,
    RELEASED,
    Path,
    Record,
    TableSpec,
)
from sidecar.times import SECOND, rfc3339

_SAVED = "<16sqqQQ"  # digest, opened, last time, records since last seen, copies; then any allowance
_ENTRY_BYTES, _AGE_BYTES, _HELD_BYTES = 460, 140, 300  # measured on CPython, when its dicts have the most spare room
_ALLOWANCE_BYTES, _WAIT_BYTES = 200, 140


@dataclass(slots=True)
class _Entry:
    digest: bytes
    copies: int
    opened: int  # on the rule's clock, like `last_time`
    created: int  # arrival time, like `touched`
    last_time: int = 0
    last_position: int = 0
    touched: int = 0
    held: Record | None = None
    span: tuple[int, int] = (0, 0)  # the first and the last time to report with `held`
    held_since: int = 0  # when `held` arrived
    reported: int = 0  # the copies before `held`, which a summary leaves out


def _held_bytes(record: Record) -> int:
    return _HELD_BYTES + record.memory_bytes


def _first(entries: OrderedDict[bytes, _Entry]) -> _Entry | None:
    return next(iter(entries.values()), None)


def _keyed(chunk: Chunk, digests: bytes) -> Iterator[tuple[Record, tuple[bytes]]]:
    return zip(chunk.records(), struct.iter_unpack(f"{DIGEST_BYTES}s", digests), strict=True)


class Table:
    """With `summary`, the table holds each key's first dropped record. With `interval`, it holds the first record.

    When a method removes an entry, it returns the record that the entry held, with the counts written into it.
    A summary has the earliest and the latest time of the copies that it counts, in whatever order they arrived.
    A summary that leaves early, for `max_delay_ns`, does not end its entry. The next dropped copy starts another.
    """

    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        self._holds = spec.summary or spec.interval_ns > 0
        self._carries_counts = spec.count_path is not None and not self._holds  # on a key's next record that passes
        self._changed: dict[bytes, bool] | None = None  # keys, each with whether its record is new to the state folder
        self._live: OrderedDict[bytes, _Entry] = OrderedDict()  # the least recently seen is first
        self._unreported: OrderedDict[bytes, _Entry] = OrderedDict()  # expired; the key's next record gets the count
        self._by_age: OrderedDict[bytes, _Entry] = OrderedDict()  # used only if the table holds records
        self._by_wait: OrderedDict[bytes, _Entry] = OrderedDict()  # those that hold a summary, longest waiting first
        self._allowances: dict[bytes, tuple[int, int]] = {}  # with `limit_bytes`: a key's own limit, and bytes used
        self._entry_bytes = _ENTRY_BYTES + _ALLOWANCE_BYTES if spec.limit_bytes else _ENTRY_BYTES
        self._saved = struct.Struct(_SAVED + "QQ" if spec.limit_bytes else _SAVED)
        self._position = 0
        self._held_bytes = 0
        self._released_bytes = 0
        self.held = 0  # records held now
        self.evictions = 0  # keys evicted so far
        self.errors = 0  # counts and times that could not be written into their record
        self.with_ids = False  # whether a summary has an `id`, which is the start of its key's digest

    def __len__(self) -> int:
        return len(self._live) + len(self._unreported)

    @property
    def size_bytes(self) -> int:
        """The memory that the table uses. It differs between the kernels, and is zero when the table is empty."""
        order_bytes = len(self._by_age) * _AGE_BYTES + len(self._by_wait) * _WAIT_BYTES
        return len(self) * self._entry_bytes + order_bytes + self._held_bytes

    def admit(
        self, chunk: Chunk, digests: bytes, now_ns: int, max_bytes: int, remote_keys: Mapping[bytes, int] | None = None
    ) -> tuple[Chunk, bytes]:
        """Return the records to send, and each input's verdict. `remote_keys` says when other replicas sent a key."""
        spec, live = self._spec, self._live
        out, verdicts = list[Record](), bytearray()
        limit, distance = spec.limit, spec.distance
        window, has_timer = spec.window_ns or 2**65, spec.timeout_ns or spec.interval_ns
        limit_bytes, every = spec.limit_bytes, spec.every
        fits = False
        for record, (digest,) in _keyed(chunk, digests):
            if digest == NO_DIGEST:
                out.append(record)
                verdicts.append(KEPT)
                continue
            self._position += 1
            while distance and (old := _first(live)) and self._position - old.last_position > distance:
                self._expire_entry(old, out, record.position)
            own_ns = now_ns if record.time_ns is None else record.time_ns
            time_ns = own_ns if spec.record_clock else now_ns
            entry, dropped = live.get(digest), 0
            if not entry or (self._is_expired(entry, time_ns) if has_timer else abs(time_ns - entry.opened) > window):
                if entry := entry or self._unreported.get(digest):
                    dropped = self._dropped_lately(entry)
                    self._note_carried(entry)
                    self._remove(entry, out, record.position)
                entry, fits = self._insert(_Entry(digest, 0, time_ns, now_ns)), False
                if remote_keys and digest in remote_keys and abs(time_ns - remote_keys[digest]) <= spec.window_ns:
                    unreported = 0 if spec.summary else dropped
                    entry.copies, entry.opened = limit + unreported, remote_keys[digest]
            else:
                live.move_to_end(digest)
                if entry.held and spec.summary and 0 < spec.max_delay_ns < own_ns - (entry.held.time_ns or 0):
                    self._release(entry, out, record.position)
            entry.copies += 1
            entry.last_time, entry.touched = time_ns, now_ns
            entry.last_position = self._position
            over = entry.copies - (self._spend(entry, record) if limit_bytes else limit)
            if (over <= 0 or (every and not over % every)) and not spec.interval_ns:
                out.append(self._set_field(record, spec.count_path, dropped if over <= 0 else every - 1))
                if over > 0 and self._carries_counts:
                    self._note_changed(entry)
                verdicts.append(OPENED if entry.copies == 1 else KEPT)
            else:
                verdicts.append(HELD if entry.copies == 1 else DROPPED)
                if self._holds or self._carries_counts:
                    self._note_changed(entry, is_new=not entry.held if spec.summary else entry.copies == 2)
                if entry.held:
                    first, last = entry.span
                    entry.span = (min(first, time_ns), max(last, time_ns)) if spec.summary else (first, time_ns)
                elif self._holds:
                    self._hold(entry, record._replace(time_ns=own_ns))
                    fits = False
            while not fits and (0 < spec.max_count < len(self) or self.size_bytes > max(max_bytes, 0)):
                self._evict(out, record.position)
            fits = True
        return Chunk(out), bytes(verdicts)

    def unknown(self, chunk: Chunk, digests: bytes, now_ns: int) -> list[bytes]:
        """Return the distinct digests of the records that no live entry's window covers."""
        found = {}
        for record, (digest,) in _keyed(chunk, digests):
            time_ns = record.time_ns if self._spec.record_clock and record.time_ns is not None else now_ns
            if digest != NO_DIGEST and (not (entry := self._live.get(digest)) or self._is_expired(entry, time_ns)):
                found[digest] = True
        return list(found)

    def forget(self, digests: bytes) -> Chunk:
        """Expire these keys now, so that the next record of each passes. Return the records that they held."""
        if len(digests) % DIGEST_BYTES:
            raise ValueError("the digests are cut short")
        out: list[Record] = []
        for (digest,) in struct.iter_unpack(f"{DIGEST_BYTES}s", digests):
            if entry := self._live.get(digest):
                self._expire_entry(entry, out)
        return Chunk(out)

    def next_due(self) -> int | None:
        """Return the earliest arrival time at which `expire` has something to do."""
        dues = self._due_by_age(), self._due_by_idle(), self._due_by_wait()
        return min((due[0] for due in dues if due), default=None)

    def expire(self, now_ns: int, most: int, max_bytes: int = sys.maxsize) -> Chunk:
        """Deal with up to `most` entries that are due at `now_ns`. Stop after releasing `max_bytes` of records."""
        out, stop = list[Record](), self._released_bytes + max_bytes
        for _ in range(most):
            if self._released_bytes >= stop:
                break
            if (due := self._due_by_age()) and due[0] <= now_ns:
                self._remove(due[1], out)
            elif (due := self._due_by_idle()) and due[0] <= now_ns:
                self._expire_entry(due[1], out)
            elif (due := self._due_by_wait()) and due[0] <= now_ns:
                self._release(due[1], out)
            else:
                break
        return Chunk(out)

    def shrink(self, max_bytes: int) -> Chunk:
        out: list[Record] = []
        while self.size_bytes > max(max_bytes, 0):
            self._evict(out)
        return Chunk(out)

    def drain(self, most: int, max_bytes: int = sys.maxsize) -> Chunk:
        """Release up to `most` held records, oldest first. Stop early after releasing `max_bytes` of them."""
        out, stop = list[Record](), self._released_bytes + max_bytes
        for entry in list(itertools.islice((entry for entry in self._by_age.values() if entry.held), most)):
            if self._released_bytes < stop:
                self._remove(entry, out)
        return Chunk(out)

    def open_counts(self, part: int, parts: int) -> tuple[Chunk, bytes]:
        """One of several parts of the counts that it has not reported, with an index of `COUNT` entries.

        With `interval`, the first copy is stored already, so it is left out of the counts.
        """
        entries = (each for each in (*self._live.values(), *self._unreported.values()) if self._open_count(each))
        return self._counts_of({entry.digest: True for entry in entries if entry.digest[0] % parts == part})

    def changed_counts(self, is_whole: bool) -> tuple[Chunk, bytes]:
        """As `open_counts`, for what has changed since the last call. With `is_whole`, each count has its record."""
        changed, self._changed = self._changed or {}, {}
        return self._counts_of({digest: is_whole or is_new for digest, is_new in changed.items()})

    def load_count(self, digest: bytes, count: int, now_ns: int) -> None:
        """The key's next record passes, and carries this count."""
        if self._carries_counts and digest not in self._live and digest not in self._unreported:
            entry = _Entry(digest, self._spec.limit + count, now_ns, now_ns, now_ns, self._position, now_ns)
            self._insert(entry)
            self._unreported[digest] = self._live.pop(digest)
            self._note_changed(entry)

    def _note_changed(self, entry: _Entry, is_new: bool = False) -> None:
        if self._changed is not None:
            self._changed[entry.digest] = is_new or self._changed.get(entry.digest, False)

    def _note_carried(self, entry: _Entry) -> None:
        if self._carries_counts and self._dropped_lately(entry):
            self._note_changed(entry)

    def _open_count(self, entry: _Entry) -> int:
        if entry.held:
            return self._summarized(entry, entry.copies) if self._spec.summary else entry.copies - 1
        return self._dropped_lately(entry) if self._carries_counts else 0

    def _counts_of(self, keys: dict[bytes, bool]) -> tuple[Chunk, bytes]:
        records, index, errors = list[Record](), [], self.errors
        for digest, is_whole in sorted(keys.items()):
            entry = self._live.get(digest) or self._unreported.get(digest)
            count, span, before = self._open_count(entry) if entry else 0, (0, 0), len(records)
            if entry and entry.held and count:
                span = entry.span
                if is_whole:
                    records.append(self._with_counts(entry.held, entry, entry.copies - (not self._spec.summary), 0))
            index.append(COUNT.pack(digest, count, *span, len(records) - before))
        self.errors = errors
        return Chunk(records), b"".join(index)

    def oldest(self) -> int | None:
        """Return when the oldest entry arrived. Only a table that holds records tracks this."""
        return next((entry.created for entry in self._by_age.values()), None)

    def top(self, count: int) -> list[tuple[int, Record]]:
        """Return the count and the held record of the most repeated keys. In a tie, the older key comes first."""
        held = [(entry.copies, entry.held._replace(position=0)) for entry in self._by_age.values() if entry.held]
        return sorted(held, key=lambda pair: -pair[0])[:count]

    def dump(self, most: int) -> bytes:
        """Remove up to `most` keys, least recently seen first, and encode them for `load`. Call `drain` first."""
        saved = bytearray()
        for _ in range(min(most, len(self))):
            entry = self._next_to_evict()
            last_time = entry.last_time if self._spec.timeout_ns else entry.opened
            gap = self._position - entry.last_position if self._spec.distance else 0
            allowance = self._allowances.get(entry.digest, ())
            saved += self._saved.pack(entry.digest, entry.opened, last_time, gap, entry.copies, *allowance)
            self._note_carried(entry)
            self._remove(entry, [])
        return bytes(saved)

    def load(self, saved: bytes, now_ns: int) -> None:
        if len(saved) % self._saved.size:
            raise ValueError("the saved keys are cut short")
        for digest, opened, last_time, gap, copies, *allowance in self._saved.iter_unpack(saved):
            if not (digest in self._live or digest in self._unreported or self._spec.interval_ns):
                entry = self._insert(_Entry(digest, copies, opened, now_ns, last_time, self._position - gap, now_ns))
                if allowance:
                    self._allowances[digest] = tuple(allowance)
                self._note_carried(entry)

    def _spend(self, entry: _Entry, record: Record) -> int:
        """Count a record's bytes, and return its key's limit. If they do not fit, the records so far are the limit."""
        limit, used_bytes = self._allowances[entry.digest]
        if entry.copies <= limit:
            used_bytes += len(record.body if record.flags & EDITED else record.source)
            if entry.copies > 1 and used_bytes > self._spec.limit_bytes:
                limit = entry.copies - 1
            self._allowances[entry.digest] = limit, used_bytes
        return limit

    def _over_limit(self, entry: _Entry, copies: int) -> int:
        return max(copies - (self._allowances[entry.digest][0] if self._spec.limit_bytes else self._spec.limit), 0)

    def _dropped(self, entry: _Entry, copies: int) -> int:
        """Return how many of the entry's first `copies` were dropped."""
        over = self._over_limit(entry, copies)
        return over - over // self._spec.every if self._spec.every else over

    def _summarized(self, entry: _Entry, copies: int) -> int:
        """Return how many of the entry's first `copies` its summary counts."""
        return self._dropped(entry, copies) - self._dropped(entry, entry.reported)

    def _dropped_lately(self, entry: _Entry) -> int:
        """Return how many copies the entry has dropped since one passed."""
        over = self._over_limit(entry, entry.copies)
        return over % self._spec.every if self._spec.every else over

    def _is_expired(self, entry: _Entry, time_ns: int) -> bool:
        spec = self._spec
        return (
            0 < spec.window_ns < abs(time_ns - entry.opened)
            or 0 < spec.timeout_ns < abs(time_ns - entry.last_time)
            or (spec.interval_ns > 0 and time_ns // spec.interval_ns != entry.opened // spec.interval_ns)
        )

    def _due_by_age(self) -> tuple[int, _Entry] | None:
        spec, entry = self._spec, _first(self._by_age)
        if entry and spec.interval_ns:
            return (entry.created // spec.interval_ns + 1) * spec.interval_ns, entry
        return (entry.created + spec.window_ns + 1, entry) if entry and spec.window_ns else None

    def _due_by_idle(self) -> tuple[int, _Entry] | None:
        spec, entry = self._spec, _first(self._live)
        if entry and self._holds:
            return (entry.touched + spec.timeout_ns + 1, entry) if spec.timeout_ns else None
        if not (entry and spec.retain_ns):
            return None
        second = min(max(entry.touched // SECOND, 0), 2**32 - 2)  # the compiled kernel keeps it in 32 bits
        return (second + 1) * SECOND + spec.retain_ns, entry

    def _due_by_wait(self) -> tuple[int, _Entry] | None:
        delay_ns, entry = self._spec.max_delay_ns, _first(self._by_wait)
        return (entry.held_since + delay_ns + 1, entry) if entry and delay_ns else None

    def _insert(self, entry: _Entry) -> _Entry:
        self._live[entry.digest] = entry
        if self._holds:
            self._by_age[entry.digest] = entry
        if self._spec.limit_bytes:
            self._allowances[entry.digest] = self._spec.limit, 0
        return entry

    def _expire_entry(self, entry: _Entry, out: list[Record], position: int = 0) -> None:
        is_unreported = self._carries_counts and self._dropped_lately(entry)
        allowance = self._allowances.get(entry.digest)
        self._remove(entry, out, position)
        if is_unreported:
            self._unreported[entry.digest] = entry
            if allowance:
                self._allowances[entry.digest] = allowance

    def _next_to_evict(self) -> _Entry:
        return _first(self._unreported) or next(iter(self._live.values()))

    def _evict(self, out: list[Record], position: int = 0) -> None:
        self.evictions += 1
        self._note_carried(entry := self._next_to_evict())
        self._remove(entry, out, position)

    def _remove(self, entry: _Entry, out: list[Record], position: int = 0) -> None:
        self._release(entry, out, position)
        for entries in (self._live, self._unreported, self._by_age, self._allowances):
            entries.pop(entry.digest, None)
        if not self:  # An emptied dict keeps its memory until it is cleared.
            for entries in (self._live, self._unreported, self._by_age, self._by_wait, self._allowances):
                entries.clear()

    def _hold(self, entry: _Entry, record: Record) -> None:
        entry.held, entry.held_since = record, entry.touched
        entry.span, entry.reported = (entry.last_time, entry.last_time), entry.copies - 1
        self.held += 1
        self._held_bytes += _held_bytes(record)
        if self._spec.summary:
            self._by_wait[entry.digest] = entry

    def _release(self, entry: _Entry, out: list[Record], position: int = 0) -> None:
        if record := entry.held:
            out.append(self._with_counts(record, entry, entry.copies, position))
            entry.held = None
            self._note_changed(entry)
            self._by_wait.pop(entry.digest, None)
            self.held -= 1
            self._held_bytes -= _held_bytes(record)
            self._released_bytes += len(record.body) + len(record.source)

    def _with_counts(self, record: Record, entry: _Entry, copies: int, position: int) -> Record:
        spec = self._spec
        unit = "milliseconds" if spec.summary else "seconds"
        first, last = (rfc3339(time_ns, unit) for time_ns in entry.span)
        if spec.summary:
            summary = {"count": self._summarized(entry, copies), "first": first, "last": last}
            if self.with_ids:
                summary["id"] = entry.digest[:ID_BYTES].hex()
            record = self._set_field(record, (b"dedup",), summary)
        else:
            for path, value in ((spec.count_path, copies), (spec.first_path, first), (spec.last_path, last)):
                record = self._set_field(record, path, value)
        return record._replace(position=position, flags=record.flags | RELEASED)

    def _set_field(self, record: Record, path: Path | None, value: object) -> Record:
        edited = record if path is None else edit(record, path, msgpack.packb(value))
        if edited is None:
            self.errors += 1
        return edited or record
