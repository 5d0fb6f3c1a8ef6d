"""Outside programs."""

import os
import random
import shutil
import socket
import time

import pytest

NEEDED_IN_CI = {
    "chromium",
    "rclone",
    "helm",
    "valkey-server",
    "tenzir",
    "grpcurl",
    "promtool",
    "prometheus",
    "kube-apiserver",
    "etcd",
    "otelcol",
    "zstd",
}
_handed_out = set()


def require(program):
    """The program's path. Without it the test skips, or fails if CI should have installed it."""
    path = shutil.which(program)
    if path is None and os.environ.get("CI") and program in NEEDED_IN_CI:
        pytest.fail(f"{program} is not on PATH, and CI must have it")
    return path or pytest.skip(f"{program} is not on PATH")


def free_port():
    """Below the range that outgoing connections use, so that none takes it while its server is down.

    When tests run in parallel, each worker has ports of its own.
    """
    worker, workers = (
        int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]),
        int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)),
    )
    while True:
        port = random.SystemRandom().randrange(10000 + worker, 32000, workers)
        if port not in _handed_out:
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            _handed_out.add(port)
            return port


def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and return its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still not so after {seconds} s"
        time.sleep(min(0.02 + waited / 20, 0.2))  # asking takes CPU, so a long wait asks less often
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
