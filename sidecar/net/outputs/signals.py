"""Sending OTLP metrics and traces to the next hop, unread."""

import asyncio
import re

import msgspec

from sidecar.config.listeners import OtlpOutputOptions
from sidecar.delivery.failure import Failure, Fault
from sidecar.net.outputs.grpc import GrpcSender
from sidecar.net.outputs.otlp import HttpSender
from sidecar.net.outputs.sender import CONNECT_SECONDS
from sidecar.wire.otlp_answers import Answer

SERVICES = {
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
}


def sibling_path(logs_path: str, signal: str) -> str | None:
    """`/otlp/v1/logs?key=1` gives `/otlp/v1/traces?key=1`. A path that does not end as OTLP's does gives None."""
    match = re.fullmatch(r"([^?]*/v1/)logs(/?(?:\?.*)?)", logs_path)
    return f"{match[1]}{signal}{match[2]}" if match else None


class SignalSender:
    """It has connections of its own, so that calls that hang take no HTTP/2 stream or window from logs."""

    def __init__(self, to: OtlpOutputOptions, signal: str) -> None:
        self.to = to
        self._sender = (
            HttpSender(msgspec.structs.replace(to, path=sibling_path(to.path, signal)))
            if to.protocol == "http"
            else GrpcSender(to, f"/{SERVICES[signal]}/Export", {})
        )

    async def send(self, body: bytes, content_type: str, headers: dict[str, str]) -> Answer:
        """Raises Failure if the next hop cannot be reached."""
        if isinstance(self._sender, HttpSender):
            return await self._sender.post(body, content_type, headers)
        try:
            async with asyncio.timeout(min(self.to.timeout.seconds, CONNECT_SECONDS)):
                await self._sender.connect()
        except TimeoutError:
            raise Failure(Fault.UNREACHABLE, "cannot connect in time") from None
        return await self._sender.call(body, headers)

    async def close(self) -> None:
        await self._sender.close()
