"""A bad option fails when it is loaded, naming its place. A value of the wrong type costs no record."""

import json

import pytest

from sidecar.chunk import Chunk, Record
from sidecar.config.load import load
from sidecar.errors import ConfigError
from sidecar.offline.replay import Replay
from sidecar.rules.base import Outcome
from tests.support.rules import config_of, exactly, fed


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"type": "deduplicate", "normalize": ["case", {"pattern": "(?=x)"}]}, 'option "normalize[1]": not a pattern'),
        ({"type": "deduplicate", "normalize": [{"keep": "("}]}, 'option "normalize[0]": not a pattern'),
        ({"type": "deduplicate", "normalize": ["number"]}, 'did you mean "numbers"'),
        ({"type": "deduplicate", "normalize": [{"words": ["a b"]}]}, "not a single word"),
        ({"type": "deduplicate", "summary": True, "interval": 5}, '"interval" does not go with'),
        ({"type": "deduplicate", "when": {"field": "a"}}, 'option "when": give a field with one of'),
        ({"type": "deduplicate", "unless": {"any": [{"field": "a", "matches": r"\1"}]}}, 'option "unless.any[0]"'),
        ({"type": "aggregate"}, 'give "target", "count_field" or "merge"'),
        ({"type": "aggregate", "merge": {"a": "summ"}}, 'did you mean "sum"'),
        ({"type": "aggregate", "target": "a", "wrong_type": "pass"}, '"wrong_type" needs "merge"'),
        ({"type": "aggregate", "merge": {"a": "retain", "a.b": "max"}}, "would overwrite each other"),
        ({"type": "aggregate", "merge": {"n": "sum"}, "count_field": "n"}, "would overwrite each other"),
        ({"type": "aggregate", "merge": {"a..b": "sum"}}, "is not a path"),
        ({"type": "aggregate", "target": "a", "count_field": "a.n"}, "would overwrite each other"),
        ({"type": "fingerprint", "method": "ipv4_network", "fields": "ip"}, "needs the prefix length"),
        ({"type": "fingerprint", "method": "punctuation", "fields": "a", "normalize": "case"}, '"normalize" does not'),
        ({"type": "copy", "from": "a", "to": "$TAG"}, 'option "to": the tag is not a field'),
        ({"type": "remove", "fields": []}, '"fields" is empty'),
    ],
)
def test_a_bad_rule_is_refused_with_its_place(tmp_path, rule, words):
    (file := tmp_path / "rules.yaml").write_text(json.dumps({"tenants": {"shop": {"rules": [{"name": "r", **rule}]}}}))
    with pytest.raises(ConfigError) as refusal:
        load(file)
    assert 'tenant "shop", rule "r"' in str(refusal.value) and words in str(refusal.value)


@pytest.mark.parametrize(
    ("rule", "record"),
    [
        ({"type": "fingerprint", "method": "ipv4_network", "key": 24, "fields": "a"}, {"a": "no address"}),
        ({"type": "fingerprint", "method": "ipv4_network", "key": 24, "fields": "a"}, {"a": 5}),
        ({"type": "fingerprint", "method": "punctuation", "fields": "a"}, {"a": 5}),
        ({"type": "fingerprint", "target": "a.b"}, {"a": "text"}),
        ({"type": "copy", "from": "a", "to": "b.c"}, {"a": 1, "b": [1]}),
        ({"type": "deduplicate", "count_field": "a.n"}, {"a": 1}),
        ({"type": "deduplicate", "fields": "b", "missing": "error"}, {"a": 1}),
    ],
)
def test_a_value_of_the_wrong_type_passes_and_counts_an_error(rule, record):
    out, stats = fed([rule], [record])
    assert (exactly(out), stats.errors) == (exactly([record]), 1)


@pytest.mark.parametrize(
    ("strategy", "good", "bad"),
    [
        ("sum", 1, "1"),
        ("sum", 1, True),
        ("max", 1, [2]),
        ("concat_newline", "a", 1),
        ("concat", "a", ["b"]),
        ("longest_array", [1], "ab"),
        (None, 1, "1"),
        (None, {"b": 1}, 2),
    ],
)
def test_a_value_that_merge_cannot_take_is_an_error_and_is_skipped_or_passes_its_record(strategy, good, bad):
    rule = {"type": "aggregate", "merge": {"a": strategy} if strategy else {}, "count_field": "count"}
    rule["merge_default"] = "sum"
    records = [{"n": 1, "a": good}, {"n": 1, "a": bad}, {"n": 1}]

    out, stats = fed([rule], records)
    assert exactly(out) == exactly([{"n": 3, "a": good, "count": 3}])
    assert (stats.errors, stats.kept, stats.absorbed) == (1, 0, 3)

    out, stats = fed([{**rule, "wrong_type": "pass"}], records)
    assert exactly(out) == exactly([{"n": 1, "a": bad}, {"n": 2, "a": good, "count": 2}])
    assert (stats.errors, stats.kept, stats.absorbed) == (1, 1, 2)


def test_merge_skips_a_null_that_it_cannot_combine():
    records = [{"a": None, "b": {"c": 1}}, {"a": 2, "b": None}, {"a": None}, {"a": 3}]
    out, stats = fed([{"type": "aggregate", "merge": {"a": "sum"}}], records)
    assert (out, stats.errors) == ([{"a": 5, "b": {"c": 1}}], 0)


def test_a_first_record_that_merge_cannot_take_opens_no_batch():
    out, stats = fed([{"type": "aggregate", "merge": {"a": "sum"}, "wrong_type": "pass"}], [{"a": "x", "b": 1}])
    assert (out, stats.errors, stats.released) == ([{"a": "x", "b": 1}], 1, 0)


@pytest.mark.parametrize("rule", [{"type": "fingerprint"}, {"type": "aggregate", "merge": {}}])
def test_a_record_that_python_cannot_hold_passes_among_good_ones(rule):
    odd = b"\x81\x80\x01"  # its key is a map
    replay = Replay(config_of([rule]))
    out = replay.feed(Chunk([Record(body, 0, body, position=i) for i, body in enumerate([odd, b"\x81\xa1a\x01"])]))
    bodies = [record.body for chunk in out + replay.finish() for record in chunk.records()]
    assert (len(bodies), bodies[0]) == (2, odd)
    assert replay.engine.rule_stats["default", rule["type"]].errors == 1


@pytest.mark.parametrize("fault", [lambda chunk: 1 / 0, lambda chunk: Outcome(chunk.take(b"\1\0"))])
def test_a_rule_that_fails_or_drops_with_no_verdict_costs_no_record(fault, monkeypatch):
    options = {"type": "remove", "fields": ["a"]}
    rule = config_of([options]).tenants["default"].rules[0]
    monkeypatch.setattr(type(rule), "edit", lambda _rule, chunk: fault(chunk))
    out, stats = fed([options], [{"a": 1}, {"a": 2}])
    assert (out, stats.errors, stats.released) == ([{"a": 1}, {"a": 2}], 2, 0)
