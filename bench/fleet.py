"""`python -m bench.fleet`: the requests that a fleet and its queries make of a bucket that holds a week of records.

The real uploader, expiry and search run on a simulated clock, against a stand-in for S3 that counts what they ask. It
makes up its listings, since a week has millions of keys. Servers are alike, so they share the bytes of each segment.
Tenants are alike too, so one tenant's hour is really compacted, and that file stands for every tenant's.
"""

import contextlib
import functools
import io
import itertools
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import msgspec

from bench.samples import Line, container_log
from bench.text import TextWorkload
from sidecar.chunk import Origin, Record, pack
from sidecar.config.options import Retain
from sidecar.offline.recall import search
from sidecar.offline.recall.query import Query
from sidecar.offline.recall.sources import Sources
from sidecar.state.bucket import Bucket
from sidecar.state.retained import journal, maintenance, manifests
from sidecar.state.retained.batches import PackedBatch
from sidecar.state.retained.blocks import blocks_of, merged, write_segment
from sidecar.state.retained.places import Folder
from sidecar.state.retained.segments import HOUR_NS, MANIFESTS, Segment, hour_ns, hour_of, stamp, stamp_ns
from sidecar.times import SECOND
from tests.support.compact import NOON_NS, batch_of, run_compact, upload

_DEFAULTS = Retain(dir=".")
_UPLOAD_NS, _MINUTE_NS = _DEFAULTS.upload_every, 60 * SECOND
_UPLOADS = HOUR_NS // _UPLOAD_NS  # in an hour
_SINCE_NS = NOON_NS + 20 * _MINUTE_NS
_PAGE = 1000


@dataclass(frozen=True)
class Fleet:
    servers: int = 200
    tenants: int = 40
    hours: int = 7 * 24
    records: int = 15  # of each tenant, in each segment

    @property
    def now_ns(self) -> int:
        """The hour that is queried is in the middle of those that are held."""
        return NOON_NS + self.hours // 2 * HOUR_NS

    def names(self) -> list[str]:
        return [f"node-{number}_{number:08x}" for number in range(self.servers)]

    @functools.cached_property
    def _texts(self) -> list[list[str]]:
        return list(TextWorkload(0).containers.values())

    def batch(self, server: int, tenant: int, start_ns: int) -> tuple[str, PackedBatch]:
        """What one tenant's pod has had dropped between two uploads. No two lines are the same."""
        draw, texts = random.Random(f"{server} {tenant} {start_ns}"), self._texts[tenant % len(self._texts)]
        times = sorted(start_ns + draw.randrange(_UPLOAD_NS) for _ in range(self.records))
        lines = [Line(f"{draw.choice(texts)} request={draw.getrandbits(24)}", time_ns) for time_ns in times]
        bodies = [pack(container_log(f"app{tenant}-{server}", line)) for line in lines]
        rows = [Record(body, time_ns, b"", Origin(b"kube"), 0) for body, time_ns in zip(bodies, times, strict=True)]
        return batch_of(rows, f"team{tenant}", ids=[draw.randrange(50) for _ in rows])

    @functools.cache  # noqa: B019
    def segment(self, start_ns: int) -> bytes:
        batches = (self.batch(0, tenant, start_ns) for tenant in range(self.tenants))
        write_segment(file := io.BytesIO(), (b for name, batch in batches for b in merged(blocks_of(name, [batch]))))
        return file.getvalue()

    @functools.cached_property
    def parquet(self) -> bytes:
        with tempfile.TemporaryDirectory() as root:
            folder = Folder(Path(root))
            for start_ns in range(NOON_NS, NOON_NS + HOUR_NS, _UPLOAD_NS):
                upload(folder, *(self.batch(server, 0, start_ns) for server in range(self.servers)), at_ns=start_ns)
            run_compact(folder)
            (path,) = folder.root.rglob("*.parquet")
            return path.read_bytes()

    def segment_keys(self, start_ns: int) -> Iterator[str]:
        for at_ns in range(start_ns, start_ns + HOUR_NS, _UPLOAD_NS):
            first, last = stamp(at_ns), stamp(at_ns + _UPLOAD_NS - 1)
            key = Segment(id=f"*-{at_ns // _UPLOAD_NS}", first=first, last=last, closed=last).key_at(at_ns)
            yield from sorted(key.replace("*", name) for name in self.names())

    @functools.cache  # noqa: B019
    def manifest(self, start_ns: int) -> bytes:
        last_ns, number = start_ns + HOUR_NS - 1, start_ns // _UPLOAD_NS
        figures = len(self.parquet), self.servers * self.records * _UPLOADS, start_ns, last_ns
        tenants = (f"team{tenant}" for tenant in range(self.tenants))
        files = [manifests.File(f"tenant={name}/{hour_of(start_ns)}0.parquet", name, *figures) for name in tenants]
        numbers = {name: [(number, number + _UPLOADS - 1)] for name in self.names()}
        servers = dict.fromkeys(self.names(), (stamp(last_ns), False))
        return msgspec.json.encode(manifests.Manifest("written", [each.key for each in files], files, numbers, servers))


