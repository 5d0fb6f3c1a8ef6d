"""A next hop that fails without saying why: it may have met a bad record, or be overloaded."""

import itertools
import time

import pytest

from tests.support.programs import eventually

STATE = {"state": {"dir": "state"}}
FAILURES = [("forward", "close"), ("otlp-grpc", "INTERNAL"), ("otlp-grpc", "UNKNOWN"), ("otlp-http", 500)]


def keys(relay):
    return sorted({record["k"] for record in relay.received()})


@pytest.mark.parametrize(("protocol", "failure"), FAILURES)
def test_one_bad_record_does_not_block_its_tenant_and_ends_as_a_dead_letter(start, protocol, failure):
    relay, later = start(protocol, STATE), itertools.count(8)
    relay.decide(lambda records: failure if any(record["k"] == 3 for record in records) else "ack")
    assert relay.send([{"k": k} for k in range(8)])
    assert keys(relay) == [0, 1, 2, 4, 5, 6, 7]
    assert (relay.server.metric("isolated_records"), relay.server.metric("dead_letters")) == (1, 0)
    eventually(lambda: relay.send([{"k": next(later)}]) and relay.server.metric("dead_letters"), 60)
    assert relay.server.metric("dead_letter_records_total") == 1
    eventually(lambda: relay.server.metric("isolated_records") == 0)


@pytest.mark.parametrize(("protocol", "failure"), FAILURES[::3])
def test_an_outage_shows_as_a_stall_and_makes_no_dead_letter(start, background, protocol, failure):
    relay = start(protocol, STATE)
    relay.decide(lambda records: failure if relay.sink.seen != 4 else "ack")  # it has room for one frame, once
    sending = background(relay.send, [{"k": k} for k in range(4)])
    eventually(lambda: relay.server.metric("tenant_stalled_seconds") > 5, 60)
    relay.sink.release()
    assert sending.result()
    eventually(lambda: keys(relay) == [0, 1, 2, 3])
    assert relay.server.metric("dead_letter_records_total") == 0
    eventually(lambda: relay.server.metric("tenant_stalled_seconds") == 0)


def test_a_next_hop_that_has_room_only_now_and_then_makes_no_dead_letter(start, background):
    relay = start("forward", STATE)
    relay.decide(lambda records: "close" if relay.sink.seen % 5 else "ack")
    sending = []
    for first in range(0, 24, 4):
        sending.append(background(relay.send, [{"k": k} for k in range(first, first + 4)], timeout=120))
        time.sleep(0.2)
    eventually(lambda: relay.sink.seen > 40 or len(keys(relay)) == 24, 120)
    relay.sink.release()
    assert all(each.result() for each in sending)
    eventually(lambda: keys(relay) == list(range(24)))
    assert relay.server.metric("dead_letter_records_total") == 0
