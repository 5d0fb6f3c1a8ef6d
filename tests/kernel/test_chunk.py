import contextlib
from random import Random

import msgpack
import pytest
import xxhash

from sidecar.errors import PeerError
from sidecar.kernel import python
from sidecar.kernel.types import EDITED, NO_DIGEST, REGROUPED, Bounds, KeySpec, MaskSpec, Origin, Record, TableSpec
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, SECOND, bodies_of, chunk_of, plain, randomly


def test_split_names_parts_by_string_or_integer_and_merge_undoes_it(kernel):
    chunk = chunk_of(kernel, {"t": "b"}, {"t": 7}, {"t": 1.5}, {"t": "b"}, {}, {"t": "7"})
    parts = chunk.split((b"t",))
    positions = [(name, [record.position for record in part.records()]) for name, part in parts]
    assert positions == [(b"b", [0, 3]), (b"7", [1, 5]), (b"", [2, 4])]
    assert kernel.Chunk.merge([part for _, part in parts]).records() == chunk.records()


def test_what_is_written_under_a_repeated_key_can_be_read(kernel):
    chunk = kernel.Chunk([Record(b"\x82\xa1a\x81\xa1b\x01\xa1a\x80")])
    written, failed = chunk.write((b"a", b"b"), [b"\x07"])
    assert (written.record(0).body, failed) == (b"\x82" + b"\xa1a\x81\xa1b\x07" * 2, 0)


def test_an_edit_leaves_the_other_bytes_alone_and_the_last_repeated_key_counts(kernel):
    members = b"\xd9\x01a\xcd\0\x01" + b"\xa1\xff\xa1\xfe" + b"\xa1a\x02"
    chunk = kernel.Chunk([Record(b"\x83" + members)])
    assert chunk.read((b"a",)) == [b"\x02"]
    assert chunk.remove((b"a",)).record(0) == Record(b"\x81\xa1\xff\xa1\xfe", flags=EDITED)
    assert plain(chunk.write((b"x", b"y"), [b"\xc3"])) == [
        [Record(b"\x84" + members + b"\xa1x\x81\xa1y\xc3", flags=EDITED)],
        0,
    ]
    assert plain(chunk.write((b"a", b"y"), [b"\xc3"])) == [chunk.records(), 1]


def test_a_field_of_the_context_is_edited_there(kernel):
    edited, _ = kernel.Chunk([Record(b"\x80", origin=Origin(context=b"\x81\xa1r\x01"))]).write((b"r",), [b"\x02"])
    assert edited.records() == [Record(b"\x80", origin=Origin(context=b"\x81\xa1r\x02"), flags=REGROUPED)]


def test_a_copy_that_does_not_fit_still_hides_the_old_value(kernel):
    chunk = chunk_of(kernel, {"a": "." * 60, "b": "secret"}, {"a": "." * 60}, {"b": "own"}, {"a": 1, "b": "secret"})
    copied, failed = chunk.copy((b"a",), (b"b",), Bounds(size_bytes=100))
    assert (copied.read((b"b",)), failed) == ([b"\xc0", None, b"\xa3own", b"\x01"], 2)


def test_mentions_looks_in_each_body_and_context_and_nowhere_else(kernel):
    has_it = msgpack.packb({"a": {"dedup": 1}})
    other = Record(msgpack.packb({"log": "ded up"}), origin=Origin(b"dedup"))
    assert not kernel.Chunk([]).mentions(b"dedup")
    assert not kernel.Chunk([other, other]).mentions(b"dedup")
    assert not kernel.Chunk([Record(b"\x81\xa1a\xa3ded"), Record(b"\x80")]).mentions(b"ded\x80")
    for record in (Record(has_it), Record(b"\x80", origin=Origin(context=has_it))):
        chunk = kernel.Chunk([other, record, other])
        assert chunk.mentions(b"dedup")
        assert not chunk.take(b"\1\0\1").mentions(b"dedup")


