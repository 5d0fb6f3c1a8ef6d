"""The output of `Process`. It builds each response, and keeps it until the caller confirms it or can retry no more."""

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import xxhash
from cachetools import LRUCache

from sidecar import kernel, log
from sidecar.chunk import Chunk, Record, inverted, json_line, sources
from sidecar.config.options import DEFAULT_TENANT
from sidecar.delivery.backlog import (
    ACK_BYTES,
    FRAMING_BYTES,
    Backlog,
    Released,
    ResponseId,
    Unconfirmed,
    packed,
    wire_bytes,
)
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.engine import Engine, Parts
from sidecar.engine.pipeline import Output, Pipeline
from sidecar.engine.sequence import Write
from sidecar.kernel.types import RELEASED, TAG, Shape, TableSpec
from sidecar.rules.base import Counts, RuleContext
from sidecar.state.database import Item, Kind
from sidecar.state.store import Store

LISTENER = "grpc"
PAGE_BYTES = 4_000_000  # a gRPC client refuses a message past 4 MiB, unless it is told otherwise
MESSAGE_BYTES = 1 << 30  # a protobuf message cannot pass 2 GiB
_RESPONSE_BYTES = 900  # CPython's own overhead
_ID_BYTES = 4 << 20  # after a response is evicted, its request id is still remembered, within this much memory
_UNANSWERED = 1000  # different requests with no id that may be retried
_SPOOLED_BYTES = 4 << 20  # a tick spools released records until this much waits for a commit
_ONE_RECORD = Chunk([Record(b"\x80")])  # lets a table of keys serve as a bounded set of ids


class Call(NamedTuple):
    tenant: str  # as the caller or its token named it, so it may be empty
    tag: bytes
    chunk_id: str
    will_confirm: bool
    key: bytes  # equal for a retry, and only for a retry
    repeatable: bool = True  # the caller chose the id, so it can ask again
    as_json: bool = False  # its response has lines of JSON in place of entries
    digest: bytes = b""  # of a request with records and no id; a retry has the same, but so may a new request

    @classmethod
    def of(
        cls, tenant: str, tag: bytes, chunk_id: str, will_confirm: bool, chunk: bytes | None, as_json: bool = False
    ) -> "Call":
        """`chunk` is None for a flush."""
        content = None if chunk is None else xxhash.xxh3_128_digest(chunk)
        request = repr((tenant, tag, chunk_id, content)).encode()
        key = xxhash.xxh3_128_digest(request + b"json" if as_json else request)
        if chunk_id:
            return cls(tenant, tag, chunk_id, will_confirm, key, True, as_json)
        chunk_id = secrets.token_hex(16) if will_confirm else ""
        digest = key + bytes([will_confirm]) if chunk else b""
        return cls(tenant, tag, chunk_id, will_confirm, secrets.token_bytes(16), False, as_json, digest)

    @classmethod
    def push(cls, tenant: str, will_confirm: bool, as_json: bool = False) -> "Call":
        return cls(tenant, b"", secrets.token_hex(16), will_confirm, secrets.token_bytes(16), False, as_json)

    @property
    def id(self) -> ResponseId:
        return self.tenant, self.chunk_id


@dataclass(slots=True, eq=False)
class Response:
    call: Call
    page_bytes: int  # released records that would take it past this wait for another response
    entries: bytes = b""  # what the rules made of the request's chunk
    shape: Shape | None = None  # of `entries`, unless they are JSON; None until it is finished
    count: int = 0  # of msgpack values in `entries`
    released: list[Released] = field(default_factory=list)
    more: bool = False  # released records are left for another response
    counts: Counts = field(default_factory=Counts)
    pipelines: list[Pipeline] = field(default_factory=list)
    unconfirmed: dict[Pipeline, Unconfirmed] = field(default_factory=dict)
    expires_ns: int = 0
    size_bytes: int = 0
    retry: bool = False  # the same request was answered before, and that response has been evicted
    ambiguous: bool = False  # its id has had another response, so a confirmation could mean either
    chunks: list[Chunk] = field(default_factory=list)  # until it is finished: the records for `entries`
    released_room: int = 0  # until it is finished: the bytes left for records that its own chunk releases
    lines: Chunk | None = None  # until it is finished: the request's records, if it was JSON

    def add(self, chunk: Chunk) -> None:
        """Add records to `entries`. JSON is written here, a slice at a time, because that is slow."""
        if self.call.as_json:
            chunk = Chunk([record._replace(source=self._line(record)) for record in chunk.records()])
        if self.shape is None:
            self.chunks.append(chunk)
        else:
            self.append_packed(chunk, self.shape)

    def append_packed(self, chunk: Chunk, shape: Shape) -> None:
        entries, count = (sources(chunk), len(chunk)) if self.call.as_json else kernel.pack_entries(chunk, shape)
        self.entries, self.count = self.entries + entries, self.count + count

    def _line(self, record: Record) -> bytes:
        """A record that no rule has changed is written as it came."""
        if self.lines and 0 <= record.position < len(self.lines):
            sent = self.lines.record(record.position)
            if sent.body == record.body and not record.origin.context:
                return sent.source
        return json_line(record)


