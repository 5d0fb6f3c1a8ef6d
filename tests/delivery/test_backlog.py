"""Released records that wait for a caller of Process."""

import contextlib
import queue
import sqlite3

import grpc
import pytest

from sidecar.client import Client
from sidecar.v1 import processor_pb2 as pb
from sidecar.v1.processor_pb2_grpc import ProcessorStub
from tests.support.forward import unpack_all
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually

COLLECT = {"type": "aggregate", "fields": ["k"], "target": "all", "window": "1h", "max_size": "1MB"}
LARGE = [{"k": k, "pad": "x" * 100_000} for k in range(120)]


def stock_stub(server):
    """It refuses a message past 4 MiB."""
    return ProcessorStub(grpc.insecure_channel(server.address("grpc")))


def holding(serve, **options):
    server = serve({"tenants": {"default": {"rules": [COLLECT]}}, **options})
    for first in range(0, len(LARGE), 30):
        stock_stub(server).Process(request(LARGE[first : first + 30]))
    return server


def keys(records):
    return [item["k"] for record in records for item in record["all"]]


@pytest.mark.parametrize("call", ["Process", "Flush"])
def test_a_stock_client_gets_a_large_backlog_in_pages(serve, call):
    server = holding(serve)
    stub, got, response = stock_stub(server), [], pb.ProcessResponse(more=True)
    server.admin("/drain?wait=0", "POST")
    while response.more:
        ids = {"chunk_id": str(len(got)), "will_confirm": True, "delivered": [response.chunk_id]}
        response = (
            stub.Process(pb.ProcessRequest(**ids))
            if call == "Process"
            else stub.Flush(pb.FlushRequest(paged=True, **ids))
        )
        got += [record for *_, record in released(response)]
    assert keys(got) == list(range(120))


def test_a_stream_pushes_the_next_page_when_the_last_is_confirmed(serve):
    server, requests, got = holding(serve), queue.Queue(), []
    server.admin("/drain?wait=0", "POST")
    requests.put(pb.ProcessRequest(chunk_id="first", will_confirm=True))
    for response in stock_stub(server).ProcessStream(iter(requests.get, None), timeout=60):
        got += [record for *_, record in released(response)]
        if response.chunk_id:
            requests.put(pb.ProcessRequest(delivered=[response.chunk_id]) if len(got) < 120 else None)
    assert keys(got) == list(range(120))


def test_a_page_that_was_never_confirmed_comes_back_in_pages(serve):
    server = holding(serve, retry_window="200ms")
    assert len(released(stub_for(server).Flush(pb.FlushRequest(chunk_id="all", will_confirm=True)))) == 120
    eventually(lambda: server.metric("unconfirmed_answers_total"))
    pages = [stock_stub(server).Process(request([])) for _ in range(5)]
    assert keys(record for page in pages for *_, record in released(page)) == list(range(120))


@pytest.mark.parametrize("state", [True, False])
def test_batches_that_one_small_chunk_closes_are_paged_too(serve, state):
    rules = [COLLECT | {"max_count": 2}]
    server = serve({"state": state, "accept_loss": True, "tenants": {"default": {"rules": rules}}})
    stub = stock_stub(server)
    for first in range(0, len(LARGE), 30):
        stub.Process(request(LARGE[first : first + 30]))
    pages = [stub.Process(request([{"k": k} for k in range(120)])), *(stub.Process(request([])) for _ in range(4))]
    got = [record for page in pages for record in unpack_all(page.chunk) + [r for *_, r in released(page)]]
    assert keys(got) == [k for k in range(120) for _ in range(2)]


def test_batches_that_wait_for_a_later_page_outlive_a_kill(serve):
    """The small records enter and leave their rule in one step, so only the batches can be stored."""
    server = serve({"tenants": {"default": {"rules": [COLLECT | {"max_count": 2}]}}})
    stub = stock_stub(server)
    for first in range(0, len(LARGE), 30):
        stub.Process(request(LARGE[first : first + 30]))
    page = stub.Process(request([{"k": k, "small": True} for k in range(120)]))
    server.kill()
    assert page.more
    stub, got = stub_for(server.start()), kept(page) + [record for *_, record in released(page)]

    def has_all():
        """Stored records come back as there is room for them, so one call may not get them all."""
        got.extend(record for *_, record in released(stub.Flush(pb.FlushRequest())))
        return {item["k"] for batch in got for item in batch["all"] if "small" in item} == set(range(120))

    eventually(has_all)


