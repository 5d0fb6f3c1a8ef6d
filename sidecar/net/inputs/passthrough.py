"""OTLP metrics and traces. Each request goes to the next hop as it came, and its sender gets that hop's answer.

Nothing is queued or retried, so a request takes memory and a connection until it is answered. Together these requests
get only a share of each, which leaves the rest to logs when their next hop hangs.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from itertools import product

from sidecar import log
from sidecar.config.listeners import OtlpListenerOptions, OtlpOutputOptions
from sidecar.delivery.backpressure import Reservation
from sidecar.errors import Busy
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.otlp import tenant_headers
from sidecar.net.outputs.sender import Failure
from sidecar.net.outputs.signals import SERVICES, SignalSender, sibling_path
from sidecar.net.runtime import Runtime
from sidecar.wire.otlp_answers import JSON, Answer, HttpAnswer

_RESULTS = ("accepted", "failed", "rejected", "unsupported")
_WAIT_SECONDS = 1  # for room, so that a burst to a healthy next hop is not refused
_COPIES = 2  # a request, and the copy that is being sent
_Flow = tuple[str, str]  # a signal and a tenant


class _Share:
    """A part of a limit. A flow may take only as much as is still free, so one that is stuck leaves room for others."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self._used: Counter[_Flow] = Counter()
        self._total = 0

    def has_room(self, flow: _Flow) -> bool:
        return self._used[flow] < self.limit() - self._total

    @contextlib.contextmanager
    def taking(self, flow: _Flow, amount: int) -> Iterator[None]:
        self._used[flow] += amount
        self._total += amount
        try:
            yield
        finally:
            self._used[flow] -= amount
            self._total -= amount
            if not self._used[flow]:
                del self._used[flow]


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
    def __init__(self, runtime: Runtime, relay: Relay, name: str, options: Callable[[], OtlpListenerOptions]) -> None:
        self._runtime, self._relay, self._name, self._options = runtime, relay, name, options
        self._calls = _Share(lambda: max(runtime.config.limits.connections // 2, 1))
        self._memory = _Share(lambda: runtime.memory.limit_bytes // 2)
        self._last_bytes = dict.fromkeys(SERVICES, 0)  # what the signal's last request took
        self._senders: dict[str, SignalSender] = {}  # by signal
        self._users: Counter[SignalSender] = Counter()
        self._closing: set[asyncio.Task[None]] = set()
        runtime.passed_through = dict.fromkeys(product(SERVICES, _RESULTS), 0)

    async def export(
        self, signal: str, tenant: str, content_type: str, read: Callable[[Reservation], Awaitable[bytes]]
    ) -> Answer:
        """Raises PeerError if the request is refused as one of logs would be."""
        answer: Answer
        try:
            answer = await self._export((signal, tenant), content_type, read)
            result = _result(answer, signal)
        except _Unsupported as error:
            log.warning("metrics or traces cannot be passed on", signal=signal, cause=error.cause)
            answer, result = HttpAnswer.of(content_type, error.status, str(error)), "unsupported"
        except Failure as error:
            log.warning("the next hop of metrics or traces failed; their sender retries", signal=signal, cause=error)
            answer, result = HttpAnswer.of(content_type, 503, f"the sidecar's next hop failed: {error}"), "failed"
        self._runtime.passed_through[signal, result] += 1
        return answer

    async def _export(self, flow: _Flow, content_type: str, read: Callable[[Reservation], Awaitable[bytes]]) -> Answer:
        (signal, tenant), runtime = flow, self._runtime
        _next_hop(self._options().to, signal, content_type)
        with self._call(flow), Reservation(runtime.backpressure, self._name) as reservation:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    while not self._memory.has_room(flow):
                        await runtime.backpressure.changed()
            self._check_memory(flow)
            # Its size is not known yet. With a guess, the rest of a burst waits unread and is not refused once read.
            with self._memory.taking(flow, min(self._last_bytes[signal], self._memory.limit() // 4)):
                body = await read(reservation)
            size_bytes = self._last_bytes[signal] = _COPIES * len(body)
            self._check_memory(flow)
            reservation.finish(size_bytes)  # it stays counted, but another reader may now exceed the budget
            runtime.active_ns, options = runtime.now_ns(), self._options()
            to = _next_hop(options.to, signal, content_type)  # there may have been a reload
            with self._memory.taking(flow, size_bytes), self._sender(to, signal) as sender:
                return await sender.send(body, content_type, tenant_headers(options.tenant_header, tenant.encode()))

    def _check_memory(self, flow: _Flow) -> None:
        if not self._memory.has_room(flow):
            raise Busy(f"requests that wait for the next hop fill the share of max_in_flight that {flow[0]} may use")

    @contextlib.contextmanager
    def _call(self, flow: _Flow) -> Iterator[None]:
        if not self._calls.has_room(flow):
            raise Busy(f"open requests fill the share of limits.connections that {flow[0]} may use")
        self._relay.calls += 1
        try:
            with self._calls.taking(flow, 1):
                yield
        finally:
            self._relay.calls -= 1

    @contextlib.contextmanager
    def _sender(self, to: OtlpOutputOptions, signal: str) -> Iterator[SignalSender]:
        """After a reload, the old sender is closed once its requests have their answers."""
        sender = self._senders.get(signal)
        if sender is None or sender.to != to:
            old, sender = sender, SignalSender(to, signal)
            self._senders[signal] = sender
            if old:
                self._close_if_unused(old)
        self._users[sender] += 1
        try:
            yield sender
        finally:
            self._users[sender] -= 1
            self._close_if_unused(sender)

    def _close_if_unused(self, sender: SignalSender) -> None:
        if not self._users[sender] and sender not in self._senders.values():
            del self._users[sender]
            self._closing.add(task := asyncio.create_task(sender.close()))
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(sender.close() for sender in self._senders.values()))
