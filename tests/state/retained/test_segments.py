"""The folder of retained records: what it keeps, what it deletes, and what survives damage."""

import os
import random
import time
import tracemalloc

import pytest

from sidecar.offline.recall.search import Query, Search
from sidecar.offline.recall.sources import Sources
from sidecar.state.retained import segments
from sidecar.times import SECOND
from tests.support.recall import NOON, finish_all, retainer_in, store


def found(folder, **query):
    """The records that meet the query, and the problems."""
    problems = []
    search = Search(Sources(folder, None, problems.append), Query(**query), problems.append)
    chunks = [each.batch.records(each.mask) for each in search.found(lambda _: None)]
    return [number for chunk in chunks for number in chunk.read(())], problems


def numbered(start, stop, noise_bytes=0):
    return [{"n": n, "noise": random.Random(n).randbytes(noise_bytes)} for n in range(start, stop)]


def test_an_open_segment_cut_at_any_byte_gives_its_whole_commits_and_no_error(tmp_path):
    retainer, ends = retainer_in(tmp_path), []
    for at in range(0, 6, 2):
        store(retainer, numbered(at, at + 2))
        (path,) = tmp_path.glob("shop/*.open")
        ends.append(path.stat().st_size)
    data, (everything, _) = path.read_bytes(), found(tmp_path)
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert found(tmp_path) == (everything[: 2 * sum(end <= size for end in ends)], [])
    for tail in (bytes(5000), data[:30]):  # a power cut can leave zeros
        path.write_bytes(data + tail)
        segments.finish(path)
        assert found(tmp_path) == (everything, []) and len(everything) == 6
        next(tmp_path.glob("shop/*.zst")).unlink()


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
    retainer, opened, really_open = retainer_in(tmp_path), [], Sources.open
    for minute in range(20):
        store(retainer, numbered(0, 60), seconds=NOON + 60 * minute)
        finish_all(retainer)
    monkeypatch.setattr(Sources, "open", lambda self, segment: opened.append(segment) or really_open(self, segment))
    records, _ = found(tmp_path, since_ns=(NOON + 610) * SECOND, until_ns=(NOON + 649) * SECOND)
    assert len(records) == 40 and [segment.first for segment in opened] == ["20260302T121000Z"]


NAMES = ["shop", "Shop", "../shop", "/etc", ".", "..", "", "a/b", "a_b", "shop\0", "é", "x" * 300, "x" * 301, ".send-1"]


def test_no_tenant_name_reaches_outside_the_folder_or_into_anothers_records(tmp_path):
    retainer, names = retainer_in(root := tmp_path / "retained"), [*NAMES, segments.folder_name("Shop")]
    for number, name in enumerate(names):
        assert store(retainer, [{"n": number}], name)
    assert os.listdir(tmp_path) == ["retained"] and len(finish_all(retainer)) == len(os.listdir(root)) == len(names)
    for number, name in enumerate(names):
        assert found(root, tenants=(name,)) == ([b"\x81\xa1n" + bytes([number])], [])


def test_only_the_owner_can_read_the_folders_and_files(tmp_path):
    store(retainer := retainer_in(root := tmp_path / "a" / "retained"), numbered(0, 1))
    finish_all(retainer)
    store(retainer, numbered(1, 2))
    assert sorted(path.stat().st_mode & 0o777 for path in [root, *root.rglob("*")]) == [0o600, 0o600, 0o700, 0o700]


def test_a_quiet_tenants_chunks_share_a_file_and_no_file_stays_open(tmp_path):
    retainer, descriptors = retainer_in(tmp_path), len(os.listdir("/proc/self/fd"))
    for at in range(5):
        for tenant in range(20):
            store(retainer, numbered(at, at + 1), f"team{tenant}")
        retainer.maintenance.run_once()
    assert len(list(tmp_path.glob("*/*"))) == 20 and len(os.listdir("/proc/self/fd")) == descriptors


def test_a_flood_removes_its_own_oldest_segments_and_not_a_quiet_tenants(tmp_path):
    retainer = retainer_in(tmp_path, max_size=256 << 10)
    store(retainer, numbered(0, 10, 100), "quiet")
    for at in range(0, 5000, 100):
        store(retainer, numbered(at, at + 100, 200), "flood", NOON + at)
        retainer.maintenance.run_once()
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 256 << 10
    assert len(found(tmp_path, tenants=("quiet",))[0]) == 10
    left = len(found(tmp_path, tenants=("flood",))[0])
    assert left >= 500 and len(found(tmp_path, tenants=("flood",), since_ns=(NOON + 5000 - left) * SECOND)[0]) == left


def test_age_counts_from_when_a_record_was_stored(tmp_path):
    store(retainer := retainer_in(tmp_path, max_age_seconds=3600), numbered(0, 1))
    (old,) = finish_all(retainer)
    os.utime(old, (time.time() - 3601,) * 2)
    store(retainer, numbered(1, 3), seconds=0)
    (stranger := tmp_path / "shop" / "notes.txt").touch()
    os.utime(stranger, (0, 0))
    finish_all(retainer)
    assert not old.exists() and len(found(tmp_path)[0]) == 2 and stranger.exists()


def test_the_bucket_loses_its_segments_at_max_age(tmp_path, s3):
    for at in range(2):
        store(retainer := retainer_in(tmp_path / "retained", s3.url), numbered(at, at + 1))
        assert finish_all(retainer) == []
    old, new = s3.files.glob("shop/*")
    os.utime(old, (time.time() - 90_000,) * 2)
    retainer_in(tmp_path / "retained", s3.url).maintenance.run_once()
    assert list(s3.files.glob("shop/*")) == [new]


def test_a_shorter_max_age_reaches_the_bucket_without_waiting_for_the_longer_ones_next_listing(tmp_path, s3):
    store(retainer := retainer_in(tmp_path / "retained", s3.url), numbered(0, 1))
    finish_all(retainer)
    assert list(s3.files.glob("shop/*"))
    retainer.maintenance.max_age_ns = 1000
    retainer.maintenance.run_once()
    assert not list(s3.files.glob("shop/*"))


def test_a_query_does_not_remember_the_segments_that_it_does_not_need(tmp_path):
    (tmp_path / "shop").mkdir()
    for n in range(2000):
        (tmp_path / "shop" / f"20200101T000000Z_20200101T000100Z_20200101T000000Z-{n:016x}.zst").touch()
    tracemalloc.start()
    try:
        assert found(tmp_path, since_ns=NOON * SECOND) == ([], [])
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_a_query_gives_up_on_a_bucket_that_stops_answering_and_still_reads_the_folder(tmp_path, s3):
    retainer, problems = retainer_in(folder := tmp_path / "retained", s3.url), []
    for at in range(3):
        store(retainer, numbered(at, at + 1))
        finish_all(retainer)
    store(retainer, numbered(3, 4))
    search = Search(Sources(folder, s3.url, problems.append), Query(), problems.append)
    s3.stop()
    assert len(list(search.found(lambda _: None))) == 1
    assert len(problems) == 1 and "unreachable" in problems[0]


def test_two_processes_may_share_a_folder_and_finish_each_others_segments(tmp_path):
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
