"""What a kill costs while an answer is unconfirmed, or while the folder is full."""

import pytest

from sidecar.state.records import load_records
from sidecar.v1 import processor_pb2 as pb
from tests.support.forward import unpack_all
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.state import COLLECT, keyed, query, relay, send, stored

COUNTING = {"type": "deduplicate", "fields": ["k"], "window": "1h", "summary": True}


def held(server):
    payloads = [payload for (payload,) in query(server, "SELECT payload FROM items WHERE kind = 'held' ORDER BY id")]
    return [unpack_all(record.body)[0] for payload in payloads for record in load_records(payload).records()]


def counts(records):
    return [record["dedup"]["count"] for record in records if "dedup" in record]


def flushed(server):
    return [record for *_, record in released(stub_for(server).Flush(pb.FlushRequest()))]


def serving(serve, rule):
    return serve({"state": {"dir": "state"}, "tenants": {"default": {"rules": [rule]}}})


@pytest.mark.parametrize("has_summary", [False, True])
def test_checkpoints_go_on_while_an_answer_is_unconfirmed(serve, has_summary):
    server = serving(serve, COUNTING)
    stub, earlier = stub_for(server), [7] if has_summary else []
    if has_summary:
        stub.Process(request(keyed("early") * 8))
        assert released(stub.Flush(pb.FlushRequest(chunk_id="summary", will_confirm=True)))
    assert kept(stub.Process(request(keyed("a"), chunk_id="first", will_confirm=True)))
    for count in (10, 20, 30):
        stub.Process(request(keyed("a") * 10))
        eventually(lambda count=count: counts(held(server)) == [*earlier, count])
    server.kill()
    assert counts(flushed(server.start())) == [*earlier, 30]


def test_a_kill_replays_only_the_unconfirmed_answer_and_what_is_still_held(serve):
    server = serving(serve, COLLECT | {"max_count": 2})
    stub = stub_for(server)
    assert kept(stub.Process(request(keyed("a", "b"), chunk_id="1", will_confirm=True))) == [{"ks": ["a", "b"]}]
    for number in range(20):
        stub.Process(request(keyed(number)))
    stub.Process(request(keyed("last")))
    eventually(lambda: stored(server) == {"held": 2})
    server.kill()
    assert flushed(server.start()) == [{"ks": ["a", "b"]}, {"ks": ["last"]}]
    eventually(lambda: not stored(server))


def test_a_confirmation_deletes_the_stored_answer(serve):
    server = serving(serve, COLLECT | {"max_count": 2})
    stub = stub_for(server)
    stub.Process(request(keyed("a", "b"), chunk_id="1", will_confirm=True))
    eventually(lambda: held(server) == [{"ks": ["a", "b"]}])
    stub.Process(pb.ProcessRequest(delivered=["1"]))
    eventually(lambda: not stored(server) and server.metric("store_bytes") == 0)


def test_a_full_folder_replaces_a_checkpoint_that_fits_and_otherwise_keeps_the_old_one(serve, sink):
    server = serve(relay(sink, COUNTING))
    assert send(server, keyed("a") * 11)
    eventually(lambda: counts(held(server)) == [10])
    server.config["state"]["max_size"] = int(server.metric("store_bytes")) + 50
    server.reload()
    assert send(server, keyed("a") * 10)
    eventually(lambda: counts(held(server)) == [20])
    assert send(server, keyed("b" * 500) * 2)
    eventually(lambda: server.logged("the state folder is full"))
    server.kill()
    server.start()
    eventually(lambda: counts(sink.records) == [20])
