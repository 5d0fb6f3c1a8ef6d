"""Vector's events, against requests recorded from Vector 0.58."""

import math
from datetime import UTC, datetime

import msgpack
import pytest

from sidecar import kernel
from sidecar.chunk import SECOND, pack, unpack
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE, Bounds
from sidecar.offline.replay import Replay
from sidecar.peers import vector_pb2
from sidecar.wire.vector import VectorCodec
from tests.support import captures
from tests.support.calls import vector_batch, vector_events, vector_records
from tests.support.rules import config_of

NOON = datetime(2026, 1, 1, 12, 0, 0, 250_000, UTC)


def read(body):
    return kernel.read_vector(body, Bounds())


def through(rules, body):
    replay = Replay(config_of(rules))
    return b"".join(VectorCodec().pack(chunk).payload for chunk in replay.feed(read(body)) + replay.finish())


def without_content(event):
    event.log.ClearField("fields")
    event.log.ClearField("value")
    return event


@pytest.mark.parametrize("name", captures.VECTOR)
def test_a_capture_decodes_to_what_vector_printed_and_is_written_back_as_it_came(name):
    chunk = read(captures.capture(name))
    for record, line in zip(chunk.records(), captures.expected(name, "log", "metric", "trace"), strict=True):
        assert bool(record.flags & OPAQUE) == (line["kind"] != "log")
        if line["kind"] == "log":
            wanted = line["record"] if isinstance(line["record"], dict) else {"message": line["record"]}
            if "timestamp" in wanted:
                whole, _, nanos = wanted["timestamp"].removesuffix("Z").partition(".")
                wanted["timestamp"] = msgpack.Timestamp(
                    int(datetime.fromisoformat(f"{whole}Z").timestamp()), int(nanos)
                )
                assert record.time_ns == wanted["timestamp"].to_unix_nano()
            assert unpack(record.body) == wanted
            assert record.time_ns // SECOND == 1798235091  # with no such field, from `%vector.ingest_timestamp`
    assert VectorCodec().pack(chunk).payload == captures.capture(name)


@pytest.mark.parametrize("name", captures.VECTOR)
def test_a_capture_cut_inside_an_event_is_refused(name):
    data = captures.capture(name)
    ends = {len(VectorCodec().pack(read(data).slice(0, count)).payload) for count in range(len(read(data)))}
    for cut in set(range(len(data))) - ends:
        with pytest.raises(PeerError):
            read(data[:cut])


@pytest.mark.parametrize("name", captures.VECTOR)
def test_an_edit_leaves_the_other_fields_the_metadata_and_other_events_alone(name):
    data = captures.capture(name)
    edited = through([{"type": "fingerprint", "target": "zz"}], data)
    for old, new in zip(vector_events(data), vector_events(edited), strict=True):
        if old.HasField("log"):
            scalar = [vector_pb2.Field(key=b"message", value=old.log.value)] if old.log.HasField("value") else []
            assert list(new.log.fields)[:-1] == (scalar or list(old.log.fields))
            assert (new.log.fields[-1].key, new.log.HasField("value")) == (b"zz", False)
            old, new = without_content(old), without_content(new)
        assert new == old


def test_an_event_that_is_not_an_object_stays_so_while_it_has_only_its_message():
    rule = {"type": "aggregate", "value": "message", "target": "message", "separator": "|"}
    data = captures.capture("vector_namespace")
    assert vector_records(joined := through([rule], data)) == ["cart opened|cart opened|payment declined"]
    assert without_content(vector_events(joined)[0]) == without_content(vector_events(data)[0])


def test_an_aggregate_keeps_the_timestamp_of_its_first_item():
    records = [{"v": 1, "timestamp": NOON}, {"v": 2, "timestamp": NOON.replace(second=1)}]
    rule = {"type": "aggregate", "value": "v", "target": "vs"}
    assert vector_records(through([rule], vector_batch(records))) == [{"vs": [1, 2], "timestamp": NOON}]


def test_values_that_vector_would_drop_or_crash_on_are_never_written():
    kept = {"zero": 0, "no": False, "text": "", "none": None, "map": {}, "list": [], "bytes": "\udcff", "inf": math.inf}
    chunk, _ = read(vector_batch([{}])).write((b"new",), [pack({**kept, "nan": math.nan, "wide": 2**64 - 1})])
    assert vector_records(VectorCodec().pack(chunk).payload) == [{"new": {**kept, "nan": None, "wide": 2.0**64}}]


def test_an_edit_keeps_a_leap_second():
    (event,) = vector_events(vector_batch([{"at": [{"when": NOON}, 1], "drop": 1}]))
    event.log.fields[0].value.list.items[0].object.fields[0].value.instant.nanos = 1_500_000_000
    body = vector_pb2.Batch(events=[event.SerializeToString()]).SerializeToString()
    del event.log.fields[1]
    assert vector_events(through([{"type": "remove", "fields": ["drop"]}], body)) == [event]
