"""The senders and next hops around the program that is measured. All are on loopback, and all acknowledge."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc
import msgpack
from aiohttp import ClientSession, web

from sidecar import kernel
from sidecar.chunk import OURS, Chunk, array_header, unpack
from sidecar.wire.forward import Values, frames

IN_FLIGHT = 4
VECTOR = "/vector.Vector/PushEvents"
_LARGE = [("grpc.max_receive_message_length", -1)]


class Sink:
    """What has arrived."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.records = 0

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.records += len(chunk)

    def values(self, *path: str) -> list[Any]:
        keys, decode = tuple(key.encode() for key in path), functools.lru_cache(maxsize=1024)(unpack)
        return [decode(value) for chunk in self.chunks for value in chunk.read(keys) if value]

    async def wait_for(self, records: int) -> None:
        async with asyncio.timeout(120):
            while self.records < records:
                await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def forward_sink(port: int, keep: bool = True) -> AsyncIterator[Sink]:
    sink = Sink()

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport, self.values = transport, Values(OURS.size_bytes)

        def data_received(self, data: bytes) -> None:
            for frame in (frame for values in self.values.feed(data) for frame in frames(values, OURS)):
                sink.add(frame.chunk if keep else Chunk())
                self.transport.write(frame.ack or b"")

    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port)
    with contextlib.closing(server):
        yield sink


@contextlib.asynccontextmanager
async def vector_sink(port: int) -> AsyncIterator[Sink]:
    sink = Sink()

    async def take(request: bytes, _context: object) -> bytes:
        sink.add(kernel.read_vector(request, OURS))
        return b""

    handlers = dict.fromkeys(("PushEvents", "HealthCheck"), grpc.unary_unary_rpc_method_handler(take))
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("vector.Vector", handlers)], options=_LARGE)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    try:
        yield sink
    finally:
        await server.stop(0)


@contextlib.asynccontextmanager
async def otlp_sink(port: int) -> AsyncIterator[Sink]:
    sink = Sink()

    async def take(request: web.BaseRequest) -> web.Response:
        sink.add(kernel.read_otlp(await request.content.read(), b"", OURS))
        return web.Response()

    server = await asyncio.get_running_loop().create_server(web.Server(take, access_log=None), "127.0.0.1", port)
    with contextlib.closing(server):
        yield sink


def forward_frame(entries: bytes, records: int | None, number: int) -> bytes:
    """In Forward mode, as Fluent Bit sends; with no count of records, in PackedForward mode, as Fluentd does."""
    payload = msgpack.packb(entries) if records is None else array_header(records) + entries
    return b"\x93\xa3app" + payload + msgpack.packb({"chunk": f"{number:024}"})


async def send_forward(
    port: int, chunks: list[bytes], per_second: float = 0, in_flight: int = IN_FLIGHT
) -> list[float]:
    """Returns the seconds from each frame's sending to its answer. At a steady rate, none waits for an answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    room, began, waits = asyncio.Semaphore(len(chunks) if per_second else in_flight), list[float](), list[float]()

    async def write() -> None:
        start = time.perf_counter()
        for index, chunk in enumerate(chunks):
            await room.acquire()
            if per_second:
                await asyncio.sleep(start + index / per_second - time.perf_counter())
            began.append(time.perf_counter())
            writer.write(chunk)

    async def read() -> None:
        for index in range(len(chunks)):
            await reader.readexactly(len(msgpack.packb({"ack": "0" * 24})))
            waits.append(time.perf_counter() - began[index])
            room.release()

    with contextlib.closing(writer):
        await asyncio.gather(write(), read())
    return waits


async def send_unacknowledged(port: int, chunks: list[bytes]) -> None:
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    for chunk in chunks:
        writer.write(chunk)
        await writer.drain()
    writer.close()
    await writer.wait_closed()


async def _in_parallel(call: Callable[[bytes], Any], requests: Iterable[bytes]) -> None:
    remaining = iter(requests)

    async def work() -> None:
        for request in remaining:
            await call(request)

    await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))


async def send_calls(
    port: int, method: str, requests: Iterable[bytes], on_answer: Callable[[bytes], Any] = len
) -> None:
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", _LARGE) as channel:
        call: Any = channel.unary_unary(method)

        async def send(request: bytes) -> None:
            on_answer(await call(request, wait_for_ready=True, timeout=120))

        await _in_parallel(send, requests)


async def send_stream(port: int, method: str, requests: Iterable[bytes], on_answer: Callable[[bytes], Any]) -> None:
    room = asyncio.Semaphore(IN_FLIGHT - 1)

    async def paced() -> AsyncIterator[bytes]:
        for request in requests:
            yield request
            await room.acquire()

    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", _LARGE) as channel:
        call: Any = channel.stream_stream(method)
        async for answer in call(paced(), wait_for_ready=True, timeout=600):
            on_answer(answer)
            room.release()


async def send_posts(port: int, requests: Iterable[bytes]) -> None:
    async with ClientSession(headers={"Content-Type": "application/x-protobuf"}, raise_for_status=True) as session:

        async def send(request: bytes) -> None:
            async with session.post(f"http://127.0.0.1:{port}/v1/logs", data=request) as response:
                await response.read()

        await _in_parallel(send, requests)
