import itertools

import msgpack
import pytest

from sidecar.errors import LimitError, PeerError
from sidecar.kernel import python
from sidecar.kernel.types import EDITED, RELEASED, Bounds, Origin, Record
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, GROUP_END, GROUP_START, outcome, randomly

BODY = b"\x81\xa1a\x01"


def test_every_shape_of_entry_is_read_and_leaves_unchanged(kernel):
    shapes = [b"\x92\x05" + BODY, b"\x92\x92\xd7\0\0\0\0\x05\0\0\0\x07\x80" + BODY, BODY]
    data = b"".join(shapes)
    chunk, end = kernel.read_entries(data, 0, None, b"t", BOUNDS, bare=True)
    times = [5_000_000_000, 5_000_000_007, None]
    assert chunk.records() == [Record(BODY, times[n], shapes[n], Origin(b"t"), n) for n in range(3)]
    assert end == len(data)
    assert kernel.pack_entries(chunk, "entries") == (data, 3)


def test_a_group_is_the_context_of_its_records_and_goes_with_the_last_of_them(kernel):
    start, end = b"\x92\x92" + GROUP_START + b"\x80", b"\x92\x92" + GROUP_END + b"\xdf\0\0\0\0" * 2
    entry = b"\x92\x05" + BODY
    data = start + b"\x81\xa1r\x02" + entry + end + entry
    chunk, _ = kernel.read_entries(data, 0, None, b"t", BOUNDS)
    assert chunk.read((b"r",)) == [b"\x02", None]
    assert kernel.pack_entries(chunk, "entries") == kernel.pack_entries(chunk, "auto") == (data, 4)
    assert kernel.has_metadata(chunk)
    assert kernel.pack_entries(chunk.take(b"\0\1"), "entries") == (entry, 1)


@pytest.mark.parametrize(
    ("head", "written", "has_metadata"),
    [
        (b"\x05", b"\x05", False),
        (b"\x92\x05\x80", b"\x05", False),
        (b"\x92\x05\xdf\0\0\0\0", b"\x05", False),  # as Fluent Bit writes an empty map
        (msgpack.packb(5.5), b"\xd7\0\0\0\0\x05" + (500_000_000).to_bytes(4), False),  # Fluentd skips a float time
        (b"\x92\x05" + BODY, b"\x92\x05" + BODY, True),
    ],
)
def test_auto_writes_a_plain_entry_unless_there_is_metadata(kernel, head, written, has_metadata):
    chunk, _ = kernel.read_entries(b"\x92" + head + BODY, 0, None, b"t", BOUNDS)
    assert kernel.has_metadata(chunk) == has_metadata
    assert kernel.pack_entries(chunk, "auto") == (b"\x92" + written + BODY, 1)
    edited, _ = chunk.write((b"a",), [b"\x02"])
    assert kernel.pack_entries(edited, "auto") == (b"\x92" + written + b"\x81\xa1a\x02", 1)


def test_an_entry_with_a_nil_record_is_skipped(kernel):
    entry = b"\x92\x05" + BODY
    data = b"\x92\x05\xc0" + entry + b"\x92\x92\x05\x80\xc0" + entry
    chunk, end = kernel.read_entries(data + entry, 0, 4, b"t", BOUNDS)
    assert (kernel.pack_entries(chunk, "entries"), end) == ((entry * 2, 2), len(data))
    for refused, bare in ((data, True), (b"\x92" + GROUP_END + b"\xc0", False)):
        with pytest.raises(PeerError, match="the record is not a map"):
            kernel.read_entries(refused, 0, None, b"t", BOUNDS, bare)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"\x92\x05\x81\xa5a", PeerError, "offset 3: the data ends inside a value"),
        (b"\x92\x05\xdf\xff\xff\xff\xff", PeerError, "offset 7: the data ends inside a value"),
        (b"\x92\x05\x81\xc1", PeerError, "offset 3: byte 0xc1 is not msgpack"),
        (BODY, PeerError, "offset 0: expected an entry, [time, record]"),
        (b"\x92\xa0\x80", PeerError, "offset 1: expected a time"),
        (b"\x92\x05\x90", PeerError, "offset 2: the record is not a map"),
        (b"\x92\x92\x05\x01\x80", PeerError, "offset 3: the metadata is not a map"),
        (b"\x92\x05\x81\xa0\x91\x90", LimitError, "offset 5: nested deeper than limits.depth (2)"),
        (b"\x92\x05\x80" * 3, LimitError, "more records than limits.chunk_records (2)"),
    ],
)
def test_an_error_names_its_offset_and_cause(kernel, data, error, message):
    assert outcome(kernel.read_entries, data, 0, None, b"", Bounds(records=2, depth=2)) == (error, message)


def test_messages_are_read_up_to_the_first_other_frame(kernel):
    run = msgpack.packb(["x", 5, {"a": 1}]) + msgpack.packb(["y", 6, {"a": 1}])
    chunk, end = kernel.read_messages(run + msgpack.packb(["x", [], {}]), 0, BOUNDS)
    assert chunk.runs() == [(Origin(b"x"), b"\x92\x05" + BODY), (Origin(b"y"), b"\x92\x06" + BODY)]
    assert end == len(run)


