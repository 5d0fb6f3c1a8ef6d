"""The values under `retain`: where the records go in each mode, and what the chart refuses."""

import pytest

from sidecar.config.load import load
from tests.deploy.charts import CHART, container, helm, installable, one, pod_template, render, scenario

URL = "s3://logs/retained"
ROOMY = {"persistence": {"size": "3Gi"}, "resources": {"limits": {"memory": "360Mi"}}}
STATELESS = ROOMY | {"persistence": {"enabled": False}}
MAY_LOSE = ROOMY | {"persistence": {"enabled": False, "acceptLoss": True}}
TO_NEXT_HOP, TO_BUCKET = {"ports": [{"port": 24224}]}, {"ports": [{"port": 443}]}


def retain(**options):
    return {"retain": {"enabled": True, **options}}


def volume_of(objects, folder):
    """The volume that a folder of the container is on."""
    (name,) = (m["name"] for m in container(objects)["volumeMounts"] if folder.startswith(m["mountPath"] + "/"))
    claims = [claim for item in objects for claim in item.get("spec", {}).get("volumeClaimTemplates", [])]
    volumes = pod_template(objects)["spec"]["volumes"] + [
        {**claim["metadata"], "claimTemplate": {}} for claim in claims
    ]
    return next(volume for volume in volumes if volume["name"] == name)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ({}, {}, "claimTemplate"),
        ({}, {"url": URL}, "claimTemplate"),
        ({"persistence": {"size": "2Gi"}}, {"existingClaim": "ours"}, "'claimName': 'ours'"),
        ({"mode": "node"}, {}, "hostPath"),
        ({"mode": "node"}, {"existingClaim": "ours"}, "'claimName': 'ours'"),
        ({"mode": "sidecar", "persistence": {"volumeName": "data"}}, {}, "'claimName': 'application'"),
        ({"mode": "sidecar"}, {"existingClaim": "ours"}, "'claimName': 'ours'"),
        (MAY_LOSE | {"mode": "sidecar"}, {"url": URL}, "emptyDir"),
        (STATELESS, {"existingClaim": "ours"}, "'claimName': 'ours'"),
        (MAY_LOSE, {"url": URL}, "emptyDir"),
    ],
)
def test_the_folder_is_on_the_right_volume(values, options, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("SIDECAR_ADMIN_TOKEN", "t0ken")
    tenants = {"tenants": {"private": {"retain": False}}}
    chart, values = installable(ROOMY | values | tenants | retain(maxAge="30d", uploadEvery="5s", **options), tmp_path)
    objects = render(values, chart=chart)
    (folder := tmp_path / "config").mkdir()
    for name, text in one(objects, "ConfigMap")["data"].items():
        (folder / name).write_text(text)
    config = load(folder).config
    assert expected in str(volume_of(objects, config.retain.dir))
    assert (config.retain.max_age.seconds, config.retain.max_size) == (30 * 86400, 2**30)
    assert config.retain.url == options.get("url") and not config.tenants["private"].retain
    assert config.retain.upload_every.seconds == (5 if config.retain.url else 30)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (retain(), "persistence.size is 2048Mi, but the two folders need 3072Mi"),
        (ROOMY | retain(maxSize="1025MiB", url=URL), "the two folders need 3073Mi"),
        (STATELESS | retain(), "set retain.existingClaim or persistence.enabled"),
        (MAY_LOSE | {"mode": "node"} | retain(), "would be deleted with the pod"),
        (STATELESS | retain(url=URL), "or persistence.enabled, or persistence.acceptLoss"),
        (STATELESS | {"mode": "node"} | retain(url=URL), "would wait for the bucket in an emptyDir"),
        (ROOMY | {"mode": "sidecar"} | retain(url=URL), "or persistence.volumeName, or persistence.acceptLoss"),
        ({"mode": "sidecar"} | retain(), "set retain.existingClaim or persistence.volumeName"),
        (
            {"mode": "node", "resources": {"limits": {"memory": "320Mi"}}} | retain(url=URL),
            "is 320Mi, but the budgets need 360Mi",
        ),
        (ROOMY | retain(maxSize=20), "retain.maxSize must be at least 64KiB"),
        (ROOMY | retain(maxSize=None), "missing property 'maxSize'"),
        (ROOMY | retain(maxAge=0), "/retain/maxAge"),
        (ROOMY | retain(maxAge="0d"), "/retain/maxAge"),
        (ROOMY | retain(url="s3://key:secret@logs/retained"), "/retain/url"),
        (ROOMY | retain(url="https://logs.example.com"), "/retain/url"),
        (ROOMY | retain(existingSecret="bucket"), "set retain.url too"),
        (ROOMY | retain(url=URL) | {"env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "x"}]}, "put it in a Secret"),
        (
            MAY_LOSE | retain(url=URL) | {"resources": {"limits": {"memory": "1Gi", "ephemeral-storage": "1Gi"}}},
            "ephemeral-storage must be more than retain.maxSize",
        ),
        (
            ROOMY | retain(url=URL) | {"networkPolicy": {"enabled": True, "egress": [TO_NEXT_HOP]}},
            "networkPolicy.bucketEgress",
        ),
    ],
)
def test_rendering_fails_saying_why(values, why):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0 and why in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        (retain(maxAge="1d", maxSize="512MiB"), False),
        (retain(url=URL), True),
        (retain(existingClaim="ours"), True),
        (retain(enabled=False), True),
    ],
)
def test_pods_are_replaced_only_for_what_cannot_be_reloaded_and_claims_never(change, restarts):
    before, after = (one(render(ROOMY | values), "StatefulSet")["spec"] for values in (retain(), change))
    assert (before["template"] != after["template"]) == restarts
    assert before["volumeClaimTemplates"] == after["volumeClaimTemplates"]


