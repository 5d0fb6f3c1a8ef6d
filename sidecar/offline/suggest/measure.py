"""Measures a rule by running it over a sample."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from sidecar.chunk import Chunk, Record, inverted
from sidecar.config.convert import convert
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.stats import Traffic
from sidecar.kernel.types import DIGEST_BYTES, DROPPED, EDITED, OPAQUE, OPENED
from sidecar.offline.replay import Replay
from sidecar.offline.suggest.outcomes import Outcomes
from sidecar.rules.base import RuleContext

_EXAMPLES = 60  # to choose a varied few from
_BETWEEN_TIMERS = 100  # records


class Example(NamedTuple):
    dropped: int  # records of its key
    kept: Record
    merged: Record


class Measurement(NamedTuple):
    traffic: Traffic
    suppressed: int
    summaries: int
    memory_bytes: int  # at its peak
    evicted: bool  # the default budget was too small
    examples: list[Example]
    keys: list[bytes]  # of each record
    hidden: Example | None  # the first record merged into one of another severity or status, and how many were


def measure(
    rule: dict[str, Any], chunks: list[Chunk], now_ns: int, before: Measurement | None, outcomes: Outcomes | None
) -> Measurement:
    """Measures the saving as `sidecar run` would. The examples are pairs that the rule `before` kept apart."""
    config = convert({"tenants": {DEFAULT_TENANT: {"rules": [rule]}}}, Config)
    replay = Replay(config, now_ns)
    summaries = sum(out.flagged(EDITED).count(1) for chunk in chunks for out in replay.feed(chunk))
    summaries += sum(out.flagged(EDITED).count(1) for out in replay.finish())
    (traffic,), (stats,) = replay.engine.traffic.values(), replay.engine.rule_stats.values()
    memory_bytes, evicted = _memory(config, chunks)
    keys, examples = _examples(config, chunks, now_ns, before.keys if before else None)
    hidden = _hidden(config, chunks, now_ns, outcomes) if outcomes else None
    suppressed = stats.suppressed - (stats.released - summaries)  # `condense` sends a lone repeat after all
    return Measurement(traffic, suppressed, summaries, memory_bytes, evicted, examples, keys, hidden)


def _hidden(config: Config, chunks: list[Chunk], now_ns: int, outcomes: Outcomes) -> Example | None:
    openers: dict[bytes, tuple[int, Chunk, int]] = {}
    first, count = None, 0
    for place, (key, verdict, chunk, index) in enumerate(_verdicts(config, chunks, now_ns)):
        if verdict == OPENED:
            openers[key] = place, chunk, index
        elif verdict == DROPPED and outcomes.differ(openers[key], (place, chunk, index)):
            _, opener, at = openers[key]
            first, count = first or (opener.record(at), chunk.record(index)), count + 1
    return Example(count, *first) if first else None


def _memory(config: Config, chunks: list[Chunk]) -> tuple[int, bool]:
    """Returns the peak memory and whether keys were evicted. As in a server, timers free the expired keys."""
    replay, peak_bytes = Replay(config), 0
    for chunk in chunks:
        for start in range(0, len(chunk), _BETWEEN_TIMERS):
            part = chunk.slice(start, start + _BETWEEN_TIMERS)
            replay.advance(min(filter(None, part.times()), default=0))
            replay.feed(part)
            peak_bytes = max(peak_bytes, replay.engine.budgets.used_bytes)
    return peak_bytes, any(stats.evictions for stats in replay.engine.rule_stats.values())


def _verdicts(config: Config, chunks: list[Chunk], now_ns: int) -> Iterator[tuple[bytes, int, Chunk, int]]:
    """Yields each record's key, verdict, chunk and index."""
    rule = config.tenants[DEFAULT_TENANT].rules[0].start(DEFAULT_TENANT)
    for chunk in chunks:
        chunk = chunk.take(inverted(chunk.flagged(OPAQUE)))
        outcome = rule.apply(chunk, RuleContext(now_ns, config.max_size))
        for index, verdict in enumerate(outcome.verdicts):
            yield outcome.digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES], verdict, chunk, index


def _examples(
    config: Config, chunks: list[Chunk], now_ns: int, earlier: list[bytes] | None
) -> tuple[list[bytes], list[Example]]:
    keys: list[bytes] = []
    openers: dict[bytes, tuple[int, Chunk, int]] = {}
    pairs: dict[bytes, tuple[Chunk, int, Chunk, int]] = {}
    dropped: Counter[bytes] = Counter()
    newly: Counter[bytes] = Counter()
    for place, (key, verdict, chunk, index) in enumerate(_verdicts(config, chunks, now_ns)):
        keys.append(key)
        if verdict == OPENED or key not in openers:  # `condense` marks no record as OPENED
            openers[key] = place, chunk, index
        elif verdict == DROPPED:
            dropped[key] += 1
            opened_at, opener, opener_index = openers[key]
            if earlier is None or earlier[opened_at] != earlier[place]:
                newly[key] += 1
                pairs.setdefault(key, (opener, opener_index, chunk, index))
    chosen = sorted((key for key, _ in newly.most_common(_EXAMPLES)), key=lambda key: -dropped[key])
    return keys, [
        Example(dropped[key], opener.record(at), chunk.record(index))
        for key in chosen
        for opener, at, chunk, index in [pairs[key]]
    ]
