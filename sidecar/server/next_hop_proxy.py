"""Passes what `sidecar web` sends on to a next hop that only this machine can reach, such as the pod's shipper."""

import asyncio
import contextlib
from typing import Annotated

import msgspec
from aiohttp import web

from sidecar.chunk import Packed
from sidecar.config.listeners import RelayOptions
from sidecar.config.options import Config
from sidecar.delivery.failure import Failure, Fault
from sidecar.net import outputs
from sidecar.net.outputs.sender import send_once

MOST_SECONDS = 60  # for one frame

_SPARE_BYTES = 1 << 20  # for what a frame has besides its records


class Frame(msgspec.Struct):
    listener: str  # whose next hop it goes to
    protocol: Annotated[str, msgspec.Meta(pattern=r"\A(forward|vector|otlp)\Z")]  # that its records arrived in
    tenant: bytes
    tag: bytes
    packed: Packed  # in the next hop's protocol


Answer = tuple[Fault, str, float] | None
"""A failure's fault, cause and seconds to wait. None is an acknowledgement."""


class NextHopProxy:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # so that only one frame is in memory

    async def answer(self, config: Config, request: web.BaseRequest) -> web.Response:
        answer: Answer = None
        try:
            async with asyncio.timeout(MOST_SECONDS), self._turn:
                await _send(config, await _read(request, config.limits.chunk_size + _SPARE_BYTES))
        except Failure as failure:
            answer = failure.fault, failure.cause, failure.retry_after_seconds
        except TimeoutError:
            answer = Fault.UNREACHABLE, f"no answer in {MOST_SECONDS} seconds", 0
        except (msgspec.DecodeError, UnicodeDecodeError, asyncio.IncompleteReadError):
            return web.Response(status=400, text="that is not a frame\n")
        return web.Response(body=msgspec.json.encode(answer))


async def _read(request: web.BaseRequest, most_bytes: int) -> Frame:
    if (size_bytes := request.content_length or 0) > most_bytes:
        raise Failure(Fault.TOO_LARGE, "it is larger than limits.chunk_size")
    return msgspec.msgpack.decode(await request.content.readexactly(size_bytes), type=Frame)


async def _send(config: Config, frame: Frame) -> None:
    relay = config.listen.enabled().get(frame.listener)
    if not isinstance(relay, RelayOptions):
        raise Failure(Fault.UNREACHABLE, "the server has no such listener; give sidecar web the same configuration")
    tenant = frame.tenant.decode(errors="surrogateescape")
    sender = outputs.connect(frame.protocol, outputs.next_hop(relay), lambda: relay)
    try:
        with contextlib.closing(await sender.connect()) as link:
            if failure := await send_once(link, frame.tag, [(tenant, frame.packed)]):
                raise failure
    finally:
        await sender.close()
