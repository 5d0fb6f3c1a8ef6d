"""Sending to a next hop that speaks OTLP."""

import asyncio
import contextlib
import re
import urllib.parse
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from google.protobuf.message import DecodeError

from sidecar.chunk import Packed
from sidecar.config.listeners import OtlpTo
from sidecar.engine.ledger import Fault
from sidecar.net import sockets
from sidecar.net.rpc_sender import RpcSender
from sidecar.net.sender import CONNECT_SECONDS, Failure, Send, Sender
from sidecar.peers import otlp_pb2
from sidecar.wire.compression import deflate

SERVICE = "opentelemetry.proto.collector.logs.v1.LogsService"
PROTOBUF = "application/x-protobuf"
_CONTENT_FAULTS = (400, 413, 422)
# Go, nginx and Apache answer 400 to these too, and no log is to blame.
_TLS_FAULT = re.compile(
    rb"HTTP request (to an|was sent to) HTTPS|SSL certificate (error|was sent)|plain HTTP to an SSL"
)
_LONGEST_WAIT = 30


def otlp_sender(to: OtlpTo, tenant_header: Callable[[], str]) -> Sender:
    def headers_for(tag: bytes) -> dict[str, str]:
        return {tenant_header(): urllib.parse.quote(tag, safe=bytes(range(32, 127)))} if tag else {}

    if to.protocol == "http":
        return _HttpSender(to, headers_for)
    return RpcSender(to, f"/{SERVICE}/Export", headers_for, _check_answer)


def _check_answer(answer: bytes) -> None:
    """The protocol forbids sending a partly refused request again, and does not say which logs were refused."""
    with contextlib.suppress(DecodeError):
        if rejected := otlp_pb2.ExportAnswer.FromString(answer).partial_success.rejected_log_records:
            raise Failure(Fault.PARTLY_REFUSED, f"it rejected {rejected} of the logs sent with these")


class _HttpSender:
    def __init__(self, to: OtlpTo, headers_for: Callable[[bytes], dict[str, str]]) -> None:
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

    @contextlib.asynccontextmanager
    async def link(self) -> AsyncIterator[Send]:
        if not self._connects:  # requests connect by themselves, which would hide from the relay that it is down
            try:
                async with asyncio.timeout(min(self._to.timeout.seconds, CONNECT_SECONDS)):
                    (await sockets.connect(self._to, asyncio.Protocol())).close()
            except OSError as error:
                raise Failure(Fault.UNREACHABLE, sockets.cause_of(error)) from None
            self._connects = True
        yield lambda tenant, tag, packed: asyncio.ensure_future(self._post(tag, packed))

    async def _post(self, tag: bytes, packed: Packed) -> None:
        body = packed.payload
        headers = {name.lower(): value for name, value in (self._to.headers | self._headers_for(tag)).items()}
        headers["content-type"] = PROTOBUF
        if self._to.compression != "none":
            body, headers["content-encoding"] = deflate(body, self._to.compression), self._to.compression
        if self._session.closed:
            raise Failure(Fault.UNREACHABLE, "the session was closed")
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False, **self._tls
            ) as response:
                try:
                    answer = await response.content.readexactly(1 << 16)
                except asyncio.IncompleteReadError as whole:
                    answer = whole.partial
        except (aiohttp.ClientError, OSError) as error:
            self._connects = False
            raise Failure(Fault.UNREACHABLE, f"cannot post: {type(error).__name__}") from None
        if response.status == 400 and response.content_type != PROTOBUF and _TLS_FAULT.search(answer[:400]):
            raise Failure(Fault.UNREACHABLE, "it wants TLS, or another client certificate; see to.tls")
        if not 200 <= response.status < 300:
            with contextlib.suppress(ValueError):
                await asyncio.sleep(min(int(response.headers.get("Retry-After", "")), _LONGEST_WAIT))
            fault = Fault.REFUSED if response.status in _CONTENT_FAULTS else Fault.UNREACHABLE
            raise Failure(fault, f"it answered HTTP {response.status}")
        if response.content_type == PROTOBUF:
            _check_answer(answer)

    async def close(self) -> None:
        await self._session.close()
