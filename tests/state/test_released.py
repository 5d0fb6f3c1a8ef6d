"""What commit 6097019, which is released, stored. Its folders and hashes must never be made again.

`released/killed.tar.gz` is the state folder of that commit's server after SIGKILL, with its write-ahead log, and
`released/stopped.tar.gz` is one after SIGTERM. Both ran on `configuration`, with next hops that acknowledged nothing.
`released/condensed.tar.gz` is from commit f0c6059, after SIGKILL, with seven repeats that `condense` had yet to report.
"""

import tarfile
from pathlib import Path

import pytest

from sidecar.config.convert import convert
from sidecar.rules import AnyRule
from sidecar.v1 import processor_pb2 as pb
from tests.support.calls import CallClient
from tests.support.forward import ForwardClient
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.relays import sink_for, unwrapped, wrapped
from tests.support.server import sidecar
from tests.support.state import keyed, query

PROTOCOLS = {"forward": "forward", "otlp": "otlp-grpc", "vector": "vector"}  # by listener
BY_KEY = {"type": "deduplicate", "fields": ["attributes.k"]}
RULES = {
    "plain": [BY_KEY],
    "batch": [{"type": "aggregate", "value": "attributes.k", "target": "attributes.ks", "window": "1h"}],
    "tick": [BY_KEY | {"interval": "1h", "count_field": "attributes.n"}],
}


def configuration(sinks, folder, max_size):
    to = {"spool_after": "10ms", "max_size": max_size}
    return {
        "listen": {"grpc": {}} | {listener: {"to": sink.to | to} for listener, sink in sinks.items()},
        "state": {"dir": str(folder)},
        "tenant_from": "attributes.ns",
        "tenants": {tenant: {"rules": rules} for tenant, rules in RULES.items()},
    }


def send(server, listener, records, tenant):
    forward = listener == "forward"
    with (
        ForwardClient(server.port(listener)) if forward else CallClient(PROTOCOLS[listener], server.address(listener))
    ) as client:
        return client.send(wrapped(records, tenant))


@pytest.fixture
def sinks():
    started = {listener: sink_for(protocol).start() for listener, protocol in PROTOCOLS.items()}
    yield started
    for sink in started.values():
        sink.stop()


