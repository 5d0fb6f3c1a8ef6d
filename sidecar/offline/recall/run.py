"""Prints, counts or sends what a search finds, and tells the user how it went."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from sidecar import log
from sidecar.config.listeners import RelayOptions
from sidecar.config.options import Config
from sidecar.delivery.failure import Failure
from sidecar.net.outputs import next_hop
from sidecar.offline.output import write_out
from sidecar.offline.progress import Bar
from sidecar.offline.recall.events import Found
from sidecar.offline.recall.search import Query, Search
from sidecar.offline.recall.send import Backfill
from sidecar.offline.recall.sent import SentRecords
from sidecar.offline.recall.sources import Sources
from sidecar.state.retained.batches import column
from sidecar.state.retained.segments import stamp_ns
from sidecar.times import LATEST_NS, rfc3339
from sidecar.wire.lines import describe


class Recall:
    def __init__(self, root: Path | None, url: str | None, config: Config | None, say: Callable[[str], None]) -> None:
        self._config = config
        self._root, self._url, self._say = root, url, say
        self._sources = Sources(root, url, self._on_problem)
        self.problems: set[str] = set()

    def count(self, query: Query) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_out(b"%d\n" % sum(found.mask.count(1) for found in self._found(query, is_printed=False)))

    def write(self, query: Query) -> None:
        with contextlib.suppress(BrokenPipeError):  # `head` has all that it wants
            for batch, mask, _, _ in self._found(query, is_printed=True):
                ids = itertools.compress(column(batch.id), mask)
                pairs = itertools.zip_longest(batch.records(mask).records(), ids)
                write_out(b"".join(describe(record, batch.tenant, summary_id) for record, summary_id in pairs))

    def send(self, query: Query, config: Config, typed: Mapping[str, object]) -> None:
        """`typed` is the query as the user gave it, by which a second try is recognised."""
        log.silent, backfill = True, Backfill(config)
        hops = [
            str(next_hop(each).address) for each in config.listen.enabled().values() if isinstance(each, RelayOptions)
        ]
        sent = SentRecords(self._root, (sorted(typed.items()), self._url, hops), query)
        if sent.is_resumed:
            self._say("Going on from where this command stopped before, with the times that it had then.")
        else:  # even if nothing gets through, the next try must mean the same by `--since 2h`
            sent.add([])
        try:
            asyncio.run(backfill.send(filter(sent.lacks, self._found(sent.query, is_printed=False)), sent.add))
        except Failure as failure:
            self._on_problem(f"the next hop keeps failing: {failure}")
        except KeyboardInterrupt:
            self._on_problem("interrupted")
        self._say(f"Sent {backfill.sent:,} records.")
        if not self.problems:
            sent.discard()
        elif sent.is_saved:
            self._say("Run the same command again, and it sends only the rest.")
        else:
            self._say("There is no folder to note the progress in, so the same command would send them all again.")
        if backfill.refused:
            self._on_problem(f"the next hop refused {backfill.refused:,} records, or some of them")

    def _found(self, query: Query, is_printed: bool) -> Iterator[Found]:
        search, is_empty = Search(self._sources, query, self._on_problem, self._config), True
        bar = Bar(search.total_bytes, beside_output=is_printed)
        try:
            for found in search.found(bar.update):
                is_empty = False
                yield found
        finally:
            bar.close()
        if is_empty:
            self._say("No record matches in what could be read." if self.problems else _no_match(query, search.held))

    def _on_problem(self, text: str) -> None:
        if text not in self.problems:
            self.problems.add(text)
            self._say(f"Error: {text}")


def _no_match(query: Query, held: tuple[str, str] | None) -> str:
    names = " or ".join(f'"{name}"' for name in query.tenants)
    whose = f" for the tenant {names}" if names else ""
    if held is None:
        return f"No record matches, because none is held{whose}."
    limits = [(word, ns) for word, ns in (("from", query.since_ns), ("until", query.until_ns)) if abs(ns) != LATEST_NS]
    asked = "".join(f" {word} {rfc3339(time_ns, 'seconds')}" for word, time_ns in limits)
    first, last = (rfc3339(stamp_ns(each), "seconds") for each in held)
    return f"No record matches{asked}. The records that are held{whose} are from {first} to {last}."
