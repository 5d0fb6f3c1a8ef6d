"""Serving HTTP, for the admin and OTLP listeners."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import web

from sidecar import log
from sidecar.errors import Busy, LimitError, PeerError
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.options.values import Address

READ_BYTES = 1 << 15  # asking aiohttp for more at once would make it enlarge the connection's buffer
_QUIET = logging.Logger("http", level=logging.CRITICAL + 1)  # its messages quote what the peer sent


def is_local(request: web.BaseRequest) -> bool:
    """Whether it comes from this machine, and its Host names this machine too."""
    if not request.remote:  # a Unix socket
        return True
    try:
        host = request.url.host or ""
    except ValueError:
        return False
    return all(Address(each, 0).is_local for each in (request.remote.removeprefix("::ffff:"), host))


class _Refusal(asyncio.Protocol):
    """OTLP tells a sender to retry when its connection closes with no answer."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()


class _Connection(web.RequestHandler):
    on_malformed: Callable[[str], None]  # takes the peer's name

    def handle_error(self, request: web.BaseRequest, status: int = 500, *args: Any, **more: Any) -> web.StreamResponse:
        if status == 400:
            self.on_malformed(sockets.peer_name(self.transport))
        return super().handle_error(request, status, *args, **more)


class HttpServer:
    def __init__(
        self, runtime: Runtime, name: str, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
    ) -> None:
        self._runtime, self._name = runtime, name
        self._handler = handler
        self._web = web.Server(self._handle, handler_cancellation=True)
        self._server: asyncio.Server | None = None
        self._newcomers: dict[object, asyncio.TimerHandle] = {}  # connections that have not finished a request's head

    async def start(self, address: Address) -> None:
        self._server = await sockets.listen(
            address, self._accept, lambda: self._runtime.config.listen.enabled()[self._name].tls
        )

    def _accept(self) -> asyncio.BaseProtocol:
        limits = self._runtime.config.limits
        if len(self._web.connections) >= limits.connections:
            cause = Busy(f"more connections than limits.connections ({limits.connections})")
            self._runtime.refused(self._name, "", cause)
            return _Refusal()
        loop = asyncio.get_running_loop()
        connection = _Connection(
            self._web,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            logger=_QUIET,
            auto_decompress=False,
            keepalive_timeout=120,
            read_bufsize=READ_BYTES,
        )
        connection.on_malformed = self._malformed
        self._newcomers[connection] = loop.call_later(limits.read_timeout.seconds, self._expire, connection)
        return connection

    def _malformed(self, peer: str) -> None:
        self._runtime.refused(
            self._name, peer, PeerError("not HTTP/1.1; the sender may be speaking gRPC, HTTP/2 or TLS")
        )

    def _expire(self, connection: _Connection) -> None:
        """aiohttp times only the wait between requests."""
        del self._newcomers[connection]
        if connection.transport:
            cause = LimitError(f"no request within limits.read_timeout ({self._runtime.config.limits.read_timeout})")
            self._runtime.refused(self._name, sockets.peer_name(connection.transport), cause)
            connection.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if timer := self._newcomers.pop(request.protocol, None):
            timer.cancel()
        try:
            return await self._handler(request)
        except Exception as error:
            log.bug("a request failed", error, listener=self._name)
            self._runtime.refused(self._name, sockets.peer_name(request.transport), Busy("internal error"))
            return web.Response(status=503, text="internal error\n")

    async def stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    async def close(self) -> None:
        await self.stop_accepting()
        self._web.pre_shutdown()
        await self._web.shutdown(0.1)
