"""Making the server's parts, and connecting them to one another.

A relay named NAME under `listen` is `net/inputs/NAME.py` with `net/outputs/NAME.py`. Each file is imported only if the
configuration uses it, which keeps an idle server small.
"""

import importlib
from collections import Counter
from functools import partial
from typing import Protocol

from sidecar import log
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.config.options import Config
from sidecar.config.teams import Teams
from sidecar.delivery.fragments import TenantQueue
from sidecar.delivery.next_hop import NextHop
from sidecar.delivery.response_cache import LISTENER, ResponseCache
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine.pipeline import Pipeline
from sidecar.net import outputs
from sidecar.net.auth import Authenticator
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.dispatcher import Dispatcher
from sidecar.net.runtime import Runtime
from sidecar.server.pausing import Pausing


class Listener(Protocol):
    """It reads its options from the runtime each time that it needs them, so that a reload reaches it."""

    async def start(self) -> None: ...

    async def stop_accepting(self) -> None:
        """Take no new connection, but go on serving those that are open."""

    async def close(self) -> None: ...


class Components:
    def __init__(self, runtime: Runtime, teams: Teams) -> None:
        self.runtime = runtime
        self.listeners: list[Listener] = []
        self.send_queues: dict[str, SendQueue] = {}  # by listener
        self.dispatchers: dict[str, Dispatcher] = {}
        self.response_cache: ResponseCache | None = None
        self.config_ok = True  # the running configuration is what the files say
        self.bad_files: dict[str, str] = {}  # what is wrong with the files in tenants_dir, by tenant
        self.pausing = Pausing(runtime, teams)
        self.reloads: Counter[str] = Counter(success=0, failure=0)
        runtime.memory.on_freed = runtime.backpressure.wake
        for name, options in runtime.config.listen.enabled().items():
            if isinstance(options, RelayOptions):
                self._add_relay(name)
            elif name == LISTENER:
                self._add_process()

    def queue_of(self, pipeline: Pipeline) -> TenantQueue | None:
        return (
            self.send_queues[pipeline.listener].queues.get(pipeline) if pipeline.listener in self.send_queues else None
        )

    def note_bad_files(self, teams: Teams) -> None:
        for name, cause in teams.problems.items() - self.bad_files.items():
            fate = "its tenant keeps its last good rules, or else gets only the edits"
            if name in teams.held_back:
                fate = "there is no telling what it hides, so its tenant's senders must buffer"
            log.error(f"a team's file is wrong; {fate}", tenant=name, cause=cause)
        self.bad_files, self.runtime.held_back = teams.problems, teams.held_back

    def reload(self, config: Config) -> None:
        runtime = self.runtime
        runtime.engine.reload(config, runtime.now_ns())
        self.pausing.reload()
        runtime.authenticator, runtime.memory.limit_bytes = Authenticator(config), config.max_in_flight
        if runtime.store:
            runtime.store.max_bytes = config.state_options.max_size
        if runtime.retainer and config.retain:
            runtime.retainer.maintenance.limits = config.retain
        for name, dispatcher in self.dispatchers.items():
            dispatcher.reload(self._next_hop(name))

    def _add_process(self) -> None:
        from sidecar.net.inputs import process

        runtime = self.runtime
        cache = self.response_cache = runtime.engine.outputs[LISTENER] = ResponseCache(runtime.engine, runtime.memory)
        self.listeners.append(listener := process.Listener(runtime, cache))
        cache.backlog.on_waiting = listener.on_backlog
        runtime.chunk_seconds.labels(LISTENER)

    def _add_relay(self, name: str) -> None:
        runtime, to = self.runtime, self._next_hop(name)
        connect = partial(outputs.connect, name, relay=lambda: getattr(runtime.config.listen, name))
        hop = NextHop(to.max_size, outputs.bridge(name, to))
        queue = SendQueue(name, outputs.codec(name, to), hop, runtime.engine, runtime.memory, runtime.now_ns)
        self.send_queues[name] = runtime.engine.outputs[name] = queue
        self.dispatchers[name] = Dispatcher(queue, runtime.memory, to, connect)
        module = importlib.import_module(f"sidecar.net.inputs.{name}")
        self.listeners.append(module.Listener(runtime, Relay(runtime, name, queue)))
        runtime.chunk_seconds.labels(name)

    def _next_hop(self, name: str) -> OutputOptions:
        return outputs.next_hop(getattr(self.runtime.config.listen, name))
