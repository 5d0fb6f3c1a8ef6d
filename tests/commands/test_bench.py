"""The benchmark runs, on a little data. It checks the records that come out; its figures are not looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

from sidecar import kernel


@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
def test_every_case_gives_the_right_records(tmp_path):
    command = [sys.executable, "-m", "bench", "--scale", "0.02", "--repeat", "1", "--chart", tmp_path / "chart.svg"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Process | msgpack and cachetools |" in done.stdout
    assert "msgpack and cachetools" in (tmp_path / "chart.svg").read_text()
