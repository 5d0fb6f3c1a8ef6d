import signal
import threading
from datetime import UTC, datetime

import grpc
import pytest

from sidecar.client import AsyncClient, Client, ClientError, Counts, Record
from tests.support.forward import event_time, packb

RULES = [{"type": "deduplicate", "fields": ["k"]}, {"type": "aggregate", "value": "v", "target": "vs", "window": "1h"}]


@pytest.fixture
def server(serve):
    return serve({"tenants": {"default": {"rules": RULES}}})


def fields(answers):
    return [record.fields for answer in answers for record in answer.records]


def test_it_batches_confirms_and_flushes(server):
    with Client(server.address("grpc"), tenant="t", batch_records=2) as client:
        answers = list(client.process([{"k": 1}, {"k": 1}, {"k": 2}, {"k": 3, "v": "held"}, {"k": 2}]))
        assert [answer.counts for answer in answers] == [Counts(2, 1, 1, 0), Counts(2, 1, 0, 1), Counts(1, 0, 1, 0)]
        assert fields(answers) == [{"k": 1}, {"k": 2}]
        assert fields(client.flush()) == [{"vs": ["held"]}]
        assert server.metric("in_flight_bytes") == 0  # no answer is kept, so all were confirmed


async def test_the_asyncio_client_does_the_same(server):
    async with AsyncClient(server.address("grpc"), tenant="t", batch_bytes=1) as client:
        answers = [answer async for answer in client.process([{"k": 1}, {"k": 1}, {"k": 2, "v": 5}])]
        assert len(answers) == 3
        assert fields(answers + [answer async for answer in client.flush()]) == [{"k": 1}, {"vs": [5]}]
    assert server.metric("in_flight_bytes") == 0


def test_times_tags_and_stray_bytes_come_back(server):
    sent = [(datetime(2026, 1, 1, tzinfo=UTC), {"k": "\udcff"}), (12.5, {"k": 2})]
    with Client(server.address("grpc")) as client:
        (answer,) = client.process(sent, tag="web")
        assert answer.records == [
            Record("web", 1767225600 * 10**9, sent[0][1]),
            Record("web", 12_500_000_000, {"k": 2}),
        ]
        (answer,) = client.process_chunk(packb([[[event_time(1, 2), {}], {"k": 3}], [7, {"k": 4}]]))
        assert answer.records == [Record("", 10**9 + 2, {"k": 3}), Record("", 7 * 10**9, {"k": 4})]


def test_an_answer_that_was_not_shipped_comes_again(server):
    with Client(server.address("grpc")) as client:
        with pytest.raises(ConnectionError):
            for _ in client.process([{"k": 1}]):
                raise ConnectionError
        assert fields(client.process([{"k": 1}, {"k": 2}])) == [{"k": 1}, {"k": 2}]


def test_it_retries_until_the_server_is_back(server):
    server.kill()
    restart = threading.Timer(0.3, server.start)
    restart.start()
    with Client(server.address("grpc")) as client:
        assert fields(client.process([{"k": 1}])) == [{"k": 1}]
    restart.join()


def test_a_chunk_whose_answer_was_lost_is_sent_again_under_its_id(server):
    with Client(server.address("grpc"), timeout_seconds=3, retry_seconds=0) as client:
        assert fields(client.process([{"k": 0}])) == [{"k": 0}]
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ClientError) as caught:
            list(client.process([{"k": 1}]))
        assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
        server.process.send_signal(signal.SIGCONT)
        assert fields(client.flush()) == [{"k": 1}]


def test_a_refused_chunk_is_an_error_and_is_not_sent_again(server):
    with Client(server.address("grpc")) as client:
        with pytest.raises(ClientError, match="INVALID_ARGUMENT: offset 0"):
            list(client.process_chunk(b"\xc1"))
        assert fields(client.process([{"k": 1}])) == [{"k": 1}]


def test_a_new_client_can_send_again_what_a_closed_one_never_shipped(server):
    with pytest.raises(ConnectionError), Client(server.address("grpc")) as client:
        for _ in client.process([{"k": 1}]):
            raise ConnectionError
    client.close()
    with Client(server.address("grpc")) as client:
        assert fields(client.process([{"k": 1}, {"k": 1}])) == [{"k": 1}]


@pytest.mark.parametrize(
    ("bad", "error"),
    [({"k": "x" * (3 << 20)}, ClientError), ({"k": object()}, TypeError), ("line", TypeError)],
    ids=["too large for gRPC", "not msgpack", "no record"],
)
def test_a_bad_record_takes_no_other_with_it_and_blocks_nothing(serve, bad, error):
    server = serve({"limits": {"chunk_size": "64KiB"}, "tenants": {"default": {"rules": RULES}}})
    records, shipped = iter([{"k": 1}, bad, {"k": 2}]), []
    with Client(server.address("grpc"), retry_seconds=0) as client:
        with pytest.raises(error):
            for answer in client.process(records):
                shipped += fields([answer])
        assert shipped + fields(client.process(records)) == [{"k": 1}, {"k": 2}]


def test_a_flush_gives_all_that_is_held_however_small_chunks_must_be(serve):
    rules = [{"type": "aggregate", "value": "v", "target": "values", "window": "1h"}]
    server = serve({"limits": {"chunk_size": "4KiB"}, "tenant_from": "team", "tenants": {"default": {"rules": rules}}})
    with Client(server.address("grpc"), batch_records=1) as client:
        assert not any(a.records for a in client.process({"team": f"t{n}", "v": "x" * 3000} for n in range(40)))
        assert sum(len(answer.records) for answer in client.flush()) == 40