def test_a_bucket_gets_a_compactor_with_the_servers_access():
    files = [{"name": "authority", "configMap": {"name": "ours"}}, {"name": "disk", "hostPath": {"path": "/data"}}]
    values = scenario("retain") | {"serviceAccountName": "logs", "secretMounts": ["tls"], "extraVolumes": files}
    values["extraVolumeMounts"] = [{"name": each["name"], "mountPath": f"/{each['name']}"} for each in files]
    values["env"] = [{"name": "AWS_CA_BUNDLE", "value": "/authority/ca.pem"}]
    objects = render(values)
    job, pod = container(objects, "compact"), pod_template(objects, "compact")
    assert job["image"] == container(objects)["image"] + "-archive"
    assert job["command"] + job["args"] == ["sidecar", "compact", f"--dir={URL}"]
    assert (job["env"], job["envFrom"]) == (values["env"], container(objects)["envFrom"])
    assert [each["mountPath"] for each in job["volumeMounts"]] == ["/tmp", "/etc/sidecar-secrets/tls", "/authority"]
    assert [each["name"] for each in pod["spec"]["volumes"]] == [each["name"] for each in job["volumeMounts"]]
    assert pod["spec"]["serviceAccountName"] == "logs"
    assert (
        not one(objects, "StatefulSet")["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    )


@pytest.mark.parametrize("options", [{}, {"url": URL, "compact": {"enabled": False}}, {"url": URL, "enabled": False}])
def test_there_is_no_compactor_without_a_bucket_or_when_it_is_off(options):
    assert "CronJob" not in [item["kind"] for item in render(ROOMY | retain(**options))]


def test_the_buckets_secret_joins_the_users_own():
    own = {"configMapRef": {"name": "region"}}
    objects = render(scenario("retain") | {"envFrom": [own]})
    assert container(objects)["envFrom"] == [own, {"secretRef": {"name": "bucket"}}]


@pytest.mark.parametrize(
    ("egress", "url", "expected"),
    [([TO_NEXT_HOP], URL, [TO_NEXT_HOP, TO_BUCKET]), ([TO_NEXT_HOP], "", [TO_NEXT_HOP]), ([], URL, None)],
)
def test_limited_egress_lets_the_bucket_through(egress, url, expected):
    policy = {"networkPolicy": {"enabled": True, "egress": egress, "bucketEgress": [TO_BUCKET]}}
    assert one(render(ROOMY | retain(url=url) | policy), "NetworkPolicy")["spec"].get("egress") == expected


@pytest.mark.parametrize("name", ["gateway", "node", "stateless"])
def test_nothing_changes_while_it_is_off(name):
    values = scenario(name)
    off = retain(enabled=False, url=URL, existingClaim="ours", existingSecret="bucket")
    assert pod_template(render(values)) == pod_template(render(values | off))
    assert "retain" not in str(one(render(values | off | {"dashboard": {"enabled": False}}), "ConfigMap"))
