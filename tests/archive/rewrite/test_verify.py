"""Faults between the originals and the staged files are caught, and the originals stay."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidecar.archive import folder as folder_module
from sidecar.archive.formats.samples import Samples
from sidecar.archive.rewrite import staging
from tests.archive.archives import (
    IDENTITY,
    LINEAR,
    LOGS,
    POLYNOMIAL,
    WINDOW,
    after,
    read_lines,
    read_samples,
    refusal,
    write_lines,
    write_replayed,
    write_samples,
)


def rewritten(change, footer=LINEAR):
    return lambda path: write_samples(path.parent, 1, change(read_samples(path)[1]), footer)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(0).column(1).data_page_offset - 1] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "row lost": (rewritten(lambda rows: rows[1:]), "15 rows were written, but 14 read back"),
    "row added": (rewritten(lambda rows: [*rows, (WINDOW - 1, 0)]), "15 rows were written, but 16 read back"),
    "zero negated": (rewritten(lambda rows: [(0, 1 << 63), *rows[1:]]), "lack 1 rows of part-0001.parquet"),
    "time moved": (rewritten(lambda rows: [(1, 0), *rows[1:]]), "lack 1 rows of part-0001.parquet"),
    "row doubled": (rewritten(lambda rows: [rows[1], *rows[1:]]), "repeated or out of order"),
    "wrong window": (rewritten(lambda rows: [*rows[1:], (WINDOW, 0)]), "outside its window"),
    "other footer": (rewritten(list, POLYNOMIAL), "footer reads back differently"),
    "byte flipped": (flip_a_byte, "CRC"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-9]), "magic bytes"),
    "deleted": (lambda path: path.unlink(), "No such file"),
}


@pytest.mark.parametrize(("damage", "complaint"), DAMAGE.values(), ids=DAMAGE)
def test_the_check_catches_damage_done_after_the_read_back(tmp_path, channel, monkeypatch, damage, complaint):
    write_replayed(channel)
    after(monkeypatch, folder_module, "stage", lambda _job, folder, _names: damage(folder / "part-0001.parquet"))
    reason = refusal(tmp_path)
    assert reason.startswith("check failed") and complaint in reason


@pytest.mark.parametrize("damage", [damage for damage, _ in DAMAGE.values()], ids=DAMAGE)
def test_the_read_back_catches_a_bad_write(tmp_path, channel, monkeypatch, damage):
    write_replayed(channel)
    after(monkeypatch, staging, "_write", lambda _kind, staged, _rows: damage(staged.path))
    assert refusal(tmp_path).startswith("new file part-0001.parquet: ")


def with_one_more(rows):
    return pa.concat_tables([rows, pa.table([[rows[0][-1].as_py() + 1], [0.0]], schema=rows.schema)])


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda kept: {0: kept[0].slice(1), 1: kept[1]}, "lack 1 rows of part-0001.parquet"),
        (lambda kept: {0: kept[0], 1: kept[1].slice(1)}, "lack 1 rows of the window from 0 ns"),
        (lambda kept: {0: kept[0].slice(1), 1: pa.concat_tables([kept[0][:1], kept[1]])}, "lack 1 rows of part-0001"),
        (lambda kept: {0: with_one_more(kept[0]), 1: kept[1]}, "rows that no original has"),
        (lambda kept: {}, "lack 30 rows"),
    ],
    ids=["calibrated row dropped", "lone identity row dropped", "calibration lost", "row made up", "window dropped"],
)
def test_the_check_catches_a_mistake_of_the_merge(tmp_path, channel, monkeypatch, mistake, complaint):
    for number in (1, 2):
        write_samples(channel, number, [(time, 0) for time in range(30)])
    write_samples(channel, 3, [(99, 0)], IDENTITY)
    merge = Samples.merge

    def faulty(self, window):
        kept, counts = merge(self, window)
        return mistake(kept), counts

    monkeypatch.setattr(Samples, "merge", faulty)
    assert complaint in refusal(tmp_path)


def test_the_check_counts_the_rows_it_has_seen(tmp_path, channel, monkeypatch):
    write_replayed(channel)
    read = staging.Job.read
    monkeypatch.setattr(staging.Job, "read", lambda *arguments: (rows.slice(1) for rows in read(*arguments)))
    assert refusal(tmp_path) == "check failed: 58 rows were checked, but the folder has 60"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"id": 1', '"id": 3', "lack 2 rows"),
        ('"note": "kept"', '"note": "lost"', "rows that no original has"),
        ('"note": "no id"', '"note": "none"', "lack 2 rows"),
    ],
)
def test_the_check_catches_an_altered_log_record(tmp_path, monkeypatch, old, new, complaint):
    records = [{"ts": 1700000000, "id": 1, "note": "kept"}, {"ts": 1700000000, "note": "no id"}]
    write_lines(tmp_path / "app/a.jsonl", records * 2)

    def damage(_job, folder, _names):
        path = folder / "part-0001.jsonl"
        write_lines(path, [line.replace(old, new) for line in read_lines(path)])

    after(monkeypatch, folder_module, "stage", damage)
    assert complaint in refusal(tmp_path, *LOGS, "--fields", "id")


def test_the_check_catches_a_lost_copy_of_a_keyless_record(tmp_path, monkeypatch):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": 1700000000}] * 2 + [{"ts": 1700000900}])
    sweep = staging.rows_by_window
    monkeypatch.setattr(staging, "rows_by_window", lambda *job: ((at, {0: rows[0][:1]}) for at, rows in sweep(*job)))
    assert "number of records without a key" in refusal(tmp_path, *LOGS, "--fields", "id")
