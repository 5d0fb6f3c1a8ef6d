"""Open counts survive a kill, and a retry after it is counted once."""

import contextlib
import os
import random
from functools import partial

import pytest

from sidecar import kernel
from sidecar.chunk import OURS, SECOND, pack, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.engine import counts as stored_counts
from sidecar.engine.engine import Engine
from sidecar.engine.pipeline import Output, PipelineServices
from sidecar.engine.recovery import Recovery
from sidecar.engine.sequence import Write
from sidecar.rules.base import RuleContext
from sidecar.state import streams
from sidecar.state.records import load_records
from sidecar.state.store import Store
from sidecar.state.streams import Stream
from sidecar.v1 import processor_pb2 as pb
from tests.support.forward import ForwardClient, unpack_all
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.state import COLLECT, keyed, query, relay, send, stored

COUNTING = {"type": "deduplicate", "fields": ["k"], "window": "1h", "summary": True}
BY_KEY = {"type": "aggregate", "fields": ["k"], "count_field": "n", "window": "20s", "max_count": 90}
CONDENSE = {"type": "condense", "window": "20s"}
RULES = {
    "condense": [CONDENSE],
    "condense, then an edit": [CONDENSE, {"type": "remove", "fields": ["dedup.values"]}],
    "summary": [COUNTING | {"window": "20s", "max_count": 4}],
    "count": [BY_KEY],
    "merge": [BY_KEY | {"merge": {"log": "retain"}}],
}


def lines(chance, count):
    keys = chance.choices(["apple", "pear", "plum", "fig", "lime"], [16, 8, 4, 2, 1], k=count)
    return [{"k": key, "log": f"the {key} was served to client {chance.randrange(10**6)}"} for key in keys]


def weight(records):
    return sum(record["dedup"]["count"] if "dedup" in record else record.get("n", 1) for record in records)


