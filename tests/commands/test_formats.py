"""The kinds of file that `run`, `suggest` and `explain` read or refuse."""

import codecs
import gzip
import io
import json
import random
import signal
import subprocess
import tarfile
import tracemalloc

import pytest

from sidecar.chunk import SECOND, fields, pack, sources
from sidecar.errors import SidecarError
from sidecar.kernel.types import Bounds
from sidecar.offline.formats import Decoder
from tests.support.server import SIDECAR, sidecar

NINE = 1_772_442_000  # 2026-03-02T09:00:00Z


def cri(second, text, stream="stdout", tag="F"):
    return f"2026-03-02T09:00:{second:02}.1Z {stream} {tag} {text}\n".encode()


def docker(second, text, stream="stdout"):
    return json.dumps({"log": text, "stream": stream, "time": f"2026-03-02T09:00:{second:02}.1Z"}).encode() + b"\n"


def otlp(*logs, service="cart"):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}
    return {"resourceLogs": [{"resource": resource, "scopeLogs": [{"scope": {"name": "s"}, "logRecords": list(logs)}]}]}


def otlp_log(second, text):
    return {"timeUnixNano": str((NINE + second) * SECOND), "body": {"stringValue": text}}


def line(value):
    return json.dumps(value).encode() + b"\n"


def decoded(data, given=None, size=1 << 18, bounds=Bounds()):  # noqa: B008
    """The records of `data` when it comes in blocks of `size`, after a first block that is enough to recognise it."""
    decoder, first = Decoder(given, b"", bounds), 0 if given else 4096
    blocks = [data[:first], *(data[at : at + size] for at in range(first, len(data), size))]
    chunks = [chunk for _, chunk in decoder.chunks("in", filter(None, blocks))]
    return [fields(r) if r.body else r.source for chunk in chunks for r in chunk.records()], chunks, decoder


def once(data, *arguments, **options):
    done = sidecar("run", "--limit", 1, *arguments, stdin=data, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr.decode()


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("app.log"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        *(("up\r\nup\n".encode(name), "see iconv") for name in ("utf-16le", "utf-16be", "utf-32", "utf-32be")),
        ("ошибка\n".encode("utf-16le"), "it is binary"),
        ("up\nup\n".encode("utf-16")[:-1], "UTF-16 is cut short"),
        (gzip.compress(b"x\n"), "compressed twice"),
        (tar(), "a tar archive"),
        (b"LPKSHHRH" + bytes(99), "journalctl"),
        (random.Random(1).randbytes(5000), "it is binary"),
        (pack(["tag", [[NINE, {"a": 2}]] * 50]), "not msgpack records"),
        (pack(["tag", NINE, {"log": "it is\nup"}]) * 2, "not msgpack records"),
        (pack({"log": "it is\nup"})[:-1], "ends inside a value"),
        (b'[{"a":1},{"a":', "at byte 8.*cut short"),
        (b'{"Records":[{"a":1},{"a":', "at byte 19.*cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(data, words):
    with pytest.raises(SidecarError, match=f"^in: .*{words}"):
        decoded(data)


@pytest.mark.parametrize("command", ["run", "suggest"])
def test_parquet_is_refused_by_name(tmp_path, command):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"a": ["x\n", "x\n"]}), tmp_path / "a")
    done = sidecar(command, tmp_path / "a")
    assert (done.returncode, done.stdout) == (1, b"") and b"it is Parquet" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        b"up\nup\n" + line({"a": 1}) + b"up\n",
        b"\x93caf\xe9\x94 is open\n",
        b"\x81\n",
        b"\xdcber \x84a\x93\n",
        b"8=FIX.4.2\x019=1\x0135=A\x01\xe9\x01\n",
        b"\x1b[32mup\x1b[0m\x07\x08\n",
        b"a C string\0\nanother\0\n",
        b"PAR1 is down\n",
        b'[{"a":1}] was sent\n',
    ],
)
def test_odd_text_is_still_text(text):
    _, chunks, decoder = decoded(text)
    assert (decoder.format, b"".join(map(sources, chunks))) == ("text", text)


