"""`sidecar explain`."""

import json
import re

import pytest

from tests.support.rules import sidecar

CONFIG = """\
tenant_from: k8s.ns
exempt: {field: audit, equals: true}
retain: {dir: retained}
tenants:
  shop:
    match: shop-*
    exempt: {inside: log, any: [{field: level, equals: error}, {field: status, gte: 500}]}
    rules:
      - {type: remove, fields: [secret]}
      - {type: deduplicate, fields: [log], normalize: [numbers], window: 10s, unless: {field: $TAG, equals: raw}}
  trial:
    rules: [{type: deduplicate, dry_run: true, when: {field: n, matches: "1"}}]
  quiet:
    paused: true
    rules: [{type: deduplicate}]
  flows:
    rules:
      - {type: fingerprint, ignore: [ts]}
      - {type: deduplicate, fields: [level], endpoints: [a, b], normalize: [numbers], limit_bytes: 10B, every: 2}
      - {type: aggregate, merge: last}
  java:
    rules: [{type: join, preset: java}, {type: deduplicate}]
  default:
    rules: [{type: condense}]
"""


@pytest.fixture
def explain(tmp_path):
    def explain(*arguments, stdin=b""):
        (tmp_path / "c.yaml").write_text(CONFIG)
        arguments = [json.dumps(each) if isinstance(each, dict) else each for each in arguments]
        status, out, errors = sidecar("explain", "-c", "c.yaml", *arguments, stdin=stdin, cwd=tmp_path)
        assert not (tmp_path / "retained").exists()
        return out if not status else errors

    return explain


def results(out):
    return re.findall(r"result: (\w+)", out)


def test_it_shows_the_tenant_the_conditions_the_key_and_the_repeat(explain):
    out = explain({"k8s.ns": "shop-1", "log": "status=200"}, {"k8s.ns": "shop-1", "log": "status=201", "secret": 1})
    assert out.split("\n\n")[1].splitlines()[1:] == [
        '  tenant "shop-1", because k8s.ns is "shop-1", found at ["k8s.ns"]',
        '  it gets the rules of "shop", because its "match" has this name',
        "  the top level's exempt is false: audit equals true (it is absent)",
        "  the tenant's exempt is false: any of these inside log",
        '    false: level equals "error" (it is absent)',
        '    false: status gte 500 (it is "201")',
        '  rule "remove"',
        '    changed to {"k8s.ns":"shop-1","log":"status=201"}',
        '  rule "deduplicate"',
        '    unless is false: $TAG equals "raw" (it is "")',
        '    key: log is "status=201", and after masks "status=<number>"',
        "    dropped, as a repeat of record 1",
        '  result: dropped by rule "deduplicate"',
    ]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--tenant=shop", "level=error", "level=error"], "skipped, because the record is exempt"),
        (["--tenant=shop", "--text", *[{"status": 503}] * 2], "true: status gte 500 (it is 503)"),
        (["--tenant=shop", "--tag=raw", "a", "a"], "skipped, because unless is true"),
        (["--tenant=quiet", "a", "a"], "skipped, because the tenant is paused"),
        (["--tenant=shop", {}, {}], "kept, because it lacks a field"),
        (["--tenant=shop", "--time-field=t", {"log": "a", "t": 1}, {"log": "a", "t": 12}], "record 1 has expired"),
        (["--tenant=trial", {"n": "1"}, {"n": "1"}], "dry run, so nothing changes; otherwise: dropped"),
        (["--tenant=trial", {"n": 1}, {"n": 1}], 'it is 1, but "matches" needs a string'),
        (["--tenant=trial", {}, {}], 'warning: tenant "trial", rule "deduplicate": in 2 records, the field n'),
        ([{"k8s.ns": "x" * 5000}] * 2, "past limits.tenant_length"),
        (['{"cut', "other"], "read as a line of text"),
    ],
)
def test_why_a_repeat_is_kept(explain, arguments, reason):
    out = explain(*arguments)
    assert (results(out), reason in out) == (["kept", "kept"], True), out


def test_a_pattern_is_learned_as_run_learns_it(explain, tmp_path):
    names = ["alice", "bob", "carol", "dave", "erin", "frank", "gina", "hugo", "ivan", "judy"]
    lines = "".join(json.dumps({"log": f"session opened for user {name} port 22"}) + "\n" for name in names).encode()
    out = explain(stdin=lines)
    *kept, summary = map(json.loads, sidecar("run", "-q", stdin=lines)[1].splitlines())
    assert results(out) == ["kept"] * len(kept) + ["dropped"] * summary["dedup"]["count"]
    assert f"pattern {summary['dedup']['id']}\n    dropped and counted" in out


def test_a_lone_repeat_and_a_joined_record_are_followed_to_the_end(explain):
    assert 'sent: {"log":"a 2"}' in explain("a 1", "a 2")
    out = explain("--tenant=java", *["java.lang.Error: x", "\tat a.b(C.java:1)", "next"] * 2)
    assert results(out) == ["held", "held", "kept", "held", "held", "dropped"]
    assert "dropped, as a repeat of a released record" in out


@pytest.mark.parametrize(
    "stdin",
    [
        b'\xef\xbb\xbf{"k8s.ns":"shop","log":"a"}\r\n\r\n',
        b'{\n  "k8s.ns": "shop",\n  "log": "a"\n}',
        b'{"time":null,"tenant":"shop","tag":"","record":{"log":"a"}}\n',
    ],
)
def test_other_spellings_of_a_record(explain, stdin):
    out = explain(stdin=stdin)
    assert (results(out), 'tenant "shop"' in out, 'key: log is "a"' in out) == (["kept"], True, True)


@pytest.mark.parametrize("indent", [None, 2])
def test_several_records_as_jq_prints_them(explain, indent):
    records = [{"k8s.ns": "shop", "log": "a", "pod": {"id": number}} for number in range(3)]
    wanted = explain(*records)
    assert results(wanted) == ["kept", "dropped", "dropped"]
    assert explain(stdin=json.dumps(records, indent=indent).encode()) == explain(json.dumps(records)) == wanted
    assert explain(stdin="".join(json.dumps(each, indent=indent) + "\r\n" for each in records).encode()) == wanted


def test_it_shows_endpoints_limits_and_ignored_fields(explain):
    there, back = ({"k8s.ns": "flows", "level": "3", "a": a, "b": b, "ts": 7} for a, b in ("xy", "yx"))
    out = explain(there, back, back)
    assert results(out) == ["held", "dropped", "held"]
    for line in (
        "ignore: ts is 7",
        'key: level is "3", and after masks "3"',
        'key, in either direction: b is "x"',
        "as a repeat of record 1; the limit lets 10B of each key pass, and then one in 2",
        "unless a later record with its key replaces it",
    ):
        assert line in out


def test_records_stay_text(explain):
    odd = "\x1b[2J\x9b\u202e\nresult: forged"
    out = explain("--tag", odd, {"k8s.ns": odd, odd: odd, "log": odd}, odd) + explain(stdin=b"\xff\x1b]0;x\x07\n")
    assert all(line.isprintable() and not line.startswith("result") for line in out.split("\n"))
    assert out.count("\n  result: kept") == 4


def test_too_little_or_too_much_input_is_refused(explain):
    assert "no record to explain" in explain(stdin=b"\n")
    assert "at most 1,000 records" in explain(stdin=b"a\n" * 1001)
