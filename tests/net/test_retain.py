"""What a server sends on, together with what it retains, covers what it was given."""

import collections
import json
import random
import resource
import shutil
import sys

import pytest

from tests.support import calls
from tests.support.forward import ForwardClient, event_time, packb, unpack_all
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.recall import recall
from tests.support.relays import DEDUPLICATE, PROTOCOLS, unwrapped, wrapped
from tests.support.server import sidecar
from tests.support.state import query

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RULES = {
    "condense": {"type": "condense"},
    "deduplicate": DEDUPLICATE | {"summary": True, "window": "10m"},
    "aggregate": {"type": "aggregate", "fields": ["attributes.k"], "count_field": "count", "window": "10m"},
}


def config(*rules, retain=None, **tenants):
    return {"retain": {"dir": "retained", **(retain or {})}, "tenants": {"default": {"rules": list(rules)}, **tenants}}


def traffic(start=0, stop=300):
    """Three kinds of record. No two are the same."""
    texts = ["payment accepted for user {}", "cache warmed in {} ms", "served order {} to the café"]
    extra = {"ratio": 0.5, "tags": ["a", {"b": True}]}
    return [{"k": n % 3, "log": texts[n % 3].format(1000 + n), "n": 1000 + n, **extra} for n in range(start, stop)]


def recalled(server, *arguments):
    records = [unwrapped(line["record"]) for line in recall("--dir", server.folder / "retained", *arguments)]
    return [{k: v for k, v in record.items() if k not in ("ns", "resource", "scope")} for record in records]


def whole(records):
    """Those that are not summaries, in a form that a set can hold."""
    return {json.dumps(each, sort_keys=True) for each in records if "dedup" not in each and "count" not in each}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_records_sent_on_and_records_recalled_cover_the_input(start, protocol, rule):
    relay = start(protocol, config(RULES[rule]))
    assert relay.send(traffic(0, 150)) and relay.send(traffic(150, 300))
    relay.server.kill()
    sent, back = relay.received(), recalled(relay.server)
    assert whole(sent) | whole(back) == whole(traffic())
    assert len(back) == len(whole(back)) > 250


@pytest.mark.parametrize("rule", RULES)
def test_the_same_holds_for_process(serve, rule):
    server = serve(config(RULES[rule]))
    response = stub_for(server).Process(request([{"attributes": each} for each in traffic()], tenant="t", tag="app"))
    server.kill()
    sent = [unwrapped(each) for each in kept(response) + [record for *_, record in released(response)]]
    assert whole(sent) | whole(back := recalled(server)) == whole(traffic()) and len(back) > 250