def test_an_argument_of_the_wrong_length_is_refused(kernel):
    chunk, table = chunk_of(kernel, {}, {}), kernel.Table(TableSpec())
    calls = [
        lambda: chunk.take(b"\1"),
        lambda: chunk.write((b"a",), []),
        lambda: table.admit(chunk, b"", 0, 0),
        lambda: table.load(b"x", 0),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()
    with pytest.raises(IndexError):
        chunk.record(2)


@pytest.mark.parametrize(
    ("field", "time_ns"),
    [
        (1_700_000_000, 1_700_000_000 * SECOND),
        (1_700_000_000_123, 1_700_000_000_123_000_000),
        (1_700_000_000.5, 1_700_000_000_500_000_000),
        ("1700000000.25", 1_700_000_000_250_000_000),
        ("2023-11-14T22:13:20Z", 1_700_000_000 * SECOND),
        ("[2023/11/14 23:43:20,5 +01:30] started", 1_700_000_000_500_000_000),
        ("2024-02-29 00:00:00", 1_709_164_800 * SECOND),
        ("2023-02-29 00:00:00", None),
        ("9999-01-01 00:00:00", None),
        ("yesterday", None),
        (True, None),
    ],
)
def test_times_in_fields(kernel, field, time_ns):
    timed, untimed = chunk_of(kernel, {"t": field}).timed((b"t",))
    assert (timed.times(), untimed) == ([time_ns], time_ns is None)


def test_times_can_be_replaced(kernel):
    chunk = chunk_of(kernel, {"t": 1}, {"t": 2}).timed((b"t",))[0]
    assert chunk.with_times([None, -5]).records() == [
        record._replace(time_ns=time_ns) for record, time_ns in zip(chunk.records(), [None, -5], strict=True)
    ]
    with pytest.raises(ValueError):
        chunk.with_times([1])


@randomly()
def test_kernels_read_times_alike(native, random):
    def spelled():
        year, *rest = random.randint(1600, 2300), *(random.randint(0, top) for top in (13, 32, 24, 60, 60))
        date = "{}-{:02}-{:02}T{:02}:{:02}:{:02}".format(year, *rest)
        start = random.choice(
            [date, date, "[" + date.replace("-", "/"), str(random.getrandbits(random.randint(1, 66)))]
        )
        return start + "".join(random.choices([*".,:+- Z5", "01", "+02", "-0330", "1234567891"], k=random.randrange(5)))

    bodies = [
        {"t": random.choice([spelled(), spelled(), random.uniform(-1, 1) * 10 ** random.randint(0, 20)])}
        for _ in range(40)
    ]
    assert plain(chunk_of(native, *bodies).timed((b"t",))) == plain(chunk_of(python, *bodies).timed((b"t",)))


@pytest.mark.parametrize(
    ("one", "other", "equal"),
    [
        ({"a": 1}, {"a": 1.0}, True),
        ({"a": 1, "b": [{"x": 1, "y": 2}]}, {"b": [{"y": 2, "x": 1}], "a": 1}, True),
        ({"a": 1, "time": 1}, {"a": 1}, True),
        ({"a": 1}, {"a": True}, False),
        ({"a": 1}, {"a": "1"}, False),
        ({"a": "x"}, {"a": b"x"}, False),
        ({"a": None}, {}, False),
        ({"a": ["x", "y"]}, {"a": ["xy"]}, False),
        ({"a": 2**53 + 1}, {"a": float(2**53)}, False),
    ],
)
def test_which_records_share_a_key(kernel, one, other, equal):
    digests, _ = kernel.Keyer(KeySpec(ignore=((b"time",),))).digest(chunk_of(kernel, one, other), 0)
    assert (digests[:16] == digests[16:]) is equal


def test_the_canonical_form_does_not_change(kernel):
    form = b"{s\1\0\0\0a[nt]s\1\0\0\0bi\2" + bytes(15) + b"}"
    chunk = chunk_of(kernel, {"k": {"b": 2.0, "a": [None, True]}}, {})
    assert kernel.Keyer(KeySpec(((b"k",),))).digest(chunk, 9) == (xxhash.xxh3_128_digest(form, 9) + NO_DIGEST, 1)


def exercise(kernel, chunk, random):
    """Yield the result of everything that can be done to a chunk."""
    path, mask = generate.path(random), bytes(random.randrange(2) for _ in range(len(chunk)))
    yield chunk, len(chunk), chunk.times(), chunk.size(), chunk.size(mask), chunk.take(mask), chunk.runs()
    yield (
        chunk.slice(random.randint(-9, 9), random.randint(-9, 9)),
        chunk.flagged(EDITED),
        chunk.positions(mask),
        len(chunk) and chunk.record(-1),
    )
    yield chunk.read(path), chunk.present(path), chunk.split(path), chunk.timed(path), chunk.remove(path)
    yield (
        chunk.among(path, [generate.value(random, 1) for _ in range(20)]),
        chunk.matching(path, kernel.Pattern("^[a-x]")),
    )
    yield chunk.kinds(path), chunk.compare(path, generate.value(random, 0)), chunk.inside(path)
    yield chunk.inside(path, True), chunk.flat_paths(path), chunk.mentions(b"\xa1a")
    yield chunk.copy(path, (b"a", b"b"), Bounds(size_bytes=random.randrange(200), depth=random.randrange(1, 6)))
    written, failed = chunk.write(path, [generate.value(random) if wanted else None for wanted in mask])
    yield written, failed, written.size(), written.runs(), kernel.pack_entries(written, "entries")
    yield kernel.Chunk.merge([written.remove(generate.path(random)), chunk, *(part for _, part in written.split(path))])
    for masks in (None, kernel.Masks(MaskSpec(numbers=True, case=True))):
        fields = tuple(generate.path(random) for _ in range(random.randrange(3)))
        ignore = tuple(filter(None, (generate.path(random) for _ in range(random.randrange(5)))))
        spec = KeySpec(fields, ignore, random.choice(["pass", "null", "distinct"]), random.random() < 0.5)
        yield kernel.Keyer(spec, masks).digest(written, random.getrandbits(64))
        ends = tuple(generate.path(random) for _ in range(random.choice([2, 4])))
        spec = spec._replace(fields=fields + ends, endpoint_fields=len(ends) // 2)
        yield kernel.Keyer(spec, masks).digest(written, 0)


@randomly(300)
def test_kernels_treat_chunks_alike(native, random):
    data, seed = generate.entries(random), random.random()
    ours, theirs = (
        exercise(kernel, kernel.read_entries(data, 0, None, b"k.app.x", BOUNDS, True)[0], Random(seed))
        for kernel in (native, python)
    )
    for got, wanted in zip(ours, theirs, strict=True):
        assert plain(got) == plain(wanted)


@randomly()
def test_made_up_records_never_make_the_native_kernel_panic(native, random):
    def garbage():
        return generate.damaged(random, generate.mapping(random))

    records = [Record(garbage(), 0, garbage(), Origin(b"t", garbage(), garbage())) for _ in range(6)]
    chunk = native.Chunk(records)
    with contextlib.suppress(PeerError):
        list(exercise(native, chunk, random))
    assert chunk.records() == records


def test_a_made_up_record_cannot_overflow_the_native_stack(native):
    deep = [Record(b"\x81\xa1a" * 1_000_000 + msgpack.packb(n)) for n in (1, 2)]
    digests, _ = native.Keyer(KeySpec()).digest(native.Chunk(deep), 0)
    assert digests[:16] != digests[16:]


def test_a_chunk_outlives_its_input_and_its_parent(kernel):
    chunk, _ = kernel.read_entries(b"".join(msgpack.packb({"n": n}) for n in range(2000)), 0, None, b"", BOUNDS, True)
    chunk = chunk.write((b"m",), [b"\x01"] + [None] * 1999)[0].slice(0, 2)
    assert bodies_of(chunk) == [{"n": 0, "m": 1}, {"n": 1}]


@pytest.mark.parametrize(
    "body",
    [
        b"\x81\xdb\0\0\0\x01k\xda\0\x01x",  # odd widths
        b"\x82\xa1k\xa1y\xa1k\xa1x",  # a repeated key
        b"\x82\xa1k\xa1x\xc4\x01k\xa1y",  # a bin key with the same bytes
        b"\x82\x91\x80\x01\xa1k\xa1x",  # an unhashable key
        b"\x82\xa1\xff\xa1\xfe\xa1k\xa1x",  # invalid UTF-8
        b"\x82\xa1t\xd4\xff\0\xa1k\xa1x",  # an invalid timestamp
        msgpack.packb({"k": "x", "large": "y" * 70_000}),
    ],
    ids=range(7),
)
def test_an_unusual_record_changes_neither_its_own_key_nor_its_neighbours(kernel, body):
    chunk = kernel.Chunk([Record(each) for each in (b"\x81\xa1k\xa1x", body, b"\x81\xa1k\xa1x")])
    digest = xxhash.xxh3_128_digest(b"s\1\0\0\0x")
    assert kernel.Keyer(KeySpec(((b"k",),))).digest(chunk, 0) == (digest * 3, 0)