class Run(Output):
    """One run of a server, whose next hop takes output only in `deliver`."""

    def __init__(self, folder, rules, delivered):
        self.store, self._delivered, self._queued = Store(folder, 1 << 30), delivered, []
        self.store._writer.execute("PRAGMA synchronous = OFF")
        self.engine = Engine(convert({"tenants": {"default": {"rules": rules}}}, Config), PipelineServices(self.store))
        self.engine.outputs["forward"] = self
        self.recovery = Recovery(self.store, self.engine)
        self.recovery.load(0)
        list(self.recovery.restore_steps(lambda: 0))

    def write(self, pipeline, chunk, number=0):
        self._queued.append((Write(pipeline.sequence, number), chunk))

    def take(self, records, key, now_ns=0, acknowledge=lambda: None):
        data = b"".join(b"\x92" + pack(now_ns // SECOND) + pack(record) for record in records)
        parts = self.engine.by_pipeline("forward", kernel.read_entries(data, 0, None, b"app", OURS)[0], None, now_ns)
        self.engine.process(parts, RuleContext(now_ns, chunk_key=key))
        next(iter(parts)).when_safe(acknowledge)

    def deliver(self):
        self.store.commit()  # what a next hop takes before its step is stored is sent twice
        while self._queued:
            write, chunk = self._queued.pop(0)
            self._delivered += (unpack(record.body) for record in chunk.records())
            write.mark_delivered()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", RULES)
def test_the_weights_are_exact_whenever_the_crashes_come(tmp_path, monkeypatch, name, seed):
    """The sender retries, and what a start has restored is delivered, before the next crash."""
    monkeypatch.setattr(stored_counts, "_SPARE_BYTES", 0)
    chance, delivered, unacknowledged, sent = random.Random(seed), [], {}, 0
    run = Run(tmp_path, RULES[name], delivered)
    for step in range(60):
        key, now_ns = b"%d" % step, step * SECOND
        unacknowledged[key] = records = lines(chance, chance.choice([1, 5, 40]))
        sent += len(records)
        run.take(records, key, now_ns, partial(unacknowledged.pop, key))
        for action in (run.deliver, run.store.commit, partial(run.engine.tick, now_ns)):
            if chance.random() < 0.6:
                action()
        if not unacknowledged and chance.random() < 0.5:
            list(run.engine.checkpoint_steps())
        if chance.random() < 0.15:
            run.store.close()
            run = Run(tmp_path, RULES[name], delivered)
            for key, records in list(unacknowledged.items()):
                run.take(records, key, now_ns, partial(unacknowledged.pop, key))
            run.deliver()
            run.store.commit()
            assert not unacknowledged
    run.engine.drain(100 * SECOND)
    for _ in range(3):
        run.deliver()
        list(run.engine.checkpoint_steps())
        run.store.commit()
    run.store.close()
    assert weight(delivered) == sent > 2 * len(delivered)
    assert run.store.used_bytes == 0 and not list(tmp_path.glob("*.log"))


def after_a_crash(folder, rule, *chunks):
    """What is sent after each of these chunks has been acknowledged, and the server has been killed."""
    run = Run(folder, [rule], [])
    for second, records in enumerate(chunks):
        run.take(records, b"%d" % second, second * SECOND)
        run.deliver()
    run.store.close()
    return Run(folder, [rule], delivered := []), delivered


def test_a_restored_summary_has_its_latest_count_and_time_and_lists_no_old_values(tmp_path):
    line = "the order was packed and handed to the carrier at the depot, and its weight in grams is {}"
    chunks = [[{"log": line.format(500 + n % 7)} for n in range(size)] for size in (60, 3, 2)]
    run, delivered = after_a_crash(tmp_path, CONDENSE, *chunks)
    with contextlib.closing(run.store):
        run.deliver()
    (summary,) = [record["dedup"] for record in delivered if "dedup" in record]
    assert (summary["count"], summary["last"], summary["values"]) == (63, "1970-01-01T00:00:02.000Z", [])
    assert weight(delivered) == 64


def test_a_count_that_waits_for_its_keys_next_record_still_comes_with_it(tmp_path):
    rule = {"type": "deduplicate", "fields": ["k"], "count_field": "n"}
    run, delivered = after_a_crash(tmp_path, rule, keyed("a", "a", "b"), keyed("a", "a"))
    run.store.close()
    run = Run(tmp_path, [rule], delivered)
    with contextlib.closing(run.store):
        run.take(keyed("a", "b", "a"), b"new")
        run.deliver()
    assert delivered == [{"k": "a", "n": 3}, {"k": "b", "n": 0}]


def test_an_interval_keeps_its_first_record_and_its_count(tmp_path):
    rule = {"type": "deduplicate", "fields": ["k"], "interval": "1h", "count_field": "n"}
    run, delivered = after_a_crash(tmp_path, rule, keyed("a"), keyed("a", "a"), keyed("a", "a"))
    with contextlib.closing(run.store):
        run.engine.drain(0)
        run.deliver()
    assert delivered == [{"k": "a", "n": 4}, {"k": "a", "n": 1}]


def test_counts_need_no_commit_unless_the_log_is_torn(tmp_path, monkeypatch):
    run, acknowledged = Run(tmp_path, [COUNTING], delivered := []), []
    run.take(keyed("a"), b"0")
    run.deliver()
    run.take(keyed("a") * 5, b"1", 0, partial(acknowledged.append, 1))
    with monkeypatch.context() as patch:
        patch.setattr(streams.os, "write", lambda descriptor, data, write=os.write: write(descriptor, data[:30]))
        run.take(keyed("a") * 7, b"2", 0, partial(acknowledged.append, 2))
    assert acknowledged == [1]
    run.store.commit()
    assert acknowledged == [1, 2]
    run.store.close()
    with contextlib.closing((run := Run(tmp_path, [COUNTING], delivered)).store):
        run.deliver()
    assert weight(delivered) == 13


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-9] + bytes(200)], ids=["cut", "zeros"])
def test_a_damaged_log_is_read_up_to_the_damage_and_reported(tmp_path, monkeypatch, damage):
    run, warnings = Run(tmp_path, [COUNTING], delivered := []), []
    for key, copies in ((b"0", 1), (b"1", 5), (b"2", 7)):
        run.take(keyed("a") * copies, key)
        run.deliver()
    run.store.close()
    (file,) = tmp_path.glob("*.log")
    assert file.stat().st_mode & 0o777 == 0o600
    file.write_bytes(damage(file.read_bytes()))
    monkeypatch.setattr(streams.log, "warning", lambda message, **fields: warnings.append(fields["file"]))
    with contextlib.closing((run := Run(tmp_path, [COUNTING], delivered)).store):
        run.deliver()
    assert counts(delivered) == [5] and warnings == [file]


