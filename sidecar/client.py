"""A client for the `Processor` API, blocking (`Client`) and asyncio (`AsyncClient`).

    with Client("127.0.0.1:50051", tenant="shop") as client:
        for answer in client.process(records, tag="web"):
            ship(answer.records)
        for answer in client.flush():
            ship(answer.records)

An answer is confirmed when the loop comes back for the next one. If the loop's body raises, the answer is not
confirmed, and the next `process` or `flush` yields it again first. If the client is closed instead, the server is told
to forget it, so that another client can send those records again. A client is for one thread or task at a time.
"""

import asyncio
import contextlib
import io
import json
import random
import struct
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Self

import grpc
import msgpack

from sidecar.errors import SidecarError
from sidecar.v1 import processor_pb2 as pb
from sidecar.v1.processor_pb2_grpc import ProcessorStub

__all__ = ["Answer", "AsyncClient", "Client", "ClientError", "Counts", "Input", "Record"]

Input = Mapping[str, Any] | tuple[datetime | float, Mapping[str, Any]]
"""A record, which is given the present time; or a time (a datetime, or seconds since 1970) and a record."""

_Request = pb.ProcessRequest | pb.FlushRequest
_OUR_ID = "client-"
_RETRIED = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
]
_FIRST_MARKER = 0xFFFFFFFE  # EventTime seconds from here on mark Fluent Bit's groups


