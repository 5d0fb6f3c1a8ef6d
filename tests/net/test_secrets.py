"""Through real servers: what an edit hides is in no output, answer or file, and the platform's edits always run."""

import json

import pytest
import yaml

from tests.support.programs import eventually
from tests.support.recall import retained_bytes
from tests.support.relays import PROTOCOLS
from tests.support.server import sidecar

SECRET = "hunter73519"
REMOVE = {"type": "remove", "fields": ["attributes.password"]}
HOLD = {"type": "aggregate", "when": {"field": "attributes.held", "exists": True}, "target": "items", "window": "1h"}


def logins(count, **more):
    return [{"line": f"user {n} signed in", "password": f"{SECRET}{n}", **more} for n in range(count)]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_removed_field_is_in_no_output_answer_or_file(start, protocol, is_first):
    rules = [HOLD, {"type": "condense"}]
    config = {
        "state": {"dir": "state"},
        "retain": {"dir": "retained"},
        "tenants": {"default": {"rules": [REMOVE, *rules] if is_first else [*rules, REMOVE]}},
    }
    relay = start(protocol, config)
    server = relay.server
    assert relay.send(logins(50) + logins(3, held=True))
    eventually(lambda: any(b"count" in file.read_bytes() for file in (server.folder / "state").iterdir()))
    status = server.admin("/status")[1]
    assert "signed in" in status
    shown = [status.encode()] + [
        sidecar(*command, "--address", server.address("admin")).stdout for command in (["top", "--once"], ["report"])
    ]
    assert all(shown)
    server.kill()
    shown += [file.read_bytes() for file in (server.folder / "state").iterdir()]
    assert server.start().stop() == 0
    sent, retained = json.dumps(relay.sink.records), retained_bytes(server.folder / "retained")
    assert "items" in sent and "dedup" in sent and b"user 49 signed in" in retained
    assert SECRET.encode() not in b"".join([*shown, sent.encode(), retained, server.stderr.encode()])


def test_the_platforms_edits_run_for_every_name(start, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (teams / "own.yaml").write_text(yaml.safe_dump({"rules": [{"type": "remove", "fields": ["attributes.line"]}]}))
    (teams / "bad.yaml").write_text("rules: [")
    (teams / "eager.yaml").write_text("retain: true")
    tenants = {
        "default": {"rules": [{"type": "condense"}, REMOVE], "retain": False},
        "bank": {"match": ["bank-*"], "rules": [{"type": "remove", "fields": ["attributes.card"]}, REMOVE]},
    }
    config = {"tenants": tenants, "tenants_dir": str(teams), "max_tenants": 3, "retain": {"dir": "retained"}}
    relay = start("forward", config | {"limits": {"tenant_length": 20}})
    names = ["own", "bad", "eager", "late", "x" * 30, "(overflow)", "bank-late", "bank-" + "x" * 30]
    for name in names:
        assert relay.send(logins(20, card="4111"), name)
    assert SECRET not in json.dumps(relay.sink.records)
    assert [len(relay.received(name)) for name in names if name != "eager"] == [20] * 7
    assert [name for name in names if "card" not in relay.received(name)[0]] == names[-2:]
    assert relay.received("own")[0] == {"card": "4111"}
    assert len(relay.received("eager")) < 20 and not retained_bytes(relay.server.folder / "retained")
    rules = json.loads(relay.server.admin("/status")[1])["tenants"]["own"]["rules"]
    assert list(rules) == ["platform:remove", "remove"]
