import copy
import itertools
from datetime import UTC, datetime, timedelta

import pytest

from sidecar.client import Client
from tests.support.forward import ForwardSink
from tests.support.server import Server
from tests.support.web import RULES, Web, asking, drop, guarded

NINE = datetime(2026, 3, 2, 9, tzinfo=UTC)
TRACE = ["Traceback (most recent call last):", '  File "pay.py", line 7, in charge', "KeyError: 'card'"]


def check_log(program):
    assert "Traceback" not in program.stderr and '"exception"' not in program.stderr, program.stderr


@pytest.fixture
def web(tmp_path):
    """Starts `sidecar web`."""
    started, numbers = [], itertools.count()

    def start(config, *arguments, env=None):
        started.append(Web(tmp_path / f"web{next(numbers)}", copy.deepcopy(config), *arguments, env=env))
        return started[-1].start()

    yield start
    for each in started:
        each.kill()
    for each in started:
        check_log(each)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`sidecar web` in front of a live server, which has dropped records of three tenants and has no bucket."""
    folder, sink = tmp_path_factory.mktemp("site"), ForwardSink().start()
    config = guarded(web={"price": 2_000_000})
    config["listen"]["forward"] = {"to": {"address": sink.address}}
    config["tenants"]["shop"]["rules"] = [RULES[0] | {"summary": True}]  # so that it has top patterns
    config["tenants"]["python"] = {"rules": [{"type": "condense", "errors": "count"}]}
    server = Server(folder / "server", config)
    site = Web(folder / "web", copy.deepcopy(config), *asking(server))
    site.server, site.sink = server, sink
    try:
        server.start()
        orders = [
            {"log": f"order {1000 + n} paid", "http": {"status": 500 if n % 40 == 0 else 200}} for n in range(120)
        ]
        drop(server, "shop", reversed([(NINE + timedelta(seconds=n), each) for n, each in enumerate(orders)]))
        drop(server, "shop-eu", [(NINE, {"log": "Bestellung 7 bezahlt"})])
        drop(server, "bank", [(NINE, {"log": "transfer 4242 of the vault"})])
        with Client(server.address("grpc"), tenant="python") as client:
            list(client.process((NINE, {"log": line}) for line in TRACE * 2))
            list(client.flush())
        yield site.start()
    finally:
        site.kill()
        server.kill()
        sink.stop()
    check_log(site)
    check_log(server)
