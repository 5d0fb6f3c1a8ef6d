"""The pages. Their links are relative, so a proxy may serve them under any path."""

import asyncio
import contextlib
import math
import re

import jinja2
from aiohttp import web

from sidecar import log
from sidecar.engine import breakdown_text
from sidecar.errors import SidecarError
from sidecar.offline.recall.query import QueryError
from sidecar.server.savings import decimal_size
from sidecar.text import printable
from sidecar.times import rfc3339
from sidecar.web.access import COOKIE, SESSION_SECONDS, session_for
from sidecar.web.events import event_at, pieces
from sidecar.web.form import Form
from sidecar.web.job import Job
from sidecar.web.site import SITE, Gone, status_of

routes = web.RouteTableDef()

_PAGE_EVENTS = 50
_WAIT_SECONDS = 1  # a search that ends this soon needs no progress bar

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sidecar.web"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {"advice": breakdown_text.advice, "shares": breakdown_text.shares}
_TEMPLATES.filters |= {
    "text": lambda text: printable(text.expandtabs(4)),
    "pieces": pieces,
    "size": decimal_size,
    "number": "{:,}".format,
    "share": "{:z.1%}".format,
    "counted": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
    "moment": lambda time_ns, unit="seconds": rfc3339(time_ns, unit).replace("T", " ").removesuffix("Z"),
}


async def page(request: web.Request, name: str, status: int = 200, /, **values: object) -> web.Response:
    values |= {"reader": request.get("reader"), "path": request.path, "has_session": COOKIE in request.cookies}
    text = await asyncio.to_thread(_TEMPLATES.get_template(f"{name}.html").render, values)
    return web.Response(body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8")


def _job(request: web.Request) -> Job:
    return request.app[SITE].job(request["reader"], request.query.get("search", ""))


def _see(place: str) -> web.Response:
    return web.Response(status=303, headers={"Location": place})


@routes.get("/")
async def search(request: web.Request) -> web.Response:
    """`search` names the results to page through. A URL that is edited, shared or old searches afresh."""
    site, reader, form = request.app[SITE], request["reader"], Form(request.query.items())
    tenants = sorted(site.config.tenants if reader.tenants is None else reader.tenants)
    if not request.query:
        return await page(request, "search", form=form.replaced(since="1h"), tenants=tenants)
    job = None
    with contextlib.suppress(Gone):
        job = _job(request)
    try:
        if job is None or job.link != form.link():
            job = site.search(reader, form, request.remote)
    except SidecarError as error:
        wrong, why = (error.name, error.reason) if isinstance(error, QueryError) else (None, str(error))
        return await page(request, "search", status_of(error), form=form, tenants=tenants, wrong=wrong, error=why)
    await job.wait(0 if job.is_cancelled else _WAIT_SECONDS)
    is_done, shown = job.done.is_set(), {}
    if is_done and len(job.results):
        shown = await asyncio.to_thread(_one_page, job, request.query.get("page", ""))
    can_send = site.can_send(job)
    return await page(
        request, "search", 200, form=form, tenants=tenants, job=job, done=is_done, can_send=can_send, **shown
    )


def _one_page(job: Job, asked: str) -> dict[str, object]:
    pages = math.ceil(len(job.results) / _PAGE_EVENTS)
    number = min(int(asked), pages) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 1
    indexes = range((number - 1) * _PAGE_EVENTS, min(number * _PAGE_EVENTS, len(job.results)))
    step, bars = job.results.histogram()
    events = [event_at(job.results, index) for index in indexes]
    return {"events": events, "page": number, "pages": pages, "step": step, "bars": bars}


@routes.post("/cancel")
async def cancel(request: web.Request) -> web.Response:
    (job := _job(request)).cancel()
    return _see(("send" if job.sending else "./") + Form(request.query.items()).link(search=job.id))


@routes.get("/send")
async def confirm(request: web.Request) -> web.Response:
    job, form = _job(request), Form(request.query.items())
    if not (job.sending or request.app[SITE].can_send(job)):
        return _see(f"./{form.link(search=job.id)}")
    await job.wait(_WAIT_SECONDS)
    return await page(request, "send", job=job, form=form, done=job.done.is_set())


@routes.post("/send")
async def send(request: web.Request) -> web.Response:
    job = request.app[SITE].send(_job(request), request.remote)
    return _see(f"send{Form(request.query.items()).link(search=job.id)}")


@routes.get("/savings")
async def savings(request: web.Request) -> web.Response:
    found, servers, missing = await request.app[SITE].totals(request["reader"])
    report, names = (found.as_dict(), found.names) if found else (None, {})
    return await page(request, "savings", report=report, names=names, servers=servers, missing=missing)


@routes.post("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    try:
        posted = await request.post()
    except (ValueError, LookupError):
        raise SidecarError("That is not the sign-in form.") from None
    token, then = str(posted.get("token", "")).strip(), str(posted.get("then", ""))
    then = then if re.fullmatch(r"\./(savings|\?[!-~]*)?", then) else "./"
    if not (reader := request.app[SITE].access.owner_of(token)):
        log.warning("a sign-in failed", peer=request.remote)
        return await page(request, "sign_in", 401, then=then, error="That token is not known here.")
    log.audit("sign-in", reader=reader.name, peer=request.remote)
    response, is_secure = _see(then), request.headers.get("Origin", request.scheme).startswith("https")
    # With Lax, a link from a log viewer opens without another sign-in.
    response.set_cookie(
        COOKIE, session_for(token), max_age=SESSION_SECONDS, httponly=True, samesite="Lax", secure=is_secure
    )
    return response


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    response = _see("./")
    response.del_cookie(COOKIE)
    return response
