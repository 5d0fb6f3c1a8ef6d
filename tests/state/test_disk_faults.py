"""A state folder that is deleted, replaced, full or unreadable."""

import contextlib
import errno
import os
import shutil
import sqlite3
import subprocess

import pytest

from sidecar.state import database
from sidecar.state.database import Item, Kind, StateError
from sidecar.state.dead_letters import dead_letters
from sidecar.state.store import Store
from tests.support.forward import ForwardClient, frame
from tests.support.process import kept, request, stub_for
from tests.support.programs import eventually, require
from tests.support.state import COLLECT, DEDUPLICATE, keyed, relay, send

HELD = Item(Kind.HELD, "forward")


def payloads(folder):
    with contextlib.closing(Store(folder, 1 << 20)) as store:
        return [store.read(item) for item in store.items(Kind.HELD)]


def holding(folder, payload):
    store = Store(folder, 1 << 20)
    store.put(HELD, payload)
    assert store.commit() is None
    return store


def replace_file(folder):
    holding(other := folder.with_name("other"), b"another's").close()
    (other / "state.db").replace(folder / "state.db")


def replace_folder(folder):
    holding(other := folder.with_name("other"), b"another's").close()
    shutil.rmtree(folder)
    other.rename(folder)


LOSSES = {
    "folder deleted": shutil.rmtree,
    "folder renamed": lambda folder: folder.rename(folder.with_name("renamed")),
    "folder replaced": replace_folder,
    "file replaced": replace_file,
    **{
        f"{name} deleted": lambda folder, name=name: (folder / name).unlink()
        for name in ("state.db", "state.db-wal", "state.db-shm", "lock")
    },
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_commit_to_a_lost_file_fails_and_the_next_one_puts_everything_back(tmp_path, loss):
    folder, safe = tmp_path / "state", []
    with contextlib.closing(holding(folder, b"before")) as store:
        store.put(HELD, b"during")
        store.then(lambda: safe.append(True))
        store.begin()
        LOSSES[loss](folder)
        store.finish(failure := store.write())
        assert "deleted or replaced" in failure and store.failing and not safe

        store.put(HELD, b"after")
        assert store.commit() is None and safe and not store.failing
        assert [store.read(item) for item in store.items(Kind.HELD)] == [b"before", b"during", b"after"]
        with pytest.raises(StateError, match="in use"):
            Store(folder, 1 << 20)
        shutil.copytree(folder, tmp_path / "crashed")
    assert payloads(tmp_path / "crashed") == payloads(folder) == [b"before", b"during", b"after"]
    assert (folder / "state.db").stat().st_mode & 0o777 == 0o600
    strangers = [b"another's" in aside.read_bytes() for aside in folder.glob("state.db.replaced-*[0-9]")]
    assert strangers == [True] * ("replaced" in loss)


def test_a_copy_that_cannot_be_opened_yet_is_not_made_again_and_again(tmp_path, monkeypatch):
    def no_descriptors(_folder):
        raise sqlite3.OperationalError("unable to open database file")

    with contextlib.closing(holding(folder := tmp_path / "state", b"record")) as store:
        shutil.rmtree(folder)
        with monkeypatch.context() as patch:
            patch.setattr(database, "connect", no_descriptors)
            assert store.commit() and store.commit()
        assert store.commit() is None
    assert payloads(folder) == [b"record"] and not list(folder.glob("*replaced*"))


def test_a_folder_that_another_server_has_made_again_is_left_to_it(tmp_path):
    with contextlib.closing(holding(folder := tmp_path / "state", b"first")) as first:
        shutil.rmtree(folder)
        with contextlib.closing(holding(folder, b"second")):
            assert "in use by another process" in first.commit()
            first.close()
            shutil.copytree(folder, tmp_path / "crashed")
    assert payloads(tmp_path / "crashed") == [b"second"]


def test_an_idle_server_notices_that_its_folder_is_deleted_and_writes_it_again(serve, sink):
    sink.stop()
    server = serve(relay(sink, to={"spool_after": "10ms"}))
    assert send(server, keyed(*range(5000)))
    shutil.rmtree(server.folder / "state")
    eventually(lambda: server.logged("written again") and not server.metric("store_failing"))
    (error,) = server.logged("cannot write to the state folder")
    assert error["level"] == "error" and "state.db was deleted or replaced" in error["cause"]
    assert send(server, keyed(5000))
    server.kill()
    sink.start()
    server.start()
    eventually(lambda: sink.records == keyed(*range(5001)))


def test_nothing_is_acknowledged_into_a_folder_that_cannot_be_put_back(serve, sink):
    sink.stop()
    server = serve(relay(sink, COLLECT, to={"spool_after": "10ms"}))
    assert send(server, keyed("a"))
    (folder := server.folder / "state").rename(server.folder / "gone")
    folder.touch()  # no folder can be made here
    with ForwardClient(server.port("forward")) as client:
        client.write(frame(keyed("b")))
        eventually(lambda: server.metric("store_failing") == 1)
        with pytest.raises(TimeoutError):
            client.read(timeout=0.7)
        folder.unlink()
        assert client.read() == {"ack": "id"}
    server.kill()
    sink.start()
    assert server.start().stop() == 0
    assert {key for record in sink.records for key in record["ks"]} == {"a", "b"}


def test_a_folder_that_is_deleted_just_before_a_stop_is_written_again(serve, sink):
    sink.stop()
    server = serve(relay(sink, to={"spool_after": "10ms"}, grace="1ms"))
    assert send(server, keyed("a"))
    shutil.rmtree(server.folder / "state")
    assert server.stop() == 0
    sink.start()
    server.start()
    eventually(lambda: sink.records == keyed("a"))


@pytest.fixture
def disk(tmp_path):
    """A real file system of 8 MiB."""
    (folder := tmp_path / "disk").mkdir()
    done = subprocess.run([require("mount"), "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True)
    if done.returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, free_bytes):
    with (disk / "filler").open("wb", buffering=0) as filler:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            while True:
                filler.write(bytes(1 << 16))
        filler.truncate(filler.tell() - free_bytes)


@pytest.mark.parametrize(("free_bytes", "keys_survive"), [(0, False), (40 << 10, True)])
def test_keys_give_up_their_room_on_a_full_disk(disk, serve, sink, free_bytes, keys_survive):
    holder = COLLECT | {"when": {"field": "hold", "exists": True}}
    server = serve(relay(sink, DEDUPLICATE, holder, state={"dir": str(disk / "state")}))
    assert send(server, keyed(*range(20_000))) and server.stop() == 0
    fill(disk, free_bytes)
    sink.frames.clear()
    assert send(server.start(), keyed(0)) and sink.records == ([] if keys_survive else keyed(0))
    assert send(server, [{"k": "held", "hold": 1}]) and not server.metric("store_failing")
    server.kill()
    sink.frames.clear()
    assert send(server.start(), keyed(1)) and server.stop() == 0
    assert sink.records == [{"k": 1}, {"ks": ["held"]}]


def test_keys_that_a_full_disk_cannot_delete_are_loaded_once_and_records_beside_them_are_kept(disk, serve, sink):
    config = relay(sink, DEDUPLICATE, to={"max_size": "200KB"}, state={"dir": str(disk / "state")})
    config["listen"]["grpc"] = {}
    server = serve(config)

    def process(chunk_id):
        return kept(stub_for(server).Process(request(keyed("a"), chunk_id=chunk_id)))

    assert send(server, keyed("x" * 300_000)) and send(server, keyed("a")) and process("1")
    assert server.stop() == 0
    fill(disk, 40 << 10)
    assert send(server.start(), keyed("a", "b")) and sink.records == keyed("a", "b")
    assert server.metric("store_failing") == 1 and process("2") == [] and process("1") == keyed("a")
    server.kill()
    assert send(server.start(), keyed("a")) and sink.records == keyed("a", "b", "a") and process("3") == keyed("a")

    (disk / "filler").unlink()
    eventually(lambda: not server.metric("store_failing"))
    assert server.stop() == 0  # keys are saved and loaded as usual again
    assert send(server.start(), keyed("a")) and len(sink.records) == 3 and server.metric("dead_letters") == 1


def test_a_disk_with_no_room_at_all_is_a_refusal_that_costs_no_record(disk):
    holding(disk / "state", payload := bytes(300_000)).close()
    fill(disk, 0)
    with pytest.raises(StateError, match="check that its disk has room"):
        Store(disk / "state", 1 << 20)
    (disk / "filler").unlink()
    assert payloads(disk / "state") == [payload]


def refusal(folder):
    """Why the folder cannot be opened. It must be left as it was."""
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(StateError) as raised:
        Store(folder, 1 << 20)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    return str(raised.value)


def test_an_old_sqlite_is_refused_by_the_server_and_by_the_dead_letter_commands(tmp_path, monkeypatch):
    holding(tmp_path, b"record").close()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 36, 0))
    assert "needs SQLite 3.37" in refusal(tmp_path)
    with pytest.raises(StateError, match=r"needs SQLite 3\.37"), dead_letters(tmp_path):
        pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("PRAGMA application_id = 7", "another program wrote it"),
        ("ALTER TABLE items RENAME TO mine", "no such table"),
        ("ALTER TABLE items DROP COLUMN note", "no such column"),
    ],
)
def test_a_sound_file_that_cannot_be_used_is_not_set_aside(tmp_path, change, reason):
    holding(tmp_path, b"record").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.execute(change)
    assert reason in refusal(tmp_path)
