"""The folder of retained records: what it keeps, what it deletes, and what survives damage."""

import os
import random
import shutil
import time
import tracemalloc

import pytest

from sidecar.offline.recall.query import Query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.sources import Sources, places_for
from sidecar.state.bucket import Bucket
from sidecar.state.retained import segments
from sidecar.state.retained.places import Folder
from sidecar.times import SECOND
from tests.manual.pages import ROOT
from tests.support.recall import NOON, batch_of, finish_all, recall, retainer_in, store
from tests.support.server import sidecar

FORMAT_1 = ROOT / "tests/data/retained-1"


def found(folder, **query):
    """The records that meet the query, and the problems."""
    problems = []
    search = Search(Sources(places_for(folder, None), problems.append), Query(**query), problems.append)
    chunks = [each.batch.records(each.mask) for each in search.found(lambda _: None)]
    return [number for chunk in chunks for number in chunk.read(())], problems


def numbered(start, stop, noise_bytes=0):
    return [{"n": n, "noise": random.Random(n).randbytes(noise_bytes)} for n in range(start, stop)]


def test_an_open_segment_cut_at_any_byte_gives_its_whole_commits_and_no_error(tmp_path):
    retainer, ends = retainer_in(tmp_path), []
    for at in range(0, 6, 2):
        store(retainer, numbered(at, at + 2))
        (path,) = tmp_path.glob("*.journal")
        ends.append(path.stat().st_size)
    data, (everything, _) = path.read_bytes(), found(tmp_path)
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert found(tmp_path) == (everything[: 2 * sum(end <= size for end in ends)], [])
    path.unlink()
    for tail in (bytes(5000), data[:30]):  # a power cut can leave zeros
        path.write_bytes(data + tail)
        (finished,) = finish_all(retainer_in(tmp_path))
        assert found(tmp_path) == (everything, []) and len(everything) == 6
        finished.unlink()


def test_any_changed_or_missing_byte_of_a_finished_segment_is_noticed_or_harmless(tmp_path):
    store(retainer := retainer_in(tmp_path), numbered(0, 5))
    (path,), (everything, _) = finish_all(retainer), found(tmp_path)
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            records, problems = found(tmp_path)
            assert records in ([], everything) and (problems or records)
            assert all(str(path) in problem for problem in problems)


def test_a_query_opens_only_the_segments_within_ten_seconds_of_its_times(tmp_path, monkeypatch):
    retainer, opened, really_open = retainer_in(tmp_path), [], Folder.open
    for minute in range(20):
        store(retainer, numbered(0, 60), seconds=NOON + 60 * minute)
        finish_all(retainer)
    monkeypatch.setattr(Folder, "open", lambda self, key, size: opened.append(key) or really_open(self, key, size))
    records, _ = found(tmp_path, since_ns=(NOON + 610) * SECOND, until_ns=(NOON + 649) * SECOND)
    assert len(records) == 40 and len(opened) == 1 and "/20260302T121000Z_" in opened[0]


NAMES = ["shop", "Shop", "../shop", "/etc", ".", "..", "", "a/b", "a_b", "shop\0", "é", "x" * 300, "x" * 301, "lock"]


def test_no_tenant_name_reaches_outside_the_folder_or_into_anothers_records(tmp_path):
    retainer, names = retainer_in(root := tmp_path / "retained"), [*NAMES, segments.folder_name("Shop")]
    for number, name in enumerate(names):
        assert store(retainer, [{"n": number}], name)
    assert os.listdir(tmp_path) == ["retained"] and len(finish_all(retainer)) == 1
    for number, name in enumerate(names):
        assert found(root, tenants=(name,)) == ([b"\x81\xa1n" + bytes([number])], [])


def test_only_the_owner_can_read_the_folders_and_files(tmp_path):
    store(retainer := retainer_in(root := tmp_path / "a" / "retained"), numbered(0, 1))
    finish_all(retainer)
    store(retainer, numbered(1, 2))
    assert sorted(path.stat().st_mode & 0o777 for path in [root, *root.rglob("*")]) == [0o600] * 2 + [0o700] * 3


def test_a_commit_costs_one_sync_whatever_the_number_of_tenants(tmp_path, monkeypatch):
    store(retainer := retainer_in(tmp_path), numbered(0, 1))
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    for tenant in range(600):
        retainer.add(f"team{tenant}", batch_of(numbered(0, 1), f"team{tenant}"), lambda _: None)
    retainer.commit()
    assert len(syncs) == 1 and len(found(tmp_path)[0]) == 601


def test_a_flood_removes_its_own_oldest_segments_and_not_a_quiet_tenants(tmp_path):
    retainer = retainer_in(tmp_path, max_size=256 << 10)
    store(retainer, numbered(0, 10, 100), "quiet")
    for at in range(0, 5000, 100):
        store(retainer, numbered(at, at + 100, 200), "flood", NOON + at)
        retainer.maintenance.run_once()
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) <= 256 << 10
    assert len(found(tmp_path, tenants=("quiet",))[0]) == 10
    left = len(found(tmp_path, tenants=("flood",))[0])
    assert left >= 500 and len(found(tmp_path, tenants=("flood",), since_ns=(NOON + 5000 - left) * SECOND)[0]) == left


