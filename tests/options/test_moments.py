import random
import time
from datetime import datetime

import pytest

from sidecar.options.moments import parse_moment
from sidecar.times import SECOND, iso_time

MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND


def utc(text):
    return int(datetime.fromisoformat(text + "Z").timestamp()) * SECOND


NOW = utc("2026-03-10T11:00") + 5  # noon in the zone below


@pytest.fixture(autouse=True)
def central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("now", 0), ("2h", 120), ("-2h", 120), (" 2H  ago", 120), ("now-2h", 120), ("90 min", 90), ("1h30m", 90),
     ("1.5 hours ago", 90), ("2 days ago", 2880)],
)  # fmt: skip
def test_a_duration_is_one_instant_in_the_past(text, minutes):
    assert parse_moment(text, NOW) == (NOW - minutes * MINUTE,) * 2


@pytest.mark.parametrize(
    ("first", "length", "spellings"),
    [
        ("2026-03-09T23:00", DAY, ["today", "Mar 10"]),
        ("2026-03-08T23:00", DAY, ["Yesterday"]),
        ("2026-03-01T23:00", DAY, ["2026-03-02", "2026/03/02", "2026-3-2", "20260302", "2 March 2026", "Mar 2",
                                   "March 2nd, 2026", "Monday, 2nd of March", "02-Mar-2026"]),
        ("2026-03-02T00:00", DAY, ["2026-03-02 UTC", "2026-03-02Z"]),
        ("2026-03-24T23:00", DAY, ["25/03/2026", "03/25/2026", "25.3.2026"]),
        ("2026-03-02T23:00", DAY, ["03/03/2026"]),
        ("2026-03-28T23:00", 23 * HOUR, ["2026-03-29"]),
        ("2026-10-24T22:00", 25 * HOUR, ["2026-10-25"]),
        ("2025-12-30T23:00", DAY, ["Dec 31"]),
        ("2024-02-28T23:00", DAY, ["Feb 29"]),
        ("2026-03-09T13:00", MINUTE, ["yesterday 14:00", "yesterday at 2:00 PM", "14:00 yesterday", "14:00"]),
        ("2026-03-10T08:30", MINUTE, ["09:30", "9:30am", "today 9:30", "08:30Z", "08:30 UTC"]),
        ("2026-03-09T20:30", MINUTE, ["9:30pm", "9:30 p.m."]),
        ("2026-03-10T11:00", HOUR, ["12pm"]),
        ("2026-03-09T23:00", HOUR, ["12 am"]),
        ("2025-03-10T12:00", MINUTE, ["Mar 10 13:00"]),
        ("2026-07-01T07:00", MINUTE, ["2026-07-01 09:00"]),
        ("2026-10-25T01:30", MINUTE, ["2026-10-25 02:30+01:00"]),
        ("2026-03-02T08:00", MINUTE, ["2026-03-02 09:00", "2026-03-02T09:00", "Mar 2 09:00", "09:00 2 March",
                                      "2026-03-02 08:00 GMT", "2026-03-02T13:30+05:30", "2026-03-02 02:00 -06",
                                      "2026-03-02 10:00 UTC+2", "2026-03-02 13:30 GMT+530"]),
        ("2026-03-02T08:00", SECOND, ["Mon, 02 Mar 2026 09:00:00 +0100", "Mon, 2 Mar 2026 09:00:00 +0100 (CET)",
                                      "Mon Mar  2 08:00:00 UTC 2026", "02/Mar/2026:08:00:00 +0000",
                                      "20260302T080000Z", "1772438400", "@1772438400"]),
        ("2026-03-02T08:00", 10**6, ["1772438400000", "1772438400.000", "2026-03-02 09:00:00,000"]),
        ("2026-03-02T08:00", 10**3, ["1772438400000000"]),
        ("2026-03-02T08:00", 1, ["1772438400000000000"]),
    ],
)  # fmt: skip
def test_a_date_covers_all_that_it_names(first, length, spellings):
    for text in spellings:
        assert parse_moment(text, NOW) == (utc(first), utc(first) + length - 1), text


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2026-03-02T08:00:00.900Z", 900_000_000, 900_999_999),
        ("2026-03-02T08:00:00.123456789Z", 123_456_789, 123_456_789),
        ("Mar 2, 2026 @ 09:00:00.100", 100_000_000, 100_999_999),
        ("1772438400.1234567", 123_456_700, 123_456_799),
    ],
)
def test_decimals_are_exact(text, first, last):
    assert parse_moment(text, NOW) == (utc("2026-03-02T08:00") + first, utc("2026-03-02T08:00") + last)


def test_a_time_that_the_sidecar_prints_reads_back():
    for time_ns in random.Random(1).sample(range(2**62), 200):
        assert parse_moment(iso_time(time_ns), NOW)[0] == time_ns


@pytest.mark.parametrize(
    ("cause", "spellings"),
    [
        ("ambiguous; write 2026-03-04 or 2026-04-03", ["03/04/2026", "3.4.2026 09:00"]),
        ("ambiguous without a year", ["03/04", "25/03/26"]),
        ("unit is not clear", ["5", "-5", "2026", "1.5", "202603020900"]),
        ("CST, which is not a known zone", ["2026-03-02 09:00 CST", "Mon Mar 2 09:00:00 CST 2026"]),
        ("clocks change", ["2026-03-29 02:30", "2026-10-25 02:30"]),
        ("does not exist", ["2026-13-02", "2026-02-30", "31/31/2026", "Feb 30", "29 Feb 2026"]),
        ("out of range", ["25:00", "09:60", "13pm", "09:00+25:00"]),
        ("outside the years", ["9999-12-31", "0001-01-01 00:00", "2262-06-01", "9" * 19, "9999999999"]),
        ("ten years", ["0s", "9999d"]),
        ("needs one day", ["March 2026", "March", "2 Mar 26"]),
        (
            "neither a duration nor a date",
            ["", "soon", "monday", "5 parsecs", "+2h", "1h30", "2026-03-02 9", "\x1b[2J"],
        ),
    ],
)
def test_a_refusal_names_the_cause_and_a_form_that_works(cause, spellings):
    for text in spellings:
        with pytest.raises(ValueError, match=f"{cause}.*2026-03-02T09:00:00Z") as raised:
            parse_moment(text, NOW)
        assert str(raised.value).isprintable()


def test_any_text_gives_a_span_or_a_refusal():
    pieces = [*"0123456789:-/.,+ TZ@é²٣", "2026-03-02", "09:00", "Mar", "pm", "UTC", "yesterday", "h", "9999", "ago"]
    chance = random.Random(2)
    for _ in range(5000):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 7)))
        try:
            first, last = parse_moment(text, NOW)
        except ValueError as error:
            assert str(error).startswith(
                tuple(f"{text!r} {verb} " for verb in ["is", "has", "ends", "names", "needs", "must"])
            )
        else:
            assert 0 <= last - first < 25 * HOUR
