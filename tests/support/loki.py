"""Real Loki on its default limits, and a mock that takes and refuses logs as it does."""

import http.client
import json
import subprocess
import time
import urllib.parse
from collections import Counter, defaultdict
from datetime import UTC, datetime

import yaml
from google.rpc.status_pb2 import Status

from tests.support.calls import PROTOBUF, otlp_logs, otlp_pairs
from tests.support.programs import eventually, free_port, listening, require

PATH = "/otlp/v1/logs"
MIB = 1 << 20


class Loki:
    """It listens only on loopback, keeps its rings in memory, and sends no usage reports."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.to = {"type": "otlp", "protocol": "http", "address": f"127.0.0.1:{self.port}", "path": PATH}

    def start(self):
        program = require("loki")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "loki.yaml").write_text(yaml.safe_dump(self._config()))
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [program, "-config.file=loki.yaml"], cwd=self.folder, stdout=log, stderr=log
            )
        try:
            eventually(self._is_ready, 120)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def push(self, body):
        """The status, headers and body of its answer to an OTLP request."""
        return self._request("POST", PATH, body, {"Content-Type": PROTOBUF})

    def query(self, logql, route="query_range", **parameters):
        """The `result` of a LogQL query. By default it covers the last hour."""
        arguments = urllib.parse.urlencode({"query": logql, **parameters})
        status, _, body = self._request("GET", f"/loki/api/v1/{route}?{arguments}")
        assert status == 200, body
        return json.loads(body)["data"]["result"]

    def lines(self, namespace):
        """What it has stored from a Kubernetes namespace in the last hour. Their times must differ."""
        lines, start_ns = [], time.time_ns() - 3600 * 10**9
        while True:
            streams = self.query(
                f'{{k8s_namespace_name="{namespace}"}} | keep k8s_namespace_name',
                start=start_ns,
                direction="forward",
                limit=5000,
            )
            if not (page := [value for stream in streams for value in stream["values"]]):
                return lines
            lines += [value[1] for value in page]
            start_ns = max(int(value[0]) for value in page) + 1

    def _config(self):
        storage = {"chunks_directory": str(self.folder / "chunks"), "rules_directory": str(self.folder / "rules")}
        schema = {"from": "2020-01-01", "store": "tsdb", "object_store": "filesystem", "schema": "v13"}
        return {
            "auth_enabled": False,
            "analytics": {"reporting_enabled": False},
            "tracing": {"enabled": False},
            "server": {
                "http_listen_address": "127.0.0.1",
                "http_listen_port": self.port,
                "grpc_listen_address": "127.0.0.1",
                "grpc_listen_port": free_port(),
                "log_level": "warn",
            },
            "memberlist": {"bind_addr": ["127.0.0.1"], "bind_port": free_port()},
            "common": {
                "instance_addr": "127.0.0.1",
                "path_prefix": str(self.folder),
                "replication_factor": 1,
                "ring": {"instance_addr": "127.0.0.1", "kvstore": {"store": "inmemory"}},
                "storage": {"filesystem": storage},
            },
            "ingester": {"lifecycler": {"min_ready_duration": "0s"}},
            "schema_config": {"configs": [{**schema, "index": {"prefix": "index_", "period": "24h"}}]},
        }

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return listening(self.port) and self._request("GET", "/ready")[0] == 200

    def _request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, {"Content-Type": response.getheader("Content-Type", "")}, response.read()
        finally:
            connection.close()


class MockLoki:
    """It has Loki's default limits on a record's age, lateness and size, and on the rate of all records."""

    RATE_BYTES, BURST_BYTES, LINE_BYTES, AGE_SECONDS = 4 * MIB, 6 * MIB, 256 << 10, 7 * 86400
    LABELS = ("k8s.namespace.name", "k8s.pod.name", "k8s.container.name")

    def __init__(self):
        self._stored = []
        self._newest = {}  # the time of each stream's latest record
        self._tokens, self._filled_at = self.BURST_BYTES, time.monotonic()

    def push(self, body):
        complaints, taken, size_bytes = Counter(), [], 0
        for outer, _, log in otlp_logs(body):
            attributes = otlp_pairs(outer.resource.attributes) | otlp_pairs(log.attributes)
            labels = {name: attributes.pop(name, "") for name in self.LABELS}
            line = log.body.string_value
            if complaint := self._complaint(labels["k8s.pod.name"], log.time_unix_nano / 1e9, line):
                complaints[complaint] += 1
            else:
                taken.append((tuple(labels.values()), log.time_unix_nano / 1e9, line))
                size_bytes += len(line) + sum(len(name) + len(str(value)) for name, value in attributes.items())
        if not self._allows(size_bytes):
            return _refusal(429, "ingestion rate limit exceeded for user fake")
        if behind := self._store(taken):
            return _refusal(400, behind)
        if complaints.total() > 1:
            return _refusal(400, "; ".join(f"{count} errors like: {text}" for text, count in complaints.items()))
        return _refusal(400, *complaints) if complaints else (204, {}, b"")

    def lines(self, namespace):
        return [line for each, line in self._stored if each == namespace]

    def _store(self, taken):
        """Returns what it says of records that are an hour behind their stream. That covers only the last stream."""
        behind, stream = defaultdict(list), None
        for stream, seconds, line in taken:
            self._newest[stream] = max(self._newest.get(stream, 0), seconds)
            if seconds < (oldest := self._newest[stream] - 3600):
                behind[stream].append(f"entry too far behind, oldest acceptable timestamp is: {_date(oldest)}',\n")
            else:
                self._stored.append((stream[0], line))
        total = f"total ignored: {len(behind[stream])} out of {sum(each == stream for each, *_ in taken)}"
        return "".join([*behind[stream][:10], total]) if behind[stream] else None

    def _complaint(self, pod, seconds, line):
        stream, oldest = f'{{k8s_pod_name="{pod}"}}', time.time() - self.AGE_SECONDS
        if seconds < oldest:
            times = f"{_date(seconds)}, oldest acceptable timestamp is: {_date(oldest)}"
            return f"entry for stream '{stream}' has timestamp too old: {times}"
        if len(line) > self.LINE_BYTES:
            return f"max entry size '{self.LINE_BYTES}' bytes exceeded for stream '{stream}'"
        return None

    def _allows(self, size_bytes):
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * self.RATE_BYTES, self.BURST_BYTES)
        self._filled_at = now
        if size_bytes > self._tokens:
            return False
        self._tokens -= size_bytes
        return True


def _date(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _refusal(status, message):
    return status, {"Content-Type": "application/octet-stream"}, Status(message=message).SerializeToString()
