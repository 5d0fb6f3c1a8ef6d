"""Prints, counts or sends what a search finds, and tells the user how it went."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from sidecar.config.options import Config
from sidecar.offline.output import write_out
from sidecar.offline.progress import Bar
from sidecar.offline.recall.events import Found
from sidecar.offline.recall.order import in_order
from sidecar.offline.recall.query import Query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.send import send, sent_records
from sidecar.offline.recall.sources import Sources, places_for
from sidecar.state.retained.segments import stamp_ns
from sidecar.times import LATEST_NS, rfc3339

_WRITTEN_LINES = 1000


class Recall:
    def __init__(self, root: Path | None, url: str | None, config: Config | None, say: Callable[[str], None]) -> None:
        self._root, self._config, self._say = root, config, say
        self._sources = Sources(places_for(root, url), self._on_problem)
        self.problems: set[str] = set()

    def count(self, query: Query) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_out(b"%d\n" % sum(found.mask.count(1) for found in self._found(query)))

    def write(self, query: Query) -> None:
        lines = (line for row in in_order(self._found(query)) for line in row.lines)
        with contextlib.suppress(BrokenPipeError):  # `head` has all that it wants
            while some := b"".join(itertools.islice(lines, _WRITTEN_LINES)):
                write_out(some)

    def send(self, query: Query, config: Config, command: str) -> None:
        """`command` is the query as the user typed it, by which a second try is recognised."""
        with contextlib.closing(sent_records(config, self._root)) as records:
            if (resumed := records.resumed(command, query)) != query:
                self._say("Going on from where this command stopped before, with the times that it had then.")
            outcome = send(self._found(resumed), config, records)
            if outcome.failure:
                self._on_problem(outcome.failure)
            if not self.problems:
                records.finished(command)
        already = f" Another {outcome.already:,} had been sent before." if outcome.already else ""
        self._say(f"Sent {outcome.sent:,} records.{already}")
        if not records.path:
            self._say("There is no folder to note that in, so the same command would send them again.")
        elif self.problems:
            self._say("Run the same command again, and it sends only the rest.")
        if refusal := outcome.refusal():
            self._on_problem(refusal)

    def _found(self, query: Query) -> Iterator[Found]:
        search, is_empty = Search(self._sources, query, self._on_problem, self._config), True
        bar = Bar(search.total_bytes, beside_output=False)
        try:
            for found in search.found(bar.update):
                is_empty = False
                yield found
        finally:
            bar.close()
        for gap in search.gaps:
            self._on_problem(gap)
        if search.recent:
            self._say(search.recent)
        if is_empty:
            self._say("No record matches in what could be read." if self.problems else _no_match(query, search))

    def _on_problem(self, text: str) -> None:
        if text not in self.problems:
            self.problems.add(text)
            self._say(f"Error: {text}")


def _no_match(query: Query, search: Search) -> str:
    if search.held is None:
        return "No record matches, because none is held."
    limits = [(word, ns) for word, ns in (("from", query.since_ns), ("until", query.until_ns)) if abs(ns) != LATEST_NS]
    if query.tenants and not limits and not search.has_tenant:
        names = " or ".join(f'"{name}"' for name in query.tenants)
        return f"No record matches, because none is held for the tenant {names}."
    asked = "".join(f" {word} {rfc3339(time_ns, 'seconds')}" for word, time_ns in limits)
    first, last = (rfc3339(stamp_ns(each), "seconds") for each in search.held)
    return f"No record matches{asked}. The records that are held are from {first} to {last}."
