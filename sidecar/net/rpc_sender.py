"""Sending to a next hop over gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from sidecar.chunk import Packed
from sidecar.config.listeners import CallTo
from sidecar.engine.ledger import Fault
from sidecar.net.sender import Failure, Send

_CONTENT_FAULTS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE, grpc.StatusCode.DATA_LOSS)
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_send_message_length", -1),
]


class RpcSender:
    def __init__(
        self,
        to: CallTo,
        method: str,
        headers_for: Callable[[bytes], dict[str, str]] = lambda tag: {},
        check_answer: Callable[[bytes], None] = lambda answer: None,
    ) -> None:
        self._to, self._headers_for, self._check_answer = to, headers_for, check_answer
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS)
        compression = grpc.Compression.Gzip if to.compression == "gzip" else None
        if tls := to.tls:
            options += [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            credentials = grpc.ssl_channel_credentials(*(f.content if f else None for f in (tls.ca, tls.key, tls.cert)))
            self._channel = grpc.aio.secure_channel(str(to.address), credentials, options, compression)
        else:
            self._channel = grpc.aio.insecure_channel(str(to.address), options, compression)
        self._method: Any = self._channel.unary_unary(method)

    @contextlib.asynccontextmanager
    async def link(self) -> AsyncIterator[Send]:
        state = self._channel.get_state(try_to_connect=True)
        while state in (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING):
            await asyncio.sleep(0.01)
            state = self._channel.get_state(try_to_connect=True)
        if state != grpc.ChannelConnectivity.READY:
            raise Failure(Fault.UNREACHABLE, "cannot connect" + " (check the certificates too)" * bool(self._to.tls))
        yield lambda tenant, tag, packed: asyncio.ensure_future(self._call(tag, packed))

    async def _call(self, tag: bytes, packed: Packed) -> None:
        headers = {name.lower(): value for name, value in (self._to.headers | self._headers_for(tag)).items()}
        try:
            answer = await self._method(
                packed.payload, timeout=self._to.timeout.seconds, metadata=tuple(headers.items())
            )
        except grpc.aio.AioRpcError as error:
            too_large = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in str(error.details())
            fault = Fault.REFUSED if too_large or error.code() in _CONTENT_FAULTS else Fault.UNREACHABLE
            raise Failure(fault, f"it answered {error.code().name}") from None
        except grpc.aio.UsageError:
            raise Failure(Fault.UNREACHABLE, "the channel was closed") from None
        self._check_answer(answer)

    async def close(self) -> None:
        await self._channel.close()
