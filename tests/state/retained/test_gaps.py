"""`recall` names a server whose records may be missing, and no other, before and after compaction."""

import os

import pytest

from bench.fleet import simulated_clock
from sidecar.config.options import Retain
from sidecar.offline.recall.query import Query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.sources import Sources
from sidecar.state.bucket import BucketError
from sidecar.state.retained.blocks import blocks_of
from sidecar.state.retained.journal import Journal
from sidecar.state.retained.maintenance import Maintenance
from sidecar.state.retained.places import Folder
from sidecar.times import SECOND
from tests.support.compact import NOON_NS, batch_of, run_compact

MINUTE_NS = 60 * SECOND


class FolderAsBucket(Folder):
    is_down = False

    def upload(self, path, key):
        if self.is_down:
            raise BucketError("it is down")
        super().upload(path, key)


class Node:
    """Its times are in minutes after noon."""

    def __init__(self, folder, clock):
        self.bucket, self._clock = FolderAsBucket(folder / "bucket"), clock
        self._folder = folder / "node"
        self.server = Maintenance(Folder(self._folder), self.bucket, Retain(dir="."))

    def retain(self, minute):
        tenant, batch = batch_of([{"log": "a"}], at_ns=NOON_NS + minute * MINUTE_NS)
        self.server.append(b"".join(block.packed() for block in blocks_of(tenant, [batch])))

    def run_until(self, minute):
        while self._clock.now_ns < NOON_NS + minute * MINUTE_NS:
            for journal in self._folder.glob("*.journal"):
                os.utime(journal, ns=(self._clock.now_ns,) * 2)
            self._clock.now_ns += MINUTE_NS
            self.server.run_once()

    def is_missed(self, since, until):
        self._clock.now_ns = NOON_NS + 600 * MINUTE_NS
        query, answers = Query((), NOON_NS + since * MINUTE_NS, NOON_NS + until * MINUTE_NS), []
        for _ in ("segments", "Parquet"):
            sources = Sources([self.bucket], pytest.fail)
            sources.has_bucket = True
            answers.append(bool(Search(sources, query, pytest.fail).gaps))
            assert run_compact(self.bucket)[1] == []
        assert answers[0] == answers[1]
        return answers[0]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with simulated_clock(NOON_NS + 40 * MINUTE_NS) as clock:
        made = Node(tmp_path, clock)
        made.retain(40)
        yield made
        made.server.run_once(is_stopping=True)


@pytest.mark.parametrize(
    ("since", "until", "is_missed"),
    [(40, 57, False), (40, 59, True), (61, 62, True), (80, 85, True), (117, 130, True), (119, 130, False)],
)
def test_a_killed_server_is_named_for_an_hour(node, since, until, is_missed):
    node.run_until(58)
    assert node.is_missed(since, until) == is_missed


def test_a_server_that_had_a_late_record_and_then_stopped_is_not_named(node):
    node.run_until(50)
    node.retain(-30)
    node.run_until(55)
    node.server.run_once(is_stopping=True)
    assert not node.is_missed(90, 95)


def test_a_quiet_server_is_not_named_after_an_outage_of_the_bucket(node):
    node.run_until(45)
    node.bucket.is_down = True
    node.run_until(135)
    node.bucket.is_down = False
    node.run_until(140)
    assert not node.is_missed(45, 50)


@pytest.mark.parametrize(("then_stops", "is_missed"), [(True, False), (False, True)])
def test_a_failure_of_the_disk_is_not_taken_for_a_stop_or_for_a_kill(node, monkeypatch, then_stops, is_missed):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "create", no_space)
        node.run_until(42)
    node.run_until(50)
    node.server.run_once(then_stops)
    assert not node.is_missed(40, 49)
    assert node.is_missed(40, 55) == is_missed


def test_a_stop_says_so_if_it_cannot_finish_its_journal(node, monkeypatch):
    errors = []
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "writing", no_space)
        patch.setattr("sidecar.log.error", lambda message, **fields: errors.append(fields["cause"]))
        node.server._is_stopping = True
        node.server.start()
        node.server.stop(30)
    assert errors == ["the disk failed"]


def no_space(*_):
    raise OSError(28, "No space left on device")
