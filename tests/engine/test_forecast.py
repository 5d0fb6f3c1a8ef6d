"""A dry run's forecast for one tenant name, against what the same rules do when they are live."""

import pytest

from sidecar.chunk import SECOND
from sidecar.offline.replay import Replay
from tests.engine.test_secrets import entries
from tests.support.rules import config_of

CONDENSE, DEDUPLICATE = {"type": "condense"}, {"type": "deduplicate"}
REMOVE, DRY = {"type": "remove", "fields": ["pad"]}, {"dry_run": True}
RECORDS = [{"log": f"served order {n % 40}", "pad": "x" * 30} for n in range(200)]


def counted(rules):
    replay = Replay(config_of(rules))
    for step in range(3):
        replay.feed(entries(RECORDS), "shop")
        replay.feed(entries(RECORDS[:3]), "search")
        replay.advance(step * 100 * SECOND)
    replay.finish()
    replay.engine.collect()
    return replay.engine.names.traffic


@pytest.mark.parametrize("last", [CONDENSE, DEDUPLICATE, {"type": "aggregate", "merge": "last", "fields": ["log"]}])
@pytest.mark.parametrize("before", [[], [REMOVE]])
def test_the_forecast_of_a_last_rule_is_exact(before, last):
    live, dry = counted([*before, last]), counted([*before, last | DRY])
    assert dry["shop"].saved_bytes < live["shop"].saved_bytes
    assert all(dry[name].forecast_saved_bytes == live[name].saved_bytes for name in ("shop", "search"))


@pytest.mark.parametrize("second", [CONDENSE, CONDENSE | DRY])
def test_two_rules_that_would_drop_the_same_records_do_not_add_up(second):
    forecast = counted([DEDUPLICATE | DRY, second])["shop"].forecast_saved_bytes
    assert forecast == max(counted([rule])["shop"].saved_bytes for rule in (DEDUPLICATE, CONDENSE))


def test_a_forecast_outlives_its_rule_and_stops_growing():
    replay = Replay(config_of([DEDUPLICATE | DRY]))
    replay.feed(entries(RECORDS[:1] * 10), "shop")
    replay.engine.reload(config_of([]), 0)
    replay.feed(entries(RECORDS[:1] * 10), "shop")
    replay.engine.collect()
    counts = replay.engine.names.traffic["shop"]
    assert counts.forecast_saved_bytes == 9 * counts.received_bytes // 20
