"""The real OpenTelemetry Collector, from the files in examples/otelcol."""

import pytest

from tests.support.forward import ForwardClient, event_time, packb
from tests.support.programs import eventually

TRANSPORTS = ["grpc", "http"]
COMPRESSIONS = {
    "grpc": ["none", "gzip"],
    "http": ["none", "gzip", "zstd", "zlib", "deflate", "snappy", "x-snappy-framed", "lz4"],
}


def lines(start, stop):
    return [f"order {number} was declined" for number in range(start, stop)]


def start_sidecar(pipeline, transport, more=None, **to):
    def change(config):
        address = f"127.0.0.1:{pipeline.ports[4317 if transport == 'grpc' else 4318]}"
        config["listen"]["otlp"]["to"] = {"address": address, "protocol": transport, **to}
        config.update(more or {})

    return pipeline.sidecar("otelcol/sidecar.yaml", change)


def start_sender(pipeline, transport, **exporter):
    def change(config):
        config["exporters"][f"otlp_{transport}"] |= exporter

    return pipeline.shipper(f"otelcol/sender-{transport}.yaml", change=change)


def start_receiver(pipeline):
    return pipeline.shipper("otelcol/receiver.yaml", 4317, 4318)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nothing_is_missing_when_the_next_hop_stops_and_the_sidecar_is_killed(pipeline, transport):
    receiver, server = start_receiver(pipeline), start_sidecar(pipeline, transport, compression="gzip")
    pipeline.write(lines(0, 2000) * 2)
    start_sender(pipeline, transport)
    pipeline.wait_for(lines(0, 2000))
    receiver.stop()
    pipeline.write(lines(2000, 4000) * 2)
    eventually(lambda: server.metric("retries_total"), 60)
    server.kill()
    receiver.start()
    server.start()
    pipeline.wait_for(lines(0, 4000))


@pytest.mark.parametrize(
    ("transport", "compression"), [(transport, each) for transport in TRANSPORTS for each in COMPRESSIONS[transport]]
)
def test_each_compression_is_read(pipeline, transport, compression):
    start_receiver(pipeline)
    server = start_sidecar(pipeline, transport)
    pipeline.write(lines(0, 500))
    sender = start_sender(pipeline, transport, compression=compression)
    eventually(lambda: len(pipeline.lines()) >= 500 or "Exporting failed" in sender.log, 60)
    assert sorted(pipeline.lines()) == sorted(lines(0, 500)), sender.log
    assert server.metric("refusals_total") == 0


@pytest.mark.parametrize("compression", ["zstd", "snappy"])
def test_a_compression_that_grpc_cannot_read_is_named_in_the_log(pipeline, compression):
    server = start_sidecar(pipeline, "grpc")
    pipeline.write(lines(0, 10))
    start_sender(pipeline, "grpc", compression=compression)
    cause = eventually(lambda: server.logged("refused a sender"), 60)[0]["cause"]
    assert compression in cause and "gzip" in cause


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_more_senders_than_the_limit_are_counted_and_send_again(pipeline, transport):
    """The exporter makes ten calls at once, and they stay open while the next hop is down."""
    server = start_sidecar(pipeline, transport, {"limits": {"connections": 2}})
    pipeline.write(lines(0, 5000))
    sender = start_sender(pipeline, transport, retry_on_failure={"initial_interval": "200ms", "max_interval": "1s"})
    eventually(lambda: "Exporting failed" in sender.log, 60)
    assert "Dropping data" not in sender.log
    assert server.metric("refusals_total")
    start_receiver(pipeline)
    pipeline.wait_for(lines(0, 5000))


def test_it_takes_fluent_bits_entries_over_forward(pipeline):
    pipeline.shipper("otelcol/receiver-forward.yaml", 24224)
    server = pipeline.sidecar("fluent-bit/forward/sidecar.yaml")
    entries = [[[event_time(1_700_000_000), {}], {"log": line}] for line in lines(0, 100)]
    with ForwardClient(server.port("forward")) as client:
        client.write(packb(["app", entries * 2, {"chunk": "id"}]))
        assert client.read() == {"ack": "id"}
    pipeline.wait_for(lines(0, 100))
    assert pipeline.lines() == lines(0, 100)