def test_age_counts_from_when_a_record_was_stored(tmp_path):
    store(retainer := retainer_in(tmp_path, max_age_seconds=3600), numbered(0, 1))
    (old,) = finish_all(retainer)
    os.utime(old, (time.time() - 3601,) * 2)
    store(retainer, numbered(1, 3), seconds=0)
    (stranger := old.with_name("notes.txt")).touch()
    os.utime(stranger, (0, 0))
    finish_all(retainer)
    assert not old.exists() and len(found(tmp_path)[0]) == 2 and stranger.exists()


def test_the_bucket_loses_its_segments_at_max_age_in_either_format(tmp_path, s3):
    store(retainer := retainer_in(tmp_path / "retained", s3.url, max_age_seconds=3600), numbered(0, 1))
    assert finish_all(retainer) == []
    (new,) = s3.files.rglob("*.zst")
    shutil.copytree(FORMAT_1, s3.files, dirs_exist_ok=True)
    (hour := s3.files / "2026-03-02T12").mkdir()
    shutil.copy(new, hour)
    for old in {*s3.files.rglob("*.*")} - {new}:
        os.utime(old, (time.time() - 3700,) * 2)
    s3.reread()
    retainer.maintenance.expire_once()
    assert list(s3.files.rglob("*.*")) == [new]


def test_what_format_1_left_in_the_folder_is_uploaded_and_recalled(tmp_path, s3):
    shutil.copytree(FORMAT_1, root := tmp_path / "retained")
    for path in root.glob("*/*"):
        os.utime(path, (time.time() - 100,) * 2)
    finish_all(retainer_in(root, s3.url))
    assert not list(root.iterdir()) and len(recall("--dir", s3.url)) == 12


def test_a_query_follows_a_segment_that_moves_while_it_runs(tmp_path, s3):
    store(retainer := retainer_in(folder := tmp_path / "retained", s3.url), numbered(0, 3))
    problems = []
    search = Search(Sources(places_for(folder, s3.url), problems.append), Query(), problems.append)
    assert finish_all(retainer) == []
    assert [each.mask for each in search.found(lambda _: None)] == [b"\1\1\1"] and not problems


@pytest.mark.parametrize(
    ("has_stopped", "until", "is_missing"), [(False, 60, True), (False, -60, False), (True, 60, False)]
)
def test_recall_names_a_server_whose_uploads_broke_off(tmp_path, s3, has_stopped, until, is_missing):
    store(retainer := retainer_in(tmp_path / "retained"), numbered(0, 1), seconds=NOON - 100)
    (path,) = finish_all(retainer)
    times = {"first": "20260302T115820Z", "last": "20260302T115820Z", "closed": "20260302T120000Z"}
    segment = segments.Segment(id="node-7_0000abcd-1", **times, is_last=has_stopped)
    Bucket(s3.url).upload(path, segment.key_at(NOON * SECOND))
    done = sidecar("recall", "--dir", s3.url, "--count", "--until", str(NOON + until))
    assert (done.stdout, done.returncode) == (b"1\n", is_missing)
    assert (b"node-7 has uploaded nothing since 2026-03-02T12:00:00Z" in done.stderr) == is_missing


def test_a_query_does_not_remember_the_segments_that_it_does_not_need(tmp_path):
    (tmp_path / "shop").mkdir()
    for n in range(2000):
        (tmp_path / "shop" / f"20200101T000000Z_20200101T000100Z_20200101T000000Z-{n:016x}.zst").touch()
    tracemalloc.start()
    try:
        assert found(tmp_path, since_ns=NOON * SECOND) == ([], [])
        assert tracemalloc.get_traced_memory()[1] < 400_000
    finally:
        tracemalloc.stop()


def test_a_query_gives_up_on_a_bucket_that_stops_answering_and_still_reads_the_folder(tmp_path, s3):
    retainer, problems = retainer_in(folder := tmp_path / "retained", s3.url), []
    for at in range(3):
        store(retainer, numbered(at, at + 1))
        finish_all(retainer)
    store(retainer, numbered(3, 4))
    search = Search(Sources(places_for(folder, s3.url), problems.append), Query(), problems.append)
    s3.stop()
    assert len(list(search.found(lambda _: None))) == 1
    assert len(problems) == 1 and "unreachable" in problems[0]


def test_two_processes_may_share_a_folder(tmp_path):
    first, second = retainer_in(tmp_path), retainer_in(tmp_path)
    for at in range(0, 12, 2):
        assert store(first, numbered(at, at + 1)) and store(second, numbered(at + 1, at + 2))
        if at % 4:
            finish_all(second)
    records, problems = found(tmp_path)
    assert len(records) == len(set(records)) == 12 and not problems


@pytest.mark.parametrize("step", ["fsync", "pwrite"])
def test_a_write_that_fails_leaves_nothing_behind_and_the_next_one_works(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(30, "Read-only file system")

    assert store(retainer := retainer_in(tmp_path), numbered(0, 1))
    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        assert not store(retainer, numbered(1, 5)) and retainer.failing
    assert store(retainer, numbered(5, 6)) and not retainer.failing
    assert len(found(tmp_path)[0]) == 2 and retainer.pending_bytes == 0
