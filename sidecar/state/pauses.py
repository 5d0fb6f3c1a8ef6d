"""Which tenants `sidecar pause` has switched suppression off for."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from sidecar import log
from sidecar.files import replace_privately
from sidecar.times import SECOND

ALL = "*"  # no entry under `tenants` can have this name
LONGEST_NS = 7 * 86_400 * SECOND
MOST = 2000


class Pause(NamedTuple):
    """The latest one for a name holds, so replicas agree in whatever order they learn of them.

    A resume is a pause that ends at once. It is kept for as long as an earlier pause could last.
    """

    name: str
    set_ns: int
    until_ns: int


class Pauses:
    def __init__(self, folder: Path | None) -> None:
        self._path = folder / "pauses.json" if folder else None
        self.latest: dict[str, Pause] = {}
        try:
            if self._path:
                self.latest = {
                    each.name: each for each in msgspec.json.decode(self._path.read_bytes(), type=list[Pause])
                }
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError) as error:
            log.error("cannot read the stored pauses, so no tenant is paused", file=self._path, cause=error)

    def active(self, now_ns: int) -> dict[str, Pause]:
        return {name: each for name, each in self.latest.items() if each.until_ns > now_ns}

    def set(self, name: str, duration_ns: int, now_ns: int) -> None:
        """A duration of zero resumes."""
        earlier = self.latest.get(name)
        set_ns = max(now_ns, earlier.set_ns + 1 if earlier else 0)  # another replica's clock may be ahead of ours
        self.merge([Pause(name, set_ns, now_ns + duration_ns if duration_ns else 0)], now_ns)

    def merge(self, pauses: Iterable[Pause], now_ns: int) -> bool:
        """Returns whether anything changed."""
        merged = {each.name: each for each in sorted([*self.latest.values(), *pauses])}
        recent = [each for each in merged.values() if each.set_ns + LONGEST_NS > now_ns]
        kept = sorted(recent, key=lambda each: (each.until_ns > now_ns, each.set_ns))[-MOST:]
        before, self.latest = self.latest, {each.name: each for each in kept}
        return self.latest != before

    def save(self) -> bool:
        """It blocks. Returns whether the pauses will survive a restart."""
        if not self._path:
            return False
        try:
            replace_privately(self._path, msgspec.json.encode(list(self.latest.values())))
        except OSError as error:
            log.error("cannot store the pauses, so a restart would forget the latest change", cause=error.strerror)
            return False
        return True
