"""A pipeline runs one tenant's rules on the records of one listener, and writes the result to an `Output`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller

from sidecar import log
from sidecar.chunk import Chunk, both, inverted
from sidecar.engine.counts import StoredCounts
from sidecar.engine.field_watch import FieldWatch
from sidecar.engine.forecast import Forecast
from sidecar.engine.held import HeldCopies
from sidecar.engine.retention import Retention, Settle
from sidecar.engine.sequence import Sequence, Write
from sidecar.engine.sharing import Publish, UnpublishedKeys
from sidecar.engine.slices import FIRST_SCALE
from sidecar.engine.stage import HELD_MASK, Stage
from sidecar.engine.stats import Traffic
from sidecar.engine.timers import NEVER, Timers
from sidecar.kernel.types import EXEMPT, HELD, OPAQUE, RETAINED
from sidecar.options.conditions import Condition
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.stateful import PART_BYTES, Rule
from sidecar.state.records import Place
from sidecar.state.retained.writer import Retainer
from sidecar.state.store import Store

Release = Callable[[Rule], Iterable[Chunk]]
_DRAIN: Release = methodcaller("drain")


class Output:
    """Each listener has one: a `SendQueue` for a relay, the `ResponseCache` for `Process`, or a list for `sidecar run`.

    One that does not deliver at once makes a `Write` for what it takes, and marks it safe and then delivered.
    """

    def write(self, pipeline: "Pipeline", chunk: Chunk, number: int = 0) -> None:
        """Take what the rules made of the chunk that is being processed, or more of the write with this number."""
        raise NotImplementedError

    def write_released(self, pipeline: "Pipeline", chunk: Chunk) -> None:
        """Take records that a rule released for another reason, such as a timer or a full budget."""
        self.write(pipeline, chunk)

    def unretained_writer(self, pipeline: "Pipeline") -> Callable[[Chunk, int], None]:
        """What takes the records of this step, if it turns out that they cannot be retained."""
        return partial(self.write, pipeline)

    def has_room(self, pipeline: "Pipeline") -> bool:
        return True

    def accepts_restored(self, pipeline: "Pipeline", tenant: str) -> bool:
        """Whether records that an earlier run stored for `tenant` may go through this pipeline."""
        return True

    def load(self, store: Store, now_ns: int) -> bool:
        """Take back what `save` stored. Returns False if it is not safe to load the rules' keys as well."""
        return True

    def save(self, store: Store, now_ns: int) -> bool:
        """At a stop, store what is not yet delivered. Returns False if it is not safe to save the rules' keys too."""
        return True

    def unsafe_records(self, now_ns: int) -> int:
        """At exit: how many records are neither delivered nor in the state folder."""
        return 0


@dataclass(slots=True)
class PipelineServices:
    """What all pipelines share."""

    store: Store | None = None
    publish: Publish | None = None  # sends keys to the other replicas
    retainer: Retainer | None = None
    holding: bool = True  # after a drain this is False, and rules release what they take at once
    timers: Timers["Pipeline"] = field(default_factory=Timers)
    unsaved: dict["Pipeline", None] = field(default_factory=dict)  # their stored copies may be out of date
    counted: dict[bytes, int] = field(default_factory=dict)  # by chunk key, a bit for each record taken before a crash


