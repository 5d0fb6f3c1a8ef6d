"""What the senders make of a next hop's answers, and of its silence."""

import asyncio
import contextlib
import email.utils
import time

import grpc
import pytest
from aiohttp import web
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

from sidecar.chunk import Packed
from sidecar.config.listeners import OtlpListenerOptions, OtlpOutputOptions
from sidecar.delivery.failure import Fault
from sidecar.net.outputs import otlp
from sidecar.net.outputs.otlp import SERVICE
from sidecar.net.outputs.sender import send_once
from sidecar.options.values import Address
from tests.support import calls
from tests.support.programs import free_port
from tests.support.relays import Authority, sink_for

GRPC_FAULTS = {
    Fault.REFUSED: "INVALID_ARGUMENT",
    Fault.DROPPED: "UNKNOWN INTERNAL FAILED_PRECONDITION ALREADY_EXISTS DATA_LOSS OUT_OF_RANGE",
    Fault.THROTTLED: "RESOURCE_EXHAUSTED",
    Fault.UNREACHABLE: "UNAVAILABLE ABORTED CANCELLED DEADLINE_EXCEEDED UNAUTHENTICATED "
    "PERMISSION_DENIED UNIMPLEMENTED NOT_FOUND",
}
HTTP_FAULTS = {
    Fault.REFUSED: [400, 422],
    Fault.TOO_LARGE: [413],
    Fault.THROTTLED: [429],
    Fault.DROPPED: [500],
    Fault.UNREACHABLE: [301, 401, 403, 404, 408, 502, 503, 504],
}


async def failure_of(port, payload=b"", **options):
    to = OtlpOutputOptions(address=Address("127.0.0.1", port), **options)
    sender = otlp.sender(to, lambda: OtlpListenerOptions(address=to.address, to=to))
    try:
        failure = await send_once(await sender.connect(), b"", [("t", Packed(payload, 1))])
        return failure.fault, failure.retry_after_seconds
    finally:
        await sender.close()


async def over_grpc(code, details=b"", **options):
    async def refuse(_body, context):
        await context.abort(grpc.StatusCode[code], "no", (("grpc-status-details-bin", details),))

    methods = {"Export": grpc.unary_unary_rpc_method_handler(refuse)}
    hop = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = hop.add_insecure_port("127.0.0.1:0")
    await hop.start()
    try:
        return await failure_of(port, **options)
    finally:
        await hop.stop(None)


async def over_http(status, headers=None):
    async def refuse(_request):
        return web.Response(status=status, headers=headers)

    async with await asyncio.get_running_loop().create_server(web.Server(refuse), "127.0.0.1", 0) as hop:
        return await failure_of(hop.sockets[0].getsockname()[1], protocol="http")


@pytest.mark.parametrize("fault", HTTP_FAULTS)
async def test_each_answer_has_its_fault(fault):
    for code in GRPC_FAULTS.get(fault, "").split():
        assert await over_grpc(code) == (fault, 0), code
    for status in HTTP_FAULTS[fault]:
        assert await over_http(status) == (fault, 0), status


@pytest.mark.parametrize("options", [{}, {"payload": bytes(1 << 20), "compression": "gzip"}], ids=["plain", "gzip"])
@pytest.mark.parametrize("code", ["RESOURCE_EXHAUSTED", "UNAVAILABLE", "DATA_LOSS"])
async def test_retry_info_is_passed_on_and_blames_no_record(code, options):
    other, retry = any_pb2.Any(), any_pb2.Any()
    other.Pack(error_details_pb2.DebugInfo(detail="x"))
    retry.Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 7, "nanos": 500_000_000}))
    details = status_pb2.Status(details=[other, retry]).SerializeToString()
    fault = Fault.THROTTLED if code == "RESOURCE_EXHAUSTED" else Fault.UNREACHABLE
    assert await over_grpc(code, details, **options) == (fault, 7.5)


async def test_damaged_details_are_ignored():
    assert await over_grpc("UNAVAILABLE", b"\xff\xff") == (Fault.UNREACHABLE, 0)


async def test_retry_after_is_seconds_or_a_date():
    assert await over_http(429, {"Retry-After": "120"}) == (Fault.THROTTLED, 120)
    assert await over_http(500, {"Retry-After": "1"}) == (Fault.UNREACHABLE, 1)
    for date in (email.utils.formatdate(time.time() + 100, usegmt=True), time.asctime(time.gmtime(time.time() + 100))):
        assert 70 < (await over_http(503, {"Retry-After": date}))[1] <= 100
    for useless in ("", "soon", "-5", "nan", "Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 99 Nov 99999 08:49:37 GMT"):
        assert await over_http(503, {"Retry-After": useless}) == (Fault.UNREACHABLE, 0)


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
async def test_a_connection_that_goes_silent_is_replaced(start, protocol):
    sink, port, opened, silent = sink_for(protocol), free_port(), [], []

    async def copy(source, target):
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                if target not in silent:
                    target.write(data)

    async def pass_on(from_relay, to_relay):
        from_sink, to_sink = await asyncio.open_connection("127.0.0.1", sink.port)
        opened.extend([to_relay, to_sink])
        await asyncio.gather(copy(from_relay, to_sink), copy(from_sink, to_relay))

    relay = start(protocol, to={"address": f"127.0.0.1:{port}", "timeout": "1s"}, sink=sink)
    proxy = await asyncio.start_server(pass_on, "127.0.0.1", port)
    try:
        assert await asyncio.to_thread(relay.send, [{"k": 1}])
        silent += opened
        assert await asyncio.to_thread(relay.send, [{"k": 2}], timeout=20)
        assert {record["k"] for record in relay.received()} == {1, 2}
    finally:
        proxy.close()
        for writer in opened:
            writer.close()


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_empty_tls_options_trust_the_systems_authorities(start, tmp_path, protocol):
    authority = Authority()
    system = {"SSL_CERT_FILE": authority.files(tmp_path, "ca")["ca"]}
    relay = start(protocol, to={"tls": {}}, sink=sink_for(protocol, tls=authority.for_server(protocol)), env=system)
    assert relay.send([{"k": 1}], timeout=20)


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_a_large_request_is_inflated_and_compressed_again(start, protocol):
    relay = start(protocol, to={"compression": "gzip"})
    records = [{"attributes": {"k": number, "text": "x" * 1000}} for number in range(3000)]
    with relay.client() as client:
        assert client.call(calls.encode(protocol, records), compression=grpc.Compression.Gzip) in ("OK", 200)
    assert sorted(relay.sink.records, key=lambda record: record["attributes"]["k"]) == records
