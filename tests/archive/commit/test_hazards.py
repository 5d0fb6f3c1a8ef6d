"""Bad files, bad disks, and others at work in the same tree."""

import errno
import json
import os
import random
import resource
import stat
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidecar.archive import folder as folder_module
from sidecar.archive.commit.lock import locked
from sidecar.archive.rewrite import staging
from tests.archive.archives import (
    CHANNEL,
    LOGS,
    SCHEMA,
    after,
    fingerprint,
    names_in,
    refusal,
    rows_in,
    run,
    run_one,
    start,
    write_replayed,
    write_samples,
)

LATE = (1, 99)


def test_a_dry_run_reports_the_same_and_touches_nothing(tmp_path, channel, tmp_path_factory, monkeypatch):
    write_replayed(channel)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    for path in tmp_path.rglob("*"):
        os.utime(path, ns=(1, 1))
    before = fingerprint(tmp_path)
    report = run(tmp_path, "--dry-run")
    assert fingerprint(tmp_path) == before
    assert {path.stat().st_mtime_ns for path in before} == {1}
    assert names_in(scratch) == []
    assert report == run(tmp_path)


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_a_locked_folder_is_left_to_its_run(tmp_path, channel, flags):
    write_replayed(channel)
    write_samples(channel.with_name("ch01.dedupe-tmp"), 1, [LATE])
    with locked(channel):
        assert refusal(tmp_path, *flags, expect="skipped") == "another run is working on it"
    assert run_one(tmp_path, *flags)["interrupted_before"]


def test_the_lock_is_held_across_both_renames(tmp_path, channel, monkeypatch):
    rows = write_replayed(channel)
    rivals = []
    after(monkeypatch, os, "rename", lambda *_: rivals.append(refusal(tmp_path, expect="skipped")))
    run_one(tmp_path)
    assert rivals == ["another run is working on it"] * 2
    assert rows_in(channel) == rows


@pytest.mark.parametrize(
    ("meddle", "reason", "rows_left"),
    [
        (lambda folder: write_samples(folder, 3, [LATE]), "part-0003.parquet appeared", 61),
        (lambda folder: write_samples(folder, 2, [LATE]), "part-0002.parquet changed", 31),
        (lambda folder: (folder / "part-0002.parquet").unlink(), "part-0002.parquet vanished", 30),
    ],
)
def test_a_change_during_the_run_stops_the_swap(tmp_path, channel, monkeypatch, meddle, reason, rows_left):
    write_replayed(channel)
    after(monkeypatch, folder_module, "verify", lambda *_: meddle(channel))
    assert run_one(tmp_path, expect="failed")["reason"].startswith(reason)
    assert len(rows_in(channel)) == rows_left
    assert names_in(channel.parent) == ["ch01"]


@pytest.mark.parametrize(
    ("renamed", "lands_in", "status"),
    [
        ("ch01", "ch01.dedupe-old", "failed"),
        ("ch01", "ch01", "failed"),
        ("ch01.dedupe-tmp", "ch01.dedupe-old", "rewritten"),
    ],
)
def test_a_file_that_lands_amid_the_renames_is_kept(tmp_path, channel, monkeypatch, renamed, lands_in, status):
    rows = write_replayed(channel)

    def land(source, _target):
        if os.path.basename(source) == renamed:
            write_samples(channel.with_name(lands_in), 7, [LATE])

    after(monkeypatch, os, "rename", land)
    run_one(tmp_path, expect=status)
    assert set(rows_in(channel)) == {*rows, LATE}
    assert names_in(channel.parent) == ["ch01"]


def with_schema(*fields):
    return lambda path: pq.write_table(pa.schema(fields).empty_table(), path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "size is 0 bytes"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "magic bytes"),
        (lambda path: path.write_bytes(b"PAR1" + bytes(100) + path.read_bytes()[104:]), "page header"),
        (with_schema(SCHEMA[1], SCHEMA[0]), "unexpected schema (value: required double, timestamp_unix_ns"),
        (with_schema(SCHEMA[0], SCHEMA[1].with_nullable(True)), "value: optional double); expected"),
        (with_schema(SCHEMA[0].with_type(pa.timestamp("ns")), SCHEMA[1]), "required timestamp[ns]"),
        (with_schema(*SCHEMA, pa.field("unit", pa.string())), "unit: optional string"),
    ],
)
def test_a_bad_file_fails_its_folder_and_the_run_goes_on(tmp_path, channel, spoil, cause):
    write_replayed(channel)
    rows = write_replayed(channel.with_name("ch02"))
    spoil(channel / "part-0002.parquet")
    before = fingerprint(channel)
    bad, good = run(tmp_path).values()
    assert (bad["status"], good["status"]) == ("failed", "rewritten")
    assert bad["reason"].startswith("part-0002.parquet: ") and cause in bad["reason"]
    assert fingerprint(channel) == before
    assert rows_in(channel.with_name("ch02")) == rows
    assert names_in(channel.parent) == ["ch01", "ch02"]


