"""The listener for the `Processor` API."""

import asyncio
import time
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from sidecar.config.listeners import Inlet
from sidecar.engine.desk import LISTENER, Answer, Call, Desk
from sidecar.errors import LimitError, PeerError
from sidecar.net.gate import Reader
from sidecar.net.hub import Hub
from sidecar.net.rpc_server import Context, RpcServer, header
from sidecar.v1 import processor_pb2 as pb
from sidecar.wire.shapes import Form, read_chunk

_SERVICE = "sidecar.v1.Processor"
_END_TO_END = Form("entries", False)
Request = TypeVar("Request", pb.ProcessRequest, pb.FlushRequest)


class _Stream:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.writing = asyncio.Lock()
        self.parked = asyncio.Event()
        self.callers: dict[str, tuple[str, bool]] = {}  # by tenant carried: the name it came under, and will_confirm


class Listener(RpcServer):
    def __init__(self, hub: Hub) -> None:
        self._desk = hub.desk = Desk(hub.engine, hub.flight)
        self._desk.on_parked = self._on_parked
        self._streams: set[_Stream] = set()
        self._seconds = hub.chunk_seconds.labels(LISTENER)
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Process": grpc.stream_unary_rpc_method_handler(self._process),
            "Flush": grpc.stream_unary_rpc_method_handler(self._flush),
            "ProcessStream": grpc.stream_stream_rpc_method_handler(self._process_stream),
        }
        super().__init__(hub, LISTENER, _SERVICE, methods)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)

    @property
    def _options(self) -> Inlet:
        return cast(Inlet, self._hub.config.listen.grpc)

    async def _process(self, _requests: object, context: Context) -> bytes:
        async with self.guarded(context):
            self._tenant(context, "")  # a stranger is not read
            with Reader(self._hub.gate, LISTENER) as reader:
                answer, form = await self._answer(await self.read(context, reader, envelope=True), context)
            return await self._respond(answer, form, None)

    async def _flush(self, _requests: object, context: Context) -> bytes:
        async with self.guarded(context):
            self._tenant(context, "")
            with Reader(self._hub.gate, LISTENER) as reader:
                request = self._parse(pb.FlushRequest, await self.read(context, reader))
            tenant, now_ns = self._tenant(context, request.tenant), self._hub.now_ns()
            self._desk.confirm(tenant, request.delivered, now_ns)
            answer = self._desk.flush(Call.of(tenant, b"", request.chunk_id, request.will_confirm, None), now_ns)
            return await self._respond(answer, _END_TO_END, None)

    async def _process_stream(self, _requests: object, context: Context) -> None:
        stream = _Stream(context)
        self._streams.add(stream)
        pushing = asyncio.create_task(self._push(stream))
        try:
            async with self.guarded(context):
                self._tenant(context, "")
                while isinstance(message := await context.read(), bytes):
                    with Reader(self._hub.gate, LISTENER) as reader:
                        reader.hold(len(message))
                        await reader.permit()
                        answer, form = await self._answer(self.plain(message, envelope=True), context)
                    del message
                    if answer:
                        caller = answer.call.tenant, answer.call.will_confirm
                        stream.callers |= {lane.tenant: caller for lane in answer.lanes}
                    if len(stream.callers) > 2 * len(self._hub.engine.accounts):
                        stream.callers = {n: c for n, c in stream.callers.items() if n in self._hub.engine.accounts}
                    await self._respond(answer, form, stream)
                async with stream.writing:  # let a push finish
                    pushing.cancel()
        finally:
            self._streams.discard(stream)
            pushing.cancel()

    def _on_parked(self, tenant: str) -> None:
        for stream in self._streams:
            if tenant in stream.callers:
                stream.parked.set()

    async def _push(self, stream: _Stream) -> None:
        async with self.guarded(stream.context):
            while await stream.parked.wait():
                stream.parked.clear()
                for name, (tenant, will_confirm) in list(stream.callers.items()):
                    if self._desk.waiting(name):
                        self._tenant(stream.context, tenant)  # its token may have been withdrawn
                        answer = self._desk.collect(Call.push(tenant, will_confirm), [name], self._hub.now_ns())
                        await self._respond(answer, _END_TO_END, stream)

    def _tenant(self, context: Context, named: str) -> str:
        authorization = header(context, "authorization") if self._hub.engine.directory.tokens else None
        return self._hub.tenant_for(self._options, authorization, named)

    def _parse(self, kind: type[Request], message: bytes) -> Request:
        try:
            request = kind.FromString(message)
        except DecodeError:
            raise PeerError(f"not a {kind.__name__}") from None
        if len(request.chunk_id.encode()) > (longest := self._hub.config.limits.tenant_length):
            raise LimitError(f"the chunk_id is longer than limits.tenant_length ({longest} bytes)")
        return request

    async def _answer(self, message: bytes, context: Context) -> tuple[Answer | None, Form]:
        """No answer is made for a request that only confirms, so that it is never handed records."""
        hub, desk, began = self._hub, self._desk, time.perf_counter()
        request = self._parse(pb.ProcessRequest, message)
        tenant, tag, data = self._tenant(context, request.tenant), request.tag.encode(), request.chunk
        chunk, form = read_chunk(data, tag, hub.config.limits.bounds)
        hub.active_ns = hub.now_ns()
        desk.confirm(tenant, request.delivered, hub.active_ns)
        if request.delivered and not (data or request.chunk_id):
            return None, form
        call, parts = (
            Call.of(tenant, tag, request.chunk_id, request.will_confirm, data),
            hub.engine.route(chunk, tenant),
        )
        known = await hub.known(LISTENER, parts) if hub.shared else None
        answer = desk.process(call, parts, form.shape, hub.now_ns(), known)
        self._seconds.observe(time.perf_counter() - began)
        return answer, form

    async def _respond(self, answer: Answer | None, form: Form, stream: _Stream | None) -> bytes:
        """What a rule has taken is committed before the caller hears of it."""
        response = b"" if answer is None else _response(answer, form).SerializeToString()
        try:
            await self._hub.committed()
            if stream:
                async with stream.writing:
                    await stream.context.write(response)
        except BaseException:
            if answer:
                self._desk.unsent(answer, self._hub.now_ns())
            raise
        if answer:
            self._desk.sent(answer, self._hub.now_ns())
        return response


def _response(answer: Answer, form: Form) -> pb.ProcessResponse:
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
    )