@pytest.mark.parametrize("name", ["condense", "summary", "merge"])
def test_a_kill_right_after_an_acknowledgement_loses_no_count_and_a_retry_adds_none(serve, sink, name):
    server, chance = serve(relay(sink, *RULES[name])), random.Random(0)
    chunks = [lines(chance, 30) for _ in range(10)]
    with ForwardClient(server.port("forward")) as client:
        assert all(client.send(records, chunk=str(number)) for number, records in enumerate(chunks))
        server.kill()
    assert weight(sink.records) < 300
    with ForwardClient(server.start().port("forward")) as client:
        assert client.send(chunks[-1], chunk="9")
    assert server.stop() == 0 and weight(sink.records) == 300
    assert not query(server, "SELECT 1 FROM items WHERE kind != 'keys'")


def held(server):
    payloads = [payload for (payload,) in query(server, "SELECT payload FROM items WHERE kind = 'held' ORDER BY id")]
    return [unpack_all(record.body)[0] for payload in payloads for record in load_records(payload).records()]


def counts(records):
    return [record["dedup"]["count"] for record in records if "dedup" in record]


def flushed(server):
    return [record for *_, record in released(stub_for(server).Flush(pb.FlushRequest()))]


def serving(serve, rule):
    return serve({"state": {"dir": "state"}, "tenants": {"default": {"rules": [rule]}}})


def test_counts_are_stored_while_an_answer_is_unconfirmed(serve):
    server = serving(serve, COUNTING)
    stub = stub_for(server)
    stub.Process(request(keyed("early") * 8))
    assert released(stub.Flush(pb.FlushRequest(chunk_id="summary", will_confirm=True)))
    eventually(lambda: counts(held(server)) == [7])
    assert kept(stub.Process(request(keyed("a"), chunk_id="first", will_confirm=True)))
    for number in "123":
        stub.Process(request(keyed("a") * 10, chunk_id=number))
    server.kill()
    retried = stub_for(server.start()).Process(request(keyed("a") * 10, chunk_id="3"))
    assert (retried.counts.suppressed, kept(retried)) == (10, [])
    assert counts([record for *_, record in released(retried)] + flushed(server)) == [7, 30]


def test_a_kill_replays_only_the_unconfirmed_answer_and_what_is_still_held(serve):
    server = serving(serve, COLLECT | {"max_count": 2})
    stub = stub_for(server)
    assert kept(stub.Process(request(keyed("a", "b"), chunk_id="1", will_confirm=True))) == [{"ks": ["a", "b"]}]
    for number in range(20):
        stub.Process(request(keyed(number)))
    stub.Process(request(keyed("last")))
    eventually(lambda: stored(server) == {"held": 2})
    server.kill()
    assert flushed(server.start()) == [{"ks": ["a", "b"]}, {"ks": ["last"]}]
    eventually(lambda: not stored(server))


def test_a_confirmation_deletes_the_stored_answer(serve):
    server = serving(serve, COLLECT | {"max_count": 2})
    stub = stub_for(server)
    stub.Process(request(keyed("a", "b"), chunk_id="1", will_confirm=True))
    eventually(lambda: held(server) == [{"ks": ["a", "b"]}])
    stub.Process(pb.ProcessRequest(delivered=["1"]))
    eventually(lambda: not stored(server) and server.metric("store_bytes") == 0)


def test_counts_that_do_not_fit_in_the_folder_are_sent_before_the_acknowledgement(serve, sink):
    server = serve(relay(sink, COUNTING, state={"dir": "state", "max_size": 1500}))
    assert send(server, keyed("a") * 11) and not counts(sink.records)
    assert send(server, keyed("b" * 1500) * 3) and counts(sink.records) == [10, 2]
    assert server.logged("the state folder is full")
    eventually(lambda: server.metric("store_bytes") == 0)


def test_counts_wait_for_their_commit_once_the_disk_is_behind(tmp_path):
    store, stream, entry = Store(tmp_path, 1 << 30), Stream("forward", "shop"), bytes(600_000)
    assert [store.append(stream, entry) for _ in range(6)] == [True] * 4 + [False] * 2
    assert store.commit() is None and store.append(stream, entry)
    store.close()
