"""The programs that are measured, each in a process of its own."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support.programs import listening

SIDECAR = [sys.executable, "-m", "sidecar"]
# `sidecar`, which says as it ends how many segments it opened, its CPU seconds and its peak memory in KiB.
_WATCHED = """
import atexit, resource, runpy, sys, time
opened = []
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".zst") and opened.append(1))
def report():
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    print(len(opened), time.process_time() + workers.ru_utime + workers.ru_stime, max(peak, workers.ru_maxrss))
atexit.register(report)
runpy.run_module("sidecar", run_name="__main__")
"""
WATCHED = [sys.executable, "-c", _WATCHED]
_LUA = """
local seen = {}
function dedup(tag, time, record)
  local opened = seen[record.log]
  if opened and time - opened <= 60 then return -1, 0, 0 end
  seen[record.log] = time
  return 0, 0, 0
end
"""


class Program(NamedTuple):
    command: list[str]  # the path of the configuration is added
    config: dict[str, Any]
    env: dict[str, str] = {}  # noqa: RUF012


def sidecar(listen: dict[str, Any], rule: dict[str, Any], kernel: str = "native", **options: Any) -> Program:
    config = {"listen": listen, "tenants": {"default": {"rules": [rule]}}, **options}
    return Program([*SIDECAR, "serve", "-c"], config, {"SIDECAR_KERNEL": kernel})


def fluent_bit(
    plugin: str, port: int, to: int, lua: bool = False, acknowledged: bool = True, output: str = ""
) -> Program:
    """`output` is the plugin that sends, if it is not the one that receives."""
    output = output or plugin
    extra = {"require_ack_response": str(acknowledged).lower()} if output == "forward" else {"batch_size": "200000"}
    pipeline: dict[str, Any] = {
        "inputs": [{"name": plugin, "listen": "127.0.0.1", "port": port}],
        "outputs": [
            {"name": output, "match": "*", "host": "127.0.0.1", "port": to, "retry_limit": "no_limits", **extra}
        ],
    }
    if lua:
        pipeline["filters"] = [{"name": "lua", "match": "*", "call": "dedup", "code": _LUA}]
    return Program(["fluent-bit", "-c"], {"service": {"flush": 0.2, "log_level": "warn"}, "pipeline": pipeline})


def vector(port: int, to: int, keys: int) -> Program:
    config = {
        "data_dir": ".",
        "acknowledgements": {"enabled": True},
        "sources": {"in": {"type": "vector", "address": f"127.0.0.1:{port}"}},
        "transforms": {
            "dedupe": {"type": "dedupe", "inputs": ["in"], "fields": {"match": ["log"]}, "cache": {"num_events": keys}}
        },
        "sinks": {
            "out": {
                "type": "vector",
                "inputs": ["dedupe"],
                "address": f"127.0.0.1:{to}",
                "batch": {"timeout_secs": 0.01},
            }
        },
    }
    return Program(["vector", "--quiet", "-c"], config)


def collector(port: int, to: int) -> Program:
    """`logdedup` holds each first record, and sends it with a count when the interval ends or the Collector stops."""
    exporter = {"endpoint": f"http://127.0.0.1:{to}", "compression": "none"}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "processors": {"logdedup": {"interval": "60s"}},
        "exporters": {"otlphttp": exporter},
        "service": {
            "telemetry": {"metrics": {"level": "none"}, "logs": {"level": "warn"}},
            "pipelines": {"logs": {"receivers": ["otlp"], "processors": ["logdedup"], "exporters": ["otlphttp"]}},
        },
    }
    return Program(["otelcol-contrib", "--config"], config)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, by the kernel's own clock for the process, which is finer than its tick counts."""
    return time.clock_gettime(~process.pid << 3 | 2) if sys.platform == "linux" else sum(process.cpu_times()[:2])


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextlib.asynccontextmanager
async def running(program: Program, port: int) -> AsyncIterator[psutil.Process]:
    """Yields once it listens."""
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "config.yaml"), Path(folder, "log")
        path.write_text(json.dumps(program.config))
        with log.open("wb") as output:
            env = os.environ | {"XDG_STATE_HOME": folder} | program.env
            process = psutil.Popen([*program.command, path], env=env, cwd=folder, stdout=output, stderr=output)
        try:
            while not listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{program.command} ended: {log.read_text()}")
                await asyncio.sleep(0.005)
            yield process
        finally:
            if process.poll() is None:
                process.kill()
            process.wait()


def cpu_seconds_of(command: list[str], output: Path, env: dict[str, str] | None = None) -> float:
    """Run a command to its end. Its start-up counts."""
    before = os.times()
    with output.open("wb") as stream:
        subprocess.run(
            command,
            stdout=stream,
            stderr=subprocess.DEVNULL,
            check=True,
            cwd=output.parent,
            env=os.environ | (env or {}),
        )
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system
