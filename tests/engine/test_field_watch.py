import json

import pytest

from sidecar import log
from sidecar.chunk import SECOND
from sidecar.offline.replay import Replay
from sidecar.options.fields import FieldUse
from tests.support.rules import chunk_of, config_of, sidecar

RECORD = {"log": "took=5ms code=500", "status": 500, "a.b": "private"}


def when(**condition):
    return {"type": "deduplicate", "when": condition}


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        (when(field="levle", equals="x"), 'levle of "when" is never present'),
        (when(field="status", matches="5"), 'status of "when" is always a number, but "matches" needs a string'),
        (
            when(field="code", inside="log", equals=500),
            'code inside log of "when" is always a string, but "equals" needs a number',
        ),
        (when(field="took", inside="log", gt=1), 'is always text that is no number, but "gt" needs a number'),
        ({"type": "condense", "unless": {"not": {"field": "x", "exists": True}}}, 'x of "unless" is never present'),
        ({"type": "deduplicate", "fields": ["log", "x"], "missing": "null"}, 'x of "fields" is never present'),
        ({"type": "condense", "by": "x"}, 'x of "by" is never present'),
        ({"type": "aggregate", "fields": "x", "count_field": "n"}, 'x of "fields" is never present'),
        ({"type": "join", "ends_when": {"field": "x", "equals": 1}}, 'x of "ends_when" is never present'),
        ({"type": "fingerprint", "fields": "a.b"}, None),
        (when(field="status", equals=200.5), None),
        (when(field="status", equals=None), None),
        (when(field="code", inside="log", lt=0), None),
        (when(field="a.b", matches="x"), None),
        (when(field="dedup", exists=False), None),
        ({**when(field="status", equals=1), "fields": "only_in_other_records"}, None),
    ],
)
def test_which_fields_are_reported(rule, warning):
    replay = Replay(config_of([rule]))
    replay.feed(chunk_of([RECORD, {}]))
    assert [warning in each for each in replay.engine.watches.warnings()] == ([True] if warning else [])


@pytest.fixture
def logged(monkeypatch, capsys):
    """Feeds records to a replay that logs as a server does, and returns the new lines about fields."""
    monkeypatch.setattr(log, "_recent", {})

    def feed(replay, records, seconds=0):
        monkeypatch.setattr(log, "silent", False)
        replay.advance(seconds * SECOND)
        replay.feed(chunk_of(records))
        lines = capsys.readouterr().err
        assert "private" not in lines
        return [line for line in map(json.loads, lines.splitlines()) if "field" in line]

    return feed


def test_a_field_is_logged_once_as_absent_and_once_for_its_type(logged):
    config = config_of([{"type": "deduplicate"}], exempt={"field": "audit", "equals": True})
    replay = Replay(config)
    assert logged(replay, [RECORD] * 999) == []
    (line,) = logged(replay, [RECORD])
    assert [line[key] for key in ("tenant", "option", "field", "problem")] == [
        "default",
        "exempt",
        "audit",
        "it is never present",
    ]
    replay.engine.reload(config, 0)
    assert logged(replay, [RECORD] * 2000, 100) == []
    (line,) = logged(replay, [{"audit": "private"}], 102)
    assert line["problem"] == 'it is always a string, but "equals" needs a boolean'
    assert logged(replay, [{"audit": "private"}], 200) == []


def test_a_quiet_tenant_is_logged_after_a_minute_and_the_rate_limit_only_delays_a_line(logged):
    replay = Replay(config_of([when(any=[{"field": f"f{n}", "exists": True} for n in range(7)])]))
    assert logged(replay, [RECORD]) == []
    lines = logged(replay, [RECORD], 60)
    log._recent.clear()
    lines += logged(replay, [RECORD], 100)
    assert [(line["rule"], line["field"]) for line in lines] == [("deduplicate", f"f{n}") for n in range(7)]


def test_a_field_that_has_worked_is_not_read_again_until_it_is_changed(monkeypatch):
    replay, read, unusable = Replay(config_of([when(field="status", gt=1)])), [], FieldUse.unusable
    monkeypatch.setattr(FieldUse, "unusable", lambda use, chunk: read.append(str(use)) or unusable(use, chunk))
    for records in ([{}], [RECORD], [{}], [{}]):
        replay.feed(chunk_of(records))
    replay.engine.reload(config_of([when(field="other", gt=1)]), 0)
    replay.feed(chunk_of([RECORD]))
    assert read == ["status", "status", "other"]


def test_run_and_test_warn_over_all_their_input(tmp_path):
    cases = [{"name": name, "input": [{"record": {name: 1}}], "output": [{name: 1}]} for name in "ab"]
    exempt = {"any": [{"field": "a", "matches": "1"}, {"field": "b", "gt": 1}]}
    tenant = {"exempt": exempt, "rules": [{"type": "deduplicate"}], "tests": cases}
    (config := tmp_path / "c.yaml").write_text(json.dumps({"tenants": {"shop": tenant}}))
    wanted = (
        'warning: tenant "shop": in 2 records, the field a of "exempt" is always a number, but "matches" needs a string'
    )
    for command in ("run", "test"):
        status, _, errors = sidecar(command, "-c", config, stdin=b'{"a":1}\n{"b":1}\n')
        assert (status, [line for line in errors.splitlines() if "warning" in line]) == (0, [wanted])
