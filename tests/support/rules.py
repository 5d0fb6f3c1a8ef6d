"""Rules, with no server."""

from sidecar.chunk import SECOND, Chunk, Origin, Record, pack, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.offline.replay import Replay


def config_of(rules, **options):
    return convert({"tenants": {"default": {"rules": rules}}, **options}, Config)


def chunk_of(records, seconds=0, tag=b""):
    """`seconds` is one time, or a time for each record."""
    times = seconds if isinstance(seconds, list) else [seconds] * len(records)
    bodies = map(pack, records)
    rows = enumerate(zip(bodies, times, strict=True))
    return Chunk([Record(body, round(t * SECOND), body, Origin(tag), place) for place, (body, t) in rows])


def decoded(chunks):
    return [unpack(record.body) for chunk in chunks for record in chunk.records()]


def play(rules, steps):
    """Feed (seconds, record) steps one by one, with timers, then flush. Returns the output and the rules' tallies."""
    replay, out = Replay(config_of(rules)), []
    for seconds, record in steps:
        out += replay.advance(round(seconds * SECOND))
        out += replay.feed(chunk_of([record], seconds))
    return decoded(out + replay.finish()), list(replay.engine.tallies.values())
