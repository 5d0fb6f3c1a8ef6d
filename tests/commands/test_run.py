import bz2
import codecs
import gzip
import json
import lzma
import os
import pty
import re
import signal
import subprocess

import pytest

from sidecar.wire.compression import deflate
from tests.support.forward import event_time, packb, unpack_all
from tests.support.server import SIDECAR, sidecar

LINES = b'{"k": "a", "n": 1.50}\n{"n": 2, "k": "a"}\n{ "k":"\\u00e9" }\n{"k": "\xc3\xa9"}\n'
KEPT = b'{"k": "a", "n": 1.50}\n{ "k":"\\u00e9" }\n'


def config(tmp_path, *rules, **options):
    path = tmp_path / "rules.yaml"
    path.write_text(json.dumps({"tenants": {"t": {"rules": rules}}, **options}))
    return path


def start(*arguments, **streams):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.Popen([*SIDECAR, "run", *map(str, arguments)], bufsize=0, **streams)


@pytest.mark.parametrize("kernel", ["", "python"])
def test_kept_lines_come_out_as_they_went_in_and_the_report_counts_them(kernel):
    done = sidecar("run", "--fields", "k", stdin=LINES, env={"SIDECAR_KERNEL": kernel})
    assert (done.returncode, done.stdout) == (0, KEPT)
    saved = len(LINES) - len(KEPT)
    assert done.stderr.decode().splitlines()[1].split()[:9] == f"default deduplicate 4 2 2 0 0 {saved} B".split()


@pytest.mark.parametrize(
    "variant",
    [
        LINES.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + LINES,
        b"\n" + LINES.replace(b"\n", b"\n \n"),
        LINES.rstrip(),
        gzip.compress(LINES[:30]) + gzip.compress(LINES[30:]),
    ],
    ids=["crlf", "bom", "blank lines", "no last line end", "gzip"],
)
def test_a_file_saved_another_way_gives_the_same_result(tmp_path, variant):
    (tmp_path / "in").write_bytes(variant)
    for done in (sidecar("run", "--fields", "k", tmp_path / "in"), sidecar("run", "--fields", "k", stdin=variant)):
        assert done.stdout.replace(b"\r\n", b"\n") == KEPT
        assert b"warning" not in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES.decode().encode("utf-16le"), b"UTF-16"),
        (LINES.replace(b"\n", b"\r"), b"CR alone"),
        (gzip.compress(LINES)[:-9], b"cut short"),
        (deflate(LINES, "zstd")[:-3], b"cut short"),
        (lzma.compress(LINES), b"xzcat"),
        (bz2.compress(LINES, 1), b"bzcat"),
    ],
    ids=["utf-16", "cr", "cut gzip", "cut zstd", "xz", "bzip2"],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(content, cause):
    done = sidecar("run", stdin=content)
    assert done.returncode == 1
    assert b"stdin: " in done.stderr
    assert cause in done.stderr


SAVED = [{"k": "é😀"}, {"k": "é😀"}, {"k": [2]}]
SAVED_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in SAVED)


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{SAVED_LINES}".encode("utf-16le"),
        deflate(f"\ufeff{SAVED_LINES}".encode("utf-16be"), "gzip"),
        deflate(SAVED_LINES.encode(), "zstd"),
        json.dumps(SAVED).encode(),
        json.dumps(SAVED, indent=2).encode("utf-16"),
        "\n".join(json.dumps(record, indent=2) for record in SAVED).encode(),
    ],
    ids=["utf-16le", "utf-16be in gzip", "zstd", "array", "indented array in utf-16", "indented objects"],
)
def test_other_ways_to_save_records_give_the_same_ones(content):
    done = sidecar("run", "-q", "--limit", 1, stdin=content)
    assert (done.returncode, list(map(json.loads, done.stdout.splitlines()))) == (0, SAVED[1:])


@pytest.mark.parametrize(
    "content",
    [b"a\ncaf\xe9\nb\n", b'{"k":1}\n{"k":"\xe9"}\n{"k":2}\n', "a\n\ud83d\nb\n".encode("utf-16", "surrogatepass")],
)
def test_a_line_that_cannot_be_decoded_passes_is_named_and_fails_the_run(content):
    done = sidecar("run", "-q", "--limit", 1, stdin=content)
    assert (done.returncode, done.stdout.count(b"\n")) == (1, 3)
    assert b"1 lines cannot be decoded, and were read as bytes: stdin line 2." in done.stderr


def test_summary_counts_the_dropped_copies():
    first, summary = map(json.loads, sidecar("run", "--summary", stdin=b'{"k": 1}\n' * 3).stdout.splitlines())
    assert (first, summary["dedup"]["count"], "id" in summary["dedup"]) == ({"k": 1}, 2, False)


def test_text_keeps_its_bytes_and_its_blank_lines():
    assert (
        sidecar("run", "--limit", "1", stdin=b"caf\xe9 1\r\n\nb\ncaf\xe9 22\n\nb").stdout
        == b"caf\xe9 1\r\n\nb\ncaf\xe9 22\n\n"
    )
    assert sidecar("run", "--normalize", "numbers,case", stdin=b"caf\xe9 1\nCAF\xe9 22\n").stdout == b"caf\xe9 1\n"