@randomly(400)
def test_kernels_read_entries_alike_even_damaged_ones(native, random):
    data = b"\0" + generate.entries(random, bare := random.random() < 0.7)
    data = generate.damaged(random, data) if random.random() < 0.6 else data
    arguments = data, 1, random.choice([None, None, 0, 3]), b"t", generate.bounds(random), bare
    assert outcome(native.read_entries, *arguments) == outcome(python.read_entries, *arguments)
    at = random.randint(0, len(data) + 1)
    assert outcome(native.skip, data, at) == outcome(python.skip, data, at)


@randomly()
def test_kernels_read_messages_alike(native, random):
    tags = (generate.text(random, random.choice(generate.KEYS)) for _ in range(5))
    data = b"".join(b"\x93" + tag + generate.time(random) + generate.mapping(random) for tag in tags)
    arguments = generate.damaged(random, data) if random.random() < 0.5 else data, 0, generate.bounds(random)
    assert outcome(native.read_messages, *arguments) == outcome(python.read_messages, *arguments)


@randomly()
def test_kernels_pack_alike(native, random):
    records = [
        record._replace(
            body=random.choice([record.body, BODY]),
            source=random.choice([record.source, record.source, b""]),
            flags=random.choice([0, EDITED, RELEASED, EDITED | RELEASED]),
        )
        for record in python.read_entries(generate.entries(random), 0, None, b"t", BOUNDS, True)[0].records()
    ]
    for shape in ("entries", "bare", "plain", "auto"):
        assert native.pack_entries(native.Chunk(records), shape) == python.pack_entries(python.Chunk(records), shape)
    for some in [records, *([record] for record in records)]:
        assert native.has_metadata(native.Chunk(some)) == python.has_metadata(python.Chunk(some))


def pieces(random, data):
    cuts = range(len(data)) if random.random() < 0.2 else sorted(random.choices(range(len(data) + 1), k=12))
    return [(start, data[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(data)])]


@randomly(100)
def test_the_splitter_finds_the_same_ends_wherever_the_stream_is_cut(kernel, random):
    values = [generate.value(random) for _ in range(6)]
    ends, splitter = list(itertools.accumulate(map(len, values))), kernel.Splitter()
    for start, piece in pieces(random, b"".join(values)):
        assert splitter.feed(piece) == max((end - start for end in ends if 0 < end - start <= len(piece)), default=0)
    assert (splitter.missing_bytes, splitter.broken) == (0, False)


@randomly()
def test_kernels_split_garbage_alike(native, random):
    ours, theirs = native.Splitter(), python.Splitter()
    for _, piece in pieces(random, generate.damaged(random, generate.entries(random))):
        assert ours.feed(piece) == theirs.feed(piece)
        assert (ours.missing_bytes, ours.broken) == (theirs.missing_bytes, theirs.broken)


def test_the_splitter_knows_an_oversized_value_by_its_header(kernel):
    splitter = kernel.Splitter()
    assert splitter.feed(b"\x93\xa1t\xc6\x10\0\0\0") == 0
    assert splitter.missing_bytes == 2**28 + 1


@randomly(400)
def test_kernels_read_entries_of_one_shape_alike(native, random):
    """The Python kernel reads such a chunk all at once."""
    before, after = random.choice([(b"\x92", b""), (b"\x92\x92", b"\x80"), (b"\x92\x92", b"\xdf\0\0\0\0")])
    times = [random.choice([b"\xd7\0" + random.randbytes(8)] * 20 + [GROUP_START, b"\x05"]) for _ in range(5)]
    data = b"".join(before + time + after + generate.mapping(random) for time in times)
    data = generate.damaged(random, data) if random.random() < 0.3 else data
    arguments = data, 0, random.choice([None, None, 0, 3, 6]), b"t", generate.bounds(random), random.random() < 0.5
    assert outcome(native.read_entries, *arguments) == outcome(python.read_entries, *arguments)


@pytest.mark.parametrize("time", [b"\x05", b"\xd7\0" + bytes(8)])
@pytest.mark.parametrize("innermost", [b"\x90", b"\x91\x01"])
@pytest.mark.parametrize("depth", [2, 64, 192])
def test_the_depth_limit_is_exact(kernel, time, innermost, depth):
    data = b"\x92" + time + b"\x81\xa0" * (depth - 1) + innermost
    assert len(kernel.read_entries(data, 0, None, b"", Bounds(depth=depth))[0]) == 1
    with pytest.raises(LimitError, match="nested deeper"):
        kernel.read_entries(data, 0, None, b"", Bounds(depth=depth - 1))


def test_skip_has_no_depth_limit(kernel):
    assert kernel.skip(b"\x91" * 5000 + b"\x01\x02", 0) == 5001


def test_an_ext_that_claims_four_gigabytes_is_cut_short(kernel):
    """msgpack's Unpacker reads this header as an empty value."""
    data = b"\x92\xd7\0" + bytes(8) + b"\x81\xa0\xc9\xff\xff\xff\xff"
    refusal = PeerError, "offset 13: the data ends inside a value"
    assert outcome(kernel.skip, data, 0) == outcome(kernel.read_entries, data, 0, None, b"", BOUNDS) == refusal


def test_a_member_is_the_last_value_with_its_name(kernel):
    options = b"\x84\xa1a\x01\x01\x02\xd9\x01a\x92\x03\x04\xa1b\xc0"
    assert [kernel.member(options, name) for name in (b"a", b"b", b"c")] == [b"\x92\x03\x04", b"\xc0", None]
    assert kernel.member(b"\x92\xa1a\x01", b"a") is None
