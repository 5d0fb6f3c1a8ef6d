import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import KeySpec, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, bodies_of, chunk_of, plain, randomly

ABC = b"a", b"b", b"c"


@pytest.mark.parametrize(
    ("record", "without"),
    [
        ({"a.b.c": 1}, {}),
        ({"a": {"b.c": 1}}, {"a": {}}),
        ({"a.b": {"c": 1}}, {"a.b": {}}),
        ({"a": {"b": {"c": 1}, "b.c": 2}, "a.b.c": 3}, {"a": {"b": {}, "b.c": 2}, "a.b.c": 3}),
        ({"a.b.c": 3, "a.b": {"c": 2}, "a": {"b.c": 1}}, {"a.b.c": 3, "a.b": {"c": 2}, "a": {}}),
        ({"a": {"b": "text"}, "a.b": {"d": 2}, "a.b.c": 1}, {"a": {"b": "text"}, "a.b": {"d": 2}}),
    ],
)
def test_a_path_finds_the_most_nested_spelling(kernel, record, without):
    chunk = chunk_of(kernel, record)
    assert chunk.read(ABC) == [b"\1"]
    assert [name for name, _ in chunk.split(ABC)] == [b"1"]
    by_field, ignoring, whole = (kernel.Keyer(spec) for spec in (KeySpec((ABC,)), KeySpec((), (ABC,)), KeySpec()))
    assert by_field.digest(chunk, 0) == by_field.digest(chunk_of(kernel, {"a": {"b": {"c": 1}}}), 0)
    assert ignoring.digest(chunk, 0) == whole.digest(chunk_of(kernel, without), 0)


def test_remove_takes_every_spelling(kernel):
    chunk = chunk_of(kernel, {"a": {"b": {"c": 1}, "b.c": 2}, "a.b": {"c": 3, "d": 4}, "a.b.c": 5}, {"a.b.c": 1})
    assert bodies_of(chunk.remove(ABC)) == [{"a": {"b": {}}, "a.b": {"d": 4}}, {}]


def test_a_key_matches_only_whole_steps(kernel):
    chunk = chunk_of(kernel, {"a.b.cd": 1}, {"a.b.c.d": 1}, {"a.b.": {"c": 1}}, {"a_b_c": 1}, {"a.b": 1})
    assert chunk.present(ABC) == bytes(5)
    assert chunk_of(kernel, {"a": {"b": 1}}).present((b"a.b",)) == b"\0"


def test_a_flat_key_is_found_and_removed_in_the_context(kernel):
    context = msgpack.packb({"resource": {"k8s.namespace.name": "shop"}})
    chunk, path = (
        kernel.Chunk([Record(b"\x80", origin=Origin(context=context))]),
        (b"resource", b"k8s", b"namespace", b"name"),
    )
    assert chunk.read(path) == [b"\xa4shop"]
    assert chunk.flat_paths(path) == [((b"resource", b"k8s.namespace.name"), b"\1")]
    assert msgpack.unpackb(chunk.remove(path).record(0).origin.context) == {"resource": {}}


def test_a_long_path_does_not_try_each_of_its_spellings(kernel):
    record = {"x": 1}
    for _ in range(31):
        record = {"a": record, "a.a": 1, "a.a.a": {}}
    assert chunk_of(kernel, record).read((b"a",) * 31 + (b"z",)) == [None]


def dotted(random, depth):
    if not depth or random.random() < 0.15:
        return msgpack.packb(random.choice([1, 2, "x", None]))
    if depth < 3 and random.random() < 0.15:
        return generate.array(random, [dotted(random, depth - 1)])
    return dotted_map(random, depth)


def dotted_map(random, depth=3):
    keys = [
        b".".join(random.choices([b"a", b"a", b"b", b""], k=random.choice([1, 1, 2, 3])))
        for _ in range(random.randrange(6))
    ]
    return bytes([0x80 + len(keys)]) + b"".join(generate.text(random, key) + dotted(random, depth - 1) for key in keys)


@randomly()
def test_kernels_find_flat_keys_alike(native, random):
    bodies = [dotted_map(random) for _ in range(8)]
    records = [Record(body, origin=Origin(context=random.choice([b"", dotted_map(random)]))) for body in bodies]
    steps = [b"a", b"a", b"a", b"b", b"a.a", b"", 0]
    paths = tuple((random.choice(steps[:5]), *random.choices(steps, k=random.randint(1, 3))) for _ in range(3))

    def results(kernel):
        for chunk in (kernel.Chunk(records), kernel.read_entries(b"".join(bodies), 0, None, b"", BOUNDS, True)[0]):
            for path in paths:
                yield chunk.read(path), chunk.flat_paths(path), chunk.remove(path), chunk.split(path)
            for spec in (KeySpec(paths, missing="distinct"), KeySpec(ignore=paths)):
                yield kernel.Keyer(spec).digest(chunk, 0)

    assert plain(list(results(native))) == plain(list(results(python)))
