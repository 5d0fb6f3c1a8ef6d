"""The values in the manual render, and what they render is a valid configuration."""

import pytest
import trustme
import yaml

from tests.deploy.charts import application, container, one, render
from tests.manual.pages import blocks
from tests.support.server import sidecar

PAGE = "docs/guides/kubernetes.md"


def example(word):
    (block,) = (block for block in blocks(PAGE, "yaml") if word in block)
    return block


def test_the_first_install(pod, tmp_path):
    tenants = example("shop-*")
    (tmp_path / "tenants.yaml").write_text(tenants)
    assert sidecar("check", "--rules-only", "-c", tmp_path / "tenants.yaml").returncode == 0
    objects = render(yaml.safe_load(example("serviceMonitor")) | yaml.safe_load(tenants), release="dedup-sidecar")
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


@pytest.mark.parametrize("word", ["maxSize: 10GiB", "s3://"])
def test_retaining(word):
    objects = render(yaml.safe_load(example(word)))
    assert "/var/lib/sidecar/retained" in one(objects, "ConfigMap")["data"]["chart-server.yaml"]


def test_the_named_templates_are_used_as_the_test_application_does(pod, tmp_path):
    parent = application(tmp_path)
    job = (parent / "templates/job.yaml").read_text()
    assert [line for line in example(".Subcharts").splitlines() if "{{" in line and line not in job] == []
    objects = render(yaml.safe_load(example("mode: sidecar")), chart=parent)
    assert "tenants: 1, rules: 1" in pod(objects).run("sidecar", "check").stdout


def test_the_archive_job():
    security = container(render(yaml.safe_load(example("shards"))), "archive")["securityContext"]
    assert (security["runAsUser"], security["readOnlyRootFilesystem"]) == (1000, True)
