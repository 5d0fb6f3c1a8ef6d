"""The state file, with no server."""

import contextlib
import random
import shutil

import pytest

from sidecar.state.database import Item, Kind, StateError
from sidecar.state.store import Store


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "state", 1 << 20)) as opened:
        yield opened


def test_many_puts_are_one_commit_and_none_is_safe_before_it(store):
    safe = []
    for number in range(100):
        store.put(Item(Kind.HELD, "forward"), b"payload")
        store.then(lambda number=number: safe.append(number))
    store.begin()
    failure = store.write()
    assert not safe
    store.finish(failure)
    assert safe == list(range(100)) and len(store.items(Kind.HELD)) == 100 and not store.dirty


def test_a_name_that_is_not_valid_text_cannot_stop_commits(store):
    store.put(Item(Kind.DEAD, "otlp", "te\udcffnant", note="\ud800"), b"payload")
    assert store.commit() is None and store.read(store.items(Kind.DEAD)[0]) == b"payload"


def test_damage_anywhere_is_set_aside_or_reported_and_never_read_as_records(store, tmp_path):
    payloads = [b"payload %d" % number * 20 for number in range(5)]
    for payload in payloads:
        store.put(Item(Kind.HELD, "forward", "shop"), payload)
    store.commit()
    store.close()
    sound, rng, outcomes = (store.folder / "state.db").read_bytes(), random.Random(0), set()
    for place in rng.sample([at for at, byte in enumerate(sound) if byte], 60):
        (folder := tmp_path / "damaged").mkdir()
        (folder / "state.db").write_bytes(damaged := sound[:place] + bytes([sound[place] ^ 0xFF]) + sound[place + 1 :])
        try:
            with contextlib.closing(Store(folder, 1 << 20)) as opened:
                assert all(opened.read(item) in payloads for item in opened.items(Kind.HELD))
        except StateError:
            outcomes.add("reported")
        for aside in folder.glob("state.db.damaged-*[0-9]"):
            assert aside.read_bytes() == damaged
            outcomes.add("set aside")
        shutil.rmtree(folder)
    assert outcomes == {"reported", "set aside"}


@pytest.mark.parametrize("during", [True, False])
def test_an_item_that_a_failed_commit_wrote_all_the_same_is_still_deleted(store, during):
    item = store.put(Item(Kind.QUEUED, "forward"), b"payload")
    store.begin()
    assert store.write() is None
    steps = [lambda: store.finish("the sync failed"), lambda: store.delete(item)]
    for step in reversed(steps) if during else steps:
        step()
    assert store.commit() is None and not store.items(Kind.QUEUED) and store.pending_bytes == 0
