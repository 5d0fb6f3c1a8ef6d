"""Runs the site: its listener, the checks on every request, and reloads of the configuration."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar import log
from sidecar.config.load import Loaded, fingerprint, load
from sidecar.errors import Forbidden, SidecarError, Unauthenticated
from sidecar.net.transport import sockets
from sidecar.options.values import Address
from sidecar.web import api, pages
from sidecar.web.access import is_cross_site
from sidecar.web.form import Form
from sidecar.web.servers import checked_url
from sidecar.web.site import SITE, Site, status_of

_POLL_SECONDS = 1
_PUBLIC = ("/healthz", "/sign-in", "/sign-out")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if request.method not in ("GET", "HEAD") and is_cross_site(request):
            raise Forbidden("That request came from another site.")
        if not (request.path in _PUBLIC or isinstance(request.match_info.route.resource, web.StaticResource)):
            request["reader"] = request.app[SITE].access.reader(request)
        return await handler(request)
    except SidecarError as error:
        if isinstance(error, Forbidden | Unauthenticated) and request.path.startswith("/api/"):
            log.warning("a request was refused", peer=request.remote, cause=error)
        return await _refusal(request, error)
    except (web.HTTPException, ConnectionError):
        raise
    except Exception as error:
        log.bug("a request failed", error)
        return web.Response(status=500, text="internal error\n")


async def _refusal(request: web.Request, error: SidecarError) -> web.Response:
    if request.path.startswith("/api/"):
        return web.json_response({"error": str(error)}, status=status_of(error))
    if isinstance(error, Unauthenticated) and request.app[SITE].access.has_tokens:
        form = Form(request.query.items())
        then = "./savings" if request.path == "/savings" else f"./{form.link() if form.pairs else ''}"
        return await pages.page(request, "sign_in", 401, then=then)
    return await pages.page(request, "error", status_of(error), error=str(error))


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def _application(site: Site) -> web.Application:
    app = web.Application(middlewares=[_guard], client_max_size=64 << 10)
    app[SITE] = site
    app.add_routes([*pages.routes, *api.routes, web.get("/healthz", _health)])
    app.router.add_static("/static", Path(__file__).with_name("static"))
    app.on_response_prepare.append(_add_headers)
    return app


async def _keep_up(site: Site, path: Path, loaded: Loaded) -> None:
    """A change counts once it has stood for a poll, so that a file is not read half written."""
    applied = seen = 0
    while True:
        site.forget_old()
        previous, seen = seen, await asyncio.to_thread(fingerprint, path, loaded.named_files, loaded.config.team_folder)
        if applied != seen == previous:
            try:
                loaded = await asyncio.to_thread(load, path, teams=loaded.teams)
                if loaded.config != site.config:
                    site.configure(loaded.config)
                    log.info("reloaded")
                applied = seen
            except SidecarError as error:
                log.error("the configuration is wrong; the old one keeps running", cause=error)
        await asyncio.sleep(_POLL_SECONDS)


async def serve(path: Path, listen: Address, servers_url: str | None) -> None:
    os.environ["TZ"] = "UTC"  # the pages show UTC, so a time that is typed with no zone must mean that
    time.tzset()
    loaded = load(path)
    site = Site(loaded.config, listen, servers_url and checked_url(servers_url))
    quiet = logging.Logger("http", logging.CRITICAL + 1)  # its messages quote what the peer sent
    runner = web.AppRunner(_application(site), access_log=None, logger=quiet, shutdown_timeout=1, keepalive_timeout=120)
    await runner.setup()
    assert runner.server
    listener = await sockets.listen(listen, runner.server, lambda: site.config.web.tls)
    address = listen if listen.port is None else Address(listen.host, listener.sockets[0].getsockname()[1])
    keeping_up = asyncio.create_task(_keep_up(site, path, loaded))
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, keeping_up.cancel)
    log.info("serving", url=f"http{'s' if site.config.web.tls else ''}://{address}/")
    with contextlib.suppress(asyncio.CancelledError):
        await keeping_up
    listener.close()
    await runner.cleanup()
