"""The Forward relay, through a real server."""

import gzip
import json
import socket

import pytest
from fluent.sender import EventTime, FluentSender

from tests.support import captures
from tests.support.forward import ForwardClient, event_time, frame, packb, unpack_all, zstd
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, Relay, wrapped

LIMITS = {"chunk_size": "1MiB", "chunk_records": 1000}


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """Records with no `ns` pass untouched. Each test uses tenant names or tags of its own."""
    config = {"limits": LIMITS, "tenants": {"named": {"match": ["t-*"], "rules": [DEDUPLICATE]}}}
    started = Relay(tmp_path_factory.mktemp("relay"), "forward", config, to={"entries": "keep"}).start()
    yield started
    started.stop()


def entries_of(whole):
    """The entries of a frame that the next hop got, as the expected files spell them."""
    ((tag, entries, _),) = captures.spelled(whole)
    return [(tag, *(head if isinstance(head, list) else (head, None)), record) for head, record in entries]


@pytest.mark.parametrize("name", [name for name in captures.FORWARD if name != "fwd_metrics"])
def test_a_capture_is_relayed_with_the_same_content(relay, name):
    lines, before = captures.expected(name, "log", "group_start", "group_end"), len(relay.sink.frames)
    ids = {line["frame"]: line["options"]["chunk"] for line in lines if "chunk" in line["options"]}
    with relay.client() as client:
        client.write(captures.capture(name))
        assert [client.read() for _ in ids] == [{"ack": chunk_id} for chunk_id in ids.values()]

    def entries():
        return [entry for *_, whole in relay.sink.frames[before:] for entry in entries_of(whole)]

    eventually(lambda: len(entries()) >= len(lines))
    for (tag, time, metadata, record), line in zip(entries(), lines, strict=True):
        assert (tag, metadata, record) == (line["tag"], line["metadata"], line["record"])
        exact = {"$ext": [0, event_time(line["sec"], line["nsec"]).data.hex()]}
        assert time in (exact, line["sec"] + line["nsec"] / 1e9)


def test_metrics_and_traces_pass_untouched_however_often_they_repeat(relay):
    metrics = unpack_all(captures.capture("fwd_metrics"))[0]
    traces = ["traces", [[5, [{"span": 1}]]], {"fluent_signal": 2, "chunk": "id"}]
    sent, before = [metrics, metrics, traces], len(relay.sink.frames)
    with relay.client() as client:
        for each in sent:
            client.write(packb(each))
            assert client.read() == {"ack": each[2]["chunk"]}
    got = [(tag, payload, options["fluent_signal"]) for tag, payload, options, _ in relay.sink.frames[before:]]
    assert got == [(tag, payload, options["fluent_signal"]) for tag, payload, options in sent]
    relay.sink.frames.clear()


def test_kept_records_keep_their_bytes(relay):
    odd = (
        b"\xdd\0\0\0\2\xc7\x08\0\0\0\0\5\0\0\0\7\xdf\0\0\0\3\xd9\x01a\xcd\0\1\xa1a\xdb\0\0\0\1\xff\x07\xca\x7f\xc0\0\0"
    )
    with relay.client() as client:
        client.write(b"\x93\xa3odd\x91" + odd + packb({"chunk": "id"}))
        assert client.read() == {"ack": "id"}
    assert b"\xa3odd\x91" + odd in relay.sink.frames[-1][-1]


def test_plain_entries_and_zstd_go_to_the_next_hop(start):
    relay = start("forward", {"tenants": {}}, to={"entries": "plain", "compression": "zstd"})
    with relay.client() as client:
        client.write(captures.capture("fwd_groups"))
        assert "ack" in client.read()
    ((_, entries, options, _),) = relay.sink.frames
    lines = captures.expected("fwd_groups", "log")
    assert entries == [[event_time(line["sec"], line["nsec"]), line["record"]] for line in lines]
    assert options["compressed"] == "zstd"


