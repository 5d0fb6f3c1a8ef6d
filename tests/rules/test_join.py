import json
import random
import tracemalloc
from typing import get_args

import pytest

from sidecar.chunk import SECOND, Chunk, Origin, Record, pack
from sidecar.kernel.types import EDITED
from sidecar.offline.replay import Replay
from sidecar.rules.base import RuleContext
from sidecar.rules.join import Preset
from sidecar.rules.stateful import PART_BYTES, PART_RECORDS
from tests.support.rules import chunk_of, config_of, decoded, fed, play, sidecar, volume
from tests.support.traces import ALL_TRACES, EVENTS, EVERY_LANGUAGE, LINES, MADE_UP, TRACES

CRI = {"type": "join", "preset": "cri"}
STARTS = {"type": "join", "starts_when": {"field": "log", "matches": "^S"}}
ENDS = {"type": "join", "ends_when": {"field": "log", "matches": "E$"}}
HEAD, FRAME = "java.io.IOException: closed", "\tat Shop.pay(Shop.java:7)"


def logs(lines, **more):
    return [{"log": line, **more} for line in lines]


def joined(rule, lines):
    return [record["log"] for record in fed([rule], logs(lines))[0]]


def started(rule):
    return config_of([rule]).tenants["default"].rules[0].start("")


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"], ids=repr)
@pytest.mark.parametrize("name", TRACES)
def test_a_real_trace_is_one_record_and_its_neighbours_are_not_in_it(name, ending):
    events = ["before", TRACES[name], TRACES[name], "", "after(it)", "done"]
    lines = [line + ending for line in "\n".join(events).split("\n")]
    wanted = [event.replace("\n", ending or "\n") + ending for event in events]
    assert joined({"type": "join", "preset": name.partition("-")[0]}, lines) == wanted
    assert joined(EVERY_LANGUAGE, lines) == wanted


# The lines that a preset leaves out: a logger's, before the trace, and the end of Python's last message.
OUTSIDE = {"dart-logged": (1, 0), "go-logged": (1, 0), "java-logged": (2, 0), "java-slf4j": (1, 0)}
OUTSIDE |= {"python-logged": (1, 0), "rails-logged": (1, 0), "rails-tagged": (1, 0), "ruby-logged": (1, 0)}
OUTSIDE |= {"python-long-message": (0, 4), "python-notes": (0, 1)}


@pytest.mark.parametrize("prefix", ["", "Jan 15 08:00:00 box1 depot[812]: ", "depot-1  | "])
@pytest.mark.parametrize("name", ALL_TRACES | MADE_UP)
def test_each_format_is_joined_by_its_own_preset_and_by_all(name, prefix):
    lines = [prefix + line for line in ["before", *(ALL_TRACES | MADE_UP)[name].split("\n"), "done"]]
    before, after = (1 + count for count in OUTSIDE.get(name, (0, 0)))
    wanted = [*lines[:before], "\n".join(lines[before:-after]), *lines[-after:]]
    for preset in (name.partition("-")[0].replace("rails", "ruby"), list(get_args(Preset)[1:])):
        assert joined({"type": "join", "preset": preset}, lines) == wanted


def test_writers_whose_lines_interleave_are_joined_apart():
    one, two = (f"Jan 15 08:00:00 box1 depot[{pid}]: " for pid in (81, 812))
    lines = [one + HEAD, two + "ready", two + HEAD, one + FRAME, two + FRAME, one + "done", two + "done"]
    wanted = [two + "ready", f"{one}{HEAD}\n{one}{FRAME}", one + "done", f"{two}{HEAD}\n{two}{FRAME}", two + "done"]
    assert joined(EVERY_LANGUAGE, lines) == wanted


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_is_one_record_if_the_shipper_drops_blank_lines(name):
    lines = list(filter(None, TRACES[name].split("\n")))
    assert joined(EVERY_LANGUAGE, [*lines, "done"]) == ["\n".join(lines), "done"]


@pytest.mark.parametrize("rule", [{}, {"field": "MESSAGE"}])
def test_the_lines_of_each_journald_unit_are_joined_apart(rule):
    units = ["depot.service", "till.service"]
    lines = [{"MESSAGE": f"{line} {unit}", "_SYSTEMD_UNIT": unit} for line in (HEAD, FRAME) for unit in units]
    assert fed([{"type": "join", "preset": "java", **rule}], lines)[0] == [
        {"MESSAGE": f"{HEAD} {unit}\n{FRAME} {unit}", "_SYSTEMD_UNIT": unit} for unit in units
    ]


