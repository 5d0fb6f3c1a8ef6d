"""Logs go through the sidecar between each pair of real programs that share a protocol, on their default settings.

LOGHUB names a copy of https://github.com/logpai/loghub. Without it, the lines are generated.
"""

import os
import random
import re
import time
from pathlib import Path

import pytest

from tests.support.programs import eventually, require

SENDERS = {
    "forward": ["fluent-bit/forward/sender.yaml", "fluentd/sender.conf"],
    "otlp-grpc": ["fluent-bit/otlp/sender-grpc.yaml", "otelcol/sender-grpc.yaml"],
    "otlp-http": ["fluent-bit/otlp/sender.yaml", "otelcol/sender-http.yaml"],
    "vector": ["vector/native/sender.yaml"],
}
_OTLP_RECEIVERS = {"otelcol/receiver.yaml": 4317, "vector/otlp/receiver.yaml": 4317}
RECEIVERS = {  # each with the port that it takes this protocol on
    "forward": dict.fromkeys(
        [
            "fluent-bit/forward/receiver.yaml",
            "fluentd/receiver.conf",
            "otelcol/receiver-forward.yaml",
            "vector/fluent/receiver.yaml",
        ],
        24224,
    ),
    "otlp-grpc": {"fluent-bit/otlp/receiver.yaml": 4318, **_OTLP_RECEIVERS},
    "otlp-http": dict.fromkeys(["fluent-bit/otlp/receiver.yaml", *_OTLP_RECEIVERS], 4318),
    "vector": {"vector/native/receiver.yaml": 6000},
}
SIDECARS = {"forward": "fluentd/sidecar.yaml", "otlp": "otelcol/sidecar.yaml", "vector": "vector/native/sidecar.yaml"}
ADVICE = re.compile(  # what the examples set so that a failure loses nothing
    r"storage\..*|scheduler\..*|net\.io_timeout|db|require_ack_response|retry_.*|batch.*|logs_body_key.*"
    r"|acknowledgements|sending_queue"
)


def program(example):
    return example.partition("/")[0]


def defaults(config):
    """Takes the advice out of an example, with two exceptions.

    Fluentd keeps `flush_interval`, since its default is a minute. Fluent Bit keeps `net.keepalive: off` over gRPC,
    since on its default it breaks a connection that it reuses, and then drops that request.
    """
    if isinstance(config, str):
        return re.sub(r"(?m)^ +(require_ack_response|@type file +#|path sender-|chunk_limit_|retry_).*\n", "", config)
    if isinstance(config, dict):
        for key in list(filter(ADVICE.fullmatch, config)):
            del config[key]
    for item in config.values() if isinstance(config, dict) else config:
        if isinstance(item, dict | list):
            defaults(item)
    return None


@pytest.fixture(scope="module")
def lines():
    """With no space at either end, which the Collector would trim."""
    if folder := os.environ.get("LOGHUB"):
        files = sorted(Path(folder).glob("*/*_2k.log"))
        assert files, f"{folder} has no */*_2k.log"
        return [line.strip() for file in files for line in file.read_text().split("\n") if line.strip()]
    choose = random.Random(0).choice
    words = ["GET", "/cart?id=7", '"quoted"', "back\\slash", "tab\there", "größe", "失败", "{}", "x" * 300]
    return [f"{choose(range(3000))} {choose(words)} {choose(words)}" for _ in range(10_000)] * 2


@pytest.mark.parametrize(
    ("protocol", "sender", "receiver"),
    [
        pytest.param(protocol, sender, receiver, id=f"{program(sender)}-to-{program(receiver)}-over-{protocol}")
        for protocol, senders in SENDERS.items()
        for sender in senders
        for receiver in RECEIVERS[protocol]
    ],
)
def test_each_distinct_line_arrives_once(pipeline, lines, protocol, sender, receiver):
    require(program(sender))
    (listener, _, transport), port = protocol.partition("-"), RECEIVERS[protocol][receiver]

    def next_hop(config):
        if transport:
            config["listen"]["otlp"]["to"] = {"address": f"127.0.0.1:{pipeline.ports[port]}", "protocol": transport}

    pipeline.write(lines)
    pipeline.shipper(receiver, port, change=defaults)
    server = pipeline.sidecar(SIDECARS[listener], next_hop)
    pipeline.shipper(sender, change=defaults)
    eventually(lambda: server.metric("received_records_total") >= len(lines) or time.sleep(0.2), 120)
    pipeline.wait_for(lines)
    assert sorted(pipeline.lines()) == sorted(set(lines))
    assert server.metric("refusals_total") == 0


@pytest.mark.parametrize(
    ("source", "sender", "target", "receiver"),
    [
        pytest.param(source, sender, target, receiver, id=f"{program(sender)}-{source}-to-{program(receiver)}-{target}")
        for source in ("forward", "otlp-grpc", "vector")
        for sender in [SENDERS[source][-1 if source == "otlp-grpc" else 0]]
        for target, receivers in RECEIVERS.items()
        for receiver in receivers
        if source[:4] != target[:4]
    ],
)
def test_each_distinct_line_arrives_once_in_another_protocol(pipeline, lines, source, sender, target, receiver):
    require(program(sender))
    (kind, _, transport), port = target.partition("-"), RECEIVERS[target][receiver]

    def next_hop(config):
        to = {"type": kind, "address": f"127.0.0.1:{pipeline.ports[port]}"}
        config["listen"][source.partition("-")[0]]["to"] = to | ({"protocol": transport} if transport else {})

    def any_tag(config):
        return defaults(config.replace("<match app>", "<match *>") if isinstance(config, str) else config)

    pipeline.write(lines)
    pipeline.shipper(receiver, port, change=any_tag)
    server = pipeline.sidecar(SIDECARS[source.partition("-")[0]], next_hop)
    pipeline.shipper(sender, change=defaults)
    pipeline.wait_for(lines)
    assert sorted(pipeline.lines()) == sorted(set(lines))
    assert server.metric("refusals_total") == server.metric("retries_total") == 0
