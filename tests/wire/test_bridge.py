"""Where each field goes between protocols. OTLP is read back with its official classes."""

from datetime import UTC, datetime

import msgpack
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sidecar.chunk import Packed
from sidecar.errors import LimitError, PeerError
from sidecar.net.outputs import codec
from sidecar.peers import vector_pb2
from sidecar.wire.bridge import Bridge
from tests.support import calls
from tests.support.forward import event_time, packb, unpack_all

SECONDS, NANOS, NOW_NS = 1_700_000_000, 123_456_000, 1_800_000_000 * 10**9
TIME_NS, MOMENT = SECONDS * 10**9 + NANOS, datetime(2023, 11, 14, 22, 13, 20, 123456, UTC)
TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def convert(source, target, payload, tag=b"", max_bytes=1 << 20):
    return Bridge(codec(source), source, target).convert(Packed(payload, 0), tag, NOW_NS, max_bytes).payload


def entries(*records):
    return b"".join(packb([event_time(SECONDS, NANOS), record]) for record in records)


def to_otlp(record, tag=b""):
    ((outer, inner, log),) = calls.otlp_logs(convert("forward", "otlp", entries(record), tag))
    return outer, inner, log


def full_export():
    export = ExportLogsServiceRequest()
    outer = export.resource_logs.add(schema_url="https://example.com/resource")
    calls.set_pairs(outer.resource.attributes, {"service.name": "shop"})
    inner = outer.scope_logs.add(scope={"name": "cart", "version": "1.4"}, schema_url="https://example.com/scope")
    calls.set_pairs(inner.scope.attributes, {"team": "web"})
    log = inner.log_records.add(time_unix_nano=TIME_NS, observed_time_unix_nano=TIME_NS + 1000, flags=1)
    log.severity_text, log.severity_number, log.dropped_attributes_count = "Error", 18, 2
    log.trace_id, log.span_id, log.body.string_value = bytes.fromhex(TRACE), bytes.fromhex(SPAN), "declined"
    calls.set_pairs(log.attributes, {"user": 7, "tags": ["a", {"b": 0.5}], "ok": False})
    return export


FLAT = {
    "attributes": {"user": 7, "tags": ["a", {"b": 0.5}], "ok": False},
    "severity_text": "Error",
    "severity_number": 18,
    "trace_id": TRACE,
    "span_id": SPAN,
    "flags": 1,
    "dropped_attributes_count": 2,
    "resources": {"service.name": "shop"},
    "scope": {
        "name": "cart",
        "version": "1.4",
        "attributes": {"team": "web"},
        "schema_url": "https://example.com/scope",
    },
    "resource_schema_url": "https://example.com/resource",
}


def test_a_container_log_becomes_an_otlp_log_of_its_pod():
    kubernetes = {"namespace_name": "shop", "pod_name": "web-1", "pod_id": "u", "container_name": "app", "host": "n1"}
    kubernetes |= {"labels": {"app": "web"}, "container_hash": "h"}
    record = {"log": "declined", "stream": "stderr", "level": "WARNING", "trace_id": TRACE, "span_id": SPAN}
    outer, _, log = to_otlp(record | {"kubernetes": kubernetes}, b"kube.web")
    assert calls.otlp_pairs(outer.resource.attributes) == {
        "k8s.namespace.name": "shop",
        "k8s.pod.name": "web-1",
        "k8s.pod.uid": "u",
        "k8s.container.name": "app",
        "k8s.node.name": "n1",
        "k8s.pod.label.app": "web",
        "kubernetes.container_hash": "h",
    }
    assert (log.body.string_value, log.time_unix_nano) == ("declined", TIME_NS)
    assert (log.severity_text, log.severity_number, log.trace_id.hex(), log.span_id.hex()) == (
        "WARNING",
        13,
        TRACE,
        SPAN,
    )
    assert calls.otlp_pairs(log.attributes) == {"stream": "stderr", "fluent.tag": "kube.web"}


ECS_LOG = {"level": "error", "logger": "till.pay"}


