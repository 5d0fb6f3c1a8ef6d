"""`Process`: answers kept for retries, and released records waiting for a caller."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from sidecar import kernel, log
from sidecar.chunk import Chunk, Record, inverted
from sidecar.config.options import DEFAULT_TENANT
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.engine import Engine, Parts
from sidecar.engine.pipeline import PendingAck, Pipeline
from sidecar.engine.slices import FIRST_SCALE, slices
from sidecar.engine.stats import Counts
from sidecar.kernel.types import RELEASED, TAG, Shape, TableSpec

LISTENER = "grpc"
_ANSWER_BYTES, _DEBT_BYTES, _RECORD_BYTES = 900, 400, 100  # overheads in memory
_ID_BYTES = 4 << 20  # for the ids of answers that are gone
PAGE_BYTES = 4_000_000  # a gRPC client refuses a message past 4 MiB, unless it is told otherwise
MESSAGE_BYTES = 1 << 30  # a protobuf message ends at 2 GiB
_FRAMING_BYTES = 24  # around each tag's released records, or at most around one bare record
_GROWING_CALLS = 4  # that may each leave a tenant further past its budget, before it is pushed back
_ONE_RECORD = Chunk([Record(b"\x80")])  # lets a table of keys serve as a bounded set of ids


class Call(NamedTuple):
    tenant: str  # as the caller or its token named it; may be empty
    tag: bytes
    chunk_id: str
    will_confirm: bool
    key: bytes  # equal for a retry, and only for a retry
    repeatable: bool = True  # the caller chose the id, so it can ask again

    @classmethod
    def of(cls, tenant: str, tag: bytes, chunk_id: str, will_confirm: bool, chunk: bytes | None) -> "Call":
        """`chunk` is None for a flush."""
        if not chunk_id:
            return cls(tenant, tag, secrets.token_hex(16) * will_confirm, will_confirm, secrets.token_bytes(16), False)
        content = None if chunk is None else xxhash.xxh3_128_digest(chunk)
        key = xxhash.xxh3_128_digest(repr((tenant, tag, chunk_id, content)).encode())
        return cls(tenant, tag, chunk_id, will_confirm, key)

    @classmethod
    def push(cls, tenant: str, will_confirm: bool) -> "Call":
        return cls(tenant, b"", secrets.token_hex(16), will_confirm, secrets.token_bytes(16), repeatable=False)


def _memory_of(chunk: Chunk) -> int:
    return 2 * chunk.size() + _RECORD_BYTES * len(chunk) + _DEBT_BYTES


def _packed(pipeline: Pipeline, chunk: Chunk) -> list[tuple[str, bytes, bytes]]:
    return [(pipeline.tenant, tag, kernel.pack_entries(part, "entries")[0]) for tag, part in chunk.split(TAG)]


def _wire_bytes(released: Iterable[tuple[str, bytes, bytes]]) -> int:
    return sum(4 * len(tenant) + len(tag) + len(entries) + _FRAMING_BYTES for tenant, tag, entries in released)


@dataclass(slots=True, eq=False)
class _Owed:
    acks: list[PendingAck] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # the records among them that the caller never had
    size_bytes: int = 0
    answered: tuple[str, str] | None = None  # the tenant and id of the dropped answer that they came back from

    def keep(self, pipeline: Pipeline, chunk: Chunk) -> None:
        for piece in slices(chunk, FIRST_SCALE):  # small, so that they fill pages evenly
            self.chunks.append(Chunk(piece.records()))  # a copy, so as not to keep a larger buffer alive
            self.size_bytes += _memory_of(piece)
            pipeline.backlog_bytes += _memory_of(piece)

    def split(self, pipeline: Pipeline, count: int) -> "_Owed":
        """Take out the first chunks. They are owed in the same place in the lane's order as the rest."""
        first = _Owed([pipeline.share(min(self.acks, key=lambda ack: ack.safe.place))], self.chunks[:count])
        first.size_bytes = sum(map(_memory_of, first.chunks))
        del self.chunks[:count]
        self.size_bytes -= first.size_bytes
        return first

    def absorb(self, other: "_Owed") -> None:
        self.acks += other.acks
        self.chunks += other.chunks
        self.size_bytes += other.size_bytes

    def pay(self, pipeline: Pipeline) -> None:
        pipeline.backlog_bytes -= self.size_bytes
        for ack in self.acks:
            pipeline.pay(ack)


