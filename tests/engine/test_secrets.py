"""A secret is planted in a field that a rule hides. It must be in no output, sample or file, in any order of rules."""

import pickle
import random
import struct

import pytest

from sidecar import kernel
from sidecar.chunk import OURS, SECOND, pack, unpack
from sidecar.engine.engine import Engine
from sidecar.engine.pipeline import Output, PipelineServices
from sidecar.engine.recovery import Recovery
from sidecar.rules.base import RuleContext
from sidecar.state.store import Store
from tests.kernel.generate import cases
from tests.support.recall import retained_bytes, retainer_in
from tests.support.rules import config_of, fed

MARK = 73_519  # every secret starts with these digits
SECRETS = [
    lambda n: f"pw{MARK}x{n}",
    lambda n: f"the word is {MARK}{n} today",
    lambda n: MARK * 1000 + n,
    lambda n: MARK + n / 64,
    lambda n: [f"{MARK}{n}"] * (n % 4 + 1),
    lambda n: {"inner": f"{MARK}{n}", f"key{MARK}": n},
    lambda n: f'{{"a":"x\\n{MARK}{n}\\u00e9"}}',
]
# How a rule names the field, and a record that has it.
PLACES = [
    ("secret", lambda value: {"secret": value}),
    ('["card number"]', lambda value: {"card number": value}),
    ("user.password", lambda value: {"user": {"id": 7, "password": value}}),
    ("user.password", lambda value: {"user.password": value}),
    ("user.password", lambda value: {"user": {"password": value}, "user.password": value}),
    ("user", lambda value: {"user": {"logins": [{"password": value}, 5]}}),
    ("args[1]", lambda value: {"args": ["-p", value]}),
]
OTHER_RULES = [
    {"type": "condense", "window": "2s"},
    {"type": "condense", "window": "2s", "dry_run": True},
    {"type": "deduplicate", "fields": ["route"], "summary": True, "window": "2s"},
    {"type": "deduplicate", "fields": ["route"], "interval": "2s", "count_field": "seen"},
    {"type": "deduplicate", "fields": ["route"], "dry_run": True},
    {"type": "aggregate", "fields": ["route"], "target": "items", "window": "2s"},
    {"type": "aggregate", "fields": ["route"], "target": "text", "separator": "\n", "window": "2s"},
    {"type": "aggregate", "fields": ["route"], "merge": {}, "window": "2s"},
    {"type": "aggregate", "fields": ["route"], "merge": {"user": "array"}, "window": "2s"},
    {"type": "aggregate", "fields": ["route"], "merge": "last", "window": "2s"},
    {"type": "join", "starts_when": {"field": "log", "matches": "0 ms"}, "timeout": "1s"},
    {"type": "fingerprint", "fields": ["route"]},
]


def hiding_rule(choose, path):
    rule = choose(
        [
            {"type": "remove", "fields": [path]},
            {"type": "fingerprint", "fields": [path], "target": path},
            {"type": "copy", "from": "route", "to": path},
        ]
    )
    return rule | choose(
        [{}, {"when": {"field": "route", "exists": True}}, {"when": {"field": "$TAG", "equals": "app"}}]
    )


def entries(records):
    data = b"".join(b"\x92" + pack(1_700_000_000) + pack(record) for record in records)
    return kernel.read_entries(data, 0, None, b"app", OURS)[0]


def has_secret(data):
    forms = (str(MARK).encode(), struct.pack(">d", MARK)[:4], b"\xce" + (MARK * 1000).to_bytes(4)[:3])
    return any(form in data for form in forms)


def process(engine, chunk, now_ns):
    engine.process(engine.by_pipeline("forward", chunk, None, now_ns), RuleContext(now_ns))


class Sent(Output):
    def __init__(self):
        self.data = b""

    def write(self, pipeline, chunk):
        self.data += kernel.pack_entries(chunk, "entries")[0]