@pytest.mark.parametrize("clock", ["record", "arrival"])
@pytest.mark.parametrize("rule", ["condense", "deduplicate"])
@pytest.mark.parametrize("protocol", ["forward", "otlp-grpc"])
def test_a_summarys_id_and_times_give_the_records_that_it_counted(start, protocol, rule, clock):
    relay = start(protocol, config(RULES[rule] | {"clock": clock}))
    with relay.client() as client:
        for step in range(9):  # too few of each kind for a surge, which could end a window in the middle of an instant
            records, seconds = wrapped(traffic(3 * step, 3 * step + 3)), 1_700_000_000 + step
            if protocol == "forward":
                assert client.send(records, seconds=seconds)
            else:
                assert client.call(calls.otlp_export(records, seconds=seconds)) == "OK"
    assert relay.server.stop() == 0
    summaries = [record for record in relay.received() if "dedup" in record]
    assert len(summaries) == 3
    for summary in summaries:
        counted = summary["dedup"]
        found = recalled(relay.server, "--id", counted["id"], "--since", counted["first"], "--until", counted["last"])
        assert found == traffic(0, 27)[summary["k"] :: 3][1:] and len(found) == counted["count"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_a_later_rule_removes_is_nowhere_in_the_folder(start, protocol):
    relay = start(protocol, config(DEDUPLICATE, {"type": "remove", "fields": ["attributes.password"]}))
    assert relay.send([record | {"password": "hunter2"} for record in traffic()])
    (segment,) = (relay.server.folder / "retained").glob("*.journal")
    stored = zstd.decompress(segment.read_bytes())
    assert b"payment accepted" in stored and b"hunter2" not in stored
    assert recalled(relay.server) == traffic(3)


def test_two_rules_retain_neither_a_summary_nor_a_removed_field(start):
    remove = {"type": "remove", "fields": ["attributes.password"]}
    relay = start("forward", config(RULES["condense"], RULES["aggregate"], remove))
    assert relay.send([record | {"password": f"hunter{record['n']}"} for record in traffic()])
    back = recalled(relay.server)
    assert back and not any("dedup" in record for record in back) and "hunter" not in str(back)


def test_a_removed_resource_attribute_is_not_retained_either(start):
    relay = start("otlp-grpc", config(DEDUPLICATE, {"type": "remove", "fields": ["resource.token"]}))
    with relay.client() as client:
        assert client.call(calls.otlp_export(wrapped(traffic()), {"token": "hunter2", "pod": "web-1"})) == "OK"
    (segment,) = (relay.server.folder / "retained").glob("*.journal")
    assert b"hunter2" not in zstd.decompress(segment.read_bytes())
    lines = recall("--dir", relay.server.folder / "retained", "--grep", "web-1")
    assert [line["record"]["resource"] for line in lines] == [{"pod": "web-1"}] * 297


def test_a_dry_run_and_a_tenant_that_opts_out_retain_nothing(start):
    tenants = {"trial": {"rules": [DEDUPLICATE | {"dry_run": True}]}, "out": {"rules": [DEDUPLICATE], "retain": False}}
    relay = start("forward", config(DEDUPLICATE, **tenants))
    assert all(relay.send(traffic(), tenant) for tenant in ("trial", "out", "t"))
    assert [len(relay.received(tenant)) for tenant in ("trial", "out", "t")] == [300, 3, 3]
    assert {line["tenant"] for line in recall("--dir", relay.server.folder / "retained")} == {"t"}
    assert relay.server.metric("retained_records_total") == 297


def test_a_chunk_that_is_tried_again_after_a_crash_is_recalled_once(start):
    relay = start("forward", config(DEDUPLICATE))
    for _ in range(2):
        with relay.client() as client:
            assert client.send(wrapped(traffic()), chunk="first") and client.send(wrapped(traffic()), chunk="first")
        relay.server.kill()
        relay.server.start()
    assert recalled(relay.server) == traffic(3)


def failure(caller="Checkout"):
    return ["java.lang.IllegalStateException: locked", "\tat shop.Lock.take(Lock.java:31)", f"\tat shop.{caller}.run()"]


@pytest.mark.parametrize("state", [{"state": {"dir": "state"}}, {"state": False, "accept_loss": True}])
def test_after_join_a_chunk_that_is_tried_again_is_recalled_once(start, state):
    """All the events are alike, to the nanosecond, and the last is still held at the crash."""
    rules = {"type": "join", "preset": "java", "timeout": "1h"}, {"type": "condense", "errors": "count"}
    relay = start("forward", config(*rules) | state)
    records = [{"attributes": {"tenant": "t"}, "log": line} for line in failure() * 10]
    with relay.client() as client:
        assert client.send(records, chunk="first", seconds=1_700_000_000)
    relay.server.kill()
    if state["state"]:  # as if the crash had come before the server had noted the chunk
        query(relay.server, "DELETE FROM items WHERE kind = 'counts'")
        for file in (relay.server.folder / "state").glob("counts-*.log"):
            file.unlink()
    relay.server.start()
    with relay.client() as client:
        assert client.send(records, chunk="first", seconds=1_700_000_000)
        assert client.send(records, chunk="second", seconds=1_700_000_000)
    assert relay.server.stop() == 0
    lines = recall("--dir", relay.server.folder / "retained")
    # The very first event passes. With a state folder it is restored, so its second try is a repeat, and is retained.
    assert [line["record"]["log"] for line in lines] == ["\n".join(failure())] * (20 if state["state"] else 19)


@pytest.mark.parametrize("size", [2, 100])
def test_recall_returns_the_whole_events_that_condense_dropped(start, size):
    relay = start("forward", config({"type": "condense", "errors": "count"}))
    events = failure() * 5 + failure("Refund") * 2
    records = []
    for number, line in enumerate(events):
        records += [{"container_name": "shop", "log": line}, {"container_name": "web", "log": f"served {number}"}]
    with relay.client() as client:
        for at in range(0, len(records), size):
            assert client.send(records[at : at + size])

    def found(text):
        return [line["record"]["log"] for line in recall("--dir", relay.server.folder / "retained", "--grep", text)]

    assert found("Checkout") == failure() * 4
    assert found("Exception") == events[3:]  # the first Refund passed, but only after its first lines were retained


def test_recall_keeps_apart_the_events_of_two_postgres_backends(start):
    def entry(pid):
        texts = "ERROR:  canceling statement due to lock timeout", f"STATEMENT:  UPDATE stock SET n = {pid}"
        return [f"2027-01-15 08:00:00 UTC [{pid}] {text}" for text in texts]

    relay = start("forward", config({"type": "condense", "errors": "count"}))
    pairs = [pair for pid in range(4100, 4110, 2) for pair in zip(entry(pid), entry(pid + 1), strict=True)]
    with relay.client() as client:
        assert client.send([{"log": line} for pair in pairs for line in pair])
    lines = recall("--dir", relay.server.folder / "retained", "--grep", "n = 4108")
    assert [line["record"]["log"] for line in lines] == entry(4108)


def test_trace_finds_otlps_own_id_also_in_fluent_bits_metadata(start):
    ids = [bytes([0xA0 + number]) * 16 for number in range(9)]
    export = calls.ExportLogsServiceRequest.FromString(calls.otlp_export(wrapped(traffic(0, 9))))
    for log, trace_id in zip(export.resource_logs[0].scope_logs[0].log_records, ids, strict=True):
        log.trace_id = trace_id
    pairs = zip(ids, wrapped(traffic(0, 9)), strict=True)
    entries = [[[event_time(1_700_000_000), {"otlp": {"trace_id": each}}], record] for each, record in pairs]
    otlp, forward = start("otlp-grpc", config(DEDUPLICATE)), start("forward", config(DEDUPLICATE))
    with otlp.client() as client:
        assert client.call(export.SerializeToString()) == "OK"
    with forward.client() as client:
        client.write(packb(["app", entries, {"chunk": "id"}]))
        assert client.read() == {"ack": "id"}
    for relay in (otlp, forward):
        lines = recall("--dir", relay.server.folder / "retained", "--trace", ids[5].hex().upper())
        assert [line["record"]["attributes"]["n"] for line in lines] == [1005]


def test_held_records_that_come_back_from_the_state_folder_are_not_retained_again(start):
    relay = start("forward", config(RULES["aggregate"]) | {"state": {"dir": "state"}})
    assert relay.send(traffic())
    relay.server.kill()
    assert relay.server.start().stop() == 0
    assert [record["count"] for record in relay.sink.records] == [100] * 3
    assert recalled(relay.server) == traffic()


def fill(server):
    """No file of the server's can grow past 4 KiB, which is how a full disk looks to it."""
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    return lambda: resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def unmount(server):
    (folder := server.folder / "retained").rename(aside := server.folder / "aside")
    folder.symlink_to(server.folder / "nowhere")
    return lambda: (folder.unlink(), aside.rename(folder))


def noisy(records):
    return [record | {"noise": random.Random(record["n"]).randbytes(40).hex()} for record in records]


@pytest.mark.parametrize("fault", [fill, unmount])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_while_the_disk_fails_records_pass_and_then_retaining_resumes(start, protocol, fault):
    relay = start(protocol, config(DEDUPLICATE))
    server, records = relay.server, noisy(traffic(0, 1000))
    assert relay.send(records[:10])
    repair = fault(server)
    assert relay.send(records[10:300]) and relay.send(records[300:600])
    assert whole(records[10:600]) <= whole(relay.received())
    assert server.metric("retain_failing", place="dir") == 1 and server.metric("retain_failures_total")
    assert len(server.logged("cannot retain records")) == 1

    repair()
    eventually(lambda: not server.metric("retain_failing"))
    assert relay.send(records[600:])
    assert recalled(server) == records[3:10] + records[600:] and len(relay.received()) == 593


def test_a_counted_record_that_could_not_be_retained_weighs_nothing(start):
    relay = start("forward", config(RULES["deduplicate"]))
    assert relay.send([{"k": 1}] * 3)
    unmount(relay.server)
    assert relay.send([{"k": 1}] * 5) and relay.server.stop() == 0
    marks = [record["dedup"] for record in relay.received() if "dedup" in record]
    assert [mark["count"] for mark in marks] == [0] * 5 + [7] and len({mark["id"] for mark in marks}) == 1


def test_process_returns_the_records_that_could_not_be_retained(serve):
    server = serve(config(DEDUPLICATE))
    stub, records = stub_for(server), wrapped(traffic())
    assert len(kept(stub.Process(request(records[:10], tenant="t", chunk_id="1")))) == 3
    unmount(server)
    for _ in range(2):  # the second answer comes from memory
        response = stub.Process(request(records[10:], tenant="t", chunk_id="2"))
        assert kept(response) == records[10:] and response.counts.suppressed == 0


def test_records_that_cannot_be_packed_for_retaining_pass(start):
    """Only the Python kernel reads a protobuf group, and a segment cannot hold one."""
    relay = start("otlp-http", config(DEDUPLICATE), env={"SIDECAR_KERNEL": "python"})
    export = calls.ExportLogsServiceRequest.FromString(calls.otlp_export(wrapped(traffic(0, 9))))
    for log in export.resource_logs[0].scope_logs[0].log_records:
        log.MergeFromString(b"\xa3\x06\x08\x01\xa4\x06")
    with relay.client() as client:
        assert client.call(export.SerializeToString()) == 200
    assert whole(relay.received()) == whole(traffic(0, 9))
    assert relay.send(traffic(9, 12)) and recalled(relay.server) == traffic(9, 12)


def test_a_folder_that_is_deleted_is_made_again(start):
    relay = start("forward", config(DEDUPLICATE))
    assert relay.send(traffic(0, 100))
    shutil.rmtree(relay.server.folder / "retained")
    assert relay.send(traffic(100, 300))
    assert recalled(relay.server) == traffic(100, 300)


def test_a_server_starts_and_relays_with_a_folder_that_cannot_be_written(start):
    relay = start("forward", config(DEDUPLICATE, retain={"dir": "/proc/retained"}))
    assert relay.send(traffic()) and whole(relay.received()) == whole(traffic())
    assert "/proc/retained" in relay.server.logged("cannot retain records")[0]["cause"]


def test_replicas_move_segments_to_the_bucket_and_one_query_reads_them_all(start, s3):
    relays = [start("forward", config(DEDUPLICATE, retain={"url": f"{s3.url}/kept"})) for _ in range(2)]
    for relay, records in zip(relays, (traffic(0, 100), traffic(100, 200)), strict=True):
        assert relay.send(records) and relay.server.stop() == 0
        assert not list((relay.server.folder / "retained").rglob("*.*"))
    numbers = sorted(line["record"]["attributes"]["n"] for line in recall("--dir", f"{s3.url}/kept", "--tenant", "t"))
    assert numbers == [*range(1003, 1100), *range(1103, 1200)]


def test_after_a_kill_the_bucket_has_what_is_older_than_upload_every(start, s3):
    relay = start("forward", config(DEDUPLICATE, retain={"url": s3.url, "upload_every": "1s"}))
    assert relay.send(traffic(0, 100))
    eventually(lambda: list(s3.files.rglob("*.zst")))
    relay.server.kill()
    shutil.rmtree(relay.server.folder / "retained")
    done = sidecar("recall", "--dir", s3.url, "--count")
    assert done.stdout == b"97\n" and b"may not have reached the bucket yet" in done.stderr


def test_a_stop_says_what_it_could_not_upload(start, s3):
    s3.stop()
    relay = start("forward", config(DEDUPLICATE, retain={"url": s3.url}))
    assert relay.send(traffic()) and relay.server.stop() == 0
    assert "unreachable" in relay.server.logged("some retained records are not in the bucket")[0]["cause"]


def test_an_unreachable_bucket_loses_nothing_even_when_the_folder_fills(start, s3):
    s3.stop()
    relay = start("forward", config(DEDUPLICATE, retain={"url": s3.url, "max_size": "64KiB"}))
    server, records = relay.server, noisy(traffic(0, 4000))
    for at in range(0, 3000, 100):
        assert relay.send(records[at : at + 100])
    eventually(lambda: server.metric("retain_failing", place="bucket"))
    assert server.metric("retain_failures_total", place="dir") and len(relay.received()) > 1000
    done = sidecar("recall", "-c", server.path, "--count", cwd=server.folder)
    assert done.returncode == 1 and int(done.stdout) > 0 and b"s3://logs" in done.stderr

    s3.start()
    eventually(lambda: not server.metric("retain_failing"))
    before = len(relay.received())
    assert relay.send(records[3000:3100]) and len(relay.received()) == before
    back = [unwrapped(line["record"])["n"] for line in recall("-c", server.path, cwd=server.folder)]
    assert sorted(back + [each["n"] for each in relay.received()]) == list(range(1000, 4100))
    assert server.metric("retained_bytes", place="bucket") > 0


def test_metrics_give_the_bytes_held_and_the_oldest_record(start):
    relay = start("forward", config(DEDUPLICATE))
    assert relay.send(traffic())
    eventually(lambda: relay.server.metric("retained_oldest_timestamp_seconds"))
    (segment,) = (relay.server.folder / "retained").glob("*.journal")
    assert abs(relay.server.metric("retained_oldest_timestamp_seconds") - segment.stat().st_mtime) < 5
    assert segment.stat().st_size <= relay.server.metric("retained_bytes") <= segment.stat().st_size + 8192


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_send_gives_the_next_hop_the_records_as_they_first_arrived(start, protocol):
    relay = start(protocol, config(DEDUPLICATE))
    assert relay.send(traffic())
    done = sidecar("recall", "-c", relay.server.path, "--send", cwd=relay.server.folder)
    assert (done.returncode, done.stderr) == (0, b"Sent 297 records.\n")
    assert relay.received() == traffic(0, 3) + [record | {"dedup": {"count": 0}} for record in traffic(3)]
    done = sidecar("recall", "-c", relay.server.path, "--send", "--since", "2001-01-01", cwd=relay.server.folder)
    assert (done.returncode, done.stderr) == (0, b"Sent 0 records. Another 297 had been sent before.\n")
    if protocol.startswith("otlp"):
        times = {log.time_unix_nano for _, body in relay.sink.calls for *_, log in calls.otlp_logs(body)}
        assert times == {1_700_000_000 * 10**9}


def test_send_keeps_each_records_time_and_tag(start):
    relay = start("forward", config(DEDUPLICATE))
    with ForwardClient(relay.server.port("forward")) as client:
        for step in range(4):
            assert client.send(wrapped([{"k": 1, "n": step}]), tag=f"app.{step % 2}", seconds=1_700_000_000 + step)
    assert sidecar("recall", "-c", relay.server.path, "--send", cwd=relay.server.folder).returncode == 0
    frames = [(tag, unpack_all(each) if isinstance(each, bytes) else each) for tag, each, *_ in relay.sink.frames]
    got = [(r["attributes"]["n"], tag, int.from_bytes(t.data[:4])) for tag, entries in frames for t, r in entries]
    assert sorted(got) == [(step, f"app.{step % 2}", 1_700_000_000 + step) for step in range(4)]


def test_send_goes_on_from_where_a_failure_stopped_it(start):
    relay = start("forward", config(DEDUPLICATE))
    for at in range(0, 3000, 100):
        assert relay.send([{"k": 0, "n": n, "pad": "x" * 5000} for n in range(at, at + 100)])
    arguments = "recall", "-c", relay.server.path, "--send", "--since", "2020-01-01", "--tenant", "t"
    relay.sink.policy = lambda *_: "ack" if len(relay.sink.entries) < 2000 else "close"
    done = sidecar(*arguments, cwd=relay.server.folder)
    assert done.returncode == 1 and b"Run the same command again" in done.stderr

    relay.sink.release()
    done = sidecar("recall", "--tenant", "t", *arguments[1:-2], cwd=relay.server.folder)  # in another order
    assert done.returncode == 0 and b"had been sent before" in done.stderr
    copies = collections.Counter(record["n"] for record in relay.received())
    assert sorted(copies) == list(range(3000)) and {copies[n] for n in range(500)} == {1}


def test_send_sends_equal_records_as_often_as_they_were_dropped(start):
    relay = start("forward", config(DEDUPLICATE))
    with ForwardClient(relay.server.port("forward")) as client:
        for more in (3, 2):
            assert client.send(wrapped([{"k": 1}] * more), seconds=1_700_000_000)
            done = sidecar("recall", "-c", relay.server.path, "--send", cwd=relay.server.folder)
            assert done.stderr.startswith(b"Sent 2 records.")
    assert len(relay.received()) == 5


def test_one_record_that_the_next_hop_refuses_does_not_keep_the_others_out(start):
    relay = start("otlp-http", config(DEDUPLICATE))
    assert relay.send(traffic(0, 40))
    relay.decide(lambda records: 400 if any(record["n"] == 1020 for record in records) else "ack")
    done = sidecar("recall", "-c", relay.server.path, "--send", cwd=relay.server.folder)
    assert done.returncode == 1 and b"refused 1 records" in done.stderr
    assert sorted(record["n"] for record in relay.received()) == [n for n in range(1000, 1040) if n != 1020]


def test_a_refused_record_is_not_noted_as_sent(start):
    relay = start("otlp-http", config(DEDUPLICATE))
    with relay.client() as client:
        for step in range(4):
            export = calls.otlp_export(wrapped([{"k": 1, "n": step}]), seconds=1_700_000_000 + step)
            assert client.call(export) == 200
    arguments = "recall", "-c", relay.server.path, "--send"
    relay.decide(lambda records: 400 if any(record["n"] == 2 for record in records) else "ack")
    assert sidecar(*arguments, cwd=relay.server.folder).returncode == 1
    relay.decide(lambda records: "ack")
    assert sidecar(*arguments, cwd=relay.server.folder).stderr == b"Sent 1 records. Another 2 had been sent before.\n"
    assert sorted(record["n"] for record in relay.received()) == [0, 1, 2, 3]
