"""Finds and reads the Parquet files that `sidecar compact` made. Only `batches` needs pyarrow."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sidecar.state.retained import gaps, manifests
from sidecar.state.retained.batches import Batch
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.manifests import File, Listed, Manifest
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import Segment, stamp
from sidecar.times import LATEST_NS

__all__ = ["Compacted", "File", "batches", "files"]

_READERS = 16


@dataclass
class Compacted:
    """What the finished runs hold for one query."""

    files: list[File] = field(default_factory=list)  # in the order of their earliest records
    servers: gaps.Latest = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)  # the keys of the manifests that cannot be read
    listed: list[Listed] = field(default_factory=list)  # every manifest, also those of other times
    manifests: list[Manifest] = field(default_factory=list)

    def replaces(self, segment: Segment) -> bool:
        """Whether the files have this segment's records, so that it must not be read as well."""
        return any(manifest.replaces(segment) for manifest in self.manifests)


def files(place: Place, is_wanted_tenant: Callable[[str], bool], since_ns: int, until_ns: int) -> Compacted:
    """The files that may have records from these times. To get each record once while `compact` runs:

    1. List the segments first, and only then call this. A run is marked as finished before it deletes a segment.
    2. Leave out the listed segments that the result `replaces`.
    3. If a segment has gone when you read it, a run has finished since, or the segment has expired. Call this again,
       and read the files that are new, with the ids of the segments that you have read as `skip_segments`. Leave out
       the other segments that the new result `replaces`.
    """
    since, until, found = stamp(since_ns), stamp(until_ns), Compacted(listed=list(manifests.listed(place)))
    wanted = [each.stored for each in found.listed if each.first <= until and since <= each.last]
    with ThreadPoolExecutor(_READERS) as pool:
        readings = {stored.key: pool.submit(manifests.read, place, stored) for stored in wanted}
    for key, reading in readings.items():
        try:
            if (manifest := reading.result()) and manifest.state == "written":
                found.manifests.append(manifest)
        except Unreadable:
            found.damaged.append(key)
    for manifest in found.manifests:
        in_time = (file for file in manifest.contents if file.first_ns <= until_ns and since_ns <= file.last_ns)
        found.files += (file for file in in_time if is_wanted_tenant(file.tenant))
    found.files.sort(key=lambda file: (file.first_ns, file.key))
    found.servers = gaps.combined(manifest.servers for manifest in found.manifests)
    return found


def batches(
    place: Place,
    file: File,
    since_ns: int = -LATEST_NS,
    until_ns: int = LATEST_NS,
    ids: Collection[int] = (),
    patterns: Sequence[str] = (),
    trace_id: str = "",
    skip_segments: Collection[str] = (),
) -> Iterator[Batch]:
    """Yields at least the events that have a line in these times, one of the ids, every pattern and the trace id.

    The patterns are valid texts for `kernel.Pattern`. Events come in the order of their first lines' times, each with
    its lines together. A batch mixes chunks, so only its `places` tell a retry's copy. This raises Unreadable for a
    damaged file, after all that it can read, and FileNotFoundError for one that has expired.
    """
    from sidecar.state.retained.row_groups import Filter, read

    with place.open(file.key, file.size_bytes) as opened:
        yield from read(opened, file.tenant, Filter(since_ns, until_ns, ids, patterns, trace_id), skip_segments)