def test_a_line_that_is_not_json_passes_and_is_reported_by_number(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b'oops\n{"k":1}\n\n[1]\n{"k":1}\noops\n')
    done = sidecar("run", "--limit", "1", "in.jsonl", cwd=tmp_path)
    assert done.stdout == b'oops\n{"k":1}\n[1]\noops\n'
    assert b"3 lines are not JSON objects, and passed: in.jsonl line 1, in.jsonl line 4, in.jsonl line 6" in done.stderr


@pytest.mark.parametrize(
    "times",
    [
        [100, 105, 111],
        [1_700_000_000_000, 1_700_000_005_000, 1_700_000_011_000],
        ["2026-01-01T00:00:00Z", "2026-01-01 01:00:05.250+01:00", "2026/01/01 00:00:11,000"],
    ],
)
def test_windows_follow_the_records_own_time(times):
    lines = [json.dumps({"t": time, "k": 1}).encode() + b"\n" for time in times]
    done = sidecar("run", "--fields", "k", "--window", "10s", "--time-field", "t", stdin=b"".join(lines))
    assert done.stdout == lines[0] + lines[2]


def test_the_report_warns_of_what_would_otherwise_surprise():
    assert b"4 records lack a field" in sidecar("run", "--fields", "kk", stdin=LINES).stderr
    assert b"no --time-field" in sidecar("run", "--window", "1s", stdin=LINES).stderr
    assert b"4 records have no time" in sidecar("run", "--window", "1s", "--time-field", "k", stdin=LINES).stderr


def test_an_edit_leaves_the_other_fields_alone(tmp_path):
    path = config(tmp_path, {"type": "remove", "fields": ["x"]})
    line = '{"big":123456789012345678901234567890,"é":[null,1.5],"x":1}\n'
    assert sidecar("run", "-c", path, stdin=line.encode()).stdout.decode() == line.replace(',"x":1', "")


def test_records_choose_their_tenants_and_keep_their_order(tmp_path):
    path = config(tmp_path, {"type": "deduplicate"}, tenant_from="ns")
    lines = [b'{"ns":"t"}\n', b'{"ns":"other"}\n'] * 2
    done = sidecar("run", "-c", path, stdin=b"".join(lines))
    assert done.stdout == lines[0] + lines[1] * 2
    assert b"2 records were not reduced" in done.stderr
    assert sidecar("run", "-c", path, "--tenant", "t", stdin=b"".join(lines)).stdout == lines[0] + lines[1]


