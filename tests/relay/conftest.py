import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.relays import Relay
from tests.support.shippers import Pipeline


@pytest.fixture
def background():
    """Runs a call that waits, and returns its future."""
    pool = ThreadPoolExecutor(80)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def start(tmp_path):
    """Starts relays."""
    relays, numbers = [], itertools.count()

    def start(protocol, config=None, **options):
        relays.append(Relay(tmp_path / f"relay{next(numbers)}", protocol, config, **options))
        return relays[-1].start()

    yield start
    for relay in relays:
        relay.stop()


@pytest.fixture
def pipeline(tmp_path):
    made = Pipeline(tmp_path)
    yield made
    made.stop()
