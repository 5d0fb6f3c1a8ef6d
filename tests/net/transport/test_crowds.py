"""The gRPC and HTTP listeners, with many senders at once."""

import asyncio
import contextlib
import threading

import cramjam
import grpc
import psutil
import pytest

from sidecar.net.outputs.otlp import SERVICE
from tests.support import calls
from tests.support.programs import eventually

EXPORT = f"/{SERVICE}/Export"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]


@pytest.mark.parametrize("protocol", calls.PROTOCOLS)
def test_a_sender_past_the_limit_is_told_to_retry_and_is_counted(start, background, protocol):
    relay = start(protocol, {"limits": {"connections": 3}})
    relay.decide(lambda records: "hold")
    waiting = [background(relay.send, [{"k": number}]) for number in range(3)]
    eventually(lambda: relay.server.metric("received_records_total") == 3)
    before = relay.refusals("busy")
    with relay.client() as client:
        assert client.call(b"") == (None if protocol == "otlp-http" else "UNAVAILABLE")
    assert relay.refusals("busy") == before + 1
    relay.sink.release()
    assert all(sender.result() for sender in waiting)
    assert eventually(lambda: relay.send([{"k": 3}]))


def test_calls_that_stall_keep_nobody_out_and_few_are_read_at_once(start):
    relay, done = start("otlp-grpc", {"limits": {"read_timeout": "10m"}}), threading.Event()
    with grpc.insecure_channel(relay.address, OWN_CONNECTION) as channel:
        try:
            stalled = [channel.stream_unary(EXPORT).future(iter(done.wait, True)) for _ in range(150)]
            eventually(lambda: any(call.done() for call in stalled))
            assert relay.send([{"k": 1}])
            assert sum(call.done() for call in stalled) < 100  # it did not wait for them all to have had a turn
            eventually(lambda: sum(call.done() for call in stalled) == 150 - 16)
            assert {call.code().name for call in stalled if call.done()} == {"UNAVAILABLE"}
            assert relay.refusals("busy") == 150 - 16
        finally:
            channel.close()
            done.set()


@pytest.mark.parametrize("method", ["zstd", "snappy"])
def test_a_compression_that_grpc_refuses_is_named_in_the_log(start, method):
    """grpcio cannot send these either, so the call is written as HTTP/2 frames."""

    def frame(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    relay = start("otlp-grpc")
    headers = {":method": "POST", ":scheme": "http", ":path": EXPORT, ":authority": "localhost", "te": "trailers"}
    headers |= {"content-type": "application/grpc", "grpc-encoding": method}
    block = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in headers.items())
    message = bytes(getattr(cramjam, method).compress(calls.otlp_export([{"body": "x"}])))
    with calls.connect(relay.address) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(1, 4, 1, block.encode()))
        connection.sendall(frame(0, 1, 1, b"\1" + len(message).to_bytes(4) + message))
        assert method in eventually(lambda: relay.server.logged("refused a sender"))[0]["cause"]
    assert relay.sink.calls == []


async def test_the_memory_that_grpc_keeps_for_each_sender(start):
    """380 senders try requests of 0.9 MB five times each, while the next hop is down."""
    relay = start("otlp-grpc", {"tenants": {"default": {"rules": []}}})
    relay.sink.stop()
    process, body = psutil.Process(relay.server.process.pid), calls.otlp_export([{"body": "x" * 900}] * 990)
    idle = peak = process.memory_info().rss

    async def retry():
        async with grpc.aio.insecure_channel(relay.address, OWN_CONNECTION) as channel:
            for _ in range(5):
                with contextlib.suppress(grpc.RpcError):
                    await channel.unary_unary(EXPORT)(body, timeout=2)

    senders = asyncio.gather(*(retry() for _ in range(380)))
    while not senders.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.sleep(0.05)
    await senders
    counted = relay.server.metric("in_flight_bytes")
    each = (peak - idle - counted) / 380
    print(f"idle {idle >> 20} MiB, peak {peak >> 20} MiB, {each / 1024:.0f} KiB a sender beyond in_flight_bytes")
    assert counted > 10e6 and each < 192 << 10
