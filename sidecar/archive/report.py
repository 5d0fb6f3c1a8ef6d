"""The progress bar and the final report, as text or JSON."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Display
from rich.table import Column, Table
from rich.text import Text

from sidecar.archive.outcome import FolderCounts, Outcome, Progress, Status
from sidecar.text import human_size, printable


class ProgressBar:
    """A bar on standard error, if that is a terminal."""

    def __init__(self, folders: int) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self.display = Display(*columns, console=console, transient=True, disable=not console.file.isatty())
        self._task = self.display.add_task(f"0/{folders} folders", total=folders)
        self._folders, self._finished = folders, 0
        self._shares: dict[str, float] = {}

    def advance(self, progress: Progress) -> None:
        self._shares[progress.folder] = progress.share
        self._update()

    def finish(self, folder: str) -> None:
        self._shares.pop(folder, None)
        self._finished += 1
        self._update()

    def _update(self) -> None:
        done = self._finished + sum(self._shares.values())
        self.display.update(self._task, completed=done, description=f"{self._finished}/{self._folders} folders")


@dataclass(frozen=True)
class Report:
    outcomes: list[Outcome]
    dry_run: bool
    unfinished: int  # folders that were left undone because a signal stopped the run
    unmatched: dict[str, str]  # folders in which the glob matches no file, each with the reason
    keep_layout: bool

    def as_json(self) -> str:
        folders = []
        for outcome in self.outcomes:
            fields = asdict(outcome)
            counts = fields.pop("counts")
            folders.append(fields | counts)
        totals = {**self._statuses(), "unfinished": self.unfinished, **asdict(_total(self.outcomes))}
        unmatched = [{"folder": folder, "reason": reason} for folder, reason in self.unmatched.items()]
        report = {"dry_run": self.dry_run, "folders": folders, "unmatched": unmatched, "totals": totals}
        return json.dumps(report | {"advice": self._advice()}, indent=2)

    def show(self) -> None:
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 10_000  # A log has no right margin, so each folder stays on one line.
        if rewritten := [outcome for outcome in self.outcomes if outcome.status is Status.REWRITTEN]:
            console.print(_table(rewritten))
            console.print()
        for line in self._notes():
            console.print(line, soft_wrap=True)

    def _statuses(self) -> dict[str, int]:
        counted = Counter(outcome.status for outcome in self.outcomes)
        return {status.value: counted[status] for status in Status}

    def _advice(self) -> str | None:
        grown = [
            outcome
            for outcome in self.outcomes
            if outcome.counts.files_after > outcome.counts.files_before
            or outcome.counts.bytes_after > outcome.counts.bytes_before
        ]
        if self.keep_layout or not grown:
            return None
        files, _, _, size = _figures(_total(grown))
        return (
            f"Folders that {'would get' if self.dry_run else 'got'} more files or more bytes: {len(grown):,}"
            f" (files {files}, size {size}). With --keep-layout, a file keeps its name and loses only duplicates."
        )

    def _notes(self) -> list[Text]:
        notes = []
        for outcome in self.outcomes:
            if outcome.interrupted_before:
                event = "to recover" if self.dry_run else "recovered"
                notes.append(_note(event, "cyan", outcome.folder, "an earlier run was interrupted here"))
        for status, style in ((Status.CLEAN, "green"), (Status.RECENT, "dim")):
            by_reason = defaultdict(list)
            for outcome in self.outcomes:
                if outcome.status is status:
                    by_reason[outcome.reason].append(outcome.folder)
            for reason, folders in by_reason.items():
                more = f" and {len(folders) - 1:,} more" if len(folders) > 1 else ""
                notes.append(_note(status, style, folders[0] + more, reason))
        notes += [_note("unmatched", "dim", folder, reason) for folder, reason in self.unmatched.items()]
        for status, style in ((Status.REWRITTEN, "yellow"), (Status.SKIPPED, "yellow"), (Status.FAILED, "red")):
            explained = (each for each in self.outcomes if each.status is status and each.reason)
            notes += [_note(status, style, each.folder, each.reason) for each in explained]
        total = _total(self.outcomes)
        if total.keyless:
            notes.append(Text(f"Records kept because they lack a field of --fields: {total.keyless:,}.", "yellow"))
        statuses = ", ".join(f"{count:,} {status}" for status, count in self._statuses().items())
        notes.append(Text(f"Folders: {statuses}."))
        identity = f" Identity copies removed: {total.identity_copies:,}." if total.identity_copies else ""
        notes.append(Text(f"Duplicates removed: {total.duplicates:,}.{identity} Conflicts kept: {total.conflicts:,}."))
        if advice := self._advice():
            notes.append(Text(advice, "yellow"))
        if self.dry_run:
            notes.append(Text("This was a dry run: nothing was changed.", "bold"))
        if self.unfinished:
            notes.append(Text(f"Stopped by a signal. Folders left for the next run: {self.unfinished:,}.", "red"))
        return notes


def _total(outcomes: list[Outcome]) -> FolderCounts:
    return sum((outcome.counts for outcome in outcomes), FolderCounts())


def _note(event: str, style: str, folder: str, reason: str | None) -> Text:
    return Text.assemble((event, style), " ", printable(f"{folder}: {reason}"))


def _table(rewritten: list[Outcome]) -> Table:
    figures = (Column(title, justify="right", overflow="fold") for title in ("files", "rows", "conflicts", "size"))
    table = Table(Column("folder", overflow="fold"), *figures, box=None, pad_edge=False)
    for outcome in rewritten:
        table.add_row(Text(printable(outcome.folder)), *_figures(outcome.counts))
    if len(rewritten) > 1:
        table.add_row("total", *_figures(_total(rewritten)), style="bold")
    return table


def _figures(counts: FolderCounts) -> tuple[str, ...]:
    return (
        f"{counts.files_before:,} -> {counts.files_after:,}",
        f"{counts.rows_before:,} -> {counts.rows_after:,}",
        f"{counts.conflicts:,}",
        f"{human_size(counts.bytes_before)} -> {human_size(counts.bytes_after)}",
    )
