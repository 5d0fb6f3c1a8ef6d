"""What the pages and the API both do for a reader: search, send, and add up the savings."""

import asyncio
import time
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from aiohttp import web
from cachetools import TTLCache

from sidecar import log
from sidecar.config.listeners import RelayOptions
from sidecar.config.options import Config
from sidecar.errors import Busy, Forbidden, SidecarError, Unauthenticated
from sidecar.offline.recall.query import Query
from sidecar.options.values import Address
from sidecar.server.savings import Savings
from sidecar.server.status_schema import ServerReport
from sidecar.server.status_sum import total
from sidecar.web.access import Access, Reader
from sidecar.web.form import Form
from sidecar.web.job import Job
from sidecar.web.servers import Servers, own_url

_MOST_KEPT, _KEPT_SECONDS, _KEPT_SIZES = 50, 900, 4  # of finished searches; the last is in units of web.max_size
_STATUS_SECONDS = 5  # a server pauses its records to write its status, so it is asked at most this often
_TOP_PATTERNS = 5


class Gone(SidecarError):
    """A search has expired, or is another reader's."""


def status_of(error: SidecarError) -> int:
    return {Unauthenticated: 401, Forbidden: 403, Gone: 404, Busy: 429}.get(type(error), 400)


class Totals(NamedTuple):
    savings: Savings | None  # None if no server answered
    servers: int
    missing: list[str]


class Site:
    def __init__(self, config: Config, listen: Address, servers_url: str | None) -> None:
        self._listen, self._servers_url = listen, servers_url
        self._jobs: dict[str, Job] = {}  # the one that was used last is last
        self._reports: TTLCache[None, asyncio.Task[tuple[list[ServerReport], list[str]]]] = TTLCache(1, _STATUS_SECONDS)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.access = Access(config, self._listen)
        self.config = config

    def search(self, reader: Reader, form: Form, peer: str | None) -> Job:
        query = form.query()
        query = query._replace(tenants=self.access.tenants_to_search(reader, query.tenants))
        job = self._start(reader, query, sending=False)
        job.link = form.link()
        log.audit("search", job=job.id, reader=reader.name, peer=peer, tenants=_tenants(job), query=job.link)
        return job

    def can_send(self, job: Job) -> bool:
        has_next_hop = any(isinstance(each, RelayOptions) for each in self.config.listen.enabled().values())
        return has_next_hop and job.done.is_set() and len(job.results) > 0 and not job.is_cut_short

    def send(self, found: Job, peer: str | None) -> Job:
        """It ends at the last event that the reader was shown, however many have come since."""
        if not self.can_send(found):
            raise SidecarError("Sending needs a search that ran to its end, and a listener that has `to`.")
        if any(job.sending and not job.done.is_set() for job in self._jobs.values()):
            raise Busy("Another send is running. Try again in a moment.")  # two could both send the same record
        until_ns = max(min(found.query.until_ns, found.results.times[-1]), found.query.since_ns)
        job = self._start(found.reader, found.query._replace(until_ns=until_ns), sending=True)
        log.audit("send", job=job.id, reader=job.reader.name, peer=peer, tenants=_tenants(job), search=found.id)
        return job

    def job(self, reader: Reader, job_id: str) -> Job:
        if not (job := self._jobs.get(job_id)) or job.reader != reader:
            raise Gone("That search has expired. Run it again.")
        self._jobs[job_id] = self._jobs.pop(job_id)
        return job

    def forget_old(self) -> None:
        finished = [job for job in reversed(self._jobs.values()) if job.done.is_set()]
        size_bytes = 0
        for place, job in enumerate(finished):
            size_bytes += job.results.size_bytes
            has_room = place < _MOST_KEPT and size_bytes <= _KEPT_SIZES * self.config.web.max_size
            if time.monotonic() - job.asked > _KEPT_SECONDS or (place and not has_room):
                del self._jobs[job.id]

    async def totals(self, reader: Reader) -> Totals:
        if not (url := self._servers_url or own_url(self.config)):
            return Totals(None, 0, ["Give sidecar web --servers, or give the server an admin listener on a port."])
        if (asking := self._reports.get(None)) is None:
            servers = Servers(url, self.config.listen.admin_token)
            asking = self._reports[None] = asyncio.create_task(asyncio.to_thread(servers.reports))
        reports, missing = await asyncio.shield(asking)
        if not reports:
            return Totals(None, 0, missing)
        status, price = total(reports), self.config.web.price
        names = {name: each for name, each in status.names.items() if self.access.may_see(reader, name)}
        amount = None if price is None else Decimal(str(price))
        return Totals(
            Savings(url, status.started_ns, time.time_ns(), names, amount, _TOP_PATTERNS), len(reports), missing
        )

    def _start(self, reader: Reader, query: Query, sending: bool) -> Job:
        self.forget_old()
        running, most = (
            [job.reader for job in self._jobs.values() if not job.done.is_set()],
            self.config.web.max_searches,
        )
        if len(running) >= most or 2 * running.count(reader) >= most:
            raise Busy("Too many searches are running (web.max_searches). Try again in a moment.")
        servers = Servers(self._servers_url, self.config.listen.admin_token) if self._servers_url else None
        job = Job(reader, partial(self.access.may_see, reader), query, self.config, servers, sending)
        self._jobs[job.id] = job
        job.start()
        return job


def _tenants(job: Job) -> str:
    return ",".join(job.query.tenants) or "*"


SITE = web.AppKey("site", Site)
