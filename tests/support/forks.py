"""Starts `sidecar` as a fork of a process that has imported it already, since imports are most of a start's cost.

A fork is a real process, with its own arguments, environment, folder and streams. A new interpreter is started
instead for each command's first use, outside pytest, in a test that is marked `fresh`, and with a variable that Python
or a library reads as it loads.
"""

import contextlib
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

from sidecar.kernel import NAME

SIDECAR = [sys.executable, "-m", "sidecar"]
_READ_EARLY = ("PYTHON", "LANG", "LC_", "MALLOC_", "GRPC_")

usual = None  # what `_read_early` must give for a start to be a fork
_parents = {}  # for each kernel, its turns
_started, _used = [], set()


def _read_early(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_EARLY)}


def enable():
    global usual
    usual = _read_early(os.environ)


def start(arguments, env, cwd, stdin, stdout, stderr, max_data=None):
    """The streams are open files, and `max_data` is a cap on memory in bytes. Returns a `Popen`, or a `Fork`."""
    arguments, kernel = list(map(str, arguments)), env.get("SIDECAR_KERNEL") or NAME
    is_first = "--help" not in arguments and tuple(arguments[:1]) not in _used
    if is_first:
        _used.add(tuple(arguments[:1]))
    if is_first or _read_early(env) != usual or kernel not in ("python", NAME):
        cap = max_data and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (max_data, max_data)))
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen([*SIDECAR, *arguments], env=env, cwd=cwd, preexec_fn=cap, **streams)
    if kernel not in _parents:  # two take turns, so that a restarted server has another seed for `hash`
        _parents[kernel] = itertools.cycle(_start_parent(env) for _ in range(2))
    return Fork(
        next(_parents[kernel]), [arguments, env, os.path.abspath(cwd or "."), max_data], [stdin, stdout, stderr]
    )


def _start_parent(env):
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("fork_parent.py")]
        _started.append((ours, subprocess.Popen(command, env=env, stdin=theirs)))
    return ours


def stop():
    for requests, parent in _started:
        requests.close()
        parent.wait()


class Fork:
    """As much of a `Popen` as the tests use."""

    def __init__(self, parent, request, streams):
        self.returncode = None
        self._channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(parent, [b"?"], [each.fileno() for each in (theirs, *streams)])
        self._channel.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        self.pid = self._read_number()

    def _read_number(self):
        number = self._channel.recv(4, socket.MSG_WAITALL)
        assert number, "the parent of the forks has ended"
        return int.from_bytes(number, signed=True)

    def poll(self, timeout=0):
        if self.returncode is None:
            self._channel.settimeout(timeout)
            with contextlib.suppress(BlockingIOError, TimeoutError):
                self.returncode = self._read_number()
                self._channel.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(SIDECAR, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
