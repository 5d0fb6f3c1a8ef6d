"""Draws docs/top.svg from a real server that is fed made-up logs: `python -m tests.deploy.top_picture`."""

import io
import random
import re
import tempfile
import time
from pathlib import Path

from rich.console import Console

from sidecar.cli.admin import Admin
from sidecar.cli.fleet_status import read_fleet
from sidecar.cli.top_view import View
from sidecar.options.values import Address
from tests.deploy.charts import ROOT
from tests.support.forward import ForwardClient
from tests.support.server import Server

CONDENSE = {"type": "condense"}
PROBES = {"type": "aggregate", "name": "probes", "fields": ["log"], "keep": ["log"], "count_field": "count"}
TENANTS = {
    "shop": {"match": ["shop-*"], "max_size": "16MiB", "rules": [CONDENSE]},
    "search": {
        "max_size": "8MiB",
        "rules": [PROBES | {"window": "60s", "when": {"field": "log", "matches": "/healthz|/readyz"}}, CONDENSE],
    },
    "billing": {"max_size": "4MiB", "rules": [CONDENSE | {"dry_run": True}]},
}


def made_up(chance):
    shop, number = chance.choice(["shop-eu", "shop-us"]), chance.randrange(10**6)
    weighted = [
        (30, {"team": "shop-eu", "error": 504, "log": f"payment provider timed out after {number % 900 + 3000} ms"}),
        (9, {"team": "shop-us", "error": 503, "log": f"stock service unavailable, attempt {number % 5 + 1}"}),
        (14, {"team": shop, "log": f"order {number} placed"}),
        (13, {"team": "search", "log": "GET /healthz 200"}),
        (4, {"team": "search", "log": "GET /readyz 200"}),
        (20, {"team": "search", "log": f"cache miss for query {number % 40_000}"}),
        (10, {"team": "billing", "log": f"invoice {number % 5000} is overdue"}),
    ]
    return chance.choices([record for _, record in weighted], [weight for weight, _ in weighted])[0]


def main():
    chance, view = random.Random(1), View()
    config = {"listen": {"forward": {"to": "stdout"}}, "tenant_from": "team", "tenants": TENANTS}
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), config).start()
        try:
            with ForwardClient(server.port("forward")) as client:
                for _ in range(20):
                    assert client.send([made_up(chance) for _ in range(10_000)], seconds=int(time.time()))
                    time.sleep(0.5)
                    view.update(*read_fleet(Admin(Address.parse(server.address("admin")), None, None, None)))
        finally:
            server.kill()
    console = Console(file=io.StringIO(), record=True, width=112)
    console.print(view)
    picture = re.sub(
        r"(?s)\s*@font-face \{.*?\}|\s*<!--.*?-->", "", console.export_svg(title="sidecar top", clear=False)
    )
    (ROOT / "docs/top.svg").write_text(re.sub(r"(?m) +$", "", picture))
    print(console.export_text())


if __name__ == "__main__":
    main()
