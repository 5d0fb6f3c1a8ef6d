"""`condense` keeps the answers: errors and odd values pass, and weighted counts and percentiles stay right."""

import itertools
import math
import random
from collections import Counter

import pytest

from sidecar.times import SECOND, text_ns
from tests.rules.condense.formats import START
from tests.rules.condense.stream import NAMES, Stream, assert_leaves_at_once, count
from tests.support.rules import chunk_of, decoded, volume

COMMANDS, WORDS = [f"{name}_job" for name in NAMES[:20]], NAMES[20:40]
CYRILLIC = [name.translate(str.maketrans("bdklmrtvzaiou", "бдклмртвзаиоу")).title() for name in NAMES]


def as_record(line):
    return line if isinstance(line, dict) else {"log": line}


def steady(stream, line_of, seconds, start=0, rate=5):
    """`line_of` takes a line's number and a source of random numbers."""
    draw, numbers = random.Random(start), itertools.count(start * rate)
    for second in range(start, start + seconds):
        stream.send(second, *(as_record(line_of(next(numbers), draw)) for _ in range(rate)))
    return stream


ODD_LINES = {
    "latency": (lambda n, r: f"GET /cart 200 took {r.randrange(40)}ms", "GET /cart 200 took 58000ms"),
    "unit": (lambda n, r: f"query took {r.randrange(40)} ms on shard {n}", "query took 30.5 s on shard 7"),
    "field called time": (
        lambda n, r: {"msg": "query done", "time": r.randrange(40)},
        {"msg": "query done", "time": 30123},
    ),
    "queue": (lambda n, r: f"consumer stats queue_depth={r.randrange(40)}", "consumer stats queue_depth=4100"),
    "percentage": (lambda n, r: f"disk /data usage {r.randint(25, 45)}%", "disk /data usage 99%"),
    "negative": (lambda n, r: f"charged order={n} amount={n % 500}.{n % 89}", "charged order=7 amount=-4999.00"),
    "zero": (lambda n, r: f"charged order={n} amount={n % 500}.{n % 89}", "charged order=7 amount=0.00"),
    "word for a time": (lambda n, r: f"probe target=db time={n % 40}ms", "probe target=db time=timeout"),
    "command": (
        lambda n, r: f"audit user={r.choice(NAMES)} command={r.choice(COMMANDS)}",
        f"audit user={NAMES[0]} command=drop_table",
    ),
    "German": (lambda n, r: f"Zahlung {n} wurde {r.choice(WORDS)}", "Zahlung 7 wurde abgelehnt"),
    "user": (
        lambda n, r: f"Accepted password for {r.choice(NAMES)} from 10.0.0.{n % 250}",
        "Accepted password for root from 10.0.0.7",
    ),
    "version": (lambda n, r: f"served req={n} version=1.42.0", "served req=7 version=1.43.0"),
    "Chinese": (lambda n, r: f"请求{n}完成，status=200，用时{n % 40}毫秒", "请求7完成，status=500，用时7毫秒"),
    "Chinese latency": (lambda n, r: f"请求{n}完成，用时{n % 40}毫秒", "请求7完成，用时31秒"),
    "Russian": (lambda n, r: f"задача {n} завершена, код0", "задача 7 завершена, код137"),
    "cache status": (
        lambda n, r: f"proxy {n} 10.0.0.5 HIT/200 {n % 900} GET /a.css",
        "proxy 7 10.0.0.5 HIT/403 7 GET /a.css",
    ),
    "Go duration": (lambda n, r: f"reconciled in {r.randrange(900)}.5ms", "reconciled in 1m30.2s"),
    "nanoseconds": (lambda n, r: {"Duration": r.randrange(10**7)}, {"Duration": 31 * 10**9}),
    "proxy timers": (lambda n, r: f"web api/a 0/0/1/{n % 40}/{n % 40 + 1} 200", "web api/a 0/0/1/9000/9001 200"),
    "clock": (lambda n, r: f"job ended elapsed=0:00:00.{r.randrange(999):03}", "job ended elapsed=0:01:30"),
    "long fraction": (lambda n, r: f"task ran in {r.random() / 9:.18f}s", "task ran in 31.000123456789012345s"),
    "beside a counter": (lambda n, r: f"tick count={n} took {r.randrange(40)} msecs", "tick count=3000 took 9 secs"),
    "after many words": (
        lambda n, r: " ".join(NAMES[:30]) + f" elapsed={r.randrange(40)}",
        " ".join(NAMES[:30]) + " elapsed=9000",
    ),
}


