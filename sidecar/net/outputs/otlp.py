"""Sending to a next hop that speaks OTLP."""

import asyncio
import contextlib
import re
import urllib.parse
from collections.abc import Callable
from typing import Any

import aiohttp
from google.protobuf.message import DecodeError

from sidecar.config.listeners import OtlpListenerOptions, OtlpOutputOptions
from sidecar.delivery.batches import Part, joined
from sidecar.delivery.failure import Failure, Fault
from sidecar.net.outputs.grpc import FAULTS, GrpcSender
from sidecar.net.outputs.sender import CONNECT_SECONDS, CallLink, Sender, explained
from sidecar.net.transport import sockets
from sidecar.net.transport.threads import in_thread_if_large
from sidecar.peers import otlp_pb2
from sidecar.wire import loki
from sidecar.wire.compression import deflate
from sidecar.wire.otlp import OtlpCodec
from sidecar.wire.otlp_answers import PROTOBUF, HttpAnswer

SERVICE = "opentelemetry.proto.collector.logs.v1.LogsService"
_ANSWER_BYTES = 1 << 20
# Any other status is about the next hop, its load or our credentials. The Collector says 500 for a permanent error.
_FAULTS = {400: Fault.REFUSED, 413: Fault.TOO_LARGE, 422: Fault.REFUSED, 429: Fault.THROTTLED, 500: Fault.DROPPED}
# Go, nginx and Apache answer 400 to these too, and no log is to blame.
_TLS_FAULT = re.compile(
    rb"HTTP request (to an|was sent to) HTTPS|SSL certificate (error|was sent)|plain HTTP to an SSL"
)


def codec(_to: object) -> OtlpCodec:
    return OtlpCodec()


def sender(to: OtlpOutputOptions, listener: Callable[[], OtlpListenerOptions]) -> Sender:
    def headers_for(tag: bytes) -> dict[str, str]:
        """Only the records of an OTLP listener leave under a tag, which is their tenant."""
        return tenant_headers(listener().tenant_header, tag) if tag else {}

    if to.protocol == "http":
        return HttpSender(to, headers_for)
    return GrpcSender(to, f"/{SERVICE}/Export", FAULTS, headers_for, _check_answer)


def _check_answer(answer: bytes) -> None:
    """The protocol forbids sending a partly refused request again, and does not say which logs were refused."""
    with contextlib.suppress(DecodeError):
        partial = otlp_pb2.ExportAnswer.FromString(answer).partial_success
        if partial.rejected_log_records:
            cause = f"it rejected {partial.rejected_log_records} of the logs sent with these"
            raise Failure(Fault.PARTLY_REFUSED, explained(cause, partial.error_message.decode(errors="replace")))


def _failure(answer: HttpAnswer, records: int) -> Failure:
    fault, wait_seconds = _FAULTS.get(answer.status, Fault.UNREACHABLE), answer.retry_after_seconds or 0
    cause = explained(f"it answered HTTP {answer.status}", answer.message)
    if fault is Fault.REFUSED and loki.stored_the_rest(answer.body):
        is_whole = len(answer.body) < _ANSWER_BYTES
        return Failure(Fault.PARTLY_REFUSED, cause, 0, loki.refused_records(answer.body, records) if is_whole else None)
    if fault is Fault.DROPPED and wait_seconds:  # it expects to recover, so no log is to blame
        fault = Fault.UNREACHABLE
    return Failure(fault, cause, wait_seconds)


def tenant_headers(name: str, tenant: bytes) -> dict[str, str]:
    return {name: urllib.parse.quote(tenant, safe=bytes(range(32, 127)))} if tenant else {}


class HttpSender:
    def __init__(self, to: OtlpOutputOptions, headers_for: Callable[[bytes], dict[str, str]] = lambda tag: {}) -> None:
        self._to, self._headers_for = to, headers_for
        self._connects = True  # as far as the last request showed
        unix = to.address.port is None
        self._url = f"{'https' if to.tls else 'http'}://{'localhost' if unix else to.address}{to.path}"
        self._tls: dict[str, Any] = {"ssl": to.tls.context, "server_hostname": to.tls.server_name} if to.tls else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(to.address.host, limit=0) if unix else aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=to.timeout.seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

    async def connect(self) -> CallLink:
        if not self._connects:  # requests connect by themselves, which would hide from the relay that it is down
            try:
                async with asyncio.timeout(min(self._to.timeout.seconds, CONNECT_SECONDS)):
                    (await sockets.connect(self._to, asyncio.Protocol())).close()
            except OSError as error:
                raise Failure(Fault.UNREACHABLE, sockets.cause_of(error)) from None
            self._connects = True
        return CallLink(self._send)

    async def _send(self, tag: bytes, parts: list[Part]) -> None:
        packed = joined(parts)
        answer = await self.post(packed.payload, PROTOBUF, self._headers_for(tag))
        if not answer.is_success:
            raise _failure(answer, packed.records)
        if answer.content_type == PROTOBUF:
            _check_answer(answer.body)

    async def post(self, body: bytes, content_type: str, more_headers: dict[str, str]) -> HttpAnswer:
        """Make one request, and return its answer. A body of 1 MiB or more is left out, or cut in a 400."""
        headers = {name.lower(): value for name, value in (self._to.headers | more_headers).items()}
        headers["content-type"] = content_type
        if self._to.compression != "none":
            headers["content-encoding"] = self._to.compression
            body = await in_thread_if_large(deflate, body, self._to.compression)
        if self._session.closed:
            raise Failure(Fault.UNREACHABLE, "the session was closed")
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False, **self._tls
            ) as response:
                try:
                    start = await response.content.readexactly(_ANSWER_BYTES)
                    answer = start if response.status == 400 else b""
                except asyncio.IncompleteReadError as whole:
                    answer = whole.partial
        except (aiohttp.ClientError, OSError) as error:
            self._connects = False
            raise Failure(Fault.UNREACHABLE, f"cannot post: {type(error).__name__}") from None
        if response.status == 400 and response.content_type != PROTOBUF and _TLS_FAULT.search(answer[:400]):
            raise Failure(Fault.UNREACHABLE, "it wants TLS, or another client certificate; see to.tls")
        retry_after = response.headers.get("Retry-After", "").strip()
        return HttpAnswer(response.status, response.content_type, answer, retry_after)

    async def close(self) -> None:
        await self._session.close()
