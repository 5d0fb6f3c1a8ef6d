"""A pipeline runs one tenant's rules on the records of one listener, and writes the result to an `Output`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

from sidecar import log
from sidecar.chunk import Chunk, inverted
from sidecar.engine.checkpoints import Checkpoints
from sidecar.engine.field_watch import FieldWatch
from sidecar.engine.held import HeldCopies
from sidecar.engine.output import Output
from sidecar.engine.retention import Retention
from sidecar.engine.sharing import Publish, UnpublishedKeys
from sidecar.engine.slices import FIRST_SCALE
from sidecar.engine.stage import HELD_MASK, Stage
from sidecar.engine.stats import Counts, Traffic
from sidecar.kernel.types import EXEMPT, HELD, OPAQUE, RETAINED
from sidecar.options.conditions import Condition
from sidecar.rules.base import PART_BYTES, Rule, RuleContext
from sidecar.state.retained.writer import Retainer
from sidecar.state.store import Store

NEVER = 2**63
Release = Callable[[Rule], Iterable[Chunk]]
_DRAIN: Release = methodcaller("drain")


@dataclass(slots=True)
class PipelineServices:
    """What all pipelines share."""

    store: Store | None = None
    publish: Publish | None = None  # sends keys to the other replicas
    retainer: Retainer | None = None
    holding: bool = True  # after a drain this is False, and rules release what they take at once


class Pipeline:
    """No record is lost because things happen in this order:

    1. In one step, the records that a rule holds go to the state folder, and the others go to the output.
       Those that it drops or folds are also retained, if the tenant wants that.
    2. The sender is acknowledged when everything from that step and from earlier ones is safe.
    3. A stored copy is deleted when the rule has released its records, and that output is safe in turn.
    4. Other replicas learn a key when its record has left every later rule and has been delivered.
    """

    def __init__(self, listener: str, tenant: str, output: Output["Pipeline"], services: PipelineServices) -> None:
        self.listener, self.tenant, self.output, self._services = listener, tenant, output, services
        self.stages: list[Stage] = []
        self.exempt: list[Condition] = []
        self.traffic: Sequence[Traffic] = ()  # the counters of its entry under `tenants`, and of its name
        self.paused = False  # no rule may drop, hold or merge a record
        self.max_bytes = 0  # the tenant's budget
        self.size_bytes = 0  # the memory of its rules
        self.due_ns = NEVER  # when a rule's timer next fires
        self.exempt_watch: FieldWatch | None = None
        self.slice_scale = FIRST_SCALE
        self.copies = HeldCopies(services.store, listener, tenant) if services.store else None
        self.checkpoints = Checkpoints(services.store, listener, tenant) if services.store else None
        self.unpublished = UnpublishedKeys(services.publish) if services.publish else None
        self._retention: Retention | None = None
        self.only_in_memory = False  # in this step a rule took records, and the state folder got no copy of them
        self._folder_was_full = False

    @property
    def busy(self) -> bool:
        is_sent = self.output.is_safe(self) and self.output.is_delivered(self)
        return not is_sent or self.is_holding

    @property
    def is_holding(self) -> bool:
        return any(stage.rule.held for stage in self.stages)

    @property
    def overhead_bytes(self) -> int:
        """The memory that it takes to keep track of stored copies and unpublished keys."""
        return (self.copies.size_bytes if self.copies else 0) + (self.unpublished.size_bytes if self.unpublished else 0)

    def set_retained(self, wanted: bool) -> None:
        """Call it whenever the stages have changed."""
        retainer, wait = self._services.retainer if wanted else None, partial(self.output.wait_for_retention, self)
        self._retention = Retention(retainer, self.listener, self.tenant, wait) if retainer else None
        for stage in self.stages:
            stage.set_retained(retainer is not None)

    def process(
        self,
        chunk: Chunk,
        stages: Sequence[Stage],
        context: RuleContext,
        counts: Counts | None = None,
        repeated: bool = False,
    ) -> None:
        """Run a sender's records through some of the pipeline's rules, and write the result to the output."""
        records, size_bytes = len(chunk), chunk.size()
        for traffic in self.traffic:
            traffic.received += records
            traffic.received_bytes += size_bytes
        for condition in self.exempt:  # before any rule can edit the fields that they test
            chunk = chunk.flag(condition.test(chunk), EXEMPT)
        if self.exempt_watch and self.exempt_watch.doubts:
            self.exempt_watch.note(chunk, context.now_ns)
        if 1 in (opaque := chunk.flagged(OPAQUE)):
            logs = self._apply(chunk.take(inverted(opaque)), stages, context, counts, repeated)
            chunk = Chunk.merge([logs, chunk.take(opaque)])
        else:
            chunk = self._apply(chunk, stages, context, counts, repeated)
        if chunk:
            self._count_output(chunk)
            self.output.write(self, chunk)
        self.end_step(context.now_ns)

    def resume(self, chunk: Chunk, stages: Sequence[Stage], now_ns: int) -> None:
        """Run records that a rule had held through these rules. The caller must then `end_step`."""
        if chunk := self._apply(chunk, stages, RuleContext(now_ns, self.max_bytes)):
            self._count_output(chunk)
            self.output.write_released(self, chunk)

    def end_step(self, now_ns: int) -> None:
        """Do what must wait until the output has all the records of a step."""
        if self._folder_was_full or not self._services.holding:
            self._release(_DRAIN, self.stages, now_ns)
        self.size_bytes, self.due_ns, self.only_in_memory, self._folder_was_full = 0, NEVER, False, False
        if self.copies:
            self.copies.delete_released(self.when_safe)
        if self.checkpoints:
            self.checkpoints.delete_released(self.when_safe)
        for stage in self.stages:
            stage.run_callbacks(now_ns)
            self.size_bytes += stage.rule.size_bytes
            if (due_ns := stage.rule.next_due()) is not None:
                self.due_ns = min(self.due_ns, due_ns)

    def when_safe(self, callback: Callable[[], None]) -> None:
        self.output.when_safe(self, callback)

    def expire(self, now_ns: int) -> None:
        self._release(lambda rule: [rule.expire(now_ns)], self.stages, now_ns)
        self.end_step(now_ns)

    def shrink(self, max_bytes: int, now_ns: int, only: Sequence[Stage] | None = None) -> None:
        """Bring each rule within `max_bytes`."""

        def in_parts(rule: Rule) -> Iterable[Chunk]:
            return map(rule.shrink, [*range(rule.size_bytes - PART_BYTES, max_bytes, -PART_BYTES), max_bytes])

        self._release(in_parts, self.stages if only is None else only, now_ns)
        self.end_step(now_ns)

    def drain(self, now_ns: int) -> None:
        self._release(_DRAIN, self.stages, now_ns)
        self.end_step(now_ns)

    def drain_steps(self, stages: Sequence[Stage], clock: Callable[[], int]) -> Iterator[None]:
        """As `drain`, one part in each step. Other work may run between steps, and what it adds may stay held."""
        for stage in list(stages):
            for part in self._parts(stage, _DRAIN):
                self.resume(stage.released(part), self._from(stage)[1:], now_ns := clock())
                self.end_step(now_ns)
                yield
                if stage not in self.stages:
                    return

    def forget(self, now_ns: int) -> None:
        """Some output will not be delivered after all, so no key may go on suppressing copies of it."""
        self.unpublish()
        self.shrink(0, now_ns, [stage for stage in self.stages if stage.rule.suppresses])

    def unpublish(self) -> None:
        """Give up telling other replicas about the keys that they do not have yet."""
        if self.unpublished:
            self.unpublished.clear()

    def departing(self, stages: Sequence[Stage]) -> list[Stage]:
        """The stages that must release what they hold before `stages` take over.

        If rules change places, all of them must. Otherwise a held record could meet a rule again, as its own repeat.
        """
        staying = [stage for stage in self.stages if stage in stages]
        in_order = staying == [stage for stage in stages if stage in staying]
        return [stage for stage in self.stages if not (in_order and stage in staying)]

    def replace(self, stages: list[Stage], now_ns: int) -> None:
        """What the departing rules hold leaves through the old rules."""
        self.unpublish()
        self._release(_DRAIN, self.departing(stages), now_ns)
        self.end_step(now_ns)
        self.stages = stages
        self.end_step(now_ns)

    def _apply(
        self,
        chunk: Chunk,
        stages: Sequence[Stage],
        context: RuleContext,
        counts: Counts | None = None,
        repeated: bool = False,
    ) -> Chunk:
        for stage in stages:
            if not chunk:
                break
            retention = self._retention if stage.is_retained and not repeated else None  # or the first try did it
            if self.paused or (retention and retention.retainer.failing):
                chunk = chunk.flag(b"\1" * len(chunk), EXEMPT)
            chunk, fed, outcome = stage.apply(chunk, context, counts, repeated)
            if retention:
                retention.add(stage, fed, outcome, context)
            if self.copies and HELD in outcome.verdicts:
                self._store_held(self.copies, stage, fed.take(outcome.verdicts.translate(HELD_MASK)), context.now_ns)
            if self.unpublished and outcome.new_keys:
                when_delivered = partial(self.output.when_delivered, self)
                self.unpublished.add(outcome.new_keys, self._from(stage), when_delivered, context.now_ns)
        return chunk

    def _count_output(self, chunk: Chunk) -> None:
        records, size_bytes = len(chunk), chunk.size()
        for traffic in self.traffic:
            traffic.emitted += records
            traffic.emitted_bytes += size_bytes

    def _from(self, stage: Stage) -> list[Stage]:
        return self.stages[self.stages.index(stage) :]

    def _store_held(self, copies: HeldCopies, stage: Stage, held: Chunk, now_ns: int) -> None:
        held = held.flag(b"\1" * len(held), RETAINED) if stage.is_retained else held
        if not self._services.holding or stage.rule.held_since() is None:  # they leave in this very step
            self.only_in_memory = True
        elif copies.add(stage, self.stages[: self.stages.index(stage)], held, now_ns):
            self.output.wait_for_commit(self, copies.store)
        else:
            self.only_in_memory = self._folder_was_full = True

    def _release(self, release: Release, stages: Sequence[Stage], now_ns: int) -> None:
        """Have each of these rules release some records, and send them through the rules after it."""
        for stage in self.stages:
            for part in self._parts(stage, release) if stage in stages else ():
                self.resume(stage.released(part), self._from(stage)[1:], now_ns)

    def _parts(self, stage: Stage, release: Release) -> Iterator[Chunk]:
        """What a rule releases. If it fails, the records that it held leave as they came, and it starts afresh."""
        try:
            yield from release(stage.rule)
        except Exception as error:
            log.bug(
                "a rule failed while releasing records, and was restarted", error, owner=stage.owner, rule=stage.name
            )
            stage.stats.errors += 1
            self.unpublish()
            rescued: list[Chunk] = []
            with contextlib.suppress(Exception):
                rescued.extend(stage.rule.drain())
            rescued.extend(self.copies.read_back(stage) if self.copies else ())
            stage.restart()
            yield Chunk([record._replace(position=0) for chunk in rescued for record in chunk.records()])
