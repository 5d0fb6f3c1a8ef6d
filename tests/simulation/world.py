"""Senders, callers, a next hop, a disk and an operator, each taking random turns."""

import random
import struct
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from sidecar import log
from sidecar.chunk import OURS, SECOND
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.delivery.batches import Batch
from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.response_cache import Call
from sidecar.engine import held, recovery, sequence
from sidecar.rules.base import RuleContext
from sidecar.state.dead_letters import dead_letters
from sidecar.state.records import load_slices
from sidecar.wire.shapes import read_chunk
from tests.simulation import promises
from tests.simulation.replica import Replica
from tests.support.forward import packb

_BY_KEY = {"type": "deduplicate", "fields": ["k"]}
_KEYED = {"when": {"field": "k", "exists": True}}  # counting a list of keys would discard them, as asked
_RULES = [
    _BY_KEY,
    _BY_KEY | {"window": "2s", "summary": True},
    _BY_KEY | {"max_count": 5, "limit": 2},
    _BY_KEY | {"interval": "1s", "count_field": "count"},
    _BY_KEY | {"window": "1m", "shared": True},
    {"type": "aggregate", "fields": ["k"], "keep": ["k", "t"], "count_field": "count", "window": "3s"} | _KEYED,
    {"type": "aggregate", "value": "k", "target": "ks", "keep": ["t"], "max_count": 7, "timeout": "1s"},
    {"type": "aggregate", "value": "k", "target": "ks", "keep": ["t"], "when": {"field": "odd", "equals": True}},
    {"type": "aggregate", "count_field": "count", "dry_run": True},
    {"type": "fingerprint", "fields": ["k"]},
]
_BAD = b"\xa3bad\xc3"
_BUSY = ("one", "two")  # their rules change and their keys overflow; "quiet" has four keys, which are theirs too


@dataclass(eq=False)
class _Chunk:
    """One that its sender still has."""

    listener: str
    tag: bytes
    tenant: str  # empty if its records decide
    records: list
    data: bytes
    keys: set
    callee: Replica | None = None  # a caller of Process retries at the same replica, for as long as that runs


