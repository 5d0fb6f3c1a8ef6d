"""The steps of docs/guides/kubernetes.md, with its values and the Fluent Bit overlay, and what must hold after each."""

import copy
import json
import re

import yaml

from tests.e2e.cluster import SHOP, numbers, wait_for
from tests.e2e.images import REPOSITORY, ROOT, SERVER, Failure
from tests.manual.pages import blocks

SERVERS = "--address=dedup-sidecar-servers:9464"
SHIPPER = "daemonset/fluent-bit"
TO_THE_STORE = """\
[OUTPUT]
    Name forward
    Match deduped.kube.*
    Host store
    Require_ack_response On
    Retry_Limit no_limits
"""


def replaced(pattern, new, text):
    changed, count = re.subn(pattern, new, text)
    assert count, pattern
    return changed


def our_values():
    """The guide's, without those for the Prometheus Operator."""
    values = yaml.safe_load(blocks("docs/guides/kubernetes.md", "yaml")[0])
    del values["podMonitor"], values["prometheusRule"]
    values["retain"]["compact"] = {"schedule": "0 0 29 2 *"}  # a step starts the job, and must not find it running
    return values | {"image": {"repository": REPOSITORY}}


def overlay_values():
    """A user's copy: it has our images and our output, and no input from a journal."""
    values = yaml.safe_load((ROOT / "helm/overlays/fluent-bit.yaml").read_text())
    config = values["config"]
    config["inputs"] = replaced(r"\[INPUT\]\s+Name systemd\n(.+\n)+", "", config["inputs"])
    config["outputs"] = replaced(r"(?s)# Put your own outputs.*", TO_THE_STORE, config["outputs"])
    for container in values["initContainers"]:
        container["image"] = SERVER
    patient = {"timeoutSeconds": 30, "failureThreshold": 30}
    return values | {"image": {"repository": REPOSITORY, "tag": "tools"}, "livenessProbe": patient}


