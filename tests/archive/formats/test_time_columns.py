"""A column of times read at once equals its values read one by one."""

from datetime import datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.archive.formats.time_columns import read_column
from sidecar.times import BadTime, TimeReader

spellings = st.builds(
    lambda moment, separator, fraction, zone: moment.isoformat(separator, "seconds") + fraction + zone,
    st.datetimes(datetime(1700, 1, 1), datetime(2199, 12, 31)),
    st.sampled_from("T "),
    st.sampled_from(["", ".5", ".000", ".12345", ".123456789"]),
    st.sampled_from(["", "Z", "+00:00", "-0930", "+14:00"]),
)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(spellings)
def test_arrow_reads_the_usual_spellings_alike(text):
    assert read_column(TimeReader(), pa.array([text])).tolist() == [TimeReader().read(text)]


@pytest.mark.parametrize("value", ["2023-02-30T00:00:00Z", "9999-01-01T00:00:00Z", 5, 10**10, 2**64 - 1])
def test_a_bad_time_is_not_let_through_by_the_fast_way(value):
    good, kind = ("2023-01-01T00:00:00Z", pa.string()) if isinstance(value, str) else (1_700_000_000, pa.uint64())
    assert read_column(TimeReader(), pa.array([good, value], kind)) is None
    with pytest.raises(BadTime):
        TimeReader().read(value)
