"""Takes the steps of docs/guides/kubernetes.md on a real kubelet, and checks that no line is lost.

Run it as root. buildah must have the Dockerfile's two base images, and FLUENT_BIT_CHART must name the folder of the
official chart. It boots a node in QEMU, unless you give it a cluster.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.e2e import images, node
from tests.e2e.cluster import Cluster
from tests.e2e.steps import Steps


def parse():
    parser = argparse.ArgumentParser(prog="make e2e", description=__doc__)
    parser.add_argument(
        "--use-kubeconfig",
        metavar="LOAD",
        help="use the throwaway cluster in KUBECONFIG; LOAD is the command that gives it an archive of images, "
        "such as 'kind load image-archive'",
    )
    load = parser.parse_args().use_kubeconfig
    programs = ["buildah", "busybox", "fluent-bit", "helm", "kubectl", "rclone", *(() if load else node.PROGRAMS)]
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"these are not on PATH: {', '.join(missing)}")
    for variable in "FLUENT_BIT_CHART", *(["KUBECONFIG"] if load else []):
        if not os.path.exists(os.environ.get(variable, "")):
            parser.error(f"{variable} must name a path that exists")
    if os.geteuid():
        parser.error("buildah needs root to mount the images")
    for base in images.BASES:
        if subprocess.run(["buildah", "inspect", "--type=image", base], capture_output=True).returncode:
            parser.error(f"buildah lacks a base image; run `buildah pull {base}`, or tests/deploy/stand-in-bases")
    return load


def say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


def main(load, folder, stack):
    say("build the images")
    images.save(images.build(), layout := folder / "images")
    stack.callback(shutil.rmtree, layout)
    if load:
        cluster = Cluster(os.environ["KUBECONFIG"])
        images.run("tar", "-C", layout, "-cf", archive := folder / "images.tar", *os.listdir(layout))
        stack.callback(archive.unlink)
        images.run(*shlex.split(load), archive)
    else:
        say("boot the node, which imports them")
        machine = stack.enter_context(node.Node(folder))
        machine.start(layout)
        cluster = Cluster(machine.kubeconfig)
    cluster.set_up()
    for step in Steps(cluster, os.environ["FLUENT_BIT_CHART"]).in_order():
        say(step.__name__.replace("_", " "))
        try:
            step()
        except Exception:
            (folder / "pods.log").write_text(cluster.describe())
            raise
    cluster.tear_down()
    say("passed")


if __name__ == "__main__":
    load = parse()
    folder = Path(tempfile.mkdtemp(prefix="dedup-sidecar-e2e-"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as stack:
            main(load, folder, stack)
    except images.Failure as error:
        sys.exit(f"Error: {error}")
    else:
        shutil.rmtree(folder)
    finally:
        if folder.exists():
            print(f"The logs are in {folder}.", file=sys.stderr)
