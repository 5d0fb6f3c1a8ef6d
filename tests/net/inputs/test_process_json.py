"""The Processor API with JSON records, through a real server."""

import json
import queue
import subprocess

import grpc
import msgpack
import pytest

from sidecar.client import AsyncClient, Client, ClientError, Counts, Record
from sidecar.v1 import processor_pb2 as pb
from tests.support.forward import event_time, packb
from tests.support.process import released, request, stub_for
from tests.support.programs import require
from tests.support.server import Server

DEDUPLICATE = {"type": "deduplicate", "fields": ["k"]}
COLLECT = {"type": "aggregate", "value": "v", "target": "vs", "window": "1h", "fields": ["g"], "keep": ["g"]}


@pytest.fixture(scope="module", params=["python", "native"])
def server(request, tmp_path_factory):
    """Each test uses a tenant of its own."""
    if request.param == "native":
        pytest.importorskip("sidecar.kernel._native")
    tenants = {
        "default": {"rules": [DEDUPLICATE, COLLECT]},
        "edits": {"rules": [{"type": "remove", "fields": ["secret"]}]},
        "timer": {"rules": [COLLECT | {"window": "50ms"}]},
    }
    config = {"limits": {"chunk_size": "1MiB", "chunk_records": 5000, "depth": 8}, "tenant_from": "ns"}
    started = Server(
        tmp_path_factory.mktemp("server"), config | {"tenants": tenants}, {"SIDECAR_KERNEL": request.param}
    )
    yield started.start()
    started.kill()
    assert "Traceback" not in started.stderr and '"exception"' not in started.stderr, started.stderr


@pytest.fixture
def stub(server):
    return stub_for(server)


@pytest.fixture
def tenant(request):
    return f"t{abs(hash(request.node.name))}"


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def objects(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def released_json(response):
    assert not any(each.chunk for each in response.released)
    return [record for each in response.released for record in objects(each.json)]


def test_kept_records_come_back_as_they_were_written(stub, tenant):
    kept = ['{ "k":1.50, "é": "\\u00e9\u2028", "n": 123456789012345678901234567890 }\n', '{"z": 1e2, "z": [ ]}\n']
    same = '{"z": 100.0, "z": []}\n'
    response = stub.Process(pb.ProcessRequest(tenant=tenant, json=f'{kept[0]}\n{{"k": 1.5}}\n{kept[1]}{same}'))
    assert (response.json, response.chunk) == ("".join(kept) + same, b"")
    assert response.counts == pb.Counts(received=4, kept=3, suppressed=1)


RECORDS = [{"k": 1, "log": "a\nb, ]"}, {"k": 1}, {"k": 2, "in": [{"deep": None}]}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (lines(RECORDS), RECORDS[::2]),
        ("\ufeff\r\n" + lines(RECORDS).replace("\n", "\r\n \r\n").strip(), RECORDS[::2]),
        (json.dumps(RECORDS), RECORDS[::2]),
        ("\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"), RECORDS[::2]),
        (json.dumps(RECORDS[0], indent=2), RECORDS[:1]),
        (" [ ] ", []),
        ("", []),
        ("\n" * 6000 + "{}", [{}]),
        (json.dumps([{"a": 1, "b": 2}] * 5000), [{"a": 1, "b": 2}] * 5000),
        ("{}\n" * 5000, [{}] * 5000),
    ],
    ids=range(10),
)
def test_each_way_to_write_it(stub, tenant, text, expected):
    assert objects(stub.Process(pb.ProcessRequest(tenant=tenant, json=text)).json) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"k": 1}\n\n{"k": private}', "line 3 of `json` is not JSON: invalid character (byte 6)"),
        ('{"k": 1}\n{"k": "private', "line 2 of `json` is not JSON"),
        ('{"k": 1}\n{"k": NaN}', "line 2 of `json` is not JSON"),
        ('{"k": 1}\n{"k": "\\ud800"}', "line 2 of `json` is not JSON"),
        ('{"k": 1} {"k": 2}', "line 1 of `json` is not JSON: trailing characters"),
        ('{\n"k": 1}\n{\n"k": 2}', "send an object on each line, or one array of them"),
        ('{\n  "k": 1,\n}', "`json` is not JSON: trailing comma in object (byte 12)"),
        ('{"k": "a\nb"}', "line 1 of `json` is not JSON"),
        ('{"k": 1}\n"private"', "line 2 of `json` is not an object"),
        ("null", "line 1 of `json` is not an object"),
        ('[{"k": 1}, [1, {}]]', "item 2 of `json` is not an object"),
        ('[{"k": 1}, {"k": "a\nb"}]', "is not one JSON array"),
        ('[{"k": 1}]\n[{"k": 2}]', "is not one JSON array: trailing characters"),
        ('[{"k": 1}', "it ends too soon"),
        ('{"k": 1}\n' + '{"a":' * 9 + "1" + "}" * 9, "line 2 of `json` is nested deeper than limits.depth (8)"),
        ("[" + "{}," * 5000 + "[" * 20 + "]" * 21, "limits.depth"),
        ("[" * 100_000, "limits.depth"),
        ('{"a":' * 100_000, "limits.depth"),
        ('{"k": 1}\n' * 5001, "limits.chunk_records (5000)"),
        (json.dumps([{"k": 1}] * 5001), "limits.chunk_records (5000)"),
        (json.dumps({"k": 1, "log": "x" * (1 << 20)}), "limits.chunk_size"),
    ],
    ids=range(21),
)
def test_bad_json_is_named_and_none_of_it_is_taken(server, stub, tenant, text, cause):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Process(pb.ProcessRequest(tenant=tenant, json=text))
    assert caught.value.code().name == "INVALID_ARGUMENT" and cause in caught.value.details()
    assert "private" not in server.stderr
    assert stub.Process(pb.ProcessRequest(tenant=tenant, json='{"k": 1}')).counts.kept == 1


