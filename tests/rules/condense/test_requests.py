"""A failed request has all its lines, and one trace in a hundred is whole everywhere."""

import random

import msgpack
import pytest

from sidecar import kernel
from sidecar.chunk import OURS
from sidecar.offline.replay import Replay
from tests.rules.condense.stream import Stream, bare, count
from tests.support.relays import PROTOCOLS
from tests.support.rules import chunk_of, config_of, decoded

PAD = " " + "=" * 120
NO_SAMPLE = {"sample": 0}
FORMS = {
    "field": lambda text, id: {"log": text, "trace_id": id},
    "nested field": lambda text, id: {"log": text, "attributes": {"traceId": id.upper()}},
    "JSON": lambda text, id: {"log": f'{{"msg":"{text}","level":"{text.split()[0]}","trace.id":"{id}"}}'},
    "logfmt": lambda text, id: {"log": f"{text} trace_id={id}"},
    "label": lambda text, id: {"log": f"{text} TraceID: {id} SpanID: {id[:16]}"},
    "traceparent": lambda text, id: {"log": f"{text} /*traceparent='00-{id}-{id[:16]}-01'*/"},
    "Spring": lambda text, id: {"log": f"{text} [{id}-{id[:16]}]"},
    "bare": lambda text, id: {"log": f"{text} {id}"},
}


def ids(count, seed=0):
    draw = random.Random(seed)
    return [f"{draw.getrandbits(128):032x}" for _ in range(count)]


def request(id, fails=False, form=FORMS["field"]):
    steps = {"web": "INFO started", "db": "INFO locked", "pay": "ERROR refused" if fails else "INFO charged"}
    lines = [form(text + PAD, id) | {"pod": pod} for pod, text in steps.items()]
    return [*lines, form("INFO answered" + PAD, id) | {"pod": "web"}]


def warmed(form=FORMS["field"], **options):
    stream = Stream(**{"trace": NO_SAMPLE} | options)
    for id in ids(30):
        stream.send(0, *request(id, form=form))
    return stream


def whole(stream, lines):
    left = list(map(bare, stream.out))
    return all(line in left for line in lines)


@pytest.mark.parametrize("together", [True, False], ids=["one chunk", "line by line"])
@pytest.mark.parametrize("name", FORMS)
def test_a_failed_request_has_all_its_lines_and_the_counts_still_add_up(name, together):
    stream, (failed, other) = warmed(FORMS[name]), ids(2, seed=1)
    lines, others = request(failed, True, FORMS[name]), request(other, form=FORMS[name])
    mixed = [line for pair in zip(lines, others, strict=True) for line in pair]
    for chunk in [mixed] if together else [[line] for line in mixed]:
        stream.send(10, *chunk)
    stream.wait_until(17)
    assert whole(stream, lines) and not any(whole(stream, [line]) for line in others)
    assert [set(record["dedup"]) for record in stream.out if count([record]) == 0] == [{"count", "id"}] * 2
    assert count(stream.finish()) == 32 * 4


def test_one_request_may_write_its_id_in_many_forms():
    (id,), stream = ids(1, seed=1), Stream(trace=NO_SAMPLE)
    for other in [*ids(3), id]:
        stream.send(0, *(lines := [form("INFO step" + PAD, other) for form in FORMS.values()]))
    stream.send(1, {"log": "ERROR refused", "trace_id": id})
    assert whole(stream, lines)


def test_it_reads_the_id_and_the_severity_in_fluent_bits_metadata():
    def entry(text, id, severity):
        metadata = {"otlp": {"trace_id": bytes.fromhex(id), "severity_number": severity, "timestamp": 7}}
        return msgpack.packb([[msgpack.ExtType(0, bytes(8)), metadata], {"log": text + PAD}])

    replay, traces = Replay(config_of([{"type": "condense", "trace": NO_SAMPLE}])), ids(9)
    entries = [entry(f"step {number}", id, 9) for number, id in enumerate(traces)] + [entry("step 99", traces[5], 17)]
    out = decoded(replay.feed(kernel.read_entries(b"".join(entries), 0, None, b"", OURS)[0]))
    assert [(record["log"].removesuffix(PAD), count([record])) for record in out] == [
        ("step 0", 1),
        ("step 5", 0),
        ("step 99", 1),
    ]


def test_a_slow_request_is_whole():
    stream = Stream(trace=NO_SAMPLE)
    for number, id in enumerate(ids(99)):
        lines = [
            {"log": "locked" + PAD, "trace_id": id},
            {"log": f"took {9000 if number == 98 else 9} ms", "trace_id": id},
        ]
        stream.send(0, *lines)
    assert whole(stream, lines)