class Pipeline:
    """No record is lost because things happen in this order:

    1. In one step, the records that a rule holds go to the state folder, and the others go to the output.
       Those that it drops or folds are also retained, if the tenant wants that, and then their counts are stored.
    2. The sender is acknowledged when everything from that step and from earlier ones is safe.
    3. A stored copy is deleted when the rule has released its records, and that output is safe in turn.
    4. Other replicas learn a key when its record has left every later rule and has been delivered.
    """

    def __init__(self, listener: str, tenant: str, output: Output, services: PipelineServices) -> None:
        self.listener, self.tenant = listener, tenant
        self.output, self._services = output, services
        self.sequence = Sequence()
        self.stages: list[Stage] = []
        self.exempt: list[Condition] = []
        self._counters: list[Traffic] = []  # of its entry under `tenants`, and of its name
        self._traffic: list[Traffic] = []  # those, and its forecast's own
        self._forecast: Forecast | None = None  # only while it has a dry run
        self.paused = False  # no rule may drop, hold or merge a record
        self.max_bytes = 0  # the tenant's budget
        self.size_bytes = 0  # the memory of its rules
        self.backlog_bytes = 0  # of released records that wait for a caller, which count against the tenant's budget
        self.is_measured = False  # its memory has not grown since the budgets counted it
        self.seen_ns = 0
        self.exempt_watch: FieldWatch | None = None
        self.slice_scale = FIRST_SCALE
        self.copies = HeldCopies(services.store, listener, tenant) if services.store else None
        self.counts: StoredCounts | None = None  # once it has had a rule that holds records or counts
        self.unpublished = UnpublishedKeys(services.publish) if services.publish else None
        self.only_in_memory = False  # in this step a rule took records, and the state folder got no copy of them
        self._retention: Retention | None = None
        self._due_ns = NEVER  # when a rule's timer next fires
        self._folder_was_full = False

    @property
    def is_sent(self) -> bool:
        return not (self.sequence.safe.pending or self.sequence.delivered.pending)

    @property
    def busy(self) -> bool:
        return not self.is_sent or self.is_holding

    @property
    def is_holding(self) -> bool:
        return any(stage.rule.held for stage in self.stages)

    @property
    def overhead_bytes(self) -> int:
        """The memory that it takes to keep track of stored copies and unpublished keys."""
        return (self.copies.size_bytes if self.copies else 0) + (self.unpublished.size_bytes if self.unpublished else 0)

    def set_retained(self, wanted: bool) -> None:
        """Call it whenever the stages have changed."""
        retainer = self._services.retainer if wanted else None
        self._retention = Retention(retainer, self.listener, self.tenant, self._until_retained) if retainer else None
        for stage in self.stages:
            stage.set_retained(retainer is not None)

    def set_counters(self, counters: list[Traffic]) -> None:
        self._counters = counters
        self._traffic = [*counters, self._forecast.traffic] if self._forecast else counters

    def collect(self) -> None:
        """Bring up to date the counters that would cost too much to keep for each chunk."""
        for stage in self.stages:
            stage.collect()
        if self._forecast:
            self._forecast.add_to(self._counters)

    def process(self, chunk: Chunk, context: RuleContext) -> None:
        """Run a sender's records through the rules, and write the result to the output."""
        if (counted := self._services.counted.get(context.chunk_key)) and not context.is_retry:
            chunk = _without_counted(chunk, counted, context)
        given, records, size_bytes = chunk, len(chunk), chunk.size()
        for traffic in self._traffic:
            traffic.received += records
            traffic.received_bytes += size_bytes
        for condition in self.exempt:  # before any rule can edit the fields that they test
            chunk = chunk.flag(condition.test(chunk), EXEMPT)
        if self.exempt_watch and self.exempt_watch.doubts:
            self.exempt_watch.note(chunk, context.now_ns)
        stages = [stage for stage in self.stages if not stage.filter] if context.is_retry else self.stages
        if not context.is_plain and 1 in (opaque := chunk.flagged(OPAQUE)):
            chunk = Chunk.merge([self._apply(chunk.take(inverted(opaque)), stages, context), chunk.take(opaque)])
        else:
            chunk = self._apply(chunk, stages, context)
        if chunk:
            self._write(self.output.write, chunk)
        self.end_step(context.now_ns, given, context)

    def resume(self, chunk: Chunk, stages: list[Stage], now_ns: int) -> None:
        """Run records that a rule had held through these rules. The caller must then `end_step`."""
        if chunk := self._apply(chunk, stages, RuleContext(now_ns, self.max_bytes)):
            self._write(self.output.write_released, chunk)

    def restore(self, chunk: Chunk, places: list[Place | None], stages: list[Stage], now_ns: int) -> None:
        """As `resume`, for records from the state folder, with their places if those were stored."""
        numbers = self._retention.places.add(chunk, places) if self._retention and places else []
        self.resume(chunk, stages, now_ns)
        if self._retention:
            self._retention.places.forget(numbers)

    def end_step(self, now_ns: int, chunk: Chunk | None = None, context: RuleContext | None = None) -> None:
        """Do what must wait until the output has all the records of a step, which may be a sender's `chunk`."""
        if self._folder_was_full or not self._services.holding:
            self._release(_DRAIN, self.stages, now_ns)
        if self.counts and not self.counts.end_step(chunk, context):
            self.only_in_memory = True
            self._release(_DRAIN, self.stages, now_ns)
            self.counts.start_again()
        self.only_in_memory = self._folder_was_full = False
        size_bytes = 0
        for stage in self.stages:
            rule = stage.rule
            if stage.after_release:
                stage.run_callbacks(now_ns)
            size_bytes += rule.size_bytes
            if (due_ns := rule.next_due()) is not None and due_ns < self._due_ns:
                self._due_ns = due_ns
                self._services.timers.set(self, due_ns)
        if self.counts and self.copies:
            self._services.unsaved[self] = None
            self.copies.delete_released(self.when_safe)
        if size_bytes != self.size_bytes or self.counts or self.unpublished:
            self.size_bytes, self.is_measured = size_bytes, False

    def when_safe(self, callback: Callable[[], None]) -> None:
        """Call back once all that it has written so far is safe."""
        self.sequence.safe.then(callback)

    def expire(self, now_ns: int) -> None:
        """Call it when its timer has fired."""
        self._due_ns = NEVER
        self._release(lambda rule: [rule.expire(now_ns)], self.stages, now_ns)
        self.end_step(now_ns)

    def shrink(self, max_bytes: int, now_ns: int, only: list[Stage] | None = None) -> None:
        """Bring each rule within `max_bytes`."""

        def in_parts(rule: Rule) -> Iterable[Chunk]:
            return map(rule.shrink, [*range(rule.size_bytes - PART_BYTES, max_bytes, -PART_BYTES), max_bytes])

        self._release(in_parts, self.stages if only is None else only, now_ns)
        self.end_step(now_ns)

    def drain(self, now_ns: int) -> None:
        self._release(_DRAIN, self.stages, now_ns)
        self.end_step(now_ns)

    def drain_steps(self, stages: list[Stage], clock: Callable[[], int]) -> Iterator[None]:
        """As `drain`, one part in each step. Other work may run between steps, and what it adds may stay held."""
        for stage in list(stages):
            for part in self._parts(stage, _DRAIN):
                self.resume(stage.released(part), self._from(stage)[1:], now_ns := clock())
                self.end_step(now_ns)
                yield
                if stage not in self.stages:
                    return

    def forget(self, refused: Chunk | None, now_ns: int) -> None:
        """These records, or some unknown ones, will not be delivered. So no key may suppress copies of them."""
        self.unpublish()
        for stage in self.stages:
            if stage.filter and refused and all(later.filter for later in self._from(stage)):
                summaries = stage.filter.forget(refused.take(inverted(stage.exempt(refused))))
                self.resume(stage.released(summaries), self._from(stage)[1:], now_ns)
            elif stage.filter:  # a later rule may have changed what it knew them by
                self.shrink(0, now_ns, [stage])
        self.end_step(now_ns)

    def unpublish(self) -> None:
        """Give up telling other replicas about the keys that they do not have yet."""
        if self.unpublished:
            self.unpublished.clear()

    def departing(self, stages: list[Stage]) -> list[Stage]:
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
        self.collect()
        self._forecast = Forecast(stages) if any(stage.options.dry_run for stage in stages) else None
        self.set_counters(self._counters)
        self.stages = stages
        if (store := self._services.store) and not self.counts and any(stage.counts for stage in stages):
            self.counts = StoredCounts(store, self.listener, self.tenant, self.sequence)
        self.end_step(now_ns)

    def follow_counts(self) -> None:
        """Call it whenever the stages, or what they know of one another, have changed."""
        if self.counts:
            self.counts.follow(self.stages)

    def _apply(self, chunk: Chunk, stages: list[Stage], context: RuleContext) -> Chunk:
        is_plain = context.is_plain and not self.exempt
        for stage in stages:
            if not chunk:
                break
            retention = self._retention if stage.is_retained and not context.is_repeated else None
            if self.paused or (retention and retention.retainer.failing):
                chunk, is_plain = chunk.flag(b"\1" * len(chunk), EXEMPT), False
            chunk, fed, outcome = stage.apply(chunk, context, is_plain)
            is_plain = False
            if retention:
                retention.add(stage, fed, outcome, context)
            if HELD in outcome.verdicts:
                self._on_held(stage, fed, outcome, context)
            if stage.keeps_counts and self.counts:
                self.counts.note_outcome(stage, fed, outcome, context)
            if outcome.new_keys and self.unpublished:
                self.unpublished.add(outcome.new_keys, self._from(stage), self.sequence.delivered.then, context.now_ns)
        return chunk

    def _write(self, write: Callable[["Pipeline", Chunk], None], chunk: Chunk) -> None:
        records, size_bytes = len(chunk), chunk.size()
        for traffic in self._traffic:
            traffic.emitted += records
            traffic.emitted_bytes += size_bytes
        if self.counts:
            self.counts.note_output(chunk)
        try:
            write(self, chunk)
        except Exception as error:
            self._block(error)

    def _block(self, error: Exception) -> None:
        """Some records could not be queued, but their keys would suppress a retry. So acknowledge nothing more."""
        log.bug("output could not be queued; its tenant is pushed back until a restart", error, tenant=self.tenant)
        self.sequence.expect_commit()

    def _until_retained(self) -> Settle:
        committed = self.sequence.expect_commit()
        place = Write(self.sequence, self.sequence.written)
        write = self.output.unretained_writer(self)

        def settle(unretained: Chunk | None) -> None:
            try:
                if unretained:
                    write(unretained, place.number)
            except Exception as error:
                self._block(error)
            else:
                place.mark_delivered()
                committed()

        return settle

    def _from(self, stage: Stage) -> list[Stage]:
        return self.stages[self.stages.index(stage) :]

    def _on_held(self, stage: Stage, fed: Chunk, outcome: Outcome, context: RuleContext) -> None:
        mask, places = outcome.verdicts.translate(HELD_MASK), []
        if self._retention and not stage.is_retained and any(later.is_retained for later in self._from(stage)):
            places = self._retention.note_joining(stage, fed.take(mask), context)
        if not self.copies:
            return
        if stage.holds_counts:  # what it releases in this step may be on its way before its counts prove not to fit
            self.only_in_memory |= not (self._services.holding and self.copies.store.has_room(2 * fed.size()))
            return
        if outcome.finished and context.counts is None:  # a relay's sender waits for the output that has them
            unfinished = inverted(outcome.finished)
            places = list(itertools.compress(places, itertools.compress(unfinished, mask)))
            mask = both(mask, unfinished)
        if 1 in mask:
            self._store_held(self.copies, stage, fed.take(mask), places, context.now_ns)

    def _store_held(
        self, copies: HeldCopies, stage: Stage, held: Chunk, places: list[Place | None], now_ns: int
    ) -> None:
        held = held.flag(b"\1" * len(held), RETAINED) if stage.is_retained else held
        if not self._services.holding or stage.held_since() is None:  # they leave in this very step
            self.only_in_memory = True
        elif copies.add(stage, self.stages[: self.stages.index(stage)], held, places, now_ns):
            copies.store.then(self.sequence.expect_commit())
        else:
            self.only_in_memory = self._folder_was_full = True

    def _release(self, release: Release, stages: list[Stage], now_ns: int) -> None:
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
            rescued.extend(self.counts.read_back(stage) if self.counts and stage.holds_counts else ())
            stage.restart()
            self.follow_counts()
            yield Chunk([record._replace(position=0) for chunk in rescued for record in chunk.records()])


def _without_counted(chunk: Chunk, counted: int, context: RuleContext) -> Chunk:
    """A retry, less the records that were counted or delivered before a crash."""
    bits = counted.to_bytes(counted.bit_length() // 8 + 1, "little")
    positions = (divmod(record.position, 8) for record in chunk.records())
    rest = chunk.take(bytes(not (at < len(bits) and bits[at] >> bit & 1) for at, bit in positions))
    if context.counts:
        context.counts.suppressed += len(chunk) - len(rest)
    return rest
