"""A server that starts with bad rules, or while another has its state folder."""

import copy
import stat
from datetime import UTC, datetime

import pytest
import yaml

from sidecar.config import fallback
from sidecar.config.load import read
from sidecar.config.teams import Teams
from tests.support.forward import ForwardClient
from tests.support.programs import eventually, listening
from tests.support.server import Server, sidecar
from tests.support.web import RULES, drop

REMOVE, DEDUPLICATE = {"type": "remove", "fields": ["password"]}, {"type": "deduplicate", "fields": ["k"]}


@pytest.fixture
def launch(tmp_path, sink):
    """Starts a server, and does not wait for it to take records."""
    servers = []

    def start(*rules, **options):
        config = {"listen": {"forward": {"to": sink.to}}, "state": {"dir": str(tmp_path / "state")}}
        config["tenants"] = {"default": {"rules": copy.deepcopy(list(rules))}}
        servers.append(Server(tmp_path / f"pod{len(servers)}", config | options))
        return servers[-1].start(until="")

    yield start
    for server in servers:
        server.kill()
        assert "Traceback" not in server.stderr


def delivered(server, sink, key):
    eventually(lambda: server.logged("serving"))
    with ForwardClient(server.port("forward")) as client:
        assert client.send([{"k": key, "password": "x"}] * 2)
    return [record for record in sink.records if record["k"] == key]


def test_bad_rules_give_only_the_edits_at_first_and_the_last_good_rules_later(launch, sink):
    server = launch(DEDUPLICATE | {"windw": "1h"}, REMOVE)
    assert delivered(server, sink, 1) == [{"k": 1}] * 2 and server.metric("config_ok") == 0
    assert "windw" in server.logged("only the rules that edit")[0]["cause"]
    assert sidecar("check", "-c", server.path).returncode == 1

    del server.config["tenants"]["default"]["rules"][0]["windw"]
    server.write_config()
    eventually(lambda: server.metric("reloads_total", result="success"))
    assert delivered(server, sink, 2) == [{"k": 2}] and server.metric("config_ok") == 1
    server.kill()

    server = launch(REMOVE | {"type": "remov"})
    assert delivered(server, sink, 3) == [{"k": 3}] and server.metric("config_ok") == 0
    assert server.logged("its last good rules")


def test_with_a_bad_edit_it_answers_probes_and_takes_nothing_until_that_is_mended(launch, sink):
    server = launch(DEDUPLICATE, {"type": "remove", "feilds": ["password"]})
    assert "feilds" in server.logged("senders must buffer")[0]["cause"]
    assert (server.admin("/healthz")[0], server.admin("/readyz")[0]) == (200, 503)
    assert server.metric("waiting", reason="configuration") == 1 and not listening(server.port("forward"))
    assert b"senders must buffer" in sidecar("top", "--address", server.address("admin")).stderr
    server.config["tenants"]["default"]["rules"][1] = REMOVE
    server.write_config()
    assert delivered(server, sink, 1) == [{"k": 1}] and not server.metric("waiting")
    assert server.stop() == 0


def test_a_new_pod_waits_for_the_old_ones_folder_and_makes_its_files_private_again(launch, sink, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (teams / "bank.yaml").write_text("rules: []")
    old = launch(DEDUPLICATE, REMOVE, tenants_dir=str(teams))
    assert delivered(old, sink, 1) and old.admin("/pause?tenant=t&seconds=60", "POST")[0] == 200
    new, cancelled = launch(DEDUPLICATE, REMOVE, tenants_dir=str(teams)), launch()
    assert new.admin("/healthz")[0] == 200 and new.metric("waiting", reason="state_folder") == 1
    assert cancelled.stop() == 0
    for file in (tmp_path / "state").iterdir():
        file.chmod(0o660)  # as fsGroup does
    old.kill()
    assert delivered(new, sink, 2) == [{"k": 2}]
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "state").iterdir()} == {0o600}


GOOD = """\
listen: {grpc: {address: '127.0.0.1:50051'}}
state: {dir: FOLDER}
tenants:
  shop:
    token: s3cret
    read_token: s3cret-too
  default:
    rules:
      - {type: condense}
      - {type: remove, fields: [password]}
retain: {dir: kept}
"""
BOTH, EDITS = ["condense", "remove"], ["remove"]


