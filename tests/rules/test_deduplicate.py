"""Masks, limits, summaries and dry runs."""

import pytest

from sidecar.chunk import SECOND
from sidecar.config.convert import OptionError
from sidecar.kernel.types import DIGEST_BYTES, ID_BYTES
from sidecar.offline.replay import Replay
from sidecar.options.paths import TargetPath
from sidecar.rules.base import RuleContext
from sidecar.rules.deduplicate import Deduplicate
from tests.support.rules import chunk_of, config_of, decoded, fed

FIVE = ["timestamps", "uuids", "ips", "hex", "numbers"]
STATUS = ["numbers", {"keep": r"status \d+"}]
XS = [{"pattern": "x[a-z]"}]


def are_one_key(masks, left, right):
    out, _ = fed([{"type": "deduplicate", "normalize": masks}], [{"log": left}, {"log": right}])
    assert out[0] == {"log": left}
    return len(out) == 1


@pytest.mark.parametrize(
    ("masks", "left", "right"),
    [
        (["timestamps"], "at 2026-03-01T10:00:00.123Z ok", "at 2025-12-31 23:59:59,5 +0100 ok"),
        (["timestamps"], "Dec  4 06:55:46 up", "Jan 14 16:05:06 up"),
        (["timestamps"], "[Sun Dec 04 04:47:44 2005]", "[Mon Jan 02 14:07:04 2006]"),
        (["timestamps"], "[10/Oct/2000:13:55:36 -0700]", "[01/Nov/2001:03:05:06 +0000]"),
        (["uuids"], "req-38101a0b-2096-447d-96ea-a692162415ae", "req-9BC36DD9-91C5-4314-898A-47625EB93B09"),
        (["ips"], "from 10.0.0.1 port", "from 2001:db8::1f port"),
        (["hex"], "at 0x7f3a commit 9fceb02", "at 0xFFFF commit 54fadb412c4e"),
        (["hex"], "mac 00:1a:2b:3c:4d:5e", "mac ff:ff:ff:ff:ff:ff"),
        (["numbers"], "took 1.5ms, offset -3", "took 20ms, offset 4"),
        (["articles", "case"], "The /purchase endpoint is down", "/purchase endpoint is down"),
        (["case"], "STRASSE ΣΟΦΌΣ", "straße σοφός"),
        (["whitespace"], " a \t b\n", "a b"),
        (["punctuation"], "done, thanks!", "done thanks"),
        ([{"words": ["Please"]}], "please retry", "retry"),
        ([{"pattern": r"user=\w+"}], "user=ann left", "user=bob left"),
        (STATUS, "status 200 in 3 ms", "status 200 in 41 ms"),
        (XS, "xa " * 256, "xa " * 255 + "xb "),
    ],
)
def test_masks_merge(masks, left, right):
    assert are_one_key(masks, left, right)
    assert not are_one_key([], left, right)


@pytest.mark.parametrize(
    ("masks", "left", "right"),
    [
        (STATUS, "status 200 in 3 ms", "status 404 in 3 ms"),
        (FIVE, "login failed for 10.0.0.1", "login succeeded for 10.0.0.1"),
        (FIVE, "face added", "cafe added"),
        (FIVE, 200, 404),
        ([*FIVE, "case", "punctuation", "whitespace", "articles"], "接続に失敗", "接続に成功"),
        (["punctuation"], "कि", "की"),
        (["articles"], "another one", "other one"),
        (XS, "xa " * 257, "xa " * 256 + "xb "),
    ],
)
def test_masks_keep_apart(masks, left, right):
    assert not are_one_key(masks, left, right)


def test_masks_reach_every_string_of_the_key_but_no_field_name():
    assert are_one_key(["numbers"], {"pods": ["web-1"]}, {"pods": ["web-2"]})
    assert not are_one_key(["numbers"], {"web-1": 0}, {"web-2": 0})


def test_a_pattern_that_would_backtrack_for_ever_ends():
    assert not are_one_key([{"pattern": "(a+)+$"}], "a" * 20_000 + "b", "a" * 20_000 + "c")


