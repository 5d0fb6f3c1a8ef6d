"""A run can die at any moment."""

import json
import os

import pytest

from sidecar.archive.commit import swap
from tests.archive.archives import (
    CHANNEL,
    IDENTITY,
    LINEAR,
    LOGS,
    WINDOW,
    bits,
    fingerprint,
    invoke,
    lines_in,
    names_in,
    read_lines,
    refusal,
    rows_in,
    run,
    run_one,
    samples_in,
    start,
    write_lines,
    write_replayed,
    write_samples,
)

LATE = (1, bits(99.0))


def kill_at_every_step(tmp_path, *flags):
    """The trees that the kills of a run over `tmp_path/template` leave, and the steps of a whole run."""
    killer = start("-m", "tests.archive.killer", tmp_path / "template", tmp_path, *flags)
    output, errors = killer.communicate()
    assert killer.returncode == 0, errors
    steps = json.loads(output)
    return [tmp_path / str(number) for number in range(len(steps) + 1)], steps


def current(folder):
    """Outside the moment between the two renames, it is the folder itself that must be whole."""
    return folder if folder.exists() else folder.with_name(folder.name + ".dedupe-old")


def test_a_kill_at_any_step_loses_no_row_and_a_rerun_finishes(tmp_path):
    rows = write_replayed(tmp_path / "template" / CHANNEL)
    write_samples(tmp_path / "template" / CHANNEL, 3, [rows[0], LATE], IDENTITY)
    trees, steps = kill_at_every_step(tmp_path)

    assert [step for step in steps if step.split()[0] in ("fsync", "rename", "remove", "rmdir")] == [
        *(f"fsync part-000{number}.parquet" for number in (1, 2, 3)),
        "fsync ch01.dedupe-tmp",
        "fsync ch01.dedupe-journal",
        "rename ch01",
        "rename ch01.dedupe-tmp",
        "fsync 2024-01-02",
        *(f"remove part-000{number}.parquet" for number in (1, 2, 3)),
        "fsync ch01",
        "rmdir ch01.dedupe-old",
        "fsync 2024-01-02",
        "remove ch01.dedupe-journal",
        "remove ch01.dedupe-lock",
    ]
    assert sum(not (tree / CHANNEL).exists() for tree in trees) == 1
    for tree in trees:
        folder = tree / CHANNEL
        assert set(rows_in(current(folder))) == {*rows, LATE}
        before = fingerprint(tree)
        assert run(tree, "--dry-run")[CHANNEL]["rows_after"] == len(rows) + 1
        assert fingerprint(tree) == before
        assert run(tree)[CHANNEL]["status"] in ("rewritten", "clean")
        assert samples_in(folder) == [(LINEAR, rows[:15]), (IDENTITY, [LATE]), (LINEAR, rows[15:])]
        assert names_in(folder.parent) == ["ch01"]


def test_a_kill_neither_loses_nor_repeats_a_log_record(tmp_path):
    keyed, keyless = '{"ts":1700000000,"id":1}', '{"ts":1700000900}'
    for name in ("a.jsonl", "b.jsonl.gz"):
        write_lines(tmp_path / "template/app" / name, [keyed, keyless])
    flags = ("--glob", "*/*.jsonl*", "--time-field", "ts", "--fields", "id")
    trees, steps = kill_at_every_step(tmp_path, *flags)
    assert "rename app.dedupe-tmp" in steps
    for tree in trees:
        assert set(lines_in(current(tree / "app"))) == {keyed, keyless}
        assert run(tree, *flags)["app"]["status"] in ("rewritten", "clean")
        assert lines_in(tree / "app") == [keyed, keyless, keyless]
        assert names_in(tree) == ["app"]


