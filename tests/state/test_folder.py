"""The state folder, through a real server."""

import contextlib
import json
import resource
import sqlite3
from pathlib import Path

import pytest

from sidecar.v1 import processor_pb2 as pb
from tests.support.forward import ForwardClient, frame
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.server import sidecar
from tests.support.state import COLLECT, DEDUPLICATE, keyed, query, relay, send, stored


def test_held_records_outlive_sigkill_and_resume_at_their_rule_or_leave_if_it_is_gone(serve, sink):
    server = serve(relay(sink, COLLECT | {"max_count": 3}))
    assert send(server, keyed("a", "b"))
    server.kill()
    assert send(server.start(), keyed("c"))
    assert sink.records == [{"ks": ["a", "b", "c"]}]
    eventually(lambda: not stored(server))

    assert send(server, keyed("d"))
    server.kill()
    server.config["tenants"] = {}
    server.write_config()
    server.start()
    eventually(lambda: not stored(server))
    assert sink.records[1:] == keyed("d")


def test_spooled_output_is_acknowledged_and_outlives_sigkill_in_order(serve, sink):
    sink.stop()
    server = serve(relay(sink, DEDUPLICATE, to={"spool_after": "50ms"}))
    assert send(server, keyed("a", "b")) and send(server, keyed("b", "c"))
    server.kill()
    assert stored(server) == {"queued": 3}
    sink.start()
    server.start()
    eventually(lambda: not stored(server))
    assert sink.records == keyed("a", "b", "c")


def test_keys_and_chunk_ids_outlive_a_clean_restart_but_not_a_crash(serve, sink):
    config = relay(sink, DEDUPLICATE)
    config["listen"]["grpc"] = {}
    server = serve(config)
    assert send(server, keyed("a")) and kept(stub_for(server).Process(request(keyed("a"), chunk_id="1")))
    assert server.stop() == 0
    assert send(server.start(), keyed("a", "b")) and sink.records == keyed("a", "b")
    stub = stub_for(server)
    assert kept(stub.Process(request(keyed("a"), chunk_id="2"))) == []
    assert kept(stub.Process(request(keyed("a"), chunk_id="1"))) == keyed("a")  # a retry, not a repeat
    server.kill()
    assert send(server.start(), keyed("a")) and sink.records == keyed("a", "b", "a")


def test_dead_letters_are_listed_shown_sent_again_and_deleted(serve, sink):
    server = serve(relay(sink, DEDUPLICATE, to={"max_size": "1KiB"}))
    large, larger = ({"k": key, "text": "x" * 2000} for key in "LM")

    def letters(*arguments):
        return sidecar("dead-letters", *arguments, "--dir", server.folder / "state")

    assert send(server, [*keyed("a"), large, larger]) and sink.records == keyed("a")
    assert server.metric("dead_letters") == 2
    assert send(server, keyed("a")) and sink.records == keyed("a")  # only the refused keys are forgotten
    _, first, second = letters().stdout.decode().splitlines()
    assert "larger than to.max_size" in first
    first_id, second_id = first.split()[0], second.split()[0]
    assert json.loads(letters("show", first_id).stdout)["record"] == large
    for wrong, complaint in {("delete",): b"say which", ("resend", 999): b"no dead letter 999"}.items():
        assert (done := letters(*wrong)).returncode and complaint in done.stderr

    server.config["listen"]["forward"]["to"]["max_size"] = "1MB"
    server.reload()
    assert letters("delete", second_id).stdout == b"1 deleted\n"
    assert letters("resend", "--all").stdout == b"1 queued to be sent again\n"
    eventually(lambda: server.metric("store_bytes") == 0 and not stored(server))
    assert sink.records[1:] == [large]


def test_a_dead_letter_with_nowhere_to_go_waits_until_it_can_be_sent(serve, sink):
    server = serve(relay(sink, to={"max_size": "1KiB"}, state=False))
    assert server.logged("a record that the next hop refuses holds up its tenant")
    with ForwardClient(server.port("forward")) as client:
        client.write(frame(keyed("x" * 2000)))
        eventually(lambda: server.logged("a dead letter cannot be stored"))
        with pytest.raises(TimeoutError):
            client.read(timeout=0.1)
        server.config["listen"]["forward"]["to"]["max_size"] = "1MB"
        server.reload()
        assert client.read() == {"ack": "id"} and sink.records == keyed("x" * 2000)


def test_a_dead_letter_with_nowhere_to_go_is_discarded_if_loss_is_accepted(serve, sink):
    server = serve(relay(sink, DEDUPLICATE, to={"max_size": "1KiB"}, state=False, accept_loss=True))
    assert send(server, [{"k": "a", "text": "x" * 2000}, *keyed("b")]) and send(server, keyed("a"))
    assert sink.records == keyed("b", "a")  # the discarded record's key suppresses nothing
    assert len(server.logged("refused output was discarded")) == 1


@pytest.mark.parametrize("method", ["vacuum into", "backup"])
def test_a_file_that_was_restored_from_a_backup_opens(serve, sink, tmp_path, method):
    server, copy = serve(relay(sink, COLLECT | {"max_count": 3})), tmp_path / "copy.db"
    assert send(server, keyed("a", "b"))
    with contextlib.closing(sqlite3.connect(server.folder / "state" / "state.db")) as live:
        if method == "vacuum into":
            live.execute("VACUUM INTO ?", [str(copy)])
        else:
            with contextlib.closing(sqlite3.connect(copy)) as target:
                live.backup(target)
    server.kill()
    for file in (server.folder / "state").iterdir():
        file.unlink()
    copy.rename(server.folder / "state" / "state.db")
    assert send(server.start(), keyed("c"))
    assert sink.records == [{"ks": ["a", "b", "c"]}]


