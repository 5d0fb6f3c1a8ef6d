"""Which files are read, and what the report says about the others."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.archive.archives import COMPRESS, DECOMPRESS, LOGS, invoke, names_in, refusal, run_one, write_lines

T = 1_700_000_100
LINE = b'{"ts":1700000100}\n'


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app").mkdir()
    return tmp_path / "app"


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("name", "compression", "suffix"),
    [
        ("stream-1-2023-11-14-22-15-00-4f1c", None, ""),
        ("stream-1", ".gz", ""),
        ("10.0.0.7", ".zst", ""),
        ("a.jsonl.zst", ".zst", ".jsonl.zst"),
        ("a.ZSTD", ".zst", ".ZSTD"),
        ("a.json", ".gz", ".json"),
        ("app.log", None, ".log"),
        ("app.log.1", None, ".log"),
        ("app.log-20231114.gz", ".gz", ".log.gz"),
    ],
)
def test_json_lines_are_read_under_their_usual_names(tmp_path, app, keep, name, compression, suffix):
    parts = (b"\xef\xbb\xbf\r\n" + LINE, LINE)  # Appending to a compressed file adds a frame.
    (app / name).write_bytes(b"".join(map(COMPRESS.get(compression, bytes), parts)))
    flags = (*LOGS, "--keep-layout") if keep else LOGS
    assert run_one(tmp_path, *flags)["duplicates"] == 1
    (path,) = app.iterdir()
    assert path.name == (name if keep else f"part-0001{suffix}")
    assert bytes(DECOMPRESS.get(compression, bytes)(path.read_bytes())) == LINE
    assert refusal(tmp_path, *flags, expect="clean")


def test_parquet_is_read_without_an_extension(tmp_path, app):
    pq.write_table(pa.table({"ts": [T, T]}), app / "000000_0")
    run_one(tmp_path, *LOGS)
    assert pq.read_table(app / "part-0001").to_pylist() == [{"ts": T}]


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("b.log", b"[INFO] secret\n", "b.log holds plain text, not JSON Lines (`sidecar run`"),
        ("b.log.gz", COMPRESS[".gz"](b"caf\xe9 secret\n"), "b.log.gz holds plain text"),
        ("syslog", b"Nov 14 22:15:00 secret\n", "syslog holds plain text"),
        ("b.log", LINE.decode().encode("utf-16-le"), "b.log holds neither plain Parquet nor JSON Lines in UTF-8"),
        ("b.parquet.gz", COMPRESS[".gz"](b"PAR1\x15\0"), "b.parquet.gz holds neither plain Parquet"),
        ("export", b'[\n {"m": "secret"}]', "export holds a JSON array"),
        ("LOCK", b"", "LOCK is empty"),
        ("b.jsonl.bz2", b"BZh", "b.jsonl.bz2 is compressed in a way that this command does not read"),
        ("b._COPYING_", LINE, "b._COPYING_ is unfinished, or is not named like"),
        ("b.jsonl.1a2B3c4D", LINE, "b.jsonl.1a2B3c4D"),
        ("part-0.inprogress.4f-1c", LINE, "part-0.inprogress"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_is_named_with_the_cause(tmp_path, app, name, data, reason):
    (app / "a.jsonl").write_bytes(LINE * 2)
    (app / name).write_bytes(data)
    found = refusal(tmp_path, *LOGS, expect="skipped")
    assert found.startswith(reason) and "secret" not in found


def test_the_report_lists_all_that_was_left_out(tmp_path):
    for name in ("a/x.jsonl", "b/x.zst", "b/y", "c/x.jsonl", *(f"c/{number}.csv" for number in range(5))):
        write_lines(tmp_path / name, [{"ts": T}])
    flags = ("--glob", "**/*.jsonl", "--time-field", "ts")
    output, report = invoke(tmp_path, *flags).stdout, json.loads(invoke(tmp_path, *flags, "--json").stdout)
    assert "unmatched b: *.jsonl does not match x.zst or 1 more\n" in output
    assert "skipped c: 0.csv is unfinished, or" in output and "2.csv" in output and "; and 2 more\n" in output
    assert report["unmatched"] == [{"folder": "b", "reason": "*.jsonl does not match x.zst or 1 more"}]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ((), ["._SUCCESS.crc", "_SUCCESS", "part-0001.parquet"]),
        (("--keep-layout",), ["._SUCCESS.crc", ".a.parquet.crc", "_SUCCESS", "a.parquet", "part-0001.parquet"]),
    ],
)
def test_a_checksum_stays_only_if_its_file_is_unchanged(tmp_path, app, flags, left):
    for name in ("a.parquet", "part-0001.parquet"):
        pq.write_table(pa.table({"ts": [T]}), app / name)
    (app / "_SUCCESS").touch()
    for name in (*names_in(app), "gone.parquet"):
        (app / f".{name}.crc").write_bytes(b"crc\0")
    run_one(tmp_path, *LOGS, *flags)
    assert names_in(app) == left


@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
@pytest.mark.parametrize(
    ("files", "flags", "advised"),
    [
        ({"a.jsonl": [T, T, T, T + 300]}, (), True),  # more files
        ({"a.jsonl": [T], "b.gz": [], "c.jsonl": [T]}, (), False),
        ({"a.jsonl": [T], "b.jsonl": [T + 300], "c.gz": []}, (), True),  # more bytes
        ({"a.jsonl": [T, T, T, T + 300]}, ("--keep-layout",), False),
    ],
)
def test_growth_brings_advice_to_keep_the_layout(tmp_path, dry_run, files, flags, advised):
    for root in ("text", "json"):
        for name, times in files.items():
            write_lines(tmp_path / root / "app" / name, [{"ts": time} for time in times])
        write_lines(tmp_path / root / "shrinks/a.jsonl", [{"ts": T}] * 100)  # It must not hide the other's growth.
    report = json.loads(invoke(tmp_path / "json", *LOGS, *flags, *dry_run, "--json").stdout)
    assert report["totals"]["rewritten"] == 2
    assert ("--keep-layout" in (report["advice"] or "")) == advised
    assert ("--keep-layout" in invoke(tmp_path / "text", *LOGS, *flags, *dry_run).stdout) == advised
