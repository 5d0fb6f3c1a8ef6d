"""The times that `run`, `suggest` and `explain` read in a field."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from sidecar.chunk import SECOND, Chunk, Record, pack
from sidecar.offline.clock import TimeField
from sidecar.options.paths import FieldPath
from tests.support.server import sidecar

NINE = 1_772_442_000  # 2026-03-02T09:00:00Z
LOG = FieldPath.parse("log")


def read(*values, layout=None, size=None):
    """The values' times in seconds, and the doubts about them. `size` is how many go in each chunk."""
    clock, size = TimeField(LOG, layout), size or len(values)
    records = [Record(pack({"log": value}), position=n) for n, value in enumerate(values)]
    chunks = [clock.timed(Chunk(records[at : at + size])) for at in range(0, len(records), size)]
    times = [time_ns and time_ns / SECOND for chunk in chunks for time_ns in chunk.times()]
    return times, list(clock.doubts())


def gaps(times):
    return [round(time - times[0], 3) for time in times]


def run(first, second, *arguments):
    lines = "".join(json.dumps({"t": time, "k": 1}) + "\n" for time in (first, second)).encode()
    return sidecar("run", "-q", "--fields", "k", "--time-field", "t", "--window", "60s", *arguments, stdin=lines)


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ("Mar 2, 2026 9:00:00 AM", "Mar 2, 2026 9:00:00 PM", 2),
        ("02/Mar/2026:09:00:00 +0000", "02/Mar/2026:10:00:10 +0100", 1),
        ("02/Mar/2026:09:00:00 +0000", "02/Mar/2026:09:00:00 -0500", 2),
        ("03/25/2026 09:00:00", "03/25/2026 11:00:00", 2),
        ("25.03.2026 09:00:00", "25.03.2026 11:00:00", 2),
        ("msg=audit(1772442000.120:41):", "msg=audit(1772449200.120:43):", 2),
        ("[GIN] 2026/03/02 - 09:00:00", "[GIN] 2026/03/02 - 11:00:00", 2),
        ("1772442000.5 GET /", "1772449200.5 GET /", 2),
    ],
)
def test_a_window_follows_the_dates(first, second, kept):
    done = run(first, second)
    assert (done.stdout.count(b"\n"), done.stderr) == (kept, b"")


def test_an_unclear_date_gets_a_warning_even_with_no_report_and_a_layout_settles_it():
    dates = "03/02/26 23:59:50", "03/03/26 00:00:10"
    warning = run(*dates).stderr
    assert b"the order of day, month and year is unclear" in warning and b"--time-format '%m/%d/%y %H:%M:%S'" in warning
    for layout, kept in [("%m/%d/%y %H:%M:%S", 1), ("%d/%m/%y %H:%M:%S", 2)]:
        done = run(*dates, "--time-format", layout)
        assert (done.stdout.count(b"\n"), done.stderr) == (kept, b"")


