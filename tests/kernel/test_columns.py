"""Records as they are retained: their columns and their envelopes."""

import msgpack
import pytest

from sidecar.errors import PeerError
from sidecar.kernel import python
from sidecar.kernel.types import EDITED, RELEASED, Origin, Record
from sidecar.peers import otlp_pb2
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, SECOND, chunk_of, outcome, randomly


def varint(value, padding=0):
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)] + [0] * padding
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def columns(packed):
    return msgpack.unpackb(b"\x86" + packed)


@pytest.mark.parametrize("kept_bytes", [0, 125, 126, 200, 20_000])
def test_a_field_is_dropped_inside_each_enclosing_field(kernel, kept_bytes):
    kept, secret = field(1, b"k" * kept_bytes), field(5, b"secret" * 30)
    message = field(2, secret + kept + b"\x28\x07") + secret + field(2, secret) + b"\x10\x05"
    assert kernel.envelope_of(message, [(2, 5)]) == field(2, kept) + secret + field(2, b"") + b"\x10\x05"
    assert kernel.envelope_of(message, [(2, 5), (2,)]) == secret
    assert kernel.envelope_of(message, []) == message


@pytest.mark.parametrize("junk", [b"\x12\x05ab", b"\x12\x01\xff", b"\0\0", b"\x0b", b"\x08" + b"\xff" * 11, b"\x0dabc"])
def test_junk_is_refused(kernel, junk):
    with pytest.raises(PeerError, match="not valid protobuf"):
        kernel.envelope_of(junk, [(2, 5)])


@pytest.mark.parametrize("depth", [100, 101, 2000])
def test_kernels_stop_at_the_same_nesting(native, depth):
    message = b""
    for _ in range(depth):
        message = field(1, message)
    ours, theirs = (outcome(kernel.envelope_of, message, [(1,) * depth + (2,)]) for kernel in (native, python))
    assert ours == theirs
    assert (ours == message) == (depth == 100)


def some_message(random, depth=3):
    fields = []
    for _ in range(random.randrange(5)):
        inner = some_message(random, depth - 1) if depth else random.randbytes(random.choice([0, 3, 130]))
        sized = 2, varint(len(inner), random.choice([0, 0, 2])) + inner
        others = (0, varint(random.getrandbits(random.choice([3, 64])))), (1, bytes(8)), (5, bytes(4))
        wire_type, content = random.choice([sized] * 4 + [*others])
        fields.append(varint(random.choice([1, 2, 300]) << 3 | wire_type, random.choice([0, 0, 1])) + content)
    return b"".join(fields)


def some_paths(random):
    return [tuple(random.choices([1, 2, 300], k=random.randrange(5))) for _ in range(random.randrange(5))]


@randomly(400)
def test_kernels_drop_fields_alike(native, random):
    message, paths = some_message(random), some_paths(random)
    for given in (message, generate.damaged(random, message)):
        assert outcome(native.envelope_of, given, paths) == outcome(python.envelope_of, given, paths)


def test_each_column_has_an_item_for_each_record(kernel):
    a, b = Origin(b"a"), Origin(b"b", b"\x80", b"group", b"scope")
    records = [
        Record(b"\x81\xa1n\x01", 7, b"\x92\x07\x80", b, 3),
        Record(b"\x80", None, b"\x80", a, 4, RELEASED),
        Record(b"\x80", -5, b"", b, 300),
    ]
    digests = b"".join(bytes(range(start, start + 16)) for start in (1, 2, 3, 0xF0))
    origins, earliest, latest, packed = kernel.pack_columns(kernel.Chunk(records), digests, b"\1\0\1\1", 99, "entry")
    assert (origins, earliest, latest) == ([b, a], -5, 99)
    assert list(columns(packed).items()) == [
        ("origin", [0, 1, 0]),
        ("time", [7, 99, -5]),
        ("id", [0x010203040506, 0x030405060708, 0xF0F1F2F3F4F5]),
        ("position", [3, None, 300]),
        ("envelope", [b"\x92\x07", b"", b""]),
        ("record", [{"n": 1}, {}, {}]),
    ]
    plain = columns(kernel.pack_columns(kernel.Chunk(records), b"", b"\1", 99, "none")[3])
    assert (plain["id"], plain["envelope"]) == ([], [b""] * 3)


