import msgpack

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
    bodies = [b"", b"\x81\xa1a" * 33 + b"\x80", *(mapping(random, random.choice([1, 2])) for _ in range(20))]
    bodies.append(msgpack.packb({"a": "3", "b": {"a": "4", "b": "5"}, "a.b": "6"}))
    records = [Record(body, origin=random.choice(origins)) for body in bodies]
    has_masks, text = random.random() < 0.3, random.randbytes(random.randrange(70))

    def results(kernel):
        chunk = kernel.Chunk(records)
        writer = kernel.Fingerprinter(spec, kernel.Masks(MaskSpec(("a", "log"), numbers=True)) if has_masks else None)
        return plain(writer.write(chunk, chunk.remove((b"log",)))), writer.digest(text)

    assert results(native) == results(python), spec
