"""The listener for Vector's `vector` sink."""

from sidecar import kernel
from sidecar.chunk import Chunk
from sidecar.delivery.backpressure import Reservation
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.vector import SERVICE
from sidecar.net.runtime import Runtime
from sidecar.net.transport.grpc_server import Context, GrpcServer
from sidecar.net.transport.threads import in_thread_if_large


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime, relay: Relay) -> None:
        super().__init__(runtime, "vector")
        self._relay = relay
        self.add_method(SERVICE, "PushEvents", self._push)
        self.add_method(SERVICE, "HealthCheck", self._health_check)

    async def _push(self, context: Context) -> bytes:
        async def read(reservation: Reservation) -> Chunk:
            message = await self.read(context, reservation)
            return await in_thread_if_large(kernel.read_vector, message, self._runtime.config.limits.bounds)

        await self._relay.receive_call(read, self.tenant(context))
        return b""

    async def _health_check(self, _context: Context) -> bytes:
        """Field 1 is the status, and zero means serving."""
        return b"" if self._runtime.ready else b"\x08\x01"
