"""Streams a bounded sample of live input to an admin client. What the client is too slow for is skipped."""

import asyncio
import time
from collections import deque

from aiohttp import web

from sidecar.chunk import Chunk, Record, to_json
from sidecar.engine.engine import Engine
from sidecar.kernel.types import OPAQUE
from sidecar.wire.lines import describe

MOST_TAPS = 4
MOST_RECORDS = 100_000
MOST_SECONDS = 600
_MOST_BYTES = 64 << 20
_BUFFER_BYTES = 4 << 20
_LARGEST_BYTES = 256 << 10
_RECORD_BYTES = 300  # CPython's own overhead
_TURN_SECONDS, _REST_SECONDS = 0.002, 0.008  # so a tap takes at most a fifth of the server's time


class Tap:
    def __init__(self, tenant: str | None, records: int) -> None:
        self._tenant, self._wanted = tenant, records
        self._buffer: deque[tuple[str, Record]] = deque()
        self._buffered_bytes = self._skipped = 0

    def offer(self, name: str, label: str, chunk: Chunk, now_ns: int) -> None:
        """It copies the records, so that it keeps no chunk alive."""
        if self._tenant not in (None, name, label):
            return
        for index in range(len(chunk)):
            if not self._wanted:
                return
            if self._buffered_bytes >= _BUFFER_BYTES:
                self._skipped += len(chunk) - index
                return
            record = chunk.record(index)
            if record.flags & OPAQUE or record.memory_bytes > 2 * _LARGEST_BYTES:
                self._skipped += 1
                continue
            record = record._replace(source=b"", time_ns=now_ns if record.time_ns is None else record.time_ns)
            self._buffer.append((name, record))
            self._buffered_bytes += record.memory_bytes + _RECORD_BYTES
            self._wanted -= 1

    async def stream(self, engine: Engine, request: web.BaseRequest, seconds: float) -> web.StreamResponse:
        """The last line has only `skipped`, which tells the client that the sample is complete."""
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        engine.taps.append(self.offer)
        try:
            async with asyncio.timeout(seconds + 10):
                await response.prepare(request)
                await self._write(response, time.monotonic() + seconds)
                await response.write(to_json({"skipped": self._skipped + len(self._buffer)}) + b"\n")
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        finally:
            engine.taps.remove(self.offer)
        return response

    async def _write(self, response: web.StreamResponse, deadline: float) -> None:
        written_bytes = 0
        while (self._wanted or self._buffer) and written_bytes < _MOST_BYTES and time.monotonic() < deadline:
            lines, enough = [], time.monotonic() + _TURN_SECONDS
            while self._buffer and time.monotonic() < enough:
                name, record = self._buffer.popleft()
                self._buffered_bytes -= record.memory_bytes + _RECORD_BYTES
                lines.append(describe(record, name))
            if lines:
                written_bytes += sum(map(len, lines))
                await response.write(b"".join(lines))
            await asyncio.sleep(_REST_SECONDS)
