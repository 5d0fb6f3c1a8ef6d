"""`aggregate`: its timers, its limits and its memory."""

import gc
import tracemalloc

import msgpack
import pytest

from sidecar.chunk import SECOND
from sidecar.config.convert import OptionError
from sidecar.kernel.types import EDITED
from sidecar.offline.replay import Replay
from sidecar.rules.base import RuleContext
from tests.support.rules import chunk_of, config_of, decoded, exactly, fed

COUNT = {"type": "aggregate", "fields": ["a"], "keep": ["a"], "count_field": "count"}


def test_counting_by_group():
    assert fed([COUNT], [{"a": "b", "x": x} for x in range(3)])[0] == [{"a": "b", "count": 3}]


def test_keep_copies_from_the_first_record_and_skips_what_it_lacks():
    rule = {**COUNT, "keep": ["k8s.pod", "late"]}
    records = [{"a": 1, "k8s": {"pod": "x", "node": "n"}}, {"a": 1, "k8s": {"pod": "y"}, "late": True}]
    assert fed([rule], records)[0] == [{"k8s": {"pod": "x"}, "count": 2}]


@pytest.mark.parametrize(
    ("options", "due"), [({}, 10), ({"window": 7}, 7), ({"timeout": 20}, 24), ({"window": 6, "timeout": 5}, 6)]
)
def test_a_batch_leaves_on_its_timer(options, due):
    replay = Replay(config_of([{**COUNT, **options}]))
    for second in (0, 4):
        assert replay.advance(second * SECOND) + replay.feed(chunk_of([{"a": 1}], second)) == []
    assert replay.advance(due * SECOND) == []
    assert decoded(replay.advance(due * SECOND + 1)) == [{"a": 1, "count": 2}]
    assert replay.engine.budgets.used_bytes == 0


def test_a_backlog_is_batched_by_its_own_times():
    out, _ = fed([{**COUNT, "window": 60}], [{"a": 1}] * 4, [0, 60, 61, 3600])
    assert [record["count"] for record in out] == [2, 1, 1]


def test_past_max_groups_the_oldest_leaves_early():
    replay = Replay(config_of([{**COUNT, "max_groups": 2}]))
    assert decoded(replay.feed(chunk_of([{"a": a} for a in "xyxz"]))) == [{"a": "x", "count": 2}]
    assert decoded(replay.finish()) == [{"a": "y", "count": 1}, {"a": "z", "count": 1}]
    assert replay.engine.rule_stats["default", "aggregate"].evictions == 1


def test_groups_never_span_tags():
    replay = Replay(config_of([COUNT]))
    for tag in (b"x", b"y", b"x"):
        replay.feed(chunk_of([{"a": 1}], tag=tag))
    (chunk,) = replay.finish()
    assert [record.origin.tag for record in chunk.records()] == [b"x", b"y"]
    assert [record["count"] for record in decoded([chunk])] == [2, 1]


def test_the_default_limits_of_a_batch():
    collect = {"type": "aggregate", "value": "v", "target": "all"}
    assert [len(record["all"]) for record in fed([collect], [{"v": 1}] * 1001)[0]] == [1000, 1]
    assert [len(record["all"]) for record in fed([collect], [{"v": "x" * 4000}] * 3)[0]] == [2, 1]
    assert fed([COUNT], [{"a": 1}] * 1001)[0] == [{"a": 1, "count": 1001}]


def test_merge_does_not_sum_the_fields_of_its_group():
    rule = {"type": "aggregate", "fields": ["http.status"], "merge": {"last": "retain"}, "merge_default": "sum"}
    records = [{"http": {"status": 200, "bytes": n}, "last": last} for n, last in ((1, "a"), (2, "b"), (3, None))]
    assert exactly(fed([rule], records)[0]) == exactly([{"http": {"status": 200, "bytes": 6}, "last": "b"}])


def test_max_size_bounds_the_data_of_a_merged_record_and_not_its_overhead():
    rule = {"type": "aggregate", "merge": {"log": "concat_raw"}, "max_size": 100, "count_field": "count"}
    out, _ = fed([rule], [{"a": "x", "b": "y", "log": "0123456789"}] * 12)
    assert [record["count"] for record in out] == [10, 2]


def test_merge_gives_a_typed_timestamp_an_end():
    first, last = msgpack.Timestamp(1), msgpack.Timestamp(2)
    assert fed([{"type": "aggregate", "merge": {}}], [{"at": first}, {"at": last}])[0] == [
        {"at": first, "at_end": last}
    ]


LAST = {"type": "aggregate", "fields": ["id"], "merge": "last"}


def test_merge_last_sends_the_last_record_as_it_came():
    records = [{"id": 1, "state": "new", "eta": 5}, {"id": 2}, {"id": 1, "state": "done"}]
    replay, chunk = Replay(config_of([LAST])), chunk_of(records, [1, 2, 3])
    assert replay.feed(chunk) == []
    (out,) = replay.finish()
    assert [record[:3] for record in out.records()] == [chunk.record(2)[:3], chunk.record(1)[:3]]
    assert (out.flagged(EDITED), replay.engine.budgets.used_bytes) == (b"\0\0", 0)


def test_merge_last_counts_and_starts_again_in_each_window():
    rule = {"type": "aggregate", "merge": "last", "count_field": "count", "window": 60}
    assert fed([rule], [{"n": n} for n in range(3)], [0, 60, 61])[0] == [{"n": 1, "count": 2}, {"n": 2, "count": 1}]


