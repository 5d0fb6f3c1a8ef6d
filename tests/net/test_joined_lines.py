"""`join` in a server: on every protocol, and through a crash, a reload, a stop and a full budget."""

import pytest

from sidecar.client import Client
from tests.support.programs import eventually
from tests.support.relays import PROTOCOLS
from tests.support.state import relay, send, stored
from tests.support.traces import EVENTS, EVERY_LANGUAGE, LINES, TRACES

PATIENT = EVERY_LANGUAGE | {"timeout": "1h"}
TRACE = TRACES["python-chained"]
FIRST_HALF, SECOND_HALF = TRACE.split("\n")[:9], TRACE.split("\n")[9:]  # the first ends with a pending blank line


def logs(lines, **more):
    return [{"log": line, **more} for line in lines]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_traces_are_joined_across_chunks_and_a_crash(start, protocol):
    tenants = {"t": {"rules": [PATIENT]}, "soon": {"rules": [EVERY_LANGUAGE | {"timeout": "200ms"}]}}
    started = start(protocol, {"tenants": tenants, "state": {"dir": "state"}})
    field = {"forward": "log", "vector": "message"}.get(protocol, "body")

    def send_lines(lines, tenant):
        with started.client() as client:
            assert client.send([{field: line, "attributes": {"ns": tenant}} for line in lines])

    def texts(tenant):
        return [record[field] for record in started.received(tenant)]

    for lines in (*(LINES[at : at + 97] for at in range(0, len(LINES), 97)), ["INFO idle"]):
        send_lines(lines, "t")
    send_lines(TRACE.split("\n"), "soon")
    eventually(lambda: texts("soon") and len(texts("t")) > len(EVENTS))
    assert (texts("t"), texts("soon")) == ([*EVENTS, "INFO idle"], [TRACE])
    eventually(lambda: not stored(started.server))

    send_lines(FIRST_HALF, "t")
    started.server.kill()
    started.server.start()
    send_lines([*SECOND_HALF, "INFO done"], "t")
    eventually(lambda: "INFO done" in texts("t"))
    assert texts("t")[len(EVENTS) + 1 :] == [TRACE, "INFO done"]


def test_process_calls(serve):
    server = serve({"tenants": {"default": {"rules": [PATIENT]}}})
    with Client(server.address("grpc"), batch_records=97) as client:
        answers = [*client.process(logs(LINES)), *client.flush()]
    assert [record.fields for answer in answers for record in answer.records] == logs(EVENTS)


def test_a_stop_sends_what_is_held(serve, sink):
    server = serve(relay(sink, PATIENT))
    assert send(server, logs(FIRST_HALF))
    assert server.stop() == 0
    assert sink.records == logs(["\n".join(FIRST_HALF[:-1]), ""]) and not stored(server)


def test_a_reload_keeps_an_open_event_or_sends_it_if_the_rule_changed(serve, sink):
    server = serve(relay(sink, PATIENT))
    rules = server.config["tenants"]["default"]["rules"]
    assert send(server, logs(FIRST_HALF))
    rules.append({"type": "remove", "fields": ["secret"]})
    server.reload()
    assert send(server, logs(SECOND_HALF))
    assert not sink.records
    rules[0] = PATIENT | {"timeout": "2h"}
    server.reload()
    assert eventually(lambda: sink.records) == logs([TRACE])


def test_a_full_budget_sends_events_early(serve, sink):
    config = relay(sink, PATIENT)
    config["tenants"]["default"]["max_size"] = "100KB"
    server = serve(config)
    assert send(server, [record for file in range(200) for record in logs(TRACE.split("\n"), file=file)])
    eventually(lambda: len(sink.records) > 100)
    assert server.stop() == 0
    for file in range(200):
        assert "\n".join(record["log"] for record in sink.records if record["file"] == file) == TRACE


def test_one_open_event_keeps_only_its_own_lines_stored(serve, sink):
    server = serve(relay(sink, PATIENT))
    assert send(server, logs(FIRST_HALF, file="slow"))
    assert send(server, logs([*LINES, "INFO idle"], file="busy"))
    eventually(lambda: stored(server)["held"] == len(FIRST_HALF))
    server.kill()
    assert send(server.start(), logs(SECOND_HALF, file="slow"))
    assert server.stop() == 0
    assert sink.records[-1] == {"log": TRACE, "file": "slow"}