class StandIn:
    """The part of boto3's client that `Bucket` uses. With a compactor, only the last two hours are segments."""

    exceptions = SimpleNamespace(NoSuchKey=LookupError, ClientError=LookupError)

    def __init__(self, fleet: Fleet, has_compactor: bool) -> None:
        self._fleet, self._deleted = fleet, Counter[str]()
        self._gone: set[str] = set()
        starts = range(fleet.now_ns - fleet.hours * HOUR_NS, fleet.now_ns, HOUR_NS)
        self._compacted, self._hours = (starts[:-2], starts[-2:]) if has_compactor else (range(0), starts)
        self.counts = Counter[str]()
        self.bucket = Bucket("s3://logs")
        self.bucket._client = self

    def get_paginator(self, _name: str) -> "StandIn":
        return self

    def paginate(self, **asked: str) -> Iterator[dict[str, Any]]:
        if "Delimiter" in asked:
            name, items = "CommonPrefixes", ({"Prefix": each} for each in self._folders())
        else:
            name, items = "Contents", (each for each in self._objects(asked["Prefix"]) if each["Key"] not in self._gone)
        page = list(itertools.islice(items, _PAGE))
        while True:
            self.counts.update(listings=1, keys=len(page))
            yield {"Name": "logs", name: page}
            if not (page := list(itertools.islice(items, _PAGE))):
                return

    def get_object(self, **asked: str) -> dict[str, Any]:
        first, last = map(int, asked["Range"].removeprefix("bytes=").split("-"))
        data = self._content(asked["Key"])[first : last + 1]
        self.counts.update(reads=1, bytes=len(data))
        return {"Body": io.BytesIO(data)}

    def put_object(self, **_asked: Any) -> None:
        self.counts.update(writes=1)

    def delete_objects(self, **asked: Any) -> dict[str, Any]:
        keys = {each["Key"] for each in asked["Delete"]["Objects"]} - self._gone
        self._gone |= keys
        self._deleted.update(key.partition("/")[0] + "/" for key in keys)
        self.counts.update(deletions=1, deleted=len(keys))
        return {}

    def delete_object(self, **asked: str) -> None:
        self.delete_objects(Delete={"Objects": [asked]})

    def _folders(self) -> list[str]:
        hours = [each for each in map(hour_of, self._hours) if self._deleted[each] < self._fleet.servers * _UPLOADS]
        tenants = [f"tenant=team{tenant}/" for tenant in range(self._fleet.tenants)]
        return [*hours, MANIFESTS, *tenants] if self._compacted else hours

    def _objects(self, prefix: str) -> Iterator[dict[str, Any]]:
        if prefix == MANIFESTS:
            for at_ns in self._compacted:
                key = manifests.key_for(hour_of(at_ns), stamp(at_ns), stamp(at_ns + HOUR_NS - 1), "0")
                yield self._described(key, at_ns + HOUR_NS)
        elif not prefix.endswith("late/"):  # every record is on time
            start_ns = hour_ns(prefix)
            for number, key in enumerate(self._fleet.segment_keys(start_ns)):
                yield self._described(key, start_ns + number // self._fleet.servers * _UPLOAD_NS)

    def _described(self, key: str, modified_ns: int) -> dict[str, Any]:
        """Only a segment that is near the query has its real size, since no other is read."""
        is_read = key.startswith(MANIFESTS) or abs(modified_ns - _SINCE_NS) <= 6 * _MINUTE_NS
        size_bytes = len(self._content(key)) if is_read else 0
        return {"Key": key, "Size": size_bytes, "LastModified": datetime.fromtimestamp(modified_ns / SECOND, UTC)}

    def _content(self, key: str) -> bytes:
        if key.startswith(MANIFESTS):
            return self._fleet.manifest(hour_ns(key.removeprefix(MANIFESTS)))
        if key.endswith(".parquet"):
            return self._fleet.parquet
        return self._fleet.segment(stamp_ns(key.partition("/")[2].partition("_")[0]))


@contextlib.contextmanager
def simulated_clock(now_ns: int) -> Iterator[SimpleNamespace]:
    clock = SimpleNamespace(now_ns=now_ns, thread_time=time.thread_time)
    clock.time_ns, clock.monotonic = lambda: clock.now_ns, lambda: clock.now_ns / SECOND
    with contextlib.ExitStack() as stack:
        for module in (maintenance, journal, search):
            stack.enter_context(mock.patch.object(module, "time", clock))
        yield clock


def writes_a_minute(fleet: Fleet, minutes: int) -> float:
    """Of one server that has records of every tenant all the time."""
    s3 = StandIn(fleet, has_compactor=False)
    with tempfile.TemporaryDirectory() as root, simulated_clock(fleet.now_ns) as clock:
        server = maintenance.Maintenance(Folder(Path(root)), s3.bucket, _DEFAULTS)
        for second in range(minutes * 60):
            name, batch = fleet.batch(0, second % fleet.tenants, clock.now_ns - _UPLOAD_NS)
            server.append(b"".join(block.packed() for block in blocks_of(name, [batch])))
            clock.now_ns += SECOND
            server.run_once()
        server.run_once(is_stopping=True)
    if s3.counts.keys() != {"writes"}:
        raise RuntimeError(f"uploading asked for more than writes: {s3.counts}")
    return s3.counts["writes"] / minutes


def expiry(fleet: Fleet, has_compactor: bool) -> Counter[str]:
    """The whole fleet's requests in an hour, in which each server comes twice. That is the most that one does."""
    s3 = StandIn(fleet, has_compactor)
    limits = msgspec.structs.replace(_DEFAULTS, max_age=(fleet.hours - 1) * HOUR_NS)
    with tempfile.TemporaryDirectory() as root, simulated_clock(fleet.now_ns) as clock:
        servers = [maintenance.Maintenance(Folder(Path(root)), s3.bucket, limits) for _ in range(fleet.servers)]
        for server in servers * 2:
            server.expire_once()
            if server.bucket and server.bucket.failures:
                raise RuntimeError("expiry failed")
            clock.now_ns += HOUR_NS // (2 * fleet.servers)
    return s3.counts


def query(fleet: Fleet, has_compactor: bool, tenants: tuple[str, ...]) -> Counter[str]:
    """The requests of a search for all the records of five minutes."""
    s3, problems = StandIn(fleet, has_compactor), list[str]()
    asked = Query(tenants, _SINCE_NS, _SINCE_NS + 5 * _MINUTE_NS - 1)
    with simulated_clock(fleet.now_ns):
        found = search.Search(Sources([s3.bucket], problems.append), asked, problems.append)
        records = sum(each.mask.count(1) for each in found.found(lambda _: None))
    wanted = fleet.servers * (len(tenants) or fleet.tenants) * fleet.records * 5 * _MINUTE_NS // _UPLOAD_NS
    if problems or found.gaps or records != wanted:
        raise RuntimeError(f"found {records:,} of {wanted:,} records: {problems + found.gaps}")
    return s3.counts + Counter(records=records)


@click.command()
@click.option("--servers", default=Fleet.servers, show_default=True, type=click.IntRange(1, 1000))
@click.option("--tenants", default=Fleet.tenants, show_default=True, type=click.IntRange(1, 200))
@click.option("--hours", default=Fleet.hours, show_default=True, type=click.IntRange(8, 2400))
def main(servers: int, tenants: int, hours: int) -> None:
    """Count what a fleet asks of its bucket."""
    fleet = Fleet(servers, tenants, hours)
    rate = tenants * fleet.records * SECOND / _UPLOAD_NS
    print(f"{servers} servers, {tenants} tenants, {hours} hours, {rate:g} records a second from each server")
    print(f"{writes_a_minute(fleet, 30):.2f} writes a minute from each server (at most 3)\n")
    print("| work | bucket | listings | keys listed | deletions | reads | MB read | records |\n|---|---|" + "--:|" * 6)
    for has_compactor in (False, True):
        for name, measure in {
            "an hour of expiry, all servers": expiry,
            "five minutes, one tenant": functools.partial(query, tenants=("team0",)),
            "five minutes, all tenants": functools.partial(query, tenants=()),
        }.items():
            counts = measure(fleet, has_compactor)
            cells = [f"{counts[each]:,}" for each in ("listings", "keys", "deletions", "reads")]
            cells += f"{counts['bytes'] / 1e6:,.1f}", f"{counts['records']:,}"
            print(f"| {name} | {'compacted' if has_compactor else 'segments'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
