"""A Forward listener that sends to Loki's OTLP endpoint, with no option beyond its address."""

import time
import uuid

import pytest

from tests.support.calls import CallSink, otlp_logs
from tests.support.forward import ForwardClient, event_time, packb
from tests.support.loki import PATH, Loki, MockLoki
from tests.support.programs import eventually
from tests.support.server import sidecar
from tests.support.state import query

MONTH_SECONDS = 30 * 86400
LABELS = {f"example.com/label-{number}": f"a-value-of-the-usual-length-{number}" for number in range(12)}


@pytest.fixture(scope="module", params=["mock", "real"])
def loki(request, tmp_path_factory):
    if request.param == "mock":
        yield MockLoki()
        return
    started = Loki(tmp_path_factory.mktemp("loki")).start()
    yield started
    started.stop()


class Route:
    """A server, and a proxy between it and Loki that notes each request. The proxy is down until `deliver`."""

    def __init__(self, loki, serve):
        self.loki, self.namespace = loki, uuid.uuid4().hex
        self.requests = []  # the status that each got, and its lines
        self.proxy = CallSink("otlp-http")
        self.proxy.policy = self._pass_on
        self.server = serve(
            {
                "listen": {"forward": {"to": {"type": "otlp", "path": PATH, **self.proxy.to}}},
                "state": {"dir": "state"},
                "tenants": {"default": {"rules": [{"type": "deduplicate", "fields": ["log"], "clock": "arrival"}]}},
            }
        )

    def _pass_on(self, headers, body):
        answer = self.loki.push(body)
        self.requests.append((answer[0], [log.body.string_value for *_, log in otlp_logs(body)]))
        return answer

    def entries(self, count, age_seconds=60):
        seconds = int(time.time()) - age_seconds
        return [[event_time(seconds, number), self._record(number)] for number in range(count)]

    def _record(self, number):
        pod = {"namespace_name": self.namespace, "pod_name": f"cart-{number % 4}", "container_name": "cart"}
        return {"log": f"line {number}", "kubernetes": {**pod, "host": "node-1", "labels": LABELS}}

    def deliver(self, entries):
        """Send them in chunks of 1,000 during an outage, end that, and wait for the acknowledgements."""
        self.proxy.stop()
        self.requests.clear()
        expected = self.server.metric("received_records_total") + len(entries)
        chunks = {uuid.uuid4().hex: entries[start : start + 1000] for start in range(0, len(entries), 1000)}
        with ForwardClient(self.server.port("forward"), 120) as client:
            for chunk_id, chunk in chunks.items():
                client.write(packb(["app", chunk, {"chunk": chunk_id}]))
            eventually(lambda: self.server.metric("received_records_total") == expected)
            self.proxy.start()
            assert [client.read()["ack"] for _ in chunks] == list(chunks)

    def stored(self):
        return sorted(self.loki.lines(self.namespace))

    @property
    def dead_records(self):
        return self.server.metric("dead_letter_records_total")


@pytest.fixture
def route(loki, serve):
    made = Route(loki, serve)
    yield made
    made.proxy.stop()


def lines_of(entries):
    return sorted(record["log"] for _, record in entries)


def test_old_records_cost_one_request(route):
    route.deliver(route.entries(500, MONTH_SECONDS))
    assert [(status, len(lines)) for status, lines in route.requests] == [(400, 500)]
    assert route.dead_records == 500


@pytest.mark.parametrize("explanation", ["has timestamp too old", "max entry size"])
def test_one_bad_record_is_the_only_dead_letter_and_the_only_key_forgotten(route, explanation):
    entries = route.entries(1000)
    bad = entries[617]
    if explanation == "max entry size":
        bad[1]["log"] += "." * 300_000
    else:
        bad[0] = event_time(int(time.time()) - MONTH_SECONDS)
    route.deliver(entries)
    assert sorted(line for _, lines in route.requests for line in lines) == lines_of(entries)
    assert route.stored() == lines_of(entry for entry in entries if entry is not bad)
    [(letter_id, records)] = query(route.server, "SELECT id, records FROM items WHERE note != ''")
    assert records == 1
    shown = sidecar("dead-letters", "show", letter_id, "-c", route.server.path, cwd=route.server.folder)
    assert b"line 617" in shown.stdout

    route.deliver(entries)
    assert [lines for _, lines in route.requests] == [[bad[1]["log"]]]


def test_records_too_far_behind_take_no_others_into_their_dead_letter(route):
    """They are in several streams, and more than Loki lists."""
    entries, late = route.entries(400), route.entries(500, 2 * 3600)[400:]
    route.deliver(entries[:4])
    route.deliver(entries[4:200] + late + entries[200:])
    assert route.stored() == lines_of(entries)
    assert route.dead_records == len(late)
    assert sorted(line for status, lines in route.requests if status == 400 for line in lines) == lines_of(late)


def test_late_records_of_a_new_stream_go_ahead_of_its_recent_ones(route):
    route.deliver(route.entries(100, 2 * 3600) + route.entries(200)[100:])
    assert [(status, lines[0]) for status, lines in route.requests] == [(204, "line 0"), (204, "line 100")]


def test_the_explanation_is_plain_text_in_the_log_and_the_dead_letter(route):
    route.deliver(route.entries(1, MONTH_SECONDS))
    [event] = route.server.logged("became a dead letter")
    assert event["cause"].startswith("it answered HTTP 400: entry for stream '{")
    assert "has timestamp too old" in event["cause"]
    assert query(route.server, "SELECT note FROM items WHERE note != ''") == [(event["cause"],)]


def test_a_backlog_past_the_burst_limit_all_arrives(route):
    """It comes last, since it uses up Loki's allowance."""
    entries = route.entries(12_000)
    route.deliver(entries)
    assert 429 in [status for status, _ in route.requests]
    assert route.stored() == lines_of(entries)
    assert route.dead_records == 0
