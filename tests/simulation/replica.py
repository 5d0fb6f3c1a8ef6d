"""One run of a server: the real engine, send queue, response cache and state folder."""

from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.memory import MemoryBudget
from sidecar.delivery.next_hop import NextHop
from sidecar.delivery.response_cache import ResponseCache
from sidecar.delivery.retries import Retries
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine.engine import Engine
from sidecar.engine.pipeline import PipelineServices
from sidecar.engine.recovery import Recovery
from sidecar.state.store import Store
from sidecar.wire.forward import ForwardCodec


class Replica:
    def __init__(self, folder, config, clock, shared):
        """`shared` is a dict that stands for Valkey."""
        self.folder, self._clock, self._shared = folder, clock, shared
        self.store = Store(folder, config.state_options.max_size)
        self.store._writer.execute("PRAGMA synchronous = OFF")  # a crash here is of the process, not the machine
        self.engine = Engine(config, PipelineServices(self.store, self._publish))
        self.memory = MemoryBudget(config.max_in_flight, self.store)
        self.send_queue = SendQueue("forward", ForwardCodec(), NextHop(2000), self.engine, self.memory, clock)
        self.retries = Retries(self.send_queue)
        self.response_cache = ResponseCache(self.engine, self.memory)
        self.engine.outputs |= {"forward": self.send_queue, "grpc": self.response_cache}
        self.recovery = Recovery(self.store, self.engine)
        self.flying = []  # batches that the next hop has not answered
        self.responses = []  # of Process: ready, and not yet written
        self._commit = None  # the next step of the commit that is under way
        self.unfinished = []  # calls of Process that have had some of their slices
        self.recovery.load(clock())
        self.send_queue.resend(self.store.resends())
        list(self.recovery.restore_steps(clock))

    def _publish(self, prefix, _window_ns, keys):
        self._shared.update({(prefix, digest): time_ns for digest, time_ns in keys})

    def known(self, parts):
        shared_lookups = self.engine.shared_lookups(parts, self._clock())
        asked = [(prefix, digest) for prefix, digests in shared_lookups for digest in digests]
        return {key[1]: self._shared[key] for key in asked if key in self._shared}

    def has_room(self, pipeline):
        queue = self.send_queue.queues.get(pipeline)
        return not self.memory.over_share(queue.size_bytes if queue else 0)

    def tick(self):
        now_ns = self._clock()
        self.engine.tick(now_ns)
        self.send_queue.tick()
        self.retries.tick()
        self.response_cache.tick(now_ns)
        list(self.recovery.restore_steps(self._clock))
        list(self.engine.compact_steps())
        list(self.engine.checkpoint_steps())
        if not self._commit:
            self.send_queue.resend(self.store.resends())

    def advance_commit(self, fails=False):
        """A commit takes three steps, and anything may happen between them. It can fail before or after it writes."""
        step = self._commit
        if step is None:
            self.store.begin()
        elif step == "write" and not fails:
            assert self.store.write() is None
        else:
            self.store.finish("the disk is full" if fails else None)
        self._commit = {None: "write", "write": None if fails else "finish", "finish": None}[step]

    def commit(self):
        while self._commit or self.store.dirty or self.store.failing:
            self.advance_commit()

    def drain(self):
        self.engine.services.holding = False
        self.engine.drain(self._clock())

    def stop(self):
        self.drain()
        for answer, *_ in self.unfinished:
            self.response_cache.abandon(answer, self._clock())
        for batch in self.flying:
            self.retries.failed(batch, Failure(Fault.UNREACHABLE, "stopped"))
        while self._commit:
            self.advance_commit()
        self.recovery.save(self._clock())
