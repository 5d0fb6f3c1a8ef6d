"""The overlays, with the official charts.

FLUENT_BIT_CHART, VECTOR_CHART and OPENTELEMETRY_COLLECTOR_CHART name their folders.
"""

import http.server
import json
import os
import re
import subprocess
import threading
import time
import urllib.request

import pytest
import yaml

from tests.deploy.charts import (
    ROOT,
    container,
    for_overlay,
    installable,
    named,
    official_chart,
    one,
    overlay_alone,
    pod_template,
    render,
    scenario,
)
from tests.deploy.test_pods import send
from tests.support.programs import eventually, free_port, require

OVERLAYS = ROOT / "helm/overlays"
COLLECTOR = "opentelemetry-collector"
NAMES = ["fluent-bit", "vector", COLLECTOR]
DRY_RUN = "{type: condense, dry_run: true}"
EXACT = "{type: deduplicate, ignore: [time, timestamp], window: 60s, summary: true}"  # lets each numbered line through


def official(name, rule="{type: condense}", tenant="default"):
    """The chart with its overlay, and our release with `rule` for `tenant`."""
    theirs = render({}, "-f", OVERLAYS / f"{name}.yaml", "--skip-tests", chart=official_chart(name), release=name)
    return theirs + for_overlay(name, tenants={tenant: {"rules": [yaml.safe_load(rule)]}})


