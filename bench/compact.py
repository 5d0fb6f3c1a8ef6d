"""`python -m bench.compact`: what `sidecar compact` costs and saves, and how quickly its files are searched."""

import json
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import msgpack
import msgspec
import pyarrow.parquet as pq

from bench import programs
from bench.incident import recording
from bench.text import TextWorkload
from bench.throughput import check
from sidecar import kernel
from sidecar.chunk import OURS, unpack
from sidecar.state.retained import manifests
from sidecar.state.retained.batches import PackedBatch, pack_batch
from sidecar.state.retained.places import Folder
from sidecar.state.retained.segments import HOUR_NS, MANIFESTS, hour_of, stamp
from sidecar.times import SECOND
from tests.support.compact import NOON_NS, upload

_SERVERS, _TENANTS, _CHUNK_RECORDS = 20, 4, 100
_UPLOAD_NS = 30 * SECOND
_TRACE, _RARE = "4bf92f3577b34da6a3ce929d0e0e4736", "the ledger is out of balance"
_COPIES = 10
# Counts the records that have a pattern, among those that `recall` is given for a query.
_SEARCH = """
import json, pathlib, sys, time
from sidecar import kernel
from sidecar.state.retained import batches, parquet, places
place, pattern, query = places.Folder(pathlib.Path(sys.argv[1])), kernel.Pattern(sys.argv[2]), json.loads(sys.argv[3])
files = parquet.files(place, bool, 0, 2**62).files
found = (batch for file in files for batch in parquet.batches(place, file, **query))
count = sum(batches.bodies([batch]).containing(pattern).count(1) for batch in found)
print(count, time.process_time(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def _batch(
    tenant: str, tag: bytes, entries: bytes, draw: random.Random, digests: bytes = b""
) -> tuple[str, PackedBatch]:
    chunk = kernel.read_entries(entries, 0, None, tag, OURS)[0]
    names = {"tenant": tenant, "listener": "forward", "chunk_key": draw.randbytes(16)}
    return tenant, pack_batch(chunk, **names, digests=digests, mask=b"\1" * len(chunk), now_ns=0, by_arrival=False)


def _store_incident(place: Folder) -> None:
    """Every line that real Fluent Bit sent in the recorded incident, as one server would retain it."""
    draw, segments = random.Random(0), dict[int, list[tuple[str, PackedBatch]]]()
    for arrived_ns, frame in recording.read().frames:
        tag, entries, *_ = msgspec.msgpack.decode(frame, type=list[msgspec.Raw])
        if (packed := bytes(entries))[0] in b"\xc4\xc5\xc6":
            packed = unpack(packed)
        else:
            packed = b"".join(msgspec.msgpack.decode(packed, type=list[msgspec.Raw]))
        segments.setdefault(arrived_ns // _UPLOAD_NS, []).append(
            _batch("shop", unpack(bytes(tag)).encode(), packed, draw)
        )
    for number, batches in segments.items():
        upload(place, *batches, at_ns=(number + 1) * _UPLOAD_NS)


def _store_fleet(place: Folder, records: int) -> None:
    """Each server has a pod of each tenant. Half of the tenants log a trace id, which five lines share."""
    draw, pack = random.Random(1), msgpack.Packer().pack
    texts = list(TextWorkload(0).containers.values())
    ids = [draw.randbytes(16) for _ in range(50)]
    chunks, pods = records // _CHUNK_RECORDS, _SERVERS * _TENANTS
    chunk_ns = min(HOUR_NS * pods // (chunks + pods), SECOND)
    waiting: dict[tuple[int, int], list[tuple[str, PackedBatch]]] = {}
    for number in range(chunks):
        turn, (server, tenant) = number // pods, divmod(number % pods, _TENANTS)
        pod = {
            "pod_name": f"app{tenant}-7d9c5b-{server:05}",
            "namespace_name": f"team{tenant}",
            "container_name": f"app{tenant}",
        }
        entries, digests, record = (
            [],
            [],
            {"log": "", "stream": "stdout", "kubernetes": pod | {"host": f"node-{server}"}},
        )
        for index, offset_ns in enumerate(sorted(draw.randrange(chunk_ns) for _ in range(_CHUNK_RECORDS))):
            line = draw.randrange(len(texts[tenant]))
            record["log"] = f"{texts[tenant][line]} request={draw.getrandbits(24)}"
            if tenant % 2 and index % 5 == 0:
                record["trace_id"] = draw.randbytes(16).hex()
            planted = {"log": _RARE, "trace_id": _TRACE} if (number, index) == (chunks // 2, 0) else {}
            time_ns = NOON_NS + turn * chunk_ns + offset_ns
            entries += b"\x92\x92\xd7\0", struct.pack(">II", *divmod(time_ns, SECOND)), b"\x80", pack(record | planted)
            digests.append(ids[line % len(ids)])
        batch = _batch(f"team{tenant}", f"kube.{pod['pod_name']}".encode(), b"".join(entries), draw, b"".join(digests))
        waiting.setdefault((turn * chunk_ns // _UPLOAD_NS, server), []).append(batch)
    for (turn, server), batches in waiting.items():
        upload(place, *batches, at_ns=NOON_NS + turn * _UPLOAD_NS, server=f"node-{server}_0000000a")


def _watched(*command: str | Path) -> tuple[str, float, float]:
    """The last three words that a command prints: a count, its CPU seconds, and its peak memory, here in MiB."""
    *_, count, seconds, peak_kib = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    return count, float(seconds), float(peak_kib) / 1024


def _compact(name: str, place: Folder) -> Iterator[tuple[str, str]]:
    before = sum(each.size for each in place.objects())
    _, seconds, peak_mib = _watched(*programs.WATCHED, "compact", "--all", "--dir", place.root)
    records = sum(pq.read_metadata(path).num_rows for path in place.root.rglob("*.parquet"))
    after = sum(each.size for each in place.objects())
    yield f"{name}: Parquet", f"{after / before:.2f} of the segments' bytes, {after / records:.0f} bytes a record"
    yield f"{name}: compact", f"{records / seconds:,.0f} records a CPU second, {peak_mib:.0f} MiB"


def _repeat(place: Folder) -> None:
    """Links the files under later hours. Their rows keep their times, which a search with no times does not use."""
    [listed] = manifests.listed(place)
    manifest = manifests.read(place, listed.stored)
    assert manifest
    for start_ns in range(NOON_NS + HOUR_NS, NOON_NS + _COPIES * HOUR_NS, HOUR_NS):
        hour, files = hour_of(start_ns), []
        for file in manifest.contents:
            files.append(msgspec.structs.replace(file, key=file.key.replace("hour=12/", f"hour={hour[11:]}")))
            (place.root / files[-1].key).parent.mkdir(exist_ok=True)
            (place.root / files[-1].key).hardlink_to(place.root / file.key)
        copy = manifests.Manifest("written", [file.key for file in files], files, {}, {})
        key = manifests.key_for(hour, listed.first, stamp(start_ns + HOUR_NS - 1), "0")
        (place.root / key).write_bytes(msgspec.json.encode(copy))
    check(len(list(place.objects(MANIFESTS))) == _COPIES, "the number of manifests")


def _search(place: Folder, records: int, matches: int) -> Iterator[tuple[str, str]]:
    """The start-up of the process counts."""
    any_case = r"(?i)LEDGER \w+ out"
    for name, pattern, query in (
        ("a trace id", _TRACE, {"trace_id": _TRACE}),
        ("rare text", _RARE, {"patterns": [_RARE]}),
        ("a rare pattern in any case", any_case, {"patterns": [any_case]}),
    ):
        count, seconds, peak_mib = _watched(sys.executable, "-c", _SEARCH, place.root, pattern, json.dumps(query))
        check(int(count) == matches, "the number of matches")
        rate = f"{records / seconds / 1e6:.1f} million records a CPU second"
        yield f"{name} in {records:,} records", f"{seconds:.1f} CPU seconds, {rate}, {peak_mib:.0f} MiB"


def _figures(root: Path, records: int) -> Iterator[tuple[str, str]]:
    _store_incident(place := Folder(root / "incident"))
    yield from _compact("the recorded incident", place)
    _store_fleet(place := Folder(root / "fleet"), records)
    yield from _compact(f"{records:,} generated records", place)
    yield from _search(place, records, 1)
    _repeat(place)
    yield from _search(place, _COPIES * records, _COPIES)


@click.command()
@click.option("--millions", default=5.0, show_default=True, type=click.FloatRange(0.01, 20), help="Of records.")
def main(millions: float) -> None:
    """Compact a generated fleet's hour and search it, and then search ten copies of its files."""
    print("| figure | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, value in _figures(Path(folder), round(millions * 100) * 10_000):
            print(f"| {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
