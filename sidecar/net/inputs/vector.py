"""The listener for Vector's `vector` sink."""

from functools import partial

from sidecar import kernel
from sidecar.net.inputs.relay import Relay
from sidecar.net.outputs.vector import SERVICE
from sidecar.net.runtime import Runtime
from sidecar.net.transport.grpc_server import Context, GrpcServer, is_overdue
from sidecar.wire.vector import is_unique


class Listener(GrpcServer):
    def __init__(self, runtime: Runtime, relay: Relay) -> None:
        super().__init__(runtime, "vector")
        self._relay = relay
        self.add_method(SERVICE, "PushEvents", self._push)
        self.add_method(SERVICE, "HealthCheck", self._health_check)

    async def _push(self, context: Context) -> bytes:
        read, has_left = partial(self.read, context), partial(is_overdue, context)
        await self._relay.receive_call(read, kernel.read_vector, self.tenant(context), is_unique, has_left)
        return b""

    async def _health_check(self, _context: Context) -> bytes:
        """Field 1 is the status, and zero means serving."""
        return b"" if self._runtime.ready else b"\x08\x01"
