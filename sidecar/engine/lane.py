"""One tenant's records on one listener: its rules, and what is still owed for them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NamedTuple

from sidecar import log
from sidecar.chunk import Chunk, selector
from sidecar.engine.debts import Debts, Ticket
from sidecar.engine.stage import HELD_MASK, Stage
from sidecar.engine.tally import Counts, Traffic
from sidecar.kernel.types import DIGEST_BYTES, HELD, OPENED
from sidecar.rules.base import PART_BYTES, Outcome, Rule, Turn
from sidecar.rules.deduplicate import Deduplicator
from sidecar.state.database import Item, Kind
from sidecar.state.records import dump_records
from sidecar.state.store import Store

NEVER = 2**63
_OPENED, _DRAIN = selector(OPENED), methodcaller("drain")
_STORED_BYTES, _UNSHARED_BYTES, _KEY_BYTES = 800, 1000, 160  # CPython's own overhead

Outlet = Callable[["Lane", Chunk], None]
"""Takes a lane's output. Before it returns it must `owe` for whatever is not yet delivered."""


@dataclass(slots=True)
class Surroundings:
    """What all lanes have in common."""

    store: Store | None = None
    publish: Callable[[str, int, Iterable[tuple[bytes, int]]], None] | None = None
    holding: bool = True  # false after a drain: rules then release at once what they take


class Debt(NamedTuple):
    safe: Ticket
    delivered: Ticket


