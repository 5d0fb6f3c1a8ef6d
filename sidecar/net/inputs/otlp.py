"""The OTLP listeners, for gRPC and for HTTP."""

import asyncio
import io
import sys
from collections.abc import Callable
from functools import partial

import grpc
from aiohttp import web

from sidecar import kernel
from sidecar.chunk import Chunk
from sidecar.delivery.backpressure import ReadDeadline, Reservation
from sidecar.errors import Busy, Forbidden, LimitError, PeerError, Unauthenticated
from sidecar.kernel.types import Bounds
from sidecar.net.inputs.passthrough import Passthrough, Read
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.otlp import SERVICE
from sidecar.net.outputs.signals import SERVICES
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.net.transport.grpc_server import Context, GrpcServer, header, is_overdue
from sidecar.net.transport.http_server import READ_BYTES, HttpServer
from sidecar.net.transport.threads import in_thread, inflated
from sidecar.wire.compression import METHODS, too_large
from sidecar.wire.otlp import is_unique
from sidecar.wire.otlp_answers import DETAILS_KEY, JSON, PROTOBUF, PROTOBUF_TYPES, Answer, GrpcAnswer, HttpAnswer
from sidecar.wire.otlp_json import json_to_protobuf

NAME = "otlp"
_SIGNALS = {f"/v1/{signal}": signal for signal in ("logs", *SERVICES)}  # by path
_STATUSES = {Busy: 503, Unauthenticated: 401, Forbidden: 403, LimitError: 413}  # only the first is retried


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime, relay: Relay) -> None:
        super().__init__(runtime, NAME)
        for signal, service in {"logs": SERVICE, **SERVICES}.items():
            self.add_method(service, "Export", partial(self._call, signal))
        self._relay = relay
        self._passthrough = Passthrough(runtime, relay, NAME)
        self._http = HttpServer(runtime, NAME, self._post)
        self._converting = asyncio.Lock()

    async def start(self) -> None:
        if self.options.address:
            await super().start()
        if self.options.http_address:
            await self._http.start(self.options.http_address)

    async def stop_accepting(self) -> None:
        await super().stop_accepting()
        await self._http.stop_accepting()

    async def close(self) -> None:
        await asyncio.gather(super().close(), self._http.close())
        await self._passthrough.close()

    async def _export(
        self, signal: str, header: Callable[[str], str], content_type: str, read: Read, has_left: Callable[[], bool]
    ) -> Answer:
        """The tenant also becomes the records' tag, which is how it reaches the header that we send to the next hop."""
        named = header(self.options.tenant_header.lower())
        if not (named.isascii() and named.isprintable()):
            raise PeerError(f"the {self.options.tenant_header} header is not printable ASCII")
        tenant = self._runtime.authenticator.tenant_for(self.options, header("authorization"), named)
        if signal != "logs":
            return await self._passthrough.export(signal, tenant, content_type, read)

        async def read_logs(reservation: Reservation) -> bytes:
            body = await read(reservation)
            if content_type == JSON:
                async with self._converting:  # it is slow, and takes memory that no budget covers
                    body = await in_thread(json_to_protobuf, body)
            return body

        def decode(body: bytes, bounds: Bounds) -> Chunk:
            return kernel.read_otlp(body, tenant.encode(), bounds)

        await self._relay.receive_call(read_logs, decode, tenant, is_unique, has_left)
        return HttpAnswer.of(JSON, 200) if content_type == JSON else GrpcAnswer("OK")

    async def _call(self, signal: str, context: Context) -> bytes:
        read, has_left = partial(self.read, context), partial(is_overdue, context)
        exported = await self._export(signal, partial(header, context), PROTOBUF, read, has_left)
        answer = exported.for_grpc()
        if answer.code != "OK":
            trailers = ((DETAILS_KEY, answer.body),) if answer.body else ()
            await context.abort(grpc.StatusCode[answer.code], answer.message, trailers)
        return answer.body

    async def _post(self, request: web.BaseRequest) -> web.Response:
        content_type = JSON if request.content_type == JSON else PROTOBUF
        peer = sockets.peer_name(request.transport)
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        signal = _SIGNALS.get(request.path.rstrip("/"), "")
        if problem := _check_request(request, signal, encoding):
            self._runtime.refused(NAME, peer, PeerError(problem[1]))
            return _response(HttpAnswer.of(content_type, *problem))

        async def read(reservation: Reservation) -> bytes:
            body, max_bytes = await self._body(request, reservation, peer), self._runtime.config.limits.chunk_size
            return body if encoding == "identity" else await inflated(body, encoding, max_bytes, reservation)

        has_left = partial(sockets.peer_has_closed, request.transport)
        try:
            answer = await self._export(
                signal, lambda name: request.headers.get(name, ""), content_type, read, has_left
            )
        except PeerError as error:
            self._runtime.refused(NAME, peer, error)
            status = _STATUSES.get(type(error), 400)
            response = _response(HttpAnswer.of(content_type, status, str(error), "1" if status == 503 else ""))
            if status == 503 and signal != "logs":  # left open, it would count against limits.connections
                response.force_close()
            return response
        return _response(answer.for_http())

    async def _body(self, request: web.BaseRequest, reservation: Reservation, peer: str) -> bytes:
        limits = self._runtime.config.limits
        if (request.content_length or 0) > limits.chunk_size:
            raise too_large(limits.chunk_size)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, deadline = io.BytesIO(), ReadDeadline(limits.read_timeout.seconds, reservation)
        while True:
            await reservation.permit()
            try:
                async with asyncio.timeout(deadline.start_waiting()):
                    # With no room it takes only its allowance, which leaves some for small requests.
                    content, allowance = request.content, reservation.allowance
                    piece = await (
                        content.readany() if allowance == sys.maxsize else content.read(min(allowance, READ_BYTES))
                    )
            except TimeoutError:
                raise Busy(f"the body took longer than limits.read_timeout ({limits.read_timeout})") from None
            except (web.RequestPayloadError, OSError):
                raise PeerError("the body is cut short or badly framed") from None
            except asyncio.CancelledError:
                self._runtime.refused(NAME, peer, PeerError("the connection ended inside a body"))
                raise
            if not piece:
                return body.getvalue()
            if body.tell() + len(piece) > limits.chunk_size:
                raise too_large(limits.chunk_size)
            body.write(piece)
            reservation.hold(body.tell())
            deadline.stop_waiting()


def _check_request(request: web.BaseRequest, signal: str, encoding: str) -> tuple[int, str] | None:
    """The status and the reason, if this is no export."""
    if not signal:
        return 404, f"the path must be one of {', '.join(_SIGNALS)}"
    if request.method != "POST":
        return 405, "use POST"
    if request.content_type not in (JSON, *PROTOBUF_TYPES):
        return 415, f"the Content-Type must be {PROTOBUF} or {JSON}"
    if encoding not in ("identity", *METHODS):
        return 415, f"the Content-Encoding is {encoding[:40]!a}; send the body plain, or as {', '.join(METHODS)}"
    return None


def _response(answer: HttpAnswer) -> web.Response:
    headers = {"Retry-After": answer.retry_after} if answer.retry_after_seconds is not None else {}
    return web.Response(status=answer.status, body=answer.body, content_type=answer.content_type, headers=headers)
