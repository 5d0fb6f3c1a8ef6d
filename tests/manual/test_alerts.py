"""The queries in the guide to alerts, on what `condense` leaves of five minutes of requests with an incident."""

import json
import random
import time
from collections import Counter

import duckdb
import pytest
import yaml

from tests.manual.pages import blocks
from tests.support.forward import ForwardClient, event_time, packb
from tests.support.loki import Loki
from tests.support.programs import eventually, free_port
from tests.support.rules import play
from tests.support.server import Server, local
from tests.support.shippers import Shipper

PAGE, RULES = "docs/guides/alerts.md", [{"type": "condense"}]
SELECTOR = '{service_name="shop"}'
INCIDENT_ENDS = 180


def requests():
    """Each with its second. For half a minute, /pay fails slowly."""
    rng = random.Random(1)
    for number in range(3000):
        seconds, route = number / 10, rng.choice(["/cart", "/search", "/home", "/login", "/pay"])
        fails = route == "/pay" and INCIDENT_ENDS - 30 <= seconds < INCIDENT_ENDS
        status, ms = (502, rng.randrange(2000, 3000)) if fails else (200, rng.randrange(5, 70))
        yield seconds, {"msg": "request served", "route": route, "status": status, "ms": ms}


REQUESTS = list(requests())
ROUTES = Counter(record["route"] for _, record in REQUESTS)
FAILED = sum(record["status"] >= 500 for _, record in REQUESTS)
P99 = sorted(record["ms"] for _, record in REQUESTS)[len(REQUESTS) * 99 // 100 - 1]
COUNTED_ELSEWHERE = REQUESTS[0][1] | {"route": "/recalled", "dedup": {"count": 0, "id": "9f3a1c0e5b7d"}}


@pytest.mark.parametrize("dedup_type", ["STRUCT(count BIGINT)", "JSON"])
def test_the_sql_gives_the_answers_of_the_input(tmp_path, dedup_type):
    out, _ = play(RULES, REQUESTS)
    path = tmp_path / "logs.jsonl"
    path.write_text("\n".join(map(json.dumps, [*out, COUNTED_ELSEWHERE])))
    columns = {"route": "TEXT", "status": "INT", "ms": "INT", "dedup": dedup_type}
    view, *queries = "".join(blocks(PAGE, "sql")).split(";")[:-1]
    with duckdb.connect() as database:
        database.read_json(str(path), columns=columns).create("logs")
        database.execute(view)
        routes, [(failed,)], [(p99,)] = (database.execute(query).fetchall() for query in queries)
    assert dict(routes) == pytest.approx({**ROUTES, "/recalled": 0}, rel=0.05)
    assert failed == pytest.approx(FAILED / len(REQUESTS))
    assert p99 == pytest.approx(P99, rel=0.25)
    assert sum(record["status"] >= 500 for record in out) / len(out) > 10 * failed  # the trap


@pytest.fixture(scope="module")
def loki(tmp_path_factory):
    started = Loki(tmp_path_factory.mktemp("loki")).start()
    yield started
    started.stop()


@pytest.fixture(params=["otlp", "fluent-bit"])
def route(request, loki, tmp_path):
    """The sidecar's `to`, the service's name, and what the guide says to select."""
    if request.param == "otlp":
        yield loki.to, "shop", SELECTOR
        return
    port = free_port()
    source = {"name": "forward", "listen": "127.0.0.1", "port": port}
    sink = {"name": "loki", "match": "*", "host": "127.0.0.1", "port": loki.port, "labels": "service_name=lines"}
    (config := tmp_path / "fluent-bit.yaml").write_text(
        yaml.safe_dump({"pipeline": {"inputs": [source], "outputs": [sink]}}, sort_keys=False)
    )
    shipper = Shipper("fluent-bit", config, [port])
    try:
        shipper.start()
        yield {"type": "forward", "address": local(port)}, "lines", '{service_name="lines"} | json'
    finally:
        shipper.kill()


def send(server, service, start):
    """Send the requests as if they began at `start`, and then have the summaries sent."""
    resource = {"resources": {"service.name": service}}
    entries = [
        [event_time(start + int(seconds), int(seconds % 1 * 1e9)), record | resource]
        for seconds, record in [*REQUESTS, (300, COUNTED_ELSEWHERE)]
    ]
    with ForwardClient(server.port("forward")) as client:
        client.write(packb(["app", entries, {"chunk": "all"}]))
        assert client.read()["ack"] == "all"
    assert server.admin("/drain", "POST")[0] == 200


def test_the_logql_gives_the_answers_of_the_input(loki, route, tmp_path):
    to, service, selector = route
    start = int(time.time()) // 60 * 60 - 600
    server = Server(tmp_path / "sidecar", {"listen": {"forward": {"to": to}}, "tenants": {"default": {"rules": RULES}}})
    alert, by_route, ratio = (query.replace(SELECTOR, selector) for query in blocks(PAGE, "logql"))

    def ask(query, seconds=420):
        result = loki.query(query, "query", time=start + seconds)
        return {each["metric"].get("route"): float(each["value"][1]) for each in result}

    try:
        send(server.start(), service, start)
        eventually(lambda: sum(ask(by_route).values()) >= len(REQUESTS) and "/recalled" in ask(by_route), 30)
    finally:
        server.kill()
    assert ask(by_route) == pytest.approx({**ROUTES, "/recalled": 0}, rel=0.05)
    assert ask(ratio) == pytest.approx({None: FAILED / len(REQUESTS)})
    assert ask(ratio.replace("status >= 500", "ms > 500")) == pytest.approx(ask(ratio))
    assert ask(alert, INCIDENT_ENDS) == {None: FAILED}
    assert ask(alert, INCIDENT_ENDS - 30) == {}
