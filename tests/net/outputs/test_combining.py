"""Many tenants' small frames leave as one, and a tenant whose records the next hop dislikes still holds up no other."""

import asyncio
import contextlib
import time
import uuid

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from sidecar.config.teams import Teams
from sidecar.net import outputs
from sidecar.net.runtime import Runtime
from sidecar.server.wiring import Components
from tests.support.forward import frame, unpack_all
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS, wrapped
from tests.support.rules import chunk_of, config_of

TEAMS = [f"team{number}" for number in range(20)]
PARTIAL = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1}).SerializeToString()


def one_each(key, teams=TEAMS):
    return [record for team in teams for record in wrapped([{"k": key}], team)]


def watch(relay, policy=lambda teams: "ack"):
    """Returns a list that gets the tenants of each frame that the next hop sees."""
    frames = []

    def decide(records):
        frames.append([record["ns"] for record in records])
        return policy(frames[-1])

    relay.decide(decide)
    return frames


def warmed_up(start, protocol="forward", **options):
    """Frames are combined only once the next hop has shown that it is prompt."""
    relay = start(protocol, **options)
    assert relay.send([{"k": 0}], "first")
    return relay


def send(relay, records):
    with relay.client() as client:
        return client.send(records)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_many_tenants_of_one_chunk_leave_in_one_frame(start, protocol):
    relay = warmed_up(start, protocol)
    frames = watch(relay)
    assert send(relay, one_each(1) * 2)
    assert frames == [TEAMS]


def test_a_few_tenants_keep_their_own_frames(start):
    relay = warmed_up(start)
    frames = watch(relay)
    assert send(relay, one_each(1, TEAMS[:7]))
    assert sorted(frames) == [[team] for team in TEAMS[:7]]


def test_tags_are_not_mixed_and_frames_keep_within_max_size(start):
    relay = warmed_up(start, to={"max_size": 1024})
    halves = {"a": TEAMS[:10], "b": TEAMS[10:]}
    with relay.client() as client:
        client.write(b"".join(frame(one_each("x" * 200, teams), tag, tag) for tag, teams in halves.items()))
        assert [client.read(), client.read()] == [{"ack": "a"}, {"ack": "b"}]
    frames = relay.sink.frames[1:]
    assert 4 <= len(frames) < len(TEAMS) and max(len(whole) for *_, whole in frames) <= 1024
    got = sorted((tag, record["attributes"]["ns"]) for tag, entries, *_ in frames for _, record in entries)
    assert got == sorted((tag, team) for tag, teams in halves.items() for team in teams)


@pytest.mark.parametrize("trouble", ["hold", "close"])
def test_one_tenants_trouble_holds_up_no_other(start, trouble):
    relay = warmed_up(start)
    frames = watch(relay, lambda teams: trouble if "team3" in teams else "ack")
    with relay.client() as client:
        client.write(frame(one_each(1), chunk=uuid.uuid4().hex))
        others = [team for team in TEAMS if team != "team3"]
        eventually(lambda: all(relay.received(team) == [{"k": 1}] for team in others))
        assert frames[0] == TEAMS and not relay.received("team3")
        assert send(relay, one_each(2, others))
        assert all(len(teams) == 1 for teams in frames[1:])
        assert relay.server.metric("dead_letter_records_total") == 0


@pytest.mark.parametrize("answer", [400, PARTIAL], ids=["refused", "partial"])
def test_only_the_tenant_whose_record_is_refused_gets_a_dead_letter(start, answer):
    relay = warmed_up(start, "otlp-http", config={"state": {"dir": "state"}})
    frames = watch(relay, lambda teams: answer if "team3" in teams else "ack")
    assert send(relay, one_each(1))
    assert frames[0] == TEAMS and all([team] in frames for team in TEAMS)
    assert relay.server.metric("dead_letter_records_total") == 1


def test_a_slow_next_hop_gets_no_combined_frame(start):
    relay = start("forward")
    frames = watch(relay, lambda teams: time.sleep(0.6 * (teams == ["first"])) or "ack")
    assert relay.send([{"k": 0}], "first") and send(relay, one_each(1))
    assert sorted(frames[1:]) == [[team] for team in sorted(TEAMS)]


class Hop:
    """A relay in this process, with a next hop that acknowledges a frame only when `answer` is called."""

    def __init__(self, monkeypatch, **to):
        monkeypatch.setattr(outputs, "connect", lambda *_, **__: self)
        listen = {"forward": {"address": "127.0.0.1:2", "to": {"address": "127.0.0.1:1", **to}}}
        self.runtime = Runtime(config_of([], listen=listen, max_in_flight="64KiB"), None, None)
        parts = Components(self.runtime, Teams())
        self.send_queue, self.dispatcher = parts.send_queues["forward"], parts.dispatchers["forward"]
        self.frames, self._answers = [], []

    @contextlib.asynccontextmanager
    async def link(self):
        yield self._send

    async def close(self):
        """The dispatcher closes its sender."""

    async def aclose(self):
        await self.dispatcher.close()

    def _send(self, tenant, tag, packed):
        self.frames.append([record["ns"] for _, record in unpack_all(packed.payload)])
        self._answers.append(asyncio.get_running_loop().create_future())
        return self._answers[-1]

    async def write(self, teams, size=0):
        self.runtime.engine.process("forward", [(team, chunk_of([{"ns": team, "k": "x" * size}])) for team in teams], 0)
        await self._settle()

    async def answer(self):
        self._answers.pop(0).set_result(None)
        await self._settle()

    async def warm_up(self):
        await self.write(["first"])
        await self.answer()
        self.frames.clear()

    async def _settle(self):
        for _ in range(10):
            await asyncio.sleep(0)


@pytest.fixture
def hop(monkeypatch):
    """Runs a function of a `Hop`. No acknowledgement counts as slow."""
    monkeypatch.setattr("sidecar.net.outputs.combining._SLOW_SECONDS", 600)

    async def run(steps, to):
        async with contextlib.aclosing(Hop(monkeypatch, **to)) as made:
            await made.warm_up()
            await steps(made)

    return lambda steps, **to: asyncio.run(run(steps, to))


def test_a_busy_tenant_gives_up_its_connection_to_a_combined_frame(hop):
    async def steps(hop):
        await hop.write(["busy"])
        await hop.write(TEAMS)
        for _ in range(5):
            await hop.write(["busy"])
            await hop.answer()
        assert TEAMS in hop.frames

    hop(steps, max_connections=1)


def test_combined_frames_copy_at_most_a_quarter_of_the_budget(hop):
    async def steps(hop):
        for _ in range(2):
            await hop.write(TEAMS, 2000)
            assert sorted(hop.frames, key=len) == [[team] for team in TEAMS[9:]] + [TEAMS[:9]]
            while hop.send_queue.queues:
                await hop.answer()
            hop.frames.clear()

    hop(steps)


def test_a_fault_in_one_tenants_frame_holds_up_no_other(hop, monkeypatch):
    async def steps(hop):
        take = hop.send_queue.take
        monkeypatch.setattr(
            hop.send_queue, "take", lambda queue: take(None if queue.pipeline.tenant == "team3" else queue)
        )
        await hop.write(TEAMS)
        assert hop.frames == [[team for team in TEAMS if team != "team3"]]

    hop(steps)
