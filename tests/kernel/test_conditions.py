import json

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import ABOVE, BELOW, BIG_INTEGER, EQUAL, KINDS, UNORDERED
from tests.kernel import generate
from tests.kernel.generate import bodies_of, chunk_of, plain, randomly

V = (b"v",)


@pytest.mark.parametrize(
    ("bound", "order", "values"),
    [
        (500, EQUAL, [500, 500.0, "500", "+500", "0500", "5e2", "500.", " 500\r\n", b"500"]),
        (500, BELOW, [499, 499.99, "60", "-501", ".5", float("-inf")]),
        (500, ABOVE, [501, "1000", "1e999", "9" * 5000, msgpack.ExtType(BIG_INTEGER, b"9" * 25)]),
        (
            0,
            UNORDERED,
            [None, True, "", "5ms", "0x10", "1_0", "1,5", "inf", "nan", "-", ".", "\u0665", float("nan"), [1]],
        ),
        (2**53, ABOVE, [2**53 + 1, str(2**53 + 1)]),
        (float(2**53), ABOVE, [2**53 + 1]),
        (2**53 + 1, BELOW, [float(2**53)]),
    ],
)
def test_numbers_and_numeric_strings_compare_exactly(kernel, bound, order, values):
    chunk = chunk_of(kernel, *({"v": value} for value in values))
    assert list(chunk.compare(V, msgpack.packb(bound))) == [order] * len(values)


def test_kinds(kernel):
    values = [None, True, 1.5, "x", b"x", msgpack.ExtType(1, b"x"), [], {}]
    assert list(chunk_of(kernel, {}, *({"v": value} for value in values)).kinds(V)) == list(range(len(KINDS)))


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        (' {"level": "error", "http": {"status": 500}}\r\n', {"level": "error", "http": {"status": 500}}),
        (b'{"a":1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        (
            'level=warn msg="a \\"b\\" level=x\\n" n=5 empty=\n',
            {"level": "warn", "msg": 'a "b" level=x\n', "n": "5", "empty": ""},
        ),
        ('I0302 main.go:7] "said a=b" url=/x?y=1 dir="C:\\x"', {"url": "/x?y=1", "dir": "C:\\x"}),
        ('{main} a=1 b="cut sho', {"a": "1", "b": "cut sho"}),
        ('{"msg": "a=1", "level": "err', {}),
        ("plain text", {}),
        ("[1]", {}),
        (7, {}),
    ],
)
def test_fields_inside_a_string(kernel, value, fields):
    assert bodies_of(chunk_of(kernel, {"v": value}, {}).inside(V)) == [fields, {}]


@randomly()
def test_kernels_compare_alike(native, random):
    def value():
        if random.random() < 0.3:
            return msgpack.unpackb(generate.number(random))
        pieces = [*"0011+-.eE \n\x0c_", "9" * 15, str(2**53), "inf", "nan"]
        return "".join(random.choices(pieces, k=random.randrange(5)))

    bodies, bound = [{"v": value()} for _ in range(60)], msgpack.packb(value())
    for each in (bound, generate.number(random)):
        assert chunk_of(native, *bodies).compare(V, each) == chunk_of(python, *bodies).compare(V, each)


@randomly()
def test_kernels_read_inside_strings_alike(native, random):
    def text():
        if random.random() < 0.3:
            whole = json.dumps({"a": random.choice([1, 1e30, 10**30, "é=\n", [None], {"b": True}])}).encode()
            return random.choice([whole, generate.damaged(random, whole), b"\x0c" + whole])
        pieces = [b"a", b"key", b"=", b"=", b'="', b'"', b"\\", b"n", b" ", b"\n", b"\xff", b"{", b" k=v" * 9]
        return b"".join(random.choices(pieces, k=random.randrange(14)))

    bodies = [{"v": text()} for _ in range(40)]
    assert plain(chunk_of(native, *bodies).inside(V)) == plain(chunk_of(python, *bodies).inside(V))
