"""Runs the test cases that tenants write beside their rules."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from sidecar.chunk import UNREADABLE, Chunk, Origin, Record, jsonable, pack, raw, unpack
from sidecar.config.options import Case, Config
from sidecar.engine.field_watch import FieldWatches
from sidecar.errors import ConfigError
from sidecar.offline.diff import differences
from sidecar.offline.replay import Replay
from sidecar.times import SECOND


class Verdict(NamedTuple):
    passed: bool
    explanation: list[str]  # empty if it passed


def run_case(config: Config, tenant: str, case: Case, watches: FieldWatches | None = None) -> Verdict:
    """Sends the records one by one to new rules, fires timers between them, and drains the rules at the end.

    Cases that share `watches` show together whether a field ever works.
    """
    place = f'tenant "{tenant}", test "{case.name}"'
    wanted = [_seen(_packed(record, f"{place}, output {n}")) for n, record in enumerate(case.output, 1)]
    replay = Replay(msgspec.structs.replace(config, paused=False))  # failing tests must not block that switch
    now_ns = 0
    output = []
    replay.engine.watches = watches or replay.engine.watches
    for number, step in enumerate(case.input, 1):
        now_ns = now_ns if step.t is None else round(step.t * 10**6) * (SECOND // 10**6)  # a float has no more digits
        body = _packed(step.record, f"{place}, input {number}")
        output += replay.advance(now_ns)
        output += replay.feed(Chunk([Record(body, now_ns, body, Origin(raw(step.tag)))]), tenant)
    got = [_seen(record.body) for chunk in output + replay.finish() for record in chunk.records()]
    if not (lines := list(differences(wanted, got))):
        return Verdict(True, [])
    return Verdict(False, [f"records expected: {len(wanted)}, got: {len(got)}", *lines, *_work(replay, tenant)])


def _packed(record: dict[str, Any], place: str) -> bytes:
    try:
        return pack(record)
    except UNREADABLE:
        raise ConfigError(f"{place}: no record can hold one of its values; quote that value") from None


def _seen(body: bytes) -> Any:
    return jsonable(unpack(body))


def _work(replay: Replay, tenant: str) -> Iterator[str]:
    """Describes what each rule did, which often explains a failure."""
    for (label, name), stats in replay.engine.rule_stats.items():
        if label == tenant:
            counts = {
                "received": stats.received,
                "suppressed": stats.suppressed,
                "absorbed": stats.absorbed,
                "released": stats.released,
                "lacked a field": stats.missing,
                "errors": stats.errors,
            }
            work = ", ".join(f"{count} {what}" for what, count in counts.items() if count) or "0 received"
            note = " (dry run, so it changed nothing)" if stats.dry_run else ""
            yield f'rule "{name}": {work}{note}'
