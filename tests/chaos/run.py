"""One chaos run: senders retry until they are acknowledged, while the server is killed and its next hop fails."""

import contextlib
import random
import threading
import time
from types import SimpleNamespace

from tests.chaos.compactor import Compactor
from tests.chaos.peers import FAILURES, PEERS, Process
from tests.chaos.retained import Records
from tests.chaos.traffic import Keys
from tests.support.server import Server, sidecar

_SENDERS = 3
_STUCK_SECONDS = 120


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


def run(protocol, folder, kills, records, seed=0, keep_state=True, retain=False):
    """Each round fails the next hop once, then kills the server under load. Without `keep_state` keys must be lost."""
    traffic = Records() if retain else Keys()
    rng, peers = random.Random(seed), PEERS[protocol](traffic)
    config = {
        "listen": {peers.listener: peers.options},
        "retry_window": Process.RETRY_WINDOW_SECONDS,
        "tenants": {"default": {"rules": list(traffic.rules)}},
    } | ({"retain": {"dir": "retained"}} if retain else {})
    state = {"state": {"dir": "state"}} if keep_state else {"state": False, "accept_loss": True}
    server = Server(folder, config | state)
    compactor = Compactor(folder, seed) if retain else None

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
        if compactor:
            compactor.start()
            stack.callback(compactor.stop)
        for killed in range(kills):
            share = max((records / traffic.chunk_records - senders.acknowledged) / (kills - killed), 2)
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
        wait(lambda: senders.acknowledged * traffic.chunk_records >= records)
        wait(senders.ended)
        assert senders.acknowledged == senders.begun, "a sender died"
        dead_letters = int(server.metric("dead_letters"))
        if dead_letters:
            sidecar("dead-letters", "resend", "--all", "--dir", folder / "state")
        wait(lambda: _emptied(server, peers))
        assert server.stop() == 0
        _check_and_clear_log(server)
    sent, figures = senders.begun * traffic.chunk_records, compactor.figures() if compactor else {}
    figures |= traffic.figures(senders.begun, folder)
    return SimpleNamespace(kills=kills, failures=peers.failures, records=sent, **figures, dead_letters=dead_letters)


def faults(result):
    """The figures of a run that should be 0, and are not."""
    names = ["lost", "altered", "compacted_twice", "recalled_twice"]
    return {name: value for name, value in vars(result).items() if name in names and value}


def _emptied(server, peers):
    peers.finish(server)
    return not any(map(server.metric, ["rule_held_records", "tenant_queued_bytes", "store_bytes"]))


def _check_and_clear_log(server):
    assert "Traceback" not in server.stderr and '"exception"' not in server.stderr, server.stderr
    (server.folder / "stderr").unlink()
