"""Seeded random streams: every record is accounted for, wherever chunks are cut."""

import itertools
import random
from collections import Counter

import pytest

from sidecar.chunk import SECOND
from sidecar.offline.replay import Replay
from tests.support.rules import chunk_of, config_of, decoded, exactly, fed


def stream(rng, length):
    """Mostly in order, with some late records."""
    now, times = 1000.0, []
    for _ in range(length):
        now += rng.choice([0, 0, 0.25, 1, 4])
        times.append(now - rng.choice([0] * 9 + [7]))
    return [{"k": int(rng.paretovariate(0.6)) % 25, "i": i, "n": 1} for i in range(length)], times


def cuts(rng, length):
    edges = sorted({0, length, *rng.sample(range(length), rng.randrange(1, length // 4))})
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def some(rng, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}


def summary(rng):
    options = some(rng, window=[2, 10], timeout=[1, 5], distance=[3, 20], limit=[2, 3], max_count=[1, 4])
    return {"type": "deduplicate", "fields": ["k"], "summary": True, **options}


def interval(rng):
    options = some(rng, max_count=[1, 4])
    return {"type": "deduplicate", "fields": ["k"], "interval": rng.choice([2, 30]), "count_field": "n", **options}


def batching(rng):
    return some(rng, window=[2, 10], timeout=[1, 5], max_count=[2, 7], max_groups=[1, 4], max_size=[10, 60])


def counting(rng):
    return {"type": "aggregate", "fields": ["k"], "keep": ["k"], "count_field": "n", **batching(rng)}


def collecting(rng):
    return {**counting(rng), "value": "i", "target": "items"}


def merging(rng):
    return {"type": "aggregate", "fields": ["k"], "merge": {"i": "array", "n": "sum"}, **batching(rng)}


KINDS = [summary, interval, counting, collecting, merging]


def weights(records):
    total = Counter()
    for record in records:
        total[record["k"]] += record["dedup"]["count"] if "dedup" in record else record["n"]
    return total


@pytest.mark.parametrize("kind", KINDS)
def test_counts_add_up_through_expiry_eviction_reload_and_shutdown(kind):
    evictions = by_timer = by_reload = at_shutdown = 0
    for seed in range(25):
        rng = random.Random(seed)
        records, times = stream(rng, 120)

        def config(rng=rng):
            rule = kind(rng) | some(rng, unless=[{"field": "k", "equals": 2}])
            return config_of([rule], max_size=rng.choice(["3KB", "8KB", "1MB"]))

        replay, out = Replay(config()), []
        for cut in cuts(rng, len(records)):
            out += (timed := replay.advance(round(max(times[cut]) * SECOND)))
            out += replay.feed(chunk_of(records[cut], times[cut]))
            assert replay.engine.budgets.used_bytes <= replay.engine.config.max_size, seed
            by_timer += len(timed)
            if rng.random() < 0.15:
                replay.engine.reload(config(), replay.now_ns)
                out += (reloaded := replay.advance(replay.now_ns))
                by_reload += len(reloaded)
        out += (last := replay.finish())
        (stats,) = replay.engine.rule_stats.values()
        assert weights(decoded(out)) == weights(records), seed
        assert (stats.received, stats.kept + stats.released, stats.errors) == (120, len(decoded(out)), 0), seed
        evictions, at_shutdown = evictions + stats.evictions, at_shutdown + len(last)
    assert min(evictions, by_timer, by_reload, at_shutdown) > 0


def test_released_records_go_through_the_later_rules():
    for seed in range(25):
        rng = random.Random(seed)
        records, times = stream(rng, 120)
        total = {"type": "aggregate", "fields": ["k"], "merge": {"n": "sum"}, "name": "total", **batching(rng)}
        replay, out = Replay(config_of([rng.choice([interval, counting])(rng), total], max_size="12KB")), []
        for cut in cuts(rng, len(records)):
            out += replay.advance(round(max(times[cut]) * SECOND)) + replay.feed(chunk_of(records[cut], times[cut]))
        assert weights(decoded(out + replay.finish())) == weights(records), seed


def carrying(rng):
    return {**summary(rng), "summary": False, "count_field": "dropped"}


def editing(rng):
    return rng.choice([{"type": "fingerprint", "fields": ["k"]}, {"type": "copy", "from": "k", "to": "a.b"}])


@pytest.mark.parametrize("seed", range(60))
def test_the_output_does_not_depend_on_where_chunks_are_cut(seed):
    rng = random.Random(seed)
    records, times = stream(rng, 80)
    kinds = rng.choices([*KINDS, carrying, editing], k=rng.randint(1, 3))
    rules = [kind(rng) | some(rng, when=[{"field": "k", "in": [1, 3, 4, 5]}]) for kind in kinds]

    def output(slices):
        replay = Replay(config_of(rules))
        out = [chunk for cut in slices for chunk in replay.feed(chunk_of(records[cut], times[cut]))]
        return exactly(decoded(out + replay.finish()))

    assert output([slice(None)]) == output(cuts(rng, 80)) == output([slice(i, i + 1) for i in range(80)])


@pytest.mark.parametrize("kind", [*KINDS, carrying, editing])
def test_a_dry_run_changes_nothing_and_counts_what_the_rule_would_do(kind):
    for seed in range(8):
        rng = random.Random(seed)
        (records, times), rule, rule_stats = stream(rng, 80), kind(rng), []
        slices = cuts(rng, 80)
        for dry_run in (False, True):
            replay, out = Replay(config_of([{**rule, "dry_run": dry_run}])), []
            for cut in slices:
                out += replay.advance(round(max(times[cut]) * SECOND)) + replay.feed(chunk_of(records[cut], times[cut]))
            out += replay.finish()
            (stats,) = replay.engine.rule_stats.values()
            rule_stats.append((stats.received, stats.suppressed, stats.absorbed, stats.released, stats.saved_bytes))
        assert [record for chunk in out for record in chunk.records()] == [
            record for cut in slices for record in chunk_of(records[cut], times[cut]).records()
        ]
        assert rule_stats[0] == rule_stats[1], seed


@pytest.mark.parametrize(
    "later",
    [
        {"type": "deduplicate", "fields": ["log"]},
        {"type": "deduplicate", "fields": ["log"], "summary": True},
        {"type": "aggregate", "fields": ["log"], "merge": "last"},
        {"type": "condense"},
    ],
)
@pytest.mark.parametrize("first", [{"type": "condense"}, {"type": "deduplicate", "summary": True}])
def test_a_later_rule_leaves_a_summary_as_it_is(first, later):
    records = [{"log": "the disk on this host is slow again"}] * 100
    alone, _ = fed([first], records)
    summaries = [record for record in alone if "dedup" in record]
    assert sum(record["dedup"]["count"] for record in summaries) > 90
    for out in (fed([first, later], records)[0], fed([later], alone)[0]):
        assert [record for record in out if record in summaries] == summaries


@pytest.mark.parametrize("own", [{"dedup": "mine"}, {"attributes": {"dedup": 7}}])
@pytest.mark.parametrize("rule", [{"type": "condense"}, {"type": "deduplicate", "summary": True}])
def test_a_summary_never_overwrites_a_users_own_field(rule, own):
    records = [{"log": "the disk on this host is slow again", **own}] * 20
    assert fed([rule], records)[0] == records


def test_a_users_own_dedup_field_can_be_a_key():
    assert fed([{"type": "deduplicate", "fields": ["dedup"]}], [{"dedup": "a"}] * 3)[0] == [{"dedup": "a"}]