@pytest.mark.parametrize("life", ["window", "timeout"])
def test_a_summary_leaves_on_time_with_no_further_input(life):
    replay = Replay(config_of([{"type": "deduplicate", "fields": ["k"], life: 10, "summary": True}]))
    assert decoded(replay.feed(chunk_of([{"k": 1, "i": i} for i in range(3)], [0, 1, 2]))) == [{"k": 1, "i": 0}]
    assert replay.advance(10 * SECOND) == []
    counts = {"count": 2, "first": "1970-01-01T00:00:01.000Z", "last": "1970-01-01T00:00:02.000Z"}
    assert decoded(replay.advance(10 * SECOND + 1)) == [{"k": 1, "i": 1, "dedup": counts}]
    assert replay.finish() == []


@pytest.mark.parametrize("wanted", [True, False])
def test_a_summary_has_the_id_of_the_records_that_it_counts_only_if_ids_are_wanted(wanted):
    options = Deduplicate(summary=True)
    assert (options.has_ids, Deduplicate().has_ids) == (True, False)
    (rule := options.start("tenant")).use_ids(wanted)
    digests = rule.apply(chunk_of([{"k": 1}, {"k": 1}]), RuleContext(0)).digests
    (summary,) = decoded(list(rule.drain()))
    assert summary["dedup"].get("id") == (digests[DIGEST_BYTES:][:ID_BYTES].hex() if wanted else None)


