"""The real relay, scheduler and Forward sender, on an event loop with a fake clock, against a next hop that misbehaves.

One seed decides the rules, the chunks, the senders' retries and the next hop's moods.
"""

import asyncio
import contextlib
import random
import selectors
import time
from collections import Counter
from unittest import mock

import msgpack
import pytest

from sidecar import log
from sidecar.chunk import OURS
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.config.teams import Teams
from sidecar.delivery import retries
from sidecar.delivery.recent_chunks import Connection, RecentChunks
from sidecar.engine.stage import Stage
from sidecar.errors import Busy
from sidecar.net.outputs import dispatcher
from sidecar.net.runtime import Runtime
from sidecar.net.transport import sockets
from sidecar.server.wiring import Components
from sidecar.state.database import Kind
from sidecar.state.store import Store
from sidecar.wire.shapes import read_chunk
from tests.simulation.promises import Broken, require
from tests.simulation.test_simulation import SEEDS
from tests.support.forward import packb, unpack_all

MOODS = ["well", "well", "down", "full", "nearly full", "silent", "raising"]


class FakeTimeLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, it moves its clock."""

    def __init__(self):
        self.seconds, loop = 0.0, self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.seconds += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.seconds


class NextHop:
    """It closes the connection on a frame with a bad record, and also when it is full."""

    def __init__(self, rng, events):
        self.rng, self.events, self.mood, self.records = rng, events, "well", []

    async def connect(self, _to, protocol):
        await asyncio.sleep(0.001)
        if self.mood == "down":
            self.events["down"] += 1
            raise ConnectionRefusedError
        protocol.connection_made(Transport(self, protocol))


class Transport:
    def __init__(self, hop, protocol):
        self._hop, self._protocol, self._closed = hop, protocol, False

    def is_closing(self):
        return self._closed

    def abort(self):
        self._closed = True

    def writelines(self, pieces):
        if self._hop.mood == "raising":
            self._hop.events["raising"] += 1
            raise RuntimeError
        asyncio.get_running_loop().call_later(0.002, self._arrive, b"".join(pieces))

    def _arrive(self, data):
        hop, (_, entries, options) = self._hop, msgpack.unpackb(data)
        if self._closed:
            return
        hop.events[hop.mood] += 1
        is_full = hop.mood in ("full", "down") or (hop.mood == "nearly full" and hop.rng.random() < 0.7)
        if is_full or any(record.get("bad") for _, record in entries):
            self._protocol.connection_lost(None)
        elif hop.mood != "silent":
            hop.records += [record for _, record in entries]
            self._protocol.data_received(packb({"ack": options["chunk"]}))


class World:
    def __init__(self, seed, folder):
        self.rng, self.events, self.sent = random.Random(seed), Counter(), []
        self.hop, self.store = NextHop(self.rng, self.events), Store(folder, 1 << 30)
        self.store._writer.execute("PRAGMA synchronous = OFF")
        rule = {
            "type": "aggregate",
            "value": "n",
            "target": "ns",
            "window": "3s",
            "when": {"field": "held", "equals": True},
        }
        to = {"address": "127.0.0.1:1", "timeout": "5s", "max_size": 4000, "max_connections": self.rng.choice([1, 32])}
        options = {"listen": {"forward": {"address": "127.0.0.1:2", "to": to}}, "max_in_flight": "64KiB"}
        self.config = convert(options | {"tenant_from": "t", "tenants": {"default": {"rules": [rule]}}}, Config)

    async def run(self):
        self.runtime, self.recent = Runtime(self.config, self.store, None), RecentChunks()
        self.parts = Components(self.runtime, Teams())
        self.relay, self.send_queue = self.parts.listeners[0].relay, self.parts.send_queues["forward"]
        background = [asyncio.create_task(self._tick()), asyncio.create_task(self._change_moods())]
        try:
            async with asyncio.timeout(3000):
                await asyncio.gather(*(self._send_chunks(tenant, 6) for tenant in "aab"))
                await background[1]
                await asyncio.sleep(70)
                await asyncio.gather(*(self._send_chunks(tenant, 12, may_be_bad=False) for tenant in "ab"))
                await asyncio.sleep(60)
            self._check()
        except TimeoutError:
            raise Broken("it ends: a sender is still waiting") from None
        finally:
            for task in background:
                task.cancel()
            await self.parts.dispatchers["forward"].close()

    async def _tick(self):
        while True:
            await self.runtime.scheduler.run(self.runtime.engine.tick_steps(self.runtime.now_ns))
            self.parts.dispatchers["forward"].tick()
            while self.store.dirty:
                self.store.commit()
            self.runtime.backpressure.wake()
            await asyncio.sleep(0.25)

    async def _change_moods(self):
        for mood in self.rng.choices(MOODS, k=6):
            self.hop.mood = mood
            await asyncio.sleep(self.rng.choice([0.1, 2, 20]))
        self.hop.mood = "well"

    async def _send_chunks(self, tenant, count, may_be_bad=True):
        for _ in range(count):
            first, rng = len(self.sent), self.rng
            records = [
                {"t": tenant, "n": first + n, "held": rng.random() < 0.5} for n in range(rng.choice([2, 30, 400]))
            ]
            records[0] |= {"held": False, "bad": may_be_bad and rng.random() < 0.1}
            self.sent += records
            chunk, _ = read_chunk(b"".join(packb([5, record]) for record in records), b"tag", OURS)
            while not await self._try(b"%d" % first, chunk):
                self.events["retry"] += 1
                await asyncio.sleep(1)
            self._check_safe(records)
            await asyncio.sleep(2)

    async def _try(self, chunk_id, chunk):
        connection, safe = Connection(), asyncio.Event()
        progress = self.recent.progress(chunk_id, None, chunk, connection)
        with contextlib.suppress(Busy, TimeoutError):
            async with asyncio.timeout(self.rng.choice([0.001, 10, 10])):  # the sender gives up on this try
                await self.relay.receive(chunk, None, safe.set, 1, progress)
                await safe.wait()
        connection.ended = True
        return safe.is_set()

    def _stored(self, *kinds):
        return [record for item in self.store.items(*kinds) for _, record in unpack_all(self.store.read(item))]

    def _check_safe(self, records):
        safe = {record.get("n") for record in self.hop.records + self._stored(Kind.QUEUED, Kind.DEAD)}
        require(all(r["held"] or r["n"] in safe for r in records), "nothing is lost", "acknowledged too early")

    def _check(self):
        dead, counted = self._stored(Kind.DEAD), Counter(n for r in self.hop.records for n in r.get("ns", ()))
        self.events["dead letter"] += len(dead)
        require(all(record.get("bad") for record in dead), "only bad records are dead letters", dead)
        isolated = [record for record in self._stored(Kind.QUEUED) if record.get("bad")]
        arrived = {record.get("n") for record in self.hop.records + dead + isolated} | set(counted)
        require(all(record["n"] in arrived for record in self.sent), "nothing is lost", "some never arrived")
        require(max(counted.values()) == 1, "a retry is counted once", counted.most_common(1))
        require(not self.runtime.memory.used_bytes or isolated, "it ends", "memory is left")


def simulate(seeds, folder):
    events = Counter()
    for seed in seeds:
        world, loop = World(seed, folder / str(seed)), FakeTimeLoop()

        def work_for_a_while(loop=loop, rng=world.rng):
            loop.seconds += rng.choice([0, 0, 0.004])
            return loop.seconds

        with (
            mock.patch.object(log, "silent", True),
            mock.patch.object(sockets, "connect", world.hop.connect),
            mock.patch.object(dispatcher, "random", world.rng),
            mock.patch.object(retries, "random", world.rng),
            mock.patch.multiple(time, perf_counter=work_for_a_while, monotonic=loop.time),
            mock.patch.object(Runtime, "now_ns", lambda _, loop=loop: int(loop.seconds * 1e9)),
            contextlib.closing(world.store),
            asyncio.Runner(loop_factory=lambda loop=loop: loop) as runner,
        ):
            try:
                runner.run(world.run())
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
        events += world.events
    return events


@pytest.mark.timeout(0)
def test_the_promises_hold(tmp_path):
    assert (
        set(simulate(SEEDS[: max(len(SEEDS) // 3, 1)], tmp_path)) == {*MOODS, "retry", "dead letter"} or len(SEEDS) < 90
    )


def _count_again(stage, chunk, context, is_plain, apply=Stage.apply):
    context.is_repeated = False
    return apply(stage, chunk, context, is_plain)


FAULTS = {
    "never ending a back-off": (
        dispatcher.Dispatcher,
        "_rest",
        lambda self, queues, _: self._resting.update(queues),
        "it ends",
    ),
    "blaming a record for an overload": (retries, "_ISOLATED_FAILURES_TO_GIVE_UP", 0, "only bad records"),
    "counting a retry again": (Stage, "apply", _count_again, "counted once"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_it_catches(fault, monkeypatch, tmp_path):
    *patch, promise = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(Broken, match=promise):
        simulate(range(40), tmp_path)
