"""A small file must not take a server's memory. Each command here runs under a cap on memory, on both kernels."""

import functools
import importlib.util
import itertools
import json
import random
import resource

import pytest

from sidecar.chunk import pack
from sidecar.config.convert import OptionError
from sidecar.config.documents import expand
from sidecar.rules.copy import MAX_GROWTH
from tests.support.programs import eventually
from tests.support.rules import config_of, fed
from tests.support.server import sidecar
from tests.support.state import DEDUPLICATE, keyed, relay, send

CAP_BYTES = 400 << 20
MASKS = ["timestamps", "uuids", "ips", "hex", "numbers", "ids", "durations", "sizes"]


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ("python", "native")])
def capped(request):
    if request.param == "native" and not importlib.util.find_spec("sidecar.kernel._native"):
        pytest.skip("the native kernel is not built")

    return functools.partial(sidecar, env={"SIDECAR_KERNEL": request.param}, max_data=CAP_BYTES)


def copy(source, target):
    return {"type": "copy", "from": source, "to": target}


def collect(target, **options):
    return {"type": "aggregate", "target": target, "max_count": 1, **options}


def matching(patterns):
    return {"exempt": {"any": [{"field": "log", "matches": pattern} for pattern in patterns]}}


def masking(lists):
    return {"rules": [{"type": "deduplicate", "normalize": list(masks)} for masks in lists]}


def aliased(anchored, count):
    return f"exempt: {{field: a, in: [&a {anchored}, {'*a,' * count}]}}"


HOSTILE = {
    "doubling copies": ({"rules": [copy("a", f"a.k{n}") for n in range(24)]}, "32 times as large"),
    "doubling batches": ({"rules": [collect(f"k{n + 1}", keep=[f"k{n}"]) for n in range(60)]}, "32 times as large"),
    "a long name to write": ({"rules": [copy("a", "x" * 200_000)]}, "at most 512 bytes"),
    "a long separator": ({"rules": [collect("a", separator="x" * 200_000)]}, "at most 256 characters"),
    "a long text, aliased": (aliased("x" * 90_000, 10_000), "what aliases stand for"),
    "a long key, aliased": (aliased("{? " + "x" * 90_000 + ": 1}", 10_000), "what aliases stand for"),
    "a long text, merged": (
        f"exempt: {{field: a, in: [&a {{k: {'x' * 90_000}}}, {'{<<: *a},' * 5000}]}}",
        "what aliases stand for",
    ),
    "large patterns": (matching(rf"\pL{{200}}{n}" for n in range(100)), "more than 16 MiB"),
    "a large pattern that never matches": (matching([r"[^\x00-\x{10ffff}]\pL{200}"]), "more than 16 MiB"),
    "many classes in a pattern": (matching([r"\pL|" * 40_000]), "more than 16 MiB"),
    "many counts in a pattern": (matching(["a{0,1000}b{0,1000}" * 3000]), "more than 16 MiB"),
    "many small patterns": (matching(f"a{n}" for n in range(4200)), "the patterns and masks up to here"),
}
ONLY_FOR_TEAMS = {
    "many medium patterns": (matching(rf"\pL{{20}}{n}" for n in range(100)), "more than 32 MiB"),
    "many patterns in masks": (masking([{"keep": rf"\pL{{20}}{n}"}] for n in range(100)), "more than 32 MiB"),
    "many lists of masks": (masking(itertools.combinations(MASKS, 5)), "more than 32 MiB"),
}


def as_yaml(content):
    return content if isinstance(content, str) else json.dumps(content)[1:-1]


@pytest.mark.parametrize("name", HOSTILE | ONLY_FOR_TEAMS)
def test_a_teams_file_that_would_take_the_memory_is_refused(capped, tmp_path, name):
    content, message = (HOSTILE | ONLY_FOR_TEAMS)[name]
    (tmp_path / "shop.yaml").write_text(f"{{{as_yaml(content)}}}")
    done = capped("check", "--team", tmp_path / "shop.yaml")
    assert (done.returncode, message in done.stderr.decode()) == (1, True), done.stderr[-500:]


@pytest.mark.parametrize("name", ["doubling copies", "a long text, aliased", "large patterns", "many small patterns"])
def test_so_is_the_platforms(capped, tmp_path, name):
    content, message = HOSTILE[name]
    (tmp_path / "config.yaml").write_text(f"tenants: {{shop: {{{as_yaml(content)}}}}}")
    done = capped("check", "-c", tmp_path / "config.yaml")
    assert (done.returncode, message in done.stderr.decode()) == (1, True), done.stderr[-500:]