def test_the_copy_held_for_a_summary_counts_toward_the_budget():
    rule = {"type": "deduplicate", "fields": ["k"], "summary": True}
    replay = Replay(config_of([rule], max_size="100KB"))
    out = decoded(replay.feed(chunk_of([{"k": i // 2, "pad": "x" * 20_000} for i in range(20)])))
    assert 20_000 < replay.engine.budgets.used_bytes <= 100_000
    assert sum("dedup" in record for record in out) >= 5


def test_a_dry_run_shows_what_it_would_merge():
    records = [{"log": "retry 1"}, {"log": "done"}, {"log": "retry 2"}]
    out, stats = fed([{"type": "deduplicate", "normalize": ["numbers"], "dry_run": True}], records)
    assert out == records
    assert list(stats.samples.pairs.values()) == [('{"log":"retry 1"}', '{"log":"retry 2"}')]


def numbered(options, count, seconds=0):
    """What the rule sends for records of one key, which are numbered from 1."""
    records = [{"k": 1, "n": n + 1} for n in range(count)]
    return fed([{"type": "deduplicate", "fields": "k", **options}], records, seconds)[0]


def test_past_the_limit_one_record_in_every_few_passes():
    assert [record["n"] for record in numbered({"limit": 2, "every": 3}, 10)] == [1, 2, 5, 8]


def test_every_starts_again_in_each_window_and_counts_what_it_dropped():
    out = numbered({"every": 3, "window": 60, "count_field": "c"}, 9, [0] * 5 + [61] * 4)
    assert [(record["n"], record["c"]) for record in out] == [(1, 0), (4, 2), (6, 1), (9, 2)]


def test_a_summary_leaves_out_the_records_that_every_let_pass():
    *kept, summary = numbered({"every": 3, "summary": True}, 7, list(range(1, 8)))
    counts = {"count": 4, "first": "1970-01-01T00:00:02.000Z", "last": "1970-01-01T00:00:06.000Z"}
    assert ([record["n"] for record in kept], summary["dedup"]) == ([1, 4, 7], counts)


@pytest.mark.parametrize(
    ("options", "sizes", "kept"),
    [
        ({}, [300] * 5, [0, 1, 2]),
        ({}, [500, 500, 300], [0, 1]),
        ({}, [5000, 300], [0]),
        ({}, [300, 800, 300], [0]),
        ({"limit": 2}, [300] * 5, [0, 1]),
        ({"every": 2}, [300] * 8, [0, 1, 2, 4, 6]),
        ({"window": "3s"}, [300] * 8, [0, 1, 2, 4, 5, 6]),
    ],
    ids=str,
)
def test_limit_bytes_passes_the_first_records_that_fit(options, sizes, kept):
    records = [{"k": key, "n": n, "pad": "." * (size - 14)} for n, size in enumerate(sizes) for key in (1, 2)]
    assert chunk_of(records).size() == 2 * sum(sizes)
    rule = {"type": "deduplicate", "fields": "k", "limit_bytes": "1KB", **options}
    assert fed([rule], records, [record["n"] for record in records])[0] == [r for r in records if r["n"] in kept]


@pytest.mark.parametrize(
    ("options", "records", "kept"),
    [
        ({"endpoints": ["src", "dst"]}, ["a b", "b a", "a a", "ab c", "a bc", "c ab"], [0, 2, 3, 4]),
        ({"endpoints": ["src", "dst"], "fields": "sport"}, ["a b tcp", "b a tcp", "b a udp"], [0, 2]),
        ({"endpoints": [["src", "sport"], ["dst", "dport"]]}, ["a b 1 2", "b a 2 1", "b a 1 2"], [0, 2]),
        ({"endpoints": ["src", "dst"], "normalize": "case"}, ["B a", "A b"], [0]),
        ({"endpoints": ["src", "dst"]}, ["a", "a"], [0, 1]),
        ({"endpoints": ["src", "dst"], "missing": "null"}, ["a", "a", "b"], [0, 2]),
    ],
    ids=str,
)
def test_endpoints_make_the_same_key_in_both_directions(options, records, kept):
    records = [dict(zip(("src", "dst", "sport", "dport"), record.split(), strict=False)) for record in records]
    assert fed([{"type": "deduplicate", **options}], records)[0] == [records[index] for index in kept]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoints": "src"}, "takes two fields"),
        ({"endpoints": ["a", "b", "c"]}, "takes two fields"),
        ({"endpoints": [["a", "b"], "c"]}, "of the same length"),
        ({"endpoints": ["a", "b"], "fields": "b"}, 'leave it out of "fields"'),
        ({"endpoints": ["a", "b"], "ignore": "c"}, "not both"),
        ({"limit_bytes": 0}, "more than 0"),
        ({"every": 1}, ">= 2"),
        ({"every": 2, "interval": 5}, "do not go with"),
        ({"limit_bytes": 9, "window": 5, "shared": True}, "do not go with"),
    ],
    ids=str,
)
def test_limits_and_endpoints_that_cannot_work_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        config_of([{"type": "deduplicate", **options}])


def test_a_line_that_repeats_all_hour_has_a_summary_every_15_minutes():
    rule = Deduplicate(summary=True).start("shop")
    for minute in range(60):
        chunk = chunk_of([{"log": "refused"}]).with_times([minute * 60 * SECOND])
        out = rule.apply(chunk, RuleContext(0, 1 << 20)).chunk
        if minute in (17, 33, 49):
            assert (out.times(), decoded([out])[0]["dedup"]["count"]) == ([(minute - 16) * 60 * SECOND], 16)
        else:
            assert len(out) == (1 if minute == 0 else 0)
    assert rule.next_due() == 15 * 60 * SECOND + 1


@pytest.mark.parametrize("count_field", [None, TargetPath((b"n",)), TargetPath((b"meta", b"n"))])
def test_the_keys_of_records_that_the_rule_passed_can_be_forgotten(count_field):
    rule = Deduplicate(count_field=count_field).start("shop")
    chunk, context = chunk_of([{"log": "refused"}, {"log": "taken"}]), RuleContext(0, 1 << 20)
    rule.forget(rule.apply(chunk, context).chunk.slice(0, 1))
    assert [record["log"] for record in decoded([rule.apply(chunk, context).chunk])] == ["refused"]


@pytest.mark.parametrize(
    ("counting", "counts"),
    [
        ({"type": "deduplicate", "interval": "1m"}, [1, 3]),
        ({"type": "deduplicate", "every": 2}, [0, 1]),
        ({"type": "aggregate", "keep": ["log"]}, [1, 3]),
    ],
    ids=["interval", "every", "aggregate"],
)
def test_it_passes_a_record_in_which_an_earlier_rule_has_counted_others(counting, counts):
    rules = [{**counting, "fields": ["k"], "count_field": "n"}, {"type": "deduplicate", "fields": ["log"]}]
    out, _ = fed(rules, [{"log": "same", "k": key} for key in "abccc"])
    assert [record["n"] for record in out] == counts
