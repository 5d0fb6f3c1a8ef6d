"""Compacts each finished hour of a folder or a bucket, and says how it went."""

import time
from collections.abc import Callable

from sidecar.archive.errors import FolderError, FolderSkipped, errors_about
from sidecar.compact.hours import Hour, Outcome
from sidecar.compact.lock import LeaseLost, exclusive, scratch_folder
from sidecar.state.retained.places import Place
from sidecar.state.retained.segments import HOUR_NS, hour_ns, is_hour
from sidecar.times import SECOND

_SETTLING_NS = 300 * SECOND  # for uploads that began within the hour; a later one only makes a second set of files


def compact(place: Place, with_unfinished: bool, say: Callable[[str], None], complain: Callable[[str], None]) -> None:
    latest_ns = time.time_ns() - HOUR_NS - _SETTLING_NS
    with errors_about(place.url):
        prefixes = [each for each in filter(is_hour, place.folders()) if with_unfinished or hour_ns(each) <= latest_ns]
    if not prefixes:
        say(f"{place.url} has no segments{'' if with_unfinished else ' from a finished hour'}.")
        return
    try:
        with errors_about(None), scratch_folder() as scratch, exclusive(place, scratch) as check_lock:
            for prefix in prefixes:
                hour = Hour(place, prefix, scratch, check_lock)
                try:
                    with errors_about(None):
                        hour.compact()
                except FolderError as error:
                    complain(f"cannot compact {prefix[:-1]}, and no record is lost: {error}")
                for segment, damage in hour.outcome.damaged.items():
                    complain(f"{segment.key} {damage}, so it is kept as it is")
                if hour.outcome.segments:
                    say(f"{prefix[:-1]}: {_summary(hour.outcome)}")
    except FolderSkipped as reason:
        say(f"Skipped {place.url}, because {reason}.")
    except LeaseLost:
        complain(f"stopped, because the lease on {place.url} could not be renewed; the next run goes on from here")


def _summary(outcome: Outcome) -> str:
    records, size_bytes = sum(file.records for file in outcome.files), sum(file.size_bytes for file in outcome.files)
    return (
        f"segments {outcome.segments:,} ({outcome.segment_bytes:,} bytes), "
        f"Parquet files {len(outcome.files):,} ({size_bytes:,} bytes), "
        f"records {records:,}, copies left out {outcome.copies:,}"
    )
