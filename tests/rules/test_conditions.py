import json

import pytest

from sidecar.config.convert import OptionError, convert
from sidecar.offline.replay import Replay
from sidecar.options.conditions import Condition
from tests.support.rules import chunk_of, config_of, fed

ERROR = {"field": "level", "equals": "error"}


@pytest.mark.parametrize(
    ("condition", "meeting", "failing"),
    [
        ({"field": "n", "gt": 5}, [{"n": 5.5}, {"n": "10"}], [{"n": 5}, {"n": "10ms"}, {"n": True}, {}]),
        ({"field": "n", "lte": "0.5"}, [{"n": 0.5}, {"n": "-1"}], [{"n": 1}, {"n": None}]),
        ({"field": "n", "gte": 500, "lt": 600}, [{"n": 500}, {"n": "599"}], [{"n": 499}, {"n": 600}]),
        ({"field": "n", "gte": 0, "lte": 0}, [{"n": 0}], [{"n": 1}]),
        ({"field": "n", "lt": 2**64}, [{"n": 2**64 - 1}], [{"n": str(2**64)}]),
        ({"not": ERROR}, [{"level": "info"}, {}], [{"level": "error"}]),
        (
            {"inside": "log", **ERROR},
            [{"log": '{"level":"error"}\n'}, {"log": "at=1 level=error"}, {"log": {"level": "error"}}],
            [{"log": 'msg="level=error"'}, {"log": '{"msg":"level=error"}'}, {"log": "level=info", "level": "error"}],
        ),
        (
            {"inside": "log", "any": [ERROR, {"field": "http.status", "gte": 500}]},
            [{"log": '{"http":{"status":503}}'}, {"log": "http.status=503"}],
            [{"log": "http.status=200"}],
        ),
        (
            {"inside": "log", "not": {"inside": "msg", **ERROR}},
            [{"log": "level=error"}],
            [{"log": json.dumps({"msg": "level=error"})}],
        ),
        ({"inside": "msg", **ERROR}, [{"msg": "level=error"}], [{"level": "error"}]),
        ({"field": "attributes.http.route", "matches": "^/a"}, [{"attributes": {"http.route": "/a"}}], [{}]),
    ],
)
def test_which_records_meet_a_condition(condition, meeting, failing):
    assert list(convert(condition, Condition).test(chunk_of(meeting + failing))) == [1] * len(meeting) + [0] * len(
        failing
    )


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        *(({"field": "n", "gt": bad}, "takes a number") for bad in ("5s", True, None, [1], float("nan"))),
        ({"field": "n", "gt": 1, "gte": 1}, "not both"),
        ({"field": "n", "gte": 500, "lt": 200}, "no number meets both"),
        ({"field": "n", "gte": 5, "lt": 5}, "no number meets both"),
        ({"field": "n", "gt": 1, "equals": 2}, "give a field"),
        ({"field": "n", "not": ERROR}, "give a field"),
        ({"inside": "log", "equals": 1}, "give a field"),
    ],
)
def test_a_condition_that_makes_no_sense_is_refused(condition, message):
    with pytest.raises(OptionError, match=message):
        convert(condition, Condition)


def test_an_exempt_line_passes_unchanged():
    error, info = {"log": '{"level":"error"}'}, {"log": '{"level":"info"}'}
    out, _ = fed([{"type": "deduplicate"}], [error, info] * 2, exempt={"inside": "log", **ERROR})
    assert out == [error, info, error]


def test_tenant_from_finds_a_flat_key():
    engine = Replay(config_of([], tenant_from="resource.k8s.namespace.name")).engine
    assert [name for name, _ in engine.route(chunk_of([{"resource": {"k8s.namespace.name": "shop"}}]), None)] == [
        "shop"
    ]


@pytest.mark.parametrize("own", [{}, {"log": "a line's own field"}, {"log": {"logger": "app"}}], ids=str)
@pytest.mark.parametrize("shape", ["text", "merged", "both"])
def test_the_documented_exemption_holds_whether_or_not_fluent_bit_merged_the_line(shape, own):
    def shipped(level):
        line = {"level": level, "msg": "payment", **own}
        text = {"log": json.dumps(line)}
        return {"stream": "stdout", **{"text": text, "merged": line, "both": line | text}[shape]}

    error, info = shipped("error"), shipped("info")
    exempt = {"inside": "log", "field": "level", "in": ["error", "fatal"]}
    assert fed([{"type": "deduplicate"}], [error, info] * 3, exempt=exempt)[0] == [error, info, error, error]


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        ({"type": "aggregate", "fields": "a.n", "keep": "a.n", "count_field": "c"}, {"a.n": 5, "c": 2}),
        ({"type": "aggregate", "fields": "a.n", "merge": {"a.t": "concat"}}, {"a.n": 5, "a.t": "x y"}),
        ({"type": "join", "field": "a.t", "starts_when": {"field": "a.t", "equals": "x"}}, {"a.n": 5, "a.t": "x\ny"}),
    ],
)
def test_a_rule_that_merges_leaves_a_flat_key_flat(rule, wanted):
    assert fed([rule], [{"a.n": 5, "a.t": "x"}, {"a.n": 5, "a.t": "y"}])[0] == [wanted]
