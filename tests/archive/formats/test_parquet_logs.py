"""Log archives of Parquet with any schema."""

import json
import math
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.archive.formats.value_bytes import value_bytes
from sidecar.archive.rewrite import buckets
from tests.archive.archives import LOGS, names_in, refusal, run_one

T = 1_700_000_100
MOMENT = datetime.fromtimestamp(T, UTC)

# Values that all differ, though several would not if their parts were simply joined.
COLUMNS = {
    "bool": pa.array([True, False, None]),
    "uint8": pa.array([0, 255, None], pa.uint8()),
    "double": pa.array([0.0, -0.0, math.nan, None]),
    "string": pa.array(["", "\0", None]),
    "large string": pa.array(["", "a", None], pa.large_string()),
    "string view": pa.array(["", "a" * 20, None], pa.string_view()),
    "nested views": pa.array([[{"a": b"x"}, {"a": b""}]], pa.large_list(pa.struct({"a": pa.binary_view()}))),
    "fixed binary": pa.array([b"ab", b"\0\0", None], pa.binary(2)),
    "decimal": pa.array([Decimal("1.10"), Decimal("0"), None], pa.decimal128(20, 2)),
    "date": pa.array([date(1, 1, 1), date(9999, 1, 1), None]),
    "time": pa.array([time(1), time(2), None]),
    "duration": pa.array([timedelta(1), timedelta(0), None]),
    "zoned": pa.array([0, 1000, None], pa.timestamp("ns", "Europe/Paris")),
    "dictionary": pa.array(["x", "y", None]).dictionary_encode(),
    "uuid": pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes, None], pa.uuid()),
    "json": pa.array(["1", "{}", None], pa.json_()),
    "null": pa.array([None]),
    "list": pa.array([["a", "b"], ["ab"], ["ab", ""], [None], [], None]),
    "lists": pa.array([[[1], []], [[], [1]], [[1]], [None], None]),
    "fixed list": pa.array([[1, 2], [2, 1], [None, 1]], pa.list_(pa.int8(), 2)),
    "struct": pa.array([{"a": "x", "b": ""}, {"a": "", "b": "x"}, {"a": None, "b": None}, None]),
    "nested dictionary": pa.StructArray.from_arrays([pa.array(["x", "y"]).dictionary_encode()], ["a"]),
    "map": pa.array([[("a", 1)], [("a", None)], [], None], pa.map_(pa.string(), pa.int32())),
}


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app").mkdir()
    return tmp_path / "app"


def store_twice(app, table, **options):
    for name in ("a.parquet", "b.parquet"):
        pq.write_table(table, app / name, **options)


def stored(app):
    return [row for path in sorted(app.glob("*.parquet")) for row in pq.ParquetFile(path).read().to_pylist()]


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_any_type_is_compared_exactly_and_stored_as_it_was(tmp_path, app, monkeypatch, column):
    monkeypatch.setattr(buckets, "MAX_HELD_BYTES", 3000)
    table = pa.table({"ts": [T] * len(column), "x": column}).replace_schema_metadata({"owner": "shop"})
    store_twice(app, table, row_group_size=2)
    before = pq.ParquetFile(app / "a.parquet")
    run_one(tmp_path, *LOGS)
    result = pq.ParquetFile(app / "part-0001.parquet")
    assert repr(stored(app)) == repr(table.to_pylist())
    assert result.schema.equals(before.schema) and result.schema_arrow.equals(before.schema_arrow, check_metadata=True)
    assert result.metadata.metadata == before.metadata.metadata
    assert refusal(tmp_path, *LOGS, expect="clean")


texts = st.none() | st.text("\0\1a", max_size=2)
nested = st.none() | st.fixed_dictionaries(
    {"a": texts, "b": st.none() | st.lists(st.none() | st.lists(texts, max_size=2), max_size=2)}
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(nested, min_size=2, max_size=12))
def test_values_have_equal_bytes_only_when_they_are_equal(values):
    kind = pa.struct({"a": pa.string(), "b": pa.list_(pa.list_(pa.string()))})
    encoded = value_bytes(pa.array(values, kind).slice(1)).to_pylist()
    assert [encoded.index(item) for item in encoded] == [values[1:].index(value) for value in values[1:]]
    assert encoded == [value_bytes(pa.array([value], kind))[0].as_py() for value in values[1:]]