def test_a_kill_with_keep_layout_leaves_all_the_old_files_or_all_the_new(tmp_path):
    one, two = '{"ts":1700000000}', '{"ts":1700000900}'
    old = {"a.jsonl": [one], "b.jsonl.gz": [two, one]}
    new = old | {"b.jsonl.gz": [two]}
    for name, lines in old.items():
        write_lines(tmp_path / "template/app" / name, lines)
    flags = (*LOGS, "--keep-layout")
    trees, steps = kill_at_every_step(tmp_path, *flags)
    in_order = ["link a.jsonl", "fsync b.jsonl.gz", "fsync app.dedupe-tmp", "rename app"]
    assert [step for step in steps if step in in_order] == in_order
    for tree in trees:
        assert {path.name: read_lines(path) for path in current(tree / "app").iterdir()} in (old, new)
        run(tree, *flags)
        assert {path.name: read_lines(path) for path in (tree / "app").iterdir()} == new
        assert names_in(tree) == ["app"]


def test_recovery_puts_no_checksum_beside_another_file(tmp_path, channel):
    write_samples(channel, 1, [(WINDOW, 0)])
    write_samples(channel.with_name("ch01.dedupe-old"), 1, [LATE]).with_name(".part-0001.parquet.crc").touch()
    run_one(tmp_path, expect="clean")
    assert names_in(channel) == ["part-0001.parquet", "part-0002.parquet"]


def test_a_kill_during_recovery_loses_no_row(tmp_path):
    folder = tmp_path / "template" / CHANNEL
    rows = [(window * WINDOW, 0) for window in range(3)]
    for number in (1, 2):
        write_samples(folder.with_name("ch01.dedupe-old"), number, [rows[number]])
    write_samples(folder.with_name("ch01.dedupe-tmp"), 1, [rows[1]])
    write_samples(folder, 1, [rows[0]])
    trees, steps = kill_at_every_step(tmp_path)
    assert "rename part-0001.parquet" in steps
    for tree in trees:
        run_one(tree, expect="clean")
        assert sorted(rows_in(tree / CHANNEL)) == rows
        assert names_in((tree / CHANNEL).parent) == ["ch01"]


def die_in_rename(monkeypatch, root, *flags):
    """Leave `root` as a run does that dies between its two renames."""
    rename = os.rename

    def fatal(source, target):
        rename(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", fatal)
        patch.setattr(swap, "finish_or_undo", lambda _: None)
        assert invoke(root, *flags).exit_code == 130


def test_originals_survive_when_the_archiver_makes_the_missing_folder_anew(tmp_path, channel, monkeypatch):
    rows = write_replayed(channel)
    die_in_rename(monkeypatch, tmp_path)
    assert not channel.exists()
    write_samples(channel, 1, [LATE])
    assert run_one(tmp_path)["interrupted_before"]
    assert rows_in(channel) == sorted([*rows, LATE])


def test_a_root_that_is_itself_the_folder_is_recovered(tmp_path, monkeypatch):
    write_lines(tmp_path / "app/a.jsonl", ['{"ts":1700000000}'] * 2)
    die_in_rename(monkeypatch, tmp_path / "app", *LOGS)
    assert not (tmp_path / "app").exists()
    run_one(tmp_path / "app", *LOGS)
    assert lines_in(tmp_path / "app") == ['{"ts":1700000000}']


@pytest.mark.parametrize("journal", [None, b"", b"\x82\xa9orig"])
def test_old_files_that_no_journal_vouches_for_are_merged_back(tmp_path, channel, journal):
    rows = write_replayed(channel)
    write_samples(channel.with_name("ch01.dedupe-old"), 1, [LATE])
    if journal is not None:
        channel.with_name("ch01.dedupe-journal").write_bytes(journal)
    run_one(tmp_path)
    assert rows_in(channel) == sorted([*rows, LATE])
    assert names_in(channel.parent) == ["ch01"]


def test_staging_is_not_deleted_when_nothing_else_is_left(tmp_path, channel):
    write_replayed(channel.with_name("ch01.dedupe-tmp"))
    assert refusal(tmp_path).startswith("ch01.dedupe-tmp: it is all that is left of ch01")
