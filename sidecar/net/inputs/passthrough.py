"""OTLP metrics and traces. Each request goes to the next hop as it came, and its sender gets that hop's answer.

Nothing is queued or retried, so a request takes memory and a connection until it is answered. Together these requests
get only a share of each, which leaves the rest to logs when their next hop hangs.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from sidecar import log
from sidecar.config.listeners import OtlpOutputOptions
from sidecar.delivery.backpressure import Reservation
from sidecar.delivery.failure import Failure
from sidecar.errors import Busy
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.otlp import tenant_headers
from sidecar.net.outputs.signals import SERVICES, SignalSender, sibling_path
from sidecar.net.runtime import Runtime
from sidecar.wire.otlp_answers import JSON, Answer, HttpAnswer

_RESULTS = ("accepted", "failed", "rejected", "unsupported")
_WAIT_SECONDS = 1  # for room, so that a burst to a healthy next hop is not refused
_COPIES = 2  # a request, and the copy that is being sent
Read = Callable[[Reservation], Awaitable[bytes]]


@dataclass(eq=False)
class _Request:
    flow: tuple[str, str]  # its signal and its tenant
    size_bytes: int = 0
    sender: SignalSender | None = None


class _Unsupported(Exception):
    """Sending it again cannot help until someone changes a configuration. `cause` has nothing that a peer wrote."""

    def __init__(self, cause: str, status: int = 404, quote: str = "") -> None:
        super().__init__(f"{cause}: {quote}" if quote else cause)
        self.cause, self.status = cause, status


def _next_hop(to: object, signal: str, content_type: str) -> OtlpOutputOptions:
    if not isinstance(to, OtlpOutputOptions):
        kind = "stdout" if to == "stdout" else "not an OTLP next hop"
        raise _Unsupported(f"the sidecar cannot pass on {signal}, because its listen.otlp.to is {kind}")
    if to.protocol == "http" and not sibling_path(to.path, signal):
        raise _Unsupported(
            f"the sidecar has no path for {signal}, because listen.otlp.to.path does not end in /v1/logs"
        )
    if to.protocol == "grpc" and content_type == JSON:
        way_out = "send protobuf, or set listen.otlp.to.protocol to http"
        raise _Unsupported(f"the sidecar cannot pass on {signal} in JSON to a gRPC next hop; {way_out}", 415)
    return to


def _result(answer: Answer, signal: str) -> str:
    http = answer.for_http()
    if http.status in (404, 405, 501) or 300 <= http.status < 400:  # a redirect would lead the sender past the sidecar
        said = f"HTTP {answer.status}" if isinstance(answer, HttpAnswer) else answer.code
        raise _Unsupported(f"the sidecar's next hop does not take {signal}; it answered {said}", quote=http.message)
    return "accepted" if http.is_success else "failed" if http.is_retried else "rejected"


class Passthrough:
    """A flow may take only as much of a share as is still free, so one that is stuck leaves room for others."""

    def __init__(self, runtime: Runtime, relay: Relay, name: str) -> None:
        self._runtime = runtime
        self._relay = relay
        self._name = name
        self._open: set[_Request] = set()
        self._last_bytes = dict.fromkeys(SERVICES, 0)  # what the signal's last request took
        self._senders: dict[str, SignalSender] = {}  # by signal
        self._retired: set[SignalSender] = set()  # a reload has replaced them, but requests may still use them
        runtime.passed_through = dict.fromkeys(product(SERVICES, _RESULTS), 0)

    @property
    def _options(self) -> Any:
        return self._runtime.config.listen.otlp

    async def export(self, signal: str, tenant: str, content_type: str, read: Read) -> Answer:
        """Raises PeerError if the request is refused as one of logs would be."""
        answer: Answer
        request = _Request((signal, tenant))
        self._relay.calls += 1
        try:
            answer = await self._export(request, content_type, read)
            result = _result(answer, signal)
        except _Unsupported as error:
            log.warning("metrics or traces cannot be passed on", signal=signal, cause=error.cause)
            answer, result = HttpAnswer.of(content_type, error.status, str(error)), "unsupported"
        except Failure as error:
            log.warning("the next hop of metrics or traces failed; their sender retries", signal=signal, cause=error)
            answer, result = HttpAnswer.of(content_type, 503, f"the sidecar's next hop failed: {error}"), "failed"
        finally:
            self._relay.calls -= 1
            self._open.discard(request)
            await self._close_retired()
        self._runtime.passed_through[signal, result] += 1
        return answer

    async def _export(self, request: _Request, content_type: str, read: Read) -> Answer:
        runtime = self._runtime
        signal, tenant = request.flow
        _next_hop(self._options.to, signal, content_type)
        own_calls = sum(other.flow == request.flow for other in self._open)
        if own_calls >= max(runtime.config.limits.connections // 2, 1) - len(self._open):
            raise Busy(f"open requests fill the share of limits.connections that {signal} may use")
        self._open.add(request)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while not self._has_memory(request):
                    await runtime.backpressure.changed()
        # Its size is not known yet. With a guess, the rest of a burst waits unread and is not refused once read.
        self._take_memory(request, min(self._last_bytes[signal], runtime.memory.limit_bytes // 8))
        with Reservation(runtime.backpressure, self._name) as reservation:
            body = await read(reservation)
            self._last_bytes[signal] = _COPIES * len(body)
            self._take_memory(request, _COPIES * len(body))
            reservation.finish(request.size_bytes)  # it stays counted, but another reader may now exceed the budget
            runtime.active_ns = runtime.now_ns()
            request.sender = self._sender(signal, content_type)
            headers = tenant_headers(self._options.tenant_header, tenant.encode())
            return await request.sender.send(body, content_type, headers)

    def _has_memory(self, request: _Request) -> bool:
        others = self._open - {request}
        free_bytes = self._runtime.memory.limit_bytes // 2 - sum(other.size_bytes for other in others)
        return sum(other.size_bytes for other in others if other.flow == request.flow) < free_bytes

    def _take_memory(self, request: _Request, size_bytes: int) -> None:
        if not self._has_memory(request):
            signal = request.flow[0]
            raise Busy(f"requests that wait for the next hop fill the share of max_in_flight that {signal} may use")
        request.size_bytes = size_bytes

    def _sender(self, signal: str, content_type: str) -> SignalSender:
        to = _next_hop(self._options.to, signal, content_type)  # there may have been a reload
        if signal in self._senders and self._senders[signal].to != to:
            self._retired.add(self._senders.pop(signal))
        if signal not in self._senders:
            self._senders[signal] = SignalSender(to, signal)
        return self._senders[signal]

    async def _close_retired(self) -> None:
        if self._retired:
            unused = self._retired - {request.sender for request in self._open}
            self._retired -= unused
            await asyncio.shield(asyncio.gather(*(sender.close() for sender in unused)))

    async def close(self) -> None:
        await asyncio.gather(*(sender.close() for sender in (*self._retired, *self._senders.values())))
