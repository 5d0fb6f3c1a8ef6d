"""The values in the manual render, and what they render is a valid configuration."""

import trustme
import yaml

from tests.deploy.charts import application, container, one, render
from tests.manual.pages import ROOT, blocks

PAGE = "docs/guides/kubernetes.md"


def example(word):
    (block,) = (block for block in blocks(PAGE, "yaml") if word in block)
    return block


def test_the_first_install_is_a_dry_run(pod):
    values = yaml.safe_load(example("overlay: fluent-bit"))
    assert values["tenants"] == {"default": {"rules": [{"type": "condense", "dry_run": True}]}}
    job = pod(render(values, release="dedup-sidecar"), name="check", secrets={"dedup-sidecar-env": {}})
    assert "tenants: 1, rules: 1" in job.run().stdout


def test_a_gateway(pod):
    objects = render(yaml.safe_load(example("serviceMonitor")), release="dedup-sidecar")
    assert {("StatefulSet", "dedup-sidecar"), ("Service", "dedup-sidecar")} <= {
        (item["kind"], item["metadata"]["name"]) for item in objects
    }
    assert "tenants: 2, rules: 2" in pod(objects).run("sidecar", "check").stdout


def test_letting_another_namespace_in():
    (senders, _) = one(render(yaml.safe_load(example("networkPolicy:"))), "NetworkPolicy")["spec"]["ingress"]
    assert senders["from"] == [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shippers"}}}]


def test_teams(pod):
    assert "tenants: 1, rules: 1" in pod(render(yaml.safe_load(example("teams:")))).run("sidecar", "check").stdout


def test_secrets(pod):
    issued = trustme.CA().issue_cert("dedup-sidecar")
    tls = {"tls.crt": issued.cert_chain_pems[0].bytes().decode(), "tls.key": issued.private_key_pem.bytes().decode()}
    objects = render(yaml.safe_load(example("secretMounts")))
    checked = pod(objects, secrets={"sidecar-tls": tls, "tokens": {"shop": "t"}}).run("sidecar", "check")
    assert checked.returncode == 0, checked.stderr


def test_retaining():
    objects = render(yaml.safe_load(example("maxSize: 10GiB")))
    assert "/var/lib/sidecar/retained" in one(objects, "ConfigMap")["data"]["chart-server.yaml"]


def test_each_of_an_applications_pods_has_a_claim_whose_files_stay_private(pod, tmp_path):
    parent = application(tmp_path)
    (parent / "templates/job.yaml").write_text((ROOT / "examples/statefulset.tpl").read_text())
    objects = render(yaml.safe_load(example("mode: sidecar")), chart=parent)
    spec = one(objects, "StatefulSet")["spec"]
    assert [claim["metadata"]["name"] for claim in spec["volumeClaimTemplates"]] == ["data"]
    assert spec["template"]["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
    assert "tenants: 1, rules: 1" in pod(objects).run("sidecar", "check").stdout


def test_the_archive_job():
    security = container(render(yaml.safe_load(example("shards"))), "archive")["securityContext"]
    assert (security["runAsUser"], security["readOnlyRootFilesystem"]) == (1000, True)
