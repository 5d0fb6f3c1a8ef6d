"""What the chart renders, and what it refuses to."""

import json
import re

import pytest
import yaml

from sidecar.config import teams
from sidecar.config.documents import read_document
from sidecar.config.listeners import ForwardOutputOptions, Listen, OtlpOutputOptions
from sidecar.config.options import Config, Limits, Tenant
from sidecar.rules import AnyRule
from tests.deploy.charts import CHART, SCENARIOS, container, helm, installable, one, pod_template, render, scenario

NO_VOLUME = {"persistence": {"enabled": False}}
HOLD = {"type": "aggregate", "count_field": "n"}
SCRATCH = {"mode": "sidecar", "extraVolumes": [{"name": "scratch", "emptyDir": {}}]}
OVERLAY = {"mode": "none", "overlay": "fluent-bit"}
VALKEY = {"valkey": {"address": "redis://valkey:6379"}}
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def rule(**options):
    return {"tenants": {"shop": {"rules": [options]}}}


def team(file, name="shop"):
    return {"teams": {"files": {name: file}}}


def relay(listener="forward", **to):
    return {"listen": {listener: {"enabled": True, "to": {"address": "127.0.0.1:1", **to}}}}


def server_config(objects):
    return yaml.safe_load(objects_of(objects, "ConfigMap")[0]["data"]["chart-server.yaml"])


