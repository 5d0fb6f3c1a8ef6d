"""Helm against a real API server, on loopback. There is no kubelet and no controller, so no pod ever runs."""

import http.client
import json
import secrets
import ssl
import subprocess

import pytest
import trustme

from tests.deploy.charts import (
    CHART,
    ROOT,
    SCENARIOS,
    helm,
    installable,
    official_chart,
    pod_template,
    render,
    scenario,
)
from tests.support.programs import eventually, free_port, listening, require

MONITORING = "monitoring.coreos.com"


class Cluster:
    def __init__(self, folder):
        self.port, self._token, self.kubeconfig = free_port(), secrets.token_hex(), folder / "kubeconfig"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.private_key_pem.write_to_path(folder / "accounts.pem")
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        (folder / "tokens.csv").write_text(f"{self._token},test,test,system:masters\n")
        place = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(folder / "ca.pem")}
        config = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, path, body=None, method=None):
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=60)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def create(self, path, body):
        status, text = self.call(path, body)
        assert status == 201, text

    def namespace(self, name, level):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def claim(self, namespace, name, size):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
        self.create(
            f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", {"metadata": {"name": name}, "spec": spec}
        )

    def helm(self, namespace, *arguments, values=None):
        done = helm(*arguments, "--kubeconfig", self.kubeconfig, "--namespace", namespace, values=values)
        assert done.returncode == 0 and "PodSecurity" not in done.stderr, done.stderr
        return done.stdout

    def try_pod(self, namespace, objects, name=""):
        """Enforcement is on pods alone, so make one as its controller would."""
        template = pod_template(objects, name)
        for claim in (claim for item in objects for claim in item.get("spec", {}).get("volumeClaimTemplates", [])):
            name = claim["metadata"]["name"]
            template["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
        template["metadata"]["name"] = "trial"
        return self.call(f"/api/v1/namespaces/{namespace}/pods?dryRun=All&fieldValidation=Strict", template)

    def define(self, kind):
        """One of the Prometheus Operator's kinds, with no schema."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {"group": MONITORING, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        definition = {"metadata": {"name": f"{plural}.{MONITORING}"}, "spec": spec}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: plural in self.call(f"/apis/{MONITORING}/v1")[1])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    started, client, peer = Cluster(folder), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    etcd = [require("etcd"), "--data-dir=etcd", f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    api = [require("kube-apiserver"), f"--etcd-servers={client}", f"--secure-port={started.port}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--tls-cert-file=server.pem", "--tls-private-key-file=server.pem", "--token-auth-file=tokens.csv"]
    api += ["--service-account-key-file=accounts.pem", "--service-account-signing-key-file=accounts.pem"]
    api += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24", "--authorization-mode=RBAC"]
    api += ["--disable-admission-plugins=ServiceAccount"]  # no controller makes the default account
    with (folder / "log").open("w") as log:
        processes = [subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) for command in (etcd, api)]

    def ready():
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-3000:]
        return listening(started.port) and started.call("/readyz")[0] == 200

    try:
        eventually(ready, 180)
        for kind in ("ServiceMonitor", "PodMonitor", "PrometheusRule"):
            started.define(kind)
        yield started
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("name", SCENARIOS)
def test_install_upgrade_and_uninstall(name, cluster, tmp_path):
    cluster.namespace(name, "privileged" if name == "node" else "restricted")
    chart, values = installable(scenario(name), tmp_path)
    notes = cluster.helm(name, "install", "logs", chart, "--render-subchart-notes", "--no-hooks", values=values)
    words = {"sidecar": "parent chart", "archive": "create job", "overlay": "expects the release dedup-sidecar"}
    assert words.get(name, f"logs-dedup-sidecar.{name}.svc") in notes
    for which in ("web", "check") if name == "overlay" else ("",):
        status, text = cluster.try_pod(name, render(values, chart=chart), which)
        assert status == 201, text

    changed = values.get("dedup-sidecar", values)
    changed["tenants"] = {"new-team": {"rules": [{"type": "deduplicate"}]}}
    changed.setdefault("archive", {})["schedule"] = "1 2 3 4 5"
    if name != "sidecar":  # a Job's pod cannot change
        changed["image"] = {"tag": "next"}
    cluster.helm(name, "upgrade", "logs", chart, "--no-hooks", values=values)
    ours = "?labelSelector=app.kubernetes.io/name=dedup-sidecar"
    kind = "/apis/batch/v1/namespaces/{}/cronjobs" if name == "archive" else "/api/v1/namespaces/{}/configmaps"
    assert ("1 2 3 4 5" if name == "archive" else "new-team") in cluster.call(kind.format(name) + ours)[1]

    cluster.helm(name, "uninstall", "logs")
    assert json.loads(cluster.call(kind.format(name) + ours)[1])["items"] == []


def test_an_upgrade_keeps_the_admin_token_and_the_pods_while_teams_change(cluster):
    cluster.namespace("teams", "restricted")
    values = {"teams": {"existingConfigMaps": ["absent", {"name": "bank", "tenants": ["bank", "0123"]}]}}

    def installed():
        assert "sidecar pause" in cluster.helm("teams", "upgrade", "--install", "logs", CHART, values=values)
        secret = cluster.call("/api/v1/namespaces/teams/secrets/logs-dedup-sidecar-admin-token")[1]
        workload = cluster.call("/apis/apps/v1/namespaces/teams/statefulsets/logs-dedup-sidecar")[1]
        return json.loads(secret)["data"]["token"], json.loads(workload)["metadata"]["generation"]

    before = installed()
    values["teams"]["files"] = {"no": (text := "# {{ x }} <no value>\r\nrules: []\n---\n")}
    assert installed() == before
    files = json.loads(cluster.call("/api/v1/namespaces/teams/configmaps/logs-dedup-sidecar-team-files")[1])
    assert files["data"] == {"no.yaml": text}
    status, answer = cluster.try_pod("teams", render(values))
    assert status == 201, answer


def test_restricted_refuses_a_host_volume_and_takes_the_node_mode_without_one(cluster):
    cluster.namespace("strict", "restricted")
    status, text = cluster.try_pod("strict", render(scenario("node")))
    assert status == 403 and "hostPath" in text
    values = scenario("node") | {"persistence": {"enabled": False}}
    assert cluster.try_pod("strict", render(values))[0] == 201
    assert "There is no state folder" in cluster.helm("strict", "install", "logs", CHART, values=values)


def test_retain_is_added_to_a_running_gateway_only_where_there_is_room(cluster):
    cluster.namespace("growing", "restricted")

    def upgrade(persistence, **retain):
        values = {"persistence": persistence, "retain": {"enabled": True, **retain}}
        return cluster.helm("growing", "upgrade", "logs", CHART, values=values)

    assert "recall" not in cluster.helm("growing", "install", "logs", CHART)
    cluster.claim("growing", "state-logs-dedup-sidecar-0", "20Gi")
    cluster.claim("growing", "state-logs-dedup-sidecar-1", "2Gi")
    cluster.claim("growing", "shared", "10Gi")
    with pytest.raises(AssertionError, match=r"persistence\.size cannot change from 2Gi"):
        upgrade({"size": "20Gi"})
    assert "retained" not in cluster.call("/api/v1/namespaces/growing/configmaps/logs-dedup-sidecar")[1]
    with pytest.raises(AssertionError, match="the claim shared has 10240Mi"):
        upgrade({}, existingClaim="shared", maxSize="11GiB")
    assert "sidecar recall" in upgrade({}, existingClaim="shared", maxSize="9GiB")
    assert "ask each one" in upgrade({"maxSize": "512MiB"})

    assert cluster.call("/apis/apps/v1/namespaces/growing/statefulsets/logs-dedup-sidecar", method="DELETE")[0] == 200
    with pytest.raises(AssertionError, match="the claim state-logs-dedup-sidecar-1 has 2048Mi"):
        upgrade({"size": "20Gi"})
    values = {"replicaCount": 1, "persistence": {"size": "19.3Gi"}, "retain": {"enabled": True}}
    for _ in range(2):  # the second time, the cluster spells that size in its own way
        assert "sidecar recall" in cluster.helm("growing", "upgrade", "logs", CHART, values=values)


def test_the_notes_say_what_a_bucket_with_no_volume_risks(cluster):
    cluster.namespace("bucket", "restricted")
    values = scenario("retain") | {"persistence": {"enabled": False, "acceptLoss": True}}
    notes = cluster.helm("bucket", "install", "logs", CHART, values=values)
    assert "lost if the node fails" in notes and "no credentials" not in notes
    del values["retain"]["existingSecret"]
    assert "no credentials" in cluster.helm("bucket", "upgrade", "logs", CHART, values=values)


@pytest.mark.parametrize("name", ["fluent-bit", "vector", "opentelemetry-collector"])
def test_an_overlay_installs_and_its_pod_is_accepted(name, cluster):
    chart, overlay = official_chart(name), ROOT / f"helm/overlays/{name}.yaml"
    cluster.namespace(name, "privileged")
    assert "DEPRECATION" not in cluster.helm(name, "install", name, chart, "-f", overlay)
    status, text = cluster.try_pod(name, render({}, "-f", overlay, chart=chart))
    assert status == 201, text