def test_the_client_flushes_every_page(serve):
    with Client(holding(serve).address("grpc")) as client:
        answers = list(client.flush())
    assert len(answers) > 1 and keys(r.fields for answer in answers for r in answer.records) == list(range(120))


def test_a_caller_that_never_confirms_is_pushed_back_alone_until_somebody_collects(serve):
    rules = [COLLECT | {"max_count": 1}]
    server = serve({"max_size": "1MiB", "max_in_flight": "1MiB", "tenants": {"default": {"rules": rules}}})
    stub, taken = stub_for(server), []
    with pytest.raises(grpc.RpcError) as refusal:
        for record in LARGE:
            stub.Process(request([record], tenant="bad", chunk_id=str(record["k"]), will_confirm=True))
            taken.append(record["k"])
            assert kept(stub.Process(request([{"k": 1}], tenant="good")))
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE and "`delivered`" in refusal.value.details()
    assert len(taken) < 20 and kept(stub.Process(request([{"k": 1}], tenant="good")))
    collected = keys(record for *_, record in released(stub.Flush(pb.FlushRequest(tenant="bad"))))
    assert sorted(collected) == taken[: len(collected)] and len(collected) >= len(taken) - 1
    assert stub.Process(request([{"k": 1}], tenant="bad")).counts.absorbed == 1


def test_a_commit_that_fails_holds_up_only_the_tenant_that_needs_it(serve):
    server = serve({"state": {"dir": "state"}, "tenants": {"holder": {"rules": [COLLECT]}}})
    stub = stub_for(server)
    with contextlib.closing(sqlite3.connect(server.folder / "state" / "state.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = stub.Process.future(request([{"k": 1}], tenant="holder"))
        eventually(lambda: server.metric("rule_absorbed_records_total"))
        assert kept(stub.Process(request([{"k": 2}], tenant="other"), timeout=20)) == [{"k": 2}]
        assert not waiting.done()
    assert waiting.result().counts.absorbed == 1


def test_a_caller_that_times_out_on_a_long_chunk_finds_it_done_once(serve):
    server = serve({"tenants": {"default": {"rules": [{"type": "aggregate", "merge": {"n": "sum"}, "window": "1h"}]}}})
    stub, sent = stub_for(server), request([{"n": 1}] * 200_000, chunk_id="1")
    first = stub.Process.future(sent)
    eventually(lambda: server.metric("received_records_total"))
    first.cancel()
    assert stub.Process(sent).counts.absorbed == 200_000
    assert released(stub.Flush(pb.FlushRequest())) == [("default", "", {"n": 200_000})]


def test_a_caller_that_confirms_is_never_pushed_back_by_what_timers_release(serve):
    server = serve({"tenants": {"default": {"max_size": "1MiB", "rules": [COLLECT | {"window": "100ms"}]}}})
    stub = stub_for(server)
    for round_number in range(8):
        for records in (LARGE[:7], [{"k": "small"}]):
            ids = {"chunk_id": f"{round_number} {len(records)}", "will_confirm": True}
            stub.Process(request(records, **ids))
            stub.Process(pb.ProcessRequest(delivered=[ids["chunk_id"]]))
            eventually(lambda: not server.metric("rule_held_records"))
    assert not server.metric("refusals_total")


def test_a_chunk_that_is_refused_for_one_tenant_is_not_counted_for_another(serve):
    tenants = {"bad": {"max_size": "100KiB", "rules": [COLLECT | {"max_count": 1}]}, "good": {"rules": [COLLECT]}}
    server = serve({"max_in_flight": "64KiB", "tenant_from": "t", "tenants": tenants})
    stub = stub_for(server)
    with pytest.raises(grpc.RpcError):
        for record in LARGE:
            stub.Process(request([record], tenant="bad", chunk_id=str(record["k"]), will_confirm=True))
            stub.Process(request([], tenant="other", chunk_id=str(record["k"])))
    with pytest.raises(grpc.RpcError):
        stub.Process(request([{"t": "good", "k": 1}] * 3000 + [{"t": "bad", "k": 1}]))
    assert server.metric("received_records_total", tenant="good") == 0
