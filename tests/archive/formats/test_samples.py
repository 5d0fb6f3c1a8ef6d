"""Which sample rows stay, and how they are stored."""

import math
from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow.parquet as pq
import pytest

from sidecar.archive.formats.samples import Samples
from sidecar.archive.rewrite import buckets, staging
from tests.archive.archives import (
    IDENTITY,
    LINEAR,
    NO_FOOTER,
    POLYNOMIAL,
    SECOND,
    WINDOW,
    after,
    bits,
    fingerprint,
    names_in,
    refusal,
    rows_in,
    run,
    run_one,
    samples_in,
    write_replayed,
    write_samples,
)

A, B, C = (1, bits(1.0)), (2, bits(2.0)), (3, bits(3.0))


def test_a_replay_becomes_one_file_for_each_window(tmp_path, channel):
    rows = write_replayed(channel)
    size_before = sum(path.stat().st_size for path in channel.iterdir())
    report = run_one(tmp_path)
    assert names_in(channel.parent) == ["ch01"]
    assert names_in(channel) == ["part-0001.parquet", "part-0002.parquet"]
    assert samples_in(channel) == [(LINEAR, rows[:15]), (LINEAR, rows[15:])]
    assert (report["rows_before"], report["rows_after"], report["duplicates"]) == (60, 30, 30)
    assert report["bytes_before"] == size_before
    assert report["bytes_after"] == sum(path.stat().st_size for path in channel.iterdir())


def test_values_are_compared_by_their_bits_and_conflicts_are_kept(tmp_path, channel):
    rows = [(5, value) for value in sorted([bits(0.0), bits(-0.0), bits(math.nan), bits(math.nan) + 1])]
    write_samples(channel, 1, rows[::-1] + rows)
    assert run_one(tmp_path)["conflicts"] == 3
    assert rows_in(channel) == rows


@pytest.mark.parametrize("raw", [IDENTITY, NO_FOOTER, (("site", "south"),)])
def test_an_identity_copy_gives_way_to_a_calibrated_one(tmp_path, channel, raw):
    other_value = (2, bits(9.0))
    write_samples(channel, 1, [A, other_value, C], raw)
    write_samples(channel, 2, [A, B], LINEAR)
    assert run_one(tmp_path)["identity_copies"] == 1
    assert samples_in(channel) == [(raw, [other_value, C]), (LINEAR, [A, B])]
    assert refusal(tmp_path, expect="clean")


@pytest.mark.parametrize(
    "footers",
    [
        (LINEAR, POLYNOMIAL),
        (IDENTITY, NO_FOOTER),
        (POLYNOMIAL, POLYNOMIAL[::-1]),
        (LINEAR, (("calibration", "{not json"),)),
        (LINEAR, (("calibration", '{"id":null,"type":"linear","a":1,"b":0}'),)),
        (LINEAR, (("calibration", LINEAR[0][1].replace(",", ", ")),)),
    ],
)
def test_copies_under_other_footers_both_stay_and_count_as_clean(tmp_path, channel, footers):
    for number, footer in enumerate(footers):
        write_samples(channel, number, [A, A], footer)
    run_one(tmp_path)
    assert samples_in(channel) == [(footer, [A]) for footer in footers]
    assert refusal(tmp_path, expect="clean")


def test_new_files_are_encoded_as_the_archiver_does(tmp_path, channel):
    write_samples(channel, 1, [(time, time % 7) for time in range(1_048_580)] + [(0, 0)], POLYNOMIAL, 500_000)
    run_one(tmp_path)
    file = pq.ParquetFile(channel / "part-0001.parquet")
    assert [(c.name, c.physical_type, c.logical_type.type, c.max_definition_level) for c in file.schema] == [
        ("timestamp_unix_ns", "INT64", "NONE", 0),
        ("value", "DOUBLE", "NONE", 0),
    ]
    assert duckdb.execute(
        "SELECT decode(key), decode(value) FROM parquet_kv_metadata(?)", [str(channel / "part-0001.parquet")]
    ).fetchall() == list(POLYNOMIAL)
    assert [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)] == [1_048_576, 4]
    times, values = map(file.metadata.row_group(0).column, (0, 1))
    assert "DELTA_BINARY_PACKED" in times.encodings and not times.has_dictionary_page
    assert "RLE_DICTIONARY" in values.encodings
    assert times.compression == values.compression == "ZSTD"


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ([[B, A], [(WINDOW, 0)]], "clean"),
        ([[A], []], "rewritten"),
        ([[A], [B]], "rewritten"),
        ([[A, B, A]], "rewritten"),
        ([[(WINDOW - 1, 0), (WINDOW, 0)]], "rewritten"),
        ([[], []], "skipped"),
    ],
)
def test_what_counts_as_clean(tmp_path, channel, files, status):
    for number, rows in enumerate(files):
        write_samples(channel, number, rows)
    before = fingerprint(tmp_path)
    run_one(tmp_path, expect=status)
    assert (fingerprint(tmp_path) != before) == (status == "rewritten")


