"""Logs, metrics and traces from real shippers to one endpoint, with the real Collector as the next hop."""

import json
from types import SimpleNamespace

import pytest
import yaml

from tests.support.calls import otlp_export
from tests.support.programs import eventually, free_port
from tests.support.shippers import Shipper
from tests.support.signals import TRANSPORTS, export, send

SIGNALS = ("logs", "metrics", "traces")


@pytest.fixture
def run(tmp_path):
    shippers = []

    def start(program, config, ports=()):
        (path := tmp_path / f"{len(shippers)}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        shippers.append(Shipper(program, path, ports))
        return shippers[-1].start()

    yield start
    for shipper in shippers:
        shipper.kill()


def collector(run, exporters, signals=SIGNALS):
    """It receives OTLP, at the addresses that `address` gives as a server's does."""
    ports = {"grpc": free_port(), "http": free_port()}
    protocols = {transport: {"endpoint": f"127.0.0.1:{port}"} for transport, port in ports.items()}
    pipelines = {signal: {"receivers": ["otlp"], "exporters": list(exporters)} for signal in signals}
    service = {"telemetry": {"metrics": {"level": "none"}}, "pipelines": pipelines}
    config = {"receivers": {"otlp": {"protocols": protocols}}, "exporters": exporters, "service": service}
    return SimpleNamespace(
        shipper=run("otelcol", config, ports.values()),
        address=lambda *_: protocols["grpc"]["endpoint"],
        to=lambda transport: {"address": protocols[transport]["endpoint"], "protocol": transport},
    )


def receiver(run, signals=SIGNALS):
    return collector(run, {"file": {"path": "out.jsonl", "append": True, "flush_interval": "50ms"}}, signals)


def sender(run, server, transport, **options):
    options["retry_on_failure"] = {"initial_interval": "100ms", "max_interval": "300ms"}
    if transport == "grpc":
        return collector(run, {"otlp_grpc": {"endpoint": server.address("otlp"), "tls": {"insecure": True}} | options})
    return collector(run, {"otlp_http": {"endpoint": "http://" + server.address("otlp", "http_address")} | options})


def sidecar_to(serve, to):
    rules = [{"type": "deduplicate", "fields": ["body"]}]
    return serve({"listen": {"otlp": {"to": to}}, "tenants": {"default": {"rules": rules}}})


def written(folder, key):
    lines = (folder / "out.jsonl").read_text().split("\n")[:-1]
    return [request for request in map(json.loads, lines) if key in request]


@pytest.mark.parametrize(
    ("incoming", "outgoing", "options"),
    [
        *((incoming, outgoing, {}) for incoming in TRANSPORTS for outgoing in TRANSPORTS),
        ("http", "http", {"encoding": "json", "compression": "zstd"}),
    ],
)
def test_the_collector_sends_all_three_signals_to_one_endpoint(run, serve, tmp_path, incoming, outgoing, options):
    last = receiver(run)
    first = sender(run, sidecar_to(serve, last.to(outgoing)), incoming, **options)
    assert send(first, "grpc", "logs", otlp_export([{"body": "again"}] * 3)).ok
    for signal, key in (("metrics", "resourceMetrics"), ("traces", "resourceSpans")):
        for target in (last, first, first):  # once straight to the receiver, to compare
            assert send(target, "grpc", signal, export(signal)).ok
        eventually(lambda key=key: len(written(tmp_path, key)) == 3)
        assert written(tmp_path, key) == written(tmp_path, key)[:1] * 3
    assert json.dumps(eventually(lambda: written(tmp_path, "resourceLogs"))).count("again") == 1
    assert "Exporting failed" not in first.shipper.log


@pytest.mark.parametrize(("incoming", "outgoing"), [("grpc", "http"), ("http", "grpc")])
def test_the_collector_retries_while_the_next_hop_is_down_and_gives_up_on_what_it_does_not_take(
    run, serve, tmp_path, incoming, outgoing
):
    last = receiver(run, ["logs", "metrics"])
    last.shipper.stop()
    server = sidecar_to(serve, last.to(outgoing))
    first = sender(run, server, incoming)
    assert send(first, "grpc", "metrics", export("metrics")).ok
    eventually(lambda: server.metric("passthrough_requests_total", result="failed") >= 2)
    last.shipper.start()
    eventually(lambda: written(tmp_path, "resourceMetrics"))
    assert "Dropping data" not in first.shipper.log
    assert send(first, "grpc", "traces", export("traces")).ok
    eventually(lambda: "Dropping data" in first.shipper.log)
    assert "next hop does not take traces" in first.shipper.log
    assert server.metric("passthrough_requests_total", result="unsupported") == 1


@pytest.mark.parametrize(("incoming", "outgoing"), [("grpc", "http"), ("http", "grpc")])
def test_fluent_bit_sends_all_three_signals_to_one_endpoint(run, serve, tmp_path, incoming, outgoing):
    server = sidecar_to(serve, receiver(run).to(outgoing))
    inputs = [{"name": "event_type", "type": signal, "interval_sec": 1} for signal in SIGNALS]
    output = {"name": "opentelemetry", "match": "*", "host": "127.0.0.1", "compress": "gzip"}
    if incoming == "grpc":
        output |= {"port": server.port("otlp"), "grpc": "on", "http2": "on"}
    else:
        output |= {"port": server.port("otlp", "http_address")}
    run("fluent-bit", {"service": {"flush": 0.2}, "pipeline": {"inputs": inputs, "outputs": [output]}})
    for key in ("resourceLogs", "resourceMetrics", "resourceSpans"):
        eventually(lambda key=key: written(tmp_path, key))
    assert server.metric("refusals_total") == 0