@pytest.mark.parametrize(("more", "cause"), [({"chunk": b"\x80"}, "both"), ({"tag": "t" * 5000}, "limits.tag_length")])
def test_a_bad_request_is_named(stub, more, cause):
    with pytest.raises(grpc.RpcError, match=cause):
        stub.Process(pb.ProcessRequest(json="{}", **more))


def test_edited_records_and_those_of_several_tenants_keep_their_order(stub, tenant):
    records = [{"ns": ["edits", tenant][number % 2], "n": number, "secret": 2**70} for number in range(3000)]
    response = stub.Process(pb.ProcessRequest(json=lines(records)))
    assert objects(response.json) == [{"ns": "edits", "n": r["n"]} if r["ns"] == "edits" else r for r in records]


def test_a_retry_gets_the_same_answer(stub, tenant):
    sent = pb.ProcessRequest(tenant=tenant, json='{"k": 1}\n{"k": 1}', chunk_id="1", will_confirm=True)
    first = stub.Process(sent)
    assert first.json == '{"k": 1}\n' and stub.Process(sent) == first
    later = pb.ProcessRequest(tenant=tenant, json='{"k": 1}', chunk_id="2", delivered=["1"])
    assert stub.Process(later).counts.suppressed == 1


def test_both_formats_share_keys_and_released_records(stub, tenant):
    stub.Process(pb.ProcessRequest(tenant=tenant, tag="web", json=lines([{"k": "a", "g": 1, "v": 1.5}])))
    assert stub.Process(request([{"k": "a"}], tenant=tenant)).counts.suppressed == 1
    assert released(stub.Flush(pb.FlushRequest(tenant=tenant))) == [(tenant, "web", {"g": 1, "vs": [1.5]})]
    values = [b"\xffx", float("nan"), msgpack.Timestamp(1), "é"]
    chunk = b"".join(packb([event_time(5), {"g": 1, "v": value}]) for value in values)
    stub.Process(pb.ProcessRequest(tenant=tenant, chunk=chunk))
    response = stub.Flush(pb.FlushRequest(tenant=tenant, as_json=True))
    assert released_json(response) == [{"g": 1, "vs": ["\ufffdx", None, "1970-01-01T00:00:01.000Z", "é"]}]


