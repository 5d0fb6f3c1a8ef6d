"""The options of `condense`, `exempt`, and what the rule cannot read."""

import itertools

import pytest

from sidecar.chunk import Origin
from sidecar.offline.replay import Replay
from tests.support import traces
from tests.support.rules import chunk_of, config_of, decoded, fed, play, sidecar

CONDENSE = {"type": "condense"}
QUIET = CONDENSE | {"summary": False, "errors": "count"}
TRACES = traces.TRACES | {
    "node": "TypeError: cart is undefined\n    at pay (/app/shop.js:7:11)\n    at main (/app/index.js:3:1)",
    "zap": "ERROR\tpay\nshop/cart.(*Store).Load\n\t/app/a.go:7\nshop/cart.(*Store).Load\n\t/app/a.go:7",
    "dotnet": "System.IO.IOException: closed\n   at Shop.Pay()\n--- End of stack trace from previous location ---\n"
    "   at Shop.Main()",
}
AUDIT = {"field": "audit", "exists": True}


def line(text, **more):
    return {"log": text + " " + "=" * 120, **more}  # long enough that a summary is smaller than two repeats


def counts(records):
    return [record.get("dedup", {}).get("count") for record in records]


def test_a_summary_is_one_of_the_repeats_with_one_more_field():
    records = [line(f"paid {amount} in shop=7") for amount in (11, 14, 12, 15, 13)]
    (first, summary), _ = fed([CONDENSE], records, seconds=[0, 1, 2, 3, 4.5])
    field = summary.pop("dedup")
    assert first == records[0] and summary in records[1:]
    assert field == {
        "count": 4,
        "first": "1970-01-01T00:00:01.000Z",
        "last": "1970-01-01T00:00:04.500Z",
        "id": field["id"],
        "values": ["paid: 12 … 15"],
    }
    assert fed([CONDENSE], records[::-1])[0][1]["dedup"]["id"] == field["id"] and len(field["id"]) == 12


@pytest.mark.parametrize("copies", range(1, 14))
@pytest.mark.parametrize("length", [1, 30, 100, 300])
def test_the_output_is_never_larger_than_the_input(copies, length):
    records = [{"log": f"{'x' * length} {number} {number * 7919}"} for number in range(copies)]
    sizes = (
        sum(len(record.body) for record in chunk_of(each).records()) for each in (fed([CONDENSE], records)[0], records)
    )
    assert next(sizes) <= next(sizes)


@pytest.mark.parametrize(("text", "wanted"), [("tick", [2, 6, 12, 12, 3, 8]), ("failed", [2] + [3] * 13 + [2])])
def test_a_quiet_patterns_windows_double_unless_it_is_trouble(text, wanted):
    out, _ = play([CONDENSE], [(second + second / 10**6, line(text)) for second in range(0, 880, 20)])
    assert counts(out) == [None, *wanted]


def test_a_busy_pattern_has_a_summary_for_each_clock_minute():
    out, _ = play([CONDENSE], [(second, line("tick")) for second in range(30, 600)])
    assert counts(out) == [None, 29] + [60] * 9


def test_a_pattern_that_was_silent_for_a_window_passes_again():
    assert len(play([QUIET], [(second, line("tick")) for second in (0, 1, 100, 1000, 1001)])[0]) == 2


@pytest.mark.parametrize(
    ("options", "other", "passes"),
    [
        ({}, {"user": "bob"}, True),
        ({}, {"extra": 1}, True),
        ({}, {"trace_id": "beef", "time": "noon"}, False),
        ({"ignore": ["user"]}, {"user": "bob"}, False),
        ({"fields": ["log"]}, {"user": "bob"}, False),
        ({"fields": ["log"]}, {"level": "warn"}, True),
        ({"fields": ["log"]}, {"host": "web-2"}, True),
        ({"fields": ["log"]}, {"attributes": {"level": "warn"}}, True),
        ({"by": ["user"]}, {"host": "web-2"}, True),
        ({"by": ["shard"]}, {"shard": 2}, True),
        ({}, {"shard": 2}, False),
    ],
)
def test_what_keeps_records_apart(options, other, passes):
    first = line("tick", user="al", level="info", host="web-1", shard=1, trace_id="cafe", time="dawn")
    assert len(fed([QUIET | options], [first, first | other])[0]) == 1 + passes


