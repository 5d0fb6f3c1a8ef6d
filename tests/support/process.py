"""Calls to the Processor API, without the product's client."""

import grpc

from sidecar.v1 import processor_pb2 as pb
from sidecar.v1.processor_pb2_grpc import ProcessorStub
from tests.support.forward import packb, unpack_all


def stub_for(server, credentials=None):
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    address = server.address("grpc")
    channel = (
        grpc.secure_channel(address, credentials, options) if credentials else grpc.insecure_channel(address, options)
    )
    return ProcessorStub(channel)


def request(records, **fields):
    """The records as bare maps."""
    return pb.ProcessRequest(chunk=b"".join(map(packb, records)), **fields)


def kept(response):
    return unpack_all(response.chunk)


def released(response):
    return [(r.tenant, r.tag, entry[1]) for r in response.released for entry in unpack_all(r.chunk)]
