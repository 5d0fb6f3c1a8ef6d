"""Flags, reports and processes."""

import json
import os
import pty
import signal
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from sidecar.archive.commit.paths import current_path
from sidecar.archive.find import find_folders
from sidecar.archive.options import Options
from sidecar.archive.rewrite import staging
from sidecar.archive.workers import process_all
from tests.archive.archives import (
    CHANNEL,
    LOGS,
    SECOND,
    after,
    fingerprint,
    invoke,
    names_in,
    rows_in,
    run,
    start,
    write_lines,
    write_replayed,
    write_samples,
)
from tests.support.server import sidecar


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--dryrun"], "No such option"),
        (["--rotate-secs", "-1"], "--rotate-secs"),
        (["--rotate-secs", "9999999999999"], "--rotate-secs"),
        (["--jobs", "0"], "--jobs"),
        (["--shard", "4/4"], "from 0 to N-1"),
        (["--shard", "$(JOB_COMPLETION_INDEX)/4"], "from 0 to N-1"),
        (["--fields", "id"], "need --glob"),
        (["--glob", "*"], "needs one --time-field"),
        (["--glob", "../*", "--time-field", "ts"], "stay inside"),
        (["--glob", "/*", "--time-field", "ts"], "stay inside"),
        ([*LOGS, "--fields", "a..b"], '"a..b" is not a path'),
        ([*LOGS, "--fields", "$TAG"], "the tag is not a field"),
        ([*LOGS, "--fields", ""], '"" is not a path'),
    ],
)
def test_a_bad_flag_is_an_error_and_nothing_is_rewritten(tmp_path, channel, flags, complaint):
    write_replayed(channel)
    before = fingerprint(tmp_path)
    result = invoke(tmp_path, *flags)
    assert result.exit_code == 2 and complaint in result.stderr
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(
    ("root", "flags", "complaint"),
    [
        ("absent", (), "is not a folder"),
        ("x" * 250, (), "is not a folder"),
        ("asset001", (), "has no asset<NNN>"),
        (".", ("--glob", "*.csv", "--time-field", "ts"), "matches *.csv"),
    ],
)
def test_finding_nothing_to_work_on_is_an_error(tmp_path, channel, root, flags, complaint):
    write_replayed(channel)
    result = invoke(tmp_path / root, *flags)
    assert result.exit_code == 1 and complaint in result.output


def test_the_root_of_the_file_system_can_be_the_root_of_an_archive():
    assert current_path(Path("/")) == Path("/")


def test_without_the_extra_help_works_and_a_run_says_what_to_install(tmp_path):
    hide = "import runpy, sys; sys.modules.update(pyarrow=None, numpy=None); runpy.run_module('sidecar')"
    helped, tried = (start("-c", hide, "archive", argument) for argument in ("--help", tmp_path))
    assert "--shard I/N" in helped.communicate()[0]
    assert (
        tried.communicate()[1] == "Error: this command needs the archive extra: pip install 'dedup-sidecar[archive]'\n"
    )
    assert tried.returncode == 1


def test_the_summary_has_a_table_the_reasons_and_the_totals(tmp_path, channel):
    for name in ("ch01", "ch02", "ch04", "ch05"):
        write_replayed(channel.with_name(name))
    write_samples(channel.with_name("ch03"), 1, [(1, 1), (1, 2)])
    (channel.with_name("ch04") / "part-3.parquet.inprogress").touch()
    (channel.with_name("ch05") / "part-3.parquet").touch()
    result = invoke(tmp_path)
    assert (result.exit_code, result.stderr) == (1, "")
    starts = [
        "folder files rows conflicts size",
        f"{CHANNEL} 2 -> 2 60 -> 30 0 ",
        "asset001/2024-01-02/ch02 2 -> 2 60 -> 30 0 ",
        "total 4 -> 4 120 -> 60 0 ",
        "",
        "clean asset001/2024-01-02/ch03: no duplicates",
        "skipped asset001/2024-01-02/ch04: unfinished: part-3.parquet.inprogress",
        "failed asset001/2024-01-02/ch05: part-3.parquet: ",
        "Folders: 2 rewritten, 1 clean, 0 recent, 1 skipped, 1 failed.",
        "Duplicates removed: 60. Conflicts kept: 1.",
    ]
    for line, expected in zip(result.stdout.splitlines(), starts, strict=True):
        assert " ".join(line.split()).startswith(expected)
    totals = json.loads(invoke(tmp_path, "--json").stdout)["totals"]
    assert (totals["clean"], totals["skipped"], totals["failed"], totals["rows_after"]) == (3, 1, 1, 62)


