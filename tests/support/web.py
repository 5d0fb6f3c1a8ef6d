"""A real `sidecar web`, and a real server for it to ask."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlencode

from sidecar.client import Client
from tests.support.programs import eventually, free_port
from tests.support.server import Server

ADMIN, SHOP, BANK = "admin-token-1", "shop-token-2", "bank-token-3"
# No name resolves, so the browser can reach nothing but the test's own servers.
BROWSER_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
RULES = [{"type": "deduplicate", "fields": ["k"], "window": "1h"}]


class Answer(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.text)


def guarded(**more):
    """A configuration with an admin token, and two teams that have read tokens."""
    shop = {"match": ["shop-*"], "read_token": SHOP, "rules": RULES}
    tenants = {"shop": shop, "bank": {"read_token": BANK, "rules": RULES}}
    return {"listen": {"grpc": {}, "admin": {"token": ADMIN}}, "retain": {"dir": "retained"}, "tenants": tenants} | more


def drop(server, tenant, timed_records):
    """Has `RULES` drop all of these."""
    records = [(time, record | {"k": 1}) for time, record in timed_records]
    with Client(server.address("grpc"), tenant=tenant) as client:
        list(client.process([(records[0][0], {"k": 1, "log": "the first is kept"}), *records]))


class Web(Server):
    """It has a folder of its own, so it reads a relative `retain.dir` only through `--servers`."""

    def __init__(self, folder, config, *arguments, env=None):
        super().__init__(folder, config, env)
        self._port, self._arguments = free_port(), arguments
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        (self.folder / "stderr").write_text("")
        self._spawn("web", "-c", self.path, "--listen", f"127.0.0.1:{self._port}", *self._arguments)
        eventually(lambda: self.process.poll() is not None or self.logged("serving"), 60)
        assert self.process.poll() is None, self.stderr
        return self

    def call(self, path, token=None, method="GET", body=None, headers=None):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        if body:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request(method, path, body and urlencode(body), headers)
            response = connection.getresponse()
            return Answer(response.status, response.read().decode(), response.headers)
        finally:
            connection.close()

    def finished(self, path, token=None, headers=None):
        """Starts a search or a send, and returns its last status."""
        answer = self.call(path, token, "POST", headers=headers)
        while answer.status == 200 and not answer.json["done"]:
            answer = self.call(f"/api/searches/{answer.json['id']}", token, headers=headers)
        assert answer.status == 200, answer.text
        return answer.json

    def records(self, query="", token=None, headers=None):
        status = self.finished(f"/api/searches?{query}", token, headers)
        assert status["problems"] == []
        text = self.call(f"/api/searches/{status['id']}/records", token, headers=headers).text
        return [json.loads(line) for line in text.split("\n")[:-1]]


def asking(server):
    return "--servers", f"http://{server.address('admin')}"
