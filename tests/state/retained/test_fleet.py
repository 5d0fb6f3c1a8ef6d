"""A small run of `bench.fleet`, which also checks that each query finds all its records and reports no gap."""

from bench import fleet

DAY, WEEK = (fleet.Fleet(servers=10, tenants=3, hours=hours, records=1) for hours in (24, 168))


def test_a_server_writes_twice_a_minute():
    assert 2 <= fleet.writes_a_minute(WEEK, 3) <= 3


def test_only_the_first_server_lists_an_expired_hour_and_none_lists_another():
    day, week = (fleet.expiry(each, has_compactor=False) for each in (DAY, WEEK))
    assert day["deleted"] == week["deleted"] == 10 * 120
    assert day["listings"] == week["listings"] == 2 * 10 + 2


def test_a_query_lists_the_segments_of_two_hours_and_reads_those_of_its_minutes():
    counts = fleet.query(WEEK, False, ("team0",))
    assert counts["reads"] == 10 * 12 and counts["keys"] <= 2 * 10 * 120 + 2 * WEEK.hours


def test_a_query_of_a_compacted_hour_costs_the_same_in_a_larger_bucket():
    day, week = (fleet.query(each, True, ()) for each in (DAY, WEEK))
    assert day["listings"] + day["reads"] == week["listings"] + week["reads"] < 20
