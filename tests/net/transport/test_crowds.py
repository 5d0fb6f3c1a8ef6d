"""The gRPC and HTTP listeners, with many senders at once."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import cramjam
import grpc
import psutil
import pytest
from msgpack import packb

from sidecar.config.options import Limits
from sidecar.delivery.backpressure import Backpressure, ReadDeadline, Reservation, UnsizedMessages
from sidecar.delivery.memory import MemoryBudget
from sidecar.net.outputs.otlp import SERVICE
from sidecar.v1.processor_pb2 import ProcessRequest
from tests.support import calls
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE
from tests.support.server import Server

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


@contextlib.contextmanager
def stalled_calls(address, count):
    done = threading.Event()
    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        try:
            yield [channel.stream_unary(EXPORT).future(iter(done.wait, True)) for _ in range(count)]
        finally:
            channel.close()
            done.set()


def test_calls_that_stall_keep_nobody_out_and_make_way_for_a_slow_sender(start):
    relay = start("otlp-grpc", {"limits": {"read_timeout": "10m"}})

    def slowly():
        eventually(lambda: relay.refusals("busy") == 5, 30)  # one more stalled call has made way
        yield calls.otlp_export([{"body": "slow"}])

    with stalled_calls(relay.address, 20) as stalled:
        eventually(lambda: relay.server.metric("in_flight_bytes"))
        assert relay.send([{"k": 1}]) and not any(call.done() for call in stalled)
        eventually(lambda: sum(call.done() for call in stalled) == 20 - 16, 30)
        with grpc.insecure_channel(relay.address, OWN_CONNECTION) as channel:
            assert channel.stream_unary(EXPORT)(slowly(), timeout=40) == b""
        eventually(lambda: sum(call.done() for call in stalled) == 5)
        assert {call.code().name for call in stalled if call.done()} == {"UNAVAILABLE"}


def test_few_calls_are_read_at_once_after_a_large_message(start):
    relay = start("otlp-grpc", {"max_in_flight": "1MiB", "limits": {"chunk_size": "1MiB", "read_timeout": "10m"}})
    assert relay.send([{"k": 1, "pad": "x" * 900_000}])
    with stalled_calls(relay.address, 5) as stalled:
        eventually(lambda: sum(call.done() for call in stalled) == 5 - 2, 30)


@pytest.mark.parametrize("listener", ["otlp-grpc", "process"])
@pytest.mark.fresh
async def test_the_memory_that_a_burst_of_large_messages_takes(start, tmp_path, listener):
    """16 new senders each send 27 MiB at the same moment, on the default limits."""
    records = [{"attributes": {"k": 1, "pad": "x" * 10_000}}] * 2800
    config = {"tenants": {"default": {"rules": [DEDUPLICATE]}}}
    with contextlib.ExitStack() as stack:
        if listener == "process":
            server = Server(tmp_path, config).start()
            stack.callback(server.kill)
            address, path = server.address("grpc"), "/sidecar.v1.Processor/Process"
            body = ProcessRequest(chunk=b"".join(map(packb, records))).SerializeToString()
        else:
            relay = start(listener, config)
            server, address, path, body = relay.server, relay.address, EXPORT, calls.encode(listener, records)

        async def send():
            async with grpc.aio.insecure_channel(address, OWN_CONNECTION) as channel:
                await channel.unary_unary(path)(body, timeout=120)

        process = psutil.Process(server.process.pid)
        idle = process.memory_info().rss
        peak = await peak_rss(process, [send() for _ in range(16)])
    print(f"idle {idle >> 20} MiB, peak {peak >> 20} MiB")
    assert peak - idle < 12 * len(body)  # it is usually 6 to 9 times


def test_bodies_that_stall_leave_room_for_a_small_request(start, background):
    relay = start("otlp-http", {"max_in_flight": "1MiB", "limits": {"read_timeout": "10m"}})
    head = f"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Type: {calls.PROTOBUF}\r\nContent-Length: 999999\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(calls.connect(relay.address)).sendall(head.encode() + b"x" * 60_000)
        eventually(lambda: relay.server.metric("in_flight_bytes") >= 1 << 20)
        assert relay.send([{"k": 1}])


async def test_an_overdue_sender_gets_less_time_while_a_crowd_waits_for_it(monkeypatch):
    backpressure = Backpressure(MemoryBudget(1000))
    reservation = Reservation(backpressure, "forward")
    reservation.hold(100_000)
    await reservation.permit()
    deadline, later = ReadDeadline(100, reservation), time.monotonic() + 101
    monkeypatch.setattr("sidecar.delivery.backpressure.time", SimpleNamespace(monotonic=lambda: later))
    assert deadline.start_waiting() == 5
    crowd = [asyncio.create_task(Reservation(backpressure, "forward").permit(100_000)) for _ in range(9)]
    await asyncio.sleep(0)
    assert deadline.start_waiting() == 1
    reservation.finish()
    await asyncio.gather(*crowd)


async def peak_rss(process, senders):
    peak, sending = 0, asyncio.gather(*senders)
    while not sending.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.sleep(0.01)
    await sending
    return peak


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


@pytest.mark.fresh
async def test_the_memory_that_grpc_keeps_for_each_sender(start):
    """380 senders try requests of 0.9 MB five times each, while the next hop is down."""
    relay = start("otlp-grpc", {"tenants": {"default": {"rules": []}}})
    relay.sink.stop()
    process, body = psutil.Process(relay.server.process.pid), calls.otlp_export([{"body": "x" * 900}] * 990)
    idle = process.memory_info().rss

    async def retry():
        async with grpc.aio.insecure_channel(relay.address, OWN_CONNECTION) as channel:
            for _ in range(5):
                with contextlib.suppress(grpc.RpcError):
                    await channel.unary_unary(EXPORT)(body, timeout=2)

    peak = await peak_rss(process, [retry() for _ in range(380)])
    counted = relay.server.metric("in_flight_bytes")
    each = (peak - idle - counted) / 380
    print(f"idle {idle >> 20} MiB, peak {peak >> 20} MiB, {each / 1024:.0f} KiB a sender beyond in_flight_bytes")
    assert counted > 10e6 and each < 192 << 10


async def test_waiting_calls_are_read_newest_and_oldest_in_turn_and_one_that_leaves_loses_no_turn():
    backpressure = Backpressure(MemoryBudget(1 << 20))
    messages, arrive, order = UnsizedMessages(backpressure), asyncio.Event(), []

    async def call(number):
        async def receive():
            order.append(number)
            await arrive.wait()
            return b"x"

        with Reservation(backpressure, "otlp") as reservation:
            await messages.read(receive, f"peer {number}", reservation, Limits())

    waiting = [asyncio.create_task(call(number)) for number in range(7)]
    await asyncio.sleep(0)
    assert order == [0, 1]
    waiting.pop().cancel()
    await asyncio.sleep(0)
    arrive.set()
    await asyncio.gather(*waiting)
    assert (order, backpressure.memory.reading_bytes) == ([0, 1, 5, 2, 4, 3], 0)
