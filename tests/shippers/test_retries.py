"""Real senders whose requests have no id time out and try again, with the very same bytes."""

import pytest

from tests.support.programs import eventually
from tests.support.recall import recall

LINES = 50


def impatient_collector(config):
    (exporter,) = config["exporters"].values()
    exporter["timeout"] = "2s"
    exporter["retry_on_failure"] |= {"initial_interval": "200ms", "max_interval": "1s"}


def impatient_vector(config):
    config["sinks"]["sidecar"]["request"] = {"timeout_secs": 2, "retry_max_duration_secs": 1}


def impatient_fluent_bit(config):
    config["service"]["scheduler.cap"] = 2
    config["pipeline"]["outputs"][0]["net.io_timeout"] = "2s"


@pytest.mark.parametrize(
    ("sender", "change"),
    [
        ("otelcol/sender-grpc.yaml", impatient_collector),
        ("otelcol/sender-http.yaml", impatient_collector),
        ("vector/native/sender.yaml", impatient_vector),
        ("fluent-bit/otlp/sender.yaml", impatient_fluent_bit),
    ],
)
def test_retries_are_retained_once_and_recalled_once_after_a_crash(pipeline, sender, change):
    """There is no next hop, so no request is ever answered."""
    pipeline.write(["disk full"] * LINES)
    server = pipeline.sidecar(
        f"{sender.rpartition('/')[0]}/sidecar.yaml", lambda config: config.update(retain={"dir": "retained"})
    )
    pipeline.shipper(sender, change=change)
    eventually(lambda: server.metric("received_records_total") >= 3 * LINES, 60)
    assert server.metric("retained_records_total") == LINES - 1
    server.kill()
    server.start()
    eventually(lambda: server.metric("retained_records_total") == LINES - 1, 60)
    assert len(recall("--dir", server.folder / "retained")) == LINES - 1