def test_key_fields_reach_into_structs_and_maps(tmp_path, app):
    rows = [
        {"ts": T + 1, "k8s": {"pod": "a"}, "tags": [("x.id", "1")], "offset": 0},
        {"ts": T, "k8s": {"pod": "a"}, "tags": [("x.id", "1")], "offset": 1},
        {"ts": T, "k8s": {"pod": "a"}, "tags": [("y", "2"), ("x.id", "1")], "offset": 2},
        {"ts": T, "k8s": {"pod": "b"}, "tags": [("x.id", "1")], "offset": 3},
        {"ts": T, "k8s": {"pod": "a"}, "tags": [("x.id", "2")], "offset": 4},
        *[{"ts": T, "k8s": None, "tags": [("x.id", "1")], "offset": 5}] * 2,
        *[{"ts": T, "k8s": {"pod": "a"}, "tags": [], "offset": 6}] * 2,
    ]
    types = [pa.int64(), pa.struct({"pod": pa.string()}), pa.map_(pa.string(), pa.string()), pa.int64()]
    pq.write_table(pa.Table.from_pylist(rows, pa.schema(zip(rows[0], types, strict=True))), app / "a.parquet")
    assert run_one(tmp_path, *LOGS, "--fields", 'k8s.pod,tags["x.id"]')["keyless"] == 4
    assert [row["offset"] for row in stored(app)] == [1, 3, 4, 5, 5, 6, 6, 0]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_a_path_may_index_a_list(tmp_path, app, kind):
    lists = [["a", "b"], ["a", "c"], ["a"], ["a"], None, [], ["z", "b"]]
    pq.write_table(pa.table({"ts": [T] * 7, "k": pa.array(lists, kind(pa.string()))}), app / "a.parquet")
    assert run_one(tmp_path, *LOGS, "--fields", "k[1]")["keyless"] == 4
    assert [row["k"] for row in stored(app)] == lists[:-1]


