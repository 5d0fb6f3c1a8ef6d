"""Real shippers and the sidecar, run from the files in examples/ with other ports and an exact rule."""

import collections
import json
import re
import subprocess
import time
from pathlib import Path

import yaml

from tests.support.programs import eventually, free_port, listening, require
from tests.support.server import Server

EXAMPLES = Path(__file__).parent.parent.parent / "examples"
_TEXT_FIELDS = {"forward": "log", "vector": "message", "otlp": "body"}
_PORTS = re.compile(r"(?:(?<=port: )|(?<=port )|(?<=127\.0\.0\.1:))\d+")


def moved(text, ports):
    """With each loopback port replaced by what `ports` maps it to."""
    return _PORTS.sub(lambda port: str(ports[int(port[0])]), text)


class Shipper:
    def __init__(self, program, config, ports):
        alone = ["--no-supervisor"] if program == "fluentd" else []  # or its worker would outlive a kill
        self._command = [require(program), "--config", config.name, *alone]
        self.folder, self._ports = config.parent, ports
        self._log, self.process = config.with_suffix(".log"), None

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        eventually(lambda: self.process.poll() is not None or all(map(listening, self._ports)), 60)
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def _flattened(line):
    """The Collector writes a whole request on each line, and the others write one record."""
    if "resourceLogs" not in line:
        return [line]
    scopes = (scope for resource in line["resourceLogs"] for scope in resource["scopeLogs"])
    return [{"log": record["body"]["stringValue"]} for scope in scopes for record in scope["logRecords"]]


class Pipeline:
    """All run in one folder: lines go into app.log, and come out in out.jsonl."""

    def __init__(self, folder):
        self.folder, self.ports, self._running = folder, collections.defaultdict(free_port), []
        (folder / "app.log").touch()

    def _load(self, example, change):
        text = moved((EXAMPLES / example).read_text(), self.ports)
        if change and example.endswith(".conf"):
            return change(text)
        if change:
            change(config := yaml.safe_load(text))
            return yaml.safe_dump(config, sort_keys=False)
        return text

    def sidecar(self, example, change=None):
        """`change` edits the parsed file, for a test of a setting that the example does not have.

        These tests follow each numbered line to the receiver, so an exact rule replaces the example's `condense`.
        tests/manual runs the examples with their own rule.
        """
        config = yaml.safe_load(self._load(example, None))
        (field,) = (_TEXT_FIELDS[listener] for listener in config["listen"] if listener != "admin")
        config["tenants"]["default"]["rules"] = [{"type": "deduplicate", "fields": [field], "window": "10m"}]
        if change:
            change(config)
        self._running.append(Server(self.folder / "sidecar", config))
        return self._running[-1].start()

    def shipper(self, example, *ports, change=None):
        """The program is the example's first folder. `ports` are those in the file that it listens on.

        For a .conf file, `change` takes the text and returns another.
        """
        config = self.folder / Path(example).name
        config.write_text(self._load(example, change))
        self._running.append(Shipper(example.partition("/")[0], config, [self.ports[port] for port in ports]))
        return self._running[-1].start()

    def write(self, lines):
        with (self.folder / "app.log").open("a") as log:
            log.writelines(f"{line}\n" for line in lines)

    def records(self):
        """A line that a killed shipper left half written is skipped."""
        path, records = self.folder / "out.jsonl", []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            try:
                records += _flattened(json.loads(line))
            except ValueError:
                continue
        return records

    def lines(self):
        return [record.get("log") or record["message"] for record in self.records()]

    def wait_for(self, lines):
        wanted = set(lines)
        eventually(lambda: wanted <= set(self.lines()) or time.sleep(0.2), 120)

    def stop(self):
        for each in self._running:
            each.kill()
        for server in (each for each in self._running if isinstance(each, Server)):
            assert "Traceback" not in server.stderr and '"exception"' not in server.stderr, server.stderr