def test_one_json_line_does_not_flip_text_and_a_trace_does_not_flip_json():
    out, report = once(b'up\nup\n{"a":1}\nup\n')
    assert out == b'up\n{"a":1}\n' and "--format jsonl" in report
    assert decoded(line({"a": 1}) + b"Exception\n" + b"\tat a.B\n" * 30 + line({"a": 1}))[2].format == "jsonl"


@pytest.mark.parametrize("value", [{"a": 1}, [NINE, {"a": 1}], [[NINE, {}], {"a": 1}]])
def test_msgpack_is_recognised_under_any_name(tmp_path, value):
    (tmp_path / "a.bin").write_bytes(pack(value) * 2)
    assert once(b"", tmp_path / "a.bin")[0] == pack(value)


LONG = {"log": "it is up\n" * 9000}


@pytest.mark.parametrize(
    ("value", "records"),
    [
        (LONG, [LONG]),
        ([[NINE, {}], LONG], [LONG]),
        ([[NINE, {"log": "it is up\n" * 90}]] * 90, [{"log": "it is up\n" * 90}] * 90),
    ],
    ids=["record", "entry", "array"],
)
def test_msgpack_is_recognised_when_its_first_value_is_long(value, records):
    assert decoded(pack(value))[0] == records


def test_a_hole_is_skipped_and_noted():
    out, report = once(b'{"a":1}' + bytes(64) + b'{"a":1}')
    assert out == b'{"a":1}\n' and "skipped 64 NUL bytes in stdin" in report


@pytest.mark.parametrize("size", [1, 2, 3, 5, 64, 1000])
def test_holes_are_the_same_in_blocks_of_any_size(size):
    data = bytes(90) + b"one\n\0two\nthr" + bytes(9) + b"four" + bytes(4) + b"\nfi\0\0ve\n" + bytes(70)
    records, _, decoder = decoded(data, "text", size)
    assert [record["log"] for record in records] == ["one", "two", "thr", "four", "fi\0\0ve"]
    assert "skipped 174 NUL bytes" in next(decoder.notes())


@pytest.mark.parametrize("kernel", ["", "python"])
def test_nan_and_infinity_are_values(kernel):
    lines = b'{"a":NaN}\n{"a":null}\n{"a":[Infinity]}\n{"a":[-Infinity]}\n{"a":"NaN"}\n'
    out, report = once(lines * 2, env={"SIDECAR_KERNEL": kernel})
    assert out == lines and "warning" not in report


def test_objects_need_no_line_end_between_them():
    assert once(b'{"a":1}{"a":1}')[0] == b'{"a":1}\n'
    out, report = once(b'{"a":1} {"a":2}{"a":NaN}\n' + codecs.BOM_UTF8 + b'{"a":2}\nx}{"a":3}\n{"a":2}{"b')
    assert out == b'{"a":1}\n{"a":2}\n{"a":NaN}\nx}{"a":3}\n{"b\n' and "stdin line 3, stdin line 4" in report


