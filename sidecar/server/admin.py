"""The admin listener: metrics and probes for anyone; the rest for the admin token or, with none, for this machine."""

import asyncio
import contextlib
import hmac
import re
from typing import cast

import msgspec
from aiohttp import web

from sidecar import log
from sidecar.config.listeners import AdminOptions
from sidecar.engine.sequence import Waiter
from sidecar.net.transport.http_server import HttpServer, is_local
from sidecar.server.metrics import Metrics
from sidecar.server.next_hop_proxy import NextHopProxy
from sidecar.server.retained_files import RetainedFiles
from sidecar.server.status import pauses, status
from sidecar.server.tap import MOST_RECORDS, MOST_SECONDS, MOST_TAPS, Tap
from sidecar.server.wiring import Components
from sidecar.state.pauses import ALL, LONGEST_NS
from sidecar.times import SECOND, rfc3339

NAME = "admin"


class AdminListener:
    def __init__(self, parts: Components) -> None:
        self._parts, self._runtime = parts, parts.runtime
        self._metrics, self._retained, self._proxy = Metrics(parts), RetainedFiles(), NextHopProxy()
        self._http = HttpServer(parts.runtime, NAME, self._handle)

    @property
    def _options(self) -> AdminOptions:
        return cast(AdminOptions, self._runtime.config.listen.admin)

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

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        runtime, has_token = self._runtime, self._has_token(request)
        match request.path, "GET" if request.method == "HEAD" else request.method:
            case "/metrics", "GET":
                return web.Response(body=self._metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})
            case "/healthz", "GET":
                return web.Response(text="ok\n")
            case "/readyz", "GET":
                return web.Response(text="ok\n") if runtime.ready else web.Response(status=503, text="not ready\n")
            case "/status" | "/drain" | "/pause" | "/tap", _ if (self._options.token or "").strip() and not has_token:
                return web.Response(status=403, text="this needs the admin token; put it in SIDECAR_ADMIN_TOKEN\n")
            case "/status" | "/drain", _ if not (has_token or _from_this_machine(request)):
                return web.Response(status=403, text="from loopback only, unless listen.admin.token is set\n")
            case "/pause" | "/tap", _ if not has_token and (refusal := self._why_a_token(request)):
                return web.Response(status=403, text=f"{refusal}\n")
            case "/retained", _ if not has_token:
                return web.Response(status=403, text="this needs listen.admin.token, even from loopback\n")
            case "/retained", "GET" if runtime.config.retain:
                return await self._retained.answer(runtime.config.retain.folder, request.query)
            case "/retained", "POST" if runtime.config.retain:
                return await self._proxy.answer(runtime.config, request)
            case "/pause", "POST" | "DELETE":
                return await self._pause(request)
            case "/tap", "GET":
                return await self._tap(request)
            case "/status", "GET":
                return web.json_response(msgspec.to_builtins(status(self._parts, has_token or self._shows_samples)))
            case "/drain", "POST":
                if not re.fullmatch(r"\d{1,5}(\.\d+)?", wait := request.query.get("wait", "10")):
                    return web.Response(status=400, text="wait is a number of seconds\n")
                return web.json_response(await self._drain(float(wait)))
            case "/drain", "DELETE":
                runtime.engine.services.holding = runtime.ready
                return web.json_response({})
            case "/metrics" | "/healthz" | "/readyz" | "/status" | "/drain" | "/pause" | "/tap", _:
                return web.Response(status=405, text="not with that method\n")
        return web.Response(status=404, text="try /metrics, /healthz or /readyz\n")

    def _has_token(self, request: web.BaseRequest) -> bool:
        token, shown = (self._options.token or "").strip(), request.headers.get("Authorization", "")
        return bool(token) and hmac.compare_digest(shown.encode(errors="replace"), f"Bearer {token}".encode())

    def _why_a_token(self, request: web.BaseRequest) -> str | None:
        """A proxy in the pod can make any caller look local, so it is the listener's own address that counts."""
        if not (self._options.address.is_local and _from_this_machine(request)):
            return "this needs listen.admin.token, because the admin listener is not only on loopback"
        return None if self._shows_samples else "this needs listen.admin.token, because tenants have tokens"

    async def _pause(self, request: web.BaseRequest) -> web.Response:
        engine, name = self._runtime.engine, request.query.get("tenant", "")
        seconds = _number(request, "seconds", LONGEST_NS // SECOND) if request.method == "POST" else 0
        if seconds is None:
            return web.Response(status=400, text="a pause lasts at most 7d; for longer, set paused: true\n")
        if not (name.isprintable() and 0 < len(name.encode()) <= engine.config.limits.tenant_length):
            return web.Response(status=400, text="that is not a tenant's name\n")
        was_paused = name in self._parts.pausing.pauses.active(self._runtime.now_ns())
        is_stored, is_shared = await self._parts.pausing.set(name, int(seconds * SECOND))
        is_known = any(name in each for each in ([ALL], engine.resolver.exact, engine.tenants, engine.names.traffic))
        has_folder, has_shared = self._runtime.store is not None, self._runtime.shared is not None
        warnings = {
            f'this server has had no records of "{name}"; check the spelling': seconds and not is_known,
            f'"{name}" had no pause of its own to end': not (seconds or was_paused or name == ALL),
            "the change could not be stored, so a restart would undo it": has_folder and not is_stored,
            "there is no state folder, so a restart ends the pause": seconds and not (has_folder or is_shared),
            "the shared store is down, so other replicas learn of this later": has_shared and not is_shared,
        }
        now = pauses(self._parts)
        return web.json_response(
            {
                "paused": {name: rfc3339(each.until_ns, "seconds") for name, each in now.items() if each.until_ns},
                "configured": [name for name, each in now.items() if not each.until_ns],
                "warnings": [text for text, applies in warnings.items() if applies],
            }
        )

    async def _tap(self, request: web.BaseRequest) -> web.StreamResponse:
        seconds, count = _number(request, "seconds", MOST_SECONDS), _number(request, "count", MOST_RECORDS)
        if seconds is None or count is None:
            return web.Response(status=400, text=f"a tap takes 1 to {MOST_RECORDS:,} records, for at most 10m\n")
        if len(self._runtime.engine.taps) >= MOST_TAPS:
            return web.Response(status=429, text=f"{MOST_TAPS} taps are running already\n")
        log.info("a tap has started", tenant=(tenant := request.query.get("tenant")))
        return await Tap(tenant, int(count)).stream(self._runtime.engine, request, seconds)

    async def _drain(self, wait_seconds: float) -> dict[str, object]:
        """Release what is held, hold nothing more, and wait a while for the output to be safe."""
        engine, safe = self._runtime.engine, asyncio.Event()
        held = sum(
            stage.rule.held for pipeline in engine.pipelines() for stage in pipeline.stages if not stage.options.dry_run
        )
        await self._runtime.drain()
        log.info("draining", released=held)
        waiter = Waiter([each.sequence.safe for each in engine.pipelines()], safe.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await safe.wait()
        finally:
            waiter.cancel()
        return {"released": held, "safe": safe.is_set()}


def _number(request: web.BaseRequest, name: str, most: int) -> float | None:
    text = request.query.get(name, "")
    return float(text) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) and 0 < float(text) <= most else None


def _from_this_machine(request: web.BaseRequest) -> bool:
    """A web page that a local browser shows is not local: it sends an Origin, or a Host that names another site."""
    return is_local(request) and not (request.remote and "Origin" in request.headers)