def everything_shown(folder, rules, records):
    """All that leaves, all that is displayed and all that is stored, over a crash and the restart after it."""
    output, shown = Sent(), []
    for is_restart in (False, True):
        store, retainer = Store(folder / "state", 1 << 30), retainer_in(folder / "retained")
        retainer.maintenance.start()
        engine = Engine(config_of(rules), PipelineServices(store, None, retainer))
        engine.outputs["forward"] = output
        recovery = Recovery(store, engine)
        recovery.load(0)
        list(recovery.restore_steps(lambda: 0))
        for step in range(4):
            engine.tick(step * 2 * SECOND)
            process(engine, entries(records[step::4]), step * 2 * SECOND)
            list(engine.checkpoint_steps())
            store.commit()
            retainer.commit()
            shown += [file.read_bytes() for file in (folder / "state").iterdir()]
            shown += [repr(stage.top(5)).encode() for each in engine.pipelines() for stage in each.stages]
        shown += [repr(stats.samples.pairs).encode() for stats in engine.rule_stats.values()]
        engine.collect()
        shown += [pickle.dumps(each._sample) for names in engine.names.breakdowns.values() for each in names.values()]
        if is_restart:
            engine.drain(10 * SECOND)
        store.close()
        retainer.close(5)
    return b"\n".join([output.data, *shown, retained_bytes(folder / "retained")])


def planted(place, secret):
    return [{"log": f"served the request in {n} ms", "route": f"r{n % 2}"} | place(secret(n)) for n in range(64)]


@pytest.mark.parametrize("seed", range(cases(100)))
def test_a_secret_that_a_rule_hides_is_found_nowhere(tmp_path, seed):
    chance = random.Random(seed)
    path, place = chance.choice(PLACES)
    rules = chance.sample(OTHER_RULES, chance.randint(1, 3))
    rules.insert(chance.randint(0, len(rules)), hiding_rule(chance.choice, path))
    assert not has_secret(everything_shown(tmp_path, rules, planted(place, chance.choice(SECRETS)))), rules


@pytest.mark.parametrize("secret", SECRETS)
def test_the_search_finds_a_secret_that_no_rule_hides(tmp_path, secret):
    assert has_secret(everything_shown(tmp_path, [{"type": "condense"}], planted(PLACES[0][1], secret)))


def test_a_summary_still_lists_the_fields_that_are_not_hidden():
    out, _ = fed([{"type": "condense"}, {"type": "remove", "fields": ["secret"]}], planted(PLACES[0][1], SECRETS[0]))
    assert any("in: " in text for record in out for text in record.get("dedup", {}).get("values", []))


def test_a_remove_that_a_reload_adds_hides_the_examples_taken_before_it():
    engine = Engine(config_of([{"type": "condense"}]))
    engine.outputs["forward"] = output = Sent()
    process(engine, entries(planted(PLACES[0][1], SECRETS[0])), 0)
    output.data = b""
    engine.reload(config_of([{"type": "condense"}, {"type": "remove", "fields": ["secret"]}]), 0)
    engine.drain(0)
    assert b"dedup" in output.data and not has_secret(output.data)


def test_a_value_that_is_collected_under_another_name_stays():
    rules = [
        {"type": "aggregate", "value": "user", "target": "users"},
        {"type": "remove", "fields": ["user", "user.pw"]},
    ]
    assert fed(rules, [{"user": {"id": 1, "pw": "x"}}])[0] == [{"users": [{"id": 1}]}]


def test_a_fingerprint_of_a_batch_is_not_written_into_its_items():
    rules = [{"type": "aggregate", "target": "items"}, {"type": "fingerprint"}, {"type": "remove", "fields": ["pw"]}]
    (batch,), _ = fed(rules, [{"n": 1, "pw": "x"}])
    assert batch["items"] == [{"n": 1}] and "fingerprint" in batch


HASH_USER = {"type": "fingerprint", "fields": ["user"], "target": "user", "method": "md5"}
HASHED_USER = "0cc175b9c0f1b6a831c399e269772661"
COLLECT_TAGS = {"value": "$TAG", "target": "tags"}


