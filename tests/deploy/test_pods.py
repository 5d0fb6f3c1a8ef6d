"""What the chart renders, run."""

import json
import os
import re
import time

import psutil
import pytest

from sidecar.client import Client
from sidecar.config.load import load
from tests.deploy.charts import container, installable, render, scenario
from tests.deploy.pod import POD_ADDRESS
from tests.support.forward import ForwardClient
from tests.support.programs import eventually

A, B = {"log": "a"}, {"log": "b"}
COUNT = {"type": "aggregate", "fields": ["log"], "keep": ["log"], "count_field": "n", "window": "1h"}
ORDERS = [{"team": "shop", "log": "paid", "order": order} for order in range(4)]
SHOP = {
    "config": {"tenant_from": "team"},
    "tenants": {"shop": {"rules": [{"type": "deduplicate", "fields": ["log"], "window": "1h"}]}},
}


def rendered(name, sink, folder, **changes):
    """A scenario whose next hops are all on this machine."""
    values = scenario(name) | changes
    for listener in values["listen"].values():
        if "to" in listener:
            listener["to"]["address"] = sink.address
    chart, values = installable(values, folder)
    return render(values, chart=chart)


def send(running, records, **options):
    with ForwardClient(running.ports[24225]) as client:
        assert client.send(records, seconds=int(time.time()), **options)


@pytest.mark.parametrize("name", ["gateway", "stateless", "node", "sidecar"])
def test_the_rendered_command_answers_its_probes_and_processes_a_chunk(name, pod, sink, tmp_path):
    running = pod(rendered(name, sink, tmp_path), secrets={"collector": {"token": "t0ken"}})
    checked = running.run("sidecar", "check")
    assert checked.returncode == 0, checked.stderr
    assert ("beyond loopback with no authentication" in checked.stderr) == (name != "sidecar")
    assert ("no state folder" in checked.stderr) == (name == "stateless")
    running.start()
    assert 0 not in psutil.Process(running.process.pid).uids()
    probes = ["startupProbe", "livenessProbe"] + ["readinessProbe"] * (name != "sidecar")
    assert [running.probe(probe) for probe in probes] == [200] * len(probes)
    listening = {c.laddr.port: c.laddr.ip for c in psutil.Process(running.process.pid).net_connections()}
    assert listening[running.ports[24225]] == ("127.0.0.1" if name == "sidecar" else "0.0.0.0")
    assert {port["containerPort"] for port in running.container["ports"]} <= listening.keys()

    send(running, [A, A, B, A])
    assert eventually(lambda: sink.records) == [A, B]
    assert running.pre_stop().returncode == 0
    assert running.terminate() == 0


@pytest.mark.skipif(os.getuid() != 0, reason="only root can start a process as another user")
def test_a_hosts_folder_is_not_writable_without_the_init_container(pod, sink, tmp_path):
    done = pod(rendered("node", sink, tmp_path, persistence={"setOwner": False})).run()
    assert done.returncode == 1 and "cannot use the state folder" in done.stderr


def test_a_sidecar_drains_into_its_shipper_and_keeps_what_comes_too_late(pod, sink, tmp_path):
    only_a = {**COUNT, "when": {"field": "log", "equals": "a"}}
    running = pod(rendered("sidecar", sink, tmp_path, tenants={"default": {"rules": [only_a]}})).start()
    assert running.container in running.spec["initContainers"] and running.container["restartPolicy"] == "Always"
    send(running, [A, A, A])
    assert sink.records == []
    assert running.pre_stop().returncode == 0
    assert eventually(lambda: sink.records) == [{"log": "a", "n": 3}]

    sink.stop()  # the shipper closes its input, and then flushes
    send(running, [B])
    assert running.terminate() == 0
    sink.start()
    running.start()
    eventually(lambda: B in sink.records)


@pytest.mark.parametrize("valkey", ["", "redis://127.0.0.1:1"])
def test_a_pod_with_no_volume_holds_records_once_the_loss_is_accepted(valkey, pod, sink, tmp_path):
    changes = {"persistence": {"enabled": False, "acceptLoss": True}, "valkey": {"address": valkey}}
    running = pod(rendered("stateless", sink, tmp_path, tenants={"default": {"rules": [COUNT]}}, **changes)).start()
    send(running, [A, A])
    assert running.pre_stop().returncode == 0
    assert eventually(lambda: sink.records) == [{"log": "a", "n": 2}]


def test_tenants_from_values_and_from_a_configmap_reload_in_the_same_pod(pod, sink, tmp_path):
    def objects(ours, theirs):
        tenants = {"default": {"rules": ours}}
        data = {"shop.yaml": json.dumps({"tenants": {"shop": {"rules": theirs}}})}
        changes = {"tenants": tenants, "existingConfigMap": "teams", "config": {"tenant_from": "team"}}
        teams = {"kind": "ConfigMap", "metadata": {"name": "teams"}, "data": data}
        return [*rendered("node", sink, tmp_path, **changes), teams]

    before, after = objects([], []), objects([{"type": "deduplicate"}], [{"type": "remove", "fields": ["team"]}])
    assert container(before) == container(after)
    running = pod(before).start()
    send(running, [A, A])
    running.update(after)
    eventually(lambda: '"reloaded"' in running.log)
    send(running, [B, B])
    send(running, [{"team": "shop", "log": "c"}])
    assert sink.records == [A, A, B, {"log": "c"}]


