"""The listener for the `Processor` API."""

import asyncio
import time
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from sidecar.chunk import Chunk
from sidecar.config.listeners import ListenerOptions
from sidecar.delivery.backpressure import Reservation
from sidecar.delivery.response_cache import LISTENER, MESSAGE_BYTES, PAGE_BYTES, Call, Response, ResponseCache
from sidecar.engine.engine import Parts
from sidecar.errors import LimitError, PeerError
from sidecar.net.runtime import Busy, Runtime, Slice
from sidecar.net.transport.grpc_server import Context, GrpcServer, header
from sidecar.net.transport.threads import in_thread_if_large
from sidecar.v1 import processor_pb2 as pb
from sidecar.wire.shapes import Form, read_chunk

_SERVICE = "sidecar.v1.Processor"
_END_TO_END = Form("entries", False)
Request = TypeVar("Request", pb.ProcessRequest, pb.FlushRequest)


class _Stream:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.writing = asyncio.Lock()
        self.waiting = asyncio.Event()
        self.callers: dict[str, tuple[str, bool]] = {}  # by tenant carried: the name it came under, and will_confirm
        self.pages: dict[
            str, Response
        ] = {}  # by tenant: a push that left more behind, which waits until it is confirmed


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime) -> None:
        self._response_cache = runtime.response_cache = ResponseCache(runtime.engine, runtime.memory)
        self._response_cache.on_waiting = self._on_waiting
        self._streams: set[_Stream] = set()
        self._running: dict[
            tuple[str, str] | bytes, asyncio.Task[Response]
        ] = {}  # by tenant and chunk id, if it has one
        self._seconds = runtime.chunk_seconds.labels(LISTENER)
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Process": grpc.stream_unary_rpc_method_handler(self._process),
            "Flush": grpc.stream_unary_rpc_method_handler(self._flush),
            "ProcessStream": grpc.stream_stream_rpc_method_handler(self._process_stream),
        }
        super().__init__(runtime, LISTENER, _SERVICE, methods)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)

    @property
    def _options(self) -> ListenerOptions:
        return cast(ListenerOptions, self._runtime.config.listen.grpc)

    async def close(self) -> None:
        await super().close()
        for task in (running := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _process(self, _requests: object, context: Context) -> bytes:
        async with self.guarded(context):
            self._tenant(context, "")  # a stranger is not read
            with Reservation(self._runtime.backpressure, LISTENER) as reservation:
                answer, form = await self._answer(await self.read(context, reservation, envelope=True), context)
            return await self._respond(answer, form, None)

    async def _flush(self, _requests: object, context: Context) -> bytes:
        async with self.guarded(context):
            self._tenant(context, "")
            with Reservation(self._runtime.backpressure, LISTENER) as reservation:
                request = self._parse(pb.FlushRequest, await self.read(context, reservation))
            runtime, tenant = self._runtime, self._tenant(context, request.tenant)
            self._response_cache.confirm(tenant, request.delivered, runtime.now_ns())
            call = Call.of(tenant, b"", request.chunk_id, request.will_confirm, None)
            if (answer := self._response_cache.recall(call)) is None:
                await runtime.scheduler.run(
                    runtime.engine.drain_steps(self._response_cache.flushed_by(call), runtime.now_ns)
                )
                await self._wait_for_namesake(call)
                answer = self._response_cache.flush(
                    call, PAGE_BYTES if request.paged else MESSAGE_BYTES, runtime.now_ns()
                )
            return await self._respond(answer, _END_TO_END, None)

    async def _process_stream(self, _requests: object, context: Context) -> None:
        stream = _Stream(context)
        self._streams.add(stream)
        pushing = asyncio.create_task(self._push(stream))
        try:
            async with self.guarded(context):
                self._tenant(context, "")
                while isinstance(message := await context.read(), bytes):
                    with Reservation(self._runtime.backpressure, LISTENER) as reservation:
                        reservation.hold(len(message))
                        await reservation.permit()
                        answer, form = await self._answer(
                            await self.plain(message, reservation, envelope=True), context
                        )
                    del message
                    if answer:
                        caller = answer.call.tenant, answer.call.will_confirm
                        stream.callers |= {pipeline.tenant: caller for pipeline in answer.pipelines}
                    if len(stream.callers) > 2 * len(self._runtime.engine.tenant_states):
                        stream.callers = {
                            n: c for n, c in stream.callers.items() if n in self._runtime.engine.tenant_states
                        }
                    await self._respond(answer, form, stream)
                    if answer and answer.more:
                        stream.waiting.set()
                async with stream.writing:  # let a push finish
                    pushing.cancel()
        finally:
            self._streams.discard(stream)
            pushing.cancel()

    def _on_waiting(self, tenant: str) -> None:
        for stream in self._streams:
            if tenant in stream.callers:
                stream.waiting.set()

    async def _push(self, stream: _Stream) -> None:
        async with self.guarded(stream.context):
            while await stream.waiting.wait():
                stream.waiting.clear()
                for name, (tenant, will_confirm) in list(stream.callers.items()):
                    if name in stream.pages and stream.pages[name].owed:
                        continue
                    stream.pages.pop(name, None)
                    if self._response_cache.waiting(name):
                        self._tenant(stream.context, tenant)  # its token may have been withdrawn
                        answer = self._response_cache.collect(
                            Call.push(tenant, will_confirm), [name], PAGE_BYTES, self._runtime.now_ns()
                        )
                        await self._respond(answer, _END_TO_END, stream)
                        if answer.more:
                            stream.pages[name] = answer
                            stream.waiting.set()

    def _tenant(self, context: Context, named: str) -> str:
        authorization = header(context, "authorization") if self._runtime.engine.resolver.tokens else None
        return self._runtime.tenant_for(self._options, authorization, named)

    def _parse(self, kind: type[Request], message: bytes) -> Request:
        try:
            request = kind.FromString(message)
        except DecodeError:
            raise PeerError(f"not a {kind.__name__}") from None
        if len(request.chunk_id.encode()) > (longest := self._runtime.config.limits.tenant_length):
            raise LimitError(f"the chunk_id is longer than limits.tenant_length ({longest} bytes)")
        return request

    async def _answer(self, message: bytes, context: Context) -> tuple[Response | None, Form]:
        """No answer is made for a request that only confirms, so that it is never handed records."""
        runtime, response_cache = self._runtime, self._response_cache
        request = self._parse(pb.ProcessRequest, message)
        tenant, tag, data = self._tenant(context, request.tenant), request.tag.encode(), request.chunk
        chunk, form = await in_thread_if_large(read_chunk, data, tag, runtime.config.limits.bounds)
        runtime.active_ns = runtime.now_ns()
        response_cache.confirm(tenant, request.delivered, runtime.active_ns)
        if request.delivered and not (data or request.chunk_id):
            return None, form
        call = Call.of(tenant, tag, request.chunk_id, request.will_confirm, data)
        await self._wait_for_namesake(call)
        if answer := response_cache.recall(call):
            return answer, form
        # A caller that times out must find the work done when it retries, so the work outlives the call.
        name = _name_of(call)
        task = self._running[name] = asyncio.create_task(self._run(call, chunk, len(data), form))
        task.add_done_callback(lambda _: self._running.pop(name))
        try:
            return await asyncio.shield(task), form
        except asyncio.CancelledError:
            reservation = Reservation(runtime.backpressure, LISTENER)
            reservation.hold(len(message))
            task.add_done_callback(partial(self._on_orphan_done, reservation))
            raise

    def _on_orphan_done(self, reservation: Reservation, task: "asyncio.Task[Response]") -> None:
        reservation.finish()
        if not task.cancelled() and not task.exception():
            self._response_cache.unsent(task.result(), self._runtime.now_ns())

    async def _wait_for_namesake(self, call: Call) -> None:
        while earlier := self._running.get(_name_of(call)):
            await asyncio.wait([earlier])

    async def _run(self, call: Call, chunk: Chunk, size_bytes: int, form: Form) -> Response:
        runtime, response_cache, began, admitted = self._runtime, self._response_cache, time.perf_counter(), set[str]()
        answer = response_cache.begin(call, size_bytes, runtime.now_ns())

        async def admit(parts: Parts) -> bool:
            now_ns = runtime.now_ns()
            for name in {name for name, records in parts if records} - admitted:
                if not response_cache.admits(runtime.engine.pipeline(LISTENER, name, now_ns), now_ns):
                    raise Busy(
                        "the tenant's budget is full of released records that no caller has confirmed; "
                        "list each answer's id in `delivered`, and call Flush to collect the rest"
                    )
                admitted.add(name)
            return True

        def feed(piece: Slice) -> None:
            response_cache.feed(answer, piece.parts, runtime.active_ns, piece.remote_keys)

        try:
            await runtime.process(LISTENER, chunk, call.tenant, admit, feed)
        except BaseException:
            if answer.pipelines:
                response_cache.abandon(answer, runtime.now_ns())
            raise
        self._seconds.observe(time.perf_counter() - began)
        return response_cache.finish(answer, form.shape, runtime.now_ns())

    async def _respond(self, answer: Response | None, form: Form, stream: _Stream | None) -> bytes:
        """What a rule has taken is committed before the caller hears of it."""
        response = b"" if answer is None else _response(answer, form).SerializeToString()
        try:
            await self._runtime.committed(answer.pipelines if answer else ())
            if stream:
                async with stream.writing:
                    await stream.context.write(response)
        except BaseException:
            if answer:
                self._response_cache.unsent(answer, self._runtime.now_ns())
            raise
        if answer:
            self._response_cache.sent(answer, self._runtime.now_ns())
        return response


def _name_of(call: Call) -> tuple[str, str] | bytes:
    return (call.tenant, call.chunk_id) if call.repeatable else call.key


def _response(answer: Response, form: Form) -> pb.ProcessResponse:
    counts = answer.counts
    return pb.ProcessResponse(
        chunk=form.wrap(answer.entries, answer.count),
        released=[
            pb.Released(tenant=tenant, tag=tag.decode(), chunk=entries) for tenant, tag, entries in answer.released
        ],
        counts=pb.Counts(
            received=counts.received, kept=counts.kept, suppressed=counts.suppressed, absorbed=counts.absorbed
        ),
        chunk_id=answer.call.chunk_id,
        more=answer.more,
    )
