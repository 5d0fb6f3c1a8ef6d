"""The admin listener: metrics and probes for anyone; status and drain for this machine only."""

import asyncio
import contextlib
import re
from typing import cast

import msgspec
from aiohttp import web

from sidecar import log
from sidecar.config.listeners import Endpoint
from sidecar.delivery.acks import AckBarrier, TrackedOutput
from sidecar.net.transport.http_server import HttpServer
from sidecar.options.values import Address
from sidecar.server.metrics import Metrics
from sidecar.server.status import status
from sidecar.server.wiring import Components

NAME = "admin"


class AdminListener:
    def __init__(self, parts: Components) -> None:
        self._parts, self._runtime, self._metrics = parts, parts.runtime, Metrics(parts)
        self._http = HttpServer(parts.runtime, NAME, self._handle)

    @property
    def _options(self) -> Endpoint:
        return cast(Endpoint, self._runtime.config.listen.admin)

    @property
    def _shows_samples(self) -> bool:
        """With tokens, tenants must not see one another's records, and their senders may be on our loopback."""
        guarded = self._options.address.port is None or self._options.mutual_tls
        return guarded or not self._runtime.authenticator.tokens

    async def start(self) -> None:
        await self._http.start(self._options.address)

    async def stop_accepting(self) -> None:
        """The admin listener goes on answering probes until it is closed."""

    async def close(self) -> None:
        await self._http.close()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        runtime = self._runtime
        match request.path, "GET" if request.method == "HEAD" else request.method:
            case "/metrics", "GET":
                return web.Response(body=self._metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})
            case "/healthz", "GET":
                return web.Response(text="ok\n")
            case "/readyz", "GET":
                return web.Response(text="ok\n") if runtime.ready else web.Response(status=503, text="not ready\n")
            case "/status" | "/drain", _ if not _from_this_machine(request):
                return web.Response(status=403, text="from loopback only\n")
            case "/status", "GET":
                return web.json_response(msgspec.to_builtins(status(self._parts, self._shows_samples)))
            case "/drain", "POST":
                if not re.fullmatch(r"\d{1,5}(\.\d+)?", wait := request.query.get("wait", "10")):
                    return web.Response(status=400, text="wait is a number of seconds\n")
                return web.json_response(await self._drain(float(wait)))
            case "/drain", "DELETE":
                runtime.engine.services.holding = runtime.ready
                return web.json_response({})
            case "/metrics" | "/healthz" | "/readyz" | "/status" | "/drain", _:
                return web.Response(status=405, text="not with that method\n")
        return web.Response(status=404, text="try /metrics, /healthz or /readyz\n")

    async def _drain(self, wait_seconds: float) -> dict[str, object]:
        """Release what is held, hold nothing more, and wait a while for the output to be safe."""
        engine, safe = self._runtime.engine, asyncio.Event()
        held = sum(
            stage.rule.held for pipeline in engine.pipelines() for stage in pipeline.stages if not stage.options.dry_run
        )
        await self._runtime.drain()
        log.info("draining", released=held)
        tracked = [(each.output, each) for each in engine.pipelines()]
        trackers = [output.acks(each).safe for output, each in tracked if isinstance(output, TrackedOutput)]
        barrier = AckBarrier(trackers, safe.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await safe.wait()
        finally:
            barrier.cancel()
        return {"released": held, "safe": safe.is_set()}


def _from_this_machine(request: web.BaseRequest) -> bool:
    """A web page that a local browser shows is not local: it sends an Origin, or a Host that names another site."""
    if not request.remote:  # a Unix socket
        return True
    try:
        host = request.url.host or ""
    except ValueError:
        return False
    hosts = (request.remote.removeprefix("::ffff:"), host)
    return "Origin" not in request.headers and all(Address(host, 0).is_local for host in hosts)