def objects_of(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def test_web_can_read_a_bucket_that_something_else_compacts():
    retain = {"enabled": True, "url": "s3://logs", "compact": {"enabled": False}}
    web = container(render(OVERLAY | {"retain": retain, "web": {"enabled": True}}), "web")
    assert web["image"].endswith("-archive") and {"name": "sidecar-tmp", "mountPath": "/tmp"} in web["volumeMounts"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_lint_is_strictly_clean(name):
    done = helm("lint", "--strict", CHART, values=scenario(name))
    assert done.returncode == 0 and "fail:" not in (done.stdout + done.stderr).lower(), done.stdout


@pytest.mark.parametrize(
    ("name", "which"),
    [(name, {"archive": "archive", "overlay": "web"}.get(name, "dedup-sidecar")) for name in SCENARIOS]
    + [("overlay", "check")],
)
def test_containers_are_locked_down(name, which, tmp_path):
    chart, values = installable(scenario(name), tmp_path)
    security = container(render(values, chart=chart), which)["securityContext"]
    assert security["runAsNonRoot"] and security["readOnlyRootFilesystem"] and not security["allowPrivilegeEscalation"]
    assert security["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ({"config": {"max_size": "128MiB"}}, "is 360Mi, but the budgets need 400Mi"),
        ({"config": {"max_in_flight": 2**30}}, "the budgets need 1312Mi"),
        ({"config": {"limits": {"chunk_size": "0.5 GiB"}}}, "the budgets need 2240Mi"),
        ({"resources": {"limits": {"memory": "320M"}}}, "is 305Mi, but the budgets need 320Mi"),
        ({"resources": {"limits": None}}, "is 0Mi, but the budgets need"),
        ({"resources": {"requests": {"memory": "1Gi"}}}, "requests.memory is more than"),
        ({"resources": {"limits": {"memory": "512m"}}}, "memory"),
        ({"tenants": {"shop": {"max_size": "1GB"}}}, 'tenant "shop" has a max_size above config.max_size'),
        (NO_VOLUME | rule(**HOLD), 'tenant "shop", rule 1 (aggregate) holds records'),
        (NO_VOLUME | rule(type="deduplicate", interval="5s"), "set persistence.enabled"),
        ({"mode": "sidecar"} | rule(**HOLD), "set persistence.volumeName"),
        (NO_VOLUME | {"existingConfigMap": "teams"}, "the rules in existingConfigMap may come to hold records"),
        (NO_VOLUME | {"teams": {"existingConfigMaps": ["a"]}}, "the rules in teams.existingConfigMaps may come to"),
        (NO_VOLUME | team({"rules": [HOLD]}), 'team "shop", rule 1 (aggregate) holds records'),
        (NO_VOLUME | team("rules:\r\n- 7\r\n- type: join\r\n"), 'team "shop", rule 2 (join) holds records'),
        (team("rules: []", "shop.yaml"), "must be a tenant's name; leave out .yaml"),
        ({"teams": {"existingConfigMaps": [{"name": "a", "tenants": ["shop.yml"]}]}}, "leave out .yml"),
        (team({"match": ["*"]}), "'match' not allowed"),
        (team("rules: []", "default"), "put the rules for every other team in tenants.default"),
        (team("rules: []", 'a"/b'), "does not match pattern"),
        (team("rules: []", ".hidden"), "does not match pattern"),
        (
            {"teams": {"files": {"shop": ""}, "existingConfigMaps": [{"name": "a", "tenants": ["shop"]}]}},
            'team "shop" has a file in both teams.files and the ConfigMap a',
        ),
        ({"env": [{"name": "SIDECAR_ADMIN_TOKEN", "value": "x"}]}, "set adminToken.existingSecret"),
        ({"prometheusRule": {"runbookBaseUrl": "https://example.com/{{ x }}"}}, "runbookBaseUrl"),
        (SCRATCH | {"persistence": {"volumeName": "scratch"}}, "the volume scratch is deleted with the pod"),
        ({"service": {"type": "LoadBalancer"}}, "list your senders in networkPolicy.from"),
        ({"networkPolicy": {"enabled": None}}, "missing property 'enabled'"),
        ({"mode": "sidecar"} | relay(), "listen.forward spools its output"),
        ({"persistence": {"maxSize": "2GiB"}}, "at least twice persistence.maxSize"),
        (rule(type="deduplicate", window="1m", shared=True), "set valkey.address"),
        ({"valkey": {"address": "redis://:pw@valkey:6379"}}, "set valkey.existingSecret"),
        ({"tenants": {"shop": {"token": "plain"}}}, 'the token of tenant "shop" would be written into a ConfigMap'),
        ({"tenants": {"shop": {"token": "${T:-plain}"}}}, "would be written into a ConfigMap"),
        ({"tenants": {"shop": {"token": "${T}"}}, "env": [{"name": "T", "value": "x"}]}, "needs T from a Secret"),
        (relay(shared_key="plain"), "listen.forward.to.shared_key would be written"),
        (relay("otlp", headers={"X-Api-Key": "plain"}), "listen.otlp.to.headers.X-Api-Key would be written"),
        ({"listen": {"forward": {"enabled": True}}}, "listen.forward has no next hop"),
        ({"listen": {"grpc": {"enabled": False}}}, "no listener takes records"),
        ({"listen": {"grpc": {"port": 9464}}}, "admin and grpc both have port 9464"),
        ({"mode": "node", "autoscaling": {"enabled": True}}, "autoscaling is for mode gateway"),
        ({"mode": "sidecar", "serviceMonitor": {"enabled": True}}, "use podMonitor"),
        ({"prometheusRule": {"enabled": True, "disabled": ["Nope"]}}, 'no alert is named "Nope"'),
        ({"archive": {"enabled": True}}, "archive.existingClaim must name"),
        ({"archive": {"enabled": True, "existingClaim": "a", "jobs": 4}}, "archive.jobs needs 1080Mi"),
        ({"valkey": {"address": "redis://valkey:6379?password=pw"}}, "set valkey.existingSecret"),
        ({"config": {"max_size": 64}}, "config.max_size must be at least 64KiB"),
        ({"config": {"max_in_flight": "32"}}, "config.max_in_flight must be at least 64KiB"),
        ({"config": {"limits": {"chunk_size": 4}}}, "between 1KiB and 512MiB"),
        ({"tenants": {"shop": {"max_size": "1.000"}}}, "/tenants/shop/max_size"),
        ({"adminToken": {"enabled": None}}, "/adminToken"),
        ({"teams": None}, "missing property 'teams'"),
        ({"resources": None}, "missing property 'resources'"),
        ({"archive": {"enabled": True, "resources": None}}, "missing property 'resources'"),
        ({"persistence": {"maxSize": None}}, "missing property 'maxSize'"),
        (relay(address="http://collector:4318"), "/listen/forward/to/address"),
        (relay(address="aggregator"), "/listen/forward/to/address"),
        (relay(compresion="gzip"), "compresion"),
        ({"tenants": {"shop": {"read_token": "plain"}}}, 'the read_token of tenant "shop" would be written'),
        ({"config": {"web": {"tls": {"cert": "a"}}}}, "/config/web"),
        ({"overlay": "vector"}, "set mode: none"),
        (OVERLAY | {"overlay": "fluentbit"}, "/overlay"),
        (OVERLAY | relay(), "remove listen.forward"),
        (OVERLAY | NO_VOLUME, "an overlay keeps its state and its retained records on the host"),
        (OVERLAY | {"config": {"max_size": "128MiB"}}, "the budgets need 400Mi"),
        (OVERLAY | {"tenants": {"shop": {"token": "plain"}}}, "would be written into a ConfigMap"),
        ({"updateStrategy": {"type": "OnDelete"}}, "updateStrategy is for mode node"),
        ({"mode": "node", "updateStrategy": {"rollingUpdate": {"maxSurge": "10%"}}}, "use maxUnavailable"),
        ({"eraseHosts": True}, "eraseHosts is for mode node and for an overlay"),
        ({"paused": "no"}, "/paused"),
        ({"mode": "none", "web": {"enabled": True}}, "web has no servers to ask"),
        ({"adminToken": {"enabled": False}, "web": {"enabled": True}}, "web needs the admin token"),
        ({"web": {"enabled": True, "ingress": {"enabled": True}}}, "web.ingress.host must name"),
        ({"replicas": 3}, "replicas"),
        ({"tenants": {"shop": {"rule": []}}}, "rule"),
    ],
)
def test_rendering_fails_saying_why(values, why):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0 and why in done.stderr, done.stderr


@pytest.mark.parametrize(
    "values",
    [
        NO_VOLUME | rule(**HOLD, dry_run=True),
        {"persistence": {"enabled": False, "acceptLoss": True}} | rule(**HOLD),
        {"mode": "sidecar"} | relay(spool_after=False),
        SCRATCH | {"persistence": {"volumeName": "scratch", "acceptLoss": True}},
        {"service": {"type": "LoadBalancer"}, "networkPolicy": {"from": [{"ipBlock": {"cidr": "10.0.0.0/16"}}]}},
        relay(address="${NEXT_HOP}"),
        relay(address="[fd00::1]:24224"),
        relay(address="unix:///run/next.sock"),
        {"config": {"max_size": "128MiB"}, "resources": {"limits": {"memory": "400Mi"}}},
        {"tenants": {"shop": {"token": "${T}"}}, "envFrom": [{"secretRef": {"name": "tokens"}}]},
    ],
)
def test_each_refusal_has_a_way_out(values):
    assert "spool_after" not in json.dumps(server_config(render(values)))


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        ({"tenants": {"shop": {"rules": [HOLD]}}}, False),
        ({"config": {"tenant_from": "team"}}, False),
        (team({"rules": [HOLD]}), False),
        ({"paused": True}, False),
        ({"tenants": {"shop": {"paused": True}}, "config": {"max_counted_names": 500}}, False),
        (relay(address="elsewhere:24224", compression="zstd"), False),
        (relay(entries="plain"), True),
        (relay(type="otlp"), True),
        ({"config": {"limits": {"connections": 9}}}, True),
        ({"config": {"max_size": "32MiB"}}, True),
        (VALKEY, True),
    ],
)
def test_pods_are_replaced_only_for_what_cannot_be_reloaded(change, restarts):
    assert (pod_template(render(relay())) != pod_template(render(relay() | change))) == restarts