class _Services(http.server.BaseHTTPRequestHandler):
    """Answers as the Kubernetes API to a GET, and as Elasticsearch to a POST."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._answer({"metadata": {"name": "web", "namespace": "shop", "uid": "1"}, "spec": {}})

    def do_POST(self):
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        if self.server.down:
            self.send_error(503)
            return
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
        server.socket.listen(1024)  # Fluent Bit connects once for each chunk
        server.indexed, server.down = [], False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", NAMES)
def test_an_overlays_container_is_the_named_templates(name, tmp_path):
    chart, values = installable(scenario("sidecar"), tmp_path)
    ours = container(render(values, chart=chart))
    theirs = yaml.safe_load((OVERLAYS / f"{name}.yaml").read_text())["initContainers"][-1]
    for key in theirs.keys() - {"env", "envFrom", "volumeMounts", "livenessProbe"}:
        assert theirs[key] == ours[key], key
    assert "startupProbe" not in theirs  # the shipper would not start until it passed
    starting = ours["startupProbe"]
    assert theirs["livenessProbe"]["initialDelaySeconds"] == starting["periodSeconds"] * starting["failureThreshold"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_secret", [True, False])
def test_an_overlay_runs_without_the_tokens_secret_and_can_be_paused_with_it(name, has_secret, pod):
    release = [item for item in for_overlay(name) if has_secret or item["kind"] != "Secret"]
    running = pod(overlay_alone(name) + release).start()
    for done in running.run("sidecar", "top", "--once"), running.pre_stop():
        assert done.returncode == 0, done.stderr
    paused = running.run("sidecar", "pause", "shop")
    assert "shop is paused" in paused.stdout if has_secret else "HTTP 403" in paused.stderr


@pytest.mark.parametrize("name", NAMES)
def test_an_overlay_opens_only_the_admin_port_beyond_loopback(name):
    config = named(for_overlay(name), "ConfigMap", "dedup-sidecar")["data"]["chart-server.yaml"]
    assert re.findall(r"0\.0\.0\.0(:\d+)?", (OVERLAYS / f"{name}.yaml").read_text() + config) == [":9464"]


@pytest.mark.parametrize("name", NAMES)
def test_an_overlay_replaces_a_tenth_of_the_nodes_at_once(name):
    strategy = one(official(name), "DaemonSet")["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"] == {"maxUnavailable": "10%"}


@pytest.mark.parametrize(
    ("name", "file", "folders"),
    [
        ("fluent-bit", "fluent-bit.conf", r"(?:DB|storage\.path) (/var/lib/[\w-]+)"),
        ("vector", "vector.yaml", r"data_dir: (\S+)"),
        (COLLECTOR, "relay", r"directory: (\S+)"),
    ],
)
def test_a_shipper_keeps_its_positions_and_its_buffer_on_the_host(name, file, folders):
    objects = official(name)
    (config,) = (item["data"][file] for item in objects if file in item.get("data", {}))
    (folder,) = set(re.findall(folders, config))
    spec = pod_template(objects)["spec"]
    (volume,) = (each["name"] for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == folder)
    assert "hostPath" in next(each for each in spec["volumes"] if each["name"] == volume)


def write_fluent_bit_config(running, services, tmp_path):
    config, port = named(running.objects, "ConfigMap", "fluent-bit")["data"]["fluent-bit.conf"], services.server_port
    mounts = {each["name"]: each["mountPath"] for each in container(running.objects, "fluent-bit")["volumeMounts"]}
    for cluster, here in {  # what only a node has
        r"(?m)^ *Parsers_File .*\n": "",
        r"\[INPUT\]\s+Name systemd\n(.+\n)+": "",
        f"storage.path {mounts['fluent-bit-buffer']}": f"storage.path {tmp_path}/buffer\n    scheduler.cap 6",
        f"DB {mounts['fluent-bit-buffer']}": f"DB {tmp_path}",
        "HTTP_Listen 0.0.0.0": "HTTP_Listen 127.0.0.1",
        r"Path /var/log/containers/": f"Path {tmp_path}/",
        "Name kubernetes": f"Name kubernetes\n    Kube_URL http://127.0.0.1:{port}"
        f"\n    Kube_Token_File {tmp_path}/token\n    Kube_Tag_Prefix kube{str(tmp_path).replace('/', '.')}.",
        "Host elasticsearch-master": f"Host 127.0.0.1\n    Port {port}",
    }.items():
        config, count = re.subn(cluster, here, config)
        assert count, cluster
    (tmp_path / "token").write_text("none")
    (tmp_path / "fluent-bit.conf").write_text(config)


def write_container_log(folder, lines, pod="web"):
    text = "".join(f"2024-01-01T00:00:0{number % 10}.0Z stdout F {line}\n" for number, line in enumerate(lines))
    with (folder / f"{pod}_shop_app-{'a' * 64}.log").open("a") as file:
        file.write(text)


def test_fluent_bit_runs_against_its_sidecar(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit")).start()
    write_fluent_bit_config(running, services, tmp_path)
    write_container_log(tmp_path, ["retrying", "retrying", '{"msg": "slow"}', "retrying", '{"msg": "slow"}', "done"])
    spawn(program, "-c", "fluent-bit.conf")

    def indexed():
        return [(each.get("log") or each["msg"], each.get("dedup", {}).get("count")) for each in services.indexed]

    eventually(lambda: ("done", None) in indexed())
    assert indexed() == [("retrying", None), ("slow", None), ("done", None)]
    assert services.indexed[0]["kubernetes"]["namespace_name"] == "shop"
    assert running.pre_stop().returncode == 0
    eventually(lambda: len(indexed()) == 5)
    assert sorted(indexed()[3:]) == [("retrying", 2), ("slow", None)]  # a lone repeat leaves as itself


def test_a_new_install_drops_nothing_and_shows_what_it_would_save(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit", DRY_RUN)).start()
    write_fluent_bit_config(running, services, tmp_path)
    write_container_log(tmp_path, lines := [f"retry {number}" for number in range(20)])
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: len(services.indexed) >= len(lines))
    assert [each["log"] for each in services.indexed] == lines
    assert "condense (dry run)" in running.run("sidecar", "top", "--once").stdout


def test_fluent_bit_loses_nothing_in_an_outage_though_it_is_killed(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit", EXACT)).start()
    write_fluent_bit_config(running, services, tmp_path)
    lines = {f"{number} ".ljust(2000, "x") for number in range(25_000)}
    write_container_log(tmp_path, lines)
    services.down = True
    first = spawn(program, "-c", "fluent-bit.conf")

    def has_buffered_all():
        return sum(file.stat().st_size for file in tmp_path.glob("buffer/*/*")) > 2000 * len(lines)

    eventually(has_buffered_all, 180)
    first.kill()
    first.wait()

    services.down = False
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: len(services.indexed) >= len(lines), 120)
    eventually(lambda: {each["log"] for each in services.indexed if "dedup" not in each} == lines, 60)
    assert "dead letter" not in running.log


def test_fluent_bit_keeps_up_with_a_full_node_of_containers(pod, spawn, services, tmp_path):
    """Each container's lines make a chunk of their own, on the way to the sidecar and again on the way back."""
    program, running = require("fluent-bit"), pod(official("fluent-bit", DRY_RUN)).start()
    write_fluent_bit_config(running, services, tmp_path)
    lines = []

    def write_to_each():
        for number in range(110):
            lines.append(f"line {len(lines)}")
            write_container_log(tmp_path, lines[-1:], pod=f"web-{number}")

    write_to_each()
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: services.indexed)
    for _ in range(10):
        write_to_each()
        time.sleep(0.3)
    eventually(lambda: {each["log"] for each in services.indexed} == set(lines))
    assert not re.search("paused|cannot mmap", (tmp_path / "output").read_text())