class ResponseCache(Output):
    def __init__(self, engine: Engine, memory: MemoryBudget) -> None:
        self._engine, self._memory = engine, memory
        self.backlog = Backlog(engine.services.store)
        self._responses: OrderedDict[bytes, Response] = OrderedDict()  # oldest first
        self._by_tenant: dict[str, OrderedDict[bytes, Response]] = {}
        self._by_id: dict[ResponseId, list[Response]] = {}
        self._tenant_bytes: dict[str, int] = {}
        self._unnamed: set[str] = set()  # tenants that got records from calls that named no tenant
        self._evicted_ids = kernel.Table(TableSpec())
        self._unanswered: LRUCache[bytes, list[Call]] = LRUCache(_UNANSWERED)  # by digest
        self._current: Response | None = None  # the one whose records are going through the rules
        self.replays = self.unconfirmed = 0

    # Building a response.

    def note_unanswered(self, call: Call) -> None:
        """The caller went away. If it gave no id, the next equal request takes this call's place."""
        if call.digest:
            self._unanswered.setdefault(call.digest, []).append(call)

    def resumed(self, call: Call) -> Call:
        """The unanswered call whose place it takes, or else the call itself."""
        if not (calls := self._unanswered.get(call.digest)):
            return call
        if len(calls) == 1:
            del self._unanswered[call.digest]
        return calls.pop(0)

    def cached(self, call: Call) -> Response | None:
        """The response that was already given, if this call is a retry."""
        response = self._responses.get(call.key)
        self.replays += response is not None
        return response

    def over_budget(self) -> list[Pipeline]:
        """The pipelines whose backlog is larger than their tenant's budget, or than its share of a full process."""
        budgets = self._engine.budgets
        share = budgets.max_bytes // (len(self._engine.tenants) if budgets.used_bytes > budgets.max_bytes else 1)
        return [each for each in self.backlog.pipelines() if each.backlog_bytes > min(each.max_bytes, share)]

    def begin(self, call: Call, request_bytes: int, now_ns: int, lines: Chunk | None = None) -> Response:
        """Start a response that is not cached. `process` its records, and then `finish` or `abandon` it.

        No other call with the same tenant and id may begin meanwhile.
        """
        retry = not self._evicted_ids.unknown(_ONE_RECORD, call.key, now_ns)
        ambiguous = retry or call.id in self._by_id
        # A caller that sends more than a page must get more than a page, or its backlog could only grow.
        response = self._begin(call, PAGE_BYTES if request_bytes <= PAGE_BYTES else 2 * request_bytes, now_ns)
        response.retry, response.ambiguous = retry, ambiguous and call.will_confirm
        response.released_room, response.lines = response.page_bytes - request_bytes, lines
        return response

    def process(self, response: Response, parts: Parts, context: RuleContext) -> None:
        response.counts.received += sum(map(len, parts.values()))
        response.pipelines = list(dict.fromkeys([*response.pipelines, *parts]))
        context.counts, context.is_retry = response.counts, response.retry
        context.chunk_key = response.call.key
        self._current = response
        try:
            self._engine.process(parts, context)
        finally:
            self._current = None

    def write(self, pipeline: Pipeline, chunk: Chunk, number: int = 0) -> None:
        """Put a pipeline's output in the current response. Released records that do not fit go to the backlog."""
        response = self._current
        assert response
        if 1 in (released := chunk.flagged(RELEASED)):
            if response.call.as_json:
                size_bytes = wire_bytes(packed(pipeline, chunk.take(released), as_json=True))
            else:
                size_bytes = chunk.size(released) + FRAMING_BYTES * released.count(1)
            if size_bytes > response.released_room:
                self.write_released(pipeline, chunk.take(released))
                chunk, released = chunk.take(inverted(released)), b""
            response.released_room -= size_bytes
        unconfirmed = response.unconfirmed.setdefault(pipeline, Unconfirmed())
        # The caller sends its own records again if it gets no answer, so they are safe.
        unconfirmed.writes.append(Write(pipeline.sequence, is_safe=True))
        if 1 not in released:
            response.add(chunk)
            return
        self.backlog.keep(pipeline, unconfirmed, chunk.take(released))
        self._add_by_tag(response, pipeline, chunk)

    def _add_by_tag(self, response: Response, pipeline: Pipeline, chunk: Chunk) -> None:
        for tag, part in chunk.split(TAG):
            if tag == response.call.tag:
                response.add(part)
            else:
                response.released += packed(pipeline, part, response.call.as_json)

    def write_released(self, pipeline: Pipeline, chunk: Chunk) -> None:
        self.backlog.keep(pipeline, unconfirmed := Unconfirmed(), chunk)
        if (response := self._current) and pipeline.only_in_memory and pipeline in response.pipelines:
            # They have no stored copy, so this response must carry them, or wait until they have one.
            released = packed(pipeline, chunk, response.call.as_json)
            if wire_bytes(released) <= response.released_room or not self._spool_now(pipeline, unconfirmed):
                response.unconfirmed.setdefault(pipeline, Unconfirmed()).extend(unconfirmed)
                response.released += released
                response.released_room -= wire_bytes(released)
                return
        self.backlog.add(pipeline, unconfirmed)

    def _spool_now(self, pipeline: Pipeline, unconfirmed: Unconfirmed) -> bool:
        """False if the state folder has no room for all of it."""
        while self.backlog.spool():
            pass
        store = self._engine.services.store
        if not (store and all(piece.item for piece in unconfirmed.pieces)):
            return False
        store.then(pipeline.sequence.expect_commit())
        return True

    def unretained_writer(self, pipeline: Pipeline) -> Callable[[Chunk, int], None]:
        response = self._current if self._current and pipeline in self._current.pipelines else None
        return partial(self._add_unretained, response, pipeline)

    def _add_unretained(self, response: Response | None, pipeline: Pipeline, chunk: Chunk, number: int) -> None:
        """The response has been waiting for these records to be retained, so it can still carry them."""
        self.backlog.keep(pipeline, unconfirmed := Unconfirmed(), chunk, number)
        if response:
            self._add_by_tag(response, pipeline, chunk)
            response.counts.suppressed -= min(len(chunk), response.counts.suppressed)
            is_cached = self._responses.get(response.call.key) is response
            if is_cached:
                self._charge(response, 2 * unconfirmed.size_bytes)
            if is_cached or not response.shape:  # it can still be confirmed
                response.unconfirmed.setdefault(pipeline, Unconfirmed()).extend(unconfirmed)
                return
        self.backlog.add(pipeline, unconfirmed)

    def finish(self, response: Response, shape: Shape, now_ns: int) -> Response:
        chunks, response.chunks, response.lines, response.shape = response.chunks, [], None, shape
        response.append_packed(chunks[0] if len(chunks) == 1 else Chunk.merge(chunks), shape)
        if not response.call.tenant:
            self._unnamed.update(pipeline.tenant for pipeline in response.pipelines)
        return self._finish(response, now_ns)

    def abandon(self, response: Response, now_ns: int) -> None:
        """Only a part of its chunk has been through the rules, and the caller will be told to send it all again."""
        response.page_bytes = 0
        self._evict(self.finish(response, "entries", now_ns), now_ns)

    def flushed_by(self, call: Call) -> list[Pipeline]:
        return self._pipelines({call.tenant} if call.tenant else self._unnamed)

    def flush(self, call: Call, page_bytes: int, now_ns: int) -> Response:
        if response := self.cached(call):
            return response
        pipelines = self.flushed_by(call)
        for unanswered in itertools.chain.from_iterable(self._unanswered.values()):  # they may have released records
            if (response := self._responses.get(unanswered.key)) and not set(response.pipelines).isdisjoint(pipelines):
                self._evict(response, now_ns)
        for pipeline in pipelines:
            pipeline.drain(now_ns)
        return self.collect(call, [pipeline.tenant for pipeline in pipelines], page_bytes, now_ns)

    def collect(self, call: Call, names: Iterable[str], page_bytes: int, now_ns: int) -> Response:
        """A response with a page of these tenants' backlog."""
        response = self._begin(call, page_bytes, now_ns)
        response.pipelines = self._pipelines(names)
        return self._finish(response, now_ns)

    def has_backlog(self, name: str) -> bool:
        return any(pipeline in self.backlog for pipeline in self._pipelines([name]))

    # What becomes of a response.

    def sent(self, response: Response, now_ns: int) -> None:
        if not response.call.will_confirm:
            self._confirm(response)
            if not response.call.repeatable:
                self._evict(response, now_ns)

    def unsent(self, response: Response, now_ns: int) -> None:
        """The caller went away. If it chose an id or sent records, it may ask again."""
        if response.call.digest:  # it may instead send them in other chunks, and they must pass then
            pipelines = list(response.unconfirmed)
            for pipeline in pipelines:
                pipeline.forget(None, now_ns)
            self._engine.budgets.enforce(pipelines, now_ns)
        elif not response.call.repeatable:
            self._evict(response, now_ns)

    def confirm(self, tenant: str, chunk_ids: Iterable[str], now_ns: int) -> None:
        for chunk_id in chunk_ids:
            self.backlog.confirm_late((tenant, chunk_id))
            for response in list(self._by_id.get((tenant, chunk_id), ())):
                self._confirm(response)
                self._evict(response, now_ns)
                if response.more:
                    for pipeline in response.pipelines:
                        self.backlog.on_waiting(pipeline.tenant)

    def tick(self, now_ns: int) -> None:
        while self._responses and (oldest := next(iter(self._responses.values()))).expires_ns < now_ns:
            self._evict(oldest, now_ns)
        if len(self._unnamed) > 2 * len(self._engine.tenants):
            self._unnamed &= self._engine.tenants.keys()
        store = self._engine.services.store
        while store and store.pending_bytes < _SPOOLED_BYTES and self.backlog.spool():
            pass

    # Budgets, and the state folder.

    def has_room(self, pipeline: Pipeline) -> bool:
        return not self._memory.over_share(pipeline.backlog_bytes)

    def accepts_restored(self, pipeline: Pipeline, tenant: str) -> bool:
        """Past `max_tenants`, names share a pipeline, and another tenant's caller would collect the records."""
        if pipeline.tenant == tenant and (tenant == DEFAULT_TENANT or self._engine.config.tenant_from):
            self._unnamed.add(tenant)  # the records may have come in a call that named no tenant
        return pipeline.tenant == tenant

    def load(self, store: Store, now_ns: int) -> bool:
        """If the rules had their keys and we lacked the ids, a retry would be suppressed as a repeat."""
        pages = [] if store.keys_are_stale else [store.read_unless_damaged(item) for item in store.items(Kind.IDS)]
        for page in filter(None, pages):
            self._evicted_ids.load(page, now_ns)
        return None not in pages

    def save(self, store: Store, now_ns: int) -> bool:
        self._evict_all(now_ns)
        while self.backlog.spool():
            pass
        store.commit()  # the records matter more than the ids, and their older copies can now be deleted
        return store.put_pages(Item(Kind.IDS, LISTENER), iter(partial(self._evicted_ids.dump, 20_000), b""))

    def unsafe_records(self, now_ns: int) -> int:
        self._evict_all(now_ns)
        return sum(len(piece.chunk) for _, each in self.backlog for piece in each.pieces if not piece.write.is_safe)

    def _pipelines(self, names: Iterable[str]) -> list[Pipeline]:
        tenants = filter(None, map(self._engine.tenants.get, sorted(names)))
        return [tenant.pipelines[LISTENER] for tenant in tenants if LISTENER in tenant.pipelines]

    def _begin(self, call: Call, page_bytes: int, now_ns: int) -> Response:
        """A caller that has restarted may use an id again for other records. That must not confirm the old response."""
        for earlier in list(self._by_id.get(call.id, ())):
            if earlier.unconfirmed and earlier.call.will_confirm:
                self._evict(earlier, now_ns)
        return Response(call, page_bytes)

    def _add_backlog(self, response: Response, now_ns: int) -> None:
        room = response.page_bytes - len(response.entries) - wire_bytes(response.released)
        by_tag: dict[tuple[str, bytes], list[bytes]] = {}
        for pipeline in filter(self.backlog.__contains__, response.pipelines):
            page_bytes = 0 if by_tag else response.page_bytes
            taken, released = self.backlog.take(pipeline, room, page_bytes, response.call.as_json)
            if released:
                response.unconfirmed.setdefault(pipeline, Unconfirmed()).extend(taken)
                self._engine.budgets.enforce([pipeline], now_ns)
            room -= wire_bytes(released)
            for tenant, tag, entries in released:
                by_tag.setdefault((tenant, tag), []).append(entries)
        response.released += [(tenant, tag, b"".join(entries)) for (tenant, tag), entries in by_tag.items()]
        response.more = any(pipeline in self.backlog for pipeline in response.pipelines)

    def _finish(self, response: Response, now_ns: int) -> Response:
        """Add a page of the backlog, and cache the response."""
        self._add_backlog(response, now_ns)
        call, response.expires_ns = response.call, now_ns + self._engine.config.retry_window
        self.backlog.forget_id(call.id)  # from now on the id means this response
        size_bytes = _RESPONSE_BYTES + len(response.entries) + sum(len(r[2]) for r in response.released)
        size_bytes += sum(ACK_BYTES + each.size_bytes for each in response.unconfirmed.values())
        self._responses[call.key] = self._by_tenant.setdefault(call.tenant, OrderedDict())[call.key] = response
        self._by_id.setdefault(call.id, []).append(response)
        self._charge(response, size_bytes)
        # Responses take at most half of the budget. The tenant with the most loses its oldest, but never this one.
        while self._memory.response_bytes > self._memory.limit_bytes // 2:
            largest = max(self._tenant_bytes, key=self._tenant_bytes.__getitem__)
            if (oldest := next(iter(self._by_tenant[largest].values()))) is response:
                break
            self._evict(oldest, now_ns)
        return response

    def _charge(self, response: Response, size_bytes: int) -> None:
        response.size_bytes += size_bytes
        self._tenant_bytes[response.call.tenant] = self._tenant_bytes.get(response.call.tenant, 0) + size_bytes
        self._memory.response_bytes += size_bytes

    def _confirm(self, response: Response) -> None:
        by_pipeline, response.unconfirmed = response.unconfirmed, {}
        for pipeline, unconfirmed in by_pipeline.items():
            if response.ambiguous and unconfirmed.pieces:  # the caller may mean the other response, so send them again
                self.backlog.add(pipeline, unconfirmed)
            else:
                self.backlog.confirm(pipeline, unconfirmed)

    def _evict_all(self, now_ns: int) -> None:
        for response in list(self._responses.values()):
            self._evict(response, now_ns)

    def _evict(self, response: Response, now_ns: int) -> None:
        """If it was never confirmed, its released records go back to the backlog, and its tenants forget their keys."""
        call = response.call
        if self._responses.get(call.key) is not response:
            return
        del self._responses[call.key], self._by_tenant[call.tenant][call.key]
        self._by_id[call.id].remove(response)
        if not self._by_id[call.id]:
            del self._by_id[call.id]
        self._tenant_bytes[call.tenant] -= response.size_bytes
        if not self._by_tenant[call.tenant]:
            del self._by_tenant[call.tenant], self._tenant_bytes[call.tenant]
        self._memory.response_bytes -= response.size_bytes
        self._memory.on_freed()
        if call.repeatable:
            self._evicted_ids.admit(_ONE_RECORD, call.key, now_ns, _ID_BYTES)
        by_pipeline, response.unconfirmed = response.unconfirmed, {}
        if not by_pipeline:
            return
        self.unconfirmed += 1
        log.warning("an answer was never confirmed; its tenant forgets its keys", tenant=call.tenant)
        for pipeline, unconfirmed in by_pipeline.items():
            if unconfirmed.pieces:
                self.backlog.add(pipeline, unconfirmed, None if response.ambiguous else call.id)
            pipeline.forget(None, now_ns)
        for pipeline, unconfirmed in by_pipeline.items():
            if not unconfirmed.pieces:
                self.backlog.confirm(pipeline, unconfirmed)
        self._engine.budgets.enforce(by_pipeline, now_ns)  # the summaries that they released may have made a rule grow
