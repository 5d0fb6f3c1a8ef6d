"""Reads the inputs as one sample for each tenant."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from sidecar.chunk import Chunk, Record
from sidecar.config.options import DEFAULT_TENANT
from sidecar.errors import SidecarError
from sidecar.kernel.types import Bounds
from sidecar.offline.formats import Decoder, Format
from sidecar.offline.source import Source
from sidecar.offline.suggest.sample import Sample, as_chunks
from sidecar.options.paths import FieldPath

MOST_TENANTS, MOST_BYTES = 1000, 256 << 20
_NAMESPACES = [FieldPath.parse(f"kubernetes.{name}") for name in ("namespace_name", "pod_namespace")]
_ENDINGS = re.compile(r"(?i)(?<=.)(?:\.(?:log|jsonl?|ndjson|txt|out|tap|msgpack|mpk|mp|gz|zst|[0-9]+)(?:-[0-9]+)?)+$")


def read_tenants(
    sources: list[Source], file_format: Format | None, tenant_from: FieldPath | None, most: int
) -> dict[str, Sample]:
    """Reads each input to its end, since any line may bring a new tenant. Each file has its own format.

    A tenant's sample is the first `most` of its records. The files of a tenant's own folder get equal shares of them.
    """
    records: defaultdict[str, list[Record]] = defaultdict(list)
    samples: dict[str, Sample] = {}
    files, size_bytes = Counter(map(_name_in_path, sources)), 0
    for source in sources:
        decoder, by_path = Decoder(file_format, b"", Bounds()), _name_in_path(source)
        taken: Counter[str] = Counter()
        for named, chunk in decoder.chunks(source.name, source.blocks()):
            for name, part in _split(chunk, named, tenant_from, by_path):
                sample = samples.setdefault(name, Sample([], decoder))
                if name not in taken:
                    sample.sources.append(source)
                share = max(most // files[name], 1) if name == by_path else most
                room = min(most - len(records[name]), share - taken[name])
                kept = part.slice(0, room)
                sample.whole &= len(kept) == len(part)
                records[name] += kept.records()
                taken[name] += len(kept)
                size_bytes += kept.size()
                if len(samples) > MOST_TENANTS:
                    raise SidecarError(f"the records name more than {MOST_TENANTS:,} tenants; see --tenant-from")
                if size_bytes > MOST_BYTES:
                    raise SidecarError(f"the tenants' samples pass {MOST_BYTES >> 20} MiB; give a smaller --sample")
    for name, sample in samples.items():
        sample.chunks = as_chunks(records.pop(name))
    if not (found := {name: samples[name] for name in sorted(samples) if any(samples[name].logs())}):
        raise SidecarError("the input has no records")
    return found


def _split(chunk: Chunk, named: str | None, tenant_from: FieldPath | None, by_path: str) -> Iterator[tuple[str, Chunk]]:
    if tenant_from:
        yield from _by_fields(chunk, [tenant_from], DEFAULT_TENANT)
    elif named and named != DEFAULT_TENANT:
        yield named, chunk
    else:
        yield from _by_fields(chunk, _NAMESPACES, named or by_path)


def _by_fields(chunk: Chunk, paths: list[FieldPath], otherwise: str) -> Iterator[tuple[str, Chunk]]:
    if not paths:
        yield otherwise, chunk
        return
    for name, part in chunk.split(paths[0].steps):
        if name:
            yield name.decode(errors="backslashreplace"), part
        else:
            yield from _by_fields(part, paths[1:], otherwise)


def _name_in_path(source: Source) -> str:
    """In the folder `logs`, both `logs/shop.log.1.gz` and `logs/shop/cart.log` belong to `shop`."""
    if source.size_bytes is None or source.path == "-":
        return DEFAULT_TENANT
    inside = os.path.relpath(source.path, source.folder) if source.folder else os.path.basename(source.path)
    name, is_folder, _ = inside.partition(os.sep)
    return name if is_folder else _ENDINGS.sub("", name)
