"""Writing segments, and reading them back with the real command."""

import json
from types import SimpleNamespace

from sidecar.chunk import Chunk, Origin, Record, pack
from sidecar.state.retained.batches import pack_batch
from sidecar.state.retained.blocks import zstd
from sidecar.state.retained.writer import Retainer
from sidecar.times import SECOND
from tests.support.server import sidecar

NOON = 1_772_452_800  # 2026-03-02T12:00:00Z


def recall(*arguments, **options):
    """The lines that a successful `sidecar recall` prints."""
    done = sidecar("recall", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def retainer_in(folder, url=None, max_size=1 << 30, max_age_seconds=86_400):
    limits = SimpleNamespace(max_size=max_size, max_age=max_age_seconds * SECOND, upload_every=30 * SECOND)
    return Retainer(folder, url, limits)


def batch_of(records, tenant="shop", seconds=NOON, chunk_key=b"", ids=(), continues=b""):
    """The records are a second apart."""
    rows = (Record(pack(each), (seconds + at) * SECOND, b"", Origin(b"app"), at) for at, each in enumerate(records))
    names = {"tenant": tenant, "listener": "run", "chunk_key": chunk_key}
    names |= {"digests": b"".join(each.to_bytes(6) + bytes(10) for each in ids), "continues": continues}
    return pack_batch(Chunk(list(rows)), **names, mask=b"\1" * len(records), now_ns=0, by_arrival=False)


def store(retainer, records, tenant="shop", *more, **named):
    """Returns whether they were stored."""
    results = []
    retainer.add(tenant, batch_of(records, tenant, *more, **named), results.append)
    retainer.commit()
    return results == [True]


def finish_all(retainer):
    """Returns the finished segments that are still in the folder."""
    retainer.maintenance.run_once(is_stopping=True)
    return sorted(retainer.root.rglob("*.zst"))


def retained_bytes(folder):
    """Every block of every segment, decompressed."""
    files = [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size]
    return b"".join(zstd.decompress(file.read_bytes()) for file in files)
