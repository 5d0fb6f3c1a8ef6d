"""Every Content-Encoding that the OTLP listener takes."""

import gzip
import random
import zlib

import cramjam
import pytest

from sidecar.errors import LimitError, PeerError
from sidecar.wire.compression import inflate, too_large
from tests.support.forward import zstd

PLAIN = random.Random(1).randbytes(1000) * 200
STREAMS = [
    ("gzip", gzip.compress),
    ("zstd", zstd.compress),
    ("zlib", zlib.compress),
    ("deflate", zlib.compress),
    ("lz4", cramjam.lz4.compress),
    ("x-snappy-framed", cramjam.snappy.compress),
    ("snappy", cramjam.snappy.compress),
]
ALL = [*STREAMS, ("snappy", cramjam.snappy.compress_raw)]


@pytest.mark.parametrize(("method", "compress"), ALL)
def test_it_inflates_up_to_the_limit_and_no_further(method, compress):
    assert inflate(bytes(compress(PLAIN)), method, len(PLAIN)) == PLAIN
    assert inflate(bytes(compress(b"")), method, 1024) == b""
    with pytest.raises(LimitError, match="inflates past"):
        inflate(bytes(compress(PLAIN)), method, len(PLAIN) - 1)


@pytest.mark.parametrize(("method", "compress"), STREAMS)
def test_a_second_frame_is_not_lost(method, compress):
    assert inflate(bytes(compress(PLAIN)) + bytes(compress(b"more")), method, 1 << 20) == PLAIN + b"more"


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data + b"zz"], ids=["cut", "trailing"])
@pytest.mark.parametrize(("method", "compress"), ALL)
def test_damage_is_refused(method, compress, damage):
    with pytest.raises(PeerError, match="damaged"):
        inflate(damage(bytes(compress(PLAIN))), method, 1 << 20)


def test_the_limit_is_written_as_in_a_configuration():
    assert "limits.chunk_size (32MiB)" in str(too_large(32 << 20))
