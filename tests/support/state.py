"""What the tests of the state folder have in common."""

import contextlib
import sqlite3

from tests.support.forward import ForwardClient

DEDUPLICATE = {"type": "deduplicate", "fields": ["k"]}
COLLECT = {"type": "aggregate", "value": "k", "target": "ks", "window": "1h"}


def relay(sink, *rules, to=None, **options):
    """A Forward relay with a state folder."""
    return {
        "listen": {"forward": {"to": {"address": sink.address, **(to or {})}}},
        "state": {"dir": "state"},
        "tenants": {"default": {"rules": list(rules)}},
        **options,
    }


def keyed(*keys):
    return [{"k": key} for key in keys]


def send(server, records):
    """True if they are acknowledged."""
    with ForwardClient(server.port("forward")) as client:
        return client.send(records)


def query(server, statement, *values):
    with contextlib.closing(sqlite3.connect(server.folder / "state" / "state.db")) as database, database:
        return database.execute(statement, values).fetchall()


def stored(server):
    """Records committed, by kind."""
    return dict(query(server, "SELECT kind, sum(records) FROM items WHERE records GROUP BY kind"))