def test_file_names_stay_text(tmp_path):
    name = os.fsdecode(b"[red]:smile:\x1b[2J\n\xff")
    write_lines(tmp_path / f"a{name}" / f"{name}.jsonl", [{"ts": 1700000000}] * 2)
    write_lines(tmp_path / "b" / f"{name}.jsonl", ["?"])
    write_replayed(tmp_path / "c")
    (tmp_path / "c/part-0001.parquet").rename(tmp_path / f"c/{name}.parquet")
    output = invoke(tmp_path, *LOGS).stdout
    assert output.count(r"[red]:smile:\x1b[2J\n\udcff") == 3 and "\x1b" not in output
    assert run(tmp_path, *LOGS)[f"a{name}"]["status"] == "clean"


def test_a_terminal_shows_a_progress_bar_apart_from_the_json(tmp_path, channel):
    write_replayed(channel)
    terminal, far_end = pty.openpty()
    command = start("-m", "sidecar", "archive", tmp_path, "--json", stderr=far_end, env=os.environ | {"TERM": "xterm"})
    os.close(far_end)
    shown = b""
    with suppress(OSError), open(terminal, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            shown += data
    assert b"1/1 folders" in shown
    assert json.loads(command.communicate()[0])["totals"]["rewritten"] == 1


def test_shards_take_each_folder_exactly_once(tmp_path, channel):
    for number in range(16):
        write_replayed(channel.with_name(f"ch{number:02}"))
    shares = [run(tmp_path, "--shard", f"{index}/3") for index in range(3)]
    assert all(shares)
    assert sorted(name[-4:] for share in shares for name in share) == names_in(channel.parent)
    assert {report["status"] for share in shares for report in share.values()} == {"rewritten"}
    write_replayed(tmp_path / "asset000/2024-01-01/ch00")
    assert all(share.keys() <= run(tmp_path, "--shard", f"{index}/3").keys() for index, share in enumerate(shares))


def test_jobs_give_the_same_report_as_one(tmp_path, channel, real_workers):
    for number in range(5):
        rows = write_replayed(channel.with_name(f"ch{number:02}"))
    (channel / "part-9.parquet").touch()
    expected = run(tmp_path, "--dry-run")
    assert list(run(tmp_path, "--jobs", "2").items()) == list(expected.items())
    assert rows_in(channel.with_name("ch04")) == rows


def write_slow(folder):
    """With windows of a second, a rewrite that is still under way long after its first progress report."""
    return write_samples(folder, 1, [(second * SECOND, 0) for second in range(5000)])


def worker_in(folder):
    lock = f"{folder}.dedupe-lock"
    return next(child for child in psutil.Process().children() if lock in [file.path for file in child.open_files()])


def test_a_killed_worker_fails_only_its_folder(tmp_path, channel):
    write_slow(channel)
    for name in ("ch02", "ch03"):
        write_replayed(channel.with_name(name))
    options, killed = Options(tmp_path, rotate_secs=1), []

    def kill_once(progress):
        if progress.folder == CHANNEL and not killed:
            killed.append(worker_in(channel).kill())

    outcomes = {outcome.folder: outcome for outcome in process_all(find_folders(options), options, 2, kill_once)}
    assert outcomes.pop(CHANNEL).reason.startswith("its worker died of signal 9 (Killed) after opening ")
    assert [outcome.status for outcome in outcomes.values()] == ["rewritten"] * 2


def test_stopping_a_run_stops_its_workers_and_clears_their_staging(tmp_path, channel):
    for name in ("ch01", "ch02"):
        write_slow(channel.with_name(name))
    options, before, workers = Options(tmp_path, rotate_secs=1), fingerprint(tmp_path), []

    def stop(progress):
        if (tmp_path / f"{progress.folder}.dedupe-tmp").exists():
            workers.append(worker_in(tmp_path / progress.folder))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), closing(process_all(find_folders(options), options, 2, stop)) as outcomes:
        next(outcomes)
    assert not workers[0].is_running()
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_a_report_and_no_litter(tmp_path, channel, monkeypatch, signal_number):
    write_samples(channel.with_name("ch00"), 1, [(1, 1)])
    write_replayed(channel)
    before, handler = fingerprint(tmp_path), signal.getsignal(signal_number)
    after(monkeypatch, staging, "_write", lambda *_: signal.raise_signal(signal_number))
    result = invoke(tmp_path)
    assert result.exit_code == 130
    assert "1 clean" in result.stdout and "Folders left for the next run: 1." in result.stdout
    assert fingerprint(tmp_path) == before
    assert signal.getsignal(signal_number) == handler


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "日").mkdir()
    (tmp_path / "日/a.jsonl").write_text('{"ts": 1700000000}\n' * 2)
    done = sidecar("archive", tmp_path, *LOGS, "--dry-run", env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, b"\\u65e5" in done.stdout) == (0, True)
