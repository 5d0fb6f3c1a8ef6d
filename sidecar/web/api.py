"""The JSON API, which `sidecar recall --url` and the page's progress bar use."""

import dataclasses
import json
from functools import partial

from aiohttp import web

from sidecar import log
from sidecar.errors import Busy
from sidecar.times import rfc3339
from sidecar.web.form import Form
from sidecar.web.job import Job
from sidecar.web.site import SITE

routes = web.RouteTableDef()

_WAIT_SECONDS = 0.5


def _job(request: web.Request) -> Job:
    return request.app[SITE].job(request["reader"], request.match_info["id"])


async def _status(job: Job) -> web.Response:
    await job.wait(_WAIT_SECONDS)
    status = {"id": job.id, "done": job.done.is_set(), "progress": round(job.progress, 2), "records": job.records}
    status |= {"problems": job.problems, "held": job.held and [rfc3339(each, "seconds") for each in job.held]}
    if job.sending:
        status |= dataclasses.asdict(job.sent)
        del status["failure"]  # `problems` has what this reader may know of it
    return web.json_response(status)


@routes.post("/api/searches")
async def search(request: web.Request) -> web.Response:
    return await _status(request.app[SITE].search(request["reader"], Form(request.query.items()), request.remote))


@routes.get("/api/searches/{id}")
async def status(request: web.Request) -> web.Response:
    return await _status(_job(request))


@routes.delete("/api/searches/{id}")
async def cancel(request: web.Request) -> web.Response:
    (job := _job(request)).cancel()
    return await _status(job)


@routes.post("/api/searches/{id}/send")
async def send(request: web.Request) -> web.Response:
    return await _status(request.app[SITE].send(_job(request), request.remote))


@routes.get("/api/searches/{id}/records", allow_head=False)
async def records(request: web.Request) -> web.StreamResponse:
    if not (job := _job(request)).done.is_set():
        raise Busy("The search is still running.")
    log.audit("download", job=job.id, reader=job.reader.name, peer=request.remote)
    disposition = 'attachment; filename="records.jsonl"'
    response = web.StreamResponse(headers={"Content-Type": "application/jsonl", "Content-Disposition": disposition})
    response.content_length = job.results.size_bytes
    await response.prepare(request)
    for chunk in job.results.chunks():
        await response.write(chunk)
    return response


@routes.get("/api/savings")
async def savings(request: web.Request) -> web.Response:
    found, servers, missing = await request.app[SITE].totals(request["reader"])
    report = (found.as_dict() if found else {}) | {"servers": servers, "problems": missing}
    return web.json_response(report, status=200 if found else 503, dumps=partial(json.dumps, default=float))