def test_awkward_names_and_patterns_survive(pod, monkeypatch):
    names = ['a "quoted" one', "it's: here", "{{ .Release.Name }}", "#1", "no", "0123", "1e3", "é→\\", "- [x]", "$(X)"]
    pattern = r"""^\{\{ "it's": \d+ }} #.*$""" + "\n---\n"
    rule = {"type": "deduplicate", "name": "{{ x }}: 'y'", "max_count": 20_000_000, "missing": None}
    rule["normalize"] = [{"pattern": pattern}, {"pattern": r"id: '\d+'"}]
    tenants = {name: {"match": [f"{name}-*"], "rules": [rule]} for name in names}
    running = pod(render({"tenants": tenants})).start()

    monkeypatch.setenv("SIDECAR_ADMIN_TOKEN", "any")  # the pod has it from a Secret
    loaded = load(running.folder / "sidecar-config").config.tenants
    (plain := running.folder / "plain.json").write_text(json.dumps({"tenants": tenants}))
    assert loaded == load(plain).config.tenants
    with Client(f"{POD_ADDRESS}:{running.ports[50051]}", tenant="{{ .Release.Name }}-eu") as client:
        answers = client.process([{"log": "id: '1'"}, {"log": "id: '2'"}])
        assert [kept.fields for answer in answers for kept in answer.records] == [{"log": "id: '1'"}]


def test_secrets_reach_the_server_and_no_manifest(pod):
    values = {
        "tenants": {"a": {"token": "${A_TOKEN}"}, "b": {"token_file": "/etc/sidecar-secrets/tokens/b"}},
        "env": [{"name": "A_TOKEN", "valueFrom": {"secretKeyRef": {"name": "tokens", "key": "a"}}}],
        "secretMounts": ["tokens"],
        "valkey": {"existingSecret": "valkey"},
    }
    secrets = {"tokens": {"a": "first", "b": "second"}, "valkey": {"address": "redis://:pw@127.0.0.1:1"}}
    assert pod(render(values), secrets=secrets).run("sidecar", "check").returncode == 0
    secrets["tokens"]["b"] = "first"
    assert "the same token" in pod(render(values), secrets=secrets).run("sidecar", "check").stderr
    secrets["valkey"]["address"] = "elsewhere"
    assert "must start with redis://" in pod(render(values), secrets=secrets).run("sidecar", "check").stderr


def recall(running):
    """As the manual says to, with no flag that names the configuration."""
    done = running.run("sidecar", "recall", "--tenant", "shop", "--since", "2h")
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["record"] for line in done.stdout.splitlines()]


@pytest.mark.parametrize(("name", "claim"), [("gateway", ""), ("node", ""), ("sidecar", ""), ("stateless", "retained")])
def test_repeats_are_recalled_from_the_volume_in_the_next_pod_too(name, claim, pod, sink, tmp_path):
    persistence = scenario(name).get("persistence", {}) | {"size": "3Gi"}
    retain = {"enabled": True, "existingClaim": claim}
    objects = rendered(name, sink, tmp_path, retain=retain, persistence=persistence, resources={}, **SHOP)
    running = pod(objects, secrets={"collector": {"token": "t0ken"}}).start()
    send(running, ORDERS)
    assert eventually(lambda: sink.records) == ORDERS[:1]
    assert recall(running) == ORDERS[1:]
    running.kill()
    assert recall(running.start()) == ORDERS[1:]


def test_a_pod_with_no_volume_leaves_its_repeats_in_the_bucket_for_another(pod, sink, s3, tmp_path):
    objects = rendered("retain", sink, tmp_path, persistence={"enabled": False, "acceptLoss": True}, **SHOP)
    first, second = (pod(objects, secrets={"bucket": s3.env}).start() for _ in range(2))
    send(first, ORDERS)
    assert eventually(lambda: sink.records) == ORDERS[:1]
    assert first.pre_stop().returncode == 0 and first.terminate() == 0
    assert recall(second) == ORDERS[1:]


def test_the_archive_jobs_shards_cover_every_folder(pod):
    values = scenario("archive")
    values["archive"]["args"][-1] = '["$(JOB_COMPLETION_INDEX): {{"]'
    job = pod(render(values), name="archive")
    line = json.dumps({"$(JOB_COMPLETION_INDEX): {{": "2020-01-01T00:00:00Z"}) + "\n"
    folders = [job.folder / f"data/day{day}" for day in range(6)]
    for folder in folders:
        folder.mkdir()
        (folder / "a.jsonl").write_text(line * 3)
    for path in [job.folder / "data", *(job.folder / "data").rglob("*")] if os.getuid() == 0 else []:
        os.chown(path, 65532, 65532)

    def lines():
        return sum(len(file.read_text().splitlines()) for folder in folders for file in folder.iterdir())

    first = job.run(JOB_COMPLETION_INDEX="0")
    assert first.returncode == 0 and 6 < lines() < 18, first.stderr
    assert job.run(JOB_COMPLETION_INDEX="1").returncode == 0 and lines() == 6


def test_the_default_memory_limit_holds_full_budgets_and_the_largest_chunks(pod, sink, tmp_path):
    rules = [{"type": "deduplicate", "fields": ["log"], "window": "1h", "summary": True}]
    objects = rendered("sidecar", sink, tmp_path, tenants={"default": {"rules": rules}})
    running = pod(objects).start()
    for chunk in range(6):  # of 31 MiB, each line twice so that a copy is held
        send(running, [{"log": f"{chunk} {line // 2}".ljust(1000)} for line in range(32_000)])
        sink.frames.clear()
    assert "evictions" in running.run("sidecar", "top", "--interval", "1ms").stdout
    with open(f"/proc/{running.process.pid}/status") as status:
        peak_mib = int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) / 1024
    print(f"peak: {peak_mib:.0f} MiB")
    assert peak_mib < int(running.container["resources"]["limits"]["memory"].removesuffix("Mi"))
