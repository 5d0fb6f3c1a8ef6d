"""Sending to a next hop that speaks Vector's protocol."""

from collections.abc import Callable

import grpc

from sidecar.config.listeners import CallOutputOptions
from sidecar.delivery.failure import Fault
from sidecar.net.outputs.grpc import FAULTS, GrpcSender
from sidecar.wire.vector import VectorCodec

SERVICE = "vector.Vector"
# Vector's source says DATA_LOSS when a sink rejected an event, and OUT_OF_RANGE when the request is too large.
_FAULTS = FAULTS | {grpc.StatusCode.DATA_LOSS: Fault.REFUSED, grpc.StatusCode.OUT_OF_RANGE: Fault.TOO_LARGE}


def codec(_to: object) -> VectorCodec:
    return VectorCodec()


def sender(to: CallOutputOptions, _listener: Callable[[], object]) -> GrpcSender:
    return GrpcSender(to, f"/{SERVICE}/PushEvents", _FAULTS)
