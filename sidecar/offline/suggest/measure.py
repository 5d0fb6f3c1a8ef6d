"""Measures rules by running them over a sample."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from sidecar.chunk import UNREADABLE, Chunk, json_line
from sidecar.config.convert import convert
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.stats import Traffic
from sidecar.offline.replay import Replay
from sidecar.options.paths import TargetPath

Rule = dict[str, Any]  # as it is written in a configuration
_BETWEEN_TIMERS = 100  # records


class DryRun(NamedTuple):
    memory_bytes: int  # at its peak
    evicted: bool  # the default budget was too small
    pairs: list[tuple[str, str]]  # a record that is kept, and one that is dropped as its repeat


def _config(rules: list[Rule]) -> Config:
    return convert({"tenants": {DEFAULT_TENANT: {"rules": rules}}}, Config)


def traffic(rule: Rule, chunks: list[Chunk]) -> Traffic:
    """Measures the saving as `sidecar run` would."""
    replay = Replay(_config([rule]), time.time_ns())
    for chunk in chunks:
        replay.feed(chunk)
    replay.finish()
    return next(iter(replay.engine.traffic.values()))


def dry_run(rule: Rule, chunks: list[Chunk]) -> DryRun:
    """Runs the rule as a server would, where timers free the expired keys."""
    replay, peak_bytes = Replay(_config([rule | {"dry_run": True}])), 0
    for chunk in chunks:
        for start in range(0, len(chunk), _BETWEEN_TIMERS):
            part = chunk.slice(start, start + _BETWEEN_TIMERS)
            replay.advance(min(filter(None, part.times()), default=0))
            replay.feed(part)
            peak_bytes = max(peak_bytes, replay.engine.budgets.used_bytes)
    (stats,) = replay.engine.rule_stats.values()
    return DryRun(peak_bytes, stats.evictions > 0, list(stats.samples.pairs.values()))


def saved_share(rules: list[Rule], chunks: list[Chunk]) -> float:
    """Compares the records in and out as compact JSON, so that spacing is no saving."""
    replay = Replay(_config(rules))
    out_bytes = sum(_json_bytes(replay.feed(chunk)) for chunk in chunks) + _json_bytes(replay.finish())
    return 1 - out_bytes / _json_bytes(chunks)


def field_shares(paths: list[TargetPath], chunks: list[Chunk]) -> dict[TargetPath, float]:
    """Returns the share of all bytes that each field takes, as compact JSON."""
    total = _json_bytes(chunks) if paths else 0
    shares = {}
    for path in paths:
        name = path.steps[-1]
        assert isinstance(name, bytes)
        values = (value for chunk in chunks for value in chunk.read(path.steps) if value)
        shares[path] = sum(len(b'"":,' + name) + (_json_size(value) or len(value)) for value in values) / total
    return shares


def _json_bytes(chunks: Iterable[Chunk]) -> int:
    total = 0
    for chunk in chunks:
        for record in chunk.records():
            size = _json_size(record.body) if record.body else len(record.source) - 1
            total += len(json_line(record)) if size is None else size + 1
    return total


def _json_size(value: bytes) -> int | None:
    """Returns None for what this quick way cannot read, such as invalid UTF-8."""
    try:
        return len(msgspec.json.encode(msgspec.msgpack.decode(value)))
    except UNREADABLE:
        return None