@pytest.mark.parametrize("name", ["log.iostream", "log.file.path", "k8s.pod.name"])
def test_an_attribute_with_dots_in_its_name_keeps_sources_apart(name):
    lines = [{"body": line, "attributes": {name: source}} for line in (HEAD, FRAME) for source in "ab"]
    out, _ = fed([{"type": "join", "preset": "java"}], lines)
    assert out == [{"body": f"{HEAD}\n{FRAME}", "attributes": {name: source}} for source in "ab"]


def test_traces_of_different_languages_stay_apart_with_nothing_between_them():
    short = [trace for trace in TRACES.values() if trace.count("\n") < 60]
    for first in short:
        events = [trace for second in short for trace in (first, second)]
        assert joined(EVERY_LANGUAGE, "\n".join(events).split("\n")) == events


@pytest.mark.parametrize(
    "events",
    [
        [f"12:00:01 ERROR cannot pay: {HEAD}\n{FRAME} ~[shop.jar:1.0]\n\t... 9 common frames omitted", "12:00:02 INFO"],
        [f"WARN retrying after {HEAD}", "INFO paid", FRAME],
        [HEAD, *["ordinary"] * 31, FRAME],
        [f"{FRAME}\n{FRAME}", "  indented, but no frame"],
        ['  File "pay.py", line 1\n    def pay(:\n            ^\nSyntaxError: invalid syntax', "next"],
        ["2026/03/02 09:00:00 http: panic serving [::1]:80: no\ngoroutine 5 [running]:\nmain.f()\n\tm.go:1 +0x1", "x"],
        [TRACES["go-nested"] + "\nexit status 2", "exit status 2"],
        ["panic: only a word", "ordinary", "", "main.f()"],
    ],
)
def test_where_a_trace_starts_and_ends(events):
    assert joined(EVERY_LANGUAGE, "\n".join(events).split("\n")) == events


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (STARTS, ["a", "S\nb\n\nE\nc", "SE", "S"]),
        (ENDS, ["a\nS\nb\n\nE", "c\nSE", "S"]),
        (STARTS | ENDS, ["a", "S\nb\n\nE", "c", "SE", "S"]),
        (ENDS | {"separator": ""}, ["aSbE", "cSE", "S"]),
        (STARTS | {"max_size": 3}, ["a", "S\nb", "\nE", "c", "SE", "S"]),
    ],
)
def test_conditions(rule, wanted):
    assert joined(rule, ["a", "S", "b", "", "E", "c", "SE", "S"]) == wanted


@pytest.mark.parametrize(
    ("text", "partial", "whole"),
    [
        ("message", {"logtag": "P"}, {"logtag": "F"}),
        ("message", {"_partial": True}, {}),
        ("log", {"partial_message": "true", "partial_id": "7f", "partial_last": "false"}, {}),
        ("MESSAGE", {"CONTAINER_PARTIAL_MESSAGE": "true", "CONTAINER_PARTIAL_ID": "7f"}, {}),
        ("body", {"attributes": {"logtag": "P"}}, {"attributes": {"logtag": "F"}}),
    ],
)
def test_partial_lines(text, partial, whole):
    parts = [("caf\udcc3", partial), ("\udca9 au ", partial), ("lait", whole), ("tea", whole), ("cut", partial)]
    out, _ = fed([CRI], [{text: part, "n": n, **mark} for n, (part, mark) in enumerate(parts)])
    assert out == [
        {text: "café au lait", "n": 0, **whole},
        {text: "tea", "n": 3, **whole},
        {text: "cut", "n": 4, **partial},
    ]


@pytest.mark.parametrize("part_bytes", [10, 8192, 16384])
def test_a_line_that_fluent_bit_has_joined_is_not_partial(part_bytes):
    lines = [{"log": "x" * part_bytes + "y", "_p": "P"}, {"log": "z", "_p": "F"}]
    assert fed([CRI], lines)[0] == lines


@pytest.mark.parametrize(
    "source",
    [
        lambda name: {"stream": name},
        lambda name: {"container_id": name},
        lambda name: {"file": name},
        lambda name: {"kubernetes": {"pod_name": name, "container_name": "app"}},
        lambda name: {"kubernetes": {"pod_name": "web", "container_name": name}},
        lambda name: {"attributes": {"log.iostream": name}},
    ],
)
def test_sources_stay_apart(source):
    records = [{"log": line, **source(name)} for line in (HEAD, FRAME) for name in "ab"]
    assert fed([EVERY_LANGUAGE], records)[0] == [{"log": f"{HEAD}\n{FRAME}", **source(name)} for name in "ab"]


@pytest.mark.parametrize("by", [[], ["thread"]])
@pytest.mark.parametrize("other", [Origin(b"other"), Origin(context=pack({"resource": {"service.name": "b"}}))])
def test_tags_and_resources_stay_apart(other, by):
    replay = Replay(config_of([STARTS | {"by": by}]))
    chunk = Chunk([Record(pack({"log": "S"})), Record(pack({"log": "a"}), origin=other, position=1)])
    assert decoded(replay.feed(chunk) + replay.finish()) == logs("aS")


