"""The steps of a run: what it deletes, what it keeps, and what a kill or a second run does."""

import itertools
import json
import os
import random
import tempfile
import time

import duckdb
import pytest

from sidecar.chunk import Record, pack
from sidecar.compact import lock, partitions, sorter
from sidecar.state.bucket import Bucket, BucketError
from sidecar.state.retained import expiry, parquet
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.places import Folder
from sidecar.state.retained.segments import HOUR_NS
from sidecar.times import LATEST_NS, SECOND
from tests.support.compact import NOON_NS, batch_of, logs, run_compact, upload
from tests.support.server import sidecar


@pytest.fixture
def place(tmp_path):
    return Folder(tmp_path)


def lines(*texts, **options):
    return batch_of([{"log": text} for text in texts], **options)


def by_sql(root):
    if not list(root.rglob("*.parquet")):
        return []
    return [
        text for (text,) in duckdb.sql(f"SELECT text FROM '{root}/tenant=*/*/*/*.parquet' ORDER BY text").fetchall()
    ]


def test_records_go_to_their_own_hours_in_order_of_time(place, monkeypatch):
    monkeypatch.setattr(sorter, "HELD_BYTES", 50_000)
    monkeypatch.setattr(sorter, "_SLICE_BYTES", 2000)
    monkeypatch.setattr(partitions, "_FILE_BYTES", 8000)
    times = random.Random(0).sample(range(NOON_NS - HOUR_NS, NOON_NS + HOUR_NS, 10**6), 2000)
    for start in range(0, 2000, 100):
        upload(place, batch_of([Record(pack({"log": each}), each) for each in times[start : start + 100]]))
    upload(place)  # a heartbeat
    assert run_compact(place)[1] == []
    assert logs(place) == sorted(times)
    assert place.folders() == ["_compacted/", "tenant=shop/"]
    files = f"{place.root}/tenant=*/*/*/*.parquet"
    query = f"SELECT DISTINCT date::TEXT, hour::INT, epoch_us(time) // 3600000000 % 24 FROM '{files}'"
    assert sorted(duckdb.sql(query).fetchall()) == [("2026-03-02", 11, 11), ("2026-03-02", 12, 12)]
    [manifest] = [json.loads(path.read_bytes()) for path in place.root.glob("_compacted/2026-03-02T12-*.json")]
    assert sorted(manifest["files"]) == [each.key for each in place.objects("tenant=shop/")]
    assert len(manifest["files"]) > 2
    assert manifest["servers"] == {"node-a_0000000a": ["20260302T120000Z", False]}
    expiry.expire(place, NOON_NS + 30 * HOUR_NS, 24 * HOUR_NS)
    assert place.folders() == []


@pytest.mark.parametrize("between", [lambda place: None, run_compact], ids=["one run", "two runs"])
def test_the_copies_that_retries_made_are_left_out(place, between):
    upload(place, lines("a", "b", chunk_key=b"one"), lines("same", "same"), number=1)
    upload(place, lines("a", "b", "c", chunk_key=b"one"), server="node-b_0000000b")
    upload(place, lines("other tenant", chunk_key=b"one", tenant="bank"))
    between(place)
    upload(place, lines("a", "b", chunk_key=b"one"), lines("same", "same"), number=1, at_ns=NOON_NS + HOUR_NS)
    upload(place, lines("a", "b", "c", "d", chunk_key=b"one"), at_ns=NOON_NS + 2 * HOUR_NS)
    assert run_compact(place)[1] == []
    assert by_sql(place.root) == sorted(logs(place)) == ["a", "b", "c", "d", "other tenant", "same", "same"]
    assert not list(place.root.glob("20*"))


def test_a_longer_event_from_a_later_try_is_kept(place):
    for text in ("error", "error\n at main", "error", "error\n at main"):
        upload(place, lines(text, chunk_key=b"one"))
    run_compact(place)
    assert by_sql(place.root) == ["error", "error\n at main"]


class Killed(BaseException):
    pass


class Mortal(Folder):
    """It dies after some changes."""

    def __init__(self, root, changes):
        super().__init__(root)
        self._left = changes

    def upload(self, path, key):
        self._change()
        super().upload(path, key)

    def delete(self, keys):
        for key in keys:
            self._change()
            super().delete([key])

    def _change(self):
        if not self._left:
            raise Killed
        self._left -= 1


@pytest.mark.parametrize("late", [[], ["late"]], ids=["same segments", "one more segment"])
def test_a_kill_at_any_step_loses_and_doubles_nothing(tmp_path, late):
    for changes in itertools.count():
        place = Folder(tmp_path / str(changes))
        upload(place, lines("a"), lines("b", tenant="bank"))
        upload(place, lines("c"))
        expected = ["a", "b", "c"]
        try:
            run_compact(Mortal(place.root, changes))
            break
        except Killed:
            assert sorted(logs(place)) == expected
        if late:
            upload(place, lines(*late))
            expected += late
        for later_changes in itertools.count():  # each run gets a little further than the last
            try:
                assert run_compact(Mortal(place.root, later_changes))[1] == []
                break
            except Killed:
                assert sorted(logs(place)) == expected
                assert len(set(texts := by_sql(place.root))) == len(texts)
        assert by_sql(place.root) == sorted(logs(place)) == expected
        assert not list(place.root.glob("20*"))
    assert changes == 6