class Lane:
    """Output is *safe* once the next hop has acknowledged it or the state folder has it; *delivered* in the first case.

    The order of things is the whole of the promise that nothing is lost:
    1. What a rule takes in is put in the state folder, and what comes out is owed, in the same step.
    2. A sender is acknowledged when all that the lane owed up to and including that step is safe.
    3. The stored copy is deleted when the rule has released those records and that output, in turn, is safe.
    4. Other replicas learn a key when its record has left every later rule and has been delivered.
    """

    def __init__(self, listener: str, tenant: str, outlet: Outlet, surroundings: Surroundings) -> None:
        self.listener, self.tenant, self.outlet = listener, tenant, outlet
        self._surroundings = surroundings
        self.stages: list[Stage] = []
        self.traffic = Traffic()
        self.safe, self.delivered = Debts(), Debts()
        self.max_bytes = 0  # the most that the tenant could ever be allowed
        self.size_bytes = 0  # of its rules
        self.parked_bytes = 0  # of output that waits, in memory, for a caller to collect it
        self.noted_bytes = 0  # of notes on stored copies to delete, and on keys to share
        self.due_ns = NEVER
        self._unshared: dict[object, list[tuple[bytes, int]]] = {}  # keys whose records are not yet delivered
        self._unstored = False  # a rule holds what the state folder had no room for

    @property
    def busy(self) -> bool:
        return bool(self.safe or self.delivered) or any(stage.rule.held for stage in self.stages)

    def owe(self) -> Debt:
        return Debt(self.safe.open(), self.delivered.open())

    def share(self, debt: Debt) -> Debt:
        """Another debt in the same place in the order."""
        return Debt(self.safe.share(debt.safe), self.delivered.share(debt.delivered))

    def pay(self, debt: Debt) -> None:
        self.safe.close(debt.safe)
        self.delivered.close(debt.delivered)

    def feed(self, chunk: Chunk, start: int, turn: Turn, counts: Counts | None = None, retry: bool = False) -> Chunk:
        """Run the rules from the one at `start`. The caller must `emit` the result and then `settle`."""
        for index in range(start, len(self.stages)):
            stage = self.stages[index]
            if not chunk or (retry and stage.rule.suppresses):
                continue
            chunk, fed, outcome = stage.apply(chunk, turn, counts)
            if self._surroundings.store and HELD in outcome.verdicts and stage.rule.held_since() is not None:
                self._store_held(self._surroundings.store, stage, fed.take(outcome.verdicts.translate(HELD_MASK)), turn)
            if isinstance(stage.rule, Deduplicator) and stage.rule.options.shared and OPENED in outcome.verdicts:
                self._share_later(stage.rule, self.stages[index + 1 :], fed, outcome, turn.now_ns)
        return chunk

    def emit(self, chunk: Chunk, outlet: Outlet | None = None) -> None:
        if not chunk:
            return
        self.traffic.emitted += len(chunk)
        self.traffic.emitted_bytes += chunk.size()
        if outlet:
            outlet(self, chunk)
            return
        try:
            self.outlet(self, chunk)
        except Exception as error:  # keys already stand for these records, so a retry must not be acknowledged
            log.bug("output could not be queued; its tenant is pushed back until a restart", error, tenant=self.tenant)
            self.owe()

    def expire(self, now_ns: int) -> None:
        self._release(lambda rule: [rule.expire(now_ns)], now_ns, self.stages)
        self.settle(now_ns)

    def shrink(self, max_bytes: int, now_ns: int, only: Sequence[Stage] | None = None) -> None:
        """Bring each rule within `max_bytes`."""

        def in_parts(rule: Rule) -> Iterable[Chunk]:
            return map(rule.shrink, [*range(rule.size_bytes - PART_BYTES, max_bytes, -PART_BYTES), max_bytes])

        self._release(in_parts, now_ns, self.stages if only is None else only)
        self.settle(now_ns)

    def drain(self, now_ns: int) -> None:
        self._release(_DRAIN, now_ns, self.stages)
        self.settle(now_ns)

    def forget(self, now_ns: int) -> None:
        """Some output will not be delivered after all, so no key may stand for it."""
        self.unshare()
        self.shrink(0, now_ns, [stage for stage in self.stages if stage.rule.suppresses])

    def unshare(self) -> None:
        """Other replicas will not learn the keys opened so far."""
        for note in list(self._unshared):
            self._take_unshared(note)

    def replace(self, stages: list[Stage], now_ns: int) -> None:
        """What the departing rules hold leaves through the old rules.

        If rules change places, all of them let go: a held record could meet a rule again, as its own repeat.
        """
        self.unshare()
        staying = [stage for stage in self.stages if stage in stages]
        in_order = staying == [stage for stage in stages if stage in staying]
        self._release(_DRAIN, now_ns, [stage for stage in self.stages if not (in_order and stage in staying)])
        self.settle(now_ns)
        self.stages = stages
        self.settle(now_ns)

    def settle(self, now_ns: int) -> None:
        """End a step. All its output must have been emitted."""
        if self._unstored or not self._surroundings.holding:
            self._release(_DRAIN, now_ns, self.stages)
            self._unstored = False
        self.size_bytes, self.due_ns = 0, NEVER
        for stage in self.stages:
            while stage.waiting and ((since := stage.rule.held_since()) is None or since > stage.waiting[0][0]):
                stage.waiting.popleft()[1](now_ns)
            self.size_bytes += stage.rule.size_bytes
            if (due_ns := stage.rule.next_due()) is not None:
                self.due_ns = min(self.due_ns, due_ns)

    def _release(self, let_go: Callable[[Rule], Iterable[Chunk]], now_ns: int, stages: Sequence[Stage]) -> None:
        """Have each of these rules in turn let some records go, and send them through the rules after it."""
        for index, stage in enumerate(self.stages):
            for part in let_go(stage.rule) if stage in stages else ():
                self.emit(self.feed(stage.released(part), index + 1, Turn(now_ns, self.max_bytes)))

    def _store_held(self, store: Store, stage: Stage, held: Chunk, turn: Turn) -> None:
        if not self._surroundings.holding:
            return
        payload = dump_records(held)
        if not store.has_room(len(payload)):
            self._unstored = True
            return
        item = store.put(
            Item(Kind.HELD, self.listener, self.tenant, stage.options.identity.encode(), len(held)), payload
        )
        store.then(partial(self.safe.close, self.safe.open()))
        self.noted_bytes += _STORED_BYTES
        stage.waiting.append((turn.now_ns, partial(self._delete_when_safe, store, item)))

    def _delete_when_safe(self, store: Store, item: Item, _now_ns: int) -> None:
        def delete() -> None:
            self.noted_bytes -= _STORED_BYTES
            store.delete(item)

        self.safe.then(delete)

    def _take_unshared(self, note: object) -> list[tuple[bytes, int]]:
        if keys := self._unshared.pop(note, []):
            self.noted_bytes -= _UNSHARED_BYTES + _KEY_BYTES * len(keys)
        return keys

    def _share_later(self, rule: Deduplicator, later: list[Stage], fed: Chunk, outcome: Outcome, now_ns: int) -> None:
        publish, note, by_record = self._surroundings.publish, object(), rule.options.clock == "record"
        if publish is None:
            return
        self._unshared[note] = [
            (outcome.digests[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES], now_ns if t is None or not by_record else t)
            for at, t in itertools.compress(enumerate(fed.times()), outcome.verdicts.translate(_OPENED))
        ]
        self.noted_bytes += _UNSHARED_BYTES + _KEY_BYTES * len(self._unshared[note])

        def share() -> None:
            if keys := self._take_unshared(note):
                publish(rule.prefix, rule.options.window or 0, keys)

        def wait(stages: list[Stage], now_ns: int) -> None:
            if note not in self._unshared:
                return
            if stages:
                stages[0].waiting.append((now_ns, partial(wait, stages[1:])))
            else:
                self.delivered.then(share)

        # The first wait is at the rule itself, only so that it starts once this step's output is owed.
        first = next(stage for stage in self.stages if stage.rule is rule)
        wait([first, *later], now_ns)
