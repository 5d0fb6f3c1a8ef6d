"""A Forward sender that asks for no acknowledgements never sends a record again."""

import pytest

from tests.support.forward import ForwardClient, frame
from tests.support.programs import eventually
from tests.support.state import DEDUPLICATE, keyed, query, relay, stored


@pytest.mark.parametrize("hop", ["down", "hanging"])
@pytest.mark.parametrize("end", ["kill", "stop"])
def test_its_records_outlive_the_server_while_the_next_hop_fails(serve, sink, hop, end):
    """It sends several times what fits in memory."""
    sink.policy = lambda *_: "hold"
    if hop == "down":
        sink.stop()
    server = serve(relay(sink, DEDUPLICATE, max_in_flight="256KiB", grace="2s"))
    records = [{"k": number, "text": "x" * 1000} for number in range(1000)]
    with ForwardClient(server.port("forward")) as client:
        for start in range(0, len(records), 20):
            client.write(frame(records[start : start + 20], chunk=None))
        eventually(lambda: stored(server) == {"queued": len(records)})
    getattr(server, end)()
    sink.stop()
    sink.release()
    sink.start()
    server.start()
    eventually(lambda: not stored(server))
    assert sink.records == records


def test_a_healthy_next_hop_keeps_its_chunks_off_the_disk(serve, sink):
    """A row's id counts all the rows that were ever put."""
    server = serve(relay(sink))
    with ForwardClient(server.port("forward")) as client:
        for number in range(100):
            client.write(frame(keyed(number), chunk=None))
            eventually(lambda number=number: len(sink.records) > number)
        sink.policy = lambda *_: "hold"
        client.write(frame(keyed("last"), chunk=None))
        eventually(lambda: sink.seen > 100 and stored(server))
    assert query(server, "SELECT max(id) FROM items")[0][0] < 50


def test_the_tenants_of_other_senders_are_not_spooled(serve, sink):
    sink.stop()
    server = serve(relay(sink, tenant_from="ns"))
    with ForwardClient(server.port("forward")) as careful, ForwardClient(server.port("forward")) as careless:
        careful.write(frame([{"ns": "careful"}]))
        eventually(lambda: server.metric("received_records_total"))
        careless.write(frame([{"ns": "careless"}], chunk=None))
        eventually(lambda: stored(server))
    assert query(server, "SELECT tenant FROM items") == [("careless",)]
