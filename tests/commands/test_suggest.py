"""`sidecar suggest`."""

import gzip
import itertools
import json
import random
import re
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta

import msgpack
import pytest
import yaml

from tests.support.rules import sidecar

START = 1_800_000_000


def logs(count=1500):
    rng = random.Random(0)
    for i in range(count):
        messages = [
            "health check ok",
            f"job {uuid.UUID(int=rng.getrandbits(128))} done",
            f"GET /orders/{rng.randrange(9999)} {rng.choice([200, 404])} in {rng.random():.3f}s",
            f"worker left with exit code {rng.choice([0, 137])} after {i} jobs",
            f"login user={''.join(rng.choices('ghijklmnop', k=7))}",
        ]
        yield {
            "time": datetime.fromtimestamp(START + i / 5, UTC).isoformat(),
            "offset": i * 90,
            "level": rng.choice(["info"] * 9 + ["error"]),
            "code": rng.choice(["200"] * 9 + ["503"]),
            "k8s": {"pod_name": f"web-{rng.randrange(3)}"},
            "msg": rng.choice(messages),
            **({"traceId": f"{rng.getrandbits(64):016x}", "took": rng.random()} if i % 3 == 0 else {}),
        }


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.fixture
def suggest(tmp_path):
    def suggest(content, *arguments, name="app log", env=None):
        (tmp_path / name).write_bytes(content)
        status, out, err = sidecar("suggest", *arguments, name, cwd=tmp_path, env=env)
        assert status == 0 and "Warning" not in err
        suggest.examples = err
        (tmp_path / "rules.yaml").write_text(out)
        assert sidecar("check", "-c", "rules.yaml", cwd=tmp_path)[0] == 0
        return out

    return suggest


def rules_in(out):
    return {name: tenant["rules"][0] for name, tenant in yaml.safe_load(out)["tenants"].items()}


def figures_in(out):
    """Records out and bytes saved, by candidate."""
    found = re.findall(r"(?m)^  (\w+):\n.*\n.*\n +# ([\d,]+) records go out.* and (\S+%) of the bytes", out)
    return {name: rest for name, *rest in found}


