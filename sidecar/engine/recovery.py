"""Saving the rules' state at a stop, and giving it back to them at the next start."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

from sidecar import log
from sidecar.chunk import Chunk, Record
from sidecar.engine.engine import Clock, Engine, Steps
from sidecar.engine.held import stages_left
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.slices import FIRST_SCALE, slices
from sidecar.kernel.types import RELEASED
from sidecar.rules.stateful import Filter
from sidecar.state.counts import Replay
from sidecar.state.database import Item, Kind, Unavailable
from sidecar.state.records import dump_records, load_places, load_records, load_slices
from sidecar.state.store import Store

_MOST_COUNTED = 10_000  # chunks that may be tried again
_ITEM_RECORDS, _PENDING_BYTES = 1000, 4 << 20


class Recovery:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._held: dict[tuple[str, str], deque[Item]] = {}  # not yet back in their rules, by listener and tenant

    def load(self, now_ns: int) -> None:
        """Call it before taking any chunk. It deletes the keys that it loads, so a crash cannot bring them back."""
        store, engine = self._store, self._engine
        streams = store.streams()
        with_keys = [listener for listener, output in engine.outputs.items() if output.load(store, now_ns)]
        for item in () if store.keys_are_stale else store.items(Kind.KEYS):
            if item.listener in with_keys and (page := store.read_unless_damaged(item)):
                pipeline = engine.pipeline(item.listener, item.tenant, now_ns)
                if rule := dict(_labelled_filters(pipeline)).get(item.label):
                    rule.restore(page, now_ns)
                pipeline.end_step(now_ns)
                engine.budgets.enforce([pipeline], now_ns)
        store.discard_keys()
        stored = store.items(Kind.QUEUED, Kind.HELD)
        for item in (*stored, *self._load_counts(streams, now_ns)):
            if item.listener not in engine.outputs:
                log.warning("stored records wait for a listener that is not configured", listener=item.listener)
            elif item.kind == Kind.HELD:
                self._held.setdefault((item.listener, item.tenant), deque()).append(item)

    def _load_counts(self, streams: list[list[Item]], now_ns: int) -> list[Item]:
        """Turn each stream of counts into held records, and return those."""
        store, held, counted = self._store, list[Item](), self._engine.services.counted
        for stream in sorted(streams, key=lambda items: items[-1].id):
            replay, sound = Replay(), []
            for item in stream:
                if (payload := store.read_unless_damaged(item)) is not None:
                    replay.add(payload)
                    sound.append(item)
            owner = Item(Kind.HELD, stream[0].listener, stream[0].tenant)
            held += (store.put(item, payload) for item, payload in _as_held(replay, owner))
            self._give_back(replay, owner, now_ns)
            for key, positions in replay.taken.items():
                counted[key] = counted.pop(key, 0) | positions
            for key in list(islice(counted, max(len(counted) - _MOST_COUNTED, 0))):
                del counted[key]
            store.seal_all()
            store.then(partial(_delete_all, store, sound))
            if store.pending_bytes > _PENDING_BYTES:
                store.commit()
        store.commit()
        return held

    def _give_back(self, replay: Replay, owner: Item, now_ns: int) -> None:
        """The counts that wait for their keys' next records. They are lost if their rule has changed."""
        if owner.listener in self._engine.outputs and (carried := list(replay.carried())):
            pipeline = self._engine.pipeline(owner.listener, owner.tenant, now_ns)
            rules = {stage.options.identity.encode(): stage.rule for stage in reversed(pipeline.stages)}
            for section, key, count in carried:
                if rule := rules.get(section.counter.label):
                    rule.restore_count(section.seed, key, count, now_ns)
            pipeline.end_step(now_ns)
            self._engine.budgets.enforce([pipeline], now_ns)

    def restore_steps(self, clock: Clock) -> Steps:
        """Give held records back to their rules, as far as the outputs have room. Run it until they all are back."""
        for (listener, tenant), items in list(self._held.items()):
            pipeline = self._engine.pipeline(listener, tenant, clock())
            try:
                while (
                    items and pipeline.output.has_room(pipeline) and pipeline.output.accepts_restored(pipeline, tenant)
                ):
                    yield from self._restore(pipeline, items[0], clock)
                    items.popleft()
            except Unavailable as error:
                log.error("cannot read the state folder; trying again", cause=error)
            if not items:
                del self._held[listener, tenant]

    def _restore(self, pipeline: Pipeline, item: Item, clock: Clock) -> Steps:
        if (payload := self._store.read_unless_damaged(item)) is None:
            pipeline.forget(None, clock())
            return
        places = iter(load_places(payload))
        for records in load_slices(payload, RELEASED):
            for piece in slices(records, FIRST_SCALE):
                yield pipeline.tenant
                now_ns = clock()
                self._engine.pipeline(pipeline.listener, pipeline.tenant, now_ns)  # so that it does not look idle
                pipeline.restore(piece, list(islice(places, len(piece))), stages_left(item, pipeline.stages), now_ns)
                pipeline.end_step(now_ns)
                self._engine.budgets.enforce([pipeline], now_ns)
        pipeline.when_safe(partial(self._store.delete, item))

    def save(self, now_ns: int) -> None:
        """Call it last, after a drain, when no sender and no commit is running."""
        store = self._store
        store.seal_all()
        store.commit()  # a folder that was failing may work again
        with_keys = [listener for listener, output in self._engine.outputs.items() if output.save(store, now_ns)]
        failure = store.commit()
        for pipeline in self._engine.pipelines():
            # After the restart a key suppresses copies of its record, so that record must be safe.
            if not failure and pipeline.listener in with_keys and not pipeline.sequence.safe.pending:
                owner, filters = Item(Kind.KEYS, pipeline.listener, pipeline.tenant), _labelled_filters(pipeline)
                saved = [store.put_pages(owner._replace(label=label), rule.snapshot()) for label, rule in filters]
                if pipeline.counts and all(saved) and not pipeline.is_holding:
                    store.then(pipeline.counts.delete)
        store.seal_all()
        if failure := failure or store.commit():
            log.error("cannot write to the state folder", cause=failure)


def _as_held(replay: Replay, owner: Item) -> Iterator[tuple[Item, bytes]]:
    for payload in replay.released():
        yield owner._replace(records=len(load_records(payload))), payload
    by_rule: dict[Item, list[Record]] = {}
    for counter, chunk in replay.records():
        by_rule.setdefault(owner._replace(label=counter.label, note=counter.note), []).extend(chunk.records())
    for item, records in by_rule.items():
        for start in range(0, len(records), _ITEM_RECORDS):
            chunk = Chunk(records[start : start + _ITEM_RECORDS])
            yield item._replace(records=len(chunk)), dump_records(chunk, owner.listener)


def _delete_all(store: Store, items: list[Item]) -> None:
    for item in items:
        store.delete(item)


def _labelled_filters(pipeline: Pipeline) -> Iterator[tuple[bytes, Filter]]:
    """Each filter, with a label that tells it from an identical rule elsewhere in the pipeline."""
    seen: Counter[str] = Counter()
    for stage in pipeline.stages:
        if stage.filter:
            yield f"{stage.options.identity}:{seen[stage.options.identity]}".encode(), stage.filter
        seen[stage.options.identity] += 1
