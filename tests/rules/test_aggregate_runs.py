"""`aggregate` takes a group's records in runs where it can. The result must be that of taking them one by one."""

import random
import typing

import msgpack
import pytest

from sidecar.chunk import SECOND, Chunk, Record, pack
from sidecar.rules import aggregate, merge
from sidecar.rules.base import RuleContext
from tests.kernel import generate
from tests.support.rules import chunk_of, config_of, volume

STRATEGIES = typing.get_args(merge.Strategy)
LIMITS = {
    "window": [3, 60],
    "timeout": [1, 20],
    "clock": ["arrival"],
    "max_count": [2, 5, 40],
    "max_size": [10, 200, 3000],
    "max_groups": [1, 3, 30],
}
VALUES = {
    "number": generate.number,
    "amount": lambda rng: pack(rng.choice([-0.0, 0.1, 3])),
    "text": lambda rng: generate.text(rng, rng.choice([*generate.TEXTS, b"\xc3", b"\xa9", b"\0\1"])),
    "list": lambda rng: generate.array(rng, [generate.number(rng) for _ in range(rng.randrange(4))]),
    "time": lambda rng: pack(msgpack.Timestamp(rng.randrange(9))),
    "null": lambda rng: pack(None),
    "any": generate.value,
}


def started(options):
    rule = {"type": "aggregate", "fields": ["g"], "count_field": "count", **options}
    return config_of([rule]).tenants["default"].rules[0].start("")


def stream(rng, kinds):
    """Each field mostly has one kind of value. Some records lack a field, repeat one, or have a new or an odd one."""
    odd, groups, pace = rng.choice([0, 0.02, 0.2]), rng.choice([1, 4, 40]), rng.choice([0, SECOND // 10, SECOND])

    def mapping(members):
        members = [member for member in members if rng.random() >= odd]
        members += [(rng.choice(["a", "m", "m.x", 1, "new"]), generate.value(rng))] * (rng.random() < odd)
        return bytes([0x80 + len(members)]) + b"".join(pack(key) + value for key, value in members)

    def value(kind):
        return VALUES[rng.choice(["null", "any"]) if rng.random() < odd else kind](rng)

    records, time_ns = [], 0
    for position in range(150):
        time_ns += int((rng.random() - 0.3) * pace)
        a, b, x = map(value, [*kinds, kinds[1]])
        body = mapping([("g", pack(rng.randrange(groups))), ("a", a), ("b", b), ("m", mapping([("x", x)]))])
        records.append(Record(body, None if rng.random() < odd else time_ns, body, position=position))
    return records


def result(options, records, size, budget):
    rule, out, verdicts, missing, errors = started(options), [], b"", 0, 0
    for start in range(0, len(records), size):
        outcome = rule.apply(Chunk(records[start : start + size]), RuleContext(SECOND, budget))
        out += outcome.chunk.records()
        verdicts, missing, errors = verdicts + outcome.verdicts, missing + outcome.missing, errors + outcome.errors
    state = rule.size_bytes, rule.keys, rule.held, rule.evictions, rule.next_due()
    return out, verdicts, missing, errors, state, rule.expire(1000 * SECOND).records()


def check(rng, options, kinds):
    options = {name: rng.choice(choices) for name, choices in LIMITS.items() if rng.random() < 0.25} | options
    records, budget = stream(rng, kinds), rng.choice([3000, 20_000, 400_000, 10**9, 10**9, 10**9])
    one_by_one = result(options, records, 1, budget)
    for size in (len(records), rng.randrange(3, 50)):
        assert result(options, records, size, budget) == one_by_one, options


@pytest.mark.parametrize(
    "options",
    [{}, {"value": "a", "keep": ["b"]}, {"merge": "last"}, {"target": "t"}, {"target": "t", "value": "m.x"}]
    + [{"target": "t", "value": "a", "separator": separator} for separator in ("", " and ")],
    ids=str,
)
def test_batches_do_not_depend_on_how_the_stream_is_cut(options):
    for seed in range(volume(25, 5)):
        rng = random.Random(f"{options} {seed}")
        check(rng, options, rng.choices(list(VALUES), k=2))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_merged_records_do_not_depend_on_how_the_stream_is_cut(strategy):
    for seed, kind in enumerate([*VALUES] * volume(2, 1)):
        rng = random.Random(f"{strategy} {seed}")
        options = {"merge": {"a": strategy}, "wrong_type": rng.choice(["skip", "pass"])}
        options |= {"merge_default": rng.choice(STRATEGIES)} if rng.random() < 0.3 else {}
        check(rng, options, [kind, rng.choice(list(VALUES))])


@pytest.mark.parametrize("width", [1, 2000])
@pytest.mark.parametrize("depth", [1, 17, 40])
def test_wide_and_deep_records_are_merged_too(width, depth):
    record = {f"field {n}": 1 for n in range(width)}
    for _ in range(depth):
        record = {"in": record}
    records = chunk_of([record] * 5).records()
    assert result({"merge": {}}, records, 5, 10**12) == result({"merge": {}}, records, 1, 10**12)


@pytest.mark.parametrize("options", [{}, {"merge": {}}, {"merge": "last"}, {"target": "t", "max_size": "1MB"}], ids=str)
def test_only_the_first_record_of_an_ordinary_batch_is_taken_alone(options, monkeypatch):
    alone, add = [], aggregate._Aggregator._add
    monkeypatch.setattr(aggregate._Aggregator, "_add", lambda *given: alone.append(given[2].position) or add(*given))
    rule = started(options)
    rule.apply(chunk_of([{"g": n % 3, "n": n, "k8s": {"pod": "web"}} for n in range(300)]), RuleContext(0))
    assert (alone, rule.held) == ([0, 1, 2], 300)
