"""Takes one folder through every step: lock, read, write, verify and swap."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from sidecar.archive.commit import swap
from sidecar.archive.commit.lock import locked, require_unlocked
from sidecar.archive.commit.paths import STAGING, current_path, sibling
from sidecar.archive.errors import FolderError, FolderSkipped, errors_about
from sidecar.archive.find import Folder
from sidecar.archive.layout import layout_of, require_eligible
from sidecar.archive.options import Options
from sidecar.archive.outcome import Outcome, Progress, Status
from sidecar.archive.rewrite.staging import Job, Original, count_if_clean, scan, stage
from sidecar.archive.rewrite.verify import verify
from sidecar.times import SECOND

OnProgress = Callable[[Progress], None]


def process(folder: Folder, options: Options, on_progress: OnProgress) -> Outcome:
    """Deduplicates one folder. Bad files and disk errors are reported in the outcome, not raised."""
    if folder.error:
        return Outcome(folder.name, Status.FAILED, folder.error)
    interrupted = False
    try:
        with errors_about(None), ExitStack() as held:
            _require_rewritable(folder, options)
            if options.dry_run:
                require_unlocked(folder.path)
            else:
                held.enter_context(locked(folder.path))
            interrupted = swap.was_interrupted(folder.path)
            if not options.dry_run:
                swap.finish_or_undo(folder.path)
            outcome = _deduplicate(folder, options, on_progress)
    except FolderSkipped as reason:
        outcome = Outcome(folder.name, reason.status, str(reason))
    except FolderError as error:
        outcome = Outcome(folder.name, Status.FAILED, str(error))
    return replace(outcome, interrupted_before=interrupted)


def _require_rewritable(folder: Folder, options: Options) -> None:
    """Raises if the folder must not be rewritten. It runs before the lock, so a skipped folder gets no lock file."""
    require_eligible(folder, options)
    if swap.was_interrupted(folder.path):
        return
    with suppress(FileNotFoundError):  # Another run has begun to swap it, as the lock will tell.
        layout_of(folder, folder.path, os.listdir(folder.path), options.logs)
        if folder.path.is_mount():
            raise FolderError("it is a mount point, which cannot be swapped; mount the folder above it")
        if not options.dry_run and folder.path.samefile("."):
            raise FolderError("it is the current directory, which a swap would delete; run from the folder above it")


def _deduplicate(folder: Folder, options: Options, on_progress: OnProgress) -> Outcome:
    source = current_path(folder.path)
    before = swap.listing(source)
    layout = layout_of(folder, source, before, options.logs)
    originals = []
    for name in layout.files:
        on_progress(Progress(folder.name, 0, name))
        originals.append(scan(layout.format, source / name))
    rows_to_read, rows_read = 2 * sum(original.rows for original in originals), 0
    if not rows_to_read:
        raise FolderSkipped("it has only empty files")
    if options.logs:
        _require_old(originals, options.recent_from)

    def on_read(name: str, rows: int) -> None:
        nonlocal rows_read
        rows_read += rows
        on_progress(Progress(folder.name, min(rows_read / rows_to_read, 1), name))

    job = Job(layout.format, originals, options.window_ns, on_read)
    if counts := count_if_clean(job):
        return Outcome(folder.name, Status.CLEAN, "no duplicates, and one file for each window and group", counts)
    with _staging(folder.path, options.dry_run) as staging:
        staged, counts = stage(job, staging, layout.name_of)
        verify(job, staged, staging)
        for name in layout.markers:
            with errors_about(name):
                shutil.copyfile(source / name, staging / name)
        if not options.dry_run:
            swap.swap(folder.path, before)
    return Outcome(folder.name, Status.REWRITTEN, counts=counts)


def _require_old(originals: list[Original], recent_from: date) -> None:
    """Skips a folder with recent records. The name of a log folder may have no date to go by."""
    recent_ns = (recent_from - date(1970, 1, 1)).days * 86_400 * SECOND
    for original in originals:
        if any(piece.last_ns >= recent_ns for piece in original.pieces):
            raise FolderSkipped(f"{original.path.name} has records from yesterday (UTC) or later", Status.RECENT)


@contextmanager
def _staging(folder: Path, dry_run: bool) -> Iterator[Path]:
    if dry_run:
        with tempfile.TemporaryDirectory(prefix="sidecar-archive-") as scratch:
            yield Path(scratch)
        return
    if not os.access(folder, os.W_OK):
        raise FolderError("it is read-only, so its files could not be deleted")
    staging = sibling(folder, STAGING)
    try:
        with errors_about(staging.name):
            staging.mkdir(mode=folder.stat().st_mode & 0o777 | 0o700)
        yield staging
    finally:
        swap.finish_or_undo(folder)
