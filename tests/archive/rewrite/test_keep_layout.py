"""With --keep-layout, files lose their duplicates and nothing else."""

import errno
import json
import os
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidecar.archive.formats import jsonl_logs, parquet_io
from sidecar.archive.rewrite import buckets, keep_layout
from tests.archive.archives import (
    IDENTITY,
    LINEAR,
    LOGS,
    WINDOW,
    after,
    fingerprint,
    names_in,
    read_lines,
    refusal,
    run_one,
    samples_in,
    write_lines,
    write_samples,
)

T = 1_700_000_100
KEEP = (*LOGS, "--keep-layout")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("names", [("a.jsonl.gz", "b", "c.zst"), ("a.parquet", "b.parquet", "c.parquet")])
def test_each_file_keeps_its_first_copies_in_their_order(tmp_path, monkeypatch, seed, names):
    monkeypatch.setattr(jsonl_logs, "_BATCH_CHARS", 200)
    monkeypatch.setattr(buckets, "MAX_HELD_BYTES", 20_000)
    monkeypatch.setattr(parquet_io, "_ROW_GROUP_BYTES", 200)
    after(monkeypatch, parquet_io.Reader, "scan", lambda reader, *_: setattr(reader, "_batch_rows", 7))
    app, choose, parquet = tmp_path / "app", random.Random(seed).choice, names[0].endswith("parquet")
    app.mkdir()
    expected, seen = {name: [] for name in names}, set()
    for name in names:
        rows = [{"ts": T + choose(range(0, 900, 50)), "id": choose([None, 1, 2, 3]), "n": n} for n in range(40)]
        if parquet:
            pq.write_table(pa.Table.from_pylist(rows), app / name, row_group_size=9)
        else:
            write_lines(app / name, rows)
        for row in rows:
            if row["id"] is None or (row["ts"], row["id"]) not in seen:
                expected[name].append(row)
            seen.add((row["ts"], row["id"]))
    flags, before = (*KEEP, "--fields", "id"), fingerprint(tmp_path)
    predicted = run_one(tmp_path, *flags, "--dry-run")
    assert fingerprint(tmp_path) == before
    assert run_one(tmp_path, *flags) == predicted
    assert predicted["bytes_after"] == sum(path.stat().st_size for path in app.iterdir())
    assert {
        path.name: pq.read_table(path).to_pylist() if parquet else list(map(json.loads, read_lines(path)))
        for path in app.iterdir()
    } == expected
    assert refusal(tmp_path, *flags, expect="clean") == "no duplicates"


def test_what_a_service_appends_to_its_open_log_is_not_lost(tmp_path):
    write_lines(tmp_path / "app/app.log.1", [{"ts": T}] * 2)
    with (tmp_path / "app/app.log").open("a") as log:
        assert run_one(tmp_path, *KEEP)["duplicates"] == 1
        log.write("later\n")
    assert read_lines(tmp_path / "app/app.log") == ["later"]


@pytest.mark.parametrize("has_links", [True, False])
def test_every_file_stays_with_its_mode_and_an_untouched_one_with_its_bytes_and_time(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    app, modes = tmp_path / "app", {"a.log": 0o600, "b.gz": 0o640, "c.zst": 0o444, "d.jsonl": 0o644}
    for name, mode in modes.items():
        write_lines(app / name, [f'{{"ts":{T}}}\r', ""])
        (app / name).chmod(mode)
    before = fingerprint(app)[app / "a.log"]
    run_one(tmp_path, *KEEP)
    assert {path.name: path.stat().st_mode & 0o777 for path in app.iterdir()} == modes
    assert fingerprint(app)[app / "a.log"][1:] == before[1:]
    assert [read_lines(app / name) for name in list(modes)[1:]] == [[], [], []]
    assert (app / "c.zst").read_bytes().startswith(b"\x28\xb5\x2f\xfd")
    assert refusal(tmp_path, *KEEP, expect="clean")


def test_each_parquet_file_keeps_its_own_codecs_and_footer(tmp_path):
    (app := tmp_path / "app").mkdir()

    def described(path):
        file = pq.read_metadata(path)
        return file.metadata, [file.row_group(0).column(number).compression for number in (0, 1)]

    for number, codec in enumerate(["gzip", "none", {"ts": "zstd", "m": "snappy"}]):
        table = pa.table({"ts": [T + number] * 2, "m": ["up"] * 2})
        footer = {"writer.model.name": f"writer {number}"}
        pq.write_table(table.replace_schema_metadata(footer), app / f"{number}.parquet", compression=codec)
    before = {path: described(path) for path in app.iterdir()}
    assert run_one(tmp_path, *KEEP)["duplicates"] == 3
    assert {path: described(path) for path in app.iterdir()} == before


def test_samples_lose_duplicates_and_identity_copies_but_keep_conflicts(tmp_path, channel):
    write_samples(channel, 3, [(2, 7), (1, 9), (1, 8)], IDENTITY)
    write_samples(channel, 5, [(WINDOW, 0), (2, 7), (2, 6), (WINDOW, 0), (1, 9)])
    write_samples(channel, 8, [(2, 6)])
    report = run_one(tmp_path, "--keep-layout")
    assert (report["duplicates"], report["identity_copies"], report["conflicts"]) == (2, 2, 1)
    assert names_in(channel) == [f"part-000{number}.parquet" for number in (3, 5, 8)]
    assert samples_in(channel) == [(IDENTITY, [(1, 8)]), (LINEAR, [(WINDOW, 0), (2, 7), (2, 6), (1, 9)]), (LINEAR, [])]
    assert pq.read_metadata(channel / "part-0005.parquet").row_group(0).column(0).compression == "UNCOMPRESSED"
    assert refusal(tmp_path, "--keep-layout", expect="clean")


A, B, C = ({"ts": T + number} for number in range(3))


@pytest.mark.parametrize(
    ("name", "lines", "complaint"),
    [
        ("a.jsonl", [], "it differs from its original"),
        ("b.jsonl", [B], "it lacks rows"),
        ("b.jsonl", [C, B], "its rows read back differently"),
        ("b.jsonl", [B, C, C], "it has rows that its original does not have"),
    ],
)
def test_the_check_catches_a_damaged_file(tmp_path, monkeypatch, name, lines, complaint):
    write_lines(tmp_path / "app/a.jsonl", [A])
    write_lines(tmp_path / "app/b.jsonl", [B, A, C])
    monkeypatch.setattr(keep_layout, "link", keep_layout.copy)
    after(monkeypatch, keep_layout, "stage", lambda _job, _plan, staging, _: write_lines(staging / name, lines))
    assert refusal(tmp_path, *KEEP).startswith(f"check failed: new file {name}: {complaint}")


def test_the_check_catches_a_wrong_choice_of_rows(tmp_path, monkeypatch):
    write_lines(tmp_path / "app/a.jsonl", [A, A, B])
    plan = keep_layout.plan
    wrong = [np.array([True, True, False])]
    monkeypatch.setattr(keep_layout, "plan", lambda *arguments: replace(plan(*arguments), keep=wrong))
    assert refusal(tmp_path, *KEEP).startswith("check failed: the new files lack 1 rows")