@pytest.mark.parametrize(
    ("entries", "is_fluent_bit", "empty", "filled"),
    [
        ("auto", True, [5, {"k": 1}], [[5, {"m": 1}], {"k": 1}]),
        ("auto", False, [5, {"k": 1}], [event_time(5), {"k": 1, "metadata": {"m": 1}}]),
        ("keep", False, [[5, {}], {"k": 1}], [[5, {"m": 1}], {"k": 1}]),
        ("plain", True, [5, {"k": 1}], [5, {"k": 1}]),
    ],
)
def test_metadata_leaves_in_a_form_that_the_next_hop_reads(start, entries, is_fluent_bit, empty, filled):
    relay = start("forward", {"tenants": {}}, to={} if entries == "auto" else {"entries": entries})
    relay.sink.is_fluent_bit = is_fluent_bit

    def relayed(head):
        with relay.client() as client:
            client.write(packb(["t", [[head, {"k": 1}]], {"chunk": "id"}]))
            assert client.read() == {"ack": "id"}
        return relay.sink.entries[-1]

    assert relayed([5, {}]) == empty and not relay.sink.empty_frames
    assert relayed([5, {"m": 1}]) == relayed([5, {"m": 1}]) == filled
    assert relay.sink.empty_frames == (2 if entries == "auto" else 0)


def test_a_second_sidecar_gets_metadata_as_it_is(start, serve):
    far = start("forward", {"tenants": {}})
    near = serve({"listen": {"forward": {"to": {"address": far.address}}}})
    with ForwardClient(near.port("forward")) as client:
        client.write(packb(["t", [[[5, {"m": 1}], {"k": 1}]], {"chunk": "id"}]))
        assert client.read() == {"ack": "id"}
    assert far.sink.entries == [[[5, {"m": 1}], {"k": 1}]]


def test_spooled_groups_that_outgrow_a_frame_as_fields_all_arrive(start):
    relay = start("forward", {"tenants": {}}, to={"max_size": "4KiB", "spool_after": "10ms"})
    relay.sink.stop()
    relay.sink.is_fluent_bit = False
    resource = {"host": "x" * 1000}
    group = [[event_time(2**32 - 1), {"schema": "otlp"}], {"resource": {"attributes": resource}}]
    entries = [group, *([event_time(5), {"n": n}] for n in range(20)), [[event_time(2**32 - 2), {}], {}]]
    with relay.client() as client:
        client.write(packb(["t", entries, {"chunk": "id"}]))
        assert client.read() == {"ack": "id"}
    relay.server.kill()
    relay.sink.start()
    relay.server.start()
    eventually(lambda: len(relay.sink.records) >= 20)
    assert sorted(relay.sink.records, key=lambda each: each["n"]) == [
        {"n": n, "resources": resource} for n in range(20)
    ]
    assert max(len(whole) for *_, whole in relay.sink.frames) <= 4096


@pytest.mark.parametrize("mode", ["forward", "packed", "message"])
def test_a_nil_record_is_skipped_and_those_beside_it_are_delivered(relay, mode):
    first, second = wrapped([{"k": 1}, {"k": 2}], f"t-nil-{mode}")
    entries, ack = [[5, first], [5, None], [5, second]], {"chunk": "id"}
    sent = {
        "forward": [["t", entries, ack]],
        "packed": [["t", b"".join(map(packb, entries)), ack]],
        "message": [["t", *entry, ack] for entry in entries],
    }[mode]
    with relay.client() as client:
        client.write(b"".join(map(packb, sent)))
        assert [client.read() for _ in sent] == [{"ack": "id"}] * len(sent)
    assert relay.received(f"t-nil-{mode}") == [{"k": 1}, {"k": 2}]


def test_acknowledgements_keep_the_order_of_their_frames_and_reach_a_sender_that_has_finished(relay):
    relay.sink.policy = lambda tag, entries: "hold" if tag == "slow" else "ack"
    with relay.client() as client:
        client.write(
            frame(wrapped([{"k": 1}], "t-slow"), "slow", "1") + frame(wrapped([{"k": 1}], "t-quick"), "q", "2")
        )
        eventually(lambda: relay.received("t-quick"))
        client.socket.shutdown(socket.SHUT_WR)
        relay.sink.release()
        assert [client.read() for _ in range(3)] == [{"ack": "1"}, {"ack": "2"}, None]


def test_fluent_logger_works_and_causes_one_warning_that_says_what_to_set(relay):
    for time in (5, 5.5, EventTime(5.25)):
        sender = FluentSender("app", host="127.0.0.1", port=relay.server.port("forward"), timeout=30)
        for record in wrapped([{"k": type(time).__name__}] * 3, "t-logger"):
            assert sender.emit_with_time("web", time, record)
        sender.close()
    eventually(lambda: len(relay.received("t-logger")) == 3)
    assert sorted(record["k"] for record in relay.received("t-logger")) == ["EventTime", "float", "int"]
    (warning,) = relay.server.logged("asks for no acknowledgements")
    assert "require_ack_response" in warning["message"]


