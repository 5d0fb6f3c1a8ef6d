"""A request that is sent again is counted once and recalled once. Equal requests that are all new all count."""

import contextlib
import signal
import sqlite3

import pytest

from sidecar.v1 import processor_pb2 as pb
from tests.support import calls
from tests.support.forward import frame
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.recall import recall
from tests.support.relays import DEDUPLICATE, wrapped

SUMMARIZE = DEDUPLICATE | {"summary": True}
CONFIG = {"retain": {"dir": "retained"}, "tenants": {"default": {"rules": [SUMMARIZE]}}}
TEN = wrapped([{"k": 1, "n": number} for number in range(10)])


def is_acknowledged(relay, body, timeout=60):
    with relay.client(timeout) as client:
        return client.call(body) in ("OK", 200)


def give_up_on(relay, body):
    """The next hop is holding the first record, so no answer can come."""
    received = relay.server.metric("received_records_total")
    while relay.server.metric("received_records_total") == received:
        assert not is_acknowledged(relay, body, timeout=0.5)


def counted(relay):
    relay.server.admin("/drain", "POST")
    return sum(record["dedup"]["count"] for record in relay.received() if "dedup" in record)


def recalled(server):
    return len(recall("--dir", server.folder / "retained"))


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_only_a_request_that_had_no_answer_is_taken_to_be_retried(start, protocol):
    relay, body = start(protocol, CONFIG), calls.encode(protocol, TEN)
    relay.decide(lambda records: "hold")
    give_up_on(relay, body)
    give_up_on(relay, body)
    relay.sink.release()
    assert is_acknowledged(relay, body)  # the retry
    assert is_acknowledged(relay, body)  # a new request
    assert counted(relay) == recalled(relay.server) == 19


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_equal_requests_that_wait_together_all_count(start, background, protocol):
    relay, body = start(protocol, CONFIG), calls.encode_as_shipped(protocol, TEN)
    relay.decide(lambda records: "hold")
    answers = [background(is_acknowledged, relay, body) for _ in range(3)]
    eventually(lambda: relay.server.metric("received_records_total") == 30)
    relay.sink.release()
    assert all(answer.result() for answer in answers)
    assert counted(relay) == recalled(relay.server) == 29


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_a_sender_that_gave_up_while_the_server_was_frozen_is_counted_once(start, protocol):
    """Nothing of its request passes, so the server could answer before it has seen the sender leave."""
    relay = start(protocol, {"tenants": CONFIG["tenants"]})
    with relay.client() as client:
        assert client.send(TEN[:1])
        relay.server.process.send_signal(signal.SIGSTOP)
        client.timeout = 0.2
        assert not client.send(TEN[1:])
        relay.server.process.send_signal(signal.SIGCONT)
        client.timeout = 60
        assert client.send(wrapped([{"k": 2}])) and client.send(TEN[1:])
    assert counted(relay) == 9


def test_a_request_of_another_tenant_is_no_retry(start):
    relay, body = start("otlp-http", CONFIG), calls.encode("otlp-http", TEN)
    relay.decide(lambda records: "hold")
    give_up_on(relay, body)
    relay.sink.release()
    with relay.client() as client:
        assert client.call(body, {"X-Scope-OrgID": "other"}) == 200
    assert counted(relay) == 18


@pytest.mark.parametrize("protocol", ["vector", "otlp-http"])
def test_after_a_crash_only_requests_that_cannot_be_equal_by_chance_are_recalled_once(start, protocol):
    relay = start(protocol, CONFIG)
    shipped = calls.encode_as_shipped(protocol, TEN)
    typed = calls.encode(protocol, wrapped([{"k": 2}] * 101))
    assert is_acknowledged(relay, shipped) and is_acknowledged(relay, typed)
    relay.server.kill()
    relay.server.start()
    assert is_acknowledged(relay, shipped) and is_acknowledged(relay, typed)
    assert recalled(relay.server) == 9 + 2 * 100


def test_a_retry_after_a_reload_is_counted_once_and_waits_for_its_first_try(start):
    relay, data = start("forward", CONFIG), frame(TEN)
    relay.decide(lambda records: "hold")
    with relay.client() as client:
        client.write(data)
        eventually(lambda: relay.sink.seen)
    relay.server.config["tenant_from"] = "attributes.k"
    relay.server.reload()
    with relay.client() as client:
        client.write(data)
        with pytest.raises(TimeoutError):
            client.read(0.3)
        relay.sink.release()
        assert client.read() == {"ack": "id"}
    assert counted(relay) == recalled(relay.server) == 9


def test_a_process_call_with_no_id_is_counted_once_if_its_caller_gave_up(serve):
    server, stub, asked = given_up_call(serve)
    answers = [stub.Process(asked), stub.Flush(pb.FlushRequest())]
    records = kept(answers[0]) + [record for answer in answers for *_, record in released(answer)]
    assert sum(record["dedup"]["count"] for record in records if "dedup" in record) == 9
    assert TEN[0] in records and {"held": 1} in records
    assert recalled(server) == 9 + 1
    stub.Process(asked)  # a new call
    assert server.metric("received_records_total") == 22


def test_the_records_of_such_a_call_pass_if_they_come_again_in_another_chunk(serve):
    _, stub, _ = given_up_call(serve)
    assert TEN[0] in kept(stub.Process(request(TEN[:1])))


def test_a_flush_collects_what_such_a_call_released(serve):
    _, stub, _ = given_up_call(serve, {"type": "aggregate", "count_field": "count", "max_count": 4})
    assert sum(record["count"] for *_, record in released(stub.Flush(pb.FlushRequest()))) == 11


def given_up_call(serve, *rules):
    """The answer waits for a commit of the record that a rule holds, and that waits for our lock."""
    holding = {"type": "aggregate", "when": {"field": "held", "exists": True}, "count_field": "held"}
    server = serve(
        CONFIG | {"state": {"dir": "state"}, "tenants": {"default": {"rules": [holding, *(rules or [SUMMARIZE])]}}}
    )
    stub, asked = stub_for(server), request([*TEN, {"held": 1}])
    with contextlib.closing(sqlite3.connect(server.folder / "state" / "state.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        call = stub.Process.future(asked)
        eventually(lambda: server.metric("received_records_total"))
        assert call.cancel()
        stub.Process(request([], tenant="other"))  # on the same connection, so the server has seen the cancellation
    return server, stub, asked