@pytest.mark.parametrize("name", ODD_LINES)
def test_the_odd_line_passes_at_once(name):
    line_of, odd = ODD_LINES[name]
    seconds = 600 if name in ("user", "zero") else volume(600, 120)
    stream = steady(Stream(), line_of, seconds)
    assert len(stream.out) < (300 if name in ("command", "German") else 100)
    assert_leaves_at_once(stream, seconds, as_record(odd))


ONE_PATTERN = {
    "remote user": lambda n, r: (
        f'10.0.0.{n % 250} - {r.choice(NAMES)} [15/Jan/2027:08:00:00 +0000] "GET /cart HTTP/1.1" 200 {n}'
    ),
    "bars": lambda n, r: f"gate|{r.choice(NAMES)}|{n}|LOGIN|OK",
    "brackets": lambda n, r: f"INFO [{r.choice(NAMES)}] signed in after {n} ms",
    "two words": lambda n, r: {
        "level": "info",
        "msg": "parcel signed",
        "by": f"{r.choice(NAMES)} {r.choice(NAMES)}",
        "parcel": n,
    },
    "full name": lambda n, r: f"parcel {n} was signed by {r.choice(NAMES).title()} {r.choice(NAMES).title()} today",
    "Chinese": lambda n, r: f"INFO 查询订单成功，订单号：{r.getrandbits(128):032x}",
    "Russian": lambda n, r: f"INFO пользователь {r.choice(CYRILLIC)} вошёл в систему",
    "a long list": lambda n, r: " ".join(NAMES[:24] + r.sample(NAMES, r.randrange(9))),
}


@pytest.mark.parametrize("name", ONE_PATTERN)
def test_lines_that_differ_in_names_become_one_pattern(name):
    out = steady(Stream(), ONE_PATTERN[name], 25, rate=20).finish()
    assert count(out) == 500 and len(out) <= 15


def test_requests_with_an_empty_message_do_not_continue_an_error():
    def record(n, r):
        return {"msg": "", "method": "GET", "status": 200 if n else 502, "size": r.randrange(999)}

    assert len(steady(Stream(), record, 100, rate=20).finish()) <= 15


def test_a_counter_that_starts_at_zero_is_never_unusual():
    assert len(steady(Stream(), lambda n, r: f"flushed batch count={n}", 300).finish()) <= 15


ROUTES = {"cart": 25, "pay": 20, "home": 15, "search": 12, "item": 10, "login": 6, "help": 5, "about": 4, "admin": 3}


def percentile(weighted, share):
    weighted, seen = sorted(weighted), 0
    total = sum(weight for _, weight in weighted)
    return next(value for value, weight in weighted if (seen := seen + weight) >= share * total)


