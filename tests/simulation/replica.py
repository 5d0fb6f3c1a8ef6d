"""One run of a server: the production engine, ledger, desk and state folder, wired as `sidecar.net` wires them."""

from sidecar.engine.carryover import Carryover
from sidecar.engine.desk import Desk
from sidecar.engine.engine import Engine
from sidecar.engine.flight import InFlight
from sidecar.engine.lane import Surroundings
from sidecar.engine.ledger import Fault, Ledger
from sidecar.state.store import Store
from sidecar.wire.forward import ForwardCodec


class Replica:
    def __init__(self, folder, config, clock, shared):
        """`shared` is a dict that stands for Valkey."""
        self.folder, self._clock, self._shared = folder, clock, shared
        self.store = Store(folder, config.state.max_size)
        self.store._writer.execute("PRAGMA synchronous = OFF")  # a crash here is of the process, not the machine
        self.engine = Engine(config, Surroundings(self.store, self._publish))
        self.flight = InFlight(config.max_in_flight, self.store)
        self.ledger = Ledger(ForwardCodec(), self.flight, self.store, clock, 2000)
        self.engine.outlets["forward"], self.ledger.balance = self.ledger.put, self.engine.balance
        self.desk = Desk(self.engine, self.flight)
        self.carryover = Carryover(self.store, self.engine, self.flight, {"forward": self.ledger}, self.desk)
        self.flying = []  # frames that the next hop has not answered
        self.responses = []  # of Process: ready, and not yet written
        self._commit = None  # the next step of the commit that is under way
        self.unfinished = []  # calls of Process that have had some of their slices
        self.carryover.load(clock())
        list(self.carryover.restore_steps(clock))

    def _publish(self, prefix, _window_ns, keys):
        self._shared.update({(prefix, digest): time_ns for digest, time_ns in keys})

    def known(self, listener, parts):
        questions = self.engine.questions(listener, parts, self._clock())
        asked = [(prefix, digest) for prefix, digests in questions for digest in digests]
        return {key[1]: self._shared[key] for key in asked if key in self._shared}

    def has_room(self, tenant):
        queue = self.ledger.queues.get(self.engine.lane("forward", tenant, self._clock()))
        return not self.flight.over_share(queue.size_bytes if queue else 0)

    def tick(self):
        now_ns = self._clock()
        self.engine.tick(now_ns)
        self.ledger.tick()
        self.desk.tick(now_ns)
        list(self.carryover.restore_steps(self._clock))
        list(self.engine.compact_steps())
        if not self._commit:
            self.carryover.resend(now_ns)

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
        self.engine.surroundings.holding = False
        self.engine.drain(self._clock())

    def stop(self):
        self.drain()
        for answer, *_ in self.unfinished:
            self.desk.abandon(answer, self._clock())
        for frame in self.flying:
            self.ledger.failed(frame, Fault.UNREACHABLE, "stopped")
        while self._commit:
            self.advance_commit()
        self.carryover.save(self._clock())
