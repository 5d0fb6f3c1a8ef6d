"""What every listener works with."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client import Histogram

from sidecar import log
from sidecar.chunk import Chunk
from sidecar.config.listeners import ListenerOptions
from sidecar.config.options import Config
from sidecar.delivery.backpressure import Backpressure
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.engine import Engine, Parts
from sidecar.engine.pipeline import Pipeline, PipelineServices
from sidecar.engine.slices import rescale, slice_at
from sidecar.errors import LimitError, PeerError
from sidecar.net.scheduler import Scheduler
from sidecar.state.shared import SharedKeys
from sidecar.state.store import Store

if TYPE_CHECKING:
    from sidecar.delivery.response_cache import ResponseCache
    from sidecar.net.inputs.relay import Relay

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Unauthenticated(PeerError):
    pass


class Forbidden(PeerError):
    pass


class Busy(PeerError):
    """Not now. The sender must be told in a way that makes it try again."""


class Slice(NamedTuple):
    """Some of a chunk's records, ready for the rules."""

    start: int  # where in the chunk
    records: Chunk
    parts: Parts
    remote_keys: Mapping[bytes, int] | None  # what other replicas have delivered of them


class Runtime:
    def __init__(self, config: Config, store: Store | None, shared: SharedKeys | None) -> None:
        self.store, self.shared = store, shared
        self.engine = Engine(config, PipelineServices(store, shared.publish if shared else None))
        self.memory = MemoryBudget(config.max_in_flight, store)
        self.backpressure = Backpressure(self.memory)
        self.scheduler = Scheduler()
        self.relays: dict[str, Relay] = {}
        self.response_cache: ResponseCache | None = None
        self.ready = False
        self.reloads: Counter[str] = Counter(success=0, failure=0)
        self.config_ok = True  # the files are the configuration that is running
        self.refusals: Counter[tuple[str, str]] = Counter()  # by listener and reason
        self.chunk_seconds = Histogram(
            "sidecar_chunk_duration_seconds",
            "Time from a chunk's admission until its output is queued or answered.",
            ["listener"],
            buckets=_BUCKETS,
            registry=None,
        )
        self._offset_ns = time.time_ns() - time.monotonic_ns()
        self.started_ns = self.active_ns = self.now_ns()  # the second: when input last came

    @property
    def config(self) -> Config:
        return self.engine.config

    def now_ns(self) -> int:
        """The time of day, but never stepping back."""
        return time.monotonic_ns() + self._offset_ns

    def tenant_for(self, options: ListenerOptions, authorization: str | bytes | None, named: str) -> str:
        """The tenant that a request speaks for; empty if its records are to decide."""
        longest, resolver = self.config.limits.tenant_length, self.engine.resolver
        if len(named.encode(errors="replace")) > longest:
            raise LimitError(f"the tenant is longer than limits.tenant_length ({longest} bytes)")
        if not resolver.tokens:
            return named
        shown = authorization.encode(errors="replace") if isinstance(authorization, str) else authorization or b""
        scheme, _, token = shown.partition(b" ")
        owner = resolver.owner_of(token.strip()) if scheme.lower() == b"bearer" else None
        if owner is None and (shown or not options.trusted):
            raise Unauthenticated("a tenant's token is needed, as `authorization: Bearer TOKEN`")
        if owner and named and named != owner:
            raise Forbidden("the token belongs to another tenant")
        return owner or named

    async def process(
        self,
        listener: str,
        chunk: Chunk,
        tenant: str | None,
        admit: Callable[[Parts], Awaitable[bool]],
        feed: Callable[[Slice], None],
    ) -> None:
        """Give a chunk to `feed` a slice at a time, taking turns with other tenants.

        Before each slice, `admit` may refuse the chunk, or wait for room. It returns False if it had to wait.
        """
        engine, start, scale = self.engine, 0, 1.0
        while True:
            records = slice_at(chunk, start, scale)
            pipelines = engine.by_pipeline(listener, engine.route(records, tenant), self.now_ns())
            tried, scale = scale, min(pipeline.slice_scale for pipeline in pipelines)
            if scale < tried and len(slice_at(chunk, start, scale)) < len(records):
                continue
            parts = [(pipeline.tenant, part) for pipeline, part in pipelines.items()]
            owner, remote_keys = parts[0][0] if len(parts) == 1 else id(chunk), None
            if self.shared and self.shared.up:
                await self.scheduler.turn(owner, continuing=start > 0)
                remote_keys = await self.shared.look_up(list(engine.shared_lookups(listener, parts, self.now_ns())))
            await self.scheduler.turn(owner, continuing=start > 0)
            while not await admit(parts):
                await self.scheduler.turn(owner, continuing=True)
            self.active_ns, began = self.now_ns(), time.perf_counter()
            feed(Slice(start, records, parts, remote_keys))
            rescale(pipelines, records, time.perf_counter() - began)
            if (start := start + len(records)) >= len(chunk):
                return

    async def committed(self, pipelines: Iterable[Pipeline]) -> None:
        """Wait until the state folder has the records that these lanes' rules hold. Other lanes' do not matter."""
        for acks in [
            pipeline.copies.committed for pipeline in pipelines if pipeline.copies and pipeline.copies.committed
        ]:
            done = asyncio.Event()
            waiter = acks.then(done.set)
            try:
                await done.wait()
            finally:
                acks.cancel(waiter)

    async def drain(self) -> None:
        """Release all that rules hold, and have them hold nothing more."""
        await self.scheduler.run(self.engine.drain_steps(self.engine.pipelines(), self.now_ns))
        self.engine.services.holding = False
        self.engine.drain(self.now_ns())

    def refused(self, listener: str, peer: object, error: PeerError) -> None:
        kinds = {LimitError: "limit", Busy: "busy", Unauthenticated: "authentication", Forbidden: "authentication"}
        reason = kinds.get(type(error), "malformed")
        self.refusals[listener, reason] += 1
        log.warning(f"refused a sender: {reason}", listener=listener, peer=peer, cause=error)
