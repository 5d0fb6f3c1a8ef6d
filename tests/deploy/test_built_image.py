"""Builds the image with buildah, and runs the chart's rendered containers in it with bubblewrap.

A first build takes minutes, so this runs only with BUILD_IMAGE=1, as root. It pulls nothing: `buildah pull` the two
base images first, or run tests/deploy/stand-in-bases.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from tests.deploy.charts import ROOT, container, render, scenario
from tests.deploy.pod import Pod
from tests.deploy.test_pods import ORDERS, SHOP, recall, rendered, send
from tests.support.programs import eventually, require

pytestmark = [
    pytest.mark.skipif(not os.environ.get("BUILD_IMAGE"), reason="a build takes minutes; set BUILD_IMAGE=1 to run it"),
    pytest.mark.timeout(3600),
]
BUD = "bud --layers --isolation chroot --pull-never --ulimit nofile=1024:1024 --ulimit nproc=1024:1024"
NAME = "localhost/dedup-sidecar-test"


def output(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout.strip()


def buildah(*arguments):
    return output(require("buildah"), *arguments)


@pytest.fixture(scope="module")
def built():
    """The images stay, as the next run's cache."""
    output("make", "-C", ROOT, "image", f"IMAGE={NAME}", f"BUILD={require('buildah')} {BUD}")


class ImagePod(Pod):
    """Its containers run in their image's files, with their volumes where the manifest mounts them."""

    def __init__(self, objects, folder, name, secrets):
        self._working = buildah("from", "--pull-never", f"{NAME}:{container(objects, name)['image'].split(':')[1]}")
        self._root = Path(buildah("mount", self._working))
        self.config = json.loads(buildah("inspect", self._working))["OCIv1"]["config"]
        super().__init__(objects, folder, dict(each.split("=", 1) for each in self.config["Env"]), name, secrets)

    def path(self, text):
        return text

    def _options(self, spec, command, more_variables):
        options = super()._options(spec, command, more_variables)
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        sandbox = [require("bwrap"), "--ro-bind", self._root, "/", "--proc", "/proc", "--dev", "/dev"]
        sandbox += ["--unshare-pid", "--as-pid-1", "--die-with-parent"]
        for mount in spec["volumeMounts"]:
            (self._root / mount["mountPath"].lstrip("/")).mkdir(parents=True, exist_ok=True)
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            sandbox += [kind, self.folder / mount["name"], mount["mountPath"]]
        user = ["setpriv", f"--reuid={options.pop('user')}", f"--regid={options.pop('group')}", "--clear-groups"]
        user += ["--inh-caps=-all", "--no-new-privs", "--pdeathsig=keep"]
        return options | {"args": [*sandbox, *user, *options["args"]]}

    def terminate(self):
        """bubblewrap passes on no signal."""
        (server,) = psutil.Process(self.process.pid).children()
        server.send_signal(signal.SIGTERM)
        return self.process.wait(self.spec["terminationGracePeriodSeconds"])

    def remove(self):
        self.kill()
        buildah("rm", self._working)


@pytest.fixture
def image_pod(built, open_folder):
    pods = []

    def make(objects, name="dedup-sidecar", secrets=None):
        (folder := open_folder / uuid.uuid4().hex).mkdir()
        pods.append(ImagePod(objects, folder, name, secrets))
        return pods[-1]

    yield make
    for each in pods:
        each.remove()


def test_the_server_has_the_rust_kernel_and_two_extras_on_a_read_only_root(image_pod):
    running = image_pod(render({}))
    assert [running.config[key] for key in ("User", "Entrypoint", "Cmd")] == ["65532:65532", ["sidecar"], ["serve"]]
    assert running.run("id", "-u").stdout == "65532\n"
    assert "Read-only file system" in running.run("touch", "/opt/sidecar/file").stderr
    assert "native kernel" in running.run("sidecar", "--version").stdout
    assert running.run("python", "-c", "import boto3, valkey").returncode == 0
    assert "No module named 'pyarrow'" in running.run("python", "-c", "import pyarrow").stderr


@pytest.mark.parametrize("name", ["gateway", "node", "sidecar"])
def test_it_relays_retains_and_recalls(name, image_pod, sink, tmp_path):
    persistence = scenario(name).get("persistence", {}) | {"size": "3Gi"}
    objects = rendered(name, sink, tmp_path, retain={"enabled": True}, persistence=persistence, resources={}, **SHOP)
    running = image_pod(objects, secrets={"collector": {"token": "t0ken"}}).start()
    assert running.probe("livenessProbe") == 200
    send(running, ORDERS)
    assert eventually(lambda: sink.records) == ORDERS[:1]
    assert recall(running) == ORDERS[1:]
    assert running.pre_stop().returncode == 0 and running.terminate() == 0
    assert recall(running.start()) == ORDERS[1:]


def test_it_retains_in_a_bucket(image_pod, sink, s3, tmp_path):
    objects = rendered("retain", sink, tmp_path, persistence={"enabled": False, "acceptLoss": True}, **SHOP)
    first, second = (image_pod(objects, secrets={"bucket": s3.env}).start() for _ in range(2))
    send(first, ORDERS)
    assert first.pre_stop().returncode == 0 and first.terminate() == 0
    assert recall(second) == ORDERS[1:]


def test_the_archive_job_runs_in_the_image_that_the_chart_names(image_pod):
    values = scenario("archive")
    values["archive"]["shards"] = 1
    job = image_pod(render(values), name="archive")
    line = '{"time": "2020-01-01T00:00:00Z"}\n'
    (file := job.folder / "data/day/a.jsonl").parent.mkdir()
    file.write_text(line * 3)
    for path in file, *file.parents[:2]:
        os.chown(path, 65532, 65532)
    done = job.run(JOB_COMPLETION_INDEX="0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [each.read_text() for each in file.parent.glob("*.jsonl")] == [line]


@pytest.mark.parametrize(
    ("file", "comment", "crates"), [("sidecar/errors.py", "#", []), ("native/src/lib.rs", "//", ["sidecar-kernel"])]
)
def test_a_change_to_the_source_rebuilds_no_dependency(file, comment, crates, built, tmp_path):
    for name in "sidecar", "requirements", "native":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("target", "fuzz"))
    for name in "Dockerfile", ".dockerignore", "LICENSE", "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    with (tmp_path / file).open("a") as source:
        source.write(f"{comment} {uuid.uuid4()}\n")
    log = buildah(*BUD.split(), "--target", "archive", "--tag", f"{NAME}:changed", tmp_path)
    buildah("rmi", f"{NAME}:changed")
    assert re.findall(r"Compiling (\S+)", log) == crates
    installed = re.findall(r"Successfully installed (.*)-", log)
    assert installed == ([] if crates else ["dedup-sidecar"])
