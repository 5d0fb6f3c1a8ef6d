"""`recall` gives the same answers before and after compaction."""

import json
import random
import sys

import pytest

from sidecar.chunk import pack
from sidecar.config.options import Retain
from sidecar.offline.recall.order import in_order
from sidecar.offline.recall.query import parse_query
from sidecar.offline.recall.search import Search
from sidecar.offline.recall.sources import Sources
from sidecar.state.retained.maintenance import Maintenance
from sidecar.state.retained.places import Folder
from sidecar.state.retained.segments import HOUR_NS
from tests.support.compact import NOON_NS, batch_of, run_compact, upload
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


def test_without_pyarrow_it_returns_the_rest_and_says_what_is_left_out(tmp_path, monkeypatch):
    upload(place := Folder(tmp_path), batch_of(RECORDS))
    run_compact(place)
    upload(place, batch_of([{"log": "later"}]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    search = Search(Sources([place], (problems := []).append), parse_query(), problems.append)
    assert sum(found.mask.count(1) for found in search.found(lambda _: None)) == 1
    assert len(problems) == 1 and "compacted hours" in problems[0] and "[archive]" in problems[0]


def test_max_size_counts_parquet_and_the_largest_tenant_loses_its_oldest_file(tmp_path):
    place, noise = Folder(tmp_path), random.Random(1)
    for hour in range(4):
        at_ns = NOON_NS + hour * HOUR_NS
        flood = batch_of([{"log": noise.randbytes(50_000).hex()}], "flood", at_ns)
        upload(place, flood, batch_of([{"log": "quiet"}], "shop", at_ns), at_ns=at_ns)
    run_compact(place)
    before = [each.key for each in place.objects() if each.key.endswith(".parquet")]
    max_size = sum(each.size for each in place.objects()) * 3 // 4
    (server := Maintenance(place, None, Retain(dir=".", max_size=max_size))).run_once()
    after = [each for each in place.objects() if each.key.endswith(".parquet")]
    assert [each.key for each in after] == before[2:]
    assert sum(each.size for each in after) <= server.used_bytes <= max_size
    search = Search(Sources([place], pytest.fail), parse_query(), pytest.fail)
    assert sum(found.mask.count(1) for found in search.found(lambda _: None)) == 6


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
