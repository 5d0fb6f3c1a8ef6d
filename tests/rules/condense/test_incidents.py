"""`- type: condense`, with no options, hides no incident in the formats that people run, and still condenses them."""

import itertools
import json
import random
import string
from string import Template

import pytest

from tests.rules.condense.formats import FORMATS, TRACES, changing, python_trace
from tests.rules.condense.stream import NAMES, STEADY_RECORDS, Stream, among, assert_leaves_at_once, bare, count
from tests.support.rules import volume

SHAPES = [(name, shape) for name, form in FORMATS.items() for shape in form.shapes]
INCIDENTS = [(name, shape, incident) for name, shape in SHAPES for incident in FORMATS[name].incidents]


@pytest.mark.parametrize(("name", "shape"), SHAPES)
def test_steady_lines_are_condensed(name, shape):
    out = Stream(errors="count").steady(lambda *at: FORMATS[name].record(shape, *at)).finish()
    assert count(out) == STEADY_RECORDS
    assert len(out) <= 25


@pytest.mark.parametrize(("name", "shape", "incident"), INCIDENTS)
def test_an_incident_in_steady_traffic_leaves_at_once(name, shape, incident):
    stream = Stream().steady(lambda *at: FORMATS[name].record(shape, *at))
    assert_leaves_at_once(stream, 25, FORMATS[name].record(shape, 500, 25, incident))


# A bare number in a line that says nothing of HTTP is known for a status only once it has been steady.
@pytest.mark.parametrize(("name", "shape", "incident"), [case for case in INCIDENTS if case[::2] != ("bunyan", "500")])
def test_opposites_stay_apart_with_no_history(name, shape, incident):
    for first, second in itertools.permutations([None, incident]):
        stream = Stream()
        assert_leaves_at_once(stream, 0, FORMATS[name].record(shape, 0, 0, first))
        assert_leaves_at_once(stream, 0.05, FORMATS[name].record(shape, 1, 0.05, second))


@pytest.mark.parametrize(("name", "shape"), SHAPES)
def test_a_surge_of_a_known_error_shows_within_100_records(name, shape):
    form, stream, errors = FORMATS[name], Stream(errors="count"), []
    incident, numbers = next(iter(form.incidents)), itertools.count()

    def send(seconds, with_error):
        stream.send(seconds, form.record(shape, next(numbers), seconds))
        if with_error:
            errors.append(form.record(shape, next(numbers), seconds, incident))
            stream.send(seconds, errors[-1])

    for second in range(150):
        send(second, with_error=second % 20 == 1)
    before = len(stream.out)
    for number in range(100):  # within two seconds, in which no window ends
        send(150 + number / 50, with_error=True)
    shown = among(stream.out[before:], errors)
    assert count(shown) >= 50 and len(shown) <= 25
    assert count(among(stream.finish(), errors)) == len(errors), "errors were counted with the steady lines"
    assert count(stream.out) == next(numbers)


def test_a_surge_shows_although_the_last_window_had_a_larger_burst():
    stream, record = Stream(), {"log": "payment failed: the bank did not answer"}
    for seconds in [*(n / 400 for n in range(400)), *range(2, 100)]:
        stream.send(seconds, record)
    assert count(each for n in range(100) for each in stream.send(100 + n / 200, record)) >= 50


@pytest.mark.parametrize("per_second", [1, 7, volume(200, 20)])
def test_a_steady_pattern_with_whole_second_times_sends_no_early_summary(per_second):
    stream = Stream()
    sent = [stream.send(second, *[{"log": "tick"}] * per_second) for second in range(400)]
    assert {second % 60 for second, out in enumerate(sent) if out} == {0} and count(stream.finish()) == 400 * per_second


def test_a_changed_code_in_an_indented_line_leaves_at_once():
    stream = Stream()
    for second in range(50):
        stream.send(second, *logs(["backup report", "  backup ended 0"]))
    assert stream.send(50, *(odd := logs(["backup report", "  backup ended 2"])))[-2:] == odd


def filled(template, number, seconds, **values):
    return Template(template).substitute(changing(number, seconds), **values)


def text(template):
    return lambda value, n, at: {"log": filled(template, n, at, x=value, name=NAMES[n % 50])}


