"""The report that ends `sidecar run`."""

from collections.abc import Iterator

from sidecar.config.names import OVERFLOW, UNMATCHED
from sidecar.engine import breakdown_text
from sidecar.engine.engine import Engine
from sidecar.engine.stats import RuleStats, Traffic
from sidecar.offline.clock import TimeField
from sidecar.offline.formats import Decoder
from sidecar.offline.summaries import TopPatterns
from sidecar.rules.diagnosis import find_cause
from sidecar.text import human_size, printable, table

_HEADINGS = ("tenant", "rule", "received", "kept", "suppressed", "absorbed", "released", "saved")
_TOP, _SAMPLE_WIDTH, _MOST_SOURCES = 10, 150, 5


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "0.0%"


def _total(engine: Engine) -> Traffic:
    names = ("received", "received_bytes", "emitted", "emitted_bytes")
    return Traffic(**{name: sum(getattr(traffic, name) for traffic in engine.traffic.values()) for name in names})


def report(engine: Engine, decoder: Decoder, clock: TimeField | None) -> Iterator[str]:
    """`clock` is None if no time was asked for."""
    used = {key: stats for key, stats in engine.rule_stats.items() if stats.received}
    rows: list[tuple[str, ...]] = [
        (
            label,
            f"{name} (dry run)" if t.dry_run else name,
            *(f"{count:,}" for count in (t.received, t.kept, t.suppressed, t.absorbed, t.released)),
            f"{human_size(t.saved_bytes)} ({_share(t.saved_bytes, t.received_bytes)})",
        )
        for (label, name), t in used.items()
    ]
    if rows:
        yield from table([_HEADINGS, *rows], 2)
    total = _total(engine)
    yield (
        f"{total.received:,} in ({human_size(total.received_bytes)}), "
        f"{total.emitted:,} out ({human_size(total.emitted_bytes)}): "
        f"{_share(total.received_bytes - total.emitted_bytes, total.received_bytes)} of the bytes saved"
    )
    notes = [*_input_notes(engine, decoder, clock), *_window_notes(engine, decoder, clock)]
    for (label, name), stats in used.items():
        notes += _rule_notes(f'tenant "{label}", rule "{name}"', stats, decoder)
    notes += (f"warning: {warning}" for warning in engine.watches.warnings())
    yield from map(printable, notes)


def short_report(engine: Engine, decoder: Decoder, clock: TimeField | None, written_bytes: int) -> Iterator[str]:
    """The report for the default rule. Its bytes are those that were written, summaries included."""
    total = _total(engine)
    received, emitted = total.received, total.emitted
    if decoder.format == "otlp":  # its records are measured as protobuf, so the JSON that was written does not compare
        written_bytes = total.emitted_bytes
    unit, saved_bytes = "lines" if decoder.by_line else "records", total.received_bytes - written_bytes
    sizes = map(human_size, (total.received_bytes, written_bytes, saved_bytes))
    rows: list[tuple[str, ...]] = [
        ("condense", "in", "out", "saved", ""),
        (unit, f"{received:,}", f"{emitted:,}", f"{received - emitted:,}", _share(received - emitted, received)),
        ("bytes", *sizes, _share(saved_bytes, total.received_bytes)),
    ]
    yield from table(rows, 1)
    yield from map(printable, _input_notes(engine, decoder, clock))
    if clock:
        yield printable(f'note: the times are those in "{clock.path}"')
    elif received > emitted and not decoder.has_times:
        yield "note: no time was found, so a file counts as one window and a server may save less. See --time-field."
    if unreadable := sum(stats.errors for stats in engine.rule_stats.values()):
        yield f"note: {unreadable:,} {unit} passed unchanged, as they are binary, huge, deeply nested or summaries"


def what_is_left(engine: Engine, is_default: bool) -> Iterator[str]:
    engine.collect()
    reports = []
    for name in engine.names.breakdowns:
        for breakdown in engine.names.breakdowns_of(name):
            breakdown.diagnose(find_cause, 0)
            reports.append((name, breakdown.report(with_sources=True)))
    is_one = is_default and len(reports) == 1
    titled = {"condense": reports[0][1]} if is_one else breakdown_text.titled(reports)
    if lines := list(breakdown_text.lines(titled, _MOST_SOURCES, human_size)):
        yield from ("", *lines)
        if is_default and any("summary" in report.total.sent_bytes for _, report in reports):
            yield "note: this table counts a summary at the size that a server would send"


def top_patterns(top: TopPatterns) -> Iterator[str]:
    if largest := list(top.largest(_TOP)):
        yield from ("", "  repeats  top patterns, with an example of each")
    for count, sample in largest:
        text = printable(sample)
        yield f"{count:>9,}  {text if len(text) <= _SAMPLE_WIDTH else text[: _SAMPLE_WIDTH - 1] + '…'}"


def _window_notes(engine: Engine, decoder: Decoder, clock: TimeField | None) -> Iterator[str]:
    timed = any(
        stage.stateful and stage.stateful.window_clock for pipeline in engine.pipelines() for stage in pipeline.stages
    )
    if clock is None and timed and not decoder.has_times:
        yield "warning: with no --time-field, windows move only while waiting for input"


def _input_notes(engine: Engine, decoder: Decoder, clock: TimeField | None) -> Iterator[str]:
    yield from (f"note: {note}" for note in decoder.notes())
    if decoder.unparsed:
        yield f"warning: {decoder.about_unparsed()}"
    if clock and clock.untimed and not clock.is_lacking:
        yield f"warning: {clock.untimed:,} records have no time, and came before the first that has"
    if clock and clock.followed and not clock.is_lacking:
        yield f"note: {clock.followed:,} records have no time, and got that of the record before"
    if clock and clock.kept_own:
        yield f"warning: {clock.kept_own:,} records have no time at --time-field, and kept the one that they came with"
    for (label, _), traffic in engine.traffic.items():
        if label in (UNMATCHED, OVERFLOW) and traffic.received:
            why = "have no rules; see --tenant" if label == UNMATCHED else "came past max_tenants"
            yield f"warning: {traffic.received:,} records were not reduced, as their tenants {why}"


def _rule_notes(place: str, stats: RuleStats, decoder: Decoder) -> Iterator[str]:
    if stats.missing:
        hint = '; a line of text has only the field "log"' if decoder.format == "text" else ""
        yield f"warning: {place}: {stats.missing:,} records lack a field that it needs, and passed{hint}"
    if stats.errors:
        yield f"warning: {place}: {stats.errors:,} errors"
    if stats.evictions:
        yield f"note: {place}: gave way {stats.evictions:,} times for want of room"
    for first, second in stats.samples.pairs.values():
        yield from (f"{place} would merge:", f"    {first}", f"    {second}")
