"""The codecs by listener, for reading stored output with no server."""

from sidecar.chunk import Codec
from sidecar.wire.forward import ForwardCodec
from sidecar.wire.otlp import OtlpCodec
from sidecar.wire.vector import VectorCodec

CODECS: dict[str, Codec] = {"forward": ForwardCodec(), "vector": VectorCodec(), "otlp": OtlpCodec()}
