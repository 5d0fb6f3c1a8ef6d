"""Rendering charts with the real Helm."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import require

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/dedup-sidecar"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
SCENARIOS = sorted(path.name.removesuffix("-values.yaml") for path in (CHART / "ci").iterdir())


def scenario(name):
    return yaml.safe_load((CHART / f"ci/{name}-values.yaml").read_text())


def official_chart(name):
    """The folder of a shipper's own chart."""
    variable = name.upper().replace("-", "_") + "_CHART"
    return os.environ.get(variable) or pytest.skip(f"{variable} does not name a copy of the official {name} chart")


def helm(*arguments, values=None):
    """`values` are laid over any files among the arguments."""
    command = [require("helm"), *map(str, arguments), *(["-f", "-"] if values is not None else [])]
    return subprocess.run(command, input=json.dumps(values, ensure_ascii=False), capture_output=True, text=True)


def render(values, *arguments, chart=CHART, release="logs"):
    done = helm("template", release, chart, "--namespace", "logging", *arguments, values=values)
    assert done.returncode == 0, done.stderr
    return [item for item in yaml.load_all(done.stdout, _LOADER) if item]


def application(folder):
    """A parent chart, with ours as its dependency."""
    parent = shutil.copytree(Path(__file__).parent / "application", folder / "application")
    shutil.copytree(CHART, parent / "charts/dedup-sidecar")
    return parent


def installable(values, folder):
    """The chart and values that give pods: a sidecar has none without a parent."""
    return (application(folder), {"dedup-sidecar": values}) if values.get("mode") == "sidecar" else (CHART, values)


def overlay_alone(name):
    """An overlay's containers and volumes as a pod, which needs no official chart."""
    overlay = yaml.safe_load((ROOT / f"helm/overlays/{name}.yaml").read_text())
    spec = {"containers": [], "initContainers": overlay["initContainers"], "volumes": overlay["extraVolumes"]}
    spec["terminationGracePeriodSeconds"] = overlay["terminationGracePeriodSeconds"]
    template = {"metadata": {"labels": overlay["podLabels"]}, "spec": spec}
    return [{"kind": "DaemonSet", "metadata": {"name": name}, "spec": {"template": template}}]


def for_overlay(name, **values):
    """The release that an overlay takes its configuration from."""
    return render({"mode": "none", "overlay": name} | values, release="dedup-sidecar")


def named(objects, kind, suffix):
    return one([item for item in objects if item["metadata"]["name"].endswith(suffix)], kind)


def one(objects, *kinds):
    (found,) = (item for item in objects if item["kind"] in kinds)
    return found


def pod_template(objects, name=""):
    """The servers' or the archive job's, unless `name` is that of a pod that runs beside the servers."""
    beside = ("-compact", "-web", "-check", "-erase")
    if f"-{name}" in beside:
        objects = [item for item in objects if item["metadata"]["name"].endswith(f"-{name}")]
    else:
        objects = [item for item in objects if not item["metadata"]["name"].endswith(beside)]
    spec = one(objects, "StatefulSet", "Deployment", "DaemonSet", "Job", "CronJob")["spec"]
    return spec.get("jobTemplate", {"spec": spec})["spec"]["template"]


def container(objects, name="dedup-sidecar"):
    spec = pod_template(objects, name)["spec"]
    return next(each for each in [*spec["containers"], *spec.get("initContainers", [])] if each["name"] == name)