FILES = {
    "jsonl": ("app log", lambda: jsonl(logs()) + b"not json\n", []),
    "gzip": ("app.gz", lambda: gzip.compress(jsonl(logs()).replace(b"\n", b"\n\n")), []),
    "text": ("app.log", lambda: "".join(f"{r['time']} {r['msg']}\n" for r in logs()).encode(), ["--window", "10s"]),
    "untimed text": ("app.log", lambda: "".join(f"{r['msg']}\n" for r in logs()).encode(), ["--no-summary"]),
    "msgpack": ("app.msgpack", lambda: b"".join(msgpack.packb([START + i, r]) for i, r in enumerate(logs())), []),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_printed_command_reproduces_every_figure(suggest, tmp_path, kind):
    name, content, arguments = FILES[kind]
    out = suggest(content(), *arguments, name=name)
    (command,) = re.findall(r"(?m)^#   (.*sidecar run .*)$", out)
    figures = figures_in(out)
    assert list(figures) == list(rules_in(out)) and "condense" in figures
    assert ("UPPER BOUNDS" in out) == (kind == "untimed text")
    for candidate, (emitted, saved) in figures.items():
        line = re.sub(r"--tenant \w+", f"--tenant {candidate}", command)
        line = line.replace("sidecar run", f"{sys.executable} -m sidecar run").replace("FILE", f"'{name}'")
        report = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert re.search(rf", {emitted} out \(.*\): {re.escape(saved)} of the bytes saved", report), report


def test_pick_prints_one_candidate_as_the_default_tenant(suggest):
    content = b"it is up\n" * 300
    assert rules_in(suggest(content, "--pick", "exact")) == {"default": rules_in(suggest(content))["exact"]}


def test_a_picked_rule_can_be_a_named_tenants_dry_run(suggest):
    options = ["--pick", "condense", "--tenant", "it's: #1", "--dry-run"]
    assert rules_in(suggest(jsonl(logs()), *options)).keys() == {"it's: #1"}
    assert "dry_run: true" in suggest(jsonl(logs()), *options)


def test_a_bom_crlf_and_the_kernel_change_no_rule(suggest):
    content = jsonl(logs(400))
    expected = rules_in(suggest(content))
    assert rules_in(suggest(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"))) == expected
    assert rules_in(suggest(content, env={"SIDECAR_KERNEL": "python"})) == expected


def test_odd_names_and_values_stay_text(suggest):
    names = ["a.b id", "it's: #id", "${HOME} id", "x\nmax_size: id", "нет id"]
    message = "a b\nmax_tenants: 1\u2028\x85\x1b[2J"
    records = [{"msg": message, **{f"k8s.label.{name}": "v" * 50 for name in names}}] * 300
    out = suggest(jsonl(records), name="x\ny")
    assert list(yaml.safe_load(out)) == ["tenants"] and out.replace("\n", "").isprintable()
    assert suggest.examples.replace("\n", "").isprintable()
    assert (
        len(rules_in(out)["metadata"]["fields"]) == 3
        and '["k8s.label.it\'s: #id"]' in rules_in(out)["metadata"]["fields"]
    )


def test_logs_with_no_repeats_get_no_rule(suggest):
    rng = random.Random(0)
    out = suggest("".join(" ".join(rng.choices("ghijklmnopqrs", k=12)) + "\n" for _ in range(200)).encode())
    assert rules_in(out) == {} and "No rule would drop" in out


@pytest.mark.parametrize(
    "form",
    [
        "%b %d %H:%M:%S host app[1]: up",
        "[%a %b %d %H:%M:%S %Y] [notice] up",
        '::1 - - [%d/%b/%Y:%H:%M:%S +0000] "GET /"',
        "I%m%d %H:%M:%S.000 1 main.go:1] up",
        "%y/%m/%d %H:%M:%S INFO up",
        "app.log %Y-%m-%d %H:%M:%S up",
        '{"at": "%d/%b/%Y:%H:%M:%S +0000", "msg": "it is up"}',
    ],
)
def test_windows_follow_the_dates_that_shippers_parse(suggest, form):
    start = datetime(2026, 12, 31, 23, 55, tzinfo=UTC)
    lines = [(start + timedelta(seconds=second)).strftime(form) for second in range(610)]
    out = suggest("\n".join(lines).encode(), "--no-summary")
    assert "span 0:10:09" in out and "UPPER BOUNDS" not in out and "--time-field" in out


def test_a_line_with_no_date_has_the_time_of_the_one_before(suggest):
    events = (
        f"Mar  2 09:{minute:02}:00 failed\n" * 3 + "  at main\nFeb 31 09:00:00 odd\n" for minute in range(0, 60, 2)
    )
    out = suggest("".join(events).encode(), "--no-summary", "--time-field", "log")
    assert figures_in(out)["exact"][0] == "90" and "span 0:58:00" in out


def test_a_rule_that_makes_the_output_larger_is_not_offered(suggest):
    content = "".join(f"{word}\n" * 2 for word in map("".join, itertools.product("ghijk", repeat=3))).encode()
    out = suggest(content)
    assert rules_in(out) == {} and "Try --no-summary" in out
    assert list(rules_in(suggest(content, "--no-summary"))) == ["condense", "exact"]


def test_it_reads_only_the_start_of_an_endless_input():
    with subprocess.Popen(["yes", "retry 1 of 5"], stdout=subprocess.PIPE) as endless:
        command = [sys.executable, "-m", "sidecar", "suggest", "--sample", "3000", "-"]
        done = subprocess.run(command, stdin=endless.stdout, capture_output=True, text=True)
        endless.kill()
    assert done.returncode == 0 and "the first 3,000 records" in done.stdout


def test_long_lines_end_the_sample_early(suggest):
    out = suggest((b"word " * 20_000 + b"\n") * 100, "--sample", "100")
    assert 10 <= int(re.search(r"the first (\d+) records", out)[1]) <= 14


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (b"", [], "it has no records"),
        (b"\n\r\n", [], "it has no records"),
        (b"text\n", ["--format", "jsonl"], "try --format text"),
        (b"\xc1", ["--format", "msgpack"], "not msgpack records"),
        ("abc\nabc\n".encode("utf-16le"), [], "UTF-16"),
        (b'{"a":1}\n', ["--time-field", "ts"], 'at "ts"'),
        (b'{"a":1}\n' * 300, ["--pick", "bold"], "choose from condense, exact, metadata"),
        (b'{"a":1}\n', ["--window", "soon"], "not a duration"),
    ],
)
def test_bad_input_is_named(tmp_path, content, arguments, words):
    (tmp_path / "in").write_bytes(content)
    status, out, err = sidecar("suggest", *arguments, tmp_path / "in")
    assert status != 0 and out == "" and words in err


def test_condense_is_offered_with_only_the_options_that_were_given(suggest):
    content = jsonl(logs(400))
    assert rules_in(suggest(content, "--pick", "condense")) == {"default": {"type": "condense"}}
    rule = rules_in(suggest(content, "--window", "10m", "--no-summary"))["condense"]
    assert rule == {"type": "condense", "window": "10m", "summary": False}


@pytest.mark.parametrize(("name", "scale"), [("ts", 1), ("createdAt", 1000), ("timeUnixNano", 10**9)])
def test_a_number_is_a_time_only_if_its_name_says_so(suggest, name, scale):
    records = [{"built": "2020-01-01T00:00:00Z", "id": START + 2 * n, name: (START + n) * scale} for n in range(61)]
    assert f'times are in "{name}" and span 0:01:00' in suggest(jsonl(records))
    assert "UPPER BOUNDS" in suggest(jsonl({"id": START + n, "took_time": n, "code": "200"} for n in range(61)))
