"""The process that `forks.py` asks for forks, through a socket on its stdin. It ends when that is closed."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import resource
import runpy
import socket
import sys
import time

from sidecar.cli import COMMANDS
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.rules.events import for_condense

# Not pyarrow, which starts a thread.
MODULES = [f"sidecar.cli.{command.replace('-', '_')}" for command in COMMANDS] + [
    "boto3",
    "sidecar.config.load",
    "sidecar.net.inputs.forward",
    "sidecar.net.inputs.otlp",
    "sidecar.net.inputs.process",
    "sidecar.net.inputs.vector",
    "sidecar.net.outputs.forward",
    "sidecar.net.outputs.otlp",
    "sidecar.net.outputs.vector",
    "sidecar.offline.explain.run",
    "sidecar.offline.recall.run",
    "sidecar.offline.run",
    "sidecar.offline.suggest.advice",
    "sidecar.server.admin",
    "sidecar.server.startup",
    "sidecar.web.service",
    "uvloop",
    "valkey.asyncio",
]


def collect_ended():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def fork_for_each_request():
    """Returns only in a fork, with the request and its streams. A fork in between reports its id and exit status."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
            collect_ended()
        else:
            collect_ended()
            os._exit(0)
    with socket.socket(fileno=descriptors.pop(0)) as channel, channel.makefile() as lines:
        request = json.loads(lines.readline())
        if not (pid := os.fork()):
            return *request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            channel.sendall(pid.to_bytes(4))
            channel.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        os._exit(0)


def take_streams(descriptors):
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        os.dup2(descriptors[number], number)
        os.close(descriptors[number])
        old, mode, buffering = getattr(sys, name), "w" if number else "r", 1 if name == "stderr" else -1
        setattr(sys, name, open(number, mode, buffering, old.encoding, old.errors, "\n", closefd=False))  # noqa: SIM115


def leave(statuses):
    """The last step of an ordinary exit. It saves taking every module apart, which costs more than most commands."""
    if statuses:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(statuses[0])


atexit.register(leave, statuses := [])
for module in MODULES:
    with contextlib.suppress(ModuleNotFoundError):  # an extra that is not installed
        importlib.import_module(module)
convert({}, Config)  # these two fill caches
for_condense()
gc.freeze()  # a collection would copy every page
sys.argv[1:], environment, folder, max_data, streams = fork_for_each_request()
take_streams(streams)
os.chdir(folder)
os.environ.clear()
os.environ.update(environment)
time.tzset()
if max_data:
    resource.setrlimit(resource.RLIMIT_DATA, (max_data, max_data))
try:
    runpy.run_module("sidecar", run_name="__main__", alter_sys=True)
except SystemExit as end:
    statuses.append(1 if isinstance(end.code, str) else end.code or 0)
    raise
