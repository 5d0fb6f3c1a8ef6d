"""No rule that the project shows to its users hides an incident.

Each example meets records of every shape below. Wherever it drops repeats, it must keep opposites apart and stack
traces whole.
"""

import functools
import json
import re

import pytest
import yaml

from sidecar.chunk import Chunk, Origin, pack
from sidecar.offline.replay import Replay
from tests.manual.pages import PAGES, ROOT, blocks
from tests.support.rules import chunk_of, config_of, decoded
from tests.support.traces import TRACES

COPIES = 6
COUNT = {"type": "aggregate", "count_field": "n"}
TEXT = "request for the cart ended"
PODS = "web-7d9c6b5f4-x2k8p", "web-7d9c6b5f4-q5m7z"


def fluent_bit(text=TEXT, level="INFO", status=200, pod=PODS[0]):
    kubernetes = {"namespace_name": "shop", "pod_name": pod, "container_name": "app"}
    return {"log": text, "level": level, "status": status, "stream": "stdout", "kubernetes": kubernetes}


def vector(text=TEXT, level="INFO", status=200, pod=PODS[0]):
    kubernetes = {"pod_namespace": "shop", "pod_name": pod, "container_name": "app"}
    origin = {"host": "node-1", "timestamp": "2026-03-02T09:00:00Z", "kubernetes": kubernetes}
    return {"message": text, "level": level, "status": status, **origin}


def otlp(text=TEXT, level="INFO", status=200, pod=PODS[0]):
    severity = {"severity_text": level, "severity_number": {"INFO": 9, "ERROR": 17}[level]}
    resource = {"service.name": "shop", "k8s.pod.name": pod}
    return {"body": text, **severity, "attributes": {"http.response.status_code": status}, "resource": resource}


def flat(text=TEXT, level="INFO", status=200, pod=PODS[0]):
    return {"log": text, "level": level, "status": status, "container": "app", "pod": pod}


def event(*arguments, **changes):
    """Two events have the same id only if one is a copy of the other."""
    record = flat(*arguments, **changes)
    return record | {"event_id": json.dumps(record).encode().hex()}


def request(status=200):
    """As in the examples' access logs, which name no severity and no pod."""
    return {"route": TEXT, "status": status, "ms": 12}


LOG_SHAPES = fluent_bit, vector, otlp, flat, event
# Some examples are only for records that have no opposite: a connection, and debug output that is over a limit.
HARMLESS = (
    {"src_ip": "10.0.0.1", "src_port": 40000, "dst_ip": "10.0.0.2", "dst_port": 443, "protocol": "tcp"},
    fluent_bit("." * 300_000, "debug"),
)
OPPOSITES = {
    "severities": ({"level": "INFO"}, {"level": "ERROR"}),
    "severities in the text": ({"text": f"INFO {TEXT}"}, {"text": f"ERROR {TEXT}"}),
    "statuses": ({"status": 200}, {"status": 500}),
    "statuses in the text": ({"text": f"{TEXT} status=200"}, {"text": f"{TEXT} status=500"}),
    "statuses in an access log": tuple({"text": f'"GET /cart HTTP/1.1" {status} 512'} for status in (200, 500)),
    "pods": ({"pod": PODS[0]}, {"pod": PODS[1]}),
}


def rule_lists(value):
    """Every list of rules in a YAML document."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "type" in item for item in value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from rule_lists(item)


def drops_repeats(rule):
    """An `aggregate` with `target` or `merge` carries its records' contents along."""
    is_count = rule["type"] == "aggregate" and not rule.keys() & {"target", "merge"}
    return is_count or rule["type"] in ("condense", "deduplicate")