def test_times_that_cannot_be_read_get_a_warning_even_with_no_report():
    assert b'2 records have no time at "t"' in run("2 mars 2026 09:00:00", "3 mars 2026 09:00:00").stderr
    assert b"that fits --time-format" in run(NINE, NINE, "--time-format", "%d.%m. %H:%M").stderr


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-02 09:00:00 AM up",
        "2026-03-02 04:00:00 EST [41] LOG: up",
        "2026-03-02 10:00:00.000 +0100 CET m=+0.1",
        "2026-03-02 14:30:00 GMT+05:30",
        "2026-03-02 06:00:00 -03 [41] LOG: up",
        "2026-03-02 06:00:00 BRT up",
        "2026-03-02 16:00:00 WIB up",
        "2026-03-02 04:00:00 US/Eastern up",
        "2026-03-02|09:00:00|up",
        "[2026-03-02][09:00:00] up",
        '"2026-03-02","09:00:00","up"',
        "date=2026-03-02 time=09:00:00 devname=a",
        "2nd March 2026 09:00:00",
        "2026-3-2 9:00",
        "2026-03-02\t09:00:00\tFRA2",
        "2026-03-02-09.00.00.000000 R02 up",
        "2026.03.02 09:00:00.000000 [ 1 ] up",
        "2026-Mar-02 09:00:00",
        "20260302T090000Z",
        "20260302090000",
        20260302090000,
        "20260302-9:0:0:0|Step|up",
        "260302  9:00:00 [Note] up",
        "260302 090000 148 INFO up",
        '::1 - - [02/Mar/2026:01:00:00 -0800] "GET /2020-01-01T00:00:00 HTTP/1.1"',
        "02-Mar-2026 09:00:00.000 INFO [main] up",
        "[02-Mar-2026 10:00:00 Europe/Berlin] PHP Warning",
        "02-MAR-26 09.00.00.000000 AM",
        "1:M 02 Mar 2026 09:00:00.000 * Ready",
        "Mon, 02 Mar 2026 09:00:00 GMT",
        "Monday, March 2, 2026 at 9:00:00\u202fAM",
        "March 2nd 2026, 9:00:00 am",
        "Mon Mar 02 2026 10:00:00 GMT+0100 (Central European Standard Time)",
        "Mon Mar  2 10:00:00 CET 2026",
        "[Mon Mar 02 09:00:00.000000 2026] [core:error] up",
        "02.03.2026 09:00:00",
        "2. 3. 2026 9:00:00",
        "<34>1 2026-03-02T10:00:00+01:00 host up",
        'level=info time="2026-03-02T09:00:00Z" msg=up',
        "\x1b[32m2026-03-02 09:00:00\x1b[0m up",
        "api.log.1.2026-01-01_13:53:08 2026-03-02 09:00:00.000 up",
        "I20260302 09:00:00.000000 1 a.cc:1] up",
        "type=LOGIN msg=audit(1772442000.000:41): pid=1",
        "1772442000000 up",
        "134681 node-246 unix.hw 1772442000 1 up",
    ],
)
def test_each_form_gives_the_same_instant(text):
    assert read(text, text) == ([NINE, NINE], [])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["2026-03-02 12:00:00 AM", "2026-03-02 12:00:00 PM", "2026-03-02 01:00:00 PM"], [0, 43_200, 46_800]),
        (["2026-10-25 02:59:59 CEST", "2026-10-25 02:00:00 CET"], [0, 1]),
        (["2026-03-29 00:59:59 GMT", "2026-03-29 02:00:00 BST"], [0, 1]),
        (["Dec 31 23:59:59 up", "Jan  1 00:00:01 up", "Dec 31 23:59:58 up"], [0, 2, -1]),
        (["I0302 09:00:00.250000 1 a.go:1] up", "E0302 09:00:01.000000 1 a.go:1] up"], [0, 0.75]),
        (["03-17 23:59:59.811  1702 D up", "03-18 00:00:00.011  1702 D up"], [0, 0.2]),
        (["[10.30 16:49:06] up", "[07.26 16:49:06] up"], [0, -96 * 86_400]),
        (["20171223-22:15:29:606|up", "20171223-22:15:30:11|up"], [0, 0.405]),
        (["23:59:59.500 [main] up", "00:00:00.000 [main] expires 2030-01-01 00:00:00"], [0, 0.5]),
        (["[    1.500000] up", "[ 3601.500000] up"], [0, 3600]),
        (["13/03/2026 23:59:59", "14/03/2026 00:00:00"], [0, 1]),
        (["02/03/2026 09:00:00", "13/03/2026 09:00:00"], [0, 11 * 86_400]),
        (["99/12/31 23:59:59", "00/01/01 00:00:00"], [0, 1]),
        (["100", "105.5", 111], [0, 5.5, 11]),
        (["2026-03-02T09:00:00Z", "Mon, 02 Mar 2026 09:00:05 GMT", NINE + 9, f"{NINE + 10}"], [0, 5, 9, 10]),
    ],
)
def test_the_gaps_are_right(texts, expected):
    times, doubts = read(*texts)
    assert (gaps(times), doubts) == (expected, [])


@pytest.mark.parametrize("size", [1, 3, None])
@pytest.mark.parametrize("layout", ["%Y-%m-%d %H:%M:%S", "%b %d %H:%M:%S", "%d.%m.%Y %I:%M:%S %p"])
def test_the_lines_of_a_trace_get_the_time_of_its_first(layout, size):
    trace = ["Caused by: expired on 2020-01-01 00:00:00", "42", "waited 00:00:05", *["\tat a.B(B.java:12)"] * 20]
    starts = [datetime.fromtimestamp(NINE + 100 * n, UTC).strftime(f"{layout} failed") for n in range(3)]
    times, doubts = read(*(line for start in starts for line in [start, *trace]), size=size)
    assert (gaps(times), doubts) == ([100 * n for n in range(3) for _ in range(24)], [])


def test_each_file_may_have_a_form_of_its_own():
    apache = '::1 - - [02/Mar/2026:09:00:0{} +0000] "GET /"'.format
    texts = [apache(0), apache(1), "2026-03-02T09:00:02Z", "2026-03-02T09:00:03Z", "I 2026-03-02 09:00:04"]
    assert gaps(read(*texts, "I 2026-03-02 09:00:05", size=2)[0]) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("texts", "size", "words"),
    [
        (["17/06/09 20:10:40 INFO up"], 1, "such as 17/06/09. They were read as year, month, day"),
        (["02/03/2026 23:59:59", "03/03/2026 00:00:00"], 2, "--time-format '%d/%m/%Y %H:%M:%S'"),
        (["02/03/2026 09:00:00", "13/03/2026 09:00:00"], 1, "Only the later ones were read as day, month, year"),
        (["2026-03-02 09:00:00 IST", "2026-03-02 09:00:00 GMT"], 2, "several time zones are called IST"),
        (["20260302", "20260303"], 2, "--time-format '%Y%m%d'"),
        ([202603020900, 202603021100], 2, "--time-format '%Y%m%d%H%M'"),
        (["09:00:00 03/25/2026 up"], 1, "no time at"),
        (["09:00:00.123 UTC Mon Mar 2 2026 up"], 1, "no time at"),
        (["9:00:00 AM, 2 March 2026"], 1, "no time at"),
    ],
)
def test_a_guess_is_named(texts, size, words):
    (doubt,) = read(*texts, size=size)[1]
    assert words in doubt