@pytest.mark.slow
@pytest.mark.fresh
def test_a_server_under_the_cap_refuses_such_files_and_serves_the_other_teams(serve, sink, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    server = serve(relay(sink, DEDUPLICATE, tenants_dir=str(teams)))
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    for name in ("doubling copies", "doubling batches", "a long text, aliased", "large patterns"):
        (teams / f"{name}.yaml").write_text(f"{{{as_yaml(HOSTILE[name][0])}}}")
    eventually(lambda: all(file.name in server.stderr for file in teams.iterdir()), 60)
    assert "MemoryError" not in server.stderr
    assert send(server, keyed("a", "a")) and sink.records == keyed("a")


def run_rules(capped, tmp_path, tenant, records):
    (tmp_path / "config.json").write_text(json.dumps({"tenants": {"default": tenant}}))
    done = capped("run", "-c", tmp_path / "config.json", stdin="\n".join(map(json.dumps, records)).encode())
    assert done.returncode == 0, done.stderr[-500:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_caches_of_patterns_are_bounded(capped, tmp_path):
    """On random text, each of these patterns reaches a new state of its automaton at almost every byte."""
    tenant = {"rules": [{"type": "deduplicate"}], **matching(f"[ab]*a[ab]{{20}}[c-e]{{{n + 1}}}" for n in range(120))}
    records = [{"log": "".join(random.Random(n).choices("ab", k=500))} for n in range(60)]
    assert run_rules(capped, tmp_path, tenant, records) == records


def test_a_series_of_edits_keeps_no_earlier_versions_of_a_record(capped, tmp_path):
    record = {"log": "x" * (4 << 20), "n": 1}
    assert run_rules(capped, tmp_path, {"rules": [copy("n", "m")] * 100}, [record]) == [{**record, "m": 1}]


def test_tenants_share_a_pattern_and_it_counts_once():
    config = config_of([{"type": "condense", "when": {"field": "a", "matches": r"\pL{20}"}}] * 200)
    assert len({id(rule.when._pattern) for rule in config.tenants["default"].rules}) == 1


def test_unclosed_variables_take_linear_time():
    """If the time were quadratic, this would take hours."""
    assert expand("${a" * 1_000_000) == "${a" * 1_000_000


@pytest.mark.parametrize(
    "rules",
    [
        [copy("a", "a.x")] * 40,
        [rule for n in range(6) for rule in (copy(f"k{n}", f"k{n + 1}.x"), copy(f"k{n}", f"k{n + 1}.y"))],
        [rule for n in range(6) for rule in (copy(f"k.{n}", f'["k.{n + 1}"].x'), copy(f"k.{n}", f'["k.{n + 1}"].y'))],
        [copy("a", "a.x"), {"type": "aggregate", "value": "a", "target": "b"}] * 6,
        [copy("log", f"k{n}") for n in range(MAX_GROWTH)],
        [collect(f"k{n + 1}", keep=["log"]) for n in range(MAX_GROWTH)],
        [collect("a", separator="")] * 6,
        [collect("a", value="a"), collect("a", value="a", separator="")] * 6,
        [collect("a.b", value="a", separator="")] * 7,
    ],
    ids=[
        "into itself",
        "in pairs",
        "through flat keys",
        "through aggregate",
        "side by side",
        "kept and collected",
        "records as text",
        "arrays as text",
        "maps as text",
    ],
)
def test_copies_that_multiply_a_value_are_refused(rules):
    with pytest.raises(OptionError, match="32 times as large"):
        config_of(rules)


def test_many_ordinary_copies_are_accepted():
    rules = [copy(f"a.k{n}", f"b.k{n}") for n in range(50)] + [copy(f"k{n}", "level") for n in range(50)]
    assert fed(rules, [{"a": {"k7": 1}, "k9": 2}])[0] == [{"a": {"k7": 1}, "k9": 2, "b": {"k7": 1}, "level": 2}]


@pytest.mark.parametrize(
    "rule", [collect("items", keep=["host"]), collect("log", value="log", keep=["host"], separator="\n")]
)
def test_many_ordinary_batches_are_accepted(rule):
    rules = [rule | {"when": {"field": "app", "equals": n}} for n in range(20)]
    assert len(config_of(rules).tenants["default"].rules) == 20


def test_copies_that_are_accepted_never_multiply_a_value_past_the_limit():
    paths, accepted = ["a", "b", "a.a", "a.b", "b.a", "b.b", "a.a.b", '["a.b"]', "c", "c.a"], 0
    for seed in range(200):
        chosen = random.Random(seed)
        try:
            out, _ = fed([copy(*chosen.sample(paths, 2)) for _ in range(12)], [{"a": {"a": {"z": "needle"}}}])
        except OptionError:
            continue
        accepted += 1
        assert pack(out).count(b"needle") <= MAX_GROWTH
    assert 20 < accepted < 200


def test_a_copy_that_would_be_too_deep_or_too_large_leaves_the_record_and_counts_an_error():
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else 1

    records = [nested(63), nested(64), {"a": "x" * (17 << 20)}]
    out, stats = fed([copy("a", "b.c")], records)
    assert (out == [{**nested(63), "b": {"c": nested(62)}}, *records[1:]], stats.errors) == (True, 2)