def unpack(name, folder):
    folder.mkdir(parents=True)
    with tarfile.open(Path(__file__).with_name("released") / f"{name}.tar.gz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def received(sink):
    return sorted(map(unwrapped, sink.records), key=lambda record: (record.get("ns", ""), record.get("k", "")))


def test_the_folder_of_a_killed_server_is_delivered_whole(serve, sinks, tmp_path):
    folder = unpack("killed", tmp_path / "server0" / "state")
    server = serve(configuration(sinks, folder, "1MB"))
    assert server.metric("dead_letters") == 3
    assert sidecar("dead-letters", "resend", "--all", "--dir", folder).returncode == 0
    for listener in sinks:  # these join what the rules were given back
        assert send(server, listener, keyed("c"), "batch") and send(server, listener, keyed("held"), "tick")
    eventually(lambda: all(len(sink.records) >= 3 for sink in sinks.values()))
    assert server.stop() == 0
    for sink in sinks.values():
        assert received(sink) == [
            {"ks": ["a", "b", "c"]},
            *({"ns": "plain", "k": key} for key in ("dead" * 300, "spooled 1", "spooled 2")),
            {"ns": "tick", "k": "held", "n": 2},
        ]
    assert not query(server, "SELECT kind FROM items WHERE records")


def test_the_folder_of_a_stopped_server_keeps_its_output_its_keys_and_its_ids(serve, sinks, tmp_path):
    server = serve(configuration(sinks, unpack("stopped", tmp_path / "state"), "1MB"))
    for listener, sink in sinks.items():
        assert send(server, listener, keyed("spooled 1", "new"), "plain")
        eventually(lambda sink=sink: len(sink.records) >= 5)
        assert received(sink) == [
            {"ks": ["a", "b"]},
            *({"ns": "plain", "k": key} for key in ("new", "spooled 1", "spooled 2")),
            {"ns": "tick", "k": "held", "n": 1},
        ]
    stub, answered = stub_for(server), wrapped(keyed("answered"), "plain")
    assert kept(stub.Process(request(answered, chunk_id="2"))) == []
    assert kept(stub.Process(request(answered, chunk_id="1"))) == answered  # a retry, not a repeat
    uncollected = released(stub.Flush(pb.FlushRequest(tenant="batch")))
    assert uncollected == [("batch", "", {"attributes": {"ks": ["uncollected"]}})]
    eventually(lambda: server.metric("store_bytes") == 0)


def test_the_open_counts_of_an_older_condense_are_sent(serve, sink, tmp_path):
    config = {
        "listen": {"forward": {"to": sink.to}},
        "state": {"dir": str(unpack("condensed", tmp_path / "state"))},
        "tenants": {"default": {"rules": [{"type": "condense", "window": "1h", "max_window": "1h"}]}},
    }
    server = serve(config)
    eventually(lambda: sink.records)
    assert server.stop() == 0
    assert sum(record.get("dedup", {"count": 1})["count"] for record in sink.records) == 7
    assert not any(word in server.stderr.lower() for word in ("warn", "error"))


def test_a_held_row_that_names_only_its_rule_skips_the_rules_before_that_one(serve, sinks, tmp_path):
    config = configuration(sinks, unpack("killed", tmp_path / "state"), "1MB")
    config["tenants"]["batch"]["rules"] = [{"type": "deduplicate", "fields": ["attributes.ns"]}, *RULES["batch"]]
    assert serve(config).stop() == 0
    assert all({"ks": ["a", "b"]} in received(sink) for sink in sinks.values())


IDENTITIES = {
    "631a2626ae737184": {"type": "deduplicate"},
    "dd825fd3586e9574": {"type": "deduplicate", "fields": ["log", "kubernetes.pod"], "window": "60s", "shared": True},
    "655086654b584ebc": {
        "type": "deduplicate",
        "ignore": ["time"],
        "normalize": ["numbers", {"pattern": "id=\\d+"}],
        "limit": 3,
        "timeout": "1h30m",
    },
    "df05b7d94e346343": {
        "type": "deduplicate",
        "interval": "10s",
        "count_field": "n",
        "first_field": "first",
        "max_size": "16MiB",
    },
    "3cfb1c400280a89a": {
        "type": "deduplicate",
        "summary": True,
        "missing": "null",
        "distance": 5,
        "clock": "arrival",
        "dry_run": True,
    },
    "c9ea36c41ae4bf3a": {"type": "aggregate", "value": "k", "target": "ks"},
    "caf4126475ae0db9": {
        "type": "aggregate",
        "fields": ["host"],
        "value": "log",
        "target": "log",
        "separator": "\n",
        "max_size": "10KB",
    },
    "bbffbf6639273d75": {
        "type": "aggregate",
        "fields": ["id"],
        "merge": {"bytes": "sum"},
        "timeout": "500ms",
        "max_groups": 10,
    },
    "71ed4d991d4e3336": {"type": "fingerprint"},
    "6b631c48e9025402": {
        "type": "fingerprint",
        "fields": ["a", "b[0]"],
        "target": "id",
        "method": "md5",
        "key": "secret",
        "concatenate": True,
    },
    "87e99525e2ff5bd0": {"type": "copy", "from": "a.b", "to": "c"},
    "d7394113e37f3832": {
        "type": "copy",
        "from": "a",
        "to": "é",
        "when": {"any": [{"field": "n", "equals": 1.5}, {"field": "s", "matches": "^x"}]},
    },
    "ee232267dcef035e": {"type": "remove", "fields": ["password"]},
    "b1c62afa74e736e5": {"type": "remove", "fields": ["a", "b.c"], "unless": {"field": "level", "in": ["error", None]}},
}


@pytest.mark.parametrize(("identity", "rule"), IDENTITIES.items())
def test_a_rule_keeps_the_identity_by_which_its_stored_and_shared_state_is_found(identity, rule):
    assert convert(rule, AnyRule).identity == convert(rule | {"name": "renamed"}, AnyRule).identity == identity
