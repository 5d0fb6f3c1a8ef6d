"""Push-back, and tenants that must not feel one another's."""

import time

import psutil
import pytest

from tests.support.calls import encode
from tests.support.forward import frame
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS, wrapped

MIB = 1 << 20


def padded(first, count, size=1000):
    return [{"k": number, "pad": "x" * size} for number in range(first, first + count)]


def insist(relay, records, tenant="t"):
    """Send as a shipper does: again and again, while the answer is one that it retries. Returns those answers."""
    is_forward, refusals = relay.protocol == "forward", []
    body = frame(wrapped(records, tenant)) if is_forward else encode(relay.protocol, wrapped(records, tenant))
    while relay.server.process.poll() is None:
        try:
            with relay.client(timeout=120) as client:
                answer = client.write(body) or client.read() if is_forward else client.call(body)
        except ConnectionError:
            answer = None
        if answer in ({"ack": "id"}, "OK", 200):
            return refusals
        assert answer in (None, "UNAVAILABLE", "RESOURCE_EXHAUSTED", 503)
        refusals.append(answer)
        time.sleep(0.2)
    raise AssertionError("the server has gone")


def stall(relay):
    relay.sink.policy = lambda *_: "hold"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.fresh
def test_60_senders_and_a_stalled_next_hop_stay_within_the_budget_and_delivery_resumes(
    start, background, protocol, record_property
):
    relay = start(protocol)
    assert relay.send(padded(-200, 200, 10_000), "warm")
    process = psutil.Process(relay.server.process.pid)
    idle = peak = process.memory_info().rss
    stall(relay)
    senders = [background(insist, relay, padded(200 * number, 200, 10_000)) for number in range(60)]  # 2 MB each

    def watch(condition):
        nonlocal peak
        peak = max(peak, process.memory_info().rss)
        return condition()

    eventually(lambda: watch(lambda: relay.refusals("busy") >= 20), 120)
    assert relay.server.metric("received_records_total") < 12_000 / 4
    assert not any(sender.done() for sender in senders)
    relay.sink.release()
    eventually(lambda: watch(lambda: all(sender.done() for sender in senders)), 120)
    for sender in senders:
        sender.result()
    assert sorted(record["k"] for record in relay.received()) == list(range(12_000))
    record_property("growth_mib", (peak - idle) / MIB)
    assert peak - idle < (32 + 64) * MIB  # max_in_flight and max_size; the senders have 120 MB
    eventually(lambda: relay.server.metric("in_flight_bytes") == 0)


@pytest.mark.parametrize("state", [False, {"max_size": "2MiB"}], ids=["no folder", "a full folder"])
def test_a_sender_that_asks_for_no_acknowledgements_is_pushed_back_through_tcp(start, state):
    relay = start("forward", {"max_in_flight": "1MiB", "state": state})
    stall(relay)
    data = memoryview(b"".join(frame(wrapped(padded(10 * n, 10, 10_000)), chunk=None) for n in range(500)))
    with relay.client(timeout=1) as client:
        with pytest.raises(TimeoutError):
            while data:
                data = data[client.socket.send(data) :]
        assert relay.server.metric("in_flight_bytes") < 3 * MIB
        relay.sink.release()
        client.socket.settimeout(60)
        client.write(data)
    eventually(lambda: len(relay.sink.entries) >= 5000, 60)
    assert [record["k"] for record in relay.received()] == list(range(5000))


def block(relay, tenant):
    relay.decide(lambda records: "hold" if records[0]["ns"] == tenant else "ack")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tenant_whose_output_is_blocked_does_not_stop_another(start, background, protocol):
    relay = start(protocol, {"max_in_flight": "1MiB"})
    block(relay, "blocked")
    flood = [background(insist, relay, padded(20 * number, 20, 10_000), "blocked") for number in range(20)]
    eventually(lambda: relay.refusals("busy"), 60)
    for number in range(5):
        insist(relay, padded(20 * number, 20, 10_000), "free")
    assert (len(relay.received("free")), relay.received("blocked")) == (100, [])
    relay.sink.release()
    assert {answer for sender in flood for answer in sender.result()} == {
        {"forward": None, "otlp-http": 503}.get(protocol, "UNAVAILABLE")
    }
    assert sorted(record["k"] for record in relay.received("blocked")) == list(range(400))


@pytest.mark.parametrize("protocol", ["forward", "otlp-grpc"])
def test_a_blocked_tenant_does_not_keep_all_the_connections(start, background, protocol):
    relay = start(protocol, {"limits": {"connections": 8}})
    block(relay, "blocked")
    waiting = [background(relay.send, [{"k": number}], "blocked") for number in range(6)]
    eventually(lambda: relay.server.metric("received_records_total") == 6)
    time.sleep(2)  # a queue counts as blocked when it has not moved for this long
    assert not relay.send([{"k": 6}], "blocked")
    assert relay.refusals("busy") == 1
    assert relay.send([{"k": 1}], "free")
    relay.sink.release()
    assert all(sender.result() for sender in waiting)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_waiting_chunk_of_tiny_records_counts_the_kernels_note_of_each(start, background, protocol):
    relay = start(protocol, {"max_in_flight": "1MiB", "tenant_from": None})
    stall(relay)
    background(relay.send, padded(0, 1, 600_000))
    eventually(lambda: relay.sink.seen)
    queued = relay.server.metric("in_flight_bytes")
    with relay.client() as client:
        background(client.send, [{}] * 50_000)
        eventually(lambda: relay.server.metric("in_flight_bytes") > queued + 50_000 * 96)