def test_merge_last_passes_the_records_that_lack_its_field():
    out, stats = fed([LAST], [{"n": 1}, {"n": 2}])
    assert (out, stats.missing, stats.errors) == ([{"n": 1}, {"n": 2}], 2, 0)


@pytest.mark.parametrize(
    ("default", "merged"),
    [
        ("discard", {"ts": 1772442000, "ms": None, "io": {"rx": 7}, "log": "a", "none": None}),
        ("retain", {"ts": 1772442002, "ms": 3, "io": {"rx": 8}, "log": "c", "none": None}),
        ("max", {"ts": 1772442002, "ms": 5, "io": {"rx": 9}, "log": "a", "none": None}),
        ("sum", {"ts": 3 * 1772442001, "ms": 8, "io": {"rx": 24}, "log": "a", "none": None}),
        ("concat", {"ts": 1772442000, "ms": 5, "io": {"rx": 7}, "log": "a b c", "none": None}),
    ],
)
@pytest.mark.parametrize("wrong_type", ["skip", "pass"])
def test_merge_default_is_for_the_fields_that_are_not_named(default, merged, wrong_type):
    rule = {**LAST, "merge": {"n": "sum"}, "merge_default": default, "wrong_type": wrong_type}
    records = [
        {"id": 1, "ts": 1772442000 + n, "n": n, "ms": ms, "io": {"rx": rx}, "log": log, "none": None}
        for n, ms, rx, log in ((0, None, 7, "a"), (1, 5, 9, "b"), (2, 3, 8, "c"))
    ]
    out, stats = fed([rule], records)
    assert (exactly(out), stats.errors) == (exactly([{"id": 1, "n": 3, **merged}]), 0)


def test_merge_sums_only_the_fields_that_it_is_told_to():
    record = {"status": 200, "bytes": 5, "in": {"status": 200}}
    assert fed([{"type": "aggregate", "merge": {"bytes": "sum"}}], [record] * 2)[0] == [record | {"bytes": 10}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge": "first"}, "last"),
        ({"merge_default": "max"}, '"merge_default" needs "merge"'),
        ({"merge": "last", "merge_default": "max"}, '"merge_default" needs "merge"'),
        ({"merge": "last", "wrong_type": "pass"}, '"wrong_type" needs "merge"'),
        ({"merge": "last", "target": "all"}, "makes the whole record"),
    ],
)
def test_merge_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        config_of([{"type": "aggregate", **options}])


def test_a_sum_past_64_bits_becomes_a_float():
    out, _ = fed([{"type": "aggregate", "merge": {"n": "sum"}}], [{"n": 2**63}] * 2)
    assert exactly(out) == exactly([{"n": 2.0**64}])


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"count_field": "count"}, 1200),
        ({"count_field": "count", "timeout": 5}, 1200),
        ({"target": "all"}, 600),
        ({"target": "all", "value": "log", "separator": "\n", "max_size": "1MB"}, 5),
        ({"merge": {}}, 600),
        ({"merge": {}}, 50),
        ({"merge": "last"}, 600),
        ({"merge": {"log": "concat", "n": "array"}}, 5),
        ({"merge": {"log": "flat_unique", "n": "flat_unique"}}, 5),
    ],
    ids=str,
)
def test_the_memory_accounted_for_is_the_memory_taken(options, groups):
    rule = config_of([{"type": "aggregate", "fields": ["g"], **options}]).tenants["default"].rules[0].start("t")
    turn = RuleContext(1_800_000_000 * SECOND)

    def feed(start):
        records = [
            {"g": n % groups, "n": n, "log": f"{n:0100}", "k8s": {"pod": "web"}} for n in range(start, start + 200)
        ]
        assert not rule.apply(chunk_of(records, 1_800_000_000), turn).chunk

    gc.collect()
    tracemalloc.start()
    try:
        for start in range(0, 1200, 200):
            feed(start)
        gc.collect()
        taken, accounted = tracemalloc.get_traced_memory()[0], rule.size_bytes
        assert sum(map(len, rule.drain()))
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.95 * taken <= accounted <= 1.6 * taken
    assert (rule.size_bytes, rule.held) == (0, 0)
    assert left < 20_000


@pytest.mark.parametrize(
    ("missing", "wanted", "errors"),
    [
        ({}, [{"log": "FATAL"}, {"route": None, "count": 1}, {"log": "panic"}], 0),
        ({"missing": "error"}, [{"log": "FATAL"}, {"route": None, "count": 1}, {"log": "panic"}], 2),
        ({"missing": "null"}, [{"count": 3}], 0),
        ({"missing": "distinct"}, [{"count": 2}, {"route": None, "count": 1}], 0),
    ],
)
def test_records_that_lack_a_field_pass_unless_missing_says_otherwise(missing, wanted, errors):
    rule = {"type": "aggregate", "fields": ["route"], "keep": ["route"], "count_field": "count"} | missing
    out, stats = fed([rule], [{"log": "FATAL"}, {"route": None}, {"log": "panic"}])
    assert sorted(out, key=str) == sorted(wanted, key=str) and stats.errors == errors


@pytest.mark.parametrize(("default", "status"), [({}, 200), ({"merge_default": "sum"}, 400)])
def test_merge_sums_a_number_only_when_asked(default, status):
    rule = {"type": "aggregate", "fields": ["id"], "merge": {}} | default
    assert fed([rule], [{"id": 1, "status": 200}] * 2)[0] == [{"id": 1, "status": status}]
