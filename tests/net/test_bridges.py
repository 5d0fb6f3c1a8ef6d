"""The delivery promises, where the next hop speaks another protocol. The other three pairs are in the other files."""

import itertools
import json

import pytest

from sidecar.peers import vector_pb2
from tests.support import calls
from tests.support.forward import ForwardClient
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, sink_for, unwrapped, wrapped
from tests.support.server import sidecar

PAIRS = [*itertools.permutations(["forward", "vector", "otlp-grpc"], 2), ("forward", "otlp-http")]
STATE = {"state": {"dir": "state"}}
each_pair = pytest.mark.parametrize(("source", "target"), PAIRS)


@pytest.fixture
def bridge(start):
    def made(source, target, config=None, **to):
        return start(source, config, sink=sink_for(target), to={"type": target.partition("-")[0], **to})

    return made


def keyed(*keys):
    return [{"k": key} for key in keys]


def keys(relay):
    return [unwrapped(record)["k"] for record in relay.sink.records]


def command(relay, *arguments):
    done = sidecar(*arguments, "-c", relay.server.path, cwd=relay.server.folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@each_pair
def test_the_sender_waits_for_the_next_hop_and_recall_sends_the_rest(bridge, background, source, target):
    relay = bridge(source, target, {"retain": {"dir": "retained"}})
    relay.sink.policy = lambda *_: "hold"
    sending = background(relay.send, keyed(1, 1, 2))
    eventually(lambda: relay.sink.seen)
    relay.sink.stop()
    eventually(lambda: relay.server.metric("retries_total"))
    assert not sending.done()
    relay.sink.release()
    relay.sink.start()
    assert sending.result(30) and keys(relay) == [1, 2]

    command(relay, "recall", "--send")
    assert keys(relay) == [1, 2, 1]


@each_pair
def test_held_and_spooled_records_arrive_after_a_crash(bridge, source, target):
    hold = DEDUPLICATE | {"interval": "1d", "count_field": "count", "when": {"field": "attributes.k", "in": ["held"]}}
    relay = bridge(source, target, STATE | {"tenants": {"default": {"rules": [hold]}}}, spool_after="10ms")
    relay.sink.stop()
    assert relay.send(keyed("held", "spooled", "held"))
    relay.server.kill()
    relay.sink.start()
    assert relay.server.start().stop() == 0
    assert sorted(keys(relay)) == ["held", "held", "spooled"]  # the first copy, and the count of the rest


@each_pair
def test_a_record_that_cannot_be_sent_is_a_dead_letter_that_can_be_shown_and_resent(bridge, source, target):
    relay = bridge(source, target, STATE, max_size="2KiB")
    assert relay.send(keyed(*range(40), "x" * 3000, *range(40, 80)))
    assert sorted(keys(relay)) == list(range(80))
    sizes = [len(each[-1]) for each in (relay.sink.frames if target == "forward" else relay.sink.calls)]
    assert max(sizes) <= 2048 and "to.max_size" in command(relay, "dead-letters")
    assert json.loads(command(relay, "dead-letters", "show"))["record"]["attributes"]["k"] == "x" * 3000

    relay.options["to"]["max_size"] = "1MiB"
    relay.server.reload()
    command(relay, "dead-letters", "resend", "--all")
    eventually(lambda: "x" * 3000 in keys(relay))


@pytest.mark.parametrize("target", ["forward", "otlp-http"])
def test_a_resource_that_fits_no_frame_is_not_copied_for_each_of_its_logs(bridge, target):
    relay = bridge("otlp-http", target, STATE | {"tenants": {}}, max_size="256KiB")
    export = calls.otlp_export([{"body": n} for n in range(200)], {"big": "x" * 300_000})
    with relay.client() as client:
        assert client.call(export + calls.otlp_export(wrapped(keyed(1)))) == 200
    assert keys(relay) == [1] and relay.server.metric("dead_letter_records_total") == 200
    assert relay.server.metric("dead_letters") < 10


@pytest.mark.parametrize(("target", "refusal"), [("vector", "INVALID_ARGUMENT"), ("otlp-http", 400)])
def test_halving_finds_the_record_that_the_next_hop_refuses(bridge, target, refusal):
    relay = bridge("forward", target, STATE)
    relay.sink.policy = lambda _, body: refusal if b"poison" in body else "ack"
    assert relay.send(keyed(*range(10), "poison"))
    assert sorted(keys(relay)) == list(range(10)) and relay.server.metric("dead_letter_records_total") == 1


def test_what_was_spooled_for_one_kind_of_next_hop_goes_to_another(start):
    relay = start("forward", STATE, to={"spool_after": "10ms"})
    relay.sink.stop()
    assert relay.send(keyed(1, 2))
    relay.server.kill()
    relay.sink = sink_for("otlp-grpc").start()
    relay.options["to"] = relay.sink.to | {"type": "otlp"}
    relay.server.write_config()
    relay.server.start()
    eventually(lambda: keys(relay) == [1, 2])


def test_vectors_metrics_become_one_dead_letter_and_its_logs_go_on(bridge):
    relay = bridge("vector", "otlp-grpc", STATE)
    metrics = vector_pb2.Batch(events=[vector_pb2.Event(metric=b"").SerializeToString()] * 50).SerializeToString()
    with relay.client() as client:
        assert client.call(metrics + calls.vector_batch(wrapped(keyed(1, 2)))) == "OK"
    assert keys(relay) == [1, 2] and relay.server.metric("dead_letters") == 1
    assert "metrics and traces cannot go from vector to otlp" in command(relay, "dead-letters")


def test_a_forward_tag_is_never_sent_as_a_tenant_header_and_many_tags_share_a_request(bridge, background):
    relay = bridge("forward", "otlp-http", max_frames=1)

    def send(number):
        with ForwardClient(relay.server.port("forward")) as client:
            return client.send(wrapped(keyed(number)), tag=f"app.{number}")

    relay.sink.policy = lambda *_: "hold"
    sending = [background(send, number) for number in range(10)]
    eventually(lambda: relay.server.metric("received_records_total") == 10)
    relay.sink.release()
    assert all(each.result(30) for each in sending) and len(relay.sink.calls) <= 2
    assert {(each["k"], each["fluent.tag"]) for each in relay.received()} == {(n, f"app.{n}") for n in range(10)}
    assert not any("x-scope-orgid" in headers for headers, _ in relay.sink.calls)


def test_a_forward_next_hop_gets_the_tenant_header_or_else_the_listeners_name_as_the_tag(bridge):
    relay = bridge("otlp-http", "forward")
    with relay.client() as client:
        assert client.send(wrapped(keyed(1)), {"X-Scope-OrgID": "shop"}) and client.send(wrapped(keyed(2)))
    assert [tag for tag, *_ in relay.sink.frames] == ["shop", "otlp"]


@pytest.mark.parametrize("target", ["otlp-grpc", "otlp-http"])
def test_headers_come_from_the_environment_or_a_file_that_may_change(start, tmp_path, target):
    (key := tmp_path / "key").write_bytes(b"\xef\xbb\xbffirst\r\n")
    to = {"type": "otlp", "headers": {"authorization": "Bearer ${TOKEN}"}, "header_files": {"api-key": str(key)}}
    relay = start("forward", sink=sink_for(target), to=to, env={"TOKEN": "secret"})
    assert relay.send(keyed(1))
    key.write_text("second\n")
    eventually(lambda: relay.server.logged("reloaded"))
    assert relay.send(keyed(2))
    sent = [(headers["authorization"], headers["api-key"]) for headers, _ in relay.sink.calls]
    assert sent == [("Bearer secret", "first"), ("Bearer secret", "second")]


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ({"type": "otpl"}, 'did you mean "otlp"?'),
        ({"protocol": "http"}, 'set "type: otlp"'),
        ({"type": "otlp", "shared_key": "k"}, 'set "type: forward"'),
        ({"type": "otlp", "header_files": {"a": "empty"}}, 'empty is empty, so header "a" has no value'),
        ({"type": "otlp", "header_files": {"a": "lines"}}, 'header "a" has a character'),
        ({"type": "otlp", "header_files": {"a": "lines"}, "headers": {"A": "x"}}, "given twice"),
        ({"type": "otlp", "address": "https://example.com/v1/logs"}, "not a URL"),
    ],
)
def test_mistakes_in_to_get_a_message(tmp_path, to, message):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "lines").write_text("secret\nmore")
    listener = {"address": "127.0.0.1:1", "to": {"address": "127.0.0.1:2", **to}}
    (tmp_path / "config.yaml").write_text(json.dumps({"listen": {"forward": listener}}))
    done = sidecar("check", "-c", "config.yaml", cwd=tmp_path)
    assert done.returncode and message in done.stderr.decode() and b"secret" not in done.stderr
