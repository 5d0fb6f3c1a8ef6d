"""Prometheus metrics. Only the label `name` comes from records, and its values are capped."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sidecar import __version__, kernel
from sidecar.engine.stats import Traffic
from sidecar.server.status import pauses, tenants
from sidecar.server.status_schema import RuleReport, TenantState
from sidecar.server.waiting import REASONS
from sidecar.server.wiring import Components
from sidecar.state.retained.writer import Retainer
from sidecar.times import SECOND

_REASONS = ("authentication", "busy", "limit", "malformed")


def _family(name: str, text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    """A name that ends in `_total` is a counter."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sidecar_{name}", text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def _single(name: str, text: str, value: float) -> Metric:
    return _family(name, text, (), [((), value)])


def _of_fields(kind: type, prefix: str, labels: Sequence[str], rows: Mapping[Any, object]) -> Iterator[Metric]:
    """A family for each `metric` field of a dataclass. `rows` has its instances, by the values of their labels."""
    for field in fields(kind):
        if field.metadata:
            values = [(key, getattr(row, field.name)) for key, row in rows.items()]
            yield _family(prefix + field.metadata["name"], field.metadata["text"], labels, values)


def _of_retention(retainer: Retainer) -> Iterator[Metric]:
    maintenance = retainer.maintenance
    places = [([name], place) for name, place in (("dir", maintenance.folder), ("bucket", maintenance.bucket)) if place]
    sizes = [
        (name, maintenance.used_bytes if place is maintenance.folder else place.size_bytes) for name, place in places
    ]
    yield _single("retained_records_total", "Records that were retained.", retainer.records)
    yield _family(
        "retained_bytes", "What the folder holds, or what this server has put in the bucket.", ["place"], sizes
    )
    yield _single("retained_budget_bytes", "retain.max_size.", maintenance.limits.max_size)
    if oldest_ns := min((place.oldest_ns for _, place in places if place.oldest_ns), default=0):
        text = "When the oldest retained record was stored."
        yield _single("retained_oldest_timestamp_seconds", text, oldest_ns // SECOND)
    failing, failures = [(n, bool(place.failure)) for n, place in places], [(n, place.failures) for n, place in places]
    yield _family("retain_failing", "Whether the folder or the bucket is failing now.", ["place"], failing)
    yield _family("retain_failures_total", "Times that the folder or the bucket failed.", ["place"], failures)


class Metrics(Collector):
    def __init__(self, parts: Components) -> None:
        self._parts, self._runtime = parts, parts.runtime
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._registry.register(parts.runtime.chunk_seconds)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_tenants()
        yield from self._of_delivery()
        yield from self._of_process()
        if self._runtime.retainer:
            yield from _of_retention(self._runtime.retainer)

    def _of_tenants(self) -> Iterator[Metric]:
        by_label, engine = tenants(self._parts), self._runtime.engine
        rules = {
            (label, name, str(rule.dry_run).lower()): rule
            for label, tenant in by_label.items()
            for name, rule in tenant.rules.items()
        }
        yield from _of_fields(RuleReport, "rule_", ["tenant", "rule", "dry_run"], rules)
        yield _family(
            "rule_sent_bytes_total",
            "Bytes that a condense rule sent on, summaries included, by the reason for them.",
            ["tenant", "rule", "dry_run", "reason"],
            [((*key, reason), size) for key, rule in rules.items() for reason, size in rule.sent_bytes.items()],
        )
        yield from _of_fields(Traffic, "", ["tenant", "listener"], engine.traffic)
        yield from _of_fields(Traffic, "name_", ["name"], {(n,): each for n, each in engine.names.traffic.items()})
        yield from _of_fields(TenantState, "tenant_", ["tenant"], {(n,): each for n, each in by_label.items()})
        now_ns, bad_files = self._runtime.now_ns(), self._parts.bad_files
        paused = [([name], max(now_ns - each.since_ns, 0) / SECOND) for name, each in pauses(self._parts).items()]
        yield _family("tenant_paused_seconds", "How long its present pause has lasted.", ["tenant"], paused)
        yield _family("tenant_file_bad", "Its file in tenants_dir is wrong.", ["tenant"], [([n], 1) for n in bad_files])

    def _of_delivery(self) -> Iterator[Metric]:
        runtime = self._runtime
        send_queues = [([name], queue) for name, queue in self._parts.send_queues.items()]
        for name, text, rows in (
            (
                "next_hop_up",
                "Whether the last attempt reached the next hop.",
                [(n, x.hop.reachable) for n, x in send_queues],
            ),
            (
                "queue_depth",
                "Payloads not yet acknowledged.",
                [(n, sum(q.fragments for q in x.queues.values())) for n, x in send_queues],
            ),
            (
                "sent_frames_total",
                "Frames that the next hop acknowledged.",
                [(n, x.hop.acknowledged) for n, x in send_queues],
            ),
            (
                "retries_total",
                "Attempts to reach the next hop that failed.",
                [(n, x.hop.retries) for n, x in send_queues],
            ),
            (
                "spooled_total",
                "Payloads put in the state folder unacknowledged.",
                [(n, x.spool.count if x.spool else 0) for n, x in send_queues],
            ),
            (
                "isolated_records",
                "Records that the next hop keeps failing on, and that are retried apart from the others.",
                [(n, sum(q.isolated for q in x.queues.values())) for n, x in send_queues],
            ),
            (
                "dead_letter_records_total",
                "Records that became dead letters.",
                [(n, x.dead_records) for n, x in send_queues],
            ),
        ):
            yield _family(name, text, ["listener"], rows)
        # A series that is born at 1 shows no increase, so each starts at 0.
        refusals = dict.fromkeys(product(runtime.config.listen.enabled(), _REASONS), 0) | runtime.refusals
        yield _family("refusals_total", "Chunks and connections refused.", ("listener", "reason"), refusals.items())
        if passed := runtime.passed_through:
            text = "OTLP requests of metrics or traces."
            yield _family("passthrough_requests_total", text, ("signal", "result"), passed.items())
        if response_cache := self._parts.response_cache:
            yield _single("replayed_answers_total", "Retries of Process answered from memory.", response_cache.replays)
            yield _single(
                "unconfirmed_answers_total", "Answers dropped before they were confirmed.", response_cache.unconfirmed
            )
        if store := runtime.store:
            yield _single("dead_letters", "Dead letters in the state folder.", store.dead_letters)
            yield _single("store_bytes", "What the state folder holds.", store.used_bytes)
            yield _single("store_budget_bytes", "state.max_size.", store.max_bytes)
            yield _single("store_failing", "Whether the last commit to the state folder failed.", store.failing)
        if shared := runtime.shared:
            yield _single("shared_up", "Whether the shared store is in use.", shared.up)
            yield _single("shared_hits_total", "Keys found in the shared store.", shared.hits)
            yield _single("shared_faults_total", "Times that the shared store was slow or down.", shared.faults)

    def _of_process(self) -> Iterator[Metric]:
        runtime = self._runtime
        yield _family(
            "build_info", "The release and the kernel.", ("version", "kernel"), [((__version__, kernel.NAME), 1)]
        )
        yield _single("state_bytes", "Memory that all rules take.", runtime.engine.budgets.used_bytes)
        yield _single("state_budget_bytes", "max_size.", runtime.config.max_size)
        yield _single(
            "in_flight_bytes", "Memory that chunks being read, queued or remembered take.", runtime.memory.used_bytes
        )
        yield _single("in_flight_budget_bytes", "max_in_flight.", runtime.memory.limit_bytes)
        yield _single("draining", "Whether rules have been told to hold nothing.", not runtime.engine.services.holding)
        yield _family("waiting", "Why the server takes no records yet.", ["reason"], [([r], 0) for r in REASONS])
        yield _single("config_ok", "Whether the running configuration is what the files say.", self._parts.config_ok)
        yield _family(
            "reloads_total", "Reloads.", ["result"], [([result], n) for result, n in self._parts.reloads.items()]
        )
