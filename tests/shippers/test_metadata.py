"""Fluent Bit's metadata and groups, sent with no option to each program that receives Forward."""

import pytest

from tests.support.forward import ForwardClient, event_time, packb
from tests.support.programs import eventually

GROUP = [[event_time(2**32 - 1), {"schema": "otlp"}], {"resource": {"attributes": {"host": "a"}}}]
GROUP_END = [[event_time(2**32 - 2), {}], {}]
LOGS = [[[event_time(1_700_000_000), {"otlp": {"severity_number": 9}}], {"log": f"line {n}"}] for n in range(10)]


def send(server):
    with ForwardClient(server.port("forward"), timeout=20) as client:  # less than `to.timeout`
        client.write(packb(["app", [GROUP, *LOGS, GROUP_END], {"chunk": "id"}]))
        assert client.read() == {"ack": "id"}
    assert not server.metric("retries_total")


def skipping_invalid_events(text):
    """That is the default in later releases."""
    return text.replace("@type forward", "@type forward\nskip_invalid_event true")


@pytest.mark.parametrize(
    ("receiver", "change"),
    [
        ("fluentd/receiver.conf", None),
        ("fluentd/receiver.conf", skipping_invalid_events),
        ("vector/fluent/receiver.yaml", None),
    ],
)
def test_fluentd_and_vector_get_them_as_fields(pipeline, receiver, change):
    pipeline.shipper(receiver, 24224, change=change)
    send(pipeline.sidecar(f"{receiver.rpartition('/')[0]}/sidecar.yaml"))
    pipeline.wait_for(record["log"] for _, record in LOGS)
    arrived = [(each["log"], each["severity_number"], each["resources"]) for each in pipeline.records()]
    assert arrived == [(record["log"], 9, {"host": "a"}) for _, record in LOGS]


def test_fluent_bit_gets_them_as_they_are(pipeline, sink):
    def passing_on(config):
        output = {"name": "forward", "match": "*", "host": "127.0.0.1", "port": sink.port, "require_ack_response": True}
        config["pipeline"]["outputs"] = [output]

    pipeline.shipper("fluent-bit/forward/receiver.yaml", 24224, change=passing_on)
    send(pipeline.sidecar("fluent-bit/forward/sidecar.yaml"))
    assert eventually(lambda: sink.entries) == [GROUP, *LOGS, GROUP_END]
