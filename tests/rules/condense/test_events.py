"""An event of several lines is whole or absent."""

import itertools

import pytest

from tests.rules.condense.stream import NAMES, Stream, bare, count
from tests.support.traces import ALL_TRACES, MADE_UP

EVENTS = {name: text.lstrip().split("\n") for name, text in (ALL_TRACES | MADE_UP).items()}
JAVA = [
    "java.lang.IllegalStateException: pool is closed",
    *(f"\tat depot.Pool.{name}(Pool.java:40)" for name in NAMES[:9]),
]
PREFIXES = {
    "syslog": "Jan 15 08:00:00 box1 depot[{}]: ",
    "journalctl": "2027-01-15T08:00:00+0000 box1 depot[{}]: ",
    "rfc5424": "<14>1 2027-01-15T08:00:00.123Z box1 depot {} - - ",
    "compose": "depot-{}  | ",
    "kubectl": "[pod/depot-{}/app] ",
}


def logs(lines, field="log", prefix=""):
    return [{field: prefix + line} for line in lines]


def passed(records):
    return [record for record in records if "dedup" not in record]


def assert_counted_as_one(records, times=9):
    """The first copy leaves whole, and each summary is its first line and a note."""
    stream = Stream(errors="count", trace=False)
    for number in range(times):
        stream.send(number + 0.5, *records)
    out = stream.finish()
    assert out[: len(records)] == records and count(out) == times * len(records)
    summaries = out[len(records) :]
    assert [bare(record) for record in summaries[::2]] == [records[0]] * (len(summaries) // 2)
    assert count(summaries[::2]) == times - 1
    assert all(f"[{len(records) - 1} more lines left out]" in record.values() for record in summaries[1::2])


@pytest.mark.parametrize("name", EVENTS)
def test_a_real_event_leaves_whole_once_and_is_then_counted(name):
    assert_counted_as_one(logs(EVENTS[name]))


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ["java-long-message", "python-chained", "go-nil", "php-chained", "postgres-deadlock"])
def test_so_it_does_behind_a_prefix(name, prefix):
    assert_counted_as_one(logs(EVENTS[name], "msg", PREFIXES[prefix].format(812)))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("php-uncaught", "pay()", "refund()"),
        ("rust-backtrace", "main::main", "main::compact"),
        ("node-properties", "Module.load", "Module.save"),
        ("postgres-statement", "INSERT INTO orders", "INSERT INTO refunds"),
        ("java-long-message", "Shop.java:12", "Shop.java:13"),
        ("python-long-message", "currency", "country"),
        ("rails-logged", "`show'", "`index'"),
        ("dart-async", "order (", "refund ("),
        ("elixir-task", "invoke_mfa", "reply"),
    ],
)
@pytest.mark.parametrize("prefix", ["", PREFIXES["syslog"].format(812)])
def test_a_changed_event_leaves_whole_and_in_order(name, old, new, prefix):
    usual, stream = logs(EVENTS[name], prefix=prefix), Stream(errors="count")
    odd = logs([new.join(line.rsplit(old, 1)) if at else line for at, line in enumerate(EVENTS[name])], prefix=prefix)
    assert odd != usual
    for number, event in enumerate([usual] * 30 + [odd]):
        for at, record in enumerate(event):
            stream.send(number + at / 1000, record)
    assert passed(stream.finish()) == usual + odd


@pytest.mark.parametrize("prefix", [*PREFIXES.values(), "2027-01-15 08:00:00 UTC [{}] "])
def test_writers_whose_lines_interleave_make_separate_events(prefix):
    usual = [
        "ERROR:  canceling statement due to lock timeout",
        "DETAIL:  the row is locked",
        "STATEMENT:  UPDATE stock",
    ]
    odd, stream = [*usual[:2], "STATEMENT:  DELETE FROM stock"], Stream(errors="count")
    first, second = prefix.format(4120), prefix.format(4121)
    for number in range(20):
        pairs = zip(logs(usual, prefix=first), logs(odd if number == 19 else usual, prefix=second), strict=True)
        stream.send(number, *itertools.chain(*pairs))
    assert passed(stream.finish())[-3:] == logs(odd, prefix=second)
    assert count(stream.out) == 120 and len(passed(stream.out)) <= 12