class Steps:
    def __init__(self, cluster, fluent_bit_chart):
        self.cluster, self._fluent_bit_chart = cluster, fluent_bit_chart
        self.values, self.overlay = our_values(), overlay_values()
        self.recalled = set()

    def in_order(self):
        return [
            self.install_in_a_dry_run,
            self.read_the_forecast,
            self.go_live,
            self.delete_the_pod,
            self.upgrade_the_shipper,
            self.try_a_bad_upgrade,
            self.force_the_bad_upgrade,
            self.roll_back,
            self.pause,
            self.compact_and_recall,
            self.remove_the_sidecar,
            self.account_for_every_line,
            self.erase_and_uninstall,
        ]

    def _upgrade(self, values, *options):
        chart = ROOT / "helm/dedup-sidecar"
        self.cluster.helm("upgrade", "--install", "dedup-sidecar", chart, *options, values=values)

    def _upgrade_shipper(self):
        self.cluster.helm("upgrade", "--install", "fluent-bit", self._fluent_bit_chart, values=self.overlay)
        self.cluster.rolled_out(SHIPPER)

    def _shipper_pods(self, field="metadata.name"):
        selector = "--selector=app.kubernetes.io/name=fluent-bit"
        return self.cluster.kubectl("get", "pods", selector, f"--output=jsonpath={{.items[*].{field}}}").split()

    def _sidecar(self, *arguments):
        return self.cluster.kubectl("exec", SHIPPER, "-c", "dedup-sidecar", "--", "sidecar", *arguments)

    def _metric(self, name):
        """The sum over the servers, and over the series whose name and labels match."""
        total = 0
        for address in self._shipper_pods("status.podIP"):
            fetch = ["busybox", "wget", "-qO-", f"http://{address}:9464/metrics"]
            text = self.cluster.kubectl("exec", "store", "--", *fetch)
            total += sum(map(float, re.findall(rf"(?m)^sidecar_{name}\S* (\S+)$", text)))
        return total

    def _wait_until_it_drops(self):
        name = "retained_records_total"
        before = wait_for("the metrics", lambda: [self._metric(name)])[0]
        wait_for("lines to be dropped", lambda: self._metric(name) > before + 20)

    def _wait_until_all_pass(self):
        start = self.cluster.written()

        def has_a_whole_run():
            delivered = self.cluster.delivered()
            return any(delivered >= set(range(first, first + 30)) for first in delivered if first > start)

        wait_for("30 lines in a row to be delivered", has_a_whole_run)

    def _replace_the_pod(self):
        self.cluster.kubectl("delete", "pods", *self._shipper_pods())
        self.cluster.rolled_out(SHIPPER)

    def _recall(self):
        """Through the web page's API."""
        self.cluster.rolled_out("deployment/dedup-sidecar-web")
        search = f"sidecar recall --url http://dedup-sidecar-web:8080 --tenant {SHOP} --since 1d"
        script = f"SIDECAR_READ_TOKEN=$SIDECAR_ADMIN_TOKEN {search}"
        return numbers(self.cluster.kubectl("exec", SHIPPER, "-c", "dedup-sidecar", "--", "sh", "-c", script))

    def _bad_values(self):
        values = copy.deepcopy(self.values)
        values["tenants"]["default"]["rules"][0]["dry_rnu"] = True
        return values

    def install_in_a_dry_run(self):
        self._upgrade(self.values)
        self._upgrade_shipper()
        so_far = set(range(1, self.cluster.written() + 1))
        wait_for("every line so far", lambda: self.cluster.delivered() >= so_far)

    def read_the_forecast(self):
        report = wait_for("the report", lambda: self._sidecar("report", SERVERS))
        assert SHOP in report and "would save" in report, report

    def go_live(self):
        pods = self._shipper_pods()
        del self.values["tenants"]["default"]["rules"][0]["dry_run"]
        self._upgrade(self.values)
        self._wait_until_it_drops()
        assert self._shipper_pods() == pods

    def delete_the_pod(self):
        self._replace_the_pod()
        self._wait_until_it_drops()

    def upgrade_the_shipper(self):
        pods = self._shipper_pods()
        self.overlay["podAnnotations"] = {"upgraded": "true"}
        self._upgrade_shipper()
        assert self._shipper_pods() != pods
        self._wait_until_it_drops()

    def try_a_bad_upgrade(self):
        try:
            self._upgrade(self._bad_values())
        except Failure as error:
            assert "dry_rnu" in str(error), error
        else:
            raise Failure("Helm took rules with a typo")
        assert "dry_rnu" not in self.cluster.kubectl("get", "configmap", "dedup-sidecar", "--output=json")

    def force_the_bad_upgrade(self):
        self._upgrade(self._bad_values(), "--no-hooks")
        self._replace_the_pod()
        self._wait_until_it_drops()  # by the last good rules
        assert self._metric("config_ok") == 0

    def roll_back(self):
        self.cluster.helm("rollback", "dedup-sidecar", 2)
        wait_for("the good rules", lambda: self._metric("config_ok") == len(self._shipper_pods()))
        self._wait_until_it_drops()

    def pause(self):
        self._sidecar("pause", SHOP, SERVERS)
        self._wait_until_all_pass()
        self._sidecar("resume", SHOP, SERVERS)
        self._wait_until_it_drops()
        self.values["paused"] = True
        self._upgrade(self.values)
        self._wait_until_all_pass()

    def compact_and_recall(self):
        """The CronJob's own job, but for the hour that has not ended too."""
        job = json.loads(
            self.cluster.kubectl(
                "create", "job", "compact", "--from=cronjob/dedup-sidecar-compact", "--dry-run=client", "-o=json"
            )
        )
        job["spec"]["template"]["spec"]["containers"][0]["args"].append("--all")
        self.cluster.kubectl("create", "-f-", input=json.dumps(job))
        ended = wait_for(
            "the job", lambda: self.cluster.kubectl("get", "job/compact", "-o=jsonpath={.status.conditions[0].type}")
        )
        assert "Fail" not in ended, self.cluster.kubectl("logs", "job/compact")
        assert ".parquet" in self.cluster.kubectl("exec", "bucket", "--", "ls", "-R", "/data/logs")
        self.recalled = self._recall()

    def remove_the_sidecar(self):
        config = self.overlay["config"]
        config["outputs"] = replaced(r"\[OUTPUT\]\n( .*\n)* +Port 24225\n( .*\n)*", "", config["outputs"])
        config["outputs"] = replaced("Match deduped.kube", "Match *kube", config["outputs"])
        self._upgrade_shipper()
        wait_for("the sidecar to deliver what it has", lambda: self._metric("queue_depth") == 0)
        del self.overlay["initContainers"]
        self._upgrade_shipper()
        self._wait_until_all_pass()

    def account_for_every_line(self):
        written = set(range(1, self.cluster.stop_writer() + 1))
        try:
            wait_for("every line", lambda: self.cluster.delivered() | self.recalled >= written)
        except Failure:
            raise Failure(
                f"these lines are lost: {sorted(written - self.cluster.delivered() - self.recalled)}"
            ) from None
        delivered = self.cluster.delivered()
        assert written - delivered, "no line was dropped, so the run has shown nothing"
        print(f"{len(written)} lines: {len(delivered)} delivered, {len(written - delivered)} only recalled, none lost")

    def erase_and_uninstall(self):
        def on_the_host():
            return self.cluster.kubectl("exec", "host", "--", "ls", "/data").split()

        node = self.cluster.kubectl("get", "pod/writer", "-o=jsonpath={.spec.nodeName}", namespace=SHOP)
        folder = {"hostPath": {"path": "/var/lib/dedup-sidecar/fluent-bit"}}
        self.cluster.start_pod("host", "exec sleep inf", volume=folder, node=node)
        assert wait_for("the host's folder", on_the_host) == ["retained", "state"]
        self._upgrade(self.values | {"eraseHosts": True})
        self.cluster.rolled_out("daemonset/dedup-sidecar-erase")
        assert on_the_host() == []
        self.cluster.helm("uninstall", "dedup-sidecar", "fluent-bit")