@pytest.mark.parametrize(
    ("options", "edit", "wanted"),
    [
        (COLLECT_TAGS, {"type": "remove", "fields": ["pw"]}, [{"user": "a", "n": 2, "tags": ["app", "app"]}]),
        (COLLECT_TAGS, {"type": "remove", "fields": ["user"]}, [{"pw": "x"}, {"pw": "y"}]),
        (COLLECT_TAGS, HASH_USER, [{"user": HASHED_USER, "pw": pw} for pw in "xy"]),
        ({}, HASH_USER, [{"user": HASHED_USER, "n": 2}]),
    ],
)
def test_after_a_crash_each_held_record_has_its_edits_once(tmp_path, options, edit, wanted):
    count = {"type": "aggregate", "fields": ["user"], "keep": ["user"], "count_field": "n"} | options
    for is_restart in (False, True):
        store = Store(tmp_path, 1 << 30)
        engine = Engine(config_of([count, edit]), PipelineServices(store))
        engine.outputs["forward"] = output = Sent()
        if is_restart:
            (recovery := Recovery(store, engine)).load(0)
            list(recovery.restore_steps(lambda: 0))
            engine.drain(0)
        else:
            process(engine, entries([{"user": "a", "pw": pw} for pw in "xy"]), 0)
        store.commit()
        store.close()
    sent = kernel.read_entries(output.data, 0, None, b"", OURS)[0]
    assert [unpack(record.body) for record in sent.records()] == wanted


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "remove", "fields": ["user.pw"]},
        {"type": "fingerprint", "fields": ["user.pw"], "target": "user.pw"},
        {"type": "copy", "from": "n", "to": "user.pw"},
    ],
)
def test_an_edit_reaches_every_copy_of_a_repeated_key(rule):
    inner = b"\x82" + (pack("pw") + pack(str(MARK))) * 2
    body = b"\x83" + (pack("user") + inner) * 2 + pack("n") + pack(1)
    engine = Engine(config_of([rule]))
    engine.outputs["forward"] = output = Sent()
    process(engine, kernel.read_entries(b"\x92\x01" + body, 0, None, b"", OURS)[0], 0)
    assert output.data and not has_secret(output.data)


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({"method": "ipv4_network", "key": 24}, "10.1.2.3:443"),
        ({"method": "ipv4_network", "key": 24}, ["10.1.2.3", "unknown"]),
        ({"method": "punctuation"}, {"password": "x"}),
    ],
)
def test_a_fingerprint_that_fails_still_hides_the_value_that_it_would_overwrite(options, value):
    out, stats = fed([{"type": "fingerprint", "fields": ["a"], "target": "a", **options}], [{"a": value}, {"b": 1}])
    assert (out, stats.errors) == ([{"a": None}, {"b": 1}], 1)


@pytest.mark.parametrize("strategy", ["array", "flat_unique", "concat"])
@pytest.mark.parametrize("is_default", [True, False])
def test_an_edit_reaches_the_values_that_merge_lists(strategy, is_default):
    merge = {"merge": {}, "merge_default": strategy} if is_default else {"merge": {"users": strategy}}
    rules = [{"type": "aggregate", **merge}, {"type": "remove", "fields": ["users[0].pw"]}]
    out, _ = fed(rules, [{"users": [{"id": n, "pw": str(MARK)}]} for n in range(20)])
    assert repr(out).count("'id'") == 20 and not has_secret(pack(out))


def test_the_other_edits_after_a_merge_apply_to_the_batch_alone():
    rules = [
        {"type": "aggregate", "merge": {"user": "array", "n": "sum"}},
        {"type": "copy", "from": "n", "to": "total"},
        {"type": "remove", "fields": ["n", "user.pw"]},
    ]
    assert fed(rules, [{"n": 2, "user": {"id": 1, "pw": "x"}}] * 2)[0] == [{"user": [{"id": 1}] * 2, "total": 4}]