def bad_frames(tenant):
    """By cause. Most start with a good record, which must leave no trace."""
    (record,) = wrapped([{"k": "secret"}], tenant)
    good, ack = [5, record], {"chunk": "id"}
    large = packb(good) + packb([5, {"pad": "x" * (2 << 20)}])
    deep = b"\x92\x05" + b"\x81\xa1k" * 65 + b"\0"
    return {
        "not a Forward frame": packb({"a": good}),
        "it sent JSON": json.dumps(["t", [good], ack]).encode(),
        "the tag is not a string": packb([1, [good], ack]),
        "limits.tag_length": packb(["t" * 2000, [good], ack]),
        "elements": packb(["t", [good], ack, ack]),
        "the record is not a map": packb(["t", [good, [5, "text"]], ack]),
        "expected a time": packb(["t", [good, ["now", {}]], ack]),
        "the options are not a map": packb(["t", [good], 7]),
        "the chunk option": packb(["t", [good], {"chunk": 7}]),
        "0xc1": b"\x93\xa1t\x92" + packb(good) + b"\xc1",
        "the data ends inside a value": packb(["t", packb(good) + packb(good)[:-1], ack]),
        "the compressed option": packb(["t", packb(good), ack | {"compressed": "lz4"}]),
        "the gzip data is damaged": packb(["t", gzip.compress(packb(good))[:-4], ack | {"compressed": "gzip"}]),
        "inflates past limits.chunk_size": packb(["t", zstd.compress(large), ack | {"compressed": "zstd"}]),
        "larger than limits.chunk_size": packb(["t", large, ack])[:10_000],
        "limits.chunk_records": packb(["t", [good] * 1001, ack]),
        "limits.depth": packb(["t", packb(good) + deep, ack]),
    }


@pytest.mark.parametrize("cause", bad_frames(""))
def test_a_bad_frame_is_not_acknowledged_changes_no_state_and_disturbs_no_other_connection(relay, cause):
    tenant, refusals = f"t-{cause}", relay.server.metric("refusals_total")
    with relay.client() as bystander, relay.client() as client:
        client.write(bad_frames(tenant)[cause])
        assert client.read() is None
        assert (relay.server.metric("refusals_total"), relay.received(tenant)) == (refusals + 1, [])
        assert bystander.send(wrapped([{"k": "secret"}], tenant))
    assert relay.received(tenant) == [{"k": "secret"}]


def test_a_refusal_is_logged_with_its_peer_and_cause_and_no_record(start):
    relay = start("forward", {"limits": {**LIMITS, "read_timeout": "2s"}})
    half = frame(wrapped([{"k": "secret"}]))[:-3]
    causes = ("the record is not a map", "inflates past limits.chunk_size", "it sent JSON")
    sent = {cause: bad_frames("t")[cause] for cause in causes}
    with relay.client() as idle:
        for cause, data in (sent | {"limits.read_timeout": half, "ended inside a frame": half}).items():
            with relay.client() as client:
                peer = "{}:{}".format(*client.socket.getsockname())
                client.write(data)
                if cause.startswith("ended"):
                    client.socket.shutdown(socket.SHUT_WR)
                assert client.read() is None
            (event,) = [event for event in relay.server.logged("refused a sender") if event["peer"] == peer]
            assert cause in event["cause"]
        assert idle.send(wrapped([{"k": "secret"}]))  # only a frame that has begun can time out
    assert relay.received() == [{"k": "secret"}]
    assert "secret" not in relay.server.stderr


def test_a_connection_past_the_limit_is_closed_and_the_others_carry_on(start):
    relay = start("forward", {"limits": {"connections": 1}})
    with relay.client() as first:
        assert first.send([])
        assert not relay.send([{"k": 1}])
        assert first.send([])
    assert "limits.connections" in relay.server.logged("refused a sender")[0]["cause"]


def test_a_next_hop_that_never_answers_is_tried_again(start):
    relay = start("forward", to={"timeout": "300ms"})
    relay.decide(lambda records: "ack" if relay.sink.seen > 1 else "hold")
    assert relay.send([{"k": 1}])
    assert relay.server.metric("retries_total")
    assert relay.received()[0] == {"k": 1}
