"""The two kernels convert between protocols in the same way. tests/wire/test_bridge.py has the mapping itself."""

import msgpack

from sidecar.errors import PeerError
from sidecar.kernel import conventions, python
from sidecar.kernel.python.bridge.otlp import KUBERNETES
from sidecar.kernel.types import OPAQUE, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, outcome, randomly
from tests.kernel.test_protobufs import some_batch, some_export

NAMES = """log message attributes resources resource scope kubernetes otlp metadata _metadata timestamp _timestamp tag
fluent.tag name version schema_url resource_schema_url severity_text SeverityText level severity severity_number
SeverityNumber trace_id TraceId traceId span_id SpanId spanId flags trace_flags observed_timestamp
dropped_attributes_count k8s.pod.name event_name name_2 msg MESSAGE levelname levelno PRIORITY log.level trace.id id
dedup"""
KEYS = [*NAMES.encode().split(), *KUBERNETES]
MAPS = [
    b"attributes",
    b"resources",
    b"resource",
    b"scope",
    b"kubernetes",
    b"otlp",
    b"labels",
    b"log",
    b"trace",
    b"dedup",
]
TEXTS = [*map(str.encode, conventions.SEVERITIES), b"Warn", b"3", b"50", b"", *[b"aB" * 8, b"09" * 16, b"0g" * 16] * 4]


def fields(random, depth=2):
    def member(key):
        if key in MAPS and depth and random.random() < 0.8:
            return generate.text(random, key) + fields(random, depth - 1)
        values = [generate.value(random), generate.text(random, random.choice(TEXTS)), generate.time(random), b"\x09"]
        values += [b"\x00", b"\x28", msgpack.packb(msgpack.Timestamp(random.randrange(-(2**36), 2**38), 7))]
        return generate.text(random, key) + random.choice(values)

    keys = random.choices(KEYS, k=random.randrange(12)) + random.choices(MAPS, k=random.randrange(4))
    return bytes([0x80 + len(keys)]) + b"".join(map(member, keys))


def most_bytes(random):
    return random.choice([1 << 20] * 4 + [random.randrange(3000)])


@randomly(300)
def test_both_kernels_write_the_same_bytes(native, random):
    deep = b"\x81\xa1a" + b"\x81\xa1b\x91" * random.randrange(12, 18) + b"\x01"
    wide = b"\xde\x00\x28" + b"".join(msgpack.packb(key) + b"\x01" for key in random.choices(KEYS, k=40))
    bodies = [fields(random), fields(random), generate.mapping(random), deep, wide]
    records = [
        Record(body, random.choice([None, -5, 0, 2**62]), b"", Origin(random.choice([b"", b"app", b"\xff"])))
        for body in random.choices(bodies, k=6)
    ]
    for name in ("write_entries", "write_vector", "write_otlp"):
        arguments = 7, most_bytes(random)
        wanted = outcome(getattr(python, name), python.Chunk(records), *arguments)
        assert outcome(getattr(native, name), native.Chunk(records), *arguments) == wanted, name


@randomly(300)
def test_both_kernels_flatten_in_the_same_way(native, random):
    when, most = random.choice([msgpack.packb(0), generate.time(random)]), most_bytes(random)
    group = b"\x92\x92" + generate.GROUP_START + b"\x80" + fields(random)
    entries = (
        generate.entries(random) + group * random.randrange(2) + b"\x92\x92" + when + fields(random) + fields(random)
    )
    batch, export = some_batch(random), some_export(random)

    def flattened(kernel):
        yield outcome(kernel.flatten_entries, kernel.read_entries(entries, 0, None, b"t", BOUNDS, True)[0], most)
        yield outcome(kernel.flatten_otlp, kernel.read_otlp(export, b"t", BOUNDS), b"log", most)
        try:
            events = kernel.read_vector(batch, BOUNDS)
        except PeerError:
            return
        yield outcome(kernel.flatten_vector, events.take(bytes(1 - each for each in events.flagged(OPAQUE))), most)

    assert list(flattened(native)) == list(flattened(python))
