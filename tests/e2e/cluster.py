"""The pods around the product: a log store, a bucket, and an application that writes numbered lines."""

import contextlib
import json
import re
import time

from tests.e2e.images import TOOLS, Failure, run

LOGGING, SHOP = "dedup-sidecar-e2e", "dedup-sidecar-e2e-shop"
BUCKET_VARIABLES = {
    "AWS_ENDPOINT_URL": "http://bucket:9000",
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
STORE = "exec /fluent-bit/bin/fluent-bit -i forward -o file -p path=/data -p file=lines -p format=plain -m '*'"
BUCKET = (
    "mkdir /data/logs && HOME=/tmp exec rclone serve s3 /data --addr :9000 --auth-key test-key-id,test-secret-key"
    " --config ''"
)
WRITER = """
n=0
until [ -e /data/stop ]; do
    for _ in 1 2 3; do n=$((n + 1)); echo "order $n was paid"; done
    sleep 1
done
echo $n > /data/last
exec sleep inf
"""
PATIENCE_SECONDS = 600  # a node under emulation is tens of times slower than a real one


def numbers(text):
    return {int(number) for number in re.findall(r'"log": ?"order (\d+) was paid"', text)}


def wait_for(what, condition, seconds=PATIENCE_SECONDS):
    """A command that fails counts as not yet, since pods come and go."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
            cause = ""
        except Failure as error:
            cause = f": {error}"
        if time.monotonic() > deadline:
            raise Failure(f"waited in vain for {what}{cause}")
        time.sleep(4)


class Cluster:
    def __init__(self, kubeconfig):
        self._kubeconfig = kubeconfig

    def kubectl(self, *arguments, namespace=LOGGING, input=None):
        return run("kubectl", "--kubeconfig", self._kubeconfig, "--namespace", namespace, *arguments, input=input)

    def helm(self, *arguments, values=None):
        options = ["--kubeconfig", self._kubeconfig, "--namespace", LOGGING, "--timeout", f"{PATIENCE_SECONDS}s"]
        return run("helm", *arguments, *options, *(["-f", "-"] if values else []), input=json.dumps(values))

    def rolled_out(self, workload):
        self.kubectl("rollout", "status", workload, f"--timeout={PATIENCE_SECONDS}s")

    def start_pod(self, name, script, namespace=LOGGING, volume=None, node=None):
        container = {"name": name, "image": TOOLS, "command": ["sh", "-c", script]}
        container["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
        spec = {"containers": [container], "volumes": [{"name": "data"} | (volume or {"emptyDir": {}})]}
        spec |= {"terminationGracePeriodSeconds": 1, "nodeName": node}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}
        wait_for(f"the pod {name}", lambda: self.kubectl("apply", "-f-", namespace=namespace, input=json.dumps(pod)))

    def set_up(self):
        """The namespaces must be new, so that `tear_down` deletes nobody else's."""
        for namespace in LOGGING, SHOP:
            self.kubectl("create", "namespace", namespace)
        variables = (f"--from-literal={name}={value}" for name, value in BUCKET_VARIABLES.items())
        self.kubectl("create", "secret", "generic", "dedup-sidecar-env", *variables)
        for name, script, port in ("store", STORE, 24224), ("bucket", BUCKET, 9000):
            self.start_pod(name, script)
            self.kubectl("create", "service", "clusterip", name, f"--tcp={port}")
        self.start_pod("writer", WRITER, SHOP)

    def tear_down(self):
        self.kubectl("delete", "namespace", LOGGING, SHOP, "--wait=false")

    def describe(self):
        """What helps to find the cause of a failure."""
        texts = []
        logs = ["logs", "--selector=app.kubernetes.io/instance", "--all-containers", "--prefix", "--tail=200"]
        for command in ["describe", "pods"], [*logs, "--ignore-errors"]:
            with contextlib.suppress(Failure):
                texts.append(self.kubectl(*command))
        return "\n".join(texts)

    def written(self):
        """The number of the writer's latest line."""
        return int(self.kubectl("logs", "writer", "--tail=1", namespace=SHOP).split()[1])

    def stop_writer(self):
        """Returns the number of its last line."""
        self.kubectl("exec", "writer", "--", "touch", "/data/stop", namespace=SHOP)
        return int(
            wait_for("the writer", lambda: self.kubectl("exec", "writer", "--", "cat", "/data/last", namespace=SHOP))
        )

    def delivered(self):
        return numbers(self.kubectl("exec", "store", "--", "cat", "/data/lines"))
