"""The benchmark runs, on a little data. It checks the records that come out; its figures are not looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench import throughput
from bench.workload import Workload
from sidecar import kernel


@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
def test_every_case_gives_the_right_records(tmp_path):
    command = [sys.executable, "-m", "bench", "--scale", "0.02", "--repeat", "1", "--chart", tmp_path / "chart.svg"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Process | msgpack and cachetools |" in done.stdout
    assert "msgpack and cachetools" in (tmp_path / "chart.svg").read_text()


@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
async def test_a_program_that_loses_a_field_fails_the_check():
    tenants = {"default": {"rules": [throughput.RULE, {"type": "remove", "fields": ["kubernetes.labels"]}]}}
    with pytest.raises(RuntimeError, match="wrong output: the field kubernetes"):
        await throughput._relay(Workload(1000, 100), "forward", throughput._ours("forward", tenants=tenants))
