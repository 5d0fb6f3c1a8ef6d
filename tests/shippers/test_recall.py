"""`recall --send` to the real programs."""

import json

import pytest

from tests.support import calls
from tests.support.forward import ForwardClient
from tests.support.server import sidecar

LINES = [f"order {number} was declined" for number in range(50)]
SECONDS, STAMP = 1_700_000_000, "2023-11-14T22:13:20"


def retain(config):
    config["retain"] = {"dir": "retained"}
    config["tenants"]["default"]["rules"] = [{"type": "condense", "summary": False}]


def send_again(pipeline, server, receiver):
    """The first try fails, because the receiver is down."""
    pipeline.wait_for(LINES[:1])
    receiver.stop()
    arguments = "recall", "-c", server.path, "--send"
    assert sidecar(*arguments, cwd=server.folder).returncode == 1
    receiver.start()
    assert sidecar(*arguments, cwd=server.folder).returncode == 0
    pipeline.wait_for(LINES)
    assert pipeline.lines() == LINES


def test_fluent_bit_gets_the_original_times_and_tags(pipeline):
    def only_this_tag_with_times(config):
        config["pipeline"]["filters"] = [{"name": "lua", "match": "*", "call": "stamp", "code": lua}]

    lua = "function stamp(tag, time, record) record.tag = tag; record.time = time; return 2, time, record end"
    receiver = pipeline.shipper("fluent-bit/forward/receiver.yaml", 24224, change=only_this_tag_with_times)
    server = pipeline.sidecar("fluent-bit/forward/sidecar.yaml", retain)
    with ForwardClient(server.port("forward")) as client:
        assert client.send([{"log": line} for line in LINES], tag="kube.shop", seconds=SECONDS)
    send_again(pipeline, server, receiver)
    assert {(record["tag"], record["time"]) for record in pipeline.records()} == {("kube.shop", SECONDS)}


def test_vector_gets_the_original_times(pipeline):
    receiver = pipeline.shipper("vector/native/receiver.yaml", 6000)
    server = pipeline.sidecar("vector/native/sidecar.yaml", retain)
    with calls.CallClient("vector", server.address("vector")) as client:
        moment = calls.datetime.fromtimestamp(SECONDS, calls.UTC)
        assert client.send([{"message": line, "timestamp": moment} for line in LINES])
    send_again(pipeline, server, receiver)
    assert {record["timestamp"] for record in pipeline.records()} == {f"{STAMP}Z"}


@pytest.mark.parametrize(("protocol", "port"), [("grpc", 4317), ("http", 4318)])
def test_the_collector_gets_the_original_times_and_resources(pipeline, protocol, port):
    def change(config):
        retain(config)
        config["listen"]["otlp"]["to"] = {"address": f"127.0.0.1:{pipeline.ports[port]}", "protocol": protocol}

    receiver = pipeline.shipper("otelcol/receiver.yaml", 4317, 4318)
    server = pipeline.sidecar("otelcol/sidecar.yaml", change)
    with calls.CallClient("otlp-grpc", server.address("otlp")) as client:
        assert client.call(calls.otlp_export([{"body": line} for line in LINES], {"pod": "web-1"}, SECONDS)) == "OK"
    send_again(pipeline, server, receiver)
    (resource,) = json.loads((pipeline.folder / "out.jsonl").read_text().splitlines()[-1])["resourceLogs"]
    assert resource["resource"]["attributes"] == [{"key": "pod", "value": {"stringValue": "web-1"}}]
    assert {log["timeUnixNano"] for log in resource["scopeLogs"][0]["logRecords"]} == {str(SECONDS * 10**9)}
