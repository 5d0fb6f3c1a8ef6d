"""The stored copies of held records."""

import pytest

from tests.support.programs import eventually
from tests.support.state import COLLECT, keyed, relay, send, stored

COUNT = {
    "type": "aggregate",
    "fields": ["k"],
    "keep": ["k"],
    "target": "all",
    "value": "k",
    "count_field": "n",
    "timeout": "1h",
}


@pytest.mark.parametrize("changed", [COLLECT | {"value": None, "window": "2h"}, None], ids=["changed", "gone"])
def test_after_a_crash_held_records_meet_the_rules_that_they_had_not_passed(serve, sink, changed):
    hashed = {"type": "fingerprint", "fields": ["k"], "target": "k", "method": "md5"}
    hidden = {"type": "remove", "fields": ["secret", "ks[0].secret"]}
    server = serve(relay(sink, hashed, COLLECT | {"value": None}, hidden))
    assert send(server, [{"k": "a", "secret": "x"}])
    server.kill()
    server.config["tenants"]["default"]["rules"] = list(filter(None, [hashed, changed, hidden]))
    server.write_config()
    assert server.start().stop() == 0
    record = {"k": "0cc175b9c0f1b6a831c399e269772661"}  # hashed once
    assert sink.records == [{"ks": [record]} if changed else record]


def test_one_open_group_keeps_only_its_own_records_stored(serve, sink):
    server = serve(relay(sink, COUNT | {"max_count": 100}))
    for number in range(20):
        assert send(server, keyed("busy", *[number] * 100))
    eventually(lambda: stored(server)["held"] < 200)
    server.kill()
    assert server.start().stop() == 0
    assert {"k": "busy", "all": ["busy"] * 20, "n": 20} in sink.records


FAILING = """
from sidecar.rules.aggregate import _Aggregator

def emit(rule, emit=_Aggregator._emit):
    if rule._done:
        rule._done = []
        raise ValueError
    return emit(rule)

_Aggregator._emit = emit
"""


@pytest.mark.parametrize("rule", [COLLECT, {"type": "aggregate", "merge": "last"}], ids=["copies", "counts"])
def test_a_rule_that_fails_on_a_timer_costs_no_record_and_the_server_goes_on(serve, sink, tmp_path, monkeypatch, rule):
    (tmp_path / "sitecustomize.py").write_text(FAILING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    server = serve(relay(sink, rule | {"window": "200ms"}))
    for count, key in enumerate("ab", 1):
        assert send(server, keyed(key))
        eventually(lambda count=count: len(sink.records) == count)
    assert server.metric("rule_errors_total") == 2 and server.logged("was restarted")
    assert server.stop() == 0 and sink.records == keyed("a", "b") and not stored(server)
    (server.folder / "stderr").unlink()
