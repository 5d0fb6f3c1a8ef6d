"""What a fleet of nodes needs: shared rules, a check, one switch, one name, small requests, a page and a way out."""

import json
import os
import re
import time

import psutil
import pytest

from tests.deploy.charts import (
    container,
    for_overlay,
    installable,
    named,
    one,
    overlay_alone,
    pod_template,
    render,
    scenario,
)
from tests.deploy.pod import POD_ADDRESS
from tests.deploy.test_pods import recall, send
from tests.support.forward import ForwardClient
from tests.support.programs import eventually

SECRET = "dedup-sidecar-env"
DROP = {"rules": [{"type": "deduplicate", "window": "1h"}]}


def line(text, namespace="shop"):
    return {"log": text, "kubernetes": {"namespace_name": namespace}}


def overlay(**values):
    return overlay_alone("fluent-bit") + for_overlay("fluent-bit", **values)


@pytest.fixture
def node(pod, sink):
    """Makes the Fluent Bit overlay's pod, with `sink` in the shipper's place."""

    def make(objects, **options):
        return pod(objects, ports={24224: int(sink.address.rpartition(":")[2])}, **options)

    return make


def test_an_overlay_reloads_the_teams_and_the_pause_of_our_release_and_retains(node, sink):
    def copies(text):
        send(running, [line(text)] * 2)
        return sink.records.count(line(text))

    def reload(**values):
        before = running.log.count('"reloaded"')
        running.update(overlay(retain={"enabled": True}, **values))
        eventually(lambda: running.log.count('"reloaded"') > before)

    running = node(overlay(retain={"enabled": True})).start()
    assert copies("a") == 2
    reload(teams={"files": {"shop": DROP}})
    assert copies("b") == 1 and recall(running) == [line("b")]
    reload(teams={"files": {"shop": DROP}}, paused=True)
    assert copies("c") == 2


def test_a_typo_that_passes_the_hook_by_leaves_the_next_pod_on_the_last_good_rules(node, sink):
    running = node(overlay(tenants={"shop": DROP})).start()
    send(running, [line("a")])
    assert running.terminate() == 0
    running.update(overlay(tenants={"shop": {"rules": [{"type": "deduplicate", "windwo": "1h"}]}}))
    send(running.start(), [line("b")] * 2)
    assert sink.records == [line("a"), line("b")] and "windwo" in running.log


def test_with_our_release_gone_a_sidecar_takes_no_record_that_it_might_have_had_to_edit(node):
    done = node(overlay_alone("fluent-bit")).run()
    assert done.returncode != 0 and "the folder has no" in done.stderr


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ({"tenants": {"shop": {"rules": [{"type": "condense", "dry_rnu": True}]}}}, "dry_rnu"),
        ({"retain": {"enabled": True, "maxAge": "7 sleeps"}}, "max_age"),
        ({"teams": {"files": {"shop": "rules: [{type: oops"}}}, None),
    ],
)
def test_the_hook_stops_the_platforms_mistakes_and_not_a_teams(values, why, pod):
    objects = for_overlay("fluent-bit", **values)
    hooks = [item for item in objects if "helm.sh/hook" in item["metadata"].get("annotations", {})]
    assert {item["metadata"]["annotations"]["helm.sh/hook"] for item in hooks} == {"pre-install,pre-upgrade"}
    assert one(hooks, "ConfigMap")["data"] == named(objects, "ConfigMap", "dedup-sidecar")["data"]
    done = pod(hooks, name="check").run()  # at the first install, nothing but the hooks exists
    assert (done.returncode != 0 and why in done.stderr) if why else done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["gateway", "node", "sidecar", "overlay"])
