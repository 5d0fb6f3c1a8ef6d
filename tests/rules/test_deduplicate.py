"""Masks, summaries and dry runs."""

import pytest

from sidecar.chunk import SECOND
from sidecar.kernel.types import DIGEST_BYTES, ID_BYTES
from sidecar.offline.replay import Replay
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