@pytest.mark.parametrize("size", [50, 1 << 18])
def test_braces_inside_strings_never_split_an_object(size):
    seeded = random.Random(size)
    texts = ["".join(seeded.choices(["}{", '"', "\\", ",", ":", " ", "a", "]", "é"], k=4)) for _ in range(1500)]
    records = [{"k": [a, {b: c}], c: a} for a, b, c in zip(texts[::3], texts[1::3], texts[2::3], strict=True)]
    joined = "".join(map(json.dumps, records)).encode()
    assert decoded(joined, None, size, Bounds(size_bytes=5000))[0] == records
    assert decoded(json.dumps({"Records": records}, ensure_ascii=False).encode(), None, size)[0] == records


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("saved", [bytes, gzip.compress, lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")])
def test_cloudtrail_is_read_as_its_events_with_their_times(indent, saved):
    events = [{"eventTime": f"2026-03-02T09:00:{second:02}Z", "a": "x\ny"} for second in (0, 5, 20)]
    files = [json.dumps({"Records": part}, indent=indent).encode() for part in (events[:2], [], events[2:])]
    out, report = once(saved(b"".join(files)), "--fields", "a", "--window", "10s")
    assert list(map(json.loads, out.splitlines())) == events[::2]
    assert "--format cloudtrail" in report and "warning" not in report


def test_records_is_unwrapped_only_if_it_is_all_that_there_is():
    assert once(b'{"Records":[{"a":1},{"a":1}]}')[0] == b'{"a":1}\n'
    event = {"Records": [{"a": 1}]}
    assert decoded(line(event), "jsonl")[0] == [event]
    assert decoded(line(event | {"id": 7}))[0] == [event | {"id": 7}]
    assert decoded(line(event) + line({"a": 1}))[0] == [event, {"a": 1}]


@pytest.mark.parametrize("arguments", [[], ["--format", "cri"]])
def test_a_cri_line_is_the_message_in_it(arguments):
    out, report = once(gzip.compress(cri(0, "up") + cri(1, "up")), "--fields", "log", *arguments)
    assert out == cri(0, "up") and ("--format cri" in report) == (not arguments)


SPLIT = {
    "cri": [cri(0, "he", tag="P"), cri(1, "oops", "stderr"), cri(2, "l ", tag="P"), cri(3, "lo"), cri(4, "hel lo")],
    "docker": [
        docker(0, "he"),
        docker(1, "oops\n", "stderr"),
        docker(2, "l "),
        docker(3, "lo\n"),
        docker(4, "hel lo\n"),
    ],
}


@pytest.mark.parametrize("kernel", ["", "python"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("name", SPLIT)
def test_the_parts_of_a_line_are_one_record_and_leave_as_they_came(name, end, kernel):
    first, other, second, third, repeat = (each[:-1] + end for each in SPLIT[name])
    data = first + other + b"junk\n" + second + third + repeat + first
    out, report = once(data, "--fields", "log", "--window", "9s", env={"SIDECAR_KERNEL": kernel})
    assert out == other + b"junk\n" + first + second + third + first
    assert report.count("warning") == 1 and "stdin line 3" in report


@pytest.mark.parametrize("name", SPLIT)
def test_parts_are_joined_across_blocks_up_to_a_limit(name):
    records, chunks, _ = decoded(b"".join(SPLIT[name]), name, 7)
    assert [record["log"].strip() for record in records] == ["oops", "hel lo", "hel lo"]
    assert [time_ns // SECOND - NINE for chunk in chunks for time_ns in chunk.times()] == [1, 0, 4]
    records, _, _ = decoded(SPLIT[name][0] * 100, name, 7, Bounds(size_bytes=500))
    assert len(records) > 5 and "".join(record["log"] for record in records) == "he" * 100


def test_a_shippers_records_with_dockers_fields_are_not_joined():
    assert [record["log"] for record in decoded(docker(0, "a") + docker(1, "b"))[0]] == ["a", "b"]


def test_a_signal_does_not_lose_an_open_line():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*SIDECAR, "run", "-q", "--limit", "1"], bufsize=0, **pipes) as process:
        process.stdin.write(cri(0, "up") + cri(1, "a", tag="P") + cri(2, "b", "stderr", "P"))
        assert process.stdout.readline() == cri(0, "up")
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == cri(1, "a", tag="P") + cri(2, "b", "stderr", "P")


def test_summaries_and_joined_traces_are_cri_lines_too(tmp_path):
    out = sidecar("run", stdin=b"".join(cri(0, f"payment failed user={1000 + n}") for n in range(200))).stdout
    assert b"  [repeated " in out and all(each.startswith(cri(0, "pay")[:-1]) for each in out.splitlines())
    (tmp_path / "c.yaml").write_text(
        "tenants: {t: {rules: [{type: join, preset: java}, {type: deduplicate, fields: [log]}]}}"
    )
    trace = cri(0, "java.lang.IllegalStateException: no") + cri(0, "\tat a.B.c(B.java:1)")
    assert sidecar("run", "-c", tmp_path / "c.yaml", stdin=trace * 2).stdout == trace


@pytest.mark.parametrize("kernel", ["", "python"])
@pytest.mark.parametrize("indent", [None, 2])
def test_otlp_is_read_as_logs_and_written_as_otlp(indent, kernel):
    values = [{"intValue": "7"}, {"doubleValue": "NaN"}, {"bytesValue": "/w=="}, {"boolValue": False}]
    rich = otlp_log(0, "up") | {"traceId": "ab" * 16, "severityNumber": 9}
    rich["attributes"] = [{"key": "k", "value": {"arrayValue": {"values": values}}}]
    metrics = {"resourceMetrics": [{"scopeMetrics": []}]}
    requests = [otlp(rich, otlp_log(1, "up")), metrics, otlp(otlp_log(2, "up"), otlp_log(20, "up"))]
    requests.append(otlp(otlp_log(21, "up"), service="bank"))
    data = gzip.compress("\n".join(json.dumps(request, indent=indent) for request in requests).encode())
    key = ["--fields", 'body,resource."service.name"', "--window", "10s"]
    out, report = once(data, *key, env={"SIDECAR_KERNEL": kernel})
    assert list(map(json.loads, out.splitlines())) == [otlp(rich), metrics, otlp(otlp_log(20, "up")), requests[3]]
    assert "--format otlp" in report and "1 lines are not OTLP logs" in report


def test_otlp_may_start_inside_a_line_and_lack_line_ends():
    request = line(otlp(otlp_log(0, "up")))
    records, _, decoder = decoded(request[9:] + request + request.strip() * 2)
    assert [records[0], *(record["body"] for record in records[1:])] == [request[9:], "up", "up", "up"]
    assert "in line 1 (offset 0: not JSON" in decoder.about_unparsed()


def test_an_otlp_summary_is_a_log_with_an_attribute():
    out = sidecar("run", stdin=line(otlp(*(otlp_log(0, f"payment failed user={n}") for n in range(200))))).stdout
    assert sum(each.get("attributes", {}).get("dedup", {"count": 1})["count"] for each in decoded(out)[0]) == 200


def test_each_file_of_a_folder_has_its_own_format(tmp_path):
    files = {"a": b"", "b": b"up\nup\n", "c.gz": gzip.compress(line({"log": "x"}) * 2), "d": cri(0, "y") + cri(1, "y")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    out, report = once(b"", "--fields", "log", tmp_path)
    assert out == b"up\n" + line({"log": "x"}) + cri(0, "y") and "1 text, 1 jsonl, 1 cri" in report
    (tmp_path / "e").write_bytes(pack({"a": 1}))
    assert b"e: it is msgpack, but an earlier file is" in sidecar("run", tmp_path).stderr


EVENTS = [{"eventTime": f"2026-03-02T09:00:{n:02}Z", "msg": "it is up"} for n in range(60)]
HOLDING_60 = {
    "cri": b"".join(cri(n, "it is", tag="P") + cri(n, " up") for n in range(60)),
    "docker": b"".join(docker(n, "it is") + docker(n, " up\n") for n in range(60)),
    "cloudtrail": json.dumps({"Records": EVENTS}, indent=2).encode(),
    "otlp": line(otlp(*(otlp_log(n, "it is up") for n in range(60)))),
    "jsonl": "".join(map(json.dumps, EVENTS)).encode(),
}


@pytest.mark.parametrize("name", HOLDING_60)
def test_suggest_and_explain_see_the_same_records(tmp_path, name):
    (tmp_path / "in").write_bytes(HOLDING_60[name])
    out = sidecar("suggest", "--sample", 50, tmp_path / "in").stdout.decode()
    assert "the first 50 records" in out and f"read as {name}" in out and "span 0:00:49" in out
    (tmp_path / "c.yaml").write_text("tenants: {t: {rules: [{type: deduplicate}]}}")
    out = sidecar("explain", "-c", tmp_path / "c.yaml", stdin=HOLDING_60[name]).stdout.decode()
    assert "record 60: {" in out and "record 61" not in out and out.count("it is up") >= 60


@pytest.mark.parametrize(
    ("start", "block"),
    [
        (b'{"Records":[', b'{"a":"%b"},' % (b"x" * 999) * 64),
        (b"", b'{"a":"%b"}' % (b"x" * 999) * 64),
        (b"", bytes(1 << 16)),
    ],
    ids=["cloudtrail", "no line ends", "a hole"],
)
def test_memory_does_not_grow_with_a_file_that_has_no_line_end(start, block):
    blocks = iter([start + block, *[block] * 200, b'{"a":1}]}' if start else b'{"a":1}'])
    tracemalloc.start()
    try:
        count = sum(len(chunk) for _, chunk in Decoder(None, b"", Bounds()).chunks("in", blocks))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 201 * block.count(b"{") + 1 and peak < 4 << 20
