"""The listener for the `Processor` API."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from sidecar.chunk import Chunk
from sidecar.delivery.backpressure import RECORD_BYTES, Reservation
from sidecar.delivery.response_cache import LISTENER, MESSAGE_BYTES, PAGE_BYTES, Call, Response, ResponseCache
from sidecar.engine.sequence import Waiter
from sidecar.engine.slices import slices
from sidecar.errors import Busy, LimitError, PeerError
from sidecar.net.runtime import Runtime
from sidecar.net.transport.grpc_server import ENVELOPE_BYTES, Context, GrpcServer
from sidecar.net.transport.threads import THREAD_BYTES, in_thread, in_thread_if_large
from sidecar.v1 import processor_pb2 as pb
from sidecar.wire.json_records import read_json
from sidecar.wire.shapes import Form, read_chunk

_SERVICE = "sidecar.v1.Processor"
_END_TO_END = Form("entries", False)
_QUICK_JSON_BYTES = THREAD_BYTES // 16
Request = TypeVar("Request", pb.ProcessRequest, pb.FlushRequest)


@dataclass(eq=False)
class _Stream:
    context: Context
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_backlog: asyncio.Event = field(default_factory=asyncio.Event)
    last_calls: dict[str, Call] = field(default_factory=dict)  # for each tenant whose records it has carried
    pages: dict[str, Response] = field(default_factory=dict)  # the next page is pushed once this one is confirmed


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime, cache: ResponseCache) -> None:
        super().__init__(runtime, LISTENER)
        self._cache = cache
        self._streams: set[_Stream] = set()
        self._running: dict[object, asyncio.Task[Response]] = {}  # by `_name_of` their calls
        self.add_method(_SERVICE, "Process", self._process)
        self.add_method(_SERVICE, "Flush", self._flush)
        self.add_method(_SERVICE, "ProcessStream", self._process_stream, answers_many=True)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)

    def on_backlog(self, tenant: str) -> None:
        for stream in self._streams:
            if tenant in stream.last_calls:
                stream.has_backlog.set()

    async def close(self) -> None:
        await super().close()
        for task in (running := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _process(self, context: Context) -> bytes:
        self.tenant(context)  # refuse a caller with no token before reading its message
        with Reservation(self._runtime.backpressure, LISTENER) as reservation:
            handling = self._handle(await self.read(context, reservation, ENVELOPE_BYTES), context, reservation)
            response, form = await handling
        return await self._respond(response, form, None)

    async def _flush(self, context: Context) -> bytes:
        runtime, cache = self._runtime, self._cache
        self.tenant(context)
        with Reservation(runtime.backpressure, LISTENER) as reservation:
            request = self._parse(pb.FlushRequest, await self.read(context, reservation))
        tenant = self.tenant(context, request.tenant)
        call = Call.of(tenant, b"", request.chunk_id, request.will_confirm, None, request.as_json)
        cache.confirm(call.tenant, request.delivered, runtime.now_ns())
        if (response := cache.cached(call)) is None:
            await runtime.scheduler.run(runtime.engine.drain_steps(cache.flushed_by(call), runtime.now_ns))
            await self._wait_for_same_id(call)
            is_paged = request.paged or request.as_json  # writing more JSON at once would hold up other tenants
            response = cache.flush(call, PAGE_BYTES if is_paged else MESSAGE_BYTES, runtime.now_ns())
        return await self._respond(response, _END_TO_END, None)

    async def _process_stream(self, context: Context) -> None:
        tenants = self._runtime.engine.tenants
        self._streams.add(stream := _Stream(context))
        pushing = asyncio.create_task(self.guarded(lambda _: self._push(stream), None, context))
        try:
            self.tenant(context)
            while isinstance(message := await context.read(), bytes):
                with Reservation(self._runtime.backpressure, LISTENER) as reservation:
                    reservation.hold(len(message))
                    await reservation.permit()
                    message = await self.plain(message, reservation, ENVELOPE_BYTES)
                    handling = self._handle(message, context, reservation)
                    del message
                    response, form = await handling
                if response:
                    stream.last_calls |= {pipeline.tenant: response.call for pipeline in response.pipelines}
                if len(stream.last_calls) > 2 * len(tenants):
                    stream.last_calls = {name: call for name, call in stream.last_calls.items() if name in tenants}
                await self._respond(response, form, stream)
                if response and response.more:
                    stream.has_backlog.set()
            async with stream.writing:  # let a push finish
                pushing.cancel()
        finally:
            self._streams.discard(stream)
            pushing.cancel()

    async def _push(self, stream: _Stream) -> None:
        while await stream.has_backlog.wait():
            stream.has_backlog.clear()
            stream.pages = {name: page for name, page in stream.pages.items() if page.unconfirmed}
            for name, last in list(stream.last_calls.items()):
                if name not in stream.pages and self._cache.has_backlog(name):
                    self.tenant(stream.context, last.tenant)  # its token may have been withdrawn
                    call = Call.push(last.tenant, last.will_confirm, last.as_json)
                    response = self._cache.collect(call, [name], PAGE_BYTES, self._runtime.now_ns())
                    await self._respond(response, _END_TO_END, stream)
                    if response.more:
                        stream.pages[name] = response
                        stream.has_backlog.set()

    def _parse(self, kind: type[Request], message: bytes) -> Request:
        try:
            request = kind.FromString(message)
        except DecodeError:
            raise PeerError(f"not a {kind.__name__}") from None
        if len(request.chunk_id.encode()) > (longest := self._runtime.config.limits.tenant_length):
            raise LimitError(f"the chunk_id is longer than limits.tenant_length ({longest} bytes)")
        return request

    async def _handle(self, message: bytes, context: Context, reservation: Reservation) -> tuple[Response | None, Form]:
        """A request that only confirms gets an empty response, so that it is never handed records."""
        runtime, request = self._runtime, self._parse(pb.ProcessRequest, message)
        del message  # it, `request` and `data` each hold a copy of the chunk, and only one copy is counted
        tenant = self.tenant(context, request.tenant)
        tag, data = request.tag.encode(), request.chunk
        if as_json := request.HasField("json"):
            if data:
                raise PeerError("the request has both `chunk` and `json`; give one of them")
            data = request.json.encode()
        chunk_id, will_confirm = request.chunk_id, request.will_confirm
        delivered = list(request.delivered)
        del request
        bounds = runtime.config.limits.bounds
        lines, form = None, _END_TO_END
        if not as_json:
            chunk, form = await in_thread_if_large(read_chunk, data, tag, bounds)
        elif len(data) <= _QUICK_JSON_BYTES:
            chunk, lines = read_json(data, tag, bounds)
        else:
            chunk, lines = await in_thread(read_json, data, tag, bounds)
        table_bytes = RECORD_BYTES * len(chunk)
        if lines:  # each of the two chunks has the records as msgpack
            reservation.hold(len(data) + 2 * (chunk.size() + table_bytes))
        else:
            reservation.hold(reservation.held_bytes + table_bytes)
        runtime.active_ns = runtime.now_ns()
        self._cache.confirm(tenant, delivered, runtime.active_ns)
        if delivered and not (data or chunk_id):
            return None, form
        call = self._cache.resumed(Call.of(tenant, tag, chunk_id, will_confirm, data, as_json))
        await self._wait_for_same_id(call)
        if response := self._cache.cached(call):
            return response, form
        # A caller that times out must find the work done when it retries, so the work outlives the call.
        work = self._run_rules(call, chunk, len(data), form, lines)
        task = self._running[_name_of(call)] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._running.pop(_name_of(call)))
        try:
            return await asyncio.shield(task), form
        except asyncio.CancelledError:
            self._cache.note_unanswered(call)
            lasting = Reservation(runtime.backpressure, LISTENER)
            lasting.hold(reservation.held_bytes if lines else len(data) + table_bytes)
            task.add_done_callback(partial(self._finish_without_caller, lasting))
            raise

    def _finish_without_caller(self, reservation: Reservation, task: "asyncio.Task[Response]") -> None:
        reservation.finish()
        if not task.cancelled() and not task.exception():
            self._cache.unsent(task.result(), self._runtime.now_ns())

    async def _wait_for_same_id(self, call: Call) -> None:
        try:
            while earlier := self._running.get(_name_of(call)):
                await asyncio.wait([earlier])
        except asyncio.CancelledError:
            self._cache.note_unanswered(call)
            raise

    async def _check_backlogs(self, chunk: Chunk, tenant: str) -> None:
        """Refuse a chunk if one of its tenants keeps sending records without confirming what the rules release.

        This comes before any record is processed, or each retry would count the first records again.
        """
        runtime, over = self._runtime, {pipeline.tenant: pipeline for pipeline in self._cache.over_budget()}
        if not over:
            return
        for piece in slices(chunk):
            await runtime.scheduler.turn(tenant)
            for name, _ in runtime.engine.route(piece, tenant):
                pipeline, interval_ns = over.pop(name, None), runtime.config.retry_window
                if pipeline and not self._cache.backlog.admits(pipeline, interval_ns, runtime.now_ns()):
                    raise Busy(
                        "the tenant's budget is full of released records that no caller has confirmed; "
                        "list each answer's id in `delivered`, and call Flush to collect the rest"
                    )

    async def _run_rules(self, call: Call, chunk: Chunk, size_bytes: int, form: Form, lines: Chunk | None) -> Response:
        await self._check_backlogs(chunk, call.tenant)
        runtime, cache = self._runtime, self._cache
        response = cache.begin(call, size_bytes, runtime.now_ns(), lines)
        try:
            async for piece in runtime.slices(LISTENER, chunk, call.tenant):
                with piece:
                    cache.process(response, piece.parts, piece.context)
        except BaseException:
            if response.pipelines:
                cache.abandon(response, runtime.now_ns())
            raise
        return cache.finish(response, form.shape, runtime.now_ns())

    async def _respond(self, response: Response | None, form: Form, stream: _Stream | None) -> bytes:
        """The caller hears that rules hold or dropped its records only once their copies are committed."""
        watermarks = [pipeline.sequence.committed for pipeline in response.pipelines] if response else []
        waiter = Waiter(watermarks, (committed := asyncio.Event()).set)
        try:
            await committed.wait()
            message = b"" if response is None else _message(response, form).SerializeToString()
            if stream:
                async with stream.writing:
                    await stream.context.write(message)
        except BaseException:
            waiter.cancel()
            if response:
                self._cache.note_unanswered(response.call)
                self._cache.unsent(response, self._runtime.now_ns())
            raise
        if response:
            self._cache.sent(response, self._runtime.now_ns())
        return message


def _name_of(call: Call) -> object:
    return call.id if call.repeatable else call.key


def _message(response: Response, form: Form) -> pb.ProcessResponse:
    def records(data: bytes) -> dict[str, Any]:
        return {"json": data.decode()} if response.call.as_json else {"chunk": data}

    counts = response.counts
    return pb.ProcessResponse(
        **records(form.wrap(response.entries, response.count)),
        released=[
            pb.Released(tenant=tenant, tag=tag.decode(), **records(data)) for tenant, tag, data in response.released
        ],
        counts=pb.Counts(
            received=counts.received, kept=counts.kept, suppressed=counts.suppressed, absorbed=counts.absorbed
        ),
        chunk_id=response.call.chunk_id,
        more=response.more,
    )
