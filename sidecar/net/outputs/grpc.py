"""Sending to a next hop over gRPC."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import grpc

from sidecar.config.listeners import CallOutputOptions, ClientTls
from sidecar.delivery.batches import Part, joined
from sidecar.delivery.failure import Failure, Fault
from sidecar.net.outputs.sender import CallLink, explained
from sidecar.net.transport import sockets
from sidecar.net.transport.threads import in_thread
from sidecar.wire.otlp_answers import DETAILS_KEY, GrpcAnswer

# Any other code is about the next hop, its load or our credentials. OTLP calls DATA_LOSS and OUT_OF_RANGE retryable,
# but Vector's OTLP source answers so to a log that it will never take, so they too may be one record's fault.
FAULTS = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: Fault.THROTTLED,
    grpc.StatusCode.INVALID_ARGUMENT: Fault.REFUSED,
    grpc.StatusCode.UNKNOWN: Fault.DROPPED,
    grpc.StatusCode.INTERNAL: Fault.DROPPED,
    grpc.StatusCode.FAILED_PRECONDITION: Fault.DROPPED,
    grpc.StatusCode.ALREADY_EXISTS: Fault.DROPPED,
    grpc.StatusCode.DATA_LOSS: Fault.DROPPED,
    grpc.StatusCode.OUT_OF_RANGE: Fault.DROPPED,
}
_QUICK_TO_COMPRESS_BYTES = 256 << 10
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would share the old one's connection
]


def _answer_of(error: grpc.aio.AioRpcError) -> GrpcAnswer:
    details = next((value for key, value in error.trailing_metadata() or () if key == DETAILS_KEY), b"")
    return GrpcAnswer(error.code().name, error.details() or "", details if isinstance(details, bytes) else b"")


def _failure(answer: GrpcAnswer, faults: Mapping[grpc.StatusCode, Fault]) -> Failure:
    fault, wait_seconds = faults.get(grpc.StatusCode[answer.code], Fault.UNREACHABLE), answer.retry_after_seconds
    if answer.is_too_large:
        fault = Fault.TOO_LARGE
    elif fault is Fault.DROPPED and wait_seconds is not None:  # it expects to recover, so no record is to blame
        fault = Fault.UNREACHABLE
    return Failure(fault, explained(f"it answered {answer.code}", answer.message), wait_seconds or 0)


def _credentials(tls: ClientTls) -> grpc.ChannelCredentials:
    """Left alone, gRPC trusts a list of its own and not the system's."""
    ca, key, cert = (file.content if file else None for file in (tls.ca, tls.key, tls.cert))
    if ca is None:
        ca = sockets.system_authorities(os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")) or None
    return grpc.ssl_channel_credentials(ca, key, cert)


class _Channel:
    """gRPC compresses in the thread that starts a call. Only its blocking API can start one off the event loop."""

    def __init__(self, to: CallOutputOptions, method: str, credentials: grpc.ChannelCredentials | None) -> None:
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS)
        if to.tls and to.tls.server_name:
            options.append(("grpc.ssl_target_name_override", to.tls.server_name))
        compression = grpc.Compression.Gzip if to.compression == "gzip" else None

        def open_with(api: Any) -> Any:
            if credentials:
                return api.secure_channel(str(to.address), credentials, options, compression)
            return api.insecure_channel(str(to.address), options, compression)

        self._channel, self._blocking = open_with(grpc.aio), open_with(grpc) if compression else None
        self._method = self._channel.unary_unary(method)
        self._blocking_method: Any = self._blocking and self._blocking.unary_unary(method)

    async def connects(self) -> bool:
        state = self._channel.get_state(try_to_connect=True)
        while state in (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING):
            await asyncio.sleep(0.01)
            state = self._channel.get_state(try_to_connect=True)
        return bool(state == grpc.ChannelConnectivity.READY)

    async def call(self, payload: bytes, **options: Any) -> Any:
        if not self._blocking or len(payload) <= _QUICK_TO_COMPRESS_BYTES:
            return await self._method(payload, **options)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_end(_call: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        try:
            call = await in_thread(lambda: self._blocking_method.future(payload, **options))
        except ValueError:
            raise grpc.aio.UsageError("the channel was closed") from None
        call.add_done_callback(on_end)
        try:
            await ended.wait()
        finally:
            call.cancel()
        if call.code() != grpc.StatusCode.OK:  # raising the call itself would keep the payload in a reference cycle
            trailers = grpc.aio.Metadata(*call.trailing_metadata() or ())
            raise grpc.aio.AioRpcError(call.code(), grpc.aio.Metadata(), trailers, call.details())
        return call.result()

    async def close(self) -> None:
        if self._blocking:
            await in_thread(self._blocking.close)
        await self._channel.close()


class GrpcSender:
    def __init__(
        self,
        to: CallOutputOptions,
        method: str,
        faults: Mapping[grpc.StatusCode, Fault],
        headers_for: Callable[[bytes], dict[str, str]] = lambda tag: {},
        check_answer: Callable[[bytes], None] = lambda answer: None,
    ) -> None:
        self._to, self._method, self._faults = to, method, faults
        self._headers_for, self._check_answer = headers_for, check_answer
        self._credentials = _credentials(to.tls) if to.tls else None
        self._channel = _Channel(self._to, self._method, self._credentials)
        self._answers = 0
        self._unanswered_since: float | None = None  # when the first call since the last answer began
        self._retired: dict[_Channel, asyncio.Task[None]] = {}
        self._closed = False

    def _reconnect(self) -> None:
        """Replace a connection that has gone silent. Calls that are still on it get the rest of their time.

        Keepalive pings cannot do this, because a gRPC server by default hangs up on more than one in five minutes.
        """
        old, self._channel = self._channel, _Channel(self._to, self._method, self._credentials)
        self._retired[old], self._unanswered_since = asyncio.create_task(self._retire(old)), None

    async def _retire(self, channel: _Channel) -> None:
        await asyncio.sleep(self._to.timeout.seconds)
        await channel.close()
        del self._retired[channel]

    async def connect(self) -> CallLink:
        if not await self._channel.connects():
            advice = " (check the certificates too)" if self._to.tls else ""
            raise Failure(Fault.UNREACHABLE, f"cannot connect{advice}")
        return CallLink(self._send)

    async def _send(self, tag: bytes, parts: list[Part]) -> None:
        answer = await self.call(joined(parts).payload, self._headers_for(tag))
        if answer.code != "OK":
            raise _failure(answer, self._faults)
        self._check_answer(answer.body)

    async def call(self, payload: bytes, more_headers: dict[str, str]) -> GrpcAnswer:
        """Make one call, and return its answer, whatever that is."""
        headers = {name.lower(): value for name, value in (self._to.headers | more_headers).items()}
        channel, answers, seconds = self._channel, self._answers, self._to.timeout.seconds
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            answer = GrpcAnswer("OK", body=await channel.call(payload, timeout=seconds, metadata=(*headers.items(),)))
        except grpc.aio.AioRpcError as error:
            answer = _answer_of(error)
        except grpc.aio.UsageError:
            raise Failure(Fault.UNREACHABLE, "the channel was closed") from None
        except asyncio.CancelledError:  # callers that all give up early would otherwise never find the silence
            if self._unanswered_since and time.monotonic() > self._unanswered_since + seconds and not self._closed:
                self._reconnect()
            raise
        if answer.code != "DEADLINE_EXCEEDED":
            self._answers, self._unanswered_since = self._answers + 1, None
        elif self._answers == answers and channel is self._channel and not self._closed:
            self._reconnect()
        return answer

    async def close(self) -> None:
        self._closed = True
        for task in self._retired.values():
            task.cancel()
        for channel in (self._channel, *self._retired):
            await channel.close()