def test_one_name_leads_to_every_server_and_to_no_other_pod(name, tmp_path):
    values = scenario(name) | {"web": {"enabled": True}}
    chart, values = installable(values, tmp_path)
    objects = render(values, chart=chart, release="dedup-sidecar") + overlay_alone("fluent-bit") * (name == "overlay")
    service = named(objects, "Service", "dedup-sidecar-servers")["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert service["selector"].items() <= pod_template(objects)["metadata"]["labels"].items()
    assert not service["selector"].items() <= pod_template(objects, "web")["metadata"]["labels"].items()
    port = container(objects)["ports"][0]["containerPort"]
    assert f"--servers=http://dedup-sidecar-servers.logging.svc:{port}" in container(objects, "web")["args"]


def test_the_ingress_leads_to_the_page_over_tls():
    objects = render(scenario("overlay"))
    ingress, service = one(objects, "Ingress")["spec"], named(objects, "Service", "-web")
    (rule,), (port,) = ingress["rules"], service["spec"]["ports"]
    assert ingress["tls"] == [{"hosts": [rule["host"]]}]
    backend = rule["http"]["paths"][0]["backend"]["service"]
    assert backend == {"name": service["metadata"]["name"], "port": {"name": port["name"]}}
    assert service["spec"]["selector"] == pod_template(objects, "web")["metadata"]["labels"]
    assert port["targetPort"] == container(objects, "web")["ports"][0]["name"]


def test_the_page_finds_what_a_node_has_dropped(node, pod, s3):
    values = {"tenants": {"shop": DROP}, "web": {"enabled": True}, "envFrom": [{"secretRef": {"name": SECRET}}]}
    objects = overlay(retain={"enabled": True, "url": s3.url}, **values)
    running = node(objects, secrets={SECRET: s3.env}).start()
    send(running, [line("a")] * 2)
    page = pod(objects, name="web", secrets={SECRET: s3.env}, ports={9464: running.ports[9464]})
    page.container["args"] = [re.sub(r"//[\w.-]+", f"//{POD_ADDRESS}", word) for word in page.container["args"]]
    search = f"sidecar recall --url http://{POD_ADDRESS}:{page.ports[8080]} --tenant shop --since 1h"
    found = page.start().run("sh", "-c", f"SIDECAR_READ_TOKEN=$SIDECAR_ADMIN_TOKEN {search}")
    assert [json.loads(each)["record"] for each in found.stdout.splitlines()] == [line("a")], found.stderr


@pytest.mark.parametrize("given", [{}, {"rollingUpdate": {"maxUnavailable": 25, "maxSurge": 0}}, {"type": "OnDelete"}])
def test_nodes_are_upgraded_a_tenth_at_a_time_or_as_given(given):
    strategy = one(render({"mode": "node", "updateStrategy": given}), "DaemonSet")["spec"]["updateStrategy"]
    assert strategy == (given or {"rollingUpdate": {"maxUnavailable": "10%"}})


@pytest.mark.parametrize(
    ("values", "requests"),
    [
        ({}, {"cpu": "250m", "memory": "320Mi"}),
        ({"mode": "node"}, {"cpu": "75m", "memory": "128Mi"}),
        ({"mode": "node", "resources": {"requests": {"cpu": 1}}}, {"cpu": 1, "memory": "128Mi"}),
        (scenario("stateless") | {"resources": {"limits": {"memory": "160Mi"}}}, {"cpu": "250m", "memory": "160Mi"}),
    ],
)
def test_requests_suit_the_mode_and_fit_the_limit(values, requests):
    assert container(render(values))["resources"]["requests"] == requests


def test_one_nodes_load_fits_the_memory_request(node, sink, s3):
    """30 containers in 10 namespaces each send a chunk of 10 lines a second, as Fluent Bit would."""
    seconds = int(os.environ.get("LOAD_SECONDS", 3))
    values = {"tenants": {"default": {"rules": [{"type": "condense"}]}}, "retain": {"enabled": True, "url": s3.url}}
    running = node(overlay(**values), secrets={SECRET: s3.env}).start()
    server = psutil.Process(running.process.pid)
    started, used = time.monotonic(), sum(server.cpu_times()[:2])
    with ForwardClient(running.ports[24225]) as client:
        for second in range(seconds):
            for number in range(30):
                place = {"namespace_name": f"team-{number % 10}", "pod_name": f"web-{number}", "container_name": "app"}
                texts = (f"GET /orders/{os.urandom(8).hex()} 200 in {20 + each} ms" for each in range(10))
                assert client.send([{"log": text, "kubernetes": place} for text in texts], seconds=int(time.time()))
            time.sleep(max(0, started + second + 1 - time.monotonic()))
    millicores = 1000 * (sum(server.cpu_times()[:2]) - used) / seconds
    mebibytes = server.memory_info().rss / 2**20
    print(f"{millicores:.0f}m, {mebibytes:.0f} MiB, {len(sink.records)} of {seconds * 300} lines left")
    assert mebibytes < int(running.container["resources"]["requests"]["memory"].removesuffix("Mi"))


@pytest.mark.parametrize("name", ["fluent-bit", "vector", "opentelemetry-collector", "node"])
def test_the_eraser_mounts_the_servers_folder_and_takes_a_nodes_place(name):
    def folder(objects, which=""):
        volumes = pod_template(objects, which)["spec"]["volumes"]
        return next(each["hostPath"]["path"] for each in volumes if each["name"].endswith("state"))

    values = scenario("node") if name == "node" else {"mode": "none", "overlay": name}
    erasing = render(values | {"eraseHosts": True})
    assert folder(erasing, "erase") == folder(render(values) if name == "node" else overlay_alone(name))
    assert one(erasing, "DaemonSet")["metadata"]["name"].endswith("-erase")


def test_the_eraser_leaves_a_running_servers_records_and_deletes_a_stopped_ones(node, pod):
    running = node(overlay(retain={"enabled": True}, tenants={"shop": DROP})).start()
    send(running, [line("a")] * 2)
    eraser = pod(for_overlay("fluent-bit", eraseHosts=True), name="erase")
    (eraser.folder / "state").rmdir()
    (eraser.folder / "state").symlink_to(host := running.folder / "sidecar-state")
    refused = eraser.run()
    assert refused.returncode == 1 and "A server still runs" in refused.stderr
    assert recall(running) == [line("a")]
    assert running.terminate() == 0
    assert eraser.run().returncode == 0 and list(host.iterdir()) == []
