"""`sidecar test`."""

import json

import pytest

from tests.support.rules import sidecar

RULES = """\
listen: {grpc: {address: "${UNSET_ADDRESS}"}}
tenants:
  shop:
    token: ${UNSET_TOKEN}
    rules: [{type: deduplicate, fields: [$TAG, msg], window: 10s}]
    tests:
      - name: a window closes
        input: [{t: 0, record: {msg: a, n: 1}}, {t: 10, record: {msg: a, n: 2}}, {t: 11, record: {msg: a, n: 3}}]
        output: [{n: 1, msg: a}, {msg: a, n: 3}]
      - name: state is fresh, tags count, and ${THIS} is text
        input: [{record: {msg: a}}, {record: {msg: a}, tag: other}, {record: {msg: "${THIS}"}}]
        output: [{msg: a}, {msg: a}, {msg: "${THIS}"}]
  web:
    rules: [{type: aggregate, count_field: n, window: 5s, clock: arrival}]
    tests:
      - name: timers fire between records
        input: [{t: 1, record: {}}, {record: {}}, {t: 7, record: {}}]
        output: [{n: 2}, {n: 1}]
"""


@pytest.fixture
def run(tmp_path):
    def run(content, *arguments):
        (tmp_path / "rules.yaml").write_bytes(content.encode())
        return sidecar("test", "-c", "rules.yaml", *arguments, cwd=tmp_path)

    return run


def one_case(records, output, rules=(), name="case"):
    case = {"name": name, "input": [{"record": record} for record in records], "output": output}
    return json.dumps({"tenants": {"shop": {"rules": list(rules), "tests": [case]}}})


@pytest.mark.parametrize("content", [RULES, "\ufeff" + RULES.replace("\n", "\r\n\r\n")], ids=["plain", "bom-crlf"])
def test_cases_pass_without_the_secrets_of_the_server(run, content):
    status, out, _ = run(content)
    assert (status, out.splitlines()[0], out.splitlines()[-1]) == (
        0,
        "ok    shop: a window closes",
        "3 passed, 0 failed",
    )


def test_cases_are_chosen_by_tenant_and_by_name(run):
    assert run(RULES, "--tenant", "web")[1] == "ok    web: timers fire between records\n1 passed, 0 failed\n"
    assert run(RULES, "-k", "WINDOW")[1] == "ok    shop: a window closes\n1 passed, 0 failed\n"


def test_a_failure_shows_the_records_the_fields_and_what_the_rules_did(run):
    records = [{"k": 1}, {"k": 1}, {"n": {"x": [1, "2"]}, "extra": 0}]
    status, out, _ = run(one_case(records, [{"k": 1}, {"n": {"x": [1, 2]}}], [{"type": "deduplicate", "fields": "k"}]))
    assert status == 1
    assert out.splitlines() == [
        "FAIL  shop: case",
        "      records expected: 2, got: 2",
        '        {"k": 1}',
        '      - {"n": {"x": [1, 2]}}',
        '      + {"extra": 0, "n": {"x": [1, "2"]}}',
        '          n.x[1]: expected 2 (a whole number), got "2" (text)',
        "          extra: expected nothing, got 0",
        '      rule "deduplicate": 3 received, 1 suppressed, 1 lacked a field',
        "0 passed, 1 failed",
    ]


@pytest.mark.parametrize(
    ("records", "output", "words"),
    [
        ([{"a": 1}], [{"a": 1.0}], "expected 1.0 (a decimal), got 1 (a whole number)"),
        ([{"a": 1}], [{"a": True}], "expected true (true or false), got 1"),
        ([{}], [{"a": None}], "expected null, got nothing"),
        ([{"a": 1}], [], '+ {"a": 1}'),
        ([{"a": 1}, {"a": 2}], [{"a": 2}, {"a": 1}], "in another order"),
    ],
)
def test_types_strays_and_order_count(run, records, output, words):
    status, out, _ = run(one_case(records, output))
    assert status == 1 and words in out


def test_text_cannot_steer_the_terminal(run):
    _, out, _ = run(one_case([{"\x1b[2J": "\x9b1m"}], [{}], name="x\x1b[31m\nok"))
    assert "x\\x1b[31m\\nok" in out and out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        ("tenants: {shop: {}}", [], "no case to run"),
        (RULES, ["-k", "nothing"], 'none has "nothing" in its name'),
        (RULES, ["--tenant", "shpo"], 'no tenant "shpo"; it has: shop, web'),
        (one_case([{"a": 2**70}], []), [], 'test "case", input 1: no record can hold'),
        (RULES.replace("output:", "ouput:"), [], 'did you mean "output"'),
    ],
    ids=["no cases", "name", "tenant", "value", "option"],
)
def test_what_cannot_be_run_is_an_error(run, content, arguments, words):
    status, _, err = run(content, *arguments)
    assert status == 1 and words in err
