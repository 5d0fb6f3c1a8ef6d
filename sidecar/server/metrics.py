"""Prometheus metrics. Only the label `name` comes from records, and its values are capped."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sidecar import __version__, kernel
from sidecar.server.status import pauses, tenants
from sidecar.server.wiring import Components
from sidecar.state.retained.segments import stamp_ns
from sidecar.state.retained.writer import Retainer
from sidecar.times import SECOND

_REASONS = ("authentication", "busy", "limit", "malformed")
_RULE_COUNTERS = {
    "received_records": ("received", "Records that reached the rule: kept + suppressed + absorbed."),
    "kept_records": ("kept", "Records that the rule passed on."),
    "suppressed_records": ("suppressed", "Records that the rule dropped as repeats."),
    "absorbed_records": ("absorbed", "Records that the rule took in, to release later."),
    "released_records": ("released", "Aggregates and summaries that the rule made."),
    "received_bytes": ("received_bytes", "Bytes that reached the rule."),
    "kept_bytes": ("kept_bytes", "Bytes that the rule passed on."),
    "suppressed_bytes": ("suppressed_bytes", "Bytes that the rule dropped as repeats."),
    "absorbed_bytes": ("absorbed_bytes", "Bytes that the rule took in, to release later."),
    "released_bytes": ("released_bytes", "Bytes of the aggregates and summaries that the rule made."),
    "removed_bytes": ("removed_bytes", "Bytes of the fields that the rule removed."),
    "missing_fields": ("missing", "Records that passed because they lack a field that the rule needs."),
    "errors": ("errors", "Values that the rule could not handle."),
    "evictions": ("evictions", "Keys forgotten, and batches released early, for want of room."),
}
_RULE_GAUGES = {
    "keys": ("keys", "Keys or groups that the rule has now."),
    "held_records": ("held", "Records that the rule holds now."),
    "state_bytes": ("size_bytes", "Memory that the rule takes."),
}
_TRAFFIC = {
    "received_records": ("received", "Records that came in."),
    "received_bytes": ("received_bytes", "Bytes that came in, without framing or compression."),
    "emitted_records": ("emitted", "Records that left the rules."),
    "emitted_bytes": ("emitted_bytes", "Bytes that left the rules."),
}
_TENANT_GAUGES = {
    "names": ("names", "Names that have state under this tenant's rules."),
    "state_bytes": ("size_bytes", "Memory that its rules take, over all its names."),
    "largest_state_bytes": ("largest_bytes", "Memory that its rules take for its largest name."),
    "budget_bytes": ("budget_bytes", "The memory allowed to each of its names."),
    "queued_bytes": ("queued_bytes", "Output in memory that waits for a next hop or a caller."),
    "stalled_seconds": ("stalled_seconds", "How long its output has waited with none of it acknowledged."),
}


def _family(name: str, text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    """A name that ends in `_total` is a counter."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sidecar_{name}", text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def _single(name: str, text: str, value: float) -> Metric:
    return _family(name, text, (), [((), value)])


def _of_retention(retainer: Retainer) -> Iterator[Metric]:
    maintenance = retainer.maintenance
    places = [([name], place) for name, place in (("dir", maintenance.folder), ("bucket", maintenance.bucket)) if place]
    sizes = [
        (name, maintenance.used_bytes if place is maintenance.folder else place.size_bytes) for name, place in places
    ]
    yield _single("retained_records_total", "Records that were retained.", retainer.records)
    yield _family("retained_bytes", "What the folder or the bucket holds.", ["place"], sizes)
    yield _single("retained_budget_bytes", "retain.max_size.", maintenance.max_size)
    if oldest := min((place.oldest for _, place in places if place.oldest), default=""):
        text = "When the oldest retained record was stored."
        yield _single("retained_oldest_timestamp_seconds", text, stamp_ns(oldest) // SECOND)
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
        by_label, traffic = tenants(self._parts), self._runtime.engine.traffic
        rules = [
            ((label, name, str(rule.stats.dry_run).lower()), rule)
            for label, tenant in by_label.items()
            for name, rule in tenant.rules.items()
        ]
        labels = ("tenant", "rule", "dry_run")
        for name, (field, text) in _RULE_COUNTERS.items():
            yield _family(f"rule_{name}_total", text, labels, [(key, getattr(r.stats, field)) for key, r in rules])
        for name, (field, text) in _RULE_GAUGES.items():
            yield _family(f"rule_{name}", text, labels, [(key, getattr(rule, field)) for key, rule in rules])
        for name, (field, text) in _TRAFFIC.items():
            rows = [(key, getattr(counts, field)) for key, counts in traffic.items()]
            yield _family(f"{name}_total", text, ("tenant", "listener"), rows)
            by_name = [([key], getattr(counts, field)) for key, counts in self._runtime.engine.names.traffic.items()]
            yield _family(f"name_{name}_total", text, ["name"], by_name)
        now_ns, bad_files = self._runtime.now_ns(), self._parts.bad_files
        paused = [([name], max(now_ns - each.since_ns, 0) / SECOND) for name, each in pauses(self._parts).items()]
        yield _family("tenant_paused_seconds", "How long its present pause has lasted.", ["tenant"], paused)
        yield _family("tenant_file_bad", "Its file in tenants_dir is wrong.", ["tenant"], [([n], 1) for n in bad_files])
        for name, (field, text) in _TENANT_GAUGES.items():
            yield _family(f"tenant_{name}", text, ["tenant"], [([n], getattr(t, field)) for n, t in by_label.items()])

    def _of_delivery(self) -> Iterator[Metric]:
        runtime = self._runtime
        send_queues = [([name], queue) for name, queue in self._parts.send_queues.items()]
        for name, text, rows in (
            (
                "next_hop_up",
                "Whether the last attempt reached the next hop.",
                [(n, x.reachable) for n, x in send_queues],
            ),
            (
                "queue_depth",
                "Payloads not yet acknowledged.",
                [(n, sum(q.fragments for q in x.queues.values())) for n, x in send_queues],
            ),
            ("sent_frames_total", "Frames that the next hop acknowledged.", [(n, x.successes) for n, x in send_queues]),
            ("retries_total", "Attempts to reach the next hop that failed.", [(n, x.retries) for n, x in send_queues]),
            (
                "spooled_total",
                "Payloads put in the state folder unacknowledged.",
                [(n, x.spooled) for n, x in send_queues],
            ),
            (
                "isolated_records",
                "Records that the next hop keeps failing on, and that are retried apart from the others.",
                [(n, x.isolated_records) for n, x in send_queues],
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
        yield _single("config_ok", "Whether the running configuration is what the files say.", self._parts.config_ok)
        yield _family(
            "reloads_total", "Reloads.", ["result"], [([result], n) for result, n in self._parts.reloads.items()]
        )
