"""Much that is held leaves in parts, and all of it leaves."""

import pytest

from sidecar.chunk import SECOND
from sidecar.offline.replay import Replay
from tests.support.rules import chunk_of, config_of, decoded

KEYS = 6000
RULES = {
    "summary": {"type": "deduplicate", "fields": ["k"], "summary": True},
    "aggregate": {"type": "aggregate", "fields": ["k"], "keep": ["k", "text"], "count_field": "n"},
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("occasion", ["drain", "smaller budget"])
def test_no_part_is_most_of_what_was_held(rule, occasion):
    replay = Replay(config_of([RULES[rule]]))
    replay.feed(chunk_of([{"k": k, "text": "x" * 500} for k in range(KEYS)] * 2, 0))
    if occasion == "drain":
        parts = replay.finish()
    else:
        replay.engine.reload(config_of([RULES[rule]], max_size=1), SECOND)
        parts = replay.advance(0)
    assert max(map(len, parts)) <= KEYS // 3
    assert [record["k"] for record in decoded(parts)] == list(range(KEYS))


@pytest.mark.parametrize("rule", [*RULES, "interval"])
@pytest.mark.parametrize("occasion", ["drain", "timer"])
def test_parts_of_large_records_are_cut_by_their_bytes(rule, occasion):
    options = RULES[rule] | {"window": "1s"} if rule in RULES else {"type": "deduplicate", "interval": "1s"}
    replay = Replay(config_of([options]))
    replay.feed(chunk_of([{"k": k, "text": "x" * 100_000} for k in range(100)] * 2, 0))
    parts = replay.finish() if occasion == "drain" else replay.advance(5 * SECOND)
    assert max(part.size() for part in parts) < 1 << 20
    assert [record["k"] for record in decoded(parts)] == list(range(100))