def test_tags_stay_apart():
    replay = Replay(config_of([QUIET]))
    out = [chunk for tag in (b"a", b"b", b"a") for chunk in replay.feed(chunk_of([line("tick")], tag=tag))]
    assert [record.origin for chunk in out for record in chunk.records()] == [Origin(b"a"), Origin(b"b")]


def test_errors_can_always_pass():
    records = [line("disk failed"), line("tick", level="ERROR"), line("tick", status=503), line("tick")] * 2
    assert fed([QUIET | {"errors": "pass"}], records)[0] == records[:-1]


def test_what_it_cannot_read_passes_and_is_counted():
    deep = {}
    for _ in range(20):
        deep = {"a": deep}
    records = [{"log": b"\xff\x01"}, {"log": "a\0b"}, {"log": "x" * 300_000}, {"log": "a " * 9000}, deep] * 2
    out, stats = fed([QUIET], records)
    assert (out, stats.errors) == (records, 10)


def test_text_that_is_sent_as_binary_is_read():
    records = [{"message": f"Größe {number} {word}".encode()} for word in ("ok", "failed") for number in range(1, 6)]
    assert fed([QUIET], records)[0] == records[::5]


def test_a_second_condense_rule_leaves_summaries_alone():
    out, _ = fed([CONDENSE, CONDENSE | {"window": "1s"}], [line("tick")] * 2000)
    assert sum(count or 1 for count in counts(out)) == 2000


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("name", TRACES)
def test_a_real_trace_is_whole_or_absent(name, together):
    trace = [{"log": text} for text in TRACES[name].split("\n")]
    records = [*trace, {"log": "tick"}] * 4
    out = fed([QUIET], records)[0] if together else play([QUIET], zip(itertools.repeat(0), records))[0]
    assert out == [*trace, {"log": "tick"}]


@pytest.mark.parametrize(
    "rule",
    [
        QUIET,
        {"type": "deduplicate", "fields": ["log"]},
        {"type": "deduplicate", "fields": ["log"], "interval": "1m", "count_field": "n"},
        {"type": "aggregate", "value": "log", "target": "logs"},
        {"type": "join", "ends_when": {"field": "end", "exists": True}},
    ],
    ids=lambda rule: rule["type"],
)
def test_exempt_records_pass_at_once_and_are_still_edited(rule):
    tenant = {"rules": [rule, {"type": "remove", "fields": ["card"]}], "exempt": {"field": "legal", "exists": True}}
    exempt = [line("tick", audit=1), line("tick", legal=1)] * 3
    replay = Replay(config_of([], exempt=AUDIT, tenants={"default": tenant}))
    assert decoded(replay.feed(chunk_of([record | {"card": 4} for record in exempt]))) == exempt
    assert len(decoded(replay.feed(chunk_of([line("tick")] * 3)))) <= 1


def test_a_trace_passes_whole_when_its_first_line_is_exempt():
    trace = [{"log": "java.io.IOException: closed", "audit": 1}, {"log": "\tat Shop.pay(Shop.java:7)"}] * 3
    assert fed([QUIET], trace, exempt=AUDIT)[0] == trace


@pytest.mark.parametrize(
    "option", ["errors: drop", "values: -1", "window: soon", "window: 0s", "max_window: 1s", "feilds: [log]"]
)
def test_a_bad_option_fails_the_check_with_its_place(tmp_path, option):
    (path := tmp_path / "rules.yaml").write_text(
        f"tenants:\n  default:\n    rules:\n      - {{type: condense, {option}}}\n"
    )
    status, out, error = sidecar("check", "-c", path)
    assert status and 'tenant "default", rule 1 (condense)' in out + error and option.partition(":")[0] in out + error
