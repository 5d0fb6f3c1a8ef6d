"""Sends records through fresh rules, one at a time, and says what happens to each."""

import time
from collections.abc import Iterator

from sidecar.chunk import Chunk, Record, show
from sidecar.config.names import OVERFLOW, UNMATCHED
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.pipeline import Pipeline
from sidecar.kernel.types import EDITED, RELEASED
from sidecar.offline.clock import TimeField
from sidecar.offline.explain.conditions import found, labelled
from sidecar.offline.explain.stage import ExplainedStage, Notes
from sidecar.offline.replay import LISTENER, Replay


class Explainer:
    """The lines that it yields quote records, so the caller must make them printable."""

    def __init__(self, config: Config, clock: TimeField | None) -> None:
        self._config, self._clock = config, clock
        self._replay = Replay(config, time.time_ns())
        self._notes = Notes()

    def explain(self, record: Record, tenant: str | None, warning: str) -> Iterator[str]:
        self._notes.number += 1
        tag = f" with the tag {record.origin.tag.decode(errors='replace')}" if record.origin.tag else ""
        yield f"record {self._notes.number}{tag}: {show(record.body)}"
        if warning:
            yield f"  warning: {warning}"
        yield from (f"  {line}" for line in self._journey(Chunk([record]), tenant))
        yield ""

    def finish(self) -> Iterator[str]:
        self._notes.lines.clear()
        released = self._replay.finish()
        if lines := [*self._notes.lines, *_released(released)]:
            yield "later, when the rules release what they hold:"
            yield from (f"  {line}" for line in lines)
            yield ""
        yield from (f"warning: {warning}" for warning in self._replay.engine.watches.warnings())
        if self._clock:
            yield from (f"warning: {doubt}" for doubt in self._clock.guesses())

    def _journey(self, chunk: Chunk, tenant: str | None) -> Iterator[str]:
        config, engine = self._config, self._replay.engine
        if self._clock:
            dated, chunk = self._clock.dated, self._clock.timed(chunk)
            if self._clock.dated == dated:
                yield f"warning: it has no time at {self._clock.path}"
        if not tenant and config.tenant_from is None and len(config.tenants) == 1:
            (name,), source = config.tenants, "it is the only one"
        else:
            ((name, _),), source = engine.route(chunk, tenant), self._source(chunk, tenant)
        pipeline = engine.pipeline(LISTENER, name, self._replay.now_ns)
        label = engine.tenants[pipeline.tenant].label
        yield f'tenant "{name}", because {source}'
        yield from self._entry(name, label)
        if options := config.tenants.get(label):
            self._trace(pipeline)
            yield from labelled("the top level's exempt", config.exempt, chunk)
            yield from labelled("the tenant's exempt", options.exempt, chunk)
        if pipeline.paused:
            yield "the tenant is paused in the configuration, so no rule drops, holds or merges its records"
        notes = self._notes
        notes.lines.clear()
        notes.fate, notes.is_paused = "", pipeline.paused
        out = self._replay.feed(chunk, name)
        yield from notes.lines
        yield from _released(out)
        edited = [r.body for each in out for r in each.records() if r.flags & EDITED and not r.flags & RELEASED]
        yield f"result: {notes.fate or (f'kept, as {show(edited[0])}' if edited else 'kept')}"

    def _source(self, chunk: Chunk, tenant: str | None) -> str:
        if tenant:
            return "it was named"
        if (path := self._config.tenant_from) is None:
            return "there is no --tenant and no tenant_from"
        is_named = chunk.split(path.steps)[0][0]
        return f"{path} is {found(path, chunk)}" + ("" if is_named else ", which gives no name")

    def _entry(self, name: str, label: str) -> Iterator[str]:
        if label == OVERFLOW:
            yield "its name is past limits.tenant_length or max_tenants, so only the rules that edit apply"
        elif label == UNMATCHED:
            yield "no entry under tenants is for it, so no rule applies"
        elif label != name:
            why = "no other entry is for it" if label == DEFAULT_TENANT else 'its "match" has this name'
            yield f'it gets the rules of "{label}", because {why}'
        if (options := self._config.tenants.get(label)) and not options.rules:
            yield "it has no rules"

    def _trace(self, pipeline: Pipeline) -> None:
        """Give a new pipeline stages that explain themselves."""
        pipeline.stages = [
            stage if isinstance(stage, ExplainedStage) else ExplainedStage(stage, self._notes)
            for stage in pipeline.stages
        ]


def _released(chunks: list[Chunk]) -> Iterator[str]:
    for record in (record for chunk in chunks for record in chunk.records() if record.flags & RELEASED):
        yield f"sent: {show(record.body)}"