def test_a_removed_field_is_not_in_the_envelope_of_an_entry(kernel):
    entry = msgpack.packb([[5, {"trace": 1}], {"log": "in", "password": "hunter2"}])
    chunk = kernel.read_entries(entry, 0, None, b"t", BOUNDS)[0].remove((b"password",))
    packed = kernel.pack_columns(chunk, b"", b"", 0, "entry")[3]
    assert b"hunter2" not in packed
    assert columns(packed)["envelope"] == [b"\x92" + msgpack.packb([5, {"trace": 1}])]


def test_a_removed_field_is_not_in_the_envelope_of_a_protobuf(kernel):
    log = otlp_pb2.Log(time_unix_nano=SECOND, body={"string_value": b"hunter2"})
    export = field(1, field(2, field(2, log.SerializeToString())))
    chunk = kernel.read_otlp(export, b"t", BOUNDS).remove((b"body",))
    packed = kernel.pack_columns(chunk, b"", b"", 0, [(2, 5)])[3]
    assert b"hunter2" not in packed
    assert columns(packed)["envelope"] == [field(2, otlp_pb2.Log(time_unix_nano=SECOND).SerializeToString())]


@pytest.mark.parametrize(
    ("digests", "mask", "envelope"),
    [(bytes(17), b"\1", "none"), (bytes(16), b"\1\0", "none"), (bytes(32), b"\1\1", "none"), (b"", b"", "other")],
)
def test_arguments_that_do_not_fit_are_refused(kernel, digests, mask, envelope):
    with pytest.raises(ValueError):
        kernel.pack_columns(chunk_of(kernel, {}), digests, mask, 0, envelope)


@randomly(300)
def test_kernels_pack_columns_alike(native, random):
    envelope = random.choice(["entry", "entry", "none", some_paths(random)])
    data = b"".join(generate.entries(random) for _ in range(random.choice([1, 8])))
    records = [
        record._replace(
            body=random.choice([record.body] * 9 + [b""]),
            source=random.choice([record.source] * 4 + [generate.damaged(random, record.source)])
            if isinstance(envelope, str)
            else some_message(random, 2),
            flags=random.randrange(8),
        )
        for record in python.read_entries(data, 0, None, b"t", BOUNDS, bare=True)[0].records()
    ]
    mask = bytes(random.sample([0, 1], counts=[3, len(records)], k=len(records) + 3))
    digests = random.choice([b"", bytes(16 * len(mask)), random.randbytes(16 * len(mask))])
    ours, theirs = (
        outcome(kernel.pack_columns, kernel.Chunk(records), digests, mask, SECOND, envelope)
        for kernel in (native, python)
    )
    assert ours == theirs


def test_rows_have_each_origin_and_each_body_once(kernel):
    one, other = Origin(b"one"), Origin(b"one", b"\x80")
    records = [
        Record(b"\x80", -5, b"\x92\x01\x80", one),
        Record(b"\x81\x01\x02", None, b"x" * 70_000, other, flags=RELEASED),
        Record(b"", 2**63 - 1, b"", Origin(b"one")),
        Record(b"\x80", 1, b"\x92\x01\x81\xa1k\xa6secret", one, flags=EDITED),
    ]
    rows = [
        [0, -5, 0, b"\x92\x01\x80", 1],
        [1, None, RELEASED, b"x" * 70_000, b"\x81\x01\x02"],
        [0, 2**63 - 1, 0, b"", 0],
        [0, 1, EDITED, b"\x92\x01\x80", 1],
    ]
    assert kernel.pack_rows(kernel.Chunk(records), "entry") == ([one, other], msgpack.packb(rows))
    assert kernel.pack_rows(kernel.Chunk([]), "none") == ([], b"\x90")
