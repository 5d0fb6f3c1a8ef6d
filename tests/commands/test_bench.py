"""The benchmark runs, on a little data. It checks the records that come out; its figures are not looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench import loghub, samples, throughput
from bench.workload import Workload
from sidecar import kernel


@pytest.mark.timeout(900)
@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
def test_every_case_gives_the_right_records():
    command = [sys.executable, "-m", "bench", "--scale", "0.02", "--repeat", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Process | msgpack and cachetools |" in done.stdout
    assert done.stdout.count("| every record, ") >= 9 + 2 * 6  # each pair's rate, and each bridge beside a plain path


@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
async def test_a_program_that_loses_a_field_fails_the_check():
    tenants = {"default": {"rules": [throughput.RULE, {"type": "remove", "fields": ["kubernetes.labels"]}]}}
    with pytest.raises(RuntimeError, match="wrong output: the field kubernetes"):
        await throughput._relay(Workload(1000, 100), "forward", throughput._ours("forward", tenants=tenants))


def write_loghub(folder):
    """Each sample has three kinds of event. The third differs from the first only in a number, so it is lost."""
    lines = [(f"request {number} served", "E1") for number in range(40)]
    lines += [("disk failed", "E2"), ("request 99 served", "E3")]
    for system in samples.TIMES:
        (folder / system).mkdir()
        (folder / system / f"{system}_2k.log").write_text("".join(f"{text}\n" for text, _ in lines))
        rows = "".join(f"{1_767_225_600 + 3 * number},{kind}\n" for number, (_, kind) in enumerate(lines))
        (folder / system / f"{system}_2k.log_structured.csv").write_text(f"Timestamp,EventId\n{rows}")


def test_the_savings_benchmark_counts_lines_and_lost_kinds(tmp_path, monkeypatch, capsys):
    write_loghub(tmp_path)
    (tmp_path / "service.log").write_text("ready\n" * 4)
    monkeypatch.setattr(samples, "TIMES", dict.fromkeys(samples.TIMES, ("{Timestamp}", None)))
    monkeypatch.setattr(sys, "argv", ["loghub", str(tmp_path), str(tmp_path)])
    loghub.main()
    printed = " ".join(capsys.readouterr().out.split())
    assert "all 16 condense 672 4.76% 16 of 48" in printed
    assert "service condense 4 25.00% no labels" in printed
    assert "all 16 deduplicate 100.00% 100.00%" in printed
