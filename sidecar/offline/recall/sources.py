"""Lists and opens the segments in a folder and a bucket, while servers may be finishing and moving them."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from sidecar.errors import SidecarError
from sidecar.state.bucket import Bucket, BucketError, Unreachable
from sidecar.state.retained.maintenance import cause_of, stored_segments
from sidecar.state.retained.segments import Segment, segments_in, tenant_folders

Wanted = Callable[[Segment], bool]


class Opened(NamedTuple):
    file: IO[bytes]
    is_finished: bool
    place: str  # its path or its URL


def _check_folder(root: Path) -> None:
    try:
        if not root.is_dir():
            raise SidecarError(f"{root} is not a folder; run this where the server's retain.dir is")
        if any(Segment.named("tenant", name, 0, 0) for name in os.listdir(root)):
            raise SidecarError(f"{root} is one tenant's folder; give the folder above it, and use --tenant")
    except OSError as error:
        raise SidecarError(f"cannot read {cause_of(error)}") from None


class Sources:
    """`on_problem` is told of anything that could make the answer incomplete."""

    def __init__(self, root: Path | None, url: str | None, on_problem: Callable[[str], None]) -> None:
        self._root, self._url, self._on_problem = root, url and url.rstrip("/"), on_problem
        self._bucket = Bucket(url) if url else None
        if root and not url:
            _check_folder(root)

    def segments(self, folder: str | None, wanted: Wanted) -> list[Segment]:
        """Those of one tenant's folder, or of all. Each place is listed after the one that segments come from."""
        found: dict[str, Segment] = {}
        try:
            folders = [folder] if folder else tenant_folders(self._root) if self._root else []
        except FileNotFoundError:
            folders = []
        except OSError as error:
            folders = []
            self._on_problem(f"cannot list {cause_of(error)}")
        for name in folders if self._root else ():
            # A listing can miss a file that is renamed meanwhile, but that happens to a segment only once.
            found |= self._in_folder(name, wanted) | self._in_folder(name, wanted)
        return list((found | self._in_bucket(folder or "", wanted)).values())

    def open(self, segment: Segment) -> Opened | None:
        """Returns None if it has expired since it was listed. Raises OSError or BucketError."""
        opened = self._open_in_folder(segment)
        if not (opened or segment.is_finished):
            listing = segment.folder, lambda each: each.id == segment.id
            later = self._in_folder(*listing) or self._in_bucket(*listing)
            return self.open(later[segment.id]) if later else None
        return opened or self._open_in_bucket(segment)

    def _open_in_bucket(self, segment: Segment) -> Opened | None:
        try:
            data = self._bucket.read(segment.key) if self._bucket else None
        except Unreachable as error:  # each of thousands of segments would wait for the same timeout
            self._on_problem(f"{error}; its segments from {segment.key} on are skipped")
            self._bucket = None
            return None
        return None if data is None else Opened(io.BytesIO(data), True, f"{self._url}/{segment.key}")

    def _open_in_folder(self, segment: Segment) -> Opened | None:
        if not self._root:
            return None
        try:
            return Opened((path := self._root / segment.key).open("rb"), segment.is_finished, str(path))
        except FileNotFoundError:
            return None

    def _in_folder(self, folder: str, wanted: Wanted) -> dict[str, Segment]:
        try:
            return {each.id: each for each in segments_in(self._root, folder) if wanted(each)} if self._root else {}
        except OSError as error:
            self._on_problem(f"cannot list {cause_of(error)}")
            return {}

    def _in_bucket(self, folder: str, wanted: Wanted) -> dict[str, Segment]:
        try:
            listed = stored_segments(self._bucket, folder) if self._bucket else ()
            return {each.id: each for each in listed if wanted(each)}
        except BucketError as error:
            self._on_problem(str(error))
            self._bucket = None
            return {}