def test_a_dead_letter_is_not_kept_waiting_by_a_folder_that_is_full_of_other_things(serve, sink):
    holding = COLLECT | {"when": {"field": "k", "exists": True}}
    server = serve(relay(sink, holding, to={"max_size": "1KiB"}, state={"dir": "state", "max_size": "2KB"}))
    assert send(server, keyed("x" * 600)) and send(server, [{"text": "y" * 1500}])
    assert stored(server) == {"held": 1, "dead": 1}
    with ForwardClient(server.port("forward")) as client:
        client.write(frame([{"text": "z" * 1500}]))
        eventually(lambda: server.logged("a dead letter cannot be stored"))
        assert sidecar("dead-letters", "delete", "--all", "--dir", server.folder / "state").stdout == b"1 deleted\n"
        assert client.read() == {"ack": "id"}


def test_a_locked_folder_and_a_newer_format_are_refused_and_a_damaged_file_is_set_aside(serve, sink):
    server = serve(relay(sink))
    file = server.folder / "state" / "state.db"

    def refusal():
        done = sidecar("serve", "-c", server.path, cwd=server.folder)
        assert done.returncode
        return done.stderr

    assert b"in use by another process" in refusal()
    server.stop()
    query(server, "PRAGMA user_version = 2")
    newer = file.read_bytes()
    assert b"format 2, from a later release" in refusal() and file.read_bytes() == newer

    file.write_bytes(damaged := b"not a database" * 1000)
    assert send(server.start(), keyed("a")) and server.logged("set aside")
    assert [aside.read_bytes() for aside in file.parent.glob("state.db.damaged-*[0-9]")] == [damaged]


def test_a_damaged_item_is_kept_and_reported_and_the_rest_is_restored(serve, sink):
    server = serve(relay(sink, COLLECT))
    assert send(server, keyed("a")) and send(server, keyed("b"))
    server.kill()
    query(server, "UPDATE items SET payload = x'00' WHERE id = 1")
    server.start().stop()
    assert sink.records == [{"ks": ["b"]}] and stored(server) == {"held": 1}
    assert server.logged("a stored item is skipped")


def test_spooled_output_that_cannot_be_read_for_a_while_is_not_given_up(serve, sink):
    sink.stop()
    server = serve(relay(sink, to={"spool_after": "10ms"}))
    assert send(server, keyed("a"))
    query(server, "ALTER TABLE items RENAME TO away")  # reads fail, as on a volume that has dropped out
    sink.start()
    eventually(lambda: server.logged("cannot read the state folder; trying again"))
    query(server, "ALTER TABLE away RENAME TO items")
    eventually(lambda: sink.records == keyed("a") and not stored(server))


def test_a_full_folder_makes_rules_let_go_and_pushes_senders_back(serve, sink):
    sink.policy = lambda *_: "hold"
    server = serve(relay(sink, COLLECT, to={"spool_after": "10ms"}, state={"dir": "state", "max_size": "2KB"}))
    assert send(server, keyed("a"))
    with ForwardClient(server.port("forward")) as client:
        client.write(frame(keyed("x" * 3000)))
        eventually(lambda: server.logged("the state folder is full"))
        with pytest.raises(TimeoutError):
            client.read(timeout=0.1)
        assert server.metric("store_bytes") <= 2000
        sink.release()
        assert client.read() == {"ack": "id"}
    assert sink.records == [{"ks": ["a", "x" * 3000]}]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux's prlimit")
def test_failing_writes_push_senders_back_until_they_work_again(serve, sink):
    server, keys = serve(relay(sink, COLLECT | {"max_size": "1MB"})), [f"{n:0500}" for n in range(400)]
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, usual[1]))
    with ForwardClient(server.port("forward")) as client:
        client.write(frame(keyed(*keys)))
        eventually(lambda: server.metric("store_failing"))
        with pytest.raises(TimeoutError):
            client.read(timeout=0.1)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
        assert client.read() == {"ack": "id"}
    server.kill()
    server.start().stop()
    assert sink.records == [{"ks": keys}]


def test_a_format_1_folder_opens_whole(serve, sink, tmp_path):
    """The fixture is what a release wrote. It must never be made again."""
    (folder := tmp_path / "old").mkdir()
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database:
        database.executescript(Path(__file__).with_name("format-1.sql").read_text())
    config = relay(sink, tenant_from="t", state={"dir": str(folder)})
    config["tenants"] = {"default": {"rules": [DEDUPLICATE]}, "holder": {"rules": [COLLECT | {"max_count": 2}]}}
    config["listen"]["grpc"] = {}
    server = serve(config)
    assert send(server, keyed("queued", "new")) and sink.records == keyed("queued", "new")
    assert send(server, [{"t": "holder", "k": "more"}]) and sink.records[2:] == [{"ks": ["held", "more"]}]
    assert sidecar("dead-letters", "resend", "--all", "--dir", folder).returncode == 0
    eventually(lambda: sink.records[3:] == keyed("dead" * 300))

    stub = stub_for(server)
    assert kept(stub.Process(request(keyed("answered"), chunk_id="2"))) == []
    assert kept(stub.Process(request(keyed("answered"), chunk_id="1"))) == keyed("answered")
    assert released(stub.Flush(pb.FlushRequest(tenant="holder"))) == [("holder", "web", {"ks": ["uncollected"]})]
    eventually(lambda: server.metric("store_bytes") == 0)
