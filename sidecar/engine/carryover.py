"""What one run of the server leaves in the state folder for the next."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from sidecar import log
from sidecar.engine.desk import LISTENER, Desk
from sidecar.engine.engine import Engine
from sidecar.engine.flight import InFlight
from sidecar.engine.lane import Lane
from sidecar.engine.ledger import Ledger
from sidecar.engine.slices import FIRST_SCALE, slices
from sidecar.kernel.types import RELEASED
from sidecar.rules.base import Turn
from sidecar.rules.deduplicate import Deduplicator
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.records import dump_records, load_slices
from sidecar.state.store import Store


class Carryover:
    def __init__(
        self, store: Store, engine: Engine, flight: InFlight, ledgers: Mapping[str, Ledger], desk: Desk | None
    ) -> None:
        self._store, self._engine, self._flight, self._ledgers, self._desk = store, engine, flight, ledgers, desk
        self._held: dict[tuple[str, str], deque[Item]] = {}  # not yet back in their rules, by listener and tenant
        self._resending: set[int] = set()

    def load(self, now_ns: int) -> None:
        """Call before taking any chunk. Keys are deleted as they are loaded, so that a crash cannot bring them back."""
        store, listeners = self._store, set(self._engine.outlets)
        for item in () if store.keys_are_stale else store.items(Kind.IDS):
            if (page := self._read(item)) is None:
                listeners.discard(LISTENER)  # with its keys and no ids, a retry would look like a repeat
            elif self._desk:
                self._desk.ids.load(page, now_ns)
        for item in () if store.keys_are_stale else store.items(Kind.KEYS):
            if item.listener in listeners and (page := self._read(item)):
                lane = self._engine.lane(item.listener, item.tenant, now_ns)
                for label, rule in _tables(lane):
                    if label == item.label:
                        rule.load(page, now_ns)
                lane.settle(now_ns)
                self._engine.balance([lane], now_ns)
        store.discard_keys()
        for item in store.items(Kind.QUEUED, Kind.HELD):
            if item.listener not in self._engine.outlets:
                log.warning("stored records wait for a listener that is not configured", listener=item.listener)
            elif item.kind == Kind.QUEUED:
                self._ledgers[item.listener].restore(self._engine.lane(item.listener, item.tenant, now_ns), item)
            else:
                self._held.setdefault((item.listener, item.tenant), deque()).append(item)
        self.resend(now_ns)

    def restore_steps(self, clock: Callable[[], int]) -> Iterator[str]:
        """Give held records back to their rules, as far as the budgets have room. Call it until they all are."""
        for (listener, tenant), items in list(self._held.items()):
            lane = self._engine.lane(listener, tenant, clock())
            if listener == LISTENER and lane.tenant != tenant:  # past max_tenants: a stranger would collect them
                continue
            try:
                while items and not self._flight.over_share(self._waiting_bytes(lane)):
                    yield from self._resume(lane, items[0], clock)
                    items.popleft()
            except Unavailable as error:
                log.error("cannot read the state folder; trying again", cause=error)
            if not items:
                del self._held[listener, tenant]

    def _waiting_bytes(self, lane: Lane) -> int:
        queue = self._ledgers[lane.listener].queues.get(lane) if lane.listener in self._ledgers else None
        return queue.blocking_bytes if queue else lane.parked_bytes

    def _resume(self, lane: Lane, item: Item, clock: Callable[[], int]) -> Iterator[str]:
        if (payload := self._read(item)) is None:
            lane.forget(clock())
            return
        if self._desk and item.listener == LISTENER:
            self._desk.adopt(lane.tenant)
        for records in load_slices(payload, RELEASED):
            for piece in slices(records, FIRST_SCALE):
                yield lane.tenant
                self._engine.lane(lane.listener, lane.tenant, now_ns := clock())  # so that it does not look idle
                lane.emit(lane.feed(piece, lane.stages_left_for(item), Turn(now_ns, lane.max_bytes)))
                lane.settle(now_ns)
                self._engine.balance([lane], now_ns)
        lane.safe.then(partial(self._store.delete, item))

    def resend(self, now_ns: int) -> None:
        """Queue the dead letters that were asked for again. Call it between commits."""
        if asked := self._store.resends():
            for item in asked:
                if item.id not in self._resending and item.listener in self._ledgers:
                    self._ledgers[item.listener].restore(self._engine.lane(item.listener, item.tenant, now_ns), item)
            self._resending = {item.id for item in asked}

    def save(self, now_ns: int) -> None:
        """Call last, after a drain, with no sender or commit running."""
        store = self._store
        store.commit()  # a folder that was failing may work again
        for ledger in self._ledgers.values():
            ledger.spool(now_ns)
        for lane, chunks, debts in self._desk.close(now_ns) if self._desk else ():
            payloads = [(len(chunk), dump_records(chunk)) for chunk in chunks]
            if store.has_room(sum(len(payload) for _, payload in payloads), len(payloads)):
                for records, payload in payloads:
                    store.put(Item(Kind.HELD, lane.listener, lane.tenant, b"", records), payload)
                for debt in debts:
                    store.then(partial(lane.safe.close, debt.safe))
        failure = store.commit()
        # A key stands for a record that is safe. With no ids, a retry after the restart would look like a repeat.
        ids_saved = not self._desk or self._put_pages(
            Item(Kind.IDS, LISTENER), iter(partial(self._desk.ids.dump, 20_000), b"")
        )
        for lane in self._engine.lanes():
            if not (failure or lane.safe) and (ids_saved or lane.listener != LISTENER):
                for label, rule in _tables(lane):
                    self._put_pages(Item(Kind.KEYS, lane.listener, lane.tenant, label), rule.dump())
        if failure := failure or store.commit():
            log.error("cannot write to the state folder", cause=failure)

    def _put_pages(self, item: Item, pages: Iterator[bytes]) -> bool:
        for page in pages:
            if not self._store.has_room(len(page)):
                return False
            self._store.put(item, page)
            if self._store.pending_bytes > 4 << 20 and self._store.commit():
                return False
        return True

    def _read(self, item: Item) -> bytes | None:
        """None if it is damaged."""
        try:
            return self._store.read(item)
        except Unavailable:
            raise
        except StateError as error:
            log.error("a stored item is skipped", cause=error, kind=item.kind, records=item.records)
            return None


def _tables(lane: Lane) -> Iterator[tuple[bytes, Deduplicator]]:
    """Each table with a label that tells it from an identical rule elsewhere in the lane."""
    seen: list[str] = []
    for stage in lane.stages:
        if isinstance(stage.rule, Deduplicator):
            yield f"{stage.options.identity}:{seen.count(stage.options.identity)}".encode(), stage.rule
            seen.append(stage.options.identity)
