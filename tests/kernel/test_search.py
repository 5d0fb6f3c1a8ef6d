"""`Chunk.containing`, which searches every value of a record."""

import json
import math
import re
import struct

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import BIG_INTEGER, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import chunk_of, randomly

RECORD = {
    "log": "paid user=8841",
    "deep": [{"key": [b"\xffraw", -17, 0.25, 1e16]}, {}, "last"],
    "ok": True,
    "none": [None, float("nan"), float("inf"), msgpack.ExtType(5, b"opaque")],
    "big": msgpack.ExtType(BIG_INTEGER, b"18446744073709551616"),
}
FOUND = ["user=8841", "^paid", "8841$", r"\bpaid\b", "(?i)USER", "raw$", "^-17$", r"^0\.25$", r"1e\+16", "^last$"]
FOUND += ["^true$", "^18446744073709551616$", "nothing|[.]25", ""]
NOT_FOUND = ["log", "key", "context", "false", "null", "nan|NaN", "(?i)inf", "opaque", r"8841\C*raw", "^user", "^17"]


@pytest.mark.parametrize("pattern", FOUND + NOT_FOUND)
def test_a_pattern_is_found_only_within_one_value_of_the_body(kernel, pattern):
    record = Record(msgpack.packb(RECORD), origin=Origin(b"context", msgpack.packb({"c": "context"})))
    assert kernel.Chunk([record, Record(b"")]).containing(kernel.Pattern(pattern)) == bytes([pattern in FOUND, 0])


def test_depth_is_no_limit(kernel):
    chunk = kernel.Chunk([Record(b"\x81\xa1k" * 5000 + b"\xa1v")])
    assert [chunk.containing(kernel.Pattern(pattern)) for pattern in "kv"] == [b"\0", b"\1"]


@randomly(40)
def test_a_float_is_searched_as_json_prints_it(kernel, random):
    floats = [struct.unpack(form, random.randbytes(struct.calcsize(form)))[0] for form in "dddfff"]
    floats += [random.choice([1, -1, 1.5, random.random()]) * 10.0 ** random.randint(-8, 18) for _ in range(12)]
    floats += [2.0**-25, 2.0 ** random.randint(-60, 70), -0.0, 5e-324]
    for amount in filter(math.isfinite, floats):
        pattern = kernel.Pattern(f"^{re.escape(json.dumps(amount))}$")
        assert chunk_of(kernel, {"n": amount}).containing(pattern) == b"\1", amount


PARTS = ["a", "log", "GET", "200", "7", "-", "1", r"\.", "e", "tru", "ß", "x{33}", ".", r"\d", r"\w+", "[^a]", r"\C"]
PARTS += ["^", "$", r"\b", r"\B", "|", "|", "(?:x|0)*", "(?i:get)", "(?m:^)", "y?"]


@randomly(400)
def test_kernels_search_alike(native, random):
    bodies = [generate.mapping(random) for _ in range(8)]
    records = [Record(body) for body in [*bodies, *(generate.damaged(random, body) for body in bodies)]]
    pattern = "".join(random.choices(PARTS, k=random.randint(1, 4)))
    ours, theirs = (kernel.Chunk(records).containing(kernel.Pattern(pattern)) for kernel in (native, python))
    assert ours == theirs, pattern