class World:
    def __init__(self, seed, folder):
        self._rng = rng = random.Random(seed)
        self.events, self._witness = Counter(), promises.Witness()
        self._now_ns, self._shared, self._pending, self._confirmations = 1_700_000_000 * SECOND, {}, [], []
        self._options = {
            "tenant_from": "t",
            "max_size": rng.choice([18_000, 18_000, 1 << 20]),
            "max_in_flight": "64KiB",
            "retry_window": rng.choice(["1s", "1m"]),
            "state": {"max_size": rng.choice([6000, 1 << 20, 1 << 20])},
        }
        self._rules = {name: rng.sample(_RULES, rng.randint(1, 3)) for name in _BUSY}
        self._key_count, self._faults = rng.choice([10, 100, 10_000]), True
        self._page_bytes = rng.choice([2000, 1 << 20])
        self._blocked = None  # a tenant whose output the next hop does not answer
        self._folders, self._replicas = [folder / "a", folder / "b"][: rng.randint(1, 2)], []
        self._rule_stats, self._restored, self._current = {}, Counter(), None

    def run(self, steps):
        turns = {
            self._write: 10, self._offer: 16, self._respond: 10, self._confirm: 6, self._send: 12, self._answer: 12,
            self._commit: 24, self._tick: 8, self._flush: 0.5, self._reload: 1.5, self._drain: 0.3, self._resend: 0.5,
            self._continue: 16, self._block: 0.5, self._crash: 0.7, self._restart: 0.7,
        }  # fmt: skip
        turns = {turn: weight * self._rng.choice([0.3, 1, 1, 3]) for turn, weight in turns.items()}
        with (
            mock.patch.object(log, "silent", True),
            mock.patch.object(recovery, "load_slices", self._load_slices),
            mock.patch.object(held, "_SPARE_RECORDS", 0),
        ):
            try:
                self._replicas = list(map(self._start, self._folders))
                for turn in self._rng.choices(list(turns), list(turns.values()), k=steps):
                    self._take(turn, self._rng.choice(self._replicas))
                self._heal()
            finally:
                for replica in self._replicas:
                    replica.store.close()

    def _take(self, turn, replica):
        self._current = place = replica.folder
        self._now_ns += self._rng.choice([0, 1000])
        turn(replica)
        replica = self._replicas[self._folders.index(place)]
        self._rule_stats[place] |= {id(stats): stats for stats in replica.engine.rule_stats.values()}
        promises.check_budgets(replica)
        promises.check_conservation(replica.engine, self._rule_stats[place].values(), self._restored[place])

    def _heal(self):
        """The faults end. One tenant stays blocked for a while, and must not hold up the others."""
        self._faults = False
        for self._blocked in ("one", None):
            for _ in range(300):
                for replica in self._replicas:
                    for turn in (self._resend, self._tick, self._drain, self._flush, *[self._work] * 4):
                        self._take(turn, replica)
                if not self._unfinished():
                    break
            promises.require(not self._unfinished(), "tenants are isolated" if self._blocked else "it ends", "stuck")
        self._witness.check_all_delivered()
        self._now_ns += 120 * SECOND
        for replica in self._replicas:
            replica.tick()
            replica.commit()
            promises.check_nothing_is_left(replica)

    def _unfinished(self):
        if self._blocked:
            # Tenants share the state folder. One whose dead letter finds it full waits for whoever filled it.
            if any(fragment.dead_letter_cause for r in self._replicas for fragment in r.send_queue.deferred):
                return False
            return any(chunk.tenant not in (self._blocked, "") for chunk in self._pending)
        busy = any(
            r.store.used_bytes or any(pipeline.busy for pipeline in r.engine.pipelines()) for r in self._replicas
        )
        return busy or self._pending

    def _work(self, replica):
        for turn in (self._send, self._answer) * 4:
            turn(replica)
        if not replica.send_queue.queues.keys() - {replica.engine.pipeline("forward", "one", self._now_ns)}:
            self._offer(replica)
        while replica.unfinished:
            self._continue(replica)
        replica.commit()
        while replica.responses or self._confirmations:
            self._respond(replica)
            self._confirm(replica)

    def _chance(self, probability, event):
        happens = self._faults and self._rng.random() < probability
        self.events[event] += happens
        return happens

    def _pick(self, items):
        return items.pop(self._rng.randrange(len(items)))

    # Senders and callers.

    def _write(self, _replica):
        rng, records, entries = self._rng, [], []
        listener, tenant = rng.choice(["forward", "grpc"]), rng.choice([*_BUSY, "quiet", ""])
        for _ in range(rng.choice([1, 3, 25]) if len(self._pending) < 12 else 0):
            name, serial = tenant or rng.choice(_BUSY), len(self._witness.sent)
            key = rng.randrange(4 if name == "quiet" else self._key_count)
            record = {"t": name, "k": f"<{key}>", "odd": key % 2 == 1, "bad": rng.random() < 0.01}
            head = b"\x92\xce" + struct.pack(">I", self._now_ns // SECOND - rng.choice([0, 0, 5]))
            # Wider than it need be, so that a record which is decoded and encoded again shows.
            entries.append(head + b"\x85" + packb(record)[1:] + b"\xa1n\xcf" + struct.pack(">Q", serial))
            records.append(record | {"n": serial})
            self._witness.sent[serial] = entries[-1], records[-1]
        keys = {(listener, record["t"], record["k"].encode()) for record in records}
        if records:
            self._pending.append(_Chunk(listener, rng.choice([b"a", b"b"]), tenant, records, b"".join(entries), keys))

    def _offer(self, replica):
        """A first try or a retry: senders time out while the first try is still waiting."""
        if not self._pending:
            return
        chunk = self._rng.choice(self._pending)
        if chunk.listener == "grpc":
            if chunk.callee is not replica and chunk.callee in self._replicas:
                return
            chunk.callee = replica
        records = read_chunk(chunk.data, chunk.tag, OURS)[0]
        parts = replica.engine.by_pipeline(chunk.listener, records, chunk.tenant, self._now_ns)
        known = None if self._chance(0.1, "shared store down") else replica.known(parts)
        self.events["shared hit"] += bool(known)
        if chunk.listener == "grpc":
            call = Call.of(chunk.tenant, chunk.tag, str(chunk.records[0]["n"]), True, chunk.data)
            if answer := replica.response_cache.cached(call):
                self._await_commit(replica, answer, chunk)
            elif all(chunk is not other for _, other, *_ in replica.unfinished):
                answer = replica.response_cache.begin(call, len(chunk.data), self._now_ns)
                answer.page_bytes = answer.released_room = self._page_bytes
                replica.unfinished.append((answer, chunk, records, known))
        elif all(map(replica.has_room, parts)):
            replica.engine.process(parts, RuleContext(self._now_ns, remote_keys=known))
            waiting = sequence.Waiter([each.sequence.safe for each in parts], lambda: self._acknowledge(replica, chunk))
            if self._chance(0.1, "sender gone"):
                waiting.cancel()

    def _continue(self, replica):
        """Calls of Process take turns, a slice at a time."""
        if not replica.unfinished:
            return
        answer, chunk, records, known = self._pick(replica.unfinished)
        count = self._rng.choice([2, 25, 25])
        parts = replica.engine.by_pipeline("grpc", records.slice(0, count), chunk.tenant, self._now_ns)
        replica.response_cache.process(answer, parts, RuleContext(self._now_ns, remote_keys=known))
        if count >= len(records):
            self._await_commit(replica, replica.response_cache.finish(answer, "entries", self._now_ns), chunk)
        elif self._chance(0.1, "call abandoned"):
            replica.response_cache.abandon(answer, self._now_ns)
        else:
            replica.unfinished.append((answer, chunk, records.slice(count, len(records)), known))

    def _acknowledge(self, replica, chunk):
        self._witness.relayed(chunk.keys, replica.folder)
        if chunk in self._pending and not self._chance(0.2, "acknowledgement lost"):
            self._pending.remove(chunk)

    def _flush(self, replica):
        for tenant in [self._rng.choice(["", *_BUSY])] if self._faults else [*_BUSY, "quiet"]:
            call = Call.of(tenant, b"", f"flush {self._rng.random()}", True, None)
            self._await_commit(replica, replica.response_cache.flush(call, self._page_bytes, self._now_ns), None)

    def _await_commit(self, replica, answer, chunk):
        commits = [pipeline.sequence.committed for pipeline in answer.pipelines]
        sequence.Waiter(commits, lambda: replica.responses.append((answer, chunk)))

    def _respond(self, replica):
        if not replica.responses:
            return
        answer, chunk = self._pick(replica.responses)
        if self._chance(0.3, "answer lost") or (chunk and chunk not in self._pending):
            replica.response_cache.unsent(answer, self._now_ns)
            return
        replica.response_cache.sent(answer, self._now_ns)
        returned = self._witness.arrived("grpc", answer.call.tenant, answer.entries)
        for tenant, _, entries in answer.released:
            promises.require(answer.call.tenant in ("", tenant), "tenants are isolated", "another's were released")
            self._witness.arrived("grpc", tenant, entries)
        if chunk:
            promises.check_counts(answer.counts, chunk.records, returned)
            self._witness.acknowledged |= chunk.keys
            self._pending.remove(chunk)
        self._confirmations.append((self._folders.index(replica.folder), answer.call))

    def _confirm(self, _replica):
        if self._confirmations:
            index, call = self._pick(self._confirmations)
            if not self._chance(0.1, "confirmation lost"):
                self._replicas[index].response_cache.confirm(call.tenant, [call.chunk_id], self._now_ns)

    # The next hop.

    def _send(self, replica):
        queues = [q for q in replica.send_queue.queues.values() if q.waiting and q.pipeline.tenant != self._blocked]
        if not queues:
            return
        self._rng.shuffle(queues)
        batch = Batch(queues[0].waiting[0].tag, queues[0].waiting[0].group)
        batch.fill(replica.send_queue, queues)
        if batch.parts:
            replica.flying.append(batch)

    def _answer(self, replica):
        if not replica.flying:
            return
        batch = self._pick(replica.flying)
        if not batch.is_abandoned and self._chance(0.1, "batch overdue"):
            replica.retries.abandon(batch)
            replica.flying.append(batch)
        elif self._faults and any(_BAD in packed.payload for _, packed in batch.parts):
            self._refuse(replica, batch)
        elif self._chance(0.2, "frame lost"):
            fault = self._rng.choice([Fault.UNREACHABLE, Fault.DROPPED, Fault.THROTTLED])
            replica.retries.failed(batch, Failure(fault, "lost"))
        else:
            self.events["batch shared"] += len(batch.queues) > 1
            for tenant, packed in batch.parts:
                self._witness.arrived("forward", tenant, packed.payload)
            if self._chance(0.1, "next hop's acknowledgement lost"):
                replica.retries.failed(batch, Failure(Fault.DROPPED, "no answer"))
            else:
                replica.retries.acknowledged(batch)

    def _refuse(self, replica, batch):
        failure = Failure(self._rng.choice([Fault.REFUSED, Fault.DROPPED, Fault.PARTLY_REFUSED]), "bad")
        if failure.fault is Fault.PARTLY_REFUSED and self._chance(0.5, "refused records named"):
            failure.refused = lambda chunk: bytes(_BAD in record.body for record in chunk.records())
            for tenant, packed in batch.parts:
                good = [entry for entry, _ in promises.entries_in(packed.payload) if _BAD not in entry]
                self._witness.arrived("forward", tenant, b"".join(good))
        replica.retries.failed(batch, failure)

    def _block(self, _replica):
        self._blocked = self._rng.choice([None, *_BUSY])

    # The clock, the disk and the operator.

    def _tick(self, replica):
        self._now_ns += self._rng.choice([1, 1, 3, 15] if self._faults else [20]) * SECOND // 10
        replica.tick()

    def _commit(self, replica):
        replica.advance_commit(fails=self._chance(0.03, "commit failed"))

    def _config(self):
        tenants = {name: {"rules": rules, "max_size": 14_000} for name, rules in self._rules.items()}
        return convert(self._options | {"tenants": tenants | {"quiet": {"rules": [_BY_KEY]}}}, Config)

    def _reload(self, replica):
        rules = self._rules[self._rng.choice(_BUSY)]
        if self._chance(0.4, "rules reordered"):
            rules.reverse()
        else:
            at = self._rng.randrange(len(rules) + 1)
            rules[at : at + self._rng.randint(0, 2)] = self._rng.sample(_RULES, len(rules) < 4)
        replica.engine.reload(self._config(), self._now_ns)
        replica.engine.services.holding = True

    def _drain(self, replica):
        replica.drain()

    def _resend(self, replica):
        if replica.store.dead_letters:
            self.events["dead letters sent again"] += 1
            with dead_letters(replica.folder) as letters:
                letters.resend(letters.items())

    def _restart(self, replica):
        self._chance(1, "clean stop")
        replica.stop()
        self._replace(replica)

    def _crash(self, replica):
        self._chance(1, "crash")
        self._replace(replica)

    def _replace(self, replica):
        self.events["eviction"] += sum(stats.evictions for stats in self._rule_stats[replica.folder].values())
        self.events["spooled"] += replica.send_queue.spool.count
        self.events["answer never confirmed"] += replica.response_cache.unconfirmed
        replica.store.close()
        self._replicas[self._replicas.index(replica)] = self._start(replica.folder)

    def _start(self, folder):
        self._current, self._rule_stats[folder], self._restored[folder] = folder, {}, 0
        replica = Replica(folder, self._config(), lambda: self._now_ns, self._shared)
        replica.send_queue.spool_after_ns = self._rng.choice([None, SECOND // 5])
        self._rule_stats[folder] = {id(stats): stats for stats in replica.engine.rule_stats.values()}
        return replica

    def _load_slices(self, payload, flags):
        for chunk in load_slices(payload, flags):
            self._restored[self._current] += len(chunk)
            self.events["restored"] += 1
            yield chunk