def test_msgpack_keeps_a_group_that_spans_blocks():
    start_marker = [[event_time(0xFFFFFFFF), {}], {"resource": {"a": 1}}]
    entries = [[[event_time(5), {}], {"k": n // 2, "pad": "x" * 100}] for n in range(8000)]
    done = sidecar("run", "--limit", "1", "--format", "msgpack", stdin=b"".join(map(packb, [start_marker, *entries])))
    out = unpack_all(done.stdout)
    assert [entry for entry in out if "k" in entry[1]] == entries[::2]
    assert out.count(start_marker) == out.count([[event_time(0xFFFFFFFE), {}], {}]) > 1


def test_what_is_held_is_written_before_bad_input_is_reported(tmp_path):
    path = config(tmp_path, {"type": "aggregate", "count_field": "n"}, limits={"chunk_size": "1KiB"})
    (tmp_path / "a").write_text("one\ntwo\n")
    (tmp_path / "b").write_text("x" * 2000)
    done = sidecar("run", "-c", path, tmp_path / "a", tmp_path / "b")
    assert (done.returncode, done.stdout) == (1, b'{"n":2}\n')
    assert b"limits.chunk_size" in done.stderr


def test_under_tail_it_answers_at_once_releases_on_time_and_stops_cleanly(tmp_path):
    rules = [{"type": "deduplicate", "window": "300ms", "summary": True}]
    rules.append({"type": "aggregate", "value": "v", "target": "vs", "window": "1h"})
    with start("-c", config(tmp_path, *rules)) as process:
        process.stdin.write(b'{"v":1}\n{"k":1}\n{"k":1}\n')
        assert process.stdout.readline() == b'{"k":1}\n'
        assert json.loads(process.stdout.readline())["dedup"]["count"] == 1
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == b'{"vs":[1]}\n'
        assert (process.wait(), b"3 in" in process.stderr.read()) == (130, True)


def test_into_head_it_ends_quietly(tmp_path):
    (tmp_path / "in").write_text("".join(f"line {n}\n" for n in range(200_000)))
    with start("--limit", "1", tmp_path / "in") as process:
        assert process.stdout.readline() == b"line 0\n"
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_a_long_file_shows_progress_on_a_terminal(tmp_path):
    (tmp_path / "in").write_text("".join(f"line {n}\n" for n in range(200_000)))
    terminal, its_end = pty.openpty()
    with start("--limit", "1", tmp_path / "in", stderr=its_end, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(its_end)
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):  # its output is not being read
            process.wait(1.2)
        process.stdout.read()
        assert b"MiB" in os.read(terminal, 65536).split(b"tenant")[0]
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--window", "soon"], b'--window: "soon" is not a duration'),
        (["--normalize", "uuid"], b'did you mean "uuids"?'),
        (["-c", "x.yaml", "--limit", "2"], b"does not go with -c"),
        (["-c", "absent.yaml"], b"absent.yaml: No such file"),
        (["absent.log"], b"absent.log: No such file"),
        (["."], b"the folder has no files"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, message):
    done = sidecar("run", *arguments, cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    "line",
    ["Mar  2 09:{:02}:00 web failed", "10.0.0.1 - - [02/Mar/2026:09:{:02}:00 +0000] GET", "E0302 09:{:02}:00.1 x"],
)
def test_windows_follow_the_dates_of_syslog_apache_and_glog(line):
    lines = "".join(line.format(minute) + "\n" for minute in (0, 1, 7, 8))
    rule = ["--normalize", "timestamps,numbers", "--window", "5m", "--time-field", "log"]
    done = sidecar("run", *rule, stdin=lines.encode())
    assert done.stdout.decode().splitlines() == [line.format(0), line.format(7)]
    assert b"warning" not in done.stderr


PAYMENTS = [f"payment failed user={1000 + n} reason=card_declined took={5 + n % 4}ms" for n in range(300)]
PANIC = "panic: boom\n\ngoroutine 1 [running]:\nmain.main()\n\t/app/main.go:9 +0x1d\n"


@pytest.mark.parametrize("kernel", ["", "python"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_with_no_rule_it_condenses_text_into_text_whose_counts_add_up(kernel, end):
    text = "".join(line + end for line in [*PAYMENTS, "link eth0 is down"]).encode()
    done = sidecar("run", stdin=text, env={"SIDECAR_KERNEL": kernel})
    lines = done.stdout.decode().removesuffix(end).split(end)
    assert lines[0] == PAYMENTS[0] and "link eth0 is down" in lines and len(lines) < 10
    sample, note = lines[1].split("  ")
    assert sample in PAYMENTS and re.fullmatch(r"\[repeated \d+ times; took: 5ms … 8ms\]", note)
    counts = [int(found[1]) if (found := re.search(r"repeated (\d+) times", line)) else 1 for line in lines]
    assert sum(counts) == 301
    report = [line.split() for line in done.stderr.decode().splitlines()]
    assert report[1][:4] == ["lines", "301", str(len(lines)), str(301 - len(lines))]
    assert report[2][3:5] == [str(len(done.stdout)), "B"]
    assert report[-1][0] == "299" and " ".join(report[-1][1:]) in PAYMENTS


def test_json_summaries_stay_json_and_top_patterns_cannot_control_a_terminal():
    records = [{"ts": n, "level": "info", "msg": f"\x9b2J {line}"} for n, line in enumerate(PAYMENTS)]
    done = sidecar("run", stdin="".join(json.dumps(record) + "\n" for record in records).encode())
    assert sum(json.loads(line).get("dedup", {"count": 1})["count"] for line in done.stdout.splitlines()) == 300
    assert '299  {"msg":"\\x9b2J payment failed' in done.stderr.decode()
    report = sidecar("run", stdin=b"\x1b]0;title\x07 caf\xe9 is open again\n" * 50).stderr.decode()
    assert "49  \\x1b]0;title\\x07" in report and report.replace("\n", "").isprintable()


def test_a_summary_of_deduplicate_is_still_a_json_line(tmp_path):
    path = config(tmp_path, {"type": "deduplicate", "window": "1h", "summary": True})
    first, summary = sidecar("run", "-c", path, stdin=b"a\na\na\n").stdout.splitlines()
    assert (first, json.loads(summary)["dedup"]["count"]) == (b"a", 2)


@pytest.mark.parametrize("kernel", ["", "python"])
def test_a_condensed_trace_has_its_blank_lines_inside_it(kernel):
    out = sidecar("run", stdin=(PANIC * 300).encode(), env={"SIDECAR_KERNEL": kernel}).stdout.decode()
    whole, summaries = re.subn(r"panic: boom +\[repeated \d+ times.*\n\[4 more lines left out\].*\n", "", out)
    assert summaries and whole == PANIC * whole.count("panic")
    assert 100 <= whole.count("panic") < 220  # the run may span two minutes


def test_beside_join_other_rules_still_pass_blank_lines_in_their_place(tmp_path):
    unless = {"field": "log", "equals": "keep"}
    path = config(tmp_path, {"type": "join", "preset": "go"}, {"type": "deduplicate", "unless": unless})
    text = f"a\n\n\nkeep\nkeep\n{PANIC}\nb\n"
    assert sidecar("run", "-c", path, stdin=f"{text}a\n{PANIC}".encode()).stdout.decode() == text


def test_beside_condense_an_edit_leaves_blank_lines_blank(tmp_path):
    path = config(tmp_path, {"type": "condense"}, {"type": "fingerprint"})
    first, blank, last = sidecar("run", "-c", path, stdin=b"up\n\ndown\n").stdout.splitlines()
    assert (json.loads(first)["log"], blank, json.loads(last)["log"]) == ("up", b"", "down")
