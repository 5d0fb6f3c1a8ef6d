"""The listener for Vector's `vector` sink."""

from typing import cast

import grpc

from sidecar import kernel
from sidecar.chunk import Chunk
from sidecar.config.listeners import VectorInlet
from sidecar.engine.ledger import Fault
from sidecar.net.gate import Reader
from sidecar.net.hub import Hub
from sidecar.net.relay import Relay
from sidecar.net.rpc_sender import FAULTS, RpcSender
from sidecar.net.rpc_server import Context, RpcServer, header
from sidecar.net.threads import in_thread_if_large
from sidecar.wire.vector import VectorCodec

NAME, CODEC = "vector", VectorCodec()
_SERVICE = "vector.Vector"
# Vector's source says DATA_LOSS when a sink rejected an event, and OUT_OF_RANGE when the request is too large.
_FAULTS = FAULTS | {grpc.StatusCode.DATA_LOSS: Fault.REFUSED, grpc.StatusCode.OUT_OF_RANGE: Fault.REFUSED}


class Listener(RpcServer):
    def __init__(self, hub: Hub) -> None:
        self._relay = Relay(hub, NAME, CODEC, lambda to: RpcSender(to, f"/{_SERVICE}/PushEvents", _FAULTS))
        methods = {"PushEvents": self._push, "HealthCheck": self._health_check}
        super().__init__(hub, NAME, _SERVICE, {n: grpc.stream_unary_rpc_method_handler(m) for n, m in methods.items()})

    @property
    def _options(self) -> VectorInlet:
        return cast(VectorInlet, self._hub.config.listen.vector)

    async def _push(self, _requests: object, context: Context) -> bytes:
        async def read(reader: Reader) -> Chunk:
            message = await self.read(context, reader)
            return await in_thread_if_large(kernel.read_vector, message, self._hub.config.limits.bounds)

        async with self.guarded(context):
            await self._relay.deliver(read, self._hub.tenant_for(self._options, header(context, "authorization"), ""))
        return b""

    async def _health_check(self, _requests: object, _context: Context) -> bytes:
        """Field 1 is the status, and zero means serving."""
        return b"" if self._hub.ready else b"\x08\x01"