@pytest.mark.parametrize(
    "layout",
    [
        "%d/%m/%y %H:%M:%S",
        "%y%m%d%H%M%S",
        "%Y.%j %T.%f",
        "%A %e %B %Y, %I:%M:%S %p %z",
        "%Y年%m月%d日 %H時%M分%S秒",
        "(%F) 100%% %T %Z",
    ],
)
def test_a_layout_reads_what_strftime_writes(layout):
    seeded = random.Random(layout)
    moments = [datetime(1990, 1, 1, tzinfo=UTC) + timedelta(seconds=seeded.randrange(2 * 10**9)) for _ in range(200)]
    texts = [f"web-7 {moment.strftime(layout)} took 5 ms" for moment in moments]
    assert read(*texts, layout=layout) == ([moment.timestamp() for moment in moments], [])


def test_the_layout_that_is_proposed_for_a_date_of_digits_reads_it():
    assert read(202603020900, "202603021100", layout="%Y%m%d%H%M") == ([NINE, NINE + 7200], [])
    assert gaps(read(20260131, 20260201, 20261101, layout="%Y%m%d")[0]) == [0, 86_400, 274 * 86_400]


def test_a_layout_picks_one_of_a_lines_times_and_keeps_its_fraction_and_zone():
    line = "2020-01-01T00:00:00Z sent=02/03/26 10:00:00.5 +0100 id=1772442007.25"
    assert read(line, layout="sent=%d/%m/%y %T")[0] == [NINE + 0.5]
    assert read(line, layout="id=%s")[0] == [NINE + 7.25]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--time-format", "%H:%M"], b"needs --time-field"),
        (["--time-field", "t", "--time-format", "yyyy-MM-dd"], b"write it as for strptime"),
        (["--time-field", "t", "--time-format", "%d %Q"], b"%Q is not one of"),
        (["--time-field", "t", "--time-format", "%Y-%m-%d %H:%m"], b"twice"),
        (["--time-field", "t", "--time-format", "%I:%M"], b"needs %p"),
    ],
)
def test_a_wrong_layout_is_named(arguments, words):
    done = sidecar("run", *arguments)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize(("days_ago", "layout"), [(0, "%H:%M:%S"), (3, "%b %d %H:%M:%S"), (360, "I%m%d %H:%M:%S")])
def test_a_time_with_no_year_is_the_latest_that_has_come(days_ago, layout):
    written = datetime.now(UTC).replace(microsecond=0) - timedelta(days=days_ago, hours=1)
    assert read(written.strftime(f"{layout} up"))[0] == [written.timestamp()]


@pytest.mark.parametrize("line", ['{"at": "2026-03-02T%02d:00:00Z", "log": "up"}', "2026-03-02 %02d:00:00 up"])
def test_with_no_options_run_finds_the_times_of_a_file(tmp_path, line):
    (file := tmp_path / "app.log").write_text("".join(line % hour + "\n" for hour in range(12)))
    assert sidecar("run", file).stdout == file.read_bytes()  # as from a server, since each is alone in its window


def test_no_text_breaks_the_clock():
    seeded = random.Random(1)
    pieces = [*"/-.: T[", "00", "29", "02", "31", "1900", "2199", "9999", "Feb", "PM", "23:59:60", " Europe/None", "é"]
    for layout in (None, "%Y %j", "%d %H", "%s"):
        texts = ["".join(seeded.choices(pieces, k=seeded.randrange(12))) for _ in range(3000)]
        times, _ = read(*texts, layout=layout, size=7)
        assert any(times) and all(time is None or abs(time) < 2**63 / SECOND for time in times)


def test_suggest_and_explain_read_dates_as_run_does(tmp_path):
    lines = "".join(f"02/03/26 09:{minute:02}:00 up\n" for minute in range(50)).encode()
    (tmp_path / "c.yaml").write_text("tenants: {t: {rules: [{type: deduplicate, normalize: [numbers], window: 90s}]}}")
    explain = ["explain", "-c", tmp_path / "c.yaml", "--time-field", "log"]
    assert b"is unclear" in sidecar("suggest", "-", stdin=lines).stderr
    assert b"is unclear" in sidecar(*explain, stdin=lines).stdout
    layout = ["--time-format", "%d/%m/%y %T"]
    done = sidecar("suggest", "--no-summary", "--time-field", "log", *layout, "-", stdin=lines)
    assert b"span 0:49:00" in done.stdout and b"--time-format '%d/%m/%y %T'" in done.stdout
    assert b"Warning" not in done.stderr
    assert sidecar(*explain, *layout, stdin=lines).stdout.count(b"result: kept") == 25
