"""Filtering files to standard output."""

import contextlib
import signal
import time
from collections.abc import Iterator

from sidecar.chunk import Chunk
from sidecar.config.options import Config
from sidecar.offline.clock import TimeField
from sidecar.offline.formats import Decoder
from sidecar.offline.output import write_out
from sidecar.offline.progress import Bar
from sidecar.offline.replay import Replay
from sidecar.offline.report import report, short_report, top_patterns, what_is_left
from sidecar.offline.source import Source, Stopped
from sidecar.offline.suggest.fields import time_field
from sidecar.offline.summaries import TopPatterns
from sidecar.state.retained.writer import Retainer
from sidecar.text import printable
from sidecar.times import SECOND

_SEARCHED_RECORDS = 50


class Run:
    """The arrival clock advances only while waiting for input, so a file gives the same result on any machine."""

    def __init__(
        self, config: Config, decoder: Decoder, tenant: str | None, clock: TimeField | None, is_default: bool
    ) -> None:
        """`is_default` says that the user chose no rule, so that tenants and rules would mean nothing to them."""
        self._is_default = is_default
        self._seeks_clock = is_default and clock is None
        self._decoder = decoder
        self._tenant = tenant
        self._clock = clock
        self._only_tenant = next(iter(config.tenants)) if len(config.tenants) == 1 and not config.tenant_from else None
        retain = config.retain
        self._retainer = Retainer(retain.folder, retain.url, retain) if retain else None
        self._replay = Replay(config, time.time_ns(), self._retainer)
        condenses = any(rule.kind == "condense" for each in config.tenants.values() for rule in each.rules)
        self._top, self._written_bytes = TopPatterns() if condenses else None, 0
        self.signal = 0  # the signal that ended the run early, if any

    def filter(self, sources: list[Source]) -> None:
        """Held records are written however the run ends, unless the output is closed (BrokenPipeError)."""
        sizes = [source.size_bytes for source in sources]
        bar = Bar(None if None in sizes else sum(filter(None, sizes)))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        if self._retainer:
            self._retainer.commit()  # finds a folder that cannot be written before any record depends on it
            self._retainer.maintenance.start()
        try:
            with contextlib.suppress(Stopped):
                for index, source in enumerate(sources):
                    before = sum(filter(None, sizes[:index]))
                    for named, chunk in self._decoder.chunks(source.name, self._blocks(source)):
                        if self._seeks_clock and chunk:
                            self._seek_clock(source, chunk)
                        tenant = self._tenant or named or self._only_tenant
                        self._write(self._replay.feed(self._clock.timed(chunk) if self._clock else chunk, tenant))
                        bar.update(before + source.read_bytes)
        finally:
            bar.close()
            self._write(self._replay.finish())
            if self._retainer:
                self._retainer.close()

    def warnings(self) -> Iterator[str]:
        """What the user must hear even if the report is not wanted."""
        if self._clock:
            yield from self._clock.doubts()
        if self._retainer and (cause := self._retainer.maintenance.folder.last_failure):
            way_out = "To try the rules without retaining, add --no-retain."
            yield f"some records passed unsuppressed, because they could not be retained: {cause}. {way_out}"
        if self._retainer and (bucket := self._retainer.maintenance.bucket) and bucket.failure:
            yield f"the retained records stay in retain.dir until a later run can upload them: {bucket.failure}"

    def report(self) -> Iterator[str]:
        engine = self._replay.engine
        if self._is_default:
            yield from short_report(engine, self._decoder, self._clock, self._written_bytes)
        else:
            yield from report(engine, self._decoder, self._clock)
        if self._retainer and self._retainer.records:
            place = printable((self._retainer.maintenance.bucket or self._retainer.maintenance.folder).name)
            yield f"{self._retainer.records:,} retained in {place}; add --no-retain if you are only trying the rules"
        yield from what_is_left(engine, self._is_default)
        if self._top:
            yield from top_patterns(self._top)

    def _seek_clock(self, source: Source, first: Chunk) -> None:
        """Lines that trickle through a pipe are being written now, so their arrival is their time."""
        self._seeks_clock = False
        is_stored = source.size_bytes is not None or len(first) >= _SEARCHED_RECORDS
        if is_stored and not self._decoder.has_times and (path := time_field(first.slice(0, _SEARCHED_RECORDS))):
            self._clock = TimeField(path)

    def _blocks(self, source: Source) -> Iterator[bytes]:
        """A signal stops the run here, so that the decoder can still yield the parts of lines that it holds."""
        for block in source.blocks(self._on_wait):
            yield block
            self._on_wait(0)

    def _on_signal(self, number: int, _frame: object) -> None:
        """The first signal stops the run after the current chunk. A second one ends it at once."""
        self.signal = number
        signal.signal(number, signal.SIG_DFL)

    def _on_wait(self, seconds: float) -> None:
        if self.signal:
            raise Stopped
        if seconds:
            self._write(self._replay.advance(self._replay.now_ns + int(seconds * SECOND)))

    def _write(self, chunks: list[Chunk]) -> None:
        data = b"".join(map(self._decoder.encode, chunks))
        self._written_bytes += len(data)
        if self._top:
            for chunk in chunks:
                self._top.note(chunk)
        write_out(data)
