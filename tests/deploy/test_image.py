"""The Dockerfile, its lock files and the Compose example, without a build. test_built_image.py has the build."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sidecar import __version__
from tests.deploy.charts import CHART, ROOT, container, helm, render, scenario
from tests.support.programs import eventually, require

COMPOSE = ROOT / "examples/compose"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
LOCKED = {
    "server": PROJECT["project"]["dependencies"] + EXTRAS["s3"] + EXTRAS["valkey"] + EXTRAS["web"],
    "archive": EXTRAS["archive"],
    "build": PROJECT["build-system"]["requires"],
}
DIGEST = "sha256:" + "a" * 64


def test_the_builds_last_step_fails_without_the_rust_kernel(image_environment, tmp_path):
    stages = (ROOT / "Dockerfile").read_text().partition(" AS base\n")[2]
    variables = dict(pair.split("=") for pair in re.search(r"(?m)^ENV (.*)", stages)[1].split() if "$" not in pair)
    step = shlex.split(re.findall(r"(?m)^RUN (.*)", stages)[-1])
    for source in (ROOT / "sidecar").rglob("*.py"):
        (target := tmp_path / source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source)
    bare = image_environment | {"PYTHONPATH": f"{tmp_path}:{image_environment['PYTHONPATH']}"}

    def run(environment):
        return subprocess.run(step, env=environment, cwd="/", capture_output=True, text=True)

    assert "python kernel" in run(bare).stdout
    failed = run(bare | variables)
    assert failed.returncode == 1 and "SIDECAR_KERNEL" in failed.stderr


def test_the_build_compiles_the_standard_library(tmp_path):
    (step,) = re.findall(r"(?m)^RUN (python -m compileall .*)", (ROOT / "Dockerfile").read_text())
    variables = {"PATH": str(Path(sys.executable).parent), "PYTHONPYCACHEPREFIX": str(tmp_path)}
    only_json = step.replace('"stdlib"))', '"stdlib") + "/json")')  # the whole takes many seconds
    subprocess.run(only_json, shell=True, env=variables, check=True)
    assert list(tmp_path.rglob("json/tool.*.pyc"))


def test_the_users_state_directory_is_a_volume_that_the_user_owns():
    dockerfile = (ROOT / "Dockerfile").read_text()
    volume = re.search(r"(?m)^VOLUME (.*)", dockerfile)[1]
    assert f"install -d -o 65532 -g 65532 {volume}\nVOLUME" in dockerfile
    assert re.search(r"(?m)^ENV .*XDG_STATE_HOME=(\S+)", dockerfile)[1] == volume


def test_the_build_context_has_what_the_dockerfile_copies():
    kept = [Path(line[1:]) for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    copied = " ".join(re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", (ROOT / "Dockerfile").read_text())).split()
    assert {PROJECT["project"]["readme"], "sidecar", *(f"requirements/{name}.txt" for name in LOCKED)} <= set(copied)
    assert [path for path in copied if not ((ROOT / path).exists() and any(map(Path(path).is_relative_to, kept)))] == []


@pytest.mark.parametrize("name", LOCKED)
def test_a_lock_file_agrees_with_pyproject(name):
    """If it does not, run `make lock`. In the build, pip checks that no indirect dependency is missing."""
    text = (ROOT / f"requirements/{name}.txt").read_text()
    assert "://" not in text
    entries = re.findall(r"(?m)^(\w\S*)==(\S+).*\n((?: .*\n)*)", text)
    assert all("--hash=sha256:" in rest for _, _, rest in entries)
    wanted = {canonicalize_name(each.name): each.specifier for each in map(Requirement, LOCKED[name])}
    pinned = {package for package, _, _ in entries}
    assert wanted.keys() <= pinned
    for package, version, rest in entries:
        if package in wanted:
            assert version in wanted[package], package
        else:
            assert "pyproject.toml" not in rest and pinned & set(rest.split()), f"nothing needs {package}"


def test_the_kernel_has_this_version():
    versions = [tomllib.loads((ROOT / "native/Cargo.toml").read_text())["package"]["version"]]
    for lock in "native/Cargo.lock", "native/fuzz/Cargo.lock":
        packages = tomllib.loads((ROOT / lock).read_text())["package"]
        versions += [package["version"] for package in packages if package["name"] == "sidecar-kernel"]
    assert versions == [__version__] * 3


def test_the_chart_and_the_examples_name_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    files = [*ROOT.glob("helm/overlays/*"), COMPOSE / "compose.yaml", ROOT / "docs/guides/kubernetes.md"]
    tags = {tag for file in files for tag in re.findall(r"dedup-sidecar:(\d[\d.]*)", file.read_text())}
    assert {chart["version"], chart["appVersion"], *tags} == {__version__}


@pytest.mark.parametrize(
    ("server", "own", "expected"),
    [
        ({}, {}, f"ours:{__version__}-archive"),
        ({"tag": "7"}, {}, "ours:7-archive"),
        ({"digest": DIGEST}, {}, f"ours:{__version__}-archive"),
        ({"tag": "7"}, {"repository": "other"}, "other:7-archive"),
        ({"digest": DIGEST}, {"tag": "8"}, "ours:8"),
        ({"tag": "7"}, {"tag": "8", "digest": DIGEST}, f"ours@{DIGEST}"),
    ],
)
def test_the_archive_job_runs_the_archive_image(server, own, expected):
    values = scenario("archive") | {"image": {"repository": "ours"} | server}
    values["archive"]["image"] = own
    assert container(render(values), "archive")["image"] == expected
    notes = helm("install", "logs", CHART, "--dry-run=client", values=values).stdout.partition("\nNOTES:")[2]
    assert expected in notes


def test_compose_accepts_the_example_and_its_mounts_exist():
    command = [require("docker-compose"), "--project-directory", COMPOSE, "config", "--format", "json"]
    services = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)
    assert Path(services["sidecar"]["build"]["context"]) == ROOT.resolve()


def test_the_examples_fluent_bit_and_rules_work_together(serve, spawn, tmp_path):
    program, config = require("fluent-bit"), yaml.safe_load((COMPOSE / "sidecar/config.yaml").read_text())
    ports = {name: options.pop("address").rpartition(":")[2] for name, options in config["listen"].items()}
    server = serve(config | {"state": {"dir": "state"}})
    shipper = (COMPOSE / "fluent-bit.conf").read_text().replace(ports["forward"], str(server.port("forward")))
    (tmp_path / "fluent-bit.conf").write_text(re.sub(r"Host +sidecar", "Host 127.0.0.1", shipper))
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: server.metric("rule_suppressed_records_total", tenant="shop"))
    eventually(lambda: server.metric("rule_absorbed_records_total", tenant="search"))

    health = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]["sidecar"]["healthcheck"]["test"]
    check = [sys.executable, health[2], health[3].replace(ports["admin"], str(server.port("admin")))]
    assert subprocess.run(check, env={}).returncode == 0