@pytest.mark.parametrize(
    ("record", "body", "number", "attributes"),
    [
        ({"log": ECS_LOG, "message": "charge refused"}, "charge refused", 17, {"log": ECS_LOG}),
        ({"log.level": "error", "message": "charge refused"}, "charge refused", 17, {}),
        ({"log": "", "message": "charge refused"}, "charge refused", 0, {"log": ""}),
        ({"log": "", "stream": "stdout"}, "", 0, {"stream": "stdout"}),
        ({"level": 50, "msg": "charge refused"}, "charge refused", 17, {"level": 50}),
        ({"level": 40, "msg": "x"}, "x", 13, {"level": 40}),
        ({"levelno": 40, "msg": "x"}, "x", 17, {"levelno": 40}),
        ({"level": 3, "short_message": "x"}, "x", 17, {"level": 3}),
        ({"MESSAGE": "disk is nearly full", "PRIORITY": "3"}, "disk is nearly full", 17, {"PRIORITY": "3"}),
        ({"message": "x", "pri": "30"}, "x", 9, {"pri": "30"}),
        ({"message": "job queued", "priority": 1}, "job queued", 0, {"priority": 1}),
        ({"levelname": "ERROR", "message": "x"}, "x", 17, {}),
        ({"level": "SEVERE", "message": "x"}, "x", 17, {}),
        ({"level": "info", "severity_number": 18, "message": "x"}, "x", 18, {}),
        ({"level": "error", "event": "paid"}, {"event": "paid"}, 17, {}),
    ],
)
@pytest.mark.parametrize("summary", [{}, {"dedup": {"count": 7}}])
def test_the_text_is_the_body_a_level_has_a_number_and_dedup_is_an_attribute(record, body, number, attributes, summary):
    (got,) = calls.otlp_records(payload := convert("forward", "otlp", entries(record | summary)))
    ((_, _, log),) = calls.otlp_logs(payload)
    assert (got["body"], log.severity_number, got.get("attributes", {})) == (body, number, attributes | summary)


def test_nested_ids_are_read_and_stay_in_their_maps():
    ids = {"trace": {"id": TRACE}, "span": {"id": SPAN}}
    _, _, log = to_otlp({"message": "x"} | ids)
    assert (log.trace_id.hex(), log.span_id.hex(), calls.otlp_pairs(log.attributes)) == (TRACE, SPAN, ids)


def test_records_of_one_pod_share_a_resource_and_keep_their_order():
    records = [{"log": n, "kubernetes": {"pod_name": f"web-{n % 2}"}} for n in range(6)]
    export = ExportLogsServiceRequest.FromString(convert("forward", "otlp", entries(*records)))
    bodies = [[log.body.int_value for log in outer.scope_logs[0].log_records] for outer in export.resource_logs]
    assert bodies == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"event": "paid", "order": 1}, {"body": {"event": "paid", "order": 1}}),
        ({"message": "m", "log": "l"}, {"body": "l", "attributes": {"message": "m"}}),
        (
            {"log": "x", "level": 30, "trace_id": "t", "flags": 1},
            {"body": "x", "attributes": {"level": 30, "trace_id": "t", "flags": 1}},
        ),
        (
            {"log": "x", "scope": "read", "kubernetes": "yes"},
            {"body": "x", "attributes": {"scope": "read", "kubernetes": "yes"}},
        ),
        ({"log": "x", "a": 1, "attributes": {"b": 2}}, {"body": "x", "attributes": {"a": 1, "b": 2}}),
        ({"log": "x", "a": 1, "attributes": {"a": 2}}, {"body": "x", "attributes": {"a": 1, "attributes": {"a": 2}}}),
        (
            {"log": "caf\udce9", "bin": b"text", 7: 2**63},
            {"body": b"caf\xe9", "attributes": {"bin": "text", "7": str(2**63)}},
        ),
        (
            {"log": None, "at": msgpack.Timestamp(SECONDS, 5)},
            {"body": None, "attributes": {"at": "2023-11-14T22:13:20.000000005Z"}},
        ),
    ],
)
def test_a_field_that_fits_no_special_place_is_still_there(record, wanted):
    assert calls.otlp_records(convert("forward", "otlp", entries(record))) == [wanted]


@pytest.mark.parametrize("target", ["vector", "otlp"])
def test_what_is_too_deep_for_protobuf_arrives_as_msgpack(target):
    value = "bottom"
    for _ in range(60):
        value = {"a": value}
    (got,) = calls.decode(target, convert("forward", target, entries({"log": value})))
    got, levels = got["log" if target == "vector" else "body"], 0
    while isinstance(got, dict):
        got, levels = got["a"], levels + 1
    rest = got.encode(errors="surrogateescape") if target == "vector" else got
    assert levels == 28 and b"\x81\xa1a" * 28 + rest == packb(value)


def test_forward_to_vector_adds_the_time_and_the_tag_and_overwrites_nothing():
    payload = entries({"log": "x", "n": float("nan")}, {"tag": 1, "_tag": 2, "timestamp": "yesterday"})
    assert calls.vector_records(convert("forward", "vector", payload, b"app")) == [
        {"log": "x", "n": "NaN", "timestamp": MOMENT, "tag": "app"},
        {"tag": 1, "_tag": 2, "timestamp": "yesterday", "_timestamp": MOMENT, "__tag": "app"},
    ]