@pytest.mark.parametrize("seed", range(volume(4, 1)))
@pytest.mark.parametrize("shape", ["text", "fields"])
def test_weighted_answers_stay_right_through_an_incident(seed, shape):
    draw, stream, facts, passed_502 = random.Random(seed), Stream(), [], 0
    for second in range(600):
        records = []
        for route in draw.choices(list(ROUTES), list(ROUTES.values()), k=12):
            fails = route == "pay" and 200 <= second < 290
            status, ms = (502, draw.randint(2000, 3000)) if fails else (200, draw.randint(5, 70))
            text = {"log": f'10.0.{draw.randrange(99)}.7 "GET /{route} HTTP/1.1" {status} {ms}ms'}
            fields = {"msg": "served", "route": route, "status": status, "duration_ms": ms}
            records.append((text if shape == "text" else fields) | {"ts": len(facts)})
            facts.append((route, status, ms, int(START + second) // 60))
        passed_502 += sum(facts[r["ts"]][1] == 502 and "dedup" not in r for r in stream.send(second, *records))
        assert passed_502 >= min(sum(fact[1] == 502 for fact in facts[2400:3480]), 100)
    out = [(facts[record["ts"]], count([record])) for record in stream.finish()]

    def weighted(column):
        totals = Counter()
        for fact, weight in out:
            totals[fact[column]] += weight
        return totals

    for route, truth in Counter(fact[0] for fact in facts).most_common(5):
        assert weighted(0)[route] == pytest.approx(truth, rel=0.05)
    for minute, truth in Counter(fact[3] for fact in facts).items():
        assert weighted(3)[minute] == pytest.approx(truth, rel=0.1)
    for share in (0.5, 0.95, 0.99):
        truth = percentile([(fact[2], 1) for fact in facts], share)
        assert percentile([(fact[2], weight) for fact, weight in out], share) == pytest.approx(truth, rel=0.25)
    assert len(out) < 0.06 * len(facts)


def test_a_summary_is_a_fair_sample_of_fields_that_nobody_named():
    stream = steady(Stream(), lambda n, r: {"log": f"tick took {r.randint(1, 99)} ms", "offset": n % 60}, 9000, rate=1)
    places = [record["offset"] for record in stream.finish() if "dedup" in record]
    assert len(places) > 140 and abs(sum(places) / len(places) - 29.5) < 3 * 17.3 / math.sqrt(len(places))


def test_a_summary_keeps_its_own_time_and_leaves_when_its_minute_ends():
    stream = Stream()
    start = 60 - int(START) % 60
    for second in range(start, start + 40):
        stream.send(second, {"log": "tick " * 20, "ts": second})
    (chunk,) = stream.replay.advance(round((START + start + 62) * SECOND))
    (summary,) = decoded([chunk])
    assert summary["dedup"]["count"] == 39 and chunk.times() == [round((START + summary["ts"]) * SECOND)]
    assert text_ns(summary["dedup"]["first"].encode()) <= chunk.times()[0]


@pytest.mark.parametrize(
    ("record", "is_error"),
    [
        ("2027-01-15 08:00:00,123 ERROR [main] charge refused", True),
        ("2027/01/15 08:00:00 [error] 7#7: upstream closed", True),
        ("error: disk is gone", True),
        ("E0115 08:00:00.000001 1 sync.go:41] sync stopped", True),
        ("01-15 08:00:00.123 1702 2395 E Camera: it stopped", True),
        ("<11>Jan 15 08:00:00 db1 backup: run ended", True),
        ('10.0.0.1 "GET /cart HTTP/1.1" 503 12', True),
        ("worker exited with code 137", True),
        ("job 7 ended status=failed", True),
        ({"level": "fatal", "msg": "stopping"}, True),
        ({"level": 50, "msg": "stopping"}, True),
        ({"MESSAGE": "stopping", "PRIORITY": "3"}, True),
        ({"body": "stopping", "severity_number": 17}, True),
        ({"msg": "served", "status": 500}, True),
        ("Jan 15 08:00:00 db1 postgres[7]: [3-1] user=ann,db=shop,app=psql,client=10.0.0.1 ERROR:  no table", True),
        ("Jan 15 08:00:00 db1 backup[7]: error: disk is gone", True),
        ("[2027-01-15 08:00:00,123: ERROR/MainProcess] task lost", True),
        ("[2027-01-15 08:00:00] production.ERROR: no route", True),
        ("2027-01-15 08:00:00 [error    ] no route", True),
        ("2027-01-15 08:00:00 error no route", True),
        ("2027.01.15 08:00:00 [ 7 ] <Error> Merge: no space", True),
        ("PHP Fatal error:  no memory", True),
        ("fail: Shop.Cart[0]", True),
        ("ERRO[0012] no route", True),
        ("at=error code=H12", True),
        ("INFO Completed 500 Internal Server Error in 5ms", True),
        ("hook ended: exit status 1", True),
        ("call ended grpc_status=14", True),
        ("call ended: code = Unavailable", True),
        ({"level": "info", "grpc.code": "Internal"}, True),
        ({"s": "E", "msg": "stopping"}, True),
        ({"MESSAGE": "ERROR charge refused", "PRIORITY": "6"}, True),
        ("call ended grpc_status=5", False),
        ("call ended status=NO_ERROR", False),
        ("sent to country code 44", False),
        ("INFO battery level=50", False),
        ("compression level 3 is set", False),
        ({"msg": "queued", "priority": 1}, False),
        ("INFO set the timeout to 30 s", False),
        ("INFO the last ERROR was cleared", False),
        ("WARN retrying after an error", False),
        ('10.0.0.1 "GET /cart HTTP/1.1" 404 502', False),
        ('10.0.0.1 "GET /error HTTP/1.1" 200 503', False),
        ({"level": "info", "msg": "ERROR budget is fine", "error": None}, False),
        ({"level": 40, "msg": "slow"}, False),
        ("query returned 500 rows", False),
    ],
    ids=str,
)
def test_an_error_is_a_severity_or_a_failing_status(record, is_error):
    passed = [each for each in Stream().send(0, *[as_record(record)] * volume(300, 110)) if "dedup" not in each]
    assert len(passed) == 100 if is_error else len(passed) < 10


def test_the_allowance_is_for_each_source_and_minute_and_new_patterns_still_pass():
    stream, start = Stream(errors=3), 60 - int(START) % 60
    errors = [{"log": "ERROR charge refused", "pod": pod} for pod in "ab" for _ in range(5)]
    assert stream.send(start, *errors) == errors[:3] + errors[5:8]
    assert_leaves_at_once(stream, start + 1, {"log": "ERROR disk is gone", "pod": "a"})
    assert stream.send(start + 59, *errors[:1]) == []
    stream.finish()
    assert stream.send(start + 60, *errors[:5]) == errors[:3]


def test_by_adds_to_the_source():
    errors = [{"log": "ERROR refused", "route": "/pay", "pod": f"pay-{'abcdef'[n % 6]}"} for n in range(40)]
    assert len({record["pod"] for record in Stream(by=["route"], errors="count").send(0, *errors)}) == 6


def slow_after(count):
    return lambda n, r: f"served in {r.randint(2000, 3000) if n >= count else r.randint(5, 70)} ms " + "=" * 60


def test_a_lasting_incident_stays_unusual_for_an_hour_and_is_counted_apart():
    rate = volume(5, 1)
    stream = steady(Stream(), slow_after(600 * rate), 600 + 50 * 60, rate=rate)
    assert_leaves_at_once(stream, 3661, {"log": slow_after(0)(0, random)})
    slow = [record for record in stream.finish() if int(record["log"].split()[2]) > 100]
    assert count(slow) == 50 * 60 * rate + 1


def test_a_lasting_change_becomes_the_usual_in_the_end():
    stream = steady(Stream(), slow_after(600), 600 + 70 * 60, rate=1)
    before = len(stream.out)
    assert len(steady(stream, slow_after(0), 60, start=600 + 70 * 60, rate=1).out) - before < 5


def test_outliers_can_be_turned_off():
    stream = steady(Stream(outliers=False), slow_after(10**9), 60)
    assert not stream.send(59.5, {"log": slow_after(0)(0, random)})


def test_a_slow_statement_passes_although_its_own_pattern_is_young():
    stream = steady(Stream(), lambda n, r: f"duration: {r.randint(1, 9)}.5 ms statement: SELECT a FROM b", 60)
    for ms in (4.5, 6000.5):
        assert_leaves_at_once(stream, 60, {"log": f"duration: {ms} ms statement: VACUUM b"})


def test_an_address_with_a_third_of_the_lines_gets_its_own_count():
    def line_of(attack):
        def line(n, r):
            address = "10.0.9.9" if attack and n % 3 == 0 else f"10.0.{r.randrange(9)}.{r.randrange(250)}"
            return f"Failed password for {r.choice(NAMES)} from {address}"

        return line

    stream = steady(steady(Stream(), line_of(False), 600), line_of(True), 120, start=600)
    own = [record for record in stream.finish() if record["log"].endswith("10.0.9.9")]
    assert count(own) == pytest.approx(200, rel=0.25)


def test_values_gives_the_extremes_and_the_most_frequent_words_and_no_ids():
    def record(n, r):
        return {
            "log": f"order {r.randrange(9999)} of {r.getrandbits(64):x} took {20 + n % 11} ms " + "=" * 99,
            "rows": 7 + n * 7 % 15,
            "seen": n,
        }

    (summary,) = [each for each in steady(Stream(), record, 3).finish() if "dedup" in each]
    assert summary["dedup"]["values"] == ["took: 20 ms … 30 ms", "rows: 8 … 21"]

    names = NAMES[:40] + [NAMES[100], NAMES[101]] * 3 + [NAMES[101]] + NAMES[110:111]
    stream = Stream(values=2)
    stream.send(0, *({"log": f"mail to={name} left " + "=" * 99} for name in names))
    assert stream.finish()[-1]["dedup"]["values"] == [f"to: {NAMES[101]} {NAMES[100]} …"]


def test_what_it_has_learned_survives_a_restart():
    line_of, odd = ODD_LINES["latency"]
    old = steady(Stream(), line_of, 60).replay.engine.pipelines()[0].stages[0].rule
    stream = Stream()
    stream.replay.feed(chunk_of([]))
    for page in old.snapshot():
        stream.replay.engine.pipelines()[0].stages[0].rule.restore(page, 0)
    stream.send(0, as_record(line_of(0, random)))
    assert_leaves_at_once(stream, 1, as_record(odd))


def test_what_an_older_release_learned_is_dropped():
    stream = steady(Stream(), ODD_LINES["latency"][0], 10)
    (page,) = stream.replay.engine.pipelines()[0].stages[0].rule.snapshot()
    fresh = Stream()
    fresh.replay.feed(chunk_of([]))
    rule = fresh.replay.engine.pipelines()[0].stages[0].rule
    rule.restore(b"\1" + page[1:], 0)
    assert not list(rule.snapshot())


@pytest.mark.parametrize(
    ("record", "is_error"),
    [
        ({"level": "info", "msg": "scanned", "vuln": {"severity": "critical"}}, False),
        ({"level": "info", "msg": "scanned", "vuln_severity": "critical"}, False),
        ({"log": "INFO scanned", "vuln": {"severity": "critical"}}, False),
        ({"log": '{"level":"info","msg":"scanned","vuln":{"severity":"critical"}}'}, False),
        ({"log": {"level": "info"}, "message": "scanned", "vuln": {"severity": "critical"}}, False),
        ({"level": "error", "msg": "scanned", "vuln": {"severity": "info"}}, True),
        ({"log": "ERROR scanned", "vuln": {"level": "debug"}}, True),
        ({"body": "scanned", "attributes": {"level": "error"}}, True),
    ],
    ids=str,
)
def test_a_records_own_severity_outranks_one_in_its_data(record, is_error):
    assert len(Stream().send(0, *[record] * 5)) == (5 if is_error else 1)


def test_the_longest_durations_pass_beyond_the_allowance():
    draw = random.Random(0)
    durations = [draw.uniform(1, 2) if number < 500 or number % 3 else draw.uniform(50, 900) for number in range(3000)]
    records = [{"log": f"duration: {duration:.3f} ms  statement: END"} for duration in durations]
    passed = [record for record in Stream().send(0, *records) if "dedup" not in record]
    assert all(records[durations.index(duration)] in passed for duration in sorted(durations)[-10:])
    assert len(passed) < 150


def test_durations_that_only_grow_use_at_most_twice_the_allowance():
    stream = steady(Stream(errors=10), lambda n, r: "took 2 ms", 1, rate=5000)
    out = stream.send(1, *({"log": f"took {100 + number} ms"} for number in range(1000)))
    assert len([record for record in out if "dedup" not in record]) == 20


def test_only_outcomes_keep_records_apart_deep_in_their_data():
    def record(name, value):
        return {"msg": "applied", "op": {"doc": {"tags": [{"own": {name: value}}]}}}

    stream = Stream()
    assert len(stream.send(0, *(record(name, 1) for name in NAMES[:9]))) == 1
    assert_leaves_at_once(stream, 1, record(NAMES[0], "failed"))
