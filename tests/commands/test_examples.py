"""The examples in examples/rules, run as their comments say."""

import hmac
import json
from pathlib import Path

import pytest

from tests.support.rules import sidecar

FOLDER = Path(__file__).parents[2] / "examples" / "rules"
ENV = {"FEED_KEY": "example"}


def run(name, *arguments):
    """Its input and its output."""
    status, out, err = sidecar("run", "-c", "rules.yaml", *arguments, "input.jsonl", env=ENV, cwd=FOLDER / name)
    assert status == 0 and "warning" not in err, err
    return (
        [json.loads(line) for line in text.splitlines()] for text in ((FOLDER / name / "input.jsonl").read_text(), out)
    )


@pytest.mark.parametrize("name", sorted(folder.name for folder in FOLDER.iterdir()))
def test_its_own_cases_pass(name):
    status, out, err = sidecar("test", "-c", "rules.yaml", env=ENV, cwd=FOLDER / name)
    assert status == 0, out + err


def test_a_crash_loop_is_cut_and_counted():
    records, out = run("crash-loop", "--time-field", "time")
    assert (len(records), len(out)) == (26, 16)
    assert sum(record.get("dedup", {"count": 1})["count"] for record in out) == len(records)
    assert all(record in out for record in records if "stream" in record or "exit code" in record["log"])


def test_requests_are_counted_by_group():
    _, out = run("count-by-group", "--time-field", "time")
    assert [(record["route"], record["status"], record.get("count")) for record in out] == [
        ("/pay", 502, None),
        ("/cart", 200, 4),
        ("/search", 200, 3),
        ("/cart", 404, 1),
    ]


def test_feed_items_get_an_id_and_a_date():
    records, out = run("feed")
    dates = ["2026-03-01T08:00:00Z", "2026-03-02T12:00:00Z", "2026-03-01T08:00:00Z"]
    assert out == [
        {
            "title": item["title"],
            "message": item["message"],
            "published": date,
            "fingerprint": hmac.new(b"example", f"|message|{item['message']}|".encode(), "sha256").hexdigest(),
        }
        for item, date in zip(records, dates, strict=True)
    ]
    assert out[0]["fingerprint"] == out[2]["fingerprint"]
