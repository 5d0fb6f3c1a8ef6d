"""One `condense` rule on a fake clock, and helpers to read what has left it."""

import random

from sidecar.offline.replay import Replay
from sidecar.times import SECOND
from tests.rules.condense.formats import START
from tests.support.rules import chunk_of, config_of, decoded, exactly, volume

STEADY_RECORDS = volume(500, 100)
_draw = random.Random(0)
NAMES = ["".join(_draw.choice("bdklmrtvz") + _draw.choice("aiou") for _ in range(4)) for _ in range(200)]


class Stream:
    """One rule, and all that has left it. Seconds count from the start of the test."""

    def __init__(self, **options):
        self.replay, self.out = Replay(config_of([{"type": "condense", **options}]), round(START * SECOND)), []

    def _keep(self, chunks):
        records = decoded(chunks)
        self.out += records
        return records

    def wait_until(self, seconds):
        return self._keep(self.replay.advance(round((START + seconds) * SECOND)))

    def send(self, seconds, *records):
        """Returns what leaves at once. Timers fire first, and what they release is not returned."""
        self.wait_until(seconds)
        return self._keep(self.replay.feed(chunk_of(records, START + seconds)))

    def steady(self, record_of):
        """Sends `STEADY_RECORDS`, 20 a second. `record_of` takes a record's number and its time."""
        for number in range(STEADY_RECORDS):
            self.send(number / 20, record_of(number, number / 20))
        return self

    def finish(self):
        self._keep(self.replay.finish())
        return self.out


def count(records):
    """How many records of the input these stand for."""
    return sum(record["dedup"]["count"] if "dedup" in record else 1 for record in records)


def bare(record):
    return {key: value for key, value in record.items() if key != "dedup"}


def among(records, originals):
    """The records that are one of `originals`, or a summary made from one."""
    known = set(map(exactly, originals))
    return [record for record in records if exactly(bare(record)) in known]


def assert_leaves_at_once(stream, seconds, record):
    assert exactly(record) in map(exactly, stream.send(seconds, record)), f"held back or dropped: {record}"
