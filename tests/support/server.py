"""A real `sidecar` process."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import forks
from tests.support.forks import SIDECAR as SIDECAR
from tests.support.programs import eventually, free_port

_parsed = set()  # lines of metrics that are known to be valid. Parsing is slow, and tests poll.


def _pipe():
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def _feed(pipe, data):
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(data)


def sidecar(*arguments, stdin=b"", env=None, cwd=None, max_data=None):
    """Run a command to its end, with pipes for its streams. It must not end in a traceback."""
    (its_in, to_it), (out, its_out), (errors, its_errors) = _pipe(), _pipe(), _pipe()
    with its_in, its_out, its_errors:
        process = forks.start(arguments, {**os.environ, **(env or {})}, cwd, its_in, its_out, its_errors, max_data)
    with out, errors, ThreadPoolExecutor() as pool:
        try:
            pool.submit(_feed, to_it, stdin or b"")
            stderr, stdout = pool.submit(errors.read), out.read()
            done = subprocess.CompletedProcess(arguments, process.wait(), stdout, stderr.result())
        finally:
            process.kill()
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done


def local(port):
    return f"127.0.0.1:{port}"


class Server:
    """`sidecar serve`. Listeners with no `address` get a free port, and an admin listener is added."""

    def __init__(self, folder, config, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.config = folder, config
        self.env = {**os.environ, "XDG_STATE_HOME": str(folder.resolve() / "state-home"), **(env or {})}
        self.path, self.process = folder / "config.yaml", None
        listen = config.setdefault("listen", {"grpc": {}})
        listen.setdefault("admin", {})
        for options in listen.values():
            options.setdefault("address", local(free_port()))
        if "otlp" in listen:
            listen["otlp"].setdefault("http_address", local(free_port()))
        self.write_config()

    def write_config(self):
        """Replace the file, in one step, with `self.config`."""
        draft = self.path.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(self.config))
        draft.replace(self.path)

    def address(self, listener, option="address"):
        return self.config["listen"][listener][option]

    def port(self, listener, option="address"):
        return int(self.address(listener, option).rpartition(":")[2])

    def start(self, until="serving"):
        starts = len(self.logged(until))
        self._spawn("serve", "-c", self.path)
        eventually(lambda: self.process.poll() is not None or len(self.logged(until)) > starts, 60)
        assert self.process.poll() is None, self.stderr
        return self

    def _spawn(self, *arguments):
        out, errors = (self.folder / "stdout").open("ab"), (self.folder / "stderr").open("ab")
        with open(os.devnull, "rb") as nothing, out, errors:
            self.process = forks.start(arguments, self.env, self.folder, nothing, out, errors)

    def reload(self):
        """Apply `self.config`."""
        before = self.metric("reloads_total")
        self.write_config()
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.metric("reloads_total") > before)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def stderr(self):
        path = self.folder / "stderr"
        return path.read_text() if path.exists() else ""

    def logged(self, text):
        """The log's events whose message has `text` in it."""
        lines = (line for line in self.stderr.splitlines(keepends=True) if line.startswith("{") and line.endswith("\n"))
        return [event for event in map(json.loads, lines) if text in event["message"]]

    def admin(self, path, method="GET", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port("admin"), timeout=30)
        try:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name, /, **labels):
        """The sum of the samples of `sidecar_<name>` that have these labels."""
        lines = self.admin("/metrics")[1].splitlines(keepends=True)
        wanted = [line for line in lines if line.startswith(f"sidecar_{name}") or line not in _parsed]
        samples = [s for family in text_string_to_metric_families("".join(wanted)) for s in family.samples]
        _parsed.update(wanted)
        return sum(s.value for s in samples if s.name == f"sidecar_{name}" and labels.items() <= s.labels.items())
