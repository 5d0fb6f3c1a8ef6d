"""`recall` gives the same answers before and after compaction."""

import json

import pytest

from sidecar.chunk import pack
from sidecar.offline.recall.order import in_order
from sidecar.offline.recall.query import parse_query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.sources import Sources
from sidecar.state.retained.places import Folder
from tests.support.compact import batch_of, run_compact, upload
from tests.support.relays import DEDUPLICATE, PROTOCOLS, Relay
from tests.support.server import sidecar

RECORDS = [
    {"log": "took 502 ms", "status": 200, "ms": 502},
    {"log": "bad gateway", "status": 502, "ok": False},
    {"log": "bad gateway", "status": "502", "trace_id": "abc"},
    {"log": 'say "é"\tC:\\tmp', "status": 502.0, "http": {"path": "/a.b?c=[1]"}},
    {"log": "", "status": None, "note": 'say "é"\tC:\\tmp', "blob": b"\xff"},
    {"message": "x", "note": 'say "é"\tC:\\tmp', "ms": 1e21},
]
FOUND_BY = {
    "status=502": [1, 2, 3],
    'status="502"': [2],
    "status!=502": [0, 4, 5],
    "status=null": [4],
    "ms>=502": [0, 5],
    "ms=1e21": [5],
    "ok=false": [1],
    "log=bad gateway": [1, 2],
    "log=": [4],
    "log~^bad": [1, 2],
    'log=say "é"\tC:\\tmp': [3],
    'note=say "é"\tC:\\tmp': [4, 5],
    "http.path=/a.b?c=[1]": [3],
    "trace_id=abc": [2],
    "message": [5],
}


def test_where_finds_the_same_records(tmp_path):
    def found(where):
        search = Search(Sources([place], pytest.fail), parse_query(where=[where]), pytest.fail)
        return [json.loads(row.lines[0])["record"]["n"] for row in in_order(search.found(lambda _: None))]

    upload(place := Folder(tmp_path), batch_of([record | {"n": n} for n, record in enumerate(RECORDS)]))
    assert {where: found(where) for where in FOUND_BY} == FOUND_BY
    assert run_compact(place)[1] == [] and not list(tmp_path.rglob("*.zst"))
    assert {where: found(where) for where in FOUND_BY} == FOUND_BY


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_was_sent_before_compaction_is_not_sent_again(tmp_path, protocol):
    config = {"retain": {"dir": "retained"}, "tenants": {"default": {"rules": [DEDUPLICATE]}}}
    relay = Relay(tmp_path, protocol, config).start()
    try:
        assert relay.send([{"k": 1, "n": n, "log": "a", "ratio": 0.5} for n in range(5)]) and relay.server.stop() == 0
        place = Folder(relay.server.folder / "retained")
        # Fluent Bit writes a long header for a map of any size.
        upload(place, batch_of([b"\xdf\0\0\0\1" + pack("log") + pack("b")]))
        arguments = "recall", "-c", relay.server.path, "--send"
        assert sidecar(*arguments, cwd=relay.server.folder).stderr == b"Sent 5 records.\n"
        assert sidecar("compact", "--all", "--dir", place.root).returncode == 0 and not list(place.root.rglob("*.zst"))
        done = sidecar(*arguments, cwd=relay.server.folder)
        assert done.stderr == b"Sent 0 records. Another 5 had been sent before.\n"
    finally:
        relay.stop()
