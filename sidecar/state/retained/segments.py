"""The names of segments. A name says whose a segment is and which times it holds, so that a query need not open it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sidecar.chunk import raw
from sidecar.state.bucket import StoredObject
from sidecar.state.retained.places import Place
from sidecar.times import LATEST_NS, SECOND, rfc3339

HOUR_NS = 3600 * SECOND
MANIFESTS = "_compacted/"
SLACK_NS = 300 * SECOND  # a segment is late if it has a record from further outside its hour than this

_STAMP, _ID = r"\d{8}T\d{6}Z", r"(?P<server>[a-z0-9.-]+_[0-9a-f]{8})-\d+"
_HOUR = re.compile(r"\d{4}-\d\d-\d\dT\d\d/")
_TIMES = rf"(?P<first>{_STAMP})_(?P<last>{_STAMP})"
_TENANT = r"(?P<tenant_folder>[a-z0-9_-]{1,64}(?:\.[0-9a-f]{32})?)/"
_KEYS = [
    re.compile(rf"{_HOUR.pattern}(?:late/)?{_TIMES}_(?P<closed>{_STAMP})_(?P<id>{_ID})(?P<stop>\.stop)?\.zst"),
    re.compile(rf"(?P<id>{_ID})\.journal"),
    re.compile(rf"{_TENANT}{_TIMES}_(?P<id>{_STAMP}-[0-9a-f]{{16}})\.zst"),  # format 1
    re.compile(rf"{_TENANT}(?P<id>{_STAMP}-[0-9a-f]{{16}})\.open"),
]


def stamp(time_ns: int) -> str:
    """Such as 20260302T090000Z. Stamps sort as their times do."""
    return rfc3339(min(max(time_ns, -LATEST_NS), LATEST_NS), "seconds").replace("-", "").replace(":", "")


DAMAGED = stamp(-LATEST_NS), stamp(LATEST_NS)  # the times in the name of a segment whose own are not known


def stamp_ns(text: str) -> int:
    return int(datetime.fromisoformat(text).astimezone(UTC).timestamp()) * SECOND


def hour_of(time_ns: int) -> str:
    """Such as 2026-03-02T09/."""
    return rfc3339(time_ns, "seconds")[:13] + "/"


def hour_ns(text: str) -> int:
    """When the hour begins whose prefix this text starts with."""
    return stamp_ns(f"{text[:13]}:00Z")


def folder_name(tenant: str) -> str:
    """In format 1, `shop` is its own folder's name, and a name that a file system might misread has a hash."""
    safe = re.sub(r"[^a-z0-9_-]", "_", tenant.lower())[:64] or "_"
    return safe if safe == tenant else f"{safe}.{hashlib.sha256(raw(tenant)).hexdigest()[:32]}"


class Segment(NamedTuple):
    key: str = ""
    size_bytes: int = 0
    written_ns: int = 0
    id: str = ""  # it stays the same when the segment is finished or moved
    server: str = ""  # a host's name, and a number for each start
    first: str = ""  # the stamps of its earliest and latest record; empty while it is open
    last: str = ""
    closed: str = ""  # the stamp of when it was finished
    is_last: bool = False  # its server has stopped, and has nothing more
    tenant_folder: str = ""  # only in format 1, where each tenant has its own segments

    @classmethod
    def of(cls, stored: StoredObject) -> "Segment | None":
        """None for an object that is not a segment."""
        for pattern in _KEYS:
            if found := pattern.fullmatch(stored.key):
                parts: dict[str, Any] = found.groupdict("")
                is_last = bool(parts.pop("stop", ""))
                return cls(*stored, is_last=is_last)._replace(**parts)
        return None

    @property
    def is_finished(self) -> bool:
        return bool(self.first)

    def may_hold(self, since: str, until: str) -> bool:
        """Whether it may have a record between these stamps."""
        return not self.is_finished or (self.first <= until and since <= self.last)

    def key_at(self, now_ns: int) -> str:
        """The key that it gets if it is stored now."""
        if self.tenant_folder:
            return self.key
        start_ns = now_ns - now_ns % HOUR_NS
        is_late = self.first < stamp(start_ns - SLACK_NS) or self.last >= stamp(start_ns + HOUR_NS + SLACK_NS)
        name = f"{self.first}_{self.last}_{self.closed}_{self.id}{'.stop' if self.is_last else ''}.zst"
        return f"{hour_of(now_ns)}{'late/' if is_late else ''}{name}"


def is_hour(prefix: str) -> bool:
    return bool(_HOUR.fullmatch(prefix))


def is_tenant_folder(prefix: str) -> bool:
    return prefix != MANIFESTS and bool(re.fullmatch(_TENANT, prefix))


def segments_under(place: Place, prefix: str) -> Iterator[Segment]:
    return filter(None, map(Segment.of, place.objects(prefix)))


def journals(place: Place) -> Iterator[Segment]:
    return filter(None, map(Segment.of, place.files()))


def is_near(start_ns: int, since_ns: int, until_ns: int) -> bool:
    """Whether the hour that starts then may have records from these times, apart from its late ones."""
    return since_ns - HOUR_NS - SLACK_NS < start_ns <= until_ns + SLACK_NS


def segments_near(
    place: Place,
    prefixes: list[str],
    since_ns: int,
    until_ns: int,
    is_wanted_folder: Callable[[str], bool] = lambda name: True,
    on_step: Callable[[], None] = lambda: None,
) -> Iterator[Segment]:
    """Those in these top folders that may have records from these times, and the late ones of any other hour."""
    for prefix in prefixes:
        on_step()
        if is_hour(prefix):
            yield from segments_under(
                place, prefix if is_near(hour_ns(prefix), since_ns, until_ns) else f"{prefix}late/"
            )
        elif is_tenant_folder(prefix) and is_wanted_folder(prefix[:-1]):
            yield from segments_under(place, prefix)
