"""The five promises hold whatever the order of events, and the simulation notices when they do not.

`SIMULATION_SEEDS=1000` runs more seeds, and `SIMULATION_SEEDS=41:42` runs the one that failed.
"""

import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from sidecar.chunk import Chunk, pack, unpack
from sidecar.delivery.send_queue import SendQueue
from sidecar.engine import budgets, sequence
from sidecar.engine.budgets import Budgets
from sidecar.engine.held import HeldCopies
from sidecar.engine.sharing import UnpublishedKeys
from sidecar.engine.stage import Stage
from sidecar.kernel.types import EDITED
from sidecar.state.store import Store
from tests.simulation.promises import Broken
from tests.simulation.world import World

SEEDS = range(*map(int, os.environ.get("SIMULATION_SEEDS", "100").split(":")))
EVENTS = {
    "acknowledgement lost", "answer lost", "answer never confirmed", "clean stop", "commit failed", "confirmation lost",
    "crash", "dead letters sent again", "eviction", "frame lost", "next hop's acknowledgement lost", "restored",
    "rules reordered", "sender gone", "shared hit", "shared store down", "spooled", "call abandoned",
    "batch overdue", "batch shared", "refused records named",
}  # fmt: skip


def simulate(seeds):
    events = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            world = World(seed, Path(folder))
            try:
                world.run(steps=600)
            except Exception as error:
                error.add_note(f"SIMULATION_SEEDS={seed}:{seed + 1}")
                raise
        events += world.events
    return events


@pytest.mark.timeout(0)
def test_the_promises_hold():
    events = simulate(SEEDS)
    print(dict(events))
    assert set(events) == EVENTS or len(SEEDS) < 30


def _delete_at_once(copies, _when_safe, delete_released=HeldCopies.delete_released):
    delete_released(copies, lambda delete: delete())


def _encode_again(queue, pipeline, chunk, write=SendQueue.write):
    records = [r._replace(body=pack(unpack(r.body)), flags=r.flags | EDITED) for r in chunk.records()]
    write(queue, pipeline, Chunk(records))


FAULTS = {
    "acknowledging early": (
        sequence,
        "Waiter",
        lambda _, done, real=sequence.Waiter: real([], done),
        "nothing is lost",
    ),
    "not waiting for a commit": (Store, "then", lambda _, done: done(), "nothing is lost"),
    "deleting held records early": (HeldCopies, "delete_released", _delete_at_once, "nothing is lost"),
    "sharing keys early": (UnpublishedKeys, "add", lambda keys, new, *_: keys._publish(*new), "nothing is lost"),
    "ignoring the budget": (Budgets, "enforce", lambda *_: None, "memory is bounded"),
    "evicting from everyone": (budgets, "fair_share", lambda *_: 0, "tenants are isolated"),
    "encoding records again": (SendQueue, "write", _encode_again, "records are unchanged"),
    "not counting releases": (Stage, "released", lambda s, c: Chunk() if s.options.dry_run else c, "accounted for"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_it_catches(fault, monkeypatch):
    *patch, promise = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(Broken, match=promise):
        simulate(range(200))