def test_a_damaged_segment_is_named_and_kept(place):
    upload(place, lines("sound"))
    path = place.root / (key := upload(place, lines("before the damage"), lines("in it", tenant="bank")))
    data = path.read_bytes()
    at = data.rindex(b"\x28\xb5\x2f\xfd") + 30  # in the last zstd frame
    path.write_bytes(damaged := data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for _ in range(2):
        done = sidecar("compact", "--dir", place.root)
        assert done.returncode == 1 and f"{key} has a damaged block" in done.stderr.decode()
        assert by_sql(place.root) == ["sound"] and path.read_bytes() == damaged


@pytest.mark.parametrize("fault", ["the store", "the conversion"])
def test_nothing_is_deleted_unless_the_stored_file_has_the_records(place, monkeypatch, fault):
    key = upload(place, lines("a"))
    store, rows_of = place.upload, sorter.rows_of

    def cutting(path, key):
        os.truncate(path, path.stat().st_size - key.endswith(".parquet"))
        store(path, key)

    if fault == "the store":
        monkeypatch.setattr(place, "upload", cutting)
    else:
        monkeypatch.setattr(sorter, "rows_of", lambda *given: [(r._replace(text="b"), d) for r, d in rows_of(*given)])
    [complaint] = run_compact(place)[1]
    assert "cannot compact 2026-03-02T12" in complaint and ".parquet" in complaint
    assert (place.root / key).exists() and logs(place) == ["a"] and by_sql(place.root) == []


def test_damage_to_a_file_or_a_manifest_is_reported(place):
    upload(place, lines(*map(str, range(50))))
    run_compact(place)
    [path], [manifest] = place.root.rglob("*.parquet"), place.root.rglob("*.json")
    data = path.read_bytes()
    for damaged in (data[:100], b"", data[:40] + bytes(200) + data[240:]):
        path.write_bytes(damaged)
        with pytest.raises(Unreadable):
            logs(place)
    manifest.write_text("{")
    assert parquet.files(place, bool, 0, LATEST_NS).damaged == [f"_compacted/{manifest.name}"]
    key = upload(place, lines("more"))
    assert f"{manifest.name} is damaged" in run_compact(place)[1][0] and (place.root / key).exists()


def test_a_second_run_keeps_out_of_a_folder(place):
    key = upload(place, lines("a"))
    with lock.exclusive(place, place.root):
        done = sidecar("compact", "--dir", place.root)
    assert done.returncode == 0 and b"another run" in done.stdout and (place.root / key).exists()


def test_a_second_run_keeps_out_of_a_bucket_until_the_lease_is_old(s3, tmp_path):
    bucket = Bucket(s3.url)
    key = upload(bucket, lines("a"))
    with lock.exclusive(bucket, tmp_path):
        assert "another run" in run_compact(bucket)[0][0] and (s3.files / key).exists()
        [lease] = (s3.files / lock.LEASES).iterdir()
        os.utime(lease, (time.time() - 700,) * 2)
        s3.reread()
        assert run_compact(bucket)[1] == []
    assert logs(bucket) == by_sql(s3.files) == ["a"] and not list(bucket.objects(lock.LEASES))


def test_a_file_that_expires_or_a_bucket_that_fails_during_a_read_is_not_called_damaged(s3):
    bucket = Bucket(s3.url)
    upload(bucket, lines("a"))
    run_compact(bucket)
    [file] = parquet.files(bucket, bool, 0, LATEST_NS).files
    bucket.delete([file.key])
    with pytest.raises(FileNotFoundError):
        list(parquet.batches(bucket, file))
    s3.stop()
    with pytest.raises(BucketError):
        list(parquet.batches(bucket, file))


def test_a_run_that_has_lost_its_lease_changes_nothing(s3, monkeypatch):
    bucket = Bucket(s3.url)
    key = upload(bucket, lines("a"))
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0)
    assert "lease" in run_compact(bucket)[1][0]
    assert [each.key for each in bucket.objects()] == [key]


def test_it_deletes_the_temporary_files_of_a_killed_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "sidecar-compact-killed").mkdir()
    (tmp_path / f"sidecar-compact-killed-at-its-end{lock.LOCK}").touch()
    with lock.scratch_folder() as first, lock.scratch_folder() as second:
        assert set(filter(os.path.isdir, tmp_path.iterdir())) == {first, second}
    assert not list(tmp_path.iterdir())


def test_the_current_hour_waits_unless_all_is_given(tmp_path):
    (tmp_path / "sidecar.yaml").write_text("retain: {dir: retained}\ntenants: {default: {rules: []}}\n")
    place, now_ns = Folder(tmp_path / "retained"), time.time_ns()
    upload(place, lines("a", at_ns=now_ns - SECOND), at_ns=now_ns)
    assert b"no segments from a finished hour" in sidecar("compact", "-c", "sidecar.yaml", cwd=tmp_path).stdout
    assert b"records 1," in sidecar("compact", "-c", "sidecar.yaml", "--all", cwd=tmp_path).stdout
    assert by_sql(place.root) == ["a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give -c or --dir"), (["--dir", "absent"], "there is no folder"), (["--dir", "gs://logs"], "s3://bucket")],
)
def test_a_wrong_place_gets_a_clear_error(arguments, message):
    done = sidecar("compact", *arguments)
    assert done.returncode and message in done.stderr.decode()
