"""Awkward inputs for the kernels, drawn from a generator that hypothesis seeds.

Drawing every byte from hypothesis would be twenty times slower, and find less in the same time.
`KERNEL_EFFORT=100 pytest tests/kernel` tries a hundred times as many.
"""

import math
import os
import struct
from collections.abc import Callable
from random import Random
from typing import Any

import msgpack
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sidecar.errors import PeerError
from sidecar.kernel.types import TAG, Bounds, Path, Record

BOUNDS = Bounds()
SECOND = 10**9
KEYS = [b"a", b"b", b"log", b"", b"\xff", b"long_key_1", b"long_key_2"]
TEXTS = [*KEYS, b"x", b"GET /a 200", b"GET /a 404", "Größe".encode(), b"x" * 40, b"y" * 300, b"7"]
INTEGERS = [0, 1, 7, -1, -33, 127, 128, 255, 65536, -(2**31), 1_700_000_000, 2**53 + 1, 2**63, 2**64 - 1, -(2**63)]
FLOATS = [
    0.0,
    -0.0,
    1.0,
    7.0,
    0.5,
    -1.25,
    1.7e9 + 0.1,
    1.7e12,
    2.0**63,
    2.0**64,
    -(2.0**63),
    1e30,
    float("inf"),
    float("nan"),
]
GROUP_START, GROUP_END = b"\xd7\0\xff\xff\xff\xff\0\0\0\0", b"\xd7\0\xff\xff\xff\xfe\0\0\0\0"


def cases(usual: int) -> int:
    return math.ceil(usual * float(os.environ.get("KERNEL_EFFORT", 1)))


def randomly(examples: int = 150) -> Callable[[Any], Any]:
    """Run a test with many seeds for its argument `random`, the same ones each time."""
    count = cases(examples)
    quick = settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    return lambda test: quick(given(random=st.randoms(use_true_random=True))(test))


def outcome(call: Callable[..., Any], *arguments: Any) -> Any:
    """What a kernel's function returns, with chunks as lists of records, or the PeerError that it raises."""
    try:
        return plain(call(*arguments))
    except PeerError as error:
        return type(error), str(error)


def plain(result: Any) -> Any:
    if type(result) in (tuple, list):
        return [plain(item) for item in result]
    return result.records() if type(result).__name__ == "Chunk" else result


def chunk_of(kernel: Any, *bodies: Any) -> Any:
    packed = map(msgpack.packb, bodies)
    return kernel.Chunk([Record(body, None, body, position=index) for index, body in enumerate(packed)])


def bodies_of(chunk: Any) -> list[Any]:
    return [msgpack.unpackb(record.body) for record in chunk.records()]


def sized(random: Random, length: int, fixed: tuple[int, int], marks: dict[int, int]) -> bytes:
    """A header of any width that can hold the length."""
    forms = [bytes([mark]) + length.to_bytes(width) for width, mark in marks.items() if length < 256**width]
    return bytes([fixed[0] + length]) if length < fixed[1] and random.random() < 0.7 else random.choice(forms)


def text(random: Random, raw: bytes) -> bytes:
    return sized(random, len(raw), (0xA0, 32), {1: 0xD9, 2: 0xDA, 4: 0xDB}) + raw


def array(random: Random, items: list[bytes]) -> bytes:
    return sized(random, len(items), (0x90, 16), {2: 0xDC, 4: 0xDD}) + b"".join(items)


def number(random: Random) -> bytes:
    if random.random() < 0.4:
        return random.choice([struct.pack(">Bf", 0xCA, x := random.choice(FLOATS)), struct.pack(">Bd", 0xCB, x)])
    whole = random.choice(INTEGERS)
    forms = [msgpack.packb(whole)]
    for n, width in enumerate((1, 2, 4, 8)):
        if 0 <= whole < 256**width:
            forms.append(bytes([0xCC + n]) + whole.to_bytes(width))
        if -(256**width) <= whole * 2 < 256**width:
            forms.append(bytes([0xD0 + n]) + whole.to_bytes(width, signed=True))
    return random.choice(forms)


def time(random: Random) -> bytes:
    head, length = random.choice(
        [(b"\xd7\0", 8), (b"\xc7\x08\0", 8), (b"\xd6\xff", 4), (b"\xd7\xff", 8), (b"\xc7\x0c\xff", 12)]
    )
    return random.choice([head + random.randbytes(length), head + bytes(length), number(random), b"\xc0"])


def value(random: Random, depth: int = 2) -> bytes:
    match random.randrange(9 if depth else 6):
        case 0 | 1 | 2:
            return text(random, random.choice(TEXTS))
        case 3:
            return number(random)
        case 4:
            return random.choice(
                [b"\xc0", b"\xc2", b"\xc3", b"\xc4\x01a", b"\xc5\0\x01a", b"\xd4\x05a", b"\xc9\0\0\0\x01\x05a"]
            )
        case 5:
            return time(random)
        case 6:
            return array(random, [value(random, depth - 1) for _ in range(random.randrange(4))])
    return mapping(random, depth - 1)


def mapping(random: Random, depth: int = 2) -> bytes:
    length = random.choice([0, 1, 2, 3, 4, 5, 15, 16] if depth == 2 else [0, 1, 2, 3])
    keys = (text(random, random.choice(KEYS)) if random.random() < 0.9 else value(random, 1) for _ in range(length))
    return sized(random, length, (0x80, 16), {2: 0xDE, 4: 0xDF}) + b"".join(key + value(random, depth) for key in keys)


def entries(random: Random, bare: bool = True) -> bytes:
    def entry() -> bytes:
        when = random.choice([GROUP_START, GROUP_END]) if random.random() < 0.2 else time(random)
        first = array(random, [when, mapping(random, 1)]) if random.random() < 0.5 else when
        return mapping(random) if bare and random.random() < 0.2 else array(random, [first, mapping(random)])

    return b"".join(entry() for _ in range(random.randrange(8)))


def path(random: Random) -> Path:
    if random.random() < 0.1:
        return random.choice([(), TAG, (None, 0), (None, 1), (None, 5)])
    return (random.choice(KEYS), *random.choices([*KEYS[:3], 0, 1], k=random.choice([0, 0, 1, 1, 2])))


def damaged(random: Random, data: bytes) -> bytes:
    """The data with a few bytes changed, added or lost, or cut short."""
    edited = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(edited))
        edited[at : at + random.choice([0, 1, 1, 2, len(edited)])] = random.choice([b"", b"\xc1", random.randbytes(1)])
    return bytes(edited)


def bounds(random: Random) -> Bounds:
    tight = Bounds(random.randint(1, 400), random.randint(1, 8), random.randint(1, 4), random.randint(0, 10))
    return Bounds(*(random.choice([low, high, high]) for low, high in zip(tight, BOUNDS, strict=True)))
