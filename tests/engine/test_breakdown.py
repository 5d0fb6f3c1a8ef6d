"""What `condense` has left, by reason and by source, and the advice for a source that saves little."""

import random
import re
import string

import pytest
import yaml

from sidecar.chunk import SECOND, Chunk
from sidecar.engine.breakdown_text import advice
from sidecar.offline.replay import Replay
from sidecar.rules.diagnosis import find_cause
from tests.support.rules import chunk_of, config_of

CONDENSE = {"type": "condense"}


def codes(count=300):
    """Words in capitals, which the rule never takes for names."""
    generator = random.Random(1)
    return ["".join(generator.choices(string.ascii_uppercase, k=12)) for _ in range(count)]


def steady(count=300):
    return [{"service": "cart", "log": f"saved the cart of user {1000 + n}"} for n in range(count)]


def replayed(rules, records, per_chunk=100):
    replay = Replay(config_of(rules))
    for start in range(0, len(records), per_chunk):
        replay.feed(chunk_of(records[start : start + per_chunk]))
    replay.finish()
    return replay


def left(replay):
    replay.engine.collect()
    (breakdown,) = replay.engine.names.breakdowns["default"].values()
    breakdown.diagnose(find_cause, replay.now_ns)
    return breakdown.report(with_sources=True)


def share_saved(rules, records):
    counts = replayed(rules, records).engine.names.traffic["default"]
    return counts.saved_bytes / counts.received_bytes


def option_in(text):
    return yaml.safe_load(re.findall("`(.*?)`", text)[-1])


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_reasons_add_up_to_what_the_rule_sends(dry_run):
    records = [
        *steady(),
        *[{"service": "pay", "level": "error", "log": "card refused"}] * 20,
        *[{"service": "audit", "keep": True, "log": "signed in"}] * 20,
        {"log": b"\xff\0"},
    ]
    rule = CONDENSE | {"unless": {"field": "keep", "exists": True}}
    report = left(replayed([rule | {"dry_run": dry_run}], records))
    live = replayed([rule], records).engine.names.traffic["default"]
    assert (report.total.received_bytes, report.total.left_bytes) == (live.received_bytes, live.emitted_bytes)
    assert {name: set(source.sent_bytes) for name, source in report.sources.items()} == {
        "cart": {"first", "summary"},
        "pay": {"error"},
        "audit": {"exempt"},
        "(unnamed)": {"unreadable"},
    }


@pytest.mark.parametrize("per_chunk", [1, 1000])
@pytest.mark.parametrize(
    ("extra", "paths"),
    [
        (lambda code: {"ticket": code}, ["ticket"]),
        (lambda code: {"pod": code.lower()}, ["pod"]),
        (lambda code: {"host": f"10.0.{ord(code[0])}.{ord(code[1])}"}, ["host"]),
        (lambda code: {"job": {"the key": code, "kind": "print"}}, ['job["the key"]']),
        (lambda code: {"counts": {code: 1}}, ["counts"]),
        (lambda code: {"from": code, "to": code[::-1]}, ["from", "to"]),
    ],
)
def test_the_fields_that_keep_lines_apart_are_named_and_ignoring_them_helps(extra, paths, per_chunk):
    noisy = [{"service": "mail", "log": f"sent {n} letters", "n": n} | extra(code) for n, code in enumerate(codes())]
    records = [record for pair in zip(steady(), noisy, strict=True) for record in pair]
    sources = left(replayed([CONDENSE], records, per_chunk)).sources
    assert not advice(sources["cart"])
    mend = option_in(advice(sources["mail"]))
    assert mend == {"ignore": paths}
    assert share_saved([CONDENSE], noisy) < 0.2 and share_saved([CONDENSE | mend], noisy) > 0.8


@pytest.mark.parametrize(
    ("form", "word"),
    [
        ("2026-03-02T09:00:00Z booked seat {n} under reference {code} today", "reference"),
        ('{{"msg":"booked","seat":{n},"ref":"{code}"}}', "ref"),
        ("booked seat={n} 7 {code} today", "seat"),
        ("{n} {code} was booked for today", ""),
    ],
)
def test_the_word_that_keeps_lines_apart_is_named_and_masking_it_helps(form, word):
    records = [{"log": form.format(n=n, code=code)} for n, code in enumerate(codes())]
    (source,) = left(replayed([CONDENSE], records)).sources.values()
    assert (source.cause.kind, source.cause.fields, source.cause.word) == ("word", ["log"], word)
    assert share_saved([{"type": "deduplicate", **option_in(advice(source))}], records) > 0.9


def test_a_source_whose_name_differs_in_every_record_is_folded_and_still_diagnosed():
    records = [{"file": f"/logs/{code}", "log": "job done"} for code in codes(1000)]
    report = left(replay := replayed([CONDENSE], records))
    assert len(report.sources) <= 64
    assert report.total.left_bytes == replay.engine.names.traffic["default"].emitted_bytes
    assert option_in(advice(report.sources["(other)"])) == {"ignore": ["file"]}


def test_other_causes_are_told_apart():
    def cause(rules, chunks, seconds_apart=0):
        replay = Replay(config_of(rules))
        for place, chunk in enumerate(chunks):
            replay.advance(place * seconds_apart * SECOND)
            replay.feed(chunk)
        return max(left(replay).sources.values(), key=lambda source: source.left_bytes).cause.kind

    tickets = [chunk_of([{"log": "sent the letter", "ticket": code} for code in codes()])]
    assert cause([CONDENSE | {"by": ["ticket"]}], tickets) == "by"
    assert cause([CONDENSE, {"type": "remove", "fields": ["ticket"]}], tickets) == "edited"
    tagged = [chunk_of([{"log": "sent the letter " * 3}], tag=code.encode()).record(0) for code in codes()]
    assert cause([CONDENSE], [Chunk(tagged)]) == "tag"
    assert cause([CONDENSE], [chunk_of([record], 1000 * n) for n, record in enumerate(steady())], 1000) == "seldom"
    assert cause([CONDENSE], [chunk_of([{"log": " ".join(code)} for code in codes()])]) == "varied"


@pytest.mark.parametrize("place", [0, 1])
def test_a_new_edit_hides_the_names_and_the_sample_that_came_before_it(place):
    records = [{"service": "hush", "log": "sent", "ticket": code} for code in codes()]
    replay = Replay(config_of(rules := [CONDENSE]))
    replay.feed(chunk_of(records))
    replay.engine.reload(config_of(rules), 0)
    assert "hush" in left(replay).sources
    rules.insert(place, {"type": "remove", "fields": ["service"]})
    replay.engine.reload(config_of(rules), 0)
    replay.feed(chunk_of(records))
    replay.finish()
    assert left(replay).total.received_bytes and "hush" not in repr(left(replay))


def test_an_idle_tenant_is_counted_before_it_is_removed():
    replay = replayed([CONDENSE], steady())
    replay.engine.pipelines()[0].shrink(0, 0)
    replay.engine.tick(3600 * SECOND)
    assert not replay.engine.tenants
    assert left(replay).total.left_bytes == replay.engine.names.traffic["default"].emitted_bytes
