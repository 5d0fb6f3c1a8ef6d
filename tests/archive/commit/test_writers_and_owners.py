"""A rewrite loses nothing that is still being written, and gives no file another owner."""

import os

import pytest

from sidecar.archive.commit import swap, writers
from tests.archive.archives import LOGS, after, lines_in, read_lines, refusal, run_one, write_lines

RECORD = {"ts": 1_700_000_000}
LAYOUTS = pytest.mark.parametrize("flags", [LOGS, (*LOGS, "--keep-layout")], ids=["windows", "keep layout"])
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def log(tmp_path):
    write_lines(tmp_path / "app/app.log", [RECORD] * 2)
    return tmp_path / "app/app.log"


@pytest.fixture
def leases(log):
    if writers._is_open_for_writing(log, writers._local_mounts()) is None:
        pytest.skip("this file system cannot tell whether a file is open")


@LAYOUTS
def test_a_log_that_is_open_waits_however_long_it_has_been_silent(tmp_path, log, leases, flags):
    os.utime(log, (0, 0))
    with log.open("a") as service:
        assert refusal(tmp_path, *flags, expect="recent") == "app.log is open for writing"
        assert refusal(tmp_path, *flags, "--dry-run", expect="recent")
        service.write('{"ts": 1700000001}\n')
    with log.open():  # a reader is no obstacle
        assert run_one(tmp_path, *flags)["duplicates"] == 1
    assert len(lines_in(log.parent)) == 2


def test_an_empty_log_that_is_open_is_not_merged_away(tmp_path, log, leases):
    with log.with_name("new.log").open("a"):
        assert refusal(tmp_path, *LOGS, expect="recent") == "new.log is open for writing"


@LAYOUTS
def test_a_log_that_is_opened_during_the_rewrite_keeps_what_is_written_later(tmp_path, log, leases, monkeypatch, flags):
    opened = []
    after(monkeypatch, swap, "_copy_access", lambda *_: opened.append(log.open("a")))
    refusal(tmp_path, *flags, expect="recent")
    with opened[0] as service:
        service.write("later\n")
    assert read_lines(log)[2:] == ["later"]


@pytest.mark.parametrize("name", ["app.log", "app.log.gz"])
def test_where_nothing_can_tell_a_log_must_be_old_and_compressed(tmp_path, monkeypatch, name):
    write_lines(log := tmp_path / "app" / name, [RECORD] * 2)
    monkeypatch.setattr(writers, "_LOCAL_FILE_SYSTEMS", {"rootfs", "proc"})
    assert "may still be open" in refusal(tmp_path, *LOGS, expect="recent")
    os.utime(log, (0, 0))
    flags = ["--assume-closed"] * (name == "app.log")
    assert not flags or "--assume-closed" in refusal(tmp_path, *LOGS, expect="skipped")
    assert run_one(tmp_path, *LOGS, *flags)["duplicates"] == 1


@needs_root
@LAYOUTS
@pytest.mark.parametrize("owner", [(0, 5678), (1234, 0)])
def test_a_folder_fails_if_its_files_would_get_another_owner_or_group(tmp_path, log, monkeypatch, flags, owner):
    def refuse(*_):
        raise PermissionError

    os.chown(log, *owner)
    monkeypatch.setattr(os, "chown", refuse)
    assert "user {} and group {}".format(*owner) in refusal(tmp_path, *flags)


@needs_root
def test_files_of_different_groups_are_not_merged(tmp_path, log):
    write_lines(log.with_name("b.log"), [RECORD])
    os.chown(log, 0, 5678)
    assert "differ in their owner or group" in refusal(tmp_path, *LOGS, expect="skipped")
    run_one(tmp_path, *LOGS, "--keep-layout")
    assert [path.stat().st_gid for path in sorted(log.parent.iterdir())] == [5678, os.getegid()]