@pytest.mark.parametrize("as_logs", [False, True])
def test_no_damaged_byte_ends_the_run(tmp_path, channel, as_logs):
    seeded = random.Random(6)
    path = write_samples(channel, 1, [(time, time) for time in range(9)] * 2)
    if as_logs:
        pq.write_table(pa.table({"ts": [1700000000] * 2, "tags": [["a"], ["a"]], "text": ["b", "b"]}), path)
    data = path.read_bytes()
    for number in range(80):
        damaged = bytearray(data)
        damaged[seeded.randrange(len(data))] = seeded.randrange(256)
        channel.with_name(f"ch{number + 2}").mkdir()
        (channel.with_name(f"ch{number + 2}") / path.name).write_bytes(damaged)
    reports = run(channel.parent, *LOGS) if as_logs else run(tmp_path)
    reasons = [report["reason"] for report in reports.values() if report["status"] == "failed"]
    assert len(reports) == 81 and len(reasons) > 10
    assert [reason for reason in reasons if "part-0001.parquet: " not in reason] == []


def test_a_footer_that_aborts_pyarrow_fails_only_its_folder(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"ts": [1700000000] * 2}), tmp_path / name / "x.parquet", compression="snappy")
    path = tmp_path / "a/x.parquet"
    path.write_bytes(path.read_bytes().replace(b"\x02ts\x15\x02", b"\x02ts\x15\x40"))  # the column's codec
    before = fingerprint(path.parent)
    command = start("-m", "sidecar", "archive", tmp_path, *LOGS, "--json", preexec_fn=no_core_dump)
    bad, good = json.loads(command.communicate()[0])["folders"]
    assert (command.returncode, bad["status"], good["status"]) == (1, "failed", "rewritten")
    assert "x.parquet" in bad["reason"]
    assert fingerprint(path.parent) == before


def no_core_dump():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def test_a_write_that_the_system_refuses_fails_only_its_folder(tmp_path, channel):
    write_samples(channel, 1, [(time, time**5) for time in range(5000)] * 2)
    rows = write_replayed(channel.with_name("ch02"))
    before = fingerprint(channel)
    limit = "import resource, runpy; resource.setrlimit({}, (4096, 4096)); runpy.run_module('sidecar')"
    command = start("-B", "-c", limit.format(resource.RLIMIT_FSIZE), "archive", tmp_path)
    output, errors = command.communicate()
    assert (command.returncode, errors) == (1, "")
    assert f"failed {CHANNEL}: new file part-0001.parquet: File too large" in output
    assert fingerprint(channel) == before
    assert rows_in(channel.with_name("ch02")) == rows
    assert names_in(channel.parent) == ["ch01", "ch02"]


@pytest.mark.parametrize(
    ("call", "fails_at", "subject"),
    [
        ("mkdir", 1, "ch01.dedupe-tmp"),
        ("fsync", 2, "new file part-0002.parquet"),
        ("fsync", 3, "ch01.dedupe-tmp"),
        ("fsync", 4, "ch01.dedupe-journal"),
        ("rename", 1, "renaming ch01"),
        ("rename", 2, "renaming ch01.dedupe-tmp"),
    ],
)
def test_a_full_disk_leaves_the_folder_untouched(tmp_path, channel, monkeypatch, call, fails_at, subject):
    write_replayed(channel)
    original, calls = getattr(os, call), []

    def filling(*arguments):
        calls.append(arguments)
        if len(calls) == fails_at:
            raise OSError(errno.ENOSPC, "full")
        return original(*arguments)

    monkeypatch.setattr(os, call, filling)
    assert refusal(tmp_path) == f"{subject}: No space left on device"


def test_a_folder_that_cannot_be_listed_is_a_failure(tmp_path, channel, monkeypatch):
    write_replayed(channel)
    scandir = os.scandir

    def guarded(path):
        if path == channel.parent:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert run_one(tmp_path, expect="failed")["reason"] == "cannot be listed: Permission denied"


def test_running_out_of_memory_fails_only_the_folder(tmp_path, channel, monkeypatch):
    write_replayed(channel)
    after(monkeypatch, staging, "_write", lambda *_: bytearray(1 << 62))
    assert "out of memory" in refusal(tmp_path)


def test_owner_and_mode_are_kept(tmp_path, channel):
    write_replayed(channel)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path, mode in [(channel, 0o2770), *((path, 0o640) for path in channel.iterdir())]:
        os.chown(path, *owner)
        path.chmod(mode)
    run_one(tmp_path)
    found = [path.stat() for path in (channel, *channel.iterdir())]
    assert [stat.S_IMODE(info.st_mode) for info in found] == [0o2770, 0o640, 0o640]
    assert {(info.st_uid, info.st_gid) for info in found} == {owner}