def test_vector_to_forward_keeps_metadata_and_gives_a_time_to_what_has_none():
    bare = vector_pb2.Event()
    calls.set_vector(bare.log.value, "bare")
    calls.set_vector(bare.log.metadata_full.value, {"file": {"path": "a.log"}})
    batch = calls.vector_batch([{"message": "x", "timestamp": MOMENT, "seen": [MOMENT]}])
    batch += vector_pb2.Batch(events=[bare.SerializeToString()]).SerializeToString()
    assert unpack_all(convert("vector", "forward", batch)) == [
        [event_time(SECONDS, NANOS), {"message": "x", "seen": ["2023-11-14T22:13:20.123456000Z"]}],
        [event_time(NOW_NS // 10**9), {"message": "bare", "metadata": {"file": {"path": "a.log"}}}],
    ]


def test_otlp_to_forward_has_every_field():
    more = {"log": "declined", "observed_timestamp": "2023-11-14T22:13:20.123457000Z"}
    payload = convert("otlp", "forward", full_export().SerializeToString())
    assert unpack_all(payload) == [[event_time(SECONDS, NANOS), FLAT | more]]


def test_otlp_to_vector_has_every_field_and_comes_back_the_same():
    more = {"message": "declined", "timestamp": MOMENT, "observed_timestamp": MOMENT.replace(microsecond=123457)}
    batch = convert("otlp", "vector", full_export().SerializeToString())
    assert calls.vector_records(batch) == [FLAT | more]
    assert ExportLogsServiceRequest.FromString(convert("vector", "otlp", batch)) == full_export()


def test_the_otlp_logs_that_fluent_bit_forwards_become_what_they_were():
    scope = FLAT["scope"]
    group = {"resource": {"attributes": FLAT["resources"], "schema_url": FLAT["resource_schema_url"]}, "scope": scope}
    otlp = {name: FLAT[name] for name in ("attributes", "severity_text", "severity_number")}
    otlp |= {"trace_id": bytes.fromhex(TRACE), "span_id": bytes.fromhex(SPAN), "trace_flags": 1}
    otlp |= {"timestamp": TIME_NS, "observed_timestamp": TIME_NS + 1000, "dropped_attributes_count": 2}
    payload = packb([[event_time(2**32 - 1), {"schema": "otlp"}], group])
    payload += packb([[event_time(SECONDS, NANOS), {"otlp": otlp}], {"log": "declined"}])
    assert ExportLogsServiceRequest.FromString(convert("forward", "otlp", payload)) == full_export()


def test_the_unset_fields_that_fluent_bit_writes_stay_out_of_the_body():
    payload = packb([[event_time(SECONDS, NANOS), {"otlp": {"trace_flags": 0, "observed_timestamp": 0}}], {"a": 1}])
    assert calls.otlp_records(convert("forward", "otlp", payload)) == [{"body": {"a": 1}}]


@pytest.mark.parametrize("text", ["0001-01-01T00:00:00", "1969-12-31T23:59:59", "9999-12-31T23:59:59"])
def test_a_timestamp_of_any_year_is_still_a_time(text):
    moment = datetime.fromisoformat(f"{text}Z")
    payload = entries({"at": msgpack.Timestamp.from_datetime(moment)})
    assert unpack_all(convert("forward", "forward", payload))[0][1] == {"at": f"{text}.000000000Z"}
    assert calls.otlp_records(convert("forward", "otlp", payload)) == [{"body": {"at": f"{text}.000000000Z"}}]
    assert calls.vector_records(convert("forward", "vector", payload))[0]["at"] == moment


@pytest.mark.parametrize("target", ["vector", "otlp"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_repeated_name_loses_no_value(target, nested):
    pairs = [("a", 1), ("a_2", 2), ("a", 3), (7, 4), ("7", 5), *(("b", n) for n in range(1, 40))]
    record = b"\x81\xa1n" * nested + msgpack.Packer().pack_map_pairs(pairs)
    (got,) = calls.decode(target, convert("forward", target, b"\x92\x01" + record))
    got = got.get("body", got)
    got.pop("timestamp", None)
    wanted = {"a": 1, "a_2": 2, "a_3": 3, "7": 4, "7_2": 5, "b": 1} | {f"b_{n}": n for n in range(2, 40)}
    assert got == ({"n": wanted} if nested else wanted)


def test_a_label_does_not_replace_a_resource_attribute():
    outer, _, _ = to_otlp({"resources": {"k8s.pod.label.app": "a"}, "kubernetes": {"labels": {"app": "b"}}})
    assert calls.otlp_pairs(outer.resource.attributes) == {"k8s.pod.label.app": "a", "k8s.pod.label.app_2": "b"}


def test_other_metadata_of_fluent_bit_becomes_a_field():
    payload = packb([[event_time(SECONDS, NANOS), {"offset": 9}], {"log": "x"}])
    assert calls.otlp_records(convert("forward", "otlp", payload))[0]["attributes"] == {"metadata": {"offset": 9}}


def test_a_resource_that_would_be_copied_into_too_many_records_is_refused_early():
    export = calls.otlp_export([{}] * 50_000, {"big": "x" * 500_000})
    with pytest.raises(LimitError, match=r"to\.max_size"):
        convert("otlp", "forward", export)


def test_metrics_are_not_converted():
    batch = vector_pb2.Batch(events=[vector_pb2.Event(metric=b"").SerializeToString()]).SerializeToString()
    with pytest.raises(PeerError, match="metrics and traces cannot go from vector to otlp"):
        convert("vector", "otlp", batch)
