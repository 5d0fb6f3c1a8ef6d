"""For each protocol, a sender and a next hop that can be made to fail."""

import time
from functools import partial

import grpc

from sidecar.v1 import processor_pb2 as pb
from sidecar.v1.processor_pb2_grpc import ProcessorStub
from tests.support.calls import CallClient, CallSink, decode, encode_as_shipped
from tests.support.forward import ForwardClient, ForwardSink, frame, packb, unpack_all
from tests.support.process import request

FAILURES = ("crash", "refuse", "lose the acknowledgement")


def _unpacked(payload):
    """The records of a msgpack array of entries or bare maps."""
    return [each if isinstance(each, dict) else each[1] for each in unpack_all(payload)[0]]


class _Peers:
    """Set `failure`, and the next output meets it. `failures` counts those that output has met."""

    def __init__(self, traffic, decode=_unpacked):
        self._traffic, self._decode = traffic, decode
        self.failure, self.failures = None, 0
        self._crashing = False

    def _takes(self, payload):
        """Whether the payload is acknowledged. Only what the next hop has kept counts as arrived."""
        failure, self.failure = self.failure, None
        self.failures += failure is not None
        self._crashing |= failure == "crash"
        if not self._crashing and failure != "refuse":
            self._traffic.note(payload, self._decode)
        return not (failure or self._crashing)


class _Relayed(_Peers):
    def tend(self):
        """Carry out a crash that is due: frames in flight are gone, and the port is closed for a while."""
        if self._crashing:
            self._sink.stop()
            time.sleep(0.15)
            self._crashing = False
            self._sink.start()

    def finish(self, server):
        server.admin("/drain?wait=1", "POST")

    def close(self):
        self._sink.stop()


class Forward(_Relayed):
    listener = "forward"

    def __init__(self, traffic):
        super().__init__(traffic)
        self._sink, self._stamp = ForwardSink(), traffic.encoder(partial(frame, chunk=None))
        self._sink.policy = self._policy
        self.options = {"to": {"address": self._sink.start().address}}

    def _policy(self, _tag, entries):
        self._sink.frames.clear()
        return "ack" if self._takes(packb(entries)) else "hold" if self._crashing else "close"

    def sender(self, server):
        def send(chunk):
            try:
                with ForwardClient(server.port("forward")) as client:
                    client.write(b"\x93" + self._stamp(chunk)[1:] + packb({"chunk": str(chunk)}))
                    return client.read() == {"ack": str(chunk)}
            except OSError:
                return False

        return send


class Calls(_Relayed):
    def __init__(self, protocol, traffic):
        super().__init__(traffic, partial(decode, protocol))
        self._protocol, self.listener = protocol, protocol.partition("-")[0]
        self._sink, self._stamp = CallSink(protocol), traffic.encoder(partial(encode_as_shipped, protocol))
        self._sink.policy = self._policy
        self.options = {"to": self._sink.start().to}

    def _policy(self, _headers, body):
        self._sink.calls.clear()
        refusal = 503 if self._protocol == "otlp-http" else "UNAVAILABLE"
        return "ack" if self._takes(body) else "hold" if self._crashing else refusal

    def sender(self, server):
        address = server.address(self.listener, "http_address" if self._protocol == "otlp-http" else "address")
        client = CallClient(self._protocol, address)
        return lambda chunk: client.call(self._stamp(chunk)) in ("OK", 200)


class Process(_Peers):
    """The caller is the next hop. When it fails it does not confirm, and asks again: after a crash, too late."""

    listener, RETRY_WINDOW_SECONDS = "grpc", 0.5

    def __init__(self, traffic):
        super().__init__(traffic)
        self.options, self._stamp = {}, traffic.encoder(lambda records: request(records).chunk)

    def _stub(self, server):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 200)]
        return ProcessorStub(grpc.insecure_channel(server.address("grpc"), options))

    def _ships(self, response):
        shipped = self._takes(packb(unpack_all(b"".join([response.chunk, *(r.chunk for r in response.released)]))))
        if self._crashing:
            self._crashing = False
            time.sleep(2 * self.RETRY_WINDOW_SECONDS)
        return shipped

    def sender(self, server):
        stub, delivered = self._stub(server), []

        def send(chunk):
            asked = {"chunk_id": str(chunk), "will_confirm": True, "delivered": delivered}
            try:
                shipped = self._ships(stub.Process(pb.ProcessRequest(chunk=self._stamp(chunk), **asked), timeout=30))
            except grpc.RpcError:
                return False
            delivered[:] = [str(chunk)] * shipped
            return shipped

        return send

    def tend(self):
        """It has no process to restart."""

    def finish(self, server):
        self._ships(self._stub(server).Flush(pb.FlushRequest(), timeout=30))

    def close(self):
        """It listens on nothing."""


PEERS = {
    "forward": Forward,
    "vector": partial(Calls, "vector"),
    "otlp": partial(Calls, "otlp-grpc"),
    "otlp-http": partial(Calls, "otlp-http"),
    "process": Process,
}