@pytest.mark.parametrize(
    ("values", "listeners"),
    [
        ({}, {"grpc"}),
        (relay(), {"forward"}),
        (relay("vector"), {"vector"}),
        (relay("otlp") | {"mode": "node"}, {"otlp"}),
        (relay(spool_after=False) | {"mode": "sidecar"}, {"forward", "grpc"}),
        ({"listen": relay()["listen"] | {"grpc": {"enabled": True}}}, {"forward", "grpc"}),
    ],
)
def test_grpc_is_not_opened_beside_another_listener_unasked(values, listeners):
    assert server_config(render(values))["listen"].keys() == listeners | {"admin"}


@pytest.mark.parametrize("mode", ["gateway", "node"])
@pytest.mark.parametrize("values", [{}, relay(), relay("vector"), relay("otlp")])
def test_by_default_only_this_namespace_can_send_and_the_admin_port_has_a_token(mode, values):
    objects = render(values | {"mode": mode})
    policy, listen = one(objects, "NetworkPolicy")["spec"], server_config(objects)["listen"]
    assert listen.pop("admin")["token"]
    assert policy["podSelector"]["matchLabels"] == pod_template(objects)["metadata"]["labels"]
    release = {"app.kubernetes.io/name": "dedup-sidecar", "app.kubernetes.io/instance": "logs"}
    expected = {9464: [{"namespaceSelector": {}}, {"podSelector": {"matchLabels": release}}]}
    for port in re.findall(r"0\.0\.0\.0:(\d+)", json.dumps(listen)):
        expected[int(port)] = [{"podSelector": {}}]
    assert {port["port"]: entry["from"] for entry in policy["ingress"] for port in entry["ports"]} == expected


