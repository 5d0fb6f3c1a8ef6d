# ruff: noqa: SIM905

import json

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import BIG_INTEGER, OPAQUE, Bounds, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, bodies_of, randomly

SCALARS = [
    *"0 -0 -0.0 1 -33 300 1.5 1e3 1E-2 1e999 0.1e+1 true false null 9223372036854775808 18446744073709551616".split(),
    *"-9223372036854775808 -9223372036854775809 123456789012345678901234567890.5 2.2250738585072011e-308".split(),
    *r'"" "a" "é日本" "\n\"\\\/\b" "\u00e9\u0000" "\ud83d\uDE00"'.split(),
    json.dumps("x" * 300),
]
NOT_JSON = (
    r'NaN Infinity -Infinity 01 1. .5 +1 - 1e 0x1 tru [1,] {"a":1,} {a:1} "\ud800" "\udc00" "\x41" "\u12"'.split()
)


def test_text_lines_keep_their_ends_and_blank_ones_are_opaque(kernel):
    assert kernel.read_lines(b"a\r\n \n\xff", False, b"t", BOUNDS).records() == [
        Record(b"\x81\xa3log\xa1a", None, b"a\r\n", Origin(b"t"), 0),
        Record(b"", None, b" \n", Origin(b"t"), 1, OPAQUE),
        Record(b"\x81\xa3log\xa1\xff", None, b"\xff\n", Origin(b"t"), 2),
    ]


def test_json_keeps_its_types_and_wide_integers(kernel):
    chunk = kernel.read_lines(b'\n{"a": [1, 1.0, "\\u00e9", null], "b": 18446744073709551616}\r\n', True, b"", BOUNDS)
    assert bodies_of(chunk) == [{"a": [1, 1.0, "é", None], "b": msgpack.ExtType(BIG_INTEGER, b"18446744073709551616")}]
    assert chunk.record(0).position == 1


@pytest.mark.parametrize(
    "line",
    [
        *(f'{{"a": {text}}}'.encode() for text in NOT_JSON),
        b"[1]",
        b"{} {}",
        b'{"a": "\xff"}',
        b'{"a": "\t"}',
        b'{"a": [[[]]]}',
    ],
)
def test_a_line_that_is_not_a_json_object_is_opaque(kernel, line):
    assert kernel.read_lines(line, True, b"", Bounds(depth=3)).records() == [
        Record(b"", None, line + b"\n", flags=OPAQUE)
    ]


@pytest.mark.parametrize(
    "value",
    ["9" * 4300, "-" + "9" * 4300, "9" * 4301, "9" * 5000 + ".5", "0." + "9" * 5000, "[" * 100_000, str([0] * 70_000)],
    ids=len,
)
def test_kernels_read_huge_values_alike(native, value):
    arguments = f'{{"a": {value}}}'.encode(), True, b"", BOUNDS
    assert native.read_lines(*arguments).records() == python.read_lines(*arguments).records()


def some_json(random, depth):
    length = random.choice([0, 1, 2, 3, 17 if depth == 1 else 2])
    match depth and random.randrange(4):
        case 0 | 1:
            return random.choice(NOT_JSON if random.random() < 0.01 else SCALARS)
        case 2:
            return "[" + " ,".join(some_json(random, depth - 1) for _ in range(length)) + "]"
    return "{" + ",\t".join(f'"{random.choice("abé")}": {some_json(random, depth - 1)}' for _ in range(length)) + "}"


@randomly(300)
def test_kernels_read_lines_alike(native, random):
    lines = [f' {{"a":{some_json(random, 3)}}}'.encode() for _ in range(6)]
    lines = [generate.damaged(random, line) if random.random() < 0.3 else line for line in lines]
    data = b"".join(line + random.choice([b"\n", b"\n", b"\r\n", b"\n\n", b""]) for line in lines)
    arguments = data, random.random() < 0.8, b"t", generate.bounds(random)
    assert native.read_lines(*arguments).records() == python.read_lines(*arguments).records()
