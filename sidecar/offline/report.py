"""The report that ends `sidecar run`."""

from collections.abc import Iterator

from sidecar.engine.engine import Engine
from sidecar.engine.tally import Tally
from sidecar.engine.tenants import OVERFLOW, UNMATCHED
from sidecar.offline.formats import Decoder
from sidecar.text import human_size, printable, table

_HEADINGS = ("tenant", "rule", "received", "kept", "suppressed", "absorbed", "released", "saved")


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "0.0%"


def report(engine: Engine, decoder: Decoder, untimed: int | None) -> Iterator[str]:
    """`untimed` is how many records had no readable time, or None if no time was asked for."""
    used = {key: tally for key, tally in engine.tallies.items() if tally.received}
    rows: list[tuple[str, ...]] = [
        (
            label,
            name + " (dry run)" * t.dry_run,
            *(f"{count:,}" for count in (t.received, t.kept, t.suppressed, t.absorbed, t.released)),
            f"{human_size(t.saved_bytes)} ({_share(t.saved_bytes, t.received_bytes)})",
        )
        for (label, name), t in used.items()
    ]
    yield from table([_HEADINGS, *rows], 2) if rows else ()
    received, received_bytes, emitted, emitted_bytes = (
        sum(getattr(traffic, name) for traffic in engine.traffic.values())
        for name in ("received", "received_bytes", "emitted", "emitted_bytes")
    )
    yield (
        f"{received:,} in ({human_size(received_bytes)}), {emitted:,} out ({human_size(emitted_bytes)}): "
        f"{_share(received_bytes - emitted_bytes, received_bytes)} of the bytes saved"
    )
    notes = [*_input_notes(engine, decoder, untimed)]
    for (label, name), tally in used.items():
        notes += _rule_notes(f'tenant "{label}", rule "{name}"', tally, decoder)
    yield from map(printable, notes)


def _input_notes(engine: Engine, decoder: Decoder, untimed: int | None) -> Iterator[str]:
    if decoder.not_json:
        places = ", ".join(f"{name} line {line}" for name, line in decoder.not_json_places)
        more = ", ..." * (decoder.not_json > len(decoder.not_json_places))
        yield f"warning: {decoder.not_json:,} lines are not JSON objects, and passed: {places}{more}"
    if untimed:
        yield f"warning: {untimed:,} records have no time at --time-field (a date, or a number since 1970)"
    timed = any(stage.options.timed for lane in engine.lanes() for stage in lane.stages)
    if untimed is None and timed and decoder.format != "msgpack":
        yield "warning: with no --time-field, windows move only while waiting for input"
    for (label, _), traffic in engine.traffic.items():
        if label in (UNMATCHED, OVERFLOW) and traffic.received:
            why = "have no rules; see --tenant" if label == UNMATCHED else "came past max_tenants"
            yield f"warning: {traffic.received:,} records passed untouched, as their tenants {why}"


def _rule_notes(place: str, tally: Tally, decoder: Decoder) -> Iterator[str]:
    if tally.missing:
        hint = '; a line of text has only the field "log"' * (decoder.format == "text")
        yield f"warning: {place}: {tally.missing:,} records lack a field that it needs, and passed{hint}"
    if tally.errors:
        yield f"warning: {place}: {tally.errors:,} errors"
    if tally.evictions:
        yield f"note: {place}: gave way {tally.evictions:,} times for want of room"
    for first, second in tally.samples.pairs.values():
        yield from (f"{place} would merge:", f"    {first}", f"    {second}")
