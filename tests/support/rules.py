"""Rules, with no server."""

import json

from sidecar import kernel
from sidecar.chunk import SECOND, Chunk, Origin, Record, pack, unpack
from sidecar.config.convert import convert
from sidecar.config.options import Config
from sidecar.offline.replay import Replay
from tests.support import server


def volume(usual, on_python):
    """How many records or seeds a test takes. The Python kernel is far slower, and tests/kernel holds it equal."""
    return on_python if kernel.NAME == "python" else usual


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
    """Feed (seconds, record) steps one by one, with timers, then flush. Returns the output and the rules' stats."""
    replay, out = Replay(config_of(rules)), []
    for seconds, record in steps:
        out += replay.advance(round(seconds * SECOND))
        out += replay.feed(chunk_of([record], seconds))
    return decoded(out + replay.finish()), list(replay.engine.rule_stats.values())


def fed(rules, records, seconds=0, **options):
    """Feed one chunk, then flush. Returns the output and the first rule's stats."""
    replay = Replay(config_of(rules, **options))
    out = replay.feed(chunk_of(records, seconds)) + replay.finish()
    return decoded(out), next(iter(replay.engine.rule_stats.values()))


def exactly(value):
    """For comparing with types: in Python, 1 == 1.0 == True."""
    return json.dumps(value, sort_keys=True)


def sidecar(*arguments, **options):
    """The command's exit status, and its stdout and stderr as text."""
    done = server.sidecar(*arguments, **options)
    return done.returncode, done.stdout.decode(errors="surrogateescape"), done.stderr.decode()
