"""OTLP logs, checked with the protocol's official classes."""

import base64
import json

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sidecar import kernel
from sidecar.chunk import SECOND, fields
from sidecar.errors import PeerError
from sidecar.kernel.types import Bounds
from sidecar.offline.replay import Replay
from sidecar.wire.compression import inflate
from sidecar.wire.otlp import OtlpCodec
from sidecar.wire.otlp_json import json_to_protobuf
from tests.support import captures
from tests.support.calls import otlp_logs, otlp_pairs, otlp_value, set_otlp, set_pairs
from tests.support.rules import config_of

VALID = [name for name in captures.OTLP if name != "otlp_http_invalid_utf8"]
VALUES = {"s": "é", "n": -(2**63), "zero": 0, "f": 0.5, "no": False, "b": b"\xfb\xff", "e": None, "l": [[], {}, ""]}


def read(body):
    return kernel.read_otlp(body, b"", Bounds())


def through(rules, body):
    replay = Replay(config_of(rules))
    return b"".join(OtlpCodec().pack(chunk).payload for chunk in replay.feed(read(body)) + replay.finish())


def full():
    """Two resources of two scopes of two logs, with every field set."""
    export = ExportLogsServiceRequest()
    for service in ("cart", "search"):
        outer = export.resource_logs.add(schema_url="outer", resource={"dropped_attributes_count": 1})
        set_pairs(outer.resource.attributes, {"service": service, **VALUES})
        for name in ("a", "b"):
            scope = {"name": name, "version": "1", "dropped_attributes_count": 2}
            inner = outer.scope_logs.add(schema_url="inner", scope=scope)
            set_pairs(inner.scope.attributes, VALUES)
            for number in (1, 2):
                log = inner.log_records.add(
                    time_unix_nano=1_700_000_000 * SECOND + number,
                    observed_time_unix_nano=7,
                    severity_number=17,
                    severity_text="ERROR",
                    dropped_attributes_count=3,
                    flags=1,
                    trace_id=bytes(range(16)),
                    span_id=bytes(range(8)),
                    event_name="event",
                )
                set_otlp(log.body, VALUES)
                set_pairs(log.attributes, {"number": number, **VALUES})
    return export


@pytest.mark.parametrize("name", VALID)
def test_a_capture_decodes_to_its_expected_file_and_is_written_back_the_same(name):
    data, method = captures.otlp_message(name), name.rpartition("_")[2]
    if method in ("gzip", "zstd"):
        assert inflate(captures.capture(name), method, 10_000) == data
    for record, line in zip(read(data).records(), captures.expected(name, "log"), strict=True):
        about = line["metadata"]
        names = ("attributes", "severity_number", "severity_text", "trace_id", "span_id")
        assert fields(record) == {
            "body": line["record"],
            "resource": about["resource"],
            "scope": {key: value for key, value in about["scope"].items() if value},
            **{name: about[name] for name in names if about[name]},
        }
        assert record.time_ns == line["sec"] * SECOND + line["nsec"]
    assert otlp_logs(OtlpCodec().pack(read(data)).payload) == otlp_logs(data)


@pytest.mark.parametrize("name", captures.OTLP)
def test_a_capture_cut_inside_a_resource_is_refused(name):
    data = captures.otlp_message(name)
    between = otlp_logs(data)[0][0].ByteSize() + 3 if name in VALID else 0
    for cut in set(range(1, len(data))) - {between}:
        with pytest.raises(PeerError):
            read(data[:cut])


def test_invalid_utf8_is_kept_also_through_an_edit():
    name = "otlp_http_invalid_utf8"
    (line,), data = captures.expected(name, "undecodable"), captures.capture(name)
    for body in (data, through([{"type": "fingerprint", "fields": ["body"]}], data)):
        assert captures.spelled(read(body).record(0).body)[0]["body"] == line["string_value"]


def test_an_edit_leaves_the_rest_alone_and_a_new_field_is_an_attribute():
    wanted = full()
    rules = [{"type": "copy", "from": "resource.service", "to": "new"}, {"type": "remove", "fields": ["span_id"]}]
    edited = through(rules, wanted.SerializeToString())
    for outer in wanted.resource_logs:
        for log in (log for inner in outer.scope_logs for log in inner.log_records):
            set_pairs(log.attributes, {"new": otlp_pairs(outer.resource.attributes)["service"]})
            log.ClearField("span_id")
    assert ExportLogsServiceRequest.FromString(edited) == wanted