class ClientError(SidecarError):
    """A call failed. The next call tries its chunk again first, unless the chunk itself is malformed or too large."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(f"{code.name}: {details}")
        self.code = code


class Record(NamedTuple):
    tag: str
    time_ns: int | None
    fields: dict[str, Any]


class Counts(NamedTuple):
    """What became of the records sent: received = kept + suppressed + absorbed."""

    received: int
    kept: int
    suppressed: int
    absorbed: int


@dataclass(frozen=True)
class Answer:
    counts: Counts
    chunks: list[tuple[str, bytes]]
    """What to ship, as tags and msgpack: first what was released earlier, then what became of this chunk."""
    json: list[tuple[str, str]] = field(default_factory=list, repr=False)
    """In place of `chunks`, in an answer to JSON: tags, and text with an object on each line."""

    @property
    def records(self) -> list[Record]:
        """The same, decoded. Invalid UTF-8 in a string is kept as surrogates."""
        records = [record for tag, chunk in self.chunks for record in _decode(tag, chunk)]
        lines = ((tag, line) for tag, text in self.json for line in text.split("\n") if line)
        return records + [Record(tag, None, json.loads(line)) for tag, line in lines]


def _decode(tag: str, chunk: bytes) -> Iterator[Record]:
    options = {"strict_map_key": False, "unicode_errors": "surrogateescape", "max_buffer_size": 0}
    for value in msgpack.Unpacker(io.BytesIO(chunk), **options):
        is_entry = isinstance(value, list) and len(value) == 2 and isinstance(value[1], dict)
        is_one = isinstance(value, dict) or (is_entry and not isinstance(value[0], dict))
        items = [value] if is_one else value
        for item in items:
            stamp, fields = (None, item) if isinstance(item, dict) else item
            stamp = stamp[0] if isinstance(stamp, list) else stamp
            if isinstance(stamp, msgpack.ExtType):
                seconds, nanos = struct.unpack(">II", stamp.data)
                if seconds < _FIRST_MARKER:
                    yield Record(tag, seconds * 10**9 + nanos, fields)
            elif isinstance(stamp, msgpack.Timestamp):
                yield Record(tag, stamp.to_unix_nano(), fields)
            else:
                yield Record(tag, None if stamp is None else round(stamp * 10**9), fields)


def _encode(item: Input) -> bytes:
    if not isinstance(item, Mapping | tuple | list):
        raise TypeError(f"expected a list of dicts, or of (time, dict) pairs, but found {type(item).__name__} in it")
    when, fields = (time.time(), item) if isinstance(item, Mapping) else item
    seconds, micros = divmod(round((when.timestamp() if isinstance(when, datetime) else when) * 10**6), 10**6)
    if not 0 <= seconds < _FIRST_MARKER:
        raise ValueError(f"{when} is not a time in seconds between 1970 and 2106")
    stamp = msgpack.ExtType(0, struct.pack(">II", seconds, micros * 1000))
    return bytes(msgpack.packb([stamp, dict(fields)], unicode_errors="surrogateescape", datetime=True))


class _Session:
    """All that the two clients have in common: everything but the waiting."""

    _grpc: Any  # gRPC's blocking API, or its asyncio one

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        tenant: str = "",
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout_seconds: float = 30,
        retry_seconds: float = 60,
        batch_records: int = 1000,
        batch_bytes: int = 1 << 20,
    ) -> None:
        """`timeout_seconds` is for one attempt and `retry_seconds` for all. `credentials` turn TLS on."""
        self._tenant, self._retry_seconds = tenant, retry_seconds
        self._batch_records, self._batch_bytes = batch_records, batch_bytes
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._call_options = {"timeout": timeout_seconds, "metadata": metadata}
        self._request: _Request | None = None  # sent, and not yet both answered and shipped
        self._response: pb.ProcessResponse | None = None
        self._delivered: list[str] = []
        self._more = False  # the last answer left released records on the server
        if credentials:
            self._channel = self._grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub: Any = ProcessorStub(self._channel)  # type: ignore[no-untyped-call]

    def _batches(self, records: Iterable[Input], tag: str) -> Iterator[_Request]:
        """A bad record takes no other with it: a large one goes alone, and what came before a fault is sent first."""
        entries: list[bytes] = []
        size_bytes, fault = 0, None
        try:
            for entry in map(_encode, records):
                if entries and len(entry) >= self._batch_bytes:
                    yield self._chunk(b"".join(entries), tag, None)
                    entries, size_bytes = [], 0
                entries.append(entry)
                size_bytes += len(entry)
                if len(entries) >= self._batch_records or size_bytes >= self._batch_bytes:
                    yield self._chunk(b"".join(entries), tag, None)
                    entries, size_bytes = [], 0
        except Exception as error:
            fault = error
        if entries:
            yield self._chunk(b"".join(entries), tag, None)
        if fault:
            raise fault

    def _chunk(self, chunk: bytes, tag: str, chunk_id: str | None) -> pb.ProcessRequest:
        chunk_id = chunk_id or _OUR_ID + uuid.uuid4().hex
        return pb.ProcessRequest(tenant=self._tenant, tag=tag, chunk=chunk, chunk_id=chunk_id, will_confirm=True)

    def _json(self, text: str | bytes, tag: str, chunk_id: str | None) -> _Request:
        if not isinstance(text, str | bytes):
            raise TypeError(f"expected JSON text, but found {type(text).__name__}; `process` takes dicts")
        request = self._chunk(b"", tag, chunk_id)
        try:
            request.json = text if isinstance(text, str) else text.decode()
        except UnicodeError as error:
            raise ClientError(grpc.StatusCode.INVALID_ARGUMENT, f"the JSON is not UTF-8 text: {error}") from None
        return request

    def _flushes(self, as_json: bool) -> Iterator[_Request]:
        """One request for each page."""
        while True:
            yield pb.FlushRequest(
                tenant=self._tenant, chunk_id=uuid.uuid4().hex, will_confirm=True, paged=True, as_json=as_json
            )
            if not self._more:
                return

    def _unfinished_first(self, requests: Iterable[_Request]) -> Iterator[_Request]:
        """Whatever an earlier call left unfinished goes first. Each request is current until `_shipped`."""
        if self._request is not None:
            yield self._request
        for request in requests:
            self._request = request
            yield request

    def _call(self, request: _Request) -> Any:
        request.delivered[:] = self._delivered
        method = self._stub.Process if isinstance(request, pb.ProcessRequest) else self._stub.Flush
        return method(request, **self._call_options)

    def _closing_request(self) -> _Request | None:
        """Confirm what was shipped, and give up a chunk that nobody could send again under its id.

        Its id on other content makes the server drop its answer as unconfirmed, and so forget its keys.
        """
        if isinstance(self._request, pb.ProcessRequest) and self._request.chunk_id.startswith(_OUR_ID):
            return self._chunk(b"", "", self._request.chunk_id)
        return pb.ProcessRequest(tenant=self._tenant) if self._delivered else None

    def _pause(self, error: Any, began: float) -> float:
        """How long to wait before trying again. Raises ClientError if there is to be no other try."""
        elapsed = time.monotonic() - began
        too_large = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in str(error.details())
        if too_large or error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            self._request = None
        if too_large or error.code() not in _RETRIED or elapsed >= self._retry_seconds:
            raise ClientError(error.code(), error.details()) from None
        return min(max(elapsed, 0.05), 2) * random.uniform(0.5, 1)

    def _answer(self, request: _Request, response: pb.ProcessResponse) -> Answer:
        self._response, self._more = response, response.more
        self._delivered = []
        counts = response.counts
        parts: list[tuple[str, pb.Released | pb.ProcessResponse]] = [(each.tag, each) for each in response.released]
        if isinstance(request, pb.ProcessRequest):
            parts.append((request.tag, response))
        return Answer(
            Counts(counts.received, counts.kept, counts.suppressed, counts.absorbed),
            [(tag, chunk) for tag, part in parts if (chunk := part.chunk)],
            [(tag, text) for tag, part in parts if (text := part.json)],
        )

    def _shipped(self, request: _Request) -> None:
        self._delivered = [request.chunk_id]
        self._request = self._response = None


class Client(_Session):
    """Nothing is sent until the result of `flush`, or of one of the `process` methods, is iterated."""

    _grpc = grpc

    def process(self, records: Iterable[Input], tag: str = "") -> Iterator[Answer]:
        """Send the records in batches, and yield the answer to each."""
        return self._exchange(self._batches(records, tag))

    def process_chunk(self, chunk: bytes, tag: str = "", chunk_id: str | None = None) -> Iterator[Answer]:
        """Send msgpack as it is. An id that survives your own restart, such as a file and offset, makes that safe."""
        return self._exchange([self._chunk(chunk, tag, chunk_id)])

    def process_json(self, text: str | bytes, tag: str = "", chunk_id: str | None = None) -> Iterator[Answer]:
        """Send JSON as it is, in one chunk: an object on each line, or an array of them. The answer has `json`."""
        return self._exchange([self._json(text, tag, chunk_id)])

    def flush(self, *, as_json: bool = False) -> Iterator[Answer]:
        """Yield all that the tenant's rules hold."""
        return self._exchange(self._flushes(as_json))

    def _exchange(self, requests: Iterable[_Request]) -> Iterator[Answer]:
        for request in self._unfinished_first(requests):
            began, response = time.monotonic(), self._response
            while response is None:
                try:
                    response = self._call(request)
                except grpc.RpcError as error:
                    time.sleep(self._pause(error, began))
            yield self._answer(request, response)
            self._shipped(request)
        self._confirm()

    def _confirm(self) -> None:
        with contextlib.suppress(grpc.RpcError):  # it goes with the next request instead
            if request := self._closing_request():
                self._call(request)
                self._delivered = []

    def close(self) -> None:
        self._confirm()
        self._request, self._delivered = None, []
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Session):
    """As `Client`, with `async with` and `async for`."""

    _grpc = grpc.aio

    def process(self, records: Iterable[Input], tag: str = "") -> AsyncIterator[Answer]:
        return self._exchange(self._batches(records, tag))

    def process_chunk(self, chunk: bytes, tag: str = "", chunk_id: str | None = None) -> AsyncIterator[Answer]:
        return self._exchange([self._chunk(chunk, tag, chunk_id)])

    def process_json(self, text: str | bytes, tag: str = "", chunk_id: str | None = None) -> AsyncIterator[Answer]:
        return self._exchange([self._json(text, tag, chunk_id)])

    def flush(self, *, as_json: bool = False) -> AsyncIterator[Answer]:
        return self._exchange(self._flushes(as_json))

    async def _exchange(self, requests: Iterable[_Request]) -> AsyncIterator[Answer]:
        for request in self._unfinished_first(requests):
            began, response = time.monotonic(), self._response
            while response is None:
                try:
                    response = await self._call(request)
                except grpc.RpcError as error:
                    await asyncio.sleep(self._pause(error, began))
            yield self._answer(request, response)
            self._shipped(request)
        await self._confirm()

    async def _confirm(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            if request := self._closing_request():
                await self._call(request)
                self._delivered = []

    async def close(self) -> None:
        await self._confirm()
        self._request, self._delivered = None, []
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
