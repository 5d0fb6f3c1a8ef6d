"""Takes one folder through every step: lock, read, write, verify and swap."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from sidecar.archive.commit import swap
from sidecar.archive.commit.lock import locked, require_unlocked
from sidecar.archive.commit.paths import STAGING, current_path, sibling
from sidecar.archive.commit.writers import require_no_writer
from sidecar.archive.errors import FolderError, FolderSkipped, errors_about
from sidecar.archive.find import Folder
from sidecar.archive.formats.jsonl_logs import JsonLines
from sidecar.archive.layout import Layout, layout_of, require_eligible
from sidecar.archive.options import Options
from sidecar.archive.outcome import FolderCounts, Outcome, Progress, Status
from sidecar.archive.rewrite import keep_layout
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
        layout_of(folder, folder.path, os.listdir(folder.path), options)
        if folder.path.is_mount():
            raise FolderError("it is a mount point, which cannot be swapped; mount the folder above it")
        if not options.dry_run and folder.path.samefile("."):
            raise FolderError("it is the current directory, which a swap would delete; run from the folder above it")


def _deduplicate(folder: Folder, options: Options, on_progress: OnProgress) -> Outcome:
    source = current_path(folder.path)
    before = swap.listing(source)
    layout = layout_of(folder, source, before, options)
    for name in layout.files:
        on_progress(Progress(folder.name, 0, name))
        with errors_about(name):
            layout.format.inspect(source / name)
    originals = []
    for name in layout.files:
        on_progress(Progress(folder.name, 0, name))
        originals.append(scan(layout.format, source / name))
    passes = 5 if options.keep_layout else 2
    rows_to_read, rows_read = passes * sum(original.rows for original in originals), 0
    if not rows_to_read:
        raise FolderSkipped("it has only empty files")
    if options.logs:
        _require_old(originals, options.recent_from)

    def on_read(name: str, rows: int) -> None:
        nonlocal rows_read
        rows_read += rows
        on_progress(Progress(folder.name, min(rows_read / rows_to_read, 1), name))

    job = Job(layout.format, originals, options.window_ns, on_read)
    if options.keep_layout:
        plan = keep_layout.plan(job, Path(tempfile.gettempdir()) if options.dry_run else source.parent)
        if not plan.windows:
            return _unchanged(folder, job, plan.counts, "no duplicates")
        replaced = [source / name for name, keep in zip(layout.files, plan.keep, strict=True) if not keep.all()]
    elif clean := count_if_clean(job):
        return _unchanged(folder, job, clean, "no duplicates, and one file for each window and group")
    else:
        replaced = [source / name for name in layout.files]
        swap.require_one_owner(replaced)
    # A Parquet file that could be read is finished, since its footer is written last.
    may_be_live = isinstance(layout.format, JsonLines) and not options.assume_closed
    require_no_writer(replaced, options.recent_from if may_be_live else None)
    with _staging(folder.path, options.dry_run) as staging:
        untouched = list(layout.markers)
        if options.keep_layout:
            counts = keep_layout.stage(job, plan, staging, keep_layout.copy if options.dry_run else keep_layout.link)
            keep_layout.verify(job, plan, staging)
            untouched += [name for name, keep in zip(layout.files, plan.keep, strict=True) if keep.all()]
        else:
            staged, counts = stage(job, staging, layout.name_of)
            verify(job, staged, staging)
        _copy_markers_and_checksums(layout, untouched, source, staging)
        if not options.dry_run:
            swap.swap(folder.path, before, options.keep_layout)
    return Outcome(folder.name, Status.REWRITTEN, _not_compared(job, counts), counts)


def _copy_markers_and_checksums(layout: Layout, untouched: list[str], source: Path, staging: Path) -> None:
    for name in layout.markers + [layout.checksums[name] for name in untouched if name in layout.checksums]:
        with errors_about(name):
            keep_layout.copy(source / name, staging / name)


def _unchanged(folder: Folder, job: Job, counts: FolderCounts, reason: str) -> Outcome:
    """A folder that needs no rewrite is still not clean if it holds copies that cannot safely be removed."""
    if counts.copies_kept:
        return Outcome(folder.name, Status.SKIPPED, _not_compared(job, counts), counts)
    caveat = _not_compared(job, counts)
    return Outcome(folder.name, Status.CLEAN, f"{reason}; {caveat}" if caveat else reason, counts)


def _not_compared(job: Job, counts: FolderCounts) -> str | None:
    """Names two files whose records are not compared, if there are any."""
    first, *others = (original for original in job.originals if original.rows)
    for other in others:
        groups = first.group, other.group
        if len(set(groups)) > 1 and not (job.format.supersedes(*groups) or job.format.supersedes(*groups[::-1])):
            files = f"files that differ in their columns or footer, as {first.path.name} and {other.path.name} do"
            if counts.copies_kept:
                return f"repeated records that stay: {counts.copies_kept:,}. Their copies are in {files}"
            return f"records are not compared between {files}"
    return None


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
