import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.forward import ForwardSink
from tests.support.relays import Relay
from tests.support.server import Server
from tests.support.shippers import Pipeline

# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def serve(tmp_path):
    """Starts servers. None may log a traceback or a fault of its own."""
    servers, numbers = [], itertools.count()

    def start(config, env=None):
        servers.append(Server(tmp_path / f"server{next(numbers)}", config, env))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()
    for server in servers:
        assert "Traceback" not in server.stderr and '"exception"' not in server.stderr, server.stderr


@pytest.fixture
def sink():
    """A Forward next hop."""
    started = ForwardSink().start()
    yield started
    started.stop()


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