@pytest.mark.parametrize("listener", ["forward", "vector", "otlp"])
def test_a_sidecar_takes_records_on_loopback_and_puts_no_policy_on_its_pod(listener):
    objects = render(relay(listener, spool_after=False) | {"mode": "sidecar"})
    assert re.findall(r"0\.0\.0\.0:(\d+)", json.dumps(server_config(objects))) == ["9464"]
    assert objects_of(objects, "NetworkPolicy") == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (NO_VOLUME, {"state": False}),
        ({"mode": "sidecar"}, {"state": False}),
        (NO_VOLUME | VALKEY, {"state": {"dir": False, "shared": "redis://valkey:6379"}}),
        ({"persistence": {"enabled": False, "acceptLoss": True}}, {"state": False, "accept_loss": True}),
        ({"persistence": {"acceptLoss": True}}, {"state": {"dir": "/var/lib/sidecar/state", "max_size": "1GiB"}}),
    ],
)
def test_the_server_is_told_when_it_has_no_volume(values, expected):
    config = server_config(render(values))
    assert {key: config[key] for key in config.keys() & {"state", "accept_loss"}} == expected


def test_a_gateways_objects_find_one_another():
    objects = render(scenario("gateway"), release="a-release-name-that-is-nearly-as-long-as-helm-allows")
    workload, labels = one(objects, "StatefulSet"), pod_template(objects)["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in container(objects)["ports"]}
    records, metrics, _ = sorted(objects_of(objects, "Service"), key=lambda service: service["metadata"]["name"])
    policy, monitor = one(objects, "NetworkPolicy")["spec"], one(objects, "ServiceMonitor")["spec"]

    selectors = [one(objects, "PodDisruptionBudget")["spec"]["selector"], policy["podSelector"]]
    assert [s["matchLabels"] for s in selectors] + [s["spec"]["selector"] for s in (records, metrics)] == [labels] * 4
    assert {port["targetPort"] for port in records["spec"]["ports"]} == ports.keys() - {"sidecar-admin"}
    assert {port["port"] for entry in policy["ingress"] for port in entry["ports"]} == set(ports.values())
    wanted = monitor["selector"]["matchLabels"].items()
    assert [s for s in (records, metrics) if wanted <= s["metadata"]["labels"].items()] == [metrics]
    assert monitor["endpoints"][0]["port"] == metrics["spec"]["ports"][0]["name"]
    assert workload["spec"]["serviceName"] == metrics["metadata"]["name"] and len(workload["metadata"]["name"]) <= 52
    assert one(objects, "HorizontalPodAutoscaler")["spec"]["scaleTargetRef"]["name"] == workload["metadata"]["name"]
    assert "replicas" not in workload["spec"]


def test_the_pod_monitor_finds_an_applications_sidecar(tmp_path):
    chart, values = installable(scenario("sidecar"), tmp_path)
    objects = render(values, chart=chart)
    monitor = one(objects, "PodMonitor")["spec"]
    assert monitor["selector"]["matchLabels"] == pod_template(objects)["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == container(objects)["ports"][0]["name"]
    assert server_config(objects)["listen"]["forward"]["to"]["spool_after"] == "2s"


def test_the_schema_has_the_servers_options():
    values = SCHEMA["properties"]
    made_by_the_chart = {"listen", "state", "accept_loss", "retain", "grace", "tenants", "tenants_dir", "paused"}
    assert values["config"]["properties"].keys() == set(Config.__struct_fields__) - made_by_the_chart
    assert values["config"]["properties"]["limits"]["properties"].keys() == set(Limits.__struct_fields__)
    assert values["listen"]["properties"].keys() - {"ipFamily"} == set(Listen.__struct_fields__)
    assert SCHEMA["definitions"]["tenant"]["properties"].keys() == set(Tenant.__struct_fields__)
    assert SCHEMA["definitions"]["teamFile"]["properties"].keys() == set(teams._ALLOWED)
    types = SCHEMA["definitions"]["tenant"]["properties"]["rules"]["items"]["properties"]["type"]["enum"]
    assert set(types) == {options.__struct_config__.tag for options in AnyRule.__args__}
    next_hop = SCHEMA["definitions"]["to"]["oneOf"][1]["propertyNames"]["enum"]
    assert set(next_hop) == {"type", *ForwardOutputOptions.__struct_fields__, *OtlpOutputOptions.__struct_fields__}


@pytest.mark.parametrize("text", ["user <no value> left", "<<", "\x1b\\[0m é😀\u2028<<\n"])
def test_text_that_helm_would_alter_survives(text, tmp_path):
    values = rule(type="deduplicate", max_count=20_000_000, normalize=[{"pattern": text}])
    (file := tmp_path / "tenants.yaml").write_text(one(render(values), "ConfigMap")["data"]["chart-tenants.yaml"])
    assert read_document(file) == values


def test_every_value_is_described():
    lines, described = (CHART / "values.yaml").read_text().splitlines(), []
    for index, line in enumerate(lines):
        if found := re.match(r"( *)\w+:( .)?", line):
            described = [depth for depth in described if depth < len(found[1])]
            if lines[index - 1].lstrip().startswith("# "):
                described.append(len(found[1]))
            assert described or not found[2], line