def test_fluent_bit_loses_and_repeats_nothing_when_its_pod_is_replaced(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit", DRY_RUN)).start()
    write_fluent_bit_config(running, services, tmp_path)
    write_container_log(tmp_path, ["before"])
    first = spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: services.indexed)
    assert running.terminate() == 0
    write_container_log(tmp_path, ["read, and not sent"])
    eventually(lambda: "failed to flush chunk" in (tmp_path / "output").read_text())
    first.terminate()
    first.wait()

    write_container_log(tmp_path, ["between the pods"])
    write_container_log(tmp_path, ["from a new container"], pod="new")
    running.start()
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: len(services.indexed) >= 4, 60)
    lines = sorted(each["log"] for each in services.indexed)
    assert lines == ["before", "between the pods", "from a new container", "read, and not sent"]


def test_the_first_step_of_removal_delivers_the_spool_and_sends_new_lines_straight(pod, spawn, services, tmp_path):
    program, running = require("fluent-bit"), pod(official("fluent-bit")).start()
    write_fluent_bit_config(running, services, tmp_path)
    send(running, [{"log": "left by the last pod"}], tag="kube.web")
    assert is_above_zero(running, "queue_depth")

    config = (tmp_path / "fluent-bit.conf").read_text()
    config, count = re.subn(rf"\[OUTPUT\]\n( .*\n)* +Port {running.ports[24225]}\n( .*\n)*", "", config)
    assert count == 1
    (tmp_path / "fluent-bit.conf").write_text(config.replace("Match deduped.kube.*", "Match *kube.*"))
    write_container_log(tmp_path, ["new"] * 5)
    spawn(program, "-c", "fluent-bit.conf")
    eventually(lambda: len(services.indexed) >= 6 and not is_above_zero(running, "queue_depth"), 60)
    assert sorted(each["log"] for each in services.indexed) == ["left by the last pod", *["new"] * 5]


def is_above_zero(running, metric):
    with urllib.request.urlopen(f"http://127.0.0.1:{running.ports[9464]}/metrics") as response:
        return re.search(rf"(?m)^sidecar_{metric}\S* [1-9]", response.read().decode())


def start_vector(running, spawn, tmp_path, lines, change=None):
    (text,) = (item["data"]["vector.yaml"] for item in running.objects if "vector.yaml" in item.get("data", {}))
    config = yaml.safe_load(text) | {"data_dir": str(tmp_path), "api": {"enabled": False}}
    place = {"pod_namespace": "shop", "container_name": "app"}
    lines = [json.dumps({"kubernetes": place, "message": line}) for line in lines]
    config["sources"]["kubernetes_logs"] = {"type": "stdin", "decoding": {"codec": "json"}}  # only a node has that
    if change:
        change(config)
    (tmp_path / "input").write_text("\n".join([*lines, ""]))
    (tmp_path / "vector.json").write_text(json.dumps(config))
    with (tmp_path / "input").open() as stdin:
        spawn(require("vector"), "--quiet", "--config", "vector.json", stdin=stdin)


def test_vector_runs_against_its_sidecar(pod, spawn, tmp_path):
    require("vector")
    running = pod(official("vector")).start()
    start_vector(running, spawn, tmp_path, ["again", "again", "again", "done"])

    def printed():
        events = re.findall(r"(?m)^(\{.*\})\n", (tmp_path / "output").read_text())
        return [(event["message"], event.get("dedup", {}).get("count")) for event in map(json.loads, events)]

    eventually(lambda: ("done", None) in printed())
    assert running.pre_stop().returncode == 0
    eventually(lambda: len(printed()) == 3)
    assert printed() == [("again", None), ("done", None), ("again", 2)]


