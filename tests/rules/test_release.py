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
