"""The benchmark runs, on a little data. It checks the records that come out; its figures are not looked at."""

import os
import runpy
import sys

import psutil
import pytest

from bench import loghub, samples, throughput
from bench.workload import Workload
from sidecar import kernel
from tests.support import forks
from tests.support.forks import SIDECAR


class Forked(psutil.Process):
    """In place of `psutil.Popen`, for the benchmark's many servers."""

    def __init__(self, command, env, cwd, stdout, stderr):
        with open(os.devnull, "rb") as nothing:
            fork = forks.start(command[len(SIDECAR) :], env, cwd, nothing, stdout, stderr)
        super().__init__(fork.pid)
        self.poll, self.wait = fork.poll, fork.wait


@pytest.mark.timeout(900, method="thread")  # the event loop would swallow a signal
@pytest.mark.skipif(kernel.NAME != "native", reason="the benchmark needs the native kernel")
def test_every_case_gives_the_right_records(monkeypatch, capsys):
    def start(command, real=psutil.Popen, **options):
        return (Forked if command[: len(SIDECAR)] == SIDECAR else real)(command, **options)

    monkeypatch.setattr(psutil, "Popen", start)
    monkeypatch.setattr(sys, "argv", ["bench", "--scale", "0.01", "--repeat", "1"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("bench", run_name="__main__")
    printed = capsys.readouterr().out
    assert "| Process | msgpack and cachetools |" in printed
    assert printed.count("| every record, ") >= 9 + 2 * 6  # each pair's rate, and each bridge beside a plain path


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