def test_by_replaces_the_default_fields_and_field_names_the_text():
    rule = {"type": "join", "preset": "java", "by": "thread", "field": "a.text"}
    rows = [(HEAD, 1, "stdout"), (FRAME, 2, "stdout"), (FRAME, 1, "stderr")]
    out, stats = fed([rule], [{"a": {"text": t}, "thread": n, "stream": s} for t, n, s in rows] + [{}])
    assert [record["a"]["text"] for record in out[1:]] == [f"{HEAD}\n{FRAME}", FRAME]
    assert (out[0], stats.missing) == ({}, 1)


@pytest.mark.parametrize("odd", [{}, {"log": None}, {"log": {"a": 1}}, {"message": "a"}])
def test_a_record_with_no_text_there_keeps_its_place(odd):
    assert fed([STARTS], [*logs("Sa"), odd, *logs("b")])[0] == [{"log": "S\na"}, odd, {"log": "b"}]


def test_binary_text_is_joined_and_stays_binary():
    assert joined(STARTS, [b"S", b"\xff", b"S"]) == [b"S\n\xff", b"S"]


def test_a_record_that_nothing_joins_keeps_its_bytes():
    bodies = [b"\xde\0\1\xd9\3log\xdb" + len(line).to_bytes(4) + line.encode() for line in (HEAD, "pending", HEAD)]
    replay = Replay(config_of([EVERY_LANGUAGE]))
    out = replay.feed(Chunk([Record(body, n, body, position=n) for n, body in enumerate(bodies)])) + replay.finish()
    records = [record for chunk in out for record in chunk.records()]
    assert [(r.body, r.source, r.time_ns, r.flags & EDITED) for r in records] == [
        (body, body, n, 0) for n, body in enumerate(bodies)
    ]


def test_the_timeout_runs_from_the_latest_line_that_joined():
    steps = zip([0, 3, 6, 9.1], logs("Sabc"), strict=True)
    assert play([STARTS], steps)[0] == logs(["S\na\nb", "c"])
    steps = zip([0, 2, 4], logs([HEAD, "pending", FRAME]), strict=True)
    assert play([EVERY_LANGUAGE], steps)[0] == logs([HEAD, "pending", FRAME])


@pytest.mark.parametrize("seed", range(volume(3, 1)))
def test_mixed_sources_give_the_same_events_however_they_are_split_and_chunked(seed):
    rng, queues = random.Random(seed), {}
    for name in "abc":
        queues[name] = []
        for line in LINES:
            cut = rng.randrange(len(line) + 1)
            parts = [(line[:cut], "P"), (line[cut:], "F")] if rng.random() < 0.3 else [(line, "F")]
            queues[name] += [{"log": text, "logtag": mark, "file": name} for text, mark in parts]
    turns = [name for name, queue in queues.items() for _ in queue]
    rng.shuffle(turns)
    records = [queues[name].pop(0) for name in turns]
    outputs = []
    for size in (len(records), 1, rng.randrange(2, 200)):
        replay = Replay(config_of([CRI | {"name": "cri"}, EVERY_LANGUAGE]))
        chunks = [out for at in range(0, len(records), size) for out in replay.feed(chunk_of(records[at : at + size]))]
        outputs.append(decoded(chunks + replay.finish()))
    assert outputs[0] == outputs[1] == outputs[2]
    for name in "abc":
        assert [record["log"] for record in outputs[0] if record["file"] == name] == EVENTS


@pytest.mark.parametrize("rule", [STARTS, ENDS, STARTS | ENDS, STARTS | {"max_size": 4}])
def test_conditions_give_the_same_output_however_it_is_chunked(rule):
    rng = random.Random(0)
    lines = [{"log": text} for text in ("S", "S", "S", "SE", "E", "a", "", None)]
    records = [rng.choice(lines) | {"file": rng.random() < 0.2, "n": n} for n in range(1000)]
    assert fed([rule], records)[0] == play([rule], [(0, record) for record in records])[0]


@pytest.mark.parametrize(("budget", "order", "evictions"), [(10**6, [2, 1, 0], 0), (1500, [0, 2, 1, 3], 2)])
def test_a_line_waits_for_the_next_from_its_source_if_the_budget_has_room(budget, order, evictions):
    rule, records = started(STARTS), [{"log": "S", "file": file, "n": n} for n, file in enumerate("abcba")]
    records[2]["log"] = "no event"
    outcome = rule.apply(chunk_of(records), RuleContext(0, budget))
    assert ([record["n"] for record in decoded([outcome.chunk])], rule.evictions) == (order, evictions)