def test_vector_loses_nothing_while_its_sink_is_blocked(pod, spawn, tmp_path):
    """The sink writes to a named pipe that nobody reads yet."""
    require("vector")
    running = pod(official("vector", EXACT)).start()
    lines = {f"{number} ".ljust(2000, "x") for number in range(25_000)}
    os.mkfifo(pipe := tmp_path / "pipe")

    def change(config):
        config["sinks"]["stdout"] |= {"type": "file", "path": str(pipe)}

    start_vector(running, spawn, tmp_path, lines, change)
    eventually(lambda: is_above_zero(running, "spooled_total"), 120)
    with pipe.open() as output:
        while lines:
            lines.discard(json.loads(output.readline())["message"])
    assert "dead letter" not in running.log
    assert "deprecated" not in (tmp_path / "output").read_text()


def write_collector_config(running, tmp_path, backend):
    """The rendered configuration, on loopback, and without the components that this Collector was built without."""
    listed = subprocess.run([require("otelcol"), "components"], capture_output=True, check=True).stdout
    (text,) = (item["data"]["relay"] for item in running.objects if "relay" in item.get("data", {}))
    for cluster, here in {
        "${env:MY_POD_IP}": "127.0.0.1",
        ":13133": f":{free_port()}",
        "/var/log/pods": f"{tmp_path}/pods",
        "/var/lib/otelcol": str(tmp_path),
        f"backend.logging.svc:{running.ports[4317]}": f"127.0.0.1:{backend}",
    }.items():
        assert cluster in text
        text = text.replace(cluster, here)
    config, built = yaml.safe_load(text), yaml.safe_load(listed)
    service = config["service"]
    service["telemetry"] = {"metrics": {"level": "none"}}
    service["pipelines"] = {name: each for name, each in service["pipelines"].items() if name.startswith("logs")}
    for kind in "receivers", "processors", "exporters", "extensions":
        types = {each["name"] for each in built[kind]}
        config[kind] = {name: each for name, each in config[kind].items() if name.partition("/")[0] in types}
        for user in (each for each in [service, *service["pipelines"].values()] if kind in each):
            user[kind] = [name for name in user[kind] if name in config[kind]]
    if "file_storage" not in config["extensions"]:
        del (
            config["receivers"]["file_log"]["storage"],
            config["exporters"]["otlp_grpc/sidecar"]["sending_queue"]["storage"],
        )
    (tmp_path / "collector.json").write_text(json.dumps(config))


def start_collector(running, pipeline, spawn, tmp_path, lines):
    write_collector_config(running, tmp_path, pipeline.ports[4317])
    (folder := tmp_path / "pods/shop_web_49cc7c1f-d370-2c40-b268-6ea7486091d3/app").mkdir(parents=True)
    (folder / "0.log").write_text("".join(f"2024-01-01T00:00:00.0Z stdout F {line}\n" for line in lines))
    return spawn(require("otelcol"), "--config", "collector.json")


def test_the_collector_runs_against_its_sidecar(pod, pipeline, spawn, tmp_path):
    pipeline.shipper("otelcol/receiver.yaml", 4317)
    running = pod(official(COLLECTOR, tenant="shop")).start()
    start_collector(running, pipeline, spawn, tmp_path, ["again", "again", "again", "done"])
    pipeline.wait_for(["done"])
    assert pipeline.lines() == ["again", "done"]
    assert running.pre_stop().returncode == 0
    eventually(lambda: pipeline.lines() == ["again", "done", "again"])
    assert '{"key":"count","value":{"intValue":"2"}}' in (pipeline.folder / "out.jsonl").read_text()
    assert "deprecated" not in (tmp_path / "output").read_text()


def test_the_collector_loses_nothing_in_an_outage_though_it_is_killed(pod, pipeline, spawn, tmp_path):
    """If it reads the log again, the sidecar drops the lines that it has passed before. Those come from the spool."""
    require("otelcol")
    running = pod(official(COLLECTOR, "{type: deduplicate, fields: [body], window: 1h}")).start()
    lines = [f"order {number}" for number in range(2000)]
    first = start_collector(running, pipeline, spawn, tmp_path, lines)
    eventually(lambda: is_above_zero(running, "spooled_total"), 60)
    first.kill()
    first.wait()
    pipeline.shipper("otelcol/receiver.yaml", 4317)
    spawn(require("otelcol"), "--config", "collector.json")
    pipeline.wait_for(lines)
    assert "dead letter" not in running.log
