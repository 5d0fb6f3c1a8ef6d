"""The Processor API, through a real server."""

import asyncio
import json
import queue
import subprocess

import grpc
import psutil
import pytest

from sidecar.config.teams import Teams
from sidecar.delivery.backpressure import Reservation
from sidecar.kernel.types import Bounds
from sidecar.net.runtime import Runtime
from sidecar.server.wiring import Components
from sidecar.v1 import processor_pb2 as pb
from sidecar.wire.forward import ForwardCodec, frames
from tests.support import captures
from tests.support.forward import event_time, packb, unpack_all
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually, require
from tests.support.rules import config_of
from tests.support.server import Server

DEDUPLICATE = {"type": "deduplicate", "fields": ["k"]}
COLLECT = {"type": "aggregate", "value": "v", "target": "vs", "window": "1h"}
A, B, C = ({"k": letter} for letter in "abc")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each test uses tenant names of its own."""
    config = {
        "limits": {"chunk_size": "1MiB", "chunk_records": 10_000},
        "tenant_from": "ns",
        "tenants": {
            "default": {"rules": [DEDUPLICATE]},
            "whole": {"match": ["whole-*"], "rules": [{"type": "deduplicate"}]},
            "hold": {"match": ["hold-*"], "rules": [COLLECT]},
            "timer": {"match": ["timer-*"], "rules": [{**COLLECT, "window": "200ms"}]},
            "lines": {"rules": [{"type": "deduplicate", "fields": ["log"]}]},
        },
    }
    started = Server(tmp_path_factory.mktemp("server"), config).start()
    yield started
    assert started.stop() == 0
    assert '"exception"' not in started.stderr


@pytest.fixture
def stub(server):
    return stub_for(server)


def refusal(call, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(message)
    return caught.value.code(), caught.value.details()


SHAPES = {
    "bare": lambda record: record,
    "entry": lambda record: [event_time(5, 7), record],
    "seconds": lambda record: [5, record],
    "metadata": lambda record: [[event_time(5), {"m": 1}], record],
}


@pytest.mark.parametrize("in_array", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 40])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_chunk_is_answered_in_the_shape_it_came_in(stub, shape, count, in_array):
    def chunk(records):
        values = list(map(SHAPES[shape], records))
        return packb(values) if in_array else b"".join(map(packb, values))

    records = [{"k": index // 2, "n": index} for index in range(count)]
    response = stub.Process(pb.ProcessRequest(tenant=f"{shape}{count}{in_array}", chunk=chunk(records)))
    assert response.chunk == chunk(records[::2])
    assert response.counts == pb.Counts(received=count, kept=len(records[::2]), suppressed=count // 2)


def test_widths_repeated_keys_and_stray_bytes_are_kept_and_do_not_hide_a_repeat(stub):
    wide = b"\xdf\0\0\0\2\xd9\x01k\xa1x\xa1k\xdb\0\0\0\2\xff\xfe"
    narrow = b"\x81\xa1k\xa2\xff\xfe"
    assert stub.Process(pb.ProcessRequest(tenant="widths", chunk=wide + narrow)).chunk == wide


@pytest.mark.parametrize(
    "name", [name for name in captures.FORWARD if name.startswith("fwd_") and name != "fwd_metrics"]
)
def test_the_entries_that_fluent_bit_sends_are_deduplicated(stub, name):
    entries = b"".join(ForwardCodec().pack(f.chunk).payload for f in frames(captures.capture(name), Bounds()))
    distinct, resource = {}, None  # the resource of a group is part of a whole-record key
    for entry in captures.expected(name, "log", "group_start"):
        if entry["kind"] == "group_start":
            resource = entry["record"]
        else:
            distinct.setdefault(json.dumps([resource, entry["record"]], sort_keys=True), entry["record"])
    first, second = (stub.Process(pb.ProcessRequest(tenant=f"whole-{name}", chunk=entries)) for _ in range(2))
    markers = [e["record"] for e in captures.expected(name, "group_start", "group_end")]
    assert [record for _, record in captures.spelled(first.chunk) if record not in markers] == list(distinct.values())
    assert (second.chunk, second.counts.suppressed) == (b"", len(captures.expected(name, "log")))


def test_a_group_keeps_its_markers_only_while_it_has_records(stub):
    def group(name, records):
        start = [[event_time(0xFFFFFFFF), {"schema": "otlp"}], {"resource": {"name": name}}]
        return [start, *([[event_time(5), {}], r] for r in records), [[event_time(0xFFFFFFFE), {}], {}]]

    chunk = packb(group("one", [A, A, B]) + group("two", [B]))
    response = stub.Process(pb.ProcessRequest(tenant="groups", chunk=chunk))
    assert kept(response) == [group("one", [A, B])]
    assert response.counts.received == 4


def test_lines_that_differ_only_slightly_are_each_kept_once(stub):
    endings = ["", " ", "\t", "\r", "\0", "\u00e9", "e\u0301", "\udcff", "\udcfe", "x" * 300]
    lines = [f"status {state} libc:{n}{end}" for state in ("ok", "OK") for n in range(100) for end in endings]
    response = stub.Process(request([{"log": line} for line in lines + lines[::-1]], tenant="lines"))
    assert [record["log"] for record in kept(response)] == lines


def test_tenants_in_one_chunk_share_no_key_and_keep_their_order(stub):
    records = [{"ns": ns, "k": k} for k in (1, 1, 2) for ns in ("mix-1", "mix-2")]
    assert kept(stub.Process(request(records))) == records[:2] + records[4:]
    assert kept(stub.Process(request(records, tenant="mix-named"))) == [records[0], records[4]]


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        (packb(A) + b"\x81\xa1k\xa5ab", "offset 8: the data ends inside a value"),
        (packb(A) + b"\xc1", "offset 5: byte 0xc1"),
        (packb(A) + packb([1, "text"]), "offset 7: the record is not a map"),
        (packb(A) + packb(["now", B]), "offset 6: expected a time"),
        (packb([A]) + packb(B), "offset 6: more data follows"),
        (packb(A) + b"\x81\xa1k" * 65 + b"\0", "limits.depth (64)"),
        (packb(A) + packb({"k": "x" * (1 << 20)}), "limits.chunk_size (1MiB)"),
        (packb(A) + b"\x80" * 10_000, "limits.chunk_records (10000)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chunk_is_refused_with_its_cause_and_changes_no_state(stub, chunk, cause):
    code, details = refusal(stub.Process, pb.ProcessRequest(tenant=cause, chunk=chunk))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in details
    assert kept(stub.Process(request([A], tenant=cause))) == [A]


@pytest.mark.parametrize(
    ("field", "limit"), [("tenant", "tenant_length"), ("tag", "tag_length"), ("chunk_id", "tenant_length")]
)
def test_a_long_name_is_refused(stub, field, limit):
    assert limit in refusal(stub.Process, request([A], **{field: "x" * 2000}))[1]


def test_a_compressed_request_is_read(stub):
    assert kept(stub.Process(request([A, A], tenant="gzip"), compression=grpc.Compression.Gzip)) == [A]
    assert kept(stub.Process(request([B, B], tenant="gzip"), compression=grpc.Compression.Deflate)) == [B]


def test_a_retry_gets_the_same_answer_and_changes_no_state(stub):
    sent = request([{"v": 1}, {"v": 2}], tenant="hold-retry", chunk_id="1")
    assert stub.Process(sent) == stub.Process(sent)
    assert released(stub.Flush(pb.FlushRequest(tenant="hold-retry"))) == [("hold-retry", "", {"vs": [1, 2]})]


def test_only_the_same_id_tenant_tag_and_bytes_make_a_retry(stub):
    assert kept(stub.Process(request([A], tenant="ids", chunk_id="1"))) == [A]
    assert kept(stub.Process(request([A], tenant="ids", chunk_id="1"))) == [A]
    assert kept(stub.Process(request([A, B], tenant="ids", chunk_id="1"))) == [B]
    assert kept(stub.Process(request([A], tenant="ids", chunk_id="1", tag="other"))) == []
    assert kept(stub.Process(request([A], tenant="ids"))) == []


def test_a_known_id_whose_answer_is_gone_has_nothing_suppressed(stub):
    sent = request([A, A], tenant="gone", chunk_id="1", will_confirm=True)
    assert kept(stub.Process(sent)) == [A]
    stub.Process(pb.ProcessRequest(tenant="gone", delivered=["1"]))
    assert kept(stub.Process(sent)) == [A, A]


def test_an_answer_never_confirmed_returns_its_held_records_and_its_keys_are_forgotten(serve):
    rules = [{"type": "deduplicate", "fields": ["v"]}, {**COLLECT, "max_count": 2}]
    server = serve({"retry_window": "300ms", "tenants": {"t": {"rules": rules}}})
    stub = stub_for(server)
    stub.Process(request([{"v": 1}], tenant="t"))
    assert kept(stub.Process(request([{"v": 2}], tenant="t", chunk_id="x", will_confirm=True))) == [{"vs": [1, 2]}]
    eventually(lambda: server.metric("unconfirmed_answers_total"))
    response = stub.Process(request([{"v": 1}], tenant="t"))
    assert released(response) == [("t", "", {"vs": [1, 2]})]
    assert response.counts.absorbed == 1


def test_a_flush_can_be_retried(stub):
    stub.Process(request([{"v": 1}], tenant="hold-flush", tag="a"))
    stub.Process(request([{"v": 2}], tenant="hold-flush", tag="b"))
    flush = pb.FlushRequest(tenant="hold-flush", chunk_id="f")
    want = [("hold-flush", "a", {"vs": [1]}), ("hold-flush", "b", {"vs": [2]})]
    assert released(stub.Flush(flush)) == released(stub.Flush(flush)) == want
    assert released(stub.Flush(pb.FlushRequest(tenant="hold-flush"))) == []


def test_a_timer_release_goes_to_the_next_caller_of_its_tenant_only(server, stub):
    stub.Process(pb.ProcessRequest(tenant="timer-1", tag="t", chunk=packb([event_time(5, 7), {"v": 1}])))
    eventually(lambda: server.metric("tenant_queued_bytes", tenant="timer"))
    assert not stub.Process(request([], tenant="timer-2")).released
    (release,) = stub.Process(request([], tenant="timer-1")).released
    assert unpack_all(release.chunk) == [[event_time(5, 7), {"vs": [1]}]]


def test_a_stream_answers_in_order_and_pushes_timer_releases(stub):
    requests = queue.Queue()
    responses = stub.ProcessStream(iter(requests.get, None), timeout=30)
    for number in (1, 2):
        requests.put(request([{"v": number, "ns": "timer-stream"}], chunk_id=str(number)))
    assert [next(responses).chunk_id for _ in range(2)] == ["1", "2"]
    push = next(responses)
    assert released(push) == [("timer-stream", "", {"vs": [1, 2]})]
    assert push.chunk_id not in ("", "1", "2")
    requests.put(None)
    assert list(responses) == []


def test_grpcurl_works_through_reflection(server):
    def grpcurl(*arguments):
        return subprocess.run([require("grpcurl"), "-plaintext", *arguments], capture_output=True, check=True).stdout

    address = server.address("grpc")
    assert b"sidecar.v1.Processor" in grpcurl(address, "list")
    assert json.loads(grpcurl(address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    answer = grpcurl("-d", '{"tenant": "curl", "chunk": "gaFrAYGhawE="}', address, "sidecar.v1.Processor/Process")
    assert json.loads(answer) == {"chunk": "gaFrAQ==", "counts": {"received": "2", "kept": "1", "suppressed": "1"}}


@pytest.mark.parametrize("kernel", ["python", "native"])
@pytest.mark.fresh
def test_a_flood_stays_within_the_budget_and_a_quiet_tenant_keeps_its_keys(serve, kernel):
    if kernel == "native":
        pytest.importorskip("sidecar.kernel._native")
    rules = [{"type": "deduplicate", "fields": ["k"], "window": "1h"}]
    server = serve({"max_size": "8MiB", "tenants": {"default": {"rules": rules}}}, {"SIDECAR_KERNEL": kernel})
    process, stub = psutil.Process(server.process.pid), stub_for(server)
    quiet = request([{"k": number} for number in range(1000)], tenant="quiet")
    assert process.memory_info().rss <= 80 << 20  # what the memory limit in the manual and the chart allows for it
    assert stub.Process(quiet).counts.kept == 1000
    idle = process.memory_info().rss
    for first in range(0, {"python": 120_000, "native": 600_000}[kernel], 1000):  # several times what fits
        stub.Process(request([{"k": number} for number in range(first, first + 1000)], tenant="loud"))
    assert process.memory_info().rss - idle <= (1.25 * 8 + 2) * 2**20  # 2 MiB for the calls
    assert stub.Process(request([{"k": 0}], tenant="loud")).counts.kept == 1
    assert stub.Process(quiet).counts.suppressed == 1000


@pytest.mark.parametrize(
    ("fields", "chunks"), [({"chunk": b"\x80" * 1000}, 1), ({"json": "{}\n" * 1000}, 2)], ids=["msgpack", "json"]
)
def test_a_call_of_tiny_records_counts_the_kernels_note_of_each(fields, chunks):
    async def held_bytes():
        runtime = Runtime(config_of([], listen={"grpc": {"address": "127.0.0.1:1"}}), None, None)
        [listener] = Components(runtime, Teams()).listeners
        with Reservation(runtime.backpressure, "grpc") as reservation:
            await listener._handle(pb.ProcessRequest(**fields).SerializeToString(), None, reservation)
            return runtime.memory.reading_bytes

    assert asyncio.run(held_bytes()) >= chunks * 1000 * 96