def test_whole_lines_are_not_held_and_so_not_stored():
    _, stats = fed([STARTS], logs("SSSaSSS"))
    assert (stats.received, stats.absorbed, stats.released) == (7, 3, 2)


@pytest.mark.parametrize("seed", range(12))
def test_no_line_is_lost_or_moved_whatever_the_lines_and_limits(seed):
    rng = random.Random(seed)
    starts = [rng.randrange(len(LINES)) for _ in range(60)]
    records = [{"log": line, "file": at % 3} for at in starts for line in LINES[at : at + rng.randrange(20)]]
    rule, out = started(EVERY_LANGUAGE | {"max_size": rng.choice([1, 200, 10**6])}), []
    budget = rng.choice([0, 3000, 10**6])
    for at in range(0, len(records), 25):
        out.append(rule.apply(chunk_of(records[at : at + 25]), RuleContext(at * SECOND // 20, budget)).chunk)
        assert rule.size_bytes <= budget
        out.append(rule.expire(at * SECOND // 20))
        out.append(rule.shrink(rng.choice([2000, 10**6])))
    out = decoded([*out, *rule.drain()])
    assert (rule.size_bytes, rule.held, rule.held_since(), rule.next_due()) == (0, 0, None, None)
    for file in range(3):
        texts = ["\n".join(record["log"] for record in each if record["file"] == file) for each in (records, out)]
        assert texts[0] == texts[1]


@pytest.mark.parametrize(("sources", "padding"), [(2000, 0), (100, 50_000)])
def test_a_large_release_comes_in_parts(sources, padding):
    for release in (lambda rule: rule.drain(), lambda rule: iter(lambda: rule.expire(10 * SECOND) or None, None)):
        rule = started(STARTS)
        rule.apply(chunk_of([{"log": "S" + "x" * padding, "file": n} for n in range(sources)]), RuleContext(0))
        parts = list(release(rule))
        assert sum(map(len, parts)) == sources
        assert all(len(part) <= PART_RECORDS and part.size() <= PART_BYTES for part in parts)


@pytest.mark.parametrize("lines", [[HEAD], [HEAD, *[FRAME] * 20], [HEAD, *["pending"] * 20]], ids=len)
def test_the_size_that_it_reports_covers_its_memory(lines):
    rule = started(EVERY_LANGUAGE)
    rule.apply(chunk_of(logs(lines)), RuleContext(0))
    tracemalloc.start()
    try:
        for file in range(100):
            rule.apply(chunk_of(logs(lines, file=file)), RuleContext(0))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used <= rule.size_bytes <= 3 * used


def test_it_knows_which_stored_lines_it_still_holds():
    rule, early = started(STARTS), chunk_of([*logs("S", file=1), *logs("S", file=2)])
    rule.apply(early, RuleContext(1))
    rule.apply(chunk_of([*logs("a", file=1), *logs("S", file=2)]), RuleContext(2))
    assert (rule.held, rule.held_since(), rule.still_held(early, 1)) == (3, 1, b"\1\0")


@pytest.mark.parametrize("kernel", ["", "python"])
def test_sidecar_run(tmp_path, kernel):
    path, env = tmp_path / "rules.yaml", {"SIDECAR_KERNEL": kernel}
    path.write_text(json.dumps({"tenants": {"t": {"rules": [EVERY_LANGUAGE, {"type": "deduplicate"}]}}}))
    text = "".join(f"{line}\n" for line in LINES)
    assert sidecar("run", "-c", path, stdin=text.encode() * 2, env=env)[:2] == (0, text)
    lines = "".join(json.dumps({"message": line}) + "\n" for line in LINES)
    _, out, _ = sidecar("run", "-c", path, stdin=lines.encode(), env=env)
    assert [json.loads(line)["message"] for line in out.splitlines()] == EVENTS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'give either "preset"'),
        (STARTS | CRI, 'give either "preset"'),
        ({"preset": "jav"}, "java"),
        ({"preset": ["cri", "go"]}, "a join rule of its own"),
        (CRI | {"max_size": 0}, "more than zero"),
        (CRI | {"timeout": "soon"}, "not a duration"),
        (CRI | {"field": "$TAG"}, "the tag is not a field"),
        (CRI | {"by": ["log"]}, "holds the text"),
        ({"starts_when": {"field": "log", "matches": "^(?!x)"}}, "RE2"),
    ],
)
def test_a_bad_option_fails_the_check_with_its_place(tmp_path, options, message):
    path = tmp_path / "rules.yaml"
    path.write_text(f"tenants:\n  t:\n    rules:\n      - {json.dumps({'type': 'join', **options})}\n")
    status, _, error = sidecar("check", "--rules-only", "-c", path)
    assert status and message in error and 'tenant "t", rule 1 (join)' in error and "Traceback" not in error
