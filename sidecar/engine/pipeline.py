"""One tenant's records on one listener: its rules, and what is still owed for them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NamedTuple

from sidecar import log
from sidecar.chunk import Chunk, selector
from sidecar.delivery.acks import AckTracker, Ticket
from sidecar.engine.held import HeldCopies
from sidecar.engine.slices import FIRST_SCALE
from sidecar.engine.stage import HELD_MASK, Stage
from sidecar.engine.stats import Counts, Traffic
from sidecar.kernel.types import DIGEST_BYTES, HELD, OPENED
from sidecar.rules.base import PART_BYTES, Outcome, Rule, RuleContext
from sidecar.rules.deduplicate import Deduplicator
from sidecar.state.database import Item, Kind
from sidecar.state.store import Store

NEVER = 2**63
_OPENED, _DRAIN = selector(OPENED), methodcaller("drain")
_UNSHARED_BYTES, _KEY_BYTES = 1000, 160  # CPython's own overhead

Outlet = Callable[["Pipeline", Chunk], None]
"""Takes a lane's output. Before it returns it must `owe` for whatever is not yet delivered."""


@dataclass(slots=True)
class PipelineServices:
    """What all lanes have in common."""

    store: Store | None = None
    publish: Callable[[str, int, Iterable[tuple[bytes, int]]], None] | None = None
    holding: bool = True  # false after a drain: rules then release at once what they take


class PendingAck(NamedTuple):
    safe: Ticket
    delivered: Ticket


