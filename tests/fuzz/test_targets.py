"""The fuzz targets still work. This needs no fuzzer."""

import random

import pytest

from tests.fuzz.targets import TARGETS, feed, seeds


@pytest.mark.parametrize("target", TARGETS)
def test_seeds_and_their_mutations_are_accepted_or_refused_cleanly(target):
    rng, verdicts = random.Random(0), set()
    for seed in seeds(target):
        verdicts.add(feed(target, seed))
        for _ in range(20):
            at = rng.randrange(1, len(seed))
            verdicts.add(feed(target, seed[:at] + rng.randbytes(1) + seed[at + rng.choice([0, 1, len(seed)]) :]))
    assert verdicts == ({True} if target == "text" else {True, False})  # any bytes are text
