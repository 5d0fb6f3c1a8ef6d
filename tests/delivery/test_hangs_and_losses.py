"""Ways in which a plain relay hangs or loses records."""

import itertools
import signal

import pytest

from tests.support.forward import ForwardClient, frame, packb
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS, wrapped

STATE = {"state": {"dir": "state"}}


def test_partial_frames_that_fill_the_budget_do_not_deadlock(start, background):
    relay = start("forward", {"max_in_flight": "256KiB"})
    frames = [frame(wrapped([{"k": number, "pad": "x" * 400_000}])) for number in range(60)]
    clients = [relay.client() for _ in frames]
    for client, data in zip(clients, frames, strict=True):
        client.write(data[:20_000])
    eventually(lambda: relay.server.metric("in_flight_bytes") >= 256 << 10)

    def finish(client, data):
        with client:
            client.write(data[20_000:])
            return client.read()

    finishing = [background(finish, *pair) for pair in zip(clients, frames, strict=True)]
    assert [future.result() for future in finishing] == [{"ack": "id"}] * 60
    assert sorted(record["k"] for record in relay.received()) == list(range(60))


@pytest.mark.parametrize("protocol", ["vector", "otlp-grpc"])
def test_calls_past_the_cap_get_a_code_that_is_retried(start, background, protocol):
    relay = start(protocol, {"limits": {"connections": 1}})
    relay.decide(lambda records: "hold")
    first = background(relay.send, [{"k": 1}])
    eventually(lambda: relay.sink.seen)
    with relay.client() as client:
        assert client.call(b"") == "UNAVAILABLE"
    relay.sink.release()
    assert first.result()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_output_that_the_next_hop_sits_on_is_spooled_and_outlives_a_crash(start, protocol):
    relay = start(protocol, STATE, to={"spool_after": "100ms"})
    relay.decide(lambda records: "hold")
    assert relay.send([{"k": 1}, {"k": 1}])
    relay.server.kill()
    relay.sink.stop()
    relay.sink.release()
    relay.start()
    assert eventually(relay.received) == [{"k": 1}]


def test_one_fluent_bit_as_sender_and_next_hop_reloads_and_stops_without_a_hang_or_a_loss(pipeline):
    written = []

    def interrupt(number):
        """The signal comes while Fluent Bit waits for an acknowledgement that needs its own input."""
        fresh = [f"line {len(written) + offset}" for offset in range(3000)]
        written.extend(fresh)
        server.process.send_signal(signal.SIGSTOP)
        pipeline.write(fresh * 2)
        eventually(lambda: any(fresh[-1].encode() in chunk for chunk in buffered()), 60)
        pauses = shipper.log.count("pausing forward")
        shipper.process.send_signal(number)
        eventually(lambda: shipper.log.count("pausing forward") > pauses, 60)
        server.process.send_signal(signal.SIGCONT)

    def buffered():
        for path in (pipeline.folder / "buffer").glob("tail.*/*"):
            try:
                yield path.read_bytes()
            except FileNotFoundError:
                continue

    server = pipeline.sidecar("fluent-bit/one-instance/sidecar.yaml")
    shipper = pipeline.shipper("fluent-bit/one-instance/fluent-bit.yaml", 24224)
    pipeline.write(["first"])
    pipeline.wait_for(["first"])

    interrupt(signal.SIGHUP)
    pipeline.wait_for(written)
    assert server.metric("spooled_total")

    interrupt(signal.SIGTERM)
    assert shipper.process.wait(60) == 0
    eventually(lambda: server.metric("store_bytes") and server.metric("received_records_total") > 2 * len(written))
    for path in (pipeline.folder / "buffer").glob("tail.*/*"):  # so that only the sidecar has them
        path.unlink()
    shipper.start()
    pipeline.wait_for(written)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_record_that_cannot_fit_is_a_dead_letter_and_the_rest_go_on(start, protocol):
    relay = start(protocol, STATE)
    assert relay.send([{"k": 1}, {"k": 2, "pad": "x" * 7_000_000}, {"k": 3}])
    assert sorted(record["k"] for record in relay.received()) == [1, 3]
    assert relay.server.metric("dead_letter_records_total") == 1
    assert relay.send([{"k": 2}])
    assert relay.received()[2:] == [{"k": 2}]


def test_a_record_too_deep_for_fluent_bit_is_a_dead_letter_and_the_rest_go_on(pipeline):
    deep, numbers = "bottom", itertools.count()
    for _ in range(62):
        deep = {"in": deep}
    pipeline.shipper("fluent-bit/forward/receiver.yaml", 24224)
    server = pipeline.sidecar("fluent-bit/forward/sidecar.yaml", lambda config: config.update(STATE))
    with ForwardClient(server.port("forward"), 120) as client:
        assert client.send([{"log": "warm"}])
        client.write(frame([{"log": "before"}, {"log": "deep", "in": deep}, {"log": "after"}]))
        assert client.read() == {"ack": "id"}
        eventually(lambda: client.send([{"log": str(next(numbers)) * 400}]) and server.metric("dead_letters"), 60)
    assert server.metric("dead_letter_records_total") == 1
    pipeline.wait_for(["before", "after"])


def test_equal_payloads_with_equal_ids_are_not_taken_for_retries(start):
    relay = start("forward", {"tenants": {}})
    with relay.client() as client:
        client.write(packb(["app", 5, {"same": 1}, {"chunk": "same"}]) * 1000)
        assert [client.read() for _ in range(1000)] == [{"ack": "same"}] * 1000
    assert relay.sink.records == [{"same": 1}] * 1000


def test_queued_messages_with_one_tag_leave_as_one_frame(start):
    relay = start("forward", {"tenants": {}})
    relay.sink.stop()
    tags = ["a"] * 100 + ["b"] * 100
    with relay.client() as client:
        client.write(b"".join(packb([tag, 5, {"n": n}, {"chunk": str(n)}]) for n, tag in enumerate(tags)))
        eventually(lambda: relay.server.metric("received_records_total") == 200)
        relay.sink.start()
        assert [client.read() for _ in tags] == [{"ack": str(n)} for n in range(200)]
    assert [(tag, len(entries)) for tag, entries, *_ in relay.sink.frames] == [("a", 100), ("b", 100)]
