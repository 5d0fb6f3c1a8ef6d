"""Runs the engine with no server, on a clock that moves only when it is told to."""

import msgspec

from sidecar import log
from sidecar.chunk import Chunk
from sidecar.config.options import Config
from sidecar.engine.engine import Engine
from sidecar.engine.pipeline import Output, Pipeline, PipelineServices
from sidecar.offline import blank_lines
from sidecar.rules.base import RuleContext
from sidecar.state.retained.writer import Retainer

LISTENER = "offline"


def _on_record_time(config: Config) -> Config:
    """In a replay, the nearest thing to a record's arrival is its own time."""
    replace = msgspec.structs.replace
    tenants = {
        name: replace(
            tenant, rules=tuple(replace(r, clock="record") if hasattr(r, "clock") else r for r in tenant.rules)
        )
        for name, tenant in config.tenants.items()
    }
    return replace(config, tenants=tenants)


class _ListOutput(Output):
    def __init__(self) -> None:
        self.written: list[Chunk] = []
        self.released: list[Chunk] = []

    def write(self, pipeline: Pipeline, chunk: Chunk, number: int = 0) -> None:
        self.written.append(blank_lines.unedited(chunk))

    def write_released(self, pipeline: Pipeline, chunk: Chunk) -> None:
        self.released.append(blank_lines.unedited(chunk))


class Replay:
    """Each method returns what came out, in order."""

    def __init__(self, config: Config, now_ns: int = 0, retainer: Retainer | None = None) -> None:
        log.silent = True
        self._shows_blanks = any(r.kind in blank_lines.SEEN_BY for t in config.tenants.values() for r in t.rules)
        self.engine, self.now_ns = Engine(_on_record_time(config), PipelineServices(retainer=retainer)), now_ns
        self._output = self.engine.outputs[LISTENER] = _ListOutput()

    def feed(self, chunk: Chunk, tenant: str | None = None) -> list[Chunk]:
        chunk = blank_lines.revealed(chunk) if self._shows_blanks else chunk
        self.engine.process(self.engine.by_pipeline(LISTENER, chunk, tenant, self.now_ns), RuleContext(self.now_ns))
        own, self._output.written = self._output.written, []
        own = list(map(blank_lines.in_order, own)) if self._shows_blanks else own
        return [*([Chunk.merge(own)] if len(own) > 1 else own), *self._take()]

    def advance(self, now_ns: int) -> list[Chunk]:
        """Timers fire in the order in which they fall due, each at its own time."""
        while (due_ns := self.engine.services.timers.next_ns) <= now_ns:
            self.now_ns = max(self.now_ns, due_ns)
            self.engine.tick(self.now_ns)
        self.now_ns = max(self.now_ns, now_ns)
        return self._take()

    def finish(self) -> list[Chunk]:
        self.engine.drain(self.now_ns)
        return self._take()

    def _take(self) -> list[Chunk]:
        if (retainer := self.engine.services.retainer) and (retainer.dirty or retainer.failing):
            retainer.commit()
        released, self._output.released = self._output.released, []
        return released
