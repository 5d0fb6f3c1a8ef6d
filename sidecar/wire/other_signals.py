"""Decodes the metrics and traces that come among logs, so that they can be printed. Relays pass them on unread."""

import io

import msgpack

from sidecar import kernel
from sidecar.chunk import OURS, UNREADABLE, unpack
from sidecar.errors import PeerError


def of_forward(payload: bytes) -> object:
    """Takes a frame's body and options. Fluent Bit packs the body as binary, unless it is told to act like Fluentd."""
    try:
        body = unpack(payload[: kernel.skip(payload, 0)])
        if not isinstance(body, bytes):
            return body
        return list(msgpack.Unpacker(io.BytesIO(body), strict_map_key=False, unicode_errors="replace"))
    except UNREADABLE:
        raise PeerError("the metrics or traces are not msgpack that JSON can show") from None


def of_vector(source: bytes) -> object:
    """Takes a batch of one event. It leaves out the event's metadata, which can hold secrets."""
    from google.protobuf import json_format, message  # slow to import

    from sidecar.peers import vector_pb2 as pb

    try:
        event = pb.Event.FromString(pb.Batch.FromString(source).events[0])
        if event.HasField("metric"):
            return json_format.MessageToDict(pb.Metric.FromString(event.metric), preserving_proto_field_name=True)
        log = pb.Event(log=pb.Log(fields=pb.Trace.FromString(event.trace).fields))
        batch = pb.Batch(events=[log.SerializeToString()])
        return unpack(kernel.read_vector(batch.SerializeToString(), OURS).record(0).body)
    except (message.DecodeError, *UNREADABLE):
        raise PeerError("an event is not a metric or a trace that can be read") from None