@dataclass(slots=True)
class _Growth:
    """A tenant whose uncollected records are past its budget."""

    backlog_bytes: int
    admitted_ns: int
    calls: int = 0  # admitted since the backlog last fell


@dataclass(slots=True, eq=False)
class Response:
    call: Call
    page_bytes: int  # released records that would take it past this wait for another answer
    expires_ns: int = 0
    entries: bytes = b""  # what became of the request's chunk
    count: int = 0  # of msgpack values in `entries`
    released: list[tuple[str, bytes, bytes]] = field(default_factory=list)  # tenant, tag, entries
    counts: Counts = field(default_factory=Counts)
    pipelines: list[Pipeline] = field(default_factory=list)
    owed: dict[Pipeline, _Owed] = field(default_factory=dict)
    size_bytes: int = 0
    ambiguous: bool = False  # its id has had another answer, so a confirmation could mean either
    retry: bool = False  # the same request has been answered before, and that answer is gone
    more: bool = False  # released records are left for another answer
    own: list[Chunk] = field(default_factory=list)  # until it is finished: what will make `entries`
    released_room: int = 0  # until it is finished: the bytes left for records that this chunk releases


class ResponseCache:
    def __init__(self, engine: Engine, memory: MemoryBudget) -> None:
        self._engine, self._memory = engine, memory
        engine.outlets[LISTENER] = self._park
        self._answers: OrderedDict[bytes, Response] = OrderedDict()  # oldest first
        self._by_tenant: dict[str, OrderedDict[bytes, Response]] = {}
        self._by_id: dict[tuple[str, str], list[Response]] = {}
        self._tenant_bytes: dict[str, int] = {}
        self._waiting: dict[Pipeline, dict[_Owed, None]] = {}  # each an ordered set
        self._returned: dict[tuple[str, str], dict[Pipeline, _Owed]] = {}  # what is parked, by `answered`
        self._unnamed: set[str] = set()  # tenants fed by calls that named none
        self._growth: WeakKeyDictionary[Pipeline, _Growth] = WeakKeyDictionary()
        self._feeding: Response | None = None
        self.ids = kernel.Table(TableSpec())
        self.on_waiting: Callable[[str], None] = lambda tenant: None
        self.replays = self.unconfirmed = 0

    def recall(self, call: Call) -> Response | None:
        """The answer already given, if this is a retry."""
        answer = self._answers.get(call.key)
        self.replays += answer is not None
        return answer

    def admits(self, pipeline: Pipeline, now_ns: int) -> bool:
        """False if the tenant's callers keep sending records without collecting and confirming what rules release.

        A call is still let in now and then, at doubling intervals, so that a caller that has been mended can catch up.
        """
        config, crowd = self._engine.config, len(self._engine.tenant_states)
        fair_bytes = config.max_size // crowd if self._engine.size_bytes > config.max_size else config.max_size
        if pipeline.waiting_bytes <= min(pipeline.max_bytes, fair_bytes):
            return True
        growth = self._growth.get(pipeline)
        if growth is None or pipeline.backlog_bytes < growth.backlog_bytes:
            growth = self._growth[pipeline] = _Growth(pipeline.backlog_bytes, now_ns)
        excess = growth.calls - _GROWING_CALLS
        if excess >= 0 and now_ns < growth.admitted_ns + (config.retry_window << excess):
            return False
        growth.backlog_bytes, growth.admitted_ns, growth.calls = pipeline.backlog_bytes, now_ns, growth.calls + 1
        return True

    def begin(self, call: Call, request_bytes: int, now_ns: int) -> Response:
        """Start the answer to a chunk that `recall` does not know. `feed` its records, and then `finish` or `abandon`.

        No other call with the same tenant and id may begin meanwhile.
        """
        retry = not self.ids.unknown(_ONE_RECORD, call.key, now_ns)
        ambiguous = retry or (call.tenant, call.chunk_id) in self._by_id
        # A caller that sends more than a page must be given more too, or its backlog could only grow.
        answer = self._begin(call, PAGE_BYTES if request_bytes <= PAGE_BYTES else 2 * request_bytes, now_ns)
        answer.retry, answer.ambiguous = retry, ambiguous and call.will_confirm
        answer.released_room = answer.page_bytes - request_bytes
        return answer

    def feed(self, answer: Response, parts: Parts, now_ns: int, remote_keys: Mapping[bytes, int] | None = None) -> None:
        answer.counts.received += sum(len(chunk) for _, chunk in parts)
        pipelines = [self._engine.pipeline(LISTENER, name, now_ns) for name, _ in parts]
        answer.pipelines = list(dict.fromkeys(answer.pipelines + pipelines))
        self._feeding = answer
        try:
            self._engine.process(
                LISTENER,
                parts,
                now_ns,
                outlet=partial(self._add, answer),
                counts=answer.counts,
                retry=answer.retry,
                remote_keys=remote_keys,
            )
        finally:
            self._feeding = None

    def finish(self, answer: Response, shape: Shape, now_ns: int) -> Response:
        own, answer.own = answer.own, []
        answer.entries, answer.count = kernel.pack_entries(own[0] if len(own) == 1 else Chunk.merge(own), shape)
        if not answer.call.tenant:
            self._unnamed.update(pipeline.tenant for pipeline in answer.pipelines)
        return self._finish(answer, now_ns)

    def abandon(self, answer: Response, now_ns: int) -> None:
        """Only a part of its chunk has been through the rules, and the caller will be told to send it all again."""
        answer.page_bytes = 0
        self._drop(self.finish(answer, "entries", now_ns), now_ns)

    def _add(self, answer: Response, pipeline: Pipeline, chunk: Chunk) -> None:
        """Put a lane's output in the answer. Released records that do not fit wait for another one."""
        if 1 in (held := chunk.flagged(RELEASED)):
            size_bytes = chunk.size(held) + _FRAMING_BYTES * held.count(1)
            if size_bytes > answer.released_room and not pipeline.only_in_memory:
                self._park(pipeline, chunk.take(held))
                chunk, held, answer.released_room = chunk.take(inverted(held)), b"", 0  # later ones must not overtake
            else:
                answer.released_room -= size_bytes
        owed = answer.owed.setdefault(pipeline, _Owed())
        owed.acks.append(pipeline.owe())
        if 1 not in held:
            answer.own.append(chunk)
            return
        owed.keep(pipeline, chunk.take(held))
        for tag, part in chunk.split(TAG):
            if tag == answer.call.tag:
                answer.own.append(part)
            else:
                answer.released += _packed(pipeline, part)

    def flushed_by(self, call: Call) -> list[Pipeline]:
        return self._pipelines({call.tenant} if call.tenant else self._unnamed)

    def flush(self, call: Call, page_bytes: int, now_ns: int) -> Response:
        if answer := self.recall(call):
            return answer
        pipelines = self.flushed_by(call)
        for pipeline in pipelines:
            pipeline.drain(now_ns)
        return self.collect(call, [pipeline.tenant for pipeline in pipelines], page_bytes, now_ns)

    def collect(self, call: Call, names: Iterable[str], page_bytes: int, now_ns: int) -> Response:
        """An answer with a page of what waits for these tenants."""
        answer = self._begin(call, page_bytes, now_ns)
        answer.pipelines = self._pipelines(names)
        return self._finish(answer, now_ns)

    def waiting(self, name: str) -> bool:
        return any(pipeline in self._waiting for pipeline in self._pipelines([name]))

    def adopt(self, name: str) -> None:
        """Records restored for this tenant may have come from a call that named none."""
        if name == DEFAULT_TENANT or self._engine.config.tenant_from:
            self._unnamed.add(name)

    def sent(self, answer: Response, now_ns: int) -> None:
        if not answer.call.will_confirm:
            self._pay(answer)
            if not answer.call.repeatable:
                self._drop(answer, now_ns)

    def unsent(self, answer: Response, now_ns: int) -> None:
        """The caller went away. With an id it may ask again."""
        if not answer.call.repeatable:
            self._drop(answer, now_ns)

    def confirm(self, tenant: str, chunk_ids: Iterable[str], now_ns: int) -> None:
        """A late confirmation still counts: an answer too large to keep would otherwise be given again for ever."""
        for chunk_id in chunk_ids:
            for pipeline, owed in self._returned.pop((tenant, chunk_id), {}).items():
                self._unpark(pipeline, owed)
                owed.pay(pipeline)
            for answer in list(self._by_id.get((tenant, chunk_id), ())):
                self._pay(answer)
                self._drop(answer, now_ns)
                for pipeline in answer.pipelines if answer.more else ():
                    self.on_waiting(pipeline.tenant)

    def tick(self, now_ns: int) -> None:
        while self._answers and (oldest := next(iter(self._answers.values()))).expires_ns < now_ns:
            self._drop(oldest, now_ns)
        if len(self._unnamed) > 2 * len(self._engine.tenant_states):
            self._unnamed &= self._engine.tenant_states.keys()

    def close(self, now_ns: int) -> Iterator[tuple[Pipeline, list[Chunk], list[PendingAck]]]:
        """No caller will come again. Yields what is still owed."""
        for answer in list(self._answers.values()):
            self._drop(answer, now_ns)
        for pipeline, waiting in self._waiting.items():
            yield pipeline, [c for owed in waiting for c in owed.chunks], [d for owed in waiting for d in owed.acks]

    def unsafe_records(self, now_ns: int) -> int:
        """At exit: the released records that no caller took and the state folder does not have."""
        return sum(len(chunk) for pipeline, chunks, _ in self.close(now_ns) if pipeline.safe for chunk in chunks)

    def _pipelines(self, names: Iterable[str]) -> list[Pipeline]:
        tenant_states = filter(None, map(self._engine.tenant_states.get, sorted(names)))
        return [
            tenant_state.pipelines[LISTENER] for tenant_state in tenant_states if LISTENER in tenant_state.pipelines
        ]

    def _park(self, pipeline: Pipeline, chunk: Chunk) -> None:
        owed = _Owed([pipeline.owe()])
        owed.keep(pipeline, chunk)
        if (answer := self._feeding) and pipeline.only_in_memory and pipeline in answer.pipelines:
            # With no stored copy, a crash would lose them once this call is answered. So they go in its answer.
            answer.owed.setdefault(pipeline, _Owed()).absorb(owed)
            answer.released += _packed(pipeline, chunk)
        else:
            self._return(pipeline, owed)

    def _return(self, pipeline: Pipeline, owed: _Owed) -> None:
        self._waiting.setdefault(pipeline, {})[owed] = None
        pipeline.waiting_bytes += owed.size_bytes
        self.on_waiting(pipeline.tenant)

    def _unpark(self, pipeline: Pipeline, owed: _Owed) -> None:
        del self._waiting[pipeline][owed]
        if not self._waiting[pipeline]:
            del self._waiting[pipeline]
        pipeline.waiting_bytes -= owed.size_bytes
        if owed.answered:
            self._returned.pop(owed.answered, None)

    def _begin(self, call: Call, page_bytes: int, now_ns: int) -> Response:
        """An id used again for other content, as by a caller that has restarted, must not confirm the old answer."""
        for earlier in list(self._by_id.get((call.tenant, call.chunk_id), ())):
            if earlier.owed and earlier.call.will_confirm:
                self._drop(earlier, now_ns)
        return Response(call, page_bytes)

    def _add_backlog(self, answer: Response, now_ns: int) -> None:
        """Add what waits for the answer's tenants, oldest first, as far as its page has room."""
        room = answer.page_bytes - len(answer.entries) - _wire_bytes(answer.released)
        backlog: dict[tuple[str, bytes], list[bytes]] = {}
        for pipeline in (pipeline for pipeline in answer.pipelines if pipeline in self._waiting):
            for owed in list(self._waiting[pipeline]):
                count = 0
                for chunk in owed.chunks:
                    size_bytes = _wire_bytes(packed := _packed(pipeline, chunk))
                    fits_no_page = size_bytes > answer.page_bytes > 0 and not backlog
                    if size_bytes > room and not fits_no_page:
                        break
                    count, room = count + 1, room - size_bytes
                    for tenant, tag, entries in packed:
                        backlog.setdefault((tenant, tag), []).append(entries)
                if count == len(owed.chunks):
                    self._unpark(pipeline, owed)
                    answer.owed.setdefault(pipeline, _Owed()).absorb(owed)
                    continue
                if count:
                    pipeline.waiting_bytes -= (first := owed.split(pipeline, count)).size_bytes
                    answer.owed.setdefault(pipeline, _Owed()).absorb(first)
                break
            self._engine.balance([pipeline], now_ns)
        answer.released += [(tenant, tag, b"".join(entries)) for (tenant, tag), entries in backlog.items()]
        answer.more = any(pipeline in self._waiting for pipeline in answer.pipelines)

    def _finish(self, answer: Response, now_ns: int) -> Response:
        """Complete the answer, and keep it for a retry."""
        self._add_backlog(answer, now_ns)
        answer.expires_ns = now_ns + self._engine.config.retry_window
        call = answer.call
        self._returned.pop((call.tenant, call.chunk_id), None)  # the id now stands for this answer
        answer.size_bytes = _ANSWER_BYTES + len(answer.entries) + sum(len(r[2]) for r in answer.released)
        answer.size_bytes += sum(_DEBT_BYTES + owed.size_bytes for owed in answer.owed.values())
        self._answers[call.key] = self._by_tenant.setdefault(call.tenant, OrderedDict())[call.key] = answer
        self._by_id.setdefault((call.tenant, call.chunk_id), []).append(answer)
        self._tenant_bytes[call.tenant] = self._tenant_bytes.get(call.tenant, 0) + answer.size_bytes
        self._memory.answer_bytes += answer.size_bytes
        # Answers take at most half of the budget. The tenant with the most gives way, though never the newest answer.
        while self._memory.answer_bytes > self._memory.limit_bytes // 2:
            greediest = max(self._tenant_bytes, key=self._tenant_bytes.__getitem__)
            if (oldest := next(iter(self._by_tenant[greediest].values()))) is answer:
                break
            self._drop(oldest, now_ns)
        return answer

    def _pay(self, answer: Response) -> None:
        owed, answer.owed = answer.owed, {}
        for pipeline, owing in owed.items():
            if answer.ambiguous and owing.chunks:  # the caller may never have had these, so they go out once more
                self._return(pipeline, owing)
            else:
                owing.pay(pipeline)

    def _drop(self, answer: Response, now_ns: int) -> None:
        call = answer.call
        if self._answers.get(call.key) is not answer:
            return
        del self._answers[call.key], self._by_tenant[call.tenant][call.key]
        self._by_id[call.tenant, call.chunk_id].remove(answer)
        if not self._by_id[call.tenant, call.chunk_id]:
            del self._by_id[call.tenant, call.chunk_id]
        self._tenant_bytes[call.tenant] -= answer.size_bytes
        if not self._by_tenant[call.tenant]:
            del self._by_tenant[call.tenant], self._tenant_bytes[call.tenant]
        self._memory.answer_bytes -= answer.size_bytes
        self._memory.on_change()
        if call.repeatable:
            self.ids.admit(_ONE_RECORD, call.key, now_ns, _ID_BYTES)
        if answer.owed:
            self.unconfirmed += 1
            log.warning("an answer was never confirmed; its tenant forgets its keys", tenant=call.tenant)
        for pipeline, owed in answer.owed.items():
            if owed.chunks:
                if not answer.ambiguous:
                    owed.answered = call.tenant, call.chunk_id
                    self._returned.setdefault(owed.answered, {})[pipeline] = owed
                self._return(pipeline, owed)
            pipeline.forget(now_ns)
        for pipeline, owed in answer.owed.items():
            if not owed.chunks:
                owed.pay(pipeline)
        pipelines, answer.owed = list(answer.owed), {}
        if pipelines:  # what they let go may have made a later rule grow
            self._engine.balance(pipelines, now_ns)
