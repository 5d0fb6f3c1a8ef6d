"""Teams' files and the admin token, from the chart's values to a running server."""

import json

import pytest
import yaml

from sidecar.config.documents import parse_document
from tests.deploy.charts import CHART, container, helm, one, pod_template, render
from tests.deploy.test_pods import rendered, send
from tests.support.programs import eventually

DROP = {"rules": [{"type": "deduplicate"}]}
BY_TEAM = {"config": {"tenant_from": "team"}, "tenants": {}}


def config_map(name, **files):
    data = {f"{team}.yaml": json.dumps(file) for team, file in files.items()}
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def team_files(files, folder):
    """As Helm reads a values file, which unlike JSON can escape any character."""
    (folder / "values.yaml").write_text(yaml.safe_dump({"teams": {"files": files}}, default_style='"'))
    objects = render({}, "-f", folder / "values.yaml")
    return next(item["data"] for item in objects if item["metadata"]["name"].endswith("-team-files"))


@pytest.mark.parametrize("name", ["node", "sidecar"])
def test_files_from_values_and_configmaps_reload_and_no_team_can_hurt_another(name, pod, sink, tmp_path):
    maps = ["shared", "absent", {"name": "late", "tenants": ["late", "unwritten"]}]
    before = rendered(name, sink, tmp_path / "before", teams={"existingConfigMaps": maps}, **BY_TEAM)
    files = {"shop": DROP, "typo": "rules: [{type: oops"}
    after = rendered(name, sink, tmp_path / "after", teams={"existingConfigMaps": maps, "files": files}, **BY_TEAM)
    assert pod_template(before) == pod_template(after)

    def copies(line):
        teams = ["search", "shop", "late", "typo"]
        send(running, [{"team": team, "log": line} for team in teams] * 2)
        return [sink.records.count({"team": team, "log": line}) for team in teams]

    running = pod([*before, config_map("shared", search=DROP)]).start()
    assert copies("a") == [1, 2, 2, 2]
    nothing = {"rules": []}
    running.update(
        [*after, config_map("shared", search=DROP, shop=nothing), config_map("late", late=DROP, search=nothing)]
    )
    eventually(lambda: '"reloaded"' in running.log)
    assert copies("b") == [1, 1, 1, 2]
    assert "The file of typo is wrong" in running.run("sidecar", "top", "--interval", "1ms").stdout


def test_a_pod_starts_when_no_teams_configmap_exists(pod):
    assert pod(render({"teams": {"existingConfigMaps": ["absent"]}})).start().probe("readinessProbe") == 200


def test_names_and_text_reach_the_configmap_unchanged_however_wrong(tmp_path):
    texts = ["", "<<", "[1]", "7", "rules: 7", "rules: [[1], ~, {type: {a: 1}}]", "max_size: 9TB"]
    texts += ["rules: [{type: deduplicate, shared: true}]"]
    texts += ['\ufeff {{ fail "x" }} <no value> \\x3c "\r\n---\r\n', "\x00\x07\x1b\x7f\x85\xa0\u2028 é😀\t\n\n"]
    names = ["no", "0123", "1e3", "-", "a.b", "_", "null", "A", "a", "shop"]
    files = dict(zip(names, texts, strict=True))
    assert team_files(files, tmp_path) == {f"{name}.yaml": text for name, text in files.items()}


@pytest.mark.parametrize("text", ["user <no value> left", "<<", "{{ .Release.Name }}: 'é😀'\n"])
def test_a_file_given_as_a_map_reads_as_that_map(text, tmp_path):
    file = {"rules": [{"type": "deduplicate", "max_count": 20_000_000, "normalize": [{"pattern": text}]}]}
    assert parse_document(tmp_path, team_files({"shop": file}, tmp_path)["shop.yaml"].encode()) == file


@pytest.mark.parametrize(
    ("name", "token"), [("gateway", {}), ("sidecar", {}), ("node", {"existingSecret": "ours", "secretKey": "admin"})]
)
def test_commands_work_in_the_container_and_not_without_the_token(name, token, pod, sink, tmp_path):
    objects = rendered(name, sink, tmp_path, adminToken=token, **BY_TEAM | {"tenants": {"default": DROP}})
    assert any(item["kind"] == "Secret" for item in objects) == (not token)
    running = pod(objects, secrets={"ours": {"admin": "t0ken"}, "collector": {"token": "other"}}).start()
    assert "needs the admin token" in running.run("env", "-u", "SIDECAR_ADMIN_TOKEN", "sidecar", "pause", "shop").stderr
    for command in "drain", "report":
        assert "403" in running.run("env", "-u", "SIDECAR_ADMIN_TOKEN", "sidecar", command).stderr
    assert running.run("sidecar", "top", "--once").returncode == 0
    assert "shop is paused" in running.run("sidecar", "pause", "shop").stdout
    send(running, [{"team": "shop"}, {"team": "search"}] * 2)
    assert sorted(record["team"] for record in sink.records) == ["search", "shop", "shop"]


def test_each_install_has_a_token_of_its_own():
    assert one(render({}), "Secret")["data"] != one(render({}), "Secret")["data"]


@pytest.mark.parametrize(
    ("values", "has_token"),
    [
        ({}, True),
        ({"image": {"tag": "7"}}, True),
        ({"image": {"digest": "sha256:" + "0" * 64}}, True),
        ({"adminToken": {"enabled": False, "existingSecret": "ours"}}, False),
    ],
)
def test_there_is_an_admin_token_unless_it_is_switched_off(values, has_token):
    objects = render(values)
    config = yaml.safe_load(one(objects, "ConfigMap")["data"]["chart-server.yaml"])
    assert ("token" in config["listen"]["admin"]) == has_token
    assert ("SIDECAR_ADMIN_TOKEN" in str(container(objects))) == has_token
    notes = helm("install", "logs", CHART, "--dry-run=client", values=values).stdout
    assert ("WARNING: there is no admin token" in notes) != has_token
