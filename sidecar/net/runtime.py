"""What every listener works with: the engine, the memory budget, the scheduler and the clock."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

from prometheus_client import Histogram

from sidecar import log
from sidecar.chunk import Chunk
from sidecar.config.options import Config
from sidecar.delivery.backpressure import Backpressure
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.engine import Engine, Parts
from sidecar.engine.pipeline import PipelineServices
from sidecar.engine.slices import FIRST_SCALE, fits, rescale, slice_at
from sidecar.engine.stage import is_plain
from sidecar.errors import Busy, Forbidden, LimitError, PeerError, Unauthenticated
from sidecar.net.auth import Authenticator
from sidecar.net.scheduler import Scheduler
from sidecar.rules.base import RuleContext
from sidecar.state.retained.writer import Retainer
from sidecar.state.shared import SharedKeys
from sidecar.state.store import Store
from sidecar.times import SECOND

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_SCALE = attrgetter("slice_scale")
_REASONS = {LimitError: "limit", Busy: "busy", Unauthenticated: "authentication", Forbidden: "authentication"}


@dataclass(slots=True)
class Slice:
    """Some of a chunk's records. Run the rules on them inside `with`, which times that to size the next slices."""

    runtime: "Runtime"
    start: int  # where it starts in the chunk
    records: Chunk
    parts: Parts
    context: RuleContext
    routed_ns: int
    began: float = 0
    began_cpu: float = 0  # by the wall clock, a busy machine would make slices small, and so cost even more CPU

    @property
    def owner(self) -> str:
        """The tenant with the most records in it, whose turn it uses."""
        sizes = list(map(len, self.parts.values()))
        return list(self.parts)[sizes.index(max(sizes))].tenant

    def __enter__(self) -> None:
        self.runtime.active_ns = self.context.now_ns
        self.began, self.began_cpu = time.perf_counter(), time.thread_time()

    def __exit__(self, *_: object) -> None:
        rescale(self.parts, self.records, time.thread_time() - self.began_cpu)


class Runtime:
    def __init__(
        self, config: Config, store: Store | None, shared: SharedKeys | None, retainer: Retainer | None = None
    ) -> None:
        self.store, self.shared, self.retainer = store, shared, retainer
        self.engine = Engine(config, PipelineServices(store, shared.publish if shared else None, retainer))
        self.authenticator = Authenticator(config)
        self.memory = MemoryBudget(config.max_in_flight, store, retainer)
        self.backpressure = Backpressure(self.memory)
        self.scheduler = Scheduler()
        self.ready = False
        self.held_back: frozenset[str] = frozenset()  # tenants whose records must wait, since their edits are unknown
        self.refusals: Counter[tuple[str, str]] = Counter()  # by listener and reason
        self.passed_through: dict[tuple[str, str], int] = {}  # OTLP requests, by signal and result
        self.chunk_seconds = Histogram(
            "sidecar_chunk_duration_seconds",
            "Time from a chunk's admission until its output is queued or answered.",
            ["listener"],
            buckets=_BUCKETS,
            registry=None,
        )
        self.chunk_seconds_of = cache(self.chunk_seconds.labels)
        self._last_scale = 1.0
        self._offset_ns = time.time_ns() - time.monotonic_ns()
        self.started_ns = self.now_ns()
        self.active_ns = self.started_ns  # when input last came

    @property
    def config(self) -> Config:
        return self.engine.config

    @property
    def tracks_retries(self) -> bool:
        """Only counts and retained records would show that a chunk went through the rules twice."""
        return self.config.counts or self.retainer is not None

    def now_ns(self) -> int:
        """The time of day, except that it never steps back."""
        return time.monotonic_ns() + self._offset_ns

    def whole_slice(self, listener: str, chunk: Chunk, tenant: str | None) -> Slice | None:
        """All of a chunk, if it is small and need not wait for a turn."""
        if self.held_back or (self.shared and self.shared.up) or not self.scheduler.has_time():
            return None
        piece = self._slice(listener, 0, chunk, tenant)
        return piece if fits(chunk, min(map(_SCALE, piece.parts))) else None

    def holds_back(self, chunk: Chunk, tenant: str | None) -> bool:
        return bool(self.held_back) and any(name in self.held_back for name, _ in self.engine.route(chunk, tenant))

    async def slices(self, listener: str, chunk: Chunk, tenant: str | None) -> AsyncIterator[Slice]:
        """Cut a chunk into slices, and yield each when it is its tenant's turn. An empty chunk makes one slice."""
        if self.holds_back(chunk, tenant):
            raise Busy("its tenant's file is wrong, and relaying might leak what that should hide")
        start = 0
        scale = 1.0 if tenant else max(self._last_scale, FIRST_SCALE)  # a guess, until its tenants are known
        began = 0.0
        while not began or start < len(chunk):
            piece = self._slice(listener, start, slice_at(chunk, start, scale), tenant)
            tried, scale = scale, min(map(_SCALE, piece.parts))
            if scale < tried and len(slice_at(chunk, start, scale)) < len(piece.records):
                continue
            if self.shared and self.shared.up:
                await self.wait_for_turn(piece, tenant, continuing=start > 0)
                lookups = list(self.engine.shared_lookups(piece.parts, self.now_ns()))
                piece.context.remote_keys = await self.shared.look_up(lookups)
            await self.wait_for_turn(piece, tenant, continuing=start > 0)
            yield piece
            start += len(piece.records)
            began = began or piece.began or time.perf_counter()
        self._last_scale = scale
        self.chunk_seconds_of(listener).observe(time.perf_counter() - began)

    def _slice(self, listener: str, start: int, records: Chunk, tenant: str | None) -> Slice:
        now_ns = self.now_ns()
        parts = self.engine.by_pipeline(listener, records, tenant, now_ns)
        return Slice(self, start, records, parts, RuleContext(now_ns, is_plain=is_plain(records)), now_ns)

    async def wait_for_turn(self, piece: Slice, tenant: str | None, continuing: bool = True) -> None:
        if not self.scheduler.try_turn():
            await self.scheduler.turn(piece.owner, continuing)
        now_ns = self.now_ns()
        if now_ns - piece.routed_ns > SECOND:  # pipelines that look idle are removed
            piece.parts = self.engine.by_pipeline(next(iter(piece.parts)).listener, piece.records, tenant, now_ns)
            piece.routed_ns = now_ns
        piece.context.now_ns = now_ns

    async def drain(self) -> None:
        """Release all that rules hold, and have them hold nothing more."""
        await self.scheduler.run(self.engine.drain_steps(self.engine.pipelines(), self.now_ns))
        self.engine.services.holding = False
        self.engine.drain(self.now_ns())

    def refused(self, listener: str, peer: object, error: PeerError) -> None:
        reason = _REASONS.get(type(error), "malformed")
        self.refusals[listener, reason] += 1
        log.warning(f"refused a sender: {reason}", listener=listener, peer=peer, cause=error)
