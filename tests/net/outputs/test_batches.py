"""Tenants share batches, and a tenant whose records the next hop dislikes still holds up no other."""

import threading
import time

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from tests.support.forward import frame
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS, wrapped

TEAMS = [f"team{number}" for number in range(20)]
PARTIAL = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1}).SerializeToString()


def one_each(key, teams=TEAMS):
    return [record for team in teams for record in wrapped([{"k": key}], team)]


def watch(relay, policy=lambda values: "ack", field="ns"):
    """Returns a list that gets one field of the records of each batch that the next hop sees."""
    batches = []

    def decide(records):
        batches.append(values := [record[field] for record in records])
        return policy(values)

    relay.decide(decide)
    return batches


def send(relay, records):
    with relay.client() as client:
        return client.send(records)


def numbered(count):
    return [{"k": number} for number in range(count)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_tenants_of_one_chunk_leave_in_one_batch(start, protocol):
    relay = start(protocol)
    batches = watch(relay)
    assert send(relay, one_each(1) * 2)
    assert batches == [TEAMS]


def test_a_slow_next_hop_gets_a_thousand_tenants_in_a_few_batches(start):
    relay, teams = start("otlp-http"), [f"team{number}" for number in range(1000)]
    batches = watch(relay, lambda _: time.sleep(0.3) or "ack")
    assert send(relay, one_each(1, teams))
    assert len(batches) < 10 and sorted(team for batch in batches for team in batch) == sorted(teams)


def test_tags_are_not_mixed_and_batches_keep_within_max_size(start):
    relay = start("forward", to={"max_size": 1024})
    halves = {"a": TEAMS[:10], "b": TEAMS[10:]}
    with relay.client() as client:
        client.write(b"".join(frame(one_each("x" * 200, teams), tag, tag) for tag, teams in halves.items()))
        assert [client.read(), client.read()] == [{"ack": "a"}, {"ack": "b"}]
    frames = relay.sink.frames
    assert 4 <= len(frames) < len(TEAMS) and max(len(whole) for *_, whole in frames) <= 1024
    got = sorted((tag, record["attributes"]["ns"]) for tag, entries, *_ in frames for _, record in entries)
    assert got == sorted((tag, team) for tag, teams in halves.items() for team in teams)


@pytest.mark.parametrize("trouble", ["hold", "close"])
def test_one_tenants_trouble_holds_up_no_other(start, trouble):
    relay = start("forward")
    batches = watch(relay, lambda teams: trouble if "team3" in teams else "ack")
    with relay.client() as client:
        client.write(frame(one_each(1)))
        others = [team for team in TEAMS if team != "team3"]
        eventually(lambda: all(relay.received(team) == [{"k": 1}] for team in others))
        assert batches[0] == TEAMS and not relay.received("team3")
        eventually(lambda: relay.server.metric("queue_depth") == 1)
        assert send(relay, one_each(2, others))
        assert others in batches
        assert relay.server.metric("dead_letter_records_total") == 0


def test_more_stalled_tenants_than_connections_hold_up_no_healthy_one(start):
    relay = start("forward", to={"timeout": "1h", "max_connections": 8})
    watch(relay, lambda teams: "ack" if set(teams) == {"t"} else "hold")
    with relay.client() as client:
        client.write(frame(one_each(1, TEAMS[:9])))
        eventually(lambda: relay.sink.seen)
        for key in range(3):
            assert relay.send([{"k": key}])
    relay.sink.release()
    eventually(lambda: all(relay.received(team) for team in TEAMS[:9]), 60)


def test_a_late_acknowledgement_of_a_shared_batch_still_counts(start, background):
    relay = start("forward")
    batches = watch(relay, lambda teams: "hold" if len(teams) > 1 else "close")
    sending = background(send, relay, one_each(1))
    eventually(lambda: len(batches) > 1)
    relay.sink.release(then=lambda tag, entries: "close")
    assert sending.result()
    eventually(lambda: relay.server.metric("queue_depth") == 0)


def test_only_the_tenant_whose_record_is_refused_gets_a_dead_letter(start):
    relay = start("otlp-http")
    batches = watch(relay, lambda teams: 400 if "team3" in teams else "ack")
    assert send(relay, one_each(1))
    assert len(batches) <= 11 and all(relay.received(team) == [{"k": 1}] for team in TEAMS if team != "team3")
    assert relay.server.metric("dead_letter_records_total") == 1


def test_a_partial_success_is_not_sent_again_and_its_tenants_then_leave_apart(start):
    relay = start("otlp-http")
    batches = watch(relay, lambda teams: PARTIAL if "team3" in teams else "ack")
    assert send(relay, one_each(1))
    assert batches == [TEAMS] and relay.server.metric("dead_letter_records_total") == len(TEAMS)
    assert send(relay, one_each(2))
    assert relay.server.metric("dead_letter_records_total") == len(TEAMS) + 1


@pytest.mark.parametrize(("bad", "most_requests"), [({617}, 21), (set(range(1000)), 21), ({0, 400, 999}, 60)])
def test_a_refusal_costs_few_requests(start, bad, most_requests):
    relay = start("otlp-http")
    relay.sink.stop()  # so that they make one batch
    batches = watch(relay, lambda keys: "ack" if bad.isdisjoint(keys) else 400, "k")
    threading.Timer(1, relay.sink.start).start()
    assert relay.send(numbered(1000))
    assert len(batches) <= most_requests
    assert relay.received() == [record for record in numbered(1000) if record["k"] not in bad]
    assert relay.server.metric("dead_letter_records_total") == len(bad)


def test_only_the_keys_of_refused_records_are_forgotten(start):
    relay = start("otlp-http")
    watch(relay, lambda keys: 400 if 3 in keys else "ack", "k")
    assert relay.send(numbered(8))
    batches = watch(relay, field="k")
    assert relay.send(numbered(8))
    assert batches == [[3]]


@pytest.mark.parametrize("status", [413, 429])
def test_it_finds_the_size_that_the_next_hop_takes(start, status):
    relay = start("otlp-http", to={"max_frames": 1})
    batches = watch(relay, lambda keys: status if len(keys) > 100 else "ack", "k")
    assert relay.send(numbered(2000))
    assert relay.received() == numbered(2000) and len(batches) < 70


def test_records_keep_their_order_through_an_outage_of_closed_connections(start, background):
    relay = start("forward")
    watch(relay, lambda _: "close")
    sending = background(relay.send, numbered(64))
    eventually(lambda: relay.sink.seen > 9, 60)
    relay.sink.release()
    assert sending.result()
    eventually(lambda: len(relay.received()) == 64)
    assert relay.received() == numbered(64)


def test_a_shared_batch_obeys_retry_after(start):
    relay, times = start("otlp-http"), []

    def throttle_once(teams):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, b"") if len(times) == 1 else "ack"

    batches = watch(relay, throttle_once)
    assert send(relay, one_each(1))
    assert batches[0] == TEAMS and sorted(team for batch in batches[1:] for team in batch) == sorted(TEAMS)
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize("answer", [429, (503, {"Retry-After": "1"}, b"")], ids=["429", "503"])
def test_a_throttled_tenant_holds_up_no_other(start, background, answer):
    relay = start("otlp-http")
    watch(relay, lambda teams: answer if "team0" in teams else "ack")
    sending = background(send, relay, one_each(1, TEAMS[:2]))
    eventually(lambda: relay.received("team1"))
    relay.sink.release()
    assert sending.result() and relay.received("team0") == [{"k": 1}]


def test_tenants_that_an_outage_has_parted_share_batches_again(start, background):
    relay, teams = start("otlp-http"), [f"team{number}" for number in range(200)]
    failed = watch(relay, lambda _: 503)
    sending = background(send, relay, one_each(1, teams))
    eventually(lambda: len(failed) > 130, 60)
    batches = watch(relay, lambda _: time.sleep(0.3) or "ack")  # so that tenants wait together
    assert sending.result()
    assert sorted(team for batch in batches for team in batch) == sorted(teams)
    assert max(map(len, batches)) > 4