class Pipeline:
    """Output is *safe* once the next hop has acknowledged it or the state folder has it; *delivered* in the first case.

    The order of things is the whole of the promise that nothing is lost:
    1. What a rule takes in is put in the state folder, and what comes out is owed, in the same step.
    2. A sender is acknowledged when all that the lane owed up to and including that step is safe.
    3. The stored copy is deleted when the rule has released those records and that output, in turn, is safe.
    4. Other replicas learn a key when its record has left every later rule and has been delivered.
    """

    def __init__(self, listener: str, tenant: str, outlet: Outlet, services: PipelineServices) -> None:
        self.listener, self.tenant, self.outlet = listener, tenant, outlet
        self._services = services
        self.stages: list[Stage] = []
        self.traffic = Traffic()
        self.safe, self.delivered = AckTracker(), AckTracker()
        self.max_bytes = 0  # the most that the tenant could ever be allowed
        self.size_bytes = 0  # of its rules
        self.waiting_bytes = 0  # of output that waits, in memory, for a caller to collect it
        self.backlog_bytes = 0  # the same, with what callers have collected and not yet confirmed
        self.due_ns = NEVER
        self.slice_scale = FIRST_SCALE
        self.copies = HeldCopies(services.store, self.safe) if services.store else None
        self.only_in_memory = False  # in this step a rule took records, and the state folder got no copy of them
        self._unshared_bytes = 0
        self._unshared: dict[object, list[tuple[bytes, int]]] = {}  # keys whose records are not yet delivered
        self._unstored = False  # a rule holds what the state folder had no room for

    @property
    def busy(self) -> bool:
        return bool(self.safe or self.delivered) or any(stage.rule.held for stage in self.stages)

    @property
    def noted_bytes(self) -> int:
        """The memory of its notes on stored copies to delete, and on keys to share."""
        return self._unshared_bytes + (self.copies.size_bytes if self.copies else 0)

    def owe(self) -> PendingAck:
        return PendingAck(self.safe.open(), self.delivered.open())

    def share(self, ack: PendingAck) -> PendingAck:
        """Another debt in the same place in the order."""
        return PendingAck(self.safe.share(ack.safe), self.delivered.share(ack.delivered))

    def pay(self, ack: PendingAck) -> None:
        self.safe.close(ack.safe)
        self.delivered.close(ack.delivered)

    def feed(
        self,
        chunk: Chunk,
        stages: Sequence[Stage],
        context: RuleContext,
        counts: Counts | None = None,
        repeated: bool = False,
    ) -> Chunk:
        """Run some of the lane's rules. The caller must `emit` the result and then `settle`."""
        for stage in stages:
            if not chunk:
                break
            chunk, fed, outcome = stage.apply(chunk, context, counts, repeated)
            if self.copies and HELD in outcome.verdicts:
                self._store_held(self.copies, stage, fed.take(outcome.verdicts.translate(HELD_MASK)), context)
            if isinstance(stage.rule, Deduplicator) and stage.rule.options.shared and OPENED in outcome.verdicts:
                self._share_later(stage.rule, self._after(stage), fed, outcome, context.now_ns)
        return chunk

    def stages_left_for(self, item: Item) -> list[Stage]:
        """The rules that stored records have not yet been through, even if the rules have changed since."""
        if not item.label:
            return []
        identities = [stage.options.identity for stage in self.stages]
        if item.note:
            passed = item.note.split()[1:]
        else:  # the first release noted only the rule that held them
            passed = identities[: identities.index(label)] if (label := item.label.decode()) in identities else []
        left = []
        for stage in self.stages:
            passed.remove(stage.options.identity) if stage.options.identity in passed else left.append(stage)
        return left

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

    def drain_steps(self, stages: Sequence[Stage], clock: Callable[[], int]) -> Iterator[None]:
        """As `drain`, a part in each step. Other work may come between steps, and what it adds may stay held."""
        for stage in list(stages):
            for part in self._parts(stage, _DRAIN):
                self._pass_on(stage, part, now_ns := clock())
                self.settle(now_ns)
                yield
                if stage not in self.stages:
                    return

    def forget(self, now_ns: int) -> None:
        """Some output will not be delivered after all, so no key may stand for it."""
        self.unshare()
        self.shrink(0, now_ns, [stage for stage in self.stages if stage.rule.suppresses])

    def unshare(self) -> None:
        """Other replicas will not learn the keys opened so far."""
        for note in list(self._unshared):
            self._take_unshared(note)

    def departing(self, stages: Sequence[Stage]) -> list[Stage]:
        """The stages that must release what they hold before `stages` take over.

        If rules change places, all of them must: a held record could meet a rule again, as its own repeat.
        """
        staying = [stage for stage in self.stages if stage in stages]
        in_order = staying == [stage for stage in stages if stage in staying]
        return [stage for stage in self.stages if not (in_order and stage in staying)]

    def replace(self, stages: list[Stage], now_ns: int) -> None:
        """What the departing rules hold leaves through the old rules."""
        self.unshare()
        self._release(_DRAIN, now_ns, self.departing(stages))
        self.settle(now_ns)
        self.stages = stages
        self.settle(now_ns)

    def settle(self, now_ns: int) -> None:
        """End a step. All its output must have been emitted."""
        if self._unstored or not self._services.holding:
            self._release(_DRAIN, now_ns, self.stages)
            self._unstored = False
        self.size_bytes, self.due_ns, self.only_in_memory = 0, NEVER, False
        if self.copies:
            self.copies.delete_released()
        for stage in self.stages:
            while stage.waiting and ((since := stage.rule.held_since()) is None or since > stage.waiting[0][0]):
                stage.waiting.popleft()[1](now_ns)
            self.size_bytes += stage.rule.size_bytes
            if (due_ns := stage.rule.next_due()) is not None:
                self.due_ns = min(self.due_ns, due_ns)

    def _release(self, let_go: Callable[[Rule], Iterable[Chunk]], now_ns: int, stages: Sequence[Stage]) -> None:
        """Have each of these rules in turn let some records go, and send them through the rules after it."""
        for stage in self.stages:
            for part in self._parts(stage, let_go) if stage in stages else ():
                self._pass_on(stage, part, now_ns)

    def _after(self, stage: Stage) -> list[Stage]:
        return self.stages[self.stages.index(stage) + 1 :]

    def _pass_on(self, stage: Stage, part: Chunk, now_ns: int) -> None:
        self.emit(self.feed(stage.released(part), self._after(stage), RuleContext(now_ns, self.max_bytes)))

    def _parts(self, stage: Stage, let_go: Callable[[Rule], Iterable[Chunk]]) -> Iterator[Chunk]:
        """What a rule lets go. If the rule fails, the records that it held leave as they came, and it starts afresh."""
        try:
            yield from let_go(stage.rule)
        except Exception as error:
            log.bug(
                "a rule failed while releasing records, and was restarted", error, owner=stage.owner, rule=stage.name
            )
            stage.stats.errors += 1
            self.unshare()
            rescued: list[Chunk] = []
            with contextlib.suppress(Exception):
                rescued.extend(stage.rule.drain())
            rescued.extend(self.copies.read_back(stage) if self.copies else ())
            stage.restart()
            yield Chunk([record._replace(position=0) for chunk in rescued for record in chunk.records()])

    def _store_held(self, copies: HeldCopies, stage: Stage, held: Chunk, context: RuleContext) -> None:
        if not self._services.holding or stage.rule.held_since() is None:  # they leave in this very step
            self.only_in_memory = True
            return
        passed = (each.options.identity for each in self.stages[: self.stages.index(stage)])
        label, note = stage.options.identity.encode(), " ".join(["after", *passed])
        if not copies.add(
            stage, Item(Kind.HELD, self.listener, self.tenant, label, len(held), note=note), held, context.now_ns
        ):
            self.only_in_memory = self._unstored = True

    def _take_unshared(self, note: object) -> list[tuple[bytes, int]]:
        if keys := self._unshared.pop(note, []):
            self._unshared_bytes -= _UNSHARED_BYTES + _KEY_BYTES * len(keys)
        return keys

    def _share_later(self, rule: Deduplicator, later: list[Stage], fed: Chunk, outcome: Outcome, now_ns: int) -> None:
        publish, note, by_record = self._services.publish, object(), rule.options.clock == "record"
        if publish is None:
            return
        self._unshared[note] = [
            (outcome.digests[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES], now_ns if t is None or not by_record else t)
            for at, t in itertools.compress(enumerate(fed.times()), outcome.verdicts.translate(_OPENED))
        ]
        self._unshared_bytes += _UNSHARED_BYTES + _KEY_BYTES * len(self._unshared[note])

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
