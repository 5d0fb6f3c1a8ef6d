import hashlib

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import FingerprintSpec, MaskSpec, Origin, Record
from tests.kernel.generate import mapping, path, plain, randomly

METHODS = ["md5", "sha1", "sha256", "sha384", "sha512", "murmur3", "murmur3_128"]


@randomly(200)
def test_kernels_write_the_same_fingerprints(native, random):
    fields = tuple(path(random) for _ in range(random.randrange(4)))
    spec = FingerprintSpec(
        fields,
        names=random.choice([(), tuple(b"%d" % n for n in range(len(fields)))]),
        target=random.choice([(b"id",), (b"a", b"b")]),
        method=random.choice(METHODS),
        key=random.choice([None, b"", b"k" * 200]),
        base64=random.random() < 0.5,
    )
    origins = [Origin(b"a.b"), Origin(b"c", mapping(random, 1))]
    bodies = [b"", b"\x81\xa1a" * 202 + b"\x80", *(mapping(random, random.choice([1, 2])) for _ in range(20))]
    bodies.append(msgpack.packb({"a": "3", "b": {"a": "4", "b": "5"}, "a.b": "6"}))
    records = [Record(body, origin=random.choice(origins)) for body in bodies]
    has_masks = random.random() < 0.3

    def results(kernel):
        chunk = kernel.Chunk(records)
        writer = kernel.Fingerprinter(spec, kernel.Masks(MaskSpec(("a", "log"), numbers=True)) if has_masks else None)
        return plain(writer.write(chunk, chunk.remove((b"log",))))

    assert results(native) == results(python), spec


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (b"\xff1", b"\xff1"),
        ({"a": [float("nan"), float("-inf")]}, b"a|nan|-inf"),
        (msgpack.Timestamp(1, 5000), b"1970-01-01T00:00:01.000005Z"),
        (msgpack.Timestamp(-62_135_596_800), b"0001-01-01T00:00:00.000Z"),
        (msgpack.ExtType(0, b"\0\0\0\2\0\0\0\1"), b"1970-01-01T00:00:02.000000001Z"),
        (msgpack.ExtType(127, b"9" * 30), b"9" * 30),
        ({7: 1, None: 2, False: 3, 1.5: 4}, b"1.5|4|7|1|False|3|None|2"),
        ({b"it's\n\x7f": 1, b"'\"": 2}, rb"""b"it's\n\x7f"|1|b'\'"'|2"""),
    ],
)
def test_values_that_json_lacks_keep_their_released_digests(kernel, value, text):
    chunk = kernel.Chunk([Record(msgpack.packb({"v": value}))])
    edited, missing, errors = kernel.Fingerprinter(FingerprintSpec(((b"v",),), (), (b"v",), "md5")).write(chunk, chunk)
    assert (msgpack.unpackb(edited.record(0).body), missing, errors) == ({"v": hashlib.md5(text).hexdigest()}, 0, 0)


def test_an_unreadable_value_is_not_left_where_its_digest_should_be(kernel):
    chunk = kernel.Chunk([Record(msgpack.packb({"v": {(1, 2): "secret"}}))])
    edited, missing, errors = kernel.Fingerprinter(FingerprintSpec(((b"v",),), (), (b"v",), "md5")).write(chunk, chunk)
    assert (msgpack.unpackb(edited.record(0).body), missing, errors) == ({"v": None}, 0, 1)
