"""Deletes what is older than `max_age` from a folder or a bucket. It lists only the hours that are that old."""

import contextlib
import itertools

from sidecar.state.retained import manifests, segments
from sidecar.state.retained.blocks import Unreadable
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import HOUR_NS, MANIFESTS

_PAGE = 1000


def expire(place: Place, now_ns: int, max_age_ns: int) -> str:
    """Returns the prefix of the oldest hour that is left, if any. Many servers may do this at once."""
    oldest_ns = now_ns - max_age_ns
    # With a long `max_age`, an hour waits until all of it is old, so that only the first server to come lists it.
    latest_hour_ns = oldest_ns - HOUR_NS if max_age_ns >= 4 * HOUR_NS else oldest_ns
    left = []
    for prefix in place.folders():
        if prefix == MANIFESTS:
            left += _expire_compacted(place, oldest_ns - HOUR_NS)
        elif segments.is_tenant_folder(prefix):
            _delete_older(place, prefix, oldest_ns)
        elif segments.is_hour(prefix):
            if segments.hour_ns(prefix) <= latest_hour_ns:
                _delete_older(place, prefix, oldest_ns)
            if segments.hour_ns(prefix) + HOUR_NS > oldest_ns:
                left.append(prefix)
    return min(left, default="")


def _delete_older(place: Place, prefix: str, oldest_ns: int) -> None:
    """Keys sort roughly by age, so it stops at the first page that has nothing to delete."""
    found = segments.segments_under(place, prefix)
    while expired := [each.key for each in itertools.islice(found, _PAGE) if each.written_ns < oldest_ns]:
        place.delete(expired)


def _expire_compacted(place: Place, latest_hour_ns: int) -> list[str]:
    """A manifest lists the Parquet files that were made from one hour."""
    for each in manifests.listed(place):
        if segments.hour_ns(each.hour) > latest_hour_ns:
            return [each.hour]
        with contextlib.suppress(Unreadable):
            if manifest := manifests.read(place, each.stored):
                place.delete(manifest.files)
                place.delete([each.stored.key])
    return []