@pytest.mark.parametrize(
    ("head", "tail"),
    [
        ({"_p": "P"}, {"_p": "F"}),
        ({"logtag": "P"}, {"logtag": "F"}),
        ({"partial_message": "true", "partial_last": "false"}, {"partial_message": "true", "partial_last": "true"}),
        ({"CONTAINER_PARTIAL_MESSAGE": "true"}, {"CONTAINER_PARTIAL_LAST": "true"}),
        ({}, {}),
    ],
)
def test_a_split_line_leaves_with_all_its_parts(head, tail):
    def parts(number, end):
        marks = {"partial_id": NAMES[number]} if "partial_last" in head else {}
        text = ("INFO basket " + "apple " * 3000)[: 16384 if not head else 9000]
        return [{"log": text, **head, **marks}, {"log": f"pear {end}", **tail, **marks}]

    stream = Stream()
    for number in range(9):
        stream.send(number, *parts(number, "saved"))
    stream.send(9, *parts(9, "refunded"))
    assert passed(stream.finish()) == parts(0, "saved") + parts(9, "refunded")


def test_lines_written_at_once_after_an_error_are_an_event():
    assert_counted_as_one(logs(["08:00:00 ERROR the script failed", "in routine charge", "called by routine pay"]))


@pytest.mark.parametrize(
    ("first", "seconds"),
    [("ERROR no", lambda n: n), ("ERROR no", lambda n: 0.5), ("Error: no", lambda n: n + 0.5)],
    ids=["coarse", "shared", "familiar"],
)
def test_steady_lines_are_not_taken_for_part_of_an_error(first, seconds):
    steady, stream = logs(["cache warmed", "lease renewed", "queue drained"]), Stream(errors="count")
    for number in range(40):
        stream.send(seconds(number), *steady, {"log": first}, *steady)
    out = stream.finish()
    assert [count(each for each in out if bare(each) == record) for record in steady] == [80] * 3


@pytest.mark.parametrize("head", ["ERROR cannot save", "saving the order"])
def test_an_event_with_frames_counts_once_against_the_allowance(head):
    event, stream = logs([head, *JAVA[1:], "Caused by: ERROR: disk is full"]), Stream(errors=5)
    for number in range(20):
        stream.send(number, *event)
    assert passed(stream.finish()) == event * 5


def test_a_summary_is_whole_if_no_whole_copy_has_left_in_its_window():
    event, stream = logs(JAVA), Stream(errors="count")
    for second in range(0, 120, 10):
        stream.send(second + 0.5, *event)
    out = stream.finish()
    assert [bare(record) for record in out] == [*event, event[0], {"log": "[9 more lines left out]"}, *event]
    assert count(out) == 12 * len(event)


def test_an_unusual_number_in_a_later_line_passes_the_event():
    def entry(seconds):
        return logs(["# User@Host: shop[shop] @ localhost []", f"# Query_time: {seconds}", "SELECT * FROM stock;"])

    stream = Stream().steady(lambda *_: {"log": "tick"})
    for number in range(300):
        stream.send(30 + number / 20, *entry(f"0.0{10 + number % 30}"))
    assert stream.send(50, *entry("58.25"))[-3:] == entry("58.25")


@pytest.mark.parametrize(
    ("first", "empty", "most"),
    [
        ({"msg": "cannot save", "level": "error"}, {"msg": "", "level": "info", "job": "tick"}, 2),
        ({"msg": "", "error": "timeout"}, {"msg": "", "job": "tick"}, 2),
        ({"msg": "ERROR cannot save"}, {"msg": ""}, 52),
    ],
)
def test_empty_messages_do_not_continue_an_event_without_end(first, empty, most):
    stream = Stream()
    assert len(stream.send(0.5, first, *[empty] * 2000)) <= most
    assert count(stream.finish()) == 2001
