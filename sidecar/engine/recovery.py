"""What one run of the server leaves in the state folder for the next."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from sidecar import log
from sidecar.delivery.memory import MemoryBudget
from sidecar.delivery.response_cache import LISTENER, ResponseCache
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine.engine import Engine
from sidecar.engine.pipeline import Pipeline
from sidecar.engine.slices import FIRST_SCALE, slices
from sidecar.kernel.types import RELEASED
from sidecar.rules.base import RuleContext
from sidecar.rules.deduplicate import Deduplicator
from sidecar.state.database import Item, Kind, StateError, Unavailable
from sidecar.state.records import dump_records, load_slices
from sidecar.state.store import Store


class Recovery:
    def __init__(
        self,
        store: Store,
        engine: Engine,
        memory: MemoryBudget,
        send_queues: Mapping[str, SendQueue],
        response_cache: ResponseCache | None,
    ) -> None:
        self._store, self._engine, self._memory, self._send_queues, self._response_cache = (
            store,
            engine,
            memory,
            send_queues,
            response_cache,
        )
        self._held: dict[tuple[str, str], deque[Item]] = {}  # not yet back in their rules, by listener and tenant
        self._resending: set[int] = set()

    def load(self, now_ns: int) -> None:
        """Call before taking any chunk. Keys are deleted as they are loaded, so that a crash cannot bring them back."""
        store, listeners = self._store, set(self._engine.outlets)
        for item in () if store.keys_are_stale else store.items(Kind.IDS):
            if (page := self._read(item)) is None:
                listeners.discard(LISTENER)  # with its keys and no ids, a retry would look like a repeat
            elif self._response_cache:
                self._response_cache.ids.load(page, now_ns)
        for item in () if store.keys_are_stale else store.items(Kind.KEYS):
            if item.listener in listeners and (page := self._read(item)):
                pipeline = self._engine.pipeline(item.listener, item.tenant, now_ns)
                for label, rule in _tables(pipeline):
                    if label == item.label:
                        rule.load(page, now_ns)
                pipeline.settle(now_ns)
                self._engine.balance([pipeline], now_ns)
        store.discard_keys()
        for item in store.items(Kind.QUEUED, Kind.HELD):
            if item.listener not in self._engine.outlets:
                log.warning("stored records wait for a listener that is not configured", listener=item.listener)
            elif item.kind == Kind.QUEUED:
                self._send_queues[item.listener].restore(
                    self._engine.pipeline(item.listener, item.tenant, now_ns), item
                )
            else:
                self._held.setdefault((item.listener, item.tenant), deque()).append(item)
        self.resend(now_ns)

    def restore_steps(self, clock: Callable[[], int]) -> Iterator[str]:
        """Give held records back to their rules, as far as the budgets have room. Call it until they all are."""
        for (listener, tenant), items in list(self._held.items()):
            pipeline = self._engine.pipeline(listener, tenant, clock())
            if listener == LISTENER and pipeline.tenant != tenant:  # past max_tenants: a stranger would collect them
                continue
            try:
                while items and not self._memory.over_share(self._waiting_bytes(pipeline)):
                    yield from self._resume(pipeline, items[0], clock)
                    items.popleft()
            except Unavailable as error:
                log.error("cannot read the state folder; trying again", cause=error)
            if not items:
                del self._held[listener, tenant]

    def _waiting_bytes(self, pipeline: Pipeline) -> int:
        queue = (
            self._send_queues[pipeline.listener].queues.get(pipeline)
            if pipeline.listener in self._send_queues
            else None
        )
        return queue.blocking_bytes if queue else pipeline.waiting_bytes

    def _resume(self, pipeline: Pipeline, item: Item, clock: Callable[[], int]) -> Iterator[str]:
        if (payload := self._read(item)) is None:
            pipeline.forget(clock())
            return
        if self._response_cache and item.listener == LISTENER:
            self._response_cache.adopt(pipeline.tenant)
        for records in load_slices(payload, RELEASED):
            for piece in slices(records, FIRST_SCALE):
                yield pipeline.tenant
                self._engine.pipeline(
                    pipeline.listener, pipeline.tenant, now_ns := clock()
                )  # so that it does not look idle
                pipeline.emit(
                    pipeline.feed(piece, pipeline.stages_left_for(item), RuleContext(now_ns, pipeline.max_bytes))
                )
                pipeline.settle(now_ns)
                self._engine.balance([pipeline], now_ns)
        pipeline.safe.then(partial(self._store.delete, item))

    def resend(self, now_ns: int) -> None:
        """Queue the dead letters that were asked for again. Call it between commits."""
        if asked := self._store.resends():
            for item in asked:
                if item.id not in self._resending and item.listener in self._send_queues:
                    self._send_queues[item.listener].restore(
                        self._engine.pipeline(item.listener, item.tenant, now_ns), item
                    )
            self._resending = {item.id for item in asked}

    def save(self, now_ns: int) -> None:
        """Call last, after a drain, with no sender or commit running."""
        store = self._store
        store.commit()  # a folder that was failing may work again
        for send_queue in self._send_queues.values():
            send_queue.spool(now_ns)
        for pipeline, chunks, acks in self._response_cache.close(now_ns) if self._response_cache else ():
            payloads = [(len(chunk), dump_records(chunk)) for chunk in chunks]
            if store.has_room(sum(len(payload) for _, payload in payloads), len(payloads)):
                for records, payload in payloads:
                    store.put(Item(Kind.HELD, pipeline.listener, pipeline.tenant, b"", records), payload)
                for ack in acks:
                    store.then(partial(pipeline.safe.close, ack.safe))
        failure = store.commit()
        # A key stands for a record that is safe. With no ids, a retry after the restart would look like a repeat.
        ids_saved = not self._response_cache or self._put_pages(
            Item(Kind.IDS, LISTENER), iter(partial(self._response_cache.ids.dump, 20_000), b"")
        )
        for pipeline in self._engine.pipelines():
            if not (failure or pipeline.safe) and (ids_saved or pipeline.listener != LISTENER):
                for label, rule in _tables(pipeline):
                    self._put_pages(Item(Kind.KEYS, pipeline.listener, pipeline.tenant, label), rule.dump())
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


def _tables(pipeline: Pipeline) -> Iterator[tuple[bytes, Deduplicator]]:
    """Each table with a label that tells it from an identical rule elsewhere in the lane."""
    seen: list[str] = []
    for stage in pipeline.stages:
        if isinstance(stage.rule, Deduplicator):
            yield f"{stage.options.identity}:{seen.count(stage.options.identity)}".encode(), stage.rule
            seen.append(stage.options.identity)
