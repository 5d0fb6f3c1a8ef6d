"""What goes into Parquet comes back, and a search finds at least what it should."""

import random
import struct

import msgpack
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar import kernel
from sidecar.chunk import Chunk, Origin, Record, pack
from sidecar.compact import sorter
from sidecar.state.retained import parquet, row_groups
from sidecar.state.retained.batches import read_batch
from sidecar.state.retained.places import Folder
from sidecar.state.retained.rows import batches_of, bodies_of, rows_of
from sidecar.state.retained.segments import HOUR_NS
from sidecar.times import LATEST_NS, SECOND
from tests.support.compact import NOON_NS, batch_of, everything, logs, run_compact, stored_batches, upload

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
INSTANT = msgpack.Timestamp(1_772_452_800, 123_456_789)
ODD = [
    {"log": 'a "quoted"\n\0 line é 😀', "trace_id": TRACE, "n": [1, 1.0, -0.0, True, None, 2**64 - 1, {}]},
    {"log": "", "message": "the text", "small": 1e-05, "large": 1e16},
    {"message": "from Vector", "timestamp": INSTANT, "not a time": "2026-03-02T12:00:00.000Z"},
    {"log": "not UTF-8: \udcff"},
    {"log": b"binary", "nested": {"time": INSTANT}},
    {"log": "no number", "ratio": float("nan"), "limit": float("inf")},
    {"log": "odd keys", 1: 2, b"bytes": 3},
    {"log": "ext", "big": msgpack.ExtType(127, b"1" * 30), "far": msgpack.Timestamp(2**40, 0)},
    {"log": None, "trace_id": 7},
    {},
]


@pytest.fixture
def place(tmp_path):
    return Folder(tmp_path)


def compacted(place):
    assert run_compact(place)[1] == []
    assert not list(place.root.glob("20*"))
    return place


def test_every_kind_of_value_comes_back(place):
    upload(place, batch_of(ODD, chunk_key=b"a key", ids=range(len(ODD)), at_ns=NOON_NS + 999))
    before = everything(place)
    assert everything(compacted(place)) == before
    exact = pq.ParquetFile(next(place.root.rglob("*.parquet"))).read()["_exact"].is_valid().to_pylist()
    assert exact == [False] * 3 + [True] * 5 + [False] * 2


def test_a_repeated_key_comes_back_and_is_searched(place):
    pairs = [("log", "first"), ("time", 1), ("log", "second"), ("n", 2), ("time", 3), ("log", "third")]
    body = msgpack.Packer().pack_map_pairs(pairs)
    bodies = [body, b"\x81" + pack("nested") + body, pack({"log": "other"})]
    upload(place, batch_of(bodies))
    table = pq.ParquetFile(next(compacted(place).root.rglob("*.parquet"))).read()
    assert table["text"].to_pylist() == ["third", None, "other"]
    assert table["_exact"].is_valid().to_pylist() == [False, True, False]
    assert [each for batch in stored_batches(place, patterns=["first"]) for each in bodies_of(batch)] == bodies[:2]


def test_envelopes_origins_and_far_times_come_back(place):
    resource = Origin(b"\xfftag", pack({"resource": {"service.name": "cart"}, "id": b"\xff"}), b"group", b"scope")
    time = b"\xd7\0" + struct.pack(">II", NOON_NS // SECOND, 5)
    heads = [b"\x92" + time, b"\x92\x92" + time + pack({"otlp": {"n": 1}}), b"\x92" + pack(NOON_NS // SECOND)]
    entries = [Record(pack({"log": "x"}), NOON_NS + 5, head + pack({"log": "x"}), resource) for head in heads]
    hiding = Record(pack({"resource": "its own"}), NOON_NS + 6, b"", resource)
    far = [Record(pack({"log": "far"}), time_ns) for time_ns in (-LATEST_NS, -1, 0, LATEST_NS)]
    upload(place, batch_of([*entries, hiding], listener="forward"), batch_of(far, arrived_ns=NOON_NS))
    before = everything(place)
    assert sorted(everything(compacted(place)), key=repr) == sorted(before, key=repr)


SCALARS = st.one_of(st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(), st.binary())
KEYS = st.sampled_from(["log", "msg", "trace_id", "trace", "id", "level", "service", "name"]) | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS | st.just(INSTANT), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_record_comes_back(fields):
    rows = [row for row, _ in rows_of(read_batch(batch_of([fields])[1].data), "id")]
    assert list(bodies_of(next(batches_of(rows, "shop")))) == [pack(fields)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"msg": "hi", "level": "WARNING", "kubernetes": {"container_name": "cart"}}, ("cart", "warn", None, "hi")),
        ({"body": "hi", "severity_number": 18, "trace_id": TRACE}, (None, "error", TRACE, "hi")),
        ({"level": 30, "resource": {"attributes": {"service.name": "pay"}}}, ("pay", "info", None, None)),
        ({"log": {"level": "debug"}, "trace": {"id": "t"}, "message": "hi"}, (None, "debug", "t", "hi")),
    ],
)
def test_the_columns_follow_the_conventions(fields, expected):
    [(row, _)] = rows_of(read_batch(batch_of([fields])[1].data), "id")
    assert (row.source, row.severity, row.trace_id, row.text) == expected