@pytest.mark.parametrize(("seconds", "files"), [("0", 30), ("1", 30), ("60", 10), ("600", 1)])
def test_rotate_secs_sets_the_window(tmp_path, channel, seconds, files):
    write_replayed(channel)
    assert run_one(tmp_path, "--rotate-secs", seconds)["files_after"] == len(names_in(channel)) == files


@pytest.mark.parametrize("name", ["part-0003.parquet.inprogress", "part-0003.parquet.quarantined-17", "part-x.parquet"])
def test_an_unfinished_folder_is_skipped_with_the_reason(tmp_path, channel, name):
    write_replayed(channel)
    (channel / name).touch()
    assert refusal(tmp_path, expect="skipped").startswith(f"unfinished: {name}")


def test_columns_in_another_order_are_not_called_clean(tmp_path, channel):
    path = write_samples(channel, 1, [A])
    pq.write_table(pq.read_table(path).select([1, 0]), path)
    assert refusal(tmp_path).startswith("part-0001.parquet: unexpected schema (value: required double, ")


def test_empty_linked_and_misdated_folders_are_skipped_with_the_reason(tmp_path, channel):
    channel.mkdir(parents=True)
    write_replayed(tmp_path / "elsewhere")
    channel.with_name("ch02").symlink_to(tmp_path / "elsewhere")
    write_replayed(tmp_path / "asset1001/2024-1-2/ch01")
    assert [(folder["status"], folder["reason"]) for folder in run(tmp_path).values()] == [
        ("skipped", "it has no files"),
        ("skipped", "it is a symbolic link"),
        ("skipped", "2024-1-2 is not a date written YYYY-MM-DD"),
    ]


def test_today_and_yesterday_are_left_alone(tmp_path):
    today = datetime.now(UTC).date()
    for days_ago in (2, 1, 0, -1):
        write_replayed(tmp_path / f"asset001/{today - timedelta(days_ago)}/ch01")
    leftover = tmp_path / f"asset001/{today}/ch01.dedupe-tmp"
    leftover.mkdir()
    assert [folder["status"] for folder in run(tmp_path).values()] == ["rewritten", "recent", "recent", "recent"]
    assert leftover.exists()


def test_a_window_is_written_before_later_files_are_read(tmp_path, channel, monkeypatch):
    for number in range(4):
        write_samples(channel, 9 - number, [(number * WINDOW, 0)] * 2)
    write_samples(channel, 1, [])  # With an empty file, it takes no reading to tell that the folder is not clean.
    events = []
    after(monkeypatch, staging.Job, "read", lambda *_: events.append("read"))
    after(monkeypatch, Samples, "write", lambda *_: events.append("write"))
    run_one(tmp_path)
    assert events[:8] == ["read", "write"] * 4


def test_rows_far_out_of_order_wait_on_disk(tmp_path, channel, monkeypatch):
    rows = [(second * SECOND, second) for second in range(3000)]
    for number in range(20):
        write_samples(channel, number, rows[number % 10 :: 10])
    held = []
    monkeypatch.setattr(buckets, "MAX_HELD_BYTES", 30_000)

    def weigh(self, *_):
        parts = [part for parts in self._parts.values() for part in parts if part.rows is not None]
        held.append(sum(part.rows.get_total_buffer_size() for part in parts))

    after(monkeypatch, buckets.Buckets, "add", weigh)
    run_one(tmp_path)
    assert rows_in(channel) == rows
    assert 0 < max(held) <= 30_000 < 2 * 16 * len(rows)


def test_the_report_says_when_footers_kept_rows_from_being_compared(tmp_path, channel):
    for number, unit in enumerate(["g", "m"]):
        path = write_samples(channel, number, [A])
        pq.write_table(pq.read_table(path).replace_schema_metadata({"unit": unit}), path)
    assert "not compared between files that differ in their columns or footer" in refusal(tmp_path, expect="clean")