# Each has a function that makes the record, then its steady value and its odd one.
OPPOSITES = {
    "gin": (text('[GIN] 2026/03/02 - 09:00:00 | $x | $size µs | $ip | GET "/cart"'), 200, 500),
    "haproxy": (
        text(
            "$ip:$port [02/Mar/2026:09:00:00.123] web api/s1 0/0/1/$ms/$ms $x $size - - ---- 1/1/0/0/0 0/0 "
            '"GET /cart HTTP/1.1"'
        ),
        200,
        503,
    ),
    "aspnet": (text("Request finished HTTP/1.1 GET http://shop/cart - $x - application/json ${ms}ms"), 200, 500),
    "replicas": (text("deployment cart: $x replicas ready"), "3/3", "0/3"),
    "klog": (text("${x}0302 09:00:01.$micro 1 sync.go:41] sync of pod $id done"), "I", "E"),
    "syslog": (text("<$x>Mar  2 09:00:00 db1 backup[$pid]: run $id ended"), 14, 11),
    "numeric level": (text('{"level":$x,"time":$epoch$milli,"msg":"charge done","ms":$ms}'), 30, 50),
    "boolean": (lambda value, n, _: {"msg": "probe", "ok": value, "ms": n}, True, False),
    "severity": (lambda value, *_: {"body": "lease renewed", "severity_text": value}, "INFO", "ERROR"),
    "exit code": (text("worker $pid exited with code $x"), 0, 137),
    "link": (text("link eth0 is $x"), "up", "down"),
    "status class": (lambda value, n, _: {"status": value, "ms": n}, "2xx", "5xx"),
    "mail": (text("$id: to=<$name@example.com>, dsn=$x"), "2.0.0", "5.1.1"),
    "cisco": (text("%LINK-$x-UPDOWN: Interface $ip"), 5, 3),
    "many replicas": (text("cart: $x ready"), "1200/1200", "0/1200"),
    "name with a digit": (text("event $x at $ms"), "oauth2_login_success", "oauth2_login_blocked"),
    "key like a unit": (text("GET /cart $x bytes=$size"), 200, 500),
    "windows exit code": (text("worker exited with code $x"), -1073741510, -1073741819),
    "pod": (lambda value, *_: {"log": "ready", "pod": value}, "cart-1", "cart-2"),
    "resource": (lambda value, *_: {"body": "ready", "attributes": {"k8s.pod.name": value}}, "cart-1", "cart-2"),
    "not": (
        lambda value, n, _: {"log": value.format(NAMES[n % 50])},
        "user {} is authorized",
        "user mallory is not authorized",
    ),
    "container": (lambda value, *_: {"log": "ready", "kubernetes": {"container_name": value}}, "cart", "bank"),
}


# No word says that these are codes, so the rule needs to have seen them steady.
STEADY = {
    "event id": (lambda value, *_: {"EventID": value}, 4624, 4625),
    "percentage": (text("ping $ip: $x loss"), "0%", "100%"),
    "count": (text("pool healthy_count=$x"), 3, 0),
}


@pytest.mark.parametrize("name", OPPOSITES | STEADY)
def test_the_odd_line_leaves_at_once(name):
    record, steady, odd = (OPPOSITES | STEADY)[name]
    stream = Stream().steady(lambda *at: record(steady, *at))
    assert len(stream.out) <= 25
    assert_leaves_at_once(stream, 25, record(odd, 500, 25))


@pytest.mark.parametrize("name", OPPOSITES)
def test_the_odd_line_leaves_at_once_with_no_history(name):
    record, *values = OPPOSITES[name]
    for first, second in itertools.permutations(values):
        stream = Stream()
        assert_leaves_at_once(stream, 0, record(first, 0, 0))
        assert_leaves_at_once(stream, 0.05, record(second, 1, 0.05))


ONE_PATTERN = {
    "names": lambda n, at: {"log": filled(f"session opened for user {NAMES[n % 200]} by (uid=$pid)", n, at)},
    "logfmt": lambda n, at: {
        "log": filled(
            'level=info ts=$iso caller=flush.go:88 msg="chunk flushed" tenant=$name size=${size}kB took=${ms}ms',
            n,
            at,
            name=NAMES[n % 200],
        )
    },
    "container log": lambda n, at: {
        "log": filled("GET /orders/$id 200 ${ms}ms", n, at),
        "time": filled("$iso", n, at),
        "stream": "stdout",
        "kubernetes": {"container_name": "api"},
    },
    "a count after a verb": lambda n, at: {"log": f"query returned {n * 7} rows"},
    "the client of a request": lambda n, at: {"message": "served", "source": {"ip": f"10.0.{n}.1"}},
    "a file in the message": lambda n, at: {"log": json.dumps({"msg": "uploaded", "file": f"{n * 7919}.jpg"})},
    "no text field": lambda n, at: json.loads(
        filled('{"event": "cache_hit", "key": "sku:$id", "trace_id": $id$port, "ms": $ms}', n, at)
    ),
}


