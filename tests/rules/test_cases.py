"""The conformance cases in tests/data/rules."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sidecar import kernel
from tests.support.rules import play

FOLDER = Path(__file__).parent.parent / "data" / "rules"
CASES = [json.loads(line) for file in sorted(FOLDER.glob("*.jsonl")) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['rule']['type']}-{case['name']}")
def test_a_case_gives_its_output(case):
    output, _ = play([case["rule"]], [(step["t"], step["record"]) for step in case["input"]])
    assert json.dumps(output, sort_keys=True) == json.dumps(case["output"], sort_keys=True)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.skipif(kernel.NAME == "python", reason="this run is on the Python kernel already")
def test_the_rule_tests_pass_on_the_python_kernel_too():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(Path(__file__).parent)]
    done = subprocess.run(command, env={**os.environ, "SIDECAR_KERNEL": "python"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
