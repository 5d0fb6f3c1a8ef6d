"""The option reference and the JSON Schema."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from sidecar.config.convert import OptionError, convert
from sidecar.config.documents import read_document
from sidecar.config.options import Config
from sidecar.config.reference import schema
from tests.manual.pages import blocks

ROOT = Path(__file__).parents[2]
VALIDATOR = jsonschema.Draft202012Validator(schema())
EXAMPLES = [
    file
    for file in sorted((ROOT / "examples").rglob("*.y*ml"))
    if re.search(r"(?m)^(tenants|listen):", file.read_text())
]


def faults(document):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(document)]


def rule(**options):
    return {"tenants": {"t": {"rules": [{"type": "deduplicate", **options}]}}}


def test_the_committed_files_are_current(tmp_path):
    subprocess.run([sys.executable, "-m", "sidecar.config.reference", tmp_path], check=True)
    for name in ("options.md", "config.schema.json"):
        assert (ROOT / "docs" / name).read_bytes() == (tmp_path / name).read_bytes(), "run `make docs`"


def test_every_option_is_described_in_both():
    jsonschema.Draft202012Validator.check_schema(schema())
    page = (ROOT / "docs" / "options.md").read_text()
    for group in schema()["$defs"].values():
        for name, option in group["properties"].items():
            assert (name == "type" or option["description"]) and f"`{name}`" in page, name
    headings = re.findall(r"(?m)^## (.*)", page)
    assert set(re.findall(r"\]\(#(.+?)\)", page)) <= {title.lower().replace(" ", "-") for title in headings}
    assert not [title for title in headings if re.search("[a-z][A-Z]", title)], "give the class a plain heading"


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: str(file.relative_to(ROOT)))
def test_the_schema_accepts_an_example(file):
    assert faults(read_document(file)) == []


def test_the_schema_accepts_every_conformance_rule():
    lines = [line for file in (ROOT / "tests/data/rules").glob("*.jsonl") for line in file.read_text().splitlines()]
    assert lines and faults({"tenants": {"t": {"rules": [json.loads(line)["rule"] for line in lines]}}}) == []


@pytest.mark.parametrize("page", ["reference/rules.md", "guides/shippers.md"])
def test_the_yaml_in_the_manual_loads(page):
    found = blocks(f"docs/{page}", "yaml")
    assert found
    for block in map(yaml.safe_load, found):
        document = {"tenants": {"t": {"rules": block}}} if isinstance(block, list) else block
        config = convert(document, Config)
        assert (config.tenants or config.exempt) and faults(document) == []


@pytest.mark.parametrize(
    "document",
    [
        {},
        {"tenants": {"t": None}, "state": None, "listen": None},
        {"tenants": {"t": {"rules": {"type": "Remove", "fields": "a"}, "match": "t-*", "tests": None}}},
        *(rule(window=value) for value in (5, 0.5, "5", ".5", "500ms", "5 min", "1h30m", "1 Hour, 2 mins", "${N}s")),
        *(rule(max_size=value) for value in (100, "10KB", "16MiB", "16Mi", "1.5 gb", "1_000 bytes", "${N}", None)),
        *(rule(limit=value) for value in (2, "2", 2.0, "${N}", "${UNSET:-3}")),
        *(rule(summary=value) for value in (True, "yes", "OFF", "${UNSET:-on}")),
        *(rule(missing=value) for value in (None, "null", "Distinct", "${UNSET:-pass}")),
        *(rule(fields=value) for value in ("a", ["a", 404, "$a['b']", '.a."x.y"', "$TAG[1]"], [], None)),
        *(rule(normalize=value) for value in ("case", {"words": "please"}, ["HEX", {"keep": 200}])),
        rule(name=7, when={"all": {"field": "a", "in": 1}}, unless={"field": "a", "equals": None}),
        {"listen": {"forward": {"address": ":${N}", "to": "stdout"}, "grpc": {"address": "unix:/run/s"}}},
        {"listen": {"otlp": {"address": "[::1]:1", "to": {"address": "h:1", "tls": {}, "headers": {"a": 1}}}}},
    ],
    ids=json.dumps,
)
def test_the_schema_accepts_what_the_loader_does(document, monkeypatch):
    monkeypatch.setenv("N", "5")
    convert(document, Config)
    assert faults(document) == []


@pytest.mark.parametrize(
    "document",
    [
        {"tenant": {}},
        {"tenants": {"t": {"rules": [{"fields": "a"}]}}},
        {"tenants": {"t": {"rules": [{"type": "copy", "from": "a"}]}}},
        {"listen": {"grpc": {"address": "nowhere"}}},
        *(rule(**{name: value}) for name, value in [("type", "dedupe"), ("windows", 5), ("separator", ",")]),
        *(rule(window=value) for value in ("soon", "5x", 0, True)),
        *(rule(limit=value) for value in (0, 1.5, "many")),
        rule(max_size="big"),
        rule(summary="maybe"),
        rule(normalize=["number"]),
        rule(when={"field": "a", "equal": 1}),
    ],
    ids=json.dumps,
)
def test_the_schema_refuses_what_the_loader_does(document):
    with pytest.raises(OptionError):
        convert(document, Config)
    assert faults(document)
