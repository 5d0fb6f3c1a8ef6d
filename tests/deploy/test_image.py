"""The Dockerfile and the Compose example, as far as they can be tried with no container engine."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

from tests.deploy.charts import ROOT
from tests.support.programs import eventually, require

COMPOSE = ROOT / "examples/compose"


def test_the_builds_last_step_fails_without_the_rust_kernel(image_environment, tmp_path):
    stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    variables = dict(pair.split("=") for pair in re.search(r"(?m)^ENV (.*)", stage)[1].split() if "$" not in pair)
    step = shlex.split(re.findall(r"(?m)^RUN (.*)", stage)[-1])
    for source in (ROOT / "sidecar").rglob("*.py"):
        (target := tmp_path / source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source)
    bare = image_environment | {"PYTHONPATH": f"{tmp_path}:{image_environment['PYTHONPATH']}"}

    def run(environment):
        return subprocess.run(step, env=environment, cwd="/", capture_output=True, text=True)

    assert "python kernel" in run(bare).stdout
    failed = run(bare | variables)
    assert failed.returncode == 1 and "SIDECAR_KERNEL" in failed.stderr


def test_the_build_context_has_what_the_package_is_made_from():
    kept = [Path(line[1:]) for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [project["project"]["readme"], project["tool"]["setuptools-rust"]["ext-modules"][0]["path"], "sidecar"]
    needed += [word for line in (ROOT / "MANIFEST.in").read_text().splitlines() for word in line.split()[1:]]
    assert [path for path in needed if not any(map(Path(path).is_relative_to, kept))] == []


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
