"""Large chunks and stalled senders must not hold up others. `python -m bench stress` has the times."""

import itertools
import time

import pytest

from tests.support import calls
from tests.support.forward import frame
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, PROTOCOLS, wrapped

MERGE = {"type": "aggregate", "fields": ["attributes.k"], "merge": {}, "window": "1h"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_quiet_tenant_is_served_while_a_chunk_larger_than_the_budget_is_processed(start, background, protocol):
    tenants = {"loud": {"rules": [MERGE]}, "default": {"rules": [DEDUPLICATE]}}
    relay, count = start(protocol, {"tenants": tenants, "max_in_flight": "512KiB"}), 25_000
    records = [{"k": n, "a": 1, "b": 2, "c": 3} for n in range(count)]  # a group for each record is slow work
    loud = background(relay.send, records, "loud", timeout=200)
    eventually(lambda: relay.server.metric("received_records_total"), 120)
    assert relay.send([{"k": 1}], "quiet")
    assert relay.server.metric("received_records_total", tenant="loud") < count
    assert loud.result()


def test_names_past_max_tenants_leave_together(start):
    relay = start("forward", {"max_tenants": 2})
    with relay.client() as client:
        assert client.send([{"attributes": {"ns": str(n), "k": 1}} for n in range(5000)])
    assert len(relay.sink.records) == 5000 and len(relay.sink.frames) < 100


def test_senders_that_stop_inside_a_frame_time_out_together_and_keep_nobody_out(start):
    relay = start("forward", {"max_in_flight": "256KiB", "limits": {"read_timeout": "4s"}})
    data, stopped = frame(wrapped([{"pad": "x" * 100_000}])), [relay.client() for _ in range(40)]
    for client in stopped:
        client.write(data[:60_000])
    eventually(lambda: relay.server.metric("in_flight_bytes") >= 256 << 10)
    assert relay.send([{"k": 1}], "quiet") and not relay.refusals("limit")
    eventually(lambda: relay.refusals("limit") == 40, 16)  # one after another, they would take ten times the limit


@pytest.mark.parametrize("protocol", ["forward", "otlp-http"])
def test_sigterm_ends_in_good_order_while_a_sender_trickles(start, protocol):
    tenants = {"default": {"rules": [DEDUPLICATE | {"summary": True}]}}
    relay = start(protocol, {"tenants": tenants, "grace": "4s", "state": {"dir": "state"}})
    assert relay.send([{"k": 1}] * 3)
    head = f"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Type: {calls.PROTOBUF}\r\nContent-Length: 99999\r\n\r\n"
    with calls.connect(relay.address) as trickler:
        trickler.sendall(frame(wrapped([{"pad": "x" * 99_999}]))[:100] if protocol == "forward" else head.encode())
        for sent in itertools.count():
            if sent == 10:
                relay.server.process.terminate()
            try:
                trickler.send(b"x")
            except OSError:
                break
            time.sleep(0.005)
    assert relay.server.process.wait(60) == 0
    assert relay.received()[1]["dedup"]["count"] == 2


def counted(relay):
    relay.server.admin("/drain", "POST")
    return [record["dedup"]["count"] for record in relay.received() if "dedup" in record]


@pytest.mark.parametrize("chunk_id", ["QUJDREVGR0hJSktMTU5PUA==", "QUJDREVGR0hJSktMTU5PUA==\n"], ids=["bit", "fluentd"])
def test_a_forward_chunk_that_is_tried_again_is_counted_once(start, chunk_id):
    relay = start("forward", {"tenants": {"default": {"rules": [DEDUPLICATE | {"summary": True}]}}})
    relay.decide(lambda records: "hold")
    data = frame(wrapped([{"k": 1}] * 3000), chunk=chunk_id)
    with relay.client() as client:
        client.write(data)
        eventually(lambda: relay.sink.seen)
    with relay.client() as client:
        client.write(data)
        with pytest.raises(TimeoutError):
            client.read(0.3)
        relay.sink.release()
        assert client.read() == {"ack": chunk_id}
    assert counted(relay) == [2999]


def test_equal_chunks_from_fluent_bit_on_open_connections_are_all_counted(start):
    relay = start("forward", {"tenants": {"default": {"rules": [DEDUPLICATE | {"summary": True}]}}})
    with relay.client() as one, relay.client() as other:
        assert all(c.send(wrapped([{"k": 1}] * 2), chunk="QUJDREVGR0hJSktMTU5PUA==") for c in (one, one, other))
    assert counted(relay) == [5]


def test_equal_chunks_of_two_tenants_are_not_taken_for_one_and_its_retry(start):
    tenants = {name: {"token": name, "rules": [DEDUPLICATE | {"summary": True}]} for name in "ab"}
    relay = start("forward", {"tenants": tenants}, listen={"shared_key": "key"})
    for name in "ab":
        with relay.client() as client:
            assert client.greet("key", name, name) and client.send(wrapped([{"k": 1}]), chunk="same")
    assert len(relay.sink.records) == 2