def examples():
    texts = [(page, block) for page in PAGES for block in blocks(page, "yaml")]
    for pattern in ("examples/**/*.yaml", "helm/*/ci/*.yaml", "helm/*/values.yaml"):
        texts += [(file.relative_to(ROOT).as_posix(), file.read_text()) for file in sorted(ROOT.glob(pattern))]
    for place, text in texts:
        uncommented = re.sub(
            r"(?m)^tenants: \{\}\n((?:#  .*\n)+)", lambda m: f"tenants:\n{m[1]}".replace("#", ""), text
        )
        for rules in rule_lists(yaml.safe_load(uncommented)):
            if any(map(drops_repeats, rules)):
                yield pytest.param(rules, id=place)


def output(rules, records):
    live = [{name: value for name, value in rule.items() if name not in ("dry_run", "shared")} for rule in rules]
    replay = Replay(config_of(live))
    # The OTLP listener puts a record's resource in its origin too.
    origins = (Origin(b"kube.app", pack({"resource": record.get("resource", {})})) for record in records)
    rows = zip(chunk_of(records).records(), origins, strict=True)
    return decoded(replay.feed(Chunk([row._replace(origin=origin) for row, origin in rows])) + replay.finish())


def merges(rules, one, other):
    """If two records stay apart, their copies leave as many records together as they do alone."""
    alone = len(output(rules, [one] * COPIES)) + len(output(rules, [other] * COPIES))
    return len(output(rules, [one] * COPIES + [other] * COPIES)) < alone


def cuts_traces(rules, shape):
    """The second trace shares all but one frame with the first. Each must arrive, and no line without its trace."""
    for name, frame in ("java-caused-by", "Shop.main("), ("python-local", "in local"):
        first, second = TRACES[name], TRACES[name].replace(frame, frame.replace("a", "u"))
        lines = "\n".join([first, second, first, first]).split("\n")
        out = [record for record in output(rules, list(map(shape, lines))) if "dedup" not in record]
        text = "\n".join(record.get("log") or record.get("message") or record.get("body", "") for record in out)
        if first not in text or second not in text or text.replace(first, "").replace(second, "").strip():
            return True
    return False


def faults(rules):
    return _faults(json.dumps(rules))


@functools.cache  # many examples have the same rules
def _faults(text):
    rules = json.loads(text)
    shapes = [shape for shape in (*LOG_SHAPES, request) if len(output(rules, [shape()] * COPIES)) < COPIES]
    is_used = shapes or any(len(output(rules, [record] * COPIES)) < COPIES for record in HARMLESS)
    assert is_used, "the example drops no repeats of any shape here, so add the shape that it is for"
    found = {"statuses"} if request in shapes and merges(rules, request(200), request(500)) else set()
    for shape in (shape for shape in shapes if shape is not request):
        found |= {name for name, (one, other) in OPPOSITES.items() if merges(rules, shape(**one), shape(**other))}
        if shape is not event and cuts_traces(rules, shape):
            found.add("stack traces")
    return found


@pytest.mark.parametrize("rules", list(examples()))
def test_an_example_keeps_opposites_apart_and_traces_whole(rules):
    assert faults(rules) == set(), rules


def test_examples_are_found_in_every_kind_of_place():
    places = {example.id for example in examples()}
    assert places >= {"README.md", "docs/guides/kubernetes.md", "docs/guides/shippers.md", "examples/demo/rules.yaml"}
    assert places >= {"helm/dedup-sidecar/ci/overlay-values.yaml", "helm/dedup-sidecar/values.yaml"}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"fields": ['resource["service.name"]', "body"]}, {"severities", "statuses", "pods", "stack traces"}),
        ({"fields": ["kubernetes.container_name", "log", "level", "status"]}, {"pods", "stack traces"}),
        ({"ignore": ["time"]}, {"stack traces"}),
        ({"normalize": ["numbers"]}, {"statuses in the text", "statuses in an access log", "stack traces"}),
        (COUNT | {"fields": ["route"], "when": {"field": "route", "exists": True}}, {"statuses"}),
        (COUNT | {"fields": ["route", "status"], "missing": "null"}, {*OPPOSITES, "stack traces"}),
    ],
)
def test_an_unsafe_rule_is_caught(rule, expected):
    assert faults([{"type": "deduplicate"} | rule]) == expected
