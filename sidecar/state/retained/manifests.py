"""A manifest says what one run of `sidecar compact` made of one hour's segments.

Its key has the times of its records, so a query reads only the manifests that it needs, and lists no partition.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from sidecar.state.bucket import StoredObject
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.gaps import Latest
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import MANIFESTS, Segment

_KEY = re.compile(rf"{MANIFESTS}(\d{{4}}-\d\d-\d\dT\d\d)-(\d{{8}}T\d{{6}}Z)_(\d{{8}}T\d{{6}}Z)_[0-9a-f]+\.json")

Numbers = dict[str, list[tuple[int, int]]]
"""A set of segments' ids: for each server, the first and last number of each unbroken series."""


class File(msgspec.Struct, frozen=True):
    """A Parquet file. Its times include those under which summaries know its records."""

    key: str
    tenant: str
    size_bytes: int
    records: int
    first_ns: int
    last_ns: int


class Manifest(msgspec.Struct):
    # The two words are equally long, because a reader may have listed the manifest's size before it was replaced.
    state: Literal["writing", "written"]
    files: list[str]  # servers delete these when the hour expires
    contents: list[File]
    segments: Numbers
    servers: Latest

    def replaces(self, segment: Segment) -> bool:
        series = self.segments.get(segment.server, ())
        return self.state == "written" and any(first <= number_of(segment) <= last for first, last in series)


class Listed(NamedTuple):
    stored: StoredObject
    hour: str  # the prefix of the segments that it was made from
    first: str  # the stamps of its earliest and latest record
    last: str


def number_of(segment: Segment) -> int:
    return int(segment.id.rpartition("-")[2])


def numbers_of(segments: Iterable[Segment]) -> Numbers:
    found: Numbers = {}
    for server, number in sorted({(segment.server, number_of(segment)) for segment in segments}):
        series = found.setdefault(server, [])
        if series and series[-1][1] + 1 == number:
            series[-1] = series[-1][0], number
        else:
            series.append((number, number))
    return found


def key_for(hour: str, first: str, last: str, run: str) -> str:
    return f"{MANIFESTS}{hour.removesuffix('/')}-{first}_{last}_{run}.json"


def listed(place: Place) -> Iterator[Listed]:
    for stored in place.objects(MANIFESTS):
        if found := _KEY.fullmatch(stored.key):
            yield Listed(stored, f"{found[1]}/", found[2], found[3])


def read(place: Place, stored: StoredObject) -> Manifest | None:
    """None if it has been deleted since it was listed."""
    try:
        with place.open(stored.key, stored.size) as file:
            manifest = msgspec.json.decode(file.read(), type=Manifest)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unreadable("is damaged") from None
    keys = [*manifest.files, *(each.key for each in manifest.contents)]
    if not all(key.startswith("tenant=") and "/../" not in key for key in keys):
        raise Unreadable("is damaged")
    return manifest
