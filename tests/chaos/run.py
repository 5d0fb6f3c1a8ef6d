"""One chaos run: senders retry until they are acknowledged, while the server is killed and its next hop fails."""

import contextlib
import random
import threading
import time
from typing import NamedTuple

from tests.chaos.peers import FAILURES, PEERS, Process
from tests.chaos.traffic import CHUNK_RECORDS, RULES
from tests.support.server import Server, sidecar

_SENDERS = 3
_STUCK_SECONDS = 120


class Result(NamedTuple):
    kills: int
    failures: int
    records: int
    keys: int
    lost: int
    duplicates: int
    dead_letters: int


class _Senders:
    def __init__(self, sends):
        self.begun = self.acknowledged = 0
        self._lock, self._ending, self._abandoned = threading.Lock(), False, False
        self._threads = [threading.Thread(target=self._send_all, args=[send], daemon=True) for send in sends]
        for thread in self._threads:
            thread.start()

    def _send_all(self, send):
        while not self._ending:
            with self._lock:
                chunk, self.begun = self.begun, self.begun + 1
            while not send(chunk):
                if self._abandoned:
                    return
                time.sleep(0.1)
            with self._lock:
                self.acknowledged += 1

    def ended(self):
        """Begin no more chunks. True once all that were begun are acknowledged."""
        self._ending = True
        return not any(thread.is_alive() for thread in self._threads)

    def abandon(self):
        self._ending = self._abandoned = True


def run(protocol, folder, kills, records, seed=0, keep_state=True):
    """Each round fails the next hop once, then kills the server under load. Without `keep_state` keys must be lost."""
    rng, peers = random.Random(seed), PEERS[protocol]()
    config = {
        "listen": {peers.listener: peers.options},
        "retry_window": Process.RETRY_WINDOW_SECONDS,
        "tenants": {"default": {"rules": RULES}},
    }
    server = Server(folder, config | ({"state": {"dir": "state"}} if keep_state else {}))

    def wait(condition):
        deadline = time.monotonic() + _STUCK_SECONDS
        while not condition():
            assert time.monotonic() < deadline and server.process.poll() is None, server.stderr
            peers.tend()
            time.sleep(0.005)

    with contextlib.ExitStack() as stack:
        stack.callback(peers.close)
        stack.callback(server.kill)
        server.start()
        senders = _Senders([peers.sender(server) for _ in range(_SENDERS)])
        stack.callback(senders.abandon)
        for killed in range(kills):
            share = max((records / CHUNK_RECORDS - senders.acknowledged) / (kills - killed), 2)
            for failure in (None, rng.choice(FAILURES)):
                peers.failure, goal = failure, senders.acknowledged + share * rng.uniform(0.1, 0.9)
                wait(lambda goal=goal: senders.acknowledged >= goal and not peers.failure)
            time.sleep(rng.uniform(0, 0.03))
            server.kill()
            peers.tend()
            _check_and_clear_log(server)
            if keep_state and "to" in peers.options:
                peers.options["to"]["spool_after"] = rng.choice([None, "20ms"])
                server.write_config()
            server.start()
        wait(lambda: senders.acknowledged * CHUNK_RECORDS >= records)
        wait(senders.ended)
        assert senders.acknowledged == senders.begun, "a sender died"
        dead_letters = int(server.metric("dead_letters"))
        if dead_letters:
            sidecar("dead-letters", "resend", "--all", "--dir", folder / "state")
        wait(lambda: _emptied(server, peers))
        assert server.stop() == 0
        _check_and_clear_log(server)
    arrivals, lost = peers.arrivals, peers.arrivals.missing(senders.begun)
    sent, duplicates = senders.begun * CHUNK_RECORDS, arrivals.copies - arrivals.keys
    return Result(kills, peers.failures, sent, arrivals.keys + lost, lost, duplicates, dead_letters)


def _emptied(server, peers):
    peers.finish(server)
    return not any(map(server.metric, ["rule_held_records", "tenant_queued_bytes", "store_bytes"]))


def _check_and_clear_log(server):
    assert "Traceback" not in server.stderr and '"exception"' not in server.stderr, server.stderr
    (server.folder / "stderr").unlink()
