"""Random sample folders against a model made of sets, with DuckDB as a second reader."""

import math
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.archive.rewrite import buckets
from tests.archive.archives import (
    CHANNEL,
    IDENTITY,
    LINEAR,
    NO_FOOTER,
    POLYNOMIAL,
    WINDOW,
    bits,
    refusal,
    run,
    samples_in,
    write_samples,
)

NAN = bits(math.nan)
EDGES = [window * WINDOW + step for window in (-1, 0, 1) for step in (-1, 0, 1)]
ODD_VALUES = [bits(0.0), bits(-0.0), NAN, NAN + 1, NAN | 1 << 63, bits(math.inf) + 1, bits(-math.inf), 1]

times = st.sampled_from(EDGES) | st.sampled_from([-(2**63), 2**63 - 1, 0, 7]) | st.integers(-2 * WINDOW, 2 * WINDOW)
values = st.sampled_from(ODD_VALUES) | st.integers(0, 2**64 - 1)


@st.composite
def folders(draw):
    """Files drawn from one small pool of rows, so that copies are common."""
    pool = st.sampled_from(draw(st.lists(st.tuples(times, values), min_size=2, max_size=14)))
    footers = st.sampled_from([LINEAR, IDENTITY, NO_FOOTER, POLYNOMIAL])
    first = st.tuples(footers, st.lists(pool, min_size=1, max_size=25))
    return [draw(first), *draw(st.lists(st.tuples(footers, st.lists(pool, max_size=25)), max_size=5))]


def model(files):
    """The footer and rows of each file that should be left."""
    groups = list(dict.fromkeys(footer for footer, _ in files))
    calibrated = {row for footer, rows in files if footer in (LINEAR, POLYNOMIAL) for row in rows}
    kept = defaultdict(set)
    for footer, rows in files:
        for row in rows:
            if footer in (LINEAR, POLYNOMIAL) or row not in calibrated:
                kept[row[0] // WINDOW, groups.index(footer)].add(row)
    return [(groups[group], sorted(rows)) for (_, group), rows in sorted(kept.items())]


def read_with_duckdb(database, folder):
    files = []
    for path in map(str, sorted(folder.iterdir())):
        footer = database.execute("SELECT decode(key), decode(value) FROM parquet_kv_metadata(?)", [path]).fetchall()
        columns = database.execute("FROM read_parquet(?)", [path]).fetchnumpy()
        rows = zip(columns["timestamp_unix_ns"].tolist(), columns["value"].view(np.uint64).tolist(), strict=True)
        files.append((tuple(footer), list(rows)))
    return files


def test_the_result_is_that_of_the_model():
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})

    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(folders(), st.sampled_from([0, buckets.MAX_HELD_BYTES]))
    def check(files, held_bytes):
        expected = model(files)
        with tempfile.TemporaryDirectory() as root, mock.patch.object(buckets, "MAX_HELD_BYTES", held_bytes):
            folder = Path(root, CHANNEL)
            for number, (footer, rows) in enumerate(files):
                write_samples(folder, number, rows, footer, group_rows=4)
            report = run(root)[CHANNEL]
            if sorted((footer, sorted(rows)) for footer, rows in files) == sorted(expected):
                assert report["status"] == "clean"
                assert samples_in(folder) == files
            else:
                assert report["status"] == "rewritten", report["reason"]
                assert samples_in(folder) == expected
                assert read_with_duckdb(database, folder) == expected
            assert report["rows_after"] == sum(len(rows) for _, rows in expected)
            assert report["conflicts"] == sum(len(rows) - len({time for time, _ in rows}) for _, rows in expected)
            assert refusal(Path(root), expect="clean")

    check()
