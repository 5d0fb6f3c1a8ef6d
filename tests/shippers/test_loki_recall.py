"""`recall --send` into real Loki, on its default limits."""

import time

import pytest

from tests.support.forward import ForwardClient
from tests.support.loki import Loki
from tests.support.server import sidecar


@pytest.fixture
def loki(tmp_path):
    started = Loki(tmp_path / "loki").start()
    yield started
    started.stop()


def test_it_stores_recent_records_with_no_weight_and_refuses_old_ones(loki, serve):
    rule = {"type": "deduplicate", "fields": ["log"], "clock": "arrival"}
    server = serve(
        {
            "listen": {"forward": {"to": loki.to}},
            "retain": {"dir": "retained"},
            "tenants": {"default": {"rules": [rule]}},
        }
    )
    record = {"log": "a", "kubernetes": {"namespace_name": "shop", "pod_name": "cart-0", "container_name": "cart"}}
    with ForwardClient(server.port("forward")) as client:
        for minutes in (1, 10, 150, 30 * 24 * 60):
            assert client.send([record], seconds=int(time.time()) - 60 * minutes, chunk=str(minutes))

    def send(*times):
        done = sidecar("recall", "-c", server.path, "--send", *times, cwd=server.folder)
        return done.returncode, done.stderr

    assert send("--since", "30m") == (0, b"Sent 1 records.\n")
    assert len(loki.query('{k8s_namespace_name="shop"} | dedup_count = "0"')) == 1
    for times in (("--since", "3h"), ("--until", "7d")):  # an hour behind its stream, and older than a week
        code, said = send(*times)
        assert code == 1 and b"refused 1 records" in said and b"as too old" in said
    assert loki.lines("shop") == ["a", "a"]
