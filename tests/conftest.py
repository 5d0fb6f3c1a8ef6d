import gc
import itertools
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support import forks
from tests.support.forward import ForwardSink
from tests.support.relays import Relay
from tests.support.s3 import S3
from tests.support.server import Server
from tests.support.shippers import Pipeline

# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests start the command thousands of times, and each start would compile all of it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# No test may use a developer's own AWS account, or ask a cloud's metadata service for credentials.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)


def pytest_collection_finish():
    gc.freeze()  # the tests and their cases live for ever, and each collection would walk them


@pytest.fixture(autouse=True, scope="session")
def _shared_state_home(tmp_path_factory):
    """No server may make its default state folder in a developer's home, even one that a wider fixture starts."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state-home"))
    return tmp_path_factory.mktemp("state-homes")


@pytest.fixture(autouse=True)
def _own_state_home(_shared_state_home):
    """Servers of different tests may listen on the same address, and must not find each other's state."""
    with mock.patch.dict(os.environ, XDG_STATE_HOME=tempfile.mkdtemp(dir=_shared_state_home)):
        yield


@pytest.fixture(autouse=True, scope="session")
def _forks():
    forks.enable()
    yield
    forks.stop()


@pytest.fixture(autouse=True)
def _fresh(request, monkeypatch):
    if request.node.get_closest_marker("fresh"):
        monkeypatch.setattr(forks, "usual", None)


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
def s3(tmp_path, monkeypatch):
    """An S3-compatible server with an empty bucket. The AWS_ variables point at it."""
    server = S3(tmp_path / "s3").start()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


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