def test_a_flush_that_is_retried_in_the_other_format_loses_nothing(stub, tenant):
    stub.Process(pb.ProcessRequest(tenant=tenant, json='{"g": 1, "v": 1}'))
    flush = {"tenant": tenant, "chunk_id": "f", "will_confirm": True}
    assert released(stub.Flush(pb.FlushRequest(**flush)))
    assert released_json(stub.Flush(pb.FlushRequest(**flush, as_json=True))) == [{"g": 1, "vs": [1]}]


def test_pages_are_measured_as_json(stub, tenant):
    """A control character takes one byte in msgpack, and six in JSON."""
    stub.Process(request([{"g": number, "v": "\x01" * 9000} for number in range(100)], tenant=tenant))
    pages = [stub.Flush(pb.FlushRequest(tenant=tenant, as_json=True))]
    while pages[-1].more:
        pages.append(stub.Process(pb.ProcessRequest(tenant=tenant, json="")))
    assert len(pages) == 2 and max(page.ByteSize() for page in pages) < 4 << 20
    assert sorted(record["g"] for page in pages for record in released_json(page)) == list(range(100))


def test_a_stream_pushes_in_the_format_of_its_last_request(stub):
    requests = queue.Queue()
    responses = stub.ProcessStream(iter(requests.get, None), timeout=30)
    requests.put(pb.ProcessRequest(tenant="timer", json='{"g": 1, "v": 1}\n{"k": 1}'))
    assert next(responses).json == '{"k": 1}\n'
    assert released_json(next(responses)) == [{"g": 1, "vs": [1]}]
    requests.put(request([{"g": 1, "v": 2}], tenant="timer"))
    assert next(responses).counts.absorbed == 1
    assert released(next(responses)) == [("timer", "", {"g": 1, "vs": [2]})]
    requests.put(None)


def test_grpcurl_needs_no_encoder(server, tenant):
    def grpcurl(method, **fields):
        body, address = json.dumps({"tenant": tenant, **fields}), server.address("grpc")
        command = [require("grpcurl"), "-plaintext", "-d", body, address, f"sidecar.v1.Processor/{method}"]
        done = subprocess.run(command, capture_output=True, text=True)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    assert grpcurl("Process", json='{"k": 1}\n{"k": 1}\n{"g": 1, "v": "x"}')["json"] == '{"k": 1}\n'
    assert grpcurl("ProcessStream", json='[{"k": 1}, {"k": 2}]')["json"] == '{"k": 2}\n'
    assert grpcurl("Flush", as_json=True)["released"] == [{"tenant": tenant, "json": '{"vs":["x"],"g":1}\n'}]
    assert "line 1 of `json` is not JSON" in grpcurl("Process", json="{k: 1}")


def test_the_client_sends_text_and_gets_text(server, tenant):
    with Client(server.address("grpc"), tenant=tenant) as client:
        with pytest.raises(ClientError, match="line 1"):
            list(client.process_json("oops"))
        for text in ('{"k": "é"}'.encode("latin-1"), '{"k": "\udce9"}'):
            with pytest.raises(ClientError, match="not UTF-8"):
                client.process_json(text)
        with pytest.raises(TypeError, match="`process` takes dicts"):
            client.process_json([{"k": 1}])
        (answer,) = client.process_json('{"k": "\u2028"}\n{"k": "\u2028"}\n{"g": 1, "v": 1}'.encode(), "web")
        assert (answer.json, answer.chunks) == ([("web", '{"k": "\u2028"}\n')], [])
        assert (answer.records, answer.counts) == ([Record("web", None, {"k": "\u2028"})], Counts(3, 1, 1, 1))
        assert [answer.json for answer in client.flush(as_json=True)] == [[("web", '{"vs":[1],"g":1}\n')]]


async def test_the_asyncio_client_does_the_same(server, tenant):
    async with AsyncClient(server.address("grpc"), tenant=tenant) as client:
        answers = [answer async for answer in client.process_json('[{"k": 1}, {"k": 1}, {"g": 1, "v": 1}]')]
        answers += [answer async for answer in client.flush(as_json=True)]
    assert [answer.json for answer in answers] == [[("", '{"k": 1}\n')], [("", '{"vs":[1],"g":1}\n')]]
