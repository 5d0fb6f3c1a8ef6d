"""Log archives of JSON Lines, and the choice of log folders."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from tests.archive.archives import COMPRESS, LOGS, lines_in, names_in, refusal, run, run_one, write_lines

T = 1_700_000_100  # 2023-11-14T22:15:00Z, the start of a window


def kept(tmp_path, lines, *flags):
    write_lines(tmp_path / "app/a.jsonl", lines)
    write_lines(tmp_path / "app/empty.jsonl", [])
    run_one(tmp_path, *LOGS, *flags)
    assert refusal(tmp_path, *LOGS, *flags, expect="clean")
    return lines_in(tmp_path / "app")


def test_the_first_copy_stays_byte_for_byte_in_time_order(tmp_path):
    first, late, same_time = (
        f'{{ "ts":{T}, "id":"b", "é":1.50 }} ',
        f'{{"ts":{T + 300},"id":"b"}}',
        f'{{"ts":{T},"id":"a"}}',
    )
    early = f'{{"ts":{T - 1},"id":"b"}}'
    write_lines(tmp_path / "app/1.jsonl", [late, first, same_time])
    write_lines(tmp_path / "app/2.jsonl.gz", [early, {"ts": T, "id": "b", "retry": True}, late])
    assert run_one(tmp_path, *LOGS, "--fields", "id")["duplicates"] == 2
    assert names_in(tmp_path / "app") == [f"part-000{number}.jsonl.gz" for number in (1, 2, 3)]
    assert lines_in(tmp_path / "app") == [early, first, same_time, late]


@pytest.mark.parametrize("flags", [(), ("--fields", "k")])
@pytest.mark.parametrize(
    ("left", "right", "same"),
    [
        ("1", "1.0", True),
        ("0", "-0.0", True),
        ("1.50", "15e-1", True),
        ('"\\u00e9"', '"é"', True),
        ('{"a":1,"b":[2]}', '{"b":[2.0],"a":1}', True),
        ("NaN", "NaN", True),
        ("NaN", "Infinity", False),
        ("[NaN]", "[null]", False),
        ('"\\ud83d"', '"\\ud83c"', False),
        ("1", '"1"', False),
        ("1.5", '"1.5"', False),
        ("1", "true", False),
        ("[1,2]", "[2,1]", False),
        ("0.1", "0.10000000000000000001", False),
        ("123456789012345678901234567890", "123456789012345678901234567891", False),
    ],
)
def test_keys_are_compared_as_values(tmp_path, flags, left, right, same):
    lines = [f'{{"ts":{T},"k":{left}}}', f'{{"k":{right},"ts":{T}}}']
    assert kept(tmp_path, lines, *flags) == (lines[:1] if same else lines)


@pytest.mark.parametrize(
    "members",
    [
        ['"m":"a","m":"b"', '"m":"c","m":"b"', '"m":"b"'],
        ['"k":{"m":1,"m":2}', '"k":{"m":2}'],
        ['"m":1,"m":"\\u0022\\u0022"', '"m":2,"m":"\\u0022\\u0022"'],
        ['"m":"cut \\ud83d"', '"m":"cut \\ud83c"'],
    ],
)
def test_lines_that_decoding_would_confuse_are_compared_as_text(tmp_path, members):
    lines = [f'{{"ts":{T},{each}}}' for each in members]
    assert kept(tmp_path, lines * 2) == lines


def test_a_path_may_index_a_list(tmp_path):
    lines = [json.dumps({"ts": T, "k": k}) for k in ([0, 1], [0, 2], [0], [0], {"1": 1}, "ab", [9, 1])]
    assert kept(tmp_path, lines, "--fields", "k[1]") == lines[:-1]


def test_a_record_without_a_key_field_is_always_kept(tmp_path):
    lines = [json.dumps(record) for record in [{"ts": T}, {"ts": T}, {"ts": T, "id": None}, {"ts": T, "id": None}]]
    assert kept(tmp_path, lines, "--fields", "id") == lines
    assert run_one(tmp_path, *LOGS, "--fields", "id", expect="clean")["keyless"] == 4


@pytest.mark.parametrize("flags", [("--fields", 'k.a, k["x,y.z"]'), ("--key", "$k['a']", "--key", '.k."x,y.z"')])
def test_fields_may_be_nested_and_quoted(tmp_path, flags):
    pairs = [(1, 1), (1, 2), (2, 1), (1, 1)]
    lines = [json.dumps({"ts": T, "k": {"a": a, "x,y.z": b}, "n": n}) for n, (a, b) in enumerate(pairs)]
    assert kept(tmp_path, lines, *flags) == lines[:3]


def test_all_spellings_of_a_time_are_one_time(tmp_path):
    spellings = [
        *(T + 0.5, T * 10**3 + 500, T * 10**6 + 500_000, T * 10**9 + 500_000_000, f"{T}.5"),
        *("2023-11-14T22:15:00.5Z", "2023-11-14 22:15:00,500", "2023-11-14t23:15:00.500000000+01:00"),
        *("2023/11/14 22:15:00.5 UTC", "20231114T171500.5-0500", "2023-11-14 22:15:00.5 +0000 UTC"),
    ]
    lines = [json.dumps({"ts": time, "id": 1}) for time in [*spellings, "2023-11-14T22:15:00.500000001Z"]]
    assert kept(tmp_path, lines, "--fields", "id") == [lines[0], lines[-1]]


@pytest.mark.parametrize(
    ("flags", "times"),
    [
        (("--time-unit", "ms"), [-1, 0, 299_999]),
        (("--time-format", "%Y%m%d%H%M"), [202311142214, 202311142215, 202311142219]),
        (
            ("--time-format", "%d/%b/%Y:%H:%M:%S %z"),
            [f"14/Nov/2023:22:{at} +0000" for at in ("14:59", "15:00", "19:59")],
        ),
    ],
)
def test_a_unit_or_format_can_be_given(tmp_path, flags, times):
    lines = [json.dumps({"ts": time}) for time in times]
    assert kept(tmp_path, lines[::-1], *flags) == lines
    assert len(names_in(tmp_path / "app")) == 2


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz"])
def test_a_file_saved_on_windows_gives_the_same_result(tmp_path, name):
    lines = [f'{{"ts":{T},"m":"a\u2028b"}}', f'{{"ts":{T + 1}}}']
    data = f"\ufeff{lines[0]}\r\n\r\n  \r\n\ufeff{lines[1]}".encode()
    write_lines(tmp_path / "app/c.jsonl", lines)
    (tmp_path / "app" / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    run_one(tmp_path, *LOGS)
    assert lines_in(tmp_path / "app") == lines


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"ts":1700000000,"m":"secret', "line 3 is not one JSON object"),
        ('["secret"]', "line 3 is not one JSON object"),
        ('{"m":' + "[" * 100_000, "line 3 is not one JSON object"),
        ('{"ts":1700000000,"m":1e99999999999999999999}', "line 3 has a number that is out of range"),
        ('{"m":"secret"}', 'line 3: the time field "ts" is missing'),
        ('{"ts":"secret"}', "is not an ISO 8601 time; give --time-format"),
        ('{"ts":"01/02/2023"}', "is not an ISO 8601 time; give --time-format"),
        ('{"ts":"2023-11-14 22.15.01"}', "is not an ISO 8601 time; give --time-format"),
        ('{"ts":"2023-11-14 22:15.5"}', "is not an ISO 8601 time; give --time-format"),
        ('{"ts":NaN}', "is neither text nor a number"),
        ('{"ts":true}', "is neither text nor a number"),
        ('{"ts":20231114}', "unit is not clear; give --time-unit"),
        ('{"ts":1e999}', "is outside the years"),
        ('{"ts":"0001-01-01T00:00:00Z"}', "is outside the years"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_named_but_not_shown(tmp_path, line, cause):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": T}, "", line])
    reason = refusal(tmp_path, *LOGS)
    assert reason.startswith("a.jsonl: line 3") and cause in reason and "secret" not in reason


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", '{"ts":1700000000}'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", b'{"ts":1700000000}', "not gzip"),
        ("a.jsonl.gz", gzip.compress(b'{"ts":1700000000}\n')[:-6], "ended before"),
        ("a.jsonl.gz", gzip.compress(b"")[:10] + b"\xff" * 20, "decompressing"),
        ("a.jsonl.zst", b'{"ts":1700000000}', "Zstandard"),
        ("a.zst", bytes(COMPRESS[".zst"](b'{"ts":1700000000}\n'))[:-3], "ended before"),
        ("a.log", b'{"ts":1700000000}\npanic: oops', "line 2 is not one JSON object: it is plain text"),
        ("a.log", b'{"ts":1700000000}\n\0\0\0{"ts":1700000000}', "line 2 is not one JSON object: it has NUL bytes"),
        ("firehose", b'{"ts":1700000000}{"ts":1700000000}', "objects follow each other with no line end"),
        ("a.json", b'{\r\n  "ts": 1700000000\r\n}', "it is indented JSON; `jq -c .`"),
        ("a.json", b'[\n  {"ts": 1700000000}\n]', "it is a JSON array; `jq -c '.[]'`"),
        ("a.json", b'[{"ts": 1700000000}]', "it is a JSON array"),
        ("a.json", b"[2023-11-14 22:13:20] up", "it is plain text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_decoded_fails_its_folder(tmp_path, name, data, cause):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / name).write_bytes(data)
    reason = refusal(tmp_path, *LOGS)
    assert reason.startswith(f"{name}: ") and cause in reason


@pytest.mark.parametrize(
    ("glob", "folders"),
    [
        ("web/*", ["web/a", "web/b"]),
        ("./web/a/", ["web/a"]),
        ("*/*/*.jsonl", ["web/a", "web/b"]),
        ("**/*.jsonl", ["db", "web/a", "web/b"]),
        ("**", ["db", "web/a", "web/b"]),
    ],
)
def test_a_glob_chooses_folders_by_their_names_or_by_their_files(tmp_path, glob, folders):
    for folder in ("web/a", "web/b", "db", ".trash/a"):
        write_lines(tmp_path / folder / "x.jsonl", [{"ts": T}] * 2)
    reports = run(tmp_path, "--glob", glob, "--time-field", "ts")
    assert {name: report["status"] for name, report in reports.items()} == dict.fromkeys(folders, "rewritten")


def test_a_log_that_starts_with_a_hole_is_skipped_with_the_cause(tmp_path):
    write_lines(tmp_path / "app/a.log", ["\0" * 5000 + '{"ts":1700000000}'] * 2)
    assert refusal(tmp_path, *LOGS, expect="skipped").startswith("a.log starts with NUL bytes")


def test_new_files_match_the_glob_that_found_the_old(tmp_path):
    flags = ("--glob", "app/access-*.log", "--time-field", "ts")
    for name in ("access-1.log", "access-2.log"):
        write_lines(tmp_path / "app" / name, [{"ts": T}] * 2)
        run_one(tmp_path, *flags)
        assert names_in(tmp_path / "app") == ["access-1-part-0001.log"]
    assert "would not match access-1-part-0001.log" in refusal(
        tmp_path, "--glob", "app/access-1-part-0001.log", "--time-field", "ts"
    )


@pytest.mark.parametrize(
    ("glob", "other", "reason"),
    [
        ("app", "app/b.jsonl.tmp", "b.jsonl.tmp"),
        ("app", "app/.b.jsonl", ".b.jsonl"),
        ("app", "app/b.parquet", "it mixes Parquet and JSON Lines"),
        ("app", "app/more/b.jsonl", "more is a subfolder"),
        ("app/*.jsonl", "app/schema.json", "schema.json does not match *.jsonl"),
        ("app", "_delta_log/0.json", "it belongs to a table that lists its files in _delta_log"),
        ("app", "metadata/v1.metadata.json", "it belongs to a table that lists its files in metadata"),
    ],
)
def test_a_folder_with_other_things_in_it_is_skipped(tmp_path, glob, other, reason):
    for name in ("app/a.jsonl", other):
        write_lines(tmp_path / name, [{"ts": T}] * 2)
    assert refusal(tmp_path, "--glob", glob, "--time-field", "ts", expect="skipped").startswith(reason)


@pytest.mark.parametrize("place", ["%Y-%m-%d", "%Y/%m/%d/%H", "dt=%Y%m%d", "year=%Y/month=%m/day=%d"])
def test_a_folder_named_for_today_is_left_alone(tmp_path, place):
    write_lines(tmp_path / datetime.now(UTC).strftime(place) / "a.jsonl", [{"ts": T}] * 2)
    assert refusal(tmp_path, "--glob", "**", "--time-field", "ts", expect="recent").startswith("dated yesterday")


def test_a_folder_with_recent_records_is_left_alone(tmp_path):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": T}, {"ts": T}, {"ts": datetime.now(UTC).timestamp() - 86_000}])
    assert refusal(tmp_path, *LOGS, expect="recent").startswith("a.jsonl has records from yesterday")


def test_the_current_directory_is_not_swapped_away(tmp_path, monkeypatch):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": T}] * 2)
    monkeypatch.chdir(tmp_path / "app")
    assert "run from the folder above it" in refusal(tmp_path, *LOGS)


def test_a_stray_file_in_the_root_does_not_fail_the_run(tmp_path, monkeypatch):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": T}] * 2)
    (tmp_path / "README").touch()
    monkeypatch.chdir(tmp_path)
    assert [report["status"] for report in run(".", *LOGS).values()] == ["skipped", "rewritten"]


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz", "b.jsonl.zst"])
def test_a_file_of_no_bytes_has_no_records(tmp_path, name):
    write_lines(tmp_path / "app/a.jsonl", [{"ts": T}] * 2)
    (tmp_path / "app" / name).touch()
    assert run_one(tmp_path, *LOGS)["rows_after"] == 1
