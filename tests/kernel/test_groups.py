"""The loops with which `aggregate` and `join` handle many records in one step."""

import msgpack
import pytest

from sidecar.chunk import to_json, unpack
from sidecar.kernel import python
from sidecar.kernel.types import KINDS, RELEASED, KeySpec, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, chunk_of, plain, randomly

NUMBER, STRING = (1 << KINDS.index(kind) for kind in ("a number", "a string"))
NO_LIMIT = (0, 0)


def digests_of(names):
    return b"".join(bytes([name]) * 16 for name in names)


def test_groups_link_each_record_to_the_next_with_its_digest(kernel):
    groups = kernel.Groups(chunk_of(kernel, *[{}] * 5), digests_of(b"abaab"))
    assert (groups.firsts(), groups.following()) == (b"\1\1\0\0\0", [2, 4, 3, 5, 5])
    assert groups.ahead(b"\1\1\1\1\0", 5) == b"\1\0\1\0\0"
    assert groups.ahead(b"\1\1\1\1\0", 1) == b"\0\0\1\0\0"


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [
        ({}, [0, 2, 3]),
        ({"stop": 3}, [0, 2]),
        ({"most": 1}, [0]),
        ({"max_bytes": 4}, [0, 2]),
        ({"window": (10, 8)}, [0, 2]),
        ({"window": (19, 8)}, []),
        ({"timeout": (5, 5)}, [0, 2, 3]),
        ({"timeout": (10, 4)}, [0]),
    ],
    ids=str,
)
def test_a_run_ends_before_the_first_record_that_breaks_a_limit(kernel, limits, wanted):
    chunk = kernel.Chunk([Record(b"\x80", time_ns) for time_ns in (10, 99, None, 20, 20, 20)])
    groups = kernel.Groups(chunk, digests_of(b"abaaaa"), 15, True, [b"xx", b"", b"xx", b"x", None, b""])
    loose = {"stop": 99, "most": 2**70, "max_bytes": 99, "window": NO_LIMIT, "timeout": NO_LIMIT}
    assert groups.run(0, **loose | limits) == wanted


def test_released_records_go_before_the_record_at_their_index_and_take_its_position(kernel):
    chunk = kernel.Chunk([Record(body, position=7) for body in (b"a", b"b", b"c")])
    released = [(kernel.Chunk([Record(b"x"), Record(b"y")]), [2, 1]), (kernel.Chunk([Record(b"z")]), [2])]
    assert [(r.body, r.position, r.flags) for r in chunk.take_with(b"\1\0\1", released).records()] == [
        (b"a", 7, 0),
        *((body, 7, RELEASED) for body in (b"y", b"x", b"z")),
        (b"c", 7, 0),
    ]


@pytest.mark.parametrize(
    "misfit",
    [
        *map(msgpack.packb, [{"new": 1}, {"n": "7"}, {"n": None}, {"in": 1}, {"in": {"s": "x" * 99}}, {1: 1}, None]),
        *map(msgpack.packb, [{"any": {1: 1}}, {"any": [msgpack.ExtType(5, b"")]}]),
        b"\x82\xa1n\x01\xa1n\x02",
        b"\x81\xa3any\xd7\xff" + b"\xff" * 8,
        b"\x81\xa1n",
    ],
    ids=repr,
)
def test_gather_stops_at_the_first_record_that_does_not_fit(kernel, misfit):
    fitting = [{"n": 1, "any": [{"a": msgpack.Timestamp(1)}], "in": {"s": "a"}}, {"in": None}, {"in": {}, "n": 2.5}]
    chunk = kernel.Chunk([Record(body) for body in (misfit, *map(msgpack.packb, fitting))])
    layout = msgpack.packb({"n": NUMBER, "any": 0, "in": {"s": STRING}})
    count, columns = kernel.gather(chunk, [1, 2, 3, 0, 1], layout, 99)
    assert (count, msgpack.unpackb(columns)) == (3, [[1, 2.5], ["a"]])


def test_texts_are_strings_as_they_are_and_other_values_as_json(kernel):
    values = ['a"', b"\xff", None, {"a": [1.0, float("nan"), True, b'\0\n"\\']}, {1: 1}, msgpack.Timestamp(1)]
    chunk = chunk_of(kernel, *({"v": value} for value in values), {})
    assert [chunk.text(index, (b"v",)) for index in range(7)] == [b'a"', b"\xff", *[None] * 5]
    texts = kernel.read_texts(chunk, (b"v",))
    assert texts == [b'a"', b"\xff", b"null", rb'{"a":[1.0,null,true,"\u0000\n\"\\"]}', None, None, None]