@pytest.mark.parametrize(
    ("options", "seconds", "is_whole"), [({}, 29, True), ({}, 36, False), ({"within": "1m"}, 50, True)]
)
def test_lines_are_kept_for_a_while(options, seconds, is_whole):
    stream, lines = warmed(trace=NO_SAMPLE | options), request(ids(1, seed=1)[0], fails=True)
    stream.send(1, *lines[:2])
    stream.send(1 + seconds, *lines[2:])
    assert whole(stream, lines[:2]) == is_whole


def test_it_can_be_turned_off():
    stream, lines = warmed(trace=False), request(ids(1, seed=1)[0], fails=True)
    assert stream.send(1, *lines) == [lines[2]]


@pytest.mark.parametrize(
    "form",
    [lambda text, id: {"log": text, "request_id": id[:9]}, lambda text, id: {"log": f"{text} request_id=r-1{id[:9]}"}],
)
def test_other_ids_can_be_named(form):
    stream, lines = warmed(form, trace=NO_SAMPLE | {"fields": ["request_id"]}), request(ids(1, seed=1)[0], True, form)
    stream.send(1, *lines)
    stream.wait_until(9)
    assert whole(stream, lines)


def test_servers_that_share_nothing_keep_the_same_traces():
    traces, kept = ids(3000), []
    for name in ("field", "traceparent", "logfmt"):
        stream = Stream()
        stream.send(0, FORMS[name]("INFO step", "1" * 32))
        kept.append(
            {id for id in traces if any("dedup" not in each for each in stream.send(0, FORMS[name]("INFO step", id)))}
        )
    wanted = {id for id in traces if int(id[-14:], 16) >= 0.99 * 2**56}
    assert kept == [wanted] * 3 and 15 < len(wanted) < 50


def test_the_allowance_bounds_an_outage():
    stream = warmed(errors=10)
    for id in ids(1000, seed=1):
        stream.send(1, *request(id, fails=True))
    assert len(stream.finish()) < 70 and count(stream.out) == 1030 * 4


def test_an_id_that_is_on_every_line_is_no_request():
    stream, (user,) = Stream(), ids(1)
    stream.send(0, *[{"log": f"INFO served {user}"}] * 30, {"log": f"ERROR refused {user}"})
    assert len(stream.out) == 2 and not stream.send(1, {"log": f"INFO served {user}"})


def test_a_tenant_gets_no_other_tenants_lines():
    replay = Replay(config_of([{"type": "condense", "trace": NO_SAMPLE}]))
    (*others, id) = ids(9)
    replay.feed(chunk_of([line for each in [*others, id] for line in request(each)]), "one")
    assert decoded(replay.feed(chunk_of([error := {"log": "ERROR refused", "trace_id": id}]), "two")) == [error]


def test_late_lines_have_the_later_edits():
    replay = Replay(config_of([{"type": "condense", "trace": NO_SAMPLE}, {"type": "remove", "fields": ["card"]}]))
    lines = [line | {"card": "4111"} for id in ids(9) for line in request(id)]
    lines.append({"log": "ERROR refused", "trace_id": ids(9)[6]})
    out = decoded(replay.feed(chunk_of(lines)))
    assert any(count([record]) == 0 for record in out) and not any("card" in record for record in out)


def test_a_full_buffer_loses_its_oldest_lines_and_counts_the_requests():
    stream, traces = Stream(trace=NO_SAMPLE, max_size="200KiB"), ids(2000)
    for id in traces:
        stream.send(0, *request(id)[:2])
    (stage,) = stream.replay.engine.pipelines()[0].stages
    assert stage.rule.size_bytes <= 200 << 10 and not stage.stats.evictions
    stream.send(1, request(traces[1000], fails=True)[2])
    assert not whole(stream, request(traces[1000])[:1]) and stage.stats.incomplete_requests == 1
    stream.send(1, request(traces[-2], fails=True)[2])
    assert whole(stream, request(traces[-2])[:2])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_holds_through_every_listener_and_a_reload(start, protocol):
    relay = start(protocol, {"tenants": {"default": {"rules": [{"type": "condense", "trace": NO_SAMPLE}]}}})
    (*others, id) = ids(9)
    lines = request(id, fails=True)
    lines[2]["level"] = "error"
    assert relay.send([line for each in others for line in request(each)] + lines[:2] + request(others[0]))
    relay.server.config["tenants"]["default"]["max_size"] = "5MiB"
    relay.server.reload()
    assert relay.send(lines[2:])
    own = [record for record in relay.received() if record["trace_id"] == id]
    assert list(map(bare, own)) == lines and count(own) == 2