@pytest.mark.parametrize("form", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
@pytest.mark.parametrize(
    ("old", "new", "with_last_good", "with_none"),
    [
        ("condense", "condnse", BOTH, EDITS),
        ("condense}", "condense, window: soon}", BOTH, EDITS),
        ("condense}", "dedupe, fields: [fingerprint]}", BOTH, EDITS),
        ("condense}", "condense, when: [{type: remove}]}", BOTH, None),
        ("remove", "delete", BOTH, None),
        ("fields", "feilds", BOTH, None),
        ("rules", "rule", BOTH, None),
        ("retain:", "rules: []\nretain:", BOTH, None),
        ("rules:", "exempt:\n     rules:", BOTH, None),
        (
            "condense}",
            "condnse}\n      - {type: remove, fields: [card]}",
            ["remove-1", "remove-2"],
            ["remove-1", "remove-2"],
        ),
        ("fields: [password]", "feilds: [password, card]", None, None),
        ("rules:", "rule:\n      - {type: remove, fields: [card]}", None, None),
        (" token", " tokn", None, None),
        ("retain", "retian", None, None),
        ("retain", "  retain", None, None),
        ("kept}", "kept", None, None),
        ("grpc", "grcp", None, None),
    ],
)
def test_what_runs_after_each_kind_of_slip(tmp_path, form, old, new, with_last_good, with_none):
    path, good = tmp_path / "c.yaml", GOOD.replace("FOLDER", f"'{tmp_path}'")

    def running():
        path.write_bytes(form(GOOD.replace(old, new).replace("FOLDER", f"'{tmp_path}'")))
        if found := fallback.fall_back(path):
            config = found[0].config
            assert config.tenants["shop"].tokens == [b"s3cret"] and config.retain
            return config.tenants["default"].rule_names

    assert running() == with_none
    path.write_text(good)
    fallback.remember(read(path), Teams(), tmp_path)
    assert running() == with_last_good and "s3cret" not in (tmp_path / fallback.FILE_NAME).read_text()


def test_the_last_good_rules_do_not_leave_out_a_new_folder_of_teams(tmp_path):
    (teams := tmp_path / "teams").mkdir()
    (teams / "bank.yaml").write_text("rules: [{type: remove, fields: [card]}]")
    (path := tmp_path / "c.yaml").write_text(good := GOOD.replace("FOLDER", f"'{tmp_path}'"))
    fallback.remember(read(path), Teams(), tmp_path)
    path.write_text(good.replace("condense", "condnse") + f"tenants_dir: '{teams}'")
    assert fallback.fall_back(path)[0].config.tenants["bank"].rules[-1].overwrites == ((b"card",),)


def test_retained_files_are_made_private_again(serve):
    server = serve({"retain": {"dir": "retained"}, "tenants": {"shop": {"rules": RULES}}})
    drop(server, "shop", [(datetime.now(UTC), {"log": "x"})])
    server.stop()
    (file,) = (server.folder / "retained").rglob("*.zst")
    file.chmod(0o660)
    server.start()
    eventually(lambda: stat.S_IMODE(file.stat().st_mode) == 0o600)


def test_rules_that_are_not_even_yaml_leave_the_other_options_readable(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(good := yaml.safe_dump({"state": {"dir": str(tmp_path)}, "tenants": {"a": {"rules": [REMOVE]}}}))
    fallback.remember(read(path), Teams(), tmp_path)
    path.write_text(good.replace("- password", "- [password"))
    assert fallback.fall_back(path)[0].config.tenants["a"].rule_names == ["remove"]
    for newer in ("- [password, card", "- [password\n      type: remove\n    - fields: [password]"):
        path.write_text(good.replace("- password", newer))
        assert fallback.fall_back(path) is None
    path.write_text(good.replace("- password", "- password\n\t- card"))
    assert fallback.fall_back(path) is None
    path.write_text(good.replace("- password", "- [password  # and the card?"))
    assert fallback.fall_back(path)
    (tmp_path / fallback.FILE_NAME).write_text("[")
    assert fallback.fall_back(path) is None


@pytest.mark.parametrize(("key", "is_stored"), [("${KEY}", True), ("s3cret", False), ("${KEY:-s3cret}", False)])
def test_rules_that_spell_out_a_secret_are_not_stored(tmp_path, key, is_stored):
    path = tmp_path / "c.yaml"
    path.write_text(yaml.safe_dump({"tenants": {"a": {"rules": [{"type": "fingerprint", "key": key}]}}}))
    fallback.remember(read(path), Teams(), tmp_path)
    assert (tmp_path / fallback.FILE_NAME).exists() == is_stored