def test_an_argument_of_the_wrong_length_is_refused(kernel):
    chunk = chunk_of(kernel, {})
    for call in (
        lambda: kernel.Groups(chunk, b""),
        lambda: kernel.Groups(chunk, bytes(16), 0, True, []),
        lambda: chunk.take_with(b"", []),
        lambda: chunk.take_with(b"\1", [(chunk, [])]),
        lambda: kernel.gather(chunk, [0], b"\x90", 0),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(IndexError):
        kernel.gather(chunk, [1], b"\x80", 0)


def odd_records(random):
    """Few distinct bodies, so that many share their fields."""
    bodies = [generate.mapping(random, random.choice([1, 2])) for _ in range(3)]
    deep = b"\x81\xa1a" + b"\x91" * random.randint(30, 34) + b"\x01"
    bodies += (
        random.choice([deep, generate.damaged(random, bodies[0]), b"\x81\xa1a" + generate.text(random, b'\1\t"')]),
    )
    times, origins = [None, 0, 3, 9, -(2**63), 2**63 - 1], [Origin(), Origin(b"t", b"\x81\xa1a\x01")]
    return [
        Record(random.choice(bodies), random.choice(times), b"s", random.choice(origins), random.randrange(3))
        for _ in range(random.randrange(12))
    ]


def layout_of(random, depth=2):
    shapes = [0, 0, 0, 2**9 - 1, 2**9 - 1, NUMBER | STRING]
    keys = random.sample(generate.KEYS, len(generate.KEYS) - (random.random() < 0.1))
    return {
        key: layout_of(random, depth - 1) if depth and random.random() < 0.1 else random.choice(shapes) for key in keys
    }


@randomly(400)
def test_the_kernels_agree(native, random):
    records, path = odd_records(random), generate.path(random)
    count, layout = len(records), msgpack.packb(layout_of(random), use_bin_type=False)
    digests, mask = digests_of(random.choices(b"aab", k=count)), bytes(random.choices(b"\0\1", k=count))
    items = random.choice([None, random.choices([b"", b"x", b"xyz", None], k=count)])
    indexes, clock = [random.randrange(count) for _ in records], (random.randrange(9), random.random() < 0.7)
    limits = [random.randint(-1, 12) for _ in range(3)]
    limits += ((random.randrange(9), random.choice([0, 3, 2**64])) for _ in range(2))
    max_bytes, undamaged = random.choice([-1, 20, 10**6]), [Record(generate.mapping(random)) for _ in range(3)]

    def results(kernel):
        chunk, valid = kernel.Chunk(records), kernel.Chunk(undamaged)
        groups = kernel.Groups(chunk, digests, *clock, items)
        return plain(
            [
                (groups.firsts(), groups.following(), groups.ahead(mask, limits[0])),
                [groups.run(start, *limits) for start in range(count + 1)],
                [kernel.gather(chunk, indexes[start:], layout, max_bytes) for start in range(count)],
                (chunk.take_with(mask, [(chunk, indexes), (chunk, [count] * count)]), chunk.largest()),
                (kernel.read_texts(chunk, ()), kernel.read_texts(valid, path), valid.text(0, path)),
            ]
        )

    assert results(native) == results(python)


@randomly(300)
def test_a_text_is_the_json_that_the_rest_of_the_program_writes(kernel, random):
    values = [generate.value(random) for _ in range(20)] + [msgpack.packb([random.randbytes(20), random.random()])]
    chunk = kernel.Chunk([Record(b"\x81\xa1v\x91" + value) for value in values])
    pairs = [(text, value) for text, value in zip(kernel.read_texts(chunk, (b"v",)), values, strict=True) if text]
    assert pairs and all(text == to_json([unpack(value)]) for text, value in pairs)


@randomly(300)
def test_the_kernels_agree_on_keys_of_many_fields_which_repeat(native, random):
    names = [b"a", b"b", b"ab", b"a.b", b"a.b.a", b"log"]
    fields = tuple(tuple(random.choices(names[:4], k=random.randint(1, 3))) for _ in range(8))
    values = [generate.mapping(random, 1), b"\x81\xa1b\x81\xa1a\x01", b"\x01", b"\xc0"]
    members = [generate.text(random, random.choice(names)) + random.choice(values) for _ in range(4)]
    bodies = [
        bytes([0x80 + size]) + b"".join(random.choices(members, k=size)) for size in random.choices(range(4), k=30)
    ]
    origins = [Origin(), Origin(b"t"), Origin(context=b"\x81" + members[0])]
    records = [Record(body, origin=origins[index // 10]) for index, body in enumerate(bodies)]
    spec = KeySpec(fields, missing=random.choice(["null", "distinct", "pass"]), origin=random.random() < 0.5)

    def digests(kernel):
        read = kernel.read_entries(b"".join(b"\x92\x01" + body for body in bodies), 0, None, b"", BOUNDS)[0]
        return [kernel.Keyer(spec).digest(chunk, 7) for chunk in (read, kernel.Chunk(records))]

    assert digests(native) == digests(python)
