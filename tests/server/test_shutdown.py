"""`sidecar drain` and SIGTERM."""

import contextlib
import sqlite3

from sidecar.v1 import processor_pb2 as pb
from tests.support.forward import ForwardClient, frame
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.server import sidecar
from tests.support.state import COLLECT, DEDUPLICATE, keyed, relay, send, stored


def test_drain_releases_and_holds_nothing_more_while_still_relaying(serve, sink):
    server = serve(relay(sink, DEDUPLICATE, COLLECT))

    def drain(*options):
        return sidecar("drain", "--address", server.address("admin"), *options)

    assert send(server, keyed("a", "b"))
    assert drain("--wait", "1m").stdout == b"released 2 held records; all output is safe\n"
    assert send(server, keyed("a", "c")) and sink.records == [{"ks": ["a", "b"]}, {"ks": ["c"]}]
    assert drain("--resume").returncode == 0
    assert send(server, keyed("d")) and len(sink.records) == 2

    sink.stop()
    stuck = drain("--wait", "100ms")
    assert stuck.returncode and b"neither delivered nor stored" in stuck.stderr


def test_sigterm_delivers_what_is_held_and_the_open_summaries(serve, sink):
    server = serve(
        relay(sink, DEDUPLICATE | {"summary": True}, COLLECT | {"unless": {"field": "dedup", "exists": True}})
    )
    assert send(server, keyed("a", "a", "a"))
    assert server.stop() == 0
    summary, collected = sink.records
    assert (summary["dedup"]["count"], collected) == (2, {"ks": ["a"]})
    assert not stored(server) and not server.logged("records are left")


def test_sigterm_with_a_dead_next_hop_ends_with_its_grace_and_says_what_is_left_where(serve, sink):
    """Without the deadline it would wait for the next hop's timeout, an hour."""
    sink.policy = lambda *_: "hold"
    server = serve(relay(sink, COLLECT, to={"timeout": "1h"}, grace="1s"))
    assert send(server, keyed("a", "b"))
    assert server.stop() == 0
    (left,) = server.logged("records are left")
    assert "state folder" in left["message"] and (left["records"], left["dir"]) == (1, "state")
    sink.stop()
    sink.release()
    sink.start()
    server.start()
    eventually(lambda: sink.records == [{"ks": ["a", "b"]}])


def test_sigterm_with_no_state_folder_acknowledges_nothing_undelivered_and_says_so(serve, sink):
    sink.policy = lambda *_: "hold"
    server = serve(relay(sink, to={"timeout": "1h"}, grace="1s", state=False))
    with ForwardClient(server.port("forward")) as client:
        client.write(frame(keyed("a", "b")))
        eventually(lambda: sink.seen)
        assert server.stop() == 0 and client.read() is None
    (left,) = server.logged("in memory only")
    assert (left["records"], left["way_out"]) == (2, "set state.dir")


def test_what_callers_have_not_confirmed_at_sigterm_is_neither_lost_nor_remembered(serve):
    tenants = {"default": {"rules": [DEDUPLICATE]}, "holder": {"rules": [COLLECT]}}
    server = serve({"state": {"dir": "state"}, "grace": "1s", "tenants": tenants})
    stub = stub_for(server)
    stub.Process(request(keyed("a"), chunk_id="1", will_confirm=True))
    stub.Process(request(keyed("b"), tenant="holder"))
    assert released(stub.Flush(pb.FlushRequest(tenant="holder", chunk_id="2", will_confirm=True)))
    assert server.stop() == 0
    stub = stub_for(server.start())
    assert kept(stub.Process(request(keyed("a"), chunk_id="3"))) == keyed("a")
    assert released(stub.Flush(pb.FlushRequest())) == []  # they are not for a caller who names no tenant
    assert released(stub.Flush(pb.FlushRequest(tenant="holder"))) == [("holder", "", {"ks": ["b"]})]


def test_sigterm_with_a_folder_that_hangs_ends_with_its_grace_and_loses_nothing(serve, sink):
    server = serve(relay(sink, COLLECT, grace="1s"))
    assert send(server, keyed("a"))
    sink.stop()
    with contextlib.closing(sqlite3.connect(server.folder / "state" / "state.db")) as other:
        other.execute("BEGIN IMMEDIATE")  # each commit now waits for it
        assert server.stop() == 70
    assert server.logged("the grace ran out")[0]["dir"] == "state"
    sink.start()
    assert server.start().stop() == 0 and sink.records == [{"ks": ["a"]}]


_MISLAYING = """
from sidecar.engine.stage import Stage

def released(stage, chunk):
    if chunk:
        raise MemoryError
    return chunk

Stage.released = released
"""


def test_a_fault_of_its_own_ends_it_without_deleting_what_it_mislaid(serve, sink, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "sitecustomize.py").write_text(_MISLAYING)
    server = serve(relay(sink, COLLECT | {"window": "2s"}))
    assert send(server, keyed("a"))
    assert server.process.wait(60) == 70 and server.logged("cannot go on") and not sink.records
    (tmp_path / "sitecustomize.py").unlink()
    (server.folder / "stderr").unlink()
    assert server.start().stop() == 0 and sink.records == [{"ks": ["a"]}]
