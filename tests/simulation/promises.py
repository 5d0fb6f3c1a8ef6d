"""The five promises, checked from outside: against what was sent, what arrived and what the state files hold."""

import contextlib
import re
import sqlite3

import msgpack

from sidecar.state.streams import Log

_KEY = re.compile(rb"<\d+>")
_MARKS = {"dedup", "count", "fingerprint"}  # the fields that the simulation's rules add


class Broken(AssertionError):
    pass


def require(condition, promise, detail):
    if not condition:
        raise Broken(f"{promise}: {detail}")


def keys_in(listener, tenant, data):
    return {(listener, tenant, key) for key in _KEY.findall(data)}


def entries_in(data):
    """Each entry's bytes and its record."""
    unpacker, start = msgpack.Unpacker(), 0
    unpacker.feed(data)
    for _, record in unpacker:
        yield data[start : unpacker.tell()], record
        start = unpacker.tell()


def stored_keys(folder):
    """What is committed or logged: another process sees nothing else."""
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database:
        rows = database.execute("SELECT listener, tenant, payload FROM items WHERE kind NOT IN ('keys', 'ids')")
        logged = [(item.listener, item.tenant, bytes(data)) for item, data in Log(folder).read_left().items()]
        return {key for row in (*rows, *logged) for key in keys_in(*row)}


class Witness:
    def __init__(self):
        self.sent = {}  # by serial number: the entry's bytes and its record
        self.delivered, self.acknowledged = set(), set()

    def arrived(self, listener, tenant, data):
        """`tenant` is whose output this is said to be. Returns the records."""
        entries = list(entries_in(data))
        for entry, record in entries:
            require(record["t"] == (tenant or record["t"]), "tenants are isolated", f"{tenant} got {record}")
            self.delivered |= keys_in(listener, record["t"], entry)
            if "n" in record:
                sent_entry, sent = self.sent[record["n"]]
                rest = {name: value for name, value in record.items() if name not in _MARKS}
                require(rest == sent if _MARKS & set(record) else entry == sent_entry, "records are unchanged", record)
        return [record for _, record in entries]

    def relayed(self, keys, folder):
        """At the moment of an acknowledgement, a crash must cost nothing."""
        self.acknowledged |= keys
        if missing := keys - self.delivered:
            require(missing <= stored_keys(folder), "nothing is lost", "a chunk was acknowledged before it was safe")

    def check_all_delivered(self):
        lost = self.acknowledged - self.delivered
        require(not lost, "nothing is lost", sorted(lost)[:5])


def check_counts(counts, sent, returned):
    serials = {record["n"] for record in sent}
    kept = sum(r.get("n") in serials and not {"dedup", "count"} & set(r) for r in returned)
    require((counts.received, counts.kept) == (len(sent), kept), "all is accounted for", f"{counts}, but {kept} kept")


def check_conservation(engine, rule_stats, restored):
    """What came in, less what the rules say they took, plus what they say they made, came out."""
    taken = sum(t.suppressed + t.absorbed - t.released for t in rule_stats if not t.dry_run)
    came, left = (sum(getattr(each, name) for each in engine.traffic.values()) for name in ("received", "emitted"))
    require(came + restored - taken == left, "all is accounted for", f"{came} + {restored} - {taken} != {left}")


def check_budgets(replica):
    engine, store, promise = replica.engine, replica.store, "memory is bounded"
    sizes = {
        tenant_state: sum(
            stage.rule.size_bytes for pipeline in tenant_state.pipelines.values() for stage in pipeline.stages
        )
        for tenant_state in engine.tenants.values()
    }
    require(all(size <= tenant_state.max_bytes for tenant_state, size in sizes.items()), promise, "a tenant is over")
    require(sum(sizes.values()) <= engine.config.max_size, promise, "the rules are over")
    queued = sum(queue.size_bytes for queue in replica.send_queue.queues.values())
    require(replica.memory.queued_bytes == queued, promise, "the queues are miscounted")
    one_letter = max(store._dead.values(), default=0)
    require(store.used_bytes - one_letter <= store.max_bytes, promise, "the state folder is over")
    quiet = engine.rule_stats["quiet", "deduplicate"]
    require(
        not quiet.evictions or replica.response_cache.unconfirmed or replica.send_queue.dead_records,
        "tenants are isolated",
        quiet,
    )


def check_nothing_is_left(replica):
    left = [replica.memory.used_bytes, replica.store.used_bytes, len(stored_keys(replica.folder))]
    left += [
        pipeline.busy + pipeline.backlog_bytes + pipeline.overhead_bytes for pipeline in replica.engine.pipelines()
    ]
    left += [u.unconfirmed_bytes for u in replica.response_cache.backlog._usage.values()]
    require(not any(left), "memory is bounded", f"at rest it still has {left}")
