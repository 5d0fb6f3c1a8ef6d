import pytest

from sidecar.errors import PeerError
from sidecar.kernel import python
from sidecar.kernel.types import OPAQUE
from sidecar.peers import otlp_pb2 as otlp
from sidecar.peers import vector_pb2 as vector
from tests.kernel import generate
from tests.kernel.generate import BOUNDS, FLOATS, KEYS, TEXTS, bodies_of, outcome, randomly

INTEGERS = [whole for whole in generate.INTEGERS if whole < 2**63]
UNKNOWN_FIELD = b"\xa2\x06\x01x"


def batch(*events):
    return vector.Batch(events=[vector.Event(**event).SerializeToString() for event in events]).SerializeToString()


def export(*logs, resource=None, scope=None):
    scope_logs = {"scope": scope, "log_records": [otlp.Log(**log).SerializeToString() for log in logs]}
    return otlp.Export(resource_logs=[{"resource": resource, "scope_logs": [scope_logs]}]).SerializeToString()


def test_vector_logs_read_as_their_fields_and_metrics_are_opaque(kernel):
    ingested = {"object": {"fields": [{"key": b"ingest_timestamp", "value": {"instant": {"seconds": 2, "nanos": 3}}}]}}
    metadata = {"value": {"object": {"fields": [{"key": b"vector", "value": ingested}]}}}
    data = batch(
        {"log": {"fields": [{"key": b"n", "value": {"list": {"items": [{"integer": -1}, {"null": 0}]}}}]}},
        {"log": {"value": {"text": b"hi"}, "metadata_full": metadata}},
        {"metric": b""},
    )
    chunk = kernel.read_vector(data, BOUNDS)
    assert bodies_of(chunk.slice(0, 2)) == [{"n": [-1, None]}, {"message": "hi"}]
    assert (chunk.times(), chunk.flagged(OPAQUE)) == ([None, 2_000_000_003, None], b"\0\0\1")
    assert [sources for _, sources in chunk.runs()] == [data]


def test_an_otlp_log_finds_its_resource_and_scope(kernel):
    log = {"body": {"string_value": b"hi"}, "severity_number": 9, "trace_id": b"\xab\x01", "observed_time_unix_nano": 5}
    resource = {"attributes": [{"key": b"host", "value": {"int_value": 1}}]}
    chunk = kernel.read_otlp(export(log, resource=resource, scope={"name": b"s"}), b"t", BOUNDS)
    assert (bodies_of(chunk), chunk.times()) == ([{"body": "hi", "severity_number": 9, "trace_id": "ab01"}], [5])
    assert (chunk.read((b"resource", b"host")), chunk.read((b"scope", b"name"))) == ([b"\x01"], [b"\xa1s"])


def vector_fields(random, depth):
    keys = random.choices(
        [*KEYS, b"timestamp", b"vector", b"ingest_timestamp"], k=random.choice([0, 1, 3, 17 if depth == 0 else 2])
    )
    return [{"key": key, "value": vector_value(random, depth) if random.random() < 0.9 else None} for key in keys]


def vector_value(random, depth):
    match depth and random.randrange(3):
        case 1:
            return {"object": {"fields": vector_fields(random, depth - 1)}}
        case 2:
            return {"list": {"items": [vector_value(random, depth - 1) for _ in range(random.randrange(3))]}}
    instant = {"instant": {"seconds": random.choice(INTEGERS), "nanos": random.choice([0, 5, -1])}}
    scalars = {"text": TEXTS, "integer": INTEGERS, "real": FLOATS, "flag": [True, False], "null": [0]}
    return random.choice([{}, instant, instant, *({kind: random.choice(values)} for kind, values in scalars.items())])


def some_batch(random):
    def log():
        parts = {
            "fields": vector_fields(random, 2),
            "value": vector_value(random, 2),
            "metadata_full": {"value": vector_value(random, 2)},
        }
        return {"log": dict(random.sample(list(parts.items()), random.randint(0, 3)))}

    return batch(
        *(log() if random.random() < 0.9 else random.choice([{"metric": b"m"}, {"trace": b""}, {}]) for _ in range(4))
    )


