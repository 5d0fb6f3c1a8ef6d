import itertools
import signal

import pytest

from tests.support.forward import ForwardSink
from tests.support.server import Server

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
