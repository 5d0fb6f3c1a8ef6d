"""The listener for Vector's `vector` sink."""

from typing import cast

import grpc

from sidecar import kernel
from sidecar.chunk import Chunk
from sidecar.config.listeners import VectorListenerOptions
from sidecar.delivery.backpressure import Reservation
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.vector import SERVICE
from sidecar.net.runtime import Runtime
from sidecar.net.transport.grpc_server import Context, GrpcServer, header
from sidecar.net.transport.threads import in_thread_if_large

NAME = "vector"


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime, relay: Relay) -> None:
        self._relay = relay
        methods = {"PushEvents": self._push, "HealthCheck": self._health_check}
        super().__init__(
            runtime, NAME, SERVICE, {n: grpc.stream_unary_rpc_method_handler(m) for n, m in methods.items()}
        )

    @property
    def _options(self) -> VectorListenerOptions:
        return cast(VectorListenerOptions, self._runtime.config.listen.vector)

    async def _push(self, _requests: object, context: Context) -> bytes:
        async def read(reservation: Reservation) -> Chunk:
            message = await self.read(context, reservation)
            return await in_thread_if_large(kernel.read_vector, message, self._runtime.config.limits.bounds)

        async with self.guarded(context):
            await self._relay.receive_call(
                read, self._runtime.authenticator.tenant_for(self._options, header(context, "authorization"), "")
            )
        return b""

    async def _health_check(self, _requests: object, _context: Context) -> bytes:
        """Field 1 is the status, and zero means serving."""
        return b"" if self._runtime.ready else b"\x08\x01"
