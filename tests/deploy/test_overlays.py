"""The overlays, with the official charts. FLUENT_BIT_CHART and VECTOR_CHART name their folders."""

import http.server
import json
import os
import re
import threading

import pytest
import yaml

from tests.deploy.charts import ROOT, container, installable, render, scenario
from tests.support.programs import eventually, require

OVERLAYS = ROOT / "helm/overlays"


def official(name):
    variable = name.upper().replace("-", "_") + "_CHART"
    chart = os.environ.get(variable) or pytest.skip(f"{variable} does not name a copy of the official {name} chart")
    return render({}, "-f", OVERLAYS / f"{name}.yaml", "--skip-tests", chart=chart, release=name)


class _Services(http.server.BaseHTTPRequestHandler):
    """Answers as the Kubernetes API to a GET, and as Elasticsearch to a POST."""

    def do_GET(self):
        self._answer({"metadata": {"name": "web", "namespace": "shop", "uid": "1"}, "spec": {}})

    def do_POST(self):
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        self.server.indexed += map(json.loads, lines[1::2])
        self._answer({"errors": False, "items": []})

    def _answer(self, value):
        body = json.dumps(value, separators=(",", ":")).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def services():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Services) as server:
        server.indexed = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["fluent-bit", "vector"])
def test_an_overlays_container_is_the_named_templates(name, tmp_path):
    chart, values = installable(scenario("sidecar"), tmp_path)
    ours = container(render(values, chart=chart))
    theirs = yaml.safe_load((OVERLAYS / f"{name}.yaml").read_text())["initContainers"][-1]
    for key in theirs.keys() - {"env", "volumeMounts", "resources"}:
        assert theirs[key] == ours[key], key
    assert theirs["resources"]["limits"] == ours["resources"]["limits"]


def test_fluent_bit_runs_against_its_sidecar(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit")).start()
    config, port = (running.folder / "config/fluent-bit.conf").read_text(), services.server_port
    for cluster, here in {  # what only a node has
        r"(?m)^ *Parsers_File .*\n": "",
        r"\[INPUT\]\s+Name systemd\n(.+\n)+": "",
        "HTTP_Listen 0.0.0.0": "HTTP_Listen 127.0.0.1",
        r"Path /var/log/containers/": f"Read_from_Head On\n    Path {tmp_path}/",
        "Name kubernetes": f"Name kubernetes\n    Kube_URL http://127.0.0.1:{port}"
        f"\n    Kube_Token_File {tmp_path}/token\n    Kube_Tag_Prefix kube{str(tmp_path).replace('/', '.')}.",
        "Host elasticsearch-master": f"Host 127.0.0.1\n    Port {port}",
    }.items():
        config, count = re.subn(cluster, here, config)
        assert count, cluster
    (tmp_path / "token").write_text("none")
    (tmp_path / "fluent-bit.conf").write_text(config)
    lines = ["retrying", "retrying", '{"msg": "slow"}', "retrying", '{"msg": "slow"}', "done"]
    text = "".join(f"2024-01-01T00:00:0{second}.0Z stdout F {line}\n" for second, line in enumerate(lines))
    (tmp_path / f"web_shop_app-{'a' * 64}.log").write_text(text)
    spawn(program, "-c", "fluent-bit.conf")

    def indexed():
        return [(each.get("log") or each["msg"], each.get("dedup", {}).get("count")) for each in services.indexed]

    eventually(lambda: ("done", None) in indexed())
    assert indexed() == [("retrying", None), ("slow", None), ("done", None)]
    assert services.indexed[0]["kubernetes"]["namespace_name"] == "shop"
    assert running.pre_stop().returncode == 0
    eventually(lambda: len(indexed()) == 5)
    assert sorted(indexed()[3:]) == [("retrying", 2), ("slow", 1)]


def test_vector_runs_against_its_sidecar(pod, spawn, tmp_path):
    program, objects = require("vector"), official("vector")
    running = pod(objects).start()
    (text,) = (item["data"]["vector.yaml"] for item in running.objects if "vector.yaml" in item.get("data", {}))
    config = yaml.safe_load(text) | {"data_dir": str(tmp_path), "api": {"enabled": False}}
    place = {"pod_namespace": "shop", "container_name": "app"}
    lines = [json.dumps({"kubernetes": place, "message": line}) for line in ("again", "again", "again", "done")]
    config["sources"]["kubernetes_logs"] = {"type": "stdin", "decoding": {"codec": "json"}}  # only a node has that
    (tmp_path / "input").write_text("\n".join([*lines, ""]))
    (tmp_path / "vector.json").write_text(json.dumps(config))
    with (tmp_path / "input").open() as stdin:
        spawn(program, "--quiet", "--config", "vector.json", stdin=stdin)

    def printed():
        events = re.findall(r"(?m)^(\{.*\})\n", (tmp_path / "output").read_text())
        return [(event["message"], event.get("dedup", {}).get("count")) for event in map(json.loads, events)]

    eventually(lambda: ("done", None) in printed())
    assert running.pre_stop().returncode == 0
    eventually(lambda: len(printed()) == 3)
    assert printed() == [("again", None), ("done", None), ("again", 2)]