def otlp_pairs(random, depth):
    return [{"key": key, "value": otlp_value(random, depth)} for key in random.choices(KEYS, k=random.randrange(4))]


def otlp_value(random, depth):
    match depth and random.randrange(4):
        case 1:
            return {"kvlist_value": {"values": otlp_pairs(random, depth - 1)}}
        case 2:
            return {"array_value": {"values": [otlp_value(random, depth - 1) for _ in range(random.randrange(3))]}}
    scalars = {
        "string_value": TEXTS,
        "bytes_value": TEXTS,
        "int_value": INTEGERS,
        "double_value": FLOATS,
        "bool_value": [True, False],
    }
    return random.choice([{}, *({kind: random.choice(values)} for kind, values in scalars.items())])


def some_export(random):
    def some_of(**fields):
        return {name: value for name, value in fields.items() if random.random() < 0.7}

    def log():
        times = {name: random.choice([0, 5, 2**63]) for name in ("time_unix_nano", "observed_time_unix_nano")}
        texts = {name: random.choice(TEXTS) for name in ("severity_text", "trace_id", "span_id", "event_name")}
        fields = some_of(
            body=otlp_value(random, 2),
            attributes=otlp_pairs(random, 1),
            severity_number=random.randint(-1, 2),
            flags=1,
            **times,
            **texts,
        )
        return otlp.Log(**fields).SerializeToString() + random.choice([b"", UNKNOWN_FIELD])

    def scope_logs():
        scope = some_of(name=b"n", version=b"1", attributes=otlp_pairs(random, 1))
        return some_of(scope=scope, log_records=[log(), log()], schema_url=b"u")

    def resource_logs():
        return some_of(
            resource={"attributes": otlp_pairs(random, 1)}, scope_logs=[scope_logs(), scope_logs()], schema_url=b"u"
        )

    return otlp.Export(resource_logs=[resource_logs(), resource_logs()]).SerializeToString()


@randomly()
def test_kernels_read_vector_alike(native, random):
    arguments = some_batch(random), generate.bounds(random)
    assert outcome(native.read_vector, *arguments) == outcome(python.read_vector, *arguments)


@randomly()
def test_kernels_read_otlp_alike(native, random):
    arguments = some_export(random), b"t", generate.bounds(random)
    assert outcome(native.read_otlp, *arguments) == outcome(python.read_otlp, *arguments)


@randomly(100)
def test_damaged_protobuf_is_refused_or_read_as_whole_maps(kernel, random):
    for result in (
        outcome(kernel.read_vector, generate.damaged(random, some_batch(random)), BOUNDS),
        outcome(kernel.read_otlp, generate.damaged(random, some_export(random)), b"", BOUNDS),
    ):
        if isinstance(result, tuple):
            assert issubclass(result[0], PeerError)
        else:
            assert all(python.skip(record.body, 0) == len(record.body) for record in result if record.body)


def nested(*numbers):
    """Empty messages, one in another, in fields of these numbers."""
    data = b""
    for number in reversed(numbers):
        data = bytes([number << 3 | 2]) + vector.Batch(events=[data]).SerializeToString()[1:]
    return data


@pytest.mark.parametrize("messages", [99, 100, 101, 102, 5000])
def test_messages_nest_as_deep_as_protobuf_allows(kernel, messages):
    as_vector, as_otlp = [1, 2, *[8, 1] * messages][:messages], [5, *[5, 1] * messages][:messages]
    results = [
        outcome(kernel.read_vector, nested(1, *as_vector), BOUNDS),
        outcome(kernel.read_otlp, nested(1, 2, 2, *as_otlp), b"", BOUNDS),
    ]
    if messages <= 100:
        assert [len(records) for records in results if isinstance(records, list)] == [1, 1]
    else:
        assert results == [
            (PeerError, f"not valid protobuf, or nested past its limit, at or after {what} 0")
            for what in ("event", "log")
        ]
