"""Many tenants' small frames leave as one, and a tenant whose records the next hop dislikes still holds up no other."""

import time
import uuid

import pytest

from tests.support.forward import frame
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS, wrapped

TEAMS = [f"team{number}" for number in range(20)]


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


def test_a_slow_next_hop_gets_no_combined_frame(start):
    relay = start("forward")
    frames = watch(relay, lambda teams: time.sleep(0.6 * (teams == ["first"])) or "ack")
    assert relay.send([{"k": 0}], "first") and send(relay, one_each(1))
    assert sorted(frames[1:]) == [[team] for team in sorted(TEAMS)]
