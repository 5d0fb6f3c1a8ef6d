"""One search, or one send, on a thread of its own."""

import asyncio
import contextlib
import functools
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sidecar import log
from sidecar.config.options import Config, Retain
from sidecar.errors import SidecarError
from sidecar.offline.recall.events import Found
from sidecar.offline.recall.order import in_order
from sidecar.offline.recall.query import Query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.send import Sent, send, sent_records
from sidecar.offline.recall.sources import Sources, places_for
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import stamp_ns
from sidecar.web.access import Reader
from sidecar.web.results import Results
from sidecar.web.servers import ProxySender, Server, Servers, sentence

_ABANDONED_SECONDS = 5  # a page or a command asks far more often than this
_LINE_BYTES = 100  # what a record's time, tenant and id add to it
_NARROW = "Give a shorter time or more conditions."


class _Stop(Exception):
    pass


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """Where `retain.dir` cannot be written, what was sent is remembered for as long as the process runs."""
    return tempfile.TemporaryDirectory()


class Job:
    """Its thread alone writes what it finds. Read that once `done` is set."""

    def __init__(
        self,
        reader: Reader,
        may_see: Callable[[str], bool],
        query: Query,
        config: Config,
        servers: Servers | None,
        sending: bool,
    ) -> None:
        if not config.retain:
            raise SidecarError("The configuration has no `retain`, so no dropped records are kept.")
        self.id, self.reader, self.query, self.sending = secrets.token_urlsafe(9), reader, query, sending
        self._config, self._retain, self._servers = config, config.retain, servers
        self._may_see = may_see
        self._began = self.asked = time.monotonic()
        self._places: list[Place] = []
        self.link = ""  # the search as it was typed
        self.done = asyncio.Event()
        self.progress, self.records = 0.0, 0
        self.is_cancelled = self.is_cut_short = False
        self.results, self.sent = Results(), Sent()
        self.problems: list[str] = []  # why some records may be missing
        self.held: tuple[int, int] | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True).start()

    async def wait(self, seconds: float) -> None:
        self.asked = time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.done.wait(), seconds)

    def cancel(self) -> None:
        if not self.done.is_set():
            self.is_cancelled = True
            self._cut_short("It was cancelled.")

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            if self.sending:
                self._send()
            else:
                self._search()
        except (SidecarError, OSError) as error:
            self.is_cut_short = True
            self._on_problem(str(error))
        except Exception as error:
            log.bug("a search failed", error)
            self._cut_short("It failed through a fault in sidecar web, which is in its log.")
        finally:
            counts = {"sent": self.sent.sent} if self.sending else {"records": self.records}
            seconds = round(time.monotonic() - self._began, 2)
            log.audit("ended", job=self.id, **counts, seconds=seconds, complete=not self.problems)
            with contextlib.suppress(RuntimeError):  # the service has stopped
                loop.call_soon_threadsafe(self.done.set)

    def _search(self) -> None:
        results = Results()
        for row in in_order(self._found()):
            if self.is_cancelled:
                return
            if results.size_bytes > self._config.web.max_size:
                self._too_large()
                break
            results.add(row)
        results.finish()
        self.results, self.records = results, results.records

    def _send(self) -> None:
        records = sent_records(self._config)
        if not records.path:
            records.close()
            records = sent_records(self._config, Path(_spare_folder().name))
        with contextlib.closing(records):
            self.sent = send(self._found(), self._config, records, self._proxy if self._servers else None)
        if self.sent.failure:
            self._on_problem(self.sent.failure, "The log store keeps failing. Try again later.")
        if refusal := self.sent.refusal():
            self._tell(sentence(refusal))

    def _proxy(self, listener: str, protocol: str) -> ProxySender:
        return ProxySender((each for each in self._places if isinstance(each, Server)), listener, protocol)

    def _found(self) -> Iterator[Found]:
        """A search that has to stop still gives what it has found."""
        self._places = self._find_places(self._retain)
        sources = Sources(self._places, self._on_problem, lambda: self._go_on(self.progress))
        try:
            search = Search(sources, self.query, self._on_problem, self._config, self._may_see)
        except _Stop:
            return
        size_bytes = 0
        with contextlib.suppress(_Stop):
            for found in search.found(lambda done_bytes: self._go_on(done_bytes / max(search.total_bytes, 1))):
                if size_bytes > self._config.web.max_size and not self.sending:
                    self._too_large()
                    break
                records = found.mask.count(1)
                size_bytes += records * (len(found.batch.record) // len(found.mask) + _LINE_BYTES)
                self.records += records
                yield found
                self._go_on(self.progress)
        for gap in search.gaps:
            self._tell(sentence(gap))
        if search.recent and not self._servers:
            self._tell(search.recent)
        self.held = search.held and (stamp_ns(search.held[0]), stamp_ns(search.held[1]))

    def _find_places(self, retain: Retain) -> list[Place]:
        if not self._servers:
            return places_for(retain.folder, retain.url)
        folders, missing = self._servers.folders()
        self.problems += missing
        return [*folders, *places_for(None, retain.url)]

    def _go_on(self, progress: float) -> None:
        self.progress, now = min(progress, 1), time.monotonic()
        if now - self.asked > _ABANDONED_SECONDS and not self.sending:
            self.cancel()
        if self.is_cancelled:
            raise _Stop
        if now - self._began > self._config.web.timeout.seconds:
            self._cut_short(f"It was stopped after {self._config.web.timeout} (web.timeout). {_NARROW}")
            raise _Stop

    def _too_large(self) -> None:
        self._cut_short(f"It was stopped after finding {self._config.web.max_size} (web.max_size). {_NARROW}")

    def _cut_short(self, why: str) -> None:
        self.is_cut_short = True
        self._tell(why)

    def _on_problem(self, cause: str, in_general: str = "") -> None:
        """A cause may name any tenant's file, so only a reader of all tenants is shown it."""
        log.warning("a search or a send is incomplete", job=self.id, cause=cause)
        place = next((each.url for each in self._places if each.url in cause), "the store")
        in_general = in_general or f"Some or all of {place} could not be read. The log of sidecar web has the cause."
        self._tell(sentence(cause) if self.reader.tenants is None else in_general)

    def _tell(self, text: str) -> None:
        if text not in self.problems:
            self.problems.append(text)