def test_an_edit_of_the_resource_or_the_scope_leaves_the_rest_alone():
    wanted = full()
    edited = through([{"type": "remove", "fields": ["resource.service", "scope.version"]}], wanted.SerializeToString())
    for outer in wanted.resource_logs:
        del outer.resource.attributes[0]
        for inner in outer.scope_logs:
            inner.scope.version = ""

    def flat(body):
        return [(o.resource, o.schema_url, i.scope, i.schema_url, log) for o, i, log in otlp_logs(body)]

    assert flat(edited) == flat(wanted.SerializeToString())


def test_a_value_that_its_field_cannot_take_becomes_an_attribute():
    rules = [{"type": "copy", "from": "body.s", "to": name} for name in ("trace_id", "severity_number")]
    _, _, log = otlp_logs(through(rules, full().SerializeToString()))[0]
    assert (log.trace_id, log.severity_number) == (b"", 0)
    assert otlp_pairs(log.attributes) == {"number": 1, **VALUES, "trace_id": "é", "severity_number": "é"}


def test_an_aggregate_stays_under_its_resource_and_scope_with_its_first_time():
    rule = {"type": "aggregate", "value": "attributes.number", "target": "body", "count_field": "count"}
    data = full().SerializeToString()
    pairs = zip(otlp_logs(through([rule], data)), otlp_logs(data)[::2], strict=True)
    for (outer, inner, log), (old_outer, old_inner, first) in pairs:
        assert (outer.resource, outer.schema_url) == (old_outer.resource, "outer")
        assert (inner.scope, inner.schema_url) == (old_inner.scope, "inner")
        assert (otlp_value(log.body), otlp_pairs(log.attributes)) == ([1, 2], {"count": 2})
        assert log.time_unix_nano == first.time_unix_nano


@pytest.mark.parametrize("style", [{"use_integers_for_enums": True}, {"preserving_proto_field_name": True}])
def test_json_reads_as_its_protobuf(style):
    def hex_ids(members):
        ids = members.keys() & {"traceId", "spanId", "trace_id", "span_id"}
        return members | {name: base64.b64decode(members[name]).hex().upper() for name in ids} | {"unknown": [1]}

    document = json.loads(json.dumps(MessageToDict(full(), **style)), object_hook=hex_ids)
    assert ExportLogsServiceRequest.FromString(json_to_protobuf(json.dumps(document).encode())) == full()


def one(log):
    return b'{"resourceLogs": [{"scopeLogs": [{"logRecords": [%b]}]}]}' % log


def test_json_takes_bare_numbers_nulls_and_text_that_is_not_utf8():
    log = b'{"timeUnixNano": 1700000000000000001, "flags": null, "body": {"stringValue": "caf\xe9"}}'
    record = read(json_to_protobuf(one(log))).record(0)
    assert (record.time_ns, fields(record)["body"]) == (1700000000000000001, "caf\udce9")
    assert len(read(json_to_protobuf(one(rb'{"body": {"stringValue": "\ud83d"}}')))) == 1


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (b"", "not JSON"),
        (one(b"{}")[:-1], "not JSON"),
        (b"[]", "expected an object"),
        (b'{"resourceLogs": {}}', "expected an array"),
        (one(b"null"), "expected an object"),
        (one(b'{"traceId": "xyz"}'), "traceId has a value"),
        (one(b'{"timeUnixNano": -1}'), "timeUnixNano has a value"),
        (one(b'{"timeUnixNano": NaN}'), "timeUnixNano has a value"),
        (one(b'{"severityText": 5}'), "severityText has a value"),
        (one(b'{"body": {"intValue": 1.5}}'), "intValue has a value"),
        (one(b'{"body": {"bytesValue": "not base64!"}}'), "bytesValue has a value"),
        (one(b'{"flags": %b}' % (b"9" * 5000)), "too long"),
        (b"[" * 100_000, "limits.depth"),
        (one(b'{"body": %b{}%b}' % (b'{"arrayValue": {"values": [' * 70, b"]}}" * 70)), "limits.depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_cause(document, cause):
    with pytest.raises(PeerError, match=cause):
        json_to_protobuf(document)
