"""Reading Loki's answers."""

from datetime import datetime

import pytest

from sidecar.chunk import Chunk, Record, pack
from sidecar.wire import loki
from sidecar.wire.otlp_answers import PROTOBUF, HttpAnswer

NOON_NS = int(datetime.fromisoformat("2026-03-01T12:00:00Z").timestamp()) * 10**9
OLDEST = b"oldest acceptable timestamp is: 2026-03-01T12:00:00Z"
TOO_OLD = b"entry for stream '{}' has timestamp too old: 2026-03-01T11:00:00Z, " + OLDEST
TOO_NEW = b"entry for stream '{}' has timestamp too new: 2026-03-01T15:00:00+02:00"
TOO_LONG = b"max entry size '6000' bytes exceeded for stream '{}'"
BEHIND = b"ignored, reason: 'entry too far behind, " + OLDEST + b"',\n"
LABELS = b"entry for stream '{}' has 16 label names; limit 15"
RECORDS = {
    "old": Record(pack({}), NOON_NS - 3600 * 10**9),
    "in the last refused second": Record(pack({}), NOON_NS + 10**8),
    "good": Record(pack({"log": "short"}), NOON_NS + 60 * 10**9),
    "long": Record(pack({"log": "." * 6001}), NOON_NS + 60 * 10**9),
    "new": Record(pack({}), NOON_NS + 3600 * 10**9),
}


@pytest.mark.parametrize(
    ("explanation", "expected"),
    [
        (TOO_OLD, ["old", "in the last refused second"]),
        (TOO_NEW, ["new"]),
        (TOO_LONG, ["long"]),
        (b"2 errors like: " + TOO_NEW + b"; 1 errors like: " + TOO_LONG, ["long", "new"]),
        (BEHIND * 2 + b"total ignored: 2 out of 5 for stream: {}", ["old", "in the last refused second"]),
    ],
)
def test_it_finds_the_records_that_loki_names(explanation, expected):
    assert loki.stored_the_rest(explanation)
    mask = loki.refused_records(explanation, len(RECORDS))(Chunk(list(RECORDS.values())))
    assert [name for name, is_refused in zip(RECORDS, mask, strict=True) if is_refused] == expected


@pytest.mark.parametrize(
    "explanation",
    [
        LABELS,
        TOO_OLD + b"; " + LABELS,
        TOO_OLD.replace(b"-03-01T12", b"-13-01T12"),
        BEHIND + b"total ignored: 2 out of 5 for stream: {}",  # it has not listed them all
        BEHIND + b"total ignored: 1 out of 4 for stream: {}",  # the fifth may have been refused for anything
    ],
)
def test_it_names_no_records_if_the_text_may_leave_some_out(explanation):
    assert loki.stored_the_rest(explanation)
    assert loki.refused_records(explanation, len(RECORDS)) is None


def test_a_record_with_no_time_may_be_the_refused_one():
    assert loki.refused_records(TOO_OLD, 1)(Chunk([Record(pack({}))])) == b"\1"


@pytest.mark.parametrize("explanation", [b"", b"Bad Request", b"proto: illegal wireType 7"])
def test_another_refusal_does_not_mean_that_the_rest_was_stored(explanation):
    assert not loki.stored_the_rest(explanation)


def test_a_status_is_read_though_its_content_type_does_not_say_protobuf():
    status = HttpAnswer.of(PROTOBUF, 400, TOO_OLD.decode())
    assert status._replace(content_type="application/octet-stream").message == TOO_OLD.decode()
    assert HttpAnswer(400, "application/octet-stream", b"plain words").message == "plain words"