@pytest.mark.parametrize(
    "times",
    [
        pa.array([T - 1, T, T + 299], pa.uint32()),
        pa.array([T * 1000 - 1, T * 1000, T * 1000 + 299_999]),
        pa.array([T - 1, T * 1000, (T + 299) * 10**9]),
        pa.array([T - 0.5, T, T + 299.5]),
        pa.array([MOMENT + timedelta(seconds=at) for at in (-1, 0, 299)], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([(MOMENT + timedelta(seconds=at)).isoformat() for at in (-1, 0, 299)]),
        pa.array([date(2023, 1, 1), date(2023, 1, 2), date(2023, 1, 2)]),
    ],
    ids=lambda times: str(times.type),
)
def test_the_time_column_may_be_of_any_usual_type(tmp_path, app, times):
    store_twice(app, pa.table({"ts": times, "n": [0, 1, 2]}))
    run_one(tmp_path, *LOGS)
    assert [pq.read_table(path)["n"].to_pylist() for path in sorted(app.iterdir())] == [[0], [1, 2]]


def test_other_schemas_and_footers_stay_apart(tmp_path, app):
    table = pa.table({"ts": [T, T]})
    tables = [table, table.append_column("n", [[1, 1]]), table.replace_schema_metadata({"source": "b"})]
    for number, each in enumerate(tables):
        pq.write_table(each, app / f"{number}.parquet")
    run_one(tmp_path, *LOGS)
    for path, each in zip(sorted(app.iterdir()), tables, strict=True):
        assert pq.read_table(path).equals(each[:1], check_metadata=True)


def test_the_length_that_pandas_notes_does_not_keep_copies_apart(tmp_path, app):
    for rows in (1, 2):
        footer = {"pandas": json.dumps({"index_columns": [{"kind": "range", "start": 0, "stop": rows}]})}
        pq.write_table(pa.table({"ts": range(T, T + rows)}).replace_schema_metadata(footer), app / f"{rows}.parquet")
    run_one(tmp_path, *LOGS)
    assert stored(app) == [{"ts": T}, {"ts": T + 1}]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_the_codec_legacy_types_and_marker_are_kept(tmp_path, app, codec):
    table = pa.table({"ts": [MOMENT], "price": [Decimal("1.5")], "tags": [["a"]]})
    legacy = {"use_deprecated_int96_timestamps": True, "store_decimal_as_integer": True}
    pq.write_table(table[:0], app / "0.parquet", compression=codec, use_compliant_nested_type=False, **legacy)
    store_twice(app, table, compression=codec, use_compliant_nested_type=False, **legacy)
    (app / "_SUCCESS").write_text("done")
    before = pq.read_metadata(app / "a.parquet")
    run_one(tmp_path, *LOGS)
    result = pq.read_metadata(app / "part-0001.parquet")
    assert names_in(app) == ["_SUCCESS", "part-0001.parquet"] and (app / "_SUCCESS").read_text() == "done"
    assert result.schema.equals(before.schema)
    assert result.row_group(0).column(0).compression == before.row_group(0).column(0).compression


both_layouts = pytest.mark.parametrize("flags", [LOGS, (*LOGS, "--keep-layout")], ids=["windows", "keep-layout"])
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def seen_by_duckdb(files):
    return duckdb.execute(f"SELECT COLUMNS(*)::VARCHAR FROM '{files}' ORDER BY ALL").fetchall()


@both_layouts
def test_the_deprecated_lz4_codec_is_read_and_becomes_its_successor(tmp_path, app, flags):
    path = app / "a.parquet"
    pq.write_table(pa.table({"ts": [T, T, T + 1]}), path, compression="lz4")
    path.write_bytes(path.read_bytes().replace(b"ts\x15\x0e", b"ts\x15\x0a"))  # The codec's number goes from 7 to 5.
    codec = f"SELECT compression FROM parquet_metadata('{app}/*')"
    assert duckdb.execute(codec).fetchall() == [("LZ4",)]
    run_one(tmp_path, *flags)
    assert duckdb.execute(codec).fetchall() == [("LZ4_RAW",)]
    assert stored(app) == [{"ts": T}, {"ts": T + 1}]


@both_layouts
@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(
    "until",
    [
        pa.array([datetime(9999, 12, 31, 23, 59, 59, 999_999), None]),
        pa.array([[{"at": datetime(1, 1, 1, 5)}], [{"at": datetime(1969, 12, 31, 1, 2, 3, 4)}]]),
        pa.array([T * 10**9 + 1, -1], pa.timestamp("ns")),
    ],
    ids=["9999", "nested year 1", "nanoseconds"],
)
def test_int96_times_keep_their_meaning(tmp_path, app, flags, until, store_schema):
    table = pa.table({"ts": [MOMENT] * 2, "until": until})
    options = INT96 | {"store_schema": store_schema}
    pq.write_table(table[1:], app / "a.parquet", **options)  # It lacks the distant time, and is still compared.
    pq.write_table(table, app / "b.parquet", **options)
    before, in_ns = seen_by_duckdb(app / "b.parquet"), pq.read_table(app / "b.parquet")
    assert run_one(tmp_path, *flags)["duplicates"] == 1
    assert seen_by_duckdb(app / "*.parquet") == before
    assert pq.read_table(app).take([1, 0]).equals(in_ns)
    assert {column.physical_type for path in app.iterdir() for column in pq.ParquetFile(path).schema} == {"INT96"}
    assert refusal(tmp_path, *flags, expect="clean")


def test_int96_times_that_no_one_unit_holds_are_refused(tmp_path, app):
    for name, until in (("a", pa.array([1], pa.timestamp("ns"))), ("b", [datetime(9999, 1, 1)])):
        pq.write_table(pa.table({"ts": [T], "until": until}), app / f"{name}.parquet", **INT96)
    assert refusal(tmp_path, *LOGS).startswith('b.parquet: the INT96 times in column "until" cannot be written back')


RECORD = pa.table({"ts": [T], "k": [{"a": "x", "b": "y"}], "m": ["up"]})
SAME_RECORD = {
    "column order": RECORD.select(["m", "k", "ts"]),
    "nested order": pa.table(
        {"ts": [T], "k": pa.array([("y", "x")], pa.struct({"b": "string", "a": "string"})), "m": ["up"]}
    ),
    "required": RECORD.cast(pa.schema(column.with_nullable(False) for column in RECORD.schema)),
    "dictionary": RECORD.set_column(2, "m", RECORD["m"].dictionary_encode()),
    "writer": RECORD.replace_schema_metadata({"org.apache.spark.version": "3.5.1"}),
}


@both_layouts
@pytest.mark.parametrize("other", SAME_RECORD.values(), ids=SAME_RECORD)
def test_a_copy_that_is_only_stored_differently_is_a_duplicate(tmp_path, app, flags, other):
    pq.write_table(RECORD, app / "a.parquet")
    pq.write_table(other, app / "b.parquet")
    assert run_one(tmp_path, *flags)["duplicates"] == 1
    assert stored(app) == RECORD.to_pylist()


@both_layouts
def test_the_first_copy_stays_whatever_its_column_order(tmp_path, app, flags):
    files = {"a": {"ts": T, "id": 0, "n": 0}, "b": {"n": 1, "id": 1, "ts": T}, "c": {"ts": T, "id": 1, "n": 2}}
    for name, row in files.items():
        pq.write_table(pa.Table.from_pylist([row]), app / f"{name}.parquet")
    run_one(tmp_path, *flags, "--fields", "id")
    assert repr(stored(app)) == repr([files["a"], files["b"]])
    assert refusal(tmp_path, *flags, "--fields", "id", expect="clean")


@both_layouts
@pytest.mark.parametrize(
    ("other", "fields", "status"),
    [
        (RECORD.replace_schema_metadata({"source": "b"}), (), "skipped"),
        (RECORD.replace_schema_metadata({"org.apache.spark.legacyINT96": ""}), (), "skipped"),
        (RECORD.append_column("n", [[1]]), ("--fields", "m"), "skipped"),
        (RECORD.append_column("n", [[1]]), (), "clean"),
        (RECORD.rename_columns(["ts", "k", "n"]), (), "clean"),
    ],
)
def test_copies_that_may_mean_something_else_stay_and_are_not_called_clean(tmp_path, app, flags, other, fields, status):
    pq.write_table(RECORD, app / "a.parquet")
    pq.write_table(other, app / "b.parquet")
    reason = refusal(tmp_path, *flags, *fields, expect=status)
    assert reason.endswith("differ in their columns or footer, as a.parquet and b.parquet do")
    assert reason.startswith("repeated records that stay: 1.") == (status == "skipped")


def write_with_duckdb(app, columns):
    query = f"SELECT to_timestamp({T} + n * 200) AS ts, {columns} FROM range(3) AS numbers(n)"
    for name in ("a", "b"):
        duckdb.execute(f"COPY ({query}) TO '{app / name}.parquet'")


def test_duckdb_finds_its_own_types_and_rows_again(tmp_path, app):
    write_with_duckdb(
        app,
        "n::INT AS a, n::UTINYINT AS b, n::DECIMAL(5, 1) AS c, n::DECIMAL(30, 1) AS d, [n] AS e, MAP {'k': n} AS f,"
        f"{{'x': 'y'}} AS g, '{uuid.UUID(int=7)}'::UUID AS h, '[1]'::JSON AS i, TIME '01:02' AS j,"
        "TIMESTAMP '2020-01-01' AS k, DATE '2020-01-01' AS l, 'x'::BLOB AS m, 'x'::ENUM('x') AS o",
    )

    def seen(files):
        source = f"FROM '{app}/{files}.parquet'"
        rows = duckdb.execute(f"SELECT COLUMNS(*)::VARCHAR {source}").fetchall()
        return duckdb.execute(f"DESCRIBE {source}").fetchall(), rows

    before = seen("a")
    run_one(tmp_path, *LOGS)
    assert seen("*") == before


def test_a_type_that_cannot_be_written_back_is_refused(tmp_path, app):
    write_with_duckdb(app, "INTERVAL 1 DAY AS wait")
    assert refusal(tmp_path, *LOGS).startswith('a.parquet: unexpected schema: column "wait" is')


@pytest.mark.parametrize(
    ("columns", "flags", "reason"),
    [
        ({"time": [T]}, (), 'unexpected schema: no field "ts" among time'),
        ({"ts": [T], "id": [1]}, ("--fields", "idd"), 'unexpected schema: no field "idd" among ts, id'),
        ({"ts": [T, None]}, (), 'the time field "ts" is null in some rows'),
        ({"ts": [math.nan]}, (), 'the time field "ts" is outside the years'),
        ({"ts": [datetime(9999, 1, 1)]}, (), 'the time field "ts" is outside the years'),
        ({"ts": [T, T * 1000]}, ("--time-unit", "s"), 'the time field "ts" is outside the years'),
        ({"ts": pa.array([2**62], pa.duration("s"))}, (), 'the time field "ts" has the type duration'),
        ({"ts": pa.array([[2**60]], pa.list_(pa.timestamp("ms")))}, (), 'the time field "ts" has the type list'),
        ({"ts": [T], "id": [1]}, ("--fields", "id[0]"), 'unexpected schema: no field "id[0]"'),
        ({"ts": [5]}, (), 'the time field "ts" is a number whose unit is not clear'),
    ],
)
def test_a_missing_field_or_bad_time_fails_the_folder(tmp_path, app, columns, flags, reason):
    store_twice(app, pa.table(columns))
    assert refusal(tmp_path, *LOGS, *flags).startswith(f"a.parquet: {reason}")