PATTERNS = [
    "^502$",
    "^the text$",
    r"\bword\b",
    r'say "hi"',
    r"C:\\temp",
    r"a\sb",
    "(?s)a.b",
    "1e-05",
    r"1e\+16",
    "(?i)É",
]
PATTERNS += ["[$^]5", r"\Q^x\E", "^true$", "a[^x]b", r"\Acart\z", "binary", r"\p{^Greek}é", r"\$5"]


def test_a_search_finds_at_least_what_the_kernel_does(place):
    texts = ["word", "words", 'say "hi"', "C:\\temp", "a\nb", "$5", "^x", "cart", "xé"]
    records = [*ODD, {"status": 502}, {"ok": True}, *({key: text} for text in texts for key in ("log", "other"))]
    upload(place, batch_of(records))
    [file] = parquet.files(compacted(place), lambda name: True, 0, LATEST_NS).files
    chunk = Chunk([Record(pack(each)) for each in records])
    for pattern in PATTERNS:
        wanted = set(chunk.take(chunk.containing(kernel.Pattern(pattern))).read(()))
        found = {body for batch in parquet.batches(place, file, patterns=[pattern]) for body in bodies_of(batch)}
        assert wanted and wanted <= found and len(found) < len(records), pattern


def test_a_trace_id_is_found_wherever_it_is_and_other_row_groups_are_not_read(place, monkeypatch):
    monkeypatch.setattr(sorter, "HELD_BYTES", 5000)
    rng = random.Random(0)
    records = [{"log": f"abc {rng.randbytes(16).hex()}"} for _ in range(600)]
    records[0] = {"log": "field", "trace_id": TRACE}
    records[100] = {"log": f"at the end {TRACE.upper()}"}
    records[200] = {"log": "escaped", "more": {"traceparent": f"\f{TRACE}-00f067aa0ba902b7-01"}}
    records[300] = {"log": "binary", "id": bytes.fromhex(TRACE)}
    head = b"\x92\x92\0" + pack({"trace_id": bytes.fromhex(TRACE)})
    records[400] = Record(pack({"log": "metadata"}), NOON_NS + 400 * SECOND, head + pack({"log": "metadata"}))
    upload(place, batch_of(records, listener="forward"))
    compacted(place)
    searched, rows = [], row_groups._Text.rows
    monkeypatch.setattr(row_groups._Text, "rows", lambda self, group: searched.append(group) or rows(self, group))
    assert logs(place, trace_id=TRACE) == ["field", records[100]["log"], "escaped", "binary", "metadata"]
    assert len(searched) <= 6 < pq.ParquetFile(next(place.root.rglob("*.parquet"))).num_row_groups / 2
    assert logs(place, trace_id="ESCAPED") == ["escaped", "binary"]  # a record that JSON cannot hold always may match


def test_events_stay_whole_among_the_lines_of_other_servers(place, monkeypatch):
    monkeypatch.setattr(sorter, "HELD_BYTES", 1000)
    for name in "ab":
        lines, server = [{"log": f"{name}{number}"} for number in range(4)], f"{name}_0000000a"
        upload(place, batch_of(lines[:2], ids=[7, 7], continues=b"\0\1"), server=server)
        later_ns = NOON_NS + 2 * SECOND
        upload(place, batch_of(lines[2:], at_ns=later_ns, ids=[7, 7], continues=b"\1\0"), at_ns=later_ns, server=server)
    assert logs(compacted(place)) == ["a0", "a1", "a2", "b0", "b1", "b2", "a3", "b3"]
    assert logs(place, patterns=["b2", "b0"]) == ["b0", "b1", "b2"]
    assert logs(place, since_ns=NOON_NS + SECOND, until_ns=NOON_NS + SECOND, patterns=["a"]) == ["a0", "a1", "a2"]


def test_a_query_narrows_by_tenant_time_id_and_segment(place):
    upload(
        place, batch_of([{"log": "one"}, {"log": "two"}], ids=[1, 2]), batch_of([{"log": "theirs"}], "bank"), number=1
    )
    upload(place, batch_of([{"log": "old"}], at_ns=NOON_NS - 30 * HOUR_NS, arrived_ns=NOON_NS + SECOND), number=2)
    compacted(place)
    assert [file.tenant for file in parquet.files(place, "bank".__eq__, 0, LATEST_NS).files] == ["bank"]
    assert parquet.files(place, bool, NOON_NS + HOUR_NS, LATEST_NS).manifests == []
    assert logs(place, ids=[2]) == ["two"]
    assert logs(place, since_ns=NOON_NS + SECOND) == ["old", "two"]  # its summary knows it by its arrival
    assert logs(place, skip_segments={"node-a_0000000a-1"}) == ["old"]
