"""The state folder's copies of the records that rules hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

from sidecar import log
from sidecar.chunk import Chunk
from sidecar.engine.stage import Stage
from sidecar.kernel.types import RELEASED
from sidecar.rules.base import RuleOptions
from sidecar.rules.stateful import Holder
from sidecar.state.database import Item, Kind, StateError
from sidecar.state.records import Place, dump_records, load_places, load_records
from sidecar.state.store import Store

_COPY_BYTES = 800  # CPython's own overhead
_SPARE_RECORDS = 100  # stored records that have left their rule, and are not yet worth a compaction
_REWRITTEN_BYTES = 4 << 20  # the most that waits in memory to replace stored copies

WhenSafe = Callable[[Callable[[], None]], None]


def stored_item(listener: str, tenant: str, holder: Stage, passed: Iterable[RuleOptions]) -> Item:
    """The row for records that `holder` holds. It notes the rules that they have passed, for `stages_left`."""
    note = " ".join(["after", *(rule.identity for rule in passed)])
    return Item(Kind.HELD, listener, tenant, holder.options.identity.encode(), note=note)


def _can_replay(stage: Stage, held: Chunk, edited: Chunk) -> bool:
    """Whether the edited copies would give the same result as the records, if they went through the rules again."""
    keyer = stage.stateful.keyer if stage.stateful else None
    has_same_keys = keyer is not None and keyer.digest(held, 0) == keyer.digest(edited, 0)
    return has_same_keys and stage.later_edits.apply(edited).records() == edited.records()


def stages_left(item: Item, stages: Sequence[Stage]) -> list[Stage]:
    """The rules that stored records have not yet been through, even if the rules have changed since."""
    if not item.label:
        return []
    identities, holder = [stage.options.identity for stage in stages], item.label.decode()
    if item.note:
        passed = item.note.split()[1:]
    else:  # a row that 6097019 stored names only the rule that held them, so this branch must stay
        passed = identities[: identities.index(holder)] if holder in identities else []
    left = []
    for stage in stages:
        if stage.options.identity in passed:
            passed.remove(stage.options.identity)
        else:
            left.append(stage)
    return left


@dataclass(slots=True)
class _Copy:
    item: Item
    arrived_ns: int
    records: int  # not counting those that a compaction has found to be released
    has_keys: bool  # no edit has changed what the rule knows its records by


class HeldCopies:
    """One pipeline's copies. Each is stored as its records go into a rule, and deleted when their output is safe."""

    def __init__(self, store: Store, listener: str, tenant: str) -> None:
        self.store, self._listener, self._tenant = store, listener, tenant
        self._copies: dict[Stage, OrderedDict[int, _Copy]] = {}  # oldest first, by item id
        self._records: dict[Stage, int] = {}
        self._count = self._rewritten_bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._count * _COPY_BYTES + self._rewritten_bytes

    def add(self, stage: Stage, earlier: Sequence[Stage], held: Chunk, places: list[Place | None], now_ns: int) -> bool:
        """False if the state folder has no room.

        The copies get the later edits. If that would change what the rules make of them, a restart sends them as
        they are.
        """
        passed, can_replay = [each.options for each in earlier], True
        if stage.later_edits.finds_anything(held):
            edited = stage.later_edits.apply(held)
            held, can_replay = edited, _can_replay(stage, held, edited)
        if not can_replay:
            passed += [stage.options, *stage.later_edits.rules]
        item = stored_item(self._listener, self._tenant, stage, passed)
        payload = dump_records(held, self._listener, places)
        if not self.store.has_room(len(payload)):
            return False
        item = self.store.put(item._replace(records=len(held)), payload)
        self._copies.setdefault(stage, OrderedDict())[item.id] = _Copy(item, now_ns, len(held), can_replay)
        self._records[stage] = self._records.get(stage, 0) + len(held)
        self._count += 1
        return True

    def delete_released(self, when_safe: WhenSafe) -> None:
        """Call it when all that the rules have released has been written to the output."""
        for stage, copies in list(self._copies.items()):
            since_ns = stage.held_since()
            while copies and (since_ns is None or since_ns > (next(iter(copies.values()))).arrived_ns):
                when_safe(partial(self._delete, self._take(stage, next(iter(copies)))))

    def read_back(self, stage: Stage) -> Iterator[Chunk]:
        """The records of a rule that has failed. A copy that cannot be read stays in the folder, for the next start."""
        for copy in list(self._copies.get(stage, {}).values()):
            if (payload := self._read(copy)) is None:
                self._take(stage, copy.item.id)
                self._count -= 1
            else:
                yield load_records(payload, RELEASED)

    def is_wasteful(self) -> bool:
        return any(records > 2 * stage.rule.held + _SPARE_RECORDS for stage, records in self._records.items())

    def compact(self, when_safe: WhenSafe) -> Iterator[None]:
        """Take released records out of the copies, one copy in each step.

        Copies are deleted oldest first, so without this one group that stays open would keep all the later ones.
        """
        for stage, copies in list(self._copies.items()):
            for item_id in list(copies):
                yield
                if self._rewritten_bytes > _REWRITTEN_BYTES:
                    return
                if (copy := copies.get(item_id)) is None or not copy.has_keys or (stored := self._read(copy)) is None:
                    continue
                records = load_records(stored, RELEASED)
                mask = stage.rule.still_held(records, copy.arrived_ns) if isinstance(stage.rule, Holder) else None
                if mask is None:
                    break
                if not (left := mask.count(1)):
                    when_safe(partial(self._delete, self._take(stage, item_id)))
                elif left < copy.records:
                    self._records[stage] -= copy.records - left
                    places = list(compress(load_places(stored), mask))
                    copy.records, payload = left, dump_records(records.take(mask), self._listener, places)
                    self._rewritten_bytes += len(payload)
                    when_safe(partial(self._rewrite, copy, left, payload))

    def _read(self, copy: _Copy) -> bytes | None:
        try:
            return self.store.read(copy.item)
        except StateError as error:
            log.error("cannot read held records from the state folder", cause=error)
            return None

    def _take(self, stage: Stage, item_id: int) -> _Copy:
        copy = self._copies[stage].pop(item_id)
        self._records[stage] -= copy.records
        if not self._copies[stage]:
            del self._copies[stage], self._records[stage]
        return copy

    def _delete(self, copy: _Copy) -> None:
        self._count -= 1
        self.store.delete(copy.item)

    def _rewrite(self, copy: _Copy, records: int, payload: bytes) -> None:
        self._rewritten_bytes -= len(payload)
        copy.item = self.store.shorten(copy.item, records, payload)
