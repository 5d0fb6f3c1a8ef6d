"""`to: stdout`: JSON lines in place of a next hop."""

import asyncio
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from sidecar.chunk import Codec, Origin, Packed, Record
from sidecar.delivery.batches import Part
from sidecar.delivery.failure import Failure, Fault
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE
from sidecar.net.outputs.sender import CallLink
from sidecar.wire import other_signals
from sidecar.wire.lines import describe

_WRITING = threading.Lock()  # between listeners


class StdoutSender:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    async def connect(self) -> CallLink:
        return CallLink(self._send)

    def _send(self, tag: bytes, parts: list[Part]) -> asyncio.Future[None]:
        """A thread writes, so that a stalled pipe pushes back. It is a daemon, so that the pipe cannot hold up exit."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def write() -> None:
            try:
                lines = memoryview(b"".join(line for part in parts for line in self._lines(tag, *part)))
                with _WRITING:
                    while lines:
                        lines = lines[os.write(sys.stdout.fileno(), lines) :]
                done.set_result(None)
            except OSError as error:
                done.set_exception(Failure(Fault.UNREACHABLE, f"cannot write to stdout: {error.strerror}"))
            except PeerError as error:
                done.set_exception(Failure(Fault.REFUSED, str(error)))

        threading.Thread(target=write, daemon=True).start()
        return asyncio.wrap_future(done)

    def _lines(self, tag: bytes, tenant: str, packed: Packed) -> Iterator[bytes]:
        if packed.whole:
            frame = Record(b"", None, packed.payload, Origin(tag), 0, OPAQUE)
            yield describe(frame, tenant, signal=other_signals.of_forward(packed.payload))
            return
        for record in self._codec.unpack(packed.payload, tag).records():
            if record.flags & OPAQUE:
                yield describe(record, tenant, signal=other_signals.of_vector(record.source))
            else:
                yield describe(record, tenant)

    async def close(self) -> None:
        pass