@pytest.mark.parametrize("name", ONE_PATTERN)
def test_lines_that_differ_only_in_their_values_become_one_pattern(name):
    out = Stream().steady(ONE_PATTERN[name]).finish()
    assert count(out) == STEADY_RECORDS
    assert len(out) <= 10


def test_trouble_shows_its_size_before_the_window_ends():
    stream = Stream()
    for number in range(300):
        stream.send(number / 10, {"log": f"payment failed user={1000 + number} reason=card_declined"})
        if number in (10, 100):  # the line that set it off may start a trace
            assert "dedup" in stream.out[-1] and count(stream.out) >= number - 1
    assert count(stream.finish()) == 300


def logs(lines, **fields):
    return [{"log": line, **fields} for line in lines]


def send_trace(stream, seconds, records, together):
    """Returns what has left five seconds later. The rule may hold a trace until it can tell that it has ended."""
    before = len(stream.out)
    for number, chunk in enumerate([records] if together else [[record] for record in records]):
        stream.send(seconds + number / 1000, *chunk)
    stream.wait_until(seconds + 5)
    return stream.out[before:]


@pytest.mark.parametrize("together", [True, False], ids=["one chunk", "line by line"])
@pytest.mark.parametrize("frame", [("save", 57), ("load", 57)], ids=["another function", "another line"])
@pytest.mark.parametrize("name", TRACES)
def test_traces_with_different_frames_both_leave_whole(name, frame, together):
    first, second, stream = logs(TRACES[name]("load", 42)), logs(TRACES[name](*frame)), Stream()
    assert send_trace(stream, 0, first, together) == first
    assert send_trace(stream, 10, second, together) == second
    send_trace(stream, 20, first, together)
    assert [bare(record) for record in stream.finish()] in (first + second, first + second + first)


def test_python_traces_that_differ_only_in_their_last_line_both_leave_whole():
    first, stream = logs(python_trace("load", 42)), Stream()
    second = [*first[:-1], {"log": "MemoryError"}]
    assert send_trace(stream, 0, first, together=False) == first
    assert send_trace(stream, 10, second, together=False) == second


@pytest.mark.parametrize("name", TRACES)
def test_many_traces_that_differ_in_one_frame_all_leave_whole(name):
    traces, stream = [logs(TRACES[name](function, 42)) for function in NAMES[:10]], Stream()
    for number, trace in enumerate(traces):
        stream.send(number, *trace)
    assert stream.finish() == list(itertools.chain(*traces))


@pytest.mark.parametrize("name", TRACES)
def test_joined_traces_that_differ_in_one_frame_all_leave_at_once(name):
    stream = Stream()
    for number, function in enumerate(NAMES[:10]):
        assert_leaves_at_once(stream, number, {"log": "\n".join(TRACES[name](function, 42))})


@pytest.mark.parametrize("name", TRACES)
def test_a_new_trace_leaves_whole_between_the_steady_lines_of_another_container(name):
    def steady(number, seconds):
        return FORMATS["gin"].record("raw", number, seconds) | {"kubernetes": {"container_name": "web"}}

    source, stream = {"kubernetes": {"container_name": "cart"}}, Stream().steady(steady)
    records = logs(TRACES[name]("load", 42) + TRACES[name]("save", 57), **source)
    for number, record in enumerate(records):
        stream.send(25 + number / 1000, record, steady(500 + number, 25))
    stream.wait_until(30)
    assert among(stream.out, records) == records


@pytest.mark.parametrize("name", TRACES)
def test_a_surge_of_one_trace_is_counted_early_and_never_cut(name):
    trace, stream = logs(TRACES[name]("load", 42)), Stream(errors="count")
    for number in range(100):
        stream.send(number / 50, *trace)
    assert any("dedup" in record for record in stream.out)
    passed = [record for record in stream.finish() if "dedup" not in record]
    assert passed == trace * (len(passed) // len(trace))
    assert count(stream.out) == 100 * len(trace)
    assert len(stream.out) <= 10 * len(trace)


def test_a_line_seen_twice_leaves_as_two_unchanged_records():
    record, stream = {"log": "cache warmed in 12 ms"}, Stream()
    stream.send(0, record)
    stream.send(1, record)
    stream.wait_until(600)
    assert stream.out == [record, record] == stream.finish()


def test_lines_that_never_repeat_leave_unchanged_and_in_order():
    draw, stream = random.Random(0), Stream()
    words = ("".join(draw.choices(string.ascii_lowercase, k=7)) for _ in itertools.count())
    records = logs(" ".join(itertools.islice(words, 6)) for _ in range(volume(10_000, 2000)))
    for start in range(0, len(records), 1000):
        stream.send(start / 1000, *records[start : start + 1000])
    assert stream.out == records == stream.finish()
